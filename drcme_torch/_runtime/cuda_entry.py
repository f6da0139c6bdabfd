"""Compile a kernel for a CUDA device, and lay out its arguments as that code takes them."""

import math
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray
from torch import Tensor

from .compiling import cached


def layouts_of(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """With a plain tuple in place of each tensor. The others are numbers, or named tuples."""
    return tuple(
        [(a.dtype, a.shape, a.stride()) if isinstance(a, Tensor) else a for a in arguments]
    )


def kinds_of(layouts: Sequence[Any]) -> tuple[Any, ...]:
    """Their types in Numba."""

    def array(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Any:
        is_packed = torch.empty_strided(shape, strides, device="meta").is_contiguous()
        number = getattr(types, str(dtype).removeprefix("torch."))
        return types.Array(number, len(shape), "C" if is_packed else "A")

    return tuple(array(*v) if type(v) is tuple else numba.typeof(v) for v in layouts)


def words_of(layouts: Sequence[Any]) -> tuple[ndarray, ndarray]:
    """A kernel's parameters, in 64 bits each, and the places that await the tensors' addresses."""
    words: list[Any] = []
    places = []
    for value in layouts:
        if type(value) is tuple:
            dtype, shape, strides = value
            places.append(len(words) + 4)
            words += 0, 0, math.prod(shape), dtype.itemsize, 0, *shape
            words += [dtype.itemsize * stride for stride in strides]
        else:
            words += value if isinstance(value, tuple) else (value,)
    bits = [np.float64(word).view(np.int64) if isinstance(word, float) else word for word in words]
    return np.array(bits, np.int64), np.array(places)


def compiled_for(
    index: int, kernel: Any, kinds: tuple[Any, ...], has_scratch: bool
) -> tuple[bytes, str]:
    """The machine code for this device, and the name of its entry."""
    from numba import cuda

    with cuda.gpus[index]:
        built = cached(cuda.jit, entry_of(kernel, has_scratch)).compile(signature_of(kinds))
        return built.library.get_cubin().code, built.entry_name


def signature_of(kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    return types.int64, types.int64, types.int64, types.Tuple(kinds)


def entry_of(kernel: Any, has_scratch: bool) -> Any:
    """The function that a thread runs. It is no closure, which Numba could not cache."""
    from numba import cuda

    code = (_with_scratch if has_scratch else _without_scratch).__code__
    entry = FunctionType(code, globals() | {"_KERNEL": kernel, "_CUDA": cuda})
    entry.__qualname__ = kernel.py_func.__qualname__
    return entry


_KERNEL: Any = None
_CUDA: Any = None


def _without_scratch(count: int, rows: int, columns: int, arguments: tuple[Any, ...]) -> None:
    item = np.int64(_CUDA.blockIdx.x) * _CUDA.blockDim.y + _CUDA.threadIdx.y
    if item < count:
        _KERNEL(item, item + 1, *arguments)


def _with_scratch(count: int, rows: int, columns: int, arguments: tuple[Any, ...]) -> None:
    item, memory = np.int64(_CUDA.blockIdx.x), _CUDA.shared.array(0, np.float64)
    _KERNEL(item, item + 1, *arguments, _shaped(memory, rows, columns))


@intrinsic
def _shaped(typing: Any, memory: Any, rows: Any, columns: Any) -> Any:
    """Numba's own `reshape` would bring in a C++ compiler."""
    kind = types.Array(types.float64, 2, "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, size = context.make_array(kind)(context, builder), cgutils.intp_t(8)
        data = context.make_array(memory)(context, builder, values[0]).data
        strides = builder.mul(values[2], size), size
        context.populate_array(
            array, data=data, shape=values[1:], strides=strides, itemsize=size, meminfo=None
        )
        return array._getvalue()

    return kind(memory, types.int64, types.int64), generate
