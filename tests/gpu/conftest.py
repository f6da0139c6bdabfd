from importlib import import_module

import numpy as np
import pytest
import torch

from drcme_torch import _search
from drcme_torch._runtime import arrays
from drcme_torch._runtime import cuda as runtime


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

    def launch(kernel, count, arguments, scratch):
        given = [a.numpy(force=True) if torch.is_tensor(a) else a for a in arguments]
        kernel(0, count, *given, np.empty(scratch))

    monkeypatch.setattr(_search, "_scannable", lambda request: False)
    monkeypatch.setattr(_search.gpu, "runs_triton", lambda device: True)
    monkeypatch.setattr(arrays, "on_host", lambda tensor: False)
    monkeypatch.setattr(runtime, "can_launch", lambda device: True)
    monkeypatch.setattr(runtime, "launch_on_cuda", launch)
    monkeypatch.setattr(runtime, "mailbox", lambda count: torch.empty(count, dtype=torch.float64))
    monkeypatch.setattr(runtime, "wait_for", lambda index: None)
    with np.errstate(all="ignore"):
        yield torch.device("cpu")
