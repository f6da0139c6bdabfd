"""What the layer does differently in `train()`: its soft membership and its loss.

The loss has two terms. The *disagreement* of each row with a widely smoothed neighbourhood teaches
the encoder. It only grows with rho, so it uses the default rho, and the layer's own settings learn
from the *error* of a nearly exact estimate. `docs/training.md` has the formulas.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .._bank import processes
from .._engine.entry import run
from .._engine.membership import FLAT_RHO_SPACING, Edges, k_of, soft_membership
from .._engine.readouts import Estimate
from .._inputs import checks
from .._inputs.checks import Labels
from .._inputs.options import SETTINGS, Options
from .._inputs.request import Support
from .._search.distances import pairwise, unit_length
from .._solvers.classes import share
from .._solvers.losses import prediction_losses
from .class_memory import ClassMemory

if TYPE_CHECKING:
    from ..layer import DRCMELayer

# The disagreement's width, as a share of the standard deviation of the batch's distances.
WIDTH = 0.5
# Its range, as shares of their mean. The top binds with a handful of classes, where a wider
# neighbourhood would never be pure and the encoder would go on to fit noise.
WIDTH_RANGE = (1e-3, 0.15)
# Targets agree by 1/e at this share of their typical deviation.
TOLERANCE = 0.4
# A row's loss is (1 - share^POWER) / POWER. It is bounded, so a wrong label has little pull.
POWER = 0.75
# The same for the error of class probabilities. A larger rho sharpens them, so at a higher power
# it would grow past the value that predicts best, and at a lower one shrink towards 0.
ERROR_POWER = 0.5
# The error's gradient to the encoder is noisy: it comes from the few rows at the edges.
ERROR_WEIGHT = 0.02
# With fewer classes, even a small batch holds enough pairs.
MANY_CLASSES = 32
TINY = 1e-30


class BatchLoss(nn.Module):
    """All of `DRCMELayer.loss`."""

    def __init__(self) -> None:
        super().__init__()
        self._memory: ClassMemory | None = None

    def forward(
        self,
        head: "DRCMELayer",
        embeddings: Tensor,
        targets: Tensor,
        ids: Labels | None,
        groups: Labels | None,
    ) -> Tensor:
        options = head.options
        checks.check_tensor("embeddings", embeddings)
        head.bank.schema.check_widths("embeddings", embeddings, targets)
        checks.check_tensor("targets", targets, embeddings.device)
        checks.check_targets(targets, options.num_classes, options.bounds)
        if options.distance == "precomputed":
            raise ValueError("loss needs embeddings: with precomputed distances, score the output")
        tags = checks.as_tags(ids, groups, embeddings)[1]
        targets = targets.reshape(
            embeddings.shape[:-1].numel(), *targets.shape[embeddings.ndim - 1 :]
        )
        targets = targets.long() if options.num_classes else targets
        if not head.training:
            estimate = head(embeddings, ids=ids, groups=groups)
            estimate = estimate.reshape(len(targets), *estimate.shape[embeddings.ndim - 1 :])
            return prediction_losses(estimate, targets, options).sum() / max(len(targets), 1)

        batch = [checks.widened(embeddings).reshape(-1, head.in_features), targets]
        batch += [] if tags is None else [tags.flatten()]
        if processes.active(head.bank.distributed):
            batch = [processes.whole_batch(tensor) for tensor in batch]
        embeddings, targets = batch[:2]
        if not checks.all_finite(embeddings):
            return (math.nan * embeddings).sum()
        with torch.autocast(embeddings.device.type, enabled=False):
            return self._judged(embeddings, targets, None if tags is None else batch[2], options)

    def _judged(
        self, embeddings: Tensor, targets: Tensor, tags: Tensor | None, options: Options
    ) -> Tensor:
        """Embeddings are (B, D), float32 or float64. Rows with equal tags do not see each other."""
        row_tags = torch.arange(len(targets), device=targets.device) if tags is None else tags
        others = row_tags[:, None] != row_tags
        partners = others if options.num_classes is None else others & (targets[:, None] == targets)
        scored = partners.any(1)
        if options.smoothing is not None and options.smoothing == 0:
            return _error(embeddings, targets, row_tags, scored, options)

        points = keys = unit_length(embeddings) if options.distance == "cosine" else embeddings
        key_targets = targets
        if memory := self._memory_for(points, scored, options):
            old_keys, old_targets, visible = memory.exchange(
                points, targets, tags, follow_drift=not callable(options.distance)
            )
            keys, key_targets = torch.cat([points, old_keys]), torch.cat([targets, old_targets])
            others = torch.cat([others, visible], 1)
            partners = others & (targets[:, None] == key_targets)
        if not partners.any():
            return 0 * embeddings.sum()

        agreement = _agreement(targets) if options.num_classes is None else partners
        shares = _shares(pairwise(points, keys, options), agreement.to(points), others, options)
        loss = _share_losses(shares[partners.any(1)], POWER).mean()
        if options.num_classes is None or _learns(options):
            loss = loss + ERROR_WEIGHT * _error(embeddings, targets, row_tags, scored, options)
        return loss

    def _memory_for(self, points: Tensor, scored: Tensor, options: Options) -> ClassMemory | None:
        """The memory, while most rows lack a partner. Any other batch ends it."""
        classes = options.num_classes or 0
        if classes <= MANY_CLASSES or 2 * scored.sum() >= len(scored):
            self._memory = None
        elif self._memory is None or not self._memory.suits(points):
            self._memory = ClassMemory(classes, points)
        return self._memory


def _shares(distances: Tensor, agreement: Tensor, others: Tensor, options: Options) -> Tensor:
    """(B,): the worst-case share of each row's soft neighbourhood that agrees with it."""
    usable = max(int(others.sum(1).min()), 1)
    # Above a class's rows in the batch, k would make every neighbourhood impure.
    k = int(min(k_of(Options(decay=0), usable), math.inf if options.k is None else options.k))
    width = _batch_width(distances, others) if options.smoothing is None else options.smoothing
    distances = (distances / width).where(others, 1 / TINY)
    ranked = distances.topk(min(2 * k, usable), largest=False).values
    edges = Edges(ranked, Options(k=k, rho_spacing=FLAT_RHO_SPACING), usable)
    lo, hi = soft_membership(distances, edges.gamma, edges.rho, 1.0)
    return share((lo * agreement).sum(1), (hi * (1 - agreement)).sum(1) + TINY**0.5, 0)


