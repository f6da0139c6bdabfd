"""Random mixes of options and data, in the kernels and on tensors."""

import math
import os
import random
from unittest import mock

import oracle
import pytest
import torch
from test_fused import DISCRETE, on_tensors

from drcme_torch import DRCMELayer, drcme, solve
from drcme_torch._engine import entry

SEEDS = range(int(os.environ.get("SEEDS", 240)))
AXES = [
    [{}, {}, {"k": 1}, {"k": 7}, {"k": 20}],
    [{}, {}, {"rho": 0}, {"rho": 0.1}, {"rho_ratio": 0.04}]
    + [{"rho_spacing": size} for size in (0, 0.05, 0.7, 1.5)],
    [{}, {"decay": 0}, {"decay": 1}, {"decay": 2}, {"decay": 2.5}, {"decay": 4}],
    [{}, {}, {"distance": "cosine"}, {"distance": "manhattan"}],
]
MOVES = [{}, {}, {"theta": 0.3}, {"theta": math.inf}, {"target_radius": 0}, {"target_radius": 2.0}]
KINDS = [
    {},
    {"bounds": (-1, 2.5)},
    {"quantile": 0.3},
    {"quantile": [0.9, 0.2, 0.5], "bounds": (-1, math.inf)},
    {"out_features": 3},
    {"out_features": 3, "norm": math.inf},
    {"num_classes": 3},
    {"num_classes": 40},
    {"num_classes": 4, "balanced": True},
]


