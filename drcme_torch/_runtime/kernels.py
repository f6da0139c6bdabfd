"""Run kernels on torch's own threads or on a CUDA device.

A kernel is `kernel(start, stop, *arrays)`: it handles the items in that range and allocates
nothing, so one source serves a CPU thread (many items) and a CUDA thread (one item).
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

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
        arguments = tuple(a.detach().numpy() if isinstance(a, Tensor) else a for a in arguments)
    most = torch.get_num_threads() if work >= THREADED_WORK and pool() else 1
    own = [() if scratch is None else (scratch(),) for _ in range(max(1, min(count, most)))]
    if len(own) == 1:
        kernel(0, count, *arguments, *own[0])
    else:  # Always as many entries, since their number is part of what is compiled.
        spread(kernel, count, len(own), arguments, tuple(own + own[:1] * (most - len(own))))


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
