"""The options of `DRCMELayer.loss`, most of which it shares with `F.cross_entropy`."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch.nn.functional as F
from torch import Tensor

from .._bank.rows import Schema
from .._inputs import checks

Reduction = Literal["mean", "sum", "none"]
REDUCTIONS = get_args(Reduction)


@dataclass(frozen=True)
class Criterion:
    """Which rows count, how much, and how their losses are joined."""

    schema: Schema
    weight: Tensor | None
    ignore_index: int
    label_smoothing: float
    reduction: Reduction
    memory: bool

    def rows(self, embeddings: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        """The checked targets, a row each, and a mask of the rows to keep if any is ignored."""
        checks.check_width("embeddings", embeddings, self.schema.width)
        checks.check_tensor("targets", targets, embeddings.device)
        self._check(embeddings)
        count, leading = self.schema.num_classes, embeddings.shape[:-1]
        if count and targets.is_floating_point() and targets.shape == (*leading, count):
            checks.check_nonnegative("targets", targets)
            return targets.reshape(-1, count), None
        self.schema.check_widths("embeddings", embeddings, targets)
        kept = None
        if count and not targets.is_floating_point():
            labels = targets.long().flatten()
            if not 0 <= self.ignore_index < count and checks.are_classes(labels, count):
                return labels, None
            ignored = labels.view_as(targets) == self.ignore_index
            targets, kept = labels.view_as(targets).masked_fill(ignored, 0), ~ignored.flatten()
        checks.check_targets(targets, count, self.schema.bounds)
        if len(leading) != 1:
            targets = targets.reshape(leading.numel(), *targets.shape[len(leading) :])
        return targets, kept

    def smoothed(self, targets: Tensor, like: Tensor) -> Tensor:
        """Labels stay labels unless they are smoothed. Probabilities take the dtype of `like`."""
        count = self.schema.num_classes
        if count is None or (targets.ndim == 1 and not self.label_smoothing):
            return targets
        probabilities = (F.one_hot(targets, count) if targets.ndim == 1 else targets).to(like)
        return probabilities * (1 - self.label_smoothing) + self.label_smoothing / count

    def weighted(self, losses: Tensor, targets: Tensor) -> Tensor:
        """Each row's loss times the weight of its class, or the mean weight of its classes."""
        if self.weight is None:
            return losses
        weight = self.weight.to(losses)
        return losses * (weight[targets] if targets.ndim == 1 else targets @ weight)

    def reduced(self, losses: Tensor, targets: Tensor) -> Tensor:
        """As `F.cross_entropy` joins them, but a mean of no rows is 0."""
        if self.reduction != "mean":
            return losses.sum() if self.reduction == "sum" else losses
        if self.weight is None or targets.ndim > 1:
            return losses.mean() if len(losses) else losses.sum()
        total = self.weight.to(losses)[targets].sum()
        return losses.sum() / total.where(total > 0, 1)

    def _check(self, embeddings: Tensor) -> None:
        count = self.schema.num_classes
        if self.reduction not in REDUCTIONS:
            raise ValueError(f"reduction must be one of {REDUCTIONS}, got {self.reduction!r}")
        if self.memory and self.reduction != "mean":
            raise ValueError(f"memory needs reduction='mean', got {self.reduction!r}")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be from 0 to 1, got {self.label_smoothing}")
        if count is None and (self.weight is not None or self.label_smoothing):
            raise ValueError(
                "weight and label_smoothing need num_classes: to weigh real targets, use "
                "reduction='none'"
            )
        if self.weight is not None:
            checks.check_tensor("weight", self.weight, embeddings.device)
            if self.weight.shape != (count,):
                raise ValueError(
                    f"weight must have shape ({count},), one for each class, got "
                    f"{tuple(self.weight.shape)}"
                )
            checks.check_nonnegative("weight", self.weight)
