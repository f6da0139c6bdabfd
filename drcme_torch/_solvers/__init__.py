"""Choose the solver for a local regression problem."""

import sys
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._inputs.options import Options
from . import convex, losses, scalar, vector
from .problem import Optimum, Problem

# Where the cone solver's risk is above the least by more than this share, the exact answer stands.
SOCP_SLACK = 1e-6


def for_each_level(problem: Problem, options: Options) -> Problem:
    """The problem with each query repeated for each quantile level."""
    count = len(options.levels)
    if count < 2:
        return problem
    return Problem(*(tensor.repeat_interleave(count, 0) for tensor in vars(problem).values()))


def minimise(problem: Problem, options: Options) -> Optimum:
    """Solve a problem that has been through `for_each_level`."""
    optimum = (
        _through_socp(problem, options) if options.backend == "socp" else _exact(problem, options)
    )
    if options.loss_fn is None and options.backend == "socp":
        optimum = optimum._replace(estimate=_within_range(optimum.estimate, problem, options))
    if len(options.levels) < 2:
        return optimum
    return optimum._replace(estimate=uncrossed(optimum.estimate, options.levels).flatten())


def _exact(problem: Problem, options: Options) -> Optimum:
    if problem.targets.ndim == 3:
        return vector.minimise(problem, options.norm)
    if options.loss_fn is not None:
        return convex.minimise(problem, options)
    bottom, top = losses.ends(problem, options)
    levels = (
        losses.row_levels(bottom, options)
        if options.levels
        else bottom.new_full((len(bottom),), scalar.SQUARED)
    )
    return scalar.minimise(bottom, top, problem.lo, problem.hi, levels)


def _through_socp(problem: Problem, options: Options) -> Optimum:
    """The cone solver can fail without a word, so its risk is checked against the exact one."""
    if sys.platform == "win32":
        raise ValueError("backend='socp' needs Moreau, which has no Windows build: leave it out")
    from . import socp  # cvxpy takes seconds to import.

    estimate, exact = socp.minimise(problem, options), _exact(problem, options)
    with torch.no_grad():
        found, least = (losses.risk(problem, beta, options) for beta in (estimate, exact.estimate))
        solved = (found <= least * (1 + SOCP_SLACK)) | ((least == 0) & found.isfinite())
    if not solved.all():
        warnings.warn(
            "the cone solver missed a minimum; the closed form answers that query", stacklevel=1
        )
        estimate = estimate.where(solved.view(-1, *[1] * (estimate.ndim - 1)), exact.estimate)
    return Optimum(estimate, exact.worst_case)


def _within_range(estimate: Tensor, problem: Problem, options: Options) -> Tensor:
    """The cone solver can end just outside the range that the exact minimiser lies in."""
    with torch.no_grad():
        bottom = top = problem.targets
        if problem.targets.ndim == 2:
            bottom, top = losses.ends(problem, options)
            if not options.levels:
                bottom = top = (bottom + top) / 2
        unused = (problem.hi == 0).view(*problem.hi.shape, *[1] * (estimate.ndim - 1))
        least, most = bottom.masked_fill(unused, torch.inf), top.masked_fill(unused, -torch.inf)
        inside = estimate.clamp(least.amin(1), most.amax(1))
    return inside + (estimate - estimate.detach())


def uncrossed(estimates: Tensor, levels: Sequence[float]) -> Tensor:
    """(Q, L), in the levels' order, which rounding or a cone solver may have upset."""
    ranks = torch.from_numpy(np.argsort(levels).argsort()).to(estimates.device)
    return estimates.reshape(-1, len(ranks)).sort(dim=1, stable=True).values.index_select(1, ranks)
