"""Example 3.2 and Proposition 3.1, shown on data."""

from typing import Any

import torch
from matplotlib.axes import Axes
from torch import Tensor
from tqdm.auto import tqdm

from drcme_torch import drcme, solve

from .runs import Study, mean_and_error, panels

GAMMA, NOISE = 0.1, 0.2


def _uniform(generator: torch.Generator, *shape: int) -> Tensor:
    return 2 * torch.rand(shape, generator=generator, dtype=torch.float64) - 1


def inconsistency(study: Study) -> None:
    """With gamma = 0 and a fixed rho, the estimate of an exponential's mean of 1 runs away."""
    generator, runs = torch.Generator().manual_seed(0), 5 if study.quick else 100
    sizes = [100, 1000] if study.quick else [100, 300, 1000, 3000, 10_000, 30_000]
    figure, (axis,) = panels(["Example 3.2: the true mean is 1"], "N", "estimate")
    table = []
    for size in tqdm(sizes, desc="inconsistency"):
        keys, queries = _uniform(generator, runs, size, 1), torch.zeros(runs, 1)
        targets = keys.new_empty(runs, size).exponential_(generator=generator)
        table.append(
            {
                "size": size,
                "γ = 0, ρ = 0.2": mean_and_error(drcme(queries, keys, targets, gamma=0, rho=0.2)),
                "γ = 0.2, ρ = 2 / N": mean_and_error(
                    drcme(queries, keys, targets, gamma=0.2, rho=2 / size)
                ),
            }
        )
    _plot(axis, table)
    axis.axhline(1, color="0.6", linestyle=":")
    study.save("inconsistency", table, example=figure)


def coverage(study: Study) -> None:
    """How often the worst-case risk is at least the estimate's true loss given |x| <= gamma.

    x is uniform on [-1, 1] and y = x + uniform noise, so that loss is known exactly.
    """
    generator, runs = torch.Generator().manual_seed(0), 20 if study.quick else 1000
    sizes = [100, 300] if study.quick else [100, 300, 1000, 3000]
    figure, (axis,) = panels(["Proposition 3.1"], "N", "share of runs covered")
    table = []
    for size in tqdm(sizes, desc="coverage"):
        keys = _uniform(generator, runs, size, 1)
        targets = keys[..., 0] + NOISE * _uniform(generator, runs, size)
        row: dict[str, Any] = {"size": size}
        for rho in (0, 0.003, 0.01, 0.03):
            solution = solve(
                torch.zeros(runs, 1), keys, targets, gamma=GAMMA, rho=rho, on_empty="nearest"
            )
            true_loss = (GAMMA**2 + NOISE**2) / 3 + solution.estimate**2
            row[f"ρ = {rho}"] = mean_and_error((solution.risk >= true_loss).double())
        table.append(row)
    _plot(axis, table)
    study.save("coverage", table, proposition=figure)


def _plot(axis: Axes, table: list[dict[str, Any]]) -> None:
    for name in list(table[0])[1:]:
        means, errors = ([row[name][key] for row in table] for key in ("mean", "se"))
        axis.errorbar([row["size"] for row in table], means, errors, marker=".", label=name)
    axis.set_xscale("log")
    axis.legend()
