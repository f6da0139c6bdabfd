"""Run the fused kernels, on the CPU or a GPU."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._runtime import arrays, cuda, lanes
from .._runtime.arrays import Array, as_array, as_tensor, empty, library_of
from .._runtime.kernels import launch
from .fused_kernels import classify, regress, scratch_shape
from .fused_plan import Plan

NOTHING: Array = np.empty((0, 0))
_NO_TENSOR = torch.from_numpy(NOTHING)
# The kernels' products of distances, targets and weights stay in range up to this size.
LARGEST = 1e40
MOST_ROWS = 2**12  # For each query. The scratch has room for eight, however few there are.


class Found(NamedTuple):
    """The M nearest rows of Q queries."""

    distances: Array  # (Q, M), sorted
    places: Array  # (Q, M): where each row's target is
    targets: Array
    weights: Array  # (Q, M) and at most 1, or `NOTHING`
    is_all: bool  # There are no other rows.


class Slopes(NamedTuple):
    """What a backward pass needs. For scalars the forward pass has found the slopes."""

    plan: Plan
    found: Found
    known: Array

    def times(self, grad: Tensor) -> Array:
        """From the gradient in the estimates to that in the distances."""
        given, like = as_array(grad.contiguous()), self.found.distances
        if not self.plan.num_classes:
            with np.errstate(invalid="ignore"):  # A gradient scaler sends infinities on purpose.
                return self.known * given[:, None]
        pulled = empty(like, like.shape)
        _launch(self.plan, self.found, given, pulled, empty(like, like.shape[:1]))
        return pulled


def relative(weights: Array) -> Array | None:
    """(Q, M) weights as `Found` has them. None if any is huge, or tiny beside the others."""
    xp = library_of(weights)
    weights = xp.asarray(weights, dtype=xp.float64)
    largest = xp.amax(weights, 1, keepdims=True)
    is_in_range = (weights > largest / LARGEST) & (largest < LARGEST)
    return weights / largest if is_in_range.all() else None


def can_answer(queries: Tensor, plan: Plan, wanted: int) -> bool:
    """Whether the kernels run on this device, and have room for so many rows a query."""
    if arrays.on_host(queries):
        return wanted <= MOST_ROWS
    fits = math.prod(scratch_shape(wanted, plan.num_classes)) <= cuda.MOST_SCRATCH
    return fits and cuda.can_launch(queries.device)


def answer(
    plan: Plan, found: Found, dtype: torch.dtype, wants_gradient: bool
) -> tuple[Tensor, Array, Slopes | None]:
    """The estimates, the kernel's verdict on each, which must be `received`, and the slopes."""
    like, classes = found.distances, plan.num_classes
    count = like.shape[0]
    output = empty(like, (count, classes) if classes else (count,), dtype)
    known = empty(like, like.shape) if wants_gradient and not classes else NOTHING
    verdicts = np.empty(count) if type(like) is ndarray else cuda.mailbox(count)
    _launch(plan, found, output, known, verdicts)
    return as_tensor(output), verdicts, Slopes(plan, found, known) if wants_gradient else None


def received(verdicts: Array, distances: Array) -> ndarray:
    """The one place where the host waits for the distances' device."""
    if type(verdicts) is ndarray:
        return verdicts
    cuda.wait_for(distances.get_device())
    return verdicts.numpy()


def _launch(plan: Plan, found: Found, output: Array, slopes: Array, verdicts: Array) -> None:
    (count, wanted), classes = found.distances.shape, plan.num_classes
    kernel, more = (classify, ()) if classes else (regress, (plan.moves,))
    arguments = *found, plan.rule, output, slopes, verdicts, *more
    shape = scratch_shape(wanted, classes)
    work = count * (10 * wanted + (classes or 1) // 2)
    if type(output) is not ndarray:
        tensors = [_NO_TENSOR if type(value) is ndarray else value for value in arguments]
        cuda.launch_on_cuda(kernel, count, tensors, scratch=shape)
    elif classes:
        launch(kernel, count, *arguments, work=work, scratch=lambda: np.empty(shape))
    else:
        groups = lanes.groups_of(count)
        launch(kernel, groups, *arguments, work=work, scratch=lambda: lanes.workspace(*shape))
