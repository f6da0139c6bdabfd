"""How far each row's target may move."""

import math

import torch
from numba.extending import register_jitable
from numpy import ndarray
from torch import Tensor

from .._inputs.options import Number, Options
from .._runtime.compiling import compiled, kernel
from .._runtime.elementwise import Value, where
from .._runtime.lanes import (
    any_of,
    group_at,
    launch_groups,
    load,
    opened,
    scatter,
    zero_like,
)
from .._runtime.teams import extremes, meet, own, summed
from .._solvers.adversary import most_in_reach
from . import formulas
from .neighbourhood import Neighbourhood, checked_size
from .rule import Rule, budget, rho_of

# With decay, the default radius is this times rho_spacing times the root of k, in local deviations.
DEFAULT_RADIUS = 3.0
# A target this many median deviations from the local median is an outlier.
FENCE = 10.0


def radii_of(neighbourhood: Neighbourhood, theta: Number | None, radius: Number | None) -> Tensor:
    """(Q, M): from the cost `theta` of moving a target, from a `radius`, or by default."""
    options = neighbourhood.options
    if radius is not None:
        radii = _local_radii(neighbourhood, radius, confined=False)
        # Without decay nothing else follows the distances, and a backward pass must run.
        return radii if neighbourhood.decay else radii + 0 * neighbourhood.nearest
    if theta is None and options.rho_unit == "rho_spacing":
        return _falling_default(neighbourhood) if neighbourhood.decay else _flat(neighbourhood)
    budgets = _budgets(neighbourhood)
    return checked_size("rho / theta", budgets if theta is None else budgets / theta)


def _budgets(neighbourhood: Neighbourhood) -> Tensor:
    return budget(neighbourhood.distances, neighbourhood.gamma, neighbourhood.rho)


def default_deviations(options: Options, k: Number) -> Number:
    """It grows with rho, and at the default rho shrinks as the estimate's standard error does."""
    return DEFAULT_RADIUS * k**0.5 * rho_of(options, k)


def _falling_default(neighbourhood: Neighbourhood) -> Tensor:
    options, k, flat = neighbourhood.options, neighbourhood.k, neighbourhood.flat
    deviations = default_deviations(options, k)
    radii = _local_radii(neighbourhood, deviations, confined=options.rho_value is None)
    return radii.masked_fill(flat, 0)


def _flat(neighbourhood: Neighbourhood) -> Tensor:
    """At decay 0, a `rho_spacing` of 1/4 moves a target by the spread of those within rank 2k."""
    inside = neighbourhood.distances <= neighbourhood.outer_edge
    weights = inside[..., None].double()
    count, targets = weights.sum(1, keepdim=True), neighbourhood.targets.view(*inside.shape, -1)
    targets = (targets - targets[:, :1]) * weights  # Equal targets then have no spread at all.
    deviations = targets.addcmul(weights, targets.sum(1, keepdim=True) / count, value=-1)
    spread = torch.linalg.vector_norm(deviations, dim=(1, 2))[:, None] / count[:, 0].sqrt()
    rule, typical = neighbourhood.rule, None
    if rule.is_guarded:
        typical = _local_deviation(neighbourhood.targets, weights[..., 0])[0]
    radii = _budgets(neighbourhood) * flat_rate(spread, typical, neighbourhood.spacing, rule)
    return checked_size("rho / theta", radii)


@register_jitable
def flat_rate(spread: Value, typical: Value, spacing: Value, rule: Rule) -> Value:
    """How far a target moves for each unit of its budget. `typical` is their local deviation."""
    if rule.is_guarded:  # A few targets, far from all the others, must not move the others.
        spread = where(spread <= FENCE / formulas.NORMAL_SCALE * typical, spread, typical)
    return 4 * spread / where(spacing > 0, spacing, 1.0)


def _local_radii(neighbourhood: Neighbourhood, deviations: Number, confined: bool) -> Tensor:
    """That many local deviations. If `confined`, scalar targets stay in the range of the inliers.

    An outlier then stays where it is, and a target at a bound is not pushed off it.
    """
    targets, hi = neighbourhood.targets, neighbourhood.exact_membership[1]
    typical, least, most = _local_deviation(targets, hi)
    radii = typical * deviations
    if targets.ndim == 3 and neighbourhood.options.norm == math.inf:
        radii = radii / math.sqrt(targets.shape[2])
    if targets.ndim == 3 or not confined:
        return checked_size("the targets' radius", radii).expand_as(hi)
    return formulas.confined(radii, targets, least, most)


