"""What happens when a solver does not find the minimum."""

import pytest
import torch
from cases import Case

from drcme_torch import drcme
from drcme_torch._solvers import socp, vector


@pytest.mark.parametrize("error", [0.5, torch.nan])
def test_the_closed_form_answers_a_query_that_the_cone_solver_missed(monkeypatch, error):
    case, minimise = Case("scalar"), socp.minimise
    errors = torch.tensor([0, 0, error, 0, 0, 0])
    monkeypatch.setattr(socp, "minimise", lambda *problem: minimise(*problem) + errors)
    with pytest.warns(UserWarning, match="missed a minimum"):
        estimate = drcme(*case.data, backend="socp")
    assert estimate[2] == drcme(*case.data)[2]
    case.close(estimate, drcme(*case.data), 2e-3)


def test_a_vector_solve_that_does_not_converge_raises(monkeypatch):
    monkeypatch.setattr(vector, "MAX_STEPS", 1)
    with pytest.raises(RuntimeError, match="did not converge"):
        drcme(*Case("ball").data, k=6, rho=0.3)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_a_transform_is_named(transform):
    keys = torch.randn(50, 3)
    with pytest.raises(RuntimeError, match="torch.func transforms"):
        transform(lambda queries: drcme(queries, keys, keys[:, 0]).sum())(keys[:4])
