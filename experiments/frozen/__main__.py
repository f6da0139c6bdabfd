"""python -m experiments.frozen FOLDER"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from tqdm.auto import tqdm

from ..datasets import INTENTS, load_banking77, of_each_class
from ..study.report import markdown, spread
from .methods import METHODS, filled
from .tasks import Task, tasks

# For each task's name and each method: a row for each seed, of the error and a second score.
Scores = dict[str, dict[str, list[tuple[float, float]]]]
RATIOS = [("untuned", "5-NN"), ("untuned, ρ = 0", "5-NN"), ("decay 0", "5-NN")]
RATIOS += [(method, "best k-NN") for method in ("tuned", "tuned, ρ = 0", "linear")]
NEW_CLASSES = 20


def scores_of(output: Tensor, task: Task) -> tuple[float, float]:
    """The error in percent and the log loss, or the root-mean-square and the absolute error."""
    truth = task.test.targets
    if task.num_classes is None:
        return float((output - truth).square().mean().sqrt()), float((output - truth).abs().mean())
    own = output.gather(1, truth[:, None]).clamp_min(1e-6)
    return 100 * float((output.argmax(1) != truth).float().mean()), -float(own.log().mean())


def by_task(scores: Scores, names: Sequence[str], which: int, title: str) -> str:
    rows = []
    for name in names:
        columns = [[seed[which] for seed in scores[name][method]] for method in METHODS]
        decimals = 1 if columns[0][0] > 1.5 and which == 0 else 3
        rows.append([name, *(spread(column, decimals) if column else "" for column in columns)])
    return markdown([title, *METHODS], rows)


def ratios(
    scores: Scores, names: Sequence[str], pairs: Sequence[tuple[str, str]], which: int
) -> list[str]:
    """For each pair of methods, the geometric mean and the largest ratio of their mean scores."""
    cells = []
    for pair in pairs:
        own, peer = (np.array([np.mean(scores[n][m], 0)[which] for n in names]) for m in pair)
        cells.append(f"{np.exp(np.log(own / peer).mean()):.3f} ({(own / peer).max():.2f})")
    return cells


def summary(scores: Scores, known: dict[str, Task]) -> str:
    groups: dict[str, Callable[[Task], bool]] = {
        "all": lambda task: True,
        "chosen on": lambda task: not task.held_out,
        "held out": lambda task: task.held_out,
        "clean": lambda task: not task.corrupted,
        "wrong targets": lambda task: task.corrupted,
    }
    names = {
        group: [n for n, task in known.items() if holds(task)] for group, holds in groups.items()
    }
    header = ["error", *(f"{own} / {peer}" for own, peer in RATIOS)]
    errors = markdown(
        header, [[f"{g} ({len(n)})", *ratios(scores, n, RATIOS, 0)] for g, n in names.items()]
    )

    pairs = [
        (m, "best k-NN")
        for m in ("untuned", "decay 0", "tuned", "tuned, ρ = 0", "tuned on MAE", "k-NN median")
    ]
    rows = []
    for group in list(groups)[:3]:
        real = [n for n in names[group] if known[n].corrupted and known[n].num_classes is None]
        rows.append([f"{group} ({len(real)})", *ratios(scores, real, pairs, 1)])
    header = ["absolute error with outliers", *(f"{own} / {peer}" for own, peer in pairs)]
    return errors + "\n\n" + markdown(header, rows)


def new_class(folder: Path, seeds: int) -> str:
    """One intent at a time has three rows, and the others all of theirs."""
    train, test, _ = load_banking77(folder)
    results = defaultdict(list)
    for seed in range(seeds):
        torch.manual_seed(seed)
        drawn = defaultdict(list)
        for intent in torch.randperm(INTENTS)[:NEW_CLASSES]:
            rows = of_each_class(train, torch.where(torch.arange(INTENTS) == intent, 3, 10**6))
            for balanced in (False, True):
                right = (
                    filled(rows, INTENTS, balanced=balanced)(test.inputs).argmax(1) == test.targets
                )
                is_new = test.targets == intent
                drawn[balanced].append(
                    [100 * right[rows].double().mean() for rows in (is_new, ~is_new)]
                )
        for balanced, values in drawn.items():
            results[balanced].append(np.mean(values, 0))
    table = [[str(b), *(spread(c, 1) for c in np.transpose(r))] for b, r in results.items()]
    return markdown(
        ["`balanced`", "recall of the new intent, %", "accuracy on the others, %"], table
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="The head on frozen features, beside its peers.")
    parser.add_argument("folder", type=Path, help="holds tables/ and banking77/")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args(arguments)
    scores: Scores = defaultdict(lambda: defaultdict(list))
    known = {}
    for seed in range(options.seeds):
        for task in tqdm(tasks(options.folder, seed), f"seed {seed}", leave=False):
            known[task.name] = task
            for name, method in METHODS.items():
                if (output := method(task)) is not None:
                    scores[task.name][name].append(scores_of(output, task))
    intents = [name for name, task in known.items() if task.num_classes == INTENTS]
    outliers = [name for name, task in known.items() if task.corrupted and not task.num_classes]
    print(
        summary(scores, known),
        by_task(scores, list(known), 0, "error % or RMSE"),
        by_task(scores, intents, 1, "log loss"),
        by_task(scores, outliers, 1, "absolute error"),
        new_class(options.folder, options.seeds),
        sep="\n\n",
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    main()
