"""python -m experiments.study [table | rho | robustness | confidence | new-class ...]"""

import argparse
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from ..digits import add_data_options
from . import confidence, new_class, rho, robustness, table
from .runs import Study
from .settings import COMPARED


def main(arguments: Sequence[str] | None = None) -> None:
    parts: dict[str, Callable[[Study], str]] = {
        "table": lambda study: table.report(study, options.settings),
        "rho": rho.report,
        "robustness": robustness.report,
        "confidence": confidence.report,
        "new-class": new_class.report,
    }
    parser = argparse.ArgumentParser(description="Compare the head with linear and kernel heads.")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; by default all")
    add("--settings", nargs="+", choices=COMPARED, default=list(COMPARED), help="the table's rows")
    add("--seeds", type=int, default=5, help="the most seeds a setting gets")
    add("--budget", type=float, default=1.0, help="a factor on every run's steps")
    add("--out", type=Path, default=Path("runs/study"), help="for runs, tables and plots")
    add_data_options(parser, default="mnist")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in parts]:
        parser.error(f"unknown part {unknown[0]!r}: choose from {', '.join(parts)}")
    if options.seeds < 1 or options.budget <= 0:
        parser.error("--seeds and --budget must be positive")

    study = Study(
        options.data, options.data_dir, options.out, options.seeds, options.budget, options.bfloat16
    )
    for part in options.parts or parts:
        text = parts[part](study)
        (study.out / f"{part}.md").write_text(text + "\n", encoding="utf-8")
        print(f"\n{text}\n")


if __name__ == "__main__":
    # Lightning would greet each of several hundred runs.
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    try:
        main()
    except FileNotFoundError as error:
        raise SystemExit(str(error)) from None
