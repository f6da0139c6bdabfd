"""The certified radius of a class answer: it stays while no distance changes by more than this.

It stays if the weight that its rows surely keep is above the most that any other class's rows may
gain, or if no other class can come in reach. A bisection is hundreds of small steps, so the radius
is found in a kernel on the host.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._inputs.checks import working_dtype
from .._inputs.layout import laid_out
from .._inputs.options import NUMBERS, Options
from .._inputs.request import Request, Support
from .._runtime.compiling import compiled, kernel
from .._runtime.elementwise import power
from .._runtime.kernels import launch
from .._search import FAR, nearest_rival
from . import fused
from .classes import votes
from .fused.answer import Found, answer
from .fused.plan import plan_of
from .fused.weights import ANSWERED, UNUSUAL
from .membership import Edges
from .neighbourhood import Neighbourhood
from .rule import DISTANCE, RATIO, SPACING, likely_rows, with_ties

BISECTIONS = 24  # As many as a float32 has bits.
MORE_ROWS = 4  # So many times the answer's are read, since the proof assumes the worst of the rest.


class _Drift(NamedTuple):
    """Bounds on gamma - rho and gamma + rho, and how fast a row nears each as distances change."""

    inner: float
    outer: float
    inward: float
    outward: float


class _Settings(NamedTuple):
    rho_unit: int
    decay: float
    slack: float
    is_by_span: bool  # The span stands in for the spacing, which it caps.
    is_gamma_given: bool
    falls_to_nearest: bool


def radius_of(found: Neighbourhood) -> Tensor:
    """(Q,)."""
    weights = found.row_weights
    weights = torch.ones_like(found.distances) if weights is None else weights
    columns = found.targets, weights, found.found.beyond[:, 0], votes(found).answer()[:, 0]
    arrays = [column.cpu().contiguous().numpy() for column in columns]
    return _radii(found, found.request.select, *arrays).to(found.distances.device)


def usual(
    queries: Tensor, bank: Support, options: Options, general: fused.General
) -> Tensor | None:
    """The same, after the usual call's search."""
    if not (bank.checked and (classes := options.num_classes)):
        return None
    rows, dtype = bank.targets.shape[0], bank.key_dtype
    if (plan := plan_of(options, rows, dtype)) is None:
        return None
    options = options.in_numbers(NUMBERS)

    def radii(found: Found, some: Tensor) -> fused.Results:
        logs, verdicts, _ = answer(plan, found, torch.float64)
        distances, places, labels, weights, is_all = found
        edges = Edges(torch.from_numpy(distances), options, rows, dtype)
        weights = weights if len(weights) else np.ones_like(distances)
        beyond = np.full(len(distances), FAR) if is_all else distances[:, -1].copy()
        columns = labels[places], weights, beyond, logs.numpy().argmax(1)
        result = _radii(edges, lambda pure: laid_out(some[pure], bank, options), *columns)
        verdicts[verdicts != ANSWERED] = UNUSUAL  # A second search would stop at the reach.
        return result.to(working_dtype(some, bank.keys)), verdicts

    wanted = min(MORE_ROWS * likely_rows(options, rows), rows)
    return fused.read(queries, bank, options, general, radii, wanted, 1 + classes / wanted)


def _radii(
    edges: Edges,
    request_of: Callable[[Tensor], Request],
    labels: ndarray,
    weights: ndarray,
    beyond: ndarray,
    answers: ndarray,
) -> Tensor:
    """`request_of` serves the queries whose nearest row of another class was not found."""
    options, rule, distances = edges.options, edges.rule, edges.distances.cpu().contiguous().numpy()
    rivals = np.where(labels != answers[:, None], distances, FAR).min(1)
    if len(pure := np.flatnonzero(rivals > beyond)):
        some, own = (torch.from_numpy(a).to(edges.distances.device) for a in (pure, answers[pure]))
        # Lifting the query's own exclusion can only bring a rival nearer, which is safe.
        rivals[pure] = nearest_rival(request_of(some), own).distances[:, 0].cpu().numpy()
    is_by_span = bool(edges.decay) and options.rho_value is None
    factor = edges.per_query(rule.rho)
    if rule.rho_unit == SPACING:  # Rho may be less than this, which only helps the answer's rows.
        rho = factor * (edges.span if is_by_span else edges.spacing)
    else:
        rho = edges.rho
    numbers = torch.cat([edges.gamma, rho, factor], 1).cpu().numpy()
    flags = is_by_span, options.gamma is not None, options.on_empty == "nearest"
    radii = np.empty(len(distances))
    launch(
        _certify_each,
        len(radii),
        *(distances, labels, weights, beyond, answers, rivals, numbers),
        _Settings(rule.rho_unit, float(rule.decay), rule.slack, *flags),
        radii,
        work=BISECTIONS * distances.size,
        scratch=lambda: np.empty(options.num_classes or 0),
    )
    return torch.from_numpy(radii)


