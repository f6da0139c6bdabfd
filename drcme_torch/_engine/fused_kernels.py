"""From a query's sorted distances to its answer, or to the gradient in those distances.

A kernel marks as `unusual`, and skips, a query that needs the general path: one whose reach
ends at its nearest row or beyond the rows found, or whose classes tie.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from .._runtime.compiling import compiled, kernel
from .._runtime.elementwise import where
from .._runtime.lanes import WIDTH, Value, any_of, group_at, in_lane, lane_of, load, opened, store
from .._solvers import scalar
from .._solvers.classes import share
from .._solvers.scalar import BOTTOM, BY_BOTTOM, BY_HI, BY_LO, BY_TOP, HI, LO, TOP
from . import formulas
from .classes import LEAD
from .radii import local_values

# Below this mandatory weight, the sums over the other classes would need more care.
LEAST_WEIGHT = 1e-6
# The rows of a thread's scratch, after the scalar solver's.
FIELDS = scalar.FIELDS + 5
DISTANCE, SLOPE, RADIUS, TARGET, SPARE = range(scalar.FIELDS, FIELDS)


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
    # At decay 0 these three take the place of the spacing and the deviations.
    rho: float
    rho_ratio: float
    theta: float


@compiled
def _edges(distances: ndarray, rule: Rule) -> tuple[Value, Value, Value]:
    """The falling edge, rho, and whether the spacing is what set rho."""
    gamma = distances[rule.k - 1]
    spacing, span = (distances[rule.outer_rank - 1] - gamma) * rule.stretch, gamma - distances[0]
    rho = formulas.falling_rho(rule.rho_spacing, spacing, span)
    return formulas.without_ties(gamma + rho, rule.slack), rho, spacing < span


@compiled
def _weigh(distances: ndarray, rule: Rule, lo: ndarray, hi: ndarray) -> tuple[int, Value]:
    """Fill lo and hi. The most rows in reach, and whether the query is a usual one."""
    edge, rho, _ = _edges(distances, rule)
    span = edge - distances[0]
    unit, count = 1 / where(span > 0, span, 1.0), 0
    for i in range(len(distances)):
        lo[i], hi[i] = formulas.falling_weights(
            (edge - distances[i]) * unit, rho * unit, rule.decay
        )
        count += any_of(hi[i] > 0)
    return count, lo[0] > LEAST_WEIGHT


@compiled
def _unweigh(distances: ndarray, rule: Rule, count: int, rows: ndarray, grad: ndarray) -> None:
    """From the gradient in lo and hi to the gradient in the distances."""
    edge, rho, by_spacing = _edges(distances, rule)
    by_edge = by_rho = 0.0
    for i in range(count):
        inside = edge - distances[i]
        upper = rows[BY_HI, i] * rows[HI, i] * rule.decay / max(inside, 1e-300)
        lower = rows[BY_LO, i] * rows[LO, i] * rule.decay / max(inside - 2 * rho, 1e-300)
        grad[i] = -(upper + lower)
        by_edge += upper + lower
        by_rho += upper - lower
    for i in range(count, len(grad)):
        grad[i] = 0
    by_rho *= rule.rho_spacing * where(by_spacing, rule.stretch, 1.0)
    grad[rule.k - 1] += by_edge + where(by_spacing, -by_rho, by_rho)
    grad[rule.outer_rank - 1] += where(by_spacing, by_rho, 0.0)
    grad[0] -= where(by_spacing, 0.0, by_rho)


@compiled
def _weigh_as_the_paper(rows: ndarray, rule: Rule) -> tuple[int, Value]:
    """As `_weigh`, and fill the radii. A query is unusual if its last row is in reach."""
    distances, count = rows[DISTANCE], 0
    gamma = distances[rule.k - 1]
    rho = rule.rho + rule.rho_ratio * gamma
    for i in range(len(distances)):
        is_mandatory, in_reach = formulas.paper_membership(distances[i], gamma, rho, rule.slack)
        rows[LO, i], rows[HI, i] = where(is_mandatory, 1.0, 0.0), where(in_reach, 1.0, 0.0)
        rows[RADIUS, i] = formulas.budget(distances[i], gamma, rho) / rule.theta
        count += any_of(in_reach)
    return count, ~in_reach


@compiled
def _unweigh_as_the_paper(rows: ndarray, rule: Rule, count: int) -> None:
    """From the gradient in the targets' ends, through their radii, to that in the distances."""
    distances, slopes, by_gamma = rows[DISTANCE], rows[SLOPE], 0.0
    for i in range(len(distances)):
        slopes[i] = 0
    for i in range(count):
        by_budget = where(rows[RADIUS, i] > 0, rows[BY_TOP, i] - rows[BY_BOTTOM, i], 0) / rule.theta
        slopes[i] = where(distances[i] > distances[rule.k - 1], -by_budget, 0.0)
        by_gamma += rule.rho_ratio * by_budget - slopes[i]
    slopes[rule.k - 1] += by_gamma


