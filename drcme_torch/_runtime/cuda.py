"""Run a kernel on a CUDA device, with a thread for each item."""

import functools
import types
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from .compiling import cached

# A GPU runs about so many warps at once. Threads that share a warp wait for each other's loops.
WARPS, WARP = 1024, 32

_LOADED: dict[tuple[Any, ...], Any] = {}


@functools.cache
def has_cuda_extra() -> bool:
    """numba-cuda 0.30 installs beside numpy 2.5, but cannot compile with it."""
    return find_spec("numba_cuda") is not None and np.lib.NumpyVersion(np.__version__) < "2.5.0"


@functools.cache
def can_launch() -> bool:
    """For work that tensors can do too. Another package may have left a broken numba-cuda."""
    try:
        is_recent = has_cuda_extra() and np.lib.NumpyVersion(version("numba-cuda")) >= "0.30.0"
        return is_recent and import_module("numba.cuda").is_available()
    except ImportError:
        return False


def launch_on_cuda(kernel: Any, count: int, arguments: Sequence[Any], has_scratch: bool) -> None:
    """On torch's current stream. If `has_scratch`, item i gets entry i of the last argument.

    Numba's own launch would take longer than the kernel does.
    """
    index = arguments[0].get_device()
    kinds, words = flattened(arguments)
    key = kernel, index, *kinds
    with torch.cuda.device(index):
        if key not in _LOADED:
            _LOADED[key] = _loaded(kernel, index, arguments, has_scratch)
        _LOADED[key](torch.cuda.current_stream(index).cuda_stream, count, words)


def flattened(arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """What tells the arguments' types apart, and their values as a Numba kernel receives them."""
    kinds: list[Any] = []
    words: list[Any] = []
    for value in arguments:
        if isinstance(value, Tensor):
            size, shape = value.itemsize, value.shape
            kinds += value.dtype, len(shape), value.is_contiguous()
            words += 0, 0, shape.numel(), size, value.data_ptr(), *shape
            words += [size * stride for stride in value.stride()]
        else:
            kinds.append(type(value))
            words += value if isinstance(value, tuple) else (value,)
    return kinds, words


def signature_of(arguments: Sequence[Any]) -> tuple[Any, ...]:
    def kind_of(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return numba.typeof(value)
        dtype = numba.from_dtype(torch.empty(0, dtype=value.dtype, device="cpu").numpy().dtype)
        return numba.types.Array(dtype, value.ndim, "C" if value.is_contiguous() else "A")

    return numba.types.int64, numba.types.Tuple([kind_of(value) for value in arguments])


def entry_of(kernel: Any, has_scratch: bool) -> Any:
    """The function that a thread runs. It is no closure, which Numba could not cache."""
    from numba import cuda

    code = (_with_scratch if has_scratch else _without_scratch).__code__
    entry = types.FunctionType(code, globals() | {"_KERNEL": kernel, "_CUDA": cuda})
    entry.__qualname__ = kernel.py_func.__qualname__
    return entry


_KERNEL: Any = None
_CUDA: Any = None


def _without_scratch(count: int, arguments: tuple[Any, ...]) -> None:
    item = _CUDA.grid(1)
    if item < count:
        _KERNEL(item, item + 1, *arguments)


def _with_scratch(count: int, arguments: tuple[Any, ...]) -> None:
    item = _CUDA.grid(1)
    if item < count:
        _KERNEL(item, item + 1, *arguments[:-1], arguments[-1][item])


def _loaded(kernel: Any, index: int, arguments: Sequence[Any], has_scratch: bool) -> Any:
    if not has_cuda_extra():
        raise ImportError(
            "real targets on a GPU need numba-cuda, with numpy below 2.5: install drcme-torch with "
            "its cuda12 or cuda13 extra, for the CUDA version of your torch"
        )
    from cuda import core
    from numba import cuda

    device = core.Device(index)
    with cuda.gpus[index]:
        built = cached(cuda.jit, entry_of(kernel, has_scratch)).compile(signature_of(arguments))
        function = built.library.get_cufunc()
    stream_of = functools.cache(core.Stream.from_handle)

    def launch(stream: int, count: int, words: list[Any]) -> None:
        device.set_current()  # Autograd's own thread may have no context yet.
        threads = min(-(-count // WARPS), WARP)
        shape = core.LaunchConfig(grid=-(-count // threads), block=threads)
        core.launch(stream_of(stream), shape, function.kernel, count, *words)

    return launch
