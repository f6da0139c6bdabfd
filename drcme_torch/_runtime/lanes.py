"""Numbers of eight queries at once, so that one kernel's arithmetic fills the vector registers.

A local problem is too short to vectorise along its rows. So a kernel takes a *group* of queries,
one in each lane, and has `where` in place of branches. The same source also compiles for plain
numbers, where a group is one query; the type of the kernel's workspace decides. No lane's result
depends on another's.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_cast
from numba.core.typeconv import Conversion
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
)
from numpy import ndarray
from torch import Tensor

from .compiling import compiled
from .kernels import launch

WIDTH = 8
SPARE_ROOM = 2**17  # Up to this many numbers a query, a group may have lanes that it does not need.
Value = Any  # A number, or one in each lane. A comparison of two gives a mask.

_FLOATS, _BITS = ir.VectorType(ir.DoubleType(), WIDTH), ir.VectorType(ir.IntType(1), WIDTH)
# Without them Numba would add its own flags, and reorder a sum by the length of the group's loop.
_FLAGS = ("contract", "nsz")


def launch_groups(
    kernel: Any, *arguments: Any, spaces: Sequence[Sequence[int]], work: int, wide: bool = True
) -> None:
    """`launch` over the groups of the first argument's queries, with a workspace of each shape."""
    like, count = arguments[0], len(arguments[0])
    made: list[Any]
    if (
        wide
        and has_lanes(like)
        and (count >= WIDTH // 2 or sum(map(math.prod, spaces)) <= SPARE_ROOM)
    ):
        count = -(-count // WIDTH)
        made = [workspace(count, *shape) for shape in spaces]
    else:
        made = [like.new_empty(count, *shape) for shape in spaces]
    launch(kernel, count, *arguments, *made, work=work)


def has_lanes(tensor: Tensor) -> bool:
    return tensor.is_cpu


def workspace(*shape: int) -> ndarray:
    """Room for lanes. Torch aligns it to their size."""
    return torch.empty(*shape, 8 * WIDTH, dtype=torch.uint8, device="cpu").numpy()


class _Wide(types.Type):
    """A plain value converts to one by being repeated."""

    plain: Any

    def __init__(self) -> None:
        super().__init__(name=type(self).__name__)

    def can_convert_from(self, typing: Any, other: Any) -> Any:
        return Conversion.safe if _fits(other, self) else None

    def unify(self, typing: Any, other: Any) -> Any:
        return self if _fits(other, self) else None


class Lanes(_Wide):
    plain, kinds = types.float64, (types.Float, types.Integer)


class Mask(_Wide):
    plain, kinds = types.boolean, (types.Boolean,)


LANES, MASK = Lanes(), Mask()
register_model(Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))
register_model(Mask)(lambda manager, kind: models.PrimitiveModel(manager, kind, _BITS))


def _fits(kind: Any, wide: Any) -> bool:
    return kind == wide or isinstance(kind, wide.kinds)


def _repeated(context: Any, builder: Any, source: Any, wide: Any, value: Any) -> Any:
    kind = context.get_value_type(wide)
    value = context.cast(builder, value, source, wide.plain)
    first = builder.insert_element(kind(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))


for _wide in (Lanes, Mask):
    for _kind in _wide.kinds:
        lower_cast(_kind, _wide)(_repeated)


def _define(function: Any, operand: _Wide, result: _Wide, arity: int, emit: Callable) -> None:
    """Teach Numba `function` of operands of which at least one is wide."""

    def typed(*kinds: Any) -> Any:
        return result if operand in kinds and all(_fits(k, operand) for k in kinds) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(context.cast(builder, v, kind, operand) for v, kind in pairs))

    typer = (lambda a: typed(a)) if arity == 1 else (lambda a, b: typed(a, b))
    type_callable(function)(lambda context: typer)
    wide = type(operand)
    lower_builtin(function, *[wide] * arity)(lower)
    for plain in operand.kinds if arity == 2 else ():
        lower_builtin(function, wide, plain)(lower)
        lower_builtin(function, plain, wide)(lower)


def _instruction(name: str, **keywords: Any) -> Callable:
    return lambda builder, *values: getattr(builder, name)(*values, **keywords)


def _comparison(sign: str) -> Callable:
    return lambda builder, a, b: builder.fcmp_ordered(sign, a, b, flags=_FLAGS)


def _extreme(sign: str) -> Callable:
    return lambda builder, a, b: builder.select(_comparison(sign)(builder, b, a), b, a)


