"""In a kernel: from a query's sorted distances to its rows' weights, and back for the gradient.

A kernel gives each query a verdict. It is `ANSWERED`, or `UNUSUAL` if the query needs the tensors,
as to break a tie. Any other is a radius that holds its reach, which may hold more rows.
"""

import math

from numpy import ndarray

from ..._runtime.compiling import compiled
from ..._runtime.elementwise import Value, where
from ..._runtime.lanes import any_of, zero_like
from ..._runtime.teams import leads, meet, own, summed
from ..._search import FAR
from ..._solvers.scalar import BY_HI, BY_LO, HI, LO
from ..rule import (
    RATIO,
    SPACING,
    Rule,
    edge_at,
    gamma_in,
    is_flat,
    outer_edge_in,
    rho_in,
    spacing_in,
    weights_of,
    with_ties,
)

ANSWERED, UNUSUAL = 0.0, math.inf
# Below this mandatory weight, the sums over the other classes would need more care.
LEAST_WEIGHT = 1e-6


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
    if rule.rho_unit == SPACING and not rule.decay:
        needed = max(needed, outer_edge_in(distances, rule))
        is_whole = distances[len(distances) - 1] > needed
    verdict = where(is_whole | is_all, ANSWERED, needed * (1 + 1e-9) + 1e-100)
    flat = is_flat(nearest, edges[2]) & (rule.decay > 0)
    return count, flat, where((nearest < FAR) & (nearest <= edges[3]), verdict, UNUSUAL)


@compiled
def scale(lo: ndarray, hi: ndarray, weights: ndarray, count: int) -> None:
    for i in own(count):
        lo[i], hi[i] = lo[i] * weights[i], hi[i] * weights[i]
    meet()


@compiled
def pull_weights(
    distances: ndarray, rule: Rule, count: int, rows: ndarray, slopes: ndarray
) -> tuple[Value, Value]:
    """From the gradient in lo and hi to that in the distances, and those in gamma and rho."""
    _, rho, edge, _ = edges_in(distances, rule)
    by_gamma = by_rho = zero_like(rho)
    for i in own(len(slopes)):
        slopes[i] = 0
    for i in own(count if rule.decay else 0):
        inside = edge - distances[i]
        upper = rows[BY_HI, i] * rows[HI, i] * rule.decay / max(inside, 1e-300)
        lower = rows[BY_LO, i] * rows[LO, i] * rule.decay / max(inside - 2 * rho, 1e-300)
        slopes[i] = -(upper + lower)
        by_gamma += upper + lower
        by_rho += upper - lower
    return summed((by_gamma, by_rho))


@compiled
def pull_edges(
    distances: ndarray, rule: Rule, gradient: tuple[Value, Value, Value], slopes: ndarray
) -> Value:
    """Pass the gradient in gamma, rho and the spacing on to the slopes. That in rho's logarithm."""
    by_gamma, by_rho, by_spacing = gradient
    (gamma, rho, _, _), by_unit, by_span = edges_in(distances, rule), rule.rho * by_rho, 0.0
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
