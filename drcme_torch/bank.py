"""The memory bank: rows, and nothing else."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import checks, ranks
from .encoding import encode
from .options import Options, check_count
from .table import Rows, Table, check_alike

FORMAT_VERSION = 1
COLUMNS = ("keys", "targets", "ids", "groups", "weights")

Labels = Tensor | Sequence[int]


@contextlib.contextmanager
def _plain_tensors() -> Iterator[None]:
    """Rows that are written in inference mode must still serve in training."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Bank(nn.Module):
    """Keys and targets, oldest first, with optional ids, groups and weights.

    A write that fails changes nothing, and a write between a forward pass and its backward is safe.
    """

    def __init__(
        self,
        width: int,
        out_features: int | None,
        options: Options,
        capacity: int | None,
        distributed: str,
    ) -> None:
        super().__init__()
        if distributed not in ranks.MODES:
            raise ValueError(f"distributed must be one of {ranks.MODES}, got {distributed!r}")
        if capacity is not None:
            check_count("capacity", capacity)
            if distributed == "sharded":
                raise ValueError("a sharded bank takes no capacity: its rows have no common order")
        self.width, self.out_features = width, out_features
        self.num_classes, self.bounds = options.num_classes, options.bounds
        self.capacity, self.distributed = capacity, distributed
        self._table = Table({"keys": torch.empty(0, width), "targets": torch.empty(0)})

    def __len__(self) -> int:
        return len(self._table)

    @property
    def keys(self) -> Tensor:
        """(N, D). Like the other columns, this is the bank's own memory: do not write to it."""
        return self._table.rows["keys"]

    @property
    def targets(self) -> Tensor:
        """(N,) or (N, m)."""
        return self._table.rows["targets"]

    @property
    def ids(self) -> Tensor | None:
        """(N,), if the rows were given ids."""
        return self._table.rows.get("ids")

    @property
    def groups(self) -> Tensor | None:
        """(N,), if the rows were given groups."""
        return self._table.rows.get("groups")

    @property
    def weights(self) -> Tensor | None:
        """(N,), if the rows were given weights."""
        return self._table.rows.get("weights")

    @property
    def is_shard(self) -> bool:
        """Whether other ranks hold the rest of the rows."""
        return self.distributed == "sharded" and ranks.active(self.distributed)

    def extra_repr(self) -> str:
        return f"rows={len(self)}, capacity={self.capacity}"

    @_plain_tensors()
    def add(
        self,
        keys: Tensor,
        targets: Tensor,
        ids: Labels | None = None,
        *,
        groups: Labels | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """Append copies of these rows. Past the capacity, the oldest leave."""
        given = {"keys": keys, "targets": targets, "ids": ids, "groups": groups, "weights": weights}
        rows = self._new_rows(lambda: self._checked(given))
        if "ids" in rows:
            self._table.check_new(rows["ids"])
        if len(rows["keys"]):
            self._table.append(rows, self.capacity)

    @_plain_tensors()
    def fill(self, encoder: Callable[[Any], Tensor], loader: Iterable[Any]) -> None:
        """Replace the rows by the encoded batches `(x, y)`, `(x, y, ids)` or `(x, y, ids, groups)`.

        The encoder runs in `eval()`, on the layer's device, and gets its modes back.
        """

        def encoded() -> Rows:
            table = self._empty()
            for batch in encode(encoder, loader, self.keys.device):
                table.append(self._checked(batch), None)
            return ranks.own_rows_of(loader, table.rows)

        rows, table = self._new_rows(encoded), self._empty()
        if not len(rows["keys"]) and not self.is_shard:
            raise ValueError("loader gave no rows: to empty the bank, call clear()")
        if "ids" in rows:
            table.check_new(rows["ids"])
        table.append(rows, self.capacity)
        self._table = table

    def lookup(self, ids: Labels) -> Rows:
        """Copies of the rows with these ids, by column name."""
        positions = self._positions(ids)
        return {name: column[positions] for name, column in self._table.rows.items()}

    @_plain_tensors()
    def update(
        self,
        ids: Labels,
        keys: Tensor | None = None,
        targets: Tensor | None = None,
        *,
        groups: Labels | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """Give these rows new keys, targets, groups or weights. They keep their place and age."""
        given = {"keys": keys, "targets": targets, "groups": groups, "weights": weights}
        given = {name: value for name, value in given.items() if value is not None}
        changed = self._from_all_ranks(lambda: self._checked(self.lookup(ids) | given))
        rows, positions = dict(self._table.rows), self._positions(changed["ids"])
        check_alike(changed, rows)
        self._empty().check_new(changed["ids"])
        for name in changed:  # Another rank may have given other columns.
            if torch.equal(rows[name][positions], changed[name]):
                continue
            dtype = torch.promote_types(rows[name].dtype, changed[name].dtype)
            rows[name] = rows[name].to(dtype).index_put((positions,), changed[name].to(dtype))
        self._table = Table(rows)

    @_plain_tensors()
    def remove(self, ids: Labels) -> None:
        """Delete the rows with these ids."""
        kept = torch.ones(len(self), dtype=torch.bool, device=self.keys.device)
        kept[self._positions(self._from_all_ranks(lambda: self.lookup(ids))["ids"])] = False
        self._table = Table({name: column[kept] for name, column in self._table.rows.items()})

    def clear(self) -> None:
        """Delete every row."""
        self._table = self._empty()

    def check_widths(self, name: str, vectors: Tensor | None, targets: Tensor) -> None:
        """Raise a `ValueError` unless vectors and their targets have the layer's widths."""
        checks.check_tensor("targets", targets)
        row_dims = 1
        if vectors is not None:
            checks.check_width(name, vectors, self.width)
            row_dims = vectors.ndim - 1
            if targets.shape[:row_dims] != vectors.shape[:-1]:
                raise ValueError(
                    f"targets must have one entry for each row of the {name} "
                    f"{tuple(vectors.shape)}, got shape {tuple(targets.shape)}"
                )
        outputs = self.out_features or 1
        shapes = [()] if self.num_classes else [(), (1,)] if outputs == 1 else [(outputs,)]
        if targets.shape[row_dims:] not in shapes:
            wanted = " or ".join(f"(N, {shape[0]})" if shape else "(N,)" for shape in shapes)
            raise ValueError(
                f"targets must have shape {wanted} for out_features={self.out_features} and "
                f"num_classes={self.num_classes}, got {tuple(targets.shape)}. Class labels "
                "need num_classes, and vectors need out_features"
            )

    def read_state(self, state: dict[str, Any], prefix: str) -> Rows | None:
        """The checked rows of a checkpoint, or None if it holds no bank."""
        if prefix + "format_version" not in state:
            return None
        version = int(state[prefix + "format_version"])
        if version != FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint's bank has format version {version}, but this release reads "
                f"version {FORMAT_VERSION}: upgrade drcme-torch"
            )
        if missing := [name for name in COLUMNS if prefix + name not in state]:
            raise ValueError(f"the checkpoint's bank lacks its {' and '.join(missing)}")
        keys = state[prefix + "keys"]
        checks.check_width("the checkpoint's keys", keys, self.width)
        if self.capacity is not None and len(keys) > self.capacity:
            raise ValueError(
                f"the checkpoint's bank has {len(keys)} rows, more than capacity={self.capacity}"
            )
        if not len(keys):
            return self._empty().rows
        rows = {name: state[prefix + name] for name in COLUMNS if len(state[prefix + name])}
        return self._checked(ranks.own_share(rows) if self.is_shard else rows)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        rows = ranks.joined(self._table.rows) if self.is_shard else self._table.copied()
        destination[prefix + "format_version"] = torch.tensor(FORMAT_VERSION)
        destination.update({prefix + name: rows.get(name, torch.empty(0)) for name in COLUMNS})

    @_plain_tensors()
    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *_: Any
    ) -> None:
        rows = self.read_state(state, prefix)
        if rows is None:
            missing.append(prefix + "format_version")
        else:
            self._table = Table(Table(rows).copied())

    @_plain_tensors()
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The rows are not buffers, which DistributedDataParallel would broadcast at every step.
        def moved(column: Tensor) -> Tensor:
            probe = fn(column.new_empty(0))
            lossy = not column.is_floating_point() or probe.dtype.itemsize < 4
            return column.to(probe.device, column.dtype if lossy else probe.dtype)

        self._table = Table({name: moved(column) for name, column in self._table.rows.items()})
        return self

    def _empty(self) -> Table:
        return Table(
            {"keys": self.keys.new_empty(0, self.width), "targets": self.keys.new_empty(0)}
        )

    def _new_rows(self, make: Callable[[], Rows]) -> Rows:
        """The rows to add here: every rank's for a replicated bank, and its own for a shard."""
        if not self.is_shard:
            return self._from_all_ranks(make)
        rows = ranks.made_everywhere(make)
        if not ranks.given_alike(rows):
            return rows
        order = rows["ids"].argsort() if "ids" in rows else slice(None)
        return ranks.own_share({name: column[order] for name, column in rows.items()})

    def _from_all_ranks(self, make: Callable[[], Rows]) -> Rows:
        """Where the bank is replicated, the rows of every rank; else this rank's."""
        if self.is_shard or not ranks.active(self.distributed):
            return make()
        rows = ranks.made_everywhere(make)
        if ranks.given_alike(rows) and ranks.rank() > 0:
            rows = self._empty().rows
        return {name: column.to(self.keys.device) for name, column in ranks.joined(rows).items()}

    def _checked(self, given: dict[str, Any]) -> Rows:
        """Rows as they are stored: checked, detached, and on the bank's device."""
        keys, targets, device = given["keys"], given["targets"], self.keys.device
        checks.check_tensor("keys", keys)
        self.check_widths("keys", keys, targets)
        if keys.ndim != 2:
            raise ValueError(f"keys must have shape (N, {self.width}), got {tuple(keys.shape)}")
        checks.check_finite("keys", keys)
        checks.check_targets(targets, self.num_classes, self.bounds)
        targets = checks.widened(targets) if targets.is_floating_point() else targets.long()
        rows = {"keys": checks.widened(keys), "targets": targets}
        for name in ("ids", "groups"):
            if given.get(name) is not None:
                rows[name] = checks.as_labels(name, given[name], (len(keys),), device)
        if (weights := given.get("weights")) is not None:
            checks.check_tensor("weights", weights)
            if weights.shape != (len(keys),):
                raise ValueError(
                    f"weights must have shape {(len(keys),)}, got {tuple(weights.shape)}"
                )
            checks.check_nonnegative("weights", weights)
            rows["weights"] = checks.widened(weights)
        return {name: column.detach().to(device).contiguous() for name, column in rows.items()}

    def _positions(self, ids: Labels) -> Tensor:
        if self.ids is None:
            raise ValueError("the bank has no ids: pass ids to add, or have the loader yield them")
        return self._table.positions(checks.as_labels("ids", ids, None, self.ids.device).flatten())
