import copy
import math

import pytest
import torch
import torch.nn.functional as F
from cases import Case
from crepes import ConformalClassifier, ConformalRegressor
from sklearn.metrics import average_precision_score

from drcme_torch import DRCMELayer
from drcme_torch._learning import evidence


def noisy(count, kind="gaussian"):
    keys = torch.rand(count, 2).double()
    noise = torch.randn(count).double()
    return keys, {
        "gaussian": keys[:, 0] + keys[:, 1] * noise,
        "skewed": (keys[:, 0] + noise).exp(),
        "mostly zero": noise.exp() * (torch.rand(count) < 0.3 * keys[:, 0]),
        "whole numbers": (3 * keys[:, 0] + 0.4 * noise).round(),
    }[kind]


def clustered(count, classes=5, wrong=0.0):
    centres = torch.randn(classes, 6, generator=torch.Generator().manual_seed(1))
    labels = torch.randint(classes, (count,))
    keys = (centres[labels] + 0.8 * torch.randn(count, 6)).double()
    return keys, labels.where(torch.rand(count) >= wrong, torch.randint(classes, (count,)))


def filled(keys, targets, **options):
    head = DRCMELayer(keys.shape[1], **options).eval()
    head.bank.add(keys, targets, ids=torch.arange(len(keys)))
    return head


def covered(ends, targets):
    return ((ends[..., 0] <= targets) & (targets <= ends[..., 1])).double().mean(0)


@pytest.mark.parametrize("kind", ["gaussian", "skewed", "mostly zero", "whole numbers"])
@pytest.mark.parametrize("held_out", [False, True])
def test_intervals_cover_as_often_as_asked(kind, held_out):
    head, (queries, targets) = filled(*noisy(3000, kind)), noisy(6000, kind)
    head.calibrate(*(noisy(3000, kind) if held_out else ()))
    for coverage in (0.8, 0.9, 0.95):
        found = covered(head.predict_interval(queries, coverage), targets)
        assert found == pytest.approx(coverage, abs=0.025)


def test_intervals_are_those_of_crepes_and_follow_the_spread():
    head, (keys, targets), queries = filled(*noisy(1000)), noisy(333), noisy(50)[0]
    head.calibrate(keys, targets)
    # Any one interval gives each query's scale, up to a factor that the method cancels.
    scales = [head.predict_interval(x, 0.5).diff()[:, 0].numpy() for x in (keys, queries)]
    regressor = ConformalRegressor().fit((targets - head(keys)).numpy(), sigmas=scales[0])
    for coverage in (0.6, 0.8, 0.9, 0.99):
        expected = regressor.predict_int(head(queries).numpy(), scales[1], confidence=coverage)
        assert head.predict_interval(queries, coverage).numpy() == pytest.approx(expected)
    assert scales[1][queries[:, 1] > 0.7].mean() > 1.5 * scales[1][queries[:, 1] < 0.3].mean()


def test_sets_are_those_of_crepes():
    head, (keys, labels), queries = (
        filled(*clustered(500), num_classes=5),
        clustered(333),
        clustered(50)[0],
    )
    head.calibrate(keys, labels)
    wide = filled(head.bank.keys, head.bank.targets, num_classes=5, k=8 * 17, rho=0, decay=6)
    classifier = ConformalClassifier().fit(-wide(keys)[range(333), labels].numpy())
    for coverage in (0.6, 0.8, 0.9, 0.99):
        expected = classifier.predict_set(
            -wide(queries).numpy(), confidence=coverage, smoothing=False
        )
        assert (head.predict_set(queries, coverage).numpy() == expected).all()


@pytest.mark.parametrize(
    "options", [{}, {"k": 1}, {"balanced": True}, {"gamma": 0.1, "rho": 0}], ids=str
)
@pytest.mark.parametrize("classes", [2, 30, 2000])
def test_sets_cover_as_often_as_asked(classes, options):
    head = filled(*clustered(3000, min(classes, 30), 0.05), num_classes=classes, **options)
    head.calibrate()
    queries, labels = clustered(4000, min(classes, 30), 0.05)
    for coverage in (0.8, 0.9):
        found = head.predict_set(queries, coverage)[range(4000), labels].double().mean()
        assert found == pytest.approx(coverage, abs=0.025)


