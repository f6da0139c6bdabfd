"""With `learn=["prototypes"]`, a script written for `nn.Linear` trains as it did."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cases import join_two_ranks
from torch import nn

from drcme_torch import DRCMELayer

CLASSES = 5


def swapped(width, *outputs, **options):
    return DRCMELayer(width, *outputs, learn=["prototypes"], **options)


def model_with(head):
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 16), head)


def draw(*shape):
    inputs = torch.randn(*shape, 10)
    return inputs, inputs[..., :CLASSES].abs().argmax(-1)


def trained(model, step, steps=300, make=lambda parameters: torch.optim.Adam(parameters, 0.01)):
    optimiser = make(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        step(model).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def accuracy(model, inputs, labels):
    return (model(inputs).argmax(-1) == labels).float().mean()


def plain(model, **arguments):
    inputs, labels = draw(64)
    return F.cross_entropy(model(inputs), labels, **arguments)


def mixup(model):
    (inputs, labels), share = draw(64), torch.rand(()) ** 4
    mixed = [x.lerp(x.flip(0), share) for x in (inputs, F.one_hot(labels, CLASSES).float())]
    return F.cross_entropy(model(mixed[0]), mixed[1])


def tokens(model):
    inputs, labels = draw(8, 12)
    return F.cross_entropy(model(inputs).mT, labels.where(torch.rand(8, 12) > 0.3, -100))


SCRIPTS = {
    "plain": plain,
    "mixup": mixup,
    "label smoothing": lambda model: plain(model, label_smoothing=0.1),
    "class weights": lambda model: plain(model, weight=torch.linspace(0.5, 2, CLASSES)),
    "tokens with ignored labels": tokens,
    "autocast": torch.autocast("cpu", torch.bfloat16)(plain),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_for_classes_does_as_well_as_with_a_linear_head(script):
    heads = nn.Linear(16, CLASSES), swapped(16, num_classes=CLASSES)
    linear, model = (trained(model_with(head), SCRIPTS[script]) for head in heads)
    test = draw(2000)
    least = max(accuracy(linear, *test) - 0.04, 0.85)
    assert accuracy(model, *test) > least
    model[-1].bank.fill(model[:-1], [draw(3000)])
    assert accuracy(model, *test) > least


@pytest.mark.parametrize("rate", [0.02, 0.3])
def test_it_trains_by_sgd_at_a_low_and_a_high_rate(rate):
    model = model_with(swapped(16, num_classes=CLASSES))
    trained(model, plain, make=lambda parameters: torch.optim.SGD(parameters, rate, 0.9))
    assert accuracy(model, *draw(2000)) > 0.85


@pytest.mark.parametrize("distance", ["euclidean", "cosine", torch.cdist])
@pytest.mark.parametrize("length", [1, 30])
def test_it_trains_on_frozen_features_of_any_usual_length(distance, length):
    centres = torch.randn(CLASSES, 128)

    def step(head):
        labels = torch.randint(CLASSES, (64,))
        features = length * F.normalize(centres[labels] + torch.randn(64, 128))
        return F.cross_entropy(head(features), labels)

    assert step(trained(swapped(128, num_classes=CLASSES, distance=distance), step, 150)) < 0.1


@pytest.mark.parametrize(("outputs", "scale"), [(1, 1), (1, 100), (48, 1)])
def test_a_script_for_real_targets_does_as_well_as_with_a_linear_head(outputs, scale):
    mixture = torch.randn(10, outputs)

    def step(model, rows=64):
        inputs = torch.randn(rows, 10)
        return F.mse_loss(model(inputs), scale * (2 + inputs.abs() @ mixture / 3))

    heads = nn.Linear(16, outputs), swapped(16, outputs)
    linear, model = (trained(model_with(head), step, 500) for head in heads)
    assert step(model, 2000) < step(linear, 2000) + 0.02 * scale**2


@pytest.mark.parametrize(
    "options",
    [{}, {"out_features": 1}, {"out_features": 3}, {"quantile": [0.1, 0.9]}, {"num_classes": 4}],
)
@pytest.mark.parametrize("leading", [(), (0,), (2, 7)])
def test_the_prototypes_answer_in_the_shape_that_the_bank_does(options, leading):
    head, queries = swapped(6, **options).eval(), torch.randn(*leading, 6)
    before, shape = (
        head(queries),
        [20, *[options.get("out_features")] * ("out_features" in options)],
    )
    head.bank.add(torch.randn(20, 6), torch.randint(4, shape))
    assert (before.shape, before.dtype) == (head(queries).shape, head(queries).dtype)


def test_only_eval_with_a_filled_bank_answers_from_the_bank():
    head, plain_head = swapped(10, num_classes=CLASSES), DRCMELayer(10, num_classes=CLASSES).eval()
    queries, rows = torch.randn(9, 10), draw(100)
    learnt = head(queries)
    assert torch.equal(head.eval()(queries), learnt)
    for layer in (head, plain_head):
        layer.bank.add(*rows)
    assert torch.equal(head(queries), plain_head(queries))
    assert torch.equal(head.train()(queries), learnt)


def test_without_prototypes_an_empty_bank_points_to_them():
    with pytest.raises(ValueError, match="prototypes"):
        DRCMELayer(4, num_classes=2)(torch.randn(3, 4))
    with pytest.raises(ValueError, match="precomputed"):
        swapped(4, distance="precomputed")


def test_an_overflow_spoils_its_own_row_in_training_and_is_refused_in_eval():
    head, queries = swapped(4, num_classes=3), torch.randn(5, 4)
    queries[2, 0] = math.inf
    assert head(queries).isfinite().all(1).tolist() == [True, True, False, True, True]
    with pytest.raises(ValueError, match="row 2"):
        head.eval()(queries)


def test_estimates_keep_to_the_bounds_in_eval():
    estimates = swapped(4, bounds=(0, 1)).eval()(10 * torch.randn(50, 4))
    assert (estimates.min(), estimates.max()) == (0, 1)


@pytest.mark.parametrize("options", [{"num_classes": 3}, {"out_features": 3}])
def test_autocast_leaves_the_head_in_float32(options):
    head, queries = swapped(16, **options), torch.randn(9, 16).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        actual = head(queries)
    assert torch.equal(actual, head(queries.float()))


@pytest.mark.parametrize("options", [{"num_classes": 3}, {"out_features": 3}])
@pytest.mark.parametrize("learn", [["prototypes"], ["prototypes", "rho"]])
def test_a_training_step_compiles_to_one_graph(options, learn):
    model, inputs = model_with(DRCMELayer(16, learn=learn, **options)), torch.randn(4, 6, 10)
    results = [
        torch.autograd.grad(call(inputs).square().mean(), list(model.parameters()))
        for call in (model, torch.compile(model, backend="aot_eager", fullgraph=True))
    ]
    torch.testing.assert_close(*results)


class Scored(nn.Module):
    def __init__(self, own_loss, **options):
        super().__init__()
        self.model = model_with(DRCMELayer(16, learn=["prototypes", "rho"], **options)).double()
        self.own_loss, self.classifies = own_loss, "num_classes" in options

    def forward(self, inputs, labels):
        targets = labels if self.classifies else inputs[:, 0]
        if self.own_loss:
            return self.model[-1].loss(self.model[:-1](inputs), targets, memory=not self.classifies)
        return (F.cross_entropy if self.classifies else F.mse_loss)(self.model(inputs), targets)


def gradients_match_one_process(rank, folder):
    join_two_ranks(rank, folder)
    torch.manual_seed(0)
    for own_loss in (False, True):
        for options in ({"num_classes": CLASSES}, {}):
            alone = Scored(own_loss, **options)
            shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
            alone.model[-1].bank.distributed = "local"
            for _ in range(2):  # An unused parameter fails the second step.
                inputs, labels = draw(40)
                if own_loss and options:
                    labels[:7] = -100  # On one rank only.
                alone(inputs.double(), labels).backward()
                shared(inputs.double().chunk(2)[rank], labels.chunk(2)[rank]).backward()
                for model in (alone, shared):  # After a step, real targets meet the memory.
                    torch.optim.SGD(model.parameters(), lr=0.01).step()
            gradients = ([p.grad for p in model.parameters()] for model in (shared, alone))
            torch.testing.assert_close(*gradients)
    dist.barrier()
    dist.destroy_process_group()


def test_two_processes_get_the_gradients_of_one(tmp_path):
    torch.multiprocessing.spawn(gradients_match_one_process, (tmp_path,), nprocs=2)


@pytest.mark.parametrize(("outputs", "given"), [((1,), ()), ((), (1,)), ((1,), (1,)), ((), ())])
def test_the_bank_answers_in_the_shape_of_the_prototypes(outputs, given):
    head, keys, targets = swapped(4, *outputs), torch.randn(30, 4), torch.randn(30, *given)
    head.bank.add(keys, targets, ids=range(30))
    head.bank.update([0], targets=targets[:1])
    assert head(keys).shape == head.eval()(keys).shape == (30, *outputs)
    errors = head(keys).flatten() - targets.flatten()
    torch.testing.assert_close(head.loss(keys, targets), errors.square().mean())


def test_one_output_takes_several_quantiles():
    head, points = swapped(3, 1, quantile=[0.1, 0.9]), torch.randn(20, 3)
    results = []
    for layer in head, copy.deepcopy(head).double():
        (output := layer(points.to(layer.prototypes.keys))).cos().sum().backward()
        results.append([output, *(parameter.grad for parameter in layer.parameters())])
    torch.testing.assert_close(*results, check_dtype=False, atol=1e-4, rtol=1e-4)
    assert output.shape == (20, 2, 1) and head.loss(points, points[:, :1]).isfinite()
