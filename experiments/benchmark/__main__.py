"""Print the speed goals beside their measurements, or other tables of times, as Markdown."""

import argparse
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch

from . import goals, gpu, sweeps

GOALS: dict[str, Callable[[], Iterable[goals.Row]]] = {
    "small": goals.on_a_small_bank,
    "episodes": goals.on_episodes,
    "cvxpylayers": goals.against_cvxpylayers,
    "cdist": goals.against_cdist,
    "faiss": goals.against_faiss,
    "sklearn": goals.against_grid_search,
    "linear": goals.against_linear,
    "memory": goals.memory,
    "start-up": goals.start_up,
}
OTHERS: dict[str, Callable[[], Iterable[goals.Row]]] = {
    "sizes": sweeps.sizes,
    "features": sweeps.features,
    "options": sweeps.options,
    "inputs": sweeps.inputs,
    "tables": sweeps.tables,
    "calls": sweeps.calls,
    "losses": sweeps.losses,
    "growth": sweeps.growth,
    "cuda": gpu.against_cdist,
    "cuda-features": partial(sweeps.features, "cuda"),
    "cuda-options": partial(sweeps.options, "cuda"),
    "cuda-inputs": partial(sweeps.inputs, "cuda"),
    "cuda-tables": partial(sweeps.tables, "cuda"),
    "cuda-calls": partial(sweeps.calls, "cuda"),
    "cuda-training": gpu.against_linear,
}


def print_table(rows: Iterable[goals.Row]) -> None:
    for number, row in enumerate(rows):
        print("| " + " | ".join(row) + " |", flush=True)
        if number == 0:
            print("| --- " * len(row) + "|")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*GOALS, *OTHERS], default=[])
    parser.add_argument(
        "--data", type=Path, help="a folder with banking77/, to time real embeddings"
    )
    options = parser.parse_args()
    names = options.only or ([] if options.data else list(GOALS))
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    measured = [GOALS[name]() for name in names if name in GOALS]
    measured += [goals.on_real_embeddings(options.data)] if options.data else []
    if measured:
        print_table(itertools.chain([goals.HEADER], *measured))
    for name in names:
        if name in OTHERS:
            print_table(OTHERS[name]())


if __name__ == "__main__":
    main()
