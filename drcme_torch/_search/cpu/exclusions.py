"""The rows that a query's search on the CPU must leave out."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..._runtime.compiling import inlined
from .heap import FAR


class Exclusions(NamedTuple):
    """What a query may not use; empty where nothing is excluded."""

    mask: ndarray = np.empty((0, 0), np.bool_)
    key_tags: ndarray = np.empty(0, np.int64)
    query_tags: ndarray = np.empty(0, np.int64)
    radii: ndarray = np.empty(0)  # Only nearer rows are found, and the padding is at this distance.

    def of(self, queries: ndarray) -> Exclusions:
        """For these of the queries. A mask of one row is shared by all."""
        mask, key_tags, *own = self
        query_tags, radii = (each[queries] if len(each) else each for each in own)
        return Exclusions(mask[queries] if len(mask) > 1 else mask, key_tags, query_tags, radii)


NO_EXCLUSIONS = Exclusions()


@inlined
def hides_rows(exclusions: Exclusions) -> bool:
    return len(exclusions.mask) + len(exclusions.key_tags) > 0


@inlined
def allows(exclusions: Exclusions, q: int, row: int) -> bool:
    mask, key_tags, query_tags, _ = exclusions
    is_allowed = True
    if len(mask):  # It covers one support, and rows count through all of them.
        rows = mask.shape[1]
        is_allowed = mask[min(q, len(mask) - 1), row if row < rows else row % rows]
    return is_allowed & (not len(key_tags) or key_tags[row] != query_tags[q])


@inlined
def radius_of(exclusions: Exclusions, q: int) -> float:
    return exclusions.radii[q] if len(exclusions.radii) else FAR
