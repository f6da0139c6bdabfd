"""The least of distances that are already there: precomputed ones, or a callable's."""

import numpy as np
from numpy import ndarray

from ..._runtime.compiling import kernel
from ..._runtime.kernels import launch
from . import heap
from .scan import scattering_stride
from .simd import SLOTS, lowest_bit

RUN = 64  # Columns that are compared at once, with a bit for each.


def least_of(distances: ndarray, wanted: int) -> tuple[ndarray, ndarray]:
    """As an unsorted `topk`, but none is below 0, and what is beyond FAR may be in column 0."""
    shape = len(distances), wanted + SLOTS
    kept, columns = np.empty(shape), np.empty(shape, np.int64)
    launch(_least_of, len(distances), distances, kept, columns, work=distances.size // 4)
    return kept[:, :wanted], columns[:, :wanted]


@kernel
def _least_of(start: int, stop: int, distances: ndarray, kept: ndarray, columns: ndarray) -> None:
    runs = -(-distances.shape[1] // RUN)
    stride = scattering_stride(runs)
    for q in range(start, stop):
        own, own_columns = kept[q], columns[q]
        heap.clear(own, own_columns)
        for visit in range(runs):
            first = visit * stride % runs * RUN
            run, worst, bits = distances[q, first : first + RUN], own[0], 0
            for i in range(len(run)):
                bits |= int(run[i] < worst) << i
            while bits:
                i = lowest_bit(bits)
                bits &= bits - 1
                heap.offer(own, own_columns, max(run[i], 0.0), first + i)
