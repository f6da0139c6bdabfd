"""Exchanges between the processes of `torch.distributed`. Every rank must make the same calls."""

import copy
import hashlib
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from tqdm import tqdm

from .rows import Rows, check_alike

Mode = Literal["replicated", "sharded", "local"]
PIECE_BYTES = 2**24
# A key may depend on the rest of its batch by this share of the keys' spread.
ROUNDING = 1e-4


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
    return joined(_of_first_rank(rows) if given_alike(rows) else rows)


def rows_of_shard(make: Callable[[], Rows]) -> Rows:
    """The rows that this rank makes, or its share of them if every rank makes them alike."""
    rows = made_everywhere(make)
    if not given_alike(rows):
        return rows
    if "ids" not in rows:  # The ranks may have them in different orders.
        return own_share(joined(_of_first_rank(rows)))
    return own_share({name: column[rows["ids"].argsort()] for name, column in rows.items()})


def _of_first_rank(rows: Rows) -> Rows:
    return {name: column[:0] for name, column in rows.items()} if dist.get_rank() else rows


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
    """Whether every rank holds these rows, in any order: then they are one set, not one a rank."""
    if "ids" in rows:  # The keys may then differ, as augmentation makes them.
        return _are_equal([rows[name][rows["ids"].argsort()] for name in ("ids", "targets")])
    if not _are_equal([c.sort(0).values for name, c in rows.items() if name != "keys"]):
        return False
    if not len(rows["keys"]):
        return True
    own = _projected(rows)
    spread, gap = (own - own.median()).abs().median(), own.diff(prepend=own[:1]).median()
    errors = (torch.stack(gather_objects(own)) - own).abs().amax(0)
    # Two samples of tight clusters are close too, but not beside the gaps between their rows.
    are_close = errors.max() <= ROUNDING * spread and errors.median() <= gap / 10
    return all(gather_objects(bool(are_close)))


def _are_equal(columns: list[Tensor]) -> bool:
    digest = hashlib.sha256()
    for column in columns:
        digest.update(column.cpu().contiguous().numpy().data.cast("B") if len(column) else b"")
    return len(set(gather_objects(digest.digest()))) == 1


def _projected(rows: Rows) -> Tensor:
    """A number for each row, ascending: its key along a direction, stretched by its target."""
    keys, targets = (rows[name].reshape(len(rows[name]), -1) for name in ("keys", "targets"))
    places = []
    for column in keys, targets:
        direction = torch.arange(1, column.shape[1] + 1, device=keys.device).double().square().cos()
        places.append(torch.cat([part.double() @ direction for part in column.split(2**14)]).cpu())
    return (places[0] * (2 + places[1].sin())).sort().values


def own_share(rows: Rows) -> Rows:
    """This rank's contiguous share of the rows."""
    world = dist.get_world_size()
    return {name: column.tensor_split(world)[dist.get_rank()] for name, column in rows.items()}


def without_padding(loader: Iterable[Any]) -> Iterable[Any]:
    """The loader, less the example that its sampler may repeat to even out the ranks."""
    inner = loader.iterable if isinstance(loader, tqdm) else loader
    if not isinstance(inner, DataLoader) or isinstance(inner.dataset, IterableDataset):
        return loader
    sampler: Any = getattr(inner.batch_sampler, "sampler", inner.sampler)
    if not isinstance(sampler, DistributedSampler):
        return loader
    # The sampler deals its indices out in turn, after padding them at the end.
    count = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    if len(indices := list(sampler)) <= count:
        return loader
    batches = [list(batch) for batch in inner.batch_sampler or ()]
    for batch in reversed(batches):
        if indices[-1] in batch:
            batch.remove(indices[-1])
            break
    trimmed = copy.copy(inner)  # An example may give any number of rows, so it must not be read.
    vars(trimmed).update(sampler=indices[:count], persistent_workers=False, _iterator=None)
    if inner.batch_sampler is not None:
        vars(trimmed).update(batch_sampler=[batch for batch in batches if batch])
    return trimmed


def gather_objects(own: Any) -> list[Any]:
    """Every rank's object, in rank order."""
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    return parts
