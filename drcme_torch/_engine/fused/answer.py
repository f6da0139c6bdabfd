"""Run the fused kernels, on the CPU or a GPU."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..._runtime import arrays, cuda, lanes
from ..._runtime.arrays import Array, as_array, as_tensor, empty, library_of
from ..._runtime.kernels import launch
from ..._solvers import uncrossed, vector
from ..._solvers.vector_gradient import gradients
from .classes import SLOTS, classify
from .plan import Plan
from .reals import DEVIATION, FIELDS, Targets, pose, pull_posed, regress

NOTHING: Array = np.empty((0, 0))
_NO_TENSOR = torch.from_numpy(NOTHING)
# The kernels' products of distances, targets and weights stay in range up to this size.
LARGEST = 1e40
MOST_ROWS = 2**12  # For each query. The scratch has room for eight, however few there are.


class Found(NamedTuple):
    """The M nearest rows of Q queries."""

    distances: Array  # (Q, M), sorted
    places: Array  # (Q, M): where each row's target is
    targets: Array  # (N,), or (N, m) with m > 1
    weights: Array  # (Q, M) and at most 1, or `NOTHING`
    is_all: bool  # There are no other rows.


class Slopes(NamedTuple):
    """What a backward pass needs.

    For scalars, each level's slopes in the distances and in rho's logarithm are `known`. For
    vectors, the problem and the solver's last state are.
    """

    plan: Plan
    found: Found
    known: Sequence[Array]

    def times(self, grad: Tensor) -> tuple[Array, Array | None]:
        """From the gradient in the estimates to that in the distances, and each query's in rho."""
        plan, found = self.plan, self.found
        if plan.num_classes or found.targets.ndim > 1:
            like, verdicts = found.distances, empty(found.distances, grad.shape[:1])
            pulled = empty(like, like.shape), empty(like, like.shape[:1])
            if plan.num_classes:
                _classify(plan, found, as_array(grad.contiguous()), *pulled, verdicts)
            else:
                _pull_vectors(plan, found, self.known, grad, pulled)
            return pulled[0], None if plan.rho is None else pulled[1] / plan.rule.rho
        given = as_array(grad).reshape(-1, len(plan.moves))
        by_distances = by_log_rho = 0.0
        with np.errstate(invalid="ignore"):  # A gradient scaler sends infinities on purpose.
            for level, (slopes, slope) in enumerate(batched(self.known, 2, strict=True)):
                part = slopes * given[:, level, None]
                by_distances = by_distances + part if level else part
                if plan.rho is not None:
                    by_log_rho = by_log_rho + slope * given[:, level]
        return by_distances, None if plan.rho is None else by_log_rho / plan.rule.rho


def relative(weights: Array) -> Array | None:
    """(Q, M) weights as `Found` has them. None if any is huge, or tiny beside the others."""
    xp = library_of(weights)
    weights = xp.asarray(weights, dtype=xp.float64)
    largest = xp.amax(weights, 1, keepdims=True)
    is_in_range = (weights > largest / LARGEST) & (largest < LARGEST)
    return weights / largest if is_in_range.all() else None


def can_answer(queries: Tensor, plan: Plan, wanted: int, outputs: int) -> bool:
    """Whether the kernels run on this device, and have room for so many rows a query."""
    if arrays.on_host(queries):
        return wanted <= MOST_ROWS
    fits = math.prod(_scratch_shape(wanted, plan.num_classes)) <= cuda.MOST_SCRATCH
    return fits and outputs == 1 and cuda.can_launch(queries.device)


def answer(
    plan: Plan, found: Found, dtype: torch.dtype, wants_gradient: bool = False
) -> tuple[Tensor, Array, Slopes | None]:
    """The estimates, the kernel's verdict on each, which must be `received`, and the slopes.

    Scalar estimates are (Q,). Classes, vectors or several levels give them a second dimension.
    """
    like, count = found.distances, found.distances.shape[0]
    verdicts: Array = np.empty(count) if type(like) is ndarray else cuda.mailbox(count)
    known: Sequence[Array] = ()
    if plan.num_classes:
        output = empty(like, (count, plan.num_classes), dtype)
        _classify(plan, found, output, NOTHING, verdicts, verdicts)
        result = as_tensor(output)
    elif found.targets.ndim == 1:
        result, known = _scalars(plan, found, dtype, verdicts, wants_gradient)
    else:
        targets, problem = posed(plan, found, verdicts)
        known = targets, problem, *(state := vector.solved([targets, *problem], plan.norm))
        result = torch.from_numpy(state.estimate).to(dtype, copy=True)
    return result, verdicts, Slopes(plan, found, known) if wants_gradient else None


