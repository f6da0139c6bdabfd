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
SAMPLED, FARTHEST = 16, 8  # Rows sampled for each seed; one in so many of them counts as far.


@torch.no_grad()
def cells_of(keys: Tensor, options: Options, wanted: int, most: float) -> Cells | None:
    """About sqrt(N) balls; None if a search would leave over `most` of the rows in play."""
    metric = METRICS.index(options.distance)
    seeds = _seeds(keys, options)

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

    if _share_in_play(seeds[:32], keys, wanted, metric, centres, radii, sizes) > most:
        return None
    starts = np.concatenate([[0], sizes.cumsum(0).numpy()])
    return Cells(homes.argsort(stable=True).numpy(), starts, centres.numpy(), radii.numpy())


def _seeds(keys: Tensor, options: Options) -> Tensor:
    """Half are random rows, and the rest lie far from those before them.

    A cluster without a seed would be shared out among other cells, and make each of them large.
    """
    count, random = math.isqrt(len(keys)), np.random.default_rng(0)
    sample = placed(
        keys[torch.from_numpy(random.integers(len(keys), size=SAMPLED * count))], options
    )
    seeds = sample[: -(-count // 2)]
    for _ in range(2):
        distances = scan(sample.numpy(), seeds.numpy(), 1, EUCLIDEAN)[0][:, 0]
        far = random.permutation(distances.argsort()[-len(sample) // FARTHEST :])
        seeds = torch.cat([seeds, sample[torch.from_numpy(far[: count // 4])]])
    return seeds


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
