"""Certified accuracy, and accuracy against a perturbed or a stale bank, beside k-NN."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .fitting import SNAPSHOTS
from .methods import error, tuned_runs
from .report import band, markdown, panels, save, spread
from .runs import Run, Study
from .settings import SETTINGS

NAMES = ("mnist-100", "mnist-wrong-20")
# Lengths are shares of the mean distance between bank rows, so that embeddings can be compared.
RADII = np.linspace(0, 0.5, 21).tolist()
SHIFTS = [0, 0.25, 0.5, 0.75, 1.0, 1.5]
# Each curve's x values, their meaning, and the position that the table quotes.
CURVES = {
    "certified": (RADII, "radius / mean distance", 8),
    "perturbed": (SHIFTS, "shift of each key / mean distance", 4),
    "stale": (list(SNAPSHOTS), "share of training when the bank was filled", 2),
}
# The head that trained the encoder, and the options of the layer that answers.
CONTENDERS: dict[str, tuple[str, dict[str, Any]]] = {
    "`head.loss`": ("loss", {}),
    "`head.loss`, k-NN": ("loss", {"rho": 0}),
    "linear, k-NN": ("linear", {"rho": 0}),
}


def report(study: Study) -> str:
    figure, grid = panels(len(NAMES), len(CURVES))
    rows = []
    for name, axes_row in zip(NAMES, grid, strict=True):
        for (label, (head, options)), style in zip(
            CONTENDERS.items(), ["-", "--", ":"], strict=True
        ):
            results = [
                run.remembered(f"robustness-{len(options)}", partial(measure, **options))
                for run in tuned_runs(study, name, head)
            ]
            row = [SETTINGS[name].title, label]
            for axes, (curve, (x, meaning, quoted)) in zip(axes_row, CURVES.items(), strict=True):
                seeds = [result[curve] for result in results]
                band(axes, x, seeds, label=label.replace("`", ""), linestyle=style)
                axes.set(title=f"{row[0]}: {curve}", xlabel=meaning, ylabel="accuracy, %")
                row.append(spread([seed[quoted] for seed in seeds], 1))
            rows.append(row)
    save(figure, study.out / "robustness.png")
    titles = [f"{curve} at {x[quoted]:g}" for curve, (x, _, quoted) in CURVES.items()]
    return markdown(["accuracy, %", "head", *titles], rows)


def measure(run: Run, **options: Any) -> dict[str, list[float]]:
    embedded = run.embedded()
    (keys, labels), (queries, truth) = embedded.train, embedded.test
    head = embedded.layer(**options)
    unit = F.pdist(keys[:: 1 + len(keys) // 1000]).mean()
    correct, radii = head(queries).argmax(1) == truth, head.certified_radius(queries) / unit
    torch.manual_seed(run.seed)
    directions = F.normalize(torch.randn_like(keys))

    def accuracy(bank: Tensor) -> float:
        return 100 - error(partial(head, keys=bank, targets=labels), embedded.test)

    return {
        "certified": [100 * float((correct & (radii > r)).float().mean()) for r in RADII],
        "perturbed": [accuracy(keys + shift * unit * directions) for shift in SHIFTS],
        "stale": [accuracy(run.embedded(i).train.inputs) for i in range(len(SNAPSHOTS))],
    }
