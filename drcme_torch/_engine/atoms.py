"""The worst case of real targets, as a `Solution` lists it."""

import math
from collections.abc import Sequence

from numpy import ndarray

from .._runtime.arrays import Array, library_of
from .._runtime.compiling import compiled, kernel
from .._runtime.kernels import launch

# A row is split only where the smaller part would have more than this share of it.
NEGLIGIBLE_SPLIT = 1e-11


def atoms_of(
    targets: Array,
    radii: Array,
    weights: Array,
    leans: Array,
    block: int,
    bounds: Sequence[float] | None = None,
) -> tuple[Array, Array, Array]:
    """Split each row into atoms on the edge of its ball, whose mean displacement is its lean.

    The targets and leans are (Q, M, m), and `block` coordinates share a round ball. The results are
    each atom's place among the M rows, its probability, and its target.
    """
    (count, _, outputs), xp = targets.shape, library_of(targets)
    least, most = map(float, bounds or (-math.inf, math.inf))

    def made(*shape: int, dtype: object = xp.float64) -> Array:
        return xp.zeros((count, *shape), dtype=dtype, device=targets.device)

    sizes, work = made(dtype=xp.int64), math.prod(leans.shape)

    def listed(room: int) -> tuple[Array, Array, Array]:
        atoms = made(room, dtype=xp.int64), made(room), made(room, outputs)
        inputs = targets, radii, weights, leans, block, least, most, made(outputs // block)
        launch(_list_each, count, *inputs, sizes, *atoms, work=work, in_teams=False)
        return atoms

    listed(0)
    return listed(int(sizes.max()))


@kernel
def _list_each(
    start: int,
    stop: int,
    targets: ndarray,
    radii: ndarray,
    weights: ndarray,
    leans: ndarray,
    block: int,
    least: float,
    most: float,
    all_chances: ndarray,
    sizes: ndarray,
    places: ndarray,
    shares: ndarray,
    moved: ndarray,
) -> None:
    """With no room for atoms it only counts them.

    One uniform draw sends a block of coordinates up when it falls below the block's chance. The
    outcomes, one between each two chances, have the right mean.
    """
    chances, room, m = all_chances[start], places.shape[1], targets.shape[2]
    for q in range(start, stop):
        size, total = 0, 0.0
        for i in range(weights.shape[1]):
            if weights[q, i] <= 0:
                continue
            length, below = _fill_chances(leans[q, i], radii[q, i] > 0, chances), 0.0
            while below < 1:
                edge = 1.0
                for chance in chances:
                    edge = min(edge, chance) if chance > below else edge
                part, below = edge - below, edge
                share = weights[q, i] * part
                if part <= NEGLIGIBLE_SPLIT or not share:
                    continue
                if size < room:
                    places[q, size], shares[q, size], total = i, share, total + share
                    for c in range(m):
                        axis = leans[q, i, c] / length if length else math.sqrt(1 / block)
                        is_up = chances[c if block == 1 else 0] >= edge
                        end = targets[q, i, c] + radii[q, i] * (axis if is_up else -axis)
                        moved[q, size, c] = min(max(end, least), most)
                size += 1
        sizes[q] = size
        for a in range(min(size, room)):
            shares[q, a] /= total
        for a in range(size, room):  # Copies of the first atom, which weigh nothing.
            places[q, a] = places[q, 0]
            for c in range(m):
                moved[q, a, c] = moved[q, 0, c]


@compiled
def _fill_chances(lean: ndarray, can_move: bool, chances: ndarray) -> float:
    """The length of a lean in a round ball, which goes up along itself. Otherwise 0."""
    square = 0.0
    for c in range(len(lean) if len(chances) < len(lean) else 0):
        square += lean[c] * lean[c]
    length = math.sqrt(square)
    for b in range(len(chances)):
        chance = (1 + (length if len(chances) < len(lean) else lean[b])) / 2 if can_move else 1.0
        is_split = chance * (1 - chance) >= NEGLIGIBLE_SPLIT
        chances[b] = chance if is_split else 1.0 * (chance > 0.5)
    return length
