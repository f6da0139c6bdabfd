"""What is read from a neighbourhood of real targets. Results are (Q, ...) and float64."""

import torch
from torch import Tensor

from .. import _solvers as solvers
from .._inputs.options import Number, Options
from .._solvers import losses
from .._solvers.adversary import largest_mean
from .._solvers.problem import Problem
from .._solvers.vector import block_of
from . import formulas
from .atoms import atoms_of
from .neighbourhood import Neighbourhood
from .radii import radii_of
from .solution import Solution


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
    shape = *weights.shape, problem.targets.shape[2:].numel()
    targets, leans = (field.reshape(shape).contiguous() for field in (problem.targets, leans))
    radii, block = problem.radii.contiguous(), block_of(options.norm, shape[2])
    return atoms_of(targets, radii, weights.contiguous(), leans, block, options.bounds)
