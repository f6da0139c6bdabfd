"""The loss of the usual batch in three kernels, in place of a hundred small tensor operations.

The usual batch has float32 embeddings on the CPU, class labels, the Euclidean or cosine distance
and the default smoothing. A test compares it with `terms.py`, which serves every other batch.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._engine.membership import soft_weight
from .._engine.rule import soft_depths
from .._inputs.options import Options
from .._runtime.compiling import kernel, kernel_with_nan
from .._runtime.first_order import refuse_second_derivative
from .._search.distances import unit_length
from .._solvers.classes import share
from . import formulas
from .formulas import FARTHEST, PEER_WEIGHT, RHO, TINY

# The numbers that are kept for each row, and for the batch.
FIELDS = 8
SQUARE, NEAREST, OWN, OTHERS, CHANCE, BY_SHARE, BY_LOG, PULLS = range(FIELDS)
PAIRS, MEAN, DEVIATION, SMOOTHING = range(4)
# Smaller slopes would end as subnormal numbers, which are very slow.
NEGLIGIBLE = np.float32(1e-20)
LARGEST = 1e30  # Of the sum of the points' squared lengths.
NO_PEER_BITS = np.float32(LARGEST).view(np.int32)
_NO_LOGS = np.empty((0, 0), np.float32)


def is_usual(points: Tensor, targets: Tensor, options: Options) -> bool:
    return (
        type(points) is Tensor
        and points.is_cpu
        and points.dtype == torch.float32
        and options.num_classes is not None
        and targets.ndim == 1
        and options.distance in ("euclidean", "cosine")
        and options.smoothing is None
    )


def class_losses(
    points: Tensor, labels: Tensor, tags: Tensor, logs: Tensor | None, options: Options
) -> Tensor | None:
    """(B,): from the peers, and from the prototypes' (B, C) log-probabilities if there are any.

    None if the distances are not finite.
    """
    points = unit_length(points) if options.distance == "cosine" else points
    centred = points.detach()
    centred = centred - centred.mean(0)
    products = (centred @ centred.T).numpy()
    if not _in_range(products):
        return None
    rows = labels.numpy().copy(), tags.numpy().copy()  # A loader may reuse its tensors.
    return _ClassLosses.apply(points, logs, (centred, products, rows))


class _ClassLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, logs: Tensor | None, given: tuple[Any, ...]) -> Tensor:
        centred, distances, rows = given
        batch = *rows, np.empty((FIELDS, len(distances)), np.float32), np.empty(4)
        inside, losses = np.empty_like(distances), np.empty(len(distances), np.float32)
        _measure(distances, *batch, inside)
        weights = soft_weight(torch.from_numpy(inside)).numpy()
        known = _NO_LOGS if logs is None else logs.numpy(force=True)
        _score(weights, *batch, known, losses)
        ctx.state = centred, (distances, weights, *batch), known.shape
        return torch.from_numpy(losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        refuse_second_derivative()
        centred, state, shape = ctx.state
        by_logs, mixing = np.zeros(shape, np.float32), np.empty_like(state[0])
        _pull(*state, np.array(grad.numpy()), by_logs, mixing)
        half = torch.from_numpy(mixing)
        by_points = (half @ centred).addmm_(half.T, centred)
        return by_points, torch.from_numpy(by_logs) if len(by_logs) else None, None


@kernel_with_nan
def _in_range(products: ndarray) -> bool:
    total = 0.0
    for i in range(len(products)):
        total += products[i, i]
    return total < LARGEST


@kernel
def _measure(
    distances: ndarray,
    labels: ndarray,
    tags: ndarray,
    rows: ndarray,
    batch: ndarray,
    inside: ndarray,
) -> None:
    """Turn the points' products into distances, and find how far inside its edge each peer lies.

    In the worst case that edge is gamma - rho for a row that agrees, and gamma + rho for another.
    """
    count, squares, zero = len(labels), rows[SQUARE], np.float32(0)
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
    batch[SMOOTHING] = formulas.smoothing_of(mean, deviation)

    unit, farthest, rho = np.float32(1 / batch[SMOOTHING]), np.float32(FARTHEST), np.float32(RHO)
    for i in range(count):
        own, tag, label, nearest = distances[i], tags[i], labels[i], rows[NEAREST, i]
        for j in range(count):
            beyond = min((own[j] - nearest) * unit, farthest)
            beyond = beyond if tags[j] != tag else farthest
            inner, outer = soft_depths(beyond, zero, rho, np.float32(1))
            inside[i, j] = inner if labels[j] == label else outer


@kernel
def _score(
    weights: ndarray,
    labels: ndarray,
    tags: ndarray,
    rows: ndarray,
    batch: ndarray,
    logs: ndarray,
    losses: ndarray,
) -> None:
    """Each row's loss, and its slopes in the row's share and in its label's log-probability."""
    count, zero = len(labels), np.float32(0)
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
        rows[BY_SHARE, i] = -weight / (kept + floor)
    if not len(logs):
        return
    level, low = formulas.low_share(1 / logs.shape[1]), 0.0
    for i in range(count):
        rows[BY_LOG, i] = math.exp(logs[i, labels[i]])
        low += rows[BY_LOG, i] < level
    floor = level * formulas.noisiness(low, float(count))
    for i in range(count):
        losses[i] += formulas.surprise(float(logs[i, labels[i]]), floor)
        rows[BY_LOG, i] = -rows[BY_LOG, i] / (rows[BY_LOG, i] + floor) if floor else -1.0


@kernel
def _pull(
    distances: ndarray,
    weights: ndarray,
    labels: ndarray,
    tags: ndarray,
    rows: ndarray,
    batch: ndarray,
    grad: ndarray,
    by_logs: ndarray,
    mixing: ndarray,
) -> None:
    """The gradient in the points is (mixing + its transpose) times the points."""
    count, zero, one = len(labels), np.float32(0), np.float32(1)
    unit, by_smoothing = np.float32(1 / batch[SMOOTHING]), 0.0
    for i in range(len(by_logs)):
        by_logs[i, labels[i]] = grad[i] * rows[BY_LOG, i]
    for i in range(count):
        own, slopes, tag, label = distances[i], mixing[i], tags[i], labels[i]
        factor = rows[BY_SHARE, i] / (np.float64(rows[OWN, i]) + rows[OTHERS, i]) ** 2
        by_own, by_others = np.float32(factor * rows[OTHERS, i]), np.float32(-factor * rows[OWN, i])
        nearest, by_nearest, moment, ties = rows[NEAREST, i], zero, zero, zero
        for j in range(count):
            weight, beyond, is_peer = weights[i, j], (own[j] - nearest) * unit, tags[j] != tag
            slope = (by_own if labels[j] == label else by_others) * weight * (weight - one)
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
    by_deviation = smoothing == formulas.SMOOTHING * deviation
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
