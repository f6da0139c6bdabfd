"""The kernels for real targets. Scalars are solved on the spot, and vectors' problems are posed."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ..._runtime.compiling import compiled, inlined, kernel
from ..._runtime.elementwise import Value, where
from ..._runtime.lanes import (
    any_of,
    group_at,
    in_lane,
    lane_of,
    load,
    opened,
    scatter,
    store,
    width_of,
    zero_like,
)
from ..._runtime.teams import meet, own, summed
from ..._solvers import scalar
from ..._solvers.adversary import most_in_reach
from ..._solvers.scalar import BOTTOM, BY_BOTTOM, BY_HI, BY_LO, BY_TOP, HI, LO, TOP
from .. import formulas
from ..radii import flat_rate, local_values
from ..rule import Rule, budget, is_flat, outer_edge_in, spacing_in
from .weights import (
    ANSWERED,
    LEAST_WEIGHT,
    UNUSUAL,
    edges_in,
    pull_edges,
    pull_weights,
    scale,
    weigh,
)

# The rows of a thread's scratch, after the scalar solver's.
FIELDS = scalar.FIELDS + 5
DISTANCE, SLOPE, RADIUS, TARGET, SPARE = range(scalar.FIELDS, FIELDS)
BY_RADIUS = SPARE
# What sets a target's radius: the local deviation, theta, or the spread within rank 2k.
DEVIATION, COST, SPREAD = range(3)


class Targets(NamedTuple):
    """How far targets may move, and what is estimated of them."""

    measure: int
    size: float  # So many deviations, or theta.
    is_default: bool  # The deviations then grow with rho, and a flat query has none.
    confined: bool
    least: float
    most: float
    level: float  # Of the quantile, or `scalar.SQUARED`.


@compiled
def _weigh_group(
    rows: ndarray, distances: ndarray, weights: ndarray, is_all: bool, rule: Rule
) -> tuple[int, Value, Value]:
    """As `weigh`, into the scratch, for a group's (G, M) distances and any weights."""
    lo, hi = rows[LO], rows[HI]
    load(distances, distances.shape[1], rows[DISTANCE])
    count, flat, verdict = weigh(rows[DISTANCE], rule, is_all, lo, hi)
    if len(weights):
        load(weights, count, rows[SPARE])
        scale(lo, hi, rows[SPARE], count)
    is_usual = lo[0] > LEAST_WEIGHT if rule.decay else hi[0] > 0
    verdict = where(is_usual, verdict, UNUSUAL)
    meet()
    # An unusual query's lane still holds a problem like any other.
    lo[0], hi[0] = where(is_usual, lo[0], 1), where(is_usual, hi[0], 1)
    return count if any_of(verdict == ANSWERED) else 1, flat, verdict


@compiled
def _scatter_of(
    rows: ndarray, rule: Rule, moves: Targets, count: int
) -> tuple[Value, Value, Value, Value]:
    """Of the targets that set the radii: their local deviation, variance and extreme inliers."""
    near, outer = rows[TARGET], outer_edge_in(rows[DISTANCE], rule)
    deviation = variance = least = most = total = number = zero_like(outer)
    if moves.measure == COST or not moves.size:
        return deviation, variance, least, most
    values = rows[BOTTOM:]  # They are free until the targets have their ends.
    edge = outer
    if moves.measure == DEVIATION and not rule.decay:  # The reach without any smoothing.
        edge = max(edges_in(rows[DISTANCE], rule)[3], rows[DISTANCE, 0])
    for i in own(count):
        counts = rows[HI, i] > 0 if rule.decay else rows[DISTANCE, i] <= edge
        values[0, i] = where(counts, near[i], math.inf)
    below, above, typical, least, most = local_values(values, count)
    if moves.measure == SPREAD:
        for i in range(count):
            total += where(values[0, i] < math.inf, near[i] - near[0], 0.0)
            number += where(values[0, i] < math.inf, 1.0, 0.0)
        for i in range(count):
            offset = where(values[0, i] < math.inf, near[i] - near[0] - total / number, 0.0)
            variance += offset * offset / number
    return formulas.local_radius(below, above, typical), variance, least, most


