"""The usual call on a GPU. The host waits once, to learn whether any query is unusual."""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from .._inputs.checks import all_finite
from .._inputs.options import Options
from .._inputs.request import Support
from .._runtime.cuda import can_launch, launch_on_cuda
from .._runtime.first_order import refuse_second_derivative
from .._search import gpu
from .fused_kernels import classify, regress, scratch_shape
from .fused_plan import Plan

MOST_CLASSES = 2**12  # One thread writes all of a query's output.


def answered(
    points: Tensor, support: Support, options: Options, plan: Plan, wanted: int, radii: Any
) -> tuple[Tensor, ndarray] | None:
    """As on the CPU. It is also None where the kernels cannot run."""
    keys, classes, key_rows = support.keys, options.num_classes, support.key_rows
    can_run = gpu.serves(points, options.distance, wanted) and can_launch()
    if keys is None or not can_run or (classes or 0) > MOST_CLASSES:
        return None
    points, count, is_cosine = points.contiguous(), points.shape[0], options.distance == "cosine"
    hidden = {}
    if key_rows is not None:
        hidden = {"key_tags": key_rows, "query_tags": key_rows.new_full((count,), -1)}
    distances, slots = gpu.kernels().search(points, keys, wanted, is_cosine, **hidden)
    targets = support.targets.ravel()
    wants_gradient = points.requires_grad and torch.is_grad_enabled()
    if wants_gradient and classes and not support.checked:
        targets = targets.clone()  # The backward pass reads them again.
    rows, nothing = slots if key_rows is None else key_rows[slots], distances[:0]
    inputs = distances, rows, targets, nothing, wanted == len(targets), plan.rule
    result = keys.new_empty((count, classes) if classes else count)
    slopes = torch.empty_like(distances) if wants_gradient and not classes else nothing
    given = _answer(inputs, result, slopes, () if classes else (plan.moves,))
    if wants_gradient:
        state = result, points.detach().clone(), slots, is_cosine, inputs, slopes
        result = _Answered.apply(points, keys, state)
    verdicts = given.cpu().numpy()
    return (result, verdicts) if not verdicts.any() or all_finite(points) else None


def _answer(inputs: tuple[Any, ...], output: Tensor, slopes: Tensor, more: Any = ()) -> Tensor:
    count, wanted = inputs[0].shape
    verdicts = slopes.new_empty(count)
    scratch = slopes.new_empty((count, *scratch_shape(wanted, output.shape[1:])))
    kernel = classify if output.ndim == 2 else regress
    launch_on_cuda(kernel, count, (*inputs, output, slopes, verdicts, *more, scratch), True)
    return verdicts


class _Answered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, keys: Tensor, state: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(keys)
        result, *ctx.state = state
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative()
        (keys,), (points, slots, is_cosine, inputs, slopes) = ctx.saved_tensors, ctx.state
        factors: Tensor | None = grad.contiguous()
        if grad.ndim == 2:
            _answer(inputs, grad.contiguous(), slopes := torch.empty_like(inputs[0]))
            factors = None
        found = inputs[0], slots
        return gpu.kernels().pulled(points, keys, is_cosine, found, slopes, factors), None, None
