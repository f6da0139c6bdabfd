"""In a kernel: from a query's sorted distances to its rows' weights, and back for the gradient.

A kernel gives each query a verdict. It is `ANSWERED`, or `UNUSUAL` if the query needs the tensors,
as to break a tie. Any other is a radius that holds its reach, which may hold more rows.
"""

import math

from numpy import ndarray

from ..._runtime.compiling import compiled
from ..._runtime.elementwise import Value, sigmoid, where
from ..._runtime.lanes import any_of, zero_like
from ..._runtime.teams import leads, meet, own, summed
from ..._search import FAR
from ..._solvers.scalar import BY_HI, BY_LO, HI, LO
from ..rule import (
    RATIO,
    SPACING,
    TRAINING_TAIL,
    Rule,
    edge_at,
    gamma_in,
    is_flat,
    outer_edge_in,
    own_smoothing,
    rho_in,
    soft_depths,
    soft_reach,
    spacing_in,
    weights_of,
    with_ties,
)

ANSWERED, UNUSUAL = 0.0, math.inf
# Below this mandatory weight, the sums over the other classes would need more care.
LEAST_WEIGHT = 1e-6
# Above this, no number of rows that the kernels take can bring `MANDATORY_FLOOR` into play.
LEAST_SOFT_WEIGHT = 1e-4


@compiled
def edges_in(distances: ndarray, rule: Rule) -> tuple[Value, Value, Value, Value]:
    """Gamma, rho, and the edge and the reach at their sum."""
    gamma = gamma_in(distances, rule)
    gamma = gamma if rule.gamma < 0 else zero_like(gamma) + rule.gamma
    rho = rho_in(distances, gamma, spacing_in(distances, gamma, rule), rule)
    return gamma, rho, edge_at(gamma + rho, rule), with_ties(gamma + rho, rule.slack)


@compiled
def weigh(
    distances: ndarray, rule: Rule, is_all: bool, lo: ndarray, hi: ndarray
) -> tuple[int, Value, Value]:
    """Fill lo and hi. The most rows in reach, whether each query is flat, and its verdict."""
    edges, nearest, count = edges_in(distances, rule), distances[0], 0
    for i in own(len(distances)):
        lo[i], hi[i] = weights_of(distances[i], nearest, edges, rule)
        count += any_of(hi[i] > 0)
    (count,) = summed((count,))
    needed, is_whole = edges[3], hi[len(distances) - 1] == 0
    is_usual = (nearest < FAR) & (nearest <= edges[3])
    if rule.smoothed_rows:
        count, needed, has_weight = _soften(distances, edges, rule, lo, hi)
        is_usual &= has_weight
    if rule.smoothed_rows or (rule.rho_unit == SPACING and not rule.decay):
        needed = max(needed, outer_edge_in(distances, rule))
        is_whole = distances[len(distances) - 1] > needed
    verdict = where(is_whole | is_all, ANSWERED, needed * (1 + 1e-9) + 1e-100)
    flat = is_flat(nearest, edges[2]) & (rule.decay > 0)
    return count, flat, where(is_usual, verdict, UNUSUAL)


@compiled
def _smoothing_in(distances: ndarray, rule: Rule) -> tuple[Value, Value]:
    """Whether there is any, and its width, or else 1."""
    smoothing = own_smoothing(spacing_in(distances, gamma_in(distances, rule), rule), rule)
    return smoothing > 0, where(smoothing > 0, smoothing, 1.0)


@compiled
def _soften(
    distances: ndarray, edges: tuple[Value, ...], rule: Rule, lo: ndarray, hi: ndarray
) -> tuple[int, Value, Value]:
    """Smooth lo and hi. The most rows in reach, that reach, and whether enough is mandatory."""
    gamma, rho, _, reach = edges
    is_soft, smoothing = _smoothing_in(distances, rule)
    mandatory = sigmoid(soft_depths(distances[0], gamma, rho, smoothing)[0])
    has_weight, count = ~is_soft | (mandatory > LEAST_SOFT_WEIGHT), 0
    dropped = TRAINING_TAIL * where(has_weight, mandatory, 1.0)
    reach = where(is_soft, soft_reach(reach, smoothing, rule.smoothed_rows, dropped, rule), reach)
    for i in own(len(distances)):
        if any_of(distances[i] <= reach):
            inner, outer = soft_depths(distances[i], gamma, rho, smoothing)
            is_kept = is_soft & (distances[i] <= reach)
            lo[i], hi[i] = (
                where(is_kept, sigmoid(inner), lo[i]),
                where(is_kept, sigmoid(outer), hi[i]),
            )
            count += 1
    return summed((count,))[0], reach, has_weight


@compiled
def scale(lo: ndarray, hi: ndarray, weights: ndarray, count: int) -> None:
    for i in own(count):
        lo[i], hi[i] = lo[i] * weights[i], hi[i] * weights[i]
    meet()


@compiled
def pull_weights(
    distances: ndarray, rule: Rule, count: int, rows: ndarray, slopes: ndarray
) -> tuple[Value, Value, Value]:
    """From the gradient in lo and hi to the slopes. That in gamma, rho and the spacing."""
    gamma, rho, edge, _ = edges_in(distances, rule)
    by_gamma = by_rho = by_spacing = zero_like(rho)
    for i in own(len(slopes)):
        slopes[i] = 0
    for i in own(count if rule.decay else 0):
        inside = edge - distances[i]
        upper = rows[BY_HI, i] * rows[HI, i] * rule.decay / max(inside, 1e-300)
        lower = rows[BY_LO, i] * rows[LO, i] * rule.decay / max(inside - 2 * rho, 1e-300)
        slopes[i] = -(upper + lower)
        by_gamma += upper + lower
        by_rho += upper - lower
    if rule.smoothed_rows:
        smoothing = _smoothing_in(distances, rule)[1]
        for i in own(count):  # A weight that is not soft is 0 or 1, and has no slope.
            upper = rows[BY_HI, i] * rows[HI, i] * (1 - rows[HI, i]) / smoothing
            lower = rows[BY_LO, i] * rows[LO, i] * (1 - rows[LO, i]) / smoothing
            slopes[i] = -(upper + lower)
            by_gamma += upper + lower
            by_rho += upper - lower
            by_spacing += slopes[i] * (gamma - distances[i]) + (lower - upper) * rho
        by_spacing /= smoothing * rule.k
    return summed((by_gamma, by_rho, by_spacing))


@compiled
def pull_edges(
    distances: ndarray, rule: Rule, gradient: tuple[Value, Value, Value], slopes: ndarray
) -> Value:
    """Pass the gradient in gamma, rho and the spacing on to the slopes. That in rho's logarithm."""
    by_gamma, by_rho, by_spacing = gradient
    (gamma, rho, _, _), by_unit, by_span = edges_in(distances, rule), rule.rho * by_rho, 0.0
    by_unit = where((rho == 0) & rule.is_guarded, 0.0, by_unit)
    if rule.rho_unit == RATIO:
        by_gamma += by_unit
    elif rule.rho_unit == SPACING:
        is_capped = (spacing_in(distances, gamma, rule) >= gamma - distances[0]) & (rule.decay > 0)
        by_span = where(is_capped, by_unit, 0.0)
        by_spacing += where(is_capped, 0.0, by_unit * rule.stretch)
    if leads():
        slopes[rule.k - 1] += (by_gamma if rule.gamma < 0 else 0.0) + by_span - by_spacing
        slopes[rule.outer_rank - 1] += by_spacing
        slopes[0] -= by_span
    return by_rho * rho
