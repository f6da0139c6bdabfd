"""Keys rounded to 8 bits, each with the length of its rounding error.

The distance between two rounded vectors is off by at most the sum of those lengths. So a quarter
of the bank's bytes gives a lower and an upper bound on every distance. Short codes round only the
keys' coordinates along a few orthonormal axes. That shortens distances, so the lower bound holds.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from ..._runtime.compiling import compiled, inlined, kernel
from ..._runtime.kernels import launch
from ..._runtime.pages import zeros
from ..distances import unit_length
from .packing import COSINE, inverse_length
from .simd_bytes import KEY_RANGE
from .simd_codes import ERROR, GROUP, SCALE, SQUARE, TILE

MAX_WIDTH = 2**15  # The sum of the byte products then fits 32 bits, and its offset a float32.
SAMPLE = 64
# In units of the typical key. A vector beyond the first has no code, and so no bounds.
LARGEST, UNBOUNDED = 1e15, 1e30


class Frame(NamedTuple):
    """What a code is relative to. Only short codes have axes, and then a multiple of four."""

    centre: ndarray
    unit: float
    axes: ndarray = np.empty((0, 0), np.float32)


def frame_of(keys: Tensor, metric: int) -> Frame:
    """Medians, so that a far row moves neither the centre nor the unit."""
    some = keys[:: max(1, len(keys) // SAMPLE)].double()
    sample, middle = (unit_length(some) if metric == COSINE else some).numpy(), len(some) // 2
    centre = np.sort(sample, 0)[middle]
    return Frame(centre, float(np.sort(np.abs(sample - centre).max(1))[middle]) or 1.0)


class Codes:
    """The codes of a storage of keys, which grows at its end. They follow it on demand."""

    def __init__(self, storage: Tensor, first: int, metric: int, frame: Frame) -> None:
        self.metric, self.frame, self.first, self.stop = metric, frame, first, first
        tiles, groups = -(-len(storage) // TILE), -(-(len(frame.axes) or storage.shape[1]) // GROUP)
        self.width, shape = groups * GROUP, (tiles, groups, TILE, GROUP)
        self.codes, self.fields = zeros(shape, np.uint8), zeros((tiles, 3, TILE), np.float32)

    def cover(self, storage: Tensor, stop: int) -> None:
        """Encode the rows up to `stop` that have no code yet."""
        if stop > self.stop:
            count, width = stop - self.stop, storage.shape[1]
            launch(
                _encode_keys,
                count,
                *(storage, self.stop, self.metric, *self.frame, self.codes, self.fields),
                work=count * (width + self.frame.axes.size // 16),
                scratch=lambda: (np.zeros(self.width, np.int8), np.empty(2 * width)),
            )
            self.stop = stop


@compiled
def encode(
    vector: ndarray,
    factor: float,
    frame: Frame,
    limits: tuple[int, float],
    code: ndarray,
    spare: ndarray,
) -> tuple[float, float, float]:
    """Round `vector * factor` to integers within the limits. Its scale, square and error, in units.

    `spare` has room for twice the vector.
    """
    for c in range(len(vector)):
        spare[c] = vector[c] * factor - frame.centre[c]
    lost = (factor != 1) * 1e-15 / frame.unit  # In a cosine's arithmetic.
    return _rounded(spare, len(vector), lost, frame, limits, code)


@compiled
def _rounded(
    spare: ndarray, width: int, lost: float, frame: Frame, limits: tuple[int, float], code: ndarray
) -> tuple[float, float, float]:
    """The part that is compiled once for vectors of every dtype."""
    (_, unit, axes), (most, longest), largest = frame, limits, _largest(spare[:width])
    if not unit / LARGEST < largest < unit * LARGEST:
        for c in range(len(code)):
            code[c] = 0
        return 0.0, 0.0, UNBOUNDED if largest > unit else math.sqrt(width) / LARGEST
    if len(axes):
        lost += _project(spare[:width], unit, axes, spare[width:].view(np.float32))
        width, square = len(axes), 0.0
        for c in range(width):
            square += (spare[c] / unit) ** 2
        length = math.sqrt(square) * unit
        largest = max(_largest(spare[:width]), unit / LARGEST, length * most / longest)
    step, inverse, squares, errors = largest / most, most / largest, 0.0, 0.0
    for c in range(width):
        exact = spare[c] * inverse
        rounded = np.rint(exact)
        code[c] = np.int32(rounded)
        squares += rounded * rounded
        errors += (exact - rounded) * (exact - rounded)
    scale = step / unit
    # The second term covers the float32 arithmetic of a distance.
    error = scale * (math.sqrt(errors) + math.sqrt(squares) * 2.0**-10)
    return scale, scale * scale * squares, error + lost


@inlined
def _largest(vector: ndarray) -> float:
    """In size. Sizes are ordered as their bits are, and only a search of integers is vectorised."""
    bits, most = vector.view(np.int64), 0
    for c in range(len(bits)):
        most = max(most, bits[c] & (2**63 - 1))
    return np.int64(most).view(np.float64)


@compiled
def _project(vector: ndarray, unit: float, axes: ndarray, narrow: ndarray) -> float:
    """Put its coordinates along the axes at its start. The length of their error, in units."""
    square, inverse = 0.0, 1 / unit
    for c in range(len(vector)):
        narrow[c] = own = vector[c] * inverse
        square += own * own
    for a in range(0, len(axes), 4):  # Four sums at once keep the processor busy.
        some = axes[a : a + 4]
        first = second = third = fourth = np.float32(0)
        for c in range(len(vector)):
            first, second = first + some[0, c] * narrow[c], second + some[1, c] * narrow[c]
            third, fourth = third + some[2, c] * narrow[c], fourth + some[3, c] * narrow[c]
        for i, total in enumerate((first, second, third, fourth)):
            vector[a + i] = total * unit
    # One float32 rounding for each term of a sum, and a few for the vector and for the axes.
    return math.sqrt(square * len(axes)) * (len(vector) + 8) * 1.01 * 2.0**-24


@kernel
def _encode_keys(
    start: int,
    stop: int,
    keys: ndarray,
    first: int,
    metric: int,
    centre: ndarray,
    unit: float,
    axes: ndarray,
    codes: ndarray,
    fields: ndarray,
    space: tuple[ndarray, ndarray],
) -> None:
    frame, (code, spare) = Frame(centre, unit, axes), space
    words = code.view(np.uint32)
    for row in range(first + start, first + stop):
        tile, lane = row // TILE, row % TILE
        factor = inverse_length(keys[row], metric)
        scale, square, error = encode(keys[row], factor, frame, KEY_RANGE, code, spare)
        fields[tile, SCALE, lane], fields[tile, SQUARE, lane] = scale, square
        fields[tile, ERROR, lane] = error
        interleaved = codes[tile].view(np.uint32)
        for group in range(len(words)):
            # The product takes the keys' bytes unsigned, so each is raised by 128.
            interleaved[group, lane, 0] = words[group] ^ np.uint32(0x80808080)
