"""Launch the kernels. Tensors are contiguous, and for the cosine the points have length 1."""

import torch
from torch import Tensor

from .bounds import GROUP, bound
from .pull import pull
from .select import select

WORK_NUMBERS = 2**27  # The bounds that are held at once.
TILE_ROWS = 128


def search(
    points: Tensor,
    keys: Tensor,
    wanted: int,
    is_cosine: bool,
    owners: Tensor | None = None,
    mask: Tensor | None = None,
    key_tags: Tensor | None = None,
    query_tags: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Sorted distances and indices of the nearest of (N, D) keys, or of (S, N, D) with `owners`.

    The mask is (1, N) or (Q, N).
    """
    (queries, width), count = points.shape, keys.shape[-2]
    groups, room = -(-count // GROUP.value), 2 * wanted + 32
    length = (groups + groups // GROUP.value + 1) * GROUP.value  # So that each line is aligned.
    size = max(1, WORK_NUMBERS // length)
    if queries > size:
        own_masks = mask is not None and len(mask) > 1

        def part(some: slice) -> tuple[Tensor, Tensor]:
            own, tags = (t if t is None else t[some] for t in (owners, query_tags))
            used = mask[some] if mask is not None and own_masks else mask
            return search(points[some], keys, wanted, is_cosine, own, used, key_tags, tags)

        parts = [part(slice(start, start + size)) for start in range(0, queries, size)]
        return torch.cat([d for d, _ in parts]), torch.cat([i for _, i in parts])

    work = points.new_empty((queries, length), dtype=torch.int32)
    together = 64 if queries > 16 and owners is None else 16
    tiles = -(-queries // (together if owners is None else 1)) * -(-count // TILE_ROWS)
    stride = 0 if mask is None or len(mask) == 1 else count
    with torch.cuda.device(points.get_device()):
        bound[(tiles,)](
            *(points, keys, owners, mask, key_tags, query_tags, work),
            *(queries, count, length, stride),
            *(width, is_cosine, together, TILE_ROWS, 32 if width > 16 else 16),
            num_warps=8,
        )
        pools = points.new_empty((queries, 2 * room), dtype=torch.float64)
        distances = pools.new_empty((queries, wanted))
        indices = points.new_empty((queries, wanted), dtype=torch.int64)
        select[(queries,)](
            *(points, keys, owners, work, pools, distances, indices),
            *(count, length, wanted, room, width, is_cosine, _columns(width)),
            num_warps=8,
        )
    return distances, indices


def pulled(
    points: Tensor,
    keys: Tensor,
    is_cosine: bool,
    found: tuple[Tensor, Tensor],
    slopes: Tensor,
    factors: Tensor | None,
) -> Tensor:
    """The gradient in the points, from each one's (M,) slopes in its distances times its factor."""
    (queries, width), by_points = points.shape, torch.empty_like(points)
    columns = _columns(width)
    with torch.cuda.device(points.get_device()):
        pull[(queries, -(-width // columns))](
            *(points, keys, *found, slopes, factors, by_points, slopes.shape[1]),
            *(width, is_cosine, columns),
        )
    return by_points


def _columns(width: int) -> int:
    return min(64, 1 << (width - 1).bit_length())
