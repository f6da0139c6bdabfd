"""A bank's short codes: when they are made, and which searches read them first."""

import math

import numpy as np
from numpy import ndarray
from torch import Tensor

from ..._inputs.options import Options
from .axes import Balance, may_gain, shorter_frame
from .codes import Codes
from .scan import Exclusions
from .sift import sift

TRIAL_ROWS = 20_000  # To choose the axes costs as much as to give this many rows their short codes.
# They rest while they have given up more than this share of about so many recent queries. Each
# search that they sit out leaves this much of that share.
MOST_GIVEN_UP, RECENT, REMEMBERED = 1 / 3, 16, 0.98


class ShortCodes:
    """They are tried once the searches without them have cost as much as making them would."""

    def __init__(self, storage: Tensor, whole: Codes) -> None:
        self._storage, self._whole = storage, whole
        self._codes: Codes | None = None
        self._balance: Balance | None = None
        self._queries, self._given_up = 0, 0.0

    def serve(self, keys: Tensor, first: int, wanted: int, options: Options, queries: int) -> bool:
        """Whether they would gain on this search. If so, they are brought up to date."""
        rows, width = keys.shape
        if self._balance is None and may_gain(rows, width, wanted, queries):
            self._queries += max(queries, 3)
            if self._queries * rows >= width * (rows + TRIAL_ROWS):
                frame, self._balance = shorter_frame(keys, first, wanted, options, self._whole)
                if self._balance.gain(rows, wanted, 1) > 0:
                    self._codes = Codes(self._storage, first, self._whole.metric, frame)
        if self._codes is None or self._balance is None or first < self._codes.first:
            return False
        if self._given_up > MOST_GIVEN_UP:
            self._given_up *= REMEMBERED
            return False
        if gains := self._balance.gain(rows, wanted, queries) > 0:
            self._codes.cover(self._storage, first + rows)
        return gains

    def search(
        self, points: ndarray, keys: ndarray, first: int, wanted: int, exclusions: Exclusions
    ) -> tuple[ndarray, ndarray]:
        """As `sift`. The whole codes serve the queries that the short ones give up."""
        assert self._codes is not None
        distances, indices, measured = sift(points, keys, first, wanted, exclusions, self._codes)
        share = 0.0
        if math.inf in measured.flat:
            left = np.flatnonzero(np.isinf(measured).any(1))
            found = sift(points[left], keys, first, wanted, exclusions.of(left), self._whole)
            distances[left], indices[left], share = *found[:2], len(left) / len(points)
        self._given_up += (share - self._given_up) * min(1, len(points) / RECENT)
        return distances, indices
