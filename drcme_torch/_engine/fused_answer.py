"""Run the fused kernels on NumPy arrays, whose small operations cost less than torch's."""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._runtime import lanes
from .._runtime.kernels import launch
from .fused_kernels import classify, regress, scratch_shape
from .fused_plan import Plan

NOTHING = np.empty((0, 0))
MOST_ROWS = 2**12  # For each query. The scratch has room for eight, however few there are.


class Found(NamedTuple):
    """The M nearest rows of Q queries."""

    distances: ndarray  # (Q, M), sorted
    places: ndarray  # (Q, M): where each row's target is
    targets: ndarray
    weights: ndarray  # (Q, M) and at most 1, or `NOTHING`
    is_all: bool  # There are no other rows.


class Slopes(NamedTuple):
    """What a backward pass needs. For scalars the forward pass has found the slopes."""

    plan: Plan
    found: Found
    known: ndarray

    def times(self, grad: Tensor) -> ndarray:
        """From the gradient in the estimates to that in the distances."""
        given = grad.contiguous().numpy()
        if len(self.known):
            with np.errstate(invalid="ignore"):  # A gradient scaler sends infinities on purpose.
                return self.known * given[:, None]
        _launched(self.plan, self.found, given, pulled := np.empty_like(self.found.distances))
        return pulled


def answer(
    plan: Plan, found: Found, dtype: type[np.floating], wants_gradient: bool
) -> tuple[Tensor, ndarray, Slopes | None]:
    """The estimates, the kernel's verdict on each, and the slopes."""
    shape, classes = found.distances.shape, plan.num_classes
    output = np.empty((shape[0], classes) if classes else shape[0], dtype)
    known = np.empty(shape) if wants_gradient and not classes else NOTHING
    verdicts = _launched(plan, found, output, known)
    slopes = Slopes(plan, found, known) if wants_gradient else None
    return torch.from_numpy(output), verdicts, slopes


def _launched(plan: Plan, found: Found, output: ndarray, slopes: ndarray) -> ndarray:
    """Run the kernel for this kind of output; its verdicts."""
    count, wanted = found.distances.shape
    verdicts, shape = np.empty(count), scratch_shape(wanted, output.shape[1:])
    arguments = *found, plan.rule, output, slopes, verdicts
    work = 10 * count * wanted + output.size // 2
    if plan.num_classes:
        launch(classify, count, *arguments, work=work, scratch=lambda: np.empty(shape))
    else:
        groups, more = lanes.groups_of(count), (*arguments, plan.moves)
        launch(regress, groups, *more, work=work, scratch=lambda: lanes.workspace(*shape))
    return verdicts
