"""Find a row's position by its id, as rows come and go."""

import bisect
from collections.abc import Iterable


class Positions:
    """Each id keeps the serial number that it came with, so no entry changes as others leave."""

    def __init__(self, ids: list[int]) -> None:
        self._serials = {id_: serial for serial, id_ in enumerate(ids)}
        self._evicted = 0  # The number of rows that left as the oldest.
        self._removed: list[int] = []  # The serials of the others that left, ascending.

    def __contains__(self, id_: int) -> bool:
        return id_ in self._serials

    def __getitem__(self, id_: int) -> int:
        serial = self._serials[id_]
        return serial - self._evicted - bisect.bisect(self._removed, serial)

    @property
    def is_lean(self) -> bool:
        """Whether it still holds less about the rows that left than about the others."""
        return len(self._removed) <= len(self._serials)

    def extend(self, ids: list[int]) -> None:
        first = self._evicted + len(self._removed) + len(self._serials)
        self._serials.update(zip(ids, range(first, first + len(ids)), strict=True))

    def evict(self, oldest: list[int]) -> None:
        for id_ in oldest:
            del self._serials[id_]
        self._evicted += len(oldest)

    def remove(self, ids: Iterable[int]) -> None:
        self._removed = sorted(self._removed + [self._serials.pop(id_) for id_ in set(ids)])
