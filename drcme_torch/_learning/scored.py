"""The rows that a layer is judged on: held-out ones, or its own bank's, each left out in turn."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._bank.rows import Schema
from .._bank.table import Snapshot
from .._inputs import checks
from .._inputs.options import Options
from .._inputs.request import Support


class Scored(NamedTuple):
    """Queries with known targets, and the rows that answer them."""

    queries: Tensor  # (Q, D)
    targets: Tensor  # (Q,) or (Q, m); int64 classes or float64
    support: Support

    def fewest_usable(self) -> int:
        """The fewest rows that any query is answered from."""
        usable, tags = len(self.counted(self.support.targets)), self.support.key_tags
        if tags is not None and usable:
            usable -= int(self.counted(tags).unique(return_counts=True)[1].max())
        return max(1, usable)

    def counted(self, column: Tensor) -> Tensor:
        """A column of the support, without the rows of weight 0."""
        return column if self.support.weights is None else column[self.support.weights > 0]

    def chosen(self, rows: Any, max_rows: int) -> Tensor:
        """The positions that `rows` selects, or a seeded sample of the rows that have weight."""
        positions = torch.arange(len(self.queries), device=self.queries.device)
        if rows is None:
            if self.support.key_tags is not None:
                positions = self.counted(positions)
            seeded = torch.Generator().manual_seed(0)
            order = torch.randperm(len(positions), generator=seeded, device="cpu")
            return positions[order[:max_rows].sort().values]
        try:
            positions = positions[torch.as_tensor(rows, device=positions.device)]
        except IndexError as error:
            raise ValueError(f"rows must be positions, or a mask of them: {error}") from None
        if not positions.numel():
            raise ValueError("rows selects nothing: choose at least one row to score")
        return positions.flatten()

    def subset(self, rows: Tensor) -> Scored:
        return Scored(self.queries[rows], self.targets[rows], self.support.of(rows))


def scored_rows(
    call: str,
    bank: Snapshot,
    schema: Schema,
    options: Options,
    queries: Tensor | None,
    targets: Tensor | None,
) -> Scored:
    """The given rows against the bank, or without them each of its rows against the others."""
    support = bank.support(options)
    if (queries is None) != (targets is None):
        raise ValueError(f"{call} takes queries and targets together: give both, or neither")
    if queries is None or targets is None:
        if len(bank) < 2 or support.keys is None:
            raise ValueError(f"{call} needs a bank of keys with at least two rows, or queries")
        queries, targets = support.keys, support.targets
        tags = bank.rows.get("groups", torch.arange(len(bank), device=queries.device))
        if (tags == tags[0]).all():
            raise ValueError(f"{call} leaves out each row's group, but the bank has only one group")
        support = replace(support, key_tags=tags, query_tags=tags)
    else:
        checks.check_tensor("queries", queries)
        if not len(bank) or not queries.numel():
            raise ValueError(f"{call} needs rows in the bank, and at least one query")
        schema.check_widths("queries", None if support.keys is None else queries, targets)
        checks.check_targets(targets, options.num_classes, options.bounds)
        queries = queries.detach().reshape(-1, queries.shape[-1])
        targets = targets.detach().reshape(len(queries), *support.targets.shape[1:])
        targets = targets.to(queries.device)
    return Scored(queries, targets.long() if options.num_classes else targets.double(), support)
