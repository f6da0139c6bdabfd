"""The scan of a few wide keys, which scores them all before it measures any.

Of rows that are offered as they come, about three are measured for each that stays.
"""

import numpy as np
from numpy import ndarray

from ..._runtime.compiling import compiled_with_nan
from . import heap
from .exclusions import Exclusions, allows, hides_rows
from .packing import MANHATTAN, PANEL, Inputs, Space, inverse_length, limit_for, square_between
from .shortlists import reach_of
from .simd import LANES, ROWS, SLOTS, VECTORS, prefetch, store_scores
from .simd_lists import LOWER, ROW, copy_between

# To hold a row's score costs as much as to measure this many coordinates for each wanted row.
HOLDING = 16
MOST_ROWS = 512


def pays(rows: int, width: int, wanted: int, metric: int) -> bool:
    most = min(MOST_ROWS, wanted * width // HOLDING)
    return metric != MANHATTAN and 2 * wanted <= rows <= most


@compiled_with_nan
def score_tile(keys: ndarray, count: int, top: int, height: int, space: Space) -> None:
    """Hold the scores of `count` queries for the tile that starts at this place."""
    for left in range(0, count, PANEL):
        panel, scores = space.panels[left // PANEL], space.scores[left // PANEL, top:]
        for first in range(0, height, ROWS):
            for i in range(first, first + ROWS if left == 0 else first):
                prefetch(keys[space.rows[1, i]])
            some, own = space.tile[first:], space.norms[first:]
            if count - left <= LANES:
                store_scores(panel, some, own, scores[first:], 1)
            else:
                store_scores(panel, some, own, scores[first:], VECTORS)


@compiled_with_nan
def offer_likeliest_first(
    inputs: Inputs, queries: ndarray, count: int, first: int, size: int, scale: float, space: Space
) -> None:
    """Offer each active query the rows of its least bounds, then any others that may be nearer."""
    points, keys, metric, exclusions = inputs
    entries, picked, wanted = space.lists[0], space.lists[1], space.squares.shape[1] - SLOTS
    rows = picked[ROW].view(np.int32)
    for lane in range(count):
        j = space.active[lane]
        q, squares, found = queries[j], space.squares[j], space.found[j]
        length = _listed(exclusions, q, lane, first, size, space)
        low, reach = np.float32(-1), np.float32(limit_for(squares[0], scale, 0.0, metric))
        reach = reach_of(entries[LOWER], length, reach, wanted, np.int64(1))
        for _ in range(2):
            for i in range(copy_between(entries, picked, length, low, reach)):
                key = keys[rows[i]]
                square = square_between(points[q], key, key, inverse_length(key, metric), metric)
                heap.offer(squares, found, square, np.int64(rows[i]))
            low, reach = reach, np.float32(limit_for(squares[0], scale, 0.0, metric))


@compiled_with_nan
def _listed(exclusions: Exclusions, q: int, lane: int, first: int, size: int, space: Space) -> int:
    """List the rows that a query may use, with their lower bounds; their number."""
    bounds, rows = space.lists[0, LOWER], space.lists[0, ROW].view(np.int32)
    scores, own, length = space.scores[lane // PANEL, :, lane % PANEL], space.query_norms[lane], 0
    for i in range(size):
        bound = np.float32(scores[i] + own)
        bounds[length], rows[length] = bound if bound > 0 else 0, first + i  # NaN gives 0.
        length += not hides_rows(exclusions) or allows(exclusions, q, first + i)
    return length
