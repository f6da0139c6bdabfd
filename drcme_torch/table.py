"""Columns of rows that grow in amortised constant time, and are found by id."""

from typing import Any

import torch
from torch import Tensor

GROWTH = 1.5

Rows = dict[str, Tensor]


class Table:
    """A window of rows, oldest first, that slides along its storage.

    A row is never overwritten, so what a forward pass has read is still there for its backward.
    """

    def __init__(self, rows: Rows) -> None:
        self.rows = self._storage = rows
        self._start = 0
        # Maps an id to its position plus `_departed`, so that no entry changes as rows leave.
        self._slots: dict[int, int] | None = None
        self._departed = 0

    def __len__(self) -> int:
        return len(self.rows["keys"])

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.copied(),)

    def copied(self) -> Rows:
        """The rows alone: a saved view would carry its whole storage, and the rows that left."""
        return {name: column.clone() for name, column in self.rows.items()}

    def append(self, new: Rows, capacity: int | None) -> None:
        """Copy rows in at the end; past the capacity, the oldest leave."""
        if len(self):
            check_alike(new, self.rows)
        if capacity is not None:
            new = {name: column[-capacity:] for name, column in new.items()}
        old = self.rows if len(self) else {name: column[:0] for name, column in new.items()}
        count = len(new["keys"])
        leaving = 0 if capacity is None else max(0, len(self) + count - capacity)
        kept, storage, start = len(self) - leaving, self._storage, self._start + leaving
        dtypes = {name: torch.promote_types(old[name].dtype, new[name].dtype) for name in new}
        fits = len(self) > 0 and start + kept + count <= len(storage["keys"])
        if not fits or any(old[name].dtype != dtypes[name] for name in new):
            size, storage, start = max(kept + count, int(GROWTH * kept)), {}, 0
            for name, column in old.items():
                storage[name] = column.new_empty((size, *column.shape[1:]), dtype=dtypes[name])
                storage[name][:kept] = column[leaving:]
        for name, column in new.items():
            # Through `.data`, or autograd would think that the rows it has saved were changed.
            storage[name].data[start + kept : start + kept + count] = column

        slots, self._slots = self._slots, None
        if slots is not None and "ids" in new:
            for id_ in old["ids"][:leaving].tolist():
                del slots[id_]
            first = self._departed + len(self)
            slots.update((id_, slot) for slot, id_ in enumerate(new["ids"].tolist(), first))
        rows = {name: column[start : start + kept + count] for name, column in storage.items()}
        self.rows, self._storage, self._start = rows, storage, start
        self._slots, self._departed = slots, self._departed + leaving

    def positions(self, ids: Tensor) -> Tensor:
        """Where the rows with these ids are."""
        slots = self._id_slots()
        try:
            return ids.new_tensor([slots[id_] - self._departed for id_ in ids.tolist()])
        except KeyError as error:
            raise ValueError(f"ids must be in the bank, got {error}, which is not") from None

    def check_new(self, ids: Tensor) -> None:
        """Require ids that differ from each other and from the table's."""
        slots, seen = self._id_slots(), set()
        for row, id_ in enumerate(ids.tolist()):
            if id_ in slots or id_ in seen:
                raise ValueError(
                    f"ids must be unique, got {id_} again in row {row}: use update to change a "
                    "row, and groups for rows that belong together"
                )
            seen.add(id_)

    def _id_slots(self) -> dict[int, int]:
        if self._slots is None:
            ids = self.rows["ids"].tolist() if "ids" in self.rows else []
            self._slots = {id_: slot for slot, id_ in enumerate(ids, self._departed)}
        return self._slots


def check_alike(new: Rows, old: Rows) -> None:
    """Require the same columns, with the same shapes."""
    for name in sorted(new.keys() ^ old.keys()):
        have = "have" if name in old else "have no"
        raise ValueError(f"the bank's rows {have} {name}: give {name} for all rows or for none")
    if new["targets"].shape[1:] != old["targets"].shape[1:]:
        raise ValueError(
            f"targets must be shaped like the bank's {tuple(old['targets'].shape)}, got "
            f"{tuple(new['targets'].shape)}"
        )
