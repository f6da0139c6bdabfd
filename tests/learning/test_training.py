"""`head.loss` in `train()`: ordinary batches, invariances, and what it teaches."""

import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from drcme_torch import DRCMELayer, drcme

pytestmark = pytest.mark.filterwarnings("ignore:most rows of this batch")

HEADS = {
    "classes": {"num_classes": 4},
    "many classes": {"num_classes": 500},
    "learnt rho": {"num_classes": 4, "learn": ["rho"]},
    "scalar": {},
    "vector": {"out_features": 3},
    "quantiles": {"quantile": [0.2, 0.8]},
    "large k": {"k": 50},
    "small gamma": {"gamma": 1e-3, "rho": 1e-4, "theta": 1, "learn": ["rho", "gamma", "theta"]},
    "cosine": {"num_classes": 4, "distance": "cosine"},
    "manhattan": {"num_classes": 4, "distance": "manhattan"},
    "callable": {"num_classes": 4, "distance": torch.cdist},
    "given width": {"num_classes": 4, "smoothing": 0.5},
    "hard": {"smoothing": 0},
    "hard classes": {"num_classes": 4, "smoothing": 0},
    "prototypes": {"num_classes": 4, "learn": ["prototypes"]},
    "many prototypes": {"num_classes": 500, "learn": ["prototypes", "rho"]},
    "real prototypes": {"quantile": [0.2, 0.8], "learn": ["prototypes"]},
}
SCALE_FREE = ["classes", "learnt rho", "scalar", "vector", "quantiles", "cosine", "manhattan"]


def batch_for(name, rows=40, dtype=torch.float32):
    options = HEADS[name]
    targets = torch.randn(rows, 3, dtype=dtype)
    if "num_classes" in options:
        targets = torch.arange(rows) % options["num_classes"]
    elif "out_features" not in options:
        targets = targets[:, 0]
    return DRCMELayer(6, **options), torch.randn(rows, 6, dtype=dtype), targets


def loss_and_gradient(head, embeddings, targets, **tags):
    embeddings = embeddings.clone().requires_grad_()
    loss = head.loss(embeddings, targets, **tags)
    loss.backward()
    return loss.detach(), embeddings.grad


