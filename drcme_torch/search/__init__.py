"""Find each query's nearest rows without gradients, then measure them with gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..request import Request
from . import blocks
from .cells import cells_for
from .heap import FAR
from .packing import METRICS
from .pull import ScannedDistances
from .scan import Exclusions, scan


@dataclass(frozen=True)
class Neighbours:
    """The nearest usable rows of each query, nearest first, padded at distance FAR."""

    distances: Tensor  # (Q, M), float64
    indices: Tensor  # (Q, M)
    beyond: Tensor  # (Q, 1): no other usable row is nearer than this


def nearest(request: Request, width: int) -> Neighbours:
    """The `width` nearest rows. Their distances carry gradients to the queries and keys."""
    width = min(width, request.rows)
    if _scannable(request):
        assert request.keys is not None
        metric = METRICS.index(request.options.distance)
        points = blocks.placed(request.points, request).contiguous()
        keys = request.keys.squeeze(0).contiguous()
        cells = cells_for(request, width)
        distances, indices = scan(points, keys, width, metric, _exclusions(request), cells)
        beyond = distances[:, -1:]
        if points.requires_grad or keys.requires_grad:
            distances = ScannedDistances.apply(points, keys, distances, indices, metric)
    else:
        with torch.autocast(request.points.device.type, enabled=False):
            distances, indices, beyond = blocks.search(request, width)
    if width == request.rows:
        beyond = torch.full_like(beyond, FAR)
    return Neighbours(distances, indices, beyond)


def numbers_per_row(request: Request) -> int:
    """How many numbers the search holds for each row that it finds."""
    gathers_keys = not _scannable(request) and request.keys is not None
    return request.points.shape[1] if gathers_keys else 1


def _exclusions(request: Request) -> Exclusions:
    given = {} if request.mask is None else {"mask": request.mask}
    if request.key_tags is not None and request.query_tags is not None:
        given |= {"key_tags": request.key_tags[0], "query_tags": request.query_tags}
    return Exclusions(**{name: tensor.contiguous().numpy() for name, tensor in given.items()})


def _scannable(request: Request) -> bool:
    return (
        request.points.is_cpu
        and request.options.distance in METRICS
        and request.keys is not None
        and len(request.keys) == 1
    )
