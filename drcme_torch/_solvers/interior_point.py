"""For vector targets: a primal-dual interior-point method that ends on a certificate.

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
from .._runtime.elementwise import Value, where
from .._runtime.lanes import any_of, in_lane, lane_of, zero_like
from .adversary import admit, load_values, load_weights

# On a least risk of 1/4 to 1. The first is aimed at; an answer above the second is refused.
AIMED_GAP, ACCEPTED_GAP = 1e-13, 1e-9
FIRST_AIM = 0.3
SMOOTHING = 0.1  # As a share of the gap.
NO_SMOOTHING = 1e-150

# The rows of the workspace that hold a number for each row of the problem. `taken` and `spared`
# are the duals of `under` and `over`: the optional weight that the worst case uses and leaves.
RADIUS, LO, HI, SPAN, LOSS, WEIGHT, OVER, UNDER, TAKEN, SPARED = range(10)
SHARE, DAMPING, GIVE, FREE_OVER, FREE_TAKEN, D_OVER, D_UNDER, D_TAKEN, D_SPARED = range(10, 19)
ROW_FIELDS = 19
# Those that hold a vector for each row. A row's offset is its target less beta.
VECTOR_FIELDS = 5
TARGET, OFFSET, INVERSE, SLOPE, LEAN = range(VECTOR_FIELDS)
# Those below the Newton matrix.
SYSTEM_FIELDS = 6
STEP, COUPLING, BETA, CENTRE, LEAST, MOST = range(-SYSTEM_FIELDS, 0)

Space = tuple[ndarray, ndarray, ndarray]  # Rows, vectors and system.
Units = tuple[Value, Value]  # The targets' scale, and the total weight.
Results = tuple[ndarray, ...]  # A group's part of `vector.State`.


def spaces_for(rows: int, outputs: int) -> list[tuple[int, ...]]:
    system = outputs + 1 + SYSTEM_FIELDS, outputs + 1
    return [(ROW_FIELDS, rows), (VECTOR_FIELDS, rows, outputs), system]


@compiled
def follow(
    n: int, block: int, caution: float, steps: int, space: Space, units: Units, results: Results
) -> None:
    """Follow the central path from the centre, and report each query of a group as it arrives."""
    rows, m = space[0], space[1].shape[2]
    aim = FIRST_AIM + zero_like(rows[LO, 0])
    smoothing = SMOOTHING * aim
    evaluate(n, block, smoothing, space)
    pairs, level, nu, slack = _start(n, block, space)

    size, shrink, moved, last_steps, pending, landed = 1.0, 0.1, 1.0, 0.0, aim > 0, aim < 0
    for _ in range(steps):
        products = nu * slack
        for i in range(n):
            products += rows[TAKEN, i] * rows[UNDER, i] + rows[SPARED, i] * rows[OVER, i]
        gap = _certify(n, block, space)
        last_steps += where((products < AIMED_GAP) & (smoothing < AIMED_GAP), 1.0, 0.0)
        # The gap is quadratic in beta's error, so beta itself must have come to rest too.
        rests = (moved < 1e-20) | (last_steps > 8)
        arrived = rests & (gap < AIMED_GAP * last_steps * last_steps)
        done, landed = pending & (arrived if caution else landed), arrived
        if any_of(done):
            report(n, done, gap, nu, level, space, units, results)
            pending &= ~done
            if not any_of(pending):
                break

        shrink = where(size < 0.5, 0.5, where(size < 0.9, 0.1, max(shrink / 3, 0.003)))
        shrink = max(shrink, caution)
        lag = (0.1 + caution) * (gap - products - 100 * AIMED_GAP)
        aim = max(max(shrink * max(products, smoothing), min(aim, lag)), AIMED_GAP / 10)
        # Where a row ties with the level at a bound of its weight, the path nears the minimum
        # only as the root of the products. A last step, aimed as far below 0, lands on it.
        product = where(arrived, -products, aim) / pairs
        d_smoothing = SMOOTHING * aim - smoothing
        drift = smoothing * d_smoothing
        d_nu = _newton(n, block, level, nu, slack, product, drift, space)
        d_slack = where(slack > 0, (product - slack * (nu + d_nu)) / nu, 0.0)
        stride = max(_row_steps(n, nu, d_nu, level, product, space), -d_nu / nu)
        stride = max(stride, where(slack > 0, -d_slack / slack, 0.0))
        size = where(arrived, 1.0, min((0.999 - caution / 2) / max(stride, 1e-3), 1 - caution))
        size = where(pending, size, 0.0)

        _turn(n, block, size, drift, space)
        moved = _advance(n, size, space)
        nu, slack = nu + size * d_nu, slack + size * d_slack
        # Every row's loss also gains `moved`, beyond first order.
        level, smoothing = (
            level + size * space[2][STEP, m] + moved,
            smoothing + size * d_smoothing,
        )
        evaluate(n, block, smoothing, space)


@compiled
def load_problem(
    targets: ndarray, radii: ndarray, lo: ndarray, hi: ndarray, block: int, space: Space
) -> tuple[int, Units]:
    """A group's, normalised. The most rows in reach, and the units."""
    rows, vectors, _ = space
    n = load_weights(lo, hi, rows[LO], rows[HI])
    # With a step they have the targets' strided type, so that one compilation serves both.
    load_values(radii[:, ::1], rows[HI], n, rows[RADIUS, ::1])
    for c in range(targets.shape[2]):
        load_values(targets[:, :, c], rows[HI], n, vectors[TARGET, :, c])
    return n, _normalise(n, block, space)


