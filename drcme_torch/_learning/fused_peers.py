"""`peers.py` in kernels: from a batch's products to its soft edges, and the gradient back."""

import math

import numpy as np
from numpy import ndarray

from .._engine.rule import soft_depths
from .._runtime.compiling import kernel, kernel_with_nan
from . import formulas
from .formulas import FARTHEST, RHO, TINY

# The numbers that are kept for each row, and for the batch.
FIELDS = 3
SQUARE, NEAREST, PULLS = range(FIELDS)
PAIRS, MEAN, DEVIATION, SMOOTHING = range(4)
# Smaller slopes would end as subnormal numbers, which are very slow.
NEGLIGIBLE = np.float32(1e-20)
LARGEST = 1e30  # Of the sum of the points' squared lengths.
NO_PEER_BITS = np.float32(LARGEST).view(np.int32)


@kernel_with_nan
def centre(points: ndarray, mean: ndarray, centred: ndarray) -> bool:
    """Take off the mean, or products would lose a spread to an offset. Whether they stay finite."""
    for c in range(len(mean)):
        mean[c] = 0
    for i in range(len(points)):
        for c in range(len(mean)):
            mean[c] += points[i, c] * (1 / len(points))
    total = 0.0
    for i in range(len(points)):
        for c in range(len(mean)):
            centred[i, c] = offset = points[i, c] - mean[c]
            total += offset * offset
    return total < LARGEST


@kernel
def measure(
    distances: ndarray,
    labels: ndarray,
    fineness: float,
    tags: ndarray,
    rows: ndarray,
    batch: ndarray,
    inside: ndarray,
) -> None:
    """Turn the points' products into distances, and find how far inside its edge each peer lies.

    In the worst case that edge is gamma - rho for a row that agrees, and gamma + rho for another.
    Targets that agree in part have no `labels`, and `inside` gets a plane for each edge.
    """
    count, squares, zero = len(tags), rows[SQUARE], np.float32(0)
    for i in range(count):
        squares[i] = distances[i, i]
    pairs = total = scatter = 0.0
    for i in range(count):
        own, tag, square = distances[i], tags[i], squares[i]
        for j in range(count):
            own[j] = np.sqrt(max(square + squares[j] - (own[j] + own[j]), zero))
        peers, length, nearest = zero, zero, NO_PEER_BITS
        bits = own.view(np.int32)  # Distances are ordered as their bits are, which is quicker.
        for j in range(count):
            is_peer = tags[j] != tag
            peers += np.float32(is_peer)
            length += own[j] * np.float32(is_peer)
            nearest = min(nearest, bits[j] if is_peer else NO_PEER_BITS)
        rows[NEAREST, i] = np.int32(nearest).view(np.float32)
        pairs, total = pairs + float(peers), total + float(length)
    pairs = max(pairs, 1.0)
    mean = np.float32(total / pairs)
    for i in range(count):
        own, tag, square = distances[i], tags[i], zero
        for j in range(count):
            square += (own[j] - mean) * (own[j] - mean) * np.float32(tags[j] != tag)
        scatter += float(square)
    deviation = math.sqrt(max(scatter / pairs, TINY))
    batch[PAIRS], batch[MEAN], batch[DEVIATION] = pairs, mean, deviation
    batch[SMOOTHING] = formulas.smoothing_of(mean, deviation) * fineness

    unit, farthest, rho = np.float32(1 / batch[SMOOTHING]), np.float32(FARTHEST), np.float32(RHO)
    for i in range(count):
        own, tag, nearest, depths = distances[i], tags[i], rows[NEAREST, i], inside[0, i]
        for j in range(count):
            beyond = min((own[j] - nearest) * unit, farthest)
            depths[j] = beyond if tags[j] != tag else farthest
        if not len(labels):
            for j in range(count):
                depths[j], inside[1, i, j] = soft_depths(depths[j], zero, rho, np.float32(1))
            continue
        label = labels[i]
        for j in range(count):
            inner, outer = soft_depths(depths[j], zero, rho, np.float32(1))
            depths[j] = inner if labels[j] == label else outer


@kernel
def pull_points(
    distances: ndarray,
    by_beyond: ndarray,
    tags: ndarray,
    rows: ndarray,
    batch: ndarray,
    grad: ndarray,
    mixing: ndarray,
) -> None:
    """The gradient in the points is (mixing + its transpose) times the points.

    `by_beyond` has the slopes of each row's loss in how far its peers lie beyond the nearest.
    """
    count, zero, one = len(tags), np.float32(0), np.float32(1)
    unit, by_smoothing = np.float32(1 / batch[SMOOTHING]), 0.0
    for i in range(count):
        own, slopes, tag = distances[i], mixing[i], tags[i]
        nearest, by_nearest, moment, ties = rows[NEAREST, i], zero, zero, zero
        for j in range(count):
            slope, beyond, is_peer = by_beyond[i, j], (own[j] - nearest) * unit, tags[j] != tag
            counts = is_peer & (beyond < np.float32(FARTHEST)) & (abs(slope) > NEGLIGIBLE)
            slopes[j] = slope = slope if counts else zero
            by_nearest -= slope
            moment += slope * (beyond if counts else zero)
            ties += np.float32(is_peer & (own[j] == nearest))
        by_nearest, scale = by_nearest / (ties if ties else one), grad[i] * unit
        for j in range(count):
            is_nearest = (tags[j] != tag) & (own[j] == nearest)
            slopes[j] = (slopes[j] + (by_nearest if is_nearest else zero)) * scale
        by_smoothing -= moment * scale

    # The smoothing is a multiple of either the deviation or the mean.
    mean, deviation, smoothing = np.float32(batch[MEAN]), batch[DEVIATION], batch[SMOOTHING]
    by_each = by_smoothing * smoothing / batch[PAIRS] if mean > 0 else 0.0
    by_deviation = formulas.smoothing_of(batch[MEAN], deviation) == formulas.SMOOTHING * deviation
    shift = np.float32(0 if by_deviation or not by_each else by_each / mean)
    tilt = np.float32(by_each / deviation**2 if by_deviation else 0)
    pulls = rows[PULLS]
    for i in range(count):
        pulls[i] = 0
    for i in range(count):
        own, slopes, tag, total = distances[i], mixing[i], tags[i], zero
        for j in range(count):
            pull = (slopes[j] + shift + tilt * (own[j] - mean)) / own[j]
            pull = pull if (tags[j] != tag) & (own[j] > 0) else zero
            slopes[j] = -pull
            pulls[j] += pull
            total += pull
        pulls[i] += total
    for i in range(count):
        mixing[i, i] = pulls[i] / 2
