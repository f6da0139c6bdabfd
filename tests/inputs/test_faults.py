"""Numbers, shapes and options as users really have them, for every solver and both back ends."""

import math
import re

import pytest
import torch
from cases import SOLVERS, Case
from hypothesis import given, settings
from hypothesis import strategies as st

from drcme_torch import DRCMELayer, drcme, solve, worst_case_risk
from drcme_torch._engine import widening


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("rule", [{}, {"k": 1}, {"k": 3, "rho": 0.5, "theta": 0.01}], ids=str)
def test_coincident_points_have_finite_values_and_gradients(case, rule, smoothing):
    keys = torch.cat([case.keys[:20], case.keys[:20]]).requires_grad_()
    queries = case.keys[:6].clone().requires_grad_()
    targets = case.targets if case.name == "classes" else case.targets.round().requires_grad_()
    solution = solve(queries, keys, targets, smoothing=smoothing, **rule, **case.options)
    leaves = [tensor for tensor in (queries, keys, targets) if tensor.requires_grad]
    gradients = torch.autograd.grad(solution.estimate.sum() + solution.risk.sum(), leaves)
    assert all(tensor.isfinite().all() for tensor in (*solution[:-1], *gradients))


def test_a_large_common_offset_costs_no_accuracy(case):
    data = [t.float() + 1e4 if t.is_floating_point() else t for t in case.data]
    exact = drcme(*(t.double() if t.is_floating_point() else t for t in data), **case.options)
    assert torch.equal(drcme(*data, **case.options), exact.float())


@pytest.mark.parametrize("key_scale", [1e-6, 1e6])
@pytest.mark.parametrize("target_scale", [1e-6, 1e6])
def test_defaults_follow_the_scale(case, key_scale, target_scale):
    target_scale = 1 if case.name == "classes" else target_scale
    data = case.queries * key_scale, case.keys * key_scale, case.targets * target_scale
    case.close(drcme(*data, **case.options) / target_scale, drcme(*case.data, **case.options))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("distance", ["euclidean", "cosine", "manhattan", torch.cdist])
def test_half_precision_and_autocast_give_the_float32_answer(case, dtype, distance):
    options = case.options | {"distance": distance}
    half = [t.to(dtype) if t.is_floating_point() else t for t in case.data]
    expected = drcme(*(t.float() if t.is_floating_point() else t for t in half), **options)
    queries = half[0].requires_grad_()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", dtype):
            estimate = drcme(*half, **options)
            estimate.sum().backward()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert estimate.dtype == torch.float32
    case.close(estimate, expected)
    assert queries.grad.isfinite().all()


def test_inference_mode_gives_the_same_answers(case):
    head = case.layer(learn=["rho"])
    with torch.inference_mode():
        answers = head.solve(case.queries.clone()), head.loss(case.queries, case.targets[:6])
    case.close(answers, (head.solve(case.queries), head.loss(case.queries, case.targets[:6])))


def test_every_tied_row_counts(case):
    keys = torch.eye(5).double().repeat(8, 1)
    for tied in (keys, torch.ones_like(keys)):
        options = case.options | {"k": 2}
        solution = solve(torch.zeros(1, 5), tied, case.targets, **options)
        everything = solve(torch.zeros(1, 5), tied, case.targets, gamma=9, rho=0, **case.options)
        case.close(solution.risk, everything.risk)


@pytest.mark.parametrize("dtype", [torch.long, torch.int32, torch.uint8, torch.bool])
def test_integer_targets_are_regressed_as_real_numbers(dtype):
    estimate = drcme(torch.zeros(1), torch.zeros(4, 1), torch.tensor([0, 1, 1, 1], dtype=dtype))
    assert estimate.dtype == torch.float32 and estimate.item() == 0.75


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32, torch.uint64])
def test_unsigned_integers_give_what_signed_ones_do(dtype):
    offset = 2**30 if dtype.itemsize > 2 else 0  # Float32 would round these keys together.
    keys, targets, weights = torch.randint(9, (50, 4)), *torch.randint(3, (2, 50))
    distances = (keys[:5, None] - keys).abs().sum(2)

    def answers(keys, targets, weights, distances):
        head = DRCMELayer(4, bounds=(0, 2)).eval()
        head.bank.add(keys, targets, weights=weights)
        return [
            head(keys),
            drcme(keys, keys, targets, weights=weights, bounds=(0, 2)),
            drcme(distances, None, targets, distance="precomputed", num_classes=3),
        ]

    signed = keys + offset, targets, weights, distances
    found = answers(*(tensor.to(dtype) for tensor in signed))
    torch.testing.assert_close(found, answers(*signed), check_dtype=False)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["queries", "keys", "targets"])
