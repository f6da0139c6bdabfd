"""Columns of rows that are added to and edited without a copy of the keys."""

import contextlib
import pickle
import threading
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._inputs.options import Options
from .._inputs.request import Support, Totals
from .._search.index import Index
from .ids import Positions
from .rows import Rows, check_alike, check_unique
from .window import Window, dtype_for_both

# The keys are packed again once the disused ones are this share of the rows.
DISUSED_SHARE = 0.25


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """Rows that are written in inference mode must still serve in training."""
    with torch.inference_mode(False), torch.no_grad():
        yield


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

    def was_made_with(self, parameters: list[Tensor]) -> bool | Tensor:
        """Whether these still hold the learnt values, as nearly as their dtype can."""
        holds: bool | Tensor = len(parameters) == len(self.learnt)
        for parameter, value in zip(parameters, self.learnt, strict=False):
            holds = holds & (parameter == parameter.new_full((), value)).all()
        return holds


class Snapshot:
    """One state of a table, with what is known of it. Its rows never change.

    After an edit the keys are *scattered*: row i has the key at `key_slots[i]`, and the key at j
    belongs to row `key_rows[j]`, or to none if that is -1. Otherwise they are *packed*.
    """

    def __init__(
        self, rows: Rows, key_slots: Tensor | None, index: Index, calibration: Calibration | None
    ) -> None:
        self.rows, self.key_slots, self.key_rows = rows, key_slots, None
        self.index, self.calibration = index, calibration
        self._totals = Totals(rows["targets"], rows.get("weights"))
        if key_slots is not None:
            positions = torch.arange(len(key_slots), device=key_slots.device)
            self.key_rows = key_slots.new_full((len(rows["keys"]),), -1)
            self.key_rows.scatter_(0, key_slots, positions)

    def __len__(self) -> int:
        return self.rows["targets"].shape[0]

    def taken(self, positions: Tensor) -> Rows:
        """Copies of the rows at these positions."""
        slots = positions if self.key_slots is None else self.key_slots[positions]
        return {name: c[slots if name == "keys" else positions] for name, c in self.rows.items()}

    def support(self, options: Options, **rest: Any) -> Support:
        """The rows, ready to answer from."""
        rows, has_keys = self.rows, options.distance != "precomputed"
        return Support(
            rows["keys"] if has_keys else None,
            rows["targets"],
            rows.get("weights"),
            ids=rows.get("ids"),
            key_slots=self.key_slots if has_keys else None,
            key_rows=self.key_rows if has_keys else None,
            checked=True,
            index=self.index,
            totals=self._totals,
            calibration=self.calibration,
            **rest,
        )