@compiled
def _normalise(n: int, block: int, space: Space) -> Units:
    """Centre the targets on their mean and scale the risk there to 1; the least is then >= 1/4."""
    rows, vectors, system = space
    targets, m = vectors[TARGET], vectors.shape[2]
    mass = mandatory = zero_like(rows[HI, 0])
    for i in range(n):
        mass += rows[HI, i]
        mandatory += rows[LO, i]
    for c in range(m):
        offset, least, most = 0.0, targets[0, c], targets[0, c]
        for i in range(n):
            offset += rows[HI, i] * (targets[i, c] - targets[0, c])
            least, most = min(least, targets[i, c]), max(most, targets[i, c])
        system[CENTRE, c], system[BETA, c] = targets[0, c] + offset / mass, 0
        system[LEAST, c], system[MOST, c] = least, most
    for i in range(n):
        rows[LO, i] /= mass
        rows[HI, i] = where(mandatory > 0, rows[HI, i] / mass, where(rows[HI, i] > 0, 1.0, 0.0))
        span = rows[HI, i] - rows[LO, i]
        rows[SPAN, i] = where(span > 1e-14 * rows[HI, i], span, 0.0)
        for c in range(m):
            targets[i, c] -= system[CENTRE, c]
    evaluate(n, block, NO_SMOOTHING + zero_like(mass), space)
    scale = math.sqrt(admit(rows[LOSS], rows[LO], rows[HI], n)[1])
    inverse = where(scale > 1e-140, 1 / scale, 0.0)
    for i in range(n):
        # With no spread and no radius any radius gives the same answer, and this one a risk.
        rows[RADIUS, i] = where(inverse > 0, rows[RADIUS, i] * inverse, math.sqrt(block / m))
        for c in range(m):
            targets[i, c] *= inverse
    return where(inverse > 0, scale, 0.0), mass


@compiled
def evaluate(n: int, block: int, smoothing: Value, space: Space) -> None:
    """Each row's offset, smoothed worst loss and gradient, and its blocks' inverse lengths."""
    rows, vectors, system = space
    m, beta, blur = vectors.shape[2], system[BETA], smoothing * smoothing
    for i in range(n):
        offset, inverse, slope = vectors[OFFSET, i], vectors[INVERSE, i], vectors[SLOPE, i]
        radius, square, lengths = rows[RADIUS, i], 0.0, 0.0
        for c in range(m):
            offset[c] = vectors[TARGET, i, c] - beta[c]
            square += offset[c] * offset[c]
        if block == 1:
            for c in range(m):
                length = math.sqrt(offset[c] * offset[c] + blur)
                lengths += length
                inverse[c] = 1 / length
                slope[c] = -2 * offset[c] * (1 + radius * inverse[c])
        else:
            lengths = math.sqrt(square + blur)
            inverse[0] = 1 / lengths
            factor = -2 * (1 + radius * inverse[0])
            for c in range(m):
                slope[c] = factor * offset[c]
        rows[LOSS, i] = square + 2 * radius * lengths + m // block * radius * radius


