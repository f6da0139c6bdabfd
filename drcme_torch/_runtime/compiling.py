"""Compile kernels with Numba, and cache them on disk."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.codegen import get_host_cpu_features
from numba.extending import register_jitable

_FEATURES = numba.config.CPU_FEATURES  # Set where the kernels are built for another processor.
_FEATURES = get_host_cpu_features() if _FEATURES is None else _FEATURES
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_AVX2 = HAS_AVX512 or "+avx2" in _FEATURES
HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in _FEATURES
_FLAGS = frozenset({"reassoc", "contract", "nsz", "nnan"})


@functools.cache
def _build_key() -> str:
    """Numba's own key covers a kernel's file, but not the files of the kernels that it calls."""
    digest = hashlib.sha256(bytes([HAS_AVX512, HAS_AVX2, HAS_VNNI]))
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source = path.read_bytes()
        if any(word in source for word in (b"compiling import", b"numba", b"llvmlite")):
            digest.update(source)
    return digest.hexdigest()[:12]


def _options(flags: frozenset[str]) -> dict[str, Any]:
    """No reference counts, and no wrapper that nothing calls. Sums may be vectorised."""
    return {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy", "fastmath": set(flags)}


def kernel(function: Callable[..., Any], flags: frozenset[str] = _FLAGS) -> Any:
    """A function that Python calls. It runs without the GIL, and is cached with all it calls."""
    function.__qualname__ += "_" + _build_key()  # It names the cache's files.
    return cached(functools.partial(numba.njit, nogil=True, **_options(flags)), function)


def cached(jit: Callable[..., Any], function: Callable[..., Any]) -> Any:
    try:
        return jit(cache=True)(function)
    except RuntimeError:  # No folder is writable.
        return jit()(function)


def compiled(
    function: Callable[..., Any], flags: frozenset[str] = _FLAGS, forceinline: bool = False
) -> Any:
    """A function for kernels alone. It has no entry from Python, which would double its cost.

    Unlike one that is `@register_jitable`, it is compiled once for callers of all kinds.
    """
    return numba.njit(no_cpython_wrapper=True, forceinline=forceinline, **_options(flags))(function)


# For comparisons that must notice NaN.
kernel_with_nan = functools.partial(kernel, flags=_FLAGS - {"nnan"})
compiled_with_nan = functools.partial(compiled, flags=_FLAGS - {"nnan"})
# For a value that must have the same bits wherever it is computed.
kernel_in_order = functools.partial(kernel, flags=_FLAGS - {"reassoc"})
compiled_in_order = functools.partial(compiled, flags=_FLAGS - {"reassoc"})
# For a short function whose call would cost as much as its work.
inlined = functools.partial(compiled, forceinline=True)
# The same, for one that also runs on tensors.
inlined_formula = register_jitable(forceinline=True, **_options(_FLAGS))
