"""The vector solver's gradient, from the optimality conditions where the method ended.

They give a linear system in the changes of beta, of the level and of log nu. The last two are
eliminated, which leaves a positive definite one in beta.
"""

import math
from collections.abc import Sequence

from numpy import ndarray

from .._runtime.arrays import Array, library_of
from .._runtime.compiling import compiled, inlined, kernel
from .._runtime.lanes import launch_groups
from .._runtime.llvm import rolled
from .adversary import rows_in_reach
from .interior_point import cholesky_solve

# A kink or a tie with the level is held by a spring this stiff, on a risk of 1. That balances the
# spring's give against the rounding that its stiffness causes.
STIFFNESS = 1e8

# The workspace's numbers for each row. FIXED is the weight that the row has whatever its loss.
ROW_FIELDS = 8
RADIUS, SPRING, FIXED, LOSS, REACH, RISE, SHIFT, ALONG = range(ROW_FIELDS)
# Those for each coordinate and row. A loss's slope in beta is -2 times MOVED.
MOVED, LEAN, BEND = range(3)
# The vectors below the matrix.
STEP, BY_LEVEL, BY_GROWTH = range(-3, 0)


def gradients(
    saved: Sequence[Array], block: int, grad: Array, to_targets: bool
) -> tuple[Array, Array]:
    """In the targets (empty unless asked for), and the (3, Q, M) in the radii, lo and hi.

    `saved` holds a problem's fields, and then its `State`.
    """
    targets = saved[0]
    (queries, rows, outputs), xp = targets.shape, library_of(targets)
    shapes = (queries, rows * to_targets, outputs), (3, queries, rows)
    by_targets, by_rest = (xp.zeros(s, dtype=targets.dtype, device=targets.device) for s in shapes)
    launch_groups(
        _differentiate_each,
        *(*saved, block, grad, by_targets, by_rest),
        spaces=[(ROW_FIELDS, rows), (3, outputs, rows), (outputs + 3, outputs)],
        work=queries * rows * outputs * 4,
        wide=False,
        in_teams=False,
    )
    return by_targets, by_rest


@kernel
def _differentiate_each(
    start: int,
    stop: int,
    targets: ndarray,
    radii: ndarray,
    lo: ndarray,
    hi: ndarray,
    estimates: ndarray,
    states: ndarray,
    leans: ndarray,
    summaries: ndarray,
    block: int,
    grad: ndarray,
    by_targets: ndarray,
    by_rest: ndarray,
    all_rows: ndarray,
    all_vectors: ndarray,
    systems: ndarray,
) -> None:
    rolled()
    rows, vectors, system, m = all_rows[start], all_vectors[start], systems[start], grad.shape[1]
    for q in range(start, stop):
        n, weights, shares, step = rows_in_reach(hi[q]), states[0, q], states[1, q], system[STEP]
        scale, nu = summaries[q, 1] or 1.0, summaries[q, 2] * (_sum(lo[q], n) > 0)
        for i in range(n):
            rows[RADIUS, i] = radii[q, i] / scale
            rows[SPRING, i] = min(states[2, q, i], STIFFNESS)
            rows[FIXED, i] = nu * (lo[q, i] + shares[i] * (hi[q, i] - lo[q, i]))
        for c in range(m):
            step[c] = grad[q, c]
            for i in range(n):
                vectors[MOVED, c, i] = (targets[q, i, c] - estimates[q, c]) / scale
                vectors[LEAN, c, i] = leans[q, i, c]
        _measure(n, block, weights, rows, vectors)
        softness = max(summaries[q, 3], STIFFNESS**-2)
        level, growth = _solve(n, block, softness, rows, vectors, system)

        risk = _dot(weights, rows[LOSS], n)
        for i in range(n):
            rows[RISE, i] = -level
        for c in range(m):
            _add(-2 * step[c], vectors[MOVED, c], rows[RISE], n)
        for i in range(n):
            rows[SHIFT, i] = rows[SPRING, i] * rows[RISE, i] + rows[FIXED, i] * growth
            by_bounds = -scale * nu * (rows[RISE, i] + growth * (rows[LOSS, i] - risk))
            by_rest[0, q, i] = -2 * rows[SHIFT, i] * rows[REACH, i]
            by_rest[1, q, i], by_rest[2, q, i] = by_bounds * (1 - shares[i]), by_bounds * shares[i]
        _pull_moves(n, block, weights, step, rows, vectors, by_rest[0, q], by_targets[q])


