"""The fused kernels for a request that took the general path's checks and search.

That serves what the usual call does not, such as episodes, and any distance with a gradient.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._inputs.checks import widened
from ..._inputs.layout import range_of
from ..._inputs.options import Options
from ..._inputs.request import Request
from ..._runtime.arrays import as_array, as_tensor, library_of
from ..._runtime.elementwise import fixed
from ..._runtime.first_order import refuse_second_derivative
from ..._search import FAR, Neighbours
from ..neighbourhood import weights_at
from ..widening import Shortcut
from .answer import LARGEST, NOTHING, Found, Slopes, answer, can_answer, received, relative
from .plan import Plan, shared_plan


def shortcut_for(request: Request, options: Options) -> Shortcut | None:
    """None unless one plan serves every query. The options are as the caller gave them."""
    columns = (column for column in (request.targets, request.weights) if column is not None)
    if torch.is_grad_enabled() and any(column.values.requires_grad for column in columns):
        return None
    if options.smooths_itself and request.weights is not None:
        return None
    plan = shared_plan(options, *range_of(request.usable), request.key_dtype)
    return None if plan is None else partial(_answered, plan)


def _answered(plan: Plan, request: Request, neighbours: Neighbours) -> tuple[Tensor, Tensor] | None:
    """The estimates, and the positions of the queries that they leave out."""
    distances = neighbours.distances
    if not can_answer(distances, plan, distances.shape[1], request.target_shape.numel()):
        return None
    if (found := _in_range(request, neighbours)) is None:
        return None
    # A pass that is run again for its gradient has a rho of its own.
    rho = request.options.rho_value if plan.rho is not None and torch.is_grad_enabled() else None
    wants_gradient = distances.requires_grad or rho is not None
    result, verdicts, slopes = answer(plan, found, request.dtype, wants_gradient)
    if slopes is not None:
        result = _OfDistances.apply(distances, rho, (result, slopes))
    shape = request.options.estimate_shape(request.target_shape)
    left = torch.from_numpy(received(verdicts, distances).nonzero()[0])
    return result.view(-1, *shape), left.to(distances.device) if len(left) else left


def _in_range(request: Request, neighbours: Neighbours) -> Found | None:
    """The rows as arrays. None if any is padding, may be out of order, or has an extreme number."""
    distances, indices, beyond = neighbours
    values, ends = as_array(distances.contiguous()), as_array(beyond)
    xp, last = library_of(values), values[:, -1:]
    if not ((last <= ends) & (last <= LARGEST)).all():
        return None
    targets, weights = fixed(request.targets.take(indices)), NOTHING
    if request.options.num_classes:
        targets = targets.long()
    elif (targets := widened(targets)).dtype == torch.float64 and targets.abs().max() > LARGEST:
        return None
    if (given := weights_at(request, indices)) is not None:
        weights = relative(as_array(given))
    if weights is None:
        return None
    places = xp.arange(indices.numel(), device=values.device).reshape(values.shape)
    targets = as_array(targets.flatten(0, 1))
    return Found(values, places, targets, weights, bool(ends[0, 0] >= FAR))


class _OfDistances(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, distances: Tensor, rho: Any, state: tuple[Tensor, Slopes]) -> Tensor:
        result, (ctx.plan, (*arrays, ctx.is_all), known) = state
        # As saved tensors, so that a checkpoint can drop them.
        ctx.save_for_backward(*map(as_tensor, (*arrays, *known)))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        arrays = tuple(map(as_array, ctx.saved_tensors))
        slopes = Slopes(ctx.plan, Found._make([*arrays[:4], ctx.is_all]), arrays[4:])
        by_distances, by_rho = slopes.times(grad)
        return as_tensor(by_distances), None if by_rho is None else as_tensor(by_rho)[:, None], None