def _local_deviation(targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the rows with weight: their local deviation, and the ends of their inliers.

    For vectors it is the length of the coordinates' deviations.
    """
    if targets.ndim == 3:
        columns, outputs = targets.mT.flatten(0, 1), targets.shape[2]
        typical, *ends = _local_deviation(columns, weights.repeat_interleave(outputs, 0))
        return torch.linalg.vector_norm(typical.view(-1, outputs), dim=1, keepdim=True), *ends  # type: ignore[return-value]
    picks = targets.new_empty(len(targets), 5, dtype=torch.long)
    arrays, spaces = (targets.contiguous(), weights.contiguous(), picks), [(2, targets.shape[1])]
    launch_groups(_pick, *arrays, spaces=spaces, work=5 * targets.numel())
    below, above, typical, least, most = targets.gather(1, picks).split(1, 1)
    return formulas.local_radius(below, above, typical), least, most


@compiled
def value_at_rank(values: ndarray, count: int, rank: Value) -> tuple[Value, Value]:
    """The values at this rank from 0 and at the next, by halving the range of the finite ones."""
    meet()
    least = most = values[0]
    for i in own(count):
        least, most = min(least, values[i]), max(most, where(values[i] < math.inf, values[i], most))
    least, most = extremes((least, most))
    while True:
        middle = (least + most) / 2
        middle = where(middle < most, middle, least)
        lesser, below, above = 0.0, least, math.inf
        for i in own(count):
            is_lesser = values[i] <= middle
            lesser = where(is_lesser, lesser + 1, lesser)
            below = where(is_lesser, max(below, values[i]), below)
            above = where(is_lesser, above, min(above, values[i]))
        (lesser,), (above, below) = summed((lesser,)), extremes((above, below))
        if not any_of(least < most):
            return least, where(rank + 1 < lesser, least, above)
        least, most = where(rank < lesser, least, above), where(rank < lesser, below, most)


@compiled
def local_values(rows: ndarray, count: int) -> tuple[Value, Value, Value, Value, Value]:
    """The two middle targets, the one at the median deviation, and the extreme inliers.

    `rows[0]` holds the targets, which are infinite out of reach. `rows[1]` is spare.
    """
    values, deviations = rows[0], rows[1]
    meet()
    lower = upper = zero_like(values[0])  # The ranks of the two middle ones, from 0.
    for i in own(count - 1):
        is_used = where(values[i + 1] < math.inf, 1.0, 0.0)
        lower, upper = lower + is_used * (i % 2), upper + is_used * (1 - i % 2)
    lower, upper = summed((lower, upper))
    below, above = value_at_rank(values, count, lower)
    above = where(lower < upper, above, below)
    median = (below + above) / 2
    for i in own(count):
        deviations[i] = abs(values[i] - median)
    deviation = value_at_rank(deviations, count, upper)[0]
    typical, least, most = below, below, above
    for i in range(count - 1, -1, -1):
        typical = where(deviations[i] == deviation, values[i], typical)
        inlier = where(deviations[i] <= FENCE * deviation, values[i], median)
        least, most = min(least, inlier), max(most, inlier)
    return below, above, typical, least, most


@kernel
def _pick(
    start: int, stop: int, targets: ndarray, weights: ndarray, picks: ndarray, spaces: ndarray
) -> None:
    rows = opened(spaces[start])
    for number in range(start, stop):
        group = group_at(rows, number)
        count = most_in_reach(weights[group])
        load(targets[group], count, rows[0])
        load(weights[group], count, rows[1])
        for i in own(count):
            rows[0, i] = where(rows[1, i] > 0, rows[0, i], math.inf)
        for column, value in enumerate(local_values(rows, count)):
            row = zero_like(value)
            for i in range(count - 1, -1, -1):
                row = where(rows[0, i] == value, i, row)
            scatter(row, picks[group, column])
