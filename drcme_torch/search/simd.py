"""The inner loop of the CPU search, written in LLVM vectors so that it stays in registers.

Numba alone vectorises it to a fraction of this speed, and a BLAS product would write every score
to memory only for the search to read it back.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16
# ROWS x VECTORS sums fill three quarters of the vector registers.
ROWS = 6
VECTORS = 4 if binding.get_host_cpu_features().get("avx512f") else 1

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INDEX = ir.IntType(64)


@intrinsic(prefer_literal=True)
def mark_close(
    typing: Any, panel: Any, limits: Any, tile: Any, norms: Any, marks: Any, vectors: Any
) -> Any:
    """Compare ROWS keys with `vectors` x LANES queries, and tell whether any pair is close.

    Bit j of marks[i] is set unless norms[i] + tile[i] . panel[:, j] > limits[j].
    """
    if not isinstance(vectors, types.IntegerLiteral):
        return None
    count = vectors.literal_value

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        panel, limits, tile, norms, marks = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:5], arguments, strict=False)
        )
        width, stride = cgutils.unpack_tuple(builder, panel.shape)
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_FLOATS, [_FLOATS] * 3), f"llvm.fmuladd.v{LANES}f32"
        )

        def load_vectors(start: Any) -> list[Any]:
            pointer = builder.bitcast(start, _FLOATS.as_pointer())
            return [builder.load(builder.gep(pointer, [_INDEX(v)]), align=4) for v in range(count)]

        def broadcast(array: Any, offset: Any) -> Any:
            value = builder.load(builder.gep(array.data, [offset]))
            first = builder.insert_element(_FLOATS(ir.Undefined), value, _INDEX(0))
            return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

        sums = [
            [cgutils.alloca_once_value(builder, broadcast(norms, _INDEX(i))) for _ in range(count)]
            for i in range(ROWS)
        ]
        with cgutils.for_range(builder, width) as loop:
            queries = load_vectors(builder.gep(panel.data, [builder.mul(loop.index, stride)]))
            for i, row in enumerate(sums):
                key = broadcast(tile, builder.add(builder.mul(_INDEX(i), width), loop.index))
                for query, total in zip(queries, row, strict=True):
                    product = builder.call(multiply_add, [key, query, builder.load(total)])
                    builder.store(product, total)

        bounds = load_vectors(limits.data)
        any_bits = _INDEX(0)
        for i, row in enumerate(sums):
            bits = _INDEX(0)
            for v, (bound, total) in enumerate(zip(bounds, row, strict=True)):
                close = builder.fcmp_unordered("<=", builder.load(total), bound)
                lanes = builder.zext(builder.bitcast(close, ir.IntType(LANES)), _INDEX)
                bits = builder.or_(bits, builder.shl(lanes, _INDEX(v * LANES)))
            builder.store(bits, builder.gep(marks.data, [_INDEX(i)]))
            any_bits = builder.or_(any_bits, bits)
        return builder.icmp_unsigned("!=", any_bits, _INDEX(0))

    return types.boolean(panel, limits, tile, norms, marks, vectors), generate


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """The position of the lowest set bit of a nonzero int64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return types.int64(types.int64), generate
