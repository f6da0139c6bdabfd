"""The rule on tensors, and what only they need: smoothing, and a gamma for each query."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from .._inputs.options import Number, Options
from .._runtime.elementwise import sigmoid
from . import rule


def soft_weight(inside: Tensor, decay: float = 0.0) -> Tensor:
    """The weight of a row that lies this many smoothing widths inside an edge."""
    if not decay:
        return sigmoid(inside)
    return F.softplus(inside, threshold=40).clamp_min(torch.finfo(inside.dtype).tiny) ** decay


def soft_membership(
    distances: Tensor, gamma: Number, rho: Number, smoothing: Number, decay: float = 0.0
) -> tuple[Tensor, Tensor]:
    """lo and hi with the edges at gamma - rho and gamma + rho smoothed."""
    inner, outer = rule.soft_depths(distances, gamma, rho, smoothing)
    return soft_weight(inner, decay), soft_weight(outer, decay)


class Edges:
    """Gamma and rho, from each query's sorted distances. Every per-query value is (Q, 1)."""

    def __init__(
        self, distances: Tensor, options: Options, usable: int | Tensor, dtype: torch.dtype
    ) -> None:
        self.distances, self.options, self.usable = distances, options, usable
        self.rule = rule.rule_of(options, usable, dtype)
        self.k, self.decay, self.nearest = self.rule.k, self.rule.decay, distances[:, :1]
        given = options.gamma
        self.gamma = rule.gamma_in(distances, self.rule) if given is None else self.per_query(given)

    @cached_property
    def span(self) -> Tensor:
        """Gamma less the nearest distance: the length over which weights fall."""
        return self.gamma - self.nearest

    @cached_property
    def outer_edge(self) -> Tensor:
        """The end of the rows that set the spacing. It has no gradient."""
        return rule.outer_edge_in(self.distances, self.rule)

    @cached_property
    def spacing(self) -> Tensor:
        kth = self.gamma if self.options.gamma is None else rule.at_rank(self.distances, self.k)
        return rule.spacing_in(self.distances, kth, self.rule)

    @cached_property
    def rho(self) -> Tensor:
        spacing = self.spacing if self.rule.rho_unit == rule.SPACING else None
        rho = rule.rho_in(self.distances, self.gamma, spacing, self.rule)
        return self.per_query(rho) if self.rule.rho_unit == rule.DISTANCE else rho

    @cached_property
    def edge(self) -> Tensor:
        """Rows beyond it weigh nothing, unless the query is flat."""
        return rule.edge_at(self.gamma + self.rho, self.rule)

    @cached_property
    def reach(self) -> Tensor:
        """Gamma + rho, with the rows that tie there. It has no gradient."""
        return self.with_ties(self.gamma + self.rho) if self.decay else self.edge

    @cached_property
    def flat(self) -> Tensor:
        """With decay: the queries whose reach ends at their nearest row."""
        return rule.is_flat(self.nearest, self.edge)

    def weights(self) -> tuple[Tensor, Tensor]:
        """lo and hi."""
        edges = self.gamma, self.rho, self.edge, self.reach
        return rule.weights_of(self.distances, self.nearest, edges, self.rule)

    def with_ties(self, distance: Tensor) -> Tensor:
        """Just past this distance and those that tie with it."""
        return rule.with_ties(distance, self.rule.slack)

    def per_query(self, value: Number) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(self.distances.dtype).expand(len(self.distances), 1)
        return self.distances.new_full((len(self.distances), 1), value)
