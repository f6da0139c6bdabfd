"""The fused kernels against the same rule on tensors, which the oracle checks."""

import itertools
import math
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

import drcme_torch
from drcme_torch import DRCMELayer, _search
from drcme_torch._engine import entry, fused, widening

KINDS = [{}, {"quantile": 0.3}, {"quantile": [0.8]}, {"num_classes": 3}, {"num_classes": 900}]
RULES = [
    {},
    {"distance": "cosine"},
    {"distance": "manhattan", "decay": 1},
    {"decay": 4, "k": 30, "target_radius": 3.0},
    {"decay": 1.5, "k": 8, "rho_spacing": 0.3},
    {"decay": 2, "rho_spacing": 0},
]
PAPERS_RULES = [
    {"k": 9, "rho_ratio": 0.03},
    {"k": 3, "rho_ratio": 0.25, "theta": 0.3, "distance": "manhattan"},
    {"k": 6, "rho": 0.05, "distance": "cosine"},
    {"rho": 0.2, "theta": math.inf},
    {"k": 4, "rho": 0},
]


@contextmanager
def on_tensors():
    with (
        mock.patch.object(fused, "estimate", lambda *call: None),
        mock.patch.object(fused, "solve", lambda *call: None),
        mock.patch.object(fused, "read", lambda *call: None),
        mock.patch.object(fused.found, "shortcut_for", lambda *call: None),
    ):
        yield


drcme = on_tensors()(drcme_torch.drcme)


@pytest.fixture
def left(monkeypatch):
    """The numbers of the queries that the kernels leave to the tensors."""
    counts, read = [], widening._read_settled
    monkeypatch.setattr(
        widening, "_read_settled", lambda *call: counts.append(len(call[1])) or read(*call)
    )
    return counts


def data_for(kind, rows, width):
    keys, classes = torch.randn(rows, width), kind.get("num_classes")
    return keys, torch.randint(classes, (rows,)) if classes else torch.randn(rows) ** 3


def with_gradient(call, queries):
    queries = queries.clone().requires_grad_()
    output = call(queries)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output, *torch.autograd.grad((weights * output).sum(), queries)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize(("rows", "width"), [(33, 3), (1500, 20)])
def test_answers_and_gradients_are_those_of_the_general_path(kind, rule, rows, width, left):
    (keys, targets), queries = data_for(kind, rows, width), torch.randn(3, 70, width)
    expected = with_gradient(lambda q: drcme(q, keys, targets, **kind, **rule), queries)
    head = DRCMELayer(width, **kind, **rule)
    head.bank.add(keys, targets)
    left.clear()
    for training in (False, True):
        found = with_gradient(head.train(training), queries)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    found = with_gradient(lambda q: drcme_torch.drcme(q, keys, targets, **kind, **rule), queries)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert sum(left) < 15


@pytest.mark.parametrize("kind", KINDS[:2], ids=str)
@pytest.mark.parametrize("rule", PAPERS_RULES, ids=str)
@pytest.mark.parametrize(("rows", "width"), [(9, 2), (40, 3), (1500, 6)])
def test_the_papers_estimator_is_that_of_the_general_path(kind, rule, rows, width, left):
    (keys, targets), queries = data_for(kind, rows, width), torch.randn(203, width)
    expected = with_gradient(lambda q: drcme(q, keys, targets, **kind, **rule), queries)
    tied = queries.round(), keys.round(), targets.round()
    assert torch.equal(drcme_torch.drcme(*tied, **kind, **rule), drcme(*tied, **kind, **rule))
    left.clear()
    found = with_gradient(lambda q: drcme_torch.drcme(q, keys, targets, **kind, **rule), queries)
    assert torch.equal(found[0], expected[0]) and sum(left) < len(queries) / 2
    torch.testing.assert_close(found[1], expected[1], atol=1e-5, rtol=1e-5)


