"""Exact Euclidean and cosine search on the CPU, in one pass over the keys.

A float32 product gives a lower bound on each squared distance, rounding included. Only a row whose
bound could beat the query's farthest kept row is measured, in float64, and enters its heap.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..kernels import compiled, launch
from .simd import LANES, ROWS, SLOTS, VECTORS, lowest_bit, mark_close, prefetch, shift_in

FAR = 2.0**332  # The distance of padding: finite, so that it makes no NaN in a gradient.
PANEL = LANES * VECTORS
TILE = 8 * ROWS
BLOCK = 256  # Queries that share one pass over the keys.
SHORT_LIST = 512  # Up to this length a sorted list is a faster heap than a binary one.


class Exclusions(NamedTuple):
    """What a query may not use; empty where nothing is excluded."""

    mask: ndarray = np.empty((0, 0), np.bool_)
    key_tags: ndarray = np.empty(0, np.int64)
    query_tags: ndarray = np.empty(0, np.int64)


class Cells(NamedTuple):
    """Cell c holds rows[starts[c]:starts[c + 1]], all within radii[c] of centres[c]."""

    rows: ndarray = np.empty(0, np.int64)
    starts: ndarray = np.empty(0, np.int64)
    centres: ndarray = np.empty((0, 0))
    radii: ndarray = np.empty(0)


class _Space(NamedTuple):
    """One thread's scratch. Panels and tiles are queries and keys, centred and scaled."""

    panels: Any
    limits: Any
    query_norms: Any
    active: Any
    tile: Any
    norms: Any
    factors: Any
    rows: Any
    marks: Any
    centre: Any
    squares: Any
    found: Any
    cutoffs: Any


def scan(
    points: Tensor,
    keys: Tensor,
    width: int,
    unit: bool,
    exclusions: Exclusions | None = None,
    cells: Cells | None = None,
) -> tuple[Tensor, Tensor]:
    """Sorted distances and indices of the `width` nearest keys, at length 1 if `unit`."""
    (queries, depth), rows, threads = points.shape, len(keys), torch.get_num_threads()
    # A few queries cannot keep the threads busy, so the threads share out the keys instead.
    few = queries <= LANES * threads and rows > 100 * width * threads
    parts = threads if few and cells is None else 1
    block = min(BLOCK, math.ceil(queries * parts / threads))
    tasks = math.ceil(queries / block) * parts
    if cells is None:
        homes, order = np.empty(0, np.int64), np.arange(queries)
    else:  # Queries that start in the same cell go together.
        homes = scan(points, torch.from_numpy(cells.centres), 1, False)[1].numpy()[:, 0]
        order = homes.argsort()
    distances = np.empty((queries, parts, width))
    indices = np.empty((queries, parts, width), np.int64)
    arrays = keys.detach().numpy()
    launch(
        _scan,
        tasks,
        points,
        arrays,
        unit,
        exclusions or Exclusions(),
        cells or Cells(),
        homes,
        order,
        block,
        distances,
        indices,
        work=queries * width * 50 + max(queries, LANES) * rows * depth // LANES,
        scratch=lambda: _space(block, depth, width, arrays.dtype),
    )
    found = torch.from_numpy(distances).flatten(1), torch.from_numpy(indices).flatten(1)
    if parts == 1:
        return found
    best, positions = found[0].topk(width, largest=False)
    return best, found[1].gather(1, positions)


def _space(block: int, depth: int, width: int, dtype: Any) -> _Space:
    panels = math.ceil(block / PANEL)
    return _Space(
        # Torch aligns its memory to the vectors' width.
        panels=torch.zeros(panels, depth, PANEL, dtype=torch.float32).numpy(),
        limits=np.empty(panels * PANEL, np.float32),
        query_norms=np.empty(block),
        active=np.empty(block, np.int64),
        tile=np.zeros((TILE, depth), np.float32),
        norms=np.zeros(TILE, np.float32),
        factors=np.empty(TILE),
        rows=np.empty((2, TILE), np.int64),
        marks=np.empty(ROWS, np.int64),
        centre=np.empty(depth, dtype),
        squares=np.empty((block, width + SLOTS)),
        found=np.empty((block, width + SLOTS), np.int64),
        cutoffs=np.empty(block),
    )


@compiled
def inverse_length(key: ndarray, unit: bool) -> float:
    if not unit:
        return 1.0
    total = 0.0
    for c in range(len(key)):
        total += np.float64(key[c]) ** 2
    return 1 / math.sqrt(total) if total > 0 else 0.0


@compiled
def _square(point: ndarray, key: ndarray, factor: float) -> float:
    total = 0.0
    for c in range(len(key)):
        total += (point[c] - key[c] * factor) ** 2
    return total


