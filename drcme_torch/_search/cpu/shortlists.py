"""A query's list of the rows that the codes have not ruled out, and the ways to shorten it."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..._runtime.compiling import compiled, inlined, inlined_formula
from . import heap
from .codes import UNBOUNDED
from .exclusions import Exclusions, allows, hides_rows
from .packing import inverse_length, square_between
from .simd import LANES, prefetch
from .simd_codes import LIMIT
from .simd_lists import LOWER, ROW, UPPER, copy_between, count_within

AHEAD, AHEAD_BYTES = 8, 2**12  # Rows are fetched before they are measured, up to either of these.
WIDE = 128  # A key of this width costs enough to measure that it pays to do so in two batches.
NO_LIMIT = 10 * UNBOUNDED
# Short codes keep this many rows for each that is wanted, and take it that so many are wanted.
GUESSED, LEAST_WANTED = 12, 32
# Partway, they keep the share read so far times the first, and at least the second, of that many.
CAUTION, LEAST_SHARE = 1.25, 0.25


class Block(NamedTuple):
    """The queries that share one pass over the codes, what they search, and what they found."""

    top: int  # The number of the first query.
    size: int
    points: ndarray
    keys: ndarray
    first: int  # The place of the first key among the codes.
    metric: int
    unit: float
    exclusions: Exclusions
    wanted: int
    is_short: bool
    measured: ndarray  # This and the next six have an entry for each query.
    codes: ndarray
    fields: ndarray
    lengths: ndarray
    squares: ndarray
    found: ndarray
    lists: ndarray  # One more, at the end, is spare.
    spare: ndarray  # Twice as long as a list, and as a key.


@inlined_formula
def kept_for(wanted: int) -> int:
    return GUESSED * max(wanted, LEAST_WANTED)


@inlined
def enough_for(block: Block, share: float) -> int:
    """How many rows a limit must leave, once this share of all has been read."""
    share = min(1.0, max(LEAST_SHARE, CAUTION * share))
    return int(share * kept_for(block.wanted)) if block.is_short else block.wanted


@compiled
def shorten(block: Block, j: int, most: int, share: float) -> None:
    """Leave at most so many rows in the list of query j.

    The upper bounds of short codes do not hold, so the limit that they set is a guess. A query
    that they give up counts as having measured infinitely many rows.
    """
    entries, fields, wanted = block.lists[j], block.fields[j], block.wanted
    length, block.lengths[j] = _without_hidden(block, j), 0
    if block.is_short and not most:
        _measure_likeliest_first(block, j, length)
        return
    bound, enough = LOWER if block.is_short else UPPER, enough_for(block, share)
    extra = enough // 2 if most else min(wanted, 2)
    fields[LIMIT] = reach_of(entries[bound], length, fields[LIMIT], enough, extra)
    length = copy_between(entries, entries, length, -NO_LIMIT, fields[LIMIT])
    if length <= most:
        block.lengths[j] = length
    elif not most and block.keys.shape[1] >= WIDE:
        _measure_likeliest_first(block, j, length)
    elif block.is_short:  # They cannot tell these rows apart, and from here on list none.
        fields[LIMIT], block.measured[j] = -NO_LIMIT, np.inf
    else:
        _measure(block, j, entries[ROW].view(np.int32), length)


@inlined
def _without_hidden(block: Block, j: int) -> int:
    if not hides_rows(block.exclusions):
        return block.lengths[j]
    entries, rows, count = block.lists[j], block.lists[j, ROW].view(np.int32), 0
    for i in range(block.lengths[j]):  # With no branch, which a mask would make hard to predict.
        entries[LOWER, count], entries[UPPER, count] = entries[LOWER, i], entries[UPPER, i]
        rows[count] = row = rows[i]
        count += allows(block.exclusions, block.top + j, row - block.first)
    return count


@compiled
def _measure_likeliest_first(block: Block, j: int, length: int) -> None:
    """In batches. With short codes, the query is given up unless two confirm its guessed limit."""
    entries, picked, batch = block.lists[j], block.lists[-1], max(block.wanted, LEAST_WANTED)
    guess = block.fields[j, LIMIT] if block.is_short else np.float32(NO_LIMIT)
    extra = batch // 2 if block.is_short else 2
    is_sure = limit_of(block.squares[j], block.unit) <= guess
    while length and (is_sure or block.measured[j] < 2 * batch):
        reach = reach_of(entries[LOWER], length, np.float32(NO_LIMIT), batch, extra)
        count = copy_between(entries, picked, length, -NO_LIMIT, reach)
        _measure(block, j, picked[ROW].view(np.int32), count)
        length = copy_between(entries, entries, length, reach, block.fields[j, LIMIT])
        is_sure = limit_of(block.squares[j], block.unit) <= guess
    if not is_sure:
        block.measured[j] = np.inf


@compiled
def reach_of(
    bounds: ndarray, length: int, limit: np.float32, wanted: int, extra: int
) -> np.float32:
    """The limit, lowered until the bounds of about `extra` rows past the wanted are in it."""
    for i in range(length, length + LANES):
        bounds[i] = 2 * NO_LIMIT
    # Positive floats are ordered as their bits are, and halving the bits' range ignores far rows.
    start = limit if limit < UNBOUNDED / 2 else UNBOUNDED / 2
    high, bits = np.float32(start).view(np.int32), bounds.view(np.int32)
    usable = count_within(bounds, length, np.int32(high).view(np.float32))
    if usable < wanted:
        return limit
    least, most = np.int32(high), np.int32(0)
    for i in range(length):
        least, most = min(least, bits[i]), max(most, bits[i])
    low, high = np.int32(least - 1 if least > 0 else -1), min(high, most)
    while usable > wanted + extra and high - low > 2**12:
        middle = np.int32(low + (high - low) // 2)
        within = count_within(bounds, length, middle.view(np.float32))
        low, high, usable = (low, middle, within) if within >= wanted else (middle, high, usable)
    return np.int32(high).view(np.float32)


@compiled
def _measure(block: Block, j: int, rows: ndarray, count: int) -> None:
    """Offer these rows to the query's heap, at their exact distances."""
    keys, point, metric, exact = block.keys, block.points[block.top + j], block.metric, block.spare
    for i in range(count):
        rows[i] -= block.first
    ahead = min(AHEAD, 1 + AHEAD_BYTES // keys.strides[0])
    for i in range(min(count, ahead)):
        prefetch(keys[rows[i]])
    for i in range(count):
        key, upcoming = keys[np.uintp(rows[i])], keys[np.uintp(rows[min(i + ahead, count - 1)])]
        exact[i] = square_between(point, key, upcoming, inverse_length(key, metric), metric)
    ranks = exact[len(exact) // 2 :].view(np.int64)
    heap.offer_all(block.squares[j], block.found[j], exact, rows, count, ranks)
    block.fields[j, LIMIT] = min(block.fields[j, LIMIT], limit_of(block.squares[j], block.unit))
    block.measured[j] += count


@inlined
def limit_of(squares: ndarray, unit: float) -> np.float32:
    """The distance of the farthest entry of a query's heap, in units."""
    return np.float32(min(NO_LIMIT, math.sqrt(squares[0]) / unit * (1 + 1e-6)))
