"""From the gradient in the distances that were found to the gradient in the queries."""

import triton
import triton.language as tl

from .bounds import inverse_lengths
from .select import ROWS, differences


@triton.jit(do_not_specialize=["wanted"])
def pull(
    points: tl.tensor,
    keys: tl.tensor,
    distances: tl.tensor,
    indices: tl.tensor,
    slopes: tl.tensor,
    factors: tl.tensor,
    by_points: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
    COSINE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Some columns of one query. Its `slopes` are multiplied by its factor, if there are any."""
    query = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pulls = tl.zeros((ROWS, COLUMNS), tl.float64)
    for top in range(0, wanted, ROWS):
        slots = top + tl.arange(0, ROWS)
        is_row, places = slots < wanted, query * wanted + slots
        rows, lengths = tl.load(indices + places, is_row, 0), tl.load(distances + places, is_row, 0)
        strengths = tl.load(slopes + places, is_row, 0) / tl.where(
            lengths > 0, lengths, float("inf")
        )
        scales = inverse_lengths(keys, rows, is_row, WIDTH, COLUMNS) if COSINE else 1.0
        gaps = differences(points + query * WIDTH, keys, rows, is_row, scales, columns, WIDTH)
        pulls += strengths[:, None] * gaps
    total = tl.sum(pulls, 0)
    if factors is not None:
        total *= tl.load(factors + query)
    tl.store(by_points + query * WIDTH + columns, total, columns < WIDTH)
