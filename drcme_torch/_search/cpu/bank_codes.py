"""A bank's codes: when short ones are made, and which searches read those first."""

import math
from collections.abc import Callable

import numpy as np
from numpy import ndarray
from torch import Tensor

from ..._inputs.options import Options
from .axes import Balance, may_gain, shorter_frame
from .codes import Codes
from .exclusions import Exclusions
from .sift import sift

TRIAL_ROWS = 20_000  # To choose the axes costs as much as to give this many rows their short codes.
# They rest while they have given up more than this share of about so many recent queries. Each
# search that they sit out leaves this much of that share.
MOST_GIVEN_UP, RECENT, REMEMBERED = 1 / 3, 16, 0.98

Search = Callable[[ndarray, ndarray, int, int, Exclusions], tuple[ndarray, ndarray]]


class BankCodes:
    """Short codes are tried once the searches without them have cost as much as making them."""

    def __init__(self, storage: Tensor, whole: Codes) -> None:
        self._storage, self.whole = storage, whole
        self._short: Codes | None = None
        self._balance: Balance | None = None
        self._queries, self._given_up = 0, 0.0

    @property
    def share_read(self) -> float:
        """The bytes that a search reads first, for each byte of the whole codes."""
        return (self._short or self.whole).width / self.whole.width

    def search_for(
        self, keys: Tensor, first: int, wanted: int, options: Options, queries: int
    ) -> Search:
        """The better way to serve this search, with its codes brought up to date."""
        self.whole.cover(self._storage, first + keys.shape[0])
        is_short = self._short_serve(keys, first, wanted, options, queries)
        return self._by_short if is_short else self._by_whole

    def _short_serve(
        self, keys: Tensor, first: int, wanted: int, options: Options, queries: int
    ) -> bool:
        rows, width = keys.shape
        if self._balance is None and may_gain(rows, width, wanted, queries):
            self._queries += max(queries, 3)
            if self._queries * rows >= width * (rows + TRIAL_ROWS):
                frame, self._balance = shorter_frame(keys, first, wanted, options, self.whole)
                if self._balance.gain(rows, wanted, 1) > 0:
                    self._short = Codes(self._storage, first, self.whole.metric, frame)
        if self._short is None or self._balance is None or first < self._short.first:
            return False
        if self._given_up > MOST_GIVEN_UP:
            self._given_up *= REMEMBERED
            return False
        if gains := self._balance.gain(rows, wanted, queries) > 0:
            self._short.cover(self._storage, first + rows)
        return gains

    def _by_whole(
        self, points: ndarray, keys: ndarray, first: int, wanted: int, exclusions: Exclusions
    ) -> tuple[ndarray, ndarray]:
        return sift(points, keys, first, wanted, exclusions, self.whole)[:2]

    def _by_short(
        self, points: ndarray, keys: ndarray, first: int, wanted: int, exclusions: Exclusions
    ) -> tuple[ndarray, ndarray]:
        """The whole codes serve the queries that the short ones give up."""
        assert self._short is not None
        distances, indices, measured = sift(points, keys, first, wanted, exclusions, self._short)
        share = 0.0
        if math.inf in measured.flat:
            left = np.flatnonzero(np.isinf(measured).any(1))
            found = self._by_whole(points[left], keys, first, wanted, exclusions.of(left))
            distances[left], indices[left], share = *found, len(left) / len(points)
        self._given_up += (share - self._given_up) * min(1, len(points) / RECENT)
        return distances, indices
