"""Train one encoder through one head."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from ..datasets import Split
from ..digits import augment, one_cycle_adamw
from .heads import NCA
from .settings import Setting

# The shares of the steps after which the model is kept, for early stopping and for stale banks.
SNAPSHOTS = (0.06, 0.12, 0.25, 0.5, 1.0)
# On tables, ModernNCA's rule encodes this many rows a step to judge the batch by.
CANDIDATES = 1024
MAX_TABLE_EPOCHS = 200


def fit(
    model: nn.Sequential, train: Split, setting: Setting, budget: float, rate: float, seed: int
) -> list[dict[str, Tensor]]:
    """The snapshots of a model made of an encoder and a head."""
    encoder = model[0]
    head: Any = model[1]
    count = len(train.targets)
    size, steps = min(setting.batch_size, count), setting.steps
    if setting.kind == "table":
        steps = min(steps, MAX_TABLE_EPOCHS * (count // size))
    steps = math.ceil(budget * steps)
    optimisation: dict[str, Any] = one_cycle_adamw(model, rate, steps)
    optimiser, schedule = optimisation["optimizer"], optimisation["lr_scheduler"]["scheduler"]

    torch.manual_seed(seed)  # Every head sees the same batches and the same augmented images.
    batches: list[Tensor] = []
    while len(batches) < steps:
        batches += torch.randperm(count).split(size)[: count // size]
    has_candidates = isinstance(head, NCA) and setting.kind == "table"
    snapshots = []
    for step, rows in enumerate(batches[:steps], 1):
        inputs, targets = train.rows(_with_candidates(rows, count) if has_candidates else rows)
        embeddings = encoder(augment(inputs) if setting.augmented else inputs)
        optimiser.zero_grad()
        head.loss(embeddings, targets, *[size] * has_candidates).backward()
        optimiser.step()
        schedule.step()
        due = [share for share in SNAPSHOTS if step == math.ceil(share * steps)]
        snapshots += [copy.deepcopy(model.state_dict()) for _ in due]
    return snapshots


def _with_candidates(rows: Tensor, count: int) -> Tensor:
    others = torch.randperm(count)[: CANDIDATES + len(rows)]
    return torch.cat([rows, others[~torch.isin(others, rows)]])[:CANDIDATES]
