"""Exact search on the CPU that reads the keys' 8-bit codes, and few of the keys themselves.

Each query lists the rows whose lower bound is within its limit. When the list fills, the limit
falls to an upper bound that enough rows stay within. Only the rows left at the end are measured.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from ..._runtime.compiling import HAS_AVX2, compiled, inlined, kernel
from ..._runtime.kernels import launch
from . import heap
from .codes import UNBOUNDED, Codes, encode
from .packing import inverse_length
from .scan import Exclusions, allows, merged, radius_of, scattering_stride, square_between
from .simd import LANES, SLOTS, prefetch
from .simd_bytes import QUERY_RANGE
from .simd_codes import (
    ERROR,
    GROUP,
    LIMIT,
    LOWER,
    OFFSET,
    ROW,
    SCALE,
    SQUARE,
    TILE,
    UPPER,
    count_within,
    keep_within,
    shortlist,
)

BLOCK = 64  # Queries that share one pass over the codes,
TOGETHER = 4 if HAS_AVX2 else 1  # and one load of them, as far as the registers allow.
STRETCH = 2**15  # Bytes of codes that are read in order, which lets the processor fetch ahead.
CACHED_BYTES = 2**19  # So few keys need no fetching ahead.
NO_LIMIT = 10 * UNBOUNDED


class _Inputs(NamedTuple):
    points: ndarray
    keys: ndarray
    first: int  # The place of the first key among the codes.
    metric: int
    unit: float
    exclusions: Exclusions


def sift(
    points: ndarray, keys: ndarray, first: int, wanted: int, exclusions: Exclusions, codes: Codes
) -> tuple[ndarray, ndarray, ndarray]:
    """Sorted distances and indices of the `wanted` nearest keys, and how many were measured."""
    queries, threads = len(points), torch.get_num_threads()
    work = (queries + 4) * keys.size // 64 + queries * wanted * 70
    # A few queries would each read all the codes, so the threads share out the codes instead.
    parts = threads if queries <= 4 * threads and keys.size > 2**21 else 1
    block = min(BLOCK, TOGETHER * math.ceil(queries * parts / threads / TOGETHER), queries)
    distances, indices = (
        np.empty((queries, parts, wanted)),
        np.empty((queries, parts, wanted), np.int64),
    )
    tasks, room = math.ceil(queries / block) * parts, max(8 * wanted, 4 * TILE) + TILE + LANES
    measured = np.zeros(tasks, np.int64)

    def scratch() -> tuple[ndarray, ...]:
        return (
            np.zeros((block, codes.codes.shape[1] * GROUP), np.int8),
            np.empty((block, 5), np.float32),
            np.empty((block, 3, room), np.float32),
            np.empty(block, np.int64),
            np.empty((block, wanted + SLOTS)),
            np.empty((block, wanted + SLOTS), np.int64),
            np.empty(room),
        )

    inputs = points, keys, first, codes.metric, codes.unit, *exclusions
    arrays = codes.centre, codes.codes, codes.fields, distances, indices, measured
    launch(_sift, tasks, *inputs, *arrays, work=work, scratch=scratch)
    return *merged(distances, indices), measured


@kernel
def _sift(
    start: int,
    stop: int,
    points: ndarray,
    keys: ndarray,
    first: int,
    metric: int,
    unit: float,
    mask: ndarray,
    key_tags: ndarray,
    query_tags: ndarray,
    radii: ndarray,
    centre: ndarray,
    codes: ndarray,
    fields: ndarray,
    distances: ndarray,
    indices: ndarray,
    measured: ndarray,
    space: tuple[ndarray, ...],
) -> None:
    exclusions = Exclusions(mask, key_tags, query_tags, radii)
    inputs = _Inputs(points, keys, first, metric, unit, exclusions)
    own_codes, own, lists, lengths, squares, found, exact = space
    parts, wanted = distances.shape[1:]
    block, full = len(own), lists.shape[2] - TILE - LANES
    end, run = first + len(keys), max(1, STRETCH // codes[0].size)
    lowest, past = first // TILE, (end + TILE - 1) // TILE
    stretches = (past - lowest + run - 1) // run
    stride = scattering_stride(stretches)
    for task in range(start, stop):
        part, top = task % parts, task // parts * block
        count = min(block, len(points) - top)
        for j in range(count):
            scale, square, error = encode(
                points[top + j], 1.0, centre, unit, QUERY_RANGE, own_codes[j]
            )
            total = 0
            for byte in own_codes[j]:
                total += byte
            own[j, SCALE], own[j, SQUARE], own[j, ERROR] = -2 * scale, square, error
            own[j, OFFSET], own[j, LIMIT], lengths[j] = 128 * total, NO_LIMIT, 0
            heap.clear(squares[j], found[j], radius_of(exclusions, top + j))
            _lower_limit(own[j], squares[j], unit)
        for visit in range(part, stretches, parts):
            begin = lowest + visit * stride % stretches * run
            following = lowest + (visit + parts) * stride % stretches * run
            for tile in range(begin, min(begin + run, past)):
                upcoming = tile + 1 if tile + 1 < begin + run else following
                grouped = count - count % TOGETHER
                for j in range(0, grouped, TOGETHER):
                    place = tile, upcoming, j, first, end
                    shortlist(codes, fields, own_codes, own, lists, lengths, place, TOGETHER)
                for j in range(grouped, count):
                    place = tile, upcoming, j, first, end
                    shortlist(codes, fields, own_codes, own, lists, lengths, place, 1)
                for j in range(count):
                    if lengths[j] < full:
                        continue
                    q, entries = top + j, lists[j]
                    lengths[j] = _narrow(
                        inputs, q, entries, lengths[j], own[j], wanted, wanted // 2
                    )
                    if 4 * lengths[j] > 3 * full:  # The bounds cannot tell these rows apart.
                        measured[task] += lengths[j]
                        _measure(
                            inputs, q, entries, lengths[j], own[j], squares[j], found[j], exact
                        )
                        lengths[j] = 0
        for j in range(count):
            length = _narrow(inputs, top + j, lists[j], lengths[j], own[j], wanted, min(wanted, 2))
            measured[task] += length
            _measure(inputs, top + j, lists[j], length, own[j], squares[j], found[j], exact)
            heap.unload(squares[j], found[j], distances[top + j, part], indices[top + j, part])


@compiled
def _narrow(
    inputs: _Inputs, q: int, entries: ndarray, length: int, own: ndarray, wanted: int, extra: int
) -> int:
    """Lower a query's limit to `extra` rows past the wanted, and drop the rest; the new length."""
    exclusions, rows = inputs.exclusions, entries[ROW].view(np.int32)
    if len(exclusions.mask) or len(exclusions.key_tags):
        for i in range(length):
            if not allows(exclusions, q, rows[i] - inputs.first):
                entries[LOWER, i] = entries[UPPER, i] = 2 * NO_LIMIT
    # Positive floats are ordered as their bits are, and halving the bits' range ignores far rows.
    high = np.float32(min(own[LIMIT], UNBOUNDED / 2)).view(np.int32)
    bits, usable = (
        entries[UPPER].view(np.int32),
        count_within(entries, length, np.int32(high).view(np.float32)),
    )
    if usable >= wanted:
        least, most = np.int32(high), np.int32(0)
        for i in range(length):
            least, most = min(least, bits[i]), max(most, bits[i])
        low, high = np.int32(least - 1), min(high, most)
        while usable > wanted + extra and high - low > 2**12:
            middle = np.int32(low + (high - low) // 2)
            within = count_within(entries, length, middle.view(np.float32))
            low, high, usable = (
                (low, middle, within) if within >= wanted else (middle, high, usable)
            )
        own[LIMIT] = np.int32(high).view(np.float32)
    return keep_within(entries, length, own[LIMIT])


@compiled
def _measure(
    inputs: _Inputs,
    q: int,
    entries: ndarray,
    length: int,
    own: ndarray,
    squares: ndarray,
    found: ndarray,
    exact: ndarray,
) -> None:
    """Offer the listed rows to the query's heap, at their exact distances."""
    keys, point, rows = inputs.keys, inputs.points[q], entries[ROW].view(np.int32)
    for i in range(length):
        rows[i] -= inputs.first
    is_cached = keys.nbytes < CACHED_BYTES
    for i in range(length):
        if not is_cached:
            prefetch(keys[rows[min(i + 2, length - 1)]])
        key = keys[rows[i]]
        exact[i] = square_between(point, key, inverse_length(key, inputs.metric), inputs.metric)
    heap.offer_all(squares, found, exact, rows, length)
    _lower_limit(own, squares, inputs.unit)


@inlined
def _lower_limit(own: ndarray, squares: ndarray, unit: float) -> None:
    """To the farthest entry of the query's heap."""
    own[LIMIT] = min(own[LIMIT], math.sqrt(squares[0]) / unit * (1 + 1e-6))
