"""The least of distances that are already there: precomputed ones, or a callable's."""

from collections.abc import Iterable

import numpy as np
from numpy import ndarray

from ..._runtime.compiling import kernel
from ..._runtime.kernels import launch
from . import heap
from .scan import scattering_stride
from .simd import SLOTS, lowest_bit

RUN = 64  # Distances that are compared at once, with a bit for each.


def least_of(blocks: Iterable[ndarray], queries: int, wanted: int) -> tuple[ndarray, ndarray]:
    """Unsorted, with their rows, from (Q, n) blocks. They are clipped to lie from 0 to FAR."""
    shape, first = (queries, wanted + SLOTS), 0
    kept, rows = np.empty(shape), np.empty(shape, np.int64)
    for block in blocks:
        launch(_offer_block, queries, block, first, kept, rows, work=block.size // 4)
        first += block.shape[1]
    return kept[:, :wanted].clip(max=heap.FAR), rows[:, :wanted]


@kernel
def _offer_block(
    start: int, stop: int, block: ndarray, first: int, kept: ndarray, rows: ndarray
) -> None:
    runs = -(-block.shape[1] // RUN)
    stride = scattering_stride(runs)
    for q in range(start, stop):
        own, own_rows = kept[q], rows[q]
        if not first:
            heap.clear(own, own_rows, heap.FAR)
        for visit in range(runs):
            left = visit * stride % runs * RUN
            run, worst, bits = block[q, left : left + RUN], own[0], 0
            for i in range(len(run)):
                bits |= int(run[i] < worst) << i
            while bits:
                i = lowest_bit(bits)
                bits &= bits - 1
                heap.offer(own, own_rows, max(run[i], 0.0), first + left + i)
