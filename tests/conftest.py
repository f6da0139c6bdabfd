import pytest
import torch
from cases import SOLVERS, Case


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=SOLVERS)
def case(request, seeded):
    return Case(request.param)
