"""The certified radius of a class answer."""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._inputs.options import Number
from .._runtime.compiling import kernel
from .._runtime.elementwise import power
from .._runtime.kernels import launch
from .._search import FAR, nearest_rival
from .._solvers.classes import slotted
from .classes import votes
from .neighbourhood import Neighbourhood
from .rule import rho_of

BISECTIONS = 24  # As many as a float32 has bits.
OWN = -1  # In place of a class's slot, for the answer's rows.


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
    """A bisection is hundreds of small steps, so it runs in a kernel on the host."""
    distances, labels = neighbourhood.distances, neighbourhood.targets
    weights = neighbourhood.row_weights
    weights = torch.ones_like(distances) if weights is None else weights
    classes, slots = slotted(labels, neighbourhood.options.num_classes or 0)
    edges = torch.cat([*map(neighbourhood.per_query, drift), neighbourhood.found.beyond], 1)
    rows = distances, weights, slots.where(labels != answer, OWN)
    radii = torch.empty(len(distances), dtype=torch.float64, device="cpu")
    launch(
        _bisect_each,
        len(radii),
        *(tensor.cpu().contiguous() for tensor in (*rows, edges)),
        float(neighbourhood.decay),
        radii,
        work=BISECTIONS * distances.numel(),
        scratch=lambda: np.empty(classes.shape[1]),
    )
    return radii.to(distances.device)[:, None]


@kernel
def _bisect_each(
    start: int,
    stop: int,
    distances: ndarray,
    weights: ndarray,
    slots: ndarray,
    edges: ndarray,
    decay: float,
    radii: ndarray,
    gains: ndarray,
) -> None:
    for q in range(start, stop):
        inner, outer, inward, outward, beyond = edges[q]
        scale = max(outer - distances[q, 0], 1e-300)
        # Rows that were not found may belong to any class, so none of them may come in reach.
        safe, unsafe = 0.0, min((inner - distances[q, 0]) / inward, (beyond - outer) / outward)
        for _ in range(BISECTIONS if unsafe > 0 else 0):
            radius, kept, strongest = (safe + unsafe) / 2, 0.0, 0.0
            gains[:] = 0
            for i, slot in enumerate(slots[q]):
                if distances[q, i] > outer + radius * outward:
                    break
                edge = inner - radius * inward if slot == OWN else outer + radius * outward
                inside = edge - distances[q, i]
                weight = power(max(inside / scale, 0.0), decay) if decay else 1.0 * (inside >= 0)
                if slot == OWN:
                    kept += weight * weights[q, i]
                else:
                    gains[slot] += weight * weights[q, i]
                    strongest = max(strongest, gains[slot])
            safe, unsafe = (radius, unsafe) if kept > strongest * (1 + 1e-9) else (safe, radius)
        radii[q] = safe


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
