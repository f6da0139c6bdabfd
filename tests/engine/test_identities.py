"""Identities of the estimator, and the guarantees that come with an answer."""

import math

import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
from cases import Case

from drcme_torch import DRCMELayer, drcme, solve, worst_case_risk

RULES = [
    {},
    {"k": 5.5, "rho_spacing": 0.6},
    {"k": 6, "rho_spacing": 1.5},
    {"k": 7, "rho": 0.05},
    {"k": 6, "rho_ratio": 0.1},
    {"k": 2, "rho_ratio": 1.4},
    {"gamma": 0.8, "rho": 0.1, "on_empty": "nearest"},
    {"gamma": 0.2, "rho_ratio": 0.3, "on_empty": "nearest"},
    {"k": 7},
    {"balanced": True},
    {"decay": 0.5},
    {"decay": 4, "k": 12, "rho_spacing": 0.4},
    {"decay": 2, "k": 7, "rho": 0.05},
    {"decay": 1, "k": 6, "rho_ratio": 0.1},
    {"decay": 2, "gamma": 0.4, "rho": 0.1, "on_empty": "nearest"},
]


@pytest.mark.parametrize("shape", [(), (3,)])
def test_no_budget_gives_the_k_nearest_mean(shape):
    queries, keys, targets = torch.randn(9, 4), torch.randn(50, 4), torch.randn(50, *shape)
    nearest = torch.cdist(queries, keys).topk(6, largest=False).indices
    torch.testing.assert_close(drcme(queries, keys, targets, k=6, rho=0), targets[nearest].mean(1))


def test_no_radius_gives_the_midrange():
    keys, targets = torch.rand(30, 1).double(), torch.randn(30).double()
    inside, radii = keys[:, 0] <= 0.6, 0.6 - keys[:, 0]
    midrange = ((targets - radii)[inside].min() + (targets + radii)[inside].max()) / 2
    torch.testing.assert_close(drcme(torch.zeros(1), keys, targets, gamma=0, rho=0.6), midrange)


@pytest.mark.parametrize("name", ["scalar", "ball", "box", "socp"])
@pytest.mark.parametrize("theta", [0.01, 1.0])
def test_estimate_and_risk_are_the_worst_cases_mean_and_variance(name, theta):
    case = Case(name, queries=40)
    solution = solve(*case.data, k=6, rho=0.3, theta=theta, **case.options)
    atoms = solution.worst_targets.reshape(*solution.weights.shape, -1)
    mean = (solution.weights[..., None] * atoms).sum(1)
    case.close(mean.view_as(solution.estimate), solution.estimate)
    case.close((solution.weights * (atoms - mean[:, None]).square().sum(2)).sum(1), solution.risk)


@pytest.mark.parametrize("decay", [0, 2])
def test_risk_never_falls_as_rho_grows(case, decay):
    options = case.options | {"k": 6, "decay": decay}
    risks = [solve(*case.data, rho=rho, **options).risk for rho in (0, 0.1, 0.3, 0.8)]
    assert (torch.stack(risks).diff(dim=0) >= -case.tolerance).all()


def test_row_order_never_matters(case):
    keys, order = case.keys.round(), torch.randperm(len(case.keys))
    shuffled = drcme(case.queries.round(), keys[order], case.targets[order], **case.options)
    case.close(shuffled, drcme(case.queries.round(), keys, case.targets, **case.options))


@pytest.mark.parametrize("name", ["scalar", "quantile", "convex", "ball", "box", "socp"])
def test_shifting_the_targets_shifts_the_estimate(name):
    case = Case(name)
    shifted = drcme(case.queries, case.keys, case.targets + 7, **case.options)
    case.close(shifted - 7, drcme(*case.data, **case.options))


@pytest.mark.parametrize("options", [{}, {"k": 5, "rho": 0.1}, {"gamma": 0.1, "rho": 2.5}])
def test_smoothing_tends_to_the_exact_estimator_even_with_no_mandatory_row(case, options):
    soft = drcme(*case.data, smoothing=1e-7, **options, **case.options)
    exact = drcme(*case.data, **options, **case.options)
    if case.name != "classes":
        case.close(soft, exact, 1e-5)
    else:
        assert torch.equal(soft.argmax(1), exact.argmax(1))


@pytest.mark.parametrize("norm", [2, math.inf])
@pytest.mark.parametrize("outputs", [1, 3])
def test_moved_rows_never_break_a_bound_and_the_bounds_are_attained(outputs, norm):
    gamma, rho, theta = 1.0, 0.35, 0.5
    for _ in range(10):
        keys, targets = torch.randn(40, 2).double(), torch.randn(40, outputs).double()
        data, options = (
            (torch.zeros(2), keys, targets),
            {"gamma": gamma, "rho": rho, "theta": theta},
        )
        solution = solve(*data, **options, norm=norm)
        beta = torch.randn(outputs).double()
        risk = worst_case_risk(*data, beta, **options, norm=norm)

        spent = rho * torch.rand(500, 40, 1).double().sqrt()
        moved_keys = keys + spent * F.normalize(torch.randn(500, 40, 2).double(), dim=2)
        moves = F.normalize(torch.randn(500, 40, outputs).double(), norm, dim=2)
        moved = targets + (rho - spent) / theta * moves
        shares = F.normalize((moved_keys.norm(dim=2) <= gamma).double(), 1, dim=1)[..., None]
        means = (shares * moved).sum(1)
        assert (solution.lower <= means).all() and (means <= solution.upper).all()
        assert ((shares * (moved - beta).square()).sum((1, 2)) <= risk).all()

        # The adversary moves the rows that help it to the edge of gamma, and the others away.
        distances = keys.norm(dim=1)
        radii = (rho - (distances - gamma).relu()) / theta
        for sign, bound in ((1, solution.upper), (-1, solution.lower)):
            values = sign * targets[:, 0] + radii
            inside = (distances + rho <= gamma) | (
                (radii >= 0) & (values >= sign * bound[0] - 1e-12)
            )
            assert sign * values[inside].mean() == pytest.approx(bound[0].item())


