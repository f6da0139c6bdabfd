"""Theorem 2.3: the weights between lo and hi that make a weighted mean largest."""

from numpy import ndarray
from torch import Tensor

from ..kernels import compiled, launch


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
    top, threshold = values[0], values[0]
    for i in range(count):
        top, threshold = max(top, values[i]), min(threshold, values[i])
    for _ in range(count + 2):  # Each pass but the last two drops a row.
        total = mass = 0.0
        for i in range(count):
            low, high = lo[i], hi[i]
            weight = high if values[i] >= threshold else low
            total += weight * values[i]
            mass += weight
        level = min(total / mass, top)
        if not level > threshold:
            break
        threshold = level
    return threshold, total / mass, mass


@compiled
def _thresholds(
    start: int, stop: int, values: ndarray, lo: ndarray, hi: ndarray, thresholds: ndarray
) -> None:
    for q in range(start, stop):
        thresholds[q] = admit(values[q], lo[q], hi[q], rows_in_reach(hi[q]))[0]
