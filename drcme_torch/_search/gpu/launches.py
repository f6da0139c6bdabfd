"""Launch the kernels. All tensors are contiguous."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.cuda import stream_of
from .bounds import bound, line_length
from .pull import pull
from .select import select

WORK_NUMBERS = 2**27  # The bounds that are held at once.
TILE_ROWS = 128

_BUILT: dict[tuple[Any, ...], Any] = {}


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
    (queries, width), count, room = points.shape, keys.shape[-2], 2 * wanted + 32
    length = line_length(count, room)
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
    together = 16 if queries <= 16 or owners is not None else 64 if queries <= 64 else 128
    tiles = -(-queries // (together if owners is None else 1)) * -(-count // TILE_ROWS)
    # Float64 takes fewer columns at a time, to fit the shared memory of every GPU.
    tile = together, TILE_ROWS, 32 if width > 16 and points.itemsize == keys.itemsize == 4 else 16
    stride = 0 if mask is None or len(mask) == 1 else count
    with torch.cuda.device(points.get_device()):
        tensors = points, keys, owners, mask, key_tags, query_tags, work
        _launch(bound, tiles, tensors, (queries, count, length, stride), (width, is_cosine, *tile))
        distances = points.new_empty((queries, wanted), dtype=torch.float64)
        indices = points.new_empty((queries, wanted), dtype=torch.int64)
        found = points, keys, owners, work, distances, indices
        constants = width, is_cosine, _columns(width)
        _launch(select, queries, found, (count, length, wanted, room), constants)
    return distances, indices


def pulled(
    points: Tensor, keys: Tensor, distance: str, distances: Tensor, indices: Tensor, slopes: Tensor
) -> Tensor:
    """The gradient in the points, from each one's (M,) slopes in its distances."""
    (queries, width), by_points = points.shape, torch.empty_like(points)
    tensors, columns = (points, keys, distances, indices, slopes, by_points), _columns(width)
    with torch.cuda.device(points.get_device()):
        programs, constants = queries * -(-width // columns), (width, distance == "cosine", columns)
        _launch(pull, programs, tensors, slopes.shape[1:], constants, warps=4)
    return by_points


def _launch(
    kernel: Any,
    programs: int,
    tensors: Sequence[Any],
    numbers: Sequence[int],
    constants: tuple[int, ...],
    warps: int = 8,
) -> None:
    """Triton takes longer to look up a compiled kernel than the kernel does to run.

    The key leaves out the `numbers`. So each must be in `do_not_specialize`, or like a line's
    length always be a multiple of 16.
    """
    index = tensors[0].get_device()
    kinds = [t if t is None else (t.dtype, t.data_ptr() % 16) for t in tensors]
    key = kernel.fn, index, warps, constants, *kinds
    if (built := _BUILT.get(key)) is None:
        options = {"num_warps": warps, "enable_fp_fusion": True}  # Triton's default is changing.
        _BUILT[key] = kernel[(programs,)](*tensors, *numbers, *constants, **options)
    else:
        built[programs, 1, 1](*tensors, *numbers, *constants, stream=stream_of(index))


def _columns(width: int) -> int:
    return min(64, 1 << (width - 1).bit_length())