def test_non_finite_data_is_named_with_its_row(case, name, bad):
    if name == "targets":
        case.targets = case.targets.double()
    getattr(case, name)[3] = bad
    with pytest.raises(ValueError, match=f"{name} must be finite.*row 3"):
        drcme(*case.data, **case.options)


def test_non_finite_embeddings_reach_the_output_and_gradients_in_training(case):
    head = case.layer().train()
    queries = case.queries.clone()
    queries[2, 0] = math.inf
    output = head(queries.requires_grad_())
    assert output.reshape(6, -1).isfinite().all(1).tolist() == [True, True, False, True, True, True]
    assert (
        not head(case.queries, torch.full_like(case.keys, math.nan), case.targets).isfinite().any()
    )
    loss = head.loss(queries, case.targets[:6])
    assert not loss.isfinite() and not torch.autograd.grad(loss, queries)[0].isfinite().all()
    with pytest.raises(ValueError, match="queries must be finite"):
        head.eval()(queries)


def test_no_queries_give_an_empty_result(case):
    full, queries = solve(*case.data, **case.options), case.queries[:0].requires_grad_()
    empty = solve(queries, case.keys, case.targets, **case.options)
    assert empty.estimate.shape == (0, *full.estimate.shape[1:]) and empty.estimate.requires_grad
    assert [field.ndim for field in empty[:-1]] == [field.ndim for field in full[:-1]]
    head = case.layer()
    assert head(queries, ids=[]).shape == head.train()(queries).shape == empty.estimate.shape


def test_an_empty_bank_and_too_large_a_k_are_clear_errors(case):
    with pytest.raises(ValueError, match="bank is empty"):
        case.layer(filled=False)(case.queries)
    with pytest.raises(ValueError, match=r"40 rows.*k=41"):
        case.layer(k=41)(case.queries)
    with pytest.raises(ValueError, match=r"39 rows.*k=40"):
        case.layer(k=40)(case.queries, ids=range(6))


@pytest.mark.parametrize("rows", [0, 1, 2, 4])
@pytest.mark.parametrize("rule", [{"k": 8}, {"gamma": 1e-3, "rho": 1e-3}], ids=str)
def test_the_loss_goes_on_with_short_batches(case, rows, rule):
    head = case.layer(filled=False, learn=["rho"], **rule).train()
    embeddings = case.keys[:rows].clone().requires_grad_()
    loss = head.loss(
        embeddings, torch.arange(rows) if case.name == "classes" else case.targets[:rows]
    )
    gradients = torch.autograd.grad(loss, [embeddings, *head.parameters()])
    assert all(tensor.isfinite().all() for tensor in (loss, *gradients))


