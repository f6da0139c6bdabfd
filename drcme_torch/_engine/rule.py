"""The rule for gamma, rho and each row's weight. Answers, tuning and training all use it.

Each function runs as it stands on tensors, and is compiled into the kernels. `distances` are
sorted: a (Q, M) tensor, whose per-query values are (Q, 1), or in a kernel one group's M values.
"""

import math
from typing import Any, NamedTuple

import torch
from numba.extending import overload, register_jitable
from torch import Tensor

from .._inputs.options import RHO_UNITS, Number, Options
from .._runtime.compiling import inlined_formula
from .._runtime.elementwise import (
    Value,
    at_least,
    fixed,
    indicator,
    log,
    minimum,
    power,
    relu,
    where,
)

# Distances that differ by float64 rounding alone are tied.
TIE = 2.0**-48
FLAT_RHO_SPACING = 0.25  # The default at decay 0.
MANDATORY_SHARE = 0.2  # Under that default, of the rows in reach.
# The share of the mandatory weight that the layer's own smoothing may drop.
TRAINING_TAIL = 1e-3
SOFT_ROWS = 32  # About so many more rows then bear on an answer.
DISTANCE, RATIO, SPACING = range(len(RHO_UNITS))


class Rule(NamedTuple):
    """A call's settings, with their defaults filled in."""

    k: Any
    outer_rank: Any  # The spacing is measured from rank k to this one,
    stretch: Any  # and multiplied by this.
    rho: Any
    rho_unit: int
    decay: float
    slack: float  # The rounding in the distances that does not grow with their size.
    is_guarded: bool  # Rho has its default at decay 0, which gives way where the data ask for it.
    gamma: float = -1.0  # For the kernels, where it is given.
    smoothed_rows: int = 0  # For them, where the layer smooths by itself: all that a query may use.


def rule_of(options: Options, usable: int | Tensor, dtype: torch.dtype) -> Rule:
    """For queries that may use this many rows, whose keys have this dtype."""
    k = k_of(options, usable)
    rank, stretch = _spacing_rule(options, k)
    if isinstance(rank, Tensor):
        rank = rank.clamp_max(usable)
    else:
        rank = usable.double().clamp_max(rank) if isinstance(usable, Tensor) else min(rank, usable)
    # Rounding a key's numbers turns it, so keys of one direction are this far apart as cosines.
    slack = 2 * torch.finfo(dtype).eps + 1e-15 if options.distance == "cosine" else 0.0
    unit = RHO_UNITS.index(options.rho_unit)
    is_guarded = not options.power and options.rho_value is None
    return Rule(k, rank, stretch, rho_of(options, k), unit, options.power, slack, is_guarded)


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
    rank = _spacing_rule(options, k.max().item() if isinstance(k, Tensor) else k)[0]
    return math.ceil(rank) + (not options.power)  # With decay, rows that tie at the edge weigh 0.


def likely_rows(options: Options, usable: int | Tensor) -> int:
    """With those that the layer's own smoothing is likely to need."""
    return rows_to_find(options, usable) + SOFT_ROWS * options.smooths_itself


def _spacing_rule(options: Options, k: Number) -> tuple[Number, Number]:
    """With decay, the default rho takes its spacing from the gap to the next row alone."""
    return (k + 1, k) if options.power and options.rho_value is None else (2 * k, 1)


def at_rank(distances: Tensor, rank: Number) -> Tensor:
    """The distance at a rank that counts from 1, interpolated linearly."""
    if isinstance(rank, Tensor):
        rank = rank.expand(len(distances), 1)
        above = rank.detach().ceil().long()
        ends = distances.gather(1, torch.cat([above - 1, (above - 2).clamp_min(0)], 1))
        return ends[:, :1].lerp(ends[:, 1:], above - rank)
    upper = math.ceil(rank)
    value = distances[:, upper - 1 : upper]
    return value if upper == rank else value.lerp(distances[:, upper - 2 : upper - 1], upper - rank)


@overload(at_rank)
def _at_whole_rank(distances, rank) -> Any:  # type: ignore[no-untyped-def]
    return lambda distances, rank: distances[rank - 1]


def count_within(distances: Tensor, limit: Tensor) -> Tensor:
    return (distances <= limit).sum(1, keepdim=True).double()


@overload(count_within)
def _count_within(distances, limit) -> Any:  # type: ignore[no-untyped-def]
    def count(distances, limit) -> Value:  # type: ignore[no-untyped-def]
        total: Value = 0.0
        for i in range(len(distances)):
            total += indicator(distances[i] <= limit)
        return total

    return count


