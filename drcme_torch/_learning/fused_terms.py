"""`terms.py` in kernels, for class labels and for scalar targets.

Each fills in the rows' losses, from their peers' weights and any estimates by the prototypes, and
gives their mean. It also writes their slopes: those in the distances take the place of the first
plane of weights.
"""

import math

import numpy as np
from numpy import ndarray

from .._engine.radii import value_at_rank
from .._runtime.compiling import compiled, inlined, kernel, kernel_with_nan
from .._runtime.elementwise import Value
from .._solvers.classes import share
from . import formulas
from .formulas import LEAST_AGREEMENT, PEER_WEIGHT, REAL_FLOOR, TINY, TOLERANCE

FIELDS = 4
OWN, OTHERS, CHANCE = range(3)
VALUE, RISING, FALLING, AGREEMENT = range(FIELDS)
LARGEST_EXPONENT = 700.0  # Of a float64. It is reached at 10^121 typical deviations.


@inlined
def _by_weights(by_share: float, own: float, others: float) -> tuple[Value, Value]:
    """From the slope in a share to those in the weight that agrees, and in the other weight."""
    factor = by_share / (np.float64(own) + others) ** 2
    return np.float32(factor * others), np.float32(-factor * own)


@inlined
def _fall(weight: Value) -> Value:
    """The slope of a soft weight in its row's distance."""
    return weight * (weight - np.float32(1))


@compiled
def _mean(losses: ndarray) -> float:
    total = 0.0
    for i in range(len(losses)):
        total += losses[i]
    return total / len(losses)


@kernel
def score_classes(
    planes: ndarray,
    labels: ndarray,
    tags: ndarray,
    logs: ndarray,
    rows: ndarray,
    by_logs: ndarray,
    losses: ndarray,
) -> float:
    count, weights, zero = len(labels), planes[0], np.float32(0)
    scored = low = 0.0
    for i in range(count):
        own = others = peers = agreeing = zero
        for j in range(count):
            agrees, is_peer = np.float32(labels[j] == labels[i]), np.float32(tags[j] != tags[i])
            own += weights[i, j] * agrees
            others += weights[i, j] * np.float32(labels[j] != labels[i])
            peers += is_peer
            agreeing += is_peer * agrees
        rows[OWN, i], rows[OTHERS, i], rows[CHANCE, i] = own, others, agreeing / (peers or 1)
        scored += agreeing > 0
        low += share(own, others, 0.0) < formulas.low_share(rows[CHANCE, i])
    noisiness, part = formulas.noisiness(low, scored), PEER_WEIGHT if len(logs) else 1.0
    for i in range(count):
        floor = formulas.low_share(rows[CHANCE, i]) * noisiness
        kept = max(share(rows[OWN, i], rows[OTHERS, i], 0.0), TINY)
        weight = part * (rows[CHANCE, i] > 0)
        losses[i] = weight * formulas.surprise(math.log(kept), floor)
        by_own, by_others = _by_weights(-weight / (kept + floor), rows[OWN, i], rows[OTHERS, i])
        label = labels[i]
        for j in range(count):
            weights[i, j] = (by_own if labels[j] == label else by_others) * _fall(weights[i, j])
    if not len(logs):
        return _mean(losses)
    level, low, shares = formulas.low_share(1 / logs.shape[1]), 0.0, rows[OWN]
    for i in range(count):
        shares[i] = math.exp(logs[i, labels[i]])
        low += shares[i] < level
    floor = level * formulas.noisiness(low, float(count))
    for i in range(count):
        losses[i] += formulas.surprise(float(logs[i, labels[i]]), floor)
        by_logs[i, labels[i]] = -shares[i] / (shares[i] + floor) if floor else -1.0
    return _mean(losses)


@kernel
def score_numbers(
    planes: ndarray,
    targets: ndarray,
    tags: ndarray,
    estimates: ndarray,
    rows: ndarray,
    by_estimates: ndarray,
    losses: ndarray,
) -> float:
    count, zero, one = len(targets), np.float32(0), np.float32(1)
    mean_error = _standardise(targets, rows)
    rising, falling = rows[RISING], rows[FALLING]
    narrow = rows[AGREEMENT].view(np.float32)
    agreement, values = narrow[:count], narrow[count:]
    for j in range(count):
        values[j] = rows[VALUE, j]
    for i in range(count):
        lo, hi, tag, value, up, down = (
            planes[0, i],
            planes[1, i],
            tags[i],
            values[i],
            rising[i],
            falling[i],
        )
        for j in range(count):
            agreement[j] = max(min(up * falling[j], down * rising[j]), math.exp(LEAST_AGREEMENT))
        own = others = mass = moment = peers = zero
        for j in range(count):
            own += lo[j] * agreement[j]
            others += hi[j] * (one - agreement[j])
            mass += hi[j]
            moment += hi[j] * (values[j] - value)
            peers += np.float32(tags[j] != tag)
        kept, miss, is_scored = max(share(own, others, 0.0), TINY), moment / mass, peers > 0
        losses[i] = is_scored * (formulas.surprise(math.log(kept), REAL_FLOOR) + abs(miss))
        by_own, by_others = _by_weights(-1 / (kept + REAL_FLOOR), own, others)
        by_moment = np.sign(miss) / mass
        for j in range(count):
            by_hi = by_others * (one - agreement[j]) + by_moment * (values[j] - value - miss)
            lo[j] = by_own * agreement[j] * _fall(lo[j]) + by_hi * _fall(hi[j])
    baseline = mean_error if mean_error > 2 * TINY**0.5 else 1.0
    for i in range(len(estimates)):
        error = estimates[i, 0] - targets[i]
        losses[i] += abs(error) / baseline
        by_estimates[i, 0] = np.sign(error) / baseline
    return _mean(losses)


@compiled
def _standardise(targets: ndarray, rows: ndarray) -> float:
    """Fill in the values, and the factors of their agreements. The mean error of the median."""
    count, sizes = len(targets), rows[VALUE]
    median, moved, total = value_at_rank(targets, count, float((count - 1) // 2))[0], 0, 0.0
    for i in range(count):
        sizes[moved] = size = abs(targets[i] - median)
        moved, total = moved + (size > 0), total + size
    typical = value_at_rank(sizes, moved, float((moved - 1) // 2))[0] if moved else 1.0
    for i in range(count):
        rows[VALUE, i] = value = math.asinh((targets[i] - median) / typical)
        rows[RISING, i] = math.exp(max(min(value / TOLERANCE, LARGEST_EXPONENT), -LARGEST_EXPONENT))
        rows[FALLING, i] = 1 / rows[RISING, i]
    return total / count


@kernel_with_nan
def pull_estimates(slopes: ndarray, grad: ndarray, by_estimates: ndarray) -> None:
    for i in range(len(slopes)):
        for j in range(slopes.shape[1]):
            by_estimates[i, j] = grad[i] * slopes[i, j]
