"""A bank's index: its rows grouped into balls, so that a search can rule out whole balls."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._inputs.request import Request
from .cpu.packing import EUCLIDEAN, METRICS
from .cpu.scan import Cells, scan
from .cpu.simd import LANES
from .distances import placed

MIN_ROWS = 20_000
CHUNK = 8192
# Cells that leave more of the rows in play than this cost more than they save.
USEFUL_SHARE = 0.5


class Index:
    """What searches have learnt about one state of a bank's keys. It is never stored."""

    def __init__(self) -> None:
        self._queries = 0
        self._cells: dict[Any, Cells | None] = {}

    def cells(self, request: Request, wanted: int) -> Cells | None:
        """The cells, built once the searches have cost as much as building them would."""
        distance = request.options.distance
        if request.rows < MIN_ROWS or distance == "manhattan":
            return None
        self._queries += max(len(request), 2 * LANES)
        if distance not in self._cells and self._queries > math.isqrt(request.rows):
            self._cells[distance] = _build(request, wanted)
        return self._cells.get(distance)


@torch.no_grad()
def _build(request: Request, wanted: int) -> Cells | None:
    assert request.keys is not None
    keys, metric = request.keys.values[0], METRICS.index(request.options.distance)
    picks = np.random.default_rng(0).integers(len(keys), size=math.isqrt(len(keys)))
    seeds = placed(keys[torch.from_numpy(picks)], request.options)

    def chunks() -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(keys), CHUNK):
            yield slice(start, start + CHUNK), placed(keys[start : start + CHUNK], request.options)

    homes, sums = keys.new_empty(len(keys), dtype=torch.long), torch.zeros_like(seeds)
    for rows, points in chunks():
        homes[rows] = scan(points, seeds, 1, EUCLIDEAN)[1][:, 0]
        sums.index_add_(0, homes[rows], points)
    used, homes, sizes = homes.unique(return_inverse=True, return_counts=True)
    centres, radii = sums[used] / sizes[:, None], seeds.new_zeros(len(used))
    for rows, points in chunks():
        radii.scatter_reduce_(0, homes[rows], (points - centres[homes[rows]]).norm(dim=1), "amax")

    if _share_in_play(seeds[:32], keys, wanted, metric, centres, radii, sizes) > USEFUL_SHARE:
        return None
    starts = np.concatenate([[0], sizes.cumsum(0).numpy()])
    return Cells(homes.argsort(stable=True).numpy(), starts, centres.numpy(), radii.numpy())


def _share_in_play(
    points: Tensor,
    keys: Tensor,
    wanted: int,
    metric: int,
    centres: Tensor,
    radii: Tensor,
    sizes: Tensor,
) -> float:
    reach = scan(points, keys, wanted, metric)[0][:, -1:]
    in_play = (
        torch.cdist(points, centres, compute_mode="donot_use_mm_for_euclid_dist") <= reach + radii
    )
    return (in_play * sizes).sum().item() / len(points) / len(keys)
