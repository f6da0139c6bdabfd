"""Answers against the reference cases and against the oracle."""

import contextlib
import json
import math
from pathlib import Path

import cvxpy
import numpy as np
import oracle
import pytest
import torch
from cases import expectile, huber

from drcme_torch import drcme, solve, worst_case_risk

CASES = [
    json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()
]


def tensor(values):
    return torch.tensor(np.asarray(values), dtype=torch.float64)


@pytest.mark.filterwarnings("error:the cone solver")
@pytest.mark.parametrize("backend", ["closed_form", "socp"])
@pytest.mark.parametrize("reference", CASES, ids=[case["name"] for case in CASES])
def test_reference_cases(reference, backend):
    options = {name: math.inf if v == "inf" else v for name, v in reference["options"].items()}
    data = [tensor(reference[name]) for name in ("query", "keys", "targets")]
    solution = solve(*data, **options, backend=backend)
    estimate_error, risk_error = (2e-4, 1e-6) if data[2].ndim == 2 else (1e-9, 1e-9)
    if backend == "socp":
        estimate_error = risk_error = 2e-3
    assert solution.risk.item() == pytest.approx(reference["risk"], abs=risk_error)
    if reference.get("estimate") is not None:
        assert solution.estimate.tolist() == pytest.approx(
            reference["estimate"], abs=estimate_error
        )


def random_problem(seed, outputs=None):
    """Distances, targets, weights and options; ties and other degeneracies are common."""
    rng = np.random.default_rng(seed)
    rows = rng.choice([1, 2, 3, 5, 12, 40])
    distances = rng.uniform(0.05, 2, rows)
    distances = np.ceil(distances * 4) / 4 if rng.random() < 0.3 else distances
    targets = rng.normal(size=(rows, outputs or 1))
    kind = rng.integers(6)
    if kind == 0:
        targets = targets.round()
    elif kind == 1 and outputs:
        targets = np.eye(outputs)[rng.integers(outputs, size=rows)]
    elif kind == 2:
        targets = targets[:, :1] * targets[:1]
    elif kind == 3:
        targets = targets * np.exp(2 * rng.normal(size=(rows, 1)))
    options = {"k": rng.uniform(1, rows) if rng.random() < 0.5 else int(rng.integers(1, rows + 1))}
    options[str(rng.choice(["rho", "rho_ratio", "rho_spacing"]))] = rng.choice(
        [0, 0.05, 0.25, 0.8, 1.5]
    )
    if rng.random() < 0.7:
        options["theta"] = rng.choice([1e-3, 0.05, 1, 20, math.inf])
    if rng.random() < 0.25:
        options["smoothing"] = 0.5
    weights = np.exp(rng.normal(size=rows) * (rng.random() < 0.3))
    if rng.random() < 0.5:
        options["decay"] = float(rng.choice([0.5, 1, 2, 2, 5]))
        if rng.random() < 0.4:  # The default rho, and often the default k and radius too.
            options = {n: v for n, v in options.items() if n == "decay" or rng.random() < 0.3}
    if rng.random() < 0.15:
        options = {n: v for n, v in options.items() if n != "theta"} | {"target_radius": 2.0}
    return distances, targets if outputs else targets[:, 0], weights, options


def solved(distances, targets, weights, options):
    return solve(
        tensor(distances),
        None,
        tensor(targets),
        weights=tensor(weights),
        distance="precomputed",
        **options,
    )


def check_worst_case(solution, problem, targets, loss):
    """The worst case is a distribution under which the estimate is best and has the risk."""
    weights, atoms = solution.weights.numpy(), solution.worst_targets.numpy()
    beta, risk = solution.estimate.numpy(), solution.risk.item()
    assert weights.sum() == pytest.approx(1) and (weights >= 0).all()
    assert (
        np.abs(atoms - targets[solution.indices.numpy()]).max()
        <= problem[1].max() * (1 + 1e-9) + 1e-12
    )
    assert weights @ loss(atoms, beta) == pytest.approx(risk, rel=1e-6, abs=1e-20)
    for reply in (weights @ atoms, *atoms):
        assert weights @ loss(atoms, reply) >= risk * (1 - 1e-6) - 1e-20


