"""A digit that the encoder never saw, taught by `bank.add` alone."""

import torch

from .methods import error, tuned_runs
from .report import markdown, spread
from .runs import Run, Study

ADDED = (10, 30, 100, 1000)
ENCODERS = {"DRCME": "drcme", "linear, CE": "linear"}


def report(study: Study) -> str:
    rows = []
    for label, head in ENCODERS.items():
        runs = tuned_runs(study, "nine-digits", head)
        results = [run.remembered("new-class", measure) for run in runs]
        for group in ("new digit", "other digits"):
            columns = zip(*(result[group] for result in results), strict=True)
            rows.append([label, group, *(spread(column, 1) for column in columns)])
    return markdown(
        ["encoder trained through", "accuracy, %", *(f"{n} added" for n in ADDED)], rows
    )


def measure(run: Run) -> dict[str, list[float]]:
    pool, test = run.study.digits.train, run.embedded.test
    (digit,) = set(pool.targets.tolist()) - set(run.data.train.targets.tolist())
    examples, is_new = pool.rows(pool.targets == digit), test.targets == digit
    accuracies: dict[str, list[float]] = {"new digit": [], "other digits": []}
    for count in ADDED:
        head, (images, labels) = run.layer(), examples.rows(slice(count))
        head.bank.add(run.embed(images), labels, ids=len(head.bank) + torch.arange(len(labels)))
        answers = head(test.inputs)
        for group, rows in zip(accuracies.values(), (is_new, ~is_new), strict=True):
            group.append(100 - error(answers[rows], test.targets[rows]))
    return accuracies
