"""The exact solver for a scalar target with squared or quantile loss.

Less beta^2 for squared loss, the risk is convex and piecewise linear, and the worst case at any
beta is one of its pieces: a cut. Keep one cut on each side of the minimum, and step to the minimum
of their maximum. This ends after a few cuts, and the last two give the gradient.
"""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from .._runtime.compiling import compiled
from .._runtime.first_order import refuse_second_derivative
from .._runtime.kernels import launch
from .adversary import admit, rows_in_reach
from .problem import Optimum, mixed

SQUARED = 0.0  # In place of a quantile level.
# A cut records two bits for each row.
ADMITTED, TOP = 1, 2
# A slope this close to 0 is flat, so that the lowest of several quantiles is found.
FLAT = 1e-12


def minimise(bottom: Tensor, top: Tensor, lo: Tensor, hi: Tensor, levels: Tensor) -> Optimum:
    """Minimise the risk of targets that range from `bottom` to `top`, at each query's level."""
    inputs = [tensor.contiguous() for tensor in (bottom, top, lo, hi, levels)]
    queries, rows = bottom.shape
    estimate, mix = bottom.new_empty(queries), bottom.new_empty(queries)
    cuts = bottom.new_zeros(queries, 3, rows, dtype=torch.int8)
    scratch = bottom.new_empty(queries, rows)
    launch(minimise_each, queries, *inputs, estimate, mix, cuts, scratch, work=30 * bottom.numel())

    def worst_case() -> tuple[Tensor, Tensor]:
        weights = hi.detach()[:, None].where(cuts[:, :2] & ADMITTED > 0, lo.detach()[:, None])
        shares = torch.stack([mix, 1 - mix], 1)[..., None]
        return mixed(shares * weights / weights.sum(2, keepdim=True), cuts[:, :2] & TOP > 0)

    if any(tensor.requires_grad for tensor in inputs):
        estimate = _Minimiser.apply(*inputs, estimate, mix, cuts)
    return Optimum(estimate, worst_case)


