import itertools
import math

import pytest
import torch
from cases import Case

from drcme_torch import DRCMELayer, drcme
from drcme_torch._engine import readouts
from drcme_torch._engine.classes import Votes


def row_loss(case, estimate, target):
    if case.name == "classes":
        return (estimate.exp() - torch.eye(4)[target]).square().sum().item()
    if "loss_fn" in case.options:
        return case.options["loss_fn"](target, estimate).item()
    if "quantile" in case.options:
        levels = torch.tensor(case.options["quantile"], dtype=torch.float64)
        return ((target - estimate) * (levels - 1.0 * (target < estimate))).mean().item()
    return (estimate - target).square().mean().item()


@pytest.mark.parametrize(
    "name", ["scalar", "quantile", "levels", "convex", "ball", "classes", "socp"]
)
@pytest.mark.parametrize(
    "grid",
    [
        {"k": [1, 2.5], "rho_spacing": [0.25, 3.0], "theta": [None]},
        {"k": [2], "rho_ratio": [0.0, 0.6], "theta": [0.1, math.inf]},
        {"gamma": [3.5, 5], "rho": [0.2], "theta": [1.0]},
        {"k": [3, 9], "rho_spacing": [None], "target_radius": [None, 3.0], "decay": [1, 4]},
        {"k": [None], "rho_spacing": [None, 0.3], "theta": [None], "decay": [0, 2]},
    ],
    ids=str,
)
def test_scores_equal_those_from_really_removing_each_row(name, grid):
    case = Case(name, rows=30)
    head, rows = case.layer(), [0, 3, 4, 11, 29]
    tuning = head.tune(**grid, rows=rows, progress=False)
    for score, values in zip(
        tuning.scores.flatten(), itertools.product(*grid.values()), strict=True
    ):
        options, losses = case.options | dict(zip(grid, values, strict=True)), []
        for row in rows:
            kept = torch.arange(30) != row
            estimate = drcme(case.keys[row], case.keys[kept], case.targets[kept], **options)
            losses.append(row_loss(case, estimate, case.targets[row]))
        assert score.item() == pytest.approx(sum(losses) / len(rows), abs=case.tolerance)
    case.close(head(case.queries), drcme(*case.data, **case.options, **tuning.best))


def test_the_default_grid_holds_the_defaults_and_searches_once(case, monkeypatch):
    head, searches, nearest = case.layer(), [], readouts.nearest
    untuned = head.tune(theta=[None], progress=False).scores.item()
    monkeypatch.setattr(readouts, "nearest", lambda *call: searches.append(1) or nearest(*call))
    assert head.tune(progress=False).scores.min() <= untuned + case.tolerance
    assert len(searches) == 1


def test_a_large_bank_is_sampled_without_touching_the_random_state():
    head, state = Case("scalar", rows=500).layer(), torch.get_rng_state()
    assert len(head.tune(k=[3, 9], max_rows=50, score="absolute", progress=False).rows) == 50
    assert torch.equal(torch.get_rng_state(), state)


def test_groups_are_left_out_whole():
    keys, targets = torch.randn(20, 3).repeat(2, 1), torch.randn(20).repeat(2)
    scores = []
    for groups in (None, torch.arange(40) % 20):
        head = DRCMELayer(3)
        head.bank.add(keys, targets, groups=groups)
        scores.append(head.tune(k=[1], rho=[0], progress=False).scores.item())
    assert scores[0] == 0 and scores[1] > 0.5


def test_a_setting_that_strands_a_row_cannot_win_and_a_learnt_rho_takes_the_winner():
    head = Case("scalar").layer(gamma=0.1, rho=0.1, learn=["rho"])
    tuning = head.tune(rho=[0.1, 5.0], progress=False)
    assert tuning.scores.flatten()[0] == math.inf and head.rho == pytest.approx(5.0)
    with pytest.raises(ValueError, match="rho is learnt"):
        head.tune(rho=[0.0, 1.0])


@pytest.mark.parametrize("name", ["scalar", "ball", "classes"])
def test_held_out_rows_are_scored_against_the_whole_bank(name):
    case, held_out = Case(name, rows=200), Case(name, rows=60)
    head = case.layer()
    tuning = head.tune(queries=held_out.keys, targets=held_out.targets, progress=False)
    losses = [
        row_loss(case, *row) for row in zip(head(held_out.keys), held_out.targets, strict=True)
    ]
    assert tuning.scores.min().item() == pytest.approx(sum(losses) / 60)
    with pytest.raises(ValueError, match="queries and targets together"):
        head.tune(queries=held_out.keys)


