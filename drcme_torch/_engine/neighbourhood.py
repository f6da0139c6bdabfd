"""The rows that a search found for each query: whether they are enough, and what they weigh."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from .._inputs.options import Number, Options
from .._inputs.request import Request
from .._runtime.elementwise import fixed
from .._search import FAR, METRICS, Neighbours
from .balance import class_totals
from .membership import Edges, soft_membership, soft_weight
from .rule import TRAINING_TAIL, own_smoothing, rows_to_find, soft_reach

# With no mandatory row, soft lower weights vanish faster than the tails of rows out of reach.
# Holding their sum at this share of the upper weights' lets smoothing tend to the exact estimator.
MANDATORY_FLOOR = 1e-8


def checked_size(name: str, values: Tensor) -> Tensor:
    """Weighted sums of squares must not overflow."""
    if not torch.linalg.vector_norm(fixed(values)).item() < FAR:
        raise ValueError(f"{name} must be far below {FAR:.0e} in size: rescale")
    return values


def weights_at(request: Request, indices: Tensor) -> Tensor | None:
    """The weights of each query's (Q, M) rows, if they have any."""
    given, weights = request.weights, None
    if given is not None:
        weights = checked_size("weights", given.take(indices).double())
    if not request.options.balanced:
        return weights
    totals = class_totals(request, request.targets.take(indices).long())
    return (1 if weights is None else weights) / totals.where(totals > 0, 1)


