"""Keep a learnt rho from stalling where it is far too large."""

from typing import Any

import torch
from torch import Tensor

# Past these values of `rho_spacing`, with decay and without, many queries have no mandatory row.
# The error is then high but flat or ragged, and its slope says nothing about the way down.
FALLING_EDGE, FLAT_EDGE = 1.0, 2.0
# Where the error is quite flat, this is enough to move Adam, and too little to slow it later.
LEAST_SLOPE = 1e-5
# Where it is ragged, one batch can have a slope of millions, after which Adam hardly moves.
MOST_SLOPE = 1.0


def off_the_plateau(rho_spacing: Tensor, decay: float) -> Tensor:
    """The same value. On the plateau, its gradient always asks for less."""
    return _Downhill.apply(rho_spacing, FALLING_EDGE if decay else FLAT_EDGE)


class _Downhill(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, edge: float) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0] > inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        downhill = gradient.abs().clamp(LEAST_SLOPE, MOST_SLOPE)
        return downhill.where(ctx.saved_tensors[0], gradient), None