@register_jitable
def with_ties(distance: Value, slack: float) -> Value:
    """Just past this distance and those that tie with it. It has no gradient."""
    past = fixed(distance) * (1 + TIE)
    return past + slack if slack else past


@register_jitable
def without_ties(distance: Value, slack: float) -> Value:
    """Just short of them."""
    return distance * (1 - TIE) - slack if slack else distance * (1 - TIE)


@register_jitable
def gamma_in(distances: Value, rule: Rule) -> Value:
    """Gamma, where it is not given."""
    return at_rank(distances, rule.k)


@register_jitable
def spacing_in(distances: Value, kth: Value, rule: Rule) -> Value:
    """The distance from rank k, which lies at `kth`, to rank 2k."""
    outer = at_rank(distances, rule.outer_rank)
    if rule.decay:
        return (outer - kth) * rule.stretch
    return where(outer <= edge_at(kth, rule), 0.0, outer - kth)


@register_jitable
def outer_edge_in(distances: Value, rule: Rule) -> Value:
    """The end of the rows that set the spacing. It has no gradient."""
    return edge_at(fixed(at_rank(distances, rule.outer_rank)), rule)


@register_jitable
def rho_in(distances: Value, gamma: Value, spacing: Value, rule: Rule) -> Value:
    """Rho as a distance. The spacing is read only where it is the unit."""
    if rule.rho_unit != SPACING:
        return rule.rho * gamma if rule.rho_unit == RATIO else rule.rho
    if rule.decay:  # The span caps the spacing, so that the nearest row keeps its weight.
        spacing = minimum(spacing, gamma - at_rank(distances, 1))
    rho = rule.rho * spacing
    if not rule.is_guarded:
        return rho
    # A default must not leave nearly every row optional, nor a block of rows that tie at gamma.
    before = count_within(distances, without_ties(gamma, rule.slack))
    at_gamma = count_within(distances, with_ties(gamma, rule.slack)) - before
    mandatory, in_reach = count_within(distances, gamma - rho), count_within(distances, gamma + rho)
    return where((mandatory < MANDATORY_SHARE * in_reach) | (at_gamma > 1), 0.0, rho)


@register_jitable
def edge_at(distance: Value, rule: Rule) -> Value:
    """Such as gamma + rho. Rows that tie there are inside it at decay 0, and else weigh 0."""
    if rule.decay:
        return without_ties(distance, rule.slack)
    return with_ties(distance, rule.slack)


@inlined_formula
def is_flat(nearest: Value, edge: Value) -> Value:
    """With decay: whether the reach ends at the nearest row."""
    return edge <= nearest


@inlined_formula
def weights_of(distance: Value, nearest: Value, edges: Value, rule: Rule) -> tuple[Value, Value]:
    """lo and hi of a row. The nearest has hi = 1, and a flat query's tied rows count alike.

    `edges` are gamma, rho, and the edge and the reach at their sum.
    """
    gamma, rho, edge, reach = edges
    if not rule.decay:
        inner = with_ties(gamma, rule.slack) - fixed(rho)
        return indicator(distance <= inner), indicator(distance <= reach)
    span = fixed(edge - nearest)  # No answer depends on the scale of the weights.
    scale = where(span > 0, span, 1.0)
    inside, margin = (edge - distance) / scale, 2 * rho / scale
    alike = indicator(distance <= where(is_flat(nearest, edge), reach, -1.0))
    return power(relu(inside - margin), rule.decay) + alike, power(relu(inside), rule.decay) + alike


@inlined_formula
def soft_depths(distance: Value, gamma: Value, rho: Value, smoothing: Value) -> tuple[Value, Value]:
    """How many smoothing widths a row lies inside gamma - rho, and inside gamma + rho."""
    inside, margin = (gamma - distance) / smoothing, rho / smoothing
    return inside - margin, inside + margin


@inlined_formula
def own_smoothing(spacing: Value, rule: Rule) -> Value:
    """The gap between rows, at which the least error is at about the same rho as without it."""
    return spacing / rule.k


@inlined_formula
def soft_reach(reach: Value, smoothing: Value, total: Value, dropped: Value, rule: Rule) -> Value:
    """Beyond it, rows of this total weight together keep less than the `dropped` weight."""
    return reach + smoothing * log(total / dropped) / (rule.decay or 1.0)


@register_jitable
def budget(distance: Value, gamma: Value, rho: Value) -> Value:
    """What is left of rho once a row has moved to within gamma."""
    return at_least(rho - relu(distance - gamma), 0.0)