@kernel
def _certify_each(
    start: int,
    stop: int,
    distances: ndarray,
    labels: ndarray,
    weights: ndarray,
    beyond: ndarray,
    answers: ndarray,
    rivals: ndarray,
    numbers: ndarray,
    settings: _Settings,
    radii: ndarray,
    gains: ndarray,
) -> None:
    for q in range(start, stop):
        (gamma, rho, factor), closest = numbers[q], distances[q, 0]
        inward, outward = _speeds(factor, settings)
        drift = _Drift(gamma - rho, gamma + rho, inward, outward)
        alone = (rivals[q] - drift.outer) / outward
        if settings.is_gamma_given:
            # It can lose all its rows. That raises, or hands the answer to the nearest row.
            handed = (rivals[q] - closest) / 2 if settings.falls_to_nearest else -FAR
            alone = min(alone, max(drift.outer - closest, handed))
        rows = distances[q], labels[q], weights[q]
        radius = max(alone, _majority(rows, beyond[q], answers[q], drift, settings.decay, gains))
        # The margin covers the tolerance for ties, and the rounding of the result to float32.
        ties = 4 * (with_ties(drift.outer, settings.slack) - drift.outer)
        radii[q] = max(radius * (1 - 1e-6) - ties, 0.0) if radius < FAR / 1e10 else math.inf


@compiled
def _speeds(factor: float, settings: _Settings) -> tuple[float, float]:
    moves = 1.0 - settings.is_gamma_given  # A distance at a rank moves as fast as any other.
    if settings.rho_unit == DISTANCE:
        return 1 + moves, 1 + moves
    if settings.rho_unit == RATIO:
        return 1 + moves * abs(1 - factor), 1 + moves * (1 + factor)
    slow, fast = 1 + abs(1 - factor) + factor, 2 + 2 * factor
    return (slow, fast) if settings.is_by_span else (fast, slow)


@compiled
def _majority(
    rows: tuple[ndarray, ...], beyond: float, own: int, drift: _Drift, decay: float, gains: ndarray
) -> float:
    """The radius within which the `own` class outweighs each other one."""
    (distances, labels, weights), (inner, outer, inward, outward) = rows, drift
    scale = max(outer - distances[0], 1e-300)
    # Rows that were not found may belong to any class, so none of them may come in reach.
    safe, unsafe = 0.0, min((inner - distances[0]) / inward, (beyond - outer) / outward)
    for label in labels:
        gains[label] = 0
    for _ in range(BISECTIONS if unsafe > 0 else 0):
        radius, kept, strongest, count = (safe + unsafe) / 2, 0.0, 0.0, 0
        for i, label in enumerate(labels):
            if distances[i] > outer + radius * outward:
                break
            edge = inner - radius * inward if label == own else outer + radius * outward
            inside, count = edge - distances[i], count + 1
            weight = power(max(inside / scale, 0.0), decay) if decay else 1.0 * (inside >= 0)
            if label == own:
                kept += weight * weights[i]
            else:
                gains[label] += weight * weights[i]
                strongest = max(strongest, gains[label])
        for label in labels[:count]:
            gains[label] = 0
        safe, unsafe = (radius, unsafe) if kept > strongest * (1 + 1e-9) else (safe, radius)
    return safe
