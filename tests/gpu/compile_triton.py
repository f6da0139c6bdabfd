"""Compile the Triton kernels in place of launching them, and print their names.

Triton chooses between compiling and interpreting on import, so this needs a process of its own.
"""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

from drcme_torch._search.gpu import launches


def compile_only(kernel, *values, grid, warmup, **options):
    given = dict(zip(kernel.params, values, strict=True))
    fixed = {p.name: value for p, value in given.items() if p.is_constexpr or value is None}
    kinds = {p.name: "constexpr" if p.name in fixed else mangle_type(v) for p, v in given.items()}
    source = triton.compiler.ASTSource(kernel, kinds, fixed)
    print(triton.compile(source, GPUTarget("cuda", 80, 32), options).name)


JITFunction.run = compile_only
points, keys, tags = torch.zeros(20, 70), torch.zeros(50, 70), torch.zeros(50).long()
found = launches.search(points, keys, 9, False, None, tags[None] > 0, tags, tags)
launches.pulled(points, keys, "euclidean", *found, found[0])
launches.search(points.double(), keys[None], 9, True, tags)
launches.pulled(points.double(), keys, "cosine", *found, found[0])