def _batch_width(distances: Tensor, others: Tensor) -> Tensor:
    """It keeps its gradient: without one, the encoder would chase a scale that gains nothing."""
    distances, visible = distances.flatten(), others.flatten().to(distances)
    weights = visible / visible.sum()
    mean = distances @ weights
    deviation = ((distances - mean).square() @ weights).clamp_min(TINY).sqrt()
    return (WIDTH * deviation).clamp(WIDTH_RANGE[0] * mean, WIDTH_RANGE[1] * mean).clamp_min(TINY)


def _share_losses(shares: Tensor, power: float) -> Tensor:
    return (1 - shares.clamp_min(TINY) ** power) / power


def _agreement(targets: Tensor) -> Tensor:
    """(B, B): from 1 for equal real targets to 0 for distant ones, whatever their scale."""
    targets = targets.detach().reshape(len(targets), -1).double()
    offsets = targets - targets.median(0).values
    deviations = torch.linalg.vector_norm(offsets, dim=1)
    # A median ignores outliers. Leaving out zeros serves targets that are mostly one value.
    typical = deviations[deviations > 0].median().nan_to_num(1)
    offsets = offsets / (TOLERANCE * typical)
    return torch.cdist(offsets, offsets).float().neg_().exp_()


def _learns(options: Options) -> bool:
    return any(getattr(getattr(options, name), "requires_grad", False) for name in SETTINGS)


def _error(
    embeddings: Tensor, targets: Tensor, tags: Tensor, scored: Tensor, options: Options
) -> Tensor:
    """The mean error of the layer's own estimate of the scored rows, on a scale of about 1."""
    if not scored.any():
        return 0 * embeddings.sum()
    k = options.k
    if k is not None:
        k = (tags[scored, None] != tags).sum(1).double().clamp_max(k)
    options = replace(options, k=k, on_empty="nearest", training=True)
    support = Support(embeddings, targets, key_tags=tags, query_tags=tags[scored], checked=True)
    estimate, truth = run(embeddings[scored], support, options, Estimate()), targets[scored]
    if options.num_classes is not None:
        probabilities = prediction_losses(estimate, truth, options).neg().exp()
        return _share_losses(probabilities, ERROR_POWER).mean()

    def mean_error(estimate: Tensor) -> Tensor:
        losses = prediction_losses(estimate, truth, options)
        squared = options.loss_fn is None and not options.levels
        return (losses.clamp_min(TINY).sqrt() if squared else losses).mean()

    guess = truth.detach().median(0).values.to(estimate).expand_as(estimate)
    baseline = mean_error(guess).detach().abs()
    return mean_error(estimate) / baseline.where(baseline > 2 * TINY**0.5, 1)
