"""The untuned answer on discrete, skewed, imbalanced and repeated data."""

import math

import oracle
import pytest
import torch
import torch.nn.functional as F

from drcme_torch import DRCMELayer, drcme, solve


def covered(ends, targets):
    return ((ends[:, 0] <= targets) & (targets <= ends[:, 1])).float().mean().item()


@pytest.mark.parametrize("options", [{}, {"k": 10}, {"k": 27}, {"k": 60}, {"k": 300}], ids=str)
@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_binary_features_give_the_base_rate(options, jitter):
    keys = torch.randint(2, (21_000, 9)) + jitter * torch.randn(21_000, 9)
    estimate = drcme(keys[:1000], keys[1000:], torch.rand(20_000) < 0.1, **options)
    assert (
        estimate.mean() == pytest.approx(0.1, abs=0.03 + 0.04 * bool(jitter and options))
        and (estimate == 0.5).float().mean() < 0.03
    )


@pytest.mark.parametrize("options", [{}, {"k": 12}], ids=str)
@pytest.mark.parametrize("clusters", [40, 200, 1000])
def test_one_wild_target_in_each_tight_cluster_does_not_move_the_median(clusters, options):
    centres = 10 * torch.randn(clusters, 5)
    keys = centres.repeat_interleave(15, 0) + 0.01 * torch.randn(15 * clusters, 5)
    targets = 0.1 * torch.randn(len(keys)) + 1000 * (torch.arange(len(keys)) % 15 == 0)
    assert (drcme(centres, keys, targets, quantile=0.5, **options).abs() < 1).float().mean() > 0.97


@pytest.mark.parametrize("options", [{}, {"k": 30}], ids=str)
def test_quartiles_stay_among_the_ordinary_targets(options):
    keys = torch.rand(11_000, 2)
    targets = (10 + 10 * torch.rand(10_000)).where(torch.rand(10_000) > 0.01, 1e6)
    ends = drcme(keys[:1000], keys[1000:], targets, quantile=[0.25, 0.75], **options)
    slack = 5 * bool(options)  # At decay 0 a target may move by the local spread.
    assert (ends >= 10 - slack).all() and (ends <= 20 + slack).all()


def test_a_range_of_quantiles_tends_to_its_coverage():
    keys = torch.rand(204_000, 2)
    targets = keys[:, 0] + torch.randn(len(keys))
    for rows, tolerance in ((1000, 0.08), (20_000, 0.03), (200_000, 0.015)):
        ends = drcme(keys[-4000:], keys[:rows], targets[:rows], quantile=[0.05, 0.95])
        assert covered(ends, targets[-4000:]) == pytest.approx(0.9, abs=tolerance)


@pytest.mark.parametrize("bounds", [None, (0, 1e6)])
@pytest.mark.parametrize("zeros", [0.4, 0.8])
def test_targets_that_are_often_zero_keep_their_mean_and_their_range(bounds, zeros):
    keys = torch.randn(8000, 3)
    targets = torch.empty(8000).exponential_(1 / 2.7) * (torch.rand(8000) > zeros)
    data = keys[5000:], keys[:5000], targets[:5000]
    assert drcme(*data, bounds=bounds).mean() == pytest.approx(data[2].mean().item(), rel=0.1)
    assert covered(drcme(*data, bounds=bounds, quantile=[0.05, 0.95]), targets[5000:]) > 0.88


@pytest.mark.parametrize("kind", ["log-normal", "bounded", "rare"])
def test_the_estimate_tends_to_the_mean_of_skewed_targets(kind):
    keys, noise = torch.rand(304_000, 1), torch.randn(300_000)
    targets = {
        "log-normal": noise.exp(),
        "bounded": noise.sigmoid() ** 6,
        "rare": 1.0 * (noise > 1.6),
    }
    targets = targets[kind]
    estimate = drcme(keys[-4000:], keys[:300_000], targets)
    assert estimate.mean() == pytest.approx(targets.mean().item(), rel=0.04)


def test_a_few_dozen_rows_rule_no_class_out():
    keys = torch.randn(30_000, 4)
    labels = (torch.rand(30_000) < (1.5 * keys[:, 0] - 5.6).sigmoid()).long()
    output = drcme(keys[20_000:], keys[:20_000], labels[:20_000], num_classes=2)
    guess = torch.stack([1 - labels.float().mean(), labels.float().mean()]).log().expand_as(output)
    assert output.exp().min() > 1e-3
    assert F.nll_loss(output, labels[20_000:]) < 1.02 * F.nll_loss(guess, labels[20_000:])


