"""What the intrinsics of the search and of the lanes share, for writing LLVM code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def arrays_of(context: Any, builder: Any, signature: Any, arguments: Any, count: int) -> list[Any]:
    """The first `count` arguments of an intrinsic, which are arrays."""
    pairs = zip(signature.args[:count], arguments, strict=False)
    return [context.make_array(kind)(context, builder, value) for kind, value in pairs]


def keep_rolled(builder: Any) -> None:
    """Unroll none of this function's loops, which would slow the compiler more than it gains."""
    builder.function.attributes.add("optsize")


@intrinsic
def rolled(typing: Any) -> Any:
    """`keep_rolled`, for a kernel's function to call."""
    return types.void(), lambda context, builder, *_: keep_rolled(builder)


@contextmanager
def short_loop(builder: Any, stop: Any, step: int) -> Iterator[Any]:
    """A loop from 0 that LLVM does not unroll, which would gain nothing and slow the compiler."""
    with cgutils.for_range_slice(builder, stop.type(0), stop, stop.type(step)) as (index, _):
        yield index
        last = builder.block
    module = builder.module
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = identity, hint
    last.terminator.set_metadata("llvm.loop", identity)


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    """A vector with this value in every lane."""
    empty, index = ir.VectorType(value.type, lanes)(ir.Undefined), ir.IntType(32)
    first = builder.insert_element(empty, value, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, lanes)(None))


def call(
    builder: Any, name: str, *operands: Any, flags: tuple[str, ...] = (), result: Any = None
) -> Any:
    """An LLVM intrinsic. By default its result has the type of its first operand."""
    kind = ir.FunctionType(result or operands[0].type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, operands, fastmath=flags)


def halves(builder: Any, vector: Any) -> list[Any]:
    size = vector.type.count // 2
    return [picked(builder, vector, vector, range(first, first + size)) for first in (0, size)]


def picked(builder: Any, first: Any, second: Any, places: Sequence[int]) -> Any:
    """A vector of the entries at these places of two vectors, end to end."""
    order = ir.VectorType(ir.IntType(32), len(places))(list(places))
    return builder.shuffle_vector(first, second, order)
