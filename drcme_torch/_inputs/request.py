"""The rows as a caller gives them, and the one layout that the engine works on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .options import Options

if TYPE_CHECKING:
    from .._bank.table import Calibration
    from .._search.index import Index

Change = Callable[[Tensor], Tensor]
_PER_QUERY = ("points", "query_tags", "usable", "position", "beta")


class Totals:
    """What takes a pass over a bank's rows to know. Each is found once, when it is first needed."""

    def __init__(self, targets: Tensor, weights: Tensor | None) -> None:
        self._targets, self._weights = targets, weights

    @cached_property
    def has_weightless_rows(self) -> bool:
        return self._weights is not None and not self._weights.all()

    @cached_property
    def by_class(self) -> Tensor:
        """The weight of each class, up to the last that has a row."""
        labels = self._targets
        weights = torch.ones_like(labels) if self._weights is None else self._weights
        totals = labels.new_zeros(int(labels.max()) + 1, dtype=torch.float64)
        return totals.scatter_add_(0, labels, weights.double())


@dataclass(slots=True)  # Not frozen, which would take a tenth of a small call.
class Support:
    """The rows that queries are answered from, as the caller gave them."""

    keys: Tensor | None
    targets: Tensor
    weights: Tensor | None = None
    mask: Tensor | None = None
    # A query may not use a row whose tag (an id or a group) equals its own.
    key_tags: Tensor | None = None
    query_tags: Tensor | None = None
    ids: Tensor | None = None
    places: Tensor | None = None  # Each row's position in the whole bank, if not its own here.
    # Where an edited bank's keys are not in the rows' order: each row's key, and each key's row.
    key_slots: Tensor | None = None
    key_rows: Tensor | None = None  # -1 for a key that is no longer in use
    checked: bool = False  # The rows' values need no check.
    sharded: bool = False  # Other processes hold the rest of the rows.
    index: Index | None = None
    totals: Totals | None = None
    calibration: Calibration | None = None

    @property
    def hides_rows(self) -> bool:
        return self.mask is not None or self.query_tags is not None

    @property
    def key_dtype(self) -> torch.dtype:
        """Whose rounding cosine distances carry."""
        return torch.float64 if self.keys is None else self.keys.dtype

    def of(self, queries: Tensor) -> Support:
        """For these of a batch of (Q, D) queries, which share the rows."""
        mask, tags = self.mask, self.query_tags
        if mask is not None and mask.ndim == 2 and len(mask) > 1:
            mask = mask[queries]
        return replace(self, mask=mask, query_tags=None if tags is None else tags[queries])


class Column(NamedTuple):
    """A value for each row of S supports, (S, N, ...), and the support that each query reads."""

    values: Tensor
    owners: Tensor | None = None  # (Q,); None where there is one support

    @property
    def is_shared(self) -> bool:
        return self.owners is None

    def of_queries(self, by_support: Tensor) -> Tensor:
        """From (S, ...) to (Q, ...), or to (1, ...) where the support is shared."""
        return by_support if self.owners is None else by_support[self.owners]

    def block(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """(1 or Q, n, ...): the same rows for every query."""
        return self.of_queries(self.values[:, rows])

    def take(self, indices: Tensor) -> Tensor:
        """(Q, M, ...): each query's own rows."""
        if self.owners is not None:
            return self.values[self.owners[:, None], indices]
        flat = self.values.squeeze(0).index_select(0, indices.flatten())
        return flat.view(*indices.shape, *flat.shape[1:])


@dataclass(frozen=True)
class Request:
    """Q queries and N rows."""

    points: Tensor  # (Q, D)
    keys: Column | None  # (S, N, D); None where the points are distances
    targets: Column  # (S, N) or (S, N, m) with m > 1
    weights: Column | None  # (S, N)
    mask: Column | None  # (S, N)
    key_tags: Tensor | None  # (1, N)
    query_tags: Tensor | None  # (Q,)
    usable: int | Tensor  # (Q, 1): how many rows a query may use
    position: Tensor  # (Q,): each query's place in the call
    options: Options  # its tensors are float64, (Q, 1)
    shape: torch.Size  # the leading shape of the queries
    target_shape: torch.Size
    dtype: torch.dtype
    index: Index | None = None
    key_rows: Tensor | None = None  # As in `Support`. There are then more keys than rows.
    beta: Tensor | None = None  # (Q, ...): the predictions whose risk is asked for

    def __len__(self) -> int:
        return self.points.shape[0]

    @property
    def rows(self) -> int:
        """N."""
        return self.targets.values.shape[1]

    @property
    def key_dtype(self) -> torch.dtype:
        """The dtype whose rounding the distances carry."""
        return self.dtype if self.keys is None else self.keys.values.dtype

    def mapped(self, change: Change) -> Request:
        """The request with `change` applied to each tensor, always in the same order."""
        columns: dict[str, Any] = {
            name: column._replace(values=change(column.values)) for name, column in self._columns()
        }
        return replace(
            self,
            options=self.options.changed(_changed(vars(self.options), change)),
            **_changed(vars(self), change),
            **columns,
        )

    def select(self, queries: Tensor | slice) -> Request:
        """The request of some of the queries. No support is copied."""
        if isinstance(queries, slice) and queries.indices(len(self)) == (0, len(self), 1):
            return self

        def pick(tensor: Tensor) -> Tensor:
            return tensor[queries]

        columns: dict[str, Any] = {
            name: column._replace(owners=pick(column.owners))
            for name, column in self._columns()
            if column.owners is not None
        }
        return replace(
            self,
            options=self.options.changed(_changed(vars(self.options), pick)),
            **_changed({name: getattr(self, name) for name in _PER_QUERY}, pick),
            **columns,
        )

    def describe(self, query: int) -> str:
        """Name a query as the caller would index it."""
        position = self.position[query]
        if len(self.shape) < 2:
            return f"query {int(position)}"
        return f"query {tuple(map(int, torch.unravel_index(position, self.shape)))}"

    def _columns(self) -> list[tuple[str, Column]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Column)]


def _changed(fields: dict[str, Any], change: Change) -> dict[str, Any]:
    return {name: change(value) for name, value in fields.items() if isinstance(value, Tensor)}
