"""A Numba type that holds a float64 in each of eight lanes, and its arithmetic."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_cast
from numba.core.typeconv import Conversion
from numba.extending import lower_builtin, models, register_model, type_callable

from .llvm import broadcast, call, keep_rolled

WIDTH = 8
FLOATS, _BITS = ir.VectorType(ir.DoubleType(), WIDTH), ir.VectorType(ir.IntType(1), WIDTH)
# Without them Numba would add its own flags, and reorder a sum by the length of the group's loop.
_FLAGS = ("contract", "nsz")


class Wide(types.Type):
    """A plain value converts to one by being repeated."""

    plain: Any

    def __init__(self) -> None:
        super().__init__(name=type(self).__name__)

    def can_convert_from(self, typing: Any, other: Any) -> Any:
        return Conversion.safe if _fits(other, self) else None

    def unify(self, typing: Any, other: Any) -> Any:
        return self if _fits(other, self) else None


class Lanes(Wide):
    plain, kinds = types.float64, (types.Float, types.Integer)


class Mask(Wide):
    plain, kinds = types.boolean, (types.Boolean,)


LANES, MASK = Lanes(), Mask()
register_model(Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))
register_model(Mask)(lambda manager, kind: models.PrimitiveModel(manager, kind, _BITS))


def _fits(kind: Any, wide: Any) -> bool:
    return kind == wide or isinstance(kind, wide.kinds)


def _repeated(context: Any, builder: Any, source: Any, wide: Any, value: Any) -> Any:
    return broadcast(builder, context.cast(builder, value, source, wide.plain), WIDTH)


for _wide in (Lanes, Mask):
    for _kind in _wide.kinds:
        lower_cast(_kind, _wide)(_repeated)


def _define(function: Any, operand: Wide, result: Wide, arity: int, emit: Callable) -> None:
    """Teach Numba `function` of operands of which at least one is wide."""

    def typed(*kinds: Any) -> Any:
        return result if operand in kinds and all(_fits(k, operand) for k in kinds) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        keep_rolled(builder)  # A loop over lanes is wide already.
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
    return lambda builder, *values: call(builder, f"{name}.v{WIDTH}f64", *values, flags=_FLAGS)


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
for _name in ("sqrt", "exp", "log"):
    _define(getattr(math, _name), LANES, LANES, 1, _routine(_name))