@compiled
def _fill_radii(
    rows: ndarray, rule: Rule, moves: Targets, count: int, flat: Value, found: tuple[Value, ...]
) -> None:
    """From what `_scatter_of` found."""
    (deviation, variance, least, most), distances = found, rows[DISTANCE]
    if moves.measure == DEVIATION:
        radius = where(flat & moves.is_default, 0.0, moves.size * deviation)
        for i in own(count):
            confined = formulas.confined(radius, rows[TARGET, i], least, most)
            rows[RADIUS, i] = confined if moves.confined else radius
        return
    gamma, rho, _, _ = edges_in(distances, rule)
    rate = flat_rate(math.sqrt(variance), deviation, spacing_in(distances, gamma, rule), rule)
    for i in own(count):
        left = budget(distances[i], gamma, rho)
        rows[RADIUS, i] = left / moves.size if moves.measure == COST else left * rate


@compiled
def _pull(rows: ndarray, rule: Rule, moves: Targets, count: int, is_answered: Value) -> Value:
    """From the gradient in lo, hi and the radii to the slopes. That in rho's logarithm."""
    distances, slopes = rows[DISTANCE], rows[SLOPE]
    gamma, rho, edge, _ = edges_in(distances, rule)
    by_gamma, by_rho, by_spacing = pull_weights(distances, rule, count, rows, slopes)
    by_size = by_budgets = by_outer_budgets = zero_like(gamma)
    for i in own(count):
        by_log_radius = rows[BY_RADIUS, i] * rows[RADIUS, i]
        by_size += by_log_radius
        if moves.measure != DEVIATION:
            by_budget = by_log_radius / max(budget(distances[i], gamma, rho), 1e-300)
            by_outer = where(distances[i] > gamma, by_budget, 0.0)
            slopes[i] -= by_outer
            by_budgets, by_outer_budgets = by_budgets + by_budget, by_outer_budgets + by_outer
    by_size, by_budgets, by_outer_budgets = summed((by_size, by_budgets, by_outer_budgets))
    if moves.measure == SPREAD:
        by_spacing -= by_size / max(spacing_in(distances, gamma, rule), 1e-300)
    gradient = by_gamma + by_outer_budgets, by_rho + by_budgets, by_spacing
    by_log_rho = pull_edges(distances, rule, gradient, slopes)
    by_log_rho += by_size if moves.is_default else 0.0
    has_slopes = is_answered & ~(is_flat(distances[0], edge) & (rule.decay > 0))
    for i in own(len(slopes)):
        slopes[i] = where(has_slopes, slopes[i], 0.0)
    return where(has_slopes, by_log_rho, 0.0)


@inlined
def load_group(
    rows: ndarray, group: slice, found: tuple[Any, ...], rule: Rule, moves: Targets
) -> tuple[int, Value]:
    """Pose the scalar problems of a group of `Found`. The most rows in reach, and the verdicts."""
    distances, indices, targets, weights, is_all = found
    hi, near, radii, places = rows[HI], rows[TARGET], rows[RADIUS], indices[group]
    count, flat, verdict = _weigh_group(rows, distances[group], weights[group], is_all, rule)
    read = distances.shape[1] if moves.measure == SPREAD else count
    for lane in range(width_of(rows)):
        lane_targets, lane_rows = in_lane(near, lane), places[min(lane, len(places) - 1)]
        for i in own(read):
            lane_targets[i] = targets[lane_rows[i]]
    _fill_radii(rows, rule, moves, count, flat, _scatter_of(rows, rule, moves, read))
    for i in own(count):  # As in `load_values`, a row out of reach copies the first.
        target = where(hi[i] > 0, near[i], near[0])
        radius = where(hi[i] > 0, radii[i], radii[0])
        rows[BOTTOM, i] = max(target - radius, moves.least)
        rows[TOP, i] = min(target + radius, moves.most)
    return count, verdict