def test_given_rows_that_change_before_the_backward_pass_give_no_wrong_gradient():
    (keys, labels), queries = data_for(KINDS[3], 300, 4), torch.randn(9, 4, requires_grad=True)
    total = drcme_torch.drcme(queries, keys, labels, num_classes=3)[:, 0].sum()
    (expected,) = torch.autograd.grad(total, queries, retain_graph=True)
    labels.zero_()
    assert torch.equal(torch.autograd.grad(total, queries, retain_graph=True)[0], expected)
    keys.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("rows", [1, 2, 5, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ties_tiny_banks_and_other_layouts_change_nothing(kind, rows, dtype):
    keys, targets = (column.round() for column in data_for(kind, rows, 2))
    head = DRCMELayer(2, **kind).eval()
    head.bank.add(keys, targets)
    queries = (2 * torch.randn(2, 30)).round().T.to(dtype) / 2
    for some in (queries, *queries):
        expected = with_gradient(lambda q: drcme(q, keys, targets, **kind), some)
        found = with_gradient(head, some)
        torch.testing.assert_close(found[0], expected[0])
        assert found[1].isfinite().all() and found[1].dtype == dtype


BANKS = {
    "weights": lambda keys, targets: (keys, targets, torch.rand(len(keys)) + 0.01),
    "some weights 0": lambda keys, targets: (keys, targets, keys[:, 0].relu()),
    "extreme weights": lambda keys, targets: (keys, targets, (30 * keys[:, 0].double()).exp()),
    "float64 keys": lambda keys, targets: (keys.double(), targets, None),
    "huge keys": lambda keys, targets: (1e60 * keys.double(), targets, None),
    "float64 targets": lambda keys, targets: (keys, targets.double() * 1.1, None),
    "huge targets": lambda keys, targets: (keys, targets.double() * 1e70, None),
}


@pytest.mark.parametrize("bank", BANKS)
@pytest.mark.parametrize("kind", [*KINDS[:2], KINDS[3] | {"distance": "cosine"}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_banks_with_weights_or_in_float64(bank, kind, dtype):
    rows = data_for(kind, 400, 14)
    keys, targets, weights = BANKS[bank](*rows)
    targets = rows[1] if "num_classes" in kind else targets
    head = DRCMELayer(14, **kind, dtype=keys.dtype).eval()
    head.bank.add(keys, targets, ids=range(400), weights=weights)
    head.bank.remove(range(5))
    queries = torch.randn(20, 14, dtype=dtype) * (keys.std() if dtype == keys.dtype else 1)
    with on_tensors():
        expected = with_gradient(head, queries)
    with mock.patch.object(entry, "_general", wraps=entry._general) as general:
        found = with_gradient(head, queries)
    for got, wanted in zip(found, expected, strict=True):
        scale = max(wanted.abs().max().item(), 1e-3 / keys.std().item())
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-5 * scale)
    if bank in ("weights", "float64 keys", "float64 targets"):
        assert sum(len(call.args[0]) for call in general.call_args_list) < 5


@pytest.mark.parametrize("kind", [KINDS[0], KINDS[3]], ids=str)
def test_the_usual_call_takes_given_weights_and_names_a_bad_one(kind):
    (keys, targets), queries, weights = data_for(kind, 300, 4), torch.randn(9, 4), torch.rand(300)
    given = {"keys": keys, "targets": targets, "weights": weights, **kind}
    with mock.patch.object(entry, "_general", side_effect=AssertionError):
        found = with_gradient(partial(drcme_torch.drcme, **given), queries)
    torch.testing.assert_close(found, with_gradient(partial(drcme, **given), queries))
    weights[:150] = 0
    torch.testing.assert_close(drcme_torch.drcme(queries, **given), drcme(queries, **given))
    for bad in (-1, math.nan, math.inf):
        weights.fill_(1)[7] = bad
        with pytest.raises(ValueError, match="weights must be .* row 7"):
            drcme_torch.drcme(queries, **given)


def test_a_learnt_rho_keeps_its_gradient_and_is_read_afresh():
    (keys, targets), queries = data_for({}, 200, 4), torch.randn(9, 4)
    head = DRCMELayer(4, learn=["rho"]).eval()
    head.bank.add(keys, targets)
    for _ in range(2):
        head.log_rho_spacing.data += 1
        with torch.no_grad():
            torch.testing.assert_close(
                head(queries), drcme(queries, keys, targets, decay=2, rho_spacing=head.rho)
            )
        assert torch.autograd.grad(head(queries).sum(), head.log_rho_spacing)[0] != 0


@torch.no_grad()
@pytest.mark.parametrize("learn", [[], ["theta"]])
def test_a_plain_tensor_option_is_read_afresh(learn):
    (keys, targets), queries, rho = data_for({}, 200, 4), torch.randn(9, 4), torch.tensor(0.1)
    head = DRCMELayer(4, decay=2, rho_spacing=rho, theta=1.0, learn=learn).eval()
    head.bank.add(keys, targets)
    for _ in range(2):
        torch.testing.assert_close(
            head(queries), drcme(queries, keys, targets, decay=2, rho_spacing=rho, theta=1.0)
        )
        rho += 0.2


def test_calls_share_options_only_where_their_values_are_alike_in_type_too():
    (keys, labels), queries = data_for({"num_classes": 1}, 200, 4), torch.randn(9, 4)
    assert not drcme_torch.drcme(queries, keys, labels, num_classes=1).any()
    for alike in (True, 1.0):
        with pytest.raises(ValueError, match="num_classes must be a positive integer"):
            drcme_torch.drcme(queries, keys, labels, num_classes=alike)


def test_a_write_between_forward_and_backward_leaves_the_gradient_right():
    (keys, targets), queries = data_for({"num_classes": 3}, 300, 16), torch.randn(9, 16)
    head = DRCMELayer(16, num_classes=3).eval()
    head.bank.add(keys, targets, ids=range(300))
    (expected,) = torch.autograd.grad(head(queries.requires_grad_())[:, 0].sum(), queries)
    total = head(queries)[:, 0].sum()
    head.bank.update(range(150), torch.zeros(150, 16), torch.zeros(150).long())
    head.bank.remove(range(150, 290))
    assert torch.equal(torch.autograd.grad(total, queries)[0], expected)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_unusual_queries_in_a_batch_get_their_own_answers_and_gradients(kind):
    (keys, targets), queries = data_for(kind, 400, 3), torch.randn(20, 3)
    keys[:40], keys[40:42] = 9.0, -9.0
    queries[3], queries[11] = 8.5, -8.5
    head = DRCMELayer(3, **kind).eval()
    head.bank.add(keys, targets)
    expected = with_gradient(lambda q: drcme(q, keys, targets, **kind), queries)
    torch.testing.assert_close(with_gradient(head, queries), expected, atol=1e-4, rtol=1e-4)


def with_inputs(name, kind, rule):
    """A call that needs the general path's checks or search, and the tensors it differentiates."""
    keys, targets = data_for(kind, 600, 5)
    queries, keys = torch.randn(4, 9, 5).double(), keys.double()
    options, tags = kind | rule, torch.arange(600)
    if name in ("ids", "groups"):
        head = DRCMELayer(5, dtype=torch.float64, **options).eval()
        head.bank.add(keys, targets, ids=tags, groups=tags % 41)
        return lambda q: head(q, **{name: tags[:36].view(4, 9)}), [queries]
    if name == "episodes":
        targets = targets.view(4, 1, 150)
        return partial(drcme_torch.drcme, targets=targets, **options), [
            queries,
            keys.view(4, 1, 150, 5),
        ]
    if name == "precomputed":
        options |= {"distance": name, "keys": None, "targets": targets}
        return partial(drcme_torch.drcme, **options), [torch.cdist(queries, keys)]
    options |= {
        "float64": {},
        "mask": {"mask": torch.rand(4, 9, 600) < 0.85},
        "weights": {"weights": torch.rand(600).pow(3) * (tags % 7 > 0) * 1e-20},
        "balanced": {"balanced": "num_classes" in kind},
        "callable": {"distance": partial(torch.cdist, p=3)},
    }[name]
    return partial(drcme_torch.drcme, targets=targets, **options), [queries, keys]


def with_gradients(call, tensors):
    tensors = [tensor.clone().requires_grad_() for tensor in tensors]
    output = call(*tensors)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output, *torch.autograd.grad((weights * output).sum(), tensors)


@pytest.mark.parametrize("kind", KINDS[::3], ids=str)
@pytest.mark.parametrize("rule", RULES[:3], ids=str)
@pytest.mark.parametrize("count", [9, 300])
def test_the_usual_call_gives_the_keys_their_gradient(kind, rule, count):
    (keys, targets), queries = data_for(kind, 400, 14), torch.randn(count, 14)
    call = partial(drcme_torch.drcme, targets=targets, **kind, **rule)

    def results():
        alone = with_gradient(lambda keys: call(queries, keys), keys)
        return with_gradients(call, [queries, keys]), alone

    with on_tensors():
        expected = results()
    with mock.patch.object(entry, "_general", wraps=entry._general) as general:
        torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    assert sum(len(each.args[0]) for each in general.call_args_list) < 5
    learnt = torch.nn.Parameter(keys)
    drcme_torch.solve(queries, learnt, targets, **kind, **rule).gamma.sum().backward()
    assert learnt.grad.any()


def test_rho_learns_from_rows_made_in_inference_mode():
    with torch.inference_mode():
        (keys, targets), queries = data_for({}, 200, 4), torch.randn(9, 4)
    head = DRCMELayer(4, learn=["rho"])
    totals = head(queries, keys, targets).sum(), head(queries.clone(), keys.clone(), targets).sum()
    found, expected = (torch.autograd.grad(total, head.log_rho_spacing)[0] for total in totals)
    assert found == expected != 0


INPUTS = ["float64", "ids", "groups", "mask", "weights", "balanced", "episodes", "callable"]


@pytest.mark.parametrize("name", [*INPUTS, "precomputed"])
@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        *itertools.product(KINDS, RULES[:2] + RULES[4:5]),
        *itertools.product(KINDS[:2], PAPERS_RULES[:3]),
    ],
    ids=str,
)
def test_the_kernels_serve_other_inputs_to_float64_rounding(name, kind, rule, left):
    call, tensors = with_inputs(name, kind, rule)
    found = with_gradients(call, tensors)
    # Of 36 queries. A wide rho often reaches past the first search.
    assert sum(left) < (30 if rule.get("rho_ratio", 0) > 0.1 else 12)
    with on_tensors():
        expected = with_gradients(call, tensors)
    torch.testing.assert_close(found[0], expected[0], atol=1e-11, rtol=1e-11)
    torch.testing.assert_close(found[1:], expected[1:], atol=1e-8, rtol=1e-7)


@pytest.mark.parametrize(
    ("kind", "rule"), [*itertools.product(KINDS, RULES[:1]), ({}, PAPERS_RULES[0])], ids=str
)
@pytest.mark.parametrize("rows", [12, 700])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_usual_call_takes_given_distances(kind, rule, rows, dtype, monkeypatch):
    monkeypatch.setattr(_search.blocks, "MOST_DIFFERENCES", 30_000)
    (keys, targets), queries = data_for(kind, rows, 5), torch.randn(4, 9, 5)
    distance, weights = partial(torch.cdist, p=3), torch.rand(rows) + 0.1
    head = DRCMELayer(5, distance=distance, **kind, **rule).eval()
    head.bank.add(keys, targets, weights=weights)
    given = partial(drcme_torch.drcme, keys=None, targets=targets, distance="precomputed")

    def results():
        found = with_gradient(partial(given, **kind, **rule), distance(queries, keys).to(dtype))
        return *found, torch.no_grad()(head)(queries.to(dtype))

    with on_tensors():
        expected = results()
    with mock.patch.object(entry, "_general", wraps=entry._general) as general:
        found = results()
    torch.testing.assert_close(found[::2], expected[::2], atol=1e-5, rtol=1e-5)
    if dtype != torch.bfloat16:  # Its distances tie, and the gradient may go to either row.
        torch.testing.assert_close(found[1], expected[1], atol=1e-4, rtol=1e-4)
        assert sum(call.args[0].shape[:-1].numel() for call in general.call_args_list) < 10


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, -0.1])
@pytest.mark.parametrize("row", [0, 150, 299])
def test_a_bad_distance_is_named_however_far_its_row(bad, row):
    (keys, targets), distances = data_for({}, 300, 2), torch.rand(3, 300)
    distances[2, row] = bad
    with pytest.raises(ValueError, match=rf"precomputed.* \(index \(2, {row}\)\)"):
        drcme_torch.drcme(distances, None, targets, distance="precomputed")
    with torch.no_grad(), pytest.raises(ValueError, match="the distance's result must be"):
        drcme_torch.drcme(keys[:3], keys, targets, distance=lambda *pair: distances)


