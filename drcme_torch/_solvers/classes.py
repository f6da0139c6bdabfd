"""Classes: Theorem 2.3 with the 0-1 loss and labels that cannot move is a closed form."""

from typing import Any, NamedTuple

import torch
from numba.extending import register_jitable
from torch import Tensor

from .._runtime.elementwise import where

# With more classes than this many times the rows found, only the classes found are tallied.
SPARSE_FROM = 4


class Tally(NamedTuple):
    """The weights of each query's classes, in S slots. A spare slot has class 0 and no weight."""

    classes: Tensor  # (Q, S), ascending
    slots: Tensor  # (Q, M): the slot of each row's class
    mandatory: Tensor  # (Q, S): the sum of lo
    in_reach: Tensor  # (Q, S): the sum of hi

    def least_shares(self) -> Tensor:
        """Each class's share when only its mandatory weight stays and all other rows come in."""
        return share(self.mandatory, _others(self.in_reach), 1)

    def greatest_shares(self) -> Tensor:
        """Each class's share when all its rows come in and only other mandatory weight stays."""
        return share(self.in_reach, _others(self.mandatory), 0)


def slotted(labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The class of each slot, and the slot of each of the (Q, M) labels."""
    if count <= SPARSE_FROM * labels.shape[1]:
        return torch.arange(count, device=labels.device).expand(len(labels), -1), labels
    ascending, order = labels.sort(1)
    slots = (ascending.diff(dim=1, prepend=ascending[:, :1]) > 0).cumsum(1)
    return torch.zeros_like(labels).scatter(1, slots, ascending), slots.scatter(1, order, slots)


def tally(classes: Tensor, slots: Tensor, lo: Tensor, hi: Tensor) -> Tally:
    """Sum lo and hi over each class."""
    zeros = lo.new_zeros(classes.shape)
    return Tally(classes, slots, zeros.scatter_add(1, slots, lo), zeros.scatter_add(1, slots, hi))


@register_jitable
def share(own: Any, others: Any, alone: float) -> Any:
    """own / (own + others), or `alone` where both are 0; for tensors, and in kernels."""
    total = own + others
    some = total > 0
    return where(some, own / where(some, total, 1.0), alone)


def _others(sums: Tensor) -> Tensor:
    """The sum over the other classes. For the heaviest class a subtraction would lose it."""
    heaviest = sums.argmax(1, keepdim=True)
    rest = sums.scatter(1, heaviest, 0).sum(1, keepdim=True)
    return (sums.sum(1, keepdim=True) - sums).scatter(1, heaviest, rest)
