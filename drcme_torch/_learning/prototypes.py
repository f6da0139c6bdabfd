"""A few learnt rows, which a layer answers from in place of its bank."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from .._bank.rows import Schema
from .._inputs import checks
from .._inputs.options import Options
from .._runtime.devices import without_autocast
from .._search.distances import pairwise, unit_length
from . import fused_prototypes
from .formulas import KEY_GAIN, POWER, SCALE_GAIN, query_scale

REAL_ROWS = 32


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

    def check_fit(self, state: Mapping[str, Tensor], prefix: str) -> None:
        """Raise a `ValueError` if a checkpoint has one of the parameters in another shape."""
        for name, own in self.named_parameters():
            if (shape := state.get(prefix + name, own).shape) != own.shape:
                raise ValueError(
                    f"the checkpoint has prototypes of shape {tuple(shape)}, but the layer has "
                    f"{tuple(own.shape)}: build it with DRCMELayer.from_state_dict"
                )

    def forward(self, queries: Tensor, options: Options) -> Tensor:
        """Log-probabilities or estimates for (..., D) queries, in float32 or float64."""
        if not self.training and not torch.compiler.is_compiling():
            checks.check_finite("queries", queries)
        points = checks.as_rows(queries)
        if options.distance == "cosine":
            points = unit_length(points) * math.sqrt(points.shape[1])
        estimate = self._estimate(points, options)
        if options.bounds is not None and not self.training:
            estimate = estimate.clamp(*options.bounds)
        if queries.ndim == 2:
            return estimate
        return estimate.view(queries.shape[:-1] + estimate.shape[1:])

    def _estimate(self, points: Tensor, options: Options) -> Tensor:
        parameters, plain = [self.keys, self.log_scale], partial(_plain_estimate, options)
        if (targets := self.targets) is not None and (slope := self.slope) is not None:
            parameters += targets, slope
        if not callable(options.distance) and fused_prototypes.is_usual(points, parameters):
            return fused_prototypes.Estimate.apply(plain, points, *parameters)
        return plain(points, *parameters)


def _plain_estimate(
    options: Options, points: Tensor, keys: Tensor, log_scale: Tensor, *line: Tensor
) -> Tensor:
    with without_autocast(points):
        logits = _logits(options, points, keys, log_scale)
        if not line:
            return logits.log_softmax(1)
        targets, slope = (parameter.to(points) for parameter in line)
        return torch.tensordot(logits.softmax(1), targets, 1) + torch.tensordot(points, slope, 1)


def _logits(options: Options, points: Tensor, keys: Tensor, log_scale: Tensor) -> Tensor:
    scale = query_scale((SCALE_GAIN * log_scale.to(points)).exp(), points.shape[1])
    points, keys = points * scale, KEY_GAIN * keys.to(points)
    if callable(options.distance):
        return -POWER * pairwise(points, keys, options).square().log1p()
    lengths = points.square().sum(1, keepdim=True) + keys.square().sum(1)
    return -POWER * torch.addmm(lengths, points, keys.T, alpha=-2).relu().log1p()
