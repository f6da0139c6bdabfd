"""`head.loss` against the formulas of `docs/training.md`, and against `F.cross_entropy`."""

import math
import statistics

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from drcme_torch import DRCMELayer

CLASSES, ROWS = 12, 36
WEIGHT = torch.linspace(0, 2, CLASSES, dtype=torch.float64)


def batch(wrong=6, learn=("prototypes",)):
    head = DRCMELayer(5, num_classes=CLASSES, learn=learn, dtype=torch.float64)
    centres = 3 * torch.randn(CLASSES, 5, dtype=torch.float64)
    if head.prototypes is not None:
        head.prototypes.keys.data = centres / 2
    labels = torch.arange(ROWS) % (CLASSES - 1)
    points = centres[labels] + torch.randn(ROWS, 5)
    labels[:wrong] = (labels[:wrong] + 5) % (CLASSES - 1)
    labels[-1] = CLASSES - 1  # It has no peer of its class.
    return head, points, labels


def soft_weights(points, ids, narrowing=1.0):
    """For each row, (peer, lo, hi) of its peers."""
    rows = range(len(points))
    distances = [
        {j: math.dist(points[i], points[j]) for j in rows if ids[j] != ids[i]} for i in rows
    ]
    every = [d for row in distances for d in row.values()]
    s = narrowing * min(0.5 * statistics.pstdev(every), 0.15 * statistics.mean(every))

    def weight(d, gamma, rho):
        return 1 / (1 + math.exp(min((d - gamma) / s, 40) - rho))

    return [
        [(j, *(weight(d, min(row.values()), rho) for rho in (-0.1, 0.1))) for j, d in row.items()]
        for row in distances
    ]


def worst_share(peers, agreement):
    own = sum(agreement(j) * lo for j, lo, _ in peers)
    return own / (own + sum((1 - agreement(j)) * hi for j, _, hi in peers))


def floored_surprises(shares, chances):
    levels = np.minimum(4 * chances, 0.5)
    low, count = (shares < levels).sum(), (chances > 0).sum()
    floors = levels * min(1, low * (low - 1) / (count * (count - 1)) / 0.35**2)
    return np.array(
        [
            -math.log((p + f) / (1 + f)) if c else 0
            for p, f, c in zip(shares, floors, chances, strict=True)
        ]
    )


