"""What every regression solver returns."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Optimum(NamedTuple):
    """The minimiser, and the worst case against which it is the best reply.

    `worst_case()` gives each row's probability and its lean: the mean displacement of its target,
    in units of its radius. A lean shorter than 1 splits the row between opposite displacements.
    """

    estimate: Tensor
    worst_case: Callable[[], tuple[Tensor, Tensor]]


def mixed(weights: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Merge two scalar worst cases, (Q, 2, M) probabilities and whether each takes the high end."""
    total = weights.sum(1)
    return total, weights.where(high, -weights).sum(1) / total.where(total > 0, 1)
