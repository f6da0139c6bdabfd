"""Exchanges between the processes of `torch.distributed`. Every rank must make the same calls."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from .rows import Rows, check_alike

Mode = Literal["replicated", "sharded", "local"]
PIECE_BYTES = 2**24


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


def made_everywhere(make: Callable[[], Rows]) -> Rows:
    """This rank's rows. Bad input on one rank raises on all, so that none is left waiting."""
    rows, failure = {}, None
    try:
        rows = make()
    except ValueError as error:
        failure = str(error)
    for source, message in enumerate(gather_objects(failure)):
        if message is not None:
            raise ValueError(f"on rank {source}: {message}")
    return rows


def rows_of_all(make: Callable[[], Rows]) -> Rows:
    """The rows that every rank makes, on the CPU. Rows that they all make alike count once."""
    rows = made_everywhere(make)
    if given_alike(rows) and dist.get_rank() > 0:
        rows = {name: column[:0] for name, column in rows.items()}
    return joined(rows)


def rows_of_shard(make: Callable[[], Rows]) -> Rows:
    """The rows that this rank makes, or its share of them if every rank makes them alike."""
    rows = made_everywhere(make)
    if not given_alike(rows):
        return rows
    order = rows["ids"].argsort() if "ids" in rows else slice(None)
    return own_share({name: column[order] for name, column in rows.items()})


def joined(rows: Rows) -> Rows:
    """The rows of all ranks, in rank order, on the CPU.

    They travel a piece at a time, since NCCL passes each exchange through every GPU's memory.
    """
    size = sum(column.nbytes for column in rows.values())
    rounds = max(gather_objects(1 + size // PIECE_BYTES))
    pieces = {name: column.tensor_split(rounds) for name, column in rows.items()}
    received = [
        gather_objects({name: piece[i].to("cpu", copy=True) for name, piece in pieces.items()})
        for i in range(rounds)
    ]
    parts = [part for of_rank in zip(*received, strict=True) for part in of_rank]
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
    return len(set(gather_objects(digest.digest()))) == 1


def own_share(rows: Rows) -> Rows:
    """This rank's contiguous share of the rows."""
    world = dist.get_world_size()
    return {name: column.tensor_split(world)[dist.get_rank()] for name, column in rows.items()}


def without_padding(loader: Any, batches: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The loader's batches, less the examples that its sampler repeats to even out the ranks."""
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler) if is_indexed else None
    if not isinstance(sampler, DistributedSampler):
        yield from batches
        return
    # The sampler deals its indices out in turn, after padding them at the end.
    left = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    for batch in batches:
        yield {name: column[:left] for name, column in batch.items() if column is not None}
        left = max(0, left - len(batch["keys"]))


def gather_objects(own: Any) -> list[Any]:
    """Every rank's object, in rank order."""
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    return parts
