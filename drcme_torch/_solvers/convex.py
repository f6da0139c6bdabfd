"""Any convex scalar loss: batched golden-section search (Algorithm 1), then one exact last step.

The search ends on a narrow bracket. The worst cases at its two ends say whether the minimum is a
kink or a smooth point, and the matching formula gives the last digits and the gradient.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._inputs.options import Options
from .._runtime.first_order import WithoutSecondDerivative
from . import losses
from .adversary import admitted, thresholds_and_means
from .problem import Optimum, Problem, mixed

GOLDEN = (math.sqrt(5) - 1) / 2
MAX_DOUBLINGS, MAX_STEPS = 60, 150
# The search stops while differences of the risk are still far above its rounding.
RESOLUTION, ROUNDING = 1e-11, 4e-15

Risk = Callable[[Tensor], Tensor]


def minimise(problem: Problem, options: Options) -> Optimum:
    """Minimise the risk under `options.loss_fn`; of several minimisers, the lowest."""
    # Padding takes the nearest row's target, where the loss is sure to be defined.
    used = problem.hi > 0
    targets = problem.targets.where(used, problem.targets[:, :1])
    problem = Problem(targets, problem.radii * used, problem.lo, problem.hi)
    bottom, top = losses.ends(problem, options)
    with torch.no_grad():

        def risk(beta: Tensor) -> Tensor:
            worst = losses.worst_losses((bottom, top), used, beta, options).to(problem.lo.dtype)
            return thresholds_and_means(worst, problem.lo, problem.hi)[1]

        bracket = _narrowed(risk, *_bracketed(risk, bottom.amin(1), top.amax(1), options))
    return _last_step(problem, torch.stack(bracket, 1), options)


def _bracketed(risk: Risk, left: Tensor, right: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    least, most = options.bounds or (-math.inf, math.inf)
    middle = (left + right) / 2
    margin = torch.where(right > left, right - left, middle.abs().where(middle != 0, 1)) / 64
    inner, before, after = risk(middle), margin, margin
    for _ in range(MAX_DOUBLINGS):
        # Each end goes only as far as it must, since a loss may overflow beyond.
        first, last = (left - before).clamp_min(least), (right + after).clamp_max(most)
        at_first, at_last = risk(first), risk(last)
        open_left = (at_first <= inner) & (first > least)
        open_right = (at_last < inner) & (last < most)
        if not (open_left | open_right).any():
            return first, last
        left, right = first.where(open_left, left), last.where(open_right, right)
        before, after = before * (1 + open_left), after * (1 + open_right)
        inner = at_first.where(open_left, at_last.where(open_right, inner))
    raise ValueError("loss_fn has no lowest minimiser in beta: check the loss, or give bounds")


def _narrowed(risk: Risk, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    points = torch.stack([left, right.lerp(left, GOLDEN), left.lerp(right, GOLDEN), right])
    state = torch.stack([points, torch.stack([risk(point) for point in points])], 1)
    finest = 1e-13 * (left.abs() + right.abs())
    for _ in range(MAX_STEPS):
        (a, _, _, d), values = state.unbind(1)
        size = values.abs().amax(0)
        active = (values.amax(0) - values.amin(0) > RESOLUTION * size) & (d - a > finest)
        if not active.any():
            break
        go_left = values[1] <= values[2] + ROUNDING * size
        kept = torch.where(go_left, state[[0, 1, 1, 2]], state[[1, 2, 2, 3]])
        point = torch.where(go_left, kept[3, 0], kept[0, 0])
        point = point.lerp(torch.where(go_left, kept[0, 0], kept[3, 0]), GOLDEN)
        fresh = torch.stack([point, risk(point)])
        kept[1], kept[2] = fresh.where(go_left, kept[1]), kept[2].where(go_left, fresh)
        state = kept.where(active, state)
    return state[0, 0], state[3, 0]


def _last_step(problem: Problem, bracket: Tensor, options: Options) -> Optimum:
    """Solve, from the worst cases at the bracket's (Q, 2) ends, the condition that holds in it."""
    bottom, top = (end[:, None].expand(-1, 2, -1) for end in losses.ends(problem, options))
    lo, hi = (bound[:, None].expand_as(bottom) for bound in (problem.lo, problem.hi))
    with torch.no_grad():
        by_bottom, by_top = (
            losses.scalar_loss(end, bracket[..., None], options) for end in (bottom, top)
        )
        at_top = by_top >= by_bottom
        flat = (tensor.flatten(0, 1) for tensor in (by_top.maximum(by_bottom), lo, hi))
        is_admitted = admitted(*flat).view_as(bottom)
    weights, targets = hi.where(is_admitted, lo), top.where(at_top, bottom)
    weights = weights / weights.sum(2, keepdim=True)

    values = (weights * losses.scalar_loss(targets, bracket[..., None], options)).sum(2)
    slopes, curvatures = _derivatives(targets, bracket, options)
    slopes = slopes if values.requires_grad else slopes.detach()
    slopes, curvatures = (weights * slopes).sum(2), (weights.detach() * curvatures).sum(2)
    (left, right), (falling, rising) = bracket.unbind(1), slopes.unbind(1)
    bend, length = (rising - falling).detach(), right - left
    on_kink = bend > 4 * length * curvatures.amax(1)
    safe_bend, curvature = bend.where(bend > 0, 1), curvatures.mean(1)
    mix = (rising.detach() / safe_bend).clamp(0, 1).where(bend > 0, 0.5)

    crossing = left + (values[:, 0] - values[:, 1] + rising.detach() * length) / safe_bend
    root = (left + right) / 2 - slopes.mean(1) / curvature.where(curvature > 0, torch.inf)
    step = crossing.where(on_kink, root)
    # Rounding can close the bracket just beside a smooth minimum, but not beside a kink.
    leeway = 4 * length * ~on_kink
    estimate = step.detach().clamp(left - leeway, right + leeway)
    if options.bounds is not None:
        at_least = (left == options.bounds[0]) & (falling > 0)
        at_most = (right == options.bounds[1]) & (rising < 0)
        estimate = left.where(at_least, right.where(at_most, estimate)).clamp(*options.bounds)
        step = step * ~(at_least | at_most)
    estimate = estimate + WithoutSecondDerivative.apply(step - step.detach())
    shares = torch.stack([mix, 1 - mix], 1)[..., None]
    return Optimum(estimate, lambda: mixed(shares * weights.detach(), at_top))


def _derivatives(targets: Tensor, bracket: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The loss's first derivative in beta, itself differentiable, and its second."""
    with torch.inference_mode(False), torch.enable_grad():
        beta = bracket[..., None].expand_as(targets).clone().requires_grad_()
        total = losses.scalar_loss(targets.clone(), beta, options).sum()
        (slopes,) = torch.autograd.grad(total, beta, create_graph=True)
        # The term in beta keeps a piecewise linear loss, whose slope is constant, in the graph.
        (curvatures,) = torch.autograd.grad((slopes + 0 * beta).sum(), beta, retain_graph=True)
    return slopes, curvatures