class Table:
    """The rows, oldest first. Writers hold the lock, and publish a new snapshot last.

    A changed key is written after the others, and a removed one stays where it was. Only the
    narrow columns are copied.
    """

    snapshot: Snapshot
    _positions: Positions | None
    _appends: int  # Since the last edit.

    def __init__(self, rows: Rows, calibration: Calibration | None = None) -> None:
        self.lock = threading.RLock()
        self._columns: dict[str, Window] = {}
        self.adopt(rows, calibration)

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.trimmed()
        return Table, (state.rows, state.calibration)

    def adopt(self, rows: Rows, calibration: Calibration | None = None) -> None:
        """Take these very tensors as the rows."""
        self._replace({name: Window.over(column) for name, column in rows.items()}, calibration)

    def assign(self, rows: Rows, calibration: Calibration | None = None) -> None:
        """Take copies of these as the rows."""
        self._replace({name: Window.of(column) for name, column in rows.items()}, calibration)

    def packed(self) -> Snapshot:
        """The snapshot, with a key for each row, in their order."""
        with self.lock, plain_tensors():
            state = self.snapshot
            if state.key_slots is not None:
                keys = Window.of(state.rows["keys"], state.key_slots)
                self._publish(self._columns | {"keys": keys}, None, state.calibration)
            return self.snapshot

    def trimmed(self) -> Snapshot:
        """The snapshot to save. A saved view carries its whole storage, with any rows that left."""
        with self.lock, plain_tensors():
            state = self.packed()
            if any(c.untyped_storage().nbytes() > c.nbytes for c in state.rows.values()):
                self.adopt({name: c.clone() for name, c in state.rows.items()}, state.calibration)
            return self.snapshot

    def positions(self, ids: Tensor) -> Tensor:
        """Where the rows with these ids are. The caller holds the lock."""
        known = self._known_ids()
        try:
            return ids.new_tensor([known[id_] for id_ in ids.tolist()])
        except KeyError as error:
            raise ValueError(f"ids must be in the bank, got {error}, which is not") from None

    def append(self, new: Rows, capacity: int | None = None) -> None:
        """Copy rows in at the end; past the capacity, the oldest leave."""
        with self.lock:
            if length := len(self.snapshot):
                check_alike(new, self.snapshot.rows)
            check_unique(new, self._known_ids() if "ids" in new else ())
            new = {name: column[-(capacity or 0) :] for name, column in new.items()}
            if not length:
                self.assign(new)
                self._known_ids()  # Now, while the rows' own cost hides it.
                return
            leaving = 0 if capacity is None else max(0, length + len(new["keys"]) - capacity)
            # Each append to scattered keys copies their slots. That may cost up to one packing.
            self._appends += 1
            if self._appends > new["keys"].shape[1] or not self._has_room_for(new["keys"]):
                self.packed()
            old, slots = self.snapshot.rows, self.snapshot.key_slots
            columns = {
                name: self._columns[name].extended(
                    column, 0 if name == "keys" and slots is not None else leaving
                )
                for name, column in new.items()
            }
            if slots is not None:
                slots = torch.cat([slots[leaving:], self._next_slots(len(new["keys"]))])
            known, self._positions = self._positions, None
            if known is not None and "ids" in new:
                known.evict(old["ids"][:leaving].tolist())
                known.extend(new["ids"].tolist())
            self._publish(columns, slots)
            self._positions = known

    def update(self, changed: Rows) -> None:
        """Give the rows with these ids these values."""
        with self.lock:
            positions = self.positions(changed["ids"])
            old, columns = self.snapshot.taken(positions), dict(self._columns)
            slots, self._appends = self.snapshot.key_slots, 0
            for name, new in changed.items():
                dtype = dtype_for_both(old[name], new)
                if torch.equal(old[name].to(dtype), new.to(dtype)):
                    continue
                if name == "keys" and self._has_room_for(new):
                    slots = self._slots().index_put((positions,), self._next_slots(len(new)))
                    columns[name] = columns[name].extended(new)
                    continue
                picks, slots = (slots, None) if name == "keys" else (None, slots)
                dtype = dtype_for_both(columns[name].rows, new)
                columns[name] = Window.of(columns[name].rows, picks, dtype=dtype)
                columns[name].rows[positions] = new.to(dtype)
            self._publish(columns, slots)

    def remove(self, ids: Tensor) -> None:
        """Drop the rows with these ids."""
        with self.lock:
            stays = ids.new_ones(len(self.snapshot), dtype=torch.bool)
            stays[self.positions(ids)] = False
            kept, slots, self._appends = stays.nonzero()[:, 0], self.snapshot.key_slots, 0
            columns = {
                name: column if name == "keys" else Window.of(column.rows, kept)
                for name, column in self._columns.items()
            }
            known, self._positions = self._known_ids(), None
            known.remove(ids.tolist())
            self._publish(columns, kept if slots is None else slots.index_select(0, kept))
            self._positions = known if known.is_lean else None

    def _replace(self, columns: dict[str, Window], calibration: Calibration | None) -> None:
        with self.lock:
            self._positions, self._appends = None, 0
            self._publish(columns, None, calibration)

    def _publish(
        self,
        columns: dict[str, Window],
        key_slots: Tensor | None,
        calibration: Calibration | None = None,
    ) -> None:
        keys = columns["keys"]
        if key_slots is not None and keys.stop - keys.start > (1 + DISUSED_SHARE) * len(key_slots):
            keys, key_slots = Window.of(keys.rows, key_slots), None
        columns = columns | {"keys": keys}
        is_indexed = bool(self._columns) and keys.storage is self._columns["keys"].storage
        index = self.snapshot.index if is_indexed else Index(keys.storage)
        rows = {name: column.rows for name, column in columns.items()}
        self.snapshot, self._columns = Snapshot(rows, key_slots, index, calibration), columns

    def _has_room_for(self, keys: Tensor) -> bool:
        return self._columns["keys"].has_room_for(keys)

    def _slots(self) -> Tensor:
        state = self.snapshot
        if state.key_slots is not None:
            return state.key_slots
        return torch.arange(len(state), device=state.rows["keys"].device)

    def _next_slots(self, count: int) -> Tensor:
        keys = self.snapshot.rows["keys"]
        return torch.arange(len(keys), len(keys) + count, device=keys.device)

    def _known_ids(self) -> Positions:
        if self._positions is None:
            rows = self.snapshot.rows
            self._positions = Positions(rows["ids"].tolist() if "ids" in rows else [])
        return self._positions


# By value. Torch would move the rows to shared memory, and free what a kernel may be reading.
ForkingPickler.register(Table, lambda table: (pickle.loads, (pickle.dumps(table),)))
