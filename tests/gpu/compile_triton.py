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
    aligned = {(p.num,): [["tt.divisibility", 16]] for p, v in given.items() if torch.is_tensor(v)}
    source = triton.compiler.ASTSource(kernel, kinds, fixed, aligned)
    built = triton.compile(source, GPUTarget("cuda", 86, 32), options)
    assert built.metadata.shared <= 99 * 2**10, "it would not fit the smallest Ampere GPU"
    print(built.name)


JITFunction.run = compile_only
points, keys, tags = torch.zeros(200, 128), torch.zeros(50, 128), torch.zeros(50).long()
found = launches.search(points, keys, 9, False, None, tags[None] > 0, tags, tags)
launches.pulled(points, keys, "euclidean", *found, found[0])
launches.search(points, keys[None], 9, True, tags)
launches.search(points.double(), keys.double(), 9, True)
launches.pulled(points.double(), keys, "cosine", *found, found[0])
