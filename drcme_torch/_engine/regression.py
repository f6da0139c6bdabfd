"""What is read from a neighbourhood of real targets. Results are (Q, ...) and float64."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _solvers as solvers
from .._inputs.options import Number, Options
from .._solvers import losses
from .._solvers.adversary import largest_mean
from .._solvers.problem import Problem
from . import formulas
from .neighbourhood import Neighbourhood
from .radii import radii_of
from .solution import NEGLIGIBLE_SPLIT, Solution, packed


def estimate(neighbourhood: Neighbourhood) -> Tensor:
    options = neighbourhood.options
    return estimate_with(neighbourhood, options.theta, options.target_radius)


def estimate_with(
    neighbourhood: Neighbourhood, theta: Number | None, target_radius: Number | None
) -> Tensor:
    """The estimate when targets move by these settings, in place of the options' own."""
    options, problem = neighbourhood.options, _problem(neighbourhood, theta, target_radius)
    beta = solvers.minimise(solvers.for_each_level(problem, options), options).estimate
    return _steadied(beta, neighbourhood).view(
        -1, *options.estimate_shape(neighbourhood.request.target_shape)
    )


def risk(neighbourhood: Neighbourhood, beta: Tensor) -> Tensor:
    """f at each query's `beta`, which is shaped like an estimate."""
    options = neighbourhood.options
    problem = _problem(neighbourhood, options.theta, options.target_radius)
    beta = beta.double().reshape(-1, *problem.targets.shape[2:])
    risks = losses.risk(solvers.for_each_level(problem, options), beta, options)
    return risks.view(-1, *options.level_shape)


def solution(neighbourhood: Neighbourhood) -> Solution:
    options = neighbourhood.options
    problem = _problem(neighbourhood, options.theta, options.target_radius)
    repeated = solvers.for_each_level(problem, options)
    optimum = solvers.minimise(repeated, options)
    with torch.no_grad():
        slots, weights, targets = _atoms(repeated, *optimum.worst_case(), options)
    lead, trail = (len(problem.lo), *options.level_shape), neighbourhood.request.target_shape
    slots = slots.view(lead[0], -1)
    bottom, top = losses.ends(problem, options)
    return Solution(
        estimate=_steadied(optimum.estimate, neighbourhood).view(*lead, *trail),
        risk=losses.risk(repeated, optimum.estimate, options).view(lead),
        gamma=neighbourhood.gamma[:, 0],
        rho=neighbourhood.rho[:, 0],
        indices=neighbourhood.found.indices.gather(1, slots).view(*lead, -1),
        weights=weights.view(*lead, -1),
        worst_targets=targets.view(*lead, -1, *trail),
        lower=-_largest_means(-bottom, *neighbourhood.exact_membership).view(-1, *trail),
        upper=_largest_means(top, *neighbourhood.exact_membership).view(-1, *trail),
        distances=neighbourhood.distances.detach().gather(1, slots).view(*lead, -1),
    )


def _problem(neighbourhood: Neighbourhood, theta: Number | None, radius: Number | None) -> Problem:
    lo, hi = neighbourhood.membership
    return Problem(neighbourhood.targets, radii_of(neighbourhood, theta, radius), lo, hi)


def _steadied(beta: Tensor, neighbourhood: Neighbourhood) -> Tensor:
    if neighbourhood.request.dtype == torch.float64 or beta.ndim > 1:
        return beta
    value = beta.detach()
    steady = formulas.steadied(value.view(torch.int64)).view(torch.float64)
    return beta + (steady - value) if beta.requires_grad else steady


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
    atoms, weights = packed((weights[..., None] * parts * (parts > NEGLIGIBLE_SPLIT)).flatten(1))
    slots = atoms // parts.shape[2]
    up = chances[queries, slots] >= edges[..., 1:].flatten(1).gather(1, atoms)[..., None]
    if round_ball:
        moves = problem.radii[queries, slots, None] * axes[queries, slots]
        targets = problem.targets[queries, slots] + moves.where(up, -moves)
    else:
        bottom, top = (end[queries, slots].view_as(up) for end in losses.ends(problem, options))
        targets = top.where(up, bottom)
    return slots, weights / weights.sum(1, keepdim=True), targets
