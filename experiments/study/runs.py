"""Trained encoders, kept on disk so that the study resumes where it stopped."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drcme_torch import DRCMELayer

from ..digits import EMBEDDING_SIZE, Source, hold_out, load_digits
from .fitting import Model, fit
from .heads import build_head
from .settings import SETTINGS, Data, Split


@dataclass
class Study:
    """What all runs share. `budget` scales every setting's steps, for a quick look."""

    source: Source
    data_dir: Path
    out: Path
    seeds: int
    budget: float
    bfloat16: bool

    @cached_property
    def digits(self) -> Data:
        train, test = (load_digits(self.source, self.data_dir, t) for t in (True, False))
        return Data(*(Split(*part) for part in (*hold_out(train), test)))

    def seeds_of(self, name: str) -> range:
        return range(min(self.seeds, SETTINGS[name].seeds))


class Run:
    """One setting, head, learning rate and seed. It trains when its results are first needed."""

    def __init__(self, study: Study, name: str, head: str, rate: float, seed: int) -> None:
        self.study, self.setting = study, SETTINGS[name]
        self.head, self.rate, self.seed = head, rate, seed
        self.steps = math.ceil(study.budget * self.setting.steps)
        precision = "bfloat16" if study.bfloat16 else "float32"
        self.folder = study.out / f"{study.source}-{precision}" / f"{name}-{self.steps}"
        self.stem = f"{head}-{rate:g}-{seed}"

    @cached_property
    def data(self) -> Data:
        return self.setting.data(self.study.digits, self.seed)

    @cached_property
    def model(self) -> Model:
        train = self.data.train
        torch.manual_seed(self.seed)
        encoder = self.setting.encoder(train.inputs, self.study.bfloat16)
        head = build_head(self.head, self.setting, train.targets)
        model = Model(encoder, head, self.setting.augmented, self.rate)
        path = self.folder / f"{self.stem}.pt"
        if not path.exists():
            fitted = fit(model, train, self.steps, self.seed)
            _write(path, lambda file: torch.save(fitted, file))
            print(f"{self.setting.title}: {self.stem} took {fitted['seconds']:.0f} s", flush=True)
        saved = torch.load(path)
        model.snapshots = saved["snapshots"]
        head.load_state_dict(saved["head"])
        return model.eval().requires_grad_(False)

    def embed(self, inputs: Tensor, snapshot: int = -1) -> Tensor:
        self.model.encoder.load_state_dict(self.model.snapshots[snapshot])
        return torch.cat([self.model.encoder(batch) for batch in inputs.split(256)])

    @cached_property
    def embedded(self) -> Data:
        return Data(*(Split(self.embed(inputs), targets) for inputs, targets in self.data))

    def layer(self, **options: Any) -> DRCMELayer:
        """An exact head whose bank holds the training rows, wrong targets and all."""
        head = DRCMELayer(EMBEDDING_SIZE, num_classes=self.setting.num_classes, **options)
        keys, targets = self.embedded.train
        head.bank.add(keys, targets, ids=torch.arange(len(keys)))
        return head.eval()

    def remembered(self, name: str, measure: Callable[["Run"], Any]) -> Any:
        """The result of `measure`, computed once and kept as JSON."""
        path = self.folder / f"{self.stem}.{name}.json"
        if not path.exists():
            result = json.dumps(measure(self))
            _write(path, lambda file: file.write_text(result))
        return json.loads(path.read_text())


def _write(path: Path, save: Callable[[Path], Any]) -> None:
    """An interrupted write must not pass for a finished one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    save(partial)
    partial.replace(path)
