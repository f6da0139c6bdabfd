"""The study's data, its baselines, and a miniature of the whole."""

import functools
import re

import pytest
import torch
from sklearn.neighbors import KNeighborsRegressor

from experiments import digits
from experiments.study import confidence, methods, rho, robustness, runs
from experiments.study.__main__ import main
from experiments.study.runs import Run, Study
from experiments.study.settings import SETTINGS


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(digits, "mnist_data", functools.cache(digits.mnist_data))
        yield Study("mlxtend", None, tmp_path_factory.mktemp("study"), 1, 1.0, False)


def report(study, part, *arguments):
    main([part, "--data", "mlxtend", "--seeds", "1", "--out", str(study.out), *arguments])
    rows = (study.out / f"{part}.md").read_text().splitlines()[2:]
    return [[float(n) for n in re.findall(r"\| \**(-?\d+\.\d+)", row)] for row in rows]


@pytest.mark.parametrize(("name", "share"), [("wrong-40", 0.4), ("digit-outliers", 0.1)])
def test_only_training_targets_are_corrupted(study, name, share):
    torch.manual_seed(0)
    clean, data = SETTINGS[name].draw(study.digits), SETTINGS[name].data(study.digits, 0)
    changed = [(a.targets != b.targets).float().mean() for a, b in zip(clean, data, strict=True)]
    assert changed == [pytest.approx(share, abs=0.02), 0, 0]


def test_the_test_cars_are_fixed_and_held_out(study):
    first, second = (SETTINGS["cars"].data(study.digits, seed) for seed in range(2))
    assert torch.equal(first.test.targets, second.test.targets)
    assert len(torch.cat([split.inputs for split in first]).unique(dim=0)) == 392


def test_three_digit_numbers_have_a_thousand_classes(study):
    train = SETTINGS["many-classes"].data(study.digits, 0).train
    assert train.targets.bincount().tolist() == [20] * 1000
    assert not train.inputs[..., 14:, 14:].any()


def test_the_neighbour_baselines_are_what_they_are_called(study):
    run = Run(study, "cars", "linear", 6e-3, 0)
    train, _, test = run.embedded
    for method, choice, options in [
        (methods.KNN, 5, {"n_neighbors": 5}),
        (methods.KERNEL, 1.0, {"n_neighbors": 234, "weights": lambda d: 2.718281828**-d}),
    ]:
        expected = KNeighborsRegressor(**options).fit(*train).predict(test.inputs)
        assert method.answer(run, test.inputs, choice).numpy() == pytest.approx(expected, rel=1e-3)


def test_tied_queries_share_their_errors():
    correct = torch.tensor([0.0] * 5 + [1.0] * 95, dtype=torch.float64)
    assert confidence.errors_kept(torch.zeros(100), correct) == pytest.approx([5] * 31)
    ranked = confidence.errors_kept(torch.arange(100), correct)
    assert (ranked[0], ranked[-1]) == (0, pytest.approx(5))


def test_every_head_learns_and_a_second_call_trains_nothing(study, monkeypatch):
    arguments = "--settings", "cars", "--budget", "0.3"
    (errors,) = report(study, "table", *arguments)
    assert len(errors) == 7 and max(errors) < 4  # Guessing the mean is 6.5 off.
    monkeypatch.delattr(runs, "fit")
    assert report(study, "table", *arguments) == [errors]


def test_every_classifier_beats_chance(study):
    (errors,) = report(study, "table", "--settings", "labels-100", "--budget", "0.05")
    assert len(errors) == 6 and max(errors) < 70


@pytest.mark.parametrize(
    ("part", "module", "name", "shape"),
    [
        ("rho", rho, "cars-outliers", (2, 5)),
        ("robustness", robustness, "labels-100", (3, 3)),
        ("confidence", confidence, "labels-100", (1, 5)),
    ],
)
def test_each_measurement_gives_a_table_and_a_plot(study, monkeypatch, part, module, name, shape):
    monkeypatch.setattr(module, "NAMES", (name,))
    assert torch.tensor(report(study, part, "--budget", "0.05")).shape == shape
    assert (study.out / f"{part}.png").stat().st_size > 5000


def test_a_new_class_gains_from_more_rows(study):
    new_digit = report(study, "new-class", "--budget", "0.05")[0]
    assert new_digit[0] < new_digit[-1] and new_digit[-1] > 50
