"""The study's data, its baselines, and a miniature of the whole on made-up sets."""

import functools
import re

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.neighbors import KNeighborsRegressor

from experiments import digits
from experiments.datasets import Split
from experiments.study import episodes, heads, rho, robustness, runs
from experiments.study.__main__ import main
from experiments.study.data import Sources
from experiments.study.settings import SETTINGS

pytestmark = pytest.mark.filterwarnings("ignore:most rows of this batch")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    for name in ("tables", "omniglot", "banking77"):
        (folder / name).mkdir()
    x = random.normal(size=(600, 3))
    frame = pd.DataFrame(x).assign(target=x[:, 0] + abs(x[:, 1]))
    frame.to_csv(folder / "tables" / "concrete.csv.gz", index=False)

    y, drawer = np.divmod(np.arange(40 * 20), 20)
    shapes = random.integers(128, size=(40, 4, 4)).repeat(7, 1).repeat(7, 2)
    images = (shapes[y] + random.integers(32, size=(800, 28, 28))).astype("uint8")
    np.savez(
        folder / "omniglot" / "omniglot28.npz", x=images, y=y, drawer=drawer, evaluation=y < 20
    )

    y = np.arange(1200) % 4
    points = np.eye(8)[y] + 0.2 * random.normal(size=(1200, 8))
    rows = {
        "train": points[:900],
        "train_labels": y[:900],
        "test": points[900:],
        "test_labels": y[900:],
    }
    np.savez(folder / "banking77" / "minilm.npz", **rows, off_topic=points[:1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(digits, "mnist_data", functools.cache(digits.mnist_data))
        yield Sources(folder, "mlxtend")


def report(sources, part, *arguments, budget=0.1):
    """The numbers in each row of the part's tables."""
    shared = f"--data mlxtend --seeds 1 --budget {budget}".split()
    main(
        [part, *shared, "--data-dir", str(sources.folder), "--out", str(sources.folder), *arguments]
    )
    rows = (sources.folder / f"{part}.md").read_text("utf-8").splitlines()
    numbers = [[float(n) for n in re.findall(r"\| \**(-?\d+\.\d+)", row)] for row in rows]
    return [row for row in numbers if row]


@pytest.mark.parametrize(
    ("name", "share"),
    [("mnist-wrong-40", 0.4), ("banking-flipped-30", 0.3), ("concrete-outliers", 0.1)],
)
def test_only_training_targets_are_corrupted(sources, name, share):
    torch.manual_seed(0)
    clean, data = SETTINGS[name].draw(sources), SETTINGS[name].data(sources, 0)
    changed = [(a.targets != b.targets).float().mean() for a, b in zip(clean, data, strict=True)]
    assert changed == [pytest.approx(share, abs=0.04), 0, 0]
    if SETTINGS[name].flipped:
        assert ((data.train.targets - clean.train.targets) % 4).unique().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("omniglot", [600, 80, 120]),
        ("background", [300, 40, 60]),
        ("banking", [765, 135, 300]),
        ("concrete", [360, 120, 120]),
    ],
)
def test_the_splits_share_no_row(sources, name, sizes):
    inputs = [split.inputs for split in SETTINGS[name].data(sources, 1)]
    assert list(map(len, inputs)) == sizes and len(torch.cat(inputs).unique(dim=0)) == sum(sizes)


def test_three_digit_numbers_have_a_thousand_classes(sources):
    train = SETTINGS["numbers"].data(sources, 0).train
    assert train.targets.bincount().tolist() == [20] * 1000
    assert not train.inputs[..., 14:, 14:].any()


def test_an_episode_never_shows_its_query():
    queries, support = episodes.draw_episode(torch.arange(600).view(30, 20, 1), 20, 5)
    assert (support // 20 == queries[:, None] // 20).all() and len((queries // 20).unique()) == 20
    assert not torch.isin(queries, support).any()


def test_the_nca_rule_is_the_kernel_mean_of_the_other_rows():
    train, queries = Split(torch.randn(50, 3), torch.randn(50)), torch.randn(7, 3)
    model = KNeighborsRegressor(49, weights=lambda distances: np.exp(-distances))
    left_out = model.fit(*train).predict(None)[:10]
    loss = heads.NCA(robust=False).loss(*train, 10)
    assert loss.item() == pytest.approx(((left_out - train.targets[:10].numpy()) ** 2).mean(), 1e-3)
    expected = model.set_params(n_neighbors=50).predict(queries)
    assert heads.kernel_mean(queries, train, None, 1.0).numpy() == pytest.approx(expected, abs=1e-4)


def test_every_regressor_learns_and_a_second_call_trains_nothing(sources, monkeypatch):
    tables = report(sources, "tables", "--settings", "concrete", budget=0.3)
    errors, ratios = tables[:2]
    assert len(errors) == 5 and max(errors) < 0.5  # Guessing the mean is 1 off.
    assert ratios == pytest.approx([errors[0] / error for error in errors], rel=0.02)
    monkeypatch.delattr(runs, "fit")
    assert report(sources, "tables", "--settings", "concrete", budget=0.3) == tables


def test_small_batches_train_with_the_memory_and_without(sources):
    errors = report(sources, "batches", "--settings", "concrete-batch-16", budget=0.03)[0]
    assert len(errors) == 4 and max(errors) < 0.7 and errors[0] != errors[1]


def test_every_classifier_learns_despite_wrong_labels(sources):
    errors = report(sources, "wrong", "--settings", "banking-wrong-20")[0]
    assert len(errors) == 6 and max(errors) < 10


def test_episodes_of_unseen_classes_beat_chance(sources, monkeypatch):
    monkeypatch.setattr(episodes, "EPISODES", 5)
    errors = torch.tensor(report(sources, "episodes", budget=0.02))
    assert errors.shape == (6, 4) and errors.max() < 50


@pytest.mark.parametrize(
    ("part", "module", "constant", "only", "shape"),
    [
        ("rho", rho, "CASES", rho.Case("concrete-outliers"), (2, 6)),
        ("rho", rho, "CASES", rho.Case("banking-wrong-20", raw=True), (2, 6)),
        ("robustness", robustness, "NAMES", "banking-wrong-20", (3, 3)),
    ],
)
def test_each_measurement_gives_a_table_and_a_plot(
    sources, monkeypatch, part, module, constant, only, shape
):
    monkeypatch.setattr(module, constant, (only,))
    assert torch.tensor(report(sources, part)).shape == shape
    assert (sources.folder / f"{part}.png").stat().st_size > 5000
