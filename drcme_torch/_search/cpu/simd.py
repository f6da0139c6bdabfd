"""The inner loops of the CPU search, written in LLVM vectors so that they stay in registers.

Numba alone vectorises them to a fraction of this speed, and a BLAS product would write every score
to memory only for the search to read it back.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..._runtime.compiling import HAS_AVX512
from ..._runtime.llvm import (
    address_of,
    arrays_of,
    broadcast,
    call,
    entry_at,
    halves,
    load,
    short_loop,
    store,
)

LANES, SLOTS = 16, 8  # The float32 and the float64 numbers in a vector.
# ROWS x VECTORS sums fill three quarters of the vector registers.
ROWS = 6
VECTORS = 4 if HAS_AVX512 else 1
CACHE_LINE = 64

INDEX, INT, FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
INTS, FLOATS = ir.VectorType(INT, LANES), ir.VectorType(FLOAT, LANES)


def lanes_from(builder: Any, first: Any) -> Any:
    """The positions of a vector that starts at `first`."""
    return builder.add(
        broadcast(builder, builder.trunc(first, INT), LANES), INTS(list(range(LANES)))
    )


def below(builder: Any, lanes: Any, end: Any) -> Any:
    return builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(end, INT), LANES))


def lanes_set(builder: Any, mask: Any) -> Any:
    return builder.ctpop(builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), INDEX))


def joined_bits(builder: Any, masks: Iterable[Any]) -> Any:
    """One integer with a bit for each lane of up to four masks, the first lowest."""
    bits = INDEX(0)
    for v, mask in enumerate(masks):
        lanes = builder.zext(builder.bitcast(mask, ir.IntType(LANES)), INDEX)
        bits = builder.or_(bits, builder.shl(lanes, INDEX(v * LANES)))
    return bits


def fetch_line(builder: Any, address: Any) -> None:
    """Start to bring it into the cache. It need not exist."""
    address = builder.bitcast(address, cgutils.voidptr_t)
    call(builder, "prefetch.p0", address, INT(0), INT(2), INT(1), result=ir.VoidType())


@intrinsic(prefer_literal=True)
def mark_close(
    typing: Any,
    panel: Any,
    limits: Any,
    tile: Any,
    norms: Any,
    marks: Any,
    vectors: Any,
    absolute: Any,
) -> Any:
    """Compare ROWS keys with `vectors` x LANES queries, and tell whether any pair is close.

    Bit j of marks[i] is set unless norms[i] + tile[i] . panel[:, j] > limits[j]. If `absolute`,
    the sum of absolute differences takes the place of the product.
    """
    if not (isinstance(vectors, types.Literal) and isinstance(absolute, types.Literal)):
        return None
    count = vectors.literal_value

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        panel, limits, tile, norms, marks = arrays_of(context, builder, signature, arguments, 5)
        scores = _scores(builder, panel, tile, norms, count, absolute.literal_value)
        bounds = [load(builder, limits.data, FLOATS, v) for v in range(count)]
        any_bits = INDEX(0)
        for i, row in enumerate(scores):
            pairs = zip(row, bounds, strict=True)
            bits = joined_bits(builder, (builder.fcmp_unordered("<=", *pair) for pair in pairs))
            builder.store(bits, builder.gep(marks.data, [INDEX(i)]))
            any_bits = builder.or_(any_bits, bits)
        return builder.icmp_unsigned("!=", any_bits, INDEX(0))

    return types.boolean(panel, limits, tile, norms, marks, vectors, absolute), generate


@intrinsic(prefer_literal=True)
def store_scores(typing: Any, panel: Any, tile: Any, norms: Any, held: Any, vectors: Any) -> Any:
    """Put in held[i, j] the product's score that `mark_close` would compare."""
    if not isinstance(vectors, types.Literal):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        panel, tile, norms, held = arrays_of(context, builder, signature, arguments, 4)
        for i, row in enumerate(_scores(builder, panel, tile, norms, vectors.literal_value, False)):
            for v, score in enumerate(row):
                store(builder, score, address_of(builder, held, i), v)

    return types.void(panel, tile, norms, held, vectors), generate


def _scores(
    builder: Any, panel: Any, tile: Any, norms: Any, count: int, absolute: bool
) -> list[list[Any]]:
    """ROWS lists of `count` vectors."""
    width, stride = cgutils.unpack_tuple(builder, panel.shape)

    def accumulate(key: Any, query: Any, total: Any) -> Any:
        if absolute:
            return builder.fadd(total, call(builder, "fabs.v16f32", builder.fsub(key, query)))
        return call(builder, "fmuladd.v16f32", key, query, total)

    def spread(array: Any, offset: Any) -> Any:
        return broadcast(builder, builder.load(builder.gep(array.data, [offset])), LANES)

    sums = [
        [cgutils.alloca_once_value(builder, spread(norms, INDEX(i))) for _ in range(count)]
        for i in range(ROWS)
    ]
    with cgutils.for_range(builder, width) as loop:
        start = builder.gep(panel.data, [builder.mul(loop.index, stride)])
        queries = [load(builder, start, FLOATS, v) for v in range(count)]
        for i, row in enumerate(sums):
            key = spread(tile, builder.add(builder.mul(INDEX(i), width), loop.index))
            for query, total in zip(queries, row, strict=True):
                builder.store(accumulate(key, query, builder.load(total)), total)
    return [[builder.load(total) for total in row] for row in sums]


