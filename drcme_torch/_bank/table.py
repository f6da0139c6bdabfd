"""Columns of rows that grow in amortised constant time, and are found by id."""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._search.index import Index
from .rows import Rows, check_alike, check_unique

GROWTH = 1.5


class Calibration(NamedTuple):
    """What `calibrate` found. It holds for one state of the rows and of the layer's settings."""

    settings: str  # The options, as JSON.
    learnt: list[float]  # The values of those that are parameters.
    power: float  # Class probabilities are raised to it,
    doubt: float  # and then have this share of a uniform guess.
    shift: list[float]  # The coefficients of a last change to the answer's log-odds.
    misfits: Tensor  # (n, m), ascending: the conformal scores.
    distances: Tensor  # (n,), ascending: for novelty.
    spread: Tensor  # (m,): the typical deviation of the bank's targets.


class Snapshot:
    """One state of a table, with what is known of it. Its rows never change."""

    def __init__(self, rows: Rows, index: Index, calibration: Calibration | None = None) -> None:
        self.rows, self.index, self.calibration = rows, index, calibration

    def __len__(self) -> int:
        return self.rows["keys"].shape[0]


class Table:
    """A window of rows, oldest first, that slides along its storage.

    A row is never overwritten, so what a forward pass has read is still there for its backward.
    Writers hold the lock, and publish a new snapshot last.
    """

    def __init__(self, rows: Rows, calibration: Calibration | None = None) -> None:
        self.lock = threading.RLock()
        self.replace(rows, calibration)

    def __reduce__(self) -> tuple[Any, ...]:
        # A saved view would carry its whole storage, with the rows that left. And a spawned process
        # receives tensors through shared memory, so they must be ones that stay alive here.
        with self.lock, torch.inference_mode(False):
            rows, calibration = self.snapshot.rows, self.snapshot.calibration
            if any(column.untyped_storage().nbytes() > column.nbytes for column in rows.values()):
                self.replace({name: column.clone() for name, column in rows.items()}, calibration)
            return Table, (self.snapshot.rows, calibration)

    def replace(self, rows: Rows, calibration: Calibration | None = None) -> None:
        """Take these tensors as the rows."""
        with self.lock:
            self._storage, self._start = rows, 0
            # Maps an id to its position plus `_departed`, so that no entry changes as rows leave.
            self._slots: dict[int, int] | None = None
            self._departed = 0
            self.snapshot = Snapshot(rows, Index(rows["keys"]), calibration)

    def update(self, changed: Rows) -> None:
        """Overwrite the rows with these ids, in copies of the columns that differ."""
        with self.lock:
            rows, storage = dict(self.snapshot.rows), dict(self._storage)
            positions, window = (
                self.positions(changed["ids"]),
                slice(self._start, self._start + len(self.snapshot)),
            )
            for name, column in changed.items():
                if not torch.equal(rows[name][positions], column):
                    dtype = torch.promote_types(rows[name].dtype, column.dtype)
                    storage[name] = column.new_empty(storage[name].shape, dtype=dtype)
                    rows[name] = storage[name][window].copy_(rows[name])
                    rows[name][positions] = column.to(dtype)
            self._publish(rows, storage)

    def append(self, new: Rows, capacity: int | None = None) -> None:
        """Copy rows in at the end; past the capacity, the oldest leave."""
        with self.lock:
            if len(self.snapshot):
                check_alike(new, self.snapshot.rows)
            check_unique(new, self._id_slots() if "ids" in new else ())
            self._append({name: c[-(capacity or 0) :] for name, c in new.items()}, capacity)

    def positions(self, ids: Tensor) -> Tensor:
        """Where the rows with these ids are. The caller holds the lock."""
        slots = self._id_slots()
        try:
            return ids.new_tensor([slots[id_] - self._departed for id_ in ids.tolist()])
        except KeyError as error:
            raise ValueError(f"ids must be in the bank, got {error}, which is not") from None

    def _append(self, new: Rows, capacity: int | None) -> None:
        length, count = len(self.snapshot), len(new["keys"])
        old = self.snapshot.rows if length else {name: column[:0] for name, column in new.items()}
        leaving = 0 if capacity is None else max(0, length + count - capacity)
        kept, storage, start = length - leaving, self._storage, self._start + leaving
        dtypes = {name: torch.promote_types(old[name].dtype, new[name].dtype) for name in new}
        fits = length > 0 and start + kept + count <= len(storage["keys"])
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
            first = self._departed + length
            slots.update((id_, slot) for slot, id_ in enumerate(new["ids"].tolist(), first))
        rows = {name: column[start : start + kept + count] for name, column in storage.items()}
        self._start, self._slots, self._departed = start, slots, self._departed + leaving
        self._publish(rows, storage)

    def _publish(self, rows: Rows, storage: Rows) -> None:
        is_indexed = storage["keys"] is self._storage["keys"]
        self._storage = storage
        self.snapshot = Snapshot(
            rows, self.snapshot.index if is_indexed else Index(storage["keys"])
        )

    def _id_slots(self) -> dict[int, int]:
        if self._slots is None:
            rows = self.snapshot.rows
            ids = rows["ids"].tolist() if "ids" in rows else []
            self._slots = {id_: slot for slot, id_ in enumerate(ids, self._departed)}
        return self._slots
