"""Omniglot's few-shot episodes, on alphabets that the encoder never saw."""

import torch
from torch import Tensor
from torch.nn import functional as F

from drcme_torch import drcme

from .methods import tuned_runs
from .report import markdown, spread
from .runs import Run, Study

EPISODES = 500
TASKS = ((5, 1), (5, 5), (20, 1), (20, 5))  # Classes, and examples of each.
ROWS = {
    "`head.loss`": ("loss", "bank"),
    "swap": ("swap", "bank"),
    "NCA, class means": ("nca", "means"),
    "linear, class means": ("linear", "means"),
    "linear, class means by cosine": ("linear", "cosine"),
    "linear, bank": ("linear", "bank"),
}


def report(study: Study) -> str:
    rows = []
    for title, (head, answer) in ROWS.items():
        runs = tuned_runs(study, "background", head)
        seeds = [run.remembered("episodes", measure)[answer] for run in runs]
        rows.append([title, *map(spread, zip(*seeds, strict=True))])
    return markdown(["", *(f"{ways}-way, {shots}-shot" for ways, shots in TASKS)], rows)


def measure(run: Run) -> dict[str, list[float]]:
    """Each answer's error on each task. Every head meets the same episodes."""
    characters, _, evaluation = run.study.sources.omniglot
    points, labels = run.embedded().encoded(characters.rows(evaluation))
    by_class = points[labels.argsort(stable=True)].unflatten(0, (len(labels.unique()), -1))
    torch.manual_seed(run.seed)
    errors: dict[str, list[float]] = {}
    for ways, shots in TASKS:
        episodes = [_answers(*draw_episode(by_class, ways, shots)) for _ in range(EPISODES)]
        for answer in episodes[0]:
            wrong = torch.stack([episode[answer] for episode in episodes]) != torch.arange(ways)
            errors.setdefault(answer, []).append(100 * float(wrong.float().mean()))
    return errors


def draw_episode(by_class: Tensor, ways: int, shots: int) -> tuple[Tensor, Tensor]:
    """From (classes, drawings, D): (ways, D) queries, and (ways, shots, D) other drawings."""
    classes = torch.randperm(len(by_class))[:ways, None]
    drawn = by_class[classes, torch.rand(ways, by_class.shape[1]).argsort()[:, : shots + 1]]
    return drawn[:, 0], drawn[:, 1:]


def _answers(queries: Tensor, support: Tensor) -> dict[str, Tensor]:
    ways, shots, _ = support.shape
    labels = torch.arange(ways).repeat_interleave(shots)
    directions = F.normalize(F.normalize(support, dim=2).mean(1))
    return {
        "bank": drcme(queries, support.flatten(0, 1), labels, num_classes=ways).argmax(1),
        "means": torch.cdist(queries, support.mean(1)).argmin(1),
        "cosine": (queries @ directions.T).argmax(1),
    }