class Neighbourhood(Edges):
    """The edges of each query, with the rows inside them."""

    def __init__(self, request: Request, found: Neighbours) -> None:
        super().__init__(found.distances, request.options, request.usable, request.key_dtype)
        self.request, self.found = request, found

    def under(self, options: Options) -> Neighbourhood:
        """The neighbourhood of settings that reach no farther, without the rows they leave."""
        request = replace(self.request, options=options)
        distances, indices, beyond = self.found
        needed = Neighbourhood(request, self.found).needed.contiguous()
        count = int(torch.searchsorted(distances, needed, right=True).max())
        rows = slice(max(count, rows_to_find(options, self.usable)))
        found = Neighbours(distances[:, rows].contiguous(), indices[:, rows], beyond)
        narrow = Neighbourhood(request, found)
        narrow.targets = self.targets[:, rows].contiguous()
        narrow.row_weights = None if self.row_weights is None else self.row_weights[:, rows]
        return narrow

    @cached_property
    def targets(self) -> Tensor:
        targets = self.request.targets.take(self.found.indices)
        if self.options.num_classes is not None:
            return targets.long()
        is_wide = targets.dtype == torch.float64
        return checked_size("targets", targets) if is_wide else targets.double()

    @cached_property
    def row_weights(self) -> Tensor | None:
        return weights_at(self.request, self.found.indices)

    @cached_property
    def smoothing(self) -> Tensor | None:
        """The width of soft membership, or None where membership is exact."""
        given = self.options.smoothing
        if given is None:
            return own_smoothing(self.spacing, self.rule) if self.options.smooths_itself else None
        return self.per_query(given) if isinstance(given, Tensor) or given else None

    @cached_property
    def needed(self) -> Tensor:
        """Every row within this distance bears on the answer."""
        if self.smoothing is not None:
            needed = self._soft_reach
        else:
            needed = self.reach.where(self.flat, self.edge.detach()) if self.decay else self.reach
        if self.options.gamma is not None:
            needed = needed.maximum(self.with_ties(self.nearest))
        if self.options.smooths_itself or self.options.rho_unit == "rho_spacing":
            return needed.maximum(self.outer_edge)
        return needed

    def unsettled(self) -> Tensor:
        """(Q,): the queries for which a row that bears on the answer may not have been found."""
        return (self.found.beyond <= self.needed.clamp_max(FAR / 2))[:, 0]

    @cached_property
    def exact_membership(self) -> tuple[Tensor, Tensor]:
        """lo and hi without smoothing."""
        stranded = self.stranded
        lo, hi = self.weights()
        if self.options.rho_value is not None:  # A given rho may reach even the padding.
            is_row = self.distances < FAR
            lo, hi = lo * is_row, hi * is_row
        if stranded is not None:
            nearest = (self.distances <= self.with_ties(self.nearest)).double()
            lo, hi = nearest.where(stranded, lo), nearest.where(stranded, hi)
        return self._weighted(lo), self._weighted(hi)

    @cached_property
    def membership(self) -> tuple[Tensor, Tensor]:
        """lo and hi, soft where there is smoothing."""
        if self.smoothing is None:
            return self.exact_membership
        soft = self.smoothing > 0
        soft = soft if self.stranded is None else soft & ~self.stranded
        smoothing = self.smoothing.where(soft, 1)
        lo, hi = soft_membership(self.distances, self.gamma, self.rho, smoothing, self.decay)
        kept = self._weighted((self.distances <= self._soft_reach.clamp_max(FAR / 2)).double())
        kept = kept / hi.detach()[:, :1].where(soft, 1) if self.decay else kept
        lo, hi = lo * kept, hi * kept
        share = lo.sum(1, keepdim=True) / hi.sum(1, keepdim=True).where(soft, 1)
        if (share < MANDATORY_FLOOR).any():
            lo = lo + (MANDATORY_FLOOR - share).relu() * hi
        if soft.all():
            return lo, hi
        return lo.where(soft, self.exact_membership[0]), hi.where(soft, self.exact_membership[1])

    @cached_property
    def stranded(self) -> Tensor | None:
        """The queries that have no row in reach and use the nearest, or None if there are none."""
        is_given, named = self.options.gamma is not None, self.options.distance in METRICS
        # The limit on keys and queries keeps the named distances in range.
        if not named and (self.nearest if is_given else self.gamma).max().item() >= FAR / 2:
            raise ValueError(f"queries and keys must be less than {FAR / 2:g} apart: rescale them")
        if not is_given:
            return None
        stranded = self.nearest > self.reach
        if not stranded.any():
            return None
        if self.options.on_empty == "nearest":
            return stranded
        query = int(stranded.nonzero()[0, 0])
        gamma, rho, distance = (t[query].item() for t in (self.gamma, self.rho, self.nearest))
        raise ValueError(
            f"{self.request.describe(query)} has no row in reach: the nearest is {distance:.12g} "
            f"away, with gamma={gamma:.12g} and rho={rho:.12g}. Raise rho to at least "
            f"{distance - gamma:.15g}, give k instead of gamma, or pass on_empty='nearest'"
        )

    @cached_property
    def _soft_reach(self) -> Tensor:
        """The rows beyond this distance together weigh a negligible share of the mandatory rows."""
        assert self.smoothing is not None
        smoothing = self.smoothing.detach()
        inside = (self.span - self.rho).detach() / smoothing.where(smoothing > 0, 1)
        floor = MANDATORY_FLOOR * soft_weight(inside.new_zeros(()), self.decay)
        mandatory = soft_weight(inside, self.decay).clamp(floor, floor.new_ones(()))
        weights = self.request.weights
        total: Number = self.usable
        if self.options.balanced:
            total = self.options.num_classes or 1
        elif weights is not None:
            total = weights.of_queries(weights.values.sum(1, keepdim=True))
        if self.row_weights is not None:  # Of rows that tie as the nearest, any may come first.
            is_nearest = self.distances <= self.with_ties(self.nearest)
            mandatory = mandatory * (self.row_weights * is_nearest).amax(1, keepdim=True)
        tail = TRAINING_TAIL if self.options.smooths_itself else torch.finfo(self.request.dtype).eps
        return soft_reach(self.reach, smoothing, total, tail * mandatory, self.rule).detach()

    def _weighted(self, membership: Tensor) -> Tensor:
        return membership if self.row_weights is None else membership * self.row_weights
