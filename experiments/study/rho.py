"""Fine-tune rho by gradient on a frozen encoder, from ten times too large and too small."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from .methods import error, tuned_runs
from .report import band, markdown, panels, save, spread
from .runs import Run, Study
from .settings import SETTINGS

NAMES = ("digit-outliers", "cars-outliers", "wrong-40")
GRID = np.geomspace(0.02, 2, 13).tolist()
STARTS = {"from ρ × 10": 10.0, "from ρ / 10": 0.1}
STEPS, BATCH_SIZE, RATE = 300, 256, 0.1


def report(study: Study) -> str:
    figure, (axes_row,) = panels(1, len(NAMES))
    rows = []
    for name, axes in zip(NAMES, axes_row, strict=True):
        results = [run.remembered("rho", measure) for run in tuned_runs(study, name, "drcme")]
        best = [result["best"] for result in results]
        row = [SETTINGS[name].title, *(spread(column, 3) for column in zip(*best, strict=True))]
        band(axes, GRID, [result["curve"] for result in results], label="grid", color="gray")
        for start, marker in zip(STARTS, "<>", strict=True):
            rhos, errors = np.transpose([result[start] for result in results])
            excess = 100 * (errors / np.transpose(best)[1] - 1)
            row += [spread(rhos), f"{spread(excess, 1)} %"]
            axes.scatter(rhos, errors, marker=marker, label=f"learnt {start}")
        axes.set(
            title=SETTINGS[name].title, xlabel="rho_spacing", ylabel="test error", xscale="log"
        )
        rows.append(row)
    save(figure, study.out / "rho.png")
    learnt = [title for start in STARTS for title in (f"learnt {start}", "excess error")]
    return markdown(["setting", "grid's ρ", "its test error", *learnt], rows)


def measure(run: Run) -> dict[str, Any]:
    """The grid and the gradient both see the validation rows, answered from the training bank."""
    _, validation, test = run.embedded

    def errors(rho: float) -> list[float]:
        head = run.layer(rho_spacing=rho)
        return [error(head(split.inputs), split.targets) for split in (validation, test)]

    on_validation, on_test = np.transpose([errors(rho) for rho in GRID])
    best = int(on_validation.argmin())
    result = {"curve": on_test.tolist(), "best": [GRID[best], on_test[best]]}
    for start, factor in STARTS.items():
        rho = fine_tune(run, factor * GRID[best])
        result[start] = [rho, errors(rho)[1]]
    return result


def fine_tune(run: Run, start: float) -> float:
    head = run.layer(rho_spacing=start, learn=["rho"]).train()
    steps, validation = math.ceil(run.study.budget * STEPS), run.embedded.validation
    optimiser = torch.optim.Adam(head.parameters(), RATE, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    torch.manual_seed(run.seed)
    for _ in range(steps):
        queries, targets = validation.rows(torch.randperm(len(validation.targets))[:BATCH_SIZE])
        answers = head(queries)
        # For classes, the expected share of wrong answers.
        loss = (
            F.nll_loss(answers.exp(), targets) if answers.ndim > 1 else F.l1_loss(answers, targets)
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return float(head.rho)
