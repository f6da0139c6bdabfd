"""A query's nearest rows so far: a max-heap of squared distances, with SLOTS spare entries."""

import math

import numpy as np
from numpy import ndarray

from ..._runtime.compiling import compiled, inlined
from ..._runtime.llvm import rolled
from .simd import SLOTS, count_less, shift_in

FAR = 2.0**332  # The distance of padding: finite, so that it makes no NaN in a gradient.
_EMPTY = FAR**2
SHORT_LIST = 512  # Up to this length a sorted list is a faster heap than a binary one.


@compiled
def clear(squares: ndarray, rows: ndarray, radius: float) -> None:
    """Fill it with padding at this distance, so that only nearer rows can enter."""
    rolled()
    for slot in range(len(squares)):
        squares[slot], rows[slot] = radius * radius if slot < len(squares) - SLOTS else -1.0, 0


@inlined
def offer(squares: ndarray, rows: ndarray, square: float, row: int) -> None:
    """Keep this row in place of the farthest, if it is nearer."""
    wanted = len(squares) - SLOTS
    if square >= squares[0]:
        return
    if wanted <= SHORT_LIST:
        shift_in(squares, rows, wanted, square, row)
    else:
        _sink(squares, rows, wanted, square, row)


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
    squares[spare] = -1.0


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
    wanted = len(ascending)
    for last in range(wanted - 1, -1, -1):
        top = wanted - 1 - last if wanted <= SHORT_LIST else 0
        ascending[last], indices[last] = squares[top], rows[top]
        if wanted > SHORT_LIST:
            _sink(squares, rows, last, squares[last], rows[last])


@compiled
def unload(squares: ndarray, rows: ndarray, distances: ndarray, indices: ndarray) -> None:
    """Turn a heap of squares into ascending distances."""
    drain(squares, rows, distances, indices)
    for i in range(len(distances)):
        distances[i] = min(math.sqrt(distances[i]), FAR)
