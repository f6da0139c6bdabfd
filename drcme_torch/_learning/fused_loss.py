"""The loss of the usual batch in a few kernels, in place of a hundred small tensor operations.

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
from .formulas import MAX_PEERS

_FLOAT = np.dtype(np.float32)
_NO_ESTIMATES, _DISTINCT = np.empty((0, 0), _FLOAT), np.arange(MAX_PEERS)


def is_usual(points: Tensor, targets: Tensor, options: Options) -> bool:
    return (
        type(points) is Tensor
        and points.is_cpu
        and 0 < points.shape[0] <= MAX_PEERS
        and points.dtype == torch.float32
        and (targets.ndim == 1 or (options.num_classes is None and targets.shape[1] == 1))
        and not targets.requires_grad
        and options.distance in ("euclidean", "cosine")
        and options.smoothing is None
    )


def losses_of(
    points: Tensor,
    targets: Tensor,
    tags: Tensor | None,
    estimate: Tensor | None,
    options: Options,
    as_mean: bool = False,
) -> Tensor | None:
    """(B,), or their mean: from the peers, and from the prototypes' estimate if there is one.

    None if the distances are not finite.
    """
    points = unit_length(points) if options.distance == "cosine" else points
    array = points.contiguous().numpy(force=True)
    centred = np.empty(array.shape, _FLOAT)
    if not fused_peers.centre(array, np.empty(array.shape[1]), centred):
        return None
    given = targets.numpy().astype(np.int64 if options.num_classes else np.float64).ravel()
    # The backward pass reads the tags, and a loader may reuse its tensors.
    own_tags = _DISTINCT[: len(given)] if tags is None else tags.numpy().copy()
    return _Losses.apply(points, estimate, (torch.from_numpy(centred), given, own_tags, as_mean))


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, estimate: Tensor | None, given: Any) -> Tensor:
        centred, targets, tags, as_mean = given
        count, has_classes, distances = len(tags), targets.dtype == np.int64, centred.mm(centred.T)
        batch = tags, np.empty((fused_peers.FIELDS, count), _FLOAT), np.empty(4)
        inside = np.empty((1 if has_classes else 2, count, count), _FLOAT)
        labels = targets if has_classes else _DISTINCT[:0]
        fused_peers.measure(distances.numpy(), labels, *batch, inside)
        weights = soft_weight(torch.from_numpy(inside))

        known = _NO_ESTIMATES if estimate is None else estimate.numpy(force=True)
        shape, known = known.shape, known[:, None] if known.ndim == 1 else known
        slopes, losses = np.zeros(known.shape, _FLOAT), np.empty(count, _FLOAT)
        score = fused_terms.score_classes if has_classes else fused_terms.score_numbers
        scratch = np.empty((fused_terms.FIELDS, count))
        mean = score(weights.numpy(), targets, tags, known, scratch, slopes, losses)
        ctx.save_for_backward(centred, distances, weights)  # So that a checkpoint can drop them.
        ctx.state = batch, slopes, shape
        return torch.from_numpy(np.array(mean, _FLOAT) if as_mean else losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        refuse_second_derivative()
        (centred, distances, planes), (batch, slopes, shape) = ctx.saved_tensors, ctx.state
        mixing, by_rows = np.empty(distances.shape, _FLOAT), np.empty(len(batch[0]), _FLOAT)
        by_rows[:] = grad.numpy() if grad.ndim else float(grad.numpy()) / len(by_rows)
        fused_peers.pull_points(distances.numpy(), planes.numpy()[0], *batch, by_rows, mixing)
        half = torch.from_numpy(mixing)
        by_points = torch.from_numpy(np.empty(centred.shape, _FLOAT))
        # In place, or autocast would lower the precision of a backward pass that runs under it.
        by_points.addmm_(half, centred, beta=0).addmm_(half.T, centred)
        if not len(slopes):
            return by_points, None, None
        fused_terms.pull_estimates(slopes, by_rows, by_estimate := np.empty(slopes.shape, _FLOAT))
        return by_points, torch.from_numpy(by_estimate.reshape(shape)), None
