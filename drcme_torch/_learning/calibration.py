"""Fit a calibration; and from it sets, intervals and novelty. Also audits of the bank."""

import math
from dataclasses import replace
from numbers import Real

import torch
from torch import Tensor

from .._bank.table import Calibration
from .._engine.entry import run
from .._inputs import checks
from .._inputs.options import Options
from .._inputs.request import Support
from .evidence import (
    NOVELTY_ROWS,
    Judged,
    Plausible,
    Remoteness,
    Scales,
    Suspicion,
    typical_deviation,
)
from .probabilities import best_correction
from .scored import Scored

LEAST_TRUST = 1e-6  # Above 0, so that an audit's second pass meets the same rows.


def fitted(scored: Scored, options: Options, settings: str, learnt: list[float]) -> Calibration:
    """From the scores of rows whose targets are known."""
    spread = _spread(scored)
    read = Judged(scored.targets, spread)
    distances, misfits, *votes = run(scored.queries, scored.support, _lenient(options), read)
    correction = best_correction(options.num_classes, *votes) if options.num_classes else (1, 0, [])
    tensors = (tensor.cpu() for tensor in (misfits.sort(0).values, distances.sort().values, spread))
    return Calibration(settings, learnt, *correction, *tensors)


def interval(
    queries: Tensor, support: Support, options: Options, calibration: Calibration, coverage: float
) -> Tensor:
    if options.num_classes is not None:
        raise ValueError("predict_interval needs real targets: for classes, use predict_set")
    limits, spread = (
        t.to(queries.device) for t in (_limits(calibration, coverage), calibration.spread)
    )
    centre, scale = run(queries, support, _lenient(options), Scales(spread)).unbind(-2)
    # A target on an end must not fall outside it by rounding, here or in the calibration.
    half = (limits * (1 + 1e-9) * scale).add_(centre.abs(), alpha=1e-14)
    dtype = checks.working_dtype(queries, support.keys, support.targets)
    ends = torch.stack([centre - half, centre + half], -1).to(dtype)
    ends = ends.nextafter(ends.new_tensor([-math.inf, math.inf]))
    ends = ends if options.bounds is None else ends.clamp(*options.bounds)
    return ends.view(*queries.shape[:-1], *support.targets.shape[1:], 2)


def plausible_classes(
    queries: Tensor, support: Support, options: Options, calibration: Calibration, coverage: float
) -> Tensor:
    if options.num_classes is None:
        raise ValueError("predict_set needs num_classes: for real targets, use predict_interval")
    limit = float(_limits(calibration, coverage))
    # Equal shares can differ in their last digits between batches.
    return run(queries, support, _lenient(options), Plausible(limit + 1e-12 * abs(limit)))


def novelty(
    queries: Tensor, support: Support, options: Options, calibration: Calibration
) -> Tensor:
    distances = run(queries, support, options, Remoteness(NOVELTY_ROWS))
    known = calibration.distances.to(distances.device)
    nearer = torch.searchsorted(known, distances * (1 - 1e-12))
    return nearer.to(checks.working_dtype(queries, support.keys)) / (len(known) + 1)


def suspicion(scored: Scored, options: Options) -> Tensor:
    """Judge each row by the others, and then again with less weight on the suspects among them."""
    queries, targets, support = scored
    read = Suspicion(targets, _spread(scored))
    (first,) = run(queries, support, _lenient(options), read)
    trust = (-first).exp().clamp_min(LEAST_TRUST)
    support = replace(support, weights=trust * (1 if support.weights is None else support.weights))
    return run(queries, support, _lenient(options), read)[0].to(queries.dtype)


def _spread(scored: Scored) -> Tensor:
    counted = scored.counted(scored.support.targets)
    # With no such row, the search raises the error.
    return typical_deviation(counted if len(counted) else scored.support.targets).flatten()


def _limits(calibration: Calibration, coverage: float) -> Tensor:
    """The misfit that a new row stays within that often; infinite if the rows are too few."""
    if not (isinstance(coverage, Real) and 0 < coverage <= 1):
        raise ValueError(f"coverage must be a number above 0 and at most 1, got {coverage!r}")
    misfits = calibration.misfits
    rank = max(1, math.ceil((len(misfits) + 1) * coverage - 1e-9))
    return misfits[rank - 1] if rank <= len(misfits) else torch.full_like(misfits[0], math.inf)


def _lenient(options: Options) -> Options:
    """A far query gets a wide interval or a high novelty, not an error."""
    options = options.exact()
    # Only a given gamma can leave a query no row, and a copy would lose the options' plan.
    return options if options.gamma is None else replace(options, on_empty="nearest")
