"""The CUDA path: on a device where there is one, and as far as a compiler goes where not."""

import math
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from cases import Case

from drcme_torch import solve
from drcme_torch._runtime import kernels, lanes
from drcme_torch._solvers import adversary

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_gpu
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("distance", ["euclidean", "cosine", "manhattan"])
def test_a_gpu_gives_the_cpus_answers_and_gradients(case, distance, smoothing):
    results = []
    for device in ("cpu", "cuda"):
        queries, keys, targets = (tensor.detach().to(device) for tensor in case.data)
        leaves = queries.requires_grad_(), keys.requires_grad_()
        solution = solve(*leaves, targets, distance=distance, smoothing=smoothing, **case.options)
        assert all(field.device.type == device for field in solution)
        gradients = torch.autograd.grad(solution.estimate.square().sum(), leaves)
        results.append(
            [t.cpu() for t in (solution.estimate, solution.risk, solution.upper, *gradients)]
        )
    case.close(*results, 1e-5)


@needs_gpu
def test_the_layer_trains_tunes_and_answers_on_a_gpu(case):
    results = []
    for device in ("cpu", "cuda"):
        head = case.layer(learn=["rho"]).to(device)
        scores = head.tune(k=[2, 4], progress=False).scores
        output = head(case.queries.to(device), ids=range(6))
        loss = head.train().loss(case.keys.to(device), case.targets.to(device))
        results.append([tensor.cpu() for tensor in (scores, output, loss)])
    case.close(*results, 1e-4)


@pytest.mark.skipif(find_spec("numba_cuda") is None, reason="needs the cuda extra")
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
