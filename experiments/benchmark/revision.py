"""Check that a change moved neither answers nor speed.

    git worktree add ../before <commit>
    python -m experiments.benchmark.revision ../before

Each checkout runs in processes of its own, in turns, since both define the same operator.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from drcme_torch import DRCMELayer

from .timing import as_call, side_by_side

# With rho given, these mean the same in every release.
FLAT: dict[str, dict[str, Any]] = {
    "scalar": {"rho_spacing": 0.25},
    "classes": {"rho_spacing": 0.25, "num_classes": 10},
    "quantiles, cosine": {"k": 20, "rho": 0.01, "quantile": [0.1, 0.9], "distance": "cosine"},
    "ten outputs": {"rho_ratio": 0.02, "out_features": 10},
}
DEFAULTS: dict[str, dict[str, Any]] = {"default scalar": {}, "default classes": {"num_classes": 10}}
SIZES = ((1000, 1), (1000, 256), (60_000, 256))
TURNS = 3


def measure(path: Path) -> None:
    """Save the answers, gradients and times of whichever package is imported."""
    results = {}
    for name, options in (FLAT | DEFAULTS).items():
        for rows, count in SIZES:
            torch.manual_seed(0)
            keys, queries = torch.randn(rows + count, 64).split([rows, count])
            shape = (rows, 10) if "out_features" in options else (rows,)
            head = DRCMELayer(64, **options).eval()
            head.bank.add(
                keys, torch.randint(10, shape) if "num_classes" in options else torch.randn(shape)
            )
            times = side_by_side(*(as_call(head, queries, b) for b in (False, True)), seconds=0.04)
            answers = list(head.solve(queries)[:9])
            soft = head.train()(queries.requires_grad_())
            answers += [soft, *torch.autograd.grad(soft.exp().square().sum(), queries)]
            results[f"{name}; {count} on {rows:,}"] = times, answers if name in FLAT else []
    torch.save(results, path)


def measured(checkout: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "results.pt"
        # The package is imported first, from the checkout; this script then comes from here.
        script = (
            f"import sys, drcme_torch; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); "
            f"from {__spec__.name} import measure; measure({str(path)!r})"
        )
        subprocess.run([sys.executable, "-c", script], check=True, cwd=checkout)
        return torch.load(path)


def _agree(new: torch.Tensor, old: torch.Tensor) -> bool:
    """To float32 rounding, on the scale of the largest entry."""
    return new.shape == old.shape and bool(
        (new - old).abs().max() <= 1e-6 * old.abs().max() + 1e-12
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare this checkout with an earlier one.")
    parser.add_argument("before", type=Path, help="the folder of the earlier checkout")
    checkouts = parser.parse_args().before, Path(__file__).parents[2]
    before, after = zip(
        *([measured(path) for path in checkouts] for _ in range(TURNS)), strict=True
    )
    print("| call | forward, ms | change | with backward, ms | change | answers |")
    print("| --- " * 6 + "|")
    moved = False
    for name, (_, expected) in before[0].items():
        cells = []
        for column in range(2):
            old, new = (
                statistics.median(r[name][0][column] for r in runs) for runs in (before, after)
            )
            cells += [f"{new:.2f}", f"{new / old - 1:+.0%}"]
        pairs = zip(after[0][name][1], expected, strict=True)
        same = all(_agree(*pair) for pair in pairs)
        moved |= not same
        verdict = ("same" if expected else "") if same else "**moved**"
        print("|", " | ".join([name, *cells, verdict]), "|")
    sys.exit(moved)


if __name__ == "__main__":
    main()
