"""Theorem 2.3: the weights between lo and hi that make a weighted mean largest."""

from numpy import ndarray
from torch import Tensor

from .._runtime.compiling import compiled
from .._runtime.kernels import launch

ROUNDING = 4e-15


def largest_mean(values: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """max of sum(a * values) / sum(a) over lo <= a <= hi, along dimension 1."""
    weights = hi.where(admitted(values, lo, hi), lo)
    return (weights * values).sum(1) / weights.sum(1)


def admitted(values: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """The rows that take their upper weight in the largest mean."""
    arrays = [tensor.detach().contiguous() for tensor in (values, lo, hi)]
    thresholds = values.new_empty(len(values))
    launch(_thresholds, len(values), *arrays, thresholds, work=4 * values.numel())
    return arrays[0] >= thresholds[:, None]


@compiled
def rows_in_reach(hi: ndarray) -> int:
    count = len(hi)
    while count > 1 and hi[count - 1] == 0:
        count -= 1
    return count


@compiled
def admit(values: ndarray, lo: ndarray, hi: ndarray, count: int) -> tuple[float, float, float]:
    """The least admitted value, the largest mean, and the total weight that gives it.

    Admitting the rows above the current mean raises the mean, so a few passes replace a sort.
    """
    largest, threshold = values[0], values[0]
    for i in range(count):
        largest, threshold = max(largest, values[i]), min(threshold, values[i])
    best = threshold, threshold, 0.0
    for step in range(count + 2):  # Each pass but the last two drops a row.
        total = mass = 0.0
        for i in range(count):
            least, most = lo[i], hi[i]
            weight = most if values[i] >= threshold else least
            total += weight * values[i]
            mass += weight
        mean = total / mass
        if step and mean < best[1] - ROUNDING * abs(mean):
            break
        best = threshold, mean, mass
        # A very heavy row holds the mean at its own value, so try without the rows that are there.
        level = min(mean + ROUNDING * abs(mean), largest)
        if not level > threshold:
            break
        threshold = level
    return best


@compiled
def _thresholds(
    start: int, stop: int, values: ndarray, lo: ndarray, hi: ndarray, thresholds: ndarray
) -> None:
    for q in range(start, stop):
        thresholds[q] = admit(values[q], lo[q], hi[q], rows_in_reach(hi[q]))[0]
