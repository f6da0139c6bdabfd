"""Answer a call: check it, search, solve, and give the result the caller's shape and dtype."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from . import checks
from .certificate import radius_of
from .neighbourhood import first_width
from .options import NUMBERS
from .request import Request
from .solution import Solution, estimate_of, risk_of, solution_of
from .traversal import Reader, traverse


def estimate(request: Request) -> Tensor:
    """The estimate of each query."""
    return _answered(request, lambda local: [estimate_of(local, local.options.theta)])[0]


def solution(request: Request) -> Solution:
    """The estimate of each query, with its reasons."""
    return Solution(*_answered(request, solution_of))


def risk(request: Request, beta: Tensor) -> Tensor:
    """The worst-case risk of each query's `beta`."""
    options = request.options
    checks.check_tensor("beta", beta, request.points.device)
    shape = (*request.shape, *options.level_shape, *request.target_shape)
    if beta.shape != shape:
        raise ValueError(f"beta must have shape {shape}, one a query, got {tuple(beta.shape)}")
    checks.check_targets(beta, options.num_classes, None, "beta")
    beta = beta.reshape((len(request), *shape[len(request.shape) :]))
    request = replace(request, beta=beta, dtype=torch.promote_types(request.dtype, beta.dtype))
    return _answered(request, lambda local: [risk_of(local, local.request.beta)])[0]


@torch.no_grad()
def certified_radius(request: Request) -> Tensor:
    """How far every distance may change before a query's class does."""
    if request.options.num_classes is None:
        raise ValueError("certified_radius needs num_classes: for regression, see lower and upper")
    return _answered(request, lambda local: [radius_of(local)], certificate_width(request))[0]


def certificate_width(request: Request) -> int:
    """The rows that a certificate looks at; it assumes the worst of all others."""
    return 4 * first_width(request) if len(request) else 0


def _answered(request: Request, read: Reader, width: int = 0) -> Sequence[Tensor]:
    columns = traverse(request, read, width) if len(request) else _no_answers(request, read)
    return [
        column.reshape(request.shape + column.shape[1:]).to(
            request.dtype if column.is_floating_point() else column.dtype
        )
        for column in columns
    ]


def _no_answers(request: Request, read: Reader) -> Sequence[Tensor]:
    """Empty results of the right shapes, from one made-up query against one made-up row."""
    plain = {"k": 1, "distance": "precomputed", "bounds": None}
    options = request.options.changed(dict.fromkeys(NUMBERS) | plain)
    stand_in = Request(
        points=request.points.new_ones(1, 1),
        keys=None,
        targets=request.targets.new_ones((1, 1, *request.targets.shape[2:]))
        * (options.num_classes is None),
        weights=None,
        mask=None,
        key_tags=None,
        query_tags=None,
        usable=1,
        position=request.position.new_zeros(1),
        options=options,
        shape=torch.Size([1]),
        target_shape=request.target_shape,
        dtype=request.dtype,
        beta=None if request.beta is None else request.beta.new_zeros((1, *request.beta.shape[1:])),
    )
    link = request.points.sum()  # Keeps the result in the graph.
    return [(c + link if c.is_floating_point() else c)[:0] for c in traverse(stand_in, read)]
