"""The heads that an encoder is trained through."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drcme_torch import DRCMELayer

from ..datasets import Split

# The exponent that generalised cross-entropy is usually given.
GCE_POWER = 0.7


def build_head(name: str, width: int, num_classes: int | None, corrupted: bool) -> Any:
    """A module with `loss(embeddings, targets)`."""
    if name in ("linear", "robust"):
        return OutputLoss(nn.Linear(width, num_classes or 1), robust=name == "robust")
    if name == "nca":
        return NCA(robust=corrupted)
    layer = DRCMELayer(
        width, num_classes=num_classes, learn=[] if name == "peers" else ["prototypes"]
    )
    if name == "memory":
        return WithMemory(layer)
    return OutputLoss(layer, robust=False) if name == "swap" else layer


class WithMemory(nn.Module):
    """`head.loss` with the rows of the last few steps as further peers."""

    def __init__(self, layer: DRCMELayer) -> None:
        super().__init__()
        self.layer = layer

    def loss(self, embeddings: Tensor, targets: Tensor) -> Tensor:
        return self.layer.loss(embeddings, targets, memory=True)


class OutputLoss(nn.Module):
    """Cross-entropy or squared error; if robust, generalised cross-entropy or absolute error."""

    def __init__(self, layer: nn.Module, robust: bool) -> None:
        super().__init__()
        self.layer, self.robust = layer, robust

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.layer(embeddings).squeeze(-1)

    def loss(self, embeddings: Tensor, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            return (F.l1_loss if self.robust else F.mse_loss)(self(embeddings), targets)
        return _class_loss(
            F.cross_entropy(self(embeddings), targets, reduction="none"), self.robust
        )


class NCA(nn.Module):
    """ModernNCA's rule: the error of the mean of other rows' targets, with weights exp(-distance).

    The first `scored` rows are judged by all the rows.
    """

    def __init__(self, robust: bool) -> None:
        super().__init__()
        self.robust = robust

    def loss(self, embeddings: Tensor, targets: Tensor, scored: int | None = None) -> Tensor:
        queries, truth = embeddings[:scored], targets[:scored]
        itself = torch.eye(len(queries), len(embeddings), dtype=torch.bool)
        weights = (-torch.cdist(queries, embeddings)).masked_fill(itself, -1e9).softmax(1)
        if targets.is_floating_point():
            return F.mse_loss(weights @ targets, truth)
        partners = (truth[:, None] == targets) & ~itself
        shares = (weights * partners).sum(1)[partners.any(1)]
        return _class_loss(-(shares + 1e-12).log(), self.robust)


def kernel_mean(queries: Tensor, train: Split, num_classes: int | None, bandwidth: float) -> Tensor:
    """ModernNCA's answer, from all the training rows."""

    def answer(chunk: Tensor) -> Tensor:
        logits = -torch.cdist(chunk, train.inputs) / bandwidth
        # Weights below e^-60 change nothing, and subnormal numbers are very slow.
        weights = (logits - logits.amax(1, keepdim=True)).clamp_min(-60).softmax(1)
        if num_classes is None:
            return weights @ train.targets
        zeros = weights.new_zeros(len(chunk), num_classes)
        return zeros.scatter_add(1, train.targets.expand_as(weights), weights)

    return torch.cat([answer(chunk) for chunk in queries.split(32)])


def _class_loss(surprises: Tensor, robust: bool) -> Tensor:
    losses = (1 - (-GCE_POWER * surprises).exp()) / GCE_POWER if robust else surprises
    return losses.sum() / max(len(losses), 1)
