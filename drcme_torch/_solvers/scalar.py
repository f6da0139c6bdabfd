"""The exact solver for a scalar target with squared or quantile loss.

Less beta^2 for squared loss, the risk is convex and piecewise linear, and the worst case at any
beta is one of its pieces: a cut. Keep one cut on each side of the minimum, and step to the minimum
of their maximum. This ends after a few cuts, and the last two give the gradient.
"""

from typing import Any, NamedTuple

import torch
from numba.extending import register_jitable
from numpy import ndarray
from torch import Tensor

from .._runtime.compiling import compiled_in_order, kernel_in_order
from .._runtime.elementwise import Value, at_least, where
from .._runtime.first_order import refuse_second_derivative
from .._runtime.lanes import (
    any_of,
    gathered,
    group_at,
    launch_groups,
    opened,
    scatter,
    store,
)
from .._runtime.teams import extremes, meet, own, summed
from .adversary import admit, load_values, load_weights
from .problem import Optimum, mixed

SQUARED = 0.0  # In place of a quantile level.
# A slope this close to 0 is flat, so that the lowest of several quantiles is found.
FLAT = 1e-12
# The rows of the workspace: the problem, its worst losses at some beta, and a gradient.
FIELDS = 9
BOTTOM, TOP, LO, HI, LOSS, BY_BOTTOM, BY_TOP, BY_LO, BY_HI = range(FIELDS)


class Minimum(NamedTuple):
    """A cut is the worst case at some beta, which admits the losses from its threshold up.

    Those losses are computed again wherever the cut is used, and must come out the same.
    """

    estimate: Value
    mix: Value  # The left cut's share of the worst case.
    left_beta: Value
    left_threshold: Value
    right_beta: Value
    right_threshold: Value


def minimise(bottom: Tensor, top: Tensor, lo: Tensor, hi: Tensor, levels: Tensor) -> Optimum:
    """Minimise the risk of targets that range from `bottom` to `top`, at each query's level."""
    inputs = [tensor.contiguous() for tensor in (bottom, top, lo, hi, levels)]
    minima, spaces = bottom.new_empty(len(bottom), len(Minimum._fields)), [(FIELDS, lo.shape[1])]
    launch_groups(_minimise_each, *inputs, minima, spaces=spaces, work=8 * bottom.numel())

    def worst_case() -> tuple[Tensor, Tensor]:
        bottom, top, lo, hi, level = (t.detach().view(len(minima), 1, -1) for t in inputs)
        mix, betas, thresholds = minima[:, 1], minima[:, 2::2, None], minima[:, 3::2, None]
        losses, at_top = _worst_end(bottom, top, level, betas)
        weights = hi.where(losses >= thresholds, lo)
        shares = torch.stack([mix, 1 - mix], 1)[..., None]
        return mixed(shares * weights / weights.sum(2, keepdim=True), at_top)

    has_gradient = any(tensor.requires_grad for tensor in inputs)
    return Optimum(
        _Minimiser.apply(*inputs, minima) if has_gradient else minima[:, 0].clone(), worst_case
    )


