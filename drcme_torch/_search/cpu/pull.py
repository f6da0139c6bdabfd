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
        points, keys, distances, indices = ctx.saved_tensors
        to_keys = ctx.needs_input_grad[1]
        grad_points = torch.zeros_like(points)
        grad_keys = keys.new_zeros(keys.shape if to_keys else (0, 0))
        arrays = (points, keys, ctx.metric, distances, indices, grad.contiguous())
        # Queries share keys, so one thread alone writes the keys' gradient.
        work = 0 if to_keys else grad.numel() * points.shape[1] // 4
        launch(_pull, len(points), *arrays, grad_points, grad_keys, work=work)
        return grad_points, grad_keys if to_keys else None, None, None, None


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
            if distance == 0 or distance == FAR:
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
