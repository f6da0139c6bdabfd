"""Markdown tables and plots of measurements over seeds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def spread(values: Sequence[float], decimals: int = 2) -> str:
    """The mean and the standard deviation over seeds."""
    mean = f"{np.mean(values):.{decimals}f}"
    return f"{mean} ± {np.std(values, ddof=1):.{decimals}f}" if len(values) > 1 else mean


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def panels(rows: int, columns: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(3.6 * columns, 2.9 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def band(axes: Axes, x: Sequence[float], curves: Any, **style: Any) -> None:
    """The mean of the seeds' curves, shaded from the least to the greatest."""
    (line,) = axes.plot(x, np.mean(curves, 0), **style)
    axes.fill_between(x, np.min(curves, 0), np.max(curves, 0), color=line.get_color(), alpha=0.15)


def save(figure: Figure, path: Path) -> None:
    figure.axes[0].legend(fontsize=8)
    figure.savefig(path, dpi=80)
