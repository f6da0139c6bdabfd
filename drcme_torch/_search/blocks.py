"""Search with torch, a block of rows at a time: any device, distance and support."""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from .._inputs.checks import check_nonnegative
from .._inputs.options import Options
from .._inputs.request import Request
from .._runtime.devices import lower_median, without_autocast
from .._runtime.elementwise import fixed
from .cpu.given import least_of
from .cpu.heap import FAR
from .distances import ROUNDING, called, length, placed

BLOCK_NUMBERS = 2**23
SPARE_ROWS = 8
MOST_DIFFERENCES = 2**25  # A callable may well build all (Q, N, D) of them.


def search(request: Request, wanted: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorted distances, their rows, and a distance that no other row is nearer than."""
    if not _by_product(request):
        return _search(request, wanted, torch.float64)
    # A float32 product settles nearly every query, given a few rows to spare.
    distances, indices, beyond = _search(
        request, min(wanted + SPARE_ROWS, request.rows), torch.float32
    )
    last = distances.detach()[:, wanted - 1 : wanted]
    if wanted + SPARE_ROWS < request.rows and not (last <= beyond).all():
        return _search(request, wanted, torch.float64)
    return distances[:, :wanted], indices[:, :wanted], last


def with_gradient(request: Request, distances: Tensor, indices: Tensor) -> Tensor:
    """The same distances to these rows, as a function of the queries and keys."""
    assert request.keys is not None
    inputs = request.points, request.keys.values
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        return distances
    again = _measure(request, indices, distances).where(distances < FAR, 0)
    return distances + (again - again.detach())


def least_given(
    points: Tensor, keys: Tensor | None, wanted: int, options: Options
) -> tuple[ndarray, ndarray] | None:
    """On the CPU, the least precomputed distances, or a callable's. None if any is not valid."""
    if keys is None:
        least, rows, are_valid = least_of([fixed(points).numpy()], points.shape, wanted)
    else:
        step, shape = max(wanted, _rows_to_call_on(points)), (points.shape[0], keys.shape[0])
        blocks = keys.split(step) if step < shape[1] else [keys]
        arrays = (fixed(called(points, block, options)).contiguous().numpy() for block in blocks)
        with without_autocast(points):
            least, rows, are_valid = least_of(arrays, shape, wanted, -ROUNDING)
    return (least, rows) if are_valid else None


def _by_product(request: Request) -> bool:
    is_shared = request.keys is not None and request.keys.is_shared
    return is_shared and request.options.distance in ("euclidean", "cosine")


def _search(request: Request, wanted: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    with torch.no_grad():
        bounds, indices = _lowest_bounds(request, wanted, dtype)
    distances = _measure(request, indices, bounds).where(bounds < FAR, FAR)
    distances, order = distances.sort(1)
    return distances, indices.gather(1, order), bounds.amax(1, keepdim=True)


def _lowest_bounds(request: Request, wanted: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    step = max(wanted, _block_rows(request))
    blocks = [slice(start, start + step) for start in range(0, request.rows, step)]
    if request.points.is_cpu and not _by_product(request):
        given = (fixed(_hidden(request, b, _distances(request, b))).contiguous() for b in blocks)
        arrays, shape = (part.numpy() for part in given), (len(request), request.rows)
        least, places, _ = least_of(arrays, shape, wanted)
        return torch.from_numpy(least), torch.from_numpy(places)
    best = request.points.new_empty(len(request), 0, dtype=torch.float64)
    rows = best.long()
    for block in blocks:
        if _by_product(request):
            bounds, unit = _squared_bounds(request, block, dtype)
        else:
            bounds = _distances(request, block)
        bounds = _hidden(request, block, bounds)
        bounds, found = bounds.topk(min(wanted, bounds.shape[1]), largest=False, sorted=False)
        bounds = bounds.double().clamp_min(0)
        bounds = (bounds.sqrt() * unit if _by_product(request) else bounds).clamp_max(FAR)
        best, kept = torch.cat([best, bounds], 1).topk(wanted, largest=False, sorted=False)
        rows = torch.cat([rows, found + block.start], 1).gather(1, kept)
    return best, rows


def _block_rows(request: Request) -> int:
    queries, width = request.points.shape
    if request.keys is None:
        is_copied = request.mask is not None or request.query_tags is not None
        return BLOCK_NUMBERS // queries if is_copied else request.rows
    if callable(request.options.distance) or not request.keys.is_shared:
        return _rows_to_call_on(request.points)
    return BLOCK_NUMBERS // max(queries, width)


def _rows_to_call_on(points: Tensor) -> int:
    return min(MOST_DIFFERENCES // points.shape[1], BLOCK_NUMBERS) // points.shape[0]


def _hidden(request: Request, block: slice, bounds: Tensor) -> Tensor:
    """With infinity where a query may not use a row."""
    if request.mask is not None:
        bounds = bounds.where(request.mask.block(block), torch.inf)
    if request.key_tags is None or request.query_tags is None:
        return bounds
    return bounds.where(request.key_tags[:, block] != request.query_tags[:, None], torch.inf)


def _squared_bounds(request: Request, block: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Lower bounds on the squared distances to a block of rows, and the unit that they are in."""
    assert request.keys is not None
    points, keys = (
        placed(v, request.options) for v in (request.points, request.keys.block(block)[0])
    )
    # Of three keys, so that a far one does not move it.
    centre = lower_median(keys[[0, len(keys) // 2, -1]])
    points, keys = points - centre, keys - centre
    unit = points.abs().amax().maximum(keys.abs().amax()).clamp_min(1e-150)
    points, keys = (points / unit).to(dtype), (keys / unit).to(dtype)
    info = torch.finfo(dtype)
    shrink = 1 - 2 * (points.shape[1] + 8) * info.eps - _input_rounding(points)
    squares = torch.addmm(keys.square().sum(1), points, keys.T, beta=shrink, alpha=-2)
    underflow = 8 * points.shape[1] * info.tiny
    return squares.add_(shrink * points.square().sum(1, keepdim=True) - underflow), unit


def _input_rounding(points: Tensor) -> float:
    """The share of a square that is lost where torch multiplies float32 as TF32 or bfloat16."""
    backend: Any = torch.backends.cuda if points.is_cuda else torch.backends.mkldnn
    losses = {"tf32": 2.0**-8, "bf16": 2.0**-5} if points.dtype == torch.float32 else {}
    return losses.get(backend.matmul.fp32_precision, 0.0)


def _distances(request: Request, block: slice) -> Tensor:
    """To a block of rows; Manhattan ones a little low, by more than their rounding."""
    if request.keys is None:
        return request.points[:, block]
    keys = request.keys.block(block)
    if callable(request.options.distance):
        distances = _call(request, keys)
        check_nonnegative("the distance's result", distances, rounding=ROUNDING)
        return distances
    points, keys = placed(request.points, request.options), placed(keys, request.options)
    if not request.keys.is_shared:
        return length(points[:, None] - keys, request.options)
    return torch.cdist(points, keys[0], p=1) * (1 - 1e-12)


def _measure(request: Request, indices: Tensor, searched: Tensor) -> Tensor:
    if request.keys is None:
        return request.points.gather(1, indices).double()
    if not callable(request.options.distance):
        keys = placed(request.keys.take(indices), request.options)
        return length(placed(request.points, request.options)[:, None] - keys, request.options)
    if not torch.is_grad_enabled():
        return searched
    if not request.keys.is_shared:
        again = _call(request, request.keys.take(indices))
    else:
        again = torch.cat(
            [
                _call_on_union(
                    request.select(slice(start, start + 32)), indices[start : start + 32]
                )
                for start in range(0, len(request), 32)
            ]
        )
    # The search's own values decided the order, so the second call lends only its gradient.
    return searched + (again - again.detach())


def _call_on_union(request: Request, indices: Tensor) -> Tensor:
    assert request.keys is not None
    rows, inverse = indices.unique(return_inverse=True)
    return _call(request, request.keys.block(rows)).gather(1, inverse)


def _call(request: Request, keys: Tensor) -> Tensor:
    """To (S, n, D) keys."""
    pairs = zip(request.points.chunk(len(keys)), keys, strict=True)
    results = [called(*pair, request.options) for pair in pairs]
    return results[0] if len(results) == 1 else torch.cat(results)
