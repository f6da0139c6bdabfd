"""The inner loops that write and read a query's list of candidates."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..._runtime.compiling import HAS_AVX512
from ..._runtime.llvm import address_of, arrays_of, broadcast, call, each_bit, entry_at, load, store
from .simd import FLOAT, FLOATS, INDEX, INT, LANES, below, lanes_from, lanes_set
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
    held, bits = cgutils.alloca_once(builder, FLOATS, len(rows.squares)), INDEX(0)
    limit = broadcast(builder, builder.fadd(limit, rows.own_error), LANES)
    for v, square in enumerate(rows.squares):
        store(builder, square, held, v)
        reach = builder.fadd(limit, load(builder, rows.errors, FLOATS, v))
        reach = builder.fmul(reach, call(builder, "fabs.v16f32", reach))  # A limit can be negative.
        close = builder.bitcast(builder.fcmp_ordered("<=", square, reach), ir.IntType(LANES))
        bits = builder.or_(bits, builder.shl(builder.zext(close, INDEX), INDEX(v * LANES)))
    bits, before = builder.and_(bits, rows.used), builder.load(length_at)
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


def _tally(builder: Any, entries: Any, length: Any, limit: Any, field: Any, step: Any) -> Any:
    """Sum `step(first, mask, sum so far)` over a list's vectors; the mask is field <= limit."""
    limit, total = broadcast(builder, limit, LANES), cgutils.alloca_once_value(builder, INDEX(0))
    with cgutils.for_range_slice(builder, INDEX(0), length, INDEX(LANES)) as (first, _):
        bounds = load(builder, address_of(builder, entries, field, first), FLOATS)
        listed = below(builder, lanes_from(builder, first), length)
        mask = builder.and_(builder.fcmp_ordered("<=", bounds, limit), listed)
        so_far = builder.load(total)
        builder.store(builder.add(so_far, step(first, mask, so_far)), total)
    return builder.load(total)


@intrinsic
def copy_between(typing: Any, entries: Any, into: Any, length: Any, low: Any, limit: Any) -> Any:
    """Copy the candidates whose lower bound is in (low, limit]; their number. Lists can be one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        entries, into = arrays_of(context, builder, signature, arguments, 2)
        length, low, limit = arguments[2:]

        def keep(first: Any, mask: Any, kept: Any) -> Any:
            values = [
                load(builder, address_of(builder, entries, f, first), FLOATS) for f in range(3)
            ]
            above = builder.fcmp_ordered(">", values[LOWER], broadcast(builder, low, LANES))
            ends = [address_of(builder, into, f, kept) for f in range(3)]
            return append(builder, ends, values, builder.and_(mask, above))

        return _tally(builder, entries, length, limit, LOWER, keep)

    return types.int64(entries, into, types.int64, types.float32, types.float32), generate


@intrinsic
def count_within(typing: Any, entries: Any, field: Any, length: Any, limit: Any) -> Any:
    """How many of a list's candidates have this bound within the limit."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (entries,) = arrays_of(context, builder, signature, arguments, 1)
        field, length, limit = arguments[1:]
        return _tally(builder, entries, length, limit, field, lambda *s: lanes_set(builder, s[1]))

    return types.int64(entries, types.int64, types.int64, types.float32), generate
