"""What the intrinsics of the search and of the lanes share, for writing LLVM code."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils


def arrays_of(context: Any, builder: Any, signature: Any, arguments: Any, count: int) -> list[Any]:
    """The first `count` arguments of an intrinsic, which are arrays."""
    pairs = zip(signature.args[:count], arguments, strict=False)
    return [context.make_array(kind)(context, builder, value) for kind, value in pairs]


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    """A vector with this value in every lane."""
    empty, index = ir.VectorType(value.type, lanes)(ir.Undefined), ir.IntType(32)
    first = builder.insert_element(empty, value, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, lanes)(None))


def call(builder: Any, name: str, *operands: Any, flags: tuple[str, ...] = ()) -> Any:
    """An LLVM intrinsic whose result has the type of its first operand."""
    kind = ir.FunctionType(operands[0].type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, operands, fastmath=flags)
