"""Keep nothing of a computation for its backward pass, and do it again there."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._inputs.request import Request
from .._runtime.first_order import refuse_second_derivative

Computation = Callable[[Request], Sequence[Tensor]]


def recomputed(compute: Computation, request: Request) -> Sequence[Tensor]:
    """`compute(request)`, with gradients."""
    tensors: list[Tensor] = []
    request.mapped(lambda tensor: tensors.append(tensor) or tensor)  # type: ignore[func-returns-value]
    if callable(request.options.distance) or request.options.loss_fn is not None:
        # Only a recorded graph finds a callable's own parameters. It is not the rule because its
        # small nodes pin the freed blocks around them, so that the heap grows with every chunk.
        return checkpoint(
            lambda *_: compute(request),
            *tensors,  # So that a write to one of them raises an error.
            use_reentrant=False,
            preserve_rng_state=False,
        )
    return _Recomputed.apply(compute, request, *tensors)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Computation, request: Request, *tensors: Tensor) -> Any:
        ctx.compute, ctx.request = compute, request
        ctx.save_for_backward(*tensors)
        return tuple(column.clone() for column in compute(request))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        needs, saved = ctx.needs_input_grad[2:], ctx.saved_tensors
        tensors = [t.detach().requires_grad_(need) for t, need in zip(saved, needs, strict=True)]
        with torch.enable_grad():
            fresh = iter(tensors)
            columns = ctx.compute(ctx.request.mapped(lambda _: next(fresh)))
            pairs = zip(columns, grads, strict=True)
            total = sum((column * grad).sum() for column, grad in pairs if column.requires_grad)
        if isinstance(total, Tensor):
            total.backward()
        return None, None, *(tensor.grad for tensor in tensors)