@kernel
def regress(
    start: int,
    stop: int,
    distances: ndarray,
    indices: ndarray,
    targets: ndarray,
    weights: ndarray,
    is_all: bool,
    rule: Rule,
    estimates: ndarray,
    slopes: ndarray,
    by_log_rho: ndarray,
    verdicts: ndarray,
    moves: Targets,
    space: ndarray,
) -> None:
    """These groups' estimates, and unless `slopes` is empty, their gradients."""
    rows, wanted = opened(space), distances.shape[1]
    found = distances, indices, targets, weights, is_all
    for number in range(start, stop):
        group = group_at(rows, number)
        count, verdict = load_group(rows, group, found, rule, moves)
        minimum = scalar.minimum_of(rows, count, moves.level)
        for lane in range(len(verdicts[group])):
            bits = np.float64(lane_of(minimum.estimate, lane)).view(np.int64)
            bits = formulas.steadied(bits) if estimates.itemsize < 8 else bits
            estimates[group.start + lane] = np.int64(bits).view(np.float64)
            verdicts[group.start + lane] = lane_of(verdict, lane)
        if not len(slopes):
            continue
        scalar.differentiate(rows, count, moves.level, minimum, 1.0)
        for i in own(count):
            by_top = where(rows[TOP, i] < moves.most, rows[BY_TOP, i], 0.0)
            by_bottom = where(rows[BOTTOM, i] > moves.least, rows[BY_BOTTOM, i], 0.0)
            rows[BY_RADIUS, i] = by_top - by_bottom
        scatter(_pull(rows, rule, moves, count, verdict == ANSWERED), by_log_rho[group])
        store(rows[SLOPE], wanted, slopes[group])


@kernel
def pose(
    start: int,
    stop: int,
    distances: ndarray,
    targets: ndarray,
    weights: ndarray,
    is_all: bool,
    rule: Rule,
    moves: Targets,
    problem: ndarray,
    verdicts: ndarray,
    space: ndarray,
) -> None:
    """Fill in the radii, lo and hi of (Q, M, m) targets, where the (3, Q, M) `problem` has zeros.

    A query that is not answered gets its first row alone.
    """
    rows = opened(space)
    for number in range(start, stop):
        group = group_at(rows, number)
        count, flat, verdict = _weigh_group(rows, distances[group], weights[group], is_all, rule)
        read = distances.shape[1] if moves.measure == SPREAD else count
        squares = variances = zero = zero_like(verdict)
        for c in range(targets.shape[2]):
            load(targets[group, :, c], read, rows[TARGET])
            deviation, variance, _, _ = _scatter_of(rows, rule, moves, read)
            squares, variances = squares + deviation * deviation, variances + variance
        _fill_radii(rows, rule, moves, count, flat, (math.sqrt(squares), variances, zero, zero))
        for part, field in enumerate((RADIUS, LO, HI)):
            for i in own(count):
                rows[field, i] = where(verdict == ANSWERED, rows[field, i], 1.0 * (i == 0))
            store(rows[field], count, problem[part, group])
        scatter(verdict, verdicts[group])


@kernel
def pull_posed(
    start: int,
    stop: int,
    distances: ndarray,
    problem: ndarray,
    gradient: ndarray,
    rule: Rule,
    moves: Targets,
    slopes: ndarray,
    by_log_rho: ndarray,
    space: ndarray,
) -> None:
    """From the gradient in what `pose` filled in."""
    rows, wanted = opened(space), distances.shape[1]
    for number in range(start, stop):
        group = group_at(rows, number)
        count = most_in_reach(problem[2, group])
        load(distances[group], wanted, rows[DISTANCE])
        for part, (field, by_field) in enumerate(((RADIUS, BY_RADIUS), (LO, BY_LO), (HI, BY_HI))):
            load(problem[part, group], count, rows[field])
            load(gradient[part, group], count, rows[by_field])
        scatter(_pull(rows, rule, moves, count, rows[HI, 0] > 0), by_log_rho[group])
        store(rows[SLOPE], wanted, slopes[group])
