"""What the intrinsics of the search and of the lanes share, for writing LLVM code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def arrays_of(context: Any, builder: Any, signature: Any, arguments: Any, count: int) -> list[Any]:
    """The first `count` arguments of an intrinsic, which are contiguous arrays."""
    assert all(kind.layout == "C" for kind in signature.args[:count]), "it would read other numbers"
    pairs = zip(signature.args[:count], arguments, strict=False)
    return [context.make_array(kind)(context, builder, value) for kind, value in pairs]


def address_of(builder: Any, array: Any, *indices: Any) -> Any:
    """The address of an entry of a contiguous array, given its leading indices."""
    offset = cgutils.intp_t(0)
    for index, stride in zip(indices, cgutils.unpack_tuple(builder, array.strides), strict=False):
        index = stride.type(index) if isinstance(index, int) else index
        offset = builder.add(offset, builder.mul(index, stride))
    return builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [offset])


def entry_at(builder: Any, address: Any, kind: Any, step: Any) -> Any:
    """A pointer to the entry of this kind that lies `step` entries further."""
    step = cgutils.intp_t(step) if isinstance(step, int) else step
    return builder.gep(builder.bitcast(address, kind.as_pointer()), [step])


def load(builder: Any, address: Any, kind: Any, step: Any = 0) -> Any:
    return builder.load(entry_at(builder, address, kind, step), align=4)


def store(builder: Any, value: Any, address: Any, step: Any = 0) -> None:
    builder.store(value, entry_at(builder, address, value.type, step), align=4)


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


@contextmanager
def each_bit(builder: Any, bits: Any) -> Iterator[tuple[Any, Any]]:
    """A loop over an integer's set bits: how many came before, and each one's position."""
    body, after = builder.append_basic_block("bit"), builder.append_basic_block("no_bit")
    left, turns = (cgutils.alloca_once_value(builder, value) for value in (bits, bits.type(0)))
    builder.cbranch(cgutils.is_true(builder, bits), body, after)
    builder.position_at_end(body)
    bits, turn = builder.load(left), builder.load(turns)
    yield turn, builder.cttz(bits, cgutils.true_bit)
    builder.store(builder.add(turn, bits.type(1)), turns)
    builder.store(rest := builder.and_(bits, builder.sub(bits, bits.type(1))), left)
    builder.cbranch(cgutils.is_true(builder, rest), body, after)
    builder.position_at_end(after)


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
