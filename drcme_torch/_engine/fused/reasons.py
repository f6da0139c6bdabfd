"""The kernels for the rest of a `Solution`, on the CPU."""

import math
from functools import partial

import numpy as np
import torch
from numpy import ndarray

from ..._runtime.compiling import compiled, kernel
from ..._runtime.kernels import launch
from ..._runtime.lanes import gathered, group_at, in_lane, load, opened, scatter
from ..._solvers import scalar, vector
from ..._solvers.adversary import admit, load_values, load_weights
from ..._solvers.classes import share
from ..._solvers.scalar import BOTTOM, BY_BOTTOM, BY_LO, BY_TOP, HI, LO, LOSS, TOP
from ..atoms import NEGLIGIBLE_SPLIT, atoms_of
from ..rule import Rule
from ..solution import Solution
from .answer import Found, answer, launch_on_groups, posed
from .plan import Plan
from .reals import DISTANCE, RADIUS, SPARE, TARGET, Targets, load_group
from .weights import ANSWERED, edges_in, scale, weigh

RISK, GAMMA, RHO = range(3)  # A query's numbers.
WEIGHT, DISTANCE_OF, MOVED = range(3)  # An atom's. The last is its target.


def explained(
    plan: Plan, found: Found, dtype: torch.dtype, has_levels: bool, has_columns: bool
) -> tuple[Solution, ndarray]:
    """With indices among the found targets, and the kernel's verdict on each query."""
    if found.targets.ndim > 1:
        return _of_vectors(plan, found, dtype)
    estimate, verdicts, _ = answer(plan, found, dtype)
    estimates, classes = estimate.numpy(), plan.num_classes
    (count, wanted), levels, kind = found.distances.shape, len(plan.moves), estimates.dtype
    room = count, wanted if classes else 2 * wanted
    atoms, places = np.empty((levels, 3, *room), kind), np.empty((levels, *room), np.int64)
    numbers, sizes = np.zeros((levels, 3, count)), np.zeros((levels, count), np.int64)
    bounds = np.zeros((2, count, classes) if classes else (2, count))
    for level, moves in enumerate(plan.moves):
        results = verdicts, bounds, numbers[level], atoms[level], places[level], sizes[level]
        if classes:
            inputs, work = (*found, plan.rule, estimates.argmax(1)), count * (10 * wanted + classes)
            space = partial(np.empty, (2, wanted))
            launch(_explain_classes, count, *inputs, *results, work=work, scratch=space)
        else:
            launch_on_groups(_explain_scalars, *found, plan.rule, moves, *results)

    def by_query(field: ndarray) -> ndarray:
        return (field.swapaxes(0, 1) if has_levels else field[0]).copy()

    used = slice(sizes.max())
    indices, weights, distances, targets = (
        by_query(field[..., used]) for field in (places, *atoms.swapaxes(0, 1))
    )
    with np.errstate(over="ignore"):
        fields = by_query(numbers[:, RISK]), *numbers[0, GAMMA:], *bounds
        risk, gamma, rho, lower, upper = (field.astype(kind) for field in fields)
    if classes:
        targets = found.targets[indices].astype(np.int64, copy=False)
    else:
        estimates = estimates.reshape(risk.shape)
    if has_columns:
        estimates, targets, lower, upper = (
            a[..., None] for a in (estimates, targets, lower, upper)
        )
    columns = estimates, risk, gamma, rho, indices, weights, targets, lower, upper, distances
    return Solution(*map(torch.from_numpy, columns)), verdicts


def _of_vectors(plan: Plan, found: Found, dtype: torch.dtype) -> tuple[Solution, ndarray]:
    count, outputs = len(found.distances), found.targets.shape[1]
    verdicts, block = np.empty(count), vector.block_of(plan.norm, outputs)
    targets, problem = posed(plan, found, verdicts)
    estimates, states, leans, _ = vector.solved([targets, *problem], plan.norm)
    problem[0, verdicts != ANSWERED] = 0  # So that such a query has one atom.
    numbers, bounds = np.empty((3, count)), np.empty((2, count, outputs))
    inputs = found.distances, targets, problem, estimates, block, plan.rule
    launch_on_groups(_explain_vectors, *inputs, numbers, bounds, outputs=outputs)
    places, weights, moved = atoms_of(targets, problem[0], states[0], leans, block)
    atoms = np.arange(count)[:, None], places
    with np.errstate(over="ignore"):
        reals = estimates, *numbers, weights, moved, *bounds, found.distances[atoms]
        columns = [field.astype(np.float32 if dtype is torch.float32 else float) for field in reals]
    columns.insert(Solution._fields.index("indices"), found.places[atoms])
    return Solution(*map(torch.from_numpy, columns)), verdicts


@kernel
def _explain_vectors(
    start: int,
    stop: int,
    distances: ndarray,
    targets: ndarray,
    problem: ndarray,
    estimates: ndarray,
    block: int,
    rule: Rule,
    numbers: ndarray,
    bounds: ndarray,
    space: ndarray,
) -> None:
    rows = opened(space)
    lo, hi, radii, losses, squares = rows[LO], rows[HI], rows[RADIUS], rows[LOSS], rows[SPARE]
    for number in range(start, stop):
        group = group_at(rows, number)
        load(distances[group], distances.shape[1], rows[DISTANCE])
        _note_edges(rows[DISTANCE], rule, numbers[:, group])
        count = load_weights(problem[1, group], problem[2, group], lo, hi)
        load_values(problem[0, group], hi, count, radii)
        for i in range(count):
            losses[i] = squares[i] = 0
        for c in range(targets.shape[2]):
            load_values(targets[group, :, c], hi, count, rows[TARGET])
            estimate = gathered(rows, estimates[group, c])
            for i in range(count):
                target = rows[TARGET, i]
                rows[BOTTOM, i], rows[TOP, i] = target - radii[i], target + radii[i]
                squares[i] += (target - estimate) * (target - estimate)
            _note_bounds(rows, count, bounds[:, group, c])
            for i in range(count if (c + 1) % block == 0 else 0):
                reach = math.sqrt(squares[i]) + radii[i]
                losses[i], squares[i] = losses[i] + reach * reach, 0
        scatter(admit(losses, lo, hi, count)[1], numbers[RISK, group])