def test_class_bounds_are_the_extreme_shares():
    distances, labels = torch.rand(20, 30).double(), torch.randint(3, (30,))
    options = {"gamma": 0.3, "rho": 0.15}
    solution = solve(distances, None, labels, distance="precomputed", num_classes=3, **options)
    for row, lower, upper in zip(distances, solution.lower, solution.upper, strict=True):
        near, _, lo, hi = problem = oracle.local_problem(row, labels, **options)
        assert lower.numpy() == pytest.approx(oracle.class_shares(problem, 3))
        greatest = [oracle.largest_mean(1.0 * (near == c), lo, hi) for c in range(3)]
        assert upper.numpy() == pytest.approx(np.array(greatest))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("options", RULES, ids=str)
def test_no_change_of_the_distances_within_the_radius_flips_an_answer(options, weighted):
    labels = torch.randint(3, (150,))
    keys = (torch.randn(150, 2) + 2.5 * torch.eye(3)[labels, :2]).double()
    queries, weights = (
        1 + 1.5 * torch.randn(200, 2).double(),
        torch.rand(150) + 0.2 if weighted else None,
    )
    head = DRCMELayer(2, num_classes=3, **options).eval()
    head.bank.add(keys, labels, weights=weights)
    answers, radii = head(queries).argmax(1), head.certified_radius(queries)[:, None]
    assert (radii > 0).float().mean() > 0.2

    distances, own = torch.cdist(queries, keys), labels == answers[:, None]
    pushes = [own * 2.0 - 1] + [(torch.rand(200, 150) < 0.5) * 2.0 - 1 for _ in range(5)]
    pushes += [1 - 2.0 * (labels == rival) for rival in range(3)]
    for rank in (1, 3, 5, 6, 7, 10, 11, 12):  # These move gamma and the spacing the most.
        outside = distances > distances.kthvalue(rank, keepdim=True).values
        pushes += [
            push
            for edge in (outside, ~outside)
            for push in ((own | edge) * 2.0 - 1, (own & edge) * 2.0 - 1)
        ]
    for push in pushes:
        moved = (distances + radii * push).clamp_min(0)
        flipped = drcme(
            moved, None, labels, weights=weights, distance="precomputed", num_classes=3, **options
        )
        assert torch.equal(flipped.argmax(1), answers)


def test_certified_radius_of_a_known_case():
    head = DRCMELayer(1, num_classes=2, gamma=1.0, rho=0.25)
    head.bank.add(torch.tensor([[0.1], [0.2], [0.9], [1.5]]), torch.tensor([0, 0, 1, 1]))
    assert head.certified_radius(torch.zeros(1, 1)).item() == pytest.approx(0.25, rel=1e-5)


@pytest.mark.parametrize("decay", [0.5, 2, 4])
def test_no_budget_with_decay_gives_the_weighted_mean(decay):
    queries, keys, targets = (torch.randn(s).double() for s in ((9, 4), (50, 4), (50,)))
    distances, rows = torch.cdist(queries, keys).topk(8, largest=False)
    weights = F.normalize((distances[:, -1:] - distances) ** decay, 1)
    estimate = drcme(queries, keys, targets, k=8, rho=0, decay=decay)
    torch.testing.assert_close(estimate, (weights * targets[rows]).sum(1))


@pytest.mark.parametrize("decay", [0.5, 2])
@pytest.mark.parametrize("kind", ["scalar", "vector", "classes"])
def test_with_decay_no_move_of_the_rows_breaks_a_bound(kind, decay):
    gamma, rho, theta = 1.0, 0.2, 0.5
    options = {"gamma": gamma, "rho": rho, "theta": theta, "decay": decay}
    for _ in range(10):
        keys, labels = torch.randn(40, 2).double(), torch.randint(3, (40,))
        targets = torch.randn(40, 3 if kind == "vector" else 1).double()
        # Half of the moves are the extreme ones: all of the budget, straight in or straight out.
        spent = rho * (2 * torch.rand(1000, 40).double()).clamp_max(1)
        distances = (keys.norm(dim=1) + spent * torch.randn(1000, 40).sign()).abs()
        shares = F.normalize((gamma - distances).relu() ** decay, 1)[..., None]
        if kind == "classes":
            solution = solve(torch.zeros(2), keys, labels, num_classes=3, **options)
            moved = F.one_hot(labels, 3)
            losses = (labels != solution.estimate.argmax())[:, None]
        else:
            solution = solve(torch.zeros(2), keys, targets, **options)
            moves = F.normalize(torch.randn(1000, *targets.shape).double(), dim=2)
            moved = targets + (rho - spent[..., None]) / theta * moves
            losses = (moved - solution.estimate).square()
        means = (shares * moved).sum(1)
        assert (solution.lower <= means + 1e-12).all() and (means <= solution.upper + 1e-12).all()
        assert ((shares * losses).sum((1, 2)) <= solution.risk + 1e-12).all()