@torch.no_grad()
@pytest.mark.parametrize("scale", [1e-200, 1e60])
def test_a_callables_distances_may_be_of_any_size_and_round_below_zero(scale):
    (keys, targets), distances = data_for({}, 300, 2), scale * torch.rand(3, 300).double()
    distances[:, 7] = -1e-7
    call = {"keys": keys, "targets": targets, "distance": lambda *pair: distances}
    torch.testing.assert_close(drcme_torch.drcme(keys[:3], **call), drcme(keys[:3], **call))


HIDDEN = {
    "ids": lambda rows: {"ids": torch.arange(rows - 20, rows + 20)},
    "groups": lambda rows: {"groups": torch.arange(40)},
    "a shared mask": lambda rows: {"mask": torch.arange(rows) % 9 > 0},
    "a mask of one row": lambda rows: {"mask": (torch.arange(rows) % 9 > 0)[None]},
    "masks": lambda rows: {"mask": ((torch.arange(rows)[:, None] + torch.arange(40)) % 17 > 0).T},
    "masks and groups": lambda rows: HIDDEN["masks"](rows) | HIDDEN["groups"](rows),
}


@pytest.mark.parametrize("hidden", HIDDEN)
@pytest.mark.parametrize("kind", [*KINDS[:2], KINDS[3] | {"distance": "cosine"}], ids=str)
@pytest.mark.parametrize("rows", [24, 615, 1000])  # With one row fewer, 615 has another k.
@pytest.mark.parametrize("data", ["real", "a few wide cells", "bits"])
def test_the_usual_call_leaves_out_hidden_rows(hidden, kind, rows, data):
    make = DISCRETE.get(data, lambda rows: torch.randn(rows, 16))
    keys, targets, given = make(rows), data_for(kind, rows, 1)[1], HIDDEN[hidden](rows)
    head, ids = DRCMELayer(16, **kind).eval(), torch.arange(rows)
    head.bank.add(keys, targets, ids=ids, groups=ids % 31)
    queries = torch.cat([keys[-20:], make(20)])
    with mock.patch.object(entry, "_general", wraps=entry._general) as general:
        found = with_gradient(partial(head, **given), queries)
    usable = given.get("mask", torch.tensor(True)).expand(40, rows)
    for name, tags in ("ids", ids), ("groups", ids % 31):
        usable = usable & (tags != given[name][:, None]) if name in given else usable
    for query, own, estimate, gradient in zip(queries, usable, *found, strict=True):
        expected = drcme(query, keys[own], targets[own], **kind)
        torch.testing.assert_close(estimate, expected, atol=1e-5, rtol=1e-5)
        assert gradient.isfinite().all()
    if data == "real":
        with on_tensors():
            expected = with_gradient(partial(head, **given), queries)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        if rows == 1000 and hidden != "masks and groups":
            assert sum(len(call.args[0]) for call in general.call_args_list) < 5


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("least", [1, 9, 300])
def test_queries_with_few_or_unlike_numbers_of_rows_keep_their_own_k(kind, least):
    (keys, targets), queries = data_for(kind, 600, 3), torch.randn(30, 3)
    mask = torch.arange(600) < torch.linspace(least, 1.2 * least + 3, 30)[:, None]
    found = drcme_torch.drcme(queries, keys, targets, mask=mask, **kind)
    for query, own, estimate in zip(queries, mask, found, strict=True):
        torch.testing.assert_close(estimate, drcme(query, keys[own], targets[own], **kind))


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("spread", [1, 20, 80])
def test_ties_and_very_unequal_weights_mix_kernels_and_tensors_in_one_call(kind, spread):
    (keys, targets), queries = data_for(kind, 500, 2), torch.randn(60, 2).double()
    keys[:300], queries[:30] = keys[:300].round(), queries[:30].round()
    weights = 10 ** (spread * torch.rand(500).double())
    call = partial(drcme_torch.drcme, keys=keys, targets=targets, weights=weights, **kind)
    found = with_gradient(call, queries)
    with on_tensors():
        expected = with_gradient(call, queries)
    torch.testing.assert_close(found[0], expected[0], atol=1e-9, rtol=1e-9)
    assert found[1].isfinite().all()