def test_the_default_grid_finds_a_large_radius_for_outliers():
    keys = torch.rand(4000, 2)
    truth = (6 * keys[:, 0]).sin()
    head = DRCMELayer(2).eval()
    head.bank.add(
        keys[:3000], (truth + torch.randn(4000) * (0.05 + 5 * (torch.rand(4000) < 0.1)))[:3000]
    )
    before = (head(keys[3000:]) - truth[3000:]).abs().mean()
    assert head.tune(progress=False).best["target_radius"] >= 3
    assert (head(keys[3000:]) - truth[3000:]).abs().mean() < before / 3


def test_tuning_classes_keeps_the_probabilities_sound():
    centres, labels = torch.randn(50, 16), torch.arange(2250) % 50
    keys = centres[labels] + torch.randn(2250, 16)
    head, scores = DRCMELayer(16, num_classes=50).eval(), []
    head.bank.add(keys[:250], labels[:250])
    for _ in range(2):
        output = head(keys[250:])
        errors = (output.argmax(1) != labels[250:]).float().mean()
        scores.append((errors, torch.nn.functional.nll_loss(output, labels[250:])))
        head.tune(progress=False)
    assert scores[1][0] < scores[0][0] and scores[1][1] < scores[0][1]


def test_a_hundred_thousand_classes_are_tuned_without_a_column_for_each(monkeypatch):
    labels = torch.arange(3000) // 3 * 100
    head = DRCMELayer(8, num_classes=100_000)
    head.bank.add(torch.randn(1000, 8).repeat_interleave(3, 0) + 0.1 * torch.randn(3000, 8), labels)
    monkeypatch.delattr(Votes, "log_probabilities")
    assert head.tune(progress=False).scores.min() < 0.1


@pytest.mark.parametrize("rows", [2, 3, 7])
def test_a_tiny_bank_can_be_tuned(case, rows):
    case = Case(case.name, rows=rows)
    head = case.layer()
    assert head.tune(progress=False).scores.isfinite().all() and head(case.queries).isfinite().all()


def test_balanced_classes_count_alike_in_the_score():
    labels = (torch.arange(300) < 20).long()
    keys = torch.randn(300, 3) + labels[:, None]
    head = DRCMELayer(3, num_classes=2, balanced=True).eval()
    head.bank.add(keys, labels, ids=range(300))
    score = head.tune(k=[25], decay=[2], score="error", progress=False).scores.item()
    wrong = (head(keys, ids=range(300)).argmax(1) != labels).double()
    assert score == pytest.approx((wrong[:20].mean() + wrong[20:].mean()).item() / 2)


@pytest.mark.parametrize("axes", [{}, {"k": [torch.tensor(5), torch.tensor(20)]}], ids=str)
def test_a_parameter_that_is_held_goes_on_learning(axes):
    rho, keys = torch.nn.Parameter(torch.tensor(0.2)), torch.randn(200, 3)
    head = DRCMELayer(3, decay=2, rho_spacing=rho)
    head.bank.add(keys, keys[:, 0] + torch.randn(200))
    head.tune(**axes, progress=False)
    head(torch.randn(9, 3)).sum().backward()
    assert rho.grad != 0 and head.options.rho_spacing is rho


def test_a_k_from_held_out_rows_leaves_room_for_leave_one_out():
    head = DRCMELayer(3)
    head.bank.add(torch.randn(20, 3), torch.randn(20), groups=torch.arange(20) // 8)
    head.tune(queries=torch.randn(9, 3), targets=torch.randn(9), k=[20], progress=False)
    head.calibrate()
    assert head.audit().isfinite().all() and head.predict_interval(torch.randn(3)).isfinite().all()
    assert head.tune(rho_spacing=[0.0, 0.5], progress=False).best["k"] == 12


def test_a_score_of_the_whole_batch_is_refused():
    head = DRCMELayer(3)
    head.bank.add(torch.randn(20, 3), torch.randn(20))
    with pytest.raises(ValueError, match="each of 20 rows.*reduction='none'"):
        head.tune(score=torch.nn.functional.l1_loss, progress=False)


def test_a_learnt_rho_that_started_from_a_parameter_is_held_at_its_learnt_value():
    head = DRCMELayer(3, rho=torch.nn.Parameter(torch.tensor(0.1)), learn=["rho"])
    head.bank.add(torch.randn(50, 3), torch.randn(50))
    head.log_rho.data += 1
    head.tune(k=[3, 5], progress=False)
    assert head.rho == pytest.approx(0.1 * math.e)
