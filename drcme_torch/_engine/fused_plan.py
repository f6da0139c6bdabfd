"""Which options the fused kernels can serve, and those options as plain numbers."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._inputs.options import NUMBERS, Options
from .._solvers.scalar import SQUARED
from .fused_kernels import Targets
from .radii import default_deviations
from .rule import SPACING, Rule, k_of, rows_to_find, rule_of

LARGEST_SETTING = 1e15  # Below it no radius can overflow.


class Plan(NamedTuple):
    wanted: int
    rule: Rule
    moves: Targets
    num_classes: int | None


def plan_of(options: Options, rows: int, dtype: torch.dtype) -> Plan | None:
    """For queries that may use this many rows, whose keys have this dtype.

    It is kept on the options, which a layer makes once, for as long as those stay the same.
    """
    known = options.memo.get("plan")
    if known is not None and known[0] == rows and known[1] is dtype:
        return known[2]
    options.check()
    tensors = {n: v for n in NUMBERS if isinstance(v := getattr(options, n), Tensor)}
    if any(
        t.numel() != 1 or (t.requires_grad and torch.is_grad_enabled()) for t in tensors.values()
    ):
        return None
    numbers = {name: float(value) for name, value in tensors.items()}
    plan = _new_plan(options.changed(numbers), rows, dtype)
    if not tensors:  # A tensor may change in place.
        options.memo["plan"] = rows, dtype, plan
    return plan


def shared_plan(options: Options, least: int, most: int, dtype: torch.dtype) -> Plan | None:
    """One that serves every query, if each may use from `least` to `most` rows."""
    if not least or (plan := plan_of(options, least, dtype)) is None:
        return None
    is_shared = least == most or (plan.wanted < least and k_of(options, most) == plan.rule.k)
    return plan if is_shared else None


def _new_plan(options: Options, rows: int, dtype: torch.dtype) -> Plan | None:
    k, outer_rank, stretch, rho, unit, decay, slack = rule_of(options, rows, dtype)
    radius, theta = options.target_radius, 1.0 if options.theta is None else float(options.theta)
    if decay:
        # With a `rho_spacing` of at most 1, the reach ends within the rows that set the spacing.
        has_kernel = unit == SPACING and rho <= 1 and options.theta is None
    else:
        has_kernel = unit != SPACING and radius is options.num_classes is None
        has_kernel &= options.smoothing is not None or not options.training
    is_usual = (
        has_kernel
        and options.backend == "closed_form"
        and options.gamma is options.loss_fn is options.bounds is None
        and not options.smoothing
        and len(options.levels) < 2
        and k == int(k) <= rows
        and max(radius or 0, rho, 1 / theta) < LARGEST_SETTING
    )
    if not is_usual:
        return None
    moves = Targets(
        deviations=float(default_deviations(options, k) if radius is None else radius),
        confined=radius is None and options.rho_value is None,
        theta=theta,
        level=options.levels[0] if options.levels else SQUARED,
    )
    rule = Rule(int(k), int(outer_rank), float(stretch), float(rho), unit, float(decay), slack)
    return Plan(min(rows_to_find(options, rows), rows), rule, moves, options.num_classes)
