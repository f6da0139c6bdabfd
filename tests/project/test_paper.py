"""The paper's experiments at their quick setting, and its baselines against plain formulas."""

import json

import numpy as np
import oracle
import pytest
import torch

from experiments.paper import barycentres, mnist, synthetic
from experiments.paper.__main__ import main
from experiments.paper.methods import all_methods


def plain_estimate(name, distances, targets, setting):
    if name in ("N-W", "N-E"):
        squares = (distances / setting["h"]) ** 2
        weights = np.exp(-squares / 2) if name == "N-W" else np.maximum(1 - squares, 0)
        return np.average(targets, weights=weights if weights.any() else None)
    if name == "DRCME":
        return oracle.scalar_minimiser(oracle.local_problem(distances, targets, **setting))
    near = targets[np.argsort(distances)[: setting["k"]]]
    ones = np.ones(len(near))
    return oracle.scalar_minimiser((near, setting["rho"] * ones, ones, ones))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("k-NN", [{"k": k, "rho": 0} for k in (1, 4)]),
        ("N-W", [{"h": h} for h in (0.01, 0.2)]),
        ("N-E", [{"h": h} for h in (0.01, 0.2)]),
        ("BertEtAl", [{"k": k, "rho": rho} for k in (1, 4) for rho in (0, 0.3)]),
        ("DRCME", [{"k": k, "rho_ratio": 0.2} for k in (1.5, 4)]),
    ],
)
def test_each_method_is_tuned_and_answers_by_its_formula(name, settings):
    method = all_methods([1, 4], [0.01, 0.2], [0, 0.3], {"k": [1.5, 4], "rho_ratio": [0.2]})[name]
    x, y = synthetic.sample(20, torch.Generator().manual_seed(0))
    distances, targets = (x[:, None] - x).abs().numpy(), y.numpy()

    def left_out(row, setting):
        return plain_estimate(
            name, np.delete(distances[row], row), np.delete(targets, row), setting
        )

    errors = [sum((left_out(row, s) - targets[row]) ** 2 for row in range(20)) for s in settings]
    best = method.tune(x[:, None], y, torch.arange(20))
    assert settings[int(np.argmin(np.round(errors, 5)))].items() <= best.items()
    for setting in settings:
        estimate = method.predict(x[:1, None], x[1:, None], y[1:], setting)
        assert estimate.item() == pytest.approx(left_out(0, setting), abs=1e-6)


def test_the_synthetic_density_jumps():
    x, _ = synthetic.sample(100_000, torch.Generator().manual_seed(0))
    shares = torch.histc(x, 10, 0, 1) / len(x)
    assert (0.72 * 10 * shares).tolist() == pytest.approx([1] * 3 + [0.3] * 4 + [1] * 3, abs=0.03)


def test_the_quick_setting_writes_every_table_and_figure(tmp_path):
    main(["--quick", "--out", str(tmp_path)])
    tables = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert len(tables) == 5 and len(list(tmp_path.glob("*.png"))) == 7
    assert all(10 < row["accuracy"]["mean"] < 70 for row in tables["mnist"])
    assert all(row["error_at_jump"]["mean"] < 0.5 for row in tables["synthetic"])
    assert tables["inconsistency"][-1]["γ = 0, ρ = 0.2"]["mean"] > 2
    assert tables["coverage"][-1]["ρ = 0.03"]["mean"] > tables["coverage"][-1]["ρ = 0"]["mean"]


def test_missing_data_says_how_to_get_it(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--only", "mnist", "--data-dir", str(tmp_path)])
    assert "python -m experiments.digits" in capsys.readouterr().err


def test_a_barycentre_is_finite_and_checked_for_convergence(tmp_path):
    pair = mnist.unit_mass(mnist.digits(tmp_path, True)[0][:2])
    assert barycentres.barycentre(pair, 0.5).sum().item() == pytest.approx(1, abs=1e-3)
    with pytest.raises(RuntimeError, match="did not converge"):
        barycentres.barycentre(pair, 0.5, iterations=5)