@pytest.mark.parametrize("loss", [{}, {"quantile": 0.5}, {"quantile": 0.85}, {"bounds": (-1, 1.5)}])
def test_scalar_solver_matches_the_oracle(loss):
    level = loss.get("quantile")
    for seed in range(250):
        distances, targets, weights, options = random_problem(seed)
        targets = targets.clip(*loss.get("bounds", (-np.inf, np.inf)))
        problem = oracle.local_problem(distances, targets, weights, **options)
        solution = solved(distances, targets, weights, options | loss)
        least = oracle.risk(problem, oracle.scalar_minimiser(problem, **loss), **loss)
        assert oracle.risk(problem, solution.estimate.item(), **loss) <= least * (1 + 1e-11) + 1e-14
        assert solution.risk.item() == pytest.approx(least, rel=1e-9, abs=1e-13)
        check_worst_case(
            solution,
            problem,
            targets,
            lambda y, b: (y - b) ** 2 if level is None else (y - b) * (level - (y < b)),
        )


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("norm", [2, math.inf])
def test_vector_risk_is_never_above_a_tight_conic_solve(norm):
    compared = 0
    for seed in range(1000):
        distances, targets, weights, options = random_problem(seed, outputs=[2, 3, 10][seed % 3])
        problem = oracle.local_problem(distances, targets, weights, **options, norm=norm)
        solution = solved(distances, targets, weights, options | {"norm": norm})
        ours = oracle.risk(problem, solution.estimate.numpy(), norm=norm)
        with contextlib.suppress(cvxpy.SolverError):
            conic = oracle.risk(problem, oracle.conic_minimiser(problem, norm), norm=norm)
            assert ours <= conic * (1 + 1e-8) + 1e-28, seed
            compared += 1
        assert solution.risk.item() == pytest.approx(ours, rel=1e-9, abs=1e-28)
        check_worst_case(solution, problem, targets, lambda y, b: ((y - b) ** 2).sum(1))
    assert compared >= 995


@pytest.mark.parametrize("loss_fn", [huber, expectile, lambda y, b: (y - b).abs()])
def test_convex_solver_matches_the_oracle(loss_fn):
    def loss(y, beta):
        return loss_fn(tensor(y), tensor(beta).expand(y.shape)).numpy()

    for seed in range(40):
        distances, targets, weights, options = random_problem(seed)
        problem = oracle.local_problem(distances, targets, weights, **options)
        solution = solved(distances, targets, weights, options | {"loss_fn": loss_fn})
        least = oracle.risk(problem, oracle.scalar_minimiser(problem, loss=loss), loss=loss)
        assert solution.risk.item() == pytest.approx(least, rel=1e-9, abs=1e-11)
        if least > 1e-9:
            check_worst_case(solution, problem, targets, loss)


