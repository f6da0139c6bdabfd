"""A solution's gradient, which is rarely used, and so is found only in the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._inputs.options import NUMBERS, Options
from ..._inputs.request import Support
from ..._runtime.first_order import refuse_second_derivative
from ..rule import DISTANCE
from ..solution import Solution
from .plan import Plan

_FIELDS = "estimate", "risk", "gamma", "rho", "lower", "upper"


def can_wait(plan: Plan, support: Support, options: Options) -> bool:
    """Whether each of those fields follows the queries, and nothing else can change meanwhile."""
    rule, is_bank = plan.rule, support.checked and not support.hides_rows
    has_tensors = any(isinstance(getattr(options, name), Tensor) for name in NUMBERS)
    all_follow = rule.decay > 0 and rule.gamma < 0 and rule.rho_unit != DISTANCE
    return is_bank and all_follow and not has_tensors


def with_gradient(
    solution: Solution, queries: Tensor, solve: Callable[[Tensor], Solution]
) -> Solution:
    """The solution as a function of its queries. `solve` finds it again with a graph."""
    return solution._replace(
        **dict(zip(_FIELDS, _Solved.apply(queries, solution, solve), strict=True))
    )


class _Solved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, solution: Solution, solve: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.queries, ctx.solve = queries.clone(), solve
        return tuple(getattr(solution, name).detach() for name in _FIELDS)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        given = {name: grad for name, grad in zip(_FIELDS, grads, strict=True) if grad is not None}
        if not given:
            return None, None, None
        with torch.inference_mode(False), torch.enable_grad():
            solution = ctx.solve(queries := ctx.queries.detach().requires_grad_())
            fields = [getattr(solution, name) for name in given]
            return torch.autograd.grad(fields, queries, [*given.values()])[0], None, None
