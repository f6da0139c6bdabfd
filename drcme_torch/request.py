"""A call's inputs, checked and brought into one layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from . import checks
from .options import NUMBERS, Options

_MEMOS = WeakTensorKeyDictionary()


@dataclass(frozen=True)
class Support:
    """The rows that queries are answered from, as the caller gave them."""

    keys: Tensor | None
    targets: Tensor
    weights: Tensor | None = None
    mask: Tensor | None = None
    # A query may not use a row whose tag (an id or a group) equals its own.
    key_tags: Tensor | None = None
    query_tags: Tensor | None = None
    # A bank's rows were checked when they were added.
    checked: bool = False


@dataclass(frozen=True)
class Request:
    """Q queries and N rows. Each tensor leads with Q, or with 1 where the queries share it."""

    points: Tensor  # (Q, D)
    keys: Tensor | None  # (1 or Q, N, D); None where the points are distances
    targets: Tensor  # (1 or Q, N) or (1 or Q, N, m) with m > 1
    weights: Tensor | None  # (1 or Q, N)
    mask: Tensor | None  # (1 or Q, N)
    key_tags: Tensor | None  # (1, N)
    query_tags: Tensor | None  # (Q,)
    usable: int | Tensor  # (1 or Q, 1): how many rows a query may use
    position: Tensor  # (Q,): each query's place in the call
    options: Options  # its tensors are float64, (1 or Q, 1)
    shape: torch.Size  # the leading shape of the queries
    target_shape: torch.Size
    dtype: torch.dtype
    memo: dict[Any, Any] | None = None  # What searches have learnt about a bank's keys.
    # A width of soft membership that follows the data, where `options.smoothing` gives none.
    default_width: Callable[[Any], Tensor] | None = None
    beta: Tensor | None = None  # (Q, ...): the predictions whose risk is asked for

    def __len__(self) -> int:
        return len(self.points)

    @property
    def rows(self) -> int:
        """N."""
        return self.targets.shape[1]

    def tensors(self) -> list[Tensor]:
        """Its tensors and those of its options, in the order in which `mapped` visits them."""
        values = (*vars(self).values(), *vars(self.options).values())
        return [value for value in values if isinstance(value, Tensor)]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Request":
        """The request with `change` applied to each of those tensors."""

        def changed(holder: Any) -> Any:
            fields = vars(holder).items()
            return replace(holder, **{n: change(v) for n, v in fields if isinstance(v, Tensor)})

        return replace(changed(self), options=changed(self.options))

    def select(self, index: Tensor | slice) -> "Request":
        """The request of some of the queries, in their order."""
        if len(self.position[index]) == len(self):
            return self  # With one query, its shared columns would otherwise be copied.
        return self.mapped(lambda tensor: tensor[index] if len(tensor) == len(self) else tensor)

    def describe(self, query: int) -> str:
        """Name a query as the caller would index it."""
        position = self.position[query]
        if len(self.shape) < 2:
            return f"query {int(position)}"
        return f"query {tuple(map(int, torch.unravel_index(position, self.shape)))}"


def take(column: Tensor, indices: Tensor) -> Tensor:
    """The entries of a shared or per-query column at each query's `indices`."""
    if len(column) == 1:
        flat = column.squeeze(0).index_select(0, indices.flatten())
        return flat.unflatten(0, indices.shape)
    return column[torch.arange(len(column), device=column.device)[:, None], indices]


def prepare(queries: Tensor, support: Support, options: Options) -> Request:
    """Check everything, before any work."""
    request = laid_out(queries, support, options)
    check_enough_rows(request)
    return request


def laid_out(queries: Tensor, support: Support, options: Options) -> Request:
    """The request, checked in all but whether each query has enough rows."""
    options.check()
    checks.check_tensor("queries", queries)
    for name in ("keys", "targets", "weights", "mask"):
        if name == "targets" or getattr(support, name) is not None:
            checks.check_tensor(name, getattr(support, name), queries.device)
    row_shape = _row_shape(queries, support, options)
    shape, rows = queries.shape[:-1], row_shape[-1]
    target_shape = support.targets.shape[len(row_shape) :]
    options.check_outputs(math.prod(target_shape))

    mask = weights = None
    if support.mask is not None:
        if support.mask.dtype != torch.bool:
            raise ValueError(f"mask must be bool (True: may be used), got {support.mask.dtype}")
        mask = _per_row("mask", support.mask, shape, rows)
        if support.mask.shape == row_shape and not support.checked:
            support = _without_padding(support, options)
    _check_values(queries, support, options)
    if support.weights is not None:
        weights = _per_row("weights", support.weights, shape, rows)
        if not weights.all():
            mask = weights > 0 if mask is None else mask & (weights > 0)

    keys = support.keys
    if keys is not None:
        keys = _flattened("keys", checks.widened(keys), shape, 2)
    targets = _flattened("targets", support.targets, shape, 1 + len(target_shape))
    key_tags = None if support.key_tags is None else support.key_tags[None]
    query_tags = None if support.query_tags is None else support.query_tags.flatten()
    return Request(
        points=checks.widened(queries).reshape(-1, queries.shape[-1]),
        keys=keys,
        targets=targets.squeeze(2) if target_shape == (1,) else targets,
        weights=weights,
        mask=mask,
        key_tags=key_tags,
        query_tags=query_tags,
        usable=_count_usable(rows, mask, key_tags, query_tags),
        position=torch.arange(math.prod(shape), device=queries.device),
        options=_flattened_options(options, queries),
        shape=shape,
        target_shape=target_shape,
        dtype=checks.working_dtype(queries, support.keys, support.targets),
        memo=_memo(support.keys) if support.checked and support.keys is not None else None,
    )


