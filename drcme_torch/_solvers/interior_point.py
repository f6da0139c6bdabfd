"""The kernel for vector targets: a primal-dual interior-point method that ends on a certificate.

With z = beta - y, a row's worst loss is v = |z|^2 + 2r sum_b |z_b| + B r^2, over B blocks of
coordinates: one for the 2-norm ball, and one a coordinate for the infinity-norm ball. Solve

    min level   such that   sum lo (v - level) + (hi - lo) over <= 0,
                            over - under = v - level,   over >= 0,   under >= 0.

Each |z_b| is smoothed by an amount that falls with the duality gap, and has a dual `lean` in the
unit ball, which keeps Newton's method quick on the kinks z_b = 0. The rows' own variables are
eliminated, which leaves a system in (beta, level): O(rows m^2 + m^3) a step.
"""

import math

from numpy import ndarray

from .._runtime.compiling import compiled
from .adversary import admit, rows_in_reach

# On a least risk of 1/4 to 1. The first is aimed at; an answer above the second is refused.
AIMED_GAP, ACCEPTED_GAP = 1e-13, 1e-9
MAX_STEPS = 100
SMOOTHING = 0.1  # As a share of the gap.

# The rows of the workspace that hold a number for each row of the problem. `taken` and `spared`
# are the duals of `under` and `over`: the optional weight that the worst case uses and leaves.
RADIUS, LO, HI, SPAN, LOSS, WEIGHT, OVER, UNDER, TAKEN, SPARED = range(10)
SHARE, DAMPING, GIVE, FREE_OVER, FREE_TAKEN, D_OVER, D_UNDER, D_TAKEN, D_SPARED = range(10, 19)
ROW_FIELDS = 19
# Those that hold a vector for each row.
TARGET, LENGTH, SLOPE = range(3)
# Those below the Newton matrix.
STEP, COUPLING, BETA, CENTRE = range(-4, 0)


@compiled
def minimise(
    start: int,
    stop: int,
    targets: ndarray,
    radii: ndarray,
    lo: ndarray,
    hi: ndarray,
    block: int,
    estimates: ndarray,
    states: ndarray,
    leans: ndarray,
    summaries: ndarray,
    all_rows: ndarray,
    all_vectors: ndarray,
    all_systems: ndarray,
) -> None:
    """Fill the estimates and leans, and for the gradient the method's last state.

    `states` holds each row's (weight, share, damping), and `summaries` each query's
    (gap, scale, nu for the given lo and hi, softness of log nu).
    """
    rows, vectors, system = all_rows[start], all_vectors[start], all_systems[start]
    for q in range(start, stop):
        n, lean = rows_in_reach(hi[q]), leans[q]
        scale, mass = _normalise(
            targets[q], radii[q], lo[q], hi[q], n, block, rows, vectors, system
        )
        gap = nu = level = 1.0
        # Long steps almost always arrive; short ones are the slow and sure way.
        for caution in (0.0, 0.3, 0.6, 0.8):
            if gap > ACCEPTED_GAP:
                gap, nu, level = _follow_path(n, block, caution, rows, vectors, lean, system)
        for c in range(targets.shape[2]):
            estimates[q, c] = system[CENTRE, c] + scale * system[BETA, c]
        softness = 0.0
        for i in range(n):
            span, share = rows[SPAN, i], rows[SHARE, i]
            if span > 0:
                softness += (nu * span) ** 2 * rows[GIVE, i]
            elif rows[LOSS, i] > level:
                share = 1.0
            states[0, q, i], states[1, q, i] = rows[WEIGHT, i], share
            states[2, q, i] = rows[DAMPING, i]
        summaries[q, 0], summaries[q, 1] = gap, scale
        summaries[q, 2], summaries[q, 3] = nu / mass, softness


