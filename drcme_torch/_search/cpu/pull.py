"""The gradient of scanned distances, at a cost that follows the rows found and not the bank."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..._runtime.first_order import refuse_second_derivative
from ..._runtime.kernels import compiled, launch
from .heap import FAR
from .packing import COSINE, MANHATTAN, inverse_length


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
        return by_points, by_keys if to_keys else None, None, None, None


def pulled(
    points: ndarray,
    keys: ndarray,
    metric: int,
    distances: ndarray,
    indices: ndarray,
    grad: ndarray,
    to_keys: bool,
) -> tuple[Tensor, Tensor]:
    """From the gradient in the distances to that in the points, and if asked, in the keys."""
    by_points, by_keys = (
        np.zeros(points.shape),
        np.zeros(keys.shape if to_keys else (0, 0), keys.dtype),
    )
    # Queries share keys, so one thread alone writes the keys' gradient.
    work = 0 if to_keys else grad.size * points.shape[1] // 6
    launch(
        _pull,
        len(points),
        points,
        keys,
        metric,
        distances,
        indices,
        grad,
        by_points,
        by_keys,
        work=work,
    )
    return torch.from_numpy(by_points), torch.from_numpy(by_keys)


@compiled
def _pull(
    start: int,
    stop: int,
    points: ndarray,
    keys: ndarray,
    metric: int,
    distances: ndarray,
    indices: ndarray,
    grad: ndarray,
    grad_points: ndarray,
    grad_keys: ndarray,
) -> None:
    for q in range(start, stop):
        for j in range(indices.shape[1]):
            distance, row = distances[q, j], indices[q, j]
            if distance == 0 or distance == FAR or grad[q, j] == 0:
                continue
            if metric == MANHATTAN:
                for c in range(points.shape[1]):
                    pull = grad[q, j] * np.sign(points[q, c] - keys[row, c])
                    grad_points[q, c] += pull
                    if len(grad_keys):
                        grad_keys[row, c] -= pull
                continue
            pull, factor = grad[q, j] / distance, inverse_length(keys[row], metric)
            for c in range(points.shape[1]):
                grad_points[q, c] += pull * (points[q, c] - keys[row, c] * factor)
            if len(grad_keys):
                # Scaling a key to length 1 removes the part of its gradient along itself.
                along = 1.0
                if metric == COSINE:
                    along = 0.0
                    for c in range(points.shape[1]):
                        along += points[q, c] * keys[row, c] * factor
                for c in range(points.shape[1]):
                    toward = points[q, c] - keys[row, c] * factor * along
                    grad_keys[row, c] -= pull * factor * toward