def test_rows_that_equal_the_query_outvote_any_number_of_tied_ones():
    kinds = torch.arange(400).repeat(12)
    keys, labels = F.one_hot(kinds).float(), (kinds % 10 == 0).long()
    assert torch.equal(drcme(keys[:400], keys, labels, num_classes=2).argmax(1), labels[:400])
    assert torch.equal(drcme(keys[:400], keys, labels), labels[:400].float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("options", [{}, {"k": 5}, {"k": 5, "rho": 0}], ids=str)
@pytest.mark.parametrize("width", [2, 16, 300])
def test_keys_of_one_direction_tie_whatever_their_length(dtype, options, width):
    direction, targets = torch.randn(width, dtype=dtype), torch.randn(200, dtype=dtype)
    keys = torch.randn(200, 1, dtype=dtype).exp() * direction
    queries = torch.stack([direction, 37.3 * direction, *torch.randn(20, width, dtype=dtype)])
    solution = solve(queries, keys, targets, distance="cosine", **options)
    assert (solution.weights > 0).sum(1).tolist() == [200] * 22
    torch.testing.assert_close(solution.estimate, targets.mean().expand(22))


@pytest.mark.parametrize(
    "options", [{}, {"k": 6}, {"norm": math.inf}, {"backend": "socp"}], ids=str
)
def test_estimates_of_zero_or_one_targets_suit_binary_cross_entropy(options):
    keys = torch.randn(600, 3)
    targets = torch.cat([keys > 0.5, keys < -2], 1).float()
    estimate = drcme(keys[:60] + 0.1, keys, targets, **options)
    assert F.binary_cross_entropy(estimate, targets[:60]) < 0.3


@pytest.mark.parametrize("ratio", [1e8, 1e16, 1e30])
@pytest.mark.parametrize("heavy", range(5))
def test_weights_far_apart_give_the_right_bounds(ratio, heavy):
    distances = torch.tensor([0.1, 0.2, 0.9, 1.0, 1.1]).double()
    targets, labels = torch.tensor([1.0, -2, 0.3, 5, -4]).double(), torch.tensor([0, 1, 0, 1, 2])
    weights = torch.ones(5).double().index_fill(0, torch.tensor(heavy), ratio)
    options = {"gamma": 1.0, "rho": 0.25, "theta": math.inf}
    values, _, lo, hi = oracle.local_problem(distances, targets, weights.numpy(), **options)
    options |= {"distance": "precomputed", "weights": weights}
    solution = solve(distances, None, targets, **options)
    assert solution.upper.item() == pytest.approx(oracle.largest_mean(values, lo, hi))
    assert solution.lower.item() == pytest.approx(-oracle.largest_mean(-values, lo, hi))
    problem = values, 0 * values, lo, hi
    assert solution.risk.item() == pytest.approx(
        oracle.risk(problem, oracle.scalar_minimiser(problem)), abs=1e-9
    )
    shares = solve(distances, None, labels, num_classes=3, **options).lower.numpy()
    assert shares == pytest.approx(oracle.class_shares((labels.numpy(), None, lo, hi), 3))


@pytest.mark.parametrize("distance", ["euclidean", "manhattan", "cosine"])
def test_keys_at_the_ends_of_float32_find_their_neighbours(distance):
    points = 3.4e38 * (2 * torch.rand(700, 4) - 1) ** 3
    points[::3] = points[::3].sign() * 3.4e38 * (0.9 + 0.1 * torch.rand(234, 4))
    options = {"k": 4, "rho": 0, "distance": distance}
    data = points[:100], points[100:], torch.randn(600)
    expected = drcme(data[0].double() / 2.0**120, data[1].double() / 2.0**120, data[2], **options)
    torch.testing.assert_close(drcme(*data, **options), expected.float())


@pytest.mark.parametrize("scale", [1e-170, 1e160])
def test_keys_past_the_limits_of_float64_are_refused(scale):
    keys = scale * torch.randn(30, 3).double()
    with pytest.raises(ValueError, match="keys must be 0 or from 1e-120 to 1e.90"):
        drcme(torch.zeros(3), keys, torch.randn(30), distance="cosine")
    with pytest.raises(ValueError, match="rescale"):
        DRCMELayer(3).bank.add(keys, torch.randn(30))


def test_balanced_is_the_same_as_weighing_each_class_to_one():
    keys, labels = torch.randn(300, 3).double(), (3 * torch.rand(300) ** 3).long()
    weights, groups = torch.rand(300).double(), torch.arange(300) // 7
    head = DRCMELayer(3, num_classes=3, balanced=True).eval()
    head.bank.add(keys, labels, groups=groups, weights=weights)
    for mask in (None, torch.rand(300) < 0.7, torch.rand(20, 300) < 0.7):
        used = weights * (groups[:20, None] != groups) * (1 if mask is None else mask)
        even = used / (used @ F.one_hot(labels).double())[:, labels]
        expected = drcme(keys[:20], keys, labels, weights=even, num_classes=3)
        torch.testing.assert_close(head(keys[:20], groups=groups[:20], mask=mask), expected)


@pytest.mark.parametrize("learn", [[], ["prototypes"]])
def test_a_new_class_of_three_rows_is_predicted(learn):
    centres, labels = 2 * torch.randn(11, 16), torch.arange(5000) % 10
    head = DRCMELayer(16, num_classes=10, balanced=True, learn=learn).eval()
    head.bank.add(centres[labels] + torch.randn(5000, 16), labels)
    head.tune(decay=[2, 3], progress=False)
    decay = head.options.decay
    head.add_classes(1)
    new = centres[10] + torch.randn(203, 16)
    head.bank.add(new[:3], torch.full((3,), 10))
    for layer in (head, DRCMELayer.from_state_dict(head.state_dict())):
        assert (layer(new).argmax(1) == 10).float().mean() > 0.8 and layer.options.decay == decay
        assert layer.train()(new).shape == (203, 11)
    with pytest.raises(ValueError, match="add_classes needs"):
        DRCMELayer(2).add_classes(1)
