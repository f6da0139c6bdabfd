"""The study's settings: for each, the data, the encoder and the budget that every head gets."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from mlxtend.data import autompg_data
from torch import Tensor, nn
from torch.nn import functional as F

from ..digits import EMBEDDING_SIZE, NUM_DIGITS, Encoder


class Split(NamedTuple):
    inputs: Tensor
    targets: Tensor

    def rows(self, index: Tensor | slice) -> "Split":
        return Split(self.inputs[index], self.targets[index])


class Data(NamedTuple):
    """Only the training targets are ever corrupted."""

    train: Split
    validation: Split
    test: Split


@dataclass(frozen=True)
class Setting:
    title: str
    draw: Callable[[Data], Data]  # From all the digits, with torch's random state seeded.
    steps: int
    num_classes: int | None = NUM_DIGITS
    corruption: float = 0.0  # The share of wrong labels, or of outliers.
    augmented: bool = True
    width: int = 16
    seeds: int = 5
    rates: tuple[float, ...] = (2e-3, 6e-3, 2e-2)

    def data(self, digits: Data, seed: int) -> Data:
        torch.manual_seed(seed)
        data = self.draw(digits)
        if self.num_classes is None:
            data = Data(*(Split(inputs, targets.float()) for inputs, targets in data))
        inputs, targets = data.train
        corrupted = torch.rand(len(targets)) < self.corruption
        return data._replace(train=Split(inputs, self._wrong(targets).where(corrupted, targets)))

    def encoder(self, inputs: Tensor, bfloat16: bool) -> nn.Module:
        if inputs.ndim > 2:
            return Encoder(self.width, bfloat16=bfloat16)
        return nn.Sequential(
            nn.Linear(inputs.shape[1], 64),
            nn.ReLU(),
            nn.Linear(64, 64),
            nn.ReLU(),
            nn.Linear(64, EMBEDDING_SIZE),
        )

    def _wrong(self, targets: Tensor) -> Tensor:
        """Another class at random, or the target moved by 2 to 5 standard deviations."""
        if self.num_classes is not None:
            return (targets + torch.randint_like(targets, 1, self.num_classes)) % self.num_classes
        shifts = (2 + 3 * torch.rand_like(targets)) * torch.randn_like(targets).sign()
        return targets + shifts * targets.std()


def balanced(digits: Data, count: int) -> Data:
    """`count` training images, as many of each digit."""
    order = torch.randperm(len(digits.train.targets))
    labels = digits.train.targets[order]
    rows = [order[labels == digit][: count // NUM_DIGITS] for digit in range(NUM_DIGITS)]
    return digits._replace(train=digits.train.rows(torch.cat(rows)))


def three_digit_numbers(digits: Data) -> Data:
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

    return Data(*map(compose, digits, (20, 3, 5)))


def auto_mpg(_: Data) -> Data:
    """Fuel use of 392 cars (Auto MPG, from the UCI repository). The 80 test cars never change."""
    table, mileage = autompg_data()
    cars = Split(torch.tensor(table[:, :7].astype("float32")), torch.tensor(mileage))
    order = torch.randperm(len(mileage), generator=torch.Generator().manual_seed(0))
    train, validation = order[torch.randperm(312)].split([234, 78])
    known = cars.inputs[train]
    cars = cars._replace(inputs=(cars.inputs - known.mean(0)) / known.std(0))
    return Data(cars.rows(train), cars.rows(validation), cars.rows(order[312:]))


def without_one_digit(digits: Data) -> Data:
    """10,000 images, less those of one digit chosen at random."""
    data = balanced(digits, 10_000)
    return data._replace(train=data.train.rows(data.train.targets != torch.randint(NUM_DIGITS, ())))


def _images(count: int) -> Callable[[Data], Data]:
    return functools.partial(balanced, count=count)


_WRONG = Setting("", _images(10_000), 3000)
_PLAIN = replace(_WRONG, steps=1200, augmented=False)
_DIGIT = Setting("digit as a number", _images(10_000), 2000, None)
_CARS = Setting("Auto MPG", auto_mpg, 200, None, augmented=False)

COMPARED = {
    "full": Setting("full MNIST", lambda digits: digits, 12_000, width=32, seeds=3, rates=(6e-3,)),
    "wrong-20": replace(_WRONG, title="20 % wrong labels", corruption=0.2),
    "wrong-40": replace(_WRONG, title="40 % wrong labels", corruption=0.4),
    "wrong-20-plain": replace(_PLAIN, title="20 % wrong, no augmentation", corruption=0.2),
    "wrong-40-plain": replace(_PLAIN, title="40 % wrong, no augmentation", corruption=0.4),
    "labels-100": Setting("100 labels", _images(100), 500),
    "labels-500": Setting("500 labels", _images(500), 1000),
    "many-classes": Setting("1,000 classes", three_digit_numbers, 1200, 1000, augmented=False),
    "digit": _DIGIT,
    "digit-outliers": replace(_DIGIT, title="digit, 10 % outliers", corruption=0.1),
    "cars": _CARS,
    "cars-outliers": replace(_CARS, title="Auto MPG, 10 % outliers", corruption=0.1),
}
SETTINGS = COMPARED | {
    "nine-digits": Setting("one digit left out", without_one_digit, 1200, rates=(6e-3,))
}