def fit(parameters, loss_of, steps, rate):
    optimiser = torch.optim.Adam(parameters, rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.01, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        loss_of().backward()
        optimiser.step()
        schedule.step()


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("rows", [0, 1, 2, 3, 5, 40])
@pytest.mark.parametrize("layout", ["random", "identical", "zero", "duplicates", "equidistant"])
def test_ordinary_batches_give_finite_gradients(name, rows, layout):
    head, embeddings, targets = batch_for(name, rows)
    embeddings = {
        "random": embeddings,
        "identical": embeddings[:1].repeat(rows, 1),
        "zero": 0 * embeddings,
        "duplicates": embeddings[torch.arange(rows) // 2],
        "equidistant": torch.eye(6)[torch.arange(rows) % 6],
    }[layout]
    loss, gradient = loss_and_gradient(head, embeddings, targets)
    assert loss.isfinite() and gradient.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


def test_equal_targets_have_no_loss():
    loss, gradient = loss_and_gradient(DRCMELayer(6), torch.randn(20, 6), torch.full((20,), 3.0))
    assert loss < 1e-6 and gradient.abs().max() < 1e-6


def test_nothing_to_score_is_a_zero_with_a_gradient():
    head = DRCMELayer(6, num_classes=10)
    loss, gradient = loss_and_gradient(head, torch.randn(10, 6), torch.arange(10))
    assert loss == 0 and not gradient.any()


@pytest.mark.parametrize("name", ["classes", "prototypes", "scalar"])
def test_an_overflow_gives_a_non_finite_loss_and_no_lasting_harm(name):
    head, embeddings, targets = batch_for(name)
    broken = embeddings.index_fill(0, torch.tensor(3), math.inf)
    assert not head.loss(broken, targets).isfinite()
    assert head.loss(embeddings, targets).isfinite()


@pytest.mark.parametrize("name", SCALE_FREE)
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_scale_and_row_order_do_not_matter(name, scale):
    head, embeddings, targets = batch_for(name)
    expected, order = head.loss(embeddings, targets), torch.randperm(len(targets))
    scaled_targets = targets / scale if targets.is_floating_point() else targets
    actual = head.loss(scale * embeddings[order], scaled_targets[order])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


def test_a_large_offset_does_not_matter():
    head, embeddings, targets = batch_for("scalar")
    embeddings, targets = embeddings + 1e4, targets + 1e4
    expected = head.loss(embeddings - 1e4, targets - 1e4)
    torch.testing.assert_close(head.loss(embeddings, targets), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["classes", "learnt rho", "scalar", "cosine", "prototypes"])
def test_the_gradient_is_the_true_one(name):
    head, embeddings, targets = batch_for(name, 16, torch.float64)
    assert torch.autograd.gradcheck(
        lambda points: head.loss(points, targets), embeddings.requires_grad_(), atol=1e-4
    )


@pytest.mark.parametrize("name", ["classes", "prototypes", "scalar"])
def test_the_bank_and_the_random_state_are_left_alone(name):
    head, embeddings, targets = batch_for(name)
    head.bank.add(embeddings, targets)
    state, random_state = copy.deepcopy(head.state_dict()), torch.get_rng_state()
    head.loss(embeddings + 1, targets)
    torch.testing.assert_close(head.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_rows_with_one_id_do_not_judge_each_other():
    head, embeddings, targets = batch_for("classes", 4)
    twice = embeddings.repeat(2, 1), targets.repeat(2)
    assert head.loss(*twice) > 0
    assert head.loss(*twice, ids=torch.arange(4).repeat(2)) == 0


def test_a_batch_of_lone_rows_points_to_the_prototypes():
    head, embeddings, singles = batch_for("many classes")
    with pytest.warns(UserWarning, match="prototypes"):
        head.loss(embeddings, singles)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        head.loss(embeddings, singles // 2)
        batch_for("many prototypes")[0].loss(embeddings, singles)


@pytest.mark.parametrize("name", ["classes", "scalar"])
def test_a_large_batch_is_judged_in_parts_and_keeps_no_pairs(name, monkeypatch):
    for module in ("loss", "fused_loss"):
        monkeypatch.setattr(f"drcme_torch._learning.{module}.MAX_PEERS", 50)
    head, embeddings, targets = batch_for(name, 150)
    parts = zip(embeddings.split(50), targets.split(50), strict=True)
    losses, gradients = zip(*(loss_and_gradient(head, *part) for part in parts), strict=True)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
    ):
        whole = loss_and_gradient(head, embeddings, targets)
    torch.testing.assert_close(whole, (sum(losses) / 3, torch.cat(gradients) / 3))
    assert max(sizes, default=0) < 50 * 50


@pytest.mark.parametrize("learn", [[], ["prototypes"]])
@pytest.mark.parametrize(
    ("classes", "rows", "wrong", "least_accuracy"),
    [(2, 600, 0, 0.95), (10, 100, 0, 0.85), (10, 2000, 0.4, 0.95), (600, 6000, 0, 0.85)],
)
def test_an_encoder_learns_to_ignore_noisy_features(classes, rows, wrong, least_accuracy, learn):
    centres = torch.randn(classes, 12)

    def draw(labels):
        signal = centres[labels] + 0.3 * torch.randn(len(labels), 12)
        return torch.cat([signal, 3 * torch.randn(len(labels), 12)], 1)

    labels, test_labels = torch.arange(rows) % classes, torch.randint(classes, (500,))
    inputs = draw(labels)
    labels = labels.where(torch.rand(rows) >= wrong, torch.randint(classes, (rows,)))
    encoder, head = nn.Linear(24, 12), DRCMELayer(12, num_classes=classes, learn=learn)

    def loss():
        batch = torch.randperm(rows)[:64]
        return head.loss(encoder(inputs[batch]), labels[batch], ids=batch)

    fit([*encoder.parameters(), *head.parameters()], loss, steps=300, rate=0.02)
    head.bank.add(encoder(inputs), labels)
    answers = head.eval()(encoder(draw(test_labels))).argmax(1)
    assert (answers == test_labels).float().mean() > least_accuracy


def test_an_encoder_learns_a_regression_despite_huge_outliers():
    inputs = torch.randn(1500, 10)
    truth = (2 * inputs[:, 0]).sin() + inputs[:, 1]
    targets = truth + 1e3 * torch.randn(1500) * (torch.rand(1500) < 0.05)
    encoder, head = nn.Linear(10, 4), DRCMELayer(4, quantile=0.5)

    def loss():
        batch = torch.randperm(1000)[:64]
        return head.loss(encoder(inputs[batch]), targets[batch])

    def error(keys):
        estimate = drcme(keys[1000:], keys[:1000], targets[:1000], quantile=0.5)
        return (estimate - truth[1000:]).abs().clamp_max(3).mean()

    fit(encoder.parameters(), loss, steps=200, rate=0.02)
    assert error(encoder(inputs)) < error(inputs) / 3


def test_a_rare_class_is_not_taken_for_wrong_labels():
    inputs = torch.randn(6000, 8)
    labels = (inputs[:, 0] + inputs[:, 1] + 0.5 * torch.randn(6000) > 2.5).long()
    encoder, head = nn.Linear(8, 4), DRCMELayer(4, num_classes=2, learn=["prototypes"])

    def loss():
        batch = torch.randint(4000, (64,))
        return head.loss(encoder(inputs[batch]), labels[batch], batch)

    fit([*encoder.parameters(), *head.parameters()], loss, steps=300, rate=0.02)
    head.bank.add(encoder(inputs[:4000]), labels[:4000])
    answers = head.eval()(encoder(inputs[4000:])).argmax(1)
    assert labels.float().mean() < 0.06 and answers[labels[4000:] == 1].float().mean() > 0.5


@pytest.mark.parametrize("route", ["loss", "output"])
@pytest.mark.parametrize("decay", [0, 2])
@pytest.mark.parametrize(("start", "scale"), [(0.005, 1e-3), (4.0, 1e3)])
def test_rho_finds_the_value_that_predicts_best(route, decay, start, scale):
    keys, ids = torch.rand(1000, 3 if decay else 1), torch.arange(1000)
    targets = (6 * keys[:, 0]).sin() + torch.randn(1000) * torch.where(ids % 10 == 0, 4, 0.1)
    keys = scale * keys
    head = DRCMELayer(keys.shape[1], rho_spacing=start, decay=decay, learn=["rho"])
    head.bank.add(keys, targets, ids=ids)

    def loss():
        rows = torch.randperm(1000)[:256]
        if route == "loss":
            return head.loss(keys[rows], targets[rows])
        return F.l1_loss(head(keys[rows], ids=rows), targets[rows])

    def error(rho):
        exact = DRCMELayer(keys.shape[1], rho_spacing=rho, decay=decay).eval()
        exact.bank.add(keys, targets, ids=ids)
        return F.l1_loss(exact(keys, ids=ids), targets)

    fit(head.parameters(), loss, steps=100, rate=0.15)
    best = min(error(rho) for rho in torch.logspace(-2, 0.5, 11).tolist())
    assert error(float(head.rho)) < 1.02 * best < error(start)


@pytest.mark.parametrize("route", ["loss", "cross-entropy", "smooth error"])
@pytest.mark.parametrize("start", [0.01, 4.0])
def test_rho_for_classes_follows_the_error_rate_under_wrong_labels(route, start):
    labels = torch.arange(12_000) % 4
    points = torch.randn(12_000, 4) + 2 * F.one_hot(labels)
    noisy = labels[:2000].where(torch.rand(2000) > 0.4, torch.randint(4, (2000,)))
    head = DRCMELayer(4, num_classes=4, rho_spacing=start, decay=2, learn=["rho"])
    head.bank.add(points[:2000], noisy)

    def loss():
        rows = torch.randperm(2000)[:256]
        if route == "loss":
            return head.loss(points[rows], noisy[rows])
        output, truth = head(points[2000 + rows]), labels[2000 + rows]
        if route == "cross-entropy":
            return F.cross_entropy(output, truth)
        return F.nll_loss((8 * output).softmax(1), truth)

    def error(rho):
        estimate = drcme(
            points[4000:], points[:2000], noisy, num_classes=4, rho_spacing=rho, decay=2
        )
        return (estimate.argmax(1) != labels[4000:]).float().mean()

    fit(head.parameters(), loss, steps=100, rate=0.15)
    assert error(float(head.rho)) < 1.02 * min(map(error, (0.01, 0.03, 0.1, 0.3))) < error(1.0)


@pytest.mark.parametrize("criterion", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize(("unit", "decay"), [("rho_spacing", 2), ("rho_ratio", 0), ("rho", 2)])
def test_a_learnt_rho_alone_gets_the_gradient_of_the_error_rate(criterion, unit, decay):
    keys, queries = torch.randn(2, 60, 3, dtype=torch.float64)
    labels, weight = torch.arange(60) % 3, torch.tensor([0.5, 1, 3]).double()
    truth, rho = labels.where(labels.roll(1) + keys[:, 0] < 2, -100), torch.tensor(0.1).double()
    shared = {"num_classes": 3, "decay": decay, "dtype": torch.float64}
    learnt = DRCMELayer(3, **{unit: 0.1}, learn=["rho"], **shared)
    given = DRCMELayer(3, **{unit: nn.Parameter(rho)}, **shared)
    queries.requires_grad_()
    outputs = [head(queries, keys, labels) for head in (learnt, given)]
    torch.testing.assert_close(*outputs)

    def gradient(loss, tensor):
        return torch.autograd.grad(loss, tensor, retain_graph=True)[0]

    losses = [criterion(output, truth, weight) for output in outputs]
    torch.testing.assert_close(*(gradient(loss, queries) for loss in losses))
    errors = F.nll_loss((8 * outputs[1]).softmax(1), truth, weight)
    expected = rho * gradient(errors, *given.parameters())
    assert expected != 0
    torch.testing.assert_close(gradient(losses[0], *learnt.parameters()), expected)


@pytest.mark.parametrize(("rows", "smoothing"), [(0, None), (5, 0)])
def test_a_rho_that_bears_on_no_answer_gets_a_gradient_of_zero(rows, smoothing):
    head = DRCMELayer(3, num_classes=2, decay=0, smoothing=smoothing, learn=["rho"])
    head(torch.randn(rows, 3), torch.randn(20, 3), torch.arange(20) % 2).sum().backward()
    assert head.log_rho_spacing.grad == 0


@pytest.mark.parametrize(("rho", "sign"), [(0.5, -1), (3.0, 1)])
def test_only_on_the_plateau_is_the_gradient_of_rho_turned(rho, sign):
    head = DRCMELayer(1, rho_spacing=rho, decay=2, learn=["rho"])
    value = head.options.rho_spacing
    (-value).backward()
    assert value.item() == pytest.approx(rho)
    assert head.log_rho_spacing.grad.item() == pytest.approx(sign * rho)


def test_a_spike_on_the_plateau_does_not_stall_adam():
    head = DRCMELayer(1, rho_spacing=5.0, decay=0, learn=["rho"])
    slopes = iter([0.4, -1e7] + [0.4] * 28)
    fit(head.parameters(), lambda: next(slopes) * head.options.rho_spacing, steps=30, rate=0.15)
    assert head.rho < 1
