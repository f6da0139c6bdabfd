"""The estimator again, slowly and with none of the package's code: sorting, bisection and cvxpy."""

import math

import cvxpy as cp
import numpy as np
from scipy.special import expit


def local_problem(distances, targets, weights=1.0, *, gamma=None, k=None, smoothing=0, **options):
    """Targets, radii, lo and hi of the rows in reach of one query."""
    distances, targets = np.asarray(distances, float), np.asarray(targets, float)
    count = len(distances)
    k = k or round(count ** (1 / 3))

    def at_rank(rank):
        return np.interp(rank, np.arange(1, count + 1), np.sort(distances))

    gamma = at_rank(k) if gamma is None else gamma
    theta = options.get("theta", 1.0)
    if "rho" in options:
        rho = options["rho"]
    elif "rho_ratio" in options:
        rho = options["rho_ratio"] * gamma
    else:
        spacing = at_rank(2 * k) - gamma
        rho = options.get("rho_spacing", 0.25) * spacing
        near = targets[distances <= at_rank(2 * k)]
        sigma = math.sqrt(((near - near.mean(0)) ** 2).sum() / len(near))
        theta = options.get("theta", spacing / (4 * sigma) if spacing and sigma else math.inf)
    radii = np.maximum(rho - np.maximum(distances - gamma, 0), 0) / theta
    if smoothing:
        lo, hi = (expit((gamma + sign * rho - distances) / smoothing) for sign in (-1, 1))
    else:
        lo, hi = distances + rho <= gamma + 1e-13, distances <= gamma + rho + 1e-13
    lo, hi = lo * weights, hi * weights
    return tuple(array[hi > 0] for array in (targets, radii, lo, hi))


def largest_mean(values, lo, hi):
    order = np.argsort(-values)
    totals = lo @ values + np.cumsum([0, *((hi - lo) * values)[order]])
    masses = lo.sum() + np.cumsum([0, *(hi - lo)[order]])
    return (totals[masses > 0] / masses[masses > 0]).max()


def risk(problem, beta, *, quantile=None, bounds=None, norm=2, loss=None, **_):
    targets, radii, lo, hi = problem
    if targets.ndim == 2:
        offsets = np.abs(targets - beta)
        offsets = np.linalg.norm(offsets, axis=1)[:, None] if norm == 2 else offsets
        return largest_mean(((offsets + radii[:, None]) ** 2).sum(1), lo, hi)
    ends = np.clip([targets - radii, targets + radii], *(bounds or (-np.inf, np.inf)))
    errors = ends - beta
    if loss is not None:
        return largest_mean(loss(ends, beta).max(0), lo, hi)
    losses = (
        errors**2 if quantile is None else np.maximum(quantile * errors, (quantile - 1) * errors)
    )
    return largest_mean(losses.max(0), lo, hi)


def scalar_minimiser(problem, **options):
    """Ternary search: the risk to rounding, and the minimiser to its square root."""
    targets, radii, _, _ = problem
    left, right = (targets - radii).min(), (targets + radii).max()
    for _ in range(100):
        first, second = left + (right - left) / 3, right - (right - left) / 3
        if risk(problem, first, **options) <= risk(problem, second, **options):
            right = second
        else:
            left = first
    return (left + right) / 2


def conic_minimiser(problem, norm):
    """Proposition 2.5, solved tightly by Clarabel."""
    targets, radii, lo, hi = problem
    centre = targets.mean(0)
    scale = np.abs(targets - centre).max() + radii.max() or 1.0
    beta, level, excess = cp.Variable(targets.shape[1]), cp.Variable(), cp.Variable(len(lo))
    offsets = (targets - centre) / scale - beta[None, :]
    if norm == 2:
        losses = cp.square(cp.norm(offsets, axis=1) + radii / scale)
    else:
        losses = cp.sum(cp.square(cp.abs(offsets) + radii[:, None] / scale), axis=1)
    constraints = [losses <= level + excess, lo @ excess + (hi - lo) @ cp.pos(excess) <= 0]
    tolerances = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), 1e-12)
    cp.Problem(cp.Minimize(level), constraints).solve("CLARABEL", **tolerances)
    return centre + scale * beta.value


def class_shares(problem, count):
    labels, _, lo, hi = problem
    return np.array([-largest_mean(-1.0 * (labels == c), lo, hi) for c in range(count)])
