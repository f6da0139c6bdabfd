"""From a query's sorted distances to its answer, or to the gradient in those distances.

A kernel gives each query a verdict. It is `ANSWERED`, or `UNUSUAL` if the query needs the tensors,
as to break a tie. Any other is a radius that holds its reach, which may hold more rows.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from .._runtime.compiling import compiled, kernel
from .._runtime.elementwise import Value, where
from .._runtime.lanes import (
    any_of,
    group_at,
    in_lane,
    lane_of,
    load,
    opened,
    store,
    width_of,
    zero_like,
)
from .._runtime.llvm import rolled
from .._runtime.teams import leads, meet, own, summed
from .._search import FAR
from .._solvers import scalar
from .._solvers.classes import share
from .._solvers.scalar import BOTTOM, BY_BOTTOM, BY_HI, BY_LO, BY_TOP, HI, LO, TOP
from . import formulas
from .formulas import LEAD
from .radii import local_values
from .rule import (
    RATIO,
    Rule,
    budget,
    edge_at,
    gamma_in,
    is_flat,
    rho_in,
    spacing_in,
    weights_of,
    with_ties,
)

ANSWERED, UNUSUAL = 0.0, math.inf
# Below this mandatory weight, the sums over the other classes would need more care.
LEAST_WEIGHT = 1e-6
# The rows of a thread's scratch, after the scalar solver's.
FIELDS = scalar.FIELDS + 5
DISTANCE, SLOPE, RADIUS, TARGET, SPARE = range(scalar.FIELDS, FIELDS)
# For classes. The rows from SLOTS on hold the slot of each class.
MANDATORY, IN_REACH, SHARE, BY_MANDATORY, BY_OTHERS = range(FIELDS, FIELDS + 5)
SLOT, CLASS, DIGEST, SLOTS = range(FIELDS + 5, FIELDS + 9)
_MIXER = 0x5851F42D4C957F2D


class Targets(NamedTuple):
    """How far scalar targets may move, and what is estimated of them."""

    deviations: float  # Their radius, with decay.
    confined: bool
    theta: float  # Their cost, at decay 0.
    level: float  # Of the quantile, or `scalar.SQUARED`.


def scratch_shape(wanted: int, classes: int | None) -> tuple[int, int]:
    """Of one thread, or of one team."""
    return SLOTS + -(-classes // wanted) if classes else FIELDS, wanted


@compiled
def _edges(distances: ndarray, rule: Rule) -> tuple[Value, Value, Value, Value]:
    gamma = gamma_in(distances, rule)
    rho = rho_in(distances, gamma, spacing_in(distances, gamma, rule), rule)
    return gamma, rho, edge_at(gamma + rho, rule), with_ties(gamma + rho, rule.slack)


@compiled
def _weigh(
    distances: ndarray, rule: Rule, is_all: bool, lo: ndarray, hi: ndarray
) -> tuple[int, Value, Value]:
    """Fill lo and hi. The most rows in reach, whether each query is flat, and its verdict."""
    edges, nearest, count = _edges(distances, rule), distances[0], 0
    for i in own(len(distances)):
        lo[i], hi[i] = weights_of(distances[i], nearest, edges, rule)
        count += any_of(hi[i] > 0)
    (count,) = summed((count,))
    is_whole, radius = (hi[len(distances) - 1] == 0) | is_all, edges[3] * (1 + 1e-9) + 1e-100
    verdict = where(nearest < FAR, where(is_whole, ANSWERED, radius), UNUSUAL)
    return count, is_flat(nearest, edges[2]) & (rule.decay > 0), verdict


@compiled
def _scale(lo: ndarray, hi: ndarray, weights: ndarray, count: int) -> None:
    for i in own(count):
        lo[i], hi[i] = lo[i] * weights[i], hi[i] * weights[i]
    meet()


@compiled
def _pull_weights(distances: ndarray, rule: Rule, count: int, rows: ndarray, grad: ndarray) -> None:
    """From the gradient in lo and hi to that in the distances, with decay and a `rho_spacing`."""
    gamma, rho, edge, _ = _edges(distances, rule)
    by_edge = by_rho = 0.0
    for i in own(count):
        inside = edge - distances[i]
        upper = rows[BY_HI, i] * rows[HI, i] * rule.decay / max(inside, 1e-300)
        lower = rows[BY_LO, i] * rows[LO, i] * rule.decay / max(inside - 2 * rho, 1e-300)
        grad[i] = -(upper + lower)
        by_edge += upper + lower
        by_rho += upper - lower
    for i in own(len(grad) - count):
        grad[count + i] = 0
    by_edge, by_rho = summed((by_edge, by_rho))
    if not leads():
        return
    by_spacing = spacing_in(distances, gamma, rule) < gamma - distances[0]
    by_rho *= rule.rho * where(by_spacing, rule.stretch, 1.0)
    grad[rule.k - 1] += by_edge + where(by_spacing, -by_rho, by_rho)
    grad[rule.outer_rank - 1] += where(by_spacing, by_rho, 0.0)
    grad[0] -= where(by_spacing, 0.0, by_rho)


@compiled
def _pull_radii(rows: ndarray, rule: Rule, theta: float, count: int) -> None:
    """At decay 0: from the gradient in the targets' ends to that in the distances."""
    distances, slopes, by_gamma = rows[DISTANCE], rows[SLOPE], 0.0
    gamma, ratio = gamma_in(distances, rule), rule.rho if rule.rho_unit == RATIO else 0.0
    for i in own(len(distances)):
        slopes[i] = 0
    for i in own(count):
        by_budget = where(rows[RADIUS, i] > 0, rows[BY_TOP, i] - rows[BY_BOTTOM, i], 0) / theta
        slopes[i] = where(distances[i] > gamma, -by_budget, 0.0)
        by_gamma += ratio * by_budget - slopes[i]
    (by_gamma,) = summed((by_gamma,))
    if leads():
        slopes[rule.k - 1] += by_gamma


