"""Exact search on the CPU, in one pass over the keys.

A float32 score gives a lower bound on each distance, rounding included. Only a row whose
bound could beat the query's farthest kept row is measured, in float64, and enters its heap.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from ..._runtime.compiling import compiled, compiled_with_nan, kernel
from ..._runtime.kernels import launch
from ..._runtime.llvm import rolled
from . import heap, whole
from .exclusions import NO_EXCLUSIONS, Exclusions, allows, radius_of
from .packing import (
    EUCLIDEAN,
    MANHATTAN,
    PANEL,
    TILE,
    UNBOUNDED_QUERIES,
    Inputs,
    Space,
    inverse_length,
    limit_for,
    load_keys,
    load_queries,
    new_space,
    square_between,
)
from .simd import LANES, ROWS, SLOTS, VECTORS, lowest_bit, mark_close, prefetch, summed_differences

BLOCK = 256  # Queries that share one pass over the keys.
HOMES = 8  # The most cells that a query starts in.


class Cells(NamedTuple):
    """Cell c holds rows[starts[c]:starts[c + 1]], all within radii[c] of centres[c].

    Without radii they are separate supports, and each query searches its own alone.
    """

    rows: ndarray = np.empty(0, np.int64)
    starts: ndarray = np.empty(0, np.int64)
    centres: ndarray = np.empty((0, 0))
    radii: ndarray = np.empty(0)


NO_CELLS, _NO_HOMES = Cells(), np.empty((0, 1), np.int64)


def scan(
    points: ndarray,
    keys: ndarray,
    wanted: int,
    metric: int,
    exclusions: Exclusions = NO_EXCLUSIONS,
    cells: Cells = NO_CELLS,
    homes: ndarray | None = None,
) -> tuple[ndarray, ndarray]:
    """Sorted distances and indices of the `wanted` nearest keys. `homes` are (Q, 1) supports."""
    (queries, width), threads = points.shape, torch.get_num_threads()
    rows = len(keys) if homes is None else len(keys) // (len(cells.starts) - 1)
    # A few queries cannot keep the threads busy, so the threads share out the keys instead.
    few = queries <= LANES * threads and rows > 100 * wanted * threads
    parts = threads if few and cells is NO_CELLS else 1
    block = min(BLOCK, math.ceil(queries * parts / threads))
    if len(cells.radii):
        homes = scan(points, cells.centres, min(HOMES, len(cells.radii)), EUCLIDEAN)[1]
    # Queries that start in the same cell go together.
    order = np.arange(queries) if homes is None else homes[:, 0].argsort()
    distances = np.empty((queries, parts, wanted))
    indices = np.empty((queries, parts, wanted), np.int64)
    is_whole = parts == 1 and not len(cells.radii) and whole.pays(rows, width, wanted, metric)
    launch(
        _scan,
        math.ceil(queries / block) * parts,
        *(points, keys, metric, exclusions, cells, _NO_HOMES if homes is None else homes),
        *(order, block, is_whole or None, distances, indices),
        work=queries * wanted * 50 + max(queries, LANES) * rows * width // LANES,
        scratch=lambda: new_space(block, width, wanted, keys.dtype, rows * is_whole),
    )
    return merged(distances, indices)


def merged(distances: ndarray, indices: ndarray) -> tuple[ndarray, ndarray]:
    """From the (Q, parts, M) nearest rows of each part of the keys to the (Q, M) nearest of all."""
    queries, parts, wanted = distances.shape
    if parts == 1:
        return distances[:, 0], indices[:, 0]
    best = np.empty((queries, wanted)), np.empty((queries, wanted), np.int64)
    _merge(distances, indices, np.zeros((queries, parts), np.int64), *best)
    return best


@kernel
def _merge(
    distances: ndarray, indices: ndarray, taken: ndarray, best: ndarray, best_indices: ndarray
) -> None:
    for q in range(len(distances)):
        for slot in range(best.shape[1]):
            first = 0
            for part in range(1, distances.shape[1]):
                if distances[q, part, taken[q, part]] < distances[q, first, taken[q, first]]:
                    first = part
            best[q, slot] = distances[q, first, taken[q, first]]
            best_indices[q, slot] = indices[q, first, taken[q, first]]
            taken[q, first] += 1


@compiled
def scattering_stride(count: int) -> int:
    """A step that scatters the visits to this many places, or sorted keys would all be kept."""
    rolled()
    stride = 618 * count // 1000 + 1
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride


@kernel
def _scan(
    start: int,
    stop: int,
    points: ndarray,
    keys: ndarray,
    metric: int,
    exclusions: Exclusions,
    cells: Cells,
    homes: ndarray,
    order: ndarray,
    block: int,
    is_whole: bool | None,
    distances: ndarray,
    indices: ndarray,
    space: Space,
) -> None:
    rolled()
    parts, wanted = distances.shape[1], distances.shape[2]
    inputs = Inputs(points, keys, metric, exclusions)
    # For more rows, mending a wrong guess might cost more than the guess saves.
    may_guess = wanted <= heap.SHORT_LIST and 4 * wanted <= len(keys) < 100 * wanted
    may_guess &= not len(exclusions.radii)
    for task in range(start, stop):
        part, queries = task % parts, order[task // parts * block :][:block]
        for j in range(len(queries)):
            heap.clear(space.squares[j], space.found[j], radius_of(exclusions, queries[j]))
        # Without cells, the first visit may guess a cutoff, and the second mends wrong guesses.
        # With cells, a query's own come first, so that its heap can rule out most of the others.
        visits = range(2 * max(1, len(cells.radii)))
        if len(homes) and not len(cells.radii):
            visits = range(homes[queries[0], 0], homes[queries[-1], 0] + 1)
        for visit in visits:
            count, cell = _activate(points, queries, homes, cells, visit, space)
            if not count:
                continue
            size, is_bounded, scale = len(cell) or len(keys), count > UNBOUNDED_QUERIES, 1.0
            if is_bounded:
                scale = load_queries(points, keys, metric, queries, count, cell, space)
            tiles, guesses = (size + TILE - 1) // TILE, may_guess and not (visit or len(cell))
            # Numba leaves this branch out for None, which saves compiling it.
            if is_whole is not None:  # noqa: SIM102
                if is_bounded:
                    for top in range(0, size, TILE):
                        height = _list_rows(cell, size, top, top + TILE, space.rows)
                        load_keys(keys, metric, height, scale, space)
                        whole.score_tile(keys, count, top, height, space)
                    first = cell[0] if len(cell) else 0
                    whole.offer_likeliest_first(inputs, queries, count, first, size, scale, space)
                    continue
            stride = scattering_stride(tiles)
            for turn in range(part, tiles, parts):
                top, upcoming = turn * stride % tiles * TILE, (turn + parts) * stride % tiles * TILE
                height = _list_rows(cell, size, top, upcoming, space.rows)
                if not is_bounded:
                    _offer_every_row(inputs, queries, count, height, space)
                    continue
                # About this many of the final heap are among the rows so far, and rarely many more.
                expected = wanted * (turn + 1) / tiles
                slot = max(0, wanted - math.floor(expected + 3 * math.sqrt(expected) + 3)) * guesses
                load_keys(keys, metric, height, scale, space)
                _offer_close_rows(inputs, queries, count, height, scale, slot, space)
        for j in range(len(queries)):
            q = queries[j]
            heap.unload(space.squares[j], space.found[j], distances[q, part], indices[q, part])


@compiled
def _activate(
    points: ndarray, queries: ndarray, homes: ndarray, cells: Cells, visit: int, space: Space
) -> tuple[int, ndarray]:
    """List the queries that this visit serves; their number, and its cell's rows if it has one."""
    rolled()
    rows, count = cells.rows, 0
    for j in range(len(queries)):
        if len(rows):
            due = _is_due(points[queries[j]], homes[queries[j]], space.squares[j], cells, visit)
        else:
            due = visit == 0 or space.cutoffs[j] < space.squares[j, 0]
            if due and visit:  # A guess is made only where there is no radius.
                heap.clear(space.squares[j], space.found[j], heap.FAR)
        space.active[count], space.cutoffs[j] = j, space.squares[j, 0]
        count += due
    if len(rows):
        cell = visit % (len(cells.starts) - 1)
        rows = rows[cells.starts[cell] : cells.starts[cell + 1]]
    return count, rows