@compiled
def _scan(
    start: int,
    stop: int,
    points: ndarray,
    keys: ndarray,
    unit: bool,
    exclusions: Exclusions,
    cells: Cells,
    homes: ndarray,
    order: ndarray,
    block: int,
    distances: ndarray,
    indices: ndarray,
    space: _Space,
) -> None:
    parts, width = distances.shape[1], distances.shape[2]
    for task in range(start, stop):
        part, queries = task % parts, order[task // parts * block :][:block]
        for j in range(len(queries)):
            _clear(space, j)
        # Without cells, the first visit may guess a cutoff, and the second mends wrong guesses.
        # With cells, a query's own comes first, so that its heap can rule out most of the others.
        for visit in range(2 * max(1, len(cells.radii))):
            rows, count = cells.rows, 0
            for j, q in enumerate(queries):
                if len(rows):
                    due = _is_due(points[q], homes[q], space.squares[j, 0], cells, visit)
                else:
                    due = visit == 0 or space.cutoffs[j] < space.squares[j, 0]
                    if due and visit:
                        _clear(space, j)
                space.active[count] = j
                count += due
            if len(rows):
                cell = visit % len(cells.radii)
                rows = rows[cells.starts[cell] : cells.starts[cell + 1]]
            guess = not visit and not len(rows) and width <= min(SHORT_LIST, len(keys) // 4)
            guess = guess and len(keys) < 100 * width  # Beyond, heaps cost less than mending might.
            if count:
                _sweep(
                    points, keys, unit, exclusions, queries, count, rows, part, parts, guess, space
                )
        for j, q in enumerate(queries):
            _unload(space.squares[j], space.found[j], distances[q, part], indices[q, part])


@compiled
def _clear(space: _Space, j: int) -> None:
    width = space.squares.shape[1] - SLOTS
    for slot in range(width + SLOTS):
        space.squares[j, slot], space.found[j, slot] = FAR**2 if slot < width else -1.0, 0
    space.cutoffs[j] = FAR**2


@compiled
def _is_due(point: ndarray, home: int, worst: float, cells: Cells, visit: int) -> bool:
    cell = visit - len(cells.radii)
    if cell < 0 or cell == home:
        return visit == home
    reach = (math.sqrt(worst) + cells.radii[cell]) * (1 + 1e-9)
    return _square(point, cells.centres[cell], 1.0) <= reach * reach


@compiled
def _sweep(
    points: ndarray,
    keys: ndarray,
    unit: bool,
    exclusions: Exclusions,
    queries: ndarray,
    count: int,
    cell: ndarray,
    part: int,
    parts: int,
    guess: bool,
    space: _Space,
) -> None:
    """Offer this thread's part of a cell's rows, or of all rows, to the active queries."""
    mask, key_tags, query_tags = exclusions
    panels, limits, query_norms, active, tile, norms, factors, rows, marks = space[:9]
    squares, found, cutoffs = space.squares, space.found, space.cutoffs
    width, size = squares.shape[1] - SLOTS, len(cell) or len(keys)
    # |a|^2 + |b|^2 shrunk by this, less 2ab, is below |a - b|^2 after any rounding.
    shrink = 1 - (keys.shape[1] + 8) * 2.0**-22
    scale = _load_queries(points, keys, unit, queries, count, cell, shrink, space)

    # Tiles are visited in a scattered order, or sorted keys would all pass through the heap.
    tiles = (size + TILE - 1) // TILE
    stride = int(0.618 * tiles) + 1
    while math.gcd(stride, tiles) > 1:
        stride += 1
    for visit in range(part, tiles, parts):
        top, upcoming = visit * stride % tiles * TILE, (visit + parts) * stride % tiles * TILE
        height = min(TILE, size - top)
        for i in range(TILE):
            now, then = min(top + i, size - 1), min(upcoming + i, size - 1)
            rows[0, i], rows[1, i] = (cell[now], cell[then]) if len(cell) else (now, then)
        _load_keys(keys, unit, height, scale, shrink, space)
        # Of the final heap, about this many are among the rows so far, and rarely many more.
        expected = width * (visit + 1) / tiles
        cutoff_slot = max(0, width - int(expected + 3 * math.sqrt(expected) + 3)) if guess else 0
        for left in range(0, count, PANEL):
            panel, limit = panels[left // PANEL], limits[left:]
            for first in range(0, height, ROWS):
                if left == 0:
                    for i in range(first, first + ROWS):
                        prefetch(keys[rows[1, i]])
                if count - left <= LANES:
                    close = mark_close(panel, limit, tile[first:], norms[first:], marks, 1)
                elif count - left <= PANEL // 2:
                    close = mark_close(panel, limit, tile[first:], norms[first:], marks, 2)
                else:
                    close = mark_close(panel, limit, tile[first:], norms[first:], marks, VECTORS)
                for i in range(first, min(first + ROWS, height) if close else first):
                    bits, row = marks[i - first], rows[0, i]
                    while bits and left + lowest_bit(bits) < count:
                        lane = left + lowest_bit(bits)
                        bits &= bits - 1
                        j = active[lane]
                        q = queries[j]
                        if len(mask) and not mask[min(q, len(mask) - 1), row]:
                            continue
                        if len(key_tags) and key_tags[row] == query_tags[q]:
                            continue
                        square = _square(points[q], keys[row], factors[i])
                        if width <= SHORT_LIST:
                            shift_in(squares[j], found[j], width, square, row)
                        elif square < squares[j, 0]:
                            _sink(squares[j], found[j], width, square, row)
                        cutoffs[j] = min(cutoffs[j], squares[j, cutoff_slot])
                        limits[lane] = _limit(cutoffs[j], scale, query_norms[lane])


@compiled
def _limit(worst: float, scale: float, query_norm: float) -> float:
    return worst * scale * scale * (1 + 1e-6) - query_norm + 1e-30


@compiled
def _load_queries(
    points: ndarray,
    keys: ndarray,
    unit: bool,
    queries: ndarray,
    count: int,
    cell: ndarray,
    shrink: float,
    space: _Space,
) -> float:
    """Fill the panels, about a centre and at a scale under which float32 loses little."""
    centre, size = space.centre, len(cell) or len(keys)
    sample, extent = range(0, size, size // 8 + 1), 1e-37
    for c in range(len(centre)):
        centre[c] = 0
    for measuring in (False, True):
        for position in sample:
            key = keys[cell[position] if len(cell) else position]
            factor = inverse_length(key, unit)
            if measuring:
                for c in range(len(centre)):
                    extent = max(extent, abs(key[c] * factor - centre[c]))
            else:
                for c in range(len(centre)):
                    centre[c] += key[c] * factor / len(sample)
    for lane in range(count):
        point = points[queries[space.active[lane]]]
        for c in range(len(centre)):
            extent = max(extent, abs(point[c] - centre[c]))
    scale = float(np.float32(1 / min(extent, 1e37)))

    for lane in range(len(space.limits)):
        space.limits[lane] = -3e38
    for lane in range(count):
        j, panel, norm = space.active[lane], space.panels[lane // PANEL], 0.0
        for c in range(len(centre)):
            value = (points[queries[j], c] - centre[c]) * scale
            panel[c, lane % PANEL] = -2 * value
            norm += value * value
        space.query_norms[lane] = norm * shrink
        space.limits[lane] = _limit(space.squares[j, 0], scale, norm * shrink)
    return scale


@compiled
def _load_keys(
    keys: ndarray, unit: bool, height: int, scale: float, shrink: float, space: _Space
) -> None:
    centre, single_scale = space.centre, np.float32(scale)
    for i in range(height):
        key, entries, norm = keys[space.rows[0, i]], space.tile[i], np.float32(0)
        space.factors[i] = factor = inverse_length(key, unit)
        if unit:
            for c in range(len(centre)):
                entries[c] = (key[c] * factor - centre[c]) * scale
        else:
            for c in range(len(centre)):
                entries[c] = (key[c] - centre[c]) * single_scale
        for c in range(len(centre)):
            norm += entries[c] * entries[c]
        space.norms[i] = norm * shrink


@compiled
def _sink(squares: ndarray, rows: ndarray, size: int, square: float, row: int) -> None:
    """Replace the top of a max-heap."""
    slot = 0
    while 2 * slot + 1 < size:
        left = 2 * slot + 1
        child = left + int(squares[min(left + 1, size - 1)] > squares[left])
        if squares[child] <= square:
            break
        squares[slot], rows[slot] = squares[child], rows[child]
        slot = child
    squares[slot], rows[slot] = square, row


@compiled
def _unload(squares: ndarray, rows: ndarray, distances: ndarray, indices: ndarray) -> None:
    """Turn a max-heap of squares into ascending distances."""
    width = len(distances)
    for last in range(width - 1, -1, -1):
        top = width - 1 - last if width <= SHORT_LIST else 0
        distances[last], indices[last] = min(math.sqrt(squares[top]), FAR), rows[top]
        if width > SHORT_LIST:
            _sink(squares, rows, last, squares[last], rows[last])
