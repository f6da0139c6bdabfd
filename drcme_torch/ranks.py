"""Exchanges between the processes of `torch.distributed`. Every rank must make the same calls."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from .table import Rows, check_alike

MODES = ("replicated", "sharded", "local")


def active(mode: str) -> bool:
    """Whether a layer in this mode has other ranks to talk to."""
    return (
        mode != "local"
        and dist.is_available()
        and dist.is_initialized()
        and dist.get_world_size() > 1
    )


def gather(tensor: Tensor) -> list[Tensor]:
    """Every rank's tensor; their lengths may differ."""
    world = dist.get_world_size()
    sizes = [torch.zeros(1, dtype=torch.long, device=tensor.device) for _ in range(world)]
    dist.all_gather(sizes, torch.tensor([len(tensor)], device=tensor.device))
    padded = tensor.new_zeros((max(map(int, sizes)), *tensor.shape[1:]))
    padded[: len(tensor)] = tensor.detach()
    parts = [torch.empty_like(padded) for _ in range(world)]
    dist.all_gather(parts, padded)
    return [part[: int(size)] for part, size in zip(parts, sizes, strict=True)]


def whole_batch(tensor: Tensor) -> Tensor:
    """The batch of all ranks, for a loss that every rank computes in full.

    Each rank's own rows then get their whole gradient with no further exchange. It is scaled by the
    number of ranks, because DistributedDataParallel goes on to average it.
    """
    parts = gather(tensor)
    if tensor.requires_grad:
        parts[dist.get_rank()] = tensor.detach() + len(parts) * (tensor - tensor.detach())
    return torch.cat(parts)


def gather_rows(make: Callable[[], Rows]) -> list[Rows]:
    """Every rank's rows, on the CPU. Bad input on one rank raises on all, so that none hangs."""
    own: Rows | ValueError
    try:
        own = {name: column.to("cpu", copy=True) for name, column in make().items()}
    except ValueError as error:
        own = error
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    for rank, part in enumerate(parts):
        if isinstance(part, ValueError):
            raise ValueError(f"on rank {rank}: {part}")
    return parts


def joined(parts: list[Rows]) -> Rows:
    """The rows of all ranks, in rank order."""
    parts = [part for part in parts if len(part["keys"])] or parts[:1]
    for part in parts:
        check_alike(part, parts[0])
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def without_copies(parts: list[Rows]) -> list[Rows]:
    """Rows that every rank gave alike are one set of rows, not a set for each rank."""
    first = parts[0]
    names = ["ids"] if "ids" in first else list(first)
    same = all(
        name in part and torch.equal(part[name], first[name]) for part in parts for name in names
    )
    return parts[:1] if same else parts


def own_share(rows: Rows) -> Rows:
    """This rank's contiguous share of the rows."""
    world, rank = dist.get_world_size(), dist.get_rank()
    return {name: column.tensor_split(world)[rank] for name, column in rows.items()}


def own_rows_of(loader: Any, rows: Rows) -> Rows:
    """Of the rows that this rank read from `loader`, those that no other rank stands for."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return rows
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, DistributedSampler):
        # The sampler deals its indices out in turn, after padding them at the end.
        size = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
        return {name: column[:size] for name, column in rows.items()}
    return rows
