"""Turn a loader into one that gives each of its rows once, however it shuffles or resamples."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from .._bank import processes

BATCH_SIZE = 256  # Where the batch sampler does not say.
ALIKE_EPOCHS = 3  # A sampler that draws the same rows this often is taken to draw no others.
MOST_EPOCHS = 64
MOST_DRAWS_A_ROW = 20  # Cuts an endless sampler's epoch short.


class Drawable(NamedTuple):
    """All that a sampler can draw, on any of the `world` ranks that it deals to."""

    rows: list[Any]
    shuffled: bool
    rank: int = 0
    world: int = 1


def each_once(loader: Iterable[Any], limit: int | None, epochs: int) -> Iterable[Any]:
    """This process's share of the rows, from a loader that shares no iterator with the given one.

    With a `limit` on the batches of an epoch, as many rows as training reads in `epochs` epochs.
    """
    if isinstance(loader, Iterator):
        raise ValueError(
            f"RefreshBank cannot read a {type(loader).__name__} without using it up: pass loader= "
            "with a DataLoader or a list of batches"
        )
    if isinstance(loader, Sequence):  # A batch hook may write to the batch that it is given.
        return (apply_to_collection(batch, Tensor, torch.clone) for batch in loader[:limit])
    if not isinstance(loader, DataLoader):
        return loader if limit is None else islice(loader, limit)
    # A copy keeps a subclass's own way to load. `DataLoader` forbids setting these attributes.
    twin = copy.copy(loader)
    vars(twin).update(_iterator=None, persistent_workers=False, generator=None, drop_last=False)
    if isinstance(loader.dataset, IterableDataset):
        return twin if limit is None else islice(twin, limit)
    role = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(twin)[role] = _plan(getattr(loader, role), loader.dataset, limit, epochs)
    return twin


def _plan(sampler: Any, dataset: Any, limit: int | None, epochs: int) -> list[Any]:
    """What to ask of the data set: indices, or lists of them, as `sampler` does."""
    inner, size = getattr(sampler, "sampler", None), 1
    if batched := type(sampler) is BatchSampler or isinstance(inner, Sampler):
        sampler, size = inner, getattr(sampler, "batch_size", None) or BATCH_SIZE
    rows, shuffled, rank, world = _drawable(sampler, dataset)
    if limit is not None:
        # Not the first rows of a shuffled set: they may be all of one class.
        order = torch.randperm(len(rows)).tolist() if shuffled else range(len(rows))
        rows = [rows[at] for at in order[: limit * size * world * (epochs if shuffled else 1)]]
    rows = sorted(rows)[len(rows) * rank // world : len(rows) * (rank + 1) // world]
    return [rows[at : at + size] for at in range(0, len(rows), size)] if batched else rows


def _drawable(sampler: Any, dataset: Any) -> Drawable:
    """The sampler, not the data set, says which rows are for training: it may hold a split back."""
    kind = type(sampler)  # A subclass may draw other rows.
    if kind in (SequentialSampler, RandomSampler):
        return Drawable(list(range(len(sampler.data_source))), kind is RandomSampler)
    if kind is SubsetRandomSampler:
        return Drawable(sorted(set(map(_plain, sampler.indices))), True)
    if kind is WeightedRandomSampler:
        return Drawable(sampler.weights.nonzero()[:, 0].tolist(), True)
    if kind is DistributedSampler:
        rows = list(range(len(sampler.dataset)))
        return Drawable(rows, sampler.shuffle, sampler.rank, sampler.num_replicas)
    if kind.__name__ == "DistributedSamplerWrapper":  # By name: there are two Lightning packages.
        rows, shuffled, *_ = _drawable(sampler.dataset._sampler, dataset)
        return Drawable(rows, shuffled or sampler.shuffle, sampler.rank, sampler.num_replicas)
    return _observed(sampler, len(dataset))


def _observed(sampler: Any, size: int) -> Drawable:
    """Watch an unknown sampler until it has drawn every row, or keeps drawing the same ones.

    Its own batches are kept, less any repeated rows, as they may be grouped by length or shape.
    """
    seen: set[Any] = set()
    found: list[Any] = []
    first, shuffled, alike = None, False, True
    for epoch in range(MOST_EPOCHS):
        items, rank, world = _one_epoch(sampler, size, epoch)
        first = items if first is None else first
        shuffled |= items != first
        alike &= epoch == 0 or _rows_in(items) == seen
        for item in items:
            if new := [row for row in dict.fromkeys(_as_batch(item)) if row not in seen]:
                found.append(new if isinstance(item, list) else item)
                seen.update(new)
        known = (alike and epoch + 1 >= ALIKE_EPOCHS) or (shuffled and seen == set(range(size)))
        if all(_of_all_ranks(known)):
            return Drawable(found, shuffled, rank, world)
    raise ValueError(
        f"RefreshBank cannot tell which rows {type(sampler).__name__} draws, since it skips some "
        "at random: pass loader= with a plain DataLoader of the training rows"
    )


def _one_epoch(sampler: Any, size: int, epoch: int) -> tuple[list[Any], int, int]:
    """An epoch's draws, with the rank and the number of ranks if it deals one data set to them."""
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    items = [_plain(item) for item in islice(sampler, MOST_DRAWS_A_ROW * size)]
    sizes, draws = zip(*_of_all_ranks((size, items)), strict=True)
    if len(set(sizes)) == 1 and len({_rows_in(draw) for draw in draws}) > 1:
        return list(chain.from_iterable(draws)), torch.distributed.get_rank(), len(draws)
    return items, 0, 1


def _of_all_ranks(own: Any) -> list[Any]:
    return processes.gather_objects(own) if processes.active("replicated") else [own]


def _rows_in(items: list[Any]) -> frozenset[Any]:
    return frozenset(chain.from_iterable(map(_as_batch, items)))


def _as_batch(item: Any) -> list[Any]:
    return item if isinstance(item, list) else [item]


def _plain(item: Any) -> Any:
    """An index or a list of them, as Python's own values."""
    if isinstance(item, (list, range)):
        return [_plain(part) for part in item]
    return item.tolist() if hasattr(item, "tolist") else item
