"""Trained encoders and their scores, kept on disk so that the study resumes where it stopped."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from drcme_torch import DRCMELayer

from ..datasets import Split
from .data import Data, Sources
from .fitting import fit
from .heads import build_head
from .settings import SETTINGS, count_classes


@dataclass
class Study:
    """What all runs share. `budget` scales every setting's steps, for a quick look."""

    sources: Sources
    out: Path
    seeds: int
    budget: float
    bfloat16: bool
    _latest: dict[tuple[str, int], Data] = field(default_factory=dict)

    def data(self, name: str, seed: int) -> Data:
        if (name, seed) not in self._latest:
            self._latest = {key: data for key, data in self._latest.items() if key[0] == name}
            self._latest[name, seed] = SETTINGS[name].data(self.sources, seed)
        return self._latest[name, seed]

    def path(self, kind: str, name: str, file: str) -> Path:
        precision = "bfloat16" if self.bfloat16 else "float32"
        return self.out / kind / f"{self.sources.mnist}-{precision}-{self.budget:g}" / name / file

    def remembered(self, name: str, file: str, measure: Callable[[], Any]) -> Any:
        """The result of `measure`, computed once and kept as JSON."""
        path = self.path("scores", name, f"{file}.json")
        if not path.exists():
            result = json.dumps(measure())
            _write(path, lambda partial: partial.write_text(result))
        return json.loads(path.read_text())


class Run:
    """One setting, head, learning rate and seed. It trains when its results are first needed."""

    def __init__(self, study: Study, name: str, head: str, rate: float, seed: int) -> None:
        self.study, self.name, self.setting = study, name, SETTINGS[name]
        self.head, self.rate, self.seed = head, rate, seed
        self.stem = f"{head}-{rate:g}-{seed}"

    @property
    def data(self) -> Data:
        return self.study.data(self.name, self.seed)

    @cached_property
    def num_classes(self) -> int | None:
        return count_classes(self.data)

    def model(self, snapshot: int = -1) -> nn.Sequential:
        """The encoder and the head as they were at that snapshot, in `eval()`."""
        model = self._untrained()
        model.load_state_dict(self._snapshots[snapshot])
        return model.eval().requires_grad_(False)

    def embedded(self, snapshot: int = -1) -> Embedded:
        return Embedded(self.model(snapshot), self.data, self.num_classes)

    def remembered(self, label: str, measure: Callable[[Run], Any]) -> Any:
        return self.study.remembered(self.name, f"{self.stem}.{label}", lambda: measure(self))

    def _untrained(self) -> nn.Sequential:
        inputs = self.data.train.inputs
        torch.manual_seed(self.seed)
        encoder = self.setting.encoder(inputs.shape[1], self.study.bfloat16)
        width = encoder.eval()(inputs[:1]).shape[1]
        head = build_head(self.head, width, self.num_classes, self.setting.corruption > 0)
        return nn.Sequential(encoder, head).train()

    @cached_property
    def _snapshots(self) -> list[dict[str, Tensor]]:
        path = self.study.path("encoders", self.name, f"{self.stem}.pt")
        if not path.exists():
            model, start = self._untrained(), time.process_time()
            arguments = self.data.train, self.setting, self.study.budget, self.rate, self.seed
            snapshots = fit(model, *arguments)
            _write(path, lambda partial: torch.save(snapshots, partial))
            seconds = time.process_time() - start
            print(f"{self.setting.title}: {self.stem} took {seconds:.0f} s", flush=True)
        return torch.load(path)


@dataclass
class Embedded:
    """A run's data through its encoder, each part when it is first needed."""

    model: nn.Sequential
    data: Data
    num_classes: int | None

    def encoded(self, split: Split) -> Split:
        batches = [self.model[0](batch) for batch in split.inputs.split(256)]
        return split._replace(inputs=torch.cat(batches))

    @cached_property
    def train(self) -> Split:
        return self.encoded(self.data.train)

    @cached_property
    def validation(self) -> Split:
        """As many rows as `tune` scores by default."""
        order = torch.randperm(len(self.data.validation.targets), generator=torch.Generator())
        return self.encoded(self.data.validation.rows(order[:2048]))

    @cached_property
    def test(self) -> Split:
        return self.encoded(self.data.test)

    def layer(self, **options: Any) -> DRCMELayer:
        """An exact head whose bank holds the training rows, wrong targets and all."""
        keys, targets = self.train
        head = DRCMELayer(keys.shape[1], num_classes=self.num_classes, **options)
        head.bank.add(keys, targets, ids=torch.arange(len(keys)))
        return head.eval()


def _write(path: Path, save: Callable[[Path], Any]) -> None:
    """An interrupted write must not pass for a finished one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    save(partial)
    partial.replace(path)