@compiled
def _advance(n: int, size: Value, space: Space) -> Value:
    """Take this much of the step in beta and the rows' own variables; the square of beta's move."""
    rows, vectors, system = space
    step, moved = system[STEP], 0.0
    for c in range(vectors.shape[2]):
        system[BETA, c] += size * step[c]
        moved += size * step[c] * size * step[c]
    for field in range(4):
        for i in range(n):
            value = rows[OVER + field, i] + size * rows[D_OVER + field, i]
            rows[OVER + field, i] = max(value, 0.0)
    return moved


@compiled
def report(
    n: int,
    done: Value,
    gap: Value,
    nu: Value,
    level: Value,
    space: Space,
    units: Units,
    results: Results,
) -> None:
    (rows, vectors, system), (scale, mass), softness = space, units, 0.0
    estimates, states, leans, summaries = results
    for i in range(n):
        softness += nu * rows[SPAN, i] * nu * rows[SPAN, i] * rows[GIVE, i]
    for lane in range(len(estimates)):
        if not lane_of(done, lane):
            continue
        for field, value in enumerate((gap, scale, nu / mass, softness)):
            summaries[lane, field] = lane_of(value, lane)
        for c in range(vectors.shape[2]):
            # The method can end just outside the range that the exact minimiser lies in.
            estimate = max(system[CENTRE, c] + scale * system[BETA, c], system[LEAST, c])
            estimates[lane, c] = lane_of(min(estimate, system[MOST, c]), lane)
        for i in range(n):
            if lane_of(rows[HI, i], lane) > 0:
                share = where(
                    rows[SPAN, i] > 0, rows[SHARE, i], where(rows[LOSS, i] > level, 1.0, 0.0)
                )
                for field, value in enumerate((rows[WEIGHT, i], share, rows[DAMPING, i])):
                    states[field, lane, i] = lane_of(value, lane)
                lean = in_lane(vectors[LEAN, i], lane)
                for c in range(len(lean)):
                    leans[lane, i, c] = lean[c]


@compiled
def _start(n: int, block: int, space: Space) -> tuple[Value, Value, Value, Value]:
    """Put each row's own variables on the central path.

    The result is the number of complementary pairs, the level, nu and its slack.
    """
    rows, vectors, _ = space
    pairs, mandatory = 1.0, 0.0
    for i in range(n):
        pairs += where(rows[SPAN, i] > 0, 2.0, 0.0)
        mandatory += rows[LO, i]
    _, level, mass = admit(rows[LOSS], rows[LO], rows[HI], n)
    # With no mandatory row the weights range over a simplex, and any fixed nu > 1 is exact.
    nu, product = where(mandatory > 0, 1 / mass, 2.0), FIRST_AIM / pairs
    for i in range(n):
        is_free = rows[SPAN, i] > 0
        excess, soft = rows[LOSS, i] - level, product / (nu * rows[SPAN, i])
        root = math.sqrt(excess * excess + 4 * soft * soft)
        smaller = soft + 2 * soft * soft / (root + abs(excess))
        over, under = smaller + max(excess, 0.0), smaller + max(-excess, 0.0)
        for field, value in enumerate((over, under, product / under, product / over)):
            rows[OVER + field, i] = where(is_free, value, 0.0)
        for c in range(vectors.shape[2]):
            unit = vectors[INVERSE, i, c if block == 1 else 0]
            vectors[LEAN, i, c] = vectors[OFFSET, i, c] * unit
    return pairs, level, nu, where(mandatory > 0, product / nu, 0.0)


