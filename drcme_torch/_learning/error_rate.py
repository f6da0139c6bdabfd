"""Teach a learnt rho to get classes right, and not to look sure of them.

A larger rho sharpens the probabilities. Cross-entropy would use it as a temperature, and grow it
wherever the votes are timid, as those of a bank with wrong labels are, at the cost of more errors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._inputs.options import Options
from .._runtime.first_order import refuse_second_derivative

# Probabilities to this power are close to a choice of one class, and still have a gradient.
SHARPNESS = 8.0


def smooth_choice(logs: Tensor) -> Tensor:
    """From (..., C) log-probabilities: nearly 1 for the likeliest class, and 0 for the rest."""
    return (SHARPNESS * logs).softmax(-1)


def with_rho_by_errors(estimate: Callable[[Options], Tensor], options: Options) -> Tensor:
    """`estimate(options)`. Under a loss on it, rho alone gets the gradient of the error rate."""
    rho = options.rho_value
    if not (isinstance(rho, Tensor) and rho.requires_grad):
        return estimate(options)
    stand_in = rho.detach().requires_grad_()
    logs = estimate(options.changed({options.rho_unit: stand_in}))
    return _ByErrors.apply(logs, stand_in, rho) if logs.requires_grad else logs


def _wanted(logs: Tensor, gradient: Tensor) -> Tensor:
    """What a loss with this gradient asks for: for cross-entropy, each target times its weight.

    The loss's slope in a class's probability is `gradient / probability`. A class is wanted by as
    much as its slope is below the greatest, which belongs to a class that is not wanted at all.
    """
    probabilities = logs.exp()
    return probabilities * (gradient / probabilities).amax(-1, keepdim=True) - gradient


class _ByErrors(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logs: Tensor, stand_in: Tensor, rho: Tensor) -> Tensor:
        ctx.save_for_backward(logs, stand_in)
        return logs.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        refuse_second_derivative()
        logs, stand_in = ctx.saved_tensors
        wanted = _wanted(logs.double(), gradient)
        with torch.enable_grad():
            errors = -(wanted * smooth_choice(logs)).sum()
        (slope,) = torch.autograd.grad(errors, stand_in, retain_graph=True, materialize_grads=True)
        return gradient, None, slope
