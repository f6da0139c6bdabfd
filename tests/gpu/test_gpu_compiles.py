"""The kernels compile for a GPU, which needs none."""

import math
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cases import Case

from drcme_torch import drcme, solve
from drcme_torch._engine import atoms
from drcme_torch._engine.fused import answer
from drcme_torch._runtime import cuda as runtime
from drcme_torch._runtime import cuda_entry, kernels, lanes
from drcme_torch._solvers import adversary
from drcme_torch._solvers.vector_gradient import _differentiate_each


@pytest.mark.skipif(not runtime.has_cuda_extra(), reason="needs the cuda extra")
def test_every_numba_kernel_compiles_and_takes_the_words_that_it_is_given(monkeypatch):
    from numba import cuda, types

    launches, device = {}, SimpleNamespace(compute_capability=(8, 0))
    monkeypatch.setattr(cuda.dispatcher, "get_current_device", lambda: device)

    def record(kernel, count, *arguments, scratch=None, **options):
        tensors = [torch.as_tensor(a) if hasattr(a, "shape") else a for a in arguments]
        launches[kernel] = cuda_entry.layouts_of(tensors), scratch is not None
        kernels.launch(kernel, count, *arguments, scratch=scratch, **options)

    for module in (adversary, lanes, answer, atoms):
        monkeypatch.setattr(module, "launch", record)
    monkeypatch.setattr(lanes, "has_lanes", lambda tensor: False)
    for case in map(Case, ("scalar", "box")):
        case.queries.requires_grad_()
        solution = solve(*case.data, norm=math.inf)
        (solution.risk.sum() + solution.estimate.sum()).backward()
    for name in ("scalar", "classes"):
        case = Case(name, dtype=torch.float32)
        drcme(*case.data, **case.options)
    assert len(launches) == 9
    for kernel, (layouts, has_scratch) in launches.items():
        entry = cuda_entry.entry_of(kernel, has_scratch)
        signature = cuda_entry.signature_of(cuda_entry.kinds_of(layouts))
        ptx, _ = cuda.compile_ptx(entry, types.void(*signature), cc=(8, 0))
        taken = re.findall(r"\.param \.\w(\d+)", re.search(r"\.entry .*?\)", ptx, re.S)[0])
        assert len(taken) == 3 + len(cuda_entry.words_of(layouts)[0]) and set(taken) <= {"8", "64"}
        assert "shfl.sync" in ptx or kernel in (atoms._list_each, _differentiate_each)


@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
def test_every_triton_kernel_compiles(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_triton.py")]
    built = subprocess.check_output(command, env=environment, text=True).split()
    assert built == ["bound", "select", "pull", *["bound", "select"] * 2, "pull"]


def test_without_the_extra_a_launch_names_it(monkeypatch):
    monkeypatch.setattr(runtime, "has_cuda_extra", lambda: False)
    with pytest.raises(ImportError, match="cuda12 or cuda13"):
        runtime.launch_on_cuda(adversary._admit_each, 1, [torch.zeros(1)])


def test_a_broken_numba_cuda_is_not_used(monkeypatch):
    monkeypatch.setattr(runtime, "has_cuda_extra", lambda: True)
    monkeypatch.setitem(sys.modules, "numba.cuda", None)
    assert runtime.can_launch.__wrapped__(torch.device("cuda")) is False