class _Minimiser(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return tensors[5][:, 0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        saved = ctx.saved_tensors
        grads = grad.new_zeros(4 if any(ctx.needs_input_grad[2:4]) else 2, *saved[0].shape)
        arrays, spaces = (*saved, grad.contiguous(), grads), [(FIELDS, grads.shape[2])]
        launch_groups(_differentiate_each, *arrays, spaces=spaces, work=4 * saved[0].numel())
        return *grads, *[None] * (6 - len(grads))


@compiled_in_order
def _piece(end: Value, at_top: Value, level: Value) -> tuple[Value, Value]:
    """Slope and intercept in beta of the loss at one end of a row, less beta^2."""
    slope = where(level == SQUARED, -2 * end, where(at_top, -level, 1 - level))
    return slope, end * where(level == SQUARED, end, -slope)


@register_jitable
def _worst_end(bottom: Value, top: Value, level: Value, beta: Value) -> tuple[Value, Value]:
    """A row's worst loss at `beta`, and whether that is at its top."""
    up = where(level == SQUARED, 1.0, level) * (top - beta)
    down = (1 - level) * (beta - bottom)
    loss = at_least(up, down)
    return where(level == SQUARED, loss * loss, loss), up >= down


class _Cut(NamedTuple):
    """With its line. Beta and the intercept are measured from an origin among the targets."""

    beta: Value
    threshold: Value
    slope: Value
    intercept: Value


@compiled_in_order
def _line(
    rows: ndarray, count: int, level: Value, beta: Value, threshold: Value, origin: Value
) -> tuple[Value, Value, Value]:
    """A cut's slope, its intercept at `origin`, and its total weight."""
    slope = intercept = mass = 0.0
    for i in own(count):
        loss, at_top = _worst_end(rows[BOTTOM, i], rows[TOP, i], level, beta)
        weight = where(loss >= threshold, rows[HI, i], rows[LO, i])
        end = where(at_top, rows[TOP, i], rows[BOTTOM, i])
        row_slope, row_intercept = _piece(end - origin, at_top, level)
        slope += weight * row_slope
        intercept += weight * row_intercept
        mass += weight
    slope, intercept, mass = summed((slope, intercept, mass))
    return slope / mass, intercept / mass, mass


@compiled_in_order
def _cut(rows: ndarray, count: int, level: Value, origin: Value, beta: Value) -> _Cut:
    for i in own(count):
        rows[LOSS, i] = _worst_end(rows[BOTTOM, i], rows[TOP, i], level, origin + beta)[0]
    threshold = admit(rows[LOSS], rows[LO], rows[HI], count)[0]
    slope, intercept, _ = _line(rows, count, level, origin + beta, threshold, origin)
    return _Cut(beta, threshold, slope, intercept)


@compiled_in_order
def _either(mask: Value, a: _Cut, b: _Cut) -> _Cut:
    return _Cut(
        where(mask, a.beta, b.beta),
        where(mask, a.threshold, b.threshold),
        where(mask, a.slope, b.slope),
        where(mask, a.intercept, b.intercept),
    )


@compiled_in_order
def minimum_of(rows: ndarray, count: int, level: Value) -> Minimum:
    """Of the problems in the first `count` columns of a workspace."""
    meet()
    bottom, top, is_squared = rows[BOTTOM], rows[TOP], level == SQUARED
    origin, least, most = (bottom[0] + top[0]) / 2, bottom[0], top[0]
    for i in own(count):
        least, most = min(least, bottom[i]), max(most, top[i])
    least, most = extremes((least, most))
    margin = max(max(most - least, abs(origin) * 1e-9), 1e-150)
    left = _cut(rows, count, level, origin, least - origin - margin)
    right = _cut(rows, count, level, origin, most - origin + margin)

    curvature, flat = where(is_squared, 2.0, 0.0), where(is_squared, 0.0, -FLAT)
    while True:
        bend = right.slope - left.slope
        beta = (left.intercept - right.intercept) / bend
        mix = (right.slope + curvature * beta) / bend
        on_kink = ~is_squared | ((mix > 0) & (mix < 1))
        beta = where(on_kink, beta, where(mix >= 1, left.slope, right.slope) * -0.5)
        beta, mix = where(bend > 0, beta, left.slope * -0.5), where(bend > 0, mix, 0.5)
        going = (bend > 0) & (left.beta < beta) & (beta < right.beta)
        if not any_of(going):
            break
        cut = _cut(rows, count, level, origin, where(going, beta, left.beta))
        falls = cut.slope + curvature * beta < flat
        left, right = _either(going & falls, cut, left), _either(going & ~falls, cut, right)
    estimate = min(max(origin + min(max(beta, left.beta), right.beta), least), most)
    for i in range(count if any_of(~is_squared) else 0):
        # A quantile that is a target is that target to the bit.
        is_target = ~is_squared & (abs(estimate - bottom[i]) < 4e-15 * abs(beta))
        estimate = where(is_target, bottom[i], estimate)
    mix = min(max(mix, 0.0), 1.0)
    return Minimum(
        estimate, mix, origin + left.beta, left.threshold, origin + right.beta, right.threshold
    )


@compiled_in_order
def find_worst_case(rows: ndarray, count: int, level: Value, found: Minimum) -> Value:
    """The least risk. The gradient's rows get the chances of each target's bottom and top."""
    cuts = (found.left_beta, found.left_threshold), (found.right_beta, found.right_threshold)
    for i in own(count):
        rows[BY_BOTTOM, i] = rows[BY_TOP, i] = 0
        rows[LOSS, i] = _worst_end(rows[BOTTOM, i], rows[TOP, i], level, found.estimate)[0]
    for side, (at, threshold) in enumerate(cuts):
        mass = _line(rows, count, level, at, threshold, found.estimate)[2]
        scale = (1 - found.mix if side else found.mix) / mass
        for i in own(count):
            worst, at_top = _worst_end(rows[BOTTOM, i], rows[TOP, i], level, at)
            chance = scale * where(worst >= threshold, rows[HI, i], rows[LO, i])
            rows[BY_BOTTOM, i] += where(at_top, 0.0, chance)
            rows[BY_TOP, i] += where(at_top, chance, 0.0)
    return admit(rows[LOSS], rows[LO], rows[HI], count)[1]


@compiled_in_order
def differentiate(rows: ndarray, count: int, level: Value, found: Minimum, grad: Value) -> None:
    """Fill the workspace's gradient, from that in the estimate."""
    beta, mix = found.estimate, found.mix
    cuts = (found.left_beta, found.left_threshold), (found.right_beta, found.right_threshold)
    left = _line(rows, count, level, cuts[0][0], cuts[0][1], beta)
    right = _line(rows, count, level, cuts[1][0], cuts[1][1], beta)
    bend = right[0] - left[0]
    # Cuts that differ by rounding alone are one piece: dividing by their bend would give noise.
    on_kink = ~(level == SQUARED) | ((mix > 0) & (mix < 1) & (bend * abs(bend) > 1e-20 * left[1]))
    for field in range(BY_BOTTOM, FIELDS):
        for i in own(count):
            rows[field, i] = 0
    for side in range(2):
        (_, risk, mass), (at, threshold) = right if side else left, cuts[side]
        # On a kink the two cuts' risks stay equal; elsewhere beta is the worst case's mean.
        scale = grad * where(on_kink, (1 - 2 * side) / bend, 1 - mix if side else mix) / mass
        for i in own(count):
            worst, at_top = _worst_end(rows[BOTTOM, i], rows[TOP, i], level, at)
            offset = where(at_top, rows[TOP, i], rows[BOTTOM, i]) - beta
            slope, loss = _piece(offset, at_top, level)
            weight = where(worst >= threshold, rows[HI, i], rows[LO, i])
            pull = scale * weight * where(on_kink, -slope, 1.0)
            gain = where(rows[HI, i] > 0, scale * where(on_kink, loss - risk, offset), 0.0)
            rows[BY_BOTTOM, i] += where(at_top, 0.0, pull)
            rows[BY_TOP, i] += where(at_top, pull, 0.0)
            rows[BY_LO, i] += where(worst >= threshold, 0.0, gain)
            rows[BY_HI, i] += where(worst >= threshold, gain, 0.0)


@compiled_in_order
def _load(problem: tuple[ndarray, ...], group: slice, rows: ndarray) -> int:
    bottoms, tops, los, his = problem
    count = load_weights(los[group], his[group], rows[LO], rows[HI])
    load_values(bottoms[group], rows[HI], count, rows[BOTTOM])
    load_values(tops[group], rows[HI], count, rows[TOP])
    return count


@kernel_in_order
def _minimise_each(
    start: int,
    stop: int,
    bottoms: ndarray,
    tops: ndarray,
    los: ndarray,
    his: ndarray,
    levels: ndarray,
    minima: ndarray,
    spaces: ndarray,
) -> None:
    rows = opened(spaces[start])
    for number in range(start, stop):
        group = group_at(rows, number)
        count = _load((bottoms, tops, los, his), group, rows)
        for field, value in enumerate(minimum_of(rows, count, gathered(rows, levels[group]))):
            scatter(value, minima[group, field])


@kernel_in_order
def _differentiate_each(
    start: int,
    stop: int,
    bottoms: ndarray,
    tops: ndarray,
    los: ndarray,
    his: ndarray,
    levels: ndarray,
    minima: ndarray,
    grad: ndarray,
    grads: ndarray,
    spaces: ndarray,
) -> None:
    rows = opened(spaces[start])
    for number in range(start, stop):
        group = group_at(rows, number)
        count, saved = _load((bottoms, tops, los, his), group, rows), minima[group].T
        found = Minimum(
            gathered(rows, saved[0]),
            gathered(rows, saved[1]),
            gathered(rows, saved[2]),
            gathered(rows, saved[3]),
            gathered(rows, saved[4]),
            gathered(rows, saved[5]),
        )
        differentiate(
            rows, count, gathered(rows, levels[group]), found, gathered(rows, grad[group])
        )
        for field in range(len(grads)):
            store(rows[BY_BOTTOM + field], count, grads[field, group])
