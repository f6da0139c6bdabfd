"""The estimator as functions, with no state."""

from typing import Any

from torch import Tensor

from . import answers, operator
from .options import Options
from .request import Support, prepare
from .solution import Solution


def drcme(
    queries: Tensor,
    keys: Tensor | None,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """The distributionally robust local estimate of each query's target.

        argmin_beta  sup_Q  E_Q[ loss(Y, beta) | D(X, query) <= gamma ]

    where Q moves each pair (key, target) by at most rho, at the cost D(x, x') + theta |y - y'|.

    Args:
        queries: (..., D). With `distance="precomputed"`, the (..., N) distances to the rows.
        keys: (N, D), or (..., N, D) to give each query its own. None with precomputed distances.
        targets: (N,) or (N, m), with the keys' leading dimensions.
        mask: (N,) or (..., N), True where the query may use the row.
        weights: (N,) or (..., N), each row's weight. A row of weight 0 is left out.
        **options: `gamma` or `k`; `rho`, `rho_ratio` or `rho_spacing`; `theta`; `num_classes`,
            `quantile` or `loss_fn`; `bounds`, `norm`, `distance`, `backend`, `smoothing` and
            `on_empty`. None is needed. See `docs/interface.md`.

    Returns:
        (...) or (..., m) estimates, or (..., num_classes) log-probabilities.
    """
    return operator.estimate(queries, Support(keys, targets, weights, mask), Options(**options))


def solve(
    queries: Tensor,
    keys: Tensor | None,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    **options: Any,
) -> Solution:
    """The estimate of `drcme` with its risk, its worst-case distribution and its bounds."""
    support = Support(keys, targets, weights, mask)
    return answers.solution(prepare(queries, support, Options(**options)))


def worst_case_risk(
    queries: Tensor,
    keys: Tensor | None,
    targets: Tensor,
    beta: Tensor,
    *,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """f(beta), the worst-case loss of predicting `beta`, which `drcme` minimises.

    `beta` is shaped like the estimate; with `num_classes` it holds one class for each query. The
    gradient in `beta` is the subgradient of Proposition 2.6.
    """
    support = Support(keys, targets, weights, mask)
    return answers.risk(prepare(queries, support, Options(**options)), beta)
