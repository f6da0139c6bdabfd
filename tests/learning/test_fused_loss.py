"""The kernels of the usual batch against the torch terms, which float64 embeddings take."""

import copy

import pytest
import torch

from drcme_torch import DRCMELayer
from drcme_torch._learning import fused_loss

pytestmark = pytest.mark.filterwarnings("ignore:most rows of this batch")


def batch(layout, rows, classes):
    labels = torch.randint(classes, (rows,))
    noise, centres = torch.randn(rows, 7), torch.randn(classes, 7)[labels]
    points = {
        "noise": noise,
        "clusters": 2 * centres + noise,
        "tight clusters": 8 * centres + noise,
        "half wrong": 2 * centres.where(torch.rand(rows, 1) < 0.5, centres.flip(0)) + noise,
        "nearly equidistant": torch.eye(7)[torch.arange(rows) % 7] + 0.05 * noise,
        "lattice": torch.randint(-3, 4, (rows // 2 + 1, 7)).float(),
    }[layout]
    if layout == "lattice":  # Centred, so that both precisions see the same ties.
        points = torch.cat([points[: rows // 2], -points[: rows // 2], 0 * points[: rows % 2]])
    return points, labels


def loss_and_gradients(head, points, labels, pull, **arguments):
    points = points.clone().requires_grad_()
    losses = head.loss(points, labels, reduction="none", **arguments)
    return losses, *torch.autograd.grad(losses, [points, *head.parameters()], pull.to(losses))


@pytest.fixture
def calls(monkeypatch):
    made, usual = [], fused_loss._measured
    monkeypatch.setattr(fused_loss, "_measured", lambda *a: made.append(1) or usual(*a))
    return made


def assert_as_in_float64(head, points, targets, **arguments):
    pull, wide = torch.randn(len(points)), copy.deepcopy(head).double()
    actual = loss_and_gradients(head, points, targets, pull, **arguments)
    expected = loss_and_gradients(wide, points.double(), targets, pull, **arguments)
    for got, wanted in zip(actual, expected, strict=True):
        scale = max(float(wanted.detach().abs().max()), 0.1)
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=3e-4 * scale)


@pytest.mark.parametrize("learn", [[], ["prototypes"]])
@pytest.mark.parametrize(
    "layout", ["noise", "clusters", "tight clusters", "half wrong", "nearly equidistant", "lattice"]
)
def test_losses_and_gradients_are_those_of_the_torch_terms(learn, layout, calls):
    cases = [(3, 2), (17, 3), (40, 12), (64, 2), (129, 10), (50, 200)]
    for number, (rows, classes) in enumerate(cases):
        distance = "cosine" if number % 3 == 1 and layout != "lattice" else "euclidean"
        head = DRCMELayer(7, num_classes=classes, learn=learn, distance=distance)
        points, labels = batch(layout, rows, classes)
        arguments = {"groups": torch.arange(rows) // 2} if number % 2 else {}
        arguments |= {"weight": torch.rand(classes)} if number > 2 else {}
        assert_as_in_float64(head, points, labels, **arguments)
    assert len(calls) == len(cases)


NUMBERS = {
    "smooth": lambda x: x,
    "skewed": lambda x: (4 * x).exp(),
    "integers": lambda x: x.round().long(),
    "mostly zero": lambda x: x.where(x > 2, 0),
    "constant": lambda x: 0 * x + 3,
    "an outlier": lambda x: x.where(x < x.max(), 1e15),
    "offset float64": lambda x: x.double() + 100,
}


@pytest.mark.parametrize("learn", [[], ["prototypes"]])
@pytest.mark.parametrize("numbers", NUMBERS)
def test_so_are_those_of_scalar_targets(learn, numbers, calls):
    cases = [(1, "noise"), (3, "noise"), (17, "clusters"), (64, "lattice"), (129, "tight clusters")]
    for number, (rows, layout) in enumerate(cases):
        distance, outputs = ("cosine", [1]) if number == 2 else ("euclidean", [])
        head = DRCMELayer(7, *outputs, learn=learn, distance=distance)
        points = batch(layout, rows, 4)[0]
        targets = NUMBERS[numbers](points[:, 0] + torch.randn(rows)).view(rows, *outputs)
        arguments = {"groups": torch.arange(rows) // 2} if number > 2 else {}
        assert_as_in_float64(head, points, targets, **arguments)
    assert len(calls) == len(cases)


@pytest.mark.parametrize("layout", ["noise", "tight clusters", "nearly equidistant", "lattice"])
@pytest.mark.parametrize("kind", ["vectors", "probabilities", "smoothed labels"])
def test_other_targets_take_their_peers_weights_from_the_kernels(layout, kind, calls):
    for rows, distance in (1, "euclidean"), (18, "cosine"), (129, "euclidean"):
        points, labels = batch(layout, rows, 4)
        points += 0.1 * torch.randn_like(points) * (distance == "cosine")
        targets = labels if kind == "smoothed labels" else points[:, :4].softmax(1)
        outputs = {"out_features" if kind == "vectors" else "num_classes": 4}
        head = DRCMELayer(7, **outputs, distance=distance)
        arguments = {"label_smoothing": 0.1} if kind == "smoothed labels" else {}
        assert_as_in_float64(head, points, targets, groups=torch.arange(rows) // 2, **arguments)
    assert len(calls) == 3


@pytest.mark.parametrize("outputs", [None, 3])
@pytest.mark.parametrize("overflow", [torch.inf, torch.nan])
def test_an_overflowed_gradient_is_passed_on_to_a_gradient_scaler(outputs, overflow):
    points, targets = torch.randn(20, 7), torch.randn(20, outputs or 1)
    pull = torch.ones(20).index_fill(0, torch.tensor(4), overflow)
    assert not loss_and_gradients(DRCMELayer(7, outputs), points, targets, pull)[1].isfinite().all()


@pytest.mark.parametrize("outputs", [None, 3])
def test_torch_func_gives_the_same_gradient(outputs):
    head, targets = DRCMELayer(7, outputs), torch.randn(20, outputs or 1)
    points = torch.randn(20, 7)
    found = torch.func.grad(head.loss)(points, targets)
    (expected,) = torch.autograd.grad(head.loss(points.requires_grad_(), targets), points)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_labels_may_change_before_the_backward_pass():
    head, (points, labels) = DRCMELayer(7, num_classes=3), batch("clusters", 30, 3)
    (expected,) = torch.autograd.grad(head.loss(points.requires_grad_(), labels), points)
    loss = head.loss(points, labels)
    labels.zero_()
    assert torch.equal(torch.autograd.grad(loss, points)[0], expected)


@pytest.mark.parametrize("classes", [3, None])
def test_a_backward_pass_under_autocast_keeps_its_precision(classes):
    head = DRCMELayer(7, num_classes=classes, learn=["prototypes"])
    given = *batch("clusters", 30, 3), torch.randn(30)
    expected = loss_and_gradients(head, *given)
    with torch.autocast("cpu"):
        torch.testing.assert_close(loss_and_gradients(head, *given), expected, rtol=0, atol=0)


@pytest.mark.parametrize("classes", [3, None])
def test_the_mean_is_that_of_the_rows(classes):
    head = DRCMELayer(7, num_classes=classes, learn=["prototypes"])
    points, labels = batch("clusters", 30, 3)
    losses, *expected = loss_and_gradients(head, points, labels, torch.full((30,), 1 / 30))
    mean = head.loss(points.requires_grad_(), labels)
    found = torch.autograd.grad(mean, [points, *head.parameters()])
    torch.testing.assert_close([mean, *found], [losses.mean(), *expected])


def test_a_kept_graph_gives_the_same_gradient_again():
    head, (points, labels) = DRCMELayer(7, num_classes=3), batch("clusters", 30, 3)
    loss = head.loss(points.requires_grad_(), labels)
    first, second = (torch.autograd.grad(loss, points, retain_graph=True)[0] for _ in range(2))
    assert first.any() and torch.equal(first, second)


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    "options",
    [*({"num_classes": n} for n in (1, 9, 40)), {}, {"out_features": 3}, {"quantile": [0.2, 0.7]}],
    ids=str,
)
@pytest.mark.parametrize(("rows", "size"), [(0, 1), (1, 1), (50, 1), (9, 30)])
def test_prototypes_are_those_of_torch_to_second_order(distance, options, rows, size):
    head = DRCMELayer(7, **options, learn=["prototypes"], distance=distance)
    head.prototypes.keys.data.normal_()
    head.prototypes.log_scale.data.fill_(0.1)
    points, results = size * torch.randn(7, rows).T, []
    pull = torch.randn_like(head(points))
    for layer in (head, copy.deepcopy(head).double()):
        inputs = [points.to(layer.prototypes.keys).clone().requires_grad_(), *layer.parameters()]
        logs = layer(inputs[0])
        first = torch.autograd.grad((logs * pull).sum(), inputs, retain_graph=True)
        (slope,) = torch.autograd.grad((logs * pull).sum(), inputs[0], create_graph=True)
        second = torch.autograd.grad(slope.square().sum(), inputs, materialize_grads=True)
        results.append([each.double() for each in (logs, *first, *second)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_class_prototypes_give_a_gradient_for_each_row_under_vmap():
    head, points = DRCMELayer(7, num_classes=3, learn=["prototypes"]), torch.randn(5, 7)
    each = torch.func.vmap(torch.func.grad(lambda point: head(point)[0]))(points)
    (together,) = torch.autograd.grad(head(points.requires_grad_())[:, 0].sum(), points)
    torch.testing.assert_close(each, together)
