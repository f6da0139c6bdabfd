"""The usual call in two kernels, a search and an answer, in place of dozens of tensor operations.

The usual call asks a bank on the CPU for float32 class or scalar estimates, with the default or
tuned settings, and needs no gradient but the queries'. Anything else takes the general path, which
is also the one that reports bad input.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._inputs.options import NUMBERS, Options
from .._inputs.request import Support
from .._runtime import lanes
from .._runtime.first_order import refuse_second_derivative
from .._runtime.kernels import launch
from .._search.cpu.packing import METRICS
from .._search.cpu.pull import pulled
from .._search.cpu.scan import NO_EXCLUSIONS, Exclusions
from .._search.distances import placed
from .._solvers.scalar import SQUARED
from .fused_kernels import FIELDS, Rule, classify, regress
from .membership import k_of, rho_of, slack_of, spacing_rule
from .radii import default_deviations

# Larger calls are chunked by the general path, whose cost for each call no longer matters.
MOST_NUMBERS = 2**21
_NO_SLOPES = np.empty((0, 0))


def estimate(
    queries: Tensor, support: Support, options: Options, general: Callable[[Tensor], Tensor]
) -> Tensor | None:
    """The estimate, or None if this is not the usual call. `general` answers unusual queries."""
    keys, targets, index = support.keys, support.targets, support.index
    if index is None or keys is None or not _is_usual(queries, keys, support):
        return None
    rows, width = len(targets), keys.shape[1]
    rule = _rule_of(options, rows)
    if rule is None or queries.shape[-1] != width:
        return None
    count, wanted = queries.numel() // width, rule.outer_rank
    if not 0 < count * wanted <= MOST_NUMBERS:
        return None
    wants_gradient = queries.requires_grad and torch.is_grad_enabled()
    given = flat = queries if queries.ndim == 2 else queries.reshape(count, width)
    if options.distance == "cosine":
        flat = placed(flat, options)
    elif flat.dtype != torch.float32:
        flat = flat.float()
    points = flat.numpy(force=True).astype(np.float64, order="C")
    if not math.isfinite(points.sum()):
        return None
    if support.key_rows is None:
        distances, slots = found = index.search(points, keys, wanted, options, NO_EXCLUSIONS)
    else:  # As a tag, a disused key's row of -1 hides it.
        hidden = Exclusions(key_tags=support.key_rows.numpy(), query_tags=np.full(count, -1))
        distances, slots = index.search(points, keys, wanted, options, hidden)
        found = distances, hidden.key_tags[slots]
    inputs, classes = (*found, targets.numpy().reshape(rows), rule), options.num_classes
    output = np.empty((count, classes) if classes else count, np.float32)
    slopes = np.zeros((count, wanted)) if wants_gradient and not classes else _NO_SLOPES
    unusual = _answer(inputs, output, slopes)
    result = torch.from_numpy(output)
    if wants_gradient:
        metric = METRICS.index(options.distance)
        result = _Answered.apply(flat, (result, points, keys, slots, metric, inputs, slopes))
    if len(unusual):
        others = torch.from_numpy(unusual)
        result = result.index_put((others,), general(given[others]).view(-1, *result.shape[1:]))
    if queries.ndim == 2 and targets.ndim == 1 and not options.level_shape:
        return result
    return result.view(queries.shape[:-1] + options.estimate_shape(targets.shape[1:]))


def _is_usual(queries: Tensor, keys: Tensor, support: Support) -> bool:
    return (
        support.weights is support.mask is support.query_tags is None
        and type(queries) is Tensor
        and queries.is_cpu
        and keys.is_cpu
        and queries.layout == torch.strided
        and queries.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and queries.ndim > 0
        and keys.dtype == torch.float32
        and support.targets.dtype != torch.float64
        and support.targets.shape[1:] in ((), (1,))
    )


def _rule_of(options: Options, rows: int) -> Rule | None:
    """It is kept on the options, which a layer makes once, for as long as the bank's size stays."""
    known = options.memo.get("rule")
    if known is not None and known[0] == rows:
        return known[1]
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
    options.check()
    k = float(k_of(options, rows))
    rho_spacing, radius = float(rho_of(options, k)), options.target_radius
    is_usual = (
        options.power > 0
        and options.distance in METRICS
        and options.rho_unit == "rho_spacing"
        and options.backend == "closed_form"
        and options.gamma is options.theta is options.loss_fn is options.bounds is None
        and not (options.smoothing or options.balanced)
        and len(options.levels) < 2
        and k.is_integer()
        and k <= rows
        and rho_spacing <= 1  # The reach then ends within the rows that set the spacing.
        and (radius or 0) < 1e30
    )
    if not is_usual:
        return None
    outer_rank, stretch = spacing_rule(options, k)
    return Rule(
        k=int(k),
        outer_rank=min(int(outer_rank), rows),
        stretch=float(stretch),
        rho_spacing=rho_spacing,
        decay=float(options.power),
        slack=slack_of(options, torch.float32),
        deviations=float(default_deviations(options, k) if radius is None else radius),
        confined=radius is None and options.rho_value is None,
        level=options.levels[0] if options.levels else SQUARED,
    )


def _answer(inputs: tuple[Any, ...], output: ndarray, slopes: ndarray) -> ndarray:
    """Run the kernel for this kind of output; the positions of the queries that it skipped."""
    (count, wanted), unusual = inputs[0].shape, np.zeros(len(output), np.bool_)

    def for_classes() -> tuple[ndarray, ...]:
        sums, slots = np.empty((5, wanted)), np.empty((2, wanted), np.int64)
        return (
            np.empty((FIELDS, wanted)),
            sums,
            slots[0],
            slots[1],
            np.zeros(output.shape[1], np.int64),
        )

    arguments, work = (*inputs, output, slopes, unusual), 10 * count * wanted + output.size // 2
    if output.ndim == 2:
        launch(classify, count, *arguments, work=work, scratch=for_classes)
    else:
        groups, scratch = -(-count // lanes.WIDTH), lambda: lanes.workspace(FIELDS, wanted)
        launch(regress, groups, *arguments, work=work, scratch=scratch)
    return unusual.nonzero()[0]


class _Answered(torch.autograd.Function):
    """An estimate as a function of its queries. No write to the bank changes what it has read."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, state: tuple[Any, ...]) -> Tensor:
        result, *ctx.state = state
        ctx.dtype = queries.dtype
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative()
        points, keys, slots, metric, inputs, slopes = ctx.state
        given = grad.contiguous().numpy()
        if len(slopes):
            slopes = slopes * given[:, None]
        else:
            _answer(inputs, given, slopes := np.zeros_like(inputs[0]))
        by_points = pulled(points, keys.numpy(), metric, inputs[0], slots, slopes, False)[0]
        return by_points.to(ctx.dtype), None
