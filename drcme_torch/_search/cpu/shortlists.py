"""A query's list of the rows that the codes have not ruled out, and the ways to shorten it."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..._runtime.compiling import compiled, inlined, inlined_formula
from . import heap
from .codes import UNBOUNDED
from .packing import inverse_length
from .scan import Exclusions, allows, square_between
from .simd import LANES, prefetch
from .simd_codes import LIMIT
from .simd_lists import LOWER, ROW, UPPER, copy_between, count_within

AHEAD = 2  # Rows that are fetched before they are measured.
CACHED_BYTES = 2**19  # So few keys need no fetching ahead.
NO_LIMIT = 10 * UNBOUNDED
# Short codes keep this many rows for each that is wanted, and take it that so many are wanted.
GUESSED, LEAST_WANTED = 12, 32


class Query(NamedTuple):
    """A query, what it searches, and what it has found so far."""

    number: int
    point: ndarray
    keys: ndarray
    first: int  # The place of the first key among the codes.
    metric: int
    unit: float
    exclusions: Exclusions
    fields: ndarray
    entries: ndarray
    squares: ndarray
    found: ndarray
    picked: ndarray  # This and the next are scratch, each as long as the list can be.
    exact: ndarray


@inlined_formula
def kept_for(wanted: int) -> int:
    return GUESSED * max(wanted, LEAST_WANTED)


@compiled
def settle(query: Query, length: int, wanted: int, most: int, is_short: bool) -> tuple[int, float]:
    """Shorten the list to `most` rows. Its new length, and how many rows that measured.

    The upper bounds of short codes do not hold, so the limit that they set is a guess. A query
    that they give up has an infinite count.
    """
    entries, fields, length = query.entries, query.fields, _without_hidden(query, length)
    if is_short and not most:
        return 0, _measure_likeliest_first(query, length, max(wanted, LEAST_WANTED))
    bound, enough = (LOWER, kept_for(wanted)) if is_short else (UPPER, wanted)
    extra = enough // 2 if most else min(wanted, 2)
    fields[LIMIT] = _reach(entries[bound], length, fields[LIMIT], enough, extra)
    length = copy_between(entries, entries, length, -NO_LIMIT, fields[LIMIT])
    if length <= most:
        return length, 0
    if is_short:  # They cannot tell these rows apart, and from here on list none.
        fields[LIMIT] = -NO_LIMIT
        return 0, np.inf
    _measure(query, entries[ROW].view(np.int32), length)
    return 0, length


@inlined
def _without_hidden(query: Query, length: int) -> int:
    if not (len(query.exclusions.mask) or len(query.exclusions.key_tags)):
        return length
    entries, rows, count = query.entries, query.entries[ROW].view(np.int32), 0
    for i in range(length):  # With no branch, which a mask would make hard to predict.
        entries[LOWER, count], entries[UPPER, count] = entries[LOWER, i], entries[UPPER, i]
        rows[count] = row = rows[i]
        count += allows(query.exclusions, query.number, row - query.first)
    return count


@compiled
def _measure_likeliest_first(query: Query, length: int, batch: int) -> float:
    """How many rows it took; infinite unless the first two batches confirm the guessed limit."""
    entries, guess, measured, is_sure = query.entries, query.fields[LIMIT], 0, not length
    while length and (is_sure or measured < 2 * batch):
        reach = _reach(entries[LOWER], length, np.float32(NO_LIMIT), batch, batch // 2)
        count = copy_between(entries, query.picked, length, -NO_LIMIT, reach)
        _measure(query, query.picked[ROW].view(np.int32), count)
        length = copy_between(entries, entries, length, reach, query.fields[LIMIT])
        measured, is_sure = measured + count, limit_of(query.squares, query.unit) <= guess
    return measured if is_sure else np.inf


@compiled
def _reach(bounds: ndarray, length: int, limit: np.float32, wanted: int, extra: int) -> np.float32:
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
def _measure(query: Query, rows: ndarray, count: int) -> None:
    """Offer these rows to the query's heap, at their exact distances."""
    keys, point, metric, exact = query.keys, query.point, query.metric, query.exact
    for i in range(count):
        rows[i] -= query.first
    is_cached = keys.nbytes < CACHED_BYTES
    for i in range(-AHEAD, count):
        if not is_cached and i + AHEAD < count:
            prefetch(keys[rows[i + AHEAD]])
        if i >= 0:
            key = keys[rows[i]]
            exact[i] = square_between(point, key, inverse_length(key, metric), metric)
    heap.offer_all(query.squares, query.found, exact, rows, count)
    query.fields[LIMIT] = min(query.fields[LIMIT], limit_of(query.squares, query.unit))


@inlined
def limit_of(squares: ndarray, unit: float) -> np.float32:
    """The distance of the farthest entry of a query's heap, in units."""
    return np.float32(min(NO_LIMIT, math.sqrt(squares[0]) / unit * (1 + 1e-6)))