@intrinsic(prefer_literal=True)
def summed_differences(
    typing: Any, point: Any, key: Any, upcoming: Any, factor: Any, absolute: Any
) -> Any:
    """The float64 sum of (point - key * factor)^2, or of their sizes, in one fixed order.

    The `upcoming` key is fetched line by line meanwhile, where a burst would stall.
    """
    if not isinstance(absolute, types.Literal):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        *arrays, ahead = arrays_of(context, builder, signature, arguments, 3)
        width, wide = arrays[1].nitems, ir.VectorType(ir.DoubleType(), LANES)
        factor = broadcast(builder, builder.fneg(arguments[3]), LANES)
        sums = cgutils.alloca_once_value(builder, wide(None))
        builder.store(wide(None), sums)

        def add(first: Any, mask: Any) -> None:
            for step in range(0, LANES, 8 * CACHE_LINE // key.dtype.bitwidth):
                fetch_line(builder, builder.gep(ahead.data, [builder.add(first, INDEX(step))]))
            both = (_load_where(builder, array.data, first, mask) for array in arrays)
            own, other = (each if each.type == wide else builder.fpext(each, wide) for each in both)
            gaps, total = call(builder, "fmuladd.v16f64", other, factor, own), builder.load(sums)
            if absolute.literal_value:
                total = builder.fadd(total, call(builder, "fabs.v16f64", gaps), flags=("nsz",))
            else:
                total = call(builder, "fmuladd.v16f64", gaps, gaps, total)
            builder.store(total, sums)

        whole = builder.and_(width, INDEX(-LANES))
        with short_loop(builder, whole, LANES) as first:
            add(first, ir.VectorType(ir.IntType(1), LANES)([1] * LANES))
        with builder.if_then(builder.icmp_signed("<", whole, width)):
            add(whole, below(builder, lanes_from(builder, whole), width))
        total = builder.load(sums)
        while total.type.count > 1:
            total = builder.fadd(*halves(builder, total), flags=("nsz",))
        return builder.extract_element(total, INT(0))

    return types.float64(point, key, upcoming, types.float64, absolute), generate


def _load_where(builder: Any, data: Any, first: Any, mask: Any) -> Any:
    """A vector from this place on, with 0 where the mask forbids to read."""
    kind = ir.VectorType(data.type.pointee, LANES)
    address = builder.bitcast(builder.gep(data, [first]), kind.as_pointer())
    name = f"masked.load.v{LANES}{kind.element.intrinsic_name}.p0"
    return call(builder, name, address, INT(4), mask, kind(None), result=kind)


@intrinsic
def shift_in(typing: Any, squares: Any, rows: Any, size: Any, square: Any, row: Any) -> Any:
    """Drop the first of `size` descending squares and put a smaller one in its place in the order.

    It has no branch to mispredict. SLOTS entries of -1 must follow the squares.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        columns = arrays_of(context, builder, signature, arguments, 2)
        new = [broadcast(builder, value, SLOTS) for value in arguments[3:]]
        with short_loop(builder, arguments[2], SLOTS) as slot:
            masks = None
            for column, value in zip(columns, new, strict=True):
                here, after = (
                    builder.bitcast(builder.gep(column.data, [index]), value.type.as_pointer())
                    for index in (slot, builder.add(slot, INDEX(1)))
                )
                own, following = builder.load(here, align=8), builder.load(after, align=8)
                masks = masks or [builder.fcmp_ordered(">", old, value) for old in (own, following)]
                kept = builder.select(masks[0], value, own)
                builder.store(builder.select(masks[1], following, kept), here, align=8)

    return types.void(squares, rows, types.int64, types.float64, types.int64), generate


@intrinsic
def count_less(typing: Any, values: Any, counts: Any, size: Any) -> Any:
    """For each of `size` float64 values, how many of them are less. LANES entries must be spare."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, results = (a.data for a in arrays_of(context, builder, signature, arguments, 2))
        number, size = ir.DoubleType(), arguments[2]
        numbers, integers = ir.VectorType(number, LANES), ir.VectorType(INDEX, LANES)
        with short_loop(builder, size, LANES) as first:
            own = load(builder, entry_at(builder, values, number, first), numbers)
            counts = cgutils.alloca_once_value(builder, integers(None))
            with short_loop(builder, size, 1) as place:
                other = broadcast(builder, load(builder, values, number, place), LANES)
                is_less = builder.sext(builder.fcmp_ordered("<", other, own), integers)
                builder.store(builder.sub(builder.load(counts), is_less), counts)
            store(builder, builder.load(counts), entry_at(builder, results, INDEX, first))

    return types.void(values, counts, types.int64), generate


@intrinsic
def prefetch(typing: Any, row: Any) -> Any:
    """Start to bring a contiguous row into the cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (array,) = arrays_of(context, builder, signature, arguments, 1)
        start = builder.bitcast(array.data, cgutils.voidptr_t)
        size = builder.mul(array.nitems, array.itemsize)
        with short_loop(builder, size, CACHE_LINE) as offset:
            fetch_line(builder, builder.gep(start, [offset]))

    return types.void(row), generate


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """The position of the lowest set bit of a nonzero int64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return types.int64(types.int64), generate
