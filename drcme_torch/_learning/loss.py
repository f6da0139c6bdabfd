"""`DRCMELayer.loss`: which terms judge a batch, and over which rows."""

import math
import warnings
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._bank import processes
from .._bank.rows import Rows
from .._inputs import checks
from .._inputs.checks import Labels
from .._inputs.options import SETTINGS, Options
from .._runtime.devices import without_autocast
from .._solvers.losses import prediction_losses
from . import fused_loss, terms
from .criterion import Criterion
from .formulas import MAX_PEERS, PEER_WEIGHT
from .memory import MEMORY_ROWS, Memory, of_the_batch
from .peers import Peers

if TYPE_CHECKING:
    from ..layer import DRCMELayer

# The solver's gradient to the encoder is noisy: it comes from a few rows.
SOLVER_WEIGHT = 0.02
# With fewer classes, even a small batch holds enough pairs.
MANY_CLASSES = 32


def loss_of(
    head: DRCMELayer,
    embeddings: Tensor,
    targets: Tensor,
    ids: Labels | None,
    groups: Labels | None,
    criterion: Criterion,
) -> Tensor:
    """The loss of (..., D) embeddings, in the head's mode."""
    targets, kept = criterion.rows(embeddings, targets)
    if head._fixed.distance == "precomputed":
        raise ValueError("loss needs embeddings: with precomputed distances, score the output")
    if criterion.memory and (head.prototypes is None or head._fixed.num_classes):
        raise ValueError("memory needs real targets, and a layer with learn=['prototypes']")
    name, tags = checks.as_tags(ids, groups, embeddings)
    batch = [checks.as_rows(embeddings), targets]
    batch += [] if tags is None else [tags.flatten()]
    if kept is not None:
        batch = [column[kept] for column in batch]
    if head.training and criterion.reduction == "mean" and processes.active(head.bank.distributed):
        batch = [processes.whole_batch(column) for column in batch]
    points, targets, tags = batch[0], batch[1], None if tags is None else batch[2]

    with without_autocast(points):
        if head.training:
            losses = _training_losses(head, points, targets, tags, criterion)
        else:
            losses = _plain_losses(head(points, **{name: tags}), targets, head.options, criterion)
    if criterion.reduction != "none":
        return criterion.reduced(losses, targets) if losses.ndim else losses
    if kept is not None:
        losses = losses.new_zeros(len(kept)).masked_scatter(kept, losses)
    return losses.view(embeddings.shape[:-1])


def _plain_losses(
    estimate: Tensor, targets: Tensor, options: Options, criterion: Criterion
) -> Tensor:
    if options.num_classes is None:
        return prediction_losses(estimate, targets, options)
    weight = None if criterion.weight is None else criterion.weight.to(estimate)
    return F.cross_entropy(
        estimate, criterion.smoothed(targets, estimate), weight, reduction="none"
    )


def _training_losses(
    head: DRCMELayer, points: Tensor, targets: Tensor, tags: Tensor | None, criterion: Criterion
) -> Tensor:
    """(B,), or already their mean."""
    options, prototypes = head.options, head.prototypes
    targets = (
        criterion.smoothed(targets, points) if options.num_classes else checks.widened(targets)
    )
    estimate = None if prototypes is None else prototypes(points, options)
    if estimate is None:
        _warn_of_lone_rows(targets, options)
    solves = _needs_solver(head, options)
    if not (criterion.memory or solves):
        as_mean = criterion.reduction == "mean" and criterion.weight is None
        usual = fused_loss.losses_of(points, targets, tags, estimate, options, as_mean)
        if usual is not None:
            return criterion.weighted(usual, targets)
    if not len(points) or not checks.all_finite(points):
        # Not finite, so that a gradient scaler skips the step.
        return math.nan * (points.sum(1) + (0 if estimate is None else estimate.sum()))
    crowd = None
    if criterion.memory and prototypes is not None:
        if len(points) < MEMORY_ROWS:
            crowd = head._memory.extended(points, targets, tags, prototypes.keys)
        else:  # The short last batch of an epoch must not meet that of the epoch before.
            head._memory = Memory()
    tags = torch.arange(len(points), device=points.device) if tags is None else tags
    losses = criterion.weighted(_in_parts(points, targets, tags, options, solves, crowd), targets)
    if estimate is None:
        return losses
    if options.num_classes is None:
        return losses + terms.relative_errors(estimate, targets, options)
    return PEER_WEIGHT * losses + terms.class_prototype_losses(estimate, targets, criterion.weight)


def _in_parts(
    points: Tensor,
    targets: Tensor,
    tags: Tensor,
    options: Options,
    solves: bool,
    crowd: Rows | None,
) -> Tensor:
    count = math.ceil(len(points) / MAX_PEERS)
    if count == 1:
        return _peer_losses(points, targets, tags, options, solves, crowd)
    parts = zip(*(column.tensor_split(count) for column in (points, targets, tags)), strict=True)
    return torch.cat(
        [checkpoint(_peer_losses, *part, options, solves, use_reentrant=False) for part in parts]
    )


def _peer_losses(
    points: Tensor,
    targets: Tensor,
    tags: Tensor,
    options: Options,
    solves: bool,
    crowd: Rows | None = None,
) -> Tensor:
    """`crowd` is the batch followed by earlier rows, where those are peers too."""
    if options.smoothing is not None and options.smoothing == 0:
        return terms.solver_errors(points, targets, tags, options)
    if crowd is None:
        losses = _soft_losses(points, targets, tags, options)
    else:
        every = _soft_losses(crowd["keys"], crowd["targets"], crowd["tags"], options)
        losses = of_the_batch(every, len(points))
    if solves:
        losses = losses + SOLVER_WEIGHT * terms.solver_errors(points, targets, tags, options)
    return losses


def _soft_losses(points: Tensor, targets: Tensor, tags: Tensor, options: Options) -> Tensor:
    usual = fused_loss.losses_of(points, targets, tags, None, options)
    term = terms.class_peer_losses if options.num_classes else terms.real_peer_losses
    return term(Peers(points, tags, options), targets) if usual is None else usual


def _needs_solver(head: DRCMELayer, options: Options) -> bool:
    """Whether the layer has something that only its own estimate can bring into the loss."""
    learns = any(getattr(getattr(options, name), "requires_grad", False) for name in SETTINGS)
    # Under `no_grad` the options do not show it, and the loss must be the same there.
    learns |= any(getattr(head, f"log_{unit}").requires_grad for unit in head._learnt)
    return learns or options.backend == "socp" or bool(options.levels or options.loss_fn)


def _warn_of_lone_rows(targets: Tensor, options: Options) -> None:
    count = options.num_classes or 0
    if count <= max(MANY_CLASSES, len(targets)) or targets.ndim > 1:
        return
    if len(targets) > 1 and len(targets.unique()) > 0.75 * len(targets):
        warnings.warn(
            "most rows of this batch have no other row of their class, so they teach nothing: "
            "build the layer with learn=['prototypes'], and give its parameters to the optimiser",
            stacklevel=2,
        )
