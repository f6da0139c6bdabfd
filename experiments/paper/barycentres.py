"""Figures A.4 and A.5: estimates along Wasserstein barycentres of two different digits."""

import itertools
from typing import Any

import numpy as np
import ot
import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm.auto import tqdm

from .methods import Setting, all_methods
from .mnist import digits, unit_mass
from .runs import Study

BANK, REGULARISATION = 100, 5e-4
WEIGHTS = (0, 1 / 3, 1 / 2, 2 / 3, 1)
SHOWN = (0, 4, 6, 1, 2, 3)
# The paper's median settings at N = 100.
SETTINGS: dict[str, Setting] = {
    "N-W": {"h": 0.0191},
    "BertEtAl": {"k": 4, "rho": 1.31},
    "DRCME": {"k": 1.26, "rho_ratio": 0.126, "theta": 0.0024},
}
TOLERANCE, MAX_ITERATIONS = 1e-7, 20_000


def barycentre(pair: Tensor, weight: float, iterations: int = MAX_ITERATIONS) -> Tensor:
    """The flat image that is `weight` of the way from the first of the pair to the second."""
    # A trace of mass everywhere keeps the scalings finite at this small a regularisation.
    images = unit_mass(pair + 1e-12).view(2, 28, 28).numpy()
    image, log = ot.bregman.convolutional_barycenter2d(
        images,
        REGULARISATION,
        np.array([1 - weight, weight]),
        numItermax=iterations,
        stopThr=TOLERANCE,
        log=True,
        warn=False,
    )
    result = torch.from_numpy(image).flatten()
    change = log["err"][-1] if log["err"] else torch.inf
    if not (change < TOLERANCE and abs(result.sum() - 1) < 1e-3):
        raise RuntimeError(
            f"the barycentre did not converge: change {change:.1e}, mass {result.sum():.4f}"
        )
    return result


def run(study: Study) -> None:
    images, labels = digits(study.data_dir, study.quick)
    keys, targets = unit_mass(images[:BANK]), labels[:BANK]
    partners = torch.cdist(keys, keys).where(targets[:, None] != targets, torch.inf).argmin(1)
    methods, shown = all_methods([], [], [], {}), SHOWN[:1] if study.quick else SHOWN
    paths, table = {}, {}
    for row in tqdm(shown if study.quick else range(BANK), desc="barycentres"):
        pair = [row, int(partners[row])]
        paths[row] = torch.stack([barycentre(keys[pair], weight) for weight in WEIGHTS])
        table[row] = {"digits": targets[pair].tolist()} | {
            name: methods[name].predict(paths[row], keys, targets, setting).tolist()
            for name, setting in SETTINGS.items()
        }
    figures = {
        name: _figure({row: paths[row] for row in shown}, table, baseline)
        for name, baseline in (("a4", "N-W"), ("a5", "BertEtAl"))
    }
    on_an_end = {name: _share_on_an_end(table, name) for name in SETTINGS}
    study.save("barycentres", {"share_on_an_end": on_an_end, "paths": table}, **figures)


def _share_on_an_end(table: dict[int, Any], name: str) -> float:
    """How often the estimate at an inner point of a path rounds to one of its two digits."""
    hits = [round(value) in path["digits"] for path in table.values() for value in path[name][1:-1]]
    return sum(hits) / len(hits)


def _figure(paths: dict[int, Tensor], table: dict[int, Any], baseline: str) -> Figure:
    figure = Figure(figsize=(5.5, 0.4 + 1.2 * len(paths)), layout="constrained")
    figure.suptitle(f"({baseline}, DRCME)")
    axes = figure.subplots(len(paths), len(WEIGHTS), squeeze=False).flat
    for axis, (row, step) in zip(axes, itertools.product(paths, range(len(WEIGHTS))), strict=True):
        axis.imshow(paths[row][step].view(28, 28), cmap="gray_r")
        axis.set_title(
            f"({table[row][baseline][step]:.1f}, {table[row]['DRCME'][step]:.1f})", size=10
        )
        axis.set(xticks=[], yticks=[], ylabel="" if step else f"image {row}")
    return figure
