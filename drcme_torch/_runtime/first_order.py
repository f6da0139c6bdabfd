"""Refuse a second derivative wherever it would be silently wrong."""

from typing import Any

import torch
from torch import Tensor


def refuse_second_derivative() -> None:
    """Call in a backward pass that is right only to first order."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "drcme_torch has no second derivative: differentiate without create_graph=True"
        )


class WithoutSecondDerivative(torch.autograd.Function):
    """The identity, for a value whose graph is right only to first order."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        refuse_second_derivative()
        return grad
