"""Tune gamma, rho and theta by exact leave-one-out error, with one search for the whole grid."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .neighbourhood import Neighbourhood, default_rank, first_width
from .options import GAMMA_UNITS, RHO_UNITS, SETTINGS, Options
from .request import Request, Support, check_enough_rows, laid_out
from .search import Neighbours
from .solution import estimate_of
from .solvers.losses import prediction_losses
from .traversal import traverse

Grid = dict[str, list[Any]]
Score = Callable[[Tensor, Tensor], Tensor]

SCORES: dict[str, Score] = {
    "squared": lambda estimate, target: (estimate - target).square(),
    "absolute": lambda estimate, target: (estimate - target).abs(),
}
CLASS_SCORES: dict[str, Score] = {
    "error": lambda estimate, target: estimate.argmax(1) != target,
    "log_loss": lambda estimate, target: -estimate.gather(1, target[:, None]),
}


class Tuning(NamedTuple):
    """The outcome of `DRCMELayer.tune`."""

    best: dict[str, Any]
    """The setting with the lowest score; of several, the first in the grid."""
    scores: Tensor
    """Mean leave-one-out scores, with an axis for each entry of `grid`."""
    grid: Grid
    """The values tried for gamma, rho and theta, under the names of their units."""
    rows: Tensor
    """The positions in the bank of the rows that were scored."""


def complete_grid(given: dict[str, Any], options: Options, rows: int, learn: Sequence[str]) -> Grid:
    """Three axes: the given ones with the others held, or the default grid if none is given."""
    if unknown := given.keys() - set(SETTINGS):
        raise ValueError(f"tune takes grids of {SETTINGS}, got {sorted(unknown)}")
    grid = {}
    own_units = ("k" if options.gamma is None else "gamma", options.rho_unit, "theta")
    for units, own in zip((GAMMA_UNITS, RHO_UNITS, ("theta",)), own_units, strict=True):
        names = [name for name in units if name in given]
        if len(names) > 1:
            raise ValueError(f"got both {names[0]} and {names[1]}: give only one of them")
        value = options.rho_value if units is RHO_UNITS else getattr(options, own)
        value = None if value is None else float(value)
        if names:
            values = given[names[0]]
            values = values.tolist() if hasattr(values, "tolist") else values
            grid[names[0]] = list(values) if isinstance(values, Sequence) else [values]
        else:
            grid[own] = [value] if given else _default_axis(own, value, options, rows, own in learn)
    for name, values in grid.items():
        if not values:
            raise ValueError(f"the grid of {name} is empty: give at least one value")
    for name in learn:
        if name not in grid or not all(value and value < math.inf for value in grid[name]):
            raise ValueError(f"{name} is learnt: tune it in that unit, over positive numbers")
    return grid


def _default_axis(name: str, value: Any, options: Options, rows: int, learnt: bool) -> list[Any]:
    if name == "k":
        centre = float(default_rank(rows)) if value is None else value
        ranks = {max(1, round(centre * 2 ** (step / 2))) for step in range(-6, 4)} | {1, centre}
        return sorted(k for k in ranks if k <= max(1, rows // 2))
    if name == "theta" and options.num_classes is not None:
        return [value]
    if name == "theta" and value is None and options.rho_unit == "rho_spacing":
        return [None, math.inf]
    if name == "rho_spacing":
        values = {0.1, 0.25, 0.5, 0.75, 1.0, value}
    else:
        factors = (0.5, 0.7, 1, 1.4, 2) if name == "gamma" else (0.1, 0.3, 1, 3, 10)
        values = {factor * (value if value and value < math.inf else 1) for factor in factors}
    plain = {} if learnt or name == "gamma" else {math.inf if name == "theta" else 0.0}
    return sorted(values.union(plain))


def scored_rows(rows: Any, count: int, max_rows: int, device: torch.device) -> Tensor:
    """The positions to score: the chosen ones, or a seeded sample of the bank."""
    if rows is None:
        sample = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:max_rows]
        return sample.sort().values.to(device)
    try:
        positions = torch.arange(count, device=device)[torch.as_tensor(rows, device=device)]
    except IndexError as error:
        raise ValueError(f"rows must be positions in the bank, or a mask of it: {error}") from None
    if not positions.numel():
        raise ValueError("rows selects nothing: choose at least one row to score")
    return positions.flatten()


@torch.no_grad()
def leave_one_out(
    support: Support,
    options: Options,
    grid: Grid,
    rows: Tensor,
    score: str | Score | None,
    progress: bool,
) -> Tuning:
    """Score every setting of the grid on `rows`, each judged by the rows with another tag."""
    assert support.keys is not None and support.key_tags is not None
    options = options.changed(dict.fromkeys(SETTINGS))
    (gamma_unit, gammas), (rho_unit, rhos), (_, thetas) = grid.items()
    settings = [
        options.changed({gamma_unit: gamma, rho_unit: rho})
        for gamma, rho in itertools.product(gammas, rhos)
    ]
    for setting in settings + [replace(options, theta=theta) for theta in thetas]:
        setting.check()
    measure = _measure(score, options)
    left_out = replace(support, query_tags=support.key_tags[rows])
    widest = _widest(laid_out(support.keys[rows], left_out, options), grid)
    truth = support.targets[rows]
    truth = truth.long() if options.num_classes else truth.double()

    def read(whole: Neighbourhood) -> list[Tensor]:
        scores, targets = [], truth[whole.request.position]
        for setting in settings:
            local = _narrowed(whole, replace(setting, on_empty="nearest"))
            for theta in thetas:
                scores.append(measure(estimate_of(local, theta), targets).double())
                if options.on_empty == "raise" and local.stranded is not None:
                    scores[-1] = torch.full_like(scores[-1], math.inf)
            bar.update(len(targets) * len(thetas))
        return [torch.stack(scores, 1).view(len(targets), len(scores), -1).mean(2)]

    total = len(rows) * len(settings) * len(thetas)
    with tqdm(
        desc="tuning", total=total, unit_scale=True, disable=not progress, leave=False
    ) as bar:
        scores = traverse(widest, read)[0].mean(0).view(len(gammas), len(rhos), len(thetas))
    if not scores.isfinite().any() or scores.isnan().any():
        raise ValueError(
            "no setting has a finite score, or one has NaN: check the score, and that gamma and "
            "rho reach a neighbour of every row"
        )
    winner = torch.unravel_index(scores.argmin(), scores.shape)
    best = {name: grid[name][int(index)] for name, index in zip(grid, winner, strict=True)}
    return Tuning(best, scores, grid, rows)


def _measure(score: str | Score | None, options: Options) -> Score:
    named = CLASS_SCORES if options.num_classes else SCORES
    if score is None and options.num_classes is None:
        return lambda estimate, target: prediction_losses(estimate, target, options)
    if callable(score):
        return score
    if score is not None and (score not in named or options.level_shape):
        raise ValueError(
            f"score must be a callable or, for one level, one of {tuple(named)}, got {score!r}"
        )
    return named[score or "error"]


def _widest(request: Request, grid: Grid) -> Request:
    """A request whose reach holds that of every setting."""
    (gamma_unit, gammas), (rho_unit, rhos), _ = grid.items()
    gamma = None if None in gammas else max(gammas)
    if gamma is None and len(gammas) > 1:
        raise ValueError(f"the grid of {gamma_unit} must hold numbers, got {gammas}")
    widest = {gamma_unit: gamma, rho_unit: max(rhos)}
    check_enough_rows(replace(request, options=request.options.changed(widest)))
    if rho_unit == "rho_spacing" and max(rhos) > 1:
        # The reach then no longer grows with k, but it stays within a multiple of rank 2k.
        usable = torch.as_tensor(request.usable).double()
        k = default_rank(usable) if gamma is None else gamma
        widest = {"k": usable.clamp_max(2 * k), "rho_ratio": max(rhos) - 1}
    return replace(request, options=request.options.changed(widest))


def _narrowed(whole: Neighbourhood, options: Options) -> Neighbourhood:
    """The neighbourhood of one setting, without the rows that it does not need."""
    request, found = replace(whole.request, options=options), whole.found
    needed = Neighbourhood(request, found).needed
    width = max(
        first_width(request), int(torch.searchsorted(found.distances, needed, right=True).max())
    )
    distances, indices = (t[:, :width].contiguous() for t in (found.distances, found.indices))
    return Neighbourhood(request, Neighbours(distances, indices, found.beyond))
