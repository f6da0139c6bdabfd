"""The exact solver for vector targets with squared loss, differentiated implicitly."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy import ndarray
from torch import Tensor

from .._runtime.arrays import Array, library_of
from .._runtime.compiling import kernel
from .._runtime.elementwise import fixed
from .._runtime.first_order import refuse_second_derivative
from .._runtime.lanes import group_at, launch_groups, opened
from .descent import descend
from .interior_point import ACCEPTED_GAP, follow, load_problem, spaces_for
from .problem import Optimum, Problem
from .vector_gradient import gradients

# Long steps almost always arrive; short ones are the slow and sure way.
CAUTIONS, MAX_STEPS = (0.0, 0.3, 0.6, 0.8), 100
NEGLIGIBLE_WEIGHT = 1e-12
# With more, a query's own loops fill the vector registers.
MOST_OUTPUTS_IN_LANES = 32


class State(NamedTuple):
    """The minimisers, and for their gradient where the method ended."""

    estimate: Array  # (Q, m)
    states: Array  # (3, Q, M): each row's weight, share and damping
    leans: Array  # (Q, M, m)
    summary: Array  # (Q, 4): the gap, the scale, nu for the given lo and hi, the softness of log nu


def minimise(problem: Problem, norm: float) -> Optimum:
    """Minimise the risk when each target may move within a ball of this norm."""
    inputs = [t.contiguous() for t in (problem.targets, problem.radii, problem.lo, problem.hi)]
    state = solved(inputs, norm)
    estimate, weights = state.estimate, state.states[0]
    if any(tensor.requires_grad for tensor in inputs):
        estimate = _Minimiser.apply(*inputs, *state, norm)
    return Optimum(estimate, lambda: (weights / weights.sum(1, keepdim=True), state.leans))


def block_of(norm: float, outputs: int) -> int:
    """How many coordinates move within one round ball."""
    return outputs if norm == 2 else 1


def solved(problem: Sequence[Array], norm: float, tries: int = 0) -> State:
    """For a problem's four fields, with no gradient. Each try leaves fewer queries to the next."""
    targets = problem[0]
    (queries, rows, outputs), xp = targets.shape, library_of(targets)
    shapes = (queries, outputs), (3, queries, rows), targets.shape, (queries, 4)
    state = State(*(xp.zeros(s, dtype=targets.dtype, device=targets.device) for s in shapes))
    state.summary[...] = 1
    caution = CAUTIONS[tries - 1]
    steps = int(MAX_STEPS / (1 - caution) ** 2) if tries else 0
    launch_groups(
        _minimise_each,
        *(*problem, block_of(norm, outputs), caution, steps, *state),
        spaces=spaces_for(rows, outputs),
        work=(100 if tries else 10) * queries * rows * outputs,
        wide=outputs <= MOST_OUTPUTS_IN_LANES,
        in_teams=False,
    )
    state.states[0] *= state.states[0] > NEGLIGIBLE_WEIGHT
    (left,) = xp.where(~(state.summary[:, 0] <= ACCEPTED_GAP))
    if not len(left):
        return state
    if tries == len(CAUTIONS):
        raise RuntimeError(
            f"the vector solver did not converge (relative gap {state.summary[:, 0].max():.1e}): "
            "check the targets and weights for extreme values, or use backend='socp'"
        )
    if len(left) == queries:
        return solved(problem, norm, tries + 1)
    rest = solved([fixed(field)[left] for field in problem], norm, tries + 1)
    state.estimate[left], state.states[:, left], state.leans[left], state.summary[left] = rest
    return state


@kernel
def _minimise_each(
    start: int,
    stop: int,
    targets: ndarray,
    radii: ndarray,
    lo: ndarray,
    hi: ndarray,
    block: int,
    caution: float,
    steps: int,
    estimates: ndarray,
    states: ndarray,
    leans: ndarray,
    summaries: ndarray,
    rows: ndarray,
    vectors: ndarray,
    systems: ndarray,
) -> None:
    """By descent if there are no `steps`. As one kernel, both are compiled by the first call."""
    space = opened(rows[start]), opened(vectors[start]), opened(systems[start])
    for number in range(start, stop):
        group = group_at(space[0], number)
        n, units = load_problem(targets[group], radii[group], lo[group], hi[group], block, space)
        results = estimates[group], states[:, group], leans[group], summaries[group]
        if steps:
            follow(n, block, caution, steps, space, units, results)
        else:
            descend(n, block, space, units, results)


class _Minimiser(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.save_for_backward(*arguments[:-1])
        ctx.norm = arguments[-1]
        return arguments[4].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        saved, to_targets = ctx.saved_tensors, ctx.needs_input_grad[0]
        block = block_of(ctx.norm, grad.shape[1])
        by_targets, by_rest = gradients(saved, block, grad.contiguous(), to_targets)
        return by_targets if to_targets else None, *by_rest, *[None] * 5
