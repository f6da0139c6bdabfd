"""A few class prototypes in two kernels, where tensor operations cost far more than their sums."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._runtime.compiling import compiled_with_nan, kernel_with_nan
from .formulas import KEY_GAIN, POWER, SCALE_GAIN, query_scale

# Rows times classes times width. Beyond it, a matrix product is faster.
MOST_WORK = 2**19
_FLOAT = np.dtype(np.float32)
Plain = Callable[[Tensor, Tensor, Tensor], Tensor]


def is_usual(points: Tensor, keys: Tensor) -> bool:
    """Whether this is a small call on the CPU that no tool of torch's is recording."""
    return (
        not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and type(points) is Tensor
        and type(keys) is torch.nn.Parameter
        and points.is_cpu
        and keys.is_cpu
        and points.dtype == keys.dtype == torch.float32
        and points.shape[0] * keys.numel() <= MOST_WORK
    )


class Logs(torch.autograd.Function):
    """(B, C) log-probabilities. `plain` gives the same in torch, for a second derivative."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, keys: Tensor, log_scale: Tensor, plain: Plain) -> Tensor:
        ctx.save_for_backward(points, keys, log_scale)
        shape = points.shape[0], keys.shape[0]
        ctx.plain, ctx.kept, logs = plain, np.empty((2, *shape), _FLOAT), np.empty(shape, _FLOAT)
        _answer(*_arrays(points, keys, log_scale), ctx.kept, logs)
        return torch.from_numpy(logs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            inputs = [t if t.requires_grad else t.detach().requires_grad_() for t in saved]
            return *torch.autograd.grad(ctx.plain(*inputs), inputs, grad, create_graph=True), None
        points, keys, log_scale = _arrays(*saved)
        grads = np.empty(points.shape, _FLOAT), np.empty(keys.shape, _FLOAT), np.empty((), _FLOAT)
        _pull(points, keys, log_scale, ctx.kept, grad.contiguous().numpy(), *grads)
        return *map(torch.from_numpy, grads), None


def _arrays(points: Tensor, keys: Tensor, log_scale: Tensor) -> tuple[ndarray, ndarray, float]:
    return points.contiguous().numpy(force=True), keys.numpy(force=True), log_scale.item()


@compiled_with_nan
def _scale(log_scale: float, width: int) -> tuple[float, float]:
    """The queries' scale, and its derivative."""
    scale = query_scale(math.exp(SCALE_GAIN * log_scale), width)
    return scale, SCALE_GAIN * (scale - query_scale(0.0, width))


@kernel_with_nan
def _answer(points: ndarray, keys: ndarray, log_scale: float, kept: ndarray, logs: ndarray) -> None:
    """Fill the logs, and keep each row's 1 + d^2 and its probabilities."""
    scale, gain = np.float32(_scale(log_scale, keys.shape[1])[0]), np.float32(KEY_GAIN)
    for row in range(len(points)):
        bases, weights, least, total = kept[0, row], kept[1, row], np.float32(np.inf), 0.0
        for key in range(len(keys)):
            square = np.float32(0)
            for c in range(keys.shape[1]):
                gap = scale * points[row, c] - gain * keys[key, c]
                square += gap * gap
            bases[key] = 1 + square
            least = min(least, bases[key])
        for key in range(len(keys)):
            weights[key] = (least / bases[key]) ** POWER
            total += weights[key]
        shift = math.log(total)
        for key in range(len(keys)):
            logs[row, key] = np.float32(POWER) * math.log(least / bases[key]) - shift
            weights[key] /= total


@kernel_with_nan
def _pull(
    points: ndarray,
    keys: ndarray,
    log_scale: float,
    kept: ndarray,
    grad: ndarray,
    by_points: ndarray,
    by_keys: ndarray,
    by_log_scale: ndarray,
) -> None:
    (exact, slope), gain, by_scale = _scale(log_scale, keys.shape[1]), np.float32(KEY_GAIN), 0.0
    scale = np.float32(exact)
    for key in range(len(keys)):
        for c in range(keys.shape[1]):
            by_keys[key, c] = 0
    for row in range(len(points)):
        for c in range(keys.shape[1]):
            by_points[row, c] = 0
        total = 0.0
        for key in range(len(keys)):
            total += grad[row, key]
        for key in range(len(keys)):
            by_logit = grad[row, key] - kept[1, row, key] * total
            pull = np.float32(-2 * POWER * by_logit / kept[0, row, key])
            for c in range(keys.shape[1]):
                by_gap = pull * (scale * points[row, c] - gain * keys[key, c])
                by_points[row, c] += by_gap
                by_keys[key, c] -= gain * by_gap
        for c in range(keys.shape[1]):
            by_scale += by_points[row, c] * points[row, c]
            by_points[row, c] *= scale
    by_log_scale[()] = by_scale * slope
