"""The studies of frozen features and of trust, in miniature on made-up files."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import GridSearchCV, LeaveOneOut
from sklearn.neighbors import KNeighborsRegressor

from experiments import datasets
from experiments.frozen import __main__ as frozen
from experiments.frozen import methods, tasks
from experiments.trust import __main__ as trust
from experiments.trust import intents, intervals

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for part in ("tables", "banking77"):
        (folder / part).mkdir()
    for name in ("california", "protein", "adult"):
        table = pd.DataFrame(rng.normal(5, 3, (400, 2))).assign(kind=rng.choice(["a", "b"], 400))
        noisy = table[0] + rng.normal(size=400)
        table["target"] = np.where(noisy > 5, "yes", "no") if name == "adult" else noisy
        table.iloc[::50, 1] = np.nan
        pd.concat([table, table[:30]]).to_csv(folder / "tables" / f"{name}.csv.gz", index=False)
    centres, arrays = rng.normal(size=(77, 12)), {"off_topic": rng.normal(0, 4, (50, 12))}
    for part, count in (("train", 770), ("test", 385)):
        labels = arrays[f"{part}_labels"] = np.arange(count) % 77
        arrays[part] = centres[labels] + 0.6 * rng.normal(size=(count, 12))
        pd.DataFrame({"text": labels.astype(str)}).radd("question ").to_csv(
            folder / "banking77" / f"{part}.csv"
        )
    np.savez(folder / "banking77" / "minilm.npz", names=np.arange(77).astype(str), **arrays)
    return folder


@pytest.fixture(autouse=True)
def three_tables(monkeypatch):
    monkeypatch.setattr(tasks, "CLASS_TABLES", ("adult",))
    for module in (tasks, intervals):
        monkeypatch.setattr(module, "REAL_TABLES", ("california", "protein"))


def numbers(text, row):
    line = next(line for line in text.splitlines() if line.startswith(f"| {row}"))
    return [float(number) for number in re.findall(r"(?<=[|/] )\d+\.\d+", line)]


def test_a_table_loses_its_repeats_and_is_scaled_by_its_training_rows_alone(folder):
    train, validation, test = splits = datasets.load_table(folder, "california", 0, (0.6, 0.2))
    assert len(torch.cat([split.inputs for split in splits]).unique(dim=0)) == 400
    assert train.inputs.shape == (240, 4) and test.inputs.isfinite().all()
    assert train.targets.mean().abs() < 1e-6 < validation.targets.mean().abs()


def test_the_best_k_is_that_of_scikit_learns_leave_one_out(folder, monkeypatch):
    train = datasets.load_table(folder, "protein", 0, (0.1,))[0]
    monkeypatch.setattr(methods, "NEIGHBOUR_COUNTS", (1, 3, 10))
    grid = {"n_neighbors": [1, 3, 10], "weights": ["distance", "uniform"]}
    search = GridSearchCV(
        KNeighborsRegressor(), grid, scoring="neg_mean_squared_error", cv=LeaveOneOut()
    )
    assert methods.best_neighbours(train, None) == tuple(
        search.fit(*map(np.asarray, train)).best_params_.values()
    )


def test_the_calibration_error_of_known_cases():
    sure, labels = torch.tensor([[0.75, 0.25]] * 4), torch.tensor([0, 0, 0, 1])
    assert [intents.calibration_error(sure, y) for y in (labels, 0 * labels)] == [0, 25]


def test_every_method_beats_guessing_on_frozen_features(folder, capsys):
    frozen.main([str(folder), "--seeds", "1"])
    text = capsys.readouterr().out
    assert len(numbers(text, "protein |")) == 10 and max(numbers(text, "protein |")) < 0.6
    assert max(numbers(text, "banking77, all rows")) < 50 and numbers(text, "True") > numbers(
        text, "False"
    )


def test_the_study_of_trust_gives_its_tables_and_pictures(folder, capsys, tmp_path):
    trust.main([str(folder), "--seeds", "1", "--out", str(tmp_path)])
    text = capsys.readouterr().out
    assert numbers(text, "protein")[:3] == pytest.approx([80, 90, 95], abs=12)
    assert numbers(text, "all rows, held out")[2] > 88 and numbers(text, "off topic")[0] > 0.95
    assert numbers(text, "`audit`")[0] > 0.7 and len(list(tmp_path.glob("*.png"))) == 3
