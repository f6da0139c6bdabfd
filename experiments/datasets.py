"""The public tables and banking77, read from a folder that the user names.

`docs/frozen.md` says where each set comes from and how the folder is laid out.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

REAL_TABLES = (
    "california",
    "cpu_act",
    "wine_white",
    "concrete",
    "protein",
    "power_plant",
    "kin8nm",
    "abalone",
)
CLASS_TABLES = ("satimage", "spambase", "adult", "mfeat_factors")
# The library's constants were chosen on these tables, and never on the others.
CHOSEN_ON = ("california", "cpu_act", "wine_white", "concrete", "satimage", "spambase")
INTENTS = 77


class Split(NamedTuple):
    inputs: Tensor
    targets: Tensor

    def rows(self, index: Tensor | slice) -> Split:
        return Split(self.inputs[index], self.targets[index])


def load_table(folder: Path, name: str, seed: int, shares: tuple[float, ...]) -> list[Split]:
    """A table without its repeated rows, split at random into these shares and the rest.

    Text columns become one-hot. The first split alone gives the medians that fill missing cells,
    and the means and deviations that standardise the numbers and real targets.
    """
    frame = pd.read_csv(folder / "tables" / f"{name}.csv.gz").drop_duplicates()
    frame = frame.sample(frac=1, random_state=seed)
    edges = (np.cumsum(shares) * len(frame)).astype(int).tolist()

    def standardised(columns: pd.DataFrame) -> pd.DataFrame:
        columns = columns.fillna(columns.iloc[: edges[0]].median())
        known = columns.iloc[: edges[0]]
        return (columns - known.mean()) / known.std().replace(0, 1)

    features, last = frame.iloc[:, :-1], frame.iloc[:, -1:]
    numbers = standardised(features.select_dtypes("number"))
    inputs = pd.get_dummies(pd.concat([numbers, features.select_dtypes(exclude="number")], axis=1))
    if name in CLASS_TABLES:
        targets = torch.tensor(pd.factorize(last.iloc[:, 0], sort=True)[0])
    else:
        targets = torch.tensor(standardised(last).to_numpy("float32")[:, 0])
    columns = torch.tensor(inputs.to_numpy("float32")).contiguous(), targets
    return list(map(Split, *(column.tensor_split(edges) for column in columns), strict=True))


def load_banking77(folder: Path) -> tuple[Split, Split, Tensor]:
    """The embeddings of the training and test questions, and of off-topic ones."""
    with np.load(folder / "banking77" / "minilm.npz") as arrays:
        train, test = (
            Split(torch.tensor(arrays[part]).float(), torch.tensor(arrays[f"{part}_labels"]).long())
            for part in ("train", "test")
        )
        return train, test, torch.tensor(arrays["off_topic"]).float()


def of_each_class(split: Split, counts: int | Tensor) -> Split:
    """Up to this many random rows of each class, drawn with torch's random state."""
    split = split.rows(torch.randperm(len(split.targets)))
    seen = torch.nn.functional.one_hot(split.targets).cumsum(0)
    return split.rows((seen <= counts).gather(1, split.targets[:, None])[:, 0])


def with_wrong_targets(split: Split, share: float, num_classes: int | None) -> Split:
    """That share of the rows gets another class, or a target moved by 2 to 5 deviations."""
    targets = split.targets
    corrupted = torch.rand(len(targets)) < share
    if num_classes is None:
        shifts = (2 + 3 * torch.rand_like(targets)) * torch.randn_like(targets).sign()
        wrong = targets + shifts * targets.std()
    else:
        wrong = (targets + torch.randint_like(targets, 1, num_classes)) % num_classes
    return Split(split.inputs, wrong.where(corrupted, targets))
