"""Which options the fused kernels can serve, and those options as plain numbers."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._inputs.options import NUMBERS, Options
from ..._solvers.scalar import SQUARED
from ..radii import default_deviations
from ..rule import SPACING, Rule, k_of, likely_rows, rule_of
from .reals import COST, DEVIATION, SPREAD, Targets

LARGEST_SETTING = 1e15  # Below it no radius can overflow.


class Plan(NamedTuple):
    wanted: int
    rule: Rule
    moves: tuple[Targets, ...]  # One for each quantile level.
    num_classes: int | None
    norm: float
    rho: Tensor | None = None  # Where it needs a gradient.


def plan_of(options: Options, rows: int, dtype: torch.dtype) -> Plan | None:
    """For queries that may use this many rows, whose keys have this dtype.

    It is kept on the options, which a layer makes once, for as long as those stay the same.
    """
    known = options.memo.get("plan")
    if known is not None and known[0] == rows and known[1] is dtype:
        return known[2]
    tensors = {n: v for n in NUMBERS if isinstance(v := getattr(options, n), Tensor)}
    learnt = {n for n, t in tensors.items() if t.requires_grad and torch.is_grad_enabled()}
    if any(t.numel() != 1 for t in tensors.values()) or learnt - {options.rho_unit}:
        return None
    numbers = options.in_numbers(tensors)
    numbers.check()
    plan = _new_plan(numbers, rows, dtype)
    if not tensors:  # A tensor may change in place.
        options.memo["plan"] = rows, dtype, plan
    if plan is None or not learnt:
        return plan
    # The kernels find the gradient in its logarithm.
    return plan._replace(rho=tensors[options.rho_unit]) if plan.rule.rho > 1e-100 else None


def shared_plan(options: Options, least: int, most: int, dtype: torch.dtype) -> Plan | None:
    """One that serves every query, if each may use from `least` to `most` rows."""
    if not least or (plan := plan_of(options, least, dtype)) is None:
        return None
    has_one_rule = k_of(options, most) == plan.rule.k and not plan.rule.smoothed_rows
    return plan if least == most or (plan.wanted < least and has_one_rule) else None


def _new_plan(options: Options, rows: int, dtype: torch.dtype) -> Plan | None:
    k, outer_rank, stretch, rho, unit, decay, slack, is_guarded = rule_of(options, rows, dtype)[:8]
    gamma = -1.0 if options.gamma is None else float(options.gamma)
    radius, theta = options.target_radius, 1.0 if options.theta is None else float(options.theta)
    is_usual = (
        options.backend == "closed_form"
        and options.loss_fn is None
        and not options.smoothing
        and not (options.smooths_itself and (gamma >= 0 or options.balanced))
        and (not decay or unit != SPACING or rho <= 1)  # Or many queries have no mandatory row.
        and k == int(k) <= rows
        and max(radius or 0, gamma, rho, 1 / theta) < LARGEST_SETTING
    )
    if not is_usual:
        return None
    wanted = min(likely_rows(options, rows), rows)
    if decay and not rho:  # No spacing is needed.
        wanted = outer_rank = min(int(k) + 1, rows)
    plain = int(k), int(outer_rank), float(stretch), float(rho), unit, float(decay)
    rule = Rule(*plain, slack, is_guarded, gamma, rows * options.smooths_itself)
    moves = tuple(_moves(options, rule, theta, level) for level in options.levels or [SQUARED])
    return Plan(wanted, rule, moves, options.num_classes, options.norm)


def _moves(options: Options, rule: Rule, theta: float, level: float) -> Targets:
    if options.target_radius is not None:
        measure, size = DEVIATION, options.target_radius
    elif options.theta is not None or rule.rho_unit != SPACING:
        measure, size = COST, theta
    else:
        measure, size = (
            (DEVIATION, default_deviations(options, rule.k)) if rule.decay else (SPREAD, 1)
        )
    is_default = measure == DEVIATION and options.target_radius is None
    least, most = map(float, options.bounds or (-math.inf, math.inf))
    confined = is_default and options.rho_value is None
    return Targets(measure, float(size), is_default, confined, least, most, level)
