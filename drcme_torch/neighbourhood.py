"""From the distances to a query's nearest rows to its local problem."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .options import Number
from .request import Request, take
from .search import FAR, Neighbours

# Distances that differ by float64 rounding alone are tied.
TIE = 2.0**-48
# With no mandatory row, soft lower weights vanish faster than the tails of rows out of reach.
# Holding their sum at this share of the upper weights' lets smoothing tend to the exact estimator.
MANDATORY_FLOOR = 1e-8
# The share of the mandatory weight that the layer's own smoothing may drop.
TRAINING_TAIL = 1e-3


@dataclass(frozen=True)
class Problem:
    """Row i has a weight from lo[i] to hi[i], and its target may move by radii[i].

    All are float64 and (Q, M), but vector targets are (Q, M, m) and classes are integers. Rows
    with hi > 0 come first.
    """

    targets: Tensor
    radii: Tensor
    lo: Tensor
    hi: Tensor


def default_rank(usable: int | Tensor) -> Number:
    """k = round(N^(1/3))."""
    if isinstance(usable, Tensor):
        return usable.double().pow(1 / 3).round()
    return round(usable ** (1 / 3))


def rank_of(request: Request) -> Number:
    """The given k, or the default."""
    return default_rank(request.usable) if request.options.k is None else request.options.k


def first_width(request: Request) -> int:
    """A number of rows that holds every rank in use, and one more to show where ties end."""
    k = rank_of(request)
    return math.ceil(2 * (k.max().item() if isinstance(k, Tensor) else k)) + 1


def at_rank(distances: Tensor, rank: Number) -> Tensor:
    """Sorted distances, interpolated linearly at a rank that counts from 1."""
    if isinstance(rank, Tensor):
        rank = rank.expand(len(distances), 1)
        above = rank.detach().ceil().long()
        ends = distances.gather(1, torch.cat([above - 1, (above - 2).clamp_min(0)], 1))
        return ends[:, :1].lerp(ends[:, 1:], above - rank)
    upper = math.ceil(rank)
    value = distances[:, upper - 1 : upper]
    return value if upper == rank else value.lerp(distances[:, upper - 2 : upper - 1], upper - rank)


def _check_size(name: str, values: Tensor) -> Tensor:
    """Weighted sums of squares must not overflow."""
    if not torch.linalg.vector_norm(values.detach()).item() < FAR:
        raise ValueError(f"{name} must be far below {FAR:.0e} in size: rescale")
    return values


class Neighbourhood:
    """Gamma, rho and each row's membership. Every per-query value has shape (Q, 1)."""

    def __init__(self, request: Request, found: Neighbours) -> None:
        self.request, self.options = request, request.options
        self.found, self.distances = found, found.distances
        self.k = rank_of(request)

    @cached_property
    def kth_distance(self) -> Tensor:
        return at_rank(self.distances, self.k)

    @cached_property
    def gamma(self) -> Tensor:
        gamma = self.options.gamma
        return self.kth_distance if gamma is None else self._per_query(gamma)

    @cached_property
    def outer_distance(self) -> Tensor:
        """The distance at rank min(2k, N)."""
        rank, usable = 2 * self.k, self.request.usable
        if isinstance(rank, Tensor) or isinstance(usable, Tensor):
            rank = self._per_query(rank).minimum(self._per_query(usable))
        else:
            rank = min(rank, usable)
        return at_rank(self.distances, rank)

    @cached_property
    def spacing(self) -> Tensor:
        spacing = self.outer_distance - self.kth_distance
        tied = spacing <= TIE * self.outer_distance.detach()
        return spacing.masked_fill(tied, 0) if tied.any() else spacing

    @cached_property
    def rho(self) -> Tensor:
        unit, value = self.options.rho_unit, self.options.rho_value
        if unit == "rho":
            return self._per_query(value)
        return value * (self.gamma if unit == "rho_ratio" else self.spacing)

    @cached_property
    def width(self) -> Tensor | None:
        """The width of soft membership, or None where membership is hard."""
        smoothing, default = self.options.smoothing, self.request.default_width
        if smoothing is None:
            return None if default is None else default(self)
        return self._per_query(smoothing) if isinstance(smoothing, Tensor) or smoothing else None

    @cached_property
    def row_weights(self) -> Tensor | None:
        weights = self.request.weights
        if weights is None:
            return None
        return _check_size("weights", take(weights, self.found.indices).double())

    @cached_property
    def targets(self) -> Tensor:
        targets = take(self.request.targets, self.found.indices)
        return targets.double() if self.options.num_classes is None else targets.long()

    @cached_property
    def hard_reach(self) -> Tensor:
        """Gamma + rho: rows within it are in reach."""
        return (self.gamma.detach() + self.rho.detach()) * (1 + TIE)

    @cached_property
    def soft_reach(self) -> Tensor:
        """The rows beyond this distance together weigh a negligible share of the mandatory rows."""
        assert self.width is not None
        gamma, rho, width = self.gamma.detach(), self.rho.detach(), self.width.detach()
        nearest = self.distances.detach()[:, :1]
        safe_width = width.where(width > 0, 1)
        mandatory = torch.sigmoid((gamma - rho - nearest) / safe_width)
        mandatory = mandatory.clamp_min(MANDATORY_FLOOR / 2)
        total: Number = self.request.usable
        if self.request.weights is not None and self.row_weights is not None:
            total = self.request.weights.detach().sum(1, keepdim=True)
            mandatory = mandatory * self.row_weights.detach()[:, :1]
        given = self.options.smoothing is not None
        tail = torch.finfo(self.request.dtype).eps if given else TRAINING_TAIL
        return self.hard_reach + width * torch.log(total / (tail * mandatory))

    @cached_property
    def needed(self) -> Tensor:
        """Every row within this distance bears on the answer."""
        needed = self.hard_reach if self.width is None else self.soft_reach
        if self.options.rho_unit == "rho_spacing" or self.request.default_width is not None:
            return needed.maximum(self._outer_reach)
        if self.options.gamma is not None:
            return needed.maximum(self.distances.detach()[:, :1] * (1 + TIE))
        return needed

    def unsettled(self) -> Tensor:
        """(Q,): the queries for which a row that bears on the answer may not have been found."""
        return (self.found.beyond <= self.needed.clamp_max(FAR / 2))[:, 0]

    @cached_property
    def hard_membership(self) -> tuple[Tensor, Tensor]:
        """The paper's lo and hi: mandatory rows, and rows in reach."""
        distances = self.distances.detach()
        lo = distances <= self.gamma.detach() * (1 + TIE) - self.rho.detach()
        hi = distances <= self.hard_reach.clamp_max(FAR / 2)
        if self.stranded is not None:
            nearest = self.stranded & (distances <= distances[:, :1] * (1 + TIE))
            lo, hi = lo | nearest, hi | nearest
        return self._weighted(lo.double()), self._weighted(hi.double())

    @cached_property
    def membership(self) -> tuple[Tensor, Tensor]:
        """lo and hi, soft where there is a width."""
        if self.width is None:
            return self.hard_membership
        soft = self.width > 0 if self.stranded is None else (self.width > 0) & ~self.stranded
        width, inside = self.width.where(soft, 1), self.gamma - self.distances
        kept = self._weighted((self.distances <= self.soft_reach.clamp_max(FAR / 2)).double())
        hi = torch.sigmoid((inside + self.rho) / width) * kept
        lo = torch.sigmoid((inside - self.rho) / width) * kept
        share = lo.sum(1, keepdim=True) / hi.sum(1, keepdim=True).where(soft, 1)
        if (share < MANDATORY_FLOOR).any():
            lo = lo + (MANDATORY_FLOOR - share).relu() * hi
        if soft.all():
            return lo, hi
        return lo.where(soft, self.hard_membership[0]), hi.where(soft, self.hard_membership[1])

    @cached_property
    def budgets(self) -> Tensor:
        """What is left of rho once a row has moved to within gamma."""
        return (self.rho - (self.distances - self.gamma).relu()).clamp_min(0)

    def problem(self, theta: Number | None) -> Problem:
        """The local problem when moving a target by one unit costs `theta`."""
        if self.options.num_classes is not None:
            radii = torch.zeros_like(self.distances)
        elif theta is not None:
            radii = self.budgets / theta
        elif self.options.rho_unit == "rho_spacing":
            radii = self.budgets * (4 * self._spread() / self.spacing.where(self.spacing > 0, 1))
        else:
            radii = self.budgets
        membership = self.membership
        if self.options.num_classes is None:
            _check_size("targets", self.targets)
            _check_size("rho / theta", radii)
        return Problem(self.targets, radii, *membership)

    def _spread(self) -> Tensor:
        """The root-mean-square distance from their mean of the targets within rank 2k."""
        inside = (self.distances <= self._outer_reach)[..., None].double()
        count, targets = inside.sum(1, keepdim=True), self.targets.reshape(*inside.shape[:2], -1)
        targets = (targets - targets[:, :1]) * inside  # Equal targets then have no spread at all.
        deviations = targets.addcmul(inside, targets.sum(1, keepdim=True) / count, value=-1)
        return torch.linalg.vector_norm(deviations, dim=(1, 2))[:, None] / count[:, 0].sqrt()

    @cached_property
    def _outer_reach(self) -> Tensor:
        return self.outer_distance.detach() * (1 + TIE)

    @cached_property
    def stranded(self) -> Tensor | None:
        """The queries that have no row in reach and use the nearest, or None if there are none."""
        nearest = self.distances.detach()[:, :1]
        if (nearest if self.options.gamma is not None else self.gamma).max().item() >= FAR / 2:
            raise ValueError(f"queries and keys must be less than {FAR / 2:g} apart: rescale them")
        if self.options.gamma is None:
            return None
        stranded = nearest > self.hard_reach
        if not stranded.any():
            return None
        if self.options.on_empty == "nearest":
            return stranded
        query = int(stranded.nonzero()[0, 0])
        gamma, rho, distance = (t[query].item() for t in (self.gamma, self.rho, nearest))
        raise ValueError(
            f"{self.request.describe(query)} has no row in reach: the nearest is {distance:.12g} "
            f"away, with gamma={gamma:.12g} and rho={rho:.12g}. Raise rho to at least "
            f"{distance - gamma:.15g}, give k instead of gamma, or pass on_empty='nearest'"
        )

    def _weighted(self, membership: Tensor) -> Tensor:
        return membership if self.row_weights is None else membership * self.row_weights

    def _per_query(self, value: Number) -> Tensor:
        if isinstance(value, Tensor):
            return value.double().expand(len(self.distances), 1)
        return self.distances.new_full((len(self.distances), 1), value)