@pytest.mark.parametrize(
    ("loss_fn", "exact"),
    [
        (lambda y, b: (y - b) ** 2, {}),
        (lambda y, b: torch.maximum(0.3 * (y - b), 0.7 * (b - y)), {"quantile": 0.3}),
    ],
)
@pytest.mark.parametrize("options", [{}, {"rho": 0.0, "k": 7}, {"bounds": (-5, 5), "rho": 0.2}])
def test_convex_solver_matches_the_exact_ones_with_gradients(loss_fn, exact, options):
    data = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((30, 3), (80, 3), (80,))
    ]
    searched, expected = drcme(*data, loss_fn=loss_fn, **options), drcme(*data, **exact, **options)
    torch.testing.assert_close(searched, expected, atol=1e-8, rtol=0)
    gradients = [torch.autograd.grad(result.sum(), data) for result in (searched, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_convex_search_leaves_the_targets_range_but_not_the_bounds():
    data = torch.zeros(1, 1), torch.zeros(2, 1), torch.tensor([1.0, 3.0])
    options = {"loss_fn": lambda y, beta: (y + 100 - beta) ** 2}
    assert drcme(*data, **options).item() == pytest.approx(102)
    assert drcme(*data, **options, bounds=(0, 5)).item() == 5
    assert drcme(*data, **options, bounds=(0, math.inf)).item() == pytest.approx(102)
    with pytest.raises(ValueError, match="loss_fn has no lowest minimiser"):
        drcme(*data, loss_fn=lambda y, beta: y - beta)


def test_class_shares_match_the_oracle():
    for seed in range(300):
        distances, targets, weights, options = random_problem(seed)
        labels = (targets > 0).astype(int) + (targets > 1)
        count = [3, 200][seed % 2]  # With many classes, only those in reach are tallied.
        problem = oracle.local_problem(distances, labels, weights, **options)
        shares = np.pad(oracle.class_shares(problem, 3), (0, count - 3))
        guess = 0.1 * np.sum((problem[3] / problem[3].sum()) ** 2) * ("decay" in options)
        solution = solve(
            tensor(distances),
            None,
            torch.tensor(labels),
            weights=tensor(weights),
            distance="precomputed",
            num_classes=count,
            **options,
        )
        answer = solution.estimate.argmax()
        assert shares[answer] == pytest.approx(shares.max(), abs=1e-12)
        assert solution.risk.item() == pytest.approx(1 - shares.max(), abs=1e-9)
        assert solution.weights[solution.worst_targets != answer].sum() == pytest.approx(
            solution.risk
        )
        if shares.any():
            expected = (shares / shares.sum() + guess / count) / (1 + guess)
            assert solution.estimate.exp().numpy() == pytest.approx(expected, abs=1e-5)


def test_the_lowest_of_several_quantiles_is_returned():
    data = torch.zeros(1, 1), torch.zeros(10, 1), torch.arange(10.0)[torch.randperm(10)]
    assert drcme(*data, quantile=[0.1, 0.3, 0.5], rho=0.0).tolist() == [[0, 2, 4]]
    assert drcme(*data, loss_fn=lambda y, b: (y - b).abs(), rho=0.0).item() == pytest.approx(4)


def test_levels_in_one_call_are_exact_and_do_not_cross():
    data = (
        torch.randn(500, 2).double(),
        torch.randn(200, 2).double(),
        torch.randn(200).double() ** 3,
    )
    levels = [0.9, 0.1, 0.5, 0.55]
    together = drcme(*data, quantile=levels)[:, [1, 2, 3, 0]]
    alone = torch.stack([drcme(*data, quantile=level) for level in sorted(levels)], 1)
    torch.testing.assert_close(together, alone, atol=1e-12, rtol=0)
    assert (together.diff(dim=1) >= 0).all()


def test_descent_on_the_risk_reaches_the_estimate():
    for shape in ((), (3,)):
        data = (
            torch.randn(5, 2).double(),
            torch.randn(60, 2).double(),
            torch.randn(60, *shape).double(),
        )
        beta = torch.zeros(5, *shape, dtype=torch.float64, requires_grad=True)
        for step in range(1, 600):
            (slope,) = torch.autograd.grad(worst_case_risk(*data, beta).sum(), beta)
            beta = (beta - slope / (2 * step)).detach().requires_grad_()
        torch.testing.assert_close(beta, drcme(*data), atol=1e-2, rtol=0)


@pytest.mark.parametrize("size", [0.01, 1, 4, 30])
def test_a_poisson_loss_gives_the_log_of_the_mean(size):
    counts, keys = size * torch.tensor([2.0, 3.0, 4.0]).double(), torch.arange(3.0)[:, None]
    estimate = drcme(
        keys[0], keys, counts, k=3, rho=0, loss_fn=lambda y, beta: beta.exp() - y * beta
    )
    assert estimate.item() == pytest.approx(math.log(3 * size), abs=1e-8)
