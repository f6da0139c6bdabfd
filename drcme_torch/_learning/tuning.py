"""Score a grid of settings exactly, with one search for the whole grid."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._engine import classes, regression
from .._engine.classes import Votes
from .._engine.entry import run
from .._engine.neighbourhood import Neighbourhood
from .._engine.readouts import Readout
from .._engine.rule import FLAT_RHO_SPACING, k_of
from .._inputs.layout import check_enough_rows
from .._inputs.options import SETTINGS, Options, TensorFunction
from .._inputs.request import Request
from .._solvers.losses import prediction_losses
from .grid import Grid
from .scored import Scored

ScoreName = Literal["squared", "absolute", "brier", "error", "log_loss"]
Measure = Callable[[Any, Tensor], Tensor]

SCORES: dict[str, TensorFunction] = {
    "squared": lambda estimate, target: (estimate - target).square(),
    "absolute": lambda estimate, target: (estimate - target).abs(),
}
CLASS_SCORES: dict[str, Callable[[Votes, Tensor], Tensor]] = {
    "brier": lambda votes, target: votes.sum_of_squares() - 2 * votes.of(target) + 1,
    "error": lambda votes, target: votes.answer()[:, 0] != target,
    "log_loss": lambda votes, target: -votes.of(target).log(),
}


class Tuning(NamedTuple):
    """The outcome of `DRCMELayer.tune`.

    Attributes:
        best: The options with the lowest score; of several, the first in the grid.
        scores: The mean scores, with an axis for each entry of `grid`.
        grid: The values tried for each setting, by the name of its option.
        rows: The positions of the rows that were scored, in the bank or the given queries.

    Example:
        >>> head = DRCMELayer(4)
        >>> head.bank.add(torch.randn(100, 4), torch.randn(100))
        >>> tuning = head.tune(k=[3, 9], rho_spacing=[0.0, 0.25, 0.5], progress=False)
        >>> list(tuning.grid), tuning.scores.shape
        (['k', 'rho_spacing', 'theta'], torch.Size([2, 3, 1]))
    """

    best: dict[str, Any]
    scores: Tensor
    grid: dict[str, list[Any]]
    rows: Tensor


@torch.no_grad()
def best_of(
    scored: Scored,
    rows: Tensor,
    options: Options,
    grid: Grid,
    score: str | TensorFunction | None,
    progress: bool,
) -> Tuning:
    """Score every setting of the grid on these of the scored rows."""
    options, scored = options.exact().changed(dict.fromkeys(SETTINGS)), scored.subset(rows)
    sizes = [len(values) for values in grid.values()]
    total = len(rows) * math.prod(sizes)
    with tqdm(
        desc="tuning", total=total, unit_scale=True, disable=not progress, leave=False
    ) as bar:
        read = _Scores(options, grid, scored.targets, _measure(score, options), bar.update)
        scores = run(scored.queries, scored.support, options, read)
    if options.balanced:  # Or the large classes would choose, and undo the balance.
        _, classes, counts = scored.targets.unique(return_inverse=True, return_counts=True)
        scores = scores * (len(rows) / (len(counts) * counts[classes].to(scores)))[:, None]
    scores = scores.mean(0)
    scores = scores.view(*sizes[:2], -1, sizes[2]).mT.reshape(sizes)
    if not scores.isfinite().any() or scores.isnan().any():
        raise ValueError(
            "no setting has a finite score, or one has NaN: check the score, and that gamma and "
            "rho reach a neighbour of every row"
        )
    winner = torch.unravel_index(scores.argmin(), scores.shape)
    best = {name: grid[name][int(index)] for name, index in zip(grid, winner, strict=True)}
    held = {} if options.decay is None else {"decay": options.decay}
    return Tuning(held | best, scores, grid, rows)


@dataclass
class _Scores(Readout):
    """Each query's score under each setting. The targets' axis, which shares weights, is last."""

    options: Options
    grid: Grid
    targets: Tensor
    measure: Measure
    advance: Callable[[int], Any]

    def __post_init__(self) -> None:
        axes = dict(self.grid)
        unit = list(axes)[2]
        self.movements = [self.options.changed({unit: value}) for value in axes.pop(unit)]
        self.settings = [
            self.options.changed(dict(zip(axes, values, strict=True)))
            for values in itertools.product(*axes.values())
        ]
        for setting in self.settings + self.movements:
            setting.check()

    def __call__(self, whole: Neighbourhood) -> Sequence[Tensor]:
        scores, targets = [], self.targets[whole.request.position]
        for setting in self.settings:
            local = whole.under(replace(setting, on_empty="nearest"))
            for moving in self.movements:
                answer = (
                    classes.votes(local)
                    if setting.num_classes
                    else regression.estimate_with(local, moving.theta, moving.target_radius)
                )
                scores.append(_by_row(self.measure(answer, targets), len(targets)))
                if setting.on_empty == "raise" and local.stranded is not None:
                    scores[-1] = torch.full_like(scores[-1], math.inf)
            self.advance(len(targets) * len(self.movements))
        return [torch.stack(scores, 1)]

    def dtype(self, request: Request) -> torch.dtype:
        return torch.float64

    def prepared(self, request: Request) -> Request:
        """A request whose reach holds that of every setting."""
        (gamma_unit, gammas), (rho_unit, rhos), *_ = self.grid.items()
        decays = [setting.power for setting in self.settings]
        if None in gammas and len(gammas) > 1:
            raise ValueError(f"the grid of {gamma_unit} must hold numbers, got {gammas}")
        gamma = k_of(Options(decay=max(decays)), request.usable) if None in gammas else max(gammas)
        widest = {gamma_unit: gamma, "decay": max(decays), "on_empty": "nearest"}
        check_enough_rows(replace(request, options=request.options.changed(widest)))
        if min(decays) == 0 or any(rho is not None for rho in rhos):
            rho = max(FLAT_RHO_SPACING if rho is None else rho for rho in rhos)
            widest |= {rho_unit: rho, "decay": 0.0}
            if rho_unit == "rho_spacing" and rho > 1:
                # The reach then no longer grows with k, but it stays within a multiple of rank 2k.
                usable = torch.as_tensor(request.usable, device=request.points.device)
                usable = usable.double().expand(len(request), 1)
                widest |= {"k": usable.clamp_max(2 * gamma), rho_unit: None, "rho_ratio": rho - 1}
        return replace(request, options=request.options.changed(widest))


def _by_row(scores: Any, count: int) -> Tensor:
    scores = torch.as_tensor(scores)
    if scores.shape[:1] != (count,):
        raise ValueError(
            f"score must give a value for each of {count} rows, got shape {tuple(scores.shape)}: "
            "for a loss of torch's, use reduction='none'"
        )
    return scores.double().reshape(count, -1).mean(1)


def _measure(score: str | TensorFunction | None, options: Options) -> Measure:
    if callable(score) and options.num_classes:
        return lambda votes, target: score(votes.log_probabilities(torch.float64), target)
    if callable(score):
        return score
    if score is None and options.num_classes is None:
        return lambda estimate, target: prediction_losses(estimate, target, options)
    named: dict[str, Any] = CLASS_SCORES if options.num_classes else SCORES
    if score is not None and (score not in named or options.level_shape):
        raise ValueError(
            f"score must be a callable or, for one level, one of {tuple(named)}, got {score!r}"
        )
    return named[score or "brier"]
