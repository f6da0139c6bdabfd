"""From the gradient in the distances that were found to the gradient in the queries."""

import triton
import triton.language as tl

from .select import FAR, ROWS, both_of, scales_of


@triton.jit(do_not_specialize=["wanted"])
def pull(
    points: tl.tensor,
    keys: tl.tensor,
    distances: tl.tensor,
    indices: tl.tensor,
    slopes: tl.tensor,
    by_points: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
    COSINE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Some columns of one query. Padding and a match pull nothing."""
    parts: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    query = (tl.program_id(0) // parts).to(tl.int64)
    point, columns = (
        points + query * WIDTH,
        tl.program_id(0) % parts * COLUMNS + tl.arange(0, COLUMNS),
    )
    pulls = tl.zeros((ROWS, COLUMNS), tl.float64)
    for top in range(0, wanted, ROWS):
        slots = top + tl.arange(0, ROWS)
        is_row, places = slots < wanted, query * wanted + slots
        rows, lengths = tl.load(indices + places, is_row, 0), tl.load(distances + places, is_row, 0)
        lengths = tl.where(lengths < tl.full((ROWS,), FAR, tl.float64), lengths, 0.0)
        rates = tl.where(lengths > 0, tl.load(slopes + places, is_row, 0) / lengths, 0.0)
        own_scale, scales = scales_of(point, keys, rows, is_row, WIDTH, COSINE, COLUMNS)
        own, others = both_of(point, keys, rows, is_row, columns, WIDTH)
        gaps = own * own_scale - others * scales
        if COSINE:  # Scaling the point to length 1 removes the part of its gradient along itself.
            along = tl.where(scales > 0, (lengths * lengths / 2)[:, None], 1.0)
            gaps = (gaps - along * own * own_scale) * own_scale
        pulls += rates[:, None] * gaps
    tl.store(by_points + query * WIDTH + columns, tl.sum(pulls, 0), columns < WIDTH)
