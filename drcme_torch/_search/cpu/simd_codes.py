"""The inner loops of the search over 8-bit codes."""

import itertools
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..._runtime.compiling import HAS_AVX512, HAS_VNNI
from ..._runtime.llvm import address_of, arrays_of, broadcast, call, load, store
from .simd import CACHE_LINE, FLOAT, FLOATS, INDEX, INT, INTS, LANES, fetch_line
from .simd_bytes import SUMS_IN_16_BITS, add_products

VECTORS = 4
TILE = LANES * VECTORS  # The rows whose codes are interleaved,
GROUP = 4  # this many coordinates at a time.
FETCHING = 8
SCALE, SQUARE, ERROR, OFFSET, LIMIT = range(5)  # The fields of a coded vector.


@intrinsic(prefer_literal=True)
def find_squares(
    typing: Any,
    codes: Any,
    fields: Any,
    query_codes: Any,
    query_fields: Any,
    held: Any,
    place: Any,
    count: Any,
) -> Any:
    """Store in `held[query, slot]` the squares between `count` coded queries and a tile's rows.

    `place` is the tile, one to fetch meanwhile, the first query, the slot, and whether the codes
    are short. With VNNI the fetching slows the products, so only `FETCHING` queries do it.
    """
    if not isinstance(count, types.Literal):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        codes, fields, query_codes, query_fields, held = arrays_of(
            context, builder, signature, arguments, 5
        )
        tile, upcoming, first, slot, is_short = cgutils.unpack_tuple(builder, arguments[5])
        queries = [builder.add(first, INDEX(j)) for j in range(count.literal_value)]
        owns = [
            [load(builder, address_of(builder, query_fields, query, f), FLOAT) for f in range(5)]
            for query in queries
        ]
        sums = [[cgutils.alloca_once(builder, INTS) for _ in range(VECTORS)] for _ in queries]
        words = [address_of(builder, query_codes, query) for query in queries]
        operands = codes, tile, upcoming, words, [own[OFFSET] for own in owns], sums
        if SUMS_IN_16_BITS:
            with builder.if_else(is_short) as branches:
                for branch, narrow in zip(branches, (True, False), strict=True):
                    with branch:
                        _multiply(builder, *operands, narrow=narrow)
        elif HAS_VNNI and len(queries) > 1:
            with builder.if_else(builder.icmp_signed("<", first, INDEX(FETCHING))) as branches:
                for branch, fetches in zip(branches, (True, False), strict=True):
                    with branch:
                        _multiply(builder, *operands, fetches=fetches)
        else:
            _multiply(builder, *operands)

        key_fields = [address_of(builder, fields, tile, field) for field in range(3)]
        for query, own, totals in zip(queries, owns, sums, strict=True):
            for v, total in enumerate(totals):
                squares = _squares(builder, builder.load(total), own, key_fields, INDEX(v))
                store(builder, squares, address_of(builder, held, query, slot), v)

    return types.void(codes, fields, query_codes, query_fields, held, place, count), generate


def _multiply(
    builder: Any,
    codes: Any,
    tile: Any,
    upcoming: Any,
    queries: list[Any],
    offsets: list[Any],
    sums: list[list[Any]],
    narrow: bool = False,
    fetches: bool = True,
) -> None:
    """Store in `sums` the products of the queries' codes and a tile's, less the offsets."""
    for offset, totals in zip(offsets, sums, strict=True):
        start = builder.neg(builder.fptosi(offset, INT))
        start = builder.and_(start, INT(0xFFFF)) if narrow else start
        for total in totals:
            builder.store(broadcast(builder, start, LANES), total)
    ahead = cgutils.alloca_once_value(builder, address_of(builder, codes, upcoming))
    # As many of the tile's vectors at a time as the registers can hold the sums of.
    step = VECTORS if HAS_AVX512 else max(1, VECTORS // len(queries))
    for some in (range(v, v + step) for v in range(0, VECTORS, step)):
        with cgutils.for_range(builder, cgutils.unpack_tuple(builder, codes.shape)[1]) as loop:
            group = address_of(builder, codes, tile, loop.index)
            keys = {v: load(builder, group, INTS, INDEX(v)) for v in some}
            for _ in some if fetches else ():
                fetch_line(builder, line := builder.load(ahead))
                builder.store(builder.gep(line, [INDEX(CACHE_LINE)]), ahead)
            for query, totals in zip(queries, sums, strict=True):
                own = broadcast(builder, load(builder, query, INT, loop.index), LANES)
                for v, key in keys.items():
                    total = add_products(builder, builder.load(totals[v]), key, own, narrow)
                    builder.store(total, totals[v])
    for total in itertools.chain(*sums) if narrow else ():
        both = builder.load(total)
        builder.store(builder.ashr(builder.add(both, builder.shl(both, INTS(16))), INTS(16)), total)


def _squares(builder: Any, total: Any, own: list[Any], key_fields: list[Any], vector: Any) -> Any:
    """The squared distances between rounded vectors. Rounding can make them slightly negative."""
    scale, square = (broadcast(builder, own[f], LANES) for f in (SCALE, SQUARE))
    scales, squares = (load(builder, key_fields[f], FLOATS, vector) for f in (SCALE, SQUARE))
    product = builder.sitofp(total, FLOATS)
    operands = builder.fmul(product, scale), scales, builder.fadd(square, squares)
    return call(builder, "fmuladd.v16f32", *operands)
