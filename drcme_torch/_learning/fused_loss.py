"""The loss of the usual batch in three kernels, in place of a hundred small tensor operations.

The usual batch has float32 embeddings on the CPU, class labels or scalar targets, the Euclidean or
cosine distance and the default smoothing. A test compares it with `terms.py`, which serves every
other batch.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._engine.membership import soft_weight
from .._inputs.options import Options
from .._runtime.first_order import refuse_second_derivative
from .._search.distances import unit_length
from . import fused_peers, fused_terms

_NO_ESTIMATES, _NO_LABELS = np.empty((0, 0), np.float32), np.empty(0, np.int64)


def is_usual(points: Tensor, targets: Tensor, options: Options) -> bool:
    return (
        type(points) is Tensor
        and points.is_cpu
        and points.dtype == torch.float32
        and (targets.ndim == 1 or (options.num_classes is None and targets.shape[1] == 1))
        and not targets.requires_grad
        and options.distance in ("euclidean", "cosine")
        and options.smoothing is None
    )


def losses_of(
    points: Tensor, targets: Tensor, tags: Tensor | None, estimate: Tensor | None, options: Options
) -> Tensor | None:
    """(B,): from the peers, and from the prototypes' estimate if there is one.

    None if the distances are not finite.
    """
    points = unit_length(points) if options.distance == "cosine" else points
    centred = points.detach()
    centred = centred - centred.mean(0)
    products = centred @ centred.T
    if not fused_peers.in_range(products.numpy()):
        return None
    given = targets.numpy().astype(np.int64 if options.num_classes else np.float64).ravel()
    # The backward pass reads the tags, and a loader may reuse its tensors.
    own_tags = np.arange(len(given)) if tags is None else tags.numpy().copy()
    return _Losses.apply(points, estimate, (centred, products, given, own_tags))


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, points: Tensor, estimate: Tensor | None, given: tuple[Any, ...]
    ) -> Tensor:
        centred, distances, targets, tags = given
        count, has_classes = len(tags), targets.dtype == np.int64
        batch = tags, np.empty((fused_peers.FIELDS, count), np.float32), np.empty(4)
        inside = np.empty((1 if has_classes else 2, count, count), np.float32)
        fused_peers.measure(
            distances.numpy(), targets if has_classes else _NO_LABELS, *batch, inside
        )
        weights = soft_weight(torch.from_numpy(inside))
        known = _NO_ESTIMATES if estimate is None else estimate.numpy(force=True)
        shape, known = known.shape, known[:, None] if known.ndim == 1 else known
        slopes, losses = np.zeros(known.shape, np.float32), np.empty(count, np.float32)
        score = fused_terms.score_classes if has_classes else fused_terms.score_numbers
        scratch = np.empty((fused_terms.FIELDS, count))
        score(weights.numpy(), targets, tags, known, scratch, slopes, losses)
        ctx.save_for_backward(distances, weights)  # So that a checkpoint can drop them.
        ctx.state = centred, batch, slopes, shape
        return torch.from_numpy(losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        refuse_second_derivative()
        centred, batch, slopes, shape = ctx.state
        distances, planes = (tensor.numpy() for tensor in ctx.saved_tensors)
        given, mixing = np.array(grad.numpy()), np.empty_like(distances)
        fused_peers.pull_points(distances, planes[0], *batch, given, mixing)
        half = torch.from_numpy(mixing)
        by_points = (half @ centred).addmm_(half.T, centred)
        if not len(slopes):
            return by_points, None, None
        by_estimate = np.empty_like(slopes)
        fused_terms.pull_estimates(slopes, given, by_estimate)
        return by_points, torch.from_numpy(by_estimate.reshape(shape)), None
