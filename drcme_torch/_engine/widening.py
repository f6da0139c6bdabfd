"""Widen the search until it provably holds each query's reach, in bounded memory."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._inputs.request import Request
from .._search import Neighbours, numbers_per_row
from .neighbourhood import Neighbourhood
from .recompute import recomputed
from .rule import likely_rows

# Queries are taken in chunks whose local problems hold about this many numbers.
CHUNK_NUMBERS = 2**19
GROWTH = 4

Reader = Callable[[Neighbourhood], Sequence[Tensor]]
# The one column of all queries, but for those at the positions that it also gives.
Shortcut = Callable[[Request, Neighbours], tuple[Tensor, Tensor] | None]
Search = Callable[[Request, int], Neighbours]


def first_guess(request: Request) -> int:
    """How many rows to search for first."""
    options, wanted = request.options, likely_rows(request.options, request.usable)
    if isinstance(options.smoothing, Tensor) or options.smoothing:
        return (1 + GROWTH) * wanted
    return wanted


def widen(
    request: Request,
    read: Reader,
    wanted: int,
    search: Search,
    rows: int = 0,
    shortcut: Shortcut | None = None,
) -> Sequence[Tensor]:
    """Apply `read` to the complete neighbourhood of every query, and join its results.

    `search` may look through `rows` rows in place of the request's own. `shortcut` takes the
    place of `read` for the queries that it can answer.
    """
    budget = CHUNK_NUMBERS if request.points.is_cpu else 16 * CHUNK_NUMBERS
    parts, positions, held, total = [], [], 0, len(request)
    while True:
        cost = _numbers_per_query(request, min(wanted, rows or request.rows))
        size, left = max(1, budget // cost), []
        for start in range(0, len(request), size):
            chunk = request.select(slice(start, start + size))
            held += cost * len(chunk)
            settle = functools.partial(_settle, read, shortcut, search, wanted)
            # Past the budget the backward pass searches again, so that it too holds one chunk.
            if held > 2 * budget and torch.is_grad_enabled():
                unsettled, *columns = recomputed(settle, chunk)
            else:
                unsettled, *columns = settle(chunk)
            left.append(unsettled)
            if columns:
                parts.append(columns)
                positions.append((chunk.position, unsettled))
        if len(left) == len(parts) == 1 and len(parts[0][0]) == len(request) == total:
            return parts[0]
        unsettled = torch.cat(left)
        if not unsettled.any():
            break
        request, wanted = request.select(unsettled.nonzero()[:, 0]), GROWTH * wanted
    if len(parts) == 1:
        return parts[0]
    order = torch.cat([position[~unsettled] for position, unsettled in positions]).argsort()
    return [column[order] for column in _joined(parts)]


def _settle(
    read: Reader, shortcut: Shortcut | None, search: Search, wanted: int, request: Request
) -> Sequence[Tensor]:
    """Which queries need a wider search, and the results of the others."""
    found = search(request, wanted)
    if shortcut is None or (answered := shortcut(request, found)) is None:
        return _read_settled(read, request, found)
    column, left = answered
    unsettled = request.position.new_zeros(len(request), dtype=torch.bool)
    if not len(left):
        return unsettled, column
    still, *rest = _read_settled(read, request.select(left), found.select(left))
    unsettled[left] = still
    if rest:
        column[left[~still]] = rest[0].to(column.dtype)
    return (unsettled, column[~unsettled]) if still.any() else (unsettled, column)


def _read_settled(read: Reader, request: Request, found: Neighbours) -> Sequence[Tensor]:
    neighbourhood = Neighbourhood(request, found)
    unsettled = neighbourhood.unsettled()
    if not unsettled.any():
        return unsettled, *read(neighbourhood)
    if unsettled.all():
        return (unsettled,)
    done = (~unsettled).nonzero()[:, 0]
    return unsettled, *read(Neighbourhood(request.select(done), found.select(done)))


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


def _numbers_per_query(request: Request, wanted: int) -> int:
    outputs = request.target_shape.numel()
    per_row = max(outputs, len(request.options.levels)) + numbers_per_row(request) // 8
    return wanted * per_row + outputs**2 // 4
