"""Theorem 2.3: the weights between lo and hi that make a weighted mean largest."""

from numpy import ndarray
from torch import Tensor

from .._runtime.compiling import compiled, kernel
from .._runtime.elementwise import Value, where
from .._runtime.kernels import launch
from .._runtime.lanes import any_of, load
from .._runtime.teams import extremes, meet, own, summed

ROUNDING = 4e-15


def largest_mean(values: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """max of sum(a * values) / sum(a) over lo <= a <= hi, along dimension 1."""
    weights = hi.where(admitted(values, lo, hi), lo)
    return (weights * values).sum(1) / weights.sum(1)


def admitted(values: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """The rows that take their upper weight in the largest mean."""
    return values.detach() >= thresholds_and_means(values, lo, hi)[0, :, None]


def thresholds_and_means(values: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """(2, Q): the least admitted value and the largest mean, with no gradient."""
    arrays = [tensor.contiguous() for tensor in (values, lo, hi)]
    results = values.new_empty(2, len(values))
    launch(_admit_each, len(values), *arrays, results, work=4 * values.numel())
    return results


@compiled
def rows_in_reach(hi: ndarray) -> int:
    count = len(hi)
    while count > 1 and hi[count - 1] == 0:
        count -= 1
    return count


@compiled
def most_in_reach(his: ndarray) -> int:
    count = 1
    for lane in range(len(his)):
        count = max(count, rows_in_reach(his[lane]))
    return count


@compiled
def load_weights(los: ndarray, his: ndarray, lo: ndarray, hi: ndarray) -> int:
    """Fill lo and hi from a group's (G, M) weights; the most rows that any query has in reach."""
    count = most_in_reach(his)
    load(los, count, lo)
    load(his, count, hi)
    return count


@compiled
def load_values(given: ndarray, hi: ndarray, count: int, values: ndarray) -> None:
    """Fill `values` from a group's (G, M). A row out of reach copies the first, and so is inert."""
    load(given, count, values)
    first = values[0]
    for i in own(count):
        values[i] = where(hi[i] > 0, values[i], first)
    meet()


@compiled
def admit(values: ndarray, lo: ndarray, hi: ndarray, count: int) -> tuple[Value, Value, Value]:
    """The least admitted value, the largest mean, and the total weight that gives it.

    Admitting the rows above the current mean raises the mean, so a few passes replace a sort.
    """
    meet()
    largest = threshold = values[0]
    for i in own(count):
        largest, threshold = max(largest, values[i]), min(threshold, values[i])
    threshold, largest = extremes((threshold, largest))
    least_admitted = best = best_mass = threshold
    rising = threshold <= largest
    for step in range(count + 2):  # Each pass but the last two drops a row.
        total = mass = 0.0
        for i in own(count):
            weight = where(values[i] >= threshold, hi[i], lo[i])
            total += weight * values[i]
            mass += weight
        total, mass = summed((total, mass))
        mean = total / mass
        if step:
            rising &= mean >= best - ROUNDING * abs(mean)
        least_admitted = where(rising, threshold, least_admitted)
        best, best_mass = where(rising, mean, best), where(rising, mass, best_mass)
        # A very heavy row holds the mean at its own value, so try without the rows that are there.
        level = min(mean + ROUNDING * abs(mean), largest)
        rising &= level > threshold
        if not any_of(rising):
            break
        threshold = where(rising, level, threshold)
    return least_admitted, best, best_mass


@kernel
def _admit_each(
    start: int, stop: int, values: ndarray, lo: ndarray, hi: ndarray, results: ndarray
) -> None:
    for q in range(start, stop):
        results[0, q], results[1, q], _ = admit(values[q], lo[q], hi[q], rows_in_reach(hi[q]))
