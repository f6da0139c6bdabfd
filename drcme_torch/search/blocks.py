"""Search in plain torch, a block of rows at a time: any device, distance and support."""

import torch
from torch import Tensor

from ..checks import check_nonnegative
from ..request import Request, take
from .heap import FAR

BLOCK_NUMBERS = 2**23
# A callable may well build the (Q, N, D) differences.
CALLABLE_BLOCK_NUMBERS = 2**25


def search(request: Request, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorted distances, their rows, and a distance that no other row is nearer than."""
    with torch.no_grad():
        bounds, indices = _lowest_bounds(request, width)
    distances = _measure(request, indices, bounds).where(bounds < FAR, FAR)
    distances, order = distances.sort(1)
    return distances, indices.gather(1, order), bounds.amax(1, keepdim=True)


def placed(vectors: Tensor, request: Request) -> Tensor:
    """Vectors as the distance sees them: float64, and of length 1 for the cosine."""
    vectors = vectors.double()
    return unit_length(vectors) if request.options.distance == "cosine" else vectors


def unit_length(vectors: Tensor) -> Tensor:
    """Each vector at length 1; a zero vector stays zero."""
    length = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / length.where(length > 0, torch.inf)


def _lowest_bounds(request: Request, width: int) -> tuple[Tensor, Tensor]:
    queries, depth = request.points.shape
    per_query = request.keys is not None and len(request.keys) > 1
    if callable(request.options.distance) or per_query:
        step = max(width, CALLABLE_BLOCK_NUMBERS // (queries * depth))
    else:
        step = max(width, BLOCK_NUMBERS // max(queries, depth))
    best = request.points.new_empty(queries, 0, dtype=torch.float64)
    rows = best.long()
    for start in range(0, request.rows, step):
        block = slice(start, start + step)
        bounds = _lower_bounds(request, block)
        if request.mask is not None:
            bounds = bounds.where(request.mask[:, block], FAR)
        if request.key_tags is not None and request.query_tags is not None:
            bounds = bounds.where(request.key_tags[:, block] != request.query_tags[:, None], FAR)
        bounds, found = bounds.topk(min(width, bounds.shape[1]), largest=False, sorted=False)
        best, kept = torch.cat([best, bounds], 1).topk(width, largest=False, sorted=False)
        rows = torch.cat([rows, found + start], 1).gather(1, kept)
    return best, rows


def _lower_bounds(request: Request, block: slice) -> Tensor:
    """The distances to a block of rows, or for Euclidean ones a bound within their rounding."""
    if request.keys is None:
        return request.points[:, block].double()
    keys = request.keys[:, block]
    if callable(request.options.distance):
        distances = _call(request, keys)
        # A formula such as 1 - cos rounds a little below 0.
        check_nonnegative(
            "the distance's result", distances.where(distances.abs() > 1e-5, 0 * distances)
        )
        return distances.clamp_min(0)
    points, keys = placed(request.points, request), placed(keys, request)
    if len(keys) > 1:
        return _length(points[:, None] - keys, request)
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
        keys = placed(take(request.keys, indices), request)
        return _length(placed(request.points, request)[:, None] - keys, request)
    if not torch.is_grad_enabled():
        return searched
    if len(request.keys) > 1:
        again = _call(request, take(request.keys, indices))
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
    return _call(request, request.keys[:, rows]).gather(1, inverse)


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


def _length(differences: Tensor, request: Request) -> Tensor:
    order = 1 if request.options.distance == "manhattan" else 2
    return torch.linalg.vector_norm(differences, order, dim=-1)
