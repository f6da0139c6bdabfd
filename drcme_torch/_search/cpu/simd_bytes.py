"""Two steps of the search over codes that each kind of processor does in its own way."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ..._runtime.compiling import HAS_AVX2, HAS_AVX512, HAS_VNNI
from ..._runtime.llvm import call, each_bit, halves, picked, store
from .simd import INT, INTS, LANES, lanes_set

# Without VNNI, x86 sums pairs of products in 16 bits, which larger query codes would overflow.
# Short codes keep the whole sum in 16 bits, which is twice as fast. It fits while the product of
# their lengths does, and rounding MAX_AXES numbers adds at most 8 to a length.
SUMS_IN_16_BITS, MAX_AXES = HAS_AVX2 and not HAS_VNNI, 256
# The largest entry of a code, and the greatest length of a short one before it is rounded.
KEY_RANGE = 127, 205.0 if SUMS_IN_16_BITS else 1e9
QUERY_RANGE = (64, 145.0) if SUMS_IN_16_BITS else KEY_RANGE


def add_products(builder: Any, total: Any, keys: Any, query: Any, narrow: bool) -> Any:
    """Add to each lane the products of its four unsigned key bytes and signed query bytes.

    If `narrow`, each half of a lane takes two of them, and may wrap around.
    """
    if HAS_AVX512:
        return _add_on_x86(builder, total, keys, query, narrow)
    if not HAS_AVX2:
        return _add_anywhere(builder, total, keys, query)
    parts = zip(*(halves(builder, vector) for vector in (total, keys, query)), strict=True)
    low, high = (_add_on_x86(builder, sums, own, other, narrow) for sums, own, other in parts)
    return picked(builder, low, high, range(LANES))


def _add_on_x86(builder: Any, total: Any, keys: Any, query: Any, narrow: bool) -> Any:
    lanes = total.type.count
    if HAS_VNNI:
        return call(builder, f"x86.avx512.vpdpbusd.{32 * lanes}", total, keys, query)
    name = "x86.avx512.pmadd{}.512" if HAS_AVX512 else "x86.avx2.pmadd{}"
    by_bytes, by_shorts = ("ubs.w", "w.d") if HAS_AVX512 else (".ub.sw", ".wd")
    shorts, octets = (ir.VectorType(ir.IntType(bits), 32 * lanes // bits) for bits in (16, 8))
    factors = (builder.bitcast(vector, octets) for vector in (keys, query))
    pairs = call(builder, name.format(by_bytes), *factors, result=shorts)
    if narrow:
        return builder.bitcast(builder.add(builder.bitcast(total, shorts), pairs), total.type)
    sums = call(builder, name.format(by_shorts), pairs, shorts(1), result=total.type)
    return builder.add(total, sums)


def _add_anywhere(builder: Any, total: Any, keys: Any, query: Any) -> Any:
    """As products of 16-bit numbers that are summed in pairs, which any processor does at once."""
    shorts, wide = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))
    keys, query, byte = builder.bitcast(keys, shorts), builder.bitcast(query, shorts), shorts(8)
    low = builder.and_(keys, shorts(255)), builder.ashr(builder.shl(query, byte), byte)
    for pair in (low, (builder.lshr(keys, byte), builder.ashr(query, byte))):
        products = builder.mul(*(builder.sext(factor, wide) for factor in pair))
        sides = (picked(builder, products, products, range(s, 2 * LANES, 2)) for s in (0, 1))
        total = builder.add(total, builder.add(*sides))
    return total


def append(builder: Any, ends: Sequence[Any], values: Sequence[Any], mask: Any) -> Any:
    """Store the lanes that the mask picks; their number. The addresses need room for all."""
    count, values = lanes_set(builder, mask), [builder.bitcast(value, INTS) for value in values]
    ends = [builder.bitcast(end, INT.as_pointer()) for end in ends]
    if HAS_AVX512:
        for end, value in zip(ends, values, strict=True):
            store(
                builder, call(builder, "x86.avx512.mask.compress.v16i32", value, value, mask), end
            )
    elif HAS_AVX2:
        _append_by_table(builder, ends, values, mask)
    else:
        with each_bit(builder, builder.bitcast(mask, ir.IntType(LANES))) as (turn, lane):
            for end, value in zip(ends, values, strict=True):
                store(builder, builder.extract_element(value, lane), end, turn)
    return count


def _append_by_table(builder: Any, ends: Sequence[Any], values: Sequence[Any], mask: Any) -> None:
    """For each mask of eight lanes, a table has the order that puts the chosen ones first."""
    size, byte = LANES // 2, ir.IntType(8)
    table = builder.module.globals.get("orders")
    if table is None:
        orders = ([i for i in range(size) if bits >> i & 1] for bits in range(2**size))
        rows = [ir.VectorType(byte, size)((order + [0] * size)[:size]) for order in orders]
        table = cgutils.global_constant(builder, "orders", ir.Constant.literal_array(rows))
    for own, *parts in zip(*(halves(builder, v) for v in (mask, *values)), strict=True):
        entry = builder.gep(table, [INT(0), builder.zext(builder.bitcast(own, byte), INT)])
        order = builder.zext(builder.load(entry), parts[0].type)
        for end, part in zip(ends, parts, strict=True):
            store(builder, call(builder, "x86.avx2.permd", part, order), end)
        ends = [builder.gep(end, [lanes_set(builder, own)]) for end in ends]
