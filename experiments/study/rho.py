"""Fine-tune rho by gradient on a frozen encoder, from ten times too large and too small."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from .methods import error, tuned_runs
from .report import band, markdown, panels, save, spread
from .runs import Run, Study
from .settings import SETTINGS, Split

NAMES = ("digit-outliers", "cars-outliers", "wrong-40")
GRID = np.geomspace(0.02, 2, 13).tolist()
STARTS = {"from ρ × 10": 10.0, "from ρ / 10": 0.1}
# Bank rows leave themselves out, and carry the bank's wrong targets.
QUERIES = ("bank rows", "validation rows")
STEPS, BATCH_SIZE, RATE = 200, 256, 0.1


def report(study: Study) -> str:
    figure, grid = panels(len(QUERIES), len(NAMES))
    rows = []
    for name, column in zip(NAMES, grid.T, strict=True):
        runs = tuned_runs(study, name, "drcme")
        searched = [run.remembered("rho grid", search_grid) for run in runs]
        best_rhos, best_errors = np.transpose([result["best"] for result in searched])
        for queries, axes in zip(QUERIES, column, strict=True):
            row = [SETTINGS[name].title, spread(best_rhos), queries]
            band(axes, GRID, [result["curve"] for result in searched], label="grid", color="gray")
            for (start, factor), marker in zip(STARTS.items(), "<>", strict=True):
                learnt = [
                    run.remembered(
                        f"rho {queries} {factor:g}", partial(learn, queries, factor * rho)
                    )
                    for run, rho in zip(runs, best_rhos, strict=True)
                ]
                rhos, errors = np.transpose(learnt)
                row += [spread(rhos), f"{spread(100 * (errors / best_errors - 1), 1)} %"]
                axes.scatter(rhos, errors, marker=marker, label=f"learnt {start}")
            axes.set(xlabel="rho_spacing", ylabel="test error", xscale="log")
            axes.set_title(f"{row[0]}: {queries}", fontsize=10)
            rows.append(row)
    save(figure, study.out / "rho.png")
    titles = [title for start in STARTS for title in (f"learnt {start}", "excess error")]
    return markdown(["setting", "grid's ρ", "learnt on", *titles], rows)


def search_grid(run: Run) -> dict[str, Any]:
    """The test error over the grid, and the point of it that is best on validation rows."""
    on_validation, on_test = (
        [_error(run, rho, split) for rho in GRID] for split in run.embedded[1:]
    )
    best = int(np.argmin(on_validation))
    return {"curve": on_test, "best": [GRID[best], on_test[best]]}


def learn(queries: str, start: float, run: Run) -> tuple[float, float]:
    """The rho that gradient descent finds, and its test error."""
    head = run.layer(rho_spacing=float(start), learn=["rho"]).train()
    own_rows = queries == "bank rows"
    split = run.embedded.train if own_rows else run.embedded.validation
    loss = F.l1_loss if run.setting.num_classes is None else F.cross_entropy
    steps = math.ceil(run.study.budget * STEPS)
    optimiser = torch.optim.Adam(head.parameters(), RATE, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    torch.manual_seed(run.seed)
    for _ in range(steps):
        rows = torch.randperm(len(split.targets))[:BATCH_SIZE]
        answers = head(split.inputs[rows], ids=rows if own_rows else None)
        optimiser.zero_grad()
        loss(answers, split.targets[rows]).backward()
        optimiser.step()
        schedule.step()
    return float(head.rho), _error(run, float(head.rho), run.embedded.test)


def _error(run: Run, rho: float, split: Split) -> float:
    return error(run.layer(rho_spacing=rho)(split.inputs), split.targets)
