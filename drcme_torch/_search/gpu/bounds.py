"""Lower bounds on the squared distances, from a float32 product and a margin for its rounding.

The rows are dealt out in turn to G *groups* of 16, so that neighbours which are stored together
fall in different groups. A query's line of the workspace holds the 16 G bounds, group by group,
then the least of each group, then the query's own squared length. All are float32 bits, which
are ordered as integers. The end of the line is `select`'s own.
"""

import triton
import triton.language as tl

GROUP = tl.constexpr(16)
# Larger squares may have overflowed, and count as this.
LARGEST = tl.constexpr(1e30)
UNDERFLOW = tl.constexpr(1e-30)
EXCLUDED = tl.constexpr(0x7F800000)  # Infinity.
# Three products of bfloat16 halves, which drop 3 * 2^-16 of the two lengths' product.
PRECISION = tl.constexpr("ieee" if triton.knobs.runtime.interpret else "bf16x3")


def line_length(count: int, room: int) -> int:
    """A multiple of 16, so that each line is aligned."""
    groups = -(-count // GROUP.value)
    return (groups + (groups + 4 * room) // GROUP.value + 1) * GROUP.value


@triton.constexpr_function
def rounding(width: int) -> float:
    """The most that a square is off, as a share of the two squared lengths from the centre."""
    return 2 * (width + 256) * 2.0**-23


@triton.jit
def loaded(
    vectors: tl.tensor, rows: tl.tensor, is_row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    places = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return tl.load(vectors + places, is_row[:, None] & (columns < WIDTH)[None, :], 0.0)


@triton.jit
def inverse_lengths(
    keys: tl.tensor, rows: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """What turns each key to length 1, as a column; a zero key stays zero."""
    squares = tl.zeros(rows.shape, tl.float64)
    for left in range(0, WIDTH, COLUMNS):
        block = loaded(keys, rows, is_row, left + tl.arange(0, COLUMNS), WIDTH).to(tl.float64)
        squares += tl.sum(block * block, 1)
    return tl.where(squares > 0, 1 / tl.sqrt(squares), 0.0)[:, None]


@triton.jit
def _rough_scales(
    keys: tl.tensor, rows: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """What brings each key to a size whose square float32 can hold, as a column."""
    if keys.dtype.element_ty == tl.float64:
        scales = inverse_lengths(keys, rows, is_row, WIDTH, COLUMNS)
    else:
        sizes = tl.full(rows.shape, UNDERFLOW, tl.float32)
        for left in range(0, WIDTH, COLUMNS):
            block = loaded(keys, rows, is_row, left + tl.arange(0, COLUMNS), WIDTH)
            sizes = tl.maximum(sizes, tl.max(tl.abs(block), 1))
        scales = (1 / tl.minimum(sizes, LARGEST))[:, None]
    return scales


@triton.jit
def _centre(
    keys: tl.tensor, count: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The median of three keys, so that a far one does not move it."""
    a = tl.load(keys + columns, columns < WIDTH, 0.0)
    b = tl.load(keys + (count // 2).to(tl.int64) * WIDTH + columns, columns < WIDTH, 0.0)
    c = tl.load(keys + (count - 1).to(tl.int64) * WIDTH + columns, columns < WIDTH, 0.0)
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))[None, :]


@triton.jit(do_not_specialize=["queries", "count", "mask_stride"])
def bound(
    points: tl.tensor,
    keys: tl.tensor,
    owners: tl.tensor,
    mask: tl.tensor,
    key_tags: tl.tensor,
    query_tags: tl.tensor,
    work: tl.tensor,
    queries: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    mask_stride: tl.tensor,
    WIDTH: tl.constexpr,
    COSINE: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """For a tile of queries and rows. A query with a support of its own has a tile to itself."""
    together: tl.constexpr = QUERIES if owners is None else 1
    tiles, groups = tl.cdiv(queries, together), tl.cdiv(count, GROUP)
    first, tile = tl.program_id(0) % tiles * together, tl.program_id(0) // tiles
    own = first + tl.arange(0, QUERIES)
    is_query = own < tl.minimum(queries, first + together)
    slots = tile * ROWS + tl.arange(0, ROWS)
    rows = slots // GROUP + slots % GROUP * groups
    is_slot = slots < groups * GROUP
    is_row = is_slot & (rows < count)
    if owners is not None:
        keys += tl.load(owners + first) * count * WIDTH
    if COSINE:
        key_scales = _rough_scales(keys, rows, is_row, WIDTH, COLUMNS)
        point_scales = _rough_scales(points, own, is_query, WIDTH, COLUMNS)

    products = tl.zeros((ROWS, QUERIES), tl.float32)
    key_squares, point_squares = tl.zeros((ROWS,), tl.float32), tl.zeros((QUERIES,), tl.float32)
    for left in range(0, WIDTH, COLUMNS):
        columns = left + tl.arange(0, COLUMNS)
        some_keys = loaded(keys, rows, is_row, columns, WIDTH)
        some_points = loaded(points, own, is_query, columns, WIDTH)
        if COSINE:
            k, p = (
                (some_keys * key_scales).to(tl.float32),
                (some_points * point_scales).to(tl.float32),
            )
        else:
            centre = _centre(keys, count, columns, WIDTH)
            k, p = (some_keys - centre).to(tl.float32), (some_points - centre).to(tl.float32)
        products = tl.dot(k, tl.trans(p), products, input_precision=PRECISION)
        key_squares += tl.sum(k * k, 1)
        point_squares += tl.sum(p * p, 1)
    if COSINE:
        products *= tl.rsqrt(tl.maximum(key_squares, UNDERFLOW))[:, None]
        products *= tl.rsqrt(tl.maximum(point_squares, UNDERFLOW))[None, :]
        key_squares, point_squares = (
            (key_squares > 0).to(tl.float32),
            (point_squares > 0).to(tl.float32),
        )

    lengths = key_squares[:, None] + point_squares[None, :]
    squares = lengths * (1 - rounding(WIDTH)) - 2 * products - UNDERFLOW
    squares = tl.where(lengths < 16 * LARGEST, tl.minimum(squares, LARGEST), LARGEST)
    is_usable = is_row[:, None] & is_query[None, :]
    if mask is not None:
        places = own.to(tl.int64)[None, :] * mask_stride + rows[:, None]
        is_usable &= tl.load(mask + places, is_usable, 0) != 0
    if key_tags is not None:
        tags = tl.load(query_tags + own, is_query)
        is_usable &= tl.load(key_tags + rows, is_row)[:, None] != tags[None, :]
    bits = tl.where(is_usable, tl.maximum(squares.to(tl.int32, bitcast=True), 0), EXCLUDED)

    lines = work + own.to(tl.int64) * length
    tl.store(lines[None, :] + slots[:, None], bits, is_slot[:, None] & is_query[None, :])
    least = tl.min(tl.reshape(bits, (ROWS // GROUP, GROUP, QUERIES)), 1)
    numbers = tile * (ROWS // GROUP) + tl.arange(0, ROWS // GROUP)
    is_kept = (numbers < groups)[:, None] & is_query[None, :]
    tl.store(lines[None, :] + groups * GROUP + numbers[:, None], least, is_kept)
    if tile == 0:
        tl.store(lines + groups * (GROUP + 1), point_squares.to(tl.int32, bitcast=True), is_query)
