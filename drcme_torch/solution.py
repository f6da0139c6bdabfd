"""The estimate of a neighbourhood, alone or with the reasons for it."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import solvers
from .neighbourhood import Neighbourhood, Problem
from .options import Number, Options
from .solvers import classes, losses
from .solvers.adversary import largest_mean

# A row is split only where the smaller part would have more than this share of it.
NEGLIGIBLE_SPLIT = 1e-11


class Solution(NamedTuple):
    """An estimate and its reasons. `...` is the queries' leading shape and A counts atoms.

    With a sequence of quantile levels, `...` ends in the levels for every field but `gamma`,
    `rho`, `lower` and `upper`.
    """

    estimate: Tensor
    """What `drcme` returns."""
    risk: Tensor
    """(...): the worst-case loss at the estimate; for classes, the answer's worst error rate."""
    gamma: Tensor
    """(...): as a distance."""
    rho: Tensor
    """(...): as a distance."""
    indices: Tensor
    """(..., A): the row behind each atom of the worst-case distribution, nearest first."""
    weights: Tensor
    """(..., A): the atoms' probabilities, padded with 0."""
    worst_targets: Tensor
    """(..., A) or (..., A, m): where the worst case moves each atom's target."""
    lower: Tensor
    """The least local mean, or share of each class, over the ball, with hard membership."""
    upper: Tensor
    """The greatest."""


def estimate_of(neighbourhood: Neighbourhood, theta: Number | None) -> Tensor:
    """(Q, ...) estimates, in float64."""
    options, problem = neighbourhood.options, neighbourhood.problem(theta)
    if options.num_classes is not None:
        return classes.log_probabilities(problem, neighbourhood.distances, options.num_classes)
    estimate = solvers.minimise(solvers.for_each_level(problem, options), options).estimate
    return estimate.view(-1, *options.level_shape, *neighbourhood.request.target_shape)


def risk_of(neighbourhood: Neighbourhood, beta: Any) -> Tensor:
    """f at each query's `beta`, which is shaped like an estimate."""
    options, problem = neighbourhood.options, neighbourhood.problem(neighbourhood.options.theta)
    if options.num_classes is not None:
        shares = classes.least_shares(*classes.class_sums(problem, options.num_classes))
        return 1 - shares.gather(1, beta.long()[:, None])[:, 0]
    beta = beta.double().reshape(-1, *problem.targets.shape[2:])
    risk = losses.risk(solvers.for_each_level(problem, options), beta, options)
    return risk.view(-1, *options.level_shape)


def solution_of(neighbourhood: Neighbourhood) -> Solution:
    """The `Solution`, with the queries in one dimension and numbers in float64."""
    if neighbourhood.options.num_classes is not None:
        return _class_solution(neighbourhood, neighbourhood.options.num_classes)
    options, problem = neighbourhood.options, neighbourhood.problem(neighbourhood.options.theta)
    repeated = solvers.for_each_level(problem, options)
    optimum = solvers.minimise(repeated, options)
    with torch.no_grad():
        slots, weights, targets = _atoms(repeated, *optimum.worst_case(), options)
    lead, trail = (len(problem.lo), *options.level_shape), neighbourhood.request.target_shape
    indices = neighbourhood.found.indices.gather(1, slots.view(lead[0], -1))
    low, high = losses.ends(problem, options)
    return Solution(
        estimate=optimum.estimate.view(*lead, *trail),
        risk=losses.risk(repeated, optimum.estimate, options).view(lead),
        gamma=neighbourhood.gamma[:, 0],
        rho=neighbourhood.rho[:, 0],
        indices=indices.view(*lead, -1),
        weights=weights.view(*lead, -1),
        worst_targets=targets.view(*lead, -1, *trail),
        lower=-_largest_means(-low, *neighbourhood.hard_membership).view(-1, *trail),
        upper=_largest_means(high, *neighbourhood.hard_membership).view(-1, *trail),
    )


def _class_solution(neighbourhood: Neighbourhood, count: int) -> Solution:
    problem = neighbourhood.problem(None)
    estimate = classes.log_probabilities(problem, neighbourhood.distances, count)
    answer = estimate.argmax(1, keepdim=True)
    weights = classes.worst_weights(problem, answer)
    slots, weights = _packed(weights)
    hard = Problem(problem.targets, problem.radii, *neighbourhood.hard_membership)
    sums = classes.class_sums(hard, count)
    return Solution(
        estimate=estimate,
        risk=risk_of(neighbourhood, answer[:, 0]),
        gamma=neighbourhood.gamma[:, 0],
        rho=neighbourhood.rho[:, 0],
        indices=neighbourhood.found.indices.gather(1, slots),
        weights=weights,
        worst_targets=problem.targets.gather(1, slots),
        lower=classes.least_shares(*sums),
        upper=classes.greatest_shares(*sums),
    )


def _largest_means(values: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """The largest mean of each coordinate."""
    columns = values.view(*lo.shape, -1).transpose(1, 2)
    lo, hi = (bound.repeat_interleave(columns.shape[1], 0) for bound in (lo, hi))
    return largest_mean(columns.flatten(0, 1), lo, hi)


def _atoms(
    problem: Problem, weights: Tensor, leans: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    """Split each row into atoms on the edge of its ball whose mean displacement is its lean."""
    queries = torch.arange(len(weights), device=weights.device)[:, None]
    leans = leans.view(*weights.shape, -1)
    # A target that cannot move needs no split.
    leans = leans.where(problem.radii[..., None] > 0, 1)
    round_ball = leans.shape[2] > 1 and options.norm != math.inf
    if round_ball:
        lengths = torch.linalg.vector_norm(leans, dim=2, keepdim=True)
        axes = (leans / lengths).where(lengths > 0, leans.shape[2] ** -0.5)
        leans = lengths.clamp_max(1)
    # One uniform draw sends a coordinate up when it falls below the coordinate's chance. The
    # outcomes, one between each two chances, have the right mean.
    chances = (1 + leans) / 2
    chances = chances.round().where(chances * (1 - chances) < NEGLIGIBLE_SPLIT, chances)
    edges = F.pad(F.pad(chances.sort(2).values, (0, 1), value=1.0), (1, 0))
    parts = edges.diff(dim=2)
    atoms, weights = _packed((weights[..., None] * parts * (parts > NEGLIGIBLE_SPLIT)).flatten(1))
    slots = atoms // parts.shape[2]
    up = chances[queries, slots] >= edges[..., 1:].flatten(1).gather(1, atoms)[..., None]
    if round_ball:
        moves = problem.radii[queries, slots, None] * axes[queries, slots]
        targets = problem.targets[queries, slots] + moves.where(up, -moves)
    else:
        low, high = (end[queries, slots].view_as(up) for end in losses.ends(problem, options))
        targets = high.where(up, low)
    return slots, weights / weights.sum(1, keepdim=True), targets


def _packed(weights: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of the positive weights, in order, and those weights; padded with 0."""
    positive = weights > 0
    order = positive.argsort(dim=1, descending=True, stable=True)[:, : int(positive.sum(1).max())]
    weights = weights.gather(1, order)
    return order.where(weights > 0, order[:, :1]), weights
