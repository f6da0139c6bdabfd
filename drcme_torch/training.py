"""What the layer does differently in `train()`: its soft membership and its loss.

The loss has two terms. The *disagreement* of each row with a widely smoothed neighbourhood teaches
the encoder. It only grows with rho, so it uses the default rho, and the layer's own settings learn
from the *error* of a nearly exact estimate. `docs/training.md` has the formulas.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from . import answers
from .class_memory import ClassMemory
from .neighbourhood import Neighbourhood, default_rank
from .options import DEFAULT_RHO_SPACING, SETTINGS, Options
from .request import Support, prepare
from .search.blocks import unit_length
from .solvers.losses import prediction_losses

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


def default_width(neighbourhood: Neighbourhood) -> Tensor:
    """The width of soft membership when none is given: the gap between rows at rank k.

    At this width the soft estimate has its least error at about the same rho as the exact one.
    """
    return neighbourhood.spacing / neighbourhood.k


class BatchLoss(nn.Module):
    """Judge each row of a batch by the others.

    The layer has checked the inputs, gathered them over the ranks and seen that they are finite.
    """

    def __init__(self) -> None:
        super().__init__()
        self._memory: ClassMemory | None = None

    def forward(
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
        shares = _shares(_distances(points, keys, options), agreement.to(points), others, options)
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
    k = int(default_rank(usable) if options.k is None else min(options.k, default_rank(usable)))
    width = _batch_width(distances, others) if options.smoothing is None else options.smoothing
    distances = (distances / width).where(others, 1 / TINY)
    ranked = distances.topk(min(2 * k, usable), largest=False).values
    gamma = ranked[:, k - 1 : k]
    rho = DEFAULT_RHO_SPACING * (ranked[:, -1:] - gamma)
    agreeing = (torch.sigmoid(gamma - rho - distances) * agreement).sum(1)
    opposing = (torch.sigmoid(gamma + rho - distances) * (1 - agreement)).sum(1)
    return agreeing / (agreeing + opposing).clamp_min(TINY**0.5)


def _batch_width(distances: Tensor, others: Tensor) -> Tensor:
    """It keeps its gradient: without one, the encoder would chase a scale that gains nothing."""
    distances, visible = distances.flatten(), others.flatten().to(distances)
    weights = visible / visible.sum()
    mean = distances @ weights
    deviation = ((distances - mean).square() @ weights).clamp_min(TINY).sqrt()
    return (WIDTH * deviation).clamp(WIDTH_RANGE[0] * mean, WIDTH_RANGE[1] * mean).clamp_min(TINY)


def _share_losses(shares: Tensor, power: float) -> Tensor:
    return (1 - shares.clamp_min(TINY) ** power) / power


def _distances(points: Tensor, keys: Tensor, options: Options) -> Tensor:
    if callable(options.distance):
        return options.distance(points, keys).to(points)
    if options.distance == "manhattan":
        return torch.cdist(points, keys, p=1)
    centre = points.detach().mean(0)  # The matrix product would lose a spread to a large offset.
    return torch.cdist(points - centre, keys - centre)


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
    options = replace(options, k=k, on_empty="nearest")
    support = Support(embeddings, targets, key_tags=tags, query_tags=tags[scored], checked=True)
    request = replace(prepare(embeddings[scored], support, options), default_width=default_width)
    estimate, truth = answers.estimate(request), targets[scored]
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
