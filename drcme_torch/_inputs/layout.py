"""Check a call's tensors against each other, and lay them out as a request."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from . import checks
from .options import NUMBERS, Options
from .request import Column, Request, Support

SMALL_MASK = 2**15
# So few tags, in so few pairs of a tag and a row, are compared faster than rows are looked up.
FEW_TAGS, FEW_PAIRS = 8, 2**18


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
        if support.keys is None and not checks.all_finite(queries):
            queries = queries.where(support.mask, 0)
        if support.mask.shape == row_shape and not support.checked:
            support = _without_padding(support, options)
    _check_values(queries, support, options)
    if support.weights is not None:
        given = checks.widened(support.weights)
        weights = _per_row("weights", given, shape, rows)
        if not given.all():
            used = given > 0
            mask = _column("mask", used if support.mask is None else used & support.mask, shape, 1)

    keys = None if support.keys is None else _column("keys", checks.widened(support.keys), shape, 2)
    targets = _column("targets", support.targets, shape, 1 + len(target_shape))
    if target_shape == (1,):
        targets = targets._replace(values=targets.values.squeeze(2))
    key_tags = None if support.key_tags is None else support.key_tags[None]
    query_tags = None if support.query_tags is None else support.query_tags.flatten()
    points = checks.widened(queries).reshape(-1, queries.shape[-1])
    usable = _count_usable(rows, mask, key_tags, query_tags)
    if (
        isinstance(usable, Tensor)
        and usable.is_cpu
        and len(counts := set(usable.view(-1).tolist())) == 1
    ):
        (usable,) = counts  # The rule is then one of plain numbers.
    return Request(
        points=points,
        keys=keys,
        targets=targets,
        weights=weights,
        mask=mask,
        key_tags=key_tags,
        query_tags=query_tags,
        usable=usable if isinstance(usable, int) else usable.expand(len(points), 1),
        position=torch.arange(len(points), device=queries.device),
        options=_per_query_options(options, queries),
        shape=shape,
        target_shape=target_shape,
        dtype=checks.working_dtype(queries, support.keys, support.targets),
        index=support.index,
        key_rows=support.key_rows,
    )


def check_enough_rows(request: Request) -> None:
    """Require every query to have a row, and k rows where k is given."""
    k, usable = request.options.k, request.usable
    short = usable < (1 if k is None else k)
    if short is not False and len(request) and torch.as_tensor(short).any():
        query = int(torch.as_tensor(short).flatten().nonzero()[0, 0])
        found = usable if isinstance(usable, int) else int(usable[query])
        need = "it needs one" if k is None else "k is larger: lower k or add rows"
        given = f" (k={k:g})" if isinstance(k, (int, float)) else ""
        raise ValueError(f"{request.describe(query)} may use {found} rows but {need}{given}")


def usable_range(queries: Tensor, support: Support) -> tuple[int, int]:
    """Bounds on how many of one set of rows a query may use, found without a request."""
    rows, mask, tags = support.targets.shape[0], support.mask, support.key_tags
    if mask is None and tags is support.ids:  # No two rows have the same.
        return rows - 1, rows
    column = None if mask is None else _per_row("mask", mask, queries.shape[:-1], rows)
    tags = None if tags is None else tags[None]
    return range_of(_count_usable(rows, column, tags, support.query_tags))


def range_of(counts: int | Tensor) -> tuple[int, int]:
    if isinstance(counts, int):
        return counts, counts
    values = counts.flatten().tolist()  # One wait for the device.
    return min(values), max(values)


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
    row_shape = row_shape if support.key_rows is None else targets.shape[:1]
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
        checks.check_vectors("queries", queries)
    if support.checked:
        return
    if support.keys is not None:
        checks.check_vectors("keys", support.keys)
    if support.weights is not None:
        checks.check_nonnegative("weights", support.weights)
    checks.check_targets(support.targets, options.num_classes, options.bounds)


def _without_padding(support: Support, options: Options) -> Support:
    """Rows that no query may use can hold anything, such as NaN or the class -1."""
    mask, keys, targets = support.mask, support.keys, support.targets
    assert mask is not None
    least, most = options.bounds or (0, 0)
    filler = min(max(0, least), most)
    kept = mask if targets.ndim == mask.ndim else mask[..., None]
    keys = None if keys is None else keys.where(mask[..., None], 0)
    if (weights := support.weights) is not None and weights.shape == mask.shape:
        support = replace(support, weights=weights.where(mask, 0))
    return replace(support, keys=keys, targets=targets.where(kept, filler))


def _per_row(name: str, values: Tensor, shape: torch.Size, rows: int) -> Column:
    if values.shape[-1:] != (rows,):
        raise ValueError(
            f"{name} must have shape (..., {rows}), an entry a row, got {tuple(values.shape)}"
        )
    return _column(name, values, shape, 1)


def _column(name: str, values: Tensor, shape: torch.Size, trailing: int) -> Column:
    """`values` with one leading dimension, and the entry of it that each query reads."""
    split = values.ndim - trailing
    leading, rest = values.shape[:split], values.shape[split:]
    if not leading:
        return Column(values.unsqueeze(0))
    if len(leading) != len(shape) or any(
        own not in (1, size) for own, size in zip(leading, shape, strict=True)
    ):
        raise ValueError(
            f"{name} must be shared by all queries or lead with their shape {tuple(shape)}, "
            f"got shape {tuple(values.shape)}"
        )
    values = values.reshape(leading.numel(), *rest)
    if len(values) == 1:
        return Column(values)
    owners = torch.arange(len(values), device=values.device).view(leading)
    return Column(values, owners.expand(shape).flatten())


def _per_query_options(options: Options, queries: Tensor) -> Options:
    numbers: dict[str, Any] = {}
    shape = queries.shape[:-1]
    for name in NUMBERS:
        value = getattr(options, name)
        if isinstance(value, Tensor):
            value = value.to(queries.device).double()
            column = _column(name, value.view(()) if value.numel() == 1 else value, shape, 0)
            numbers[name] = column.of_queries(column.values)[:, None].expand(shape.numel(), 1)
    return options.changed(numbers)


def _count_usable(
    rows: int, mask: Column | None, key_tags: Tensor | None, query_tags: Tensor | None
) -> int | Tensor:
    usable = rows if mask is None else mask.of_queries(_counted(mask.values))
    if key_tags is None or query_tags is None or not len(query_tags):
        return usable
    if mask is not None and not mask.is_shared:
        return _counted(mask.block() & (key_tags != query_tags[:, None]))
    tags = key_tags[0] if mask is None else key_tags[mask.values]
    return usable - totals_by_tag(tags, query_tags, torch.ones_like(tags))[:, None]


def _counted(masks: Tensor) -> Tensor:
    """(S, 1). Torch copies a mask to int64 to sum it, so a large one is first summed as bytes."""
    if masks.numel() <= SMALL_MASK:
        return masks.sum(1, keepdim=True)
    ones, whole = masks.view(torch.uint8), masks.shape[1] // 128
    sums = ones[:, : 128 * whole].unflatten(1, (128, whole)).sum(1, dtype=torch.uint8)
    rest = ones[:, 128 * whole :].sum(1, keepdim=True, dtype=torch.uint8)
    return sums.sum(1, keepdim=True) + rest


def totals_by_tag(tags: Tensor, wanted: Tensor, amounts: Tensor) -> Tensor:
    """For each of the `wanted` tags, the sum of the amounts that carry it."""
    if wanted.numel() <= FEW_TAGS and wanted.numel() * tags.numel() <= FEW_PAIRS:
        return ((wanted[..., None] == tags) * amounts).sum(-1)
    distinct, inverse = wanted.unique(return_inverse=True)
    slots = torch.searchsorted(distinct, tags).clamp_max(len(distinct) - 1)
    found = distinct[slots] == tags
    return amounts.new_zeros(len(distinct)).index_add(0, slots[found], amounts[found])[inverse]
