"""Intervals on the tables, beside conformalised k-NN and gradient boosting."""

import math
from pathlib import Path

import numpy as np
import torch
from lightgbm import LGBMRegressor
from torch import Tensor

from ..datasets import CHOSEN_ON, REAL_TABLES, Split, load_table
from ..frozen.methods import filled, validated_nearest
from ..frozen.tasks import Task
from ..study.report import markdown, spread

COVERAGES = (0.8, 0.9, 0.95)
METHODS = ("held out", "leave-one-out", "k-NN", "boosting")


def conformal_limit(scores: Tensor, coverage: float) -> Tensor:
    return scores.kthvalue(math.ceil((len(scores) + 1) * coverage)).values


def intervals_of(train: Split, held_out: Split, queries: Tensor) -> dict[str, Tensor]:
    """Each method's (coverages, Q, 2) intervals."""
    head, ends = filled(train, None), {}
    head.tune(progress=False)
    for name, rows in (("held out", held_out), ("leave-one-out", ())):
        head.calibrate(*rows)
        ends[name] = torch.stack([head.predict_interval(queries, c) for c in COVERAGES])

    both = torch.cat([held_out.inputs, queries])

    def conformalised(lower: Tensor, upper: Tensor, coverage: float) -> Tensor:
        count, truth = len(held_out.targets), held_out.targets
        limit = conformal_limit((lower[:count] - truth).maximum(truth - upper[:count]), coverage)
        return torch.stack([lower - limit, upper + limit], 1)[count:]

    inputs, targets = map(np.asarray, train)

    def boosted(level: float) -> Tensor:
        model = LGBMRegressor(
            objective="quantile", alpha=level, n_estimators=200, n_jobs=1, verbose=-1
        )
        return torch.tensor(model.fit(inputs, targets).predict(both.numpy()))

    nearest = validated_nearest(Task("", train, Split(both, both[:, 0]), None, False, False))
    ends["k-NN"] = torch.stack([conformalised(nearest, nearest, c) for c in COVERAGES])
    pairs = [(boosted((1 - c) / 2), boosted((1 + c) / 2), c) for c in COVERAGES]
    ends["boosting"] = torch.stack([conformalised(*pair) for pair in pairs])
    return ends


def report(folder: Path, seeds: int) -> str:
    rows, ratios = [], {}
    for name in REAL_TABLES:
        covered, widths = np.zeros((2, seeds, len(METHODS), len(COVERAGES)))
        for seed in range(seeds):
            train, held_out, test = load_table(folder, name, seed, (0.6, 0.2))
            ends = intervals_of(train, held_out, test.inputs)
            lower, upper = torch.stack([ends[method] for method in METHODS]).unbind(-1)
            inside = (lower <= test.targets) & (test.targets <= upper)
            covered[seed], widths[seed] = 100 * inside.double().mean(2), (upper - lower).mean(2)
        ratios[name] = (widths / widths[:, 2:3]).mean(2)[:, [0, 1, 3]]
        means = [" / ".join(f"{value:.1f}" for value in covered[:, m].mean(0)) for m in range(2)]
        rows.append([name, *means, *(spread(column) for column in ratios[name].T)])
    groups = {"all": REAL_TABLES, "held-out tables": set(REAL_TABLES) - set(CHOSEN_ON)}
    for group, names in groups.items():
        means = [f"{value:.3f}" for value in np.mean([ratios[name] for name in names], (0, 1))]
        rows.append([f"**{group}**", "", "", *means])
    header = [f"{what}, {m}" for what in ("coverage %", "width") for m in METHODS[:2]]
    return markdown(["table", *header, "width, boosting"], rows)
