"""Choose the axes of short codes, and judge whether they are worth reading first.

Real embeddings spread mostly along a few principal axes. Codes along those alone are quicker to
read than whole ones, and leave more rows to measure. All costs here are in bytes of codes read.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._inputs.options import Options
from ..._runtime.compiling import HAS_VNNI
from ..distances import placed
from .codes import LARGEST, Codes, Frame
from .exclusions import NO_EXCLUSIONS
from .shortlists import GUESSED, LEAST_WANTED
from .sift import sift
from .simd_bytes import MAX_AXES, SUMS_IN_16_BITS

# With a third as many axes as coordinates, the whole index stays within half of the keys' memory.
# For wider keys the trial would take too much of its own.
WIDTHS = range(64, 4097)
STEP, SAMPLE, PROBES = 16, 2048, 64
MEASURING = 30  # For one coordinate of a row,
CACHED_BYTES = 2**25  # and half as much again among more keys than this.
LISTING = 20_000  # To keep the longer list, for each row that is wanted.
PROJECTING = 5  # For one coordinate of a query along one axis.
FEW_QUERIES = 16
MARGIN = 1.25  # These are rough, and a small gain is not worth the memory.
# A short code's error, for each unit of its length and of the root of its width.
ROUNDING = 0.002 if SUMS_IN_16_BITS else 0.001


class Balance(NamedTuple):
    """What short codes save on each row of the bank, and add for each row that is wanted."""

    saved: float
    added: float

    def gain(self, rows: int, wanted: int, queries: int) -> float:
        # A few queries wait for the memory. With VNNI, more of them read codes at half the price.
        price = 0.5 if HAS_VNNI and queries > FEW_QUERIES else 1
        return rows * self.saved * price - max(wanted, LEAST_WANTED) * self.added * MARGIN


def may_gain(rows: int, width: int, wanted: int, queries: int) -> bool:
    """Whether a trial is worth its time: they would gain if half of the bytes ruled out as much."""
    is_large = width in WIDTHS and rows >= 2 * SAMPLE
    return is_large and Balance(width / 2, LISTING).gain(rows, wanted, queries) > 0


@torch.no_grad()
def shorter_frame(
    keys: Tensor, first: int, wanted: int, options: Options, whole: Codes
) -> tuple[Frame, Balance]:
    """With as many principal axes as gain most in a trial on other rows."""
    (rows, width), (centre, unit, _) = keys.shape, whole.frame
    wanted, picks = max(wanted, LEAST_WANTED), np.random.default_rng(0).choice(rows, 2 * SAMPLE)
    points = placed(keys[torch.from_numpy(picks)], options)
    found = points[SAMPLE : SAMPLE + PROBES].numpy(), keys.numpy(), first, wanted
    reach = torch.from_numpy(sift(*found, NO_EXCLUSIONS, whole)[0][:, -1:]) / unit
    offsets = points.sub_(torch.from_numpy(centre)).div_(unit).clamp_(-LARGEST, LARGEST)
    mean, axes = _principal_axes(offsets[:SAMPLE], min(MAX_AXES, width // 3 // STEP * STEP))
    probes, others = (offsets[SAMPLE:].sub_(mean) @ axes.T).tensor_split([PROBES])
    measuring = MEASURING * (1 if keys.nbytes <= CACHED_BYTES else 1.5)

    def balance(count: int) -> Balance:
        own, other = probes[:, :count], others[:, :count]
        slack = ROUNDING * math.sqrt(count) * (own.norm(dim=1)[:, None] + other.norm(dim=1))
        left = (torch.cdist(own, other) <= reach + slack).double().mean(1) * rows / wanted
        given_up = left > GUESSED
        # Whole codes measure about two rows for each that is wanted.
        more = max(0, left.where(~given_up, 3).mean().item() - 2)
        saved = width * (1 - given_up.double().mean().item()) - count
        return Balance(saved, (more * measuring + count * PROJECTING / wanted) * width + LISTING)

    balances = {count: balance(count) for count in range(STEP, len(axes) + 1, STEP)}
    best = max(balances, key=lambda count: balances[count].gain(rows, wanted, 1))
    frame = Frame(centre + mean.numpy() * unit, unit, axes[:best].float().contiguous().numpy())
    return frame, balances[best]


def _principal_axes(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Their mean, and orthonormal rows near their first axes, by subspace iteration. In place."""
    lengths = points.norm(dim=1, keepdim=True)
    points *= (2 * lengths.median() / lengths.clamp_min(1e-99)).clamp_max(1)  # Far rows come near.
    centred = points.sub_(mean := points.mean(0))
    basis = centred[:count].T
    for _ in range(2):
        basis = torch.linalg.qr(centred.T @ (centred @ basis)).Q
    along = centred @ basis
    return mean, (basis @ torch.linalg.eigh(along.T @ along).eigenvectors).T.flip(0)