class _Minimiser(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return tensors[5].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        saved = ctx.saved_tensors
        grads = grad.new_zeros(4 if any(ctx.needs_input_grad[2:4]) else 2, *saved[0].shape)
        launch(
            differentiate_each,
            len(grad),
            *saved,
            grad.contiguous(),
            grads,
            work=5 * grads[0].numel(),
        )
        return *grads, *[None] * (8 - len(grads))


@compiled
def _piece(end: float, at_top: bool, level: float) -> tuple[float, float]:
    """Slope and intercept in beta of the loss at one end of a row, less beta^2."""
    if level == SQUARED:
        return -2 * end, end * end
    slope = -level if at_top else 1 - level
    return slope, -slope * end


@compiled
def _line(
    bottom: ndarray,
    top: ndarray,
    lo: ndarray,
    hi: ndarray,
    level: float,
    origin: float,
    cut: ndarray,
) -> tuple[float, float, float]:
    """A cut's slope, its intercept at `origin`, and its total weight."""
    slope = intercept = mass = 0.0
    for i in range(len(cut)):
        at_top = cut[i] & TOP > 0
        below, above, least, most = bottom[i], top[i], lo[i], hi[i]
        weight = most if cut[i] & ADMITTED else least
        row_slope, row_intercept = _piece((above if at_top else below) - origin, at_top, level)
        slope += weight * row_slope
        intercept += weight * row_intercept
        mass += weight
    return slope / mass, intercept / mass, mass


@compiled
def _cut(
    bottom: ndarray,
    top: ndarray,
    lo: ndarray,
    hi: ndarray,
    level: float,
    beta: float,
    cut: ndarray,
    losses: ndarray,
) -> None:
    """Record the worst case at `beta`."""
    for i in range(len(cut)):
        up, down = top[i] - beta, beta - bottom[i]
        if level == SQUARED:
            losses[i] = max(up, down) ** 2
        else:
            up, down = level * up, (1 - level) * down
            losses[i] = max(up, down)
        cut[i] = TOP if up >= down else 0
    threshold = admit(losses, lo, hi, len(cut))[0]
    for i in range(len(cut)):
        cut[i] |= ADMITTED if losses[i] >= threshold else 0


@compiled
def minimise_each(
    start: int,
    stop: int,
    bottoms: ndarray,
    tops: ndarray,
    los: ndarray,
    his: ndarray,
    levels: ndarray,
    estimates: ndarray,
    mixes: ndarray,
    cuts: ndarray,
    scratch: ndarray,
) -> None:
    for q in range(start, stop):
        bottom, top, lo, hi, level = bottoms[q], tops[q], los[q], his[q], levels[q]
        count, losses = rows_in_reach(hi), scratch[start]
        left_cut, right_cut, cut = cuts[q, 0, :count], cuts[q, 1, :count], cuts[q, 2, :count]
        origin, least, most = (bottom[0] + top[0]) / 2, bottom[0], top[0]
        for i in range(count):
            least, most = min(least, bottom[i]), max(most, top[i])
        margin = max(most - least, abs(origin) * 1e-9, 1e-150)
        left, right = least - origin - margin, most - origin + margin
        _cut(bottom, top, lo, hi, level, origin + left, left_cut, losses)
        _cut(bottom, top, lo, hi, level, origin + right, right_cut, losses)
        left_slope, left_intercept, _ = _line(bottom, top, lo, hi, level, origin, left_cut)
        right_slope, right_intercept, _ = _line(bottom, top, lo, hi, level, origin, right_cut)

        curvature = 2.0 if level == SQUARED else 0.0
        while True:
            bend = right_slope - left_slope
            if not bend > 0:
                beta, mix = -left_slope / 2, 0.5
                break
            beta = (left_intercept - right_intercept) / bend
            mix = (right_slope + curvature * beta) / bend
            if level == SQUARED and not 0 < mix < 1:
                beta = -(left_slope if mix >= 1 else right_slope) / 2
            if not left < beta < right:
                break
            _cut(bottom, top, lo, hi, level, origin + beta, cut, losses)
            slope, intercept, _ = _line(bottom, top, lo, hi, level, origin, cut)
            if slope + curvature * beta < (0 if level == SQUARED else -FLAT):
                left, left_slope, left_intercept, kept = beta, slope, intercept, left_cut
            else:
                right, right_slope, right_intercept, kept = beta, slope, intercept, right_cut
            for i in range(count):
                kept[i] = cut[i]
        estimate = min(max(origin + min(max(beta, left), right), least), most)
        if level != SQUARED:
            for i in range(count):
                if abs(estimate - bottom[i]) < 4e-15 * abs(beta):
                    estimate = bottom[i]  # A quantile that is a target is that target to the bit.
        estimates[q] = estimate
        mixes[q] = min(max(mix, 0.0), 1.0)


@compiled
def differentiate_each(
    start: int,
    stop: int,
    bottoms: ndarray,
    tops: ndarray,
    los: ndarray,
    his: ndarray,
    levels: ndarray,
    estimates: ndarray,
    mixes: ndarray,
    cuts: ndarray,
    grad: ndarray,
    grads: ndarray,
) -> None:
    for q in range(start, stop):
        bottom, top, lo, hi, level = bottoms[q], tops[q], los[q], his[q], levels[q]
        count, beta, mix = rows_in_reach(hi), estimates[q], mixes[q]
        left = _line(bottom, top, lo, hi, level, beta, cuts[q, 0, :count])
        right = _line(bottom, top, lo, hi, level, beta, cuts[q, 1, :count])
        bend = right[0] - left[0]
        on_kink = level != SQUARED or (0 < mix < 1 and bend > 0)
        for side in range(2):
            _, risk, mass = right if side else left
            # On a kink the two cuts' risks stay equal; elsewhere beta is the worst case's mean.
            share = (1 - 2 * side) / bend if on_kink else (1 - mix if side else mix)
            scale = grad[q] * share / mass
            cut, by_bottom, by_top = cuts[q, side], grads[0, q], grads[1, q]
            for i in range(count if scale else 0):
                at_top, is_admitted = cut[i] & TOP > 0, cut[i] & ADMITTED > 0
                below, above, least, most = bottom[i], top[i], lo[i], hi[i]
                offset = (above if at_top else below) - beta
                slope, loss = _piece(offset, at_top, level)
                pull = scale * (most if is_admitted else least) * (-slope if on_kink else 1.0)
                by_bottom[i] += 0.0 if at_top else pull
                by_top[i] += pull if at_top else 0.0
                if len(grads) > 2:
                    gain = scale * (loss - risk if on_kink else offset)
                    grads[3 if is_admitted else 2, q, i] += gain