def test_the_shape_follows_the_input(case):
    expected = drcme(*case.data, **case.options)
    strided = [t.repeat_interleave(2, -1)[..., ::2] for t in case.data]
    case.close(drcme(*strided, **case.options), expected)
    stacked = drcme(case.queries.view(2, 1, 3, 5), case.keys, case.targets, **case.options)
    case.close(stacked, expected.view(2, 1, 3, *expected.shape[1:]))
    case.close(drcme(case.queries[0], case.keys, case.targets, **case.options), expected[0])
    if case.name != "classes" and not case.target_shape:
        column = drcme(case.queries, case.keys, case.targets[:, None], **case.options)
        case.close(column, expected[..., None])
        head = case.layer()
        case.close(
            head.loss(case.queries, case.targets[:6, None]),
            head.loss(case.queries, case.targets[:6]),
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys": torch.zeros(9, 3)}, r"keys must have shape \(N, 2\)"),
        ({"keys": torch.zeros(0, 2), "targets": torch.zeros(0)}, "empty"),
        ({"keys": torch.zeros(4, 9, 2), "targets": torch.zeros(4, 9)}, "keys must be shared"),
        ({"keys": torch.zeros(9, 2, device="meta")}, "keys are on device meta"),
        ({"keys": torch.zeros(9, 2).numpy()}, "keys must be a tensor"),
        ({"keys": torch.full((9, 2), 1e200, dtype=torch.float64)}, "rescale"),
        ({"targets": torch.full((9,), 1e200, dtype=torch.float64)}, "targets must be far below"),
        ({"rho": 1.0, "theta": 1e-310}, "theta must be far below"),
        ({"targets": torch.zeros(8)}, r"targets must have shape \(9,\)"),
        ({"targets": torch.zeros(9, 513)}, "1 to 512 columns"),
        ({"targets": torch.arange(9), "num_classes": 8}, "classes from 0 to 7.*got 8 in row 8"),
        ({"num_classes": 3}, "integer classes"),
        ({"bounds": (1, 2)}, "within bounds"),
        ({"rho": -0.1}, "rho must be finite and at least 0"),
        ({"rho": torch.tensor([0.1, math.nan, 0.1])}, "rho must be.*row 1"),
        ({"rho": torch.ones(2)}, "rho must be shared"),
        ({"gamma": math.inf, "rho": 1}, "gamma must be finite"),
        ({"decay": -1}, "decay must be a number from 0"),
        ({"theta": 1, "target_radius": 1}, "both theta and target_radius"),
        ({"balanced": True}, "balanced needs num_classes"),
        ({"theta": 0}, "theta must be positive"),
        ({"k": 0.5}, "k must be finite and at least 1"),
        ({"gamma": 1, "k": 2}, "both gamma and k"),
        ({"rho": 1, "rho_ratio": 1}, "both rho and rho_ratio"),
        ({"gamma": 1}, "gamma needs rho"),
        ({"weights": -torch.ones(9)}, "weights must be at least 0"),
        ({"mask": torch.ones(9)}, "mask must be bool"),
        ({"mask": torch.arange(3)[:, None].expand(3, 9) != 1}, "query 1 may use 0 rows"),
        ({"distance": lambda a, b: a @ b.T - 1}, "distance's result must be at least 0"),
        ({"distance": lambda a, b: a}, "distance must return shape"),
        ({"loss_fn": lambda y, b: (y - b).square().mean()}, "reduction='none'"),
    ],
)
def test_bad_input_is_a_clear_error(change, message):
    arguments = {"queries": torch.zeros(3, 2), "keys": torch.zeros(9, 2), "targets": torch.zeros(9)}
    with pytest.raises(ValueError, match=message):
        drcme(**arguments | change)