def _routine(name: str) -> Callable:
    def emit(builder: Any, *values: Any) -> Any:
        kind, full_name = ir.FunctionType(_FLOATS, [_FLOATS] * len(values)), f"llvm.{name}.v8f64"
        function = cgutils.get_or_insert_function(builder.module, kind, full_name)
        return builder.call(function, values, fastmath=_FLAGS)

    return emit


for _name, _code in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _function in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _define(_function, LANES, LANES, 2, _instruction(_code, flags=_FLAGS))
for _name, _code in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define(getattr(operator, _name), LANES, MASK, 2, _comparison(_code))
for _name in ("and", "or"):
    for _function in (getattr(operator, f"{_name}_"), getattr(operator, f"i{_name}")):
        _define(_function, MASK, MASK, 2, _instruction(f"{_name}_"))
_define(operator.invert, MASK, MASK, 1, _instruction("not_"))
_define(operator.neg, LANES, LANES, 1, _instruction("fneg", flags=_FLAGS))
_define(min, LANES, LANES, 2, _extreme("<"))
_define(max, LANES, LANES, 2, _extreme(">"))
_define(operator.pow, LANES, LANES, 2, _routine("pow"))
_define(abs, LANES, LANES, 1, _routine("fabs"))
_define(math.sqrt, LANES, LANES, 1, _routine("sqrt"))


@intrinsic
def select(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    """`where` for lanes."""
    return LANES(MASK, LANES, LANES), lambda context, builder, _, values: builder.select(*values)


def _unchanged(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return values[0]


def _view(context: Any, builder: Any, old: Any, kind: Any, offset: Any) -> Any:
    """An array of another kind over the same leading dimensions, this many bytes on."""
    new = context.make_array(kind)(context, builder)
    shape, strides = (
        cgutils.unpack_tuple(builder, t)[: kind.ndim] for t in (old.shape, old.strides)
    )
    data, size = (
        cgutils.pointer_add(builder, old.data, offset, new.data.type),
        context.get_abi_sizeof(new.data.type.pointee),
    )
    context.populate_array(
        new, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None
    )
    return new._getvalue()


@intrinsic
def opened(typing: Any, space: Any) -> Any:
    """A workspace as an array of lanes, or of plain numbers."""
    if space.dtype == types.float64:
        return space(space), _unchanged
    result = types.Array(LANES, space.ndim - 1, "C", aligned=False)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _view(
            context, builder, context.make_array(space)(context, builder, values[0]), result, 0
        )

    return result(space), generate


@intrinsic
def in_lane(typing: Any, space: Any, lane: Any) -> Any:
    """One query's part of an opened workspace, as an array of plain numbers."""
    if space.dtype == types.float64:
        return space(space, lane), _unchanged
    result = types.Array(types.float64, space.ndim, "A")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        old = context.make_array(space)(context, builder, values[0])
        return _view(context, builder, old, result, builder.mul(values[1], values[1].type(8)))

    return result(space, types.intp), generate


@intrinsic
def _width_of(typing: Any, space: Any) -> Any:
    width = WIDTH if space.dtype == LANES else 1
    return types.intp(space), lambda context, *_: context.get_constant(types.intp, width)


@register_jitable
def group_at(space: ndarray, number: int) -> slice:
    """The queries of the group with this number, given an opened workspace."""
    return slice(number * _width_of(space), (number + 1) * _width_of(space))


@compiled
def load(block: ndarray, count: int, values: ndarray) -> None:
    """Fill `values` from the first columns of a group's (G, M). A short one repeats its last."""
    for lane in range(_width_of(values)):
        own, given = in_lane(values, lane), block[min(lane, len(block) - 1)]
        for i in range(count):
            own[i] = given[i]


@compiled
def store(values: ndarray, count: int, block: ndarray) -> None:
    """The reverse of `load`."""
    for lane in range(len(block)):
        own, wanted = in_lane(values, lane), block[lane]
        for i in range(count):
            wanted[i] = own[i]


@intrinsic
def gathered(typing: Any, space: Any, column: Any) -> Any:
    """As `load`, for one float64 number a query."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, packed = context.make_array(column)(context, builder, values[1]), _FLOATS(None)
        if space.dtype != LANES:
            return builder.load(array.data)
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
    if not isinstance(value, _Wide):
        return value(value, lane), _unchanged
    return value.plain(value, lane), lambda context, builder, _, v: builder.extract_element(*v)


@register_jitable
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