DISCRETE = {
    "a few cells": lambda rows: torch.randint(3, (rows, 3)).float(),
    "a few wide cells": lambda rows: torch.randint(3, (rows, 2)).float().repeat(1, 8) + 1,
    "bits": lambda rows: (torch.rand(rows, 16) < 0.3).float(),
    "sparse bits": lambda rows: (torch.rand(rows, 90) < 0.02).float(),
    "tenths": lambda rows: torch.randint(5, (rows, 5)) * 0.1 + 0.3,
}


@pytest.mark.parametrize("kind", KINDS[:2] + KINDS[3:], ids=str)
@pytest.mark.parametrize("rule", RULES[:3] + PAPERS_RULES[:1], ids=str)
@pytest.mark.parametrize("data", DISCRETE)
def test_discrete_keys_get_the_answers_and_the_winners_of_the_tensors(kind, rule, data):
    keys, queries = DISCRETE[data](3040).split([3000, 40])
    targets = data_for(kind, 3000, 1)[1]
    head = DRCMELayer(keys.shape[1], **kind, **rule).eval()
    head.bank.add(keys, targets, ids=range(3000))
    for removed in (0, 50):
        head.bank.remove(range(removed))
        expected = drcme(queries, keys[removed:], targets[removed:], **kind, **rule)
        for found in (with_gradient(head, queries)[0], torch.stack([head(q) for q in queries])):
            torch.testing.assert_close(found, expected, atol=1e-6, rtol=3e-7)
            assert found.ndim == 1 or torch.equal(found.argmax(1), expected.argmax(1))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_repeated_rows_need_no_tensors_and_have_no_gradient(kind, left):
    keys, queries = DISCRETE["a few cells"](3040).split([3000, 40])
    targets = data_for(kind, 3000, 1)[1]
    gradient = with_gradient(lambda q: drcme_torch.drcme(q, keys, targets, **kind), queries + 0.1)[
        1
    ]
    assert not left and not gradient.any()


@pytest.mark.parametrize("kind", [KINDS[0], KINDS[3]], ids=str)
@pytest.mark.parametrize("distance", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("overflow", [math.nan, math.inf])
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("to_keys", [False, True])
def test_an_overflowed_gradient_is_passed_on_to_a_gradient_scaler(
    kind, distance, overflow, to_keys
):
    (keys, targets), queries = data_for(kind, 300, 6), torch.randn(9, 6, requires_grad=True)
    output = drcme_torch.drcme(
        queries, keys.requires_grad_(to_keys), targets, distance=distance, **kind
    )
    grad = torch.ones_like(output).index_fill(0, torch.tensor(4), overflow)
    output.backward(grad)
    assert queries.grad.isfinite().all(1).tolist() == [row != 4 for row in range(9)]
    assert not to_keys or not keys.grad.isfinite().all()
