"""A kernel gives a query the same answer in any lane, beside any others, and as a plain number."""

import math

import pytest
import torch

from drcme_torch import drcme, solve
from drcme_torch._runtime import lanes

KINDS = [
    (None, {}),
    (None, {"quantile": 0.2}),
    (None, {"rho_ratio": 1.5}),
    (3, {}),
    (3, {"rho_ratio": 0.3, "norm": math.inf}),
]


def answers(outputs, options, order):
    """Estimates, gradients and worst cases of queries whose problems differ in size and scale."""
    torch.manual_seed(0)
    keys, queries = torch.randn(2, 200, 2, dtype=torch.float64)
    targets = (
        torch.randn(200, outputs or 1, dtype=torch.float64) ** 3 * 10 ** keys[:, :1]
    ).squeeze()
    queries, k = queries[order].requires_grad_(), torch.randint(1, 40, (200,))[order]
    decay = 0 if "rho_ratio" in options else 2
    found = solve(queries, keys, targets, k=k, decay=decay, **options)
    (gradient,) = torch.autograd.grad(found.estimate.sum(), queries)
    return found.estimate, gradient, (found.weights * found.indices).sum(1)


@pytest.mark.parametrize(("outputs", "options"), KINDS, ids=str)
def test_no_lane_depends_on_another(outputs, options):
    together = answers(outputs, options, torch.arange(27))
    for order in (torch.tensor([26, 3, 9, 1, 20, 14, 2, 8, 5, 17]), torch.tensor([11])):
        apart = answers(outputs, options, order)
        assert torch.equal(apart[0], together[0][order])
        torch.testing.assert_close(apart, tuple(each[order] for each in together))


@pytest.mark.parametrize(("outputs", "options"), KINDS, ids=str)
def test_plain_numbers_give_the_same_answers(outputs, options, monkeypatch):
    expected = answers(outputs, options, torch.arange(60))
    monkeypatch.setattr(lanes, "has_lanes", lambda tensor: False)
    actual = answers(outputs, options, torch.arange(60))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_one_large_problem_takes_no_room_for_seven_more(monkeypatch):
    widths, workspace = [], lanes.workspace
    monkeypatch.setattr(lanes, "workspace", lambda *s: widths.append(s[-1]) or workspace(*s))
    targets = torch.rand(100_000, dtype=torch.float64)
    estimate = drcme(torch.zeros(1, 1), torch.ones(100_000, 1), targets)
    torch.testing.assert_close(estimate[0], targets.mean())
    assert max(widths) < 10_000
