"""The kernels compile for CUDA, which needs no GPU."""

import math
from types import SimpleNamespace

import pytest
import torch
from cases import Case

from drcme_torch import solve
from drcme_torch._runtime import kernels, lanes
from drcme_torch._solvers import adversary


@pytest.mark.skipif(not kernels.has_cuda_extra(), reason="needs the cuda extra")
def test_every_solver_kernel_compiles_for_cuda(monkeypatch):
    from numba import cuda, typeof, types

    launches, device = {}, SimpleNamespace(compute_capability=(8, 0))
    monkeypatch.setattr(cuda.dispatcher, "get_current_device", lambda: device)

    def record(kernel, count, *arguments, work):
        launches[kernel] = tuple(a.detach().numpy() if torch.is_tensor(a) else a for a in arguments)
        kernels.launch(kernel, count, *arguments, work=work)

    for module in (adversary, lanes):
        monkeypatch.setattr(module, "launch", record)
    monkeypatch.setattr(lanes, "has_lanes", lambda tensor: False)
    for name in ("scalar", "box"):
        case = Case(name)
        solve(
            case.queries.requires_grad_(), case.keys, case.targets, norm=math.inf
        ).risk.sum().backward()
    assert len(launches) == 5
    for kernel, arrays in launches.items():
        signature = types.void(types.int64, typeof(arrays))
        ptx, _ = cuda.compile_ptx(kernels.cuda_entry(kernel).py_func, signature, cc=(8, 0))
        assert ".entry" in ptx


def test_without_the_extra_a_launch_names_it(monkeypatch):
    monkeypatch.setattr(kernels, "has_cuda_extra", lambda: False)
    with pytest.raises(ImportError, match="cuda12 or cuda13"):
        kernels._launch_on_cuda(adversary._admit_each, 1, (torch.zeros(1),))
