"""What every solver is given, and what every regression solver returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Problem:
    """Row i has a weight from lo[i] to hi[i], and its target may move by radii[i].

    All are float64 and (Q, M), but vector targets are (Q, M, m). Rows with hi > 0 come first.
    """

    targets: Tensor
    radii: Tensor
    lo: Tensor
    hi: Tensor


class Optimum(NamedTuple):
    """The minimiser, and the worst case against which it is the best reply.

    `worst_case()` gives each row's probability and its lean: the mean displacement of its target,
    in units of its radius. A lean shorter than 1 splits the row between opposite displacements.
    """

    estimate: Tensor
    worst_case: Callable[[], tuple[Tensor, Tensor]]


def mixed(weights: Tensor, top: Tensor) -> tuple[Tensor, Tensor]:
    """Merge two scalar worst cases, (Q, 2, M) probabilities and whether each takes the top end."""
    total = weights.sum(1)
    return total, weights.where(top, -weights).sum(1) / total.where(total > 0, 1)
