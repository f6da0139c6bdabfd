"""Each row's worst loss, and from it the worst-case risk f(beta), in differentiable torch."""

import torch
from torch import Tensor

from .._inputs.checks import check_finite
from .._inputs.options import Options
from .adversary import largest_mean
from .problem import Problem


def ends(problem: Problem, options: Options) -> tuple[Tensor, Tensor]:
    """The least and the greatest value that each target, or each of its coordinates, can take."""
    radii = problem.radii if problem.targets.ndim == 2 else problem.radii[..., None]
    bottom, top = problem.targets - radii, problem.targets + radii
    if options.bounds is None:
        return bottom, top
    return bottom.clamp_min(options.bounds[0]), top.clamp_max(options.bounds[1])


def scalar_loss(targets: Tensor, beta: Tensor, options: Options) -> Tensor:
    """The loss, elementwise. With quantiles, the rows of `beta` go through the levels in turn."""
    if options.loss_fn is not None:
        losses = options.loss_fn(*torch.broadcast_tensors(targets, beta))
        if not isinstance(losses, Tensor) or losses.shape != targets.shape:
            raise ValueError(
                f"loss_fn must return a loss for each element, shape {tuple(targets.shape)}, got "
                f"{tuple(getattr(losses, 'shape', ()))}: use reduction='none'"
            )
        return losses
    errors = targets - beta
    if not options.levels:
        return errors.square()
    levels = row_levels(beta, options)[:, None]
    return torch.maximum(levels * errors, (levels - 1) * errors)


def prediction_losses(estimate: Tensor, targets: Tensor, options: Options) -> Tensor:
    """(B,): the loss of each row's estimate, averaged over its outputs or levels."""
    if options.num_classes is not None:
        return -estimate.gather(1, targets[:, None])[:, 0]
    levels, outputs = max(len(options.levels), 1), targets.shape[1:].numel()
    targets = targets.to(estimate.dtype).reshape(-1, outputs).repeat_interleave(levels, 0)
    losses = scalar_loss(targets, estimate.reshape(targets.shape), options)
    return losses.view(-1, levels * outputs).mean(1)


def row_levels(rows: Tensor, options: Options) -> Tensor:
    """The quantile level of each row of a problem that was repeated for each level."""
    return rows.new_tensor(options.levels).repeat(len(rows) // len(options.levels))


def worst_losses(
    both_ends: tuple[Tensor, Tensor], used: Tensor, beta: Tensor, options: Options
) -> Tensor:
    """Of scalar targets: each row's loss at the worse of its ends, and 0 where it is not used."""
    bottom, top = (scalar_loss(end, beta[:, None], options) for end in both_ends)
    losses = torch.maximum(bottom, top).where(used, 0)
    if options.loss_fn is not None:
        check_finite("the result of loss_fn", losses)
    return losses


def risk(problem: Problem, beta: Tensor, options: Options) -> Tensor:
    """f(beta). Its gradient in beta is the subgradient of Proposition 2.6."""
    if problem.targets.ndim == 2:
        losses = worst_losses(ends(problem, options), problem.hi > 0, beta, options)
    else:
        offsets = problem.targets - beta[:, None]
        if options.norm == 2:
            offsets = torch.linalg.vector_norm(offsets, dim=2, keepdim=True)
        losses = (offsets.abs() + problem.radii[..., None]).square().sum(2)
    return largest_mean(losses, problem.lo, problem.hi)
