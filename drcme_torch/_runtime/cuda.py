"""Launch a kernel on a CUDA device, through the driver: Numba's way takes longer than a kernel."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .cuda_entry import compiled_for, kinds_of, layouts_of, words_of
from .teams import Warp

# A GPU runs about so many warps at once. Threads that share a warp wait for each other's loops.
WARPS = 1024
MOST_SCRATCH = 96 * 2**10 // 8  # The numbers in a block's shared memory, from Ampere on.


@functools.cache
def has_cuda_extra() -> bool:
    """numba-cuda 0.30 installs beside numpy 2.5, but cannot compile with it."""
    return find_spec("numba_cuda") is not None and np.lib.NumpyVersion(np.__version__) < "2.5.0"


@functools.cache
def can_launch(device: torch.device) -> bool:
    """For work that tensors can do too. Another package may have left a broken numba-cuda."""
    try:
        is_there = device.type == "cuda" and has_cuda_extra()
        is_recent = is_there and np.lib.NumpyVersion(version("numba-cuda")) >= "0.30.0"
        return is_recent and import_module("numba.cuda").is_available()
    except ImportError:
        return False


def launch_on_cuda(
    kernel: Any,
    count: int,
    arguments: Sequence[Any],
    in_teams: bool = True,
    scratch: tuple[int, int] | None = None,
) -> None:
    """On torch's current stream, with a team or else a thread for each item.

    With a shape for its `scratch`, a team gets one more argument, in shared memory.
    """
    index, layouts = arguments[0].get_device(), layouts_of(arguments)
    addresses = [value.data_ptr() for value in arguments if isinstance(value, Tensor)]
    _prepared(kernel, index, count, layouts, in_teams, scratch)(addresses)


def mailbox(count: int) -> Tensor:
    """Numbers in the host's memory that a kernel can write, which saves copying them."""
    return torch.empty(count, dtype=torch.float64, device="cpu", pin_memory=True)


def wait_for(index: int) -> None:
    """Until the current stream of this device is done."""
    _on_device(index, _driver().cuStreamSynchronize, stream_of(index))


def stream_of(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)  # The public call takes ten times as long.


@functools.lru_cache(256)
def _prepared(
    kernel: Any,
    index: int,
    count: int,
    layouts: tuple[Any, ...],
    in_teams: bool,
    scratch: tuple[int, int] | None,
) -> Callable[[list[int]], None]:
    """A launch that lacks only the addresses of its tensors."""
    function = _loaded(kernel, index, kinds_of(layouts), scratch is not None)
    rows, columns = scratch or (0, 0)
    words, places = words_of((count, rows, columns, *layouts))
    pointers = (ctypes.c_void_p * len(words))(
        *(words.ctypes.data + 8 * i for i in range(len(words)))
    )
    items = 1 if in_teams else min(-(-count // WARPS), Warp.SIZE)
    shape = -(-count // items), 1, 1, Warp.SIZE if in_teams else 1, items, 1, 8 * rows * columns
    start = functools.partial(_on_device, index, _driver().cuLaunchKernel, function, *shape)
    lock = threading.Lock()

    def launch(addresses: list[int]) -> None:
        with lock:
            words[places] = addresses
            start(stream_of(index), ctypes.addressof(pointers), 0)

    return launch


@functools.cache
def _loaded(kernel: Any, index: int, kinds: tuple[Any, ...], has_scratch: bool) -> Any:
    if not has_cuda_extra():
        raise ImportError(
            "real targets on a GPU need numba-cuda, with numpy below 2.5: install drcme-torch with "
            "its cuda12 or cuda13 extra, for the CUDA version of your torch"
        )
    driver, (code, name) = _driver(), compiled_for(index, kernel, kinds, has_scratch)
    (module,) = _on_device(index, driver.cuModuleLoadData, code)
    (function,) = _on_device(index, driver.cuModuleGetFunction, module, name.encode())
    if has_scratch:
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _on_device(index, driver.cuFuncSetAttribute, function, limit, 8 * MOST_SCRATCH)
    return function


@functools.cache
def _driver() -> Any:
    return import_module("cuda.bindings.driver")


@functools.cache
def _context(index: int) -> Any:
    return _driver().cuDevicePrimaryCtxRetain(index)[1]


def _on_device(index: int, call: Any, *arguments: Any) -> list[Any]:
    """The results of a call to the driver. This thread may be on another device, or on none."""
    driver = _driver()
    driver.cuCtxPushCurrent(_context(index))
    try:
        error, *results = call(*arguments)
    finally:
        driver.cuCtxPopCurrent()
    if error:
        raise RuntimeError(f"CUDA failed in {call.__name__}: {error.name}")
    return results
