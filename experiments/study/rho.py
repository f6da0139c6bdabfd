"""Fine-tune rho by gradient on a frozen encoder, from ten times too large and too small."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..datasets import Split
from .methods import chosen, error, tuned_runs
from .report import band, markdown, panels, save, spread
from .runs import Embedded, Run, Study
from .settings import SETTINGS

NAMES = ("california-outliers", "power_plant-outliers", "mnist-wrong-40", "banking-wrong-40")
GRID = np.geomspace(0.01, 1, 11).tolist()
STARTS = {"from ρ × 10": 10.0, "from ρ / 10": 0.1}
# Bank rows leave themselves out, and carry the bank's wrong targets.
QUERIES = ("bank", "validation")
STEPS, BATCH_SIZE, RATE = 200, 256, 0.1


def smooth_error(output: Tensor, labels: Tensor) -> Tensor:
    return 1 + F.nll_loss((8 * output).softmax(1), labels)


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "absolute error": F.l1_loss,
    "smooth error": smooth_error,
    "cross-entropy": F.cross_entropy,
}


def report(study: Study) -> str:
    figure, grid = panels(1, len(NAMES))
    rows = []
    for name, axes in zip(NAMES, grid[0], strict=True):
        runs, title = tuned_runs(study, name, "loss"), SETTINGS[name].title
        losses = list(LOSSES)[1:] if runs[0].num_classes else list(LOSSES)[:1]
        results = [run.remembered("rho", partial(measure, losses)) for run in runs]
        best_rhos, best_errors = np.transpose([result["best"] for result in results])
        band(axes, GRID, [result["curve"] for result in results], label="grid", color="gray")
        axes.set(title=title, xlabel="rho_spacing", ylabel="test error", xscale="log")
        plain = _excess([result["plain"] for result in results], best_errors)
        for loss in losses:
            for queries in QUERIES:
                row = [title, spread(best_rhos), plain, f"{loss}, {queries} rows"]
                for start, marker in zip(STARTS, "<>", strict=True):
                    rhos, errors = np.transpose([r[loss][queries][start] for r in results])
                    row += [spread(rhos), _excess(errors, best_errors)]
                    if loss == losses[0]:
                        axes.scatter(rhos, errors, marker=marker, label=f"{queries} rows, {start}")
                rows.append(row)
    save(figure, study.out / "rho.png")
    titles = [title for start in STARTS for title in (start, "excess")]
    return markdown(["", "grid's ρ", "excess at ρ = 0", "learnt by", *titles], rows)


def measure(losses: list[str], run: Run) -> dict[str, Any]:
    """Test errors: over the grid, at its best point on validation rows, at 0, and as learnt."""
    embedded = chosen(run)
    on_validation, curve = (
        [_error(embedded, rho, split) for rho in GRID]
        for split in (embedded.validation, embedded.test)
    )
    best = int(np.argmin(on_validation))
    results: dict[str, Any] = {
        "curve": curve,
        "best": [GRID[best], curve[best]],
        "plain": _error(embedded, 0.0, embedded.test),
    }
    torch.manual_seed(run.seed)
    steps = math.ceil(run.study.budget * STEPS)
    for loss in losses:
        results[loss] = {
            queries: {
                start: learn(embedded, factor * GRID[best], queries == "bank", loss, steps)
                for start, factor in STARTS.items()
            }
            for queries in QUERIES
        }
    return results


def learn(
    embedded: Embedded, start: float, own_rows: bool, loss: str, steps: int
) -> tuple[float, float]:
    """The rho that gradient descent finds, and its test error."""
    head = embedded.layer(decay=2, rho_spacing=start, learn=["rho"]).train()
    split = embedded.train if own_rows else embedded.validation
    optimiser = torch.optim.Adam(head.parameters(), RATE, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        rows = torch.randperm(len(split.targets))[:BATCH_SIZE]
        answers = head(split.inputs[rows], ids=rows if own_rows else None)
        optimiser.zero_grad()
        LOSSES[loss](answers, split.targets[rows]).backward()
        optimiser.step()
        schedule.step()
    return float(head.rho), _error(embedded, float(head.rho), embedded.test)


def _error(embedded: Embedded, rho: float, split: Split) -> float:
    """The percentage of wrong classes, or the mean absolute error."""
    head = embedded.layer(decay=2, rho_spacing=rho)
    if embedded.num_classes:
        return error(head, split)
    return float(F.l1_loss(head(split.inputs), split.targets))


def _excess(errors: Any, best: Any) -> str:
    return f"{spread(100 * (np.array(errors) / best - 1), 1)} %"
