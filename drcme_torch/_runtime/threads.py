"""Run a kernel on torch's own threads, with no Python in them.

A pool of our own would compete with torch's spinning workers, and Numba's pools are unsafe either
after a fork or under threads. A callback into Python would have the threads queue for its lock,
which takes longer than a small kernel does.
"""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from numba import typeof, types
from numba._dispatcher import compute_fingerprint
from numba.core import cgutils
from numba.extending import intrinsic

from .compiling import kernel

_INT = ir.IntType(64)
_TASK = ir.FunctionType(ir.VoidType(), [_INT, _INT, cgutils.voidptr_t])
_PARALLEL_FOR = ir.FunctionType(
    ir.IntType(32), [_INT] * 3 + [_TASK.as_pointer(), cgutils.voidptr_t]
)
_ADDRESSES: dict[tuple[Any, bytes], int] = {}


@functools.cache
def pool() -> int:
    """The address of torch's `parallel_for`, in its stable C interface; 0 if it is not found."""
    folder = Path(torch.__file__).parent / "lib"
    for path in folder.glob("*torch_cpu.*"):
        if path.suffix != ".lib":
            return (
                ctypes.cast(ctypes.CDLL(str(path)).torch_parallel_for, ctypes.c_void_p).value or 0
            )
    return 0


def spread(
    kernel: Any, count: int, threads: int, shared: tuple[Any, ...], own: tuple[tuple[Any, ...], ...]
) -> None:
    """Call `kernel(start, stop, *shared, *own[thread])` on an equal share in each thread."""
    arguments = shared + own[0]
    key = kernel, compute_fingerprint(arguments)
    if key not in _ADDRESSES:
        signature = (types.int64, types.int64, *map(typeof, arguments))
        kernel.compile(signature)
        built = kernel.overloads[signature]
        _ADDRESSES[key] = built.library.get_pointer_to_function(built.fndesc.llvm_func_name)
    if _spread(pool(), _ADDRESSES[key], count, threads, shared, own):
        kernel(0, count, *arguments)  # A thread failed. Here the error can be raised.


@kernel
def _spread(
    parallel_for: int, kernel: int, count: int, threads: int, shared: Any, own: Any
) -> bool:
    return _call_in_parallel(parallel_for, (kernel, count, threads, shared, own))


@intrinsic
def _call_in_parallel(typing: Any, parallel_for: Any, job: Any) -> Any:
    """Whether any thread failed. The job waits for the threads on the caller's stack."""
    kinds = [types.int64, types.int64, *job[3], *job[4][0]]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        record = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [arguments[1], _INT(0)])
        )
        task = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
        task.linkage = "internal"
        inner = ir.IRBuilder(task.append_basic_block())
        first, last, data = task.args
        data = inner.bitcast(data, record.type)
        kernel, count, threads, shared = (
            inner.load(cgutils.gep_inbounds(inner, data, 0, 0, i)) for i in range(4)
        )
        own = inner.load(cgutils.gep_inbounds(inner, data, 0, 0, 4, first))
        values = [inner.sdiv(inner.mul(count, thread), threads) for thread in (first, last)]
        values += cgutils.unpack_tuple(inner, shared, len(job[3])) + cgutils.unpack_tuple(
            inner, own, len(job[4][0])
        )
        callee = inner.inttoptr(
            kernel, context.call_conv.get_function_type(types.none, kinds).as_pointer()
        )
        status, _ = context.call_conv.call_function(inner, callee, types.none, kinds, values)
        with inner.if_then(status.is_error):
            inner.store(_INT(1), cgutils.gep_inbounds(inner, data, 0, 1))
        inner.ret_void()

        bounds = _INT(0), builder.extract_value(arguments[1], 2), _INT(1)
        function = builder.inttoptr(arguments[0], _PARALLEL_FOR.as_pointer())
        refused = builder.call(
            function, [*bounds, task, builder.bitcast(record, cgutils.voidptr_t)]
        )
        failed = builder.load(cgutils.gep_inbounds(builder, record, 0, 1))
        return builder.or_(cgutils.is_true(builder, refused), cgutils.is_true(builder, failed))

    return types.boolean(parallel_for, job), generate