@pytest.mark.parametrize("options", [{}, {"k": 4}, {"k": 200, "rho": 0}], ids=str)
@pytest.mark.parametrize(("classes", "wrong"), [(2, 0), (5, 0.3), (40, 0)])
def test_probabilities_become_calibrated_and_no_answer_changes(options, classes, wrong):
    head = filled(*clustered(3000, classes, wrong), num_classes=classes, **options)
    queries, labels = clustered(6000, classes, wrong)
    before = head(queries.float())
    head.calibrate()
    after = head(queries.float())
    assert torch.equal(after.float().argmax(1), before.argmax(1))
    torch.testing.assert_close(head.solve(queries.float()).estimate, after, atol=1e-12, rtol=0)
    assert F.nll_loss(after, labels) < F.nll_loss(before, labels) + 0.005
    confidence, answers = after.exp().max(1)
    gaps = (
        torch.zeros(11)
        .double()
        .index_add(0, (10 * confidence).long(), confidence - 1.0 * (answers == labels))
    )
    assert gaps.abs().sum() / 6000 < 0.035


def test_too_few_rows_give_the_whole_range():
    for bounds in (None, (-9, 9)):
        head = filled(*noisy(100), bounds=bounds)
        head.calibrate(*noisy(9))
        assert head.predict_interval(torch.zeros(2), 0.91).tolist() == list(
            bounds or (-math.inf, math.inf)
        )
        assert head.predict_interval(torch.zeros(2), 0.9).isfinite().all()
    head = filled(*clustered(100), num_classes=5)
    head.calibrate(*clustered(9))
    assert head.predict_set(clustered(20)[0], 0.91).all()
    with pytest.raises(ValueError, match="coverage must be"):
        head.predict_set(torch.zeros(6), 90)
    with pytest.raises(ValueError, match="use predict_set"):
        head.predict_interval(torch.zeros(6))


def test_intervals_stay_within_the_bounds():
    head = filled(*noisy(1000, "mostly zero"), bounds=(0, math.inf))
    head.calibrate()
    assert head.predict_interval(noisy(200)[0]).min() == 0


@pytest.mark.parametrize("rows", [2, 40])
def test_every_solver_calibrates_and_the_shape_follows_the_queries(case, rows):
    case = Case(case.name, rows=rows)
    head = case.layer(learn=["rho"])
    with torch.inference_mode():
        head.calibrate()
    for queries in (case.queries.view(2, 3, 5), case.queries[0], case.queries[:0]):
        lead = queries.shape[:-1]
        if case.name == "classes":
            assert head.predict_set(queries).shape == (*lead, 4)
        else:
            assert head.predict_interval(queries).shape == (*lead, *case.target_shape, 2)
        assert head.novelty(queries).shape == lead
    assert head.audit().shape == (rows,) and head.audit().isfinite().all()


