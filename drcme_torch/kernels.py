"""Compile kernels with Numba, and run them on torch's own threads or on a CUDA device.

A kernel is `kernel(start, stop, *arrays)`: it handles the items in that range and allocates
nothing, so one source serves a CPU thread (many items) and a CUDA thread (one item).
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from torch import Tensor

# Below this many element-steps, waking a second thread costs more than it saves.
THREADED_WORK = 100_000
CUDA_BLOCK = 64

_Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def compiled(function: Callable[..., Any]) -> Any:
    """Compile `function` without the GIL or reference counts; sums may be vectorised."""
    jit: Any = functools.partial(
        numba.njit,
        nogil=True,
        _nrt=False,
        error_model="numpy",
        fastmath={"reassoc", "contract", "nsz", "nnan"},
    )
    try:
        return jit(cache=True)(function)
    except RuntimeError:  # No folder is writable.
        return jit()(function)


def launch(
    kernel: Any, count: int, *arguments: Any, work: int, scratch: Callable[[], Any] | None = None
) -> None:
    """Run `kernel` over `count` items, on the device of its first argument.

    On the CPU, `scratch` makes one more argument for each thread.
    """
    if arguments[0].is_cuda:
        _launch_on_cuda(kernel, count, arguments)
        return
    arrays = [a.detach().numpy() if isinstance(a, Tensor) else a for a in arguments]
    threads = min(count, torch.get_num_threads()) if work >= THREADED_WORK else 1
    own = [arrays if scratch is None else [*arrays, scratch()] for _ in range(threads)]
    if threads == 1:
        kernel(0, count, *own[0])
        return

    kernel(0, 0, *own[0])  # Compile here, where an error can be raised.
    finished = []

    def task(first: int, last: int, _: int) -> None:
        start, stop = count * first // threads, count * last // threads
        kernel(start, stop, *own[first])
        finished.append(stop - start)

    _parallel_for()(0, threads, 1, _Task(task), None)
    if sum(finished) != count:  # ctypes swallows what a callback raises, such as Ctrl-C.
        raise KeyboardInterrupt


@functools.cache
def _parallel_for() -> Any:
    # Torch's pool, through its stable C interface. A pool of our own would compete with torch's
    # spinning workers, and Numba's pools are unsafe either after a fork or under threads.
    folder = Path(torch.__file__).parent / "lib"
    library = next(path for path in folder.glob("*torch_cpu.*") if path.suffix != ".lib")
    function = ctypes.CDLL(str(library)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [_Task, ctypes.c_void_p]
    return function


@functools.cache
def cuda_entry(kernel: Any) -> Any:
    """The CUDA kernel that gives each item of `kernel` a thread."""
    from numba import cuda

    def entry(count: int, arrays: tuple[Any, ...]) -> None:
        item = cuda.grid(1)
        if item < count:
            kernel(item, item + 1, *arrays)

    return cuda.jit(entry)


def _launch_on_cuda(kernel: Any, count: int, arguments: tuple[Any, ...]) -> None:
    from numba import cuda

    device = arguments[0].device
    with cuda.gpus[device.index]:
        stream = cuda.external_stream(torch.cuda.current_stream(device).cuda_stream)
        arrays = tuple(
            cuda.as_cuda_array(a.detach(), sync=False) if isinstance(a, Tensor) else a
            for a in arguments
        )
        cuda_entry(kernel)[-(-count // CUDA_BLOCK), CUDA_BLOCK, stream](count, arrays)
