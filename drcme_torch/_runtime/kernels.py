"""Run kernels on torch's own threads or on a CUDA device.

A kernel is `kernel(start, stop, *arrays)`: it handles the items in that range and allocates
nothing, so one source serves a CPU thread (many items) and a CUDA warp or thread (one item).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .cuda import launch_on_cuda
from .elementwise import fixed
from .threads import pool, spread

# Below this many element-steps, waking a second thread costs more than it saves.
THREADED_WORK = 25_000


def launch(
    kernel: Any,
    count: int,
    *arguments: Any,
    work: int,
    scratch: Callable[[], Any] | None = None,
    in_teams: bool = True,
) -> None:
    """Run `kernel` over `count` items, on the device of its first argument.

    If that is a NumPy array, so are the other arrays. On the CPU, `scratch` makes one more argument
    for each thread. A kernel that is not written for `teams.py` must not be run `in_teams`.
    """
    if isinstance(arguments[0], Tensor):
        if arguments[0].is_cuda:
            launch_on_cuda(kernel, count, arguments, in_teams)
            return
        arguments = tuple([fixed(a).numpy() if isinstance(a, Tensor) else a for a in arguments])
    most = torch.get_num_threads() if work >= THREADED_WORK and pool() else 1
    if most == 1 or count <= 1:
        kernel(0, count, *arguments, *(() if scratch is None else (scratch(),)))
        return
    own = [() if scratch is None else (scratch(),) for _ in range(min(count, most))]
    # Always as many entries, since their number is part of what is compiled.
    spread(kernel, count, len(own), arguments, tuple(own + own[:1] * (most - len(own))))
