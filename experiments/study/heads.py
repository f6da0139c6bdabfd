"""The heads that an encoder is trained through. Each has `loss(embeddings, targets, ids)`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drcme_torch import DRCMELayer

from ..digits import EMBEDDING_SIZE
from .settings import Setting

# The exponent that generalised cross-entropy is usually given.
GCE_POWER = 0.7


def build_head(name: str, setting: Setting, targets: Tensor) -> nn.Module:
    """The head of this name: "drcme", "kernel", "linear" or "robust-linear"."""
    if name == "drcme":
        return DRCMELayer(EMBEDDING_SIZE, num_classes=setting.num_classes)
    if name == "kernel":
        return KernelHead(setting.num_classes is not None, robust=setting.corruption > 0)
    robust = name == "robust-linear"
    if setting.num_classes is None:
        return LinearRegressor(targets, robust)
    return LinearClassifier(setting.num_classes, robust)


class LinearClassifier(nn.Linear):
    """Cross-entropy, or if robust generalised cross-entropy."""

    def __init__(self, num_classes: int, robust: bool) -> None:
        super().__init__(EMBEDDING_SIZE, num_classes)
        self.robust = robust

    def loss(self, embeddings: Tensor, targets: Tensor, ids: Tensor) -> Tensor:
        surprises = F.cross_entropy(self(embeddings), targets, reduction="none")
        return _class_loss(surprises, self.robust)


class LinearRegressor(nn.Linear):
    """Squared error, or if robust absolute error, on standardised targets."""

    def __init__(self, targets: Tensor, robust: bool) -> None:
        super().__init__(EMBEDDING_SIZE, 1)
        self.centre, self.scale, self.robust = float(targets.mean()), float(targets.std()), robust

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.centre + self.scale * super().forward(embeddings)[:, 0]

    def loss(self, embeddings: Tensor, targets: Tensor, ids: Tensor) -> Tensor:
        errors = (self(embeddings) - targets) / self.scale
        return (errors.abs() if self.robust else errors.square()).mean()


class KernelHead(nn.Module):
    """Nadaraya-Watson over the other rows of the batch, with weights exp(-distance)."""

    def __init__(self, classifies: bool, robust: bool) -> None:
        super().__init__()
        self.classifies, self.robust = classifies, robust

    def loss(self, embeddings: Tensor, targets: Tensor, ids: Tensor) -> Tensor:
        others = ids[:, None] != ids
        logits = (-torch.cdist(embeddings, embeddings)).where(others, -1e9).log_softmax(1)
        if not self.classifies:
            return F.l1_loss(logits.exp() @ targets, targets)
        partners = others & (targets[:, None] == targets)
        surprises = -logits.where(partners, -1e9).logsumexp(1)
        return _class_loss(surprises[partners.any(1)], self.robust)


def _class_loss(surprises: Tensor, robust: bool) -> Tensor:
    losses = (1 - (-GCE_POWER * surprises).exp()) / GCE_POWER if robust else surprises
    return losses.sum() / max(len(losses), 1)
