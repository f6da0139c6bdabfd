"""Repeat a seeded run over several processes, and summarise and save what the runs found."""

import json
import math
import multiprocessing
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm.auto import tqdm

from .methods import Method, Setting


@dataclass(frozen=True)
class Study:
    """What every experiment is told."""

    out: Path
    data_dir: Path
    quick: bool
    workers: int

    def save(self, name: str, table: Any, **figures: Figure) -> None:
        self.out.mkdir(parents=True, exist_ok=True)
        (self.out / f"{name}.json").write_text(json.dumps(table, indent=1))
        for suffix, figure in figures.items():
            figure.savefig(self.out / f"{name}-{suffix}.png", dpi=90)
        print(f"Wrote {self.out / name}.json and {len(figures)} figure(s) beside it")


class Outcome(NamedTuple):
    """One method over all runs."""

    estimates: Tensor  # (runs, queries)
    truth: Tensor
    settings: Sequence[Setting]

    @property
    def errors(self) -> Tensor:
        return (self.estimates - self.truth).abs()

    def median_setting(self) -> Setting:
        return {key: statistics.median(s[key] for s in self.settings) for key in self.settings[0]}


class Draw(NamedTuple):
    """One run's data and methods."""

    methods: dict[str, Method]
    keys: Tensor
    targets: Tensor
    scored: Tensor
    queries: Tensor
    truth: Tensor


def compare(
    draw: Callable[[int, torch.Generator], Draw],
    sizes: Sequence[int],
    runs: int,
    study: Study,
    name: str,
) -> dict[int, dict[str, Outcome]]:
    """Tune and test every method on `runs` draws of each size."""
    jobs = [(size, run) for run in range(runs) for size in sizes]
    progress = partial(tqdm, desc=name, total=len(jobs))
    if study.workers == 1:
        results = list(progress(map(partial(_run, draw), jobs)))
    else:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(study.workers, context, torch.set_num_threads, (1,)) as pool:
            results = list(progress(pool.map(partial(_run, draw), jobs, chunksize=len(sizes))))
    return {
        size: {
            method: _outcome(
                *zip(*(run[method] for run in results[index :: len(sizes)]), strict=True)
            )
            for method in results[0]
        }
        for index, size in enumerate(sizes)
    }


def _outcome(estimates: Any, truth: Any, settings: Any) -> Outcome:
    estimates, truth = torch.tensor([estimates, truth], dtype=torch.float64)
    return Outcome(estimates, truth, settings)


def _run(draw: Callable[[int, torch.Generator], Draw], job: tuple[int, int]) -> dict[str, Any]:
    size, run = job
    data, result = draw(size, torch.Generator().manual_seed(100_000 * size + run)), {}
    for name, method in data.methods.items():
        setting = method.tune(data.keys, data.targets, data.scored)
        estimates = method.predict(data.queries, data.keys, data.targets, setting)
        result[name] = estimates.tolist(), data.truth.tolist(), setting
    return result


def mean_and_error(values: Tensor) -> dict[str, float]:
    """The mean over runs, and its standard error."""
    return {"mean": values.mean().item(), "se": values.std().item() / math.sqrt(len(values))}


def panels(titles: Sequence[str], x_label: str, y_label: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(3.8 * len(titles), 3.3), layout="constrained")
    axes = figure.subplots(1, len(titles), squeeze=False)[0]
    for axis, title in zip(axes, titles, strict=True):
        axis.set(title=title, xlabel=x_label)
    axes[0].set_ylabel(y_label)
    return figure, axes
