"""The result of `solve`."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._inputs.request import Support


class Solution(NamedTuple):
    """An estimate and its reasons.

    The reasons are the worst case: a distribution over the rows near the query. An *atom* is one
    entry of it: a row, where its target was moved to, and its probability. A row can be split into
    several atoms. Below, `...` is the queries' leading shape and A is the number of atoms, nearest
    first and padded with weight 0. With a sequence of quantile levels, `...` ends in the levels
    for every field but `gamma`, `rho`, `lower` and `upper`.

    Attributes:
        estimate: What `drcme` returns.
        risk: (...). The worst-case loss of the estimate; for classes, its worst error rate.
        gamma: (...). The radius of the neighbourhood, as a distance.
        rho: (...). How far a row may move, as a distance.
        indices: (..., A). The position of each atom's row, in the keys or the bank.
        weights: (..., A). The atoms' probabilities.
        worst_targets: (..., A) or (..., A, m). Where the worst case moves each atom's target.
        lower: Shaped like a target, or (..., C). The least local mean, or share of each class.
        upper: The greatest.
        distances: (..., A). The distance from the query to each atom's row.
        ids: (..., A). The id of each atom's row; None where the rows have no ids.

    Example:
        >>> keys, targets = torch.tensor([[0.0], [1.0], [5.0]]), torch.tensor([2.0, 4.0, 9.0])
        >>> solution = solve(torch.tensor([0.25]), keys, targets, k=2, rho=0)
        >>> solution.estimate, solution.indices, solution.distances
        (tensor(3.), tensor([0, 1]), tensor([0.2500, 0.7500]))
    """

    estimate: Tensor
    risk: Tensor
    gamma: Tensor
    rho: Tensor
    indices: Tensor
    weights: Tensor
    worst_targets: Tensor
    lower: Tensor
    upper: Tensor
    distances: Tensor
    ids: Tensor | None = None


def packed(weights: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of the positive weights, in order, and those weights; padded with 0."""
    positive = weights > 0
    order = positive.argsort(dim=1, descending=True, stable=True)[:, : int(positive.sum(1).max())]
    weights = weights.gather(1, order)
    return order.where(weights > 0, order[:, :1]), weights


def with_row_names(solution: Solution, support: Support) -> Solution:
    """From indices among the support's targets to the positions and ids that its caller knows."""
    indices = solution.indices
    return solution._replace(
        indices=indices if support.places is None else support.places[indices],
        ids=None if support.ids is None else support.ids[indices],
    )


def spliced(solution: Solution, some: Tensor, rest: Solution) -> Solution:
    """Of a batch of queries, with the `rest` in place of some of them."""
    count = max(solution.weights.shape[-1], rest.weights.shape[-1])
    solution, rest = _padded(solution, count), _padded(rest, count)
    for column, part in zip(solution, rest, strict=True):
        if column is not None and part is not None:
            column[some] = part
    return solution


def _padded(solution: Solution, count: int) -> Solution:
    """To so many atoms, as `packed` pads."""
    atoms, dim = torch.arange(count, device=solution.weights.device), solution.weights.ndim - 1
    is_real = atoms < solution.weights.shape[-1]
    atoms = atoms * is_real
    names = ["indices", "worst_targets", "distances"] + ["ids"] * (solution.ids is not None)
    copies = {name: getattr(solution, name).index_select(dim, atoms) for name in names}
    return solution._replace(**copies, weights=solution.weights[..., atoms] * is_real)
