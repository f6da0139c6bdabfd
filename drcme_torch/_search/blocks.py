"""Search in plain torch, a block of rows at a time: any device, distance and support."""

import torch
from torch import Tensor

from .._inputs.checks import check_nonnegative
from .._inputs.request import Request
from .cpu.heap import FAR
from .distances import length, placed

BLOCK_NUMBERS = 2**23
# A callable may well build the (Q, N, D) differences.
CALLABLE_BLOCK_NUMBERS = 2**25


def search(request: Request, wanted: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorted distances, their rows, and a distance that no other row is nearer than."""
    with torch.no_grad():
        bounds, indices = _lowest_bounds(request, wanted)
    distances = _measure(request, indices, bounds).where(bounds < FAR, FAR)
    distances, order = distances.sort(1)
    return distances, indices.gather(1, order), bounds.amax(1, keepdim=True)


def _lowest_bounds(request: Request, wanted: int) -> tuple[Tensor, Tensor]:
    queries, width = request.points.shape
    per_query = request.keys is not None and not request.keys.is_shared
    if callable(request.options.distance) or per_query:
        step = max(wanted, CALLABLE_BLOCK_NUMBERS // (queries * width))
    else:
        step = max(wanted, BLOCK_NUMBERS // max(queries, width))
    best = request.points.new_empty(queries, 0, dtype=torch.float64)
    rows = best.long()
    for start in range(0, request.rows, step):
        block = slice(start, start + step)
        bounds = _lower_bounds(request, block)
        if request.mask is not None:
            bounds = bounds.where(request.mask.block(block), FAR)
        if request.key_tags is not None and request.query_tags is not None:
            bounds = bounds.where(request.key_tags[:, block] != request.query_tags[:, None], FAR)
        bounds, found = bounds.topk(min(wanted, bounds.shape[1]), largest=False, sorted=False)
        best, kept = torch.cat([best, bounds], 1).topk(wanted, largest=False, sorted=False)
        rows = torch.cat([rows, found + start], 1).gather(1, kept)
    return best, rows


def _lower_bounds(request: Request, block: slice) -> Tensor:
    """The distances to a block of rows, or for Euclidean ones a bound within their rounding."""
    if request.keys is None:
        return request.points[:, block].double()
    keys = request.keys.block(block)
    if callable(request.options.distance):
        distances = _call(request, keys)
        # A formula such as 1 - cos rounds a little below 0.
        check_nonnegative(
            "the distance's result", distances.where(distances.abs() > 1e-5, 0 * distances)
        )
        return distances.clamp_min(0)
    points, keys = placed(request.points, request.options), placed(keys, request.options)
    if len(keys) > 1:
        return length(points[:, None] - keys, request.options)
    if request.options.distance == "manhattan":
        return torch.cdist(points, keys[0], p=1) * (1 - 1e-12)
    # In float64 the product is out of reach of TF32 and autocast.
    points, keys = points - keys[0, 0], keys[0] - keys[0, 0]
    shrink = 1 - (points.shape[1] + 8) * 2.0**-51
    squares = torch.addmm(keys.square().sum(1), points, keys.T, beta=shrink, alpha=-2)
    return squares.add_(points.square().sum(1, keepdim=True), alpha=shrink).clamp_min_(0).sqrt_()


def _measure(request: Request, indices: Tensor, searched: Tensor) -> Tensor:
    if request.keys is None:
        return request.points.gather(1, indices).double()
    if not callable(request.options.distance):
        keys = placed(request.keys.take(indices), request.options)
        return length(placed(request.points, request.options)[:, None] - keys, request.options)
    if not torch.is_grad_enabled():
        return searched
    if not request.keys.is_shared:
        again = _call(request, request.keys.take(indices))
    else:
        again = torch.cat(
            [
                _call_on_union(
                    request.select(slice(start, start + 32)), indices[start : start + 32]
                )
                for start in range(0, len(request), 32)
            ]
        )
    # The search's own values decided the order, so the second call lends only its gradient.
    return searched + (again - again.detach())


def _call_on_union(request: Request, indices: Tensor) -> Tensor:
    assert request.keys is not None
    rows, inverse = indices.unique(return_inverse=True)
    return _call(request, request.keys.block(rows)).gather(1, inverse)


def _call(request: Request, keys: Tensor) -> Tensor:
    distance = request.options.distance
    assert callable(distance)
    dtype = torch.promote_types(request.points.dtype, keys.dtype)
    groups = request.points.to(dtype).chunk(len(keys))
    result = torch.cat([distance(*pair) for pair in zip(groups, keys.to(dtype), strict=True)])
    if result.shape != (len(request), keys.shape[1]):
        raise ValueError(
            f"distance must return shape (Q, N) = {(len(request), keys.shape[1])}, "
            f"got {tuple(result.shape)}"
        )
    return result.double()
