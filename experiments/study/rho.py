"""Fine-tune rho by gradient on a frozen encoder, from ten times too large and too small."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from ..datasets import Split
from .methods import chosen, error, tuned_runs
from .report import band, markdown, panels, save, spread
from .runs import Embedded, Run, Study
from .settings import SETTINGS


class Case(NamedTuple):
    """A setting, on the embedding that `head.loss` trained or on its raw features."""

    name: str
    raw: bool = False

    @property
    def title(self) -> str:
        setting = SETTINGS[self.name]
        return setting.title + ", raw" * self.raw + " †" * setting.held_out


CASES = (
    Case("california-outliers"),
    Case("power_plant-outliers"),
    Case("mnist-wrong-40"),
    Case("banking-wrong-40"),
    Case("mnist-100"),
    Case("banking"),
    Case("banking-10", raw=True),
    Case("mfeat_factors-wrong-40"),
    Case("adult"),
    Case("omniglot"),
)
# For each decay, the grid ends where most queries would have no mandatory row.
GRIDS = {2: np.geomspace(0.01, 1, 11).tolist(), 0: np.geomspace(0.02, 2, 11).tolist()}
STARTS = (10.0, 0.1)
# Bank rows leave themselves out, and carry the bank's wrong targets.
ROUTES = ("validation rows", "bank rows", "`head.loss`")
STEPS, BATCH_SIZE, RATE = 150, 256, 0.15


def report(study: Study) -> str:
    figure, grid = panels(math.ceil(len(CASES) / 4), 4)
    tables: dict[int, list[list[str]]] = {decay: [] for decay in GRIDS}
    for case, axes in zip(CASES, grid.flat, strict=False):
        axes.set(title=case.title, xlabel="rho_spacing", ylabel="test error", xscale="log")
        for (decay, rhos), color in zip(GRIDS.items(), ("C0", "C1"), strict=True):
            results = [
                run.remembered(f"rho-{decay}{'-raw' * case.raw}", partial(measure, case, decay))
                for run in tuned_runs(study, case.name, "loss")
            ]
            tables[decay].append([case.title, *_cells(results)])
            curves = [result["curve"] for result in results]
            band(axes, rhos, curves, label=f"decay {decay}", color=color)
            ends = np.concatenate([result["validation rows"] for result in results])
            axes.scatter(ends[:, 0].clip(rhos[0]), ends[:, 1], color=color, marker="x")
    for unused in grid.flat[len(CASES) :]:
        unused.remove()
    save(figure, study.out / "rho.png")
    header = ["grid's ρ", "its error", "ρ = 0", *ROUTES]
    return "\n\n".join(markdown([f"decay {d}", *header], rows) for d, rows in tables.items())


def _cells(results: list[dict[str, Any]]) -> list[str]:
    """Each route is shown by the start that ended with more test error, over the seeds."""
    best_rhos, best_errors = np.transpose([result["best"] for result in results])
    errors = [np.array([result["plain"] for result in results])]
    for route in ROUTES:
        by_start = np.array([result[route] for result in results])[..., 1].T
        errors.append(max(by_start, key=lambda ends: (ends / best_errors).mean()))
    excesses = [spread(100 * (ends / best_errors - 1), 1) for ends in errors]
    return [spread(best_rhos), spread(best_errors, 3 if best_errors.max() < 1 else 2), *excesses]


def measure(case: Case, decay: int, run: Run) -> dict[str, Any]:
    """Test errors: over the grid, at its best point on validation rows, at 0, and as learnt."""
    embedded = (
        Embedded(nn.Sequential(nn.Flatten()), run.data, run.num_classes)
        if case.raw
        else chosen(run)
    )
    rhos, error_at = GRIDS[decay], partial(_error, embedded, decay)
    on_validation, curve = (
        [error_at(split, rho) for rho in rhos] for split in (embedded.validation, embedded.test)
    )
    best = int(np.argmin(on_validation))
    results: dict[str, Any] = {
        "curve": curve,
        "best": [rhos[best], curve[best]],
        "plain": error_at(embedded.test, 0.0),
    }
    torch.manual_seed(run.seed)
    steps = math.ceil(run.study.budget * STEPS)
    for route in ROUTES:
        ends = [learn(embedded, decay, factor * rhos[best], route, steps) for factor in STARTS]
        results[route] = [(rho, error_at(embedded.test, rho)) for rho in ends]
    return results


def learn(embedded: Embedded, decay: int, start: float, route: str, steps: int) -> float:
    """The rho that gradient descent finds, by cross-entropy or absolute error on the output."""
    head = embedded.layer(decay=decay, rho_spacing=start, learn=["rho"]).train()
    split = embedded.validation if route == "validation rows" else embedded.train
    criterion = F.cross_entropy if embedded.num_classes else F.l1_loss
    optimiser = torch.optim.Adam(head.parameters(), RATE, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        rows = torch.randperm(len(split.targets))[:BATCH_SIZE]
        queries, targets = split.rows(rows)
        if route == "`head.loss`":
            loss = head.loss(queries, targets)
        else:
            loss = criterion(head(queries, ids=rows if route == "bank rows" else None), targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return float(head.rho)


def _error(embedded: Embedded, decay: int, split: Split, rho: float) -> float:
    """The percentage of wrong classes, or the mean absolute error."""
    head = embedded.layer(decay=decay, rho_spacing=rho)
    if embedded.num_classes:
        return error(head, split)
    return float(F.l1_loss(head(split.inputs), split.targets))
