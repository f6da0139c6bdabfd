from importlib import import_module

import pytest
import torch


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
