"""From a query's sorted distances to its answer, or to the gradient in those distances.

A kernel marks as `unusual`, and skips, a query that needs the general path: one whose reach
ends at its nearest row, or whose classes tie.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from .._runtime.compiling import compiled
from .._solvers import scalar
from .._solvers.classes import share
from . import formulas
from .classes import LEAD
from .radii import pick_rows

# Below this mandatory weight, the sums over the other classes would need more care.
LEAST_WEIGHT = 1e-6
# An estimate midway between two float32 numbers, as the mean of two targets often is, could round
# either way. The general path decides, so that every call gives the same bits.
ROUNDING = 1e-13
# The rows of a thread's scratch, with a number for each row that was found.
LO, HI, TARGET, BOTTOM, TOP, SPARE, BY_BOTTOM, BY_TOP, BY_LO, BY_HI = range(10)
FIELDS = 10


class Rule(NamedTuple):
    """The numbers that `Edges` and `radii_of` work from."""

    k: int
    outer_rank: int
    stretch: float  # Turns the distance from rank k to the outer rank into the spacing.
    rho_spacing: float
    decay: float
    slack: float
    deviations: float  # The targets' radius.
    confined: bool
    level: float  # Of the quantile, or `scalar.SQUARED`.


@compiled
def _edges(distances: ndarray, rule: Rule) -> tuple[float, float, bool]:
    """The falling edge, rho, and whether the spacing is what set rho."""
    gamma = distances[rule.k - 1]
    spacing, span = (distances[rule.outer_rank - 1] - gamma) * rule.stretch, gamma - distances[0]
    rho = formulas.falling_rho(rule.rho_spacing, spacing, span)
    return formulas.without_ties(gamma + rho, rule.slack), rho, spacing < span


@compiled
def _weigh(distances: ndarray, rule: Rule, lo: ndarray, hi: ndarray) -> int:
    """Fill lo and hi. The number of rows in reach, or 0 for an unusual query."""
    edge, rho, _ = _edges(distances, rule)
    if not edge > distances[0]:
        return 0
    unit, decay, count = 1 / (edge - distances[0]), rule.decay, 0
    for i in range(len(distances)):
        lo[i], hi[i] = formulas.falling_weights((edge - distances[i]) * unit, rho * unit, decay)
        count += hi[i] > 0
    return count if lo[0] > LEAST_WEIGHT else 0


@compiled
def _unweigh(distances: ndarray, rule: Rule, count: int, space: ndarray, grad: ndarray) -> None:
    """From the gradient in lo and hi to the gradient in the distances."""
    edge, rho, by_spacing = _edges(distances, rule)
    by_edge = by_rho = 0.0
    for i in range(count):
        inside = edge - distances[i]
        upper = space[BY_HI, i] * space[HI, i] * rule.decay / inside
        lower = space[BY_LO, i] * space[LO, i] * rule.decay / max(inside - 2 * rho, 1e-300)
        grad[i] = -(upper + lower)
        by_edge += upper + lower
        by_rho += upper - lower
    by_rho *= rule.rho_spacing * (rule.stretch if by_spacing else 1.0)
    grad[rule.k - 1] += by_edge + (-by_rho if by_spacing else by_rho)
    grad[rule.outer_rank - 1 if by_spacing else 0] += by_rho if by_spacing else -by_rho


@compiled
def regress(
    start: int,
    stop: int,
    distances: ndarray,
    indices: ndarray,
    targets: ndarray,
    rule: Rule,
    estimates: ndarray,
    slopes: ndarray,
    unusual: ndarray,
    scratch: tuple[ndarray, ...],
) -> None:
    """Scalar estimates, and unless `slopes` is empty, their derivatives in the distances."""
    space, numbers, cuts = scratch
    rows = space[:, 0]
    levels, estimate, mix, one = numbers[0:1], numbers[1:2], numbers[2:3], numbers[3:4]
    levels[0], one[0] = rule.level, 1.0
    problem = space[BOTTOM], space[TOP], space[LO], space[HI], levels, estimate, mix, cuts
    for q in range(start, stop):
        count, near = _weigh(distances[q], rule, rows[LO], rows[HI]), rows[TARGET]
        if not count:
            unusual[q] = True
            continue
        for i in range(count):
            near[i] = targets[indices[q, i]]
        radius = least = most = 0.0
        if rule.deviations:
            below, above, typical, first, last = pick_rows(near, count, rows[SPARE])
            radius = rule.deviations * formulas.local_radius(
                near[below], near[above], near[typical]
            )
            least, most = near[first], near[last]
        for i in range(count):
            own = formulas.confined(radius, near[i], least, most) if rule.confined else radius
            rows[BOTTOM, i], rows[TOP, i] = near[i] - own, near[i] + own
        scalar.minimise_each(0, 1, *problem, space[SPARE])
        estimates[q], error = estimate[0], ROUNDING * abs(estimate[0])
        unusual[q] = np.float32(estimate[0] - error) != np.float32(estimate[0] + error)
        if len(slopes):
            for field in range(BY_BOTTOM, FIELDS):
                for i in range(count):
                    rows[field, i] = 0
            scalar.differentiate_each(0, 1, *problem, one, space[BY_BOTTOM:])
            _unweigh(distances[q], rule, count, rows, slopes[q])


@compiled
def classify(
    start: int,
    stop: int,
    distances: ndarray,
    indices: ndarray,
    labels: ndarray,
    rule: Rule,
    logs: ndarray,
    slopes: ndarray,
    unusual: ndarray,
    scratch: tuple[ndarray, ...],
) -> None:
    """Log-probabilities. Unless `slopes` is empty, `logs` is their gradient, to pass on to it."""
    rows, sums, slots, classes, slot_of = scratch
    mandatory, in_reach, shares, by_mandatory, by_others = (
        sums[0],
        sums[1],
        sums[2],
        sums[3],
        sums[4],
    )
    lo, hi, num_classes = rows[LO], rows[HI], logs.shape[1]
    for q in range(start, stop):
        count, used, total, squares = _weigh(distances[q], rule, lo, hi), 0, 0.0, 0.0
        for i in range(count):
            label = labels[indices[q, i]]
            slot = slot_of[label]  # Whatever an earlier query left there fails this check.
            if not (slot < used and classes[slot] == label):
                slot_of[label], classes[used], mandatory[used], in_reach[used] = used, label, 0, 0
                slot, used = used, used + 1
            slots[i] = slot
            mandatory[slot] += lo[i]
            in_reach[slot] += hi[i]
            total += hi[i]
            squares += hi[i] * hi[i]
        votes = best = second = 0.0
        for s in range(used):
            shares[s] = share(mandatory[s], max(total - in_reach[s], 0.0), 1.0)
            votes += shares[s]
            best, second = max(best, shares[s]), max(second, min(best, shares[s]))
        if not second < best * (1 - 2 * LEAD):
            unusual[q] = True
            continue
        guess = formulas.guess_of(squares, total, num_classes)
        whole = 1 + num_classes * guess
        if not len(slopes):
            rest = math.log(guess / whole)
            for c in range(num_classes):
                logs[q, c] = rest
            for s in range(used):
                logs[q, classes[s]] = math.log((shares[s] / votes + guess) / whole)
            continue

        by_all = by_votes = all_others = 0.0
        for c in range(num_classes):
            by_all += logs[q, c]
        by_guess = by_all / (guess * whole)
        for s in range(used):
            by_mandatory[s] = by_vote = logs[q, classes[s]] / (shares[s] / votes + guess)
            by_guess += by_vote - logs[q, classes[s]] / guess
            by_votes += by_vote * shares[s] / votes
        for s in range(used):
            weight = max(mandatory[s] + total - in_reach[s], 1e-300)
            by_share = (by_mandatory[s] - by_votes) / (votes * weight)
            by_mandatory[s], by_others[s] = by_share * (1 - shares[s]), -by_share * shares[s]
            all_others += by_others[s]
        for i in range(count):
            by_concentration = 2 * by_guess * guess * (hi[i] / squares - 1 / total)
            rows[BY_LO, i] = by_mandatory[slots[i]]
            rows[BY_HI, i] = all_others - by_others[slots[i]] + by_concentration
        _unweigh(distances[q], rule, count, rows, slopes[q])
