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
    kernel: Any, division: tuple[int, int, int], shared: tuple[Any, ...], own: tuple[Any, ...]
) -> None:
    """Call `kernel(start, stop, *shared, *own[thread])` on so many items, shares and threads.

    The shares are equal. A thread that is done with one takes the next that is left.
    """
    arguments = shared + own[0]
    key = kernel, compute_fingerprint(arguments)
    if key not in _ADDRESSES:
        signature = (types.int64, types.int64, *map(typeof, arguments))
        kernel.compile(signature)
        built = kernel.overloads[signature]
        _ADDRESSES[key] = built.library.get_pointer_to_function(built.fndesc.llvm_func_name)
    if _spread(pool(), _ADDRESSES[key], division, shared, own):
        kernel(0, division[0], *arguments)  # A thread failed. Here the error can be raised.


@kernel
def _spread(parallel_for: int, kernel: int, division: Any, shared: Any, own: Any) -> bool:
    return _call_in_parallel(parallel_for, (kernel, division, shared, own))


@intrinsic
def _call_in_parallel(typing: Any, parallel_for: Any, job: Any) -> Any:
    """Whether any thread failed. The job waits for the threads on the caller's stack."""
    kinds = [types.int64, types.int64, *job[2], *job[3][0]]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        threads = builder.extract_value(arguments[1], [1, 2])
        # After the job: whether it failed, and the next share that is left.
        fields = cgutils.make_anonymous_struct(builder, [arguments[1], _INT(0), threads])
        record = cgutils.alloca_once_value(builder, fields)
        task = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
        task.linkage = "internal"
        inner = ir.IRBuilder(task.append_basic_block())
        thread, end, data = task.args
        data = inner.bitcast(data, record.type)
        kernel, division, shared = (
            inner.load(cgutils.gep_inbounds(inner, data, 0, 0, i)) for i in range(3)
        )
        own = inner.load(cgutils.gep_inbounds(inner, data, 0, 0, 3, thread))
        values = cgutils.unpack_tuple(inner, shared) + cgutils.unpack_tuple(inner, own)
        callee = inner.inttoptr(
            kernel, context.call_conv.get_function_type(types.none, kinds).as_pointer()
        )
        count, shares, _ = cgutils.unpack_tuple(inner, division)
        taken = [cgutils.alloca_once_value(inner, value) for value in (thread, end)]
        work, done = (task.append_basic_block() for _ in range(2))
        inner.branch(work)
        inner.position_at_end(work)
        items = [inner.sdiv(inner.mul(count, inner.load(share)), shares) for share in taken]
        status, _ = context.call_conv.call_function(
            inner, callee, types.none, kinds, items + values
        )
        with inner.if_then(status.is_error):
            inner.store(_INT(1), cgutils.gep_inbounds(inner, data, 0, 1))
        left = inner.atomic_rmw(
            "add", cgutils.gep_inbounds(inner, data, 0, 2), _INT(1), "monotonic"
        )
        inner.store(left, taken[0])
        inner.store(inner.add(left, _INT(1)), taken[1])
        inner.cbranch(inner.icmp_signed("<", left, shares), work, done)
        inner.position_at_end(done)
        inner.ret_void()

        bounds = _INT(0), threads, _INT(1)
        function = builder.inttoptr(arguments[0], _PARALLEL_FOR.as_pointer())
        refused = builder.call(
            function, [*bounds, task, builder.bitcast(record, cgutils.voidptr_t)]
        )
        failed = builder.load(cgutils.gep_inbounds(builder, record, 0, 1))
        return builder.or_(cgutils.is_true(builder, refused), cgutils.is_true(builder, failed))

    return types.boolean(parallel_for, job), generate
