import os

import pytest
import torch
from cases import SOLVERS, Case

# For the workers, whose idle threads would otherwise spin on each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
if not torch.cuda.is_available():  # Triton then runs its kernels in NumPy.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=SOLVERS)
def case(request, seeded):
    return Case(request.param)