@pytest.mark.parametrize("learn", [[], ["prototypes"]])
@pytest.mark.parametrize("wrong", [0, 6, 20])
def test_the_loss_for_classes_is_its_formula(learn, wrong):
    head, points, labels = batch(wrong, learn)
    ids, y = torch.arange(ROWS) // 2, labels.tolist()
    shares, chances = [], []
    for own, peers in zip(y, soft_weights(points.tolist(), ids.tolist()), strict=True):
        shares.append(worst_share(peers, lambda j, own=own: y[j] == own))
        chances.append(statistics.mean(y[j] == own for j, _, _ in peers))
    expected = floored_surprises(np.array(shares), np.array(chances))
    if learn:
        offsets = points.numpy()[:, None] / math.sqrt(5) - 0.7 * head.prototypes.keys.numpy(
            force=True
        )
        weights = (1 + (offsets**2).sum(2)) ** -16.0
        shares = weights[range(ROWS), y] / weights.sum(1)
        expected = expected / 2 + floored_surprises(shares, np.full(ROWS, 1 / CLASSES))
    actual = head.loss(points, labels, ids, reduction="none")
    np.testing.assert_allclose(actual.detach(), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_loss_for_real_targets_is_its_formula(outputs):
    points, targets = torch.randn(31, 5).double(), torch.randn(31, outputs).double() ** 3
    offsets = targets.numpy() - np.median(targets.numpy(), 0)
    sizes = np.linalg.norm(offsets, axis=1, keepdims=True)
    typical = statistics.median_low(sizes[sizes > 0])
    t = np.arcsinh(sizes / typical) * offsets / np.maximum(sizes, 1e-300)
    expected = []
    for own, peers in zip(t, soft_weights(points.tolist(), range(31), 0.4), strict=True):
        share = worst_share(peers, lambda j, own=own: math.exp(-math.dist(own, t[j]) / 0.4))
        mean = sum(hi * t[j] for j, _, hi in peers) / sum(hi for _, _, hi in peers)
        expected.append(-math.log((share + 0.01) / 1.01) + math.dist(mean, own))
    actual = DRCMELayer(5, outputs).loss(points, targets, reduction="none")
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("learn", [[], ["prototypes"], ["rho"]])
@pytest.mark.parametrize("weight", [None, WEIGHT])
class TestTheArgumentsOfCrossEntropy:
    def test_reductions_and_weights(self, learn, weight):
        head, points, labels = batch(learn=learn)
        each = torch.ones(ROWS) if weight is None else weight[labels]
        rows = head.loss(points, labels, reduction="none") * each
        for reduction, expected in {
            "none": rows,
            "sum": rows.sum(),
            "mean": rows.sum() / each.sum(),
        }.items():
            actual = head.loss(points, labels, weight=weight, reduction=reduction)
            torch.testing.assert_close(actual, expected)

    @pytest.mark.parametrize("smoothing", [0, 0.2])
    def test_labels_are_one_hot_probabilities(self, learn, weight, smoothing):
        head, points, labels = batch(learn=learn)
        one_hot, shared = F.one_hot(labels).double(), {"weight": weight, "reduction": "none"}
        expected = head.loss(points, one_hot * (1 - smoothing) + smoothing / CLASSES, **shared)
        for targets in (labels, one_hot):
            actual = head.loss(points, targets, label_smoothing=smoothing, **shared)
            torch.testing.assert_close(actual, expected)

    @pytest.mark.parametrize("index", [-100, 3])
    def test_ignored_tokens_are_left_out(self, learn, weight, index):
        head, points, labels = batch(learn=learn)
        labels[::5] = index
        kept, ids = labels != index, torch.arange(ROWS) // 2
        tokens = points.masked_fill(~kept[:, None], math.nan).view(4, 9, 5).requires_grad_()
        arguments = tokens, labels.view(4, 9), ids.view(4, 9)
        loss = head.loss(*arguments, weight=weight, ignore_index=index)
        expected = head.loss(points[kept], labels[kept], ids[kept], weight=weight)
        torch.testing.assert_close(loss, expected)
        (gradient,) = torch.autograd.grad(loss, tokens)
        assert gradient.isfinite().all() and not gradient.view(ROWS, 5)[~kept].any()
        rows = head.loss(*arguments, ignore_index=index, reduction="none")
        assert rows.shape == (4, 9) and not rows.flatten()[~kept].any()

    @pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
    def test_in_eval_it_is_cross_entropy(self, learn, weight, reduction):
        head, points, labels = batch(learn=learn)
        head.eval().bank.add(points + torch.randn(ROWS, 5), labels)
        shared = {"weight": weight, "label_smoothing": 0.1, "reduction": reduction}
        for targets in (
            labels.where(labels != 2, -100),
            torch.rand(ROWS, CLASSES).double().softmax(1),
        ):
            expected = F.cross_entropy(head(points), targets, **shared)
            torch.testing.assert_close(head.loss(points, targets, **shared), expected)


@pytest.mark.parametrize("training", [True, False])
def test_a_batch_of_ignored_labels_is_a_zero_with_a_gradient(training):
    head, points, labels = batch()
    loss = head.train(training).loss(points.requires_grad_(), labels * 0 - 100, weight=WEIGHT)
    assert loss == 0 and not torch.autograd.grad(loss, points)[0].any()


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("reduction", {"reduction": "average"}),
        ("label_smoothing", {"label_smoothing": 1.5}),
        ("weight must have shape", {"weight": torch.ones(3)}),
        ("weight must be at least 0", {"weight": -WEIGHT}),
        ("got -1 in row 0", {"targets": torch.full((ROWS,), -1)}),
        ("integer classes", {"targets": torch.zeros(ROWS)}),
        ("targets must have shape", {"targets": torch.rand(ROWS, CLASSES + 1)}),
        ("targets must be at least 0", {"targets": -torch.rand(ROWS, CLASSES)}),
    ],
)
def test_bad_arguments_are_refused_by_name(message, arguments):
    head, points, labels = batch()
    with pytest.raises(ValueError, match=message):
        head.loss(points, **{"targets": labels, **arguments})


def test_real_targets_take_no_class_arguments_and_ignore_no_value():
    head, points, targets = DRCMELayer(5), torch.randn(20, 5), torch.arange(-110, -90)
    assert head.loss(points, targets, reduction="none").all()
    with pytest.raises(ValueError, match="need num_classes"):
        head.loss(points, targets, label_smoothing=0.1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_loss_of_a_learnt_rho_is_the_same_without_gradients(mode):
    head, points, targets = DRCMELayer(3, learn=["rho"]), torch.randn(64, 3), torch.randn(64)
    expected = head.loss(points, targets).item()
    with mode():
        assert head.loss(points, targets).item() == pytest.approx(expected)
