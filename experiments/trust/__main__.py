"""python -m experiments.trust FOLDER [--only intervals sets novelty audit pictures]"""

import argparse
import warnings
from collections.abc import Sequence
from pathlib import Path

from sklearn.exceptions import ConvergenceWarning

from . import intents, intervals, pictures

REPORTS = {
    "intervals": intervals.report,
    "sets": intents.sets,
    "novelty": intents.novelty,
    "audit": intents.audit,
}


def main(arguments: Sequence[str] | None = None) -> None:
    parts = [*REPORTS, "pictures"]
    parser = argparse.ArgumentParser(description="Measure intervals, sets, novelty and audits.")
    parser.add_argument("folder", type=Path, help="holds tables/ and banking77/")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/trust"), help="for the pictures")
    options = parser.parse_args(arguments)
    for name in REPORTS:
        if name in options.only:
            print(REPORTS[name](options.folder, options.seeds), end="\n\n", flush=True)
    if "pictures" in options.only:
        out = options.out
        out.mkdir(parents=True, exist_ok=True)
        pictures.draw_intervals(options.folder, out / "intervals.png")
        pictures.draw_intents(options.folder, out / "decisions.png", out / "audit.png")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    main()
