"""The least of distances that are already there: precomputed ones, or a callable's."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy import ndarray

from ..._runtime.compiling import compiled_with_nan, kernel_with_nan
from ..._runtime.kernels import launch
from . import heap
from .scan import scattering_stride
from .simd import SLOTS, lowest_bit

RUN = 64  # Distances that are compared at once, with a bit for each.


def least_of(
    blocks: Iterable[ndarray], shape: Sequence[int], wanted: int, floor: float = 0.0
) -> tuple[ndarray, ndarray, bool]:
    """From the (Q, n) blocks of a matrix of this shape: each query's least, sorted, and their rows.

    They are clipped to lie from 0 to FAR. Also whether all were finite, and at least `floor`.
    """
    (queries, count), first = shape, 0
    heaps = np.empty((queries, wanted + SLOTS)), np.empty((queries, wanted + SLOTS), np.int64)
    least, rows = np.empty((queries, wanted)), np.empty((queries, wanted), np.int64)
    faults = np.zeros(queries, np.int64)
    for block in blocks:
        arguments = block, first, count, floor, *heaps, least, rows, faults
        launch(_offer_block, queries, *arguments, work=block.size // 4 + queries * wanted * 20)
        first += block.shape[1]
    return least, rows, not len(faults.nonzero()[0])


@kernel_with_nan
def _offer_block(
    start: int,
    stop: int,
    block: ndarray,
    first: int,
    count: int,
    floor: float,
    kept: ndarray,
    kept_rows: ndarray,
    least: ndarray,
    rows: ndarray,
    faults: ndarray,
) -> None:
    runs = -(-block.shape[1] // RUN)
    stride = scattering_stride(runs)
    for q in range(start, stop):
        own, own_rows = kept[q], kept_rows[q]
        faults[q] += _count_faults(block[q], floor)  # In order, so that it fetches ahead.
        if not first:
            heap.clear(own, own_rows, math.sqrt(heap.FAR))
        for visit in range(runs):
            left = visit * stride % runs * RUN
            run, worst, bits = block[q, left : left + RUN], own[0], 0
            for i in range(len(run)):
                bits |= int(run[i] < worst) << i
            while bits:
                i = lowest_bit(bits)
                bits &= bits - 1
                heap.offer(own, own_rows, max(run[i], 0.0), first + left + i)
        if first + block.shape[1] == count:
            heap.drain(own, own_rows, least[q], rows[q])


@compiled_with_nan
def _count_faults(distances: ndarray, floor: float) -> int:
    faults = 0
    for i in range(len(distances)):
        faults += not floor <= distances[i] < math.inf
    return faults
