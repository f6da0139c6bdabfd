"""The usual call as a search and one kernel, in place of dozens of tensor operations.

The usual call asks a bank, or one set of float32 rows or precomputed distances. It needs no
gradient but those of the queries, rho and, on the CPU, the keys. Its settings have a plan, and any
mask or tags leave every query the same k. Anything else takes the general path's checks and search,
which also report bad input.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..._inputs.checks import all_finite, are_classes, check_vectors, working_dtype
from ..._inputs.layout import usable_range
from ..._inputs.options import Options
from ..._inputs.request import Support
from ..._runtime import arrays
from ..._search import METRICS
from ..solution import Solution, spliced, with_row_names
from ..widening import GROWTH
from . import deferred
from .answer import MOST_ROWS, Found, can_answer
from .plan import Plan, plan_of, shared_plan
from .reasons import explained
from .usual import answered, found_for, needs_gradient
from .weights import ANSWERED, UNUSUAL

# Larger calls are chunked by the general path, whose cost for each call no longer matters.
MOST_NUMBERS = 2**21
VECTOR_COPIES = 4  # The solver holds about so many numbers for each coordinate of a row's target.
_QUERY_DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16
_TARGET_DTYPES = torch.float32, torch.int64, torch.float64

# Each gives a tensor with a row a query, or a `Solution`.
General = Callable[[Tensor, Support], Any]
Results = tuple[Any, ndarray]  # And a verdict on each.
# From so many nearest rows of (Q, D) queries, within any radii. None if the kernels cannot.
Attempt = Callable[[Tensor, Support, int, ndarray | None], Results | None]


def estimate(
    queries: Tensor, support: Support, options: Options, general: General
) -> Tensor | None:
    """The estimate, or None if this is not the usual call. `general` answers unusual queries."""
    plan, most = _planned(queries, support, options)
    if plan is None:
        return None
    targets, dtype = support.targets, working_dtype(queries, support.keys, support.targets)
    outputs = 1 if targets.ndim == 1 else targets.shape[1]
    numbers = len(plan.moves) if outputs == 1 else VECTOR_COPIES * outputs

    def attempt(some: Tensor, rows: Support, wanted: int, radii: ndarray | None) -> Results | None:
        fits = wanted <= most and 0 < some.shape[0] * wanted * numbers <= MOST_NUMBERS
        if not fits or not can_answer(some, plan, wanted, outputs):
            return None
        searched = found_for(some, rows, options, wanted, radii)
        return searched and answered(plan, searched, rows, options, dtype)

    result = _in_any_shape(attempt, general, queries, support, plan.wanted)
    if result is None or (targets.ndim == 1 and options.quantile is None):
        return result
    return result.view(queries.shape[:-1] + options.estimate_shape(targets.shape[1:]))


def solve(queries: Tensor, support: Support, options: Options, general: General) -> Solution | None:
    """As `estimate`, on the CPU and with no smoothing. Any gradient is left to `general`."""
    plan, most = _planned(queries, support, options)
    if plan is None or plan.rule.smoothed_rows or not arrays.on_host(queries):
        return None
    if needs_gradient(plan, queries, support.keys):
        if not deferred.can_wait(plan, support, options):
            return None
        with torch.no_grad():
            solution = solve(queries, support, options, general)
        return solution and deferred.with_gradient(solution, queries, lambda q: general(q, support))
    trail = support.targets.shape[1:]
    dtype = working_dtype(queries, support.keys, support.targets)
    shapes = bool(options.level_shape), bool(trail)
    for_a_row = VECTOR_COPIES * len(plan.moves) * trail.numel()

    def attempt(some: Tensor, rows: Support, wanted: int, radii: ndarray | None) -> Results | None:
        numbers = some.shape[0] * (wanted * for_a_row + 2 * (plan.num_classes or 0))
        if wanted > min(most, MOST_ROWS) or not 0 < numbers <= MOST_NUMBERS:
            return None
        if (searched := found_for(some, rows, options, wanted, radii)) is None:
            return None
        solution, verdicts = explained(plan, searched[0], dtype, *shapes)
        return with_row_names(solution, rows), verdicts

    return _in_any_shape(attempt, general, queries, support, plan.wanted)


def read(
    queries: Tensor,
    bank: Support,
    options: Options,
    general: General,
    reader: Callable[[Found, Tensor], Results],
    first_wanted: int,
    numbers: float,
) -> Tensor | None:
    """What `reader` makes of some queries' nearest rows, if it holds so many numbers for each.

    That is on the CPU, with no gradient and no hidden row. Otherwise it is None.
    """

    def attempt(some: Tensor, rows: Support, wanted: int, radii: ndarray | None) -> Results | None:
        if wanted > MOST_ROWS or not 0 < some.shape[0] * wanted * numbers <= MOST_NUMBERS:
            return None
        searched = found_for(some, rows, options, wanted, radii)
        return searched and reader(searched[0], some)

    is_plain = bank.checked and not (bank.hides_rows or torch.is_grad_enabled())
    if not (is_plain and _is_usual(queries, bank, options) and arrays.on_host(queries)):
        return None
    return _in_any_shape(attempt, general, queries, bank, first_wanted)


def _planned(queries: Tensor, support: Support, options: Options) -> tuple[Plan | None, int]:
    """Any plan for this call, and the most rows that a search can find without padding."""
    if not _is_usual(queries, support, options):
        return None, 0
    most = support.targets.shape[0]
    if support.hides_rows:
        least, most = usable_range(queries, support)
        plan, most = shared_plan(options, least, most, support.key_dtype), least - 1
    else:
        plan = plan_of(options, most, support.key_dtype)
    return plan if plan and (support.checked or _has_good_values(support, options)) else None, most


def _in_any_shape(
    attempt: Attempt, general: General, queries: Tensor, support: Support, wanted: int
) -> Any:
    if queries.dtype is torch.float64 and support.keys is not None:
        check_vectors("queries", queries)
    if queries.ndim == 2:
        return _settled(attempt, general, queries, support, wanted)
    result = _settled(attempt, general, queries.reshape(-1, queries.shape[-1]), support, wanted)

    def shaped(column: Tensor | None) -> Tensor | None:
        return None if column is None else column.view(queries.shape[:-1] + column.shape[1:])

    return Solution._make(map(shaped, result)) if type(result) is Solution else shaped(result)


def _settled(
    attempt: Attempt,
    general: General,
    queries: Tensor,
    support: Support,
    wanted: int,
    radii: ndarray | None = None,
) -> Any:
    """Search again, more widely, for the queries whose verdict is a radius."""
    if (found := attempt(queries, support, wanted, radii)) is None:
        return None
    result, verdicts = found
    if not len(verdicts.nonzero()[0]):
        return result
    is_left, wider = verdicts != ANSWERED, min(GROWTH * wanted, len(support.targets))
    narrow = (is_left & (verdicts != UNUSUAL)).nonzero()[0]
    if len(narrow) == len(verdicts):
        if (rest := _settled(attempt, general, queries, support, wider, verdicts)) is not None:
            return rest
    elif len(narrow):
        some = torch.as_tensor(narrow, device=queries.device)
        rest = _settled(attempt, general, queries[some], support.of(some), wider, verdicts[narrow])
        if rest is not None:
            result, is_left[narrow] = _put(result, some, rest), False
    if is_left.any():
        some = torch.as_tensor(np.flatnonzero(is_left), device=queries.device)
        try:
            result = _put(result, some, general(queries[some], support.of(some)))
        except ValueError:  # It must name the query as the caller counts them.
            return None
    return result


def _put(result: Any, some: Tensor, rest: Any) -> Any:
    if type(result) is Solution:
        return spliced(result, some, rest)
    result[some] = rest.view(-1, *result.shape[1:])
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
        and targets.ndim in (1, 2)
        and not targets.requires_grad
        and (support.weights is None or _weighs_every_row(support, support.weights))
        and not (options.balanced and (support.totals is None or support.hides_rows))
        and (support.weights is None or not options.smooths_itself)
        and _can_search(queries, support, options)
    )


def _weighs_every_row(support: Support, weights: Tensor) -> bool:
    """A row that weighs nothing must be masked."""
    if support.totals is not None:
        return not support.totals.has_weightless_rows
    targets = support.targets
    is_plain = (
        type(weights) is Tensor
        and weights.layout is torch.strided
        and weights.dtype in (torch.float32, torch.float64)
        and weights.device == targets.device
        and weights.shape == targets.shape[:1]
        and not weights.requires_grad
    )
    return is_plain and bool(((weights > 0) & (weights < math.inf)).all())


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
        keys is not None
        and type(keys) in (Tensor, torch.nn.Parameter)
        and (support.checked or _is_like_a_bank(keys, support.targets))
        and keys.is_contiguous()
        and queries.shape[-1] == keys.shape[1]
        and (keys.is_cpu or not keys.requires_grad)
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
        and keys.device == targets.device
        and keys.shape[0] == targets.shape[0]
    )


def _has_good_values(support: Support, options: Options) -> bool:
    keys, targets, count = support.keys, support.targets, options.num_classes
    if keys is not None and not all_finite(keys):
        return False
    if count is None:
        options.check_outputs(targets.shape[1:].numel())
        bounds = options.bounds
        is_inside = bounds is None or ((targets >= bounds[0]) & (targets <= bounds[1])).all()
        return bool(is_inside) and all_finite(targets)
    return targets.ndim == 1 and targets.dtype == torch.int64 and are_classes(targets, count)
