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


def dot_of_halves(builder, left, right, total, *options):
    """What a GPU does for "bf16x3", which Triton's interpreter lacks."""

    def halves(handle):
        whole = torch.tensor(handle.data)
        high = whole.bfloat16().float()
        return high, (whole - high).bfloat16().float()

    (a, small_a), (b, small_b) = halves(left), halves(right)
    product = small_a @ b + a @ small_b + a @ b
    return type(total)(product.numpy() + total.data, total.dtype.scalar)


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

    monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", dot_of_halves)
    monkeypatch.setattr(_search, "_scannable", lambda request: False)
    monkeypatch.setattr(_search.gpu, "runs_triton", lambda device: True)
    monkeypatch.setattr(arrays, "on_host", lambda tensor: False)
    monkeypatch.setattr(runtime, "can_launch", lambda device: True)
    monkeypatch.setattr(runtime, "launch_on_cuda", launch)
    monkeypatch.setattr(runtime, "mailbox", lambda count: torch.empty(count, dtype=torch.float64))
    monkeypatch.setattr(runtime, "wait_for", lambda index: None)
    with np.errstate(all="ignore"):
        yield torch.device("cpu")
