"""The soft neighbourhood of each row of a batch among the other rows, its peers."""

from torch import Tensor

from .._engine.membership import soft_membership, soft_weight
from .._inputs.options import Options
from .._search.distances import pairwise
from .._solvers.classes import share
from .formulas import FARTHEST, RHO, TINY, fineness_of, smoothing_of
from .fused_loss import depths_of


class Peers:
    """The estimator's soft weights, with gamma at the nearest peer. All tensors are (B, B).

    Rows with equal tags are not peers.
    """

    def __init__(self, points: Tensor, tags: Tensor, options: Options) -> None:
        others = tags[:, None] != tags
        self.visible = others.to(points)
        if (depths := depths_of(points, tags, options)) is not None:
            self.lo, self.hi = soft_weight(depths)
            return
        distances, smoothing = pairwise(points, points, options), options.smoothing
        if smoothing is None:
            smoothing = self._smoothing(distances) * fineness_of(options)
        distances = (distances / smoothing).where(others, 1 / TINY)
        beyond = (distances - distances.amin(1, keepdim=True)).clamp_max(FARTHEST)
        self.lo, self.hi = soft_membership(beyond, 0, RHO, 1)

    def least_share(self, agreement: Tensor) -> Tensor:
        """(B,): the worst-case share of each row's neighbourhood that agrees with it."""
        return share((self.lo * agreement).sum(1), (self.hi * (1 - agreement)).sum(1), 0)

    def chance(self, agreement: Tensor) -> Tensor:
        """(B,): the share that would agree if distance said nothing."""
        return (self.visible * agreement).sum(1) / self.visible.sum(1).clamp_min(1)

    def mean(self, values: Tensor) -> Tensor:
        """The mean of the (B, m) values over each row's neighbourhood."""
        return self.hi @ values / self.hi.sum(1, keepdim=True)

    def _smoothing(self, distances: Tensor) -> Tensor:
        """With no gradient through it, the encoder would chase a scale that gains nothing."""
        distances, weights = distances.flatten(), self.visible.flatten()
        weights = weights / weights.sum().clamp_min(1)
        mean = distances @ weights
        deviation = ((distances - mean).square() @ weights).clamp_min(TINY).sqrt()
        return smoothing_of(mean, deviation)
