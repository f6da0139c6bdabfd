"""The estimator again, slowly and with none of the package's code: sorting, bisection and cvxpy."""

import math

import cvxpy as cp
import numpy as np
from scipy.special import expit


def local_problem(distances, targets, weights=1.0, *, gamma=None, k=None, smoothing=0, **options):
    """Targets, radii, lo and hi of the rows in reach of one query."""
    distances, targets = np.asarray(distances, float), np.asarray(targets, float)
    count, nearest = len(distances), distances.min()
    by_default = not {"rho", "rho_ratio", "rho_spacing"} & options.keys()
    decay = options.get("decay", 2 if by_default and gamma is None and k is None else 0)
    assert decay or not by_default, "the oracle has no default rho at decay 0"
    root = round(count ** (1 / 3))
    k = k or (min(2 * root + 1, count) if decay else root)

    def at_rank(rank):
        return np.interp(rank, np.arange(1, count + 1), np.sort(distances))

    gamma = at_rank(k) if gamma is None else gamma
    theta, share = options.get("theta", 1.0), options.get("rho_spacing", 0.5 / k)
    if "rho" in options:
        rho = options["rho"]
    elif "rho_ratio" in options:
        rho = options["rho_ratio"] * gamma
    elif decay:
        spacing = k * (at_rank(k + 1) - gamma) if by_default else at_rank(2 * k) - gamma
        rho, theta = share * min(spacing, gamma - nearest), options.get("theta")
    else:
        spacing = at_rank(2 * k) - gamma
        rho = share * spacing
        near = targets[distances <= at_rank(2 * k)]
        sigma = math.sqrt(((near - near.mean(0)) ** 2).sum() / len(near))
        theta = options.get("theta", spacing / (4 * sigma) if spacing and sigma else math.inf)

    lo, hi = distances + rho <= gamma + 1e-13, distances <= gamma + rho + 1e-13
    flat = gamma + rho <= nearest + 1e-13
    if decay and flat:
        lo = hi
    elif decay:
        inside = np.array([gamma + sign * rho - distances for sign in (-1, 1)])
        lo, hi = (np.where(inside > 1e-13, inside, 0) / inside.max()) ** decay
    if "target_radius" in options:
        radii = options["target_radius"] * deviation(targets[hi > 0], options) * np.ones(count)
    elif theta is None:
        radius = 3 * math.sqrt(k) * share * deviation(targets[hi > 0], options) * (not flat)
        radii = radius * np.ones(count)
        if by_default and targets.ndim == 1:
            near = targets[hi > 0]
            inliers = near[abs(near - np.median(near)) <= 10 * deviation(near, options) / 1.4826]
            radii = np.minimum(targets - inliers.min(), inliers.max() - targets).clip(0, radius)
    else:
        radii = np.maximum(rho - np.maximum(distances - gamma, 0), 0) / theta
    if smoothing:
        inside = np.array([gamma + sign * rho - distances for sign in (-1, 1)]) / smoothing
        lo, hi = np.logaddexp(0, inside) ** decay if decay else expit(inside)
        lo = lo + max(1e-8 - np.sum(lo * weights) / np.sum(hi * weights), 0) * hi
    lo, hi = lo * weights, hi * weights
    return tuple(array[hi > 0] for array in (targets, radii, lo, hi))


def deviation(targets, options):
    """The robust local standard deviation."""
    columns = np.sort(abs(targets - np.median(targets, 0)), 0)[len(targets) // 2]
    boxed = options.get("norm") == math.inf
    return 1.4826 * np.linalg.norm(columns) / math.sqrt(np.size(columns) if boxed else 1)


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
