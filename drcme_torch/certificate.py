"""The certified radius of a class answer."""

from dataclasses import replace

import torch
from torch import Tensor

from .neighbourhood import TIE, Neighbourhood
from .options import Number
from .search import FAR, nearest
from .solution import estimate_of

BISECTIONS = 40


def radius_of(neighbourhood: Neighbourhood) -> Tensor:
    """(Q,): the answer stays while no distance to a row changes by more than this.

    It stays if its rows that are surely mandatory outweigh each other class's rows that may come
    in reach, or if no other class can come in reach.
    """
    answer = estimate_of(neighbourhood, None).argmax(1, keepdim=True)
    radius = _majority_radius(neighbourhood, answer).maximum(_purity_radius(neighbourhood, answer))
    # The margin covers the tolerance for ties, and the rounding of the result to float32.
    radius = radius.where(radius < FAR / 1e10, torch.inf) * (1 - 1e-6)
    return (radius - 4 * TIE * neighbourhood.hard_reach).clamp_min(0)[:, 0]


def _drifts(neighbourhood: Neighbourhood) -> tuple[Number, Number]:
    """How fast a row can near gamma - rho and gamma + rho, as every distance moves at speed 1."""
    options = neighbourhood.options
    rank, factor = (
        float(options.gamma is None),
        torch.as_tensor(options.rho_value, dtype=torch.float64),
    )
    if options.rho_unit == "rho":
        return 1 + rank, 1 + rank
    if options.rho_unit == "rho_ratio":
        return 1 + rank * abs(1 - factor), 1 + rank * (1 + factor)
    return 2 + 2 * factor, 1 + abs(1 - factor) + factor


def _majority_radius(neighbourhood: Neighbourhood, answer: Tensor) -> Tensor:
    inward, outward = _drifts(neighbourhood)
    gamma, rho, distances = neighbourhood.gamma, neighbourhood.rho, neighbourhood.distances
    labels, weights = neighbourhood.targets, neighbourhood.row_weights
    weights = torch.ones_like(distances) if weights is None else weights
    leaves, enters = (gamma - rho - distances) / inward, (distances - gamma - rho) / outward
    own, rivals = weights * (labels == answer), weights * (labels != answer)
    zeros = distances.new_zeros(len(distances), neighbourhood.options.num_classes or 0)

    # Rows that were not found may belong to any class, so none of them may come in reach.
    unsafe = leaves[:, :1].minimum((neighbourhood.found.beyond - gamma - rho) / outward)
    safe = torch.zeros_like(unsafe)
    for _ in range(BISECTIONS):
        radius = (safe + unsafe.clamp_min(0)) / 2
        strongest = zeros.scatter_add(1, labels, rivals * (enters <= radius)).amax(1, keepdim=True)
        holds = (own * (leaves >= radius)).sum(1, keepdim=True) > strongest * (1 + 1e-9)
        safe, unsafe = radius.where(holds, safe), unsafe.where(holds, radius)
    return safe


def _purity_radius(neighbourhood: Neighbourhood, answer: Tensor) -> Tensor:
    request, options = neighbourhood.request, neighbourhood.options
    # Lifting the query's own exclusion can only bring a rival nearer, which is safe.
    others = replace(request, key_tags=request.targets.long(), query_tags=answer[:, 0])
    rival, closest = nearest(others, 1).distances, neighbourhood.distances[:, :1]
    reach = neighbourhood.gamma + neighbourhood.rho
    radius = (rival - reach) / _drifts(neighbourhood)[1]
    if options.gamma is None:
        return radius
    # A fixed gamma can lose all its rows. That raises, or hands the answer to the nearest row.
    kept = reach - closest
    return radius.minimum(
        kept.maximum((rival - closest) / 2) if options.on_empty == "nearest" else kept
    )
