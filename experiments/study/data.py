"""The study's data, each set as training, validation and test rows.

Random draws use torch's random state, which the caller seeds.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from ..datasets import Split, load_banking77, load_table, of_each_class
from ..digits import Source, hold_out, load_digits

VALIDATION_DRAWERS, TEST_DRAWERS = 2, 3


class Data(NamedTuple):
    train: Split
    validation: Split
    test: Split


@dataclass
class Sources:
    """The sets in the user's folder, each read once."""

    folder: Path
    mnist: Source

    @cached_property
    def digits(self) -> Data:
        train, test = (load_digits(self.mnist, self.folder, train) for train in (True, False))
        return Data(*(Split(*part) for part in (*hold_out(train), test)))

    @cached_property
    def omniglot(self) -> tuple[Split, torch.Tensor, torch.Tensor]:
        """The characters, who drew each, and whether its alphabet is for evaluation."""
        with np.load(self.folder / "omniglot" / "omniglot28.npz") as arrays:
            x, y, drawer, evaluation = (
                torch.tensor(arrays[name]) for name in ("x", "y", "drawer", "evaluation")
            )
        return Split(x[:, None] / x.max(), y.long()), drawer.long(), evaluation


def digits(sources: Sources, each: int | None = None) -> Data:
    """MNIST, or that many training images of each digit."""
    data = sources.digits
    return data if each is None else data._replace(train=of_each_class(data.train, each))


def three_digit_numbers(sources: Sources) -> Data:
    """1,000 classes: three half-size digits in three corners of an image."""

    def compose(split: Split, per_class: int) -> Split:
        numbers = torch.arange(1000).repeat(per_class)
        small, canvas = F.avg_pool2d(split.inputs, 2), torch.zeros(len(numbers), 1, 28, 28)
        by_digit, counts = split.targets.argsort(stable=True), split.targets.bincount()
        starts = counts.cumsum(0) - counts
        for place, (top, left) in enumerate([(14, 0), (0, 14), (0, 0)]):
            digit = numbers // 10**place % 10
            chosen = by_digit[starts[digit] + (torch.rand(len(digit)) * counts[digit]).long()]
            canvas[..., top : top + 14, left : left + 14] = small[chosen]
        return Split(canvas, numbers)

    return Data(*map(compose, sources.digits, (20, 3, 5), strict=True))


def characters(sources: Sources, background: bool = False) -> Data:
    """Omniglot, or its background alphabets alone, split by the person who drew."""
    split, drawers, evaluation = sources.omniglot
    if background:
        split, drawers = split.rows(~evaluation), drawers[~evaluation]
    split = split._replace(targets=split.targets.unique(return_inverse=True)[1])
    people = drawers.unique()
    groups = people[torch.randperm(len(people))].tensor_split(
        [-VALIDATION_DRAWERS - TEST_DRAWERS, -TEST_DRAWERS]
    )
    return Data(*(split.rows(torch.isin(drawers, group)) for group in groups))


def questions(sources: Sources, each: int | None = None) -> Data:
    """banking77, with 15 % of its training questions held out for validation."""
    known, test, _ = load_banking77(sources.folder)
    count = len(known.targets)
    validation, train = map(known.rows, torch.randperm(count).tensor_split([count * 15 // 100]))
    return Data(train if each is None else of_each_class(train, each), validation, test)


def table(sources: Sources, name: str) -> Data:
    """A table, with each feature replaced by the normal quantile of its rank in training."""
    splits = load_table(sources.folder, name, torch.initial_seed(), (0.6, 0.2))
    known = splits[0].inputs.T.contiguous().sort().values

    def normal(split: Split) -> Split:
        columns = split.inputs.T.contiguous()
        ranks = sum(torch.searchsorted(known, columns, right=side) for side in (False, True))
        levels = (ranks + 1) / (2 * known.shape[1] + 2)
        return split._replace(inputs=torch.special.ndtri(levels).T.contiguous())

    return Data(*map(normal, splits))
