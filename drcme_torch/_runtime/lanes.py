"""Numbers of eight queries at once, so that one kernel's arithmetic fills the vector registers.

A local problem is too short to vectorise along its rows. So a kernel takes a *group* of queries,
one in each lane, and has `where` in place of branches. The same source also compiles for plain
numbers, where a group is one query; the type of the kernel's workspace decides. No lane's result
depends on another's.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from .arrays import Array, empty
from .compiling import compiled, inlined
from .elementwise import Value
from .kernels import launch
from .lane_type import FLOATS, LANES, MASK, WIDTH, Wide
from .llvm import keep_rolled
from .teams import meet, own

# Up to this many numbers a query, a group may have room for more queries than there are.
SPARE_ROOM = 2**17
BYTES = 8 * WIDTH


def launch_groups(
    kernel: Any,
    *arguments: Any,
    spaces: Sequence[Sequence[int]],
    work: int,
    wide: bool = True,
    in_teams: bool = True,
) -> None:
    """`launch` over the groups of the first argument's queries, with a workspace of each shape."""
    like, count = arguments[0], len(arguments[0])
    is_affordable = count >= WIDTH // 2 or sum(map(math.prod, spaces)) <= SPARE_ROOM
    if wide and is_affordable and has_lanes(like):
        count = groups_of(count)
        made = [workspace(count, *shape) for shape in spaces]
    else:
        made = [empty(like, (count, *shape)) for shape in spaces]
    launch(kernel, count, *arguments, *made, work=work, in_teams=in_teams)


def groups_of(queries: int) -> int:
    return -(-queries // WIDTH)


def has_lanes(array: Array) -> bool:
    return type(array) is ndarray or array.is_cpu


def workspace(count: int, *shape: int) -> ndarray:
    """Room for lanes, with some to spare at its end, so that `opened` can align them."""
    return np.empty((count + 1, *shape, BYTES), np.uint8)[:count]


def _unchanged(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return values[0]


def _view(context: Any, builder: Any, signature: Any, array: Any, offset: Any) -> Any:
    """The first argument's leading dimensions as the result's type, this many bytes on."""
    old = context.make_array(signature.args[0])(context, builder, array)
    kind = signature.return_type
    new = context.make_array(kind)(context, builder)
    context.populate_array(
        new,
        data=cgutils.pointer_add(builder, old.data, offset, new.data.type),
        shape=cgutils.unpack_tuple(builder, old.shape)[: kind.ndim],
        strides=cgutils.unpack_tuple(builder, old.strides)[: kind.ndim],
        itemsize=context.get_abi_sizeof(context.get_data_type(kind.dtype)),
        meminfo=None,
    )
    return new._getvalue()


@intrinsic
def opened(typing: Any, space: Any) -> Any:
    """A workspace as an array of lanes, or of plain numbers."""
    if space.dtype == types.float64:
        return space(space), _unchanged

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(space)(context, builder, values[0]).data
        address = builder.ptrtoint(data, cgutils.intp_t)
        offset = builder.and_(builder.neg(address), address.type(BYTES - 1))
        return _view(context, builder, signature, values[0], offset)

    return types.Array(LANES, space.ndim - 1, "C")(space), generate


@intrinsic
def in_lane(typing: Any, space: Any, lane: Any) -> Any:
    """One query's part of an opened workspace, as an array of plain numbers."""
    if space.dtype == types.float64:
        return space(space, lane), _unchanged
    result = types.Array(types.float64, space.ndim, "A")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        offset = builder.mul(values[1], values[1].type(8))
        return _view(context, builder, signature, values[0], offset)

    return result(space, types.intp), generate


@intrinsic
def width_of(typing: Any, space: Any) -> Any:
    width = WIDTH if space.dtype == LANES else 1
    return types.intp(space), lambda context, *_: context.get_constant(types.intp, width)


@inlined
def group_at(space: ndarray, number: int) -> slice:
    """The queries of the group with this number, given an opened workspace."""
    return slice(number * width_of(space), (number + 1) * width_of(space))


@compiled
def load(block: ndarray, count: int, values: ndarray) -> None:
    """Fill `values` from the first columns of a group's (G, M). A short one repeats its last."""
    for i in own(count):
        values[i] = gathered(values, block[:, i])
    meet()


@compiled
def store(values: ndarray, count: int, block: ndarray) -> None:
    """The reverse of `load`."""
    for i in own(count):
        scatter(values[i], block[:, i])


@intrinsic
def gathered(typing: Any, space: Any, column: Any) -> Any:
    """As `load`, for one float64 number a query."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, packed = context.make_array(column)(context, builder, values[1]), FLOATS(None)
        if space.dtype != LANES:
            return builder.load(array.data)
        keep_rolled(builder)
        count, stride = (builder.extract_value(t, 0) for t in (array.shape, array.strides))
        last = builder.sub(count, count.type(1))
        for lane in map(count.type, range(WIDTH)):
            query = builder.select(builder.icmp_signed("<", lane, count), lane, last)
            address = cgutils.pointer_add(builder, array.data, builder.mul(query, stride))
            packed = builder.insert_element(packed, builder.load(address), lane)
        return packed

    return space.dtype(space, column), generate


@intrinsic
def lane_of(typing: Any, value: Any, lane: Any) -> Any:
    """One query's number, or its entry of a mask."""
    if not isinstance(value, Wide):
        return value(value, lane), _unchanged

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        keep_rolled(builder)
        return builder.extract_element(*values)

    return value.plain(value, lane), generate


@inlined
def scatter(value: Value, column: ndarray) -> None:
    """Write a group's numbers."""
    for lane in range(len(column)):
        column[lane] = lane_of(value, lane)


@intrinsic
def any_of(typing: Any, mask: Any) -> Any:
    """Whether it holds in any lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.is_true(builder, builder.bitcast(values[0], ir.IntType(WIDTH)))

    return types.boolean(mask), generate if mask == MASK else _unchanged


@intrinsic
def zero_like(typing: Any, value: Any) -> Any:
    """A sum that starts from a plain 0 has each function that takes it compiled twice."""
    return value(value), lambda context, *_: context.get_constant_null(value)
