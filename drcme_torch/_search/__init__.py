"""Find each query's nearest rows without gradients, then measure them with gradients."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._inputs.options import Options
from .._inputs.request import Column, Request
from .._runtime.devices import without_autocast
from .._runtime.elementwise import fixed
from . import blocks, gpu
from .cpu.exclusions import Exclusions
from .cpu.heap import FAR
from .cpu.packing import METRICS
from .cpu.pull import ScannedDistances
from .cpu.scan import Cells, scan
from .distances import placed
from .index import Index

# For so many queries it pays to index keys that are not a bank's.
INDEXED_QUERIES = 256


class Neighbours(NamedTuple):
    """The nearest usable rows of each query, nearest first, padded at distance FAR."""

    distances: Tensor  # (Q, M), float64
    indices: Tensor  # (Q, M)
    beyond: Tensor  # (Q, 1): no other usable row is nearer than this

    def select(self, queries: Tensor) -> Neighbours:
        return Neighbours(*(field[queries] for field in self))


def nearest(request: Request, wanted: int) -> Neighbours:
    """The `wanted` nearest rows. Their distances carry gradients to the queries and keys."""
    wanted = min(wanted, request.rows)
    if request.key_rows is not None:
        distances, slots, beyond = nearest(_by_key(request, request.key_rows), wanted)
        indices = request.key_rows[slots].clamp_min(0)
    elif _scannable(request):
        assert request.keys is not None
        is_cosine = request.options.distance == "cosine"
        points = placed(request.points, request.options) if is_cosine else request.points
        points = points.contiguous()
        keys = request.keys.values.flatten(0, 1).contiguous()
        distances, indices = map(torch.from_numpy, _scanned(request, points, keys, wanted))
        beyond = distances[:, -1:]
        if points.requires_grad or keys.requires_grad:
            metric = METRICS.index(request.options.distance)
            distances = ScannedDistances.apply(points, keys, distances, indices, metric)
        indices = indices if request.keys.is_shared else indices % request.rows
    elif _suits_the_gpu(request, wanted):
        distances, indices = _on_the_gpu(request, wanted)
        distances, beyond = blocks.with_gradient(request, distances, indices), distances[:, -1:]
    else:
        with without_autocast(request.points):
            distances, indices, beyond = blocks.search(request, wanted)
    if wanted == request.rows:
        beyond = torch.full_like(beyond, FAR)
    return Neighbours(distances, indices, beyond)


def nearest_rival(request: Request, classes: Tensor) -> Neighbours:
    """The nearest row that is not of each query's class, even if a tag would hide it."""
    return nearest(replace(request, key_tags=request.targets.block().long(), query_tags=classes), 1)


def numbers_per_row(request: Request) -> int:
    """How many numbers the search holds for each row that it finds."""
    gathers_keys = not _scannable(request) and request.keys is not None
    return request.points.shape[1] if gathers_keys else 1


def searched(
    points: ndarray,
    keys: Tensor,
    wanted: int,
    options: Options,
    exclusions: Exclusions,
    index: Index | None,
) -> tuple[ndarray, ndarray]:
    """Sorted distances and indices of the nearest of one set of keys, on the CPU."""
    if index is None and len(points) < INDEXED_QUERIES:
        return scan(points, keys.numpy(), wanted, METRICS.index(options.distance), exclusions)
    return (index or Index(keys, lasting=False)).search(points, keys, wanted, options, exclusions)


def _by_key(request: Request, key_rows: Tensor) -> Request:
    """The same search with a row for each key, and the disused ones masked."""
    used = Column(key_rows[None] >= 0)
    if (mask := request.mask) is not None:
        used = mask._replace(values=mask.values[:, key_rows] & used.values)
    tags = None if request.key_tags is None else request.key_tags[:, key_rows]
    return replace(request, targets=Column(key_rows[None]), mask=used, key_tags=tags, key_rows=None)


def _scanned(
    request: Request, points: Tensor, keys: Tensor, wanted: int
) -> tuple[ndarray, ndarray]:
    """The indices count through the rows of all supports."""
    assert request.keys is not None
    exclusions = Exclusions(**{n: t.contiguous().numpy() for n, t in _exclusions(request).items()})
    points, keys, options = fixed(points), fixed(keys), request.options
    if (owners := request.keys.owners) is None:
        return searched(points.double().numpy(), keys, wanted, options, exclusions, request.index)
    # Here a point meets so few keys that a float64 copy would be a tenth of the call.
    inputs = points.numpy(), keys.numpy(), wanted, METRICS.index(options.distance), exclusions
    supports = Cells(np.arange(len(keys)), np.arange(0, len(keys) + 1, request.rows))
    return scan(*inputs, supports, owners.contiguous().numpy()[:, None])


@torch.no_grad()
def _on_the_gpu(request: Request, wanted: int) -> tuple[Tensor, Tensor]:
    assert request.keys is not None
    points, is_cosine = request.points, request.options.distance == "cosine"
    given = _exclusions(request) | {"owners": request.keys.owners}
    rest = {name: tensor.contiguous() for name, tensor in given.items() if tensor is not None}
    keys = request.keys.values.contiguous()
    return gpu.kernels().search(points.contiguous(), keys, wanted, is_cosine, **rest)


def _exclusions(request: Request) -> dict[str, Tensor]:
    given = {} if request.mask is None else {"mask": request.mask.block()}
    if request.key_tags is not None and request.query_tags is not None:
        given |= {"key_tags": request.key_tags[0], "query_tags": request.query_tags}
    return given


def _scannable(request: Request) -> bool:
    return request.points.is_cpu and request.options.distance in METRICS and _suits_kernels(request)


def _suits_the_gpu(request: Request, wanted: int) -> bool:
    if request.keys is None or not _suits_kernels(request):
        return False
    return gpu.serves(request.points, request.keys.values, request.options.distance, wanted)


def _suits_kernels(request: Request) -> bool:
    return request.keys is not None and (request.keys.is_shared or request.key_tags is None)
