"""Copy queries and keys into the float32 layout that the scan multiplies."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ..._runtime.compiling import compiled, compiled_with_nan, inlined
from ..._runtime.pages import zeros
from .exclusions import Exclusions
from .simd import LANES, ROWS, SLOTS, VECTORS, summed_differences

PANEL = LANES * VECTORS
TILE = 8 * ROWS
UNBOUNDED_QUERIES = 2  # For so few, a bound costs more than the distance itself.
METRICS = ("euclidean", "cosine", "manhattan")
EUCLIDEAN, COSINE, MANHATTAN = range(3)


class Inputs(NamedTuple):
    points: ndarray
    keys: ndarray
    metric: int
    exclusions: Exclusions


class Space(NamedTuple):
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
    scores: Any  # These two serve `whole.py`.
    lists: Any


_NO_TILE, _NO_SCORES = np.empty((0, 0), np.float32), np.empty((0, 0, 0), np.float32)


def new_space(block: int, width: int, wanted: int, dtype: Any, held: int) -> Space:
    panels, tile = _NO_TILE[None], _NO_TILE
    if block > UNBOUNDED_QUERIES:
        panels = zeros((math.ceil(block / PANEL), width, PANEL), np.float32)
        tile = np.zeros((TILE, width), np.float32)
    return Space(
        panels=panels,
        limits=np.empty(len(panels) * PANEL, np.float32),
        query_norms=np.empty(block),
        active=np.empty(block, np.int64),
        tile=tile,
        norms=np.zeros(TILE, np.float32),
        factors=np.empty(TILE),
        rows=np.empty((2, TILE), np.int64),
        marks=np.empty(ROWS, np.int64),
        centre=np.empty(width, dtype),
        squares=np.empty((block, wanted + SLOTS)),
        found=np.empty((block, wanted + SLOTS), np.int64),
        cutoffs=np.empty(block),
        scores=np.empty((len(panels), held + ROWS, PANEL), np.float32) if held else _NO_SCORES,
        lists=np.empty((2, 3, held + 2 * LANES), np.float32) if held else _NO_SCORES,
    )


@inlined
def inverse_length(key: ndarray, metric: int) -> float:
    return _inverse_norm(key) if metric == COSINE else 1.0


@compiled
def _inverse_norm(key: ndarray) -> float:
    total = 0.0
    for c in range(len(key)):
        total += np.float64(key[c]) * key[c]
    return 1 / math.sqrt(total) if total > 0 else 0.0


@inlined
def square_between(
    point: ndarray, key: ndarray, upcoming: ndarray, factor: float, metric: int
) -> float:
    if metric == MANHATTAN:
        distance = summed_differences(point, key, upcoming, 1.0, True)
        return distance * distance
    return summed_differences(point, key, upcoming, factor, False)


@compiled_with_nan
def limit_for(worst: float, scale: float, query_norm: float, metric: int) -> float:
    """The score above which a key cannot be nearer than the squared distance `worst`."""
    bound = math.sqrt(worst) * scale if metric == MANHATTAN else worst * scale * scale
    return bound * (1 + 1e-6) - query_norm + 1e-30


@compiled_with_nan
def _own_term(vector: ndarray, metric: int) -> float:
    """A vector's part of a score, less enough to keep the score a lower bound after rounding.

    Where float32 overflows it is NaN, which no score passes for far: the row is then measured.
    """
    total, rounding = np.float32(0), (len(vector) + 8) * 2.0**-22
    if metric == MANHATTAN:
        for c in range(len(vector)):
            total += abs(vector[c])
        return -rounding * float(total) if total < math.inf else math.nan
    for c in range(len(vector)):
        total += vector[c] * vector[c]
    return (1 - rounding) * float(total) if total < math.inf else math.nan


@compiled
def _median(a: float, b: float, c: float) -> float:
    return max(min(a, b), min(max(a, b), c))


@compiled_with_nan
def load_queries(
    points: ndarray,
    keys: ndarray,
    metric: int,
    queries: ndarray,
    count: int,
    cell: ndarray,
    space: Space,
) -> float:
    """Fill the panels, about a centre and at a scale under which float32 loses little."""
    centre, size = space.centre, len(cell) or len(keys)
    # Medians of three keys, so that a far one moves neither the centre nor the scale.
    places = size // 6, size // 2, 5 * size // 6
    if len(cell):
        places = cell[places[0]], cell[places[1]], cell[places[2]]
    u, v, w = keys[places[0]], keys[places[1]], keys[places[2]]
    by_u, by_v, by_w = (
        inverse_length(u, metric),
        inverse_length(v, metric),
        inverse_length(w, metric),
    )
    far_u = far_v = far_w = 1e-37
    for c in range(len(centre)):
        centre[c] = middle = _median(u[c] * by_u, v[c] * by_v, w[c] * by_w)
        far_u, far_v = max(far_u, abs(u[c] * by_u - middle)), max(far_v, abs(v[c] * by_v - middle))
        far_w = max(far_w, abs(w[c] * by_w - middle))
    extent = _median(far_u, far_v, far_w)
    for lane in range(count):
        point, offset = points[queries[space.active[lane]]], 0.0
        for c in range(len(centre)):  # A sum is vectorised, where a maximum is not.
            offset += abs(point[c] - centre[c])
        extent = max(extent, offset / len(centre))
    scale = float(np.float32(1 / min(extent, 1e37)))

    factor = np.float32(1 if metric == MANHATTAN else -2)
    for lane in range(len(space.limits)):
        space.limits[lane] = -3e38
    # A few at a time go through the tile, so that each line of a panel is written at once.
    for first in range(0, count, SLOTS):
        for lane in range(first, min(first + SLOTS, count)):
            j, entries = space.active[lane], space.tile[lane - first]
            point = points[queries[j]]
            for c in range(len(centre)):
                entries[c] = (point[c] - centre[c]) * scale
            space.query_norms[lane] = norm = _own_term(entries, metric)
            space.limits[lane] = limit_for(space.squares[j, 0], scale, norm, metric)
        panel, left = space.panels[first // PANEL], np.uintp(first % PANEL)
        for c in range(len(centre)):
            for i in range(SLOTS):
                panel[c, left + np.uintp(i)] = space.tile[i, c] * factor
    return scale


@compiled_with_nan
def load_keys(keys: ndarray, metric: int, height: int, scale: float, space: Space) -> None:
    centre, single_scale = space.centre, np.float32(scale)
    for i in range(height):
        key, entries = keys[space.rows[0, i]], space.tile[i]
        space.factors[i] = factor = inverse_length(key, metric)
        if metric == COSINE:
            for c in range(len(centre)):
                entries[c] = (key[c] * factor - centre[c]) * scale
        else:
            for c in range(len(centre)):
                entries[c] = (key[c] - centre[c]) * single_scale
        space.norms[i] = _own_term(entries, metric)
