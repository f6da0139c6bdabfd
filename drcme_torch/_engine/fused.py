"""The usual call as a search and one kernel, in place of dozens of tensor operations.

The usual call asks a bank, or one set of float32 rows or precomputed distances, for class or scalar
estimates. It needs no gradient but the queries'. It has the default or tuned settings, or for
scalars the paper's k and rho, and any mask or tags leave every query the same k. Anything else
takes the general path's checks and search, which also report bad input.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._inputs.checks import all_finite, are_classes, check_vectors, working_dtype
from .._inputs.layout import usable_range
from .._inputs.options import Options
from .._inputs.request import Support
from .._runtime.arrays import as_array
from .._search import METRICS
from .fused_answer import can_answer
from .fused_kernels import ANSWERED, UNUSUAL
from .fused_plan import Plan, plan_of, shared_plan
from .fused_usual import answered
from .widening import GROWTH

# Larger calls are chunked by the general path, whose cost for each call no longer matters.
MOST_NUMBERS = 2**21
_QUERY_DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16
_TARGET_DTYPES = torch.float32, torch.int64, torch.float64

General = Callable[[Tensor, Support], Tensor]


def estimate(
    queries: Tensor, support: Support, options: Options, general: General
) -> Tensor | None:
    """The estimate, or None if this is not the usual call. `general` answers unusual queries."""
    if options.balanced or not _is_usual(queries, support, options):
        return None
    keys, targets = support.keys, support.targets
    most, dtype = targets.shape[0], working_dtype(queries, targets) if keys is None else keys.dtype
    if support.hides_rows:
        least, most = usable_range(queries, support)
        plan, most = shared_plan(options, least, most, dtype), least - 1
    else:
        plan = plan_of(options, most, dtype)
    if plan is None or not (support.checked or _has_good_values(support, options)):
        return None
    if support.weights is not None and not as_array(support.weights).all():
        return None  # A row that weighs nothing must be masked.
    if queries.dtype is torch.float64 and keys is not None:
        check_vectors("queries", queries)
    if queries.ndim == 2 and targets.ndim == 1 and options.quantile is None:
        return _estimate(queries, support, options, plan, general, plan.wanted, most)
    flat = queries.reshape(-1, queries.shape[-1])
    result = _estimate(flat, support, options, plan, general, plan.wanted, most)
    shape = queries.shape[:-1] + options.estimate_shape(targets.shape[1:])
    return None if result is None else result.view(shape)


def _estimate(
    queries: Tensor,
    support: Support,
    options: Options,
    plan: Plan,
    general: General,
    wanted: int,
    most: int,
    radii: ndarray | None = None,
) -> Tensor | None:
    """(Q,) or (Q, C), from the `wanted` nearest rows of (Q, D) queries, within any `radii`.

    Where rows are hidden, a search for more than `most` might find padding, or all that are left.
    """
    fits = wanted <= most and 0 < queries.shape[0] * wanted <= MOST_NUMBERS
    if not fits or not can_answer(queries, plan, wanted):
        return None
    if (found := answered(queries, support, options, plan, wanted, radii)) is None:
        return None
    result, verdicts = found
    if not len(verdicts.nonzero()[0]):
        return result
    is_left, wider = verdicts != ANSWERED, min(GROWTH * wanted, len(support.targets))
    narrow = (is_left & (verdicts != UNUSUAL)).nonzero()[0]
    if len(narrow) == len(verdicts):
        rest = _estimate(queries, support, options, plan, general, wider, most, verdicts)
        if rest is not None:
            return rest
    elif len(narrow):
        some = torch.as_tensor(narrow, device=queries.device)
        call = queries[some], support.of(some), options, plan, general
        rest = _estimate(*call, wider, most, verdicts[narrow])
        if rest is not None:
            result[some], is_left[narrow] = rest, False
    if is_left.any():
        if not all_finite(queries):  # The error must name the row as the caller counts it.
            return None
        some = torch.as_tensor(np.flatnonzero(is_left), device=queries.device)
        result[some] = general(queries[some], support.of(some)).view(-1, *result.shape[1:])
    return result


def _is_usual(queries: Tensor, support: Support, options: Options) -> bool:
    targets = support.targets
    return (
        type(queries) is type(targets) is Tensor
        and queries.layout is targets.layout is torch.strided
        and ((queries.is_cpu and targets.is_cpu) or queries.device == targets.device)
        and queries.dtype in _QUERY_DTYPES
        and targets.dtype in _TARGET_DTYPES
        and queries.ndim > 0
        and (targets.ndim == 1 or targets.shape[1:] == (1,))
        and not targets.requires_grad
        and (support.checked or support.weights is None)
        and _can_search(queries, support, options)
    )


def _can_search(queries: Tensor, support: Support, options: Options) -> bool:
    keys, distance = support.keys, options.distance
    if distance in METRICS:
        is_plain = not support.hides_rows or _hides_plainly(queries, support)
        return is_plain and _has_usual_keys(queries, support)
    if not queries.is_cpu or support.hides_rows or support.key_rows is not None:
        return False
    if distance == "precomputed":
        return keys is None and queries.shape[-1] == support.targets.shape[0] > 0
    # A callable may have parameters of its own.
    is_fixed = callable(distance) and not torch.is_grad_enabled()
    return is_fixed and _has_usual_keys(queries, support) and all_finite(queries)


def _has_usual_keys(queries: Tensor, support: Support) -> bool:
    keys = support.keys
    return (
        type(keys) is Tensor
        and (support.checked or _is_like_a_bank(keys, support.targets))
        and queries.shape[-1] == keys.shape[1]
        and not keys.requires_grad
    )


def _hides_plainly(queries: Tensor, support: Support) -> bool:
    """From a batch of queries, among keys that are in the rows' order."""
    mask = support.mask
    if queries.ndim != 2 or not queries.shape[0] or support.key_rows is not None:
        return False
    return mask is None or (
        type(mask) is Tensor
        and mask.dtype is torch.bool
        and mask.layout is torch.strided
        and mask.device == queries.device
    )


def _is_like_a_bank(keys: Tensor, targets: Tensor) -> bool:
    return (
        keys.layout is torch.strided
        and keys.dtype is torch.float32
        and keys.ndim == 2
        and keys.numel() > 0
        and keys.is_contiguous()
        and keys.device == targets.device
        and keys.shape[0] == targets.shape[0]
    )


def _has_good_values(support: Support, options: Options) -> bool:
    keys, targets, count = support.keys, support.targets, options.num_classes
    if keys is not None and not all_finite(keys):
        return False
    if count is None:
        return all_finite(targets)
    return targets.ndim == 1 and targets.dtype == torch.int64 and are_classes(targets, count)
