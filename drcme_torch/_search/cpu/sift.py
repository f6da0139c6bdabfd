"""Exact search on the CPU that reads the keys' 8-bit codes, and few of the keys themselves.

Each query lists the rows whose lower bound is within its limit, a distance that enough rows stay
within. The first tiles set it, and it falls whenever the list fills. Only the rows left at the end
are measured.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from ..._runtime.carving import carver
from ..._runtime.compiling import HAS_AVX2, HAS_VNNI, compiled, kernel
from ..._runtime.kernels import launch
from . import heap
from .codes import Codes, Frame, encode
from .exclusions import Exclusions, radius_of
from .listing import OVERFLOW, Held, list_close, set_first_limits
from .scan import merged, scattering_stride
from .shortlists import Block, kept_for, limit_of, shorten
from .simd import SLOTS
from .simd_bytes import QUERY_RANGE
from .simd_codes import ERROR, GROUP, LIMIT, OFFSET, SCALE, SQUARE, TILE, find_squares

BLOCK, SMALL_BLOCK = 64, 16  # Queries that share one pass over the codes,
TOGETHER = 4 if HAS_AVX2 else 1  # and one load of them, as far as the registers allow.
HELD = 2**17  # Squares that a thread holds, of the first rows, to set the first limits by.
# Codes that take less time to read again than to multiply. A small block then holds more rows.
CACHED_BYTES = 2**21 if HAS_VNNI else 2**22
SHARED_BYTES = 2**21  # From so many on, it pays to share the codes out among the threads.
STRETCH = 2**15  # Bytes of codes that are read in order, which lets the processor fetch ahead.
# The arrays of a `Block` from its codes on, and then those of `Held` from its squares on.
_bytes_for, _carved = carver("i1", "f4", "i8", "f8", "i8", "f4", "f8", "f4", "i8", "i8")


def sift(
    points: ndarray, keys: ndarray, first: int, wanted: int, exclusions: Exclusions, codes: Codes
) -> tuple[ndarray, ndarray, ndarray]:
    """Sorted distances and indices of the `wanted` nearest keys, and how many each part measured.

    Short codes may give a query up. Its count is then infinite, and its answer void.
    """
    queries, is_short = len(points), len(codes.frame.axes) > 0
    sizes = queries, *keys.shape, codes.width, wanted, is_short, torch.get_num_threads()
    parts, tasks, work, shapes, scratch = _division(*sizes)
    distances = np.empty((queries, parts, wanted))
    indices, measured = np.empty(distances.shape, np.int64), np.zeros((queries, parts))
    inputs = points, keys, first, codes.metric, *exclusions, *codes.frame
    arrays = codes.codes, codes.fields, distances, indices, measured, shapes
    launch(_sift, tasks, *inputs, *arrays, work=work, scratch=scratch)
    return *merged(distances, indices), measured


@lru_cache(64)
def _division(
    queries: int, rows: int, width: int, code_width: int, wanted: int, is_short: bool, threads: int
) -> tuple[int, int, int, tuple[tuple[int, ...], ...], Callable[[], ndarray]]:
    """The parts of the codes, the tasks, their work, and a thread's scratch with its shapes."""
    work, size = (queries + 4) * rows * width // 64 + queries * wanted * 70, rows * code_width
    # A few queries would each read all the codes, so the threads share out the codes instead. Each
    # part measures rows of its own, and short codes leave more of those.
    are_few = queries <= (1 if is_short else 4) * threads
    parts = threads if are_few and size > SHARED_BYTES else 1
    most = SMALL_BLOCK if size < CACHED_BYTES else BLOCK
    block = min(most, math.ceil(queries * parts / threads))
    room = max(3 * kept_for(wanted) if is_short else 8 * wanted, 4 * TILE) + OVERFLOW
    # Odd, or every query's squares would fall in the same sets of the cache.
    slots = min(HELD // most, rows + TILE) // TILE | 1
    heaps, each = (block, wanted + SLOTS), (block,)
    shapes = (
        *((block, code_width), (block, 5), each, heaps, heaps, (block + 1, 3, room)),
        *((2 * max(room, width),), (block, slots, TILE), (slots,), (block, 2)),
    )
    scratch = partial(np.empty, _bytes_for(shapes), np.uint8)
    return parts, math.ceil(queries / block) * parts, work, shapes, scratch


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
    shapes: tuple[tuple[int, ...], ...],
    memory: ndarray,
) -> None:
    space = _carved(memory, shapes)
    exclusions, frame = Exclusions(mask, key_tags, query_tags, radii), Frame(centre, unit, axes)
    (parts, wanted), is_short = distances.shape[1:], len(axes) > 0
    own_codes, own, _, squares, found = space[:5]
    held, slots = Held(fields, *space[7:]), space[7].shape[1]
    lowest, past = first // TILE, (first + len(keys) + TILE - 1) // TILE
    run = max(1, STRETCH // codes[0].size)
    stretches = (past - lowest + run - 1) // run
    stride, per_tile = scattering_stride(stretches), parts / (past - lowest)
    for task in range(start, stop):
        part, top = task % parts, task // parts * len(own)
        count, seen = min(len(own), len(points) - top), 0
        search: Any = top, count, points, keys, first, metric, unit, exclusions
        block = Block(*(search + (wanted, is_short, measured[top:, part]) + space[:7]))
        _begin(block, frame)
        for visit in range(part, stretches, parts):
            begin = lowest + visit * stride % stretches * run
            following = lowest + (visit + parts) * stride % stretches * run
            last, grouped = min(begin + run, past) - 1, count - count % TOGETHER
            for tile in range(begin, last + 1):
                upcoming, slot = tile + 1 if tile < last else following, seen * (seen < slots)
                for j in range(0, grouped, TOGETHER):
                    place = tile, upcoming, j, slot, is_short
                    find_squares(codes, fields, own_codes, own, held.squares, place, TOGETHER)
                for j in range(grouped, count):
                    place = tile, upcoming, j, slot, is_short
                    find_squares(codes, fields, own_codes, own, held.squares, place, 1)
                held.tiles[slot], seen = tile, seen + 1
                if seen >= slots or (tile == last and visit + parts >= stretches):
                    if seen <= slots:
                        set_first_limits(block, held, seen, seen * per_tile)
                    list_close(block, held, slot + 1, seen * per_tile)
        for j in range(count):
            shorten(block, j, np.int64(0), 1.0)  # A literal would compile it all again.
            heap.unload(squares[j], found[j], distances[top + j, part], indices[top + j, part])


@compiled
def _begin(block: Block, frame: Frame) -> None:
    """Encode the queries, and empty their lists and heaps."""
    for j in range(block.size):
        q, code, own, total = block.top + j, block.codes[j], block.fields[j], 0
        code[-GROUP:] = 0  # The padding.
        scale, square, error = encode(block.points[q], 1.0, frame, QUERY_RANGE, code, block.spare)
        for byte in code:
            total += byte
        heap.clear(block.squares[j], block.found[j], radius_of(block.exclusions, q))
        own[SCALE], own[SQUARE], own[ERROR], own[OFFSET] = -2 * scale, square, error, 128 * total
        own[LIMIT], block.lengths[j] = limit_of(block.squares[j], block.unit), 0
