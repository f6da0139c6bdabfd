"""The kernel for classes: from sorted distances to log-probabilities, or to their gradient."""

import math

import numpy as np
from numpy import ndarray

from ..._runtime.compiling import compiled, kernel
from ..._runtime.llvm import rolled
from ..._runtime.teams import leads, meet, own, summed
from ..._solvers import scalar
from ..._solvers.classes import share
from ..._solvers.scalar import BY_HI, BY_LO, HI, LO
from .. import formulas
from ..formulas import FLOOR, LEAD
from ..rule import Rule
from .weights import ANSWERED, LEAST_WEIGHT, UNUSUAL, pull_edges, pull_weights, scale, weigh

# The rows of a thread's scratch, after the scalar solver's. Those from SLOTS on hold the slot of
# each class.
MANDATORY, IN_REACH, SHARE, BY_MANDATORY, BY_OTHERS = range(scalar.FIELDS, scalar.FIELDS + 5)
SLOT, CLASS, DIGEST, SLOTS = range(scalar.FIELDS + 5, scalar.FIELDS + 9)
NEAREST, TOTAL = BY_MANDATORY, BY_OTHERS
_MIXER = 0x5851F42D4C957F2D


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


@compiled
def _tie_winner(distances: ndarray, shares: ndarray, least: float, rows: ndarray) -> int:
    """The slot of the leading class that wins the tie-break; -1 unless the leaders are level.

    Every row must weigh 0 or 1. The sums are then those that the tensors find, to the bit.
    """
    rolled()
    integers, winner, lowest = rows.view(np.int64), -1, (0.0, 0.0, 0.0, 0)
    for s in range(len(shares)):
        rows[NEAREST, s], rows[TOTAL, s] = math.inf, 0
    for i in range(len(distances)):
        s = integers[SLOT, i]
        rows[NEAREST, s] = min(rows[NEAREST, s], distances[i])
        rows[TOTAL, s] += distances[i]
    for s in range(len(shares)):
        if shares[s] >= least:
            if winner >= 0 and shares[s] != shares[winner]:
                return -1
            costs = -rows[IN_REACH, s], rows[NEAREST, s], rows[TOTAL, s], integers[CLASS, s]
            winner, lowest = (s, costs) if winner < 0 or costs < lowest else (winner, lowest)
    return winner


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
    by_log_rho: ndarray,
    verdicts: ndarray,
    rows: ndarray,
) -> None:
    """Log-probabilities. Unless `slopes` is empty, `logs` is their gradient, to pass on to it."""
    mandatory, in_reach, shares = rows[MANDATORY], rows[IN_REACH], rows[SHARE]
    by_mandatory, by_others, integers = rows[BY_MANDATORY], rows[BY_OTHERS], rows.view(np.int64)
    slots, classes, slot_of = integers[SLOT], integers[CLASS], integers[SLOTS:].flat
    lo, hi, num_classes = rows[LO], rows[HI], logs.shape[1]
    for q in range(start, stop):
        count, flat, verdict = weigh(distances[q], rule, is_all, lo, hi)
        used, total, squares = 0, 0.0, 0.0
        if len(weights):
            scale(lo, hi, weights[q], count)
        by_reach = not (lo[0] or rule.decay)  # With no mandatory row, all in reach vote.
        count = count if verdict == ANSWERED and (lo[0] > LEAST_WEIGHT or by_reach) else 0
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
            others = max(total - in_reach[s], 0.0)
            shares[s] = in_reach[s] if by_reach else share(mandatory[s], others, 1.0)
        meet()
        votes = best = second = 0.0
        for s in range(used):
            votes += shares[s]
            best, second = max(best, shares[s]), max(second, min(best, shares[s]))
        least, winner = best * (1 - 2 * LEAD), -1
        if used and second >= least:
            near, winner = distances[q, :count], 0
            if leads() and (rule.decay or rule.smoothed_rows or len(weights)):
                winner = _lowest_twin(near, shares[:used], least, integers)
            elif leads():
                winner = _tie_winner(near, shares[:used], least, rows)
            (winner,) = summed((winner,))
        is_clear = second < least or winner >= 0
        verdicts[q] = verdict if is_clear or verdict != ANSWERED else UNUSUAL
        if len(slopes) and (flat or not is_clear):
            for i in own(slopes.shape[1]):
                slopes[q, i] = by_log_rho[q] = 0
        if not is_clear or (flat and len(slopes)):
            continue
        guess = formulas.guess_of(squares, total, num_classes) if rule.decay else FLOOR
        if not len(slopes):
            top, rest = formulas.probabilities(best / votes, guess, num_classes)
            lift = formulas.lift(top, top) if winner >= 0 else 0.0
            shrink = 1 / (1 + lift)
            rest = math.log(rest * shrink)
            for c in own(num_classes):
                logs[q, c] = rest
            for s in own(used):
                chance = formulas.probabilities(shares[s] / votes, guess, num_classes)[0]
                logs[q, classes[s]] = math.log((chance + lift * (s == winner)) * shrink)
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
            rows[BY_HI, i] = all_others - by_others[slots[i]] + by_concentration * (rule.decay > 0)
        by_edges = pull_weights(distances[q], rule, count, rows, slopes[q])
        by_log_rho[q] = pull_edges(distances[q], rule, by_edges, slopes[q])
