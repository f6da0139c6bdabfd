"""The usual call's search and answer, with no tensor operation between them."""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..._inputs.checks import widened, working_dtype
from ..._inputs.options import Options
from ..._inputs.request import Support
from ..._runtime import arrays
from ..._runtime.arrays import Array, as_array, as_tensor, library_of
from ..._runtime.compiling import kernel_with_nan
from ..._runtime.elementwise import fixed
from ..._runtime.first_order import refuse_second_derivative
from ..._search import gpu, searched
from ..._search.blocks import least_given
from ..._search.cpu.exclusions import NO_EXCLUSIONS, Exclusions
from ..._search.cpu.packing import METRICS
from ..._search.cpu.pull import pulled
from ..._search.distances import placed
from .answer import LARGEST, NOTHING, Found, Slopes, answer, received, relative
from .plan import Plan


def found_for(
    queries: Tensor, support: Support, options: Options, wanted: int, radii: ndarray | None
) -> tuple[Found, Tensor, Array] | None:
    """The nearest rows, the queries as they were searched for, and the places of the rows' keys.

    None if the kernels cannot take the call.
    """
    keys, distance = support.keys, options.distance
    may_be_large = callable(distance) or working_dtype(queries, keys) is torch.float64
    if distance == "cosine" and arrays.on_host(queries):  # The GPU's kernels scale them.
        queries = placed(queries, options)
    queries = widened(queries).contiguous()
    if keys is not None and distance in METRICS:
        nearest = _nearest(as_array(queries), fixed(keys), support, options, wanted, radii)
    else:
        nearest = least_given(queries, keys, wanted, options)
    if nearest is None or (may_be_large and nearest[0].max() > LARGEST):
        return None
    distances, slots = nearest
    rows = slots if support.key_rows is None else as_array(support.key_rows)[slots]
    targets = as_array(support.targets)
    targets = targets.ravel() if targets.ndim == 1 or targets.shape[1] == 1 else targets
    if support.targets.dtype is torch.float64 and abs(targets[rows]).max() > LARGEST:
        return None
    if (weights := _weights(support, options, targets, rows)) is None:
        return None
    return Found(distances, rows, targets, weights, wanted == targets.shape[0]), queries, slots


def answered(
    plan: Plan,
    searched: tuple[Found, Tensor, Array],
    support: Support,
    options: Options,
    dtype: torch.dtype,
) -> tuple[Tensor, ndarray]:
    """The estimates, and the kernel's verdict on each."""
    (found, queries, slots), keys = searched, support.keys
    wants_gradient = needs_gradient(plan, queries, keys)
    result, verdicts, slopes = answer(plan, found, dtype, wants_gradient)
    if wants_gradient:
        points = as_array(queries)
        # Of precomputed distances, only the shape and the dtype are kept.
        points = np.broadcast_to(points.flat[0], points.shape) if keys is None else _copy(points)
        labels = None
        if plan.num_classes:  # They are read again. An array could outlive a tensor's memory.
            labels = support.targets if support.checked else support.targets.clone()
        state = result, points, options.distance, slots, slopes, labels
        result = _Answered.apply(queries, keys, plan.rho, state)
    return result, received(verdicts, found.distances)


def needs_gradient(plan: Plan, queries: Tensor, keys: Tensor | None) -> bool:
    asks = queries.requires_grad or (keys is not None and keys.requires_grad)
    return plan.rho is not None or (asks and torch.is_grad_enabled())


def _weights(support: Support, options: Options, targets: Array, rows: Array) -> Array | None:
    weights = None if support.weights is None else as_array(support.weights)[rows]
    if options.balanced:
        assert support.totals is not None
        totals = as_array(support.totals.by_class)[targets[rows]]
        weights = (1 if weights is None else weights) / totals
    return NOTHING if weights is None else relative(weights)


def _nearest(
    points: Array,
    keys: Tensor,
    support: Support,
    options: Options,
    wanted: int,
    radii: ndarray | None,
) -> tuple[Array, Array] | None:
    """Their distances and their keys. `radii` only save the CPU some work."""
    hidden = _hidden(points, support)
    if type(points) is ndarray:
        given, points = points, np.empty(points.shape)
        if not _copy_if_finite(given, points):
            return None
        exclusions = Exclusions(**hidden) if hidden else NO_EXCLUSIONS
        exclusions = exclusions if radii is None else exclusions._replace(radii=radii)
        return searched(points, keys, wanted, options, exclusions, support.index)
    if not gpu.serves(points, keys, options.distance, wanted):
        return None
    return gpu.kernels().search(points, keys, wanted, options.distance == "cosine", **hidden)


@kernel_with_nan
def _copy_if_finite(values: ndarray, copy: ndarray) -> bool:
    """NumPy would take a twentieth of a small call for this."""
    total = 0.0
    for row in range(len(values)):
        for c in range(values.shape[1]):
            copy[row, c] = values[row, c]
            total += values[row, c]
    return math.isfinite(total)


def _hidden(points: Array, support: Support) -> dict[str, Array]:
    """What the search takes to leave rows out."""
    if support.key_rows is not None:  # As a tag, a disused key's row of -1 hides it.
        tags = library_of(points).full(points.shape[:1], -1, device=points.device)
        return {"key_tags": as_array(support.key_rows), "query_tags": tags}
    if not support.hides_rows:
        return {}
    mask = None if support.mask is None else torch.atleast_2d(support.mask)
    given = {"mask": mask, "key_tags": support.key_tags, "query_tags": support.query_tags}
    return {name: as_array(each.contiguous()) for name, each in given.items() if each is not None}


def _copy(array: Array) -> Array:
    return array.copy() if type(array) is ndarray else array.clone()


class _Answered(torch.autograd.Function):
    """An estimate as a function of its queries, keys and rho. No write to the bank changes it."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor | None, rho: Any, state: Any) -> Tensor:
        ctx.save_for_backward(keys if any(ctx.needs_input_grad[:2]) else None)
        result, *ctx.state = state
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (keys,), (points, distance, slots, slopes, labels) = ctx.saved_tensors, ctx.state
        if labels is not None:
            rows = slopes.found._replace(targets=as_array(labels).ravel())
            slopes = Slopes(slopes.plan, rows, slopes.known)
        by_distances, by_rho = slopes.times(grad)
        if by_rho is not None:
            by_rho = as_tensor(by_rho).sum().to(slopes.plan.rho).view_as(slopes.plan.rho)
        if not any(ctx.needs_input_grad[:2]):
            return None, None, by_rho, None
        found = slopes.found.distances, slots, by_distances
        return *_pulled(points, keys, distance, found, ctx.needs_input_grad[1]), by_rho, None


def _pulled(
    points: Array,
    keys: Tensor | None,
    distance: str,
    found: tuple[Array, Array, Array],
    to_keys: bool,
) -> tuple[Tensor, Tensor | None]:
    """The gradients in the queries and the keys, from the rows' distances, keys and gradients."""
    if keys is None:
        gradient = np.zeros(points.shape, points.dtype)
        np.put_along_axis(gradient, *found[1:], 1)
        return torch.from_numpy(gradient), None
    if type(points) is not ndarray:
        return gpu.kernels().pulled(points, keys, distance, *found), None
    return pulled(points, as_array(keys), METRICS.index(distance), *found, to_keys)