@compiled
def _note_edges(distances: ndarray, rule: Rule, numbers: ndarray) -> None:
    gamma, rho, _, _ = edges_in(distances, rule)
    scatter(gamma, numbers[GAMMA])
    scatter(rho, numbers[RHO])


@compiled
def _note_bounds(rows: ndarray, count: int, bounds: ndarray) -> None:
    """The least and the greatest mean of a group's targets, from their ends."""
    for i in range(count):
        rows[BY_LO, i] = -rows[BOTTOM, i]
    scatter(-admit(rows[BY_LO], rows[LO], rows[HI], count)[1], bounds[0])
    scatter(admit(rows[TOP], rows[LO], rows[HI], count)[1], bounds[1])


@compiled
def _pad(atoms: ndarray, places: ndarray, size: int) -> None:
    """With copies of a query's first atom that weigh nothing."""
    for a in range(size, len(places)):
        atoms[DISTANCE_OF, a], atoms[MOVED, a] = atoms[DISTANCE_OF, 0], atoms[MOVED, 0]
        atoms[WEIGHT, a], places[a] = 0, places[0]


@kernel
def _explain_scalars(
    start: int,
    stop: int,
    distances: ndarray,
    indices: ndarray,
    targets: ndarray,
    weights: ndarray,
    is_all: bool,
    rule: Rule,
    moves: Targets,
    verdicts: ndarray,
    bounds: ndarray,
    numbers: ndarray,
    atoms: ndarray,
    places: ndarray,
    sizes: ndarray,
    space: ndarray,
) -> None:
    rows, found = opened(space), (distances, indices, targets, weights, is_all)
    for number in range(start, stop):
        group = group_at(rows, number)
        count = load_group(rows, group, found, rule, moves)[0]
        minimum = scalar.minimum_of(rows, count, moves.level)
        scatter(scalar.find_worst_case(rows, count, moves.level, minimum), numbers[RISK, group])
        _note_edges(rows[DISTANCE], rule, numbers[:, group])
        _note_bounds(rows, count, bounds[:, group])
        for lane in range(len(verdicts[group])):
            q = group.start + lane
            sizes[q] = _list_atoms(in_lane(rows, lane), indices[q, :count], atoms[:, q], places[q])
            _pad(atoms[:, q], places[q], sizes[q])
            sizes[q] = sizes[q] if verdicts[q] == ANSWERED else 1


@compiled
def _list_atoms(rows: ndarray, indices: ndarray, atoms: ndarray, places: ndarray) -> int:
    """Of one query; their number."""
    size = 0
    for i in range(len(indices)):
        up, down = rows[BY_TOP, i], rows[BY_BOTTOM, i]
        if not rows[RADIUS, i] or min(up, down) <= NEGLIGIBLE_SPLIT * (up + down):
            up, down = (up + down, 0.0) if up >= down else (0.0, up + down)
        for weight, end in (up, rows[TOP, i]), (down, rows[BOTTOM, i]):
            atoms[WEIGHT, size], atoms[MOVED, size] = weight, end
            atoms[DISTANCE_OF, size], places[size] = rows[DISTANCE, i], indices[i]
            size += weight > 0
    return size


@kernel
def _explain_classes(
    start: int,
    stop: int,
    distances: ndarray,
    indices: ndarray,
    labels: ndarray,
    weights: ndarray,
    is_all: bool,
    rule: Rule,
    answers: ndarray,
    verdicts: ndarray,
    bounds: ndarray,
    numbers: ndarray,
    atoms: ndarray,
    places: ndarray,
    sizes: ndarray,
    rows: ndarray,
) -> None:
    """The bounds must be 0. They first hold the sums of lo and of hi."""
    lo, hi = rows[0], rows[1]
    for q in range(start, stop):
        if verdicts[q] != ANSWERED:
            places[q], sizes[q] = 0, 1
            continue
        count = weigh(distances[q], rule, is_all, lo, hi)[0]
        lower, upper = bounds[0, q], bounds[1, q]
        if len(weights):
            scale(lo, hi, weights[q], count)
        mandatory = in_reach = worst = 0.0
        for i in range(count):
            label = labels[indices[q, i]]
            lower[label], upper[label] = lower[label] + lo[i], upper[label] + hi[i]
            mandatory, in_reach = mandatory + lo[i], in_reach + hi[i]
            lo[i] = lo[i] if label == answers[q] else hi[i]
            worst += lo[i]
        for c in range(len(lower)):
            least, most = lower[c], upper[c]
            lower[c] = share(least, max(in_reach - most, 0.0), 1.0)
            upper[c] = share(most, max(mandatory - least, 0.0), 0.0)
        gamma, rho, _, _ = edges_in(distances[q], rule)
        numbers[RISK, q], numbers[GAMMA, q], numbers[RHO, q] = 1 - lower[answers[q]], gamma, rho
        chances, total = (lo, worst) if worst else (hi, in_reach)
        for i in range(count):
            atoms[WEIGHT, q, sizes[q]] = chances[i] / total
            atoms[DISTANCE_OF, q, sizes[q]], places[q, sizes[q]] = distances[q, i], indices[q, i]
            sizes[q] += chances[i] > 0
        _pad(atoms[:, q], places[q], sizes[q])
