"""Run kernels on torch's own threads or on a CUDA device.

A kernel is `kernel(start, stop, *arrays)`: it handles the items in that range and allocates
nothing, so one source serves a CPU thread (many items) and a CUDA thread (one item).
"""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .elementwise import fixed
from .threads import pool, spread

# Below this many element-steps, waking a second thread costs more than it saves.
THREADED_WORK = 25_000
CUDA_BLOCK = 64


def launch(
    kernel: Any, count: int, *arguments: Any, work: int, scratch: Callable[[], Any] | None = None
) -> None:
    """Run `kernel` over `count` items, on the device of its first argument.

    If that is a NumPy array, so are the other arrays. On the CPU, `scratch` makes one more argument
    for each thread.
    """
    if isinstance(arguments[0], Tensor):
        if arguments[0].is_cuda:
            _launch_on_cuda(kernel, count, arguments)
            return
        arguments = tuple([fixed(a).numpy() if isinstance(a, Tensor) else a for a in arguments])
    most = torch.get_num_threads() if work >= THREADED_WORK and pool() else 1
    if most == 1 or count <= 1:
        kernel(0, count, *arguments, *(() if scratch is None else (scratch(),)))
        return
    own = [() if scratch is None else (scratch(),) for _ in range(min(count, most))]
    # Always as many entries, since their number is part of what is compiled.
    spread(kernel, count, len(own), arguments, tuple(own + own[:1] * (most - len(own))))


@functools.cache
def has_cuda_extra() -> bool:
    """numba-cuda 0.30 installs beside numpy 2.5, but cannot compile with it."""
    return find_spec("numba_cuda") is not None and np.lib.NumpyVersion(np.__version__) < "2.5.0"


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
    if not has_cuda_extra():
        raise ImportError(
            "real targets on a GPU need numba-cuda, with numpy below 2.5: install drcme-torch with "
            "its cuda12 or cuda13 extra, for the CUDA version of your torch"
        )
    from numba import cuda

    device = arguments[0].device
    with cuda.gpus[device.index]:
        stream = cuda.external_stream(torch.cuda.current_stream(device).cuda_stream)
        arrays = tuple(
            cuda.as_cuda_array(a.detach(), sync=False) if isinstance(a, Tensor) else a
            for a in arguments
        )
        cuda_entry(kernel)[-(-count // CUDA_BLOCK), CUDA_BLOCK, stream](count, arrays)
