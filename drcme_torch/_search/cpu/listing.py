"""From the squares between codes to each query's list of the rows that may be near."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..._runtime.compiling import compiled, inlined
from .exclusions import hides_rows
from .shortlists import Block, enough_for, reach_of, shorten
from .simd import LANES, lowest_bit
from .simd_codes import ERROR, LIMIT, TILE
from .simd_lists import LOWER, ROW, UPPER, close_rows, nearest_in_lanes

OVERFLOW = TILE + LANES  # A full list still has room for a tile's rows, and for a vector past them.


class Held(NamedTuple):
    """The tiles whose rows are not listed yet, each in a slot."""

    key_fields: ndarray
    squares: ndarray  # (queries, slots, TILE)
    tiles: ndarray
    marks: ndarray  # The queries that are close to a tile, each with a bit for each of its rows.


@compiled
def set_first_limits(block: Block, held: Held, slots: int, share: float) -> None:
    """From the held tiles, which are this share of all, so that few of their rows are listed.

    The rows are dealt out in turn to groups, whose nearest tell almost as much as all would.
    """
    enough, side = enough_for(block, share), np.float32(-1 if block.is_short else 1)
    bounds, errors = block.lists[-1, LOWER], block.lists[-1, UPPER]
    step = min(slots, 2 * enough // TILE + 1)
    _hide(block, held, slots)
    for j in range(block.size):
        own, error = block.fields[j], block.fields[j, ERROR]
        for start in range(step):
            some = start, slots, step
            nearest_in_lanes(held.squares[j], held.tiles, held.key_fields, bounds, errors, some)
        for i in range(step * TILE):
            bounds[i] = np.sqrt(abs(bounds[i])) + side * (errors[i] + error)
        own[LIMIT] = reach_of(bounds, step * TILE, own[LIMIT], enough, enough // 8)


@inlined
def _hide(block: Block, held: Held, slots: int) -> None:
    """Make the held squares infinite for the rows that a query may not use."""
    mask, key_tags, query_tags, _ = block.exclusions
    far, none = np.float32(np.inf), np.float32(0)
    for slot in range(slots):
        top = held.tiles[slot] * TILE - block.first
        start, stop = max(-top, 0), min(len(block.keys) - top, TILE)
        rows = slice(top + start, top + stop)
        for j in range(block.size if hides_rows(block.exclusions) or stop - start < TILE else 0):
            held.squares[j, slot, :start] = held.squares[j, slot, stop:] = far
            squares, q = held.squares[j, slot, start:stop], block.top + j
            # A loop for each kind is vectorised, where one that asks `allows` is not.
            if len(mask):
                allowed = mask[min(q, len(mask) - 1), rows]
                for i in range(len(squares)):
                    squares[i] += none if allowed[i] else far
            if len(key_tags):
                tags, own = key_tags[rows], query_tags[q]
                for i in range(len(squares)):
                    squares[i] += far if tags[i] == own else none


@inlined
def list_close(block: Block, held: Held, slots: int, share: float) -> None:
    """List the rows of the held tiles whose lower bound is within each query's limit."""
    fields, marks, full = block.fields, held.marks, block.lists.shape[2] - OVERFLOW
    if block.is_short:  # Their first limit lets many rows pass, so it is lowered early.
        full = min(full, 3 * enough_for(block, share))
    for slot in range(slots):
        top, errors = held.tiles[slot] * TILE, held.key_fields[held.tiles[slot], ERROR]
        used = _bits_below(block.first + len(block.keys) - top) ^ _bits_below(block.first - top)
        count = 0
        for j in range(block.size):  # With no branch, which could not be predicted.
            limit = fields[j, LIMIT] + fields[j, ERROR]
            bits = used & close_rows(held.squares[j, slot], errors, limit)
            marks[count, 0], marks[count, 1] = j, bits
            count += bits != 0
        for i in range(count):
            j = marks[i, 0]
            _append(block, j, marks[i, 1], top, held.squares[j, slot], errors)
            if block.lengths[j] >= full:
                shorten(block, j, 3 * full // 4, share)


@inlined
def _append(block: Block, j: int, bits: int, top: int, squares: ndarray, errors: ndarray) -> None:
    entries, own = block.lists[j], block.fields[j, ERROR]
    rows, end = entries[ROW].view(np.int32), np.uintp(block.lengths[j])
    while bits:
        i = np.uintp(lowest_bit(bits))  # Unsigned, it needs no check for a negative index.
        distance, slack = np.sqrt(abs(squares[i])), errors[i] + own
        entries[LOWER, end], entries[UPPER, end] = distance - slack, distance + slack
        rows[end] = top + np.intp(i)
        bits, end = bits & (bits - 1), end + np.uintp(1)
    block.lengths[j] = end


@inlined
def _bits_below(count: int) -> int:
    return -1 if count >= TILE else ~(-1 << max(count, 0))
