"""Which options the fused kernels can serve, and those options as plain numbers."""

import torch
from torch import Tensor

from .._inputs.options import NUMBERS, Options
from .._search.cpu.packing import METRICS
from .._solvers.scalar import SQUARED
from .fused_kernels import Rule
from .membership import k_of, rho_of, rows_to_find, slack_of, spacing_rule
from .radii import default_deviations

LARGEST_SETTING = 1e15  # Below it no radius can overflow.


def rule_of(options: Options, rows: int) -> Rule | None:
    """It is kept on the options, which a layer makes once, for as long as the bank's size stays."""
    known = options.memo.get("rule")
    if known is not None and known[0] == rows:
        return known[1]
    options.check()
    tensors = {n: v for n in NUMBERS if isinstance(v := getattr(options, n), Tensor)}
    if any(
        t.numel() != 1 or (t.requires_grad and torch.is_grad_enabled()) for t in tensors.values()
    ):
        return None
    rule = _new_rule(options.changed({name: float(value) for name, value in tensors.items()}), rows)
    if not tensors:  # A tensor may change in place.
        options.memo["rule"] = rows, rule
    return rule


def _new_rule(options: Options, rows: int) -> Rule | None:
    k = float(k_of(options, rows))
    rho, radius, unit = float(rho_of(options, k)), options.target_radius, options.rho_unit
    theta = 1.0 if options.theta is None else float(options.theta)
    if options.power:
        # With a `rho_spacing` of at most 1, the reach ends within the rows that set the spacing.
        has_kernel = unit == "rho_spacing" and rho <= 1 and options.theta is None
    else:
        has_kernel = unit != "rho_spacing" and radius is options.num_classes is None
        has_kernel &= options.smoothing is not None or not options.training
    is_usual = (
        has_kernel
        and options.distance in METRICS
        and options.backend == "closed_form"
        and options.gamma is options.loss_fn is options.bounds is None
        and not (options.smoothing or options.balanced)
        and len(options.levels) < 2
        and k.is_integer()
        and k <= rows
        and max(radius or 0, rho, 1 / theta) < LARGEST_SETTING
    )
    if not is_usual:
        return None
    return Rule(
        k=int(k),
        outer_rank=min(rows_to_find(options, rows), rows),
        stretch=float(spacing_rule(options, k)[1]),
        rho_spacing=rho,
        decay=float(options.power),
        slack=slack_of(options, torch.float32),
        deviations=float(default_deviations(options, k) if radius is None else radius),
        confined=radius is None and options.rho_value is None,
        level=options.levels[0] if options.levels else SQUARED,
        rho=float(options.rho or 0),
        rho_ratio=float(options.rho_ratio or 0),
        theta=theta,
    )
