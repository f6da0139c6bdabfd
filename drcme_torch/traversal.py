"""Widen the search until it provably holds each query's reach, in bounded memory."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .neighbourhood import Neighbourhood, first_width
from .recompute import recomputed
from .request import Request
from .search import Neighbours, nearest, numbers_per_row

# Queries are taken in chunks whose local problems hold about this many numbers.
CHUNK_NUMBERS = 2**19
GROWTH = 4

Reader = Callable[[Neighbourhood], Sequence[Tensor]]


def traverse(request: Request, read: Reader, width: int = 0) -> Sequence[Tensor]:
    """Apply `read` to the complete neighbourhood of every query, and join its results."""
    width = width or first_width(request) + _tail_rows(request)
    budget = CHUNK_NUMBERS if request.points.is_cpu else 16 * CHUNK_NUMBERS
    parts, positions, held = [], [], 0
    while True:
        cost = _numbers_per_query(request, min(width, request.rows))
        size, left = max(1, budget // cost), []
        for start in range(0, len(request), size):
            chunk = request.select(slice(start, start + size))
            held += cost * len(chunk)
            settle = functools.partial(_settle, read=read, width=width)
            # Past the budget the backward pass searches again, so that it too holds one chunk.
            if held > 2 * budget and torch.is_grad_enabled():
                unsettled, *columns = recomputed(settle, chunk)
            else:
                unsettled, *columns = settle(chunk)
            left.append(unsettled)
            if columns:
                parts.append(columns)
                positions.append((chunk.position, unsettled))
        unsettled = torch.cat(left)
        if not unsettled.any():
            break
        request, width = request.select(unsettled.nonzero()[:, 0]), GROWTH * width
    if len(parts) == 1:
        return parts[0]
    order = torch.cat([position[~unsettled] for position, unsettled in positions]).argsort()
    return [column[order] for column in _joined(parts)]


def _settle(request: Request, read: Reader, width: int) -> Sequence[Tensor]:
    """Which queries need a wider search, and the results of the others."""
    found = nearest(request, width)
    neighbourhood = Neighbourhood(request, found)
    unsettled = neighbourhood.unsettled()
    if not unsettled.any():
        return unsettled, *read(neighbourhood)
    if unsettled.all():
        return (unsettled,)
    done = (~unsettled).nonzero()[:, 0]
    found = Neighbours(found.distances[done], found.indices[done], found.beyond[done])
    return unsettled, *read(Neighbourhood(request.select(done), found))


def _joined(parts: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Concatenate each column over the queries, padding its other dimensions with zeros."""
    columns = []
    for pieces in zip(*parts, strict=True):
        shape = [max(sizes) for sizes in zip(*(piece.shape for piece in pieces), strict=True)]
        columns.append(torch.cat([_padded(piece, shape) for piece in pieces]))
    return columns


def _padded(piece: Tensor, shape: Sequence[int]) -> Tensor:
    gaps = [(0, shape[dim] - piece.shape[dim]) for dim in range(piece.ndim - 1, 0, -1)]
    return F.pad(piece, sum(gaps, ()))


def _tail_rows(request: Request) -> int:
    """A first guess at the rows that soft membership adds."""
    smoothing = request.options.smoothing
    if isinstance(smoothing, Tensor) or smoothing:
        return GROWTH * first_width(request)
    return 0 if request.default_width is None else 32


def _numbers_per_query(request: Request, width: int) -> int:
    outputs = request.target_shape.numel()
    per_row = max(outputs, len(request.options.levels)) + numbers_per_row(request) // 8
    return width * per_row + (outputs**2 + (request.options.num_classes or 0)) // 4
