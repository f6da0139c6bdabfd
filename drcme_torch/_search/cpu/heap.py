"""A query's nearest rows so far: a max-heap of squared distances, with SLOTS spare entries.

Most are descending lists, with any padding first. The last spare row then holds a count of entries
that are known to be padding. In a binary heap it holds `BINARY`.
"""

import math

import numpy as np
from numpy import ndarray

from ..._runtime.compiling import compiled, inlined
from ..._runtime.llvm import rolled
from .simd import SLOTS, count_less, shift_in

FAR = 2.0**332  # The distance of padding: finite, so that it makes no NaN in a gradient.
_EMPTY = FAR**2
SHORT_LIST = 512  # Up to this length a sorted list is a faster heap than a binary one.
SHIFTED_WHOLE = 64  # In a longer list it pays to find the part that a new row moves.
BINARY = -1


@compiled
def clear(squares: ndarray, rows: ndarray, radius: float) -> None:
    """Fill it with padding at this distance, so that only nearer rows can enter."""
    rolled()
    wanted, square = len(squares) - SLOTS, radius * radius
    for slot in range(len(squares)):
        squares[slot], rows[slot] = square if slot < wanted else -1.0, 0
    # A radius often leaves few rows, or rows that tie, and those move little of a list.
    rows[-1] = wanted if wanted <= SHORT_LIST * (2 if square < FAR else 1) else BINARY


@inlined
def offer(squares: ndarray, rows: ndarray, square: float, row: int) -> None:
    """Keep this row in place of the farthest, if it is nearer."""
    wanted = len(squares) - SLOTS
    if square >= squares[0]:
        return
    if wanted <= SHIFTED_WHOLE or not rows[-1]:
        shift_in(squares, rows, wanted, square, row)
    elif rows[-1] == BINARY:
        _sink(squares, rows, wanted, square, row)
    else:
        _replace_padding(squares, rows, square, row)


@compiled
def _replace_padding(squares: ndarray, rows: ndarray, square: float, row: int) -> None:
    """Only the entries from the last padding to the new row's place move."""
    rows[-1] = slot = rows[-1] - 1
    while squares[slot] > square:
        shift_in(squares[slot:], rows[slot:], SLOTS, square, row)
        slot += SLOTS


@compiled
def offer_all(
    squares: ndarray, rows: ndarray, new: ndarray, new_rows: ndarray, count: int, ranks: ndarray
) -> None:
    """`offer` each of `count` rows. `new` and the scratch `ranks` need LANES entries to spare."""
    wanted, spare = len(squares) - SLOTS, len(squares) - 1
    if count > 4 * (wanted + SLOTS) or wanted > SHORT_LIST or squares[wanted - 1] < _EMPTY:
        for i in range(count):
            offer(squares, rows, new[i], np.int64(new_rows[i]))
        return
    # In an empty list, a row's place is the number of nearer ones, or the next that ties left free.
    count_less(new, ranks, count)
    for i in range(count):
        # A row that is not kept goes to the last spare entry, which saves an unpredictable branch.
        slot = np.uintp(wanted - 1 - ranks[i] if ranks[i] < wanted else spare)
        while squares[slot] == new[i] and slot != spare:
            slot = np.uintp(np.intp(slot) - 1 if slot else spare)
        squares[slot], rows[slot] = new[i], new_rows[i]
    squares[spare], rows[spare] = -1.0, 0


@compiled
def _sink(squares: ndarray, rows: ndarray, size: int, square: float, row: int) -> None:
    """Replace the top of a max-heap."""
    slot = 0
    while 2 * slot + 1 < size:
        left = 2 * slot + 1
        child = left + (squares[min(left + 1, size - 1)] > squares[left])
        if squares[child] <= square:
            break
        squares[slot], rows[slot] = squares[child], rows[child]
        slot = child
    squares[slot], rows[slot] = square, row


@compiled
def drain(squares: ndarray, rows: ndarray, ascending: ndarray, indices: ndarray) -> None:
    """Take a heap's entries out, in order."""
    rolled()
    wanted, is_binary = len(ascending), rows[-1] == BINARY
    for last in range(wanted - 1, -1, -1):
        top = 0 if is_binary else wanted - 1 - last
        ascending[last], indices[last] = squares[top], rows[top]
        if is_binary:
            _sink(squares, rows, last, squares[last], rows[last])


@compiled
def unload(squares: ndarray, rows: ndarray, distances: ndarray, indices: ndarray) -> None:
    """Turn a heap of squares into ascending distances."""
    drain(squares, rows, distances, indices)
    for i in range(len(distances)):
        distances[i] = min(math.sqrt(distances[i]), FAR)
