"""Keys rounded to 8 bits, each with the length of its rounding error.

The distance between two rounded vectors is off by at most the sum of those lengths. So a quarter
of the bank's bytes gives a lower and an upper bound on every distance.
"""

import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..._runtime.compiling import compiled, kernel
from ..._runtime.kernels import launch
from ..distances import unit_length
from .packing import COSINE, inverse_length
from .simd_codes import ERROR, GROUP, SCALE, SQUARE, TILE

MAX_WIDTH = 2**15  # The sum of the byte products then fits 32 bits, and its offset a float32.
SAMPLE = 64
# In units of the typical key. A vector beyond the first has no code, and so no bounds.
LARGEST, UNBOUNDED = 1e15, 1e30


class Codes:
    """The codes of a storage of keys, which grows at its end. They follow it on demand."""

    def __init__(self, storage: Tensor, first: int, stop: int, metric: int) -> None:
        tiles, width = -(-len(storage) // TILE), storage.shape[1]
        self.metric, self.first, self.stop = metric, first, first
        shape = tiles, -(-width // GROUP), TILE, GROUP
        # Torch aligns its memory to the vectors' size.
        self.codes = torch.zeros(shape, dtype=torch.uint8, device="cpu").numpy()
        self.fields = torch.zeros(tiles, 3, TILE, dtype=torch.float32, device="cpu").numpy()
        # Medians, so that a far row moves neither the centre nor the unit.
        some = storage[first : stop : max(1, (stop - first) // SAMPLE)].double()
        sample, middle = (unit_length(some) if metric == COSINE else some).numpy(), len(some) // 2
        self.centre = np.sort(sample, 0)[middle]
        self.unit = float(np.sort(np.abs(sample - self.centre).max(1))[middle]) or 1.0

    def cover(self, storage: Tensor, stop: int) -> None:
        """Encode the rows up to `stop` that have no code yet."""
        if stop > self.stop:
            arrays = (
                storage,
                self.stop,
                self.metric,
                self.centre,
                self.unit,
                self.codes,
                self.fields,
            )
            count, row = stop - self.stop, self.codes.shape[1] * GROUP
            launch(
                _encode_keys,
                count,
                *arrays,
                work=count * row,
                scratch=lambda: np.zeros(row, np.int8),
            )
            self.stop = stop


@compiled
def encode(
    vector: ndarray, factor: float, centre: ndarray, unit: float, most: int, code: ndarray
) -> tuple[float, float, float]:
    """Round `vector * factor` to integers up to `most`. Its scale, square and error, in units."""
    largest = 0.0
    for c in range(len(vector)):
        largest = max(largest, abs(vector[c] * factor - centre[c]))
    if not unit / LARGEST < largest < unit * LARGEST:
        for c in range(len(vector)):
            code[c] = 0
        return 0.0, 0.0, UNBOUNDED if largest > unit else math.sqrt(len(vector)) / LARGEST
    step, inverse, squares, errors = largest / most, most / largest, 0.0, 0.0
    for c in range(len(vector)):
        exact = (vector[c] * factor - centre[c]) * inverse
        rounded = np.rint(exact)
        code[c] = np.int32(rounded)
        squares += rounded * rounded
        errors += (exact - rounded) * (exact - rounded)
    scale = step / unit
    # The second term covers the float32 arithmetic of a distance, and the third that of a cosine.
    error = scale * (math.sqrt(errors) + math.sqrt(squares) * 2.0**-10)
    return scale, scale * scale * squares, error + (factor != 1) * 1e-15 / unit


@kernel
def _encode_keys(
    start: int,
    stop: int,
    keys: ndarray,
    first: int,
    metric: int,
    centre: ndarray,
    unit: float,
    codes: ndarray,
    fields: ndarray,
    code: ndarray,
) -> None:
    words = code.view(np.uint32)
    for row in range(first + start, first + stop):
        tile, lane = row // TILE, row % TILE
        scale, square, error = encode(
            keys[row], inverse_length(keys[row], metric), centre, unit, 127, code
        )
        fields[tile, SCALE, lane], fields[tile, SQUARE, lane] = scale, square
        fields[tile, ERROR, lane] = error
        interleaved = codes[tile].view(np.uint32)
        for group in range(len(words)):
            # The product takes the keys' bytes unsigned, so each is raised by 128.
            interleaved[group, lane, 0] = words[group] ^ np.uint32(0x80808080)