def test_whole_groups_are_left_out():
    keys, targets = (column.repeat_interleave(5, 0) for column in noisy(800))
    head, (queries, truth) = DRCMELayer(2), noisy(4000)
    head.bank.add(keys, targets, groups=torch.arange(4000) // 5)
    head.calibrate()
    assert covered(head.predict_interval(queries), truth) == pytest.approx(0.9, abs=0.03)
    assert (head.novelty(queries) > 0.9).double().mean() == pytest.approx(0.1, abs=0.04)


def test_novelty_is_uniform_on_like_queries_and_high_on_far_ones():
    head = filled(*clustered(3000), num_classes=5, gamma=1.0, rho=0.1)
    head.calibrate()
    novelty = head.novelty(clustered(3000)[0])
    assert (novelty.sort().values - torch.linspace(0, 1, 3000)).abs().max() < 0.04
    assert head.novelty(10 + torch.randn(50, 6)).min() > 0.999


def test_repeated_keys_raise_no_false_alarms():
    keys = torch.randint(2, (2000, 4)).float()
    head = filled(keys, torch.randn(2000))
    head.calibrate()
    assert head.novelty(keys).max() == 0 and head.novelty(keys + 0.3).min() > 0.99


@pytest.mark.parametrize("kind", ["classes", "numbers", "vectors"])
def test_an_audit_puts_the_wrong_targets_first(kind):
    keys, wrong = torch.rand(3000, 2), torch.rand(3000) < 0.05
    if kind == "classes":
        head = filled(keys, ((4 * keys[:, 0]).long() + 2 * wrong) % 4, num_classes=4)
    else:
        targets = (6 * keys).sin() + 0.1 * torch.randn(3000, 2)
        targets[:, 0] += wrong * torch.randn(3000).sign()
        head = (
            filled(keys, targets[:, 0])
            if kind == "numbers"
            else filled(keys, targets, out_features=2)
        )
    assert average_precision_score(wrong, head.audit()) > 0.97


CHANGES = {
    "add": lambda head: head.bank.add(torch.zeros(1, 6), torch.tensor([0]), [-1]),
    "update": lambda head: head.bank.update([3], torch.zeros(1, 6)),
    "remove": lambda head: head.bank.remove([3]),
    "fill": lambda head: head.bank.fill(torch.nn.Identity(), [clustered(50)]),
    "load": lambda head: head.bank.load_state_dict(
        filled(*clustered(50), num_classes=5).bank.state_dict()
    ),
    "tune": lambda head: head.tune(k=[4], progress=False),
    "add_classes": lambda head: head.add_classes(1),
    "step": lambda head: head.log_rho_spacing.data.add_(1e-3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_ends_the_calibration_here_and_in_the_checkpoint(change):
    head, queries = filled(*clustered(200), num_classes=5, learn=["rho"]), clustered(9)[0]
    plain = copy.deepcopy(head)
    head.calibrate()
    for layer in (head, plain):
        torch.manual_seed(1)
        CHANGES[change](layer)
    for layer in (head, plain, DRCMELayer.from_state_dict(head.state_dict())):
        assert torch.equal(layer(queries), plain(queries))
        for call in (layer.predict_set, layer.novelty):
            with pytest.raises(RuntimeError, match=r"call calibrate\(\)"):
                call(queries)


def test_copies_checkpoints_and_exports_keep_the_calibration():
    keys, labels = clustered(200)
    head, queries = filled(keys.float(), labels, num_classes=5, learn=["rho"]), clustered(9)[0]
    head.calibrate()
    state, refilled = head.state_dict(), copy.deepcopy(head)
    refilled.bank.fill(torch.nn.Identity(), [(keys.float(), labels, torch.arange(200))])
    for twin in (copy.deepcopy(head).double(), DRCMELayer.from_state_dict(state), refilled):
        assert torch.equal(twin.predict_set(queries), head.predict_set(queries))
        torch.testing.assert_close(twin(queries), head(queries))
    torch.compiler.reset()
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager")
    for call in (compiled, torch.export.export(head, (queries,)).module()):
        torch.testing.assert_close(call(queries), head(queries))
    with pytest.raises(RuntimeError, match="needs a calibration"):
        DRCMELayer.from_state_dict(state, distance="cosine").novelty(queries)


@pytest.mark.parametrize("num_classes", [None, 3])
def test_an_audit_searches_once_where_it_has_the_room(num_classes, monkeypatch):
    head, keys = DRCMELayer(2, num_classes=num_classes), torch.randn(300, 2)
    keys[:120] = 0  # These need a wider search.
    head.bank.add(keys, torch.randint(3, (300,)), weights=torch.rand(300).round(decimals=1))
    searches, nearest = [], evidence.nearest
    monkeypatch.setattr(evidence, "nearest", lambda *call: searches.append(1) or nearest(*call))
    once, count = head.audit(), len(searches)
    monkeypatch.setattr(evidence.Suspicion, "search", lambda self, *call: evidence.nearest(*call))
    assert torch.equal(head.audit(), once) and len(searches) == 3 * count > 3


@torch.no_grad()
def test_a_parameter_for_each_query_that_left_its_calibrated_value_gives_plain_probabilities():
    rho, queries = torch.nn.Parameter(torch.tensor(0.1)), torch.randn(4, 3)
    head = DRCMELayer(3, num_classes=3, decay=2, rho_spacing=rho).eval()
    head.bank.add(torch.randn(200, 3), torch.arange(200) % 3)
    rho.fill_(0.2)
    plain = head(queries)
    rho.fill_(0.1)
    head.calibrate()
    rho.data = torch.full((4,), 0.2)
    torch.testing.assert_close(head(queries), plain)


def _rho(value=0.2):
    return {"decay": 2, "rho_spacing": torch.nn.Parameter(torch.tensor(value))}


@pytest.mark.parametrize(
    ("saved", "loading"),
    [
        (_rho(), {}),
        (_rho(), _rho(0.7)),
        ({"learn": ["rho"]}, {}),
        ({"learn": ["rho", "gamma"], "gamma": 9.0, "rho": 0.3}, {}),
        ({"decay": 2, "rho_spacing": 0.2}, {"decay": 2, "rho_spacing": 0.2, "learn": ["rho"]}),
        (_rho() | {"learn": ["rho"]}, {}),
        ({}, {"decay": 2}),
        ({"k": 5}, {"k": 5.0}),
    ],
    ids=str,
)
@torch.no_grad()
def test_the_same_settings_in_another_form_keep_the_calibration(saved, loading):
    head, queries = filled(*clustered(200), num_classes=5, **saved), clustered(9)[0]
    head.calibrate()
    other = DRCMELayer(6, num_classes=5, **loading).eval()
    other.load_state_dict(head.state_dict(), strict=False)
    for layer in other, DRCMELayer.from_state_dict(other.state_dict()):
        torch.testing.assert_close(layer(queries), head(queries), atol=1e-5, rtol=1e-5)
        assert torch.equal(layer.novelty(queries), head.novelty(queries))
    for parameter in head.parameters():
        parameter += 0.01
        other = DRCMELayer(6, num_classes=5)
        other.load_state_dict(head.state_dict())
        with pytest.raises(RuntimeError, match="needs a calibration"):
            other.novelty(queries)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_that_rounds_rho_keeps_the_calibration(dtype):
    head, queries = filled(*clustered(200), num_classes=5, learn=["rho"]), clustered(9)[0]
    head.calibrate()
    expected = head(queries).exp()
    torch.testing.assert_close(head.to(dtype)(queries).exp(), expected, atol=5e-3, rtol=0)
    assert head.predict_set(queries).any()


def test_tuning_a_parameter_again_ends_the_calibration():
    head = filled(*clustered(200), num_classes=5, **_rho())
    head.tune(rho_spacing=[0.1], progress=False)
    head.calibrate()
    head.tune(rho_spacing=[0.9], progress=False)
    with pytest.raises(RuntimeError, match="needs a calibration"):
        head.novelty(torch.zeros(6))


def test_a_calibration_that_tuning_ended_does_not_come_back_from_the_checkpoint():
    head = filled(*clustered(200), num_classes=5, **_rho())
    head.calibrate()
    head.tune(rho_spacing=[0.9], progress=False)
    (twin := DRCMELayer(6, num_classes=5, **_rho())).load_state_dict(head.state_dict())
    for layer in twin, DRCMELayer.from_state_dict(head.state_dict()):
        with pytest.raises(RuntimeError, match="needs a calibration"):
            layer.novelty(torch.zeros(6))


@pytest.mark.parametrize("assign", [False, True])
def test_a_tuned_parameter_loads_into_a_layer_from_the_meta_device(assign):
    head, queries = filled(*clustered(200), num_classes=5, **_rho()), clustered(9)[0]
    head.tune(rho_spacing=[0.9], progress=False)
    head.calibrate()
    with torch.device("meta"):
        twin = DRCMELayer(6, num_classes=5, **_rho()).eval()
    if not assign:
        twin.to_empty(device="cpu").given_rho_spacing.data.fill_(-1)
    twin.load_state_dict(head.state_dict(), assign=assign)
    assert torch.equal(twin(queries), head(queries))


@pytest.mark.parametrize("rare", range(20, 40, 3))
def test_a_tie_of_balanced_classes_tells_nothing_of_the_row_that_is_left_out(rare):
    labels = (torch.arange(600) < rare).long()
    head = filled(torch.zeros(600, 2), labels, num_classes=2, balanced=True)
    assert not head(torch.zeros(600, 2), ids=range(600)).argmax(1).any()


def test_rows_of_weight_zero_change_no_tuning_interval_or_audit():
    (keys, targets), place, results = noisy(500), torch.arange(500), []
    targets, groups = targets.where(place < 200, -9999), place.clamp_max(200)
    for rows in slice(200), slice(None):
        head = DRCMELayer(2).eval()
        head.bank.add(
            keys[rows], targets[rows], groups=groups[rows], weights=1.0 * (place < 200)[rows]
        )
        scores = head.tune(progress=False).scores
        head.calibrate()
        results.append((scores, head.predict_interval(keys[-9:]), head.audit()[:200]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("call", ["tune", "calibrate", "audit"])
def test_a_bank_of_one_group_cannot_judge_itself(call):
    head = DRCMELayer(2)
    head.bank.add(*noisy(9), groups=[4] * 9)
    with pytest.raises(ValueError, match=f"{call} leaves out each row's group"):
        getattr(head, call)()
