"""The usual call in two kernels, a search and an answer, in place of dozens of tensor operations.

The usual call asks one set of rows on the CPU for float32 class or scalar estimates, and needs no
gradient but the queries'. It has the default or tuned settings, or for scalars the paper's k and
rho. Anything else takes the general path, which is also the one that reports bad input.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._inputs.checks import all_finite, widened
from .._inputs.options import Options
from .._inputs.request import Support
from .._runtime import lanes
from .._runtime.first_order import refuse_second_derivative
from .._runtime.kernels import launch
from .._search import searched
from .._search.cpu.packing import METRICS
from .._search.cpu.pull import pulled
from .._search.cpu.scan import NO_EXCLUSIONS, Exclusions
from .._search.distances import placed
from .fused_kernels import FIELDS, classify, regress
from .fused_plan import Plan, plan_of
from .widening import GROWTH

# Larger calls are chunked by the general path, whose cost for each call no longer matters.
MOST_NUMBERS, MOST_ROWS = 2**21, 2**12
_NO_SLOPES = np.empty((0, 0))


def estimate(
    queries: Tensor, support: Support, options: Options, general: Callable[[Tensor], Tensor]
) -> Tensor | None:
    """The estimate, or None if this is not the usual call. `general` answers unusual queries."""
    if not _is_usual(queries, support):
        return None
    plan, targets = plan_of(options, support.targets.shape[0]), support.targets
    if plan is None or not (support.checked or _has_good_values(support, options)):
        return None
    flat = queries if queries.ndim == 2 else queries.reshape(-1, queries.shape[-1])
    result = _estimate(flat, support, options, plan, plan.wanted, general)
    if result is None or (queries.ndim == 2 and targets.ndim == 1 and not options.level_shape):
        return result
    return result.view(queries.shape[:-1] + options.estimate_shape(targets.shape[1:]))


def _estimate(
    queries: Tensor,
    support: Support,
    options: Options,
    plan: Plan,
    wanted: int,
    general: Callable[[Tensor], Tensor],
) -> Tensor | None:
    """(Q,) or (Q, C), from the `wanted` nearest rows of (Q, D) queries."""
    count, keys, classes = queries.shape[0], support.keys, options.num_classes
    if keys is None or not 0 < count * wanted <= MOST_NUMBERS or wanted > MOST_ROWS:
        return None
    flat = placed(queries, options) if options.distance == "cosine" else widened(queries)
    points = flat.numpy(force=True).astype(np.float64, order="C")
    if not math.isfinite(points.sum()):
        return None
    hidden = NO_EXCLUSIONS
    if support.key_rows is not None:  # As a tag, a disused key's row of -1 hides it.
        hidden = Exclusions(key_tags=support.key_rows.numpy(), query_tags=np.full(count, -1))
    distances, slots = searched(points, keys, wanted, options, hidden, support.index)
    targets = support.targets.numpy().ravel()
    wants_gradient = flat.requires_grad and torch.is_grad_enabled()
    if wants_gradient and classes and not support.checked:
        targets = targets.copy()  # The backward pass reads them again.
    rows = slots if hidden is NO_EXCLUSIONS else hidden.key_tags[slots]
    inputs = distances, rows, targets, *plan[1 : 2 if classes else 3]
    output = np.empty((count, classes) if classes else count, np.float32)
    slopes = np.zeros((count, wanted)) if wants_gradient and not classes else _NO_SLOPES
    unusual = _answer(inputs, output, slopes)
    result = torch.from_numpy(output)
    if wants_gradient:
        metric = METRICS.index(options.distance)
        result = _Answered.apply(flat, keys, (result, points, slots, metric, inputs, slopes))
    if not len(unusual):
        return result
    others, rest = torch.from_numpy(unusual), None
    if not plan.rule.decay and wanted == plan.wanted < len(targets):  # Their reach may hold more.
        wider = min(GROWTH * wanted, len(targets))
        rest = _estimate(queries[others], support, options, plan, wider, general)
    rest = general(queries[others]) if rest is None else rest
    return result.index_put((others,), rest.view(-1, *result.shape[1:]))


def _is_usual(queries: Tensor, support: Support) -> bool:
    keys, targets = support.keys, support.targets
    return (
        support.weights is support.mask is support.query_tags is None
        and type(queries) is type(keys) is type(targets) is Tensor
        and (support.checked or _is_like_a_bank(keys, targets))
        and queries.is_cpu
        and keys.is_cpu
        and queries.layout == torch.strided
        and queries.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and keys.dtype == torch.float32
        and targets.dtype in (torch.float32, torch.int64)
        and queries.shape[-1:] == keys.shape[1:]
        and targets.numel() == targets.shape[0]
        and not (keys.requires_grad or targets.requires_grad)
    )


def _is_like_a_bank(keys: Tensor, targets: Tensor) -> bool:
    return (
        keys.layout == targets.layout == torch.strided
        and keys.ndim == 2
        and keys.numel() > 0
        and keys.is_contiguous()
        and targets.is_cpu
        and targets.shape in ((len(keys),), (len(keys), 1))
    )


def _has_good_values(support: Support, options: Options) -> bool:
    keys, targets = support.keys, support.targets
    if keys is None or not all_finite(keys):
        return False
    if options.num_classes is None:
        return all_finite(targets)
    least, most = map(int, targets.aminmax()) if targets.dtype == torch.int64 else (-1, -1)
    return targets.ndim == 1 and 0 <= least <= most < options.num_classes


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
        groups, scratch = lanes.groups_of(count), lambda: lanes.workspace(FIELDS, wanted)
        launch(regress, groups, *arguments, work=work, scratch=scratch)
    return unusual.nonzero()[0]


class _Answered(torch.autograd.Function):
    """An estimate as a function of its queries. No write to the bank changes what it has read."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, state: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(keys)
        result, *ctx.state = state
        ctx.dtype = queries.dtype
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative()
        (keys,), (points, slots, metric, inputs, slopes) = ctx.saved_tensors, ctx.state
        given = grad.contiguous().numpy()
        if len(slopes):
            slopes = slopes * given[:, None]
        else:
            _answer(inputs, given, slopes := np.zeros_like(inputs[0]))
        by_points = pulled(points, keys.numpy(), metric, inputs[0], slots, slopes, False)[0]
        return by_points.to(ctx.dtype), None, None
