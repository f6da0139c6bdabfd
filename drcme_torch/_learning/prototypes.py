"""A few learnt rows, which a layer answers from in place of its bank."""

import torch
from torch import Tensor, nn

from .._bank.rows import Schema
from .._inputs import checks
from .._inputs.options import Options
from .._search.distances import pairwise

REAL_ROWS = 32


class Prototypes(nn.Module):
    """A row for each class, or 32 rows with learnt targets. A row weighs exp(-d^2 / 2)."""

    def __init__(self, schema: Schema, options: Options, like: Tensor) -> None:
        super().__init__()
        self.keys = nn.Parameter(like.new_empty(schema.num_classes or REAL_ROWS, schema.width))
        shape = options.estimate_shape(
            () if schema.out_features is None else (schema.out_features,)
        )
        self.targets = (
            None if schema.num_classes else nn.Parameter(like.new_empty(REAL_ROWS, *shape))
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Only through `nn.init`, which transformers keeps away from parameters that it has loaded.
        nn.init.normal_(self.keys, std=self.keys.shape[1] ** -0.5)
        if self.targets is not None:
            nn.init.normal_(self.targets)

    @torch.no_grad()
    def add_classes(self, count: int) -> None:
        """The new rows start among the old ones."""
        fresh = self.keys.mean(0).expand(count, -1)
        self.keys = nn.Parameter(torch.cat([self.keys, fresh]), self.keys.requires_grad)

    def forward(self, queries: Tensor, options: Options) -> Tensor:
        points = checks.widened(queries).reshape(-1, queries.shape[-1])
        logits = -pairwise(points, self.keys.to(points), options).square() / 2
        logits = logits.view(*queries.shape[:-1], len(self.keys))
        if self.targets is None:
            return logits.log_softmax(-1)
        return torch.tensordot(logits.softmax(-1), self.targets.to(logits), 1)