@compiled
def _normalise(
    targets: ndarray,
    radii: ndarray,
    lo: ndarray,
    hi: ndarray,
    n: int,
    block: int,
    rows: ndarray,
    vectors: ndarray,
    system: ndarray,
) -> tuple[float, float]:
    """Centre the targets on their mean and scale the risk there to 1; the least is then >= 1/4."""
    m, mass, mandatory = targets.shape[1], 0.0, 0.0
    for i in range(n):
        mass += hi[i]
        mandatory += lo[i]
    for c in range(m):
        offset = 0.0
        for i in range(n):
            offset += hi[i] * (targets[i, c] - targets[0, c])
        system[CENTRE, c], system[BETA, c] = targets[0, c] + offset / mass, 0
    for i in range(n):
        rows[RADIUS, i], rows[LO, i] = radii[i], lo[i] / mass
        rows[HI, i] = hi[i] / mass if mandatory > 0 else 1.0
        span = rows[HI, i] - rows[LO, i]
        rows[SPAN, i] = span if span > 1e-14 * rows[HI, i] else 0.0
        for c in range(m):
            vectors[TARGET, i, c] = targets[i, c] - system[CENTRE, c]
    _evaluate(n, block, 1e-150, rows, vectors, system[BETA])
    scale = math.sqrt(admit(rows[LOSS], rows[LO], rows[HI], n)[1])
    inverse = 1 / scale if scale > 1e-140 else 0.0
    for i in range(n):
        # With no spread and no radius any radius gives the same answer, and this one a risk.
        rows[RADIUS, i] = rows[RADIUS, i] * inverse if inverse else math.sqrt(block / m)
        for c in range(m):
            vectors[TARGET, i, c] *= inverse
    return (scale if inverse else 0.0), mass


@compiled
def _evaluate(
    n: int, block: int, smoothing: float, rows: ndarray, vectors: ndarray, beta: ndarray
) -> None:
    """Each row's smoothed worst loss, its gradient, and the inverse lengths of its blocks."""
    m = vectors.shape[2]
    for i in range(n):
        target, inverse, slope = vectors[TARGET, i], vectors[LENGTH, i], vectors[SLOPE, i]
        radius, square, lengths = rows[RADIUS, i], 0.0, 0.0
        for c in range(m):
            square += (beta[c] - target[c]) ** 2
        if block == 1:
            for c in range(m):
                length = math.sqrt((beta[c] - target[c]) ** 2 + smoothing**2)
                lengths += length
                inverse[c] = 1 / length
        else:
            lengths = math.sqrt(square + smoothing**2)
            for c in range(m):
                inverse[c] = 1 / lengths
        for c in range(m):
            slope[c] = 2 * (beta[c] - target[c]) * (1 + radius * inverse[c])
        rows[LOSS, i] = square + 2 * radius * lengths + m // block * radius**2