@compiled
def _is_due(point: ndarray, homes: ndarray, squares: ndarray, cells: Cells, visit: int) -> bool:
    cell, missing = visit - len(cells.radii), len(squares) - SLOTS
    for home in homes:  # Its own are the nearest, as many as can fill its heap.
        if home in (visit, cell):
            return home == visit
        missing -= cells.starts[home + 1] - cells.starts[home]
        if missing <= 0:
            break
    if cell < 0 or not len(cells.radii):
        return False
    reach = (math.sqrt(squares[0]) + cells.radii[cell]) * (1 + 1e-9)
    centre = cells.centres[cell]
    return summed_differences(point, centre, centre, 1.0, False) <= reach * reach


@compiled
def _list_rows(cell: ndarray, size: int, top: int, upcoming: int, rows: ndarray) -> int:
    """The rows of this tile and of the next one, which are fetched ahead; this one's height."""
    for i in range(TILE):
        now, then = min(top + i, size - 1), min(upcoming + i, size - 1)
        rows[0, i], rows[1, i] = (cell[now], cell[then]) if len(cell) else (now, then)
    return min(TILE, size - top)


@compiled
def _offer_every_row(
    inputs: Inputs, queries: ndarray, count: int, height: int, space: Space
) -> None:
    (points, keys, metric, exclusions), rows = inputs, space.rows
    for lane in range(count):
        j = space.active[lane]
        q, squares, found = queries[j], space.squares[j], space.found[j]
        point, worst = points[q], squares[0]
        for i in range(height):
            key = keys[np.uintp(rows[0, i])]  # Unsigned, it needs no check for a negative index.
            upcoming = keys[np.uintp(rows[1, i])]
            square = square_between(point, key, upcoming, inverse_length(key, metric), metric)
            if square < worst and allows(exclusions, q, rows[0, i]):
                heap.offer(squares, found, square, rows[0, i])
                worst = squares[0]


