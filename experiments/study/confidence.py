"""Error against coverage when doubtful queries are set aside, and calibration."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .methods import tuned_runs
from .report import band, markdown, panels, save, spread
from .runs import Run, Study
from .settings import SETTINGS

NAMES = ("full", "labels-500", "wrong-20")
COVERAGES = np.linspace(0.7, 1, 31).tolist()
QUOTED_COVERAGE = 25
BINS = 10
# Each measure of confidence, and the head that offers it.
SIGNALS = {"DRCME, certified radius": "drcme", "DRCME, risk": "drcme", "linear, softmax": "linear"}


def report(study: Study) -> str:
    figure, grid = panels(2, len(NAMES))
    rows = []
    for name, (top, bottom) in zip(NAMES, grid.T, strict=True):
        title = SETTINGS[name].title
        results = {
            head: [run.remembered("confidence", measure) for run in tuned_runs(study, name, head)]
            for head in ("drcme", "linear")
        }
        row = [title]
        for signal, head in SIGNALS.items():
            curves = [result[signal] for result in results[head]]
            band(top, COVERAGES, curves, label=signal)
            row.append(spread([curve[QUOTED_COVERAGE] for curve in curves]))
        top.set(title=title, xlabel="coverage", ylabel="error on the rest, %")

        bottom.plot([0, 1], [0, 1], color="gray", linewidth=0.5)
        for head, label, colour in (("drcme", "DRCME", "C0"), ("linear", "linear", "C2")):
            bins = np.array([result["bins"] for result in results[head]])
            counts, confidences, hits = bins.sum(0)[:, bins.sum(0)[0] >= 20]
            bottom.plot(confidences / counts, hits / counts, "o-", color=colour, label=label)
            row.append(spread(100 * abs(bins[:, 1] - bins[:, 2]).sum(1) / bins[:, 0].sum(1)))
        bottom.set(xlabel="probability of the answer", ylabel="accuracy")
        rows.append(row)
    grid[1, 0].legend(fontsize=8)
    save(figure, study.out / "confidence.png")
    errors = [f"error by {signal}" for signal in SIGNALS]
    header = f"%, at coverage {COVERAGES[QUOTED_COVERAGE]:g}"
    return markdown([header, *errors, "ECE, DRCME", "ECE, linear"], rows)


def measure(run: Run) -> dict[str, list]:
    queries, truth = run.embedded.test
    if run.head == "drcme":
        head = run.layer()
        solution = head.solve(queries)
        logits, signals = solution.estimate, [head.certified_radius(queries), -solution.risk]
    else:
        logits = run.model.head(queries).double()
        signals = [logits.log_softmax(1).amax(1)]
    confidence, answers = logits.double().softmax(1).max(1)
    correct = (answers == truth).double()
    names = [signal for signal, owner in SIGNALS.items() if owner == run.head]
    curves = {name: errors_kept(s, correct) for name, s in zip(names, signals, strict=True)}
    membership = F.one_hot((confidence * BINS).long().clamp_max(BINS - 1), BINS).double()
    sums = torch.stack([torch.ones_like(correct), confidence, correct]) @ membership
    return curves | {"bins": sums.tolist()}


def errors_kept(signal: Tensor, correct: Tensor) -> list[float]:
    """The error, in %, of the most confident queries. Tied queries share their errors evenly."""
    _, groups, sizes = (-signal).unique(return_inverse=True, return_counts=True)
    errors = (groups.bincount(1 - correct) / sizes).repeat_interleave(sizes)
    return [100 * float(errors[: round(share * len(errors))].mean()) for share in COVERAGES]
