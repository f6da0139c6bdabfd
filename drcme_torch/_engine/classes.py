"""What is read from a neighbourhood of class labels. Results are (Q, ...)."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._search import FAR
from .._solvers.classes import Tally, slotted, tally
from . import formulas
from .neighbourhood import Neighbourhood
from .solution import Solution, packed

WEIGHTED_TIE = 1e-10  # Sums of weighted rows that are this close are equal.


class Votes(NamedTuple):
    """Class probabilities, in the slots of a tally. Each class without a slot has `rest`."""

    classes: Tensor  # (Q, S)
    probabilities: Tensor  # (Q, S)
    rest: Tensor  # (Q, 1)
    num_classes: int

    def answer(self) -> Tensor:
        """(Q, 1): the likeliest class."""
        return self.classes.gather(1, self.probabilities.argmax(1, keepdim=True))

    def of(self, labels: Tensor) -> Tensor:
        """(Q,): the probability of each query's label."""
        return self.probabilities.where(self.classes == labels[:, None], self.rest).amax(1)

    def sum_of_squares(self) -> Tensor:
        """(Q,): over all classes."""
        without_slot = self.num_classes - self.classes.shape[1]
        return self.probabilities.square().sum(1) + without_slot * self.rest[:, 0].square()

    def log_probabilities(self, dtype: torch.dtype) -> Tensor:
        """(Q, C)."""
        logs = self.probabilities.log().to(dtype)
        if logs.shape[1] == self.num_classes:
            return logs
        dense = self.rest.log().to(dtype).repeat(1, self.num_classes)
        return dense.scatter_reduce_(1, self.classes, logs, "amax")


def votes(neighbourhood: Neighbourhood, sums: Tally | None = None) -> Votes:
    """The normalised worst-case shares; where all are 0, the shares of the rows in reach."""
    sums = _tally(neighbourhood) if sums is None else sums
    count, shares = neighbourhood.options.num_classes or 0, sums.least_shares()
    shares = shares.where(shares.any(1, keepdim=True), sums.in_reach)
    if neighbourhood.decay:
        hi = neighbourhood.membership[1]
        squares = (hi / hi.sum(1, keepdim=True)).square().sum(1, keepdim=True)
        guess = formulas.guess_of(squares, 1, count)
    else:  # Hard shares are piecewise constant: their gradient is 0, but a backward pass must run.
        guess = formulas.FLOOR + 0 * neighbourhood.nearest
    probabilities, rest = formulas.probabilities(shares / shares.sum(1, keepdim=True), guess, count)

    fixed = probabilities.detach()
    best = fixed.amax(1, keepdim=True)
    if (fixed > best * (1 - formulas.LEAD)).sum() > len(fixed):
        winner = _tie_winner(fixed, sums, neighbourhood)
        runner_up = fixed.scatter(1, winner, 0).amax(1, keepdim=True)
        lift = formulas.lift(best, runner_up)
        probabilities = probabilities.scatter_add(1, winner, lift) / (1 + lift)
        rest = rest / (1 + lift)
    return Votes(sums.classes, probabilities, rest, count)


def estimate(neighbourhood: Neighbourhood) -> Tensor:
    return votes(neighbourhood).log_probabilities(neighbourhood.request.dtype)


def risk(neighbourhood: Neighbourhood, beta: Tensor) -> Tensor:
    """The worst error rate of answering each query with its class in `beta`."""
    return _risk(_tally(neighbourhood), beta.long()[:, None])


def solution(neighbourhood: Neighbourhood) -> Solution:
    count, dtype = neighbourhood.options.num_classes or 0, neighbourhood.request.dtype
    sums = exact = _tally(neighbourhood)
    if neighbourhood.smoothing is not None:
        exact = tally(sums.classes, sums.slots, *neighbourhood.exact_membership)
    vote = votes(neighbourhood, sums)
    answer, (lo, hi) = vote.answer(), neighbourhood.membership
    weights = lo.where(neighbourhood.targets == answer, hi).detach()
    weights = weights.where(weights.any(1, keepdim=True), hi.detach())
    slots, weights = packed(weights / weights.sum(1, keepdim=True))

    def of_every_class(shares: Tensor) -> Tensor:
        zeros = shares.new_zeros(len(shares), count, dtype=dtype)
        return zeros.scatter_add_(1, sums.classes, shares.to(dtype))

    return Solution(
        estimate=vote.log_probabilities(dtype),
        risk=_risk(sums, answer),
        gamma=neighbourhood.gamma[:, 0],
        rho=neighbourhood.rho[:, 0],
        indices=neighbourhood.found.indices.gather(1, slots),
        weights=weights,
        worst_targets=neighbourhood.targets.gather(1, slots),
        lower=of_every_class(exact.least_shares()),
        upper=of_every_class(exact.greatest_shares()),
        distances=neighbourhood.distances.detach().gather(1, slots),
    )


def _tally(neighbourhood: Neighbourhood) -> Tally:
    slots = slotted(neighbourhood.targets, neighbourhood.options.num_classes or 0)
    return tally(*slots, *neighbourhood.membership)


def _risk(sums: Tally, answer: Tensor) -> Tensor:
    return 1 - (sums.least_shares() * (sums.classes == answer)).sum(1)


@torch.no_grad()
def _tie_winner(chances: Tensor, sums: Tally, neighbourhood: Neighbourhood) -> Tensor:
    """Of the tied classes, the one with more weight in reach, then the nearest row, then rows."""
    distances, zeros = neighbourhood.distances, torch.zeros_like(sums.in_reach)
    nearest = (zeros + FAR).scatter_reduce(1, sums.slots, distances, "amin")
    total = zeros.scatter_add(1, sums.slots, distances * neighbourhood.membership[1])
    # The rounding in balanced weights depends on the class of a row that is left out.
    slack = 0 if neighbourhood.row_weights is None else WEIGHTED_TIE
    tied = chances >= chances.amax(1, keepdim=True) * (1 - 1e-14 - slack)
    for cost, room in (-sums.in_reach, slack), (nearest, 0), (total, slack):
        least = cost.where(tied, torch.inf).amin(1, keepdim=True)
        tied &= cost <= least + room * least.abs()
    return tied.int().argmax(1, keepdim=True)
