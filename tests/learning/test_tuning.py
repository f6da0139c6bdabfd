import itertools
import math

import pytest
import torch
from cases import Case

from drcme_torch import DRCMELayer, drcme
from drcme_torch._engine import widening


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
    head, searches, nearest = case.layer(), [], widening.nearest
    untuned = head.tune(theta=[None], progress=False).scores.item()
    monkeypatch.setattr(widening, "nearest", lambda *call: searches.append(1) or nearest(*call))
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