def _memo(keys: Tensor) -> dict[Any, Any]:
    """It lives as long as the tensor, which a bank replaces whenever it changes."""
    version = 0 if keys.is_inference() else keys._version
    if _MEMOS.get(keys, (None,))[0] != version:
        _MEMOS[keys] = version, {}
    return _MEMOS[keys][1]


def check_enough_rows(request: Request) -> None:
    """Require every query to have a row, and k rows where k is given."""
    k, usable = request.options.k, request.usable
    short = usable < (1 if k is None else k)
    if short is not False and len(request) and torch.as_tensor(short).any():
        query = int(torch.as_tensor(short).flatten().nonzero()[0, 0])
        found = usable if isinstance(usable, int) else int(usable[query % len(usable)])
        need = "it needs one" if k is None else "k is larger: lower k or add rows"
        given = f" (k={k:g})" if isinstance(k, (int, float)) else ""
        raise ValueError(f"{request.describe(query)} may use {found} rows but {need}{given}")


def _row_shape(queries: Tensor, support: Support, options: Options) -> torch.Size:
    """The shape (..., N) that indexes the support's rows, once the shapes are seen to fit."""
    keys, targets = support.keys, support.targets
    if queries.ndim == 0 or queries.shape[-1] == 0:
        raise ValueError(f"queries must have shape (..., D), got {tuple(queries.shape)}")
    if (keys is None) != (options.distance == "precomputed"):
        raise ValueError("keys must be None with distance='precomputed', and only then")
    if keys is not None and (keys.ndim < 2 or keys.shape[-1] != queries.shape[-1]):
        raise ValueError(
            f"keys must have shape (N, {queries.shape[-1]}), the width of the queries, "
            f"got {tuple(keys.shape)}"
        )
    row_shape = queries.shape[-1:] if keys is None else keys.shape[:-1]
    columns = targets.ndim - len(row_shape)
    if targets.shape[: len(row_shape)] != row_shape or columns > (options.num_classes is None):
        vectors = ", or that and one more dimension" if options.num_classes is None else ""
        raise ValueError(
            f"targets must have shape {tuple(row_shape)}, one for each row of the keys{vectors}, "
            f"got {tuple(targets.shape)}"
        )
    if row_shape[-1] == 0:
        raise ValueError("keys and targets are empty: give at least one row")
    return row_shape


def _check_values(queries: Tensor, support: Support, options: Options) -> None:
    if support.keys is None:
        checks.check_nonnegative("queries (precomputed distances)", queries)
    else:
        checks.check_finite("queries", queries)
    if support.checked:
        return
    if support.keys is not None:
        checks.check_finite("keys", support.keys)
    if support.weights is not None:
        checks.check_nonnegative("weights", support.weights)
    checks.check_targets(support.targets, options.num_classes, options.bounds)


def _without_padding(support: Support, options: Options) -> Support:
    """Rows that no query may use can hold anything, such as NaN or the class -1."""
    mask, keys, targets = support.mask, support.keys, support.targets
    assert mask is not None
    low, high = options.bounds or (0, 0)
    filler = min(max(0, low), high)
    kept = mask if targets.ndim == mask.ndim else mask[..., None]
    keys = None if keys is None else keys.where(mask[..., None], 0)
    return replace(support, keys=keys, targets=targets.where(kept, filler))


def _per_row(name: str, values: Tensor, shape: torch.Size, rows: int) -> Tensor:
    if values.shape[-1:] != (rows,):
        raise ValueError(
            f"{name} must have shape (..., {rows}), an entry a row, got {tuple(values.shape)}"
        )
    return _flattened(name, values, shape, 1)


def _flattened(name: str, values: Tensor, shape: torch.Size, trailing: int) -> Tensor:
    """Give `values` one leading dimension: 1 if shared, Q if it follows the queries."""
    split = values.ndim - trailing
    leading, rest = values.shape[:split], values.shape[split:]
    if not leading:
        return values.unsqueeze(0)
    if len(leading) != len(shape) or any(
        own not in (1, size) for own, size in zip(leading, shape, strict=True)
    ):
        raise ValueError(
            f"{name} must be shared by all queries or lead with their shape {tuple(shape)}, "
            f"got shape {tuple(values.shape)}"
        )
    return values.expand((*shape, *rest)).reshape((math.prod(shape), *rest))


def _flattened_options(options: Options, queries: Tensor) -> Options:
    numbers: dict[str, Any] = {}
    for name in NUMBERS:
        value = getattr(options, name)
        if isinstance(value, Tensor):
            value = value.to(queries.device, torch.float64)
            value = value.reshape(()) if value.numel() == 1 else value
            numbers[name] = _flattened(name, value, queries.shape[:-1], 0)[:, None]
    return options.changed(numbers)


def _count_usable(
    rows: int, mask: Tensor | None, key_tags: Tensor | None, query_tags: Tensor | None
) -> int | Tensor:
    usable = rows if mask is None else mask.sum(1, keepdim=True)
    if key_tags is None or query_tags is None or not len(query_tags):
        return usable
    if mask is not None and len(mask) > 1:
        return (mask & (key_tags != query_tags[:, None])).sum(1, keepdim=True)
    tags = key_tags[0] if mask is None else key_tags[mask]
    wanted, inverse = query_tags.unique(return_inverse=True)
    slots = torch.searchsorted(wanted, tags).clamp_max(len(wanted) - 1)
    excluded = slots[wanted[slots] == tags].bincount(minlength=len(wanted))
    return usable - excluded[inverse, None]
