"""Widen the search until it provably holds each query's reach, in bounded memory."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .neighbourhood import Neighbourhood, first_width
from .request import Request
from .search import Neighbours, nearest, numbers_per_row

# Queries are taken in chunks whose local problems hold about this many numbers.
CHUNK_NUMBERS = 2**20
GROWTH = 4

Reader = Callable[[Neighbourhood], Sequence[Tensor]]


def traverse(request: Request, read: Reader, width: int = 0) -> Sequence[Tensor]:
    """Apply `read` to the complete neighbourhood of every query, and join its results."""
    soft = request.default_width is not None or request.options.smoothing is not None
    width = min(width or first_width(request) * (GROWTH if soft else 1), request.rows)
    size = max(1, _chunk_numbers(request) // _numbers_per_query(request, width))
    if len(request) <= size:
        return _settle(request, read, width)
    chunks = [request.select(slice(start, start + size)) for start in range(0, len(request), size)]
    if torch.is_grad_enabled() and len(chunks) > 2:
        # The backward pass searches again, so that it too holds one chunk at a time.
        return _joined(
            [
                checkpoint(
                    _settle, chunk, read, width, use_reentrant=False, preserve_rng_state=False
                )
                for chunk in chunks
            ]
        )
    return _joined([_settle(chunk, read, width) for chunk in chunks])


def _settle(request: Request, read: Reader, width: int) -> Sequence[Tensor]:
    found = nearest(request, width)
    neighbourhood = Neighbourhood(request, found)
    unsettled = neighbourhood.unsettled()
    if not unsettled.any():
        return read(neighbourhood)
    if unsettled.all():
        return traverse(request, read, GROWTH * width)
    done, left = (~unsettled).nonzero()[:, 0], unsettled.nonzero()[:, 0]
    found = Neighbours(found.distances[done], found.indices[done], found.beyond[done])
    first = read(Neighbourhood(request.select(done), found))
    rest = traverse(request.select(left), read, GROWTH * width)
    order = torch.cat([done, left]).argsort()
    return [column[order] for column in _joined([first, rest])]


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


def _chunk_numbers(request: Request) -> int:
    return CHUNK_NUMBERS if request.points.is_cpu else 16 * CHUNK_NUMBERS


def _numbers_per_query(request: Request, width: int) -> int:
    outputs = request.target_shape.numel()
    per_row = max(outputs, len(request.options.levels)) + numbers_per_row(request) // 8
    return width * per_row + (outputs**2 + (request.options.num_classes or 0)) // 4
