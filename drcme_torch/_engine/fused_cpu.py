"""The usual call on the CPU. It works on NumPy arrays, whose small operations cost less."""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._inputs.options import Options
from .._inputs.request import Support
from .._runtime import lanes
from .._runtime.elementwise import fixed
from .._runtime.first_order import refuse_second_derivative
from .._runtime.kernels import launch
from .._search import searched
from .._search.cpu.packing import METRICS
from .._search.cpu.pull import pulled
from .._search.cpu.scan import NO_EXCLUSIONS, Exclusions
from .fused_kernels import classify, regress, scratch_shape
from .fused_plan import Plan

_NO_SLOPES = np.empty((0, 0))


def answered(
    queries: Tensor, support: Support, options: Options, plan: Plan, wanted: int
) -> tuple[Tensor, ndarray] | None:
    """The estimates, and the positions of the unusual queries. None if any query is not finite."""
    keys, classes = support.keys, options.num_classes
    given = fixed(queries).numpy()
    points = given.astype(np.float64, "C")
    if keys is None or not math.isfinite(points.sum()):
        return None
    count, hidden = len(points), NO_EXCLUSIONS
    if support.key_rows is not None:  # As a tag, a disused key's row of -1 hides it.
        hidden = Exclusions(key_tags=support.key_rows.numpy(), query_tags=np.full(count, -1))
    distances, slots = searched(points, keys, wanted, options, hidden, support.index)
    targets = support.targets.numpy().ravel()
    wants_gradient = queries.requires_grad and torch.is_grad_enabled()
    if wants_gradient and classes and not support.checked:
        targets = targets.copy()  # The backward pass reads them again.
    rows = slots if hidden is NO_EXCLUSIONS else hidden.key_tags[slots]
    inputs = distances, rows, targets, *plan.settings
    output = np.empty((count, classes) if classes else count, np.float32)
    slopes = np.empty((count, wanted)) if wants_gradient and not classes else _NO_SLOPES
    unusual = _answer(inputs, output, slopes)
    result = torch.from_numpy(output)
    if wants_gradient:
        metric = METRICS.index(options.distance)
        state = result, given.copy(), slots, metric, inputs, slopes
        result = _Answered.apply(queries, keys, state)
    return result, unusual.nonzero()[0]


def _answer(inputs: tuple[Any, ...], output: ndarray, slopes: ndarray) -> ndarray:
    """Run the kernel for this kind of output; a mask of the queries that it skipped."""
    count, wanted = inputs[0].shape
    unusual, shape = np.empty(count, np.bool_), scratch_shape(wanted, output.shape[1:])
    arguments, work = (*inputs, output, slopes, unusual), 10 * count * wanted + output.size // 2
    if output.ndim == 2:
        launch(classify, count, *arguments, work=work, scratch=lambda: np.empty(shape))
    else:
        groups = lanes.groups_of(count)
        launch(regress, groups, *arguments, work=work, scratch=lambda: lanes.workspace(*shape))
    return unusual


class _Answered(torch.autograd.Function):
    """An estimate as a function of its queries. No write to the bank changes what it has read."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, state: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(keys)
        result, *ctx.state = state
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative()
        (keys,), (points, slots, metric, inputs, slopes) = ctx.saved_tensors, ctx.state
        given = grad.contiguous().numpy()
        if len(slopes):
            slopes = slopes * given[:, None]
        else:
            _answer(inputs, given, slopes := np.empty_like(inputs[0]))
        by_points = pulled(points, keys.numpy(), metric, inputs[0], slots, slopes, False)[0]
        return by_points, None, None
