"""banking77 in five settings, and twelve tables, clean and with wrong targets."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from ..datasets import (
    CHOSEN_ON,
    CLASS_TABLES,
    INTENTS,
    REAL_TABLES,
    Split,
    load_banking77,
    load_table,
    of_each_class,
    with_wrong_targets,
)

OUTLIERS = 0.1


class Task(NamedTuple):
    name: str
    train: Split
    test: Split
    num_classes: int | None
    held_out: bool  # No constant of the library was chosen on it.
    corrupted: bool


def tasks(folder: Path, seed: int) -> Iterator[Task]:
    """Only training targets are ever corrupted."""
    train, test, _ = load_banking77(folder)
    torch.manual_seed(seed)
    uneven = torch.tensor([5, 100])[torch.randperm(INTENTS) % 2]
    for name, rows in {
        "5 a class": of_each_class(train, 5),
        "10 a class": of_each_class(train, 10),
        "5 or 100 a class": of_each_class(train, uneven),
        "30 % wrong": with_wrong_targets(train, 0.3, INTENTS),
        "all rows": train,
    }.items():
        yield Task(f"banking77, {name}", rows, test, INTENTS, False, "wrong" in name)
    for name in REAL_TABLES + CLASS_TABLES:
        train, _, test = load_table(folder, name, seed, (0.6, 0.2))
        classes = int(train.targets.max()) + 1 if name in CLASS_TABLES else None
        torch.manual_seed(seed)
        wrong = with_wrong_targets(train, OUTLIERS, classes)
        yield Task(name, train, test, classes, name not in CHOSEN_ON, False)
        yield Task(f"{name}, 10 % wrong", wrong, test, classes, name not in CHOSEN_ON, True)
