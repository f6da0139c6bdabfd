"""The terms of the training loss, each with one value a row. `docs/training.md` has the formulas.

Class targets are (B,) labels or (B, C) probabilities.
"""

from dataclasses import replace

import torch
from torch import Tensor

from .._engine.entry import run
from .._engine.readouts import Estimate
from .._inputs.options import Options
from .._inputs.request import Support
from .._runtime.devices import lower_median
from .._solvers.losses import prediction_losses
from .error_rate import smooth_choice
from .formulas import LEAST_AGREEMENT, REAL_FLOOR, TINY, TOLERANCE, low_share, noisiness, surprise
from .peers import Peers


def class_peer_losses(peers: Peers, targets: Tensor) -> Tensor:
    """Minus the logarithm of the share that agrees; 0 for a row with no peer of its class."""
    agreement = targets[:, None] == targets if targets.ndim == 1 else targets @ targets.T
    agreement = agreement.to(peers.lo)
    shares, chance = peers.least_share(agreement), peers.chance(agreement)
    scored = chance > 0
    floor = _floor(shares, targets, chance, scored.sum())
    return surprise(shares.clamp_min(TINY).log(), floor) * scored


def class_prototype_losses(logs: Tensor, targets: Tensor, weight: Tensor | None) -> Tensor:
    """Cross-entropy of the (B, C) log-probabilities, with a floor under wrong labels."""
    chance, count = logs.new_full((), 1 / logs.shape[1]), logs.new_full((), len(logs))
    if targets.ndim == 1:
        own = logs.gather(1, targets[:, None])[:, 0]
        losses = surprise(own, _floor(own.exp(), targets, chance, count))
        return losses if weight is None else losses * weight[targets]
    floor = _floor((targets * logs.exp()).sum(1), targets, chance, count)
    return (surprise(logs, floor) * (targets if weight is None else targets * weight)).sum(1)


@torch.no_grad()
def _floor(shares: Tensor, targets: Tensor, chance: Tensor, count: Tensor) -> Tensor:
    """A floor under the shares, which stops the pull of the rows with low ones."""
    level = low_share(chance)
    attainable = 1 if targets.ndim == 1 else targets.square().sum(1)
    return level * noisiness((shares < level * attainable).sum().to(shares), count)


def real_peer_losses(peers: Peers, targets: Tensor) -> Tensor:
    """Minus the logarithm of the share with like targets, plus the error of the peers' mean.

    The error alone would let a 4 sit between 3s and 5s. The share alone ignores far misses.
    """
    values = _standardised(targets).to(peers.lo)
    gaps = torch.cdist(values, values) if values.shape[1] > 1 else (values - values.T).abs()
    shares = peers.least_share((gaps / -TOLERANCE).clamp_min(LEAST_AGREEMENT).exp())
    errors = torch.linalg.vector_norm(peers.mean(values) - values, dim=1)
    surprises = -((shares + REAL_FLOOR) / (1 + REAL_FLOOR)).log()
    return (surprises + errors) * peers.visible.amax(1)


def _standardised(targets: Tensor) -> Tensor:
    """(B, m): offsets from the median in typical deviations, far ones by their logarithm."""
    targets = targets.detach().reshape(len(targets), -1)
    offsets = targets - lower_median(targets)
    sizes = torch.linalg.vector_norm(offsets, dim=1, keepdim=True)
    # A median ignores outliers. Leaving out zeros serves targets that are mostly one value.
    typical = sizes.where(sizes > 0, torch.nan).nanmedian().nan_to_num(1)
    return offsets / sizes.where(sizes > 0, 1) * (sizes / typical).asinh()


def relative_errors(estimate: Tensor, targets: Tensor, options: Options) -> Tensor:
    """Absolute errors, or the layer's own loss, relative to those of guessing the median."""

    def errors(estimate: Tensor) -> Tensor:
        losses = prediction_losses(estimate, targets, options)
        squared = options.loss_fn is None and not options.levels
        return losses.clamp_min(TINY).sqrt() if squared else losses

    guess = lower_median(targets.detach()).to(estimate).expand_as(estimate)
    baseline = errors(guess).mean().detach().abs()
    return errors(estimate) / baseline.where(baseline > 2 * TINY**0.5, 1)


def solver_errors(points: Tensor, targets: Tensor, tags: Tensor, options: Options) -> Tensor:
    """The error of the layer's own estimate from the peers, with its settings and back end."""
    peers, k = tags[:, None] != tags, options.k
    if not peers[0].any():  # All rows have one tag.
        return 0 * points.sum(1)
    if k is not None and (counts := peers.sum(1)).min() < k:
        k = counts.double().clamp_max(k)
    if options.num_classes is not None and targets.ndim > 1:
        targets = targets.argmax(1)
    options = replace(options, k=k, on_empty="nearest", training=True)
    estimate = run(points, Support(points, targets, mask=peers), options, Estimate())
    if options.num_classes is None:
        return relative_errors(estimate, targets, options).to(points)
    errors = 1 - smooth_choice(estimate).gather(1, targets[:, None])[:, 0]
    return (errors * (peers & (targets[:, None] == targets)).any(1)).to(points)