@compiled
def _fill_radii(rows: ndarray, rule: Rule, moves: Targets, count: int) -> None:
    if not rule.decay:
        gamma, rho, _, _ = _edges(rows[DISTANCE], rule)
        for i in own(count):
            rows[RADIUS, i] = budget(rows[DISTANCE, i], gamma, rho) / moves.theta
        return
    radius = least = most = zero_like(rows[TARGET, 0])
    if moves.deviations:
        below, above, typical, least, most = local_values(rows[TARGET:], count)
        radius = moves.deviations * formulas.local_radius(below, above, typical)
    for i in own(count):
        confined = formulas.confined(radius, rows[TARGET, i], least, most)
        rows[RADIUS, i] = confined if moves.confined else radius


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
    verdicts: ndarray,
    moves: Targets,
    space: ndarray,
) -> None:
    """These groups' estimates, and unless `slopes` is empty, their slopes in the distances."""
    rows, wanted = opened(space), distances.shape[1]
    lo, hi, near, radii = rows[LO], rows[HI], rows[TARGET], rows[RADIUS]
    for number in range(start, stop):
        group = group_at(rows, number)
        found, size = indices[group], len(indices[group])
        load(distances[group], wanted, rows[DISTANCE])
        count, flat, verdict = _weigh(rows[DISTANCE], rule, is_all, lo, hi)
        if len(weights):
            load(weights[group], count, rows[SPARE])
            _scale(lo, hi, rows[SPARE], count)
        if rule.decay:
            is_usual = lo[0] > LEAST_WEIGHT
            verdict = where(is_usual, verdict, UNUSUAL)
            meet()
            # An unusual query's lane still holds a problem like any other.
            lo[0], hi[0] = where(is_usual, lo[0], 1), where(is_usual, hi[0], 1)
        if not any_of(verdict == ANSWERED):
            count = 1
        for lane in range(width_of(rows)):
            lane_targets, lane_rows = in_lane(near, lane), found[min(lane, size - 1)]
            for i in own(count):
                lane_targets[i] = targets[lane_rows[i]]
        for i in own(count):
            near[i] = where(hi[i] > 0, near[i], math.inf)
        _fill_radii(rows, rule, moves, count)
        for i in own(count):  # As in `load_values`, a row out of reach copies the first.
            target = where(hi[i] > 0, near[i], near[0])
            radius = where(flat, 0.0, where(hi[i] > 0, radii[i], radii[0]))
            rows[BOTTOM, i], rows[TOP, i] = target - radius, target + radius
        minimum = scalar.minimum_of(rows, count, moves.level)
        for lane in range(size):
            bits = np.float64(lane_of(minimum.estimate, lane)).view(np.int64)
            bits = formulas.steadied(bits) if estimates.itemsize < 8 else bits
            estimates[group.start + lane] = np.int64(bits).view(np.float64)
            verdicts[group.start + lane] = lane_of(verdict, lane)
        if not len(slopes):
            continue
        scalar.differentiate(rows, count, moves.level, minimum, 1.0)
        if rule.decay:
            _pull_weights(rows[DISTANCE], rule, count, rows, rows[SLOPE])
        else:
            _pull_radii(rows, rule, moves.theta, count)
        for i in own(wanted):
            rows[SLOPE, i] = where((verdict == ANSWERED) & ~flat, rows[SLOPE, i], 0.0)
        store(rows[SLOPE], wanted, slopes[group])


