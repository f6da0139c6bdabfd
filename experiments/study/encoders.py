"""The encoders for vectors. Images go through `experiments.digits.Encoder`."""

import math

import torch
from torch import Tensor, nn

from ..digits import EMBEDDING_SIZE


def projection(features: int) -> nn.Module:
    """For the embeddings of a frozen language model."""
    return nn.Sequential(
        nn.Linear(features, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 2 * EMBEDDING_SIZE)
    )


class TableEncoder(nn.Module):
    """Learnt sines and cosines of each feature, fewer for a wide table, then two hidden layers."""

    def __init__(self, features: int) -> None:
        super().__init__()
        size = min(max(96 // features, 1), 8)
        count = size * 3 // 2
        spread = 2 * torch.logspace(-1.5, 0, count)
        self.frequencies = nn.Parameter(torch.randn(features, 1, count) * spread)
        self.mixture = nn.Parameter(torch.randn(features, 2 * count, size) / math.sqrt(2 * count))
        self.layers = nn.Sequential(
            nn.Linear(features * (size + 1), 128),
            nn.ReLU(),
            nn.Dropout(0.2),
            nn.Linear(128, 128),
            nn.ReLU(),
            nn.Linear(128, EMBEDDING_SIZE),
        )

    def forward(self, rows: Tensor) -> Tensor:
        angles = 2 * math.pi * rows.T[:, :, None] * self.frequencies
        waves = (torch.cat([angles.cos(), angles.sin()], 2) @ self.mixture).relu()
        return self.layers(torch.cat([waves.transpose(0, 1).flatten(1), rows], 1))
