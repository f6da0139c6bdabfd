"""Group a bank's rows into balls, so that a search can rule out whole balls, exactly."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..._inputs.options import Options
from ..distances import placed
from .packing import EUCLIDEAN, METRICS
from .scan import Cells, scan

CHUNK = 8192
# Cells that leave more of the rows in play than this cost more than they save.
USEFUL_SHARE = 0.5


@torch.no_grad()
def cells_of(keys: Tensor, options: Options, wanted: int) -> Cells | None:
    """About sqrt(N) balls; None if a search for this many rows could rule out too few of them."""
    metric = METRICS.index(options.distance)
    picks = np.random.default_rng(0).integers(len(keys), size=math.isqrt(len(keys)))
    seeds = placed(keys[torch.from_numpy(picks)], options)

    def chunks() -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(keys), CHUNK):
            yield slice(start, start + CHUNK), placed(keys[start : start + CHUNK], options)

    homes, sums = keys.new_empty(len(keys), dtype=torch.long), torch.zeros_like(seeds)
    for rows, points in chunks():
        homes[rows] = torch.from_numpy(scan(points.numpy(), seeds.numpy(), 1, EUCLIDEAN)[1][:, 0])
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
    reach = torch.from_numpy(scan(points.numpy(), keys.numpy(), wanted, metric)[0][:, -1:])
    in_play = (
        torch.cdist(points, centres, compute_mode="donot_use_mm_for_euclid_dist") <= reach + radii
    )
    return (in_play * sizes).sum().item() / len(points) / len(keys)
