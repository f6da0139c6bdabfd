"""Group a bank's rows into balls, so that a search can rule out whole balls, exactly."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..request import Request
from .blocks import placed
from .packing import EUCLIDEAN, METRICS
from .scan import Cells, scan
from .simd import LANES

MIN_ROWS = 20_000
CHUNK = 8192
# Cells that leave more of the rows in play than this cost more than they save.
USEFUL_SHARE = 0.5


def cells_for(request: Request, width: int) -> Cells | None:
    """The cells of an unchanged bank, built once its searches have cost as much as building."""
    if request.memo is None or request.rows < MIN_ROWS or request.options.distance == "manhattan":
        return None
    memo: dict[str, Any] = request.memo.setdefault(request.options.distance, {"queries": 0})
    memo["queries"] += max(len(request), 2 * LANES)
    if "cells" not in memo and memo["queries"] > math.isqrt(request.rows):
        memo["cells"] = _build(request, width)
    return memo.get("cells")


@torch.no_grad()
def _build(request: Request, width: int) -> Cells | None:
    assert request.keys is not None
    keys, metric = request.keys[0], METRICS.index(request.options.distance)
    picks = np.random.default_rng(0).integers(len(keys), size=math.isqrt(len(keys)))
    seeds = placed(keys[torch.from_numpy(picks)], request)

    def chunks() -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(keys), CHUNK):
            yield slice(start, start + CHUNK), placed(keys[start : start + CHUNK], request)

    homes, sums = keys.new_empty(len(keys), dtype=torch.long), torch.zeros_like(seeds)
    for rows, points in chunks():
        homes[rows] = scan(points, seeds, 1, EUCLIDEAN)[1][:, 0]
        sums.index_add_(0, homes[rows], points)
    used, homes, sizes = homes.unique(return_inverse=True, return_counts=True)
    centres, radii = sums[used] / sizes[:, None], seeds.new_zeros(len(used))
    for rows, points in chunks():
        radii.scatter_reduce_(0, homes[rows], (points - centres[homes[rows]]).norm(dim=1), "amax")

    if _share_in_play(seeds[:32], keys, width, metric, centres, radii, sizes) > USEFUL_SHARE:
        return None
    starts = np.concatenate([[0], sizes.cumsum(0).numpy()])
    return Cells(homes.argsort(stable=True).numpy(), starts, centres.numpy(), radii.numpy())


def _share_in_play(
    points: Tensor,
    keys: Tensor,
    width: int,
    metric: int,
    centres: Tensor,
    radii: Tensor,
    sizes: Tensor,
) -> float:
    reach = scan(points, keys, width, metric)[0][:, -1:]
    in_play = (
        torch.cdist(points, centres, compute_mode="donot_use_mm_for_euclid_dist") <= reach + radii
    )
    return (in_play * sizes).sum().item() / len(points) / len(keys)
