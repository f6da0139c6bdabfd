"""The rule for gamma, rho and each row's weight. Answers, tuning and training all use it."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from .._inputs.options import Number, Options
from . import formulas

FLAT_RHO_SPACING = 0.25  # The default at decay 0.
MANDATORY_SHARE = 0.2


def k_of(options: Options, usable: int | Tensor) -> Number:
    """The given k, or the default: round(N^(1/3)), and with decay twice that plus 1."""
    if options.k is not None:
        return options.k
    if isinstance(usable, Tensor):
        root = usable.double().pow(1 / 3).round()
        return (2 * root + 1).minimum(usable) if options.power else root
    whole = round(usable ** (1 / 3))
    return min(2 * whole + 1, usable) if options.power else whole


def rho_of(options: Options, k: Number) -> Number:
    """The given rho in its own unit, or the default `rho_spacing`."""
    if options.rho_value is not None:
        return options.rho_value
    return 0.5 / k if options.power else FLAT_RHO_SPACING


def rows_to_find(options: Options, usable: int | Tensor) -> int:
    """A number of rows that holds every rank in use, and shows where ties end."""
    k = k_of(options, usable)
    rank = spacing_rule(options, k.max().item() if isinstance(k, Tensor) else k)[0]
    return math.ceil(rank) + (not options.power)  # With decay, rows that tie at the edge weigh 0.


def _reaches_next_row(options: Options) -> bool:
    """With decay, the default rho takes its spacing from the gap to the next row alone."""
    return bool(options.power) and options.rho_value is None


def spacing_rule(options: Options, k: Number) -> tuple[Number, Number]:
    """The rank that the spacing is measured to, from rank k, and a factor on that distance."""
    return (k + 1, k) if _reaches_next_row(options) else (2 * k, 1)


def slack_of(options: Options, dtype: torch.dtype) -> float:
    """Rounding a key's numbers turns it, so keys of one direction are this far apart as cosines."""
    return 2 * torch.finfo(dtype).eps + 1e-15 if options.distance == "cosine" else 0.0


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


def soft_weight(inside: Tensor, decay: float = 0.0) -> Tensor:
    """The weight of a row that lies this many smoothing widths inside an edge."""
    if not decay:
        return torch.sigmoid(inside)
    return F.softplus(inside, threshold=40).clamp_min(torch.finfo(inside.dtype).tiny) ** decay


def soft_membership(
    distances: Tensor, gamma: Tensor, rho: Tensor, smoothing: Number, decay: float = 0.0
) -> tuple[Tensor, Tensor]:
    """lo and hi with the edges at gamma - rho and gamma + rho smoothed."""
    inside, margin = (gamma - distances) / smoothing, rho / smoothing
    return soft_weight(inside - margin, decay), soft_weight(inside + margin, decay)


class Edges:
    """Gamma and rho, from each query's sorted distances. Every per-query value is (Q, 1).

    `slack` is the rounding in the distances that does not grow with their size.
    """

    def __init__(
        self, distances: Tensor, options: Options, usable: int | Tensor, slack: float = 0.0
    ) -> None:
        self.distances, self.options, self.usable, self.slack = distances, options, usable, slack
        self.k, self.decay = k_of(options, usable), options.power
        self.nearest = distances[:, :1]
        gamma = options.gamma
        self.gamma = at_rank(distances, self.k) if gamma is None else self.per_query(gamma)

    @cached_property
    def span(self) -> Tensor:
        """Gamma less the nearest distance: the length over which weights fall."""
        return self.gamma - self.nearest

    @cached_property
    def outer_distance(self) -> Tensor:
        """The distance at the rank that the spacing reaches to."""
        rank = spacing_rule(self.options, self.k)[0]
        if isinstance(rank, Tensor) or isinstance(self.usable, Tensor):
            rank = self.per_query(rank).minimum(self.per_query(self.usable))
        else:
            rank = min(rank, self.usable)
        return at_rank(self.distances, rank)

    @cached_property
    def spacing(self) -> Tensor:
        """The distance from rank k to rank 2k."""
        kth = self.gamma if self.options.gamma is None else at_rank(self.distances, self.k)
        spacing = self.outer_distance - kth
        if self.decay:
            return spacing * spacing_rule(self.options, self.k)[1]
        return spacing.masked_fill(self.outer_distance <= self.with_ties(kth), 0)

    @cached_property
    def rho(self) -> Tensor:
        unit, value = self.options.rho_unit, rho_of(self.options, self.k)
        if unit == "rho":
            return self.per_query(value)
        if unit == "rho_ratio":
            return value * self.gamma
        if self.decay:
            return formulas.falling_rho(value, self.spacing, self.span)
        rho = value * self.spacing
        if self.options.rho_value is not None:
            return rho
        # A default must not leave nearly every row optional, nor a block of rows that tie at gamma.
        at_gamma = self._within(self.with_ties(self.gamma)) - self._within(
            self.without_ties(self.gamma)
        )
        too_few = self._within(self.gamma - rho) < MANDATORY_SHARE * self._within(self.gamma + rho)
        return rho.masked_fill(too_few | (at_gamma > 1), 0)

    @cached_property
    def reach(self) -> Tensor:
        """Gamma + rho: rows beyond it weigh nothing."""
        return self.gamma + self.rho

    @cached_property
    def falling_edge(self) -> Tensor:
        """With decay: the reach, short of the rows that tie with it."""
        return self.without_ties(self.reach)

    @cached_property
    def flat(self) -> Tensor:
        """With decay: the queries whose reach ends at their nearest row."""
        return self.falling_edge <= self.nearest

    def paper_membership(self) -> tuple[Tensor, Tensor]:
        """lo and hi at decay 0, as booleans: the mandatory rows, and the rows in reach."""
        values = (value.detach() for value in (self.distances, self.gamma, self.rho))
        return formulas.paper_membership(*values, self.slack)

    def falling_membership(self) -> tuple[Tensor, Tensor]:
        """lo and hi with decay, scaled so that the nearest row has hi = 1."""
        inside = self.falling_edge - self.distances
        # No answer depends on the scale of the weights, so it needs no gradient.
        scale = inside.detach()[:, :1].masked_fill(self.flat, 1)
        lo, hi = formulas.falling_weights(inside / scale, self.rho / scale, self.decay)
        # A flat query has no weight so far, and its tied rows count alike.
        alike = self.distances <= self.with_ties(self.reach).where(self.flat, -1)
        return lo + alike, hi + alike

    def with_ties(self, distance: Tensor) -> Tensor:
        """Just past this distance and those that tie with it."""
        return formulas.with_ties(distance.detach(), self.slack)

    def without_ties(self, distance: Tensor) -> Tensor:
        """Just short of them."""
        return formulas.without_ties(distance, self.slack)

    def per_query(self, value: Number) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(self.distances.dtype).expand(len(self.distances), 1)
        return self.distances.new_full((len(self.distances), 1), value)

    def _within(self, distance: Tensor) -> Tensor:
        return (self.distances <= distance).sum(1, keepdim=True)
