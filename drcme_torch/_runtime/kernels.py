"""Compile kernels with Numba, and run them on torch's own threads or on a CUDA device.

A kernel is `kernel(start, stop, *arrays)`: it handles the items in that range and allocates
nothing, so one source serves a CPU thread (many items) and a CUDA thread (one item).
"""

import ctypes
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from numba.core.codegen import get_host_cpu_features
from torch import Tensor

# Below this many element-steps, waking a second thread costs more than it saves.
THREADED_WORK = 100_000
CUDA_BLOCK = 64

_FEATURES = numba.config.CPU_FEATURES  # Set where the kernels are built for another processor.
_FEATURES = get_host_cpu_features() if _FEATURES is None else _FEATURES
HAS_AVX512 = "+avx512f" in _FEATURES
HAS_BYTE_PRODUCTS = HAS_AVX512 and "+avx512vnni" in _FEATURES

_Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


@functools.cache
def _build_key() -> str:
    """Numba's own key covers a kernel's file, but not the files of the kernels that it calls."""
    digest = hashlib.sha256(bytes([HAS_AVX512]))
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source = path.read_bytes()
        if any(mark in source for mark in (b"@compiled", b"@intrinsic", b"@register_jitable")):
            digest.update(source)
    return digest.hexdigest()[:12]


def compiled_with_nan(function: Callable[..., Any]) -> Any:
    """As `compiled`, for a kernel whose comparisons must notice NaN."""
    return compiled(function, assume=())


def compiled(function: Callable[..., Any], assume: tuple[str, ...] = ("nnan",)) -> Any:
    """Compile `function` without the GIL or reference counts; sums may be vectorised."""
    function.__qualname__ += "_" + _build_key()  # It names the cache's files.
    jit: Any = functools.partial(
        numba.njit,
        nogil=True,
        _nrt=False,
        error_model="numpy",
        fastmath={"reassoc", "contract", "nsz", *assume},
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
    if isinstance(arguments[0], Tensor) and arguments[0].is_cuda:
        _launch_on_cuda(kernel, count, arguments)
        return
    arrays = [a.detach().numpy() if isinstance(a, Tensor) else a for a in arguments]
    threads = min(count, torch.get_num_threads()) if work >= THREADED_WORK and _pool() else 1
    own = [arrays if scratch is None else [*arrays, scratch()] for _ in range(threads)]
    if threads == 1:
        kernel(0, count, *own[0])
        return

    failures: list[BaseException] = []
    finished = []

    def task(first: int, last: int, _: int) -> None:
        start, stop = count * first // threads, count * last // threads
        try:
            kernel(start, stop, *own[first])
            finished.append(stop - start)
        except BaseException as failure:  # ctypes would swallow it.
            failures.append(failure)

    _pool()(0, threads, 1, _Task(task), None)
    if sum(finished) != count:  # Only Ctrl-C can strike a task outside its `try`.
        raise failures[0] if failures else KeyboardInterrupt


@functools.cache
def _pool() -> Any:
    """Torch's `parallel_for`, through its stable C interface; None where its library is elsewhere.

    A pool of our own would compete with torch's spinning workers, and Numba's pools are unsafe
    either after a fork or under threads.
    """
    folder = Path(torch.__file__).parent / "lib"
    libraries = [path for path in folder.glob("*torch_cpu.*") if path.suffix != ".lib"]
    if not libraries:
        return None
    function = ctypes.CDLL(str(libraries[0])).torch_parallel_for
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
