"""Embeddings and layers to time."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drcme_torch import DRCMELayer, drcme

from ..digits import EMBEDDING_SIZE, NUM_DIGITS, Encoder, augment, load_digits
from .timing import Call

BATCH = 128
ROUTES = "linear head", "the swap", "`head.loss`", "`head.loss` with prototypes"


def embeddings(kind: str, count: int, width: int) -> Tensor:
    """Gaussian "noise", 100 Gaussian "clusters", or a "trained" encoder's augmented digits."""
    if kind == "trained":
        images, labels = load_digits("mlxtend")
        encoder, head = Encoder(embedding_size=width), DRCMELayer(width, num_classes=NUM_DIGITS)
        optimiser = torch.optim.Adam(encoder.parameters(), 3e-3)
        for rows in torch.randint(len(images), (300, BATCH)):
            _step(optimiser, head.loss(encoder(augment(images[rows])), labels[rows]))
        with torch.no_grad():
            batches = torch.randint(len(images), (count,)).split(500)
            return torch.cat([encoder.eval()(augment(images[rows])) for rows in batches])
    noise = torch.randn(count, width)
    return (
        noise
        if kind == "noise"
        else noise + 3 * torch.randn(100, width)[torch.randint(100, (count,))]
    )


def targets_for(
    count: int, out_features: int | None = None, num_classes: int | None = None
) -> Tensor:
    if num_classes is not None:
        return torch.randint(num_classes, (count,))
    return torch.randn(count) if out_features is None else torch.randn(count, out_features)


def filled(keys: Tensor, targets: Tensor, **options: Any) -> DRCMELayer:
    head = DRCMELayer(keys.shape[1], **options).to(keys.device).eval()
    head.bank.add(keys, targets)
    return head


def episodes(num_classes: int | None, looped: bool) -> Call:
    """32 episodes with gradients to their queries and keys, in one call or in a call each."""
    queries, keys = (torch.randn(32, rows, 512, requires_grad=True) for rows in (75, 100))
    targets = targets_for(3200, num_classes=num_classes).view(32, 100)
    answer = partial(drcme, num_classes=num_classes)

    def call() -> None:
        if looped:
            output = torch.stack([answer(*one) for one in zip(queries, keys, targets, strict=True)])
        else:
            output = answer(queries, keys[:, None], targets[:, None])
        torch.autograd.grad(output.square().sum(), [queries, keys])

    return call


def training_steps(encoder: Encoder, num_classes: int | None) -> list[Call]:
    """One step of the MNIST model, from augmentation to the optimiser, for each of `ROUTES`.

    Without `num_classes`, a digit's target is its value.
    """
    device = next(encoder.parameters()).device
    images, labels = (column[:BATCH].to(device) for column in load_digits("mlxtend"))
    targets = labels if num_classes else labels.float()
    layer = partial(DRCMELayer, EMBEDDING_SIZE, num_classes=num_classes)

    def step_of(head: Any, by_its_loss: bool) -> Call:
        optimiser = torch.optim.AdamW([*encoder.parameters(), *head.to(device).parameters()], 1e-5)

        def loss_of(features: Tensor) -> Tensor:
            if by_its_loss:
                return head.loss(features, targets)
            output = head(features)
            if num_classes:
                return F.cross_entropy(output, targets)
            return F.mse_loss(output.flatten(), targets)

        return lambda: _step(optimiser, loss_of(encoder(augment(images))))

    return [
        step_of(nn.Linear(EMBEDDING_SIZE, num_classes or 1), False),
        step_of(layer(learn=["prototypes"]), False),
        step_of(layer(), True),
        step_of(layer(learn=["prototypes"]), True),
    ]


def _step(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
