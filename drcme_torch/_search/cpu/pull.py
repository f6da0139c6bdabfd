"""The gradient of scanned distances, at a cost that follows the rows found and not the bank."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..._runtime.compiling import compiled_with_nan, kernel_with_nan
from ..._runtime.first_order import refuse_second_derivative
from ..._runtime.kernels import launch
from .heap import FAR
from .packing import COSINE, EUCLIDEAN, MANHATTAN, inverse_length

SAFE = 1e30  # Such numbers neither overflow nor vanish in float32.


class ScannedDistances(torch.autograd.Function):
    """The distances that `scan` found, as a function of the points and keys."""

    @staticmethod
    def forward(
        ctx: Any, points: Tensor, keys: Tensor, distances: Tensor, indices: Tensor, metric: int
    ) -> Tensor:
        ctx.save_for_backward(points, keys, distances, indices)
        ctx.metric = metric
        return distances.view_as(distances)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        points, keys, distances, indices = (
            tensor.numpy(force=True) for tensor in ctx.saved_tensors
        )
        to_keys, given = ctx.needs_input_grad[1], grad.contiguous().numpy()
        by_points, by_keys = pulled(points, keys, ctx.metric, distances, indices, given, to_keys)
        return by_points, by_keys, None, None, None


def pulled(
    points: ndarray,
    keys: ndarray,
    metric: int,
    distances: ndarray,
    indices: ndarray,
    grad: ndarray,
    to_keys: bool,
) -> tuple[Tensor, Tensor | None]:
    """From the gradient in the distances to that in the points, and if asked, in the keys."""
    inputs = points, keys, metric, distances, indices, grad
    by_points, work = np.empty_like(points), grad.size * points.shape[1] // 6
    total = partial(np.empty, points.shape[1])
    if not to_keys:
        launch(_pull_points, len(points), *inputs, by_points, work=work, scratch=total)
        return torch.from_numpy(by_points), None
    by_keys = np.zeros(keys.shape, keys.dtype)
    launch(_pull_both, len(keys), *inputs, by_points, by_keys, work=2 * work, scratch=total)
    return torch.from_numpy(by_points), torch.from_numpy(by_keys)


@kernel_with_nan
def _pull_points(
    start: int,
    stop: int,
    points: ndarray,
    keys: ndarray,
    metric: int,
    distances: ndarray,
    indices: ndarray,
    grad: ndarray,
    by_points: ndarray,
    total: ndarray,
) -> None:
    """Rows are taken in pairs, since reading and writing the total is most of the cost."""
    wanted = indices.shape[1]
    for q in range(start, stop):
        for c in range(len(total)):
            total[c] = 0
        point = points[q]
        for j in range(0, wanted, 2):
            k = min(j + 1, wanted - 1)
            a = _rate(grad[q, j], distances[q, j], metric)
            b = _rate(grad[q, k], distances[q, k], metric) if k > j else 0.0
            if a == 0 and b == 0:
                continue
            u, v = keys[indices[q, j]], keys[indices[q, k]]
            if metric == MANHATTAN:
                for c in range(len(total)):
                    total[c] += a * np.sign(point[c] - u[c]) + b * np.sign(point[c] - v[c])
                continue
            by_u, by_v = inverse_length(u, metric), inverse_length(v, metric)
            for c in range(len(total)):
                total[c] += a * (point[c] - u[c] * by_u) + b * (point[c] - v[c] * by_v)
        for c in range(len(total)):
            by_points[q, c] = total[c]


@kernel_with_nan
def _pull_both(
    start: int,
    stop: int,
    points: ndarray,
    keys: ndarray,
    metric: int,
    distances: ndarray,
    indices: ndarray,
    grad: ndarray,
    by_points: ndarray,
    by_keys: ndarray,
    spare: ndarray,
) -> None:
    """Queries share keys, so a thread takes a range of the keys and looks through every query.

    A point goes with its nearest key, so that an episode is read from memory only once.
    """
    for q in range(len(points)):
        if start <= indices[q, 0] < stop:
            _pull_points(q, q + 1, points, keys, metric, distances, indices, grad, by_points, spare)
        for j in range(indices.shape[1]):
            row, distance = indices[q, j], distances[q, j]
            rate = _rate(grad[q, j], distance, metric) if start <= row < stop else 0.0
            if rate == 0:
                continue
            total, point, key = by_keys[row], points[q], keys[row]
            if metric == MANHATTAN:
                for c in range(len(total)):
                    total[c] += rate * np.sign(key[c] - point[c])
            elif metric == EUCLIDEAN and distance < SAFE and 1 / SAFE < abs(rate) < SAFE:
                own_rate = by_keys.dtype.type(rate)  # Each term is rounded to this dtype anyway.
                for c in range(len(total)):
                    total[c] += own_rate * (key[c] - point[c])
            else:
                factor, along = inverse_length(key, metric), 1.0
                if metric == COSINE:
                    # Scaling a key to length 1 removes the part of its gradient along itself.
                    along = 0.0
                    for c in range(len(total)):
                        along += point[c] * key[c] * factor
                for c in range(len(total)):
                    total[c] += rate * factor * (key[c] * (factor * along) - point[c])


@compiled_with_nan
def _rate(grad: float, distance: float, metric: int) -> float:
    """What multiplies a difference, or for Manhattan its sign. Padding and a match pull nothing."""
    if not 0 < distance < FAR:
        return 0.0
    return grad if metric == MANHATTAN else grad / distance