@compiled
def _local_radii(rows: ndarray, rule: Rule, count: int) -> None:
    radius = least = most = 0.0
    if rule.deviations:
        below, above, typical, least, most = local_values(rows[TARGET:], count)
        radius = rule.deviations * formulas.local_radius(below, above, typical)
    for i in range(count):
        confined = formulas.confined(radius, rows[TARGET, i], least, most)
        rows[RADIUS, i] = confined if rule.confined else radius


@kernel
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
    space: ndarray,
) -> None:
    """These groups' estimates, and unless `slopes` is empty, their slopes in the distances."""
    rows, wanted = opened(space), distances.shape[1]
    lo, hi, near, radii = rows[LO], rows[HI], rows[TARGET], rows[RADIUS]
    for number in range(start, stop):
        group = group_at(rows, number)
        found, size = indices[group], len(indices[group])
        load(distances[group], wanted, rows[DISTANCE])
        if rule.decay:
            count, is_usual = _weigh(rows[DISTANCE], rule, lo, hi)
            # An unusual query gets one row, so that its lane holds a problem like any other.
            lo[0], hi[0] = where(is_usual, lo[0], 1), where(is_usual, hi[0], 1)
            count = max(count, 1)
        else:
            count, is_usual = _weigh_as_the_paper(rows, rule)
            is_usual |= wanted == len(targets)
        for lane in range(WIDTH):
            own_targets, own_rows = in_lane(near, lane), found[min(lane, size - 1)]
            for i in range(count):
                own_targets[i] = targets[own_rows[i]]
        for i in range(count):
            near[i] = where(hi[i] > 0, near[i], math.inf)
        if rule.decay:
            _local_radii(rows, rule, count)
        for i in range(count):  # As in `load_values`, a row out of reach copies the first.
            rows[BOTTOM, i] = where(hi[i] > 0, near[i] - radii[i], near[0] - radii[0])
            rows[TOP, i] = where(hi[i] > 0, near[i] + radii[i], near[0] + radii[0])
        minimum = scalar.minimum_of(rows, count, rule.level)
        for lane in range(size):
            bits = formulas.steadied(np.float64(lane_of(minimum.estimate, lane)).view(np.int64))
            estimates[group.start + lane] = np.int64(bits).view(np.float64)
            unusual[group.start + lane] = not lane_of(is_usual, lane)
        if not len(slopes):
            continue
        scalar.differentiate(rows, count, rule.level, minimum, 1.0)
        if rule.decay:
            _unweigh(rows[DISTANCE], rule, count, rows, rows[SLOPE])
        else:
            _unweigh_as_the_paper(rows, rule, count)
        for i in range(wanted):
            rows[SLOPE, i] = where(is_usual, rows[SLOPE, i], 0.0)
        store(rows[SLOPE], wanted, slopes[group])


@kernel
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
        (count, is_usual), used, total, squares = _weigh(distances[q], rule, lo, hi), 0, 0.0, 0.0
        for i in range(count if is_usual else 0):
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
