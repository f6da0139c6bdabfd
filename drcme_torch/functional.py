"""The estimator as functions, with no state."""

from typing import Unpack

from torch import Tensor

from ._engine import operator
from ._engine.entry import run
from ._engine.readouts import Risk, Solve
from ._engine.solution import Solution
from ._inputs.options import OptionArguments, options_of
from ._inputs.request import Support
from ._runtime.devices import through_cpu


@through_cpu
def drcme(
    queries: Tensor,
    keys: Tensor | None,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    **options: Unpack[OptionArguments],
) -> Tensor:
    """The distributionally robust local estimate of each query's target.

        argmin_beta  sup_Q  E_Q[ loss(Y, beta) | D(X, query) <= gamma ]

    Q moves each row (key, target) by at most rho, at the cost D(x, x') + theta |y - y'|. With
    `decay`, nearer rows weigh more. No option is needed.

    Args:
        queries: (..., D). With `distance="precomputed"`, the (..., N) distances to the rows.
        keys: (N, D), or (..., N, D) to give queries their own. None with precomputed distances.
        targets: (N,) or (N, m), after the keys' leading dimensions.
        mask: (N,) or (..., N), True where the query may use the row.
        weights: (N,) or (..., N), each row's weight. A row of weight 0 is left out.

    Keyword Args:
        gamma: The radius of the neighbourhood, as a distance.
        k: Or as the distance to the k-th nearest row. By default round(N^(1/3)), and with decay
            twice that plus 1.
        rho: How far a row may move, as a distance.
        rho_ratio: Or as a multiple of gamma.
        rho_spacing: Or as a multiple of the distance from rank k to rank 2k. By default 0.25, and
            with decay half the gap to the next row.
        theta: The cost of moving a target by one unit; `math.inf` pins the targets. By default 1
            with `rho` or `rho_ratio`, and otherwise it follows the targets' local spread.
        target_radius: Or how far a target may move, in local standard deviations. A large value
            turns a mean into a median, which resists outliers.
        decay: A row's weight falls as (gamma - distance) to this power; 0 is the paper's
            estimator. By default 0 if gamma, k or any rho is given, and otherwise 2.
        num_classes: The targets are class labels from 0 to this less 1.
        balanced: Every class has the same total weight, however few its rows.
        quantile: Estimate this quantile, or each of a list, in place of the mean.
        loss_fn: Or minimise this convex, elementwise loss `(y, beta) -> Tensor`.
        bounds: `(a, b)`, the range of scalar targets.
        norm: The ball that vector targets move in: 2 (the default) or `math.inf`.
        distance: "euclidean" (the default), "cosine", "manhattan", "precomputed", or a function
            from (Q, D) and (N, D) to (Q, N).
        backend: "closed_form" (the default), or "socp" to solve through cvxpylayers.
        smoothing: Blur the edges of the neighbourhood over this distance. By default none.
        on_empty: With no row within gamma + rho, "raise" (the default) or use the "nearest".

    Returns:
        (...) or (..., m) estimates, or (..., num_classes) log-probabilities. A list of L quantile
        levels puts L after `...`. Gradients reach every tensor that was given.

    Example:
        >>> keys = torch.linspace(0, 1, 101)[:, None]
        >>> drcme(torch.tensor([[0.25], [0.5]]), keys, 4 * keys[:, 0]).round(decimals=2)
        tensor([1., 2.])
    """
    support = Support(keys, targets, weights, mask)
    return operator.estimate(queries, support, options_of("drcme", options))


@through_cpu
def solve(
    queries: Tensor,
    keys: Tensor | None,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    **options: Unpack[OptionArguments],
) -> Solution:
    """The estimate of `drcme` with its risk, its bounds and the rows behind it.

    Args:
        queries: (..., D).
        keys: (N, D) or (..., N, D).
        targets: (N,) or (N, m), after the keys' leading dimensions.
        mask: (N,) or (..., N), True where the query may use the row.
        weights: (N,) or (..., N), each row's weight.
        **options: As for `drcme`.

    Example:
        >>> solution = solve(torch.randn(5, 8), torch.randn(200, 8), torch.randn(200))
        >>> solution.risk.shape, bool((solution.lower <= solution.upper).all())
        (torch.Size([5]), True)
    """
    support = Support(keys, targets, weights, mask)
    return run(queries, support, options_of("solve", options), Solve())


@through_cpu
def worst_case_risk(
    queries: Tensor,
    keys: Tensor | None,
    targets: Tensor,
    beta: Tensor,
    *,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    **options: Unpack[OptionArguments],
) -> Tensor:
    """f(beta), the worst-case loss of predicting `beta`, which `drcme` minimises.

    Args:
        queries: (..., D).
        keys: (N, D) or (..., N, D).
        targets: (N,) or (N, m), after the keys' leading dimensions.
        beta: Shaped like the estimate; with `num_classes`, one class for each query.
        mask: (N,) or (..., N), True where the query may use the row.
        weights: (N,) or (..., N), each row's weight.
        **options: As for `drcme`.

    Returns:
        (...), or (..., L) for L quantile levels. Its gradient in `beta` is a subgradient of f.

    Example:
        >>> keys, targets = torch.tensor([[0.0], [1.0]]), torch.tensor([1.0, 3.0])
        >>> worst_case_risk(torch.zeros(1, 1), keys, targets, torch.tensor([2.0]), k=2, rho=0)
        tensor([1.])
    """
    support = Support(keys, targets, weights, mask)
    return run(queries, support, options_of("worst_case_risk", options), Risk(beta))