@compiled
def _follow_path(
    n: int,
    block: int,
    caution: float,
    rows: ndarray,
    vectors: ndarray,
    lean: ndarray,
    system: ndarray,
) -> tuple[float, float, float]:
    """Run from the centre. Return the certified gap, the constraint's dual nu, and the level."""
    m, beta, step = vectors.shape[2], system[BETA], system[STEP]
    pairs, mandatory = 1, 0.0
    for i in range(n):
        pairs += 2 if rows[SPAN, i] > 0 else 0
        mandatory += rows[LO, i]
    for c in range(m):
        beta[c] = 0
    aim = 0.3
    smoothing = SMOOTHING * aim
    _evaluate(n, block, smoothing, rows, vectors, beta)
    _, level, mass = admit(rows[LOSS], rows[LO], rows[HI], n)
    # With no mandatory row the weights range over a simplex, and any fixed nu > 1 is exact.
    nu = 1 / mass if mandatory > 0 else 2.0
    slack = aim / pairs / nu if mandatory > 0 else 0.0
    _start(n, level, nu, aim / pairs, rows, vectors, lean, beta)

    size, shrink, moved, last_steps = 1.0, 0.1, 1.0, 0
    for _ in range(int(MAX_STEPS / (1 - caution) ** 2)):
        products = nu * slack
        for i in range(n):
            products += rows[TAKEN, i] * rows[UNDER, i] + rows[SPARED, i] * rows[OVER, i]
        gap = _certify(n, block, rows, vectors, lean, system)
        last_steps += products < AIMED_GAP and smoothing < AIMED_GAP
        # The gap is quadratic in beta's error, so beta itself must have come to rest too.
        arrived = gap < AIMED_GAP * last_steps**2 and (moved < 1e-20 or last_steps > 8)
        if arrived and caution:
            return gap, nu, level

        shrink = max(caution, 0.5 if size < 0.5 else 0.1 if size < 0.9 else max(shrink / 3, 0.003))
        lag = (0.1 + caution) * (gap - products - 100 * AIMED_GAP)
        aim = max(shrink * max(products, smoothing), min(aim, lag), AIMED_GAP / 10)
        # Where a row ties with the level at a bound of its weight, the path nears the minimum
        # only as the square root of the products. A last step, aimed as far below 0, lands on it.
        product = (-products if arrived else aim) / pairs
        d_smoothing = SMOOTHING * aim - smoothing
        drift = smoothing * d_smoothing
        d_nu = _newton(n, block, level, nu, slack, product, drift, rows, vectors, lean, system)
        d_slack = (product - slack * (nu + d_nu)) / nu if slack else 0.0
        stride = max(_row_steps(n, nu, d_nu, level, product, rows, vectors, step), -d_nu / nu)
        stride = max(stride, -d_slack / slack) if slack else stride
        size = 1.0 if arrived else min(1 - caution, (0.999 - caution / 2) / max(stride, 1e-3))

        _turn(n, block, size, drift, vectors, lean, beta, step)
        nu, slack, level = nu + size * d_nu, slack + size * d_slack, level + size * step[m]
        smoothing, moved = smoothing + size * d_smoothing, 0.0
        for c in range(m):
            beta[c] += size * step[c]
            moved += (size * step[c]) ** 2
        level += moved  # What every row's loss gains beyond first order.
        for field in range(4):
            for i in range(n):
                value = rows[OVER + field, i] + size * rows[D_OVER + field, i]
                rows[OVER + field, i] = max(value, 0.0)
        _evaluate(n, block, smoothing, rows, vectors, beta)
        if arrived:
            return _certify(n, block, rows, vectors, lean, system), nu, level
    return 1.0, nu, level


@compiled
def _start(
    n: int,
    level: float,
    nu: float,
    product: float,
    rows: ndarray,
    vectors: ndarray,
    lean: ndarray,
    beta: ndarray,
) -> None:
    """Put each row's own variables on the central path."""
    for i in range(n):
        for field in range(4):
            rows[OVER + field, i] = rows[D_OVER + field, i] = 0
        if rows[SPAN, i] > 0:
            excess, soft = rows[LOSS, i] - level, product / (nu * rows[SPAN, i])
            smaller = soft + 2 * soft**2 / (math.sqrt(excess**2 + 4 * soft**2) + abs(excess))
            rows[OVER, i], rows[UNDER, i] = smaller + max(excess, 0.0), smaller + max(-excess, 0.0)
            rows[TAKEN, i], rows[SPARED, i] = product / rows[UNDER, i], product / rows[OVER, i]
        for c in range(vectors.shape[2]):
            lean[i, c] = (vectors[TARGET, i, c] - beta[c]) * vectors[LENGTH, i, c]


