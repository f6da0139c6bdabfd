"""Operations that mean the same on tensors and on a kernel's numbers.

A formula that is written with these and arithmetic, and marked `@register_jitable`, serves both.
"""

import math
from typing import Any

import torch
from numba import types
from numba.extending import lower_builtin, overload, type_callable
from torch import Tensor

from .compiling import inlined_formula
from .lane_type import LANES, MASK

Value = Any  # A tensor, or in a kernel a number or one in each lane. A comparison gives a mask.


def minimum(a: Tensor, b: Tensor) -> Tensor:
    return a.minimum(b)


def at_least(a: Tensor, least: Tensor | float) -> Tensor:
    return a.clamp_min(least)


def at_most(a: Tensor, most: float) -> Tensor:
    return a.clamp_max(most)


def relu(a: Tensor) -> Tensor:
    return a.relu()


def where(condition: Any, a: Any, b: Any) -> Any:
    return torch.where(condition, a, b)


@inlined_formula
def power(a: Value, exponent: float) -> Value:
    """The usual decays need no logarithm."""
    if exponent == 1:
        return a
    square = a * a
    if exponent == 2:
        return square
    if exponent == 4:
        return square * square
    return square * square * square if exponent == 6 else a**exponent


def log_of_sum(log_a: Tensor, b: Tensor) -> Tensor:
    """log(a + b), even where a is too small for a float."""
    return torch.logaddexp(log_a, b.log())


def log(a: Tensor) -> Tensor:
    return a.log()


def sigmoid(a: Tensor) -> Tensor:
    return a.sigmoid()


def indicator(condition: Tensor) -> Tensor:
    return condition.double()


def fixed(a: Value) -> Value:
    """The same value, with no gradient."""
    return a.detach() if getattr(a, "requires_grad", False) else a


@overload(indicator)
def _indicator(condition) -> Any:  # type: ignore[no-untyped-def]
    return lambda condition: where(condition, 1.0, 0.0)


@overload(log_of_sum)
def _log_of_sum(log_a, b) -> Any:  # type: ignore[no-untyped-def]
    return lambda log_a, b: math.log(math.exp(log_a) + b) if b else log_a


@overload(log)
def _log(a) -> Any:  # type: ignore[no-untyped-def]
    return lambda a: math.log(a)


@overload(sigmoid)
def _sigmoid(a) -> Any:  # type: ignore[no-untyped-def]
    return lambda a: 1 / (1 + math.exp(-a))


@overload(fixed)
def _fixed(a) -> Any:  # type: ignore[no-untyped-def]
    return lambda a: a


@overload(minimum)
@overload(at_most)
def _minimum(a, b) -> Any:  # type: ignore[no-untyped-def]
    return lambda a, b: min(a, b)


@overload(at_least)
def _at_least(a, b) -> Any:  # type: ignore[no-untyped-def]
    return lambda a, b: max(a, b)


@overload(relu)
def _relu(a) -> Any:  # type: ignore[no-untyped-def]
    return lambda a: max(a, 0.0)


@type_callable(where)
def _type_where(context: Any) -> Any:
    """It is lowered in place, since an overload would be compiled for each mix of types."""

    def signature(condition: Any, a: Any, b: Any) -> Any:
        kind = LANES if condition == MASK else context.unify_types(a, b)
        return kind(condition, kind, kind)

    return signature


@lower_builtin(where, types.Any, types.Any, types.Any)
def _where(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.select(*values)