@compiled_with_nan
def _offer_close_rows(
    inputs: Inputs,
    queries: ndarray,
    count: int,
    height: int,
    scale: float,
    cutoff_slot: int,
    space: Space,
) -> None:
    """Offer each active query the tile's rows whose bound is within its limit."""
    points, keys, metric, exclusions = inputs
    panels, limits, query_norms, active, tile, norms, factors, rows, marks = space[:9]
    squares, found, cutoffs = space.squares, space.found, space.cutoffs
    for left in range(0, count, PANEL):
        panel, limit = panels[left // PANEL], limits[left:]
        for first in range(0, height, ROWS):
            if left == 0:
                for i in range(first, first + ROWS):
                    prefetch(keys[rows[1, i]])
            some, own = tile[first:], norms[first:]
            if metric == MANHATTAN and count - left <= LANES:
                close = mark_close(panel, limit, some, own, marks, 1, True)
            elif metric == MANHATTAN:
                close = mark_close(panel, limit, some, own, marks, VECTORS, True)
            elif count - left <= LANES:
                close = mark_close(panel, limit, some, own, marks, 1, False)
            elif count - left <= PANEL // 2:
                close = mark_close(panel, limit, some, own, marks, 2, False)
            else:
                close = mark_close(panel, limit, some, own, marks, VECTORS, False)
            for i in range(first, min(first + ROWS, height) if close else first):
                bits, row = marks[i - first], rows[0, i]
                while bits and left + lowest_bit(bits) < count:
                    lane = left + lowest_bit(bits)
                    bits &= bits - 1
                    j = active[lane]
                    if not allows(exclusions, queries[j], row):
                        continue
                    key = keys[row]
                    square = square_between(points[queries[j]], key, key, factors[i], metric)
                    if square >= squares[j, 0]:  # As when many rows tie.
                        continue
                    heap.offer(squares[j], found[j], square, row)
                    cutoffs[j] = min(cutoffs[j], squares[j, cutoff_slot])
                    limits[lane] = limit_for(cutoffs[j], scale, query_norms[lane], metric)