@inlined
def _sum(a: ndarray, n: int) -> float:
    total = 0.0
    for i in range(n):
        total += a[i]
    return total


@inlined
def _dot(a: ndarray, b: ndarray, n: int) -> float:
    total = 0.0
    for i in range(n):
        total += a[i] * b[i]
    return total


@inlined
def _add(factor: float, a: ndarray, total: ndarray, n: int) -> None:
    for i in range(n):
        total[i] += factor * a[i]


@compiled
def _measure(n: int, block: int, weights: ndarray, rows: ndarray, vectors: ndarray) -> None:
    """Given the offsets in MOVED: move them, and find the losses and each block's curvature."""
    rolled()
    for i in range(n):
        rows[LOSS, i] = rows[REACH, i] = 0
    for first in range(0, vectors.shape[1], block):
        bends = vectors[BEND, first]
        for i in range(n):
            bends[i] = 0
        for c in range(first, first + block):
            for i in range(n):
                bends[i] += vectors[MOVED, c, i] * vectors[MOVED, c, i]
                vectors[MOVED, c, i] += rows[RADIUS, i] * vectors[LEAN, c, i]
        for i in range(n):
            length = math.sqrt(bends[i])
            reach = length + rows[RADIUS, i]
            rows[LOSS, i] += reach * reach
            rows[REACH, i] += reach
            bends[i] = 2 * weights[i] * rows[RADIUS, i] / max(length, 0.01 / STIFFNESS)


@compiled
def _solve(
    n: int, block: int, softness: float, rows: ndarray, vectors: ndarray, system: ndarray
) -> tuple[float, float]:
    """From the gradient in STEP to beta's change there. The changes of the level and of log nu."""
    rolled()
    m, moved, lean, spare = vectors.shape[1], vectors[MOVED], vectors[LEAN], rows[ALONG]
    by_level, by_growth = system[BY_LEVEL], system[BY_GROWTH]
    springs, fixed = _sum(rows[SPRING], n), _sum(rows[FIXED], n)
    inverse = 1 / (springs * softness + fixed * fixed)
    for a in range(m):
        sprung, held = 2 * _dot(rows[SPRING], moved[a], n), -2 * _dot(rows[FIXED], moved[a], n)
        by_level[a] = (fixed * held - softness * sprung) * inverse
        by_growth[a] = (fixed * sprung + springs * held) * inverse
        for i in range(n):
            spare[i] = 4 * rows[SPRING, i] * moved[a, i]
        for c in range(a + 1):
            system[a, c] = sprung * by_level[c] + held * by_growth[c]
            system[a, c] += _dot(spare, moved[c], n) if springs else 0.0
        first = a - a % block
        for i in range(n):
            spare[i] = vectors[BEND, first, i] * lean[a, i]
        for c in range(first, a + 1):
            system[a, c] -= _dot(spare, lean[c], n)
        system[a, a] += 2 + _sum(vectors[BEND, first], n)
    cholesky_solve(system, system[STEP], m)
    return _dot(by_level, system[STEP], m), _dot(by_growth, system[STEP], m)


@compiled
def _pull_moves(
    n: int,
    block: int,
    weights: ndarray,
    step: ndarray,
    rows: ndarray,
    vectors: ndarray,
    by_radii: ndarray,
    by_targets: ndarray,
) -> None:
    """Add the leans' part to the gradient in the radii, and fill in any in the targets."""
    rolled()
    along = rows[ALONG]
    for first in range(0, len(step), block):
        for i in range(n):
            along[i] = 0
        for c in range(first, first + block):
            _add(step[c], vectors[LEAN, c], along, n)
        for i in range(n):
            by_radii[i] += 2 * weights[i] * along[i]
        for i in range(min(n, len(by_targets))):
            for c in range(first, first + block):
                curved = vectors[BEND, first, i] * (step[c] - vectors[LEAN, c, i] * along[i])
                pulled = weights[i] * step[c] - rows[SHIFT, i] * vectors[MOVED, c, i]
                by_targets[i, c] = curved + 2 * pulled
