"""Several scratch arrays in one allocation, since each thread needs its own on every call."""

import math
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from .llvm import arrays_of
from .pages import ALIGNMENT


def carver(*dtypes: Any) -> tuple[Any, Any]:
    """For arrays of these dtypes: `bytes_for(shapes)`, and in kernels `carved(memory, shapes)`."""
    sizes = [np.dtype(dtype).itemsize for dtype in dtypes]

    def bytes_for(shapes: tuple[tuple[int, ...], ...]) -> int:
        return sum(math.prod(s) * size + ALIGNMENT for s, size in zip(shapes, sizes, strict=True))

    @intrinsic
    def carved(typing: Any, memory: Any, shapes: Any) -> Any:
        pairs = zip(dtypes, shapes, strict=True)
        kinds = types.Tuple(
            [types.Array(from_dtype(np.dtype(d)), len(shape), "C") for d, shape in pairs]
        )

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            word, arrays = cgutils.intp_t, []
            end = builder.ptrtoint(arrays_of(context, builder, signature, values, 1)[0].data, word)
            for kind, size, shape in zip(
                kinds, sizes, cgutils.unpack_tuple(builder, values[1]), strict=True
            ):
                start = builder.and_(builder.add(end, word(ALIGNMENT - 1)), word(-ALIGNMENT))
                array, strides = context.make_array(kind)(context, builder), [word(size)]
                for length in reversed(cgutils.unpack_tuple(builder, shape)):
                    strides.insert(0, builder.mul(strides[0], length))
                data = builder.inttoptr(start, array.data.type)
                context.populate_array(
                    array, data=data, shape=shape, strides=strides[1:], itemsize=size, meminfo=None
                )
                arrays.append(array._getvalue())
                end = builder.add(start, strides[0])
            return context.make_tuple(builder, kinds, arrays)

        return kinds(memory, shapes), generate

    return bytes_for, carved
