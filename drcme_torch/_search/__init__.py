"""Find each query's nearest rows without gradients, then measure them with gradients."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._inputs.request import Request
from . import blocks
from .cpu.heap import FAR
from .cpu.packing import METRICS
from .cpu.pull import ScannedDistances
from .cpu.scan import Exclusions, scan
from .distances import placed


class Neighbours(NamedTuple):
    """The nearest usable rows of each query, nearest first, padded at distance FAR."""

    distances: Tensor  # (Q, M), float64
    indices: Tensor  # (Q, M)
    beyond: Tensor  # (Q, 1): no other usable row is nearer than this


def nearest(request: Request, wanted: int) -> Neighbours:
    """The `wanted` nearest rows. Their distances carry gradients to the queries and keys."""
    wanted = min(wanted, request.rows)
    if _scannable(request):
        assert request.keys is not None
        metric = METRICS.index(request.options.distance)
        points = placed(request.points, request.options).contiguous()
        keys = request.keys.values.squeeze(0).contiguous()
        cells = None if request.index is None else request.index.cells(request, wanted)
        distances, indices = scan(points, keys, wanted, metric, _exclusions(request), cells)
        beyond = distances[:, -1:]
        if points.requires_grad or keys.requires_grad:
            distances = ScannedDistances.apply(points, keys, distances, indices, metric)
    else:
        with torch.autocast(request.points.device.type, enabled=False):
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


def _exclusions(request: Request) -> Exclusions:
    given = {} if request.mask is None else {"mask": request.mask.block()}
    if request.key_tags is not None and request.query_tags is not None:
        given |= {"key_tags": request.key_tags[0], "query_tags": request.query_tags}
    return Exclusions(**{name: tensor.contiguous().numpy() for name, tensor in given.items()})


def _scannable(request: Request) -> bool:
    return (
        request.points.is_cpu
        and request.options.distance in METRICS
        and request.keys is not None
        and request.keys.is_shared
    )
