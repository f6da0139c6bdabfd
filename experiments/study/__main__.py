"""python -m experiments.study [PART ...]: compare the head with other heads."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from ..digits import add_data_options
from . import episodes, rho, robustness, table
from .data import Sources
from .runs import Study
from .settings import SETTINGS

OTHER_PARTS: dict[str, Callable[[Study], str]] = {
    "episodes": episodes.report,
    "rho": rho.report,
    "robustness": robustness.report,
}


def main(arguments: Sequence[str] | None = None) -> None:
    names = [*table.GROUPS, *OTHER_PARTS]
    parser = argparse.ArgumentParser(description="Compare the head with other heads.")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(names)}; by default all")
    add("--settings", nargs="+", choices=SETTINGS, help="only these rows of the first five parts")
    add("--seeds", type=int, default=3)
    add("--budget", type=float, default=1.0, help="a factor on every run's steps")
    add("--out", type=Path, default=Path("runs/study"), help="for runs, tables and plots")
    add_data_options(parser, default="mnist")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in names]:
        parser.error(f"unknown part {unknown[0]!r}: choose from {', '.join(names)}")
    if options.seeds < 1 or options.budget <= 0:
        parser.error("--seeds and --budget must be positive")

    sources = Sources(options.data_dir, options.data)
    study = Study(sources, options.out, options.seeds, options.budget, options.bfloat16)
    parts = {group: partial(table.report, group, names=options.settings) for group in table.GROUPS}
    options.out.mkdir(parents=True, exist_ok=True)
    for part in options.parts or names:
        text = (parts | OTHER_PARTS)[part](study)
        (study.out / f"{part}.md").write_text(text + "\n", encoding="utf-8")
        print(f"\n{text}\n", flush=True)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # Every head's softmax makes them, and they are very slow.
    try:
        main()
    except FileNotFoundError as error:
        raise SystemExit(str(error)) from None
