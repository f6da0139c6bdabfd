"""The usual call on the CPU, with no tensor between its queries and its answer."""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._inputs.options import Options
from .._inputs.request import Support
from .._runtime.elementwise import fixed
from .._runtime.first_order import refuse_second_derivative
from .._search import searched
from .._search.cpu.packing import METRICS
from .._search.cpu.pull import pulled
from .._search.cpu.scan import NO_EXCLUSIONS, Exclusions
from .fused_answer import NOTHING, Found, answer
from .fused_plan import Plan


def answered(
    queries: Tensor,
    support: Support,
    options: Options,
    plan: Plan,
    wanted: int,
    radii: ndarray | None,
) -> tuple[Tensor, ndarray] | None:
    """The estimates, and the kernel's verdict on each. None if any query is not finite."""
    keys, classes = support.keys, options.num_classes
    given = fixed(queries).numpy()
    points = given.astype(np.float64, "C")
    if keys is None or not math.isfinite(points.sum()):
        return None
    count, hidden = len(points), NO_EXCLUSIONS
    if support.key_rows is not None:  # As a tag, a disused key's row of -1 hides it.
        hidden = Exclusions(key_tags=support.key_rows.numpy(), query_tags=np.full(count, -1))
    hidden = hidden if radii is None else hidden._replace(radii=radii)
    distances, slots = searched(points, keys, wanted, options, hidden, support.index)
    targets = support.targets.numpy().ravel()
    wants_gradient = queries.requires_grad and torch.is_grad_enabled()
    if wants_gradient and classes and not support.checked:
        targets = targets.copy()  # The backward pass reads them again.
    rows = slots if support.key_rows is None else hidden.key_tags[slots]
    found = Found(distances, rows, targets, NOTHING, wanted == len(targets))
    result, verdicts, slopes = answer(plan, found, np.float32, wants_gradient)
    if wants_gradient:
        state = result, given.copy(), slots, METRICS.index(options.distance), slopes
        result = _Answered.apply(queries, keys, state)
    return result, verdicts


class _Answered(torch.autograd.Function):
    """An estimate as a function of its queries. No write to the bank changes what it has read."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, state: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(keys)
        result, *ctx.state = state
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative()
        (keys,), (points, slots, metric, slopes) = ctx.saved_tensors, ctx.state
        distances, by_distances = slopes.found.distances, slopes.times(grad)
        by_points = pulled(points, keys.numpy(), metric, distances, slots, by_distances, False)[0]
        return by_points, None, None