@compiled
def _lowest_twin(distances: ndarray, shares: ndarray, least: float, rows: ndarray) -> int:
    """The slot of the lowest leading class, if the leaders' rows lie and weigh alike; else -1.

    No tie-break could tell such classes apart. `rows` is the scratch, read as integers.
    """
    rolled()
    digests, lowest = rows[DIGEST], -1
    for s in range(len(shares)):
        digests[s] = 0
    for i in range(len(distances)):
        slot, bits = rows[SLOT, i], np.float64(distances[i]).view(np.int64)
        digests[slot] = (digests[slot] * _MIXER + bits) * _MIXER + rows[HI, i]
    for s in range(len(shares)):
        if shares[s] >= least:
            if lowest >= 0 and digests[s] != digests[lowest]:
                return -1
            lowest = s if lowest < 0 or rows[CLASS, s] < rows[CLASS, lowest] else lowest
    return lowest


@kernel
def classify(
    start: int,
    stop: int,
    distances: ndarray,
    indices: ndarray,
    labels: ndarray,
    weights: ndarray,
    is_all: bool,
    rule: Rule,
    logs: ndarray,
    slopes: ndarray,
    verdicts: ndarray,
    rows: ndarray,
) -> None:
    """Log-probabilities. Unless `slopes` is empty, `logs` is their gradient, to pass on to it."""
    mandatory, in_reach, shares = rows[MANDATORY], rows[IN_REACH], rows[SHARE]
    by_mandatory, by_others, integers = rows[BY_MANDATORY], rows[BY_OTHERS], rows.view(np.int64)
    slots, classes, slot_of = integers[SLOT], integers[CLASS], integers[SLOTS:].flat
    lo, hi, num_classes = rows[LO], rows[HI], logs.shape[1]
    for q in range(start, stop):
        count, flat, verdict = _weigh(distances[q], rule, is_all, lo, hi)
        used, total, squares = 0, 0.0, 0.0
        if len(weights):
            _scale(lo, hi, weights[q], count)
        count = count if verdict == ANSWERED and lo[0] > LEAST_WEIGHT else 0
        for i in own(count):
            slots[i] = labels[indices[q, i]]
        meet()
        for i in range(count if leads() else 0):
            label = slots[i]
            slot = slot_of[label]  # Whatever was left there fails this check.
            if not (0 <= slot < used and classes[slot] == label):
                slot_of[label], classes[used], mandatory[used], in_reach[used] = used, label, 0, 0
                slot, used = used, used + 1
            slots[i] = slot
            mandatory[slot] += lo[i]
            in_reach[slot] += hi[i]
            total += hi[i]
            squares += hi[i] * hi[i]
        used, total, squares = summed((used, total, squares))
        for s in own(used):
            shares[s] = share(mandatory[s], max(total - in_reach[s], 0.0), 1.0)
        meet()
        votes = best = second = 0.0
        for s in range(used):
            votes += shares[s]
            best, second = max(best, shares[s]), max(second, min(best, shares[s]))
        least, twin = best * (1 - 2 * LEAD), -1
        if used and second >= least:
            near = distances[q, :count]
            twin = _lowest_twin(near, shares[:used], least, integers) if leads() else 0
            (twin,) = summed((twin,))
        is_clear = second < least or twin >= 0
        verdicts[q] = verdict if is_clear or verdict != ANSWERED else UNUSUAL
        if not is_clear or (flat and len(slopes)):
            for i in own(slopes.shape[1] if len(slopes) else 0):
                slopes[q, i] = 0
            continue
        guess = formulas.guess_of(squares, total, num_classes)
        if not len(slopes):
            top, rest = formulas.probabilities(best / votes, guess, num_classes)
            lift = formulas.lift(top, top) if twin >= 0 else 0.0
            shrink = 1 / (1 + lift)
            rest = math.log(rest * shrink)
            for c in own(num_classes):
                logs[q, c] = rest
            for s in own(used):
                chance = formulas.probabilities(shares[s] / votes, guess, num_classes)[0]
                logs[q, classes[s]] = math.log((chance + lift * (s == twin)) * shrink)
            continue

        by_all = by_votes = all_others = 0.0
        for c in own(num_classes):
            by_all += logs[q, c]
        by_guess = by_all / (guess * (1 + num_classes * guess))
        for s in own(used):
            by_mandatory[s] = by_vote = logs[q, classes[s]] / (shares[s] / votes + guess)
            by_guess += by_vote - logs[q, classes[s]] / guess
            by_votes += by_vote * shares[s] / votes
        by_guess, by_votes = summed((by_guess, by_votes))
        for s in own(used):
            weight = max(mandatory[s] + total - in_reach[s], 1e-300)
            by_share = (by_mandatory[s] - by_votes) / (votes * weight)
            by_mandatory[s], by_others[s] = by_share * (1 - shares[s]), -by_share * shares[s]
            all_others += by_others[s]
        (all_others,) = summed((all_others,))
        for i in own(count):
            by_concentration = 2 * by_guess * guess * (hi[i] / squares - 1 / total)
            rows[BY_LO, i] = by_mandatory[slots[i]]
            rows[BY_HI, i] = all_others - by_others[slots[i]] + by_concentration
        _pull_weights(distances[q], rule, count, rows, slopes[q])
