"""The inner loops that write and read a query's list of candidates."""

import math
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..._runtime.llvm import (
    address_of,
    arrays_of,
    broadcast,
    call,
    entry_at,
    load,
    short_loop,
    store,
)
from .simd import FLOAT, FLOATS, INDEX, INT, INTS, LANES, below, joined_bits, lanes_from
from .simd_bytes import append
from .simd_codes import ERROR, TILE, VECTORS

LOWER, UPPER, ROW = range(3)  # The fields of a list.


@intrinsic
def close_rows(typing: Any, squares: Any, errors: Any, limit: Any) -> Any:
    """A bit for each row of a tile whose distance, less its error, is within the limit."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        squares, errors = arrays_of(context, builder, signature, arguments, 2)
        limit, masks = broadcast(builder, arguments[2], LANES), []
        for v in range(VECTORS):
            reach = builder.fadd(limit, load(builder, errors.data, FLOATS, v))
            reach = builder.fmul(reach, call(builder, "fabs.v16f32", reach))  # It can be negative.
            masks.append(builder.fcmp_ordered("<=", load(builder, squares.data, FLOATS, v), reach))
        return joined_bits(builder, masks)

    return types.int64(squares, errors, types.float32), generate


@intrinsic
def nearest_in_lanes(
    typing: Any, held: Any, tiles: Any, fields: Any, squares: Any, errors: Any, slots: Any
) -> Any:
    """For each lane of a tile, its least square in a range of slots, and that row's error.

    They go where the first of those slots would lie in `squares` and `errors`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        held, tiles, fields, *results = arrays_of(context, builder, signature, arguments, 5)
        bounds = cgutils.unpack_tuple(builder, arguments[5])
        start = builder.mul(bounds[0], INDEX(TILE))
        for some in (range(v, v + 2) for v in range(0, VECTORS, 2)):
            least = {
                v: [cgutils.alloca_once_value(builder, FLOATS(x)) for x in (math.inf, 0.0)]
                for v in some
            }
            with cgutils.for_range_slice(builder, *bounds) as (slot, _):
                tile = load(builder, tiles.data, INDEX, slot)
                own = address_of(builder, held, slot), address_of(builder, fields, tile, ERROR)
                for v, kept in least.items():
                    new = [load(builder, address, FLOATS, v) for address in own]
                    is_less = builder.fcmp_ordered("<", new[0], builder.load(kept[0]))
                    for value, old in zip(new, kept, strict=True):
                        builder.store(builder.select(is_less, value, builder.load(old)), old)
            for v, kept in least.items():
                for value, result in zip(kept, results, strict=True):
                    store(
                        builder,
                        builder.load(value),
                        entry_at(builder, result.data, FLOAT, start),
                        v,
                    )

    return types.void(held, tiles, fields, squares, errors, slots), generate


@intrinsic
def copy_between(typing: Any, entries: Any, into: Any, length: Any, low: Any, limit: Any) -> Any:
    """Copy the candidates whose lower bound is in (low, limit]; their number. Lists can be one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        entries, into = arrays_of(context, builder, signature, arguments, 2)
        length, kept = arguments[2], cgutils.alloca_once_value(builder, INDEX(0))
        low, limit = (broadcast(builder, bound, LANES) for bound in arguments[3:])
        with cgutils.for_range_slice(builder, INDEX(0), length, INDEX(LANES)) as (first, _):
            values = [
                load(builder, address_of(builder, entries, f, first), FLOATS) for f in range(3)
            ]
            mask = below(builder, lanes_from(builder, first), length)
            for sign, bound in (">", low), ("<=", limit):
                mask = builder.and_(mask, builder.fcmp_ordered(sign, values[LOWER], bound))
            ends = [address_of(builder, into, f, builder.load(kept)) for f in range(3)]
            builder.store(
                builder.add(builder.load(kept), append(builder, ends, values, mask)), kept
            )
        return builder.load(kept)

    return types.int64(entries, into, types.int64, types.float32, types.float32), generate


@intrinsic
def count_within(typing: Any, bounds: Any, length: Any, limit: Any) -> Any:
    """How many of the first `length` bounds, rounded up to whole vectors, are within the limit."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (bounds,) = arrays_of(context, builder, signature, arguments, 1)
        limits = broadcast(builder, arguments[2], LANES)
        # Each lane keeps its own count, since without AVX-512 a mask is slow to turn into bits.
        counts = cgutils.alloca_once_value(builder, INTS(None))
        with short_loop(builder, arguments[1], LANES) as first:
            values = load(builder, entry_at(builder, bounds.data, FLOAT, first), FLOATS)
            is_within = builder.sext(builder.fcmp_ordered("<=", values, limits), INTS)
            builder.store(builder.sub(builder.load(counts), is_within), counts)
        total = call(builder, "vector.reduce.add.v16i32", builder.load(counts), result=INT)
        return builder.zext(total, INDEX)

    return types.int64(bounds, types.int64, types.float32), generate
