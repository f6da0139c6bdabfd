"""Exact search on the CPU that reads the keys' 8-bit codes, and few of the keys themselves.

Each query lists the rows whose lower bound is within its limit. When the list fills, the limit
falls to a distance that enough rows stay within. Only the rows left at the end are measured.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from ..._runtime.compiling import HAS_AVX2, kernel
from ..._runtime.kernels import launch
from . import heap
from .codes import Codes, Frame, encode
from .scan import Exclusions, merged, radius_of, scattering_stride
from .shortlists import Query, kept_for, limit_of, settle
from .simd import LANES, SLOTS
from .simd_bytes import QUERY_RANGE
from .simd_codes import ERROR, LIMIT, OFFSET, SCALE, SQUARE, TILE, shortlist

BLOCK, SHORT_BLOCK = 64, 16  # Queries that share one pass over the codes,
TOGETHER = 4 if HAS_AVX2 else 1  # and one load of them, as far as the registers allow.
STRETCH = 2**15  # Bytes of codes that are read in order, which lets the processor fetch ahead.


def sift(
    points: ndarray, keys: ndarray, first: int, wanted: int, exclusions: Exclusions, codes: Codes
) -> tuple[ndarray, ndarray, ndarray]:
    """Sorted distances and indices of the `wanted` nearest keys, and how many each part measured.

    Short codes may give a query up. Its count is then infinite, and its answer void.
    """
    queries, threads = len(points), torch.get_num_threads()
    work = (queries + 4) * keys.size // 64 + queries * wanted * 70
    is_short = len(codes.frame.axes) > 0
    # A few queries would each read all the codes, so the threads share out the codes instead. Each
    # part measures rows of its own, and short codes leave more of those.
    are_few = queries <= (1 if is_short else 4) * threads
    parts = threads if are_few and len(keys) * codes.width > 2**21 else 1
    most, room = (SHORT_BLOCK, 3 * kept_for(wanted)) if is_short else (BLOCK, 8 * wanted)
    block = min(most, TOGETHER * math.ceil(queries * parts / threads / TOGETHER), queries)
    distances = np.empty((queries, parts, wanted))
    indices, measured = np.empty(distances.shape, np.int64), np.zeros((queries, parts))
    room = max(room, 4 * TILE) + TILE + LANES

    def scratch() -> tuple[ndarray, ...]:
        return (
            np.zeros((block, codes.width), np.int8),
            np.empty((block, 5), np.float32),
            np.empty((block + 1, 3, room), np.float32),
            np.empty(block, np.int64),
            np.empty((block, wanted + SLOTS)),
            np.empty((block, wanted + SLOTS), np.int64),
            np.empty(max(room, 2 * keys.shape[1])),
        )

    inputs = points, keys, first, codes.metric, *exclusions, *codes.frame
    arrays = codes.codes, codes.fields, distances, indices, measured
    launch(_sift, math.ceil(queries / block) * parts, *inputs, *arrays, work=work, scratch=scratch)
    return *merged(distances, indices), measured


@kernel
def _sift(
    start: int,
    stop: int,
    points: ndarray,
    keys: ndarray,
    first: int,
    metric: int,
    mask: ndarray,
    key_tags: ndarray,
    query_tags: ndarray,
    radii: ndarray,
    centre: ndarray,
    unit: float,
    axes: ndarray,
    codes: ndarray,
    fields: ndarray,
    distances: ndarray,
    indices: ndarray,
    measured: ndarray,
    space: tuple[ndarray, ...],
) -> None:
    exclusions, frame = Exclusions(mask, key_tags, query_tags, radii), Frame(centre, unit, axes)
    own_codes, own, lists, lengths, squares, found, spare = space
    (parts, wanted), block = distances.shape[1:], len(own)
    full, is_short = lists.shape[2] - TILE - LANES, len(axes) > 0
    end, run = first + len(keys), max(1, STRETCH // codes[0].size)
    lowest, past = first // TILE, (end + TILE - 1) // TILE
    stretches = (past - lowest + run - 1) // run
    stride = scattering_stride(stretches)
    for task in range(start, stop):
        part, top = task % parts, task // parts * block
        count = min(block, len(points) - top)

        def shorten(j: int, most: Any, top: int, part: int) -> None:
            q = top + j
            query = Query(
                q, points[q], keys, first, metric, unit, exclusions,
                own[j], lists[j], squares[j], found[j], lists[block], spare,
            )  # fmt: skip
            lengths[j], spent = settle(query, lengths[j], wanted, most, is_short)
            measured[q, part] += spent

        for j in range(count):
            scale, square, error = encode(
                points[top + j], 1.0, frame, QUERY_RANGE, own_codes[j], spare
            )
            total = 0
            for byte in own_codes[j]:
                total += byte
            own[j, SCALE], own[j, SQUARE], own[j, ERROR] = -2 * scale, square, error
            heap.clear(squares[j], found[j], radius_of(exclusions, top + j))
            own[j, OFFSET], own[j, LIMIT], lengths[j] = 128 * total, limit_of(squares[j], unit), 0
        for visit in range(part, stretches, parts):
            begin = lowest + visit * stride % stretches * run
            following = lowest + (visit + parts) * stride % stretches * run
            for tile in range(begin, min(begin + run, past)):
                upcoming = tile + 1 if tile + 1 < begin + run else following
                grouped = count - count % TOGETHER
                for j in range(0, grouped, TOGETHER):
                    place = tile, upcoming, j, first, end, is_short
                    shortlist(codes, fields, own_codes, own, lists, lengths, place, TOGETHER)
                for j in range(grouped, count):
                    place = tile, upcoming, j, first, end, is_short
                    shortlist(codes, fields, own_codes, own, lists, lengths, place, 1)
                for j in range(count):
                    if lengths[j] >= full:
                        shorten(j, 3 * full // 4, top, part)
        for j in range(count):
            shorten(j, np.int64(0), top, part)  # A literal would have it all compiled again.
            heap.unload(squares[j], found[j], distances[top + j, part], indices[top + j, part])
