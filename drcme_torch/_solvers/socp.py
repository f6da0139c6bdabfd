"""Proposition 2.5 as a cone program, solved and differentiated by cvxpylayers with Moreau."""

import copy
import functools
from typing import Any

import cvxpy as cp
import torch
import torch.nn.functional as F
from cvxpylayers.torch import CvxpyLayer
from torch import Tensor

from .._inputs.options import Options
from .._runtime.first_order import WithoutSecondDerivative
from . import losses
from .problem import Problem

# Rows in reach times outputs, and rows in reach.
MAX_SIZE, MAX_ROWS = 4096, 512
TOLERANCE = 1e-10


def minimise(problem: Problem, options: Options) -> Tensor:
    """The estimate of each query."""
    rows = int((problem.hi > 0).sum(1).max())
    outputs = problem.targets[0, 0].numel()
    if rows > MAX_ROWS or rows * outputs > MAX_SIZE:
        raise ValueError(
            f"backend='socp' takes at most {MAX_ROWS} rows in reach and {MAX_SIZE} rows times "
            f"outputs, got {rows} rows and {outputs} outputs: use backend='closed_form'"
        )
    # Shapes are fixed in a cvxpylayers layer, so problems are padded to a few sizes.
    size = max(4, 1 << (rows - 1).bit_length()) if rows <= 16 else -(-rows // 16) * 16
    targets, radii = problem.targets, problem.radii
    if targets.ndim == 2:
        bottom, top = losses.ends(problem, options)
        targets, radii = ((bottom + top) / 2)[..., None], (top - bottom) / 2
    lo, hi, radii = (F.pad(t, (0, size - t.shape[1])) for t in (problem.lo, problem.hi, radii))
    targets = F.pad(targets, (0, 0, 0, size - targets.shape[1]))

    # The solver's tolerances are absolute, so it sees targets and weights of size 1.
    used, mass = hi > 0, hi.detach().sum(1, keepdim=True)
    centre = ((hi / mass)[..., None] * targets).detach().sum(1, keepdim=True)
    targets, radii = (targets - centre) * used[..., None], radii * used
    scale = (hi / mass * (targets.square().sum(2) + radii.square())).detach().sum(1).sqrt()
    scale = scale.where(scale > 0, 1)[:, None]
    mass = hi.detach().amax(1, keepdim=True)
    parameters = [targets / scale[..., None], radii / scale, lo / mass, (hi - lo) / mass]
    if options.levels:
        levels = losses.row_levels(scale, options)[:, None]
        offsets, reaches = parameters[0][..., 0], parameters[1]
        upper, lower = levels * (offsets + reaches), (levels - 1) * (offsets - reaches)
        parameters = [upper, lower, levels, *parameters[2:]]

    with torch.device("cpu"):  # Else cvxpylayers would make its own tensors on the default device.
        layer = _unshared(_layer(size, outputs, options.norm, bool(options.levels)))
        (beta,) = layer(*(parameter.cpu() for parameter in parameters))
    estimate = centre[:, 0] + scale * WithoutSecondDerivative.apply(beta.to(scale))
    return estimate if problem.targets.ndim == 3 else estimate[:, 0]


def _unshared(layer: Any) -> Any:
    """A twin of a layer that has never solved, which will build a solver of its own.

    A solver keeps state from its last call, which corrupts the next and any pending backward pass.
    """
    twin = copy.copy(layer)
    twin.ctx = copy.copy(layer.ctx)
    twin.ctx.solver_ctx = copy.copy(layer.ctx.solver_ctx)
    return twin


# Layers cannot be deep-copied or pickled, so they live here and not in a module.
@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _layer(rows: int, outputs: int, norm: float, quantile: bool) -> Any:
    beta, level = cp.Variable(outputs), cp.Variable()
    excess, over = cp.Variable(rows), cp.Variable(rows, nonneg=True)
    lo, span = cp.Parameter(rows), cp.Parameter(rows)
    if quantile:
        upper, lower, tau = parameters = cp.Parameter(rows), cp.Parameter(rows), cp.Parameter(1)
        worst: Any = cp.maximum(upper - tau @ beta, lower + (1 - tau) @ beta)
        constraints = []
    else:
        targets, radii = parameters = cp.Parameter((rows, outputs)), cp.Parameter(rows)  # type: ignore[assignment]
        offsets = targets - beta[None, :]
        lengths = (
            cp.norm(offsets, 2, axis=1)[:, None] if norm == 2 and outputs > 1 else cp.abs(offsets)
        )
        reaches = cp.Variable(lengths.shape)
        worst = cp.sum(cp.square(reaches), axis=1)
        constraints = [lengths + radii[:, None] <= reaches]
    constraints += [worst <= level + excess, excess <= over, lo @ excess + span @ over <= 0]
    tolerances = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), TOLERANCE)
    return CvxpyLayer(
        cp.Problem(cp.Minimize(level), constraints),
        [*parameters, lo, span],
        [beta],
        solver="MOREAU",
        solver_args={"ipm_settings": tolerances},
    )
