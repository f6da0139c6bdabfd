"""The inner loops of the search over 8-bit codes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..._runtime.compiling import HAS_AVX512
from ..._runtime.llvm import arrays_of, broadcast, call
from .simd import (
    CACHE_LINE,
    FLOATS,
    INDEX,
    INT,
    INTS,
    LANES,
    below,
    fetch_line,
    lanes_from,
    lanes_set,
)
from .simd_bytes import add_products, append

VECTORS = 4
TILE = LANES * VECTORS  # The rows whose codes are interleaved,
GROUP = 4  # this many coordinates at a time.
# The fields of a coded vector, and of a list of candidates.
SCALE, SQUARE, ERROR, OFFSET, LIMIT = range(5)
LOWER, UPPER, ROW = range(3)


def _at(builder: Any, array: Any, *indices: Any) -> Any:
    """The address of an entry of a contiguous array, given its leading indices."""
    offset = INDEX(0)
    for index, stride in zip(indices, cgutils.unpack_tuple(builder, array.strides), strict=False):
        offset = builder.add(
            offset, builder.mul(INDEX(index) if isinstance(index, int) else index, stride)
        )
    return builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [offset])


def _load(builder: Any, address: Any, kind: Any, step: Any = None) -> Any:
    pointer = builder.bitcast(address, kind.as_pointer())
    return builder.load(pointer if step is None else builder.gep(pointer, [step]), align=4)


@intrinsic(prefer_literal=True)
def shortlist(
    typing: Any,
    codes: Any,
    fields: Any,
    query_codes: Any,
    query_fields: Any,
    lists: Any,
    lengths: Any,
    place: Any,
    count: Any,
) -> Any:
    """Bound the distances from `count` queries to a tile's rows, and list those within the limit.

    `place` is the tile, one to fetch meanwhile, the first query, and the range of the rows in use.
    """
    if not isinstance(count, types.Literal):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        codes, fields, query_codes, query_fields, lists, lengths = arrays_of(
            context, builder, signature, arguments, 6
        )
        tile, upcoming, first, start, stop = cgutils.unpack_tuple(builder, arguments[6])
        queries = [builder.add(first, INDEX(j)) for j in range(count.literal_value)]
        sums = [
            [cgutils.alloca_once_value(builder, INTS(None)) for _ in range(VECTORS)]
            for _ in queries
        ]
        ahead = cgutils.alloca_once_value(builder, _at(builder, codes, upcoming))
        # As many of the tile's vectors at a time as the registers can hold the sums of.
        step = VECTORS if HAS_AVX512 else max(1, VECTORS // len(queries))
        for some in (range(v, v + step) for v in range(0, VECTORS, step)):
            with cgutils.for_range(builder, cgutils.unpack_tuple(builder, codes.shape)[1]) as loop:
                group = _at(builder, codes, tile, loop.index)
                keys = {v: _load(builder, group, INTS, INDEX(v)) for v in some}
                for _ in some:
                    fetch_line(builder, line := builder.load(ahead))
                    builder.store(builder.gep(line, [INDEX(CACHE_LINE)]), ahead)
                for query, totals in zip(queries, sums, strict=True):
                    word = _load(builder, _at(builder, query_codes, query), INT, loop.index)
                    own = broadcast(builder, word, LANES)
                    for v, key in keys.items():
                        total = add_products(builder, builder.load(totals[v]), key, own)
                        builder.store(total, totals[v])

        rows = [
            lanes_from(builder, builder.add(builder.mul(tile, INDEX(TILE)), INDEX(v * LANES)))
            for v in range(VECTORS)
        ]
        used = [builder.xor(below(builder, r, stop), below(builder, r, start)) for r in rows]
        for query, totals in zip(queries, sums, strict=True):
            scale, square, error, offset, limit = (
                broadcast(
                    builder,
                    _load(builder, _at(builder, query_fields, query, field), ir.FloatType()),
                    LANES,
                )
                for field in range(5)
            )
            length_at = builder.gep(lengths.data, [query])
            length = builder.load(length_at)
            for v, total in enumerate(totals):
                key = [
                    _load(builder, _at(builder, fields, tile, field), FLOATS, INDEX(v))
                    for field in range(3)
                ]
                product = builder.sitofp(
                    builder.sub(builder.load(total), builder.fptosi(offset, INTS)), FLOATS
                )
                operands = (
                    builder.fmul(product, scale),
                    key[SCALE],
                    builder.fadd(square, key[SQUARE]),
                )
                squared = call(builder, "fabs.v16f32", call(builder, "fmuladd.v16f32", *operands))
                distance, slack = (
                    call(builder, "sqrt.v16f32", squared),
                    builder.fadd(error, key[ERROR]),
                )
                lower, upper = builder.fsub(distance, slack), builder.fadd(distance, slack)
                mask = builder.and_(builder.fcmp_ordered("<=", lower, limit), used[v])
                ends = [_at(builder, lists, query, field, length) for field in range(3)]
                length = builder.add(length, append(builder, ends, (lower, upper, rows[v]), mask))
            builder.store(length, length_at)

    return types.void(
        codes, fields, query_codes, query_fields, lists, lengths, place, count
    ), generate


def _tally(builder: Any, entries: Any, length: Any, limit: Any, field: int, step: Any) -> Any:
    """Sum `step(first, mask, sum so far)` over a list's vectors; the mask is field <= limit."""
    limit, total = broadcast(builder, limit, LANES), cgutils.alloca_once_value(builder, INDEX(0))
    with cgutils.for_range_slice(builder, INDEX(0), length, INDEX(LANES)) as (first, _):
        bounds = _load(builder, _at(builder, entries, field, first), FLOATS)
        listed = below(builder, lanes_from(builder, first), length)
        mask = builder.and_(builder.fcmp_ordered("<=", bounds, limit), listed)
        so_far = builder.load(total)
        builder.store(builder.add(so_far, step(first, mask, so_far)), total)
    return builder.load(total)


@intrinsic
def keep_within(typing: Any, entries: Any, length: Any, limit: Any) -> Any:
    """Drop a list's candidates whose lower bound is above the limit; its new length."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (entries,) = arrays_of(context, builder, signature, arguments, 1)

        def keep(first: Any, mask: Any, kept: Any) -> Any:
            values = [_load(builder, _at(builder, entries, f, first), FLOATS) for f in range(3)]
            return append(builder, [_at(builder, entries, f, kept) for f in range(3)], values, mask)

        return _tally(builder, entries, arguments[1], arguments[2], LOWER, keep)

    return types.int64(entries, types.int64, types.float32), generate


@intrinsic
def count_within(typing: Any, entries: Any, length: Any, limit: Any) -> Any:
    """How many of a list's candidates have an upper bound within the limit."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (entries,) = arrays_of(context, builder, signature, arguments, 1)
        length, limit = arguments[1:]
        return _tally(builder, entries, length, limit, UPPER, lambda *s: lanes_set(builder, s[1]))

    return types.int64(entries, types.int64, types.float32), generate