def received(verdicts: Array, distances: Array) -> ndarray:
    """The one place where the host waits for the distances' device."""
    if type(verdicts) is ndarray:
        return verdicts
    cuda.wait_for(distances.get_device())
    return verdicts.numpy()


def posed(plan: Plan, found: Found, verdicts: ndarray) -> tuple[ndarray, ndarray]:
    """On the CPU: the rows' (Q, M, m) targets, and their (3, Q, M) radii, lo and hi."""
    distances, places, targets, weights, is_all = found
    targets = targets.take(places, 0).astype(np.float64, copy=False).reshape(*places.shape, -1)
    problem, moves = np.zeros((3, *places.shape)), _vector_moves(plan, targets.shape[2])
    inputs = distances, targets, weights, is_all, plan.rule, moves
    launch_on_groups(pose, *inputs, problem, verdicts, outputs=targets.shape[2])
    return targets, problem


def _vector_moves(plan: Plan, outputs: int) -> Targets:
    moves = plan.moves[0]
    is_boxed = plan.norm == math.inf and moves.measure == DEVIATION
    return moves._replace(size=moves.size / math.sqrt(outputs if is_boxed else 1), confined=False)


def _pull_vectors(
    plan: Plan, found: Found, known: Sequence[ndarray], grad: Tensor, pulled: tuple[ndarray, ...]
) -> None:
    (targets, problem, *state), block = known, vector.block_of(plan.norm, grad.shape[1])
    given = np.ascontiguousarray(as_array(grad), np.float64)
    gradient = gradients([targets, *problem, *state], block, given, False)[1]
    inputs = found.distances, problem, gradient, plan.rule
    launch_on_groups(pull_posed, *inputs, _vector_moves(plan, grad.shape[1]), *pulled)


def _scalars(
    plan: Plan, found: Found, dtype: torch.dtype, verdicts: Array, wants_gradient: bool
) -> tuple[Tensor, Sequence[Array]]:
    like, levels = found.distances, []
    known: list[Array] = []
    for moves in plan.moves:
        output, slopes = empty(like, verdicts.shape, dtype), (NOTHING, verdicts)
        if wants_gradient:
            slopes = empty(like, like.shape), empty(like, verdicts.shape)
            known += slopes
        launch_on_groups(regress, *found, plan.rule, output, *slopes, verdicts, moves)
        levels.append(as_tensor(output))
    if len(levels) == 1:
        return levels[0], known
    return uncrossed(torch.stack(levels, 1), [moves.level for moves in plan.moves]), known


def _scratch_shape(wanted: int, classes: int | None) -> tuple[int, int]:
    """Of one thread, or of one team."""
    return SLOTS + -(-classes // wanted) if classes else FIELDS, wanted


def _classify(plan: Plan, found: Found, *results: Array) -> None:
    (count, wanted), arguments = found.distances.shape, (*found, plan.rule, *results)
    shape, work = _scratch_shape(wanted, plan.num_classes), 10 * wanted + results[0].shape[1] // 2
    if type(found.distances) is ndarray:
        launch(classify, count, *arguments, work=count * work, scratch=lambda: np.empty(shape))
    else:
        _launch_teams(classify, arguments, shape)


def launch_on_groups(kernel: Any, distances: Array, *rest: Any, outputs: int = 1) -> None:
    count, wanted = distances.shape
    shape, work = _scratch_shape(wanted, None), 10 * count * wanted * outputs
    if type(distances) is ndarray:
        groups = lanes.groups_of(count)
        launch(kernel, groups, distances, *rest, work=work, scratch=lambda: lanes.workspace(*shape))
    else:
        _launch_teams(kernel, (distances, *rest), shape)


def _launch_teams(kernel: Any, arguments: tuple[Any, ...], shape: tuple[int, int]) -> None:
    tensors = [_NO_TENSOR if type(value) is ndarray else value for value in arguments]
    cuda.launch_on_cuda(kernel, len(arguments[0]), tensors, scratch=shape)
