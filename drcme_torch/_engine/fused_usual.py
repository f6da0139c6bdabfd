"""The usual call's search and answer, with no tensor operation between them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._inputs.checks import widened
from .._inputs.options import Options
from .._inputs.request import Support
from .._runtime import arrays
from .._runtime.arrays import Array, as_array, library_of
from .._runtime.first_order import refuse_second_derivative
from .._search import gpu, searched
from .._search.cpu.packing import METRICS
from .._search.cpu.pull import pulled
from .._search.cpu.scan import NO_EXCLUSIONS, Exclusions
from .._search.distances import placed
from .fused_answer import NOTHING, Found, answer, received
from .fused_plan import Plan


def answered(
    queries: Tensor,
    support: Support,
    options: Options,
    plan: Plan,
    wanted: int,
    radii: ndarray | None,
) -> tuple[Tensor, ndarray] | None:
    """The estimates, and the kernel's verdict on each. None if the search cannot take the queries.

    `radii` only save the CPU's search some work.
    """
    keys, is_cosine = support.keys, options.distance == "cosine"
    assert keys is not None
    on_host, hidden = arrays.on_host(queries), {}
    queries = placed(queries, options) if is_cosine and on_host else widened(queries).contiguous()
    points, key_rows = as_array(queries), support.key_rows
    xp = library_of(points)
    if key_rows is not None:  # As a tag, a disused key's row of -1 hides it.
        tags = xp.full((len(points),), -1, device=points.device)
        hidden = {"key_tags": as_array(key_rows), "query_tags": tags}
    if on_host and math.isfinite((wide := points.astype(np.float64, "C")).sum()):
        exclusions = Exclusions(**hidden) if hidden else NO_EXCLUSIONS
        exclusions = exclusions if radii is None else exclusions._replace(radii=radii)
        distances, slots = searched(wide, keys, wanted, options, exclusions, support.index)
    elif not on_host and gpu.serves(points, keys, options.distance, wanted):
        distances, slots = gpu.kernels().search(points, keys, wanted, is_cosine, **hidden)
    else:
        return None
    targets = as_array(support.targets).ravel()
    wants_gradient = queries.requires_grad and torch.is_grad_enabled()
    if wants_gradient and plan.num_classes and not support.checked:
        targets = xp.asarray(targets, copy=True)  # The backward pass reads them again.
    rows = hidden["key_tags"][slots] if hidden else slots
    found = Found(distances, rows, targets, NOTHING, wanted == targets.shape[0])
    result, verdicts, slopes = answer(plan, found, "float32", wants_gradient)
    if wants_gradient:
        pull: Callable[..., Tensor] = _pulled_on_host if on_host else gpu.kernels().pulled
        copy = points.copy() if on_host else points.clone()
        state = result, pull, copy, options.distance, slots, slopes
        result = _Answered.apply(queries, keys, state)
    return result, received(verdicts, distances)


def _pulled_on_host(points: ndarray, keys: Tensor, distance: str, *found: Array) -> Tensor:
    return pulled(points, keys.numpy(), METRICS.index(distance), *found, False)[0]  # type: ignore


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
        (keys,), (pull, points, distance, slots, slopes) = ctx.saved_tensors, ctx.state
        found = slopes.found.distances, slots, slopes.times(grad)
        return pull(points, keys, distance, *found), None, None
