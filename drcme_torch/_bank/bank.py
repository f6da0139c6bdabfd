"""The memory bank: rows, and nothing else."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from .._inputs import checks
from .._inputs.checks import Labels
from .._inputs.options import check_count
from .._runtime.devices import working_device
from . import processes
from .encoding import encode
from .packed import EXTRA_STATE
from .rows import Rows, Schema, check_alike, check_unique
from .stored import StoredBank, as_stored, take_bank
from .table import Snapshot, Table, plain_tensors


def _equal(new: Rows, old: Rows) -> bool:
    return new.keys() == old.keys() and all(
        column.device == old[name].device and torch.equal(column, old[name])
        for name, column in new.items()
    )


class Bank(nn.Module):
    """The rows that a `DRCMELayer` answers from, at `head.bank`. The layer builds it.

    A row is a key (an embedding) and its target, with an id, a group and a weight if you give
    them. The bank changes only when you ask. A write that fails changes nothing, and a write is
    safe from any thread, and between a forward pass and its backward pass.

    Example:
        >>> bank = DRCMELayer(2, num_classes=3).bank
        >>> bank.add(torch.randn(4, 2), torch.tensor([0, 1, 1, 2]), ids=[10, 11, 12, 13])
        >>> bank.update([11], targets=torch.tensor([0]))
        >>> bank.remove([13])
        >>> len(bank), bank.targets
        (3, tensor([0, 0, 1]))
    """

    def __init__(
        self, schema: Schema, capacity: int | None, distributed: processes.Mode, like: Tensor
    ) -> None:
        super().__init__()
        if distributed not in (modes := get_args(processes.Mode)):
            raise ValueError(f"distributed must be one of {modes}, got {distributed!r}")
        if capacity is not None:
            check_count("capacity", capacity)
            if distributed == "sharded":
                raise ValueError("a sharded bank takes no capacity: its rows have no common order")
        self.schema, self.distributed = schema, distributed
        self.capacity = self._named_capacity = capacity and int(capacity)
        # An empty tensor with the layer's device, and the least precision that keys are kept in.
        self._like = checks.widened(like)
        self._table = Table(self._no_rows())

    def __len__(self) -> int:
        return len(self._current)

    @property
    def snapshot(self) -> Snapshot:
        """The rows as they are now. No later write changes it. Edited keys are packed first."""
        state = self._current
        return state if state.key_slots is None else self._table.packed()

    @property
    def keys(self) -> Tensor:
        """(N, D), oldest first. Like the other columns, it is not a copy: do not write to it."""
        return self.snapshot.rows["keys"]

    @property
    def targets(self) -> Tensor:
        """(N,) or (N, m)."""
        return self._current.rows["targets"]

    @property
    def ids(self) -> Tensor | None:
        """(N,), if the rows were given ids."""
        return self._current.rows.get("ids")

    @property
    def groups(self) -> Tensor | None:
        """(N,), if the rows were given groups."""
        return self._current.rows.get("groups")

    @property
    def weights(self) -> Tensor | None:
        """(N,), if the rows were given weights."""
        return self._current.rows.get("weights")

    @property
    def device(self) -> torch.device:
        """The layer's device. One that was built on the meta device takes rows on the CPU."""
        return torch.device("cpu") if self._like.is_meta else self._like.device

    @property
    def is_shard(self) -> bool:
        """Whether other processes hold the rest of the rows."""
        return self.distributed == "sharded" and processes.active(self.distributed)

    def extra_repr(self) -> str:
        return f"rows={len(self)}, capacity={self.capacity}"

    @plain_tensors()
    def add(
        self,
        keys: Tensor,
        targets: Tensor,
        ids: Labels | None = None,
        *,
        groups: Labels | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """Append copies of these rows. Past the layer's `capacity`, the oldest leave.

        Give each of `ids`, `groups` and `weights` for all of the bank's rows, or for none.

        Args:
            keys: (N, D) embeddings.
            targets: (N,) classes or numbers, or (N, m) vectors.
            ids: (N,) integers that no other row has, by which to find and edit rows.
            groups: (N,) integers. Rows of a group never judge each other, in tuning for example.
            weights: (N,) numbers of at least 0. A row of weight 2 counts twice.

        Example:
            >>> head = DRCMELayer(3)
            >>> head.bank.add(torch.randn(5, 3), torch.randn(5))
            >>> len(head.bank)
            5
        """
        given = {"keys": keys, "targets": targets, "ids": ids, "groups": groups, "weights": weights}
        rows = self._new_rows(lambda: self._checked(given))
        if len(rows["keys"]):
            self._table.append(rows, self.capacity)

    @plain_tensors()
    def fill(
        self,
        encoder: Callable[[Any], Tensor],
        loader: Iterable[Any],
        *,
        unpack: Callable[[Any], Any] | None = None,
        ignore_index: int = -100,
    ) -> None:
        """Replace the rows by the encoded batches of a loader.

        Args:
            encoder: From a batch's `x` to (B, D) embeddings, or (B, T, D) for a row a token. It
                runs in `eval()`, on the layer's device, and gets its modes back.
            loader: Yields `(x, y)`, `(x, y, ids)` or `(x, y, ids, groups)`. The id of a whole
                sequence becomes the group of its tokens.
            unpack: A function from any other batch to one of those tuples.
            ignore_index: Rows with this class label are skipped.

        Example:
            >>> head, encoder = DRCMELayer(3, num_classes=2), torch.nn.Linear(8, 3)
            >>> batches = [{"pixels": torch.randn(3, 8), "label": torch.tensor([0, -100, 1])}]
            >>> head.bank.fill(encoder, batches, unpack=lambda b: (b["pixels"], b["label"]))
            >>> head.bank.targets
            tensor([0, 1])
        """

        def encoded() -> Rows:
            table = Table(self._no_rows())
            for batch in encode(encoder, processes.without_padding(loader), self.device, unpack):
                table.append(self._checked(self.schema.flattened(batch, ignore_index)))
            return table.snapshot.rows

        rows = self._new_rows(encoded)
        if not len(rows["keys"]) and not self.is_shard:
            raise ValueError("loader gave no rows: to empty the bank, call clear()")
        check_unique(rows)
        first = -(self.capacity or 0)
        rows, old = {name: column[first:] for name, column in rows.items()}, self.snapshot.rows
        if not _equal(rows, old):  # The same rows keep their index and their calibration.
            self._table.assign(rows)

    def lookup(self, ids: Labels) -> dict[str, Tensor]:
        """Copies of the rows with these `ids`, by column name.

        Example:
            >>> head = DRCMELayer(1)
            >>> head.bank.add(torch.zeros(2, 1), torch.tensor([0.5, 1.5]), ids=[7, 8])
            >>> head.bank.lookup([8])["targets"]
            tensor([1.5000])
        """
        with self._table.lock:
            return self._table.snapshot.taken(self._positions(ids))

    @plain_tensors()
    def update(
        self,
        ids: Labels,
        keys: Tensor | None = None,
        targets: Tensor | None = None,
        *,
        groups: Labels | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """Give the rows with these `ids` new `keys`, `targets`, `groups` or `weights`, as in `add`.

        They keep their place and age.

        Example:
            >>> head = DRCMELayer(1, num_classes=3)
            >>> head.bank.add(torch.zeros(2, 1), torch.tensor([0, 0]), ids=[7, 8])
            >>> head.bank.update([8], targets=torch.tensor([2]))
            >>> head.bank.targets
            tensor([0, 2])
        """
        given = {"keys": keys, "targets": targets, "groups": groups, "weights": weights}
        given = {name: value for name, value in given.items() if value is not None}
        with self._table.lock:
            changed = self._replicated(lambda: self._checked(self.lookup(ids) | given))
            check_alike(changed, self._table.snapshot.rows)
            check_unique(changed)
            self._table.update(changed)

    @plain_tensors()
    def remove(self, ids: Labels) -> None:
        """Delete the rows with these `ids`. They are in no later answer or checkpoint.

        Example:
            >>> head = DRCMELayer(1)
            >>> head.bank.add(torch.zeros(2, 1), torch.zeros(2), ids=[7, 8])
            >>> head.bank.remove([7])
            >>> head.bank.ids
            tensor([8])
        """
        with self._table.lock:
            self._table.remove(self._replicated(lambda: self.lookup(ids))["ids"])

    def clear(self) -> None:
        """Delete every row.

        Example:
            >>> head = DRCMELayer(1)
            >>> head.bank.add(torch.zeros(2, 1), torch.zeros(2))
            >>> head.bank.clear()
            >>> len(head.bank)
            0
        """
        self._table.adopt(self._no_rows())

    @property
    def _current(self) -> Snapshot:
        """The rows as they are now, with their keys packed or not."""
        if torch.compiler.is_compiling():
            self._trim_for_export()
        return self._table.snapshot

    def _trim_for_export(self) -> None:
        """An exported program must hold no row that left. Export does not trace other threads."""
        if torch.compiler.is_exporting():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self._table.trimmed).result()

    # The compiler runs it untraced. `assume_constant_result` does this, but imports the compiler.
    _trim_for_export._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def get_extra_state(self) -> Tensor:
        state = self.snapshot
        rows = self._no_rows() if state.rows["keys"].is_meta else state.rows
        rows = processes.joined(rows) if self.is_shard else rows
        classes = self.schema.num_classes is not None
        return StoredBank(rows, classes, self.capacity, state.calibration).packed()

    @plain_tensors()
    def set_extra_state(self, state: Any) -> None:
        stored = self._fitted(as_stored(state, "bank"), self.schema)
        if self._like.is_meta:
            self._like = self._like.new_empty(0, device=stored.rows["keys"].device)
        if self._named_capacity is None and self.distributed != "sharded":
            self.capacity = stored.capacity
        rows = stored.rows if len(stored.rows["keys"]) else self._no_rows()
        if self.is_shard:
            rows = processes.own_share(rows)
        self._table.assign(self._placed(rows), None if self.is_shard else stored.calibration)

    @plain_tensors()
    def _read(self, state: dict[str, Any], prefix: str, schema: Schema) -> None:
        """Check the bank's entries of `state`, and put them there ready for `set_extra_state`."""
        if (stored := take_bank(state, prefix)) is not None:
            state[prefix + EXTRA_STATE] = self._fitted(stored, schema)

    def _fitted(self, stored: StoredBank, schema: Schema) -> StoredBank:
        return stored.fitted_to(schema, self._named_capacity)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        self._read(state, prefix, self.schema)
        super()._load_from_state_dict(state, prefix, *rest)

    @plain_tensors()
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The rows are not buffers, which DistributedDataParallel would broadcast at every step.
        def place_of(column: Tensor) -> tuple[torch.device, torch.dtype]:
            probe = fn(column.new_empty(0)) if column.is_floating_point() else column
            dtype = probe.dtype if probe.dtype.itemsize >= 4 else column.dtype
            return working_device(self._like.device), dtype

        with self._table.lock:
            self._like, rows = checks.widened(fn(self._like)), self._table.snapshot.rows
            if not len(self) or rows["keys"].is_meta:  # Rows that went to the meta device are gone.
                self.clear()
            elif any(place_of(column) != (column.device, column.dtype) for column in rows.values()):
                state = self.snapshot
                rows = {name: column.to(*place_of(column)) for name, column in state.rows.items()}
                self._table.adopt(rows, state.calibration)
        return self

    def _no_rows(self) -> Rows:
        empty = self._like.new_empty(0, device=working_device(self.device))
        return {"keys": empty.view(0, self.schema.width), "targets": empty}

    def _new_rows(self, make: Callable[[], Rows]) -> Rows:
        """The rows to add here: every process's for a replicated bank, and its own for a shard."""
        if self.is_shard:
            return self._placed(processes.rows_of_shard(make))
        return self._replicated(make)

    def _replicated(self, make: Callable[[], Rows]) -> Rows:
        """Where the bank is replicated, the rows of every process; else this one's."""
        if self.is_shard or not processes.active(self.distributed):
            return make()
        return self._placed(processes.rows_of_all(make))

    def _checked(self, given: dict[str, Any]) -> Rows:
        return self._placed(self.schema.checked(given, working_device(self.device)))

    def _placed(self, rows: Rows) -> Rows:
        rows = {name: column.to(working_device(self.device)) for name, column in rows.items()}
        dtype = torch.promote_types(rows["keys"].dtype, self._like.dtype)
        return rows | {"keys": rows["keys"].to(dtype)}

    def _positions(self, ids: Labels) -> Tensor:
        if self.ids is None:
            raise ValueError("the bank has no ids: pass ids to add, or have the loader yield them")
        return self._table.positions(checks.as_labels("ids", ids, None, self.ids.device).flatten())
