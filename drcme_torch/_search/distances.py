"""The named distances in plain torch."""

import torch
from torch import Tensor

from .._inputs.checks import widened
from .._inputs.options import Options

ROUNDING = 1e-5  # A callable such as 1 - cos may give this much less than 0.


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


def called(points: Tensor, keys: Tensor, options: Options) -> Tensor:
    """(Q, N), by the callable distance."""
    assert callable(options.distance)
    if points.dtype is not keys.dtype:
        dtype = torch.promote_types(points.dtype, keys.dtype)
        points, keys = points.to(dtype), keys.to(dtype)
    result, shape = options.distance(points, keys), (points.shape[0], keys.shape[0])
    if result.shape != shape:
        raise ValueError(f"distance must return shape (Q, N) = {shape}, got {tuple(result.shape)}")
    return widened(result)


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