@pytest.mark.parametrize(
    "options",
    [
        {"out_features": 3, "quantile": 0.5},
        {"out_features": 3, "bounds": (0, 1)},
        {"out_features": 3, "loss_fn": torch.sub},
        {"out_features": 3, "num_classes": 3},
        {"num_classes": 3, "quantile": 0.5},
        {"num_classes": 3, "backend": "socp"},
        {"num_classes": 3, "theta": 1.0, "learn": ["theta"]},
        {"loss_fn": torch.sub, "backend": "socp"},
        {"quantile": 1.0},
        {"bounds": (1, 0)},
        {"norm": 1},
        {"distance": "chebyshev"},
        {"learn": ["gamma"]},
        {"learn": ["k"]},
        {"rho": 0.0, "learn": ["rho"]},
        {"capacity": 0},
    ],
    ids=" ".join,
)
def test_options_without_a_meaning_are_refused_when_the_layer_is_built(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        DRCMELayer(4, **options)


def test_a_query_out_of_reach_is_named_with_the_rho_that_would_do(case):
    case.queries[4] += 50
    options = case.options | {"gamma": 3.0}
    with pytest.raises(ValueError, match="query 4 has no row in reach") as error:
        drcme(*case.data, rho=0.1, **options)
    least = float(re.search(r"at least ([\d.]+)", str(error.value))[1])
    assert drcme(*case.data, rho=least, **options).isfinite().all()
    solution = solve(*case.data, rho=0.1, on_empty="nearest", **options)
    assert (
        solution.indices[4][solution.weights[4] > 0]
        == torch.cdist(case.queries, case.keys)[4].argmin()
    ).all()


@pytest.mark.parametrize("training", [False, True])
def test_a_query_has_the_same_answer_alone_and_in_a_batch(case, training):
    head = case.layer().train(training)
    case.close(torch.stack([head(query) for query in case.queries]), head(case.queries))


def test_tied_classes_are_decided_by_the_neighbours_not_their_numbers():
    keys = torch.tensor([[0.1], [0.2], [0.9], [1.0], [1.1]])
    for first, second in ((0, 1), (1, 0)):
        labels = torch.tensor([first, second, second, first, second])
        for options, expected in (
            ({"gamma": 0.5, "rho": 0.0}, first),  # Equal shares and counts: the nearer row.
            ({"gamma": 0.0, "rho": 2.0}, second),  # All shares 0: more rows.
        ):
            output = drcme(torch.zeros(1), keys, labels, num_classes=3, **options)
            assert output.isfinite().all() and output.exp().sum() == pytest.approx(1)
            assert output.argmax() == output.softmax(0).argmax() == expected


def test_the_socp_refuses_a_problem_past_its_limit():
    with pytest.raises(ValueError, match="at most 512 rows"):
        drcme(torch.zeros(2, 1), torch.zeros(5000, 1), torch.randn(5000), backend="socp")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    name=st.sampled_from([name for name in SOLVERS if "socp" not in name]),
    lead=st.sampled_from([(), (0,), (3,), (2, 2)]),
    rows=st.sampled_from([1, 2, 9, 60]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32, torch.float64]),
    distance=st.sampled_from(["euclidean", "cosine", "manhattan"]),
    rule=st.sampled_from(
        [
            {},
            {"k": 1, "rho_ratio": 3.0},
            {"gamma": 0.5, "rho": 0.1},
            {"theta": math.inf},
            {"k": 1, "decay": 0.5},
        ]
    ),
    smoothing=st.sampled_from([None, 1e-3, 1.0]),
    rounded=st.booleans(),
)
def test_any_call_gives_a_consistent_solution(
    name, lead, rows, dtype, distance, rule, smoothing, rounded
):
    case = Case(name, rows=rows, width=2, dtype=dtype)
    queries = torch.randn(*lead, 2, dtype=dtype)
    data = [t.round() if rounded else t for t in (queries, case.keys, case.targets)]
    options = (
        case.options | rule | {"distance": distance, "smoothing": smoothing, "on_empty": "nearest"}
    )
    solution = solve(data[0].requires_grad_(), *data[1:], **options)
    assert all(
        field.shape[: len(lead)] == lead and field.isfinite().all() for field in solution[:-1]
    )
    # The kernels and the tensors sum in different orders, which shows in float64 alone.
    torch.testing.assert_close(solution.estimate, drcme(*data, **options), atol=1e-14, rtol=1e-14)
    assert (solution.lower <= solution.upper + 1e-9).all()
    torch.testing.assert_close(solution.weights.sum(-1), torch.ones_like(solution.risk))
    beta = solution.estimate.argmax(-1) if name == "classes" else solution.estimate
    torch.testing.assert_close(
        worst_case_risk(*data, beta, **options), solution.risk, atol=1e-5, rtol=1e-5
    )
    assert torch.autograd.grad(solution.estimate.sum(), data[0])[0].isfinite().all()


def test_masked_weights_and_distances_may_hold_anything():
    distances, targets, weights = torch.rand(5, 60), torch.randn(60), torch.rand(60)
    mask = torch.arange(60) < 50
    expected = drcme(
        distances[:, :50], None, targets[:50], weights=weights[:50], distance="precomputed"
    )
    distances[:, 50:], weights[50:] = math.inf, math.nan
    for own in mask, mask.expand(5, -1):
        given = weights if own is mask else weights.nan_to_num()
        found = drcme(distances, None, targets, weights=given, mask=own, distance="precomputed")
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("options", [{}, {"distance": torch.cdist}], ids=["named", "callable"])
def test_a_write_before_a_backward_pass_that_searches_again_is_noticed(options, monkeypatch):
    monkeypatch.setattr(widening, "CHUNK_NUMBERS", 1)
    queries, targets = torch.randn(5, 4, requires_grad=True), torch.randn(60)
    estimate = drcme(queries, torch.randn(60, 4), targets, k=9.5, decay=2, **options)
    targets.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        estimate.sum().backward()
