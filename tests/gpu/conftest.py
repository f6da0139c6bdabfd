from importlib import import_module

import numpy as np
import pytest
import torch

from drcme_torch import _search
from drcme_torch._engine import fused, fused_gpu


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="in place of a GPU, use stand_in.py")


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", 0)


@pytest.fixture
def gpu(request):
    """A GPU, or what stands in for one."""
    if request.config.getoption("--stand-in", False):
        return import_module("stand_in").DEVICE
    return request.getfixturevalue("cuda")


@pytest.fixture
def device(monkeypatch):
    """The GPU, or else the CPU, made to run the GPU's kernels: slowly, and one thread at a time."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        yield torch.device("cuda", 0)
        return

    def launch(kernel, count, arguments, has_scratch):
        *shared, scratch = (a.numpy(force=True) if torch.is_tensor(a) else a for a in arguments)
        for item in range(count):
            kernel(item, item + 1, *shared, scratch[item])

    monkeypatch.setattr(_search, "_scannable", lambda request: False)
    monkeypatch.setattr(_search.gpu, "runs_triton", lambda device: True)
    monkeypatch.setattr(fused, "fused_cpu", fused_gpu)
    monkeypatch.setattr(fused_gpu, "can_launch", lambda: True)
    monkeypatch.setattr(fused_gpu, "launch_on_cuda", launch)
    with np.errstate(all="ignore"):
        yield torch.device("cpu")
