"""Figures A.1 and A.2 and Table A.1: estimate sin(10x) where the density of x jumps."""

import torch
from torch import Tensor

from .methods import all_methods, log_spaced
from .runs import Draw, Study, compare, mean_and_error, panels

SPARSE, SPARSE_DENSITY, NOISE = (0.3, 0.7), 0.3, 0.1
QUERIES = torch.linspace(0.2, 0.4, 101, dtype=torch.float64)
AT_JUMP = (QUERIES - 0.3).abs() <= 0.02 + 1e-9
METHODS = all_methods(
    ranks=[1, 3, 5, 7, 9, 11, 13, 15, 20],
    bandwidths=log_spaced(1e-3, 1, 20),
    radii=[0, *log_spaced(10**-2.7, 1, 10)],
    grid={"k": [2, 3, 4, 5, 6, 7, 9, 11, 13, 16], "rho_ratio": log_spaced(10**-2.7, 10**-0.9, 7)},
)


def is_sparse(x: Tensor) -> Tensor:
    return (SPARSE[0] <= x) & (x <= SPARSE[1])


def sample(size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """x by inverting its piecewise linear distribution function, and y."""
    sparse_mass = SPARSE_DENSITY * (SPARSE[1] - SPARSE[0])
    mass = torch.rand(size, generator=generator, dtype=torch.float64)
    mass *= 1 - (SPARSE[1] - SPARSE[0]) + sparse_mass
    x = mass + (mass - SPARSE[0]).clamp(0, sparse_mass) * (1 / SPARSE_DENSITY - 1)
    return x, torch.sin(10 * x) + NOISE * torch.randn(size, generator=generator, dtype=x.dtype)


def draw(size: int, generator: torch.Generator) -> Draw:
    x, y = sample(size, generator)
    while not is_sparse(x).any():  # There would be no row to tune on.
        x, y = sample(size, generator)
    return Draw(METHODS, x[:, None], y, is_sparse(x), QUERIES[:, None], torch.sin(10 * QUERIES))


def run(study: Study) -> None:
    outcomes = compare(draw, (50, 100, 200), 3 if study.quick else 500, study, "synthetic")
    titles = [f"N = {size}" for size in outcomes]
    by_place, place_axes = panels(titles, "x₀", "mean absolute error")
    by_size, size_axes = panels(titles, "absolute error, x₀ in [0.28, 0.32]", "cumulative share")
    shares, table = torch.linspace(0, 0.99, 100).double(), []
    for (size, methods), place_axis, size_axis in zip(
        outcomes.items(), place_axes, size_axes, strict=True
    ):
        ours = methods["DRCME"].errors[:, AT_JUMP].mean(1)
        for name, outcome in methods.items():
            errors = outcome.errors
            place_axis.plot(QUERIES, errors.mean(0), label=name)
            size_axis.plot(errors[:, AT_JUMP].flatten().quantile(shares), shares, label=name)
            table.append(
                {
                    "size": size,
                    "method": name,
                    "error_at_jump": mean_and_error(errors[:, AT_JUMP].mean(1)),
                    "above_drcme": mean_and_error(errors[:, AT_JUMP].mean(1) - ours),
                    "median_setting": outcome.median_setting(),
                }
            )
        density = torch.where(is_sparse(QUERIES), SPARSE_DENSITY, 1.0)
        place_axis.fill_between(
            QUERIES, 0.9 * density, color="0.9", transform=place_axis.get_xaxis_transform()
        )
    place_axes[0].legend()
    size_axes[0].legend()
    study.save("synthetic", table, a1=by_place, a2=by_size)
