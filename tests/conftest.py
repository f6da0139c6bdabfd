import os

import pytest
import torch
from cases import SOLVERS, Case

if not torch.cuda.is_available():  # Triton then runs its kernels in NumPy.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=SOLVERS)
def case(request, seeded):
    return Case(request.param)
