"""A quick way to the vector solver's minimum where the risk is smooth there, as it mostly is.

Each step takes the worst case at beta, and moves against its gradient by the mean curvature. The
risk has a curvature of at least 2, so half the gradient's length bounds the error of beta. Where
the minimum lies on a kink the gradient stays long, and the query is left to `interior_point`.
"""

from .._runtime.compiling import compiled
from .._runtime.elementwise import Value, where
from .._runtime.lanes import any_of, zero_like
from .adversary import admit
from .interior_point import (
    BETA,
    DAMPING,
    GIVE,
    HI,
    INVERSE,
    LEAN,
    LO,
    LOSS,
    NO_SMOOTHING,
    OFFSET,
    RADIUS,
    SHARE,
    SLOPE,
    STEP,
    WEIGHT,
    Results,
    Space,
    Units,
    evaluate,
    report,
)

ACCEPTED_GAP = 1e-24  # Beta's squared error, on a risk of at most 1.
# After so many steps, each must cut that bound to this share. It takes at most 40 more.
FREE_STEPS, PROGRESS = 3, 0.25


@compiled
def descend(n: int, block: int, space: Space, units: Units, results: Results) -> None:
    """Report each query of a group that arrives."""
    rows, vectors, system = space
    last = mandatory = zero_like(rows[LO, 0])
    for i in range(n):
        mandatory += rows[LO, i]
    pending, steps = mandatory > 0, 0  # Or the worst row ties with the level, which is a kink.
    while any_of(pending):
        evaluate(n, block, NO_SMOOTHING + zero_like(last), space)
        threshold, level, mass = admit(rows[LOSS], rows[LO], rows[HI], n)
        gap = _step(n, block, threshold, mass, space)
        done = pending & (gap < ACCEPTED_GAP)
        if any_of(done):
            _as_last_state(n, block, threshold, space)
            report(n, done, gap, 1 / mass, level, space, units, results)
        pending &= ~done & ((gap < PROGRESS * last) | (steps < FREE_STEPS))
        last, steps = gap, steps + 1
        for c in range(vectors.shape[2]):
            system[BETA, c] += system[STEP, c]


@compiled
def _step(n: int, block: int, threshold: Value, mass: Value, space: Space) -> Value:
    """Fill the worst case's weights and the step. A bound on beta's squared error."""
    rows, vectors, system = space
    step, curvature, square = system[STEP, : vectors.shape[2]], 0.0, 0.0
    for c in range(len(step)):
        step[c] = 0
    for i in range(n):
        weight = where(rows[LOSS, i] >= threshold, rows[HI, i], rows[LO, i]) * (1 / mass)
        rows[WEIGHT, i] = weight
        curvature += weight * rows[RADIUS, i] * vectors[INVERSE, i, 0]
        for c in range(len(step)):
            step[c] -= weight * vectors[SLOPE, i, c]
    for c in range(len(step)):
        square += step[c] * step[c]
        step[c] *= 0.5 / (1 + curvature * (1 - 1 / block))
    return square / 4


@compiled
def _as_last_state(n: int, block: int, threshold: Value, space: Space) -> None:
    """What the interior-point method tends to where no row ties with the level."""
    rows, vectors, _ = space
    for i in range(n):
        rows[SHARE, i] = where(rows[LOSS, i] >= threshold, 1.0, 0.0)
        rows[DAMPING, i] = rows[GIVE, i] = 0
        for c in range(vectors.shape[2]):
            unit = vectors[INVERSE, i, c if block == 1 else 0]
            vectors[LEAN, i, c] = vectors[OFFSET, i, c] * unit
