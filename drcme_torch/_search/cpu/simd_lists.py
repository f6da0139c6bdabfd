"""The inner loops that write and read a query's list of candidates."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..._runtime.compiling import HAS_AVX512
from ..._runtime.llvm import address_of, arrays_of, broadcast, call, each_bit, entry_at, load, store
from .simd import FLOAT, FLOATS, INDEX, INT, LANES, below, count_where, joined_bits, lanes_from
from .simd_bytes import append

LOWER, UPPER, ROW = range(3)  # The fields of a list.


class Rows(NamedTuple):
    """A tile's rows as one query sees them."""

    squares: list[Any]  # Vectors of squared distances between rounded vectors.
    own_error: Any
    errors: Any  # The address of the rows' own.
    top: Any  # The first row.
    used: Any  # A bit for each row that is in use.

    def entries(self, builder: Any, v: int) -> tuple[Any, Any, Any]:
        """The fields of a list for one of the vectors."""
        own, others = (
            broadcast(builder, self.own_error, LANES),
            load(builder, self.errors, FLOATS, v),
        )
        rows = lanes_from(builder, builder.add(self.top, INDEX(v * LANES)))
        return *_bounds(builder, self.squares[v], builder.fadd(own, others)), rows


def _bounds(builder: Any, square: Any, slack: Any) -> tuple[Any, Any]:
    kind = "v16f32" if square.type == FLOATS else "f32"
    distance = call(builder, f"sqrt.{kind}", call(builder, f"fabs.{kind}", square))
    return builder.fsub(distance, slack), builder.fadd(distance, slack)


def _list_by_vectors(builder: Any, rows: Rows, limit: Any, ends: list[Any], length_at: Any) -> None:
    """Without a branch, for a processor that packs chosen lanes in one instruction."""
    limit, length = broadcast(builder, limit, LANES), builder.load(length_at)
    for v in range(len(rows.squares)):
        values = rows.entries(builder, v)
        close = builder.fcmp_ordered("<=", values[LOWER], limit)
        used = builder.trunc(builder.lshr(rows.used, INDEX(v * LANES)), ir.IntType(LANES))
        mask = builder.and_(close, builder.bitcast(used, close.type))
        places = [entry_at(builder, end, INT, length) for end in ends]
        length = builder.add(length, append(builder, places, values, mask))
    builder.store(length, length_at)


def _list_one_by_one(builder: Any, rows: Rows, limit: Any, ends: list[Any], length_at: Any) -> None:
    """Compare squares, so that only the few close rows cost a root and a write."""
    held, masks = cgutils.alloca_once(builder, FLOATS, len(rows.squares)), []
    limit = broadcast(builder, builder.fadd(limit, rows.own_error), LANES)
    for v, square in enumerate(rows.squares):
        store(builder, square, held, v)
        reach = builder.fadd(limit, load(builder, rows.errors, FLOATS, v))
        reach = builder.fmul(reach, call(builder, "fabs.v16f32", reach))  # A limit can be negative.
        masks.append(builder.fcmp_ordered("<=", square, reach))
    bits, before = builder.and_(joined_bits(builder, masks), rows.used), builder.load(length_at)
    builder.store(builder.add(before, builder.ctpop(bits)), length_at)
    ends = [entry_at(builder, end, INT, before) for end in ends]
    with builder.if_else(builder.icmp_signed("==", bits, INDEX(-1))) as (every_row, some_rows):
        with every_row:  # As before the first limit.
            for v in range(len(rows.squares)):
                for end, value in zip(ends, rows.entries(builder, v), strict=True):
                    store(builder, value, end, v)
        with some_rows, each_bit(builder, bits) as (turn, lane):
            slack = builder.fadd(rows.own_error, load(builder, rows.errors, FLOAT, lane))
            row = builder.trunc(builder.add(rows.top, lane), INT)
            values = *_bounds(builder, load(builder, held, FLOAT, lane), slack), row
            for end, value in zip(ends, values, strict=True):
                store(builder, value, end, turn)


# Append the rows whose lower bound is within the limit.
list_close = _list_by_vectors if HAS_AVX512 else _list_one_by_one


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
        return count_where(builder, bounds.data, arguments[1], "<=", arguments[2], LANES)

    return types.int64(bounds, types.int64, types.float32), generate
