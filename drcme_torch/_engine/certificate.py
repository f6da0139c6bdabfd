"""The certified radius of a class answer."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._inputs.options import Number
from .._runtime.elementwise import power
from .._search import FAR, nearest_rival
from .._solvers.classes import slotted
from .classes import votes
from .neighbourhood import Neighbourhood
from .rule import rho_of

BISECTIONS = 24  # As many as a float32 has bits.


class _Drift(NamedTuple):
    """Bounds on gamma - rho and gamma + rho, and how fast a row nears each as distances change."""

    inner: Tensor
    outer: Tensor
    inward: Number
    outward: Number


def radius_of(neighbourhood: Neighbourhood) -> Tensor:
    """(Q,): the answer stays while no distance to a row changes by more than this.

    It stays if the weight that its rows surely keep is above the most that any other class's rows
    may gain, or if no other class can come in reach.
    """
    answer, drift = votes(neighbourhood).answer(), _drift(neighbourhood)
    radius = _majority_radius(neighbourhood, answer, drift)
    radius = radius.maximum(_purity_radius(neighbourhood, answer, drift))
    # The margin covers the tolerance for ties, and the rounding of the result to float32.
    radius = radius.where(radius < FAR / 1e10, torch.inf) * (1 - 1e-6)
    return (radius - 4 * (neighbourhood.with_ties(drift.outer) - drift.outer)).clamp_min(0)[:, 0]


def _drift(neighbourhood: Neighbourhood) -> _Drift:
    options, gamma, rho = neighbourhood.options, neighbourhood.gamma, neighbourhood.rho
    moves = float(options.gamma is None)  # A distance at a rank moves as fast as any other.
    factor = neighbourhood.per_query(rho_of(options, neighbourhood.k))
    speeds: tuple[Number, Number]
    if options.rho_unit == "rho":
        speeds = 1 + moves, 1 + moves
    elif options.rho_unit == "rho_ratio":
        speeds = 1 + moves * abs(1 - factor), 1 + moves * (1 + factor)
    # In these two cases rho may be less than the bound, which only helps the answer's rows.
    elif neighbourhood.decay and options.rho_value is None:
        rho, speeds = factor * neighbourhood.span, (1 + abs(1 - factor) + factor, 2 + 2 * factor)
    else:
        rho, speeds = factor * neighbourhood.spacing, (2 + 2 * factor, 1 + abs(1 - factor) + factor)
    return _Drift(gamma - rho, gamma + rho, *speeds)


def _majority_radius(neighbourhood: Neighbourhood, answer: Tensor, drift: _Drift) -> Tensor:
    distances, labels = neighbourhood.distances, neighbourhood.targets
    weights = neighbourhood.row_weights
    weights = torch.ones_like(distances) if weights is None else weights
    own, rivals = weights * (labels == answer), weights * (labels != answer)
    classes, slots = slotted(labels, neighbourhood.options.num_classes or 0)
    zeros = distances.new_zeros(classes.shape)
    scale = (drift.outer - neighbourhood.nearest).clamp_min(torch.finfo(torch.float64).tiny)

    def weight(inside: Tensor) -> Tensor:
        decay = neighbourhood.decay
        return power((inside / scale).relu_(), decay) if decay else inside >= 0

    # Rows that were not found may belong to any class, so none of them may come in reach.
    unseen = (neighbourhood.found.beyond - drift.outer) / drift.outward
    unsafe = ((drift.inner - neighbourhood.nearest) / drift.inward).minimum(unseen)
    safe = torch.zeros_like(unsafe)
    for _ in range(BISECTIONS):
        radius = (safe + unsafe.clamp_min(0)) / 2
        lo = weight(drift.inner - radius * drift.inward - distances)
        hi = weight(drift.outer + radius * drift.outward - distances)
        strongest = zeros.scatter_add(1, slots, rivals * hi).amax(1, keepdim=True)
        holds = (own * lo).sum(1, keepdim=True) > strongest * (1 + 1e-9)
        safe, unsafe = radius.where(holds, safe), unsafe.where(holds, radius)
    return safe


def _purity_radius(neighbourhood: Neighbourhood, answer: Tensor, drift: _Drift) -> Tensor:
    options, closest = neighbourhood.options, neighbourhood.nearest
    # Lifting the query's own exclusion can only bring a rival nearer, which is safe.
    rival = nearest_rival(neighbourhood.request, answer[:, 0]).distances
    radius = (rival - drift.outer) / drift.outward
    if options.gamma is None:
        return radius
    # A fixed gamma can lose all its rows. That raises, or hands the answer to the nearest row.
    kept = drift.outer - closest
    return radius.minimum(
        kept.maximum((rival - closest) / 2) if options.on_empty == "nearest" else kept
    )
