"""The exact solver for vector targets with squared loss, differentiated implicitly."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.first_order import refuse_second_derivative
from .._runtime.lanes import launch_groups
from . import interior_point
from .problem import Optimum, Problem

# The gradient holds a kink or a tie with the level by a spring this stiff, on a risk of 1. It
# balances the spring's give against the rounding that its stiffness causes.
STIFFNESS = 1e8
NEGLIGIBLE_WEIGHT = 1e-12
# With more, a query's own loops fill the vector registers.
MOST_OUTPUTS_IN_LANES = 32


def minimise(problem: Problem, norm: float) -> Optimum:
    """Minimise the risk when each target may move within a ball of this norm."""
    inputs = [t.contiguous() for t in (problem.targets, problem.radii, problem.lo, problem.hi)]
    targets = inputs[0]
    queries, rows, outputs = targets.shape
    block = outputs if norm == 2 else 1
    estimate, summary = targets.new_empty(queries, outputs), targets.new_ones(queries, 4)
    states, leans = targets.new_zeros(3, queries, rows), torch.zeros_like(targets)
    launch_groups(
        interior_point.minimise,
        *(*inputs, block, interior_point.MAX_STEPS, estimate, states, leans, summary),
        spaces=interior_point.spaces_for(rows, outputs),
        work=100 * targets.numel(),
        wide=outputs <= MOST_OUTPUTS_IN_LANES,
    )
    gap = summary[:, 0].max().item()
    if not gap <= interior_point.ACCEPTED_GAP:
        raise RuntimeError(
            f"the vector solver did not converge (relative gap {gap:.1e}): "
            "check the targets and weights for extreme values, or use backend='socp'"
        )
    weights = states[0].mul_(states[0] > NEGLIGIBLE_WEIGHT)
    if any(tensor.requires_grad for tensor in inputs):
        estimate = _Minimiser.apply(*inputs, estimate, states, leans, summary, block)
    return Optimum(estimate, lambda: (weights / weights.sum(1, keepdim=True), leans))


class _Minimiser(torch.autograd.Function):
    """Differentiate the optimality conditions, through the method's last Newton system."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.save_for_backward(*arguments[:-1])
        ctx.block = arguments[-1]
        return arguments[4].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        targets, radii, lo, hi, estimate, (weights, shares, dampings), leans, summary = (
            ctx.saved_tensors
        )
        queries, rows, outputs = targets.shape
        _, scale, nu, softness = summary.split(1, 1)
        scale, nu = scale.where(scale > 0, 1), nu * lo.any(1, keepdim=True)
        radii, offsets = radii / scale, (targets - estimate[:, None]) / scale[..., None]

        in_blocks = (queries, rows, -1, ctx.block)
        lengths = torch.linalg.vector_norm(offsets.view(in_blocks), dim=3)
        reaches = lengths + radii[..., None]
        losses = reaches.square().sum(2)
        excess = losses - (weights * losses).sum(1, keepdim=True)
        slopes = -2 * torch.addcmul(offsets, radii[..., None], leans)
        bends = (2 * weights * radii)[..., None] / lengths.clamp_min(0.01 / STIFFNESS)
        springs, fixed = dampings.clamp_max(STIFFNESS), nu * lo.lerp(hi, shares)

        # Unknowns: the changes of beta, of the level, and of log nu.
        lifted = torch.cat([slopes, slopes.new_full((queries, rows, 1), -1)], 2)
        matrix = targets.new_zeros(queries, outputs + 2, outputs + 2)
        matrix[:, :-1, :-1] = (springs[..., None] * lifted).mT @ lifted
        matrix[:, -1:, :-1] = coupling = fixed[:, None] @ lifted
        matrix[:, :-1, -1:] = coupling.mT
        diagonal = matrix.diagonal(dim1=1, dim2=2)
        diagonal[:, -1] = -softness[:, 0].clamp_min(STIFFNESS**-2)
        diagonal[:, :outputs] += 2 + bends.sum(1)
        if ctx.block == 1:
            diagonal[:, :outputs] -= (bends * leans.square()).sum(1)
        else:
            matrix[:, :outputs, :outputs] -= (bends * leans).mT @ leans
        solved = torch.linalg.solve(matrix, torch.nn.functional.pad(grad, (0, 2)))

        step, growth = solved[:, None, :outputs], solved[:, -1:]
        rises = (lifted * solved[:, None, :-1]).sum(2)
        shifts = springs * rises + fixed * growth
        along = (leans * step).view(in_blocks).sum(3)
        curved = bends * (step - leans * along) + 2 * weights[..., None] * step
        grad_bounds = -scale * nu * (rises + growth * excess)
        return (
            torch.addcmul(curved, shifts[..., None], slopes),
            2 * (weights * along.sum(2) - shifts * reaches.sum(2)),
            grad_bounds * (1 - shares),
            grad_bounds * shares,
            *[None] * 5,
        )
