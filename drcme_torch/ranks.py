"""Exchanges between the processes of `torch.distributed`. Every rank must make the same calls."""

import hashlib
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


def rank() -> int:
    return dist.get_rank()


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
        parts[rank()] = tensor.detach() + len(parts) * (tensor - tensor.detach())
    return torch.cat(parts)


def made_everywhere(make: Callable[[], Rows]) -> Rows:
    """This rank's rows. Bad input on one rank raises on all, so that none is left waiting."""
    rows, failure = {}, None
    try:
        rows = make()
    except ValueError as error:
        failure = str(error)
    for source, message in enumerate(_gather_objects(failure)):
        if message is not None:
            raise ValueError(f"on rank {source}: {message}")
    return rows


def joined(rows: Rows) -> Rows:
    """The rows of all ranks, in rank order, on the CPU."""
    parts = _gather_objects({name: column.to("cpu", copy=True) for name, column in rows.items()})
    parts = [part for part in parts if len(part["keys"])] or parts[:1]
    for part in parts:
        check_alike(part, parts[0])
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def given_alike(rows: Rows) -> bool:
    """Whether every rank holds these same rows: then they are one set, not a set for each rank."""
    columns = list(rows.values())
    if "ids" in rows:  # Order and keys may then differ, as shuffling and augmentation make them.
        columns = [rows[name][rows["ids"].argsort()] for name in ("ids", "targets")]
    digest = hashlib.sha256()
    for column in columns:
        digest.update(column.cpu().contiguous().numpy().data.cast("B") if len(column) else b"")
    return len(set(_gather_objects(digest.digest()))) == 1


def own_share(rows: Rows) -> Rows:
    """This rank's contiguous share of the rows."""
    world = dist.get_world_size()
    return {name: column.tensor_split(world)[rank()] for name, column in rows.items()}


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


def _gather_objects(own: Any) -> list[Any]:
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    return parts