@compiled
def _newton(
    n: int,
    block: int,
    level: Value,
    nu: Value,
    slack: Value,
    product: Value,
    drift: Value,
    space: Space,
) -> Value:
    """Put the step in (beta, level) into system[STEP], and return the step in nu.

    The step aims each complementary pair at `product`; `drift` is the smoothing times its step.
    """
    rows, vectors, system = space
    m, step, coupling = vectors.shape[2], system[STEP], system[COUPLING]
    for a in range(m + 1):
        step[a] = coupling[a] = 0
        for b in range(a + 1):
            system[a, b] = 0
    step[m], softness, residual, diagonal = -1.0, slack / nu, -product / nu, 0.0
    for i in range(n):
        slope, offset, inverse = vectors[SLOPE, i], vectors[OFFSET, i], vectors[INVERSE, i]
        for c in range(m // block):
            rows[LOSS, i] += 2 * rows[RADIUS, i] * drift * inverse[c]
        excess, span, lean = rows[LOSS, i] - level, rows[SPAN, i], vectors[LEAN, i]
        over, under, taken, spared = rows[OVER, i], rows[UNDER, i], rows[TAKEN, i], rows[SPARED, i]
        weight, is_free = nu * rows[LO, i] + taken, span > 0
        by_over, by_under = where(is_free, 1 / over, 0.0), where(is_free, 1 / under, 0.0)
        rows[GIVE, i] = give = where(is_free, 1 / (taken * by_under + spared * by_over), 0.0)
        rows[SHARE, i] = share = taken * by_under * give
        rows[DAMPING, i] = damping = share * spared * by_over
        wanted = (product - taken * (over - excess)) * by_under
        surplus = taken + product * by_over - nu * span
        rows[FREE_OVER, i] = give * (wanted + surplus)
        rows[FREE_TAKEN, i] = free = spared * by_over * give * wanted - share * surplus
        pull, follow = weight + free, rows[LO, i] + share * span
        softness += span * span * give
        residual -= rows[LO, i] * excess + span * (over + rows[FREE_OVER, i])
        step[m] += pull
        coupling[m] -= follow
        system[m, m] += damping
        diagonal += 2 * weight

        # The lean stands in for one factor z / |z| in the curvature of |z|.
        bend, along, square, flatten = 2 * weight * rows[RADIUS, i], 0.0, 0.0, 0.0
        for c in range(m):
            unit = inverse[c if block == 1 else 0]
            step[c] -= pull * slope[c] + bend * drift * unit * unit * lean[c]
            coupling[c] += follow * slope[c]
            system[m, c] -= damping * slope[c]
            along += lean[c] * offset[c]
            square += offset[c] * offset[c]
        if block == 1:
            for a in range(m):
                system[a, a] += bend * inverse[a] * max(1 - lean[a] * offset[a] * inverse[a], 0.0)
        else:
            diagonal += bend * inverse[0]
            flatten = bend * inverse[0] * inverse[0] * along / max(square, 1e-100)
        for a in range(m):
            first, second, sums = damping * slope[a], flatten * offset[a], system[a]
            for b in range(a + 1):
                sums[b] += first * slope[b] - second * offset[b]

    firmness = where(slack > 0, 1 / softness, 0.0)
    for a in range(m + 1):
        system[a, a] += diagonal if a < m else 0.0
        step[a] += firmness * residual * coupling[a]
        for b in range(a + 1):
            system[a, b] += firmness * coupling[a] * coupling[b]
    cholesky_solve(system, step, m + 1)
    for a in range(m + 1):
        residual -= coupling[a] * step[a]
    return -firmness * residual


@compiled
def cholesky_solve(matrix: ndarray, vector: ndarray, size: int) -> None:
    """Solve in place, from the lower triangle; a pivot lost to rounding freezes its direction."""
    for a in range(size):
        for b in range(a + 1):
            entry = matrix[a, b]
            for c in range(b):
                entry -= matrix[a, c] * matrix[b, c]
            if b < a:
                matrix[a, b] = entry * matrix[b, b]
            else:
                matrix[a, a] = where(entry > 1e-15 * matrix[a, a], 1 / math.sqrt(entry), 0.0)
        entry = vector[a]
        for c in range(a):
            entry -= matrix[a, c] * vector[c]
        vector[a] = entry * matrix[a, a]
    for a in range(size - 1, -1, -1):
        vector[a] *= matrix[a, a]
        for c in range(a):
            vector[c] -= matrix[a, c] * vector[a]


@compiled
def _row_steps(n: int, nu: Value, d_nu: Value, level: Value, product: Value, space: Space) -> Value:
    """Recover the rows' own steps, and return the largest share of a variable that one removes."""
    rows, vectors, system = space
    m, step, stride = vectors.shape[2], system[STEP], 0.0
    for i in range(n):
        span, share, damping = rows[SPAN, i], rows[SHARE, i], rows[DAMPING, i]
        over, under, taken, spared = rows[OVER, i], rows[UNDER, i], rows[TAKEN, i], rows[SPARED, i]
        rise = -step[m]
        for c in range(m):
            rise += vectors[SLOPE, i, c] * step[c]
        d_over = rows[FREE_OVER, i] + share * rise - span * d_nu * rows[GIVE, i]
        d_under = d_over - rise + over - under - (rows[LOSS, i] - level)
        d_taken = rows[FREE_TAKEN, i] + share * span * d_nu + damping * rise
        d_spared = span * (nu + d_nu) - taken - spared - d_taken
        # The smaller of a pair is lost in the larger's rounding, so it follows its own product.
        by_over, by_under = 1 / over, 1 / under
        d_spared = where(
            spared < over * 1e-3, (product - spared * (over + d_over)) * by_over, d_spared
        )
        d_taken = where(
            taken < under * 1e-3, (product - taken * (under + d_under)) * by_under, d_taken
        )
        for field, change in enumerate((d_over, d_under, d_taken, d_spared)):
            rows[D_OVER + field, i] = where(span > 0, change, 0.0)
        primal = min(d_over * by_over, d_under * by_under)
        dual = min(d_taken / taken, d_spared / spared)
        stride = max(stride, where(span > 0, -min(primal, dual), 0.0))
    return stride


@compiled
def _turn(n: int, block: int, size: Value, drift: Value, space: Space) -> None:
    """Take the Newton step in the leans, and put them back in the unit ball."""
    _, vectors, system = space
    m, step = vectors.shape[2], system[STEP]
    for i in range(n):
        offset, inverse, lean = vectors[OFFSET, i], vectors[INVERSE, i], vectors[LEAN, i]
        along = square = 0.0
        for c in range(m):
            along += offset[c] * step[c]
        for c in range(m):
            closing, unit = (offset[c] * step[c], inverse[c]) if block == 1 else (along, inverse[0])
            new = (offset[c] - step[c] + lean[c] * (closing - drift) * unit) * unit
            new = lean[c] + size * (new - lean[c])
            lean[c] = min(max(new, -1.0), 1.0) if block == 1 else new
            square += new * new
        if block > 1:
            shrink = 1 / math.sqrt(max(square, 1.0))
            for c in range(m):
                lean[c] *= shrink


@compiled
def _certify(n: int, block: int, space: Space) -> Value:
    """The smoothed risk at beta, less a feasible worst case's variance, which no risk is below."""
    rows, vectors, system = space
    m, mean, mass, variance = vectors.shape[2], system[COUPLING], 0.0, 0.0
    for i in range(n):
        used = where(rows[SPAN, i] > 0, rows[TAKEN, i] / (rows[TAKEN, i] + rows[SPARED, i]), 0.0)
        rows[WEIGHT, i] = rows[LO, i] + rows[SPAN, i] * used
        mass += rows[WEIGHT, i]
    for c in range(m):
        mean[c] = 0
    for i in range(n):
        rows[WEIGHT, i] = weight = rows[WEIGHT, i] * (1 / mass)
        radius = rows[RADIUS, i]
        square = m // block * radius * radius
        for c in range(m):
            offset, move = vectors[OFFSET, i, c], radius * vectors[LEAN, i, c]
            square += offset * (offset + 2 * move)
            mean[c] += weight * (offset + move)
        variance += weight * square
    for c in range(m):
        variance -= mean[c] * mean[c]
    return admit(rows[LOSS], rows[LO], rows[HI], n)[1] - variance
