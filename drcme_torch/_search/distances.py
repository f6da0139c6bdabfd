"""The named distances in plain torch."""

import torch
from torch import Tensor

from .._inputs.options import Options


def placed(vectors: Tensor, options: Options) -> Tensor:
    """Vectors as the search sees them: float64, and of length 1 for the cosine."""
    vectors = vectors.double()
    return unit_length(vectors) if options.distance == "cosine" else vectors


def unit_length(vectors: Tensor) -> Tensor:
    """Each vector at length 1; a zero vector stays zero."""
    size = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / size.where(size > 0, torch.inf)


def length(differences: Tensor, options: Options) -> Tensor:
    """The distances that these differences of placed vectors stand for."""
    return torch.linalg.vector_norm(differences, _order(options), dim=-1)


def pairwise(points: Tensor, keys: Tensor, options: Options) -> Tensor:
    """(Q, N) distances in the points' own precision, which is enough to train by."""
    if callable(options.distance):
        return options.distance(points, keys).to(points)
    if options.distance == "cosine":
        points, keys = unit_length(points), unit_length(keys)
    centre = points.detach().mean(0)  # The matrix product would lose a spread to a large offset.
    return torch.cdist(points - centre, keys - centre, p=_order(options))


def _order(options: Options) -> int:
    return 1 if options.distance == "manhattan" else 2
