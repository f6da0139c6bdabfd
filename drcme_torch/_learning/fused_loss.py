"""The loss of the usual batch in a few kernels, in place of a hundred small tensor operations.

The usual batch has float32 embeddings on the CPU, the Euclidean or cosine distance and the default
smoothing. For class labels or scalar targets the kernels find the whole loss, and for other targets
the peers' weights. A test compares them with `peers.py` and `terms.py`, which serve all else.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._engine.membership import soft_weight
from .._inputs.options import Options
from .._runtime.first_order import refuse_second_derivative
from .._search.distances import unit_length
from . import fused_peers, fused_terms
from .formulas import MAX_PEERS, fineness_of

_FLOAT = np.dtype(np.float32)
_NO_ESTIMATES, _DISTINCT = np.empty((0, 0), _FLOAT), np.arange(MAX_PEERS)
_NO_LABELS = _DISTINCT[:0]


def is_usual(points: Tensor, options: Options) -> bool:
    return (
        type(points) is Tensor
        and points.is_cpu
        and 0 < points.shape[0] <= MAX_PEERS
        and points.dtype == torch.float32
        and options.distance in ("euclidean", "cosine")
        and options.smoothing is None
        and not torch._C._are_functorch_transforms_active()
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

    None unless the batch is usual, with labels or scalars, and its distances are finite.
    """
    is_single = targets.ndim == 1 or (options.num_classes is None and targets.shape[1] == 1)
    if (
        not is_single
        or targets.requires_grad
        or (batch := _prepared(points, tags, options)) is None
    ):
        return None
    given = targets.numpy().astype(np.int64 if options.num_classes else np.float64).ravel()
    return _Losses.apply(batch[0], estimate, (*batch[1:], given, as_mean))


def depths_of(points: Tensor, tags: Tensor, options: Options) -> Tensor | None:
    """(2, B, B): how far each peer lies inside the two soft edges. None as for `losses_of`."""
    batch = _prepared(points, tags, options)
    return None if batch is None else _Depths.apply(batch[0], batch[1:])


class _Batch(NamedTuple):
    """The kernels' arguments, apart from the distances. They fill in the last two."""

    fineness: float
    tags: ndarray
    rows: ndarray
    sums: ndarray


def _prepared(
    points: Tensor, tags: Tensor | None, options: Options
) -> tuple[Tensor, Tensor, _Batch] | None:
    """The points that distances are between, a centred copy of them, and their batch."""
    if not is_usual(points, options):
        return None
    points = unit_length(points) if options.distance == "cosine" else points
    array = points.contiguous().numpy(force=True)
    count, centred = len(array), np.empty(array.shape, _FLOAT)
    if not fused_peers.centre(array, np.empty(array.shape[1]), centred):
        return None
    # The backward pass reads the tags, and a loader may reuse its tensors.
    own_tags = _DISTINCT[:count] if tags is None else tags.numpy().copy()
    results = np.empty((fused_peers.FIELDS, count), _FLOAT), np.empty(4)
    return points, torch.from_numpy(centred), _Batch(fineness_of(options), own_tags, *results)


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, estimate: Tensor | None, given: Any) -> Tensor:
        centred, batch, targets, as_mean = given
        count, has_classes = len(targets), targets.dtype == np.int64
        distances, depths = _measured(centred, batch, targets if has_classes else _NO_LABELS)
        weights = soft_weight(depths)

        known = _NO_ESTIMATES if estimate is None else estimate.numpy(force=True)
        shape, known = known.shape, known[:, None] if known.ndim == 1 else known
        slopes, losses = np.zeros(known.shape, _FLOAT), np.empty(count, _FLOAT)
        score = fused_terms.score_classes if has_classes else fused_terms.score_numbers
        scratch = np.empty((fused_terms.FIELDS, count))
        mean = score(weights.numpy(), targets, batch.tags, known, scratch, slopes, losses)
        ctx.save_for_backward(centred, distances, weights)  # So that a checkpoint can drop them.
        ctx.state = batch, slopes, shape
        return torch.from_numpy(np.array(mean, _FLOAT) if as_mean else losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        refuse_second_derivative()
        (centred, distances, planes), (batch, slopes, shape) = ctx.saved_tensors, ctx.state
        by_rows = np.empty(len(batch.tags), _FLOAT)
        by_rows[:] = grad.numpy() if grad.ndim else float(grad.numpy()) / len(by_rows)
        by_points = _pulled(centred, distances, batch, planes.numpy()[0], by_rows)
        if not len(slopes):
            return by_points, None, None
        fused_terms.pull_estimates(slopes, by_rows, by_estimate := np.empty(slopes.shape, _FLOAT))
        return by_points, torch.from_numpy(by_estimate.reshape(shape)), None


class _Depths(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, given: Any) -> Tensor:
        centred, ctx.batch = given
        distances, depths = _measured(centred, ctx.batch, _NO_LABELS)
        ctx.save_for_backward(centred, distances)
        return depths

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative()
        by_depths = grad[0] + grad[1]
        by_rows = 0 * by_depths.sum(1) - 1  # It carries an overflow on to a gradient scaler.
        arrays = (tensor.contiguous().numpy(force=True) for tensor in (by_depths, by_rows))
        centred, distances = ctx.saved_tensors
        return _pulled(centred, distances, ctx.batch, *arrays), None


def _measured(centred: Tensor, batch: _Batch, labels: ndarray) -> tuple[Tensor, Tensor]:
    """The distances and the depths."""
    distances = centred.mm(centred.T)
    depths = np.empty((1 if len(labels) else 2, *distances.shape), _FLOAT)
    fused_peers.measure(distances.numpy(), labels, *batch, depths)
    return distances, torch.from_numpy(depths)


def _pulled(
    centred: Tensor, distances: Tensor, batch: _Batch, by_beyond: ndarray, by_rows: ndarray
) -> Tensor:
    """The gradient in the points."""
    mixing = np.empty(distances.shape, _FLOAT)
    fused_peers.pull_points(distances.numpy(), by_beyond, *batch[1:], by_rows, mixing)
    half, by_points = torch.from_numpy(mixing), torch.from_numpy(np.empty(centred.shape, _FLOAT))
    # In place, or autocast would lower the precision of a backward pass that runs under it.
    return by_points.addmm_(half, centred, beta=0).addmm_(half.T, centred)
