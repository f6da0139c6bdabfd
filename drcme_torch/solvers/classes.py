"""Classes: Theorem 2.3 with the 0-1 loss and labels that cannot move is a closed form."""

import torch
from torch import Tensor

from ..neighbourhood import Problem
from ..search import FAR

# Added to each normalised share, so that every log-probability is finite.
FLOOR = 1e-8
# The winner's log-probability is at least this far ahead, which float32 and softmax preserve.
LEAD = 2e-6


def class_sums(problem: Problem, count: int) -> tuple[Tensor, Tensor]:
    """(Q, C) sums of lo and of hi over each class."""
    zeros = problem.lo.new_zeros(len(problem.lo), count)
    return zeros.scatter_add(1, problem.targets, problem.lo), zeros.scatter_add(
        1, problem.targets, problem.hi
    )


def least_shares(mandatory: Tensor, in_reach: Tensor) -> Tensor:
    """Each class's share when only its mandatory rows stay and all other rows come in."""
    return _share(mandatory, _others(in_reach), 1)


def greatest_shares(mandatory: Tensor, in_reach: Tensor) -> Tensor:
    """Each class's share when all its rows come in and only other mandatory rows stay."""
    return _share(in_reach, _others(mandatory), 0)


def log_probabilities(problem: Problem, distances: Tensor, count: int) -> Tensor:
    """The normalised worst-case shares; where all are 0, the shares of the rows in reach."""
    mandatory, in_reach = class_sums(problem, count)
    shares = least_shares(mandatory, in_reach)
    votes = shares.where(shares.any(1, keepdim=True), in_reach)
    # Hard shares are piecewise constant: their gradient is 0, but a backward pass must run.
    probabilities = votes / votes.sum(1, keepdim=True) + (FLOOR + 0 * distances[:, :1])

    fixed = probabilities.detach()
    best = fixed.amax(1, keepdim=True)
    if (fixed > best * (1 - LEAD)).sum() > len(fixed):
        winner = _tie_winner(fixed >= best * (1 - 1e-14), in_reach.detach(), problem, distances)
        runner_up = fixed.scatter(1, winner, 0).amax(1, keepdim=True)
        lift = (runner_up * (1 + LEAD) - best).clamp_min(0)
        probabilities = probabilities.scatter_add(1, winner, lift)
    return (probabilities / probabilities.sum(1, keepdim=True)).log()


def worst_weights(problem: Problem, answer: Tensor) -> Tensor:
    """The rows' probabilities in the worst case for the (Q, 1) `answer`."""
    weights = problem.lo.where(problem.targets == answer, problem.hi).detach()
    weights = weights.where(weights.any(1, keepdim=True), problem.hi.detach())
    return weights / weights.sum(1, keepdim=True)


def _tie_winner(tied: Tensor, in_reach: Tensor, problem: Problem, distances: Tensor) -> Tensor:
    """Of the tied classes, the one with more rows in reach, then the nearest row, then rows."""
    distances = distances.detach()
    nearest = torch.full_like(in_reach, FAR).scatter_reduce(1, problem.targets, distances, "amin")
    total = torch.zeros_like(in_reach).scatter_add(
        1, problem.targets, distances * problem.hi.detach()
    )
    for cost in (-in_reach, nearest, total):
        cost = cost.where(tied, torch.inf)
        tied = cost == cost.amin(1, keepdim=True)
    return tied.int().argmax(1, keepdim=True)


def _others(sums: Tensor) -> Tensor:
    return sums.sum(1, keepdim=True) - sums


def _share(own: Tensor, others: Tensor, alone: float) -> Tensor:
    total = own + others
    return (own / total.where(total > 0, 1)).where(total > 0, alone)
