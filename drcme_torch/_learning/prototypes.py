"""A few learnt rows, which a layer answers from in place of its bank."""

import math

import torch
from torch import Tensor, nn

from .._bank.rows import Schema
from .._inputs import checks
from .._inputs.options import Options
from .._runtime.devices import without_autocast
from .._search.distances import pairwise, unit_length

REAL_ROWS = 32
# Weights with a heavy tail go on pulling a query towards its row, which the bank needs later.
# Gaussian weights would be a linear head in other coordinates.
POWER = 16.0
# A step of the optimiser on a key, and on the scale, counts this many times.
KEY_GAIN, SCALE_GAIN = 0.7, 6.0


class Prototypes(nn.Module):
    """A row for each class, or 32 rows with learnt targets and a shared slope.

    With the query multiplied by a learnt scale, a row at distance d weighs (1 + d^2)^-16.
    """

    def __init__(self, schema: Schema, options: Options, like: Tensor) -> None:
        super().__init__()
        if options.distance == "precomputed":
            raise ValueError("prototypes need embeddings, not distance='precomputed'")
        self.keys = nn.Parameter(like.new_empty(schema.num_classes or REAL_ROWS, schema.width))
        self.log_scale = nn.Parameter(like.new_empty(()))
        self.targets = self.slope = None
        if schema.num_classes is None:
            outputs = () if schema.out_features is None else (schema.out_features,)
            shape = options.estimate_shape(outputs)
            self.targets = nn.Parameter(like.new_empty(REAL_ROWS, *shape))
            # A mean of 32 targets could not leave their range, nor span more than 31 outputs.
            self.slope = nn.Parameter(like.new_empty(schema.width, *shape))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Only through `nn.init`, which transformers keeps away from parameters that it has loaded.
        bound = self.keys.shape[1] ** -0.5
        nn.init.uniform_(self.keys, -0.4 * bound, 0.4 * bound)
        nn.init.zeros_(self.log_scale)
        if self.targets is not None and self.slope is not None:
            nn.init.uniform_(self.targets, -1, 1)
            nn.init.uniform_(self.slope, -bound, bound)

    @torch.no_grad()
    def add_classes(self, count: int) -> None:
        """The new rows start among the old ones."""
        fresh = self.keys.mean(0).expand(count, -1)
        self.keys = nn.Parameter(torch.cat([self.keys, fresh]), self.keys.requires_grad)

    def forward(self, queries: Tensor, options: Options) -> Tensor:
        """Log-probabilities or estimates for (..., D) queries, in float32 or float64."""
        if not self.training and not torch.compiler.is_compiling():
            checks.check_finite("queries", queries)
        points = checks.as_rows(queries)
        if options.distance == "cosine":
            points = unit_length(points) * math.sqrt(points.shape[1])
        with without_autocast(points):
            logits = -POWER * self._squared_distances(points, options).log1p()
            estimate = self._estimate(points, logits)
        if options.bounds is not None and not self.training:
            estimate = estimate.clamp(*options.bounds)
        if queries.ndim == 2:
            return estimate
        return estimate.view(queries.shape[:-1] + estimate.shape[1:])

    def _squared_distances(self, points: Tensor, options: Options) -> Tensor:
        """Constant factors ride on other operations: a call costs more than its arithmetic."""
        # At first a vector of numbers of size 1 gets length 1. The scale can only halve: at a high
        # learning rate it would otherwise fall to 0 in the first steps, and stay there.
        growth = (SCALE_GAIN * self.log_scale.to(points.dtype)).exp()
        keys, unit = self.keys.to(points.dtype), 1 / (2 * math.sqrt(points.shape[1]))
        points = points + points * growth
        if callable(options.distance):
            return pairwise(unit * points, KEY_GAIN * keys, options).square()
        lengths = (points * points).sum(1, keepdim=True)
        lengths = lengths.add((keys * keys).sum(1), alpha=(KEY_GAIN / unit) ** 2)
        return lengths.addmm(points, keys.T, beta=unit**2, alpha=-2 * unit * KEY_GAIN)

    def _estimate(self, points: Tensor, logits: Tensor) -> Tensor:
        if self.targets is None or self.slope is None:
            return logits.log_softmax(1)
        mean = torch.tensordot(logits.softmax(1), self.targets.to(points), 1)
        return mean + torch.tensordot(points, self.slope.to(points), 1)
