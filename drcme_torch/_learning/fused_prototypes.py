"""A few prototypes in two kernels, where tensor operations cost far more than their sums."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn import Parameter

from .._runtime.compiling import compiled_with_nan, kernel_with_nan
from .formulas import KEY_GAIN, POWER, SCALE_GAIN, query_scale

# Rows times parameters. Beyond it, a matrix product is faster.
MOST_WORK = 2**19
_FLOAT = np.dtype(np.float32)
_NO_LINE = [np.empty((0, 0), _FLOAT)] * 2
LEAST_RATIO = np.float32(0.02)  # Smaller ones would give subnormal weights, which are very slow.
Plain = Callable[..., Tensor]


def is_usual(points: Tensor, parameters: Sequence[Tensor]) -> bool:
    """Whether this is a small call on the CPU that no tool of torch's is recording."""
    return (
        not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and type(points) is Tensor
        and points.is_cpu
        and points.dtype is torch.float32
        and all(type(p) is Parameter and p.is_cpu and p.dtype is points.dtype for p in parameters)
        and points.shape[0] * sum(map(Tensor.numel, parameters)) <= MOST_WORK
    )


class Estimate(torch.autograd.Function):
    """From the points, the keys and the scale, and for real targets the rows' own and the slope.

    `plain` gives the same in torch, for a second derivative. The kernels take the points as the
    columns of a table, since there are more of them than of anything else.
    """

    @staticmethod
    def forward(ctx: Any, plain: Plain, points: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(points, *parameters)
        array, learnt = points.contiguous().numpy(force=True), _arrays(*parameters)
        (count, width), rows = array.shape, len(learnt[0])
        kept = np.empty((width, count), _FLOAT), np.empty((2, rows + 1, count), _FLOAT)
        ctx.plain, ctx.kept = plain, kept
        output = np.empty((count, *(parameters[2].shape[1:] if parameters[2:] else [rows])), _FLOAT)
        _answer(array, *learnt, *kept, _table(output))
        return torch.from_numpy(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            inputs = [t if t.requires_grad else t.detach().requires_grad_() for t in saved]
            return None, *torch.autograd.grad(ctx.plain(*inputs), inputs, grad, create_graph=True)
        given, (points, kept) = _table(grad.contiguous().numpy()), ctx.kept
        shapes = given.shape[::-1], kept.shape[1:], points.shape
        grads = [np.empty(tensor.shape, _FLOAT) for tensor in saved]
        scratch = [np.zeros(shape, _FLOAT) for shape in shapes]
        arrays = *_arrays(*saved[1:]), *ctx.kept
        _pull(*arrays, given, *scratch, *grads[:3], *map(_table, grads[3:] or _NO_LINE))
        return None, *map(torch.from_numpy, grads)


def _arrays(*parameters: Tensor) -> tuple[ndarray, ...]:
    """Each pass makes its own, since the parameters may move to shared memory in between."""
    keys, log_scale, *line = [tensor.numpy(force=True) for tensor in parameters]
    return keys, log_scale, *map(_table, line or _NO_LINE)


def _table(array: ndarray) -> ndarray:
    return array if array.ndim == 2 else array.reshape(len(array), math.prod(array.shape[1:]))


@compiled_with_nan
def _scale(log_scale: float, width: int) -> tuple[float, float]:
    """The queries' scale, and its derivative."""
    scale = query_scale(math.exp(SCALE_GAIN * log_scale), width)
    return scale, SCALE_GAIN * (scale - query_scale(0.0, width))


@compiled_with_nan
def _transpose(given: ndarray, result: ndarray) -> None:
    for row in range(len(result)):
        for column in range(len(given)):
            result[row, column] = given[column, row]


@compiled_with_nan
def _add(total: ndarray, factor: float, values: ndarray) -> None:
    for i in range(len(total)):
        total[i] += factor * values[i]


@compiled_with_nan
def _dot(first: ndarray, second: ndarray) -> np.float32:
    total = np.float32(0)
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@kernel_with_nan
def _answer(
    given: ndarray,
    keys: ndarray,
    log_scale: ndarray,
    targets: ndarray,
    slope: ndarray,
    points: ndarray,
    kept: ndarray,
    output: ndarray,
) -> None:
    """Fill the output, and keep the points as columns, and each key's 1 + d^2 and weights."""
    _transpose(given, points)
    scale, count = np.float32(_scale(log_scale[()], len(points))[0]), points.shape[1]
    bases, weights, least, total = kept[0], kept[1], kept[0, -1], kept[1, -1]
    for i in range(count):
        least[i], total[i] = np.inf, 0
    for key in range(len(keys)):
        own = bases[key]
        for i in range(count):
            own[i] = 1
        for c in range(len(points)):
            place, values = np.float32(KEY_GAIN) * keys[key, c], points[c]
            for i in range(count):
                gap = scale * values[i] - place
                own[i] += gap * gap
        for i in range(count):
            least[i] = min(least[i], own[i])
    for key in range(len(keys)):
        for i in range(count):
            ratio = least[i] / bases[key, i]
            weights[key, i] = (LEAST_RATIO if ratio < LEAST_RATIO else ratio) ** POWER
        _add(total, np.float32(1), weights[key])
    for key in range(len(keys)):
        for i in range(count):
            weights[key, i] /= total[i]
    if not len(targets):
        for i in range(count):
            shift = math.log(total[i])
            for key in range(len(keys)):
                output[i, key] = np.float32(POWER) * math.log(least[i] / bases[key, i]) - shift
        return
    for column in range(output.shape[1]):
        for i in range(count):
            total[i] = 0
        for key in range(len(keys)):
            _add(total, targets[key, column], weights[key])
        for c in range(len(points)):
            _add(total, slope[c, column], points[c])
        for i in range(count):
            output[i, column] = total[i]


@kernel_with_nan
def _pull(
    keys: ndarray,
    log_scale: ndarray,
    targets: ndarray,
    slope: ndarray,
    points: ndarray,
    kept: ndarray,
    by_output: ndarray,
    grad: ndarray,
    by_logs: ndarray,
    by_points: ndarray,
    by_given: ndarray,
    by_keys: ndarray,
    by_log_scale: ndarray,
    by_targets: ndarray,
    by_slope: ndarray,
) -> None:
    """`grad`, `by_logs` (of the weights) and `by_points` are zeros, with a column a point."""
    _transpose(by_output, grad)
    (exact, growth), gain, by_scale = _scale(log_scale[()], len(points)), np.float32(KEY_GAIN), 0.0
    scale, count, weights, total = np.float32(exact), points.shape[1], kept[1], by_logs[-1]
    for key in range(len(keys)):
        own = by_logs[key]
        if len(targets):
            for column in range(len(grad)):
                _add(own, targets[key, column], grad[column])
                by_targets[key, column] = _dot(weights[key], grad[column])
            for i in range(count):
                own[i] *= weights[key, i]
        else:
            _add(own, np.float32(1), grad[key])
        _add(total, np.float32(1), own)
    for key in range(len(keys)):
        pulls = by_logs[key]
        for i in range(count):
            by_logit = pulls[i] - weights[key, i] * total[i]
            pulls[i] = np.float32(-2 * POWER) * by_logit / kept[0, key, i]
        for c in range(len(points)):
            place, values, own, by_place = (
                gain * keys[key, c],
                points[c],
                by_points[c],
                np.float32(0),
            )
            for i in range(count):
                by_gap = pulls[i] * (scale * values[i] - place)
                own[i] += by_gap
                by_place -= by_gap
            by_keys[key, c] = gain * by_place
    for c in range(len(points)):
        by_scale += _dot(by_points[c], points[c])
        for i in range(count):
            by_points[c, i] *= scale
        for column in range(slope.shape[1]):
            _add(by_points[c], slope[c, column], grad[column])
            by_slope[c, column] = _dot(points[c], grad[column])
    by_log_scale[()] = by_scale * growth
    _transpose(by_points, by_given)
