import math

import pytest
import torch
from cases import Case, huber

from drcme_torch import DRCMELayer, drcme, solve, worst_case_risk

EXACT = ["scalar", "quantile", "levels", "convex", "ball", "box", "classes"]


def leaf(value):
    value = torch.as_tensor(value, dtype=None if torch.is_tensor(value) else torch.float64)
    return value.clone().requires_grad_(value.is_floating_point())


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("smoothing", [0.0, 0.15])
@pytest.mark.parametrize(
    "numbers",
    [
        {"gamma": 1.6, "rho": 0.3, "theta": 0.7},
        {"gamma": 1.6, "rho": 0.3, "theta": 0.02},
        {"gamma": 0.3, "rho": 1.4, "theta": 5.0},
        {"k": 4.4, "rho_ratio": 0.15},
        {"rho_spacing": 0.3},
        {"decay": 2},
        {"decay": 1.5, "k": 6.3, "rho_spacing": 0.3},
        {"decay": 2, "gamma": 1.6, "rho": 0.3, "target_radius": 0.5},
    ],
    ids=str,
)
def test_gradcheck(name, numbers, smoothing):
    case = Case(name, rows=14, width=2, queries=3)
    numbers = dict(numbers)
    case.options = case.options | {"decay": numbers.pop("decay", None)}

    def call(queries, keys, targets, weights, *values):
        options = case.options | dict(zip(numbers, values, strict=True))
        solution = solve(queries, keys, targets, weights=weights, smoothing=smoothing, **options)
        outputs = solution.estimate, solution.risk, solution.lower, solution.upper
        return torch.cat([output.flatten() for output in outputs])

    inputs = [
        leaf(value) for value in (*case.data, torch.rand(14).double() + 0.5, *numbers.values())
    ]
    assert torch.autograd.gradcheck(call, inputs, fast_mode=name == "convex")


@pytest.mark.parametrize("distance", ["cosine", "manhattan", torch.cdist])
@pytest.mark.parametrize("per_query", [False, True])
def test_gradcheck_through_each_distance(distance, per_query):
    lead = (3,) if per_query else ()
    inputs = [leaf(torch.randn(shape).double()) for shape in ((3, 3), (*lead, 12, 3), (*lead, 12))]
    assert torch.autograd.gradcheck(lambda *data: drcme(*data, k=4, distance=distance), inputs)


@pytest.mark.parametrize("options", [{"loss_fn": huber}, {"bounds": (-1, 1), "theta": 0.3}])
def test_gradcheck_with_huber_loss_and_bounds(options):
    inputs = (
        leaf(torch.randn(4, 2).double()),
        leaf(torch.randn(20, 2).double()),
        leaf(torch.rand(20).double() * 2 - 1),
    )
    assert torch.autograd.gradcheck(lambda *data: drcme(*data, k=6, **options), inputs)


@pytest.mark.parametrize("norm", [2, math.inf])
def test_gradcheck_with_one_hot_targets(norm):
    targets = torch.eye(4).double()[torch.randint(4, (30,))]
    inputs = (
        leaf(torch.randn(8, 2).double()),
        leaf(torch.randn(30, 2).double()),
        leaf(0.2),
        leaf(0.5),
    )
    assert torch.autograd.gradcheck(
        lambda q, keys, rho, theta: drcme(q, keys, targets, k=6, rho=rho, theta=theta, norm=norm),
        inputs,
        eps=1e-5,  # Equal class counts put the minimum on a tie, where it has fewer digits.
    )


@pytest.mark.parametrize("name", ["scalar", "quantile", "convex", "ball", "box"])
def test_gradcheck_of_the_risk_at_any_beta(name):
    case = Case(name, rows=14, width=2, queries=3)
    inputs = [leaf(value) for value in (*case.data, torch.randn(3, *case.target_shape).double())]
    assert torch.autograd.gradcheck(
        lambda *data: worst_case_risk(*data, k=5, **case.options), inputs
    )


@pytest.mark.filterwarnings("error:the cone solver")
@pytest.mark.parametrize("name", ["scalar", "quantile", "ball", "box"])
@pytest.mark.parametrize("smoothing", [0.0, 0.3])
@pytest.mark.parametrize("decay", [0, 2])
def test_socp_agrees_with_the_closed_form_in_value_and_gradient(name, smoothing, decay):
    case = Case(name, rows=20, width=2)
    if name == "quantile":
        case.options = {"quantile": 0.37}  # No share of the rows equals it, so it is unique.
    results = []
    for backend in ("closed_form", "socp"):
        inputs = [leaf(value) for value in (*case.data, 1.5, 0.3, 0.8)]
        numbers = dict(zip(("gamma", "rho", "theta"), inputs[3:], strict=True))
        estimate = drcme(
            *inputs[:3],
            **numbers,
            **case.options,
            smoothing=smoothing,
            decay=decay,
            backend=backend,
        )
        results.append([estimate, *torch.autograd.grad(estimate.square().sum(), inputs)])
    torch.testing.assert_close(results[0][0], results[1][0], atol=2e-3, rtol=0)
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("distance", ["euclidean", lambda a, b: (a[:, None] - b).norm(dim=2)])
def test_a_second_derivative_is_right_or_refused(case, distance):
    def call(queries):
        return drcme(
            queries, case.keys, case.targets, smoothing=0.3, distance=distance, **case.options
        )

    if case.name == "classes" and callable(distance):
        assert torch.autograd.gradgradcheck(call, leaf(case.queries[:2]))
        return
    queries = leaf(case.queries)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(call(queries).square().sum(), queries, create_graph=True)


@pytest.mark.parametrize("rho_spacing", [3, 6])
def test_cuts_that_differ_by_rounding_alone_make_no_kink(rho_spacing):
    keys = torch.randn(2000, 4)
    targets = keys[:, 0] + torch.randn(2000) * torch.where(torch.rand(2000) < 0.1, 4.0, 0.2)
    head = DRCMELayer(4, rho_spacing=rho_spacing).train()
    head.bank.add(keys, targets)
    queries = torch.randn(2000, 4, requires_grad=True)
    assert torch.autograd.grad(head(queries).sum(), queries)[0].norm(dim=1).max() < 1e4
