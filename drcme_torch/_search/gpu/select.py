"""From a query's bounds to its nearest rows, measured in float64. One program serves a query.

Enough rows lie within some limit, so only those whose bound is under it are listed and measured.
However many those are, the result is exact, and so the host never has to look.
"""

import triton
import triton.language as tl

from ..cpu import heap
from .bounds import EXCLUDED, GROUP, LARGEST, UNDERFLOW, inverse_lengths, loaded, rounding

FAR = tl.constexpr(heap.FAR)
LANES = tl.constexpr(1024)
ROWS = tl.constexpr(64)


@triton.jit(do_not_specialize=["count", "wanted", "room"])
def select(
    points: tl.tensor,
    keys: tl.tensor,
    owners: tl.tensor,
    work: tl.tensor,
    distances: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    wanted: tl.tensor,
    room: tl.tensor,
    WIDTH: tl.constexpr,
    COSINE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A pool has `room` distances and then their rows: the nearest so far, and some new ones."""
    query, groups = tl.program_id(0).to(tl.int64), tl.cdiv(count, GROUP)
    line, point = work + query * length, points + query * WIDTH
    pool = (line + length - 4 * room).to(tl.pointer_type(tl.float64))
    distances, indices = distances + query * wanted, indices + query * wanted
    if owners is not None:
        keys += tl.load(owners + query) * count * WIDTH
    listed = _list_rows(line, groups, _limit(line, groups, wanted, WIDTH))

    kept, done = 0, 0
    while done < listed:
        for top in range(0, kept, ROWS):
            slots = top + tl.arange(0, ROWS)
            tl.store(pool + slots, tl.load(distances + slots, slots < kept), slots < kept)
            tl.store(pool + room + slots, tl.load(indices + slots, slots < kept), slots < kept)
        new = tl.minimum(room - kept, listed - done)
        for top in range(0, new, ROWS):
            slots = top + tl.arange(0, ROWS)
            rows = tl.load(line + done + slots, slots < new, 0)
            lengths = _measured(point, keys, rows, slots < new, WIDTH, COSINE, COLUMNS)
            tl.store(pool + kept + slots, lengths, slots < new)
            tl.store(pool + room + kept + slots, rows, slots < new)
        tl.debug_barrier()
        _keep_nearest(pool, room, kept + new, distances, indices, wanted)
        tl.debug_barrier()
        kept, done = tl.minimum(kept + new, wanted), done + new
    for top in range(kept, wanted, ROWS):
        slots = top + tl.arange(0, ROWS)
        tl.store(distances + slots, tl.full((ROWS,), FAR, tl.float64), slots < wanted)
        tl.store(indices + slots, 0, slots < wanted)


@triton.jit
def _limit(line: tl.tensor, groups: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The bits of a square that at least `wanted` rows stay within."""
    has_many = groups >= 4 * wanted  # Then the groups' least bounds tell nearly as much as all.
    start, size = tl.where(has_many, groups * GROUP, 0), tl.where(has_many, groups, groups * GROUP)
    least = tl.full((LANES,), EXCLUDED, tl.int32)
    for top in range(0, size, LANES):
        slots = top + tl.arange(0, LANES)
        least = tl.minimum(least, tl.load(line + start + slots, slots < size, EXCLUDED))
    bits = tl.zeros((), tl.int32)
    for place in range(30, 9, -1):  # The wanted-th of them, bit by bit, rounded up.
        trial = bits | (1 << place)
        bits = tl.where(tl.sum((least < trial).to(tl.int32)) < wanted, trial, bits)
    lower = (bits | 1023).to(tl.float32, bitcast=True)
    own = tl.load(line + groups * (GROUP + 1)).to(tl.float32, bitcast=True)
    # A key is no farther from the centre than the query is, plus their distance.
    upper = (lower + 6 * rounding(WIDTH) * own + 2 * UNDERFLOW) * (1 + 5 * rounding(WIDTH))
    upper = tl.where((upper < LARGEST) & (own < LARGEST), upper, LARGEST)
    return upper.to(tl.int32, bitcast=True)


@triton.jit
def _list_rows(line: tl.tensor, groups: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """List the groups with a bound within the limit, then those rows; how many rows they are.

    Each list takes the place of what has been read to make it.
    """
    minima, open_groups, listed = line + groups * GROUP, 0, 0
    for top in range(0, groups, LANES):
        numbers = top + tl.arange(0, LANES)
        is_within = tl.load(minima + numbers, numbers < groups, EXCLUDED) <= limit
        open_groups += _append(minima + open_groups, numbers, is_within)
    tl.debug_barrier()
    for top in range(0, open_groups * GROUP, LANES):
        slots = top + tl.arange(0, LANES)
        is_open = slots < open_groups * GROUP
        numbers = tl.load(minima + slots // GROUP, is_open, 0)
        is_within = tl.load(line + numbers * GROUP + slots % GROUP, is_open, EXCLUDED) <= limit
        listed += _append(line + listed, numbers + slots % GROUP * groups, is_within)
    tl.debug_barrier()
    return listed


@triton.jit
def _append(end: tl.tensor, values: tl.tensor, is_chosen: tl.tensor) -> tl.tensor:
    chosen = is_chosen.to(tl.int32)
    places = tl.cumsum(chosen, 0) - 1
    tl.debug_barrier()
    tl.store(end + places, values, is_chosen)
    return tl.sum(chosen)


@triton.jit
def _measured(
    point: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    WIDTH: tl.constexpr,
    COSINE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """A query that is not finite is at FAR from every row."""
    own_scale, scales = scales_of(point, keys, rows, is_row, WIDTH, COSINE, COLUMNS)
    squares = tl.zeros((ROWS, COLUMNS), tl.float64)
    for left in range(0, WIDTH, COLUMNS):
        own, others = both_of(point, keys, rows, is_row, left + tl.arange(0, COLUMNS), WIDTH)
        gaps = own * own_scale - others * scales
        squares += gaps * gaps
    lengths, far = tl.sqrt(tl.sum(squares, 1)), tl.full((ROWS,), FAR, tl.float64)
    return tl.where(lengths < far, lengths, far)


@triton.jit
def scales_of(
    point: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    WIDTH: tl.constexpr,
    COSINE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """What the point and the rows are multiplied by before they are compared."""
    own, others = tl.full((1, 1), 1.0, tl.float64), tl.full((ROWS, 1), 1.0, tl.float64)
    if COSINE:
        own = inverse_lengths(point, tl.arange(0, 1), tl.arange(0, 1) == 0, WIDTH, COLUMNS)
        others = inverse_lengths(keys, rows, is_row, WIDTH, COLUMNS)
    return own, others


@triton.jit
def both_of(
    point: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """These columns of the point and of the rows, in float64."""
    own = tl.load(point + columns, columns < WIDTH, 0.0).to(tl.float64)
    return own[None, :], loaded(keys, rows, is_row, columns, WIDTH).to(tl.float64)


@triton.jit
def _keep_nearest(
    pool: tl.tensor,
    room: tl.tensor,
    size: tl.tensor,
    distances: tl.tensor,
    indices: tl.tensor,
    wanted: tl.tensor,
) -> None:
    """Sort by counting the rows that come before each."""
    for top in range(0, size, ROWS):
        slots = top + tl.arange(0, ROWS)
        own = tl.load(pool + slots, slots < size, 0.0)
        before = tl.zeros((ROWS, ROWS), tl.int32)
        for left in range(0, size, ROWS):
            places = left + tl.arange(0, ROWS)
            other = tl.load(pool + places, places < size, float("inf"))[None, :]
            is_tied = (other == own[:, None]) & (places[None, :] < slots[:, None])
            before += ((other < own[:, None]) | is_tied).to(tl.int32)
        ranks = tl.sum(before, 1)
        is_kept = (slots < size) & (ranks < wanted)
        tl.store(distances + ranks, own, is_kept)
        tl.store(indices + ranks, tl.load(pool + room + slots, slots < size, 0.0), is_kept)
