"""Train one encoder through one head, with Lightning."""

import copy
import math
import time
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from ..digits import augment, one_cycle_adamw
from .settings import Split

BATCH_SIZE = 128
# The shares of the budget after which a copy of the encoder is kept, to make stale banks from.
SNAPSHOTS = (0.1, 0.25, 0.5, 0.75, 0.9, 1.0)


class Model(LightningModule):
    def __init__(self, encoder: nn.Module, head: Any, augmented: bool, rate: float) -> None:
        super().__init__()
        self.encoder, self.head, self.augmented, self.rate = encoder, head, augmented, rate
        self.snapshots: list[dict[str, Tensor]] = []

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, targets, ids = batch
        embeddings = self.encoder(augment(inputs) if self.augmented else inputs)
        return self.head.loss(embeddings, targets, ids)

    def on_train_batch_end(self, *_: Any) -> None:
        for share in SNAPSHOTS:
            if self.global_step == math.ceil(share * self.trainer.max_steps):
                self.snapshots.append(copy.deepcopy(self.encoder.state_dict()))

    def configure_optimizers(self) -> Any:
        return one_cycle_adamw(self, self.rate, self.trainer.max_steps)


def fit(model: Model, train: Split, steps: int, seed: int) -> dict[str, Any]:
    """The encoder's snapshots, the head's weights and the processor time."""
    count = len(train.targets)
    size, generator = min(BATCH_SIZE, count), torch.Generator().manual_seed(seed)
    batches: list[Tensor] = []
    while len(batches) < steps:
        batches += torch.randperm(count, generator=generator).split(size)[: count // size]
    trainer = Trainer(accelerator="cpu", max_steps=steps, barebones=True)
    rows = TensorDataset(*train, torch.arange(count))
    torch.manual_seed(seed)  # Every head sees the same augmented images.
    start = time.process_time()
    trainer.fit(model, DataLoader(rows, batch_size=None, sampler=batches))
    seconds = time.process_time() - start
    return {"snapshots": model.snapshots, "head": model.head.state_dict(), "seconds": seconds}
