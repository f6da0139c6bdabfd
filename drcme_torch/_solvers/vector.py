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

# Long steps almost always arrive; short ones are the slow and sure way.
CAUTIONS, MAX_STEPS = (0.0, 0.3, 0.6, 0.8), 100
# The gradient holds a kink or a tie with the level by a spring this stiff, on a risk of 1. It
# balances the spring's give against the rounding that its stiffness causes.
STIFFNESS = 1e8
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
        *(*problem, outputs if norm == 2 else 1, caution, steps, *state),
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
        return *gradients(ctx.saved_tensors, ctx.norm, grad, ctx.needs_input_grad[0]), *[None] * 5


def gradients(saved: Sequence[Tensor], norm: float, grad: Tensor, to_targets: bool) -> Any:
    """In a problem's fields, which `saved` holds before its `State`.

    It differentiates the optimality conditions, through the method's last Newton system.
    """
    targets, radii, lo, hi, estimate, (weights, shares, dampings), leans, summary = saved
    queries, rows, outputs = targets.shape
    block = outputs if norm == 2 else 1
    _, scale, nu, softness = summary.split(1, 1)
    scale, nu = scale.where(scale > 0, 1), nu * lo.any(1, keepdim=True)
    radii, offsets = radii / scale, (targets - estimate[:, None]).div_(scale[..., None])

    # A pass over the rows' vectors costs more than all else, so products stand in for sums.
    in_blocks = (queries, rows, -1, block)
    lengths = torch.linalg.vector_norm(offsets.view(in_blocks), dim=3)
    reaches = lengths + radii[..., None]
    losses = reaches.square().sum(2)
    excess = losses - (weights * losses).sum(1, keepdim=True)
    moved = offsets.addcmul_(radii[..., None], leans)  # A loss's slope in beta is -2 times it.
    bends = (2 * weights * radii)[..., None] / lengths.clamp_min(0.01 / STIFFNESS)
    springs, fixed = dampings.clamp_max(STIFFNESS), nu * lo.lerp(hi, shares)

    # Unknowns: the changes of beta, of the level, and of log nu.
    matrix = targets.new_zeros(queries, outputs + 2, outputs + 2)
    both = torch.stack([springs, -fixed], 1)
    matrix[:, :-2, :-2] = (spare := (4 * springs[..., None]) * moved).mT @ moved
    matrix[:, -2:, :-2] = coupling = 2 * both @ moved
    matrix[:, :-2, -2:] = coupling.mT
    matrix[:, -2:, -2] = matrix[:, -2, -2:] = both.sum(2)
    diagonal = matrix.diagonal(dim1=1, dim2=2)
    diagonal[:, -1] = -softness[:, 0].clamp_min(STIFFNESS**-2)
    diagonal[:, :outputs] += 2 + bends.sum(1)
    bent = torch.mul(bends, leans, out=spare)
    if block == 1:
        diagonal[:, :outputs] -= bent.mul_(leans).sum(1)
    else:
        matrix[:, :outputs, :outputs] -= bent.mT @ leans
    solved = torch.linalg.solve(matrix, torch.nn.functional.pad(grad, (0, 2)))

    step, growth = solved[:, None, :outputs].contiguous(), solved[:, -1:]
    rises = -2 * (moved @ step.mT)[..., 0] - solved[:, -2:-1]
    shifts, along = springs * rises + fixed * growth, leans @ step.mT
    by_radii = 2 * (weights * along[..., 0] - shifts * reaches.sum(2))
    by_bounds, by_targets = -scale * nu * (rises + growth * excess), None
    if to_targets:
        curved = torch.addcmul(step, leans, leans * step if block == 1 else along, value=-1)
        by_targets = curved.mul_(bends).addcmul_(weights[..., None], step, value=2)
        by_targets.addcmul_(shifts[..., None], moved, value=-2)
    return by_targets, by_radii, by_bounds * (1 - shares), by_bounds * shares