@compiled
def _newton(
    n: int,
    block: int,
    level: float,
    nu: float,
    slack: float,
    product: float,
    drift: float,
    rows: ndarray,
    vectors: ndarray,
    lean: ndarray,
    system: ndarray,
) -> float:
    """Put the step in (beta, level) into system[STEP], and return the step in nu.

    The step aims each complementary pair at `product`; `drift` is the smoothing times its step.
    """
    m, beta, step, coupling = vectors.shape[2], system[BETA], system[STEP], system[COUPLING]
    for a in range(m + 1):
        step[a] = coupling[a] = 0
        for b in range(m + 1):
            system[a, b] = 0
    step[m], softness, residual, diagonal = -1.0, slack / nu, -product / nu, 0.0
    for i in range(n):
        slope, target, inverse = vectors[SLOPE, i], vectors[TARGET, i], vectors[LENGTH, i]
        for c in range(m // block):
            rows[LOSS, i] += 2 * rows[RADIUS, i] * drift * inverse[c]
        excess, span = rows[LOSS, i] - level, rows[SPAN, i]
        weight = pull = nu * rows[LO, i] + rows[TAKEN, i]
        share, damping, follow = 0.0, 0.0, rows[LO, i]
        residual -= rows[LO, i] * excess
        if span > 0:
            over, under = rows[OVER, i], rows[UNDER, i]
            taken, spared = rows[TAKEN, i], rows[SPARED, i]
            rows[GIVE, i] = give = 1 / (taken / under + spared / over)
            share = taken / under * give
            damping = share * spared / over
            wanted = (product - taken * (over - excess)) / under
            surplus = taken + product / over - nu * span
            rows[FREE_OVER, i] = give * (wanted + surplus)
            rows[FREE_TAKEN, i] = free = spared / over * give * wanted - share * surplus
            pull, follow = pull + free, follow + share * span
            softness += span * span * give
            residual -= span * (over + rows[FREE_OVER, i])
        rows[SHARE, i], rows[DAMPING, i] = share, damping

        # The lean stands in for one factor z / |z| in the curvature of |z|.
        bend, along, square = 2 * weight * rows[RADIUS, i], 0.0, 0.0
        diagonal += 2 * weight
        for c in range(m):
            step[c] -= pull * slope[c] + bend * drift * lean[i, c] * inverse[c] ** 2
            coupling[c] += follow * slope[c]
            system[m, c] -= damping * slope[c]
            along += lean[i, c] * (target[c] - beta[c])
            square += (target[c] - beta[c]) ** 2
        step[m] += pull
        coupling[m] -= follow
        system[m, m] += damping
        flatten = 0.0
        if block == 1:
            for c in range(m):
                turned = 1 - lean[i, c] * (target[c] - beta[c]) * inverse[c]
                system[c, c] += bend * inverse[c] * max(turned, 0.0)
        else:
            diagonal += bend * inverse[0]
            flatten = bend * inverse[0] ** 2 * along / max(square, 1e-100)
        for a in range(m):
            first, second = damping * slope[a], flatten * (target[a] - beta[a])
            for b in range(a + 1):
                system[a, b] += first * slope[b] - second * (target[b] - beta[b])

    firmness = 1 / softness if slack else 0.0
    for a in range(m + 1):
        system[a, a] += diagonal if a < m else 0.0
        step[a] += firmness * residual * coupling[a]
        for b in range(a + 1):
            system[a, b] += firmness * coupling[a] * coupling[b]
    _cholesky_solve(system, step, m + 1)
    for a in range(m + 1):
        residual -= coupling[a] * step[a]
    return -firmness * residual


@compiled
def _cholesky_solve(matrix: ndarray, vector: ndarray, size: int) -> None:
    """Solve in place, from the lower triangle; a pivot lost to rounding freezes its direction."""
    for a in range(size):
        for b in range(a + 1):
            entry = matrix[a, b]
            for c in range(b):
                entry -= matrix[a, c] * matrix[b, c]
            if b < a:
                matrix[a, b] = entry * matrix[b, b]
            else:
                matrix[a, a] = 1 / math.sqrt(entry) if entry > 1e-15 * matrix[a, a] else 0.0
        entry = vector[a]
        for c in range(a):
            entry -= matrix[a, c] * vector[c]
        vector[a] = entry * matrix[a, a]
    for a in range(size - 1, -1, -1):
        vector[a] *= matrix[a, a]
        for c in range(a):
            vector[c] -= matrix[a, c] * vector[a]


@compiled
def _row_steps(
    n: int,
    nu: float,
    d_nu: float,
    level: float,
    product: float,
    rows: ndarray,
    vectors: ndarray,
    step: ndarray,
) -> float:
    """Recover the rows' own steps, and return the largest share of a variable that one removes."""
    m, stride = vectors.shape[2], 0.0
    for i in range(n):
        span, share, damping = rows[SPAN, i], rows[SHARE, i], rows[DAMPING, i]
        if span == 0:
            continue
        over, under, taken, spared = rows[OVER, i], rows[UNDER, i], rows[TAKEN, i], rows[SPARED, i]
        rise = -step[m]
        for c in range(m):
            rise += vectors[SLOPE, i, c] * step[c]
        d_over = rows[FREE_OVER, i] + share * rise - span * d_nu * rows[GIVE, i]
        d_under = d_over - rise + over - under - (rows[LOSS, i] - level)
        d_taken = rows[FREE_TAKEN, i] + share * span * d_nu + damping * rise
        d_spared = span * (nu + d_nu) - taken - spared - d_taken
        # The smaller of a pair is lost in the larger's rounding, so it follows its own product.
        if spared < over * 1e-3:
            d_spared = (product - spared * (over + d_over)) / over
        if taken < under * 1e-3:
            d_taken = (product - taken * (under + d_under)) / under
        rows[D_OVER, i], rows[D_UNDER, i] = d_over, d_under
        rows[D_TAKEN, i], rows[D_SPARED, i] = d_taken, d_spared
        stride = max(stride, -d_over / over, -d_under / under, -d_taken / taken, -d_spared / spared)
    return stride


@compiled
def _turn(
    n: int,
    block: int,
    size: float,
    drift: float,
    vectors: ndarray,
    lean: ndarray,
    beta: ndarray,
    step: ndarray,
) -> None:
    """Take the Newton step in the leans, and put them back in the unit ball."""
    m = vectors.shape[2]
    for i in range(n):
        target, inverse, along, square = vectors[TARGET, i], vectors[LENGTH, i], 0.0, 0.0
        for c in range(m):
            along += (target[c] - beta[c]) * step[c]
        for c in range(m):
            offset, old = target[c] - beta[c], lean[i, c]
            closing = offset * step[c] if block == 1 else along
            new = (offset - step[c] + old * (closing - drift) * inverse[c]) * inverse[c]
            new = old + size * (new - old)
            lean[i, c] = min(max(new, -1.0), 1.0) if block == 1 else new
            square += new * new
        if block > 1 and square > 1:
            for c in range(m):
                lean[i, c] /= math.sqrt(square)


@compiled
def _certify(
    n: int, block: int, rows: ndarray, vectors: ndarray, lean: ndarray, system: ndarray
) -> float:
    """The smoothed risk at beta, less a feasible worst case's variance, which no risk is below."""
    m, beta, mean, mass = vectors.shape[2], system[BETA], system[COUPLING], 0.0
    for i in range(n):
        used = rows[TAKEN, i] / (rows[TAKEN, i] + rows[SPARED, i]) if rows[SPAN, i] > 0 else 0.0
        rows[WEIGHT, i] = rows[LO, i] + rows[SPAN, i] * used
        mass += rows[WEIGHT, i]
    variance = 0.0
    for c in range(m):
        mean[c] = 0
    for i in range(n):
        rows[WEIGHT, i] = weight = rows[WEIGHT, i] / mass
        radius = rows[RADIUS, i]
        variance += weight * (m // block) * radius**2
        for c in range(m):
            offset = vectors[TARGET, i, c] - beta[c]
            variance += weight * offset * (offset + 2 * radius * lean[i, c])
            mean[c] += weight * (offset + radius * lean[i, c])
    for c in range(m):
        variance -= mean[c] ** 2
    risk = admit(rows[LOSS], rows[LO], rows[HI], n)[1]
    return risk - variance