def drawn(seed):
    """A layer's options, its rows, and queries. Odd seeds have discrete keys."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    options = dict(draw.choice(KINDS))
    for axis in AXES + [MOVES] * ("num_classes" not in options):
        options |= draw.choice(axis)
    if draw.random() < 0.4 and {"rho", "rho_ratio"} & options.keys():
        options.pop("k", None)
        options |= {"gamma": draw.choice([0.0, 0.45, 1.0, 2.0, 50.0]), "on_empty": "nearest"}
    rows = draw.choice([21, 90, 700])
    points = draw.choice([*DISCRETE.values()])(rows + 19) if seed % 2 else torch.randn(rows + 19, 5)
    keys, queries = points.double().split([rows, 19])
    if count := options.get("num_classes"):
        targets = (count * torch.rand(rows) ** 2).long()
    else:
        targets = torch.randn(rows, options.get("out_features", 1)).double().squeeze(1) ** 3
        targets = targets.round() if draw.random() < 0.3 else targets
        targets = targets.clamp(*options.get("bounds", (-99, 99)))
    weights = torch.rand(rows).double() + 0.05 if draw.random() < 0.25 else None
    return options, (keys, targets, weights), queries


def layer_for(options, rows):
    head = DRCMELayer(rows[0].shape[1], dtype=torch.float64, **options).eval()
    head.bank.add(*rows[:2], weights=rows[2])
    return head


@pytest.mark.parametrize(
    ("seed", "smoothed"),
    [*((seed, False) for seed in SEEDS), *((seed, True) for seed in SEEDS[::3])],
)
def test_the_kernels_give_the_answers_and_gradients_of_the_tensors(seed, smoothed):
    options, rows, queries = drawn(seed)
    options |= {"decay": 0} if smoothed else {}
    leaves = [queries.requires_grad_()]
    for unit in {"rho", "rho_ratio", "rho_spacing"} & options.keys():
        if options[unit] and seed % 3:
            options[unit] = torch.nn.Parameter(torch.tensor(options[unit], dtype=torch.float64))
            leaves.append(options[unit])
    head = layer_for(options, rows).train(smoothed)

    def results(*given):
        output = head(queries, *given[:2], weights=given[2] if given else None)
        return output, torch.autograd.grad(output.cos().sum(), leaves, materialize_grads=True)

    with on_tensors():
        output, gradients = results()
    slack = 1e-6 if "out_features" in options else 1e-10
    for found in results(), results(*rows):
        torch.testing.assert_close(found[0], output, atol=slack, rtol=slack)
        assert all(gradient.isfinite().all() for gradient in found[1])
        if "num_classes" in options:
            assert torch.equal(found[0].argmax(1), output.argmax(1))
        if not seed % 2:  # Of rows that tie, any may get the gradient.
            torch.testing.assert_close(found[1], gradients, atol=1e3 * slack, rtol=1e3 * slack)


@pytest.mark.parametrize("seed", SEEDS[1 : len(SEEDS) // 2 : 2])
def test_smoothed_answers_do_not_depend_on_the_order_of_weighted_rows_that_tie(seed):
    options, (keys, targets, _), queries = drawn(seed)
    rows, order = (keys, targets, 100 ** torch.rand(len(keys))), torch.randperm(len(keys))
    shuffled = [column[order] for column in rows]
    answers = (
        layer_for(options | {"decay": 0}, each).train()(queries) for each in (rows, shuffled)
    )
    # Of classes that tie in every way, any may get the winner's lead.
    slack = 3e-6 if "num_classes" in options else 1e-6 if "out_features" in options else 1e-10
    torch.testing.assert_close(*answers, atol=slack, rtol=slack)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_the_kernels_give_the_sets_intervals_and_novelty_of_the_tensors(seed):
    options, rows, queries = drawn(seed + 10**6)
    head = layer_for(options, rows)
    head.calibrate()
    predict = head.predict_set if "num_classes" in options else head.predict_interval
    queries = queries[:18].view(2, 9, -1)
    with on_tensors():
        expected = predict(queries, 0.7), head.novelty(queries)
    found = predict(queries, 0.7), head.novelty(queries)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_the_kernels_give_the_certified_radius_of_the_tensors(seed):
    problems = (drawn(seed + 1000 * turn) for turn in range(99))
    options, (keys, labels, weights), queries = next(p for p in problems if "num_classes" in p[0])
    # With these labels, many a query finds no row of another class.
    labels = (keys[:, 0] > keys[:, 0].mean()).long() if seed % 4 < 2 else labels
    head = layer_for(options, (keys, labels, weights))
    with on_tensors():
        expected = head.certified_radius(queries)
    torch.testing.assert_close(head.certified_radius(queries), expected)


@pytest.mark.parametrize(
    "options",
    [
        *KINDS,
        {"k": 10},
        {"k": 10, "num_classes": 9},
        {"theta": math.inf},
        {"gamma": 3.0, "rho": 0.1},
        {"learn": ["rho"]},
        {"learn": ["rho"], "num_classes": 3},
    ],
    ids=str,
)
def test_common_options_need_no_tensors(options):
    keys, queries = torch.randn(800, 5), torch.randn(50, 5, requires_grad=True)
    count, shape = options.get("num_classes"), (800, options.get("out_features", 1))
    targets = torch.randint(count, (800,)) if count else torch.rand(shape).squeeze(1)
    head = layer_for(options, (keys, targets, None))
    head.calibrate()
    with mock.patch.object(entry, "_general", side_effect=AssertionError):
        head(queries).sum().backward()
        (head.predict_set if count else head.predict_interval)(queries), head.novelty(queries)
        assert not count or head.certified_radius(queries).shape == (50,)
        with torch.no_grad():
            assert torch.equal(head.solve(queries).gamma, head.solve(queries[None]).gamma[0])
    assert queries.grad.isfinite().all() and all(p.grad != 0 for p in head.parameters())


@pytest.mark.parametrize("kind", KINDS[:-1], ids=str)
@pytest.mark.parametrize("rule", [{"k": 10}, {"k": 8, "rho_ratio": 0.03}], ids=str)
def test_the_layers_own_smoothing_needs_no_tensors(kind, rule):
    keys, queries = torch.randn(800, 5), torch.randn(9, 5, requires_grad=True)
    count, shape = kind.get("num_classes"), (800, kind.get("out_features", 1))
    targets = torch.randint(count, (800,)) if count else torch.rand(shape).squeeze(1)
    head = layer_for(kind | rule, (keys, targets, None)).train()
    with mock.patch.object(entry, "_general", side_effect=AssertionError):
        head(queries).cos().sum().backward()
    assert queries.grad.any(1).all()


@pytest.mark.parametrize("options", [{"target_radius": 3.0}, {}, {"theta": 1.0}], ids=str)
def test_repeated_keys_keep_a_given_target_radius(options):
    keys, targets = torch.randint(2, (300, 2)).double(), torch.randn(300).double() ** 3
    for query, found in zip(keys[:4], drcme(keys[:4], keys, targets, **options), strict=True):
        problem = oracle.local_problem((keys - query).norm(dim=1), targets, **options)
        assert found.item() == pytest.approx(oracle.scalar_minimiser(problem), abs=1e-6)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_the_kernels_give_the_solution_of_the_tensors(seed):
    options, (keys, targets, weights), queries = drawn(seed + 2 * 10**6)
    head = DRCMELayer(keys.shape[1], dtype=torch.float64, **options).eval()
    head.bank.add(keys, targets, weights=weights, ids=torch.arange(len(keys)) + 100)
    if seed % 5 == 0 and len(keys) > 21:
        head.bank.remove([103, 110])
    queries = queries[:18].view(2, 9, -1) if seed % 3 == 0 else queries
    hidden = {"ids": torch.arange(19) + 111} if seed % 3 == 1 and len(keys) > 21 else {}
    with on_tensors():
        expected = head.solve(queries, **hidden)
    found = head.solve(queries, **hidden)
    for name in ("estimate", "risk", "gamma", "rho", "lower", "upper"):
        slack = 1e-6 if "out_features" in options and name == "estimate" else 1e-9
        torch.testing.assert_close(
            getattr(found, name), getattr(expected, name), atol=slack, rtol=slack
        )
    assert torch.equal(found.ids, head.bank.ids[found.indices])
    assert found.weights[..., -1].any() and (found.weights.sign().diff() <= 0).all()
    # Where the worst case is not unique, each may give another.
    if "quantile" not in options and "out_features" not in options:
        for power in (1, 2):
            moments = [(s.weights * s.worst_targets**power).sum(-1) for s in (found, expected)]
            torch.testing.assert_close(*moments, atol=1e-8, rtol=1e-8)
    elif "out_features" in options:
        errors = found.worst_targets - found.estimate[..., None, :]
        risk = (found.weights * errors.square().sum(-1)).sum(-1)
        mean = (found.weights[..., None] * errors).sum(-2)
        torch.testing.assert_close((risk, mean), (found.risk, 0 * mean), atol=1e-4, rtol=1e-6)
    else:
        levels = torch.tensor(options["quantile"], dtype=torch.float64)[..., None]
        errors = found.worst_targets - found.estimate[..., None]
        losses = torch.maximum(levels * errors, (levels - 1) * errors)
        torch.testing.assert_close((found.weights * losses).sum(-1), found.risk)
    if "num_classes" in options and not seed % 2:
        assert torch.equal(found.weights > 0, expected.weights > 0)
        for name in ("indices", "weights", "worst_targets", "distances"):
            own, other = (getattr(s, name)[found.weights > 0] for s in (found, expected))
            torch.testing.assert_close(own, other)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2 : 2])
def test_a_solution_has_the_gradients_of_the_tensors_whatever_is_written_meanwhile(seed):
    options, (keys, targets, weights), queries = drawn(seed + 3 * 10**6)
    options |= {"decay": 2} if seed % 3 else {}
    head = DRCMELayer(5, dtype=torch.float64, capacity=len(keys), **options).eval()
    head.bank.add(keys, targets, weights=weights, ids=range(len(keys)))
    queries = (queries[:18].view(2, 9, -1) if seed % 5 else queries[0]).requires_grad_()
    with on_tensors():
        expected = head.solve(queries)
    found, other = head.solve(queries + 0), {"weights": weights} if weights is not None else {}
    head.bank.update([0, 1], keys[2:4] + 1, targets[2:4])
    head.bank.remove([5])
    head.bank.add(-keys, targets, ids=range(1000, 1000 + len(keys)), **other)
    head.load_state_dict(head.state_dict())
    for own, field in zip(found, expected, strict=True):
        assert own.requires_grad == field.requires_grad
        if own.requires_grad:
            pull = torch.randn_like(own)
            both = (torch.autograd.grad(f, queries, pull, retain_graph=True) for f in (own, field))
            torch.testing.assert_close(*both)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_solution_needs_no_tensors_until_its_backward_pass(kind):
    keys, queries = torch.randn(800, 5), torch.randn(9, 5, requires_grad=True)
    count, shape = kind.get("num_classes"), (800, kind.get("out_features", 1))
    targets = torch.randint(count, (800,)) if count else torch.rand(shape).squeeze(1)
    head, moved = layer_for(kind, (keys, targets, None)), queries + 0
    with mock.patch.object(entry, "_general", side_effect=AssertionError):
        solution = head.solve(moved)
    moved += 1
    gradients = [
        torch.autograd.grad(estimate.mul_(2).cos().sum(), queries)
        for estimate in (solution.estimate, head(queries).clone())
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
@pytest.mark.parametrize(
    ("targets", "options"),
    [
        (torch.arange(60.0).sin(), {}),
        (torch.arange(60.0).sin()[:, None], {}),
        (torch.arange(120.0).sin().view(60, 2), {}),
        (torch.arange(60) % 7, {}),
        (torch.arange(60.0).sin(), {"quantile": [0.5]}),
        (torch.arange(60.0).sin()[:, None], {"quantile": [0.8, 0.3]}),
        (torch.arange(60) % 3, {"num_classes": 3}),
    ],
)
def test_a_solution_has_the_same_form_in_the_kernels(targets, options, shape, dtype):
    keys, queries = torch.randn(60, 4), torch.randn(*shape, 4).to(dtype)
    with on_tensors():
        expected = solve(queries, keys, targets, **options)
    found = solve(queries, keys, targets, **options)
    torch.testing.assert_close(found, expected)
    assert len({field.data_ptr() for field in found[:-1]}) == len(found) - 1


@pytest.mark.parametrize("call", [drcme, solve])
def test_a_query_with_no_row_in_reach_is_named_as_the_caller_counts(call):
    keys, queries = torch.randn(200, 2), torch.randn(9, 2) / 9
    queries[6] += 50
    with pytest.raises(ValueError, match="query 6 has no row in reach"):
        call(queries, keys, keys[:, 0], gamma=1.0, rho=0.1)


def test_a_solutions_backward_pass_runs_in_inference_mode_and_without_a_gradient():
    class Dropped(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x.clone()), staticmethod(lambda *_: None)

    head = layer_for({}, (torch.randn(90, 5), torch.randn(90), None))
    solution = head.solve(queries := torch.randn(9, 5, requires_grad=True))
    Dropped.apply(solution.risk).sum().backward(retain_graph=True)
    assert queries.grad is None
    loss = solution.estimate.sum()
    with torch.inference_mode():
        loss.backward()
    torch.testing.assert_close(queries.grad, torch.autograd.grad(head(queries).sum(), queries)[0])
