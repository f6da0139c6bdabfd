"""The study's settings: for each, the data, the encoder and the budget that every head gets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import nn

from ..datasets import CHOSEN_ON, CLASS_TABLES, REAL_TABLES, with_wrong_targets
from ..digits import Encoder
from . import data
from .data import Data, Sources
from .encoders import TableEncoder, projection

CLEAN_HEADS = ("linear", "nca", "swap", "loss", "peers")


@dataclass(frozen=True)
class Setting:
    title: str
    draw: Callable[[Sources], Data]
    steps: int
    kind: Literal["image", "text", "table"] = "image"
    heads: tuple[str, ...] = CLEAN_HEADS
    rates: tuple[float, ...] = (6e-3, 2e-2)
    batch_size: int = 128
    corruption: float = 0.0  # The share of wrong labels, or of outliers.
    flipped: bool = False  # A wrong label is always the next class, not a random one.
    augmented: bool = False
    width: int = 16
    held_out: bool = False  # No constant of the training rules was chosen on its data.

    def data(self, sources: Sources, seed: int) -> Data:
        """Only the training targets are ever corrupted."""
        torch.manual_seed(seed)
        drawn = self.draw(sources)
        classes, truth = count_classes(drawn), drawn.train.targets
        train = with_wrong_targets(drawn.train, self.corruption, classes)
        if self.flipped and classes:
            train = train._replace(targets=(truth + (train.targets != truth)) % classes)
        return drawn._replace(train=train)

    def encoder(self, features: int, bfloat16: bool) -> nn.Module:
        if self.kind == "image":
            return Encoder(self.width, bfloat16=bfloat16)
        return projection(features) if self.kind == "text" else TableEncoder(features)


def count_classes(drawn: Data) -> int | None:
    if drawn.train.targets.is_floating_point():
        return None
    return 1 + max(int(split.targets.max()) for split in drawn)


def _with_wrong_labels(name: str, setting: Setting) -> dict[str, Setting]:
    return {
        f"{name}-{kind}-{percent}": replace(
            setting,
            title=f"{setting.title}, {percent} % {kind}",
            corruption=percent / 100,
            flipped=kind == "flipped",
            heads=(*CLEAN_HEADS, "robust"),
        )
        for kind, percent in (("wrong", 20), ("wrong", 40), ("flipped", 30))
    }


def _table(name: str) -> Setting:
    draw, heads = partial(data.table, name=name), ("linear", "nca", "swap", "loss")
    return Setting(name, draw, 800, "table", heads, (1e-2,), 256, held_out=name not in CHOSEN_ON)


_DIGITS = Setting("MNIST", partial(data.digits, each=1000), 1200)
_QUESTIONS = Setting("banking77", data.questions, 600, "text", rates=(3e-3, 1e-2))
_CHARACTERS = Setting(
    "Omniglot, 1,623 classes", data.characters, 1200, augmented=True, held_out=True
)

CLEAN = {
    "mnist": Setting(
        "full MNIST",
        data.digits,
        4500,
        heads=("linear", "swap", "loss"),
        rates=(6e-3,),
        augmented=True,
        width=32,
    ),
    "mnist-100": Setting("MNIST, 100 labels", partial(data.digits, each=10), 400, augmented=True),
    "mnist-batch-16": replace(
        _DIGITS, title="MNIST, batches of 16", steps=1500, batch_size=16, rates=(2e-3, 6e-3)
    ),
    "numbers": Setting("1,000 classes", data.three_digit_numbers, 800),
    "banking": _QUESTIONS,
    "banking-10": replace(
        _QUESTIONS, title="banking77, 10 a class", draw=partial(data.questions, each=10), steps=300
    ),
    "omniglot": _CHARACTERS,
}
WRONG = {
    **_with_wrong_labels("mnist", _DIGITS),
    **_with_wrong_labels("banking", _QUESTIONS),
    **_with_wrong_labels("mfeat_factors", replace(_table("mfeat_factors"), steps=300)),
}
TABLES = {name: _table(name) for name in REAL_TABLES + CLASS_TABLES}
OUTLIERS = {
    f"{name}-outliers": replace(
        _table(name), title=f"{name}, outliers", corruption=0.1, heads=("robust", "loss")
    )
    for name in REAL_TABLES
}
SMALL_BATCHES = {
    f"{name}-batch-16": replace(
        _table(name),
        title=f"{name}, batches of 16",
        steps=2000,
        heads=("linear", "memory", "loss"),
        rates=(2e-3, 6e-3),
        batch_size=16,
    )
    for name in REAL_TABLES
}
BACKGROUND = replace(
    _CHARACTERS,
    title="Omniglot, background",
    draw=partial(data.characters, background=True),
    steps=800,
    heads=("linear", "nca", "swap", "loss"),
)
SETTINGS = CLEAN | WRONG | TABLES | OUTLIERS | SMALL_BATCHES | {"background": BACKGROUND}
