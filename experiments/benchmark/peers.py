"""What a user could write instead of the layer."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import cvxpy as cp
import torch
import torch.nn.functional as F
from cvxpylayers.torch import CvxpyLayer
from numpy import ndarray
from torch import Tensor

Head = Callable[[Tensor], Tensor]
PANORAMA = "PCA{width},FlatL2Panorama8"
# Faiss brings an old OpenBLAS, which takes a new processor for one from 2004 unless it is told.
BLAS_CORES = {"AVX512": "SkylakeX", "AVX2": "Haswell"}


def softmax_head(
    keys: Tensor,
    targets: Tensor,
    num_classes: int | None = None,
    distance: Callable[[Tensor, Tensor], Tensor] = torch.cdist,
) -> Head:
    """`cdist` and `topk`, with softmax weights on the N^(1/3) nearest rows."""
    k = round(len(keys) ** (1 / 3))
    values = targets if num_classes is None else F.one_hot(targets, num_classes).float()
    values = values.view(len(keys), -1)

    def head(queries: Tensor) -> Tensor:
        distances, rows = distance(queries, keys).topk(k, largest=False)
        return ((-distances).softmax(1)[..., None] * values[rows]).sum(1)

    return head


def cone_head(keys: Tensor, targets: Tensor, k: int, rho_ratio: float, rows: int) -> Head:
    """Proposition 2.5 in one batched cvxpylayers call, built once, at Moreau's own tolerances.

    It looks at no more than the `rows` nearest, which can only make it faster.
    """
    values = targets.view(len(keys), -1).double()
    beta, level = cp.Variable(values.shape[1]), cp.Variable()
    reach, excess, over = cp.Variable(rows), cp.Variable(rows), cp.Variable(rows, nonneg=True)
    near, radii, mandatory, optional = parameters = [
        cp.Parameter(shape) for shape in ((rows, values.shape[1]), rows, rows, rows)
    ]
    offsets = near - beta[None, :]
    lengths = cp.abs(offsets[:, 0]) if targets.ndim == 1 else cp.norm(offsets, axis=1)
    constraints = [
        lengths + radii <= reach,
        cp.square(reach) <= level + excess,
        excess <= over,
        mandatory @ excess + optional @ over <= 0,
    ]
    layer = CvxpyLayer(cp.Problem(cp.Minimize(level), constraints), parameters, [beta], "MOREAU")

    def head(queries: Tensor) -> Tensor:
        distances, found = torch.cdist(queries, keys).double().topk(rows, largest=False)
        gamma = distances[:, k - 1 : k]
        rho = rho_ratio * gamma
        lo, hi = (distances + rho <= gamma).double(), (distances <= gamma + rho).double()
        return layer(values[found], (rho - (distances - gamma).relu()).relu(), lo, hi - lo)[0]

    return head


def faiss_search(keys: Tensor, name: str) -> Callable[[ndarray], Any]:
    """The search alone of an exact faiss index, for the N^(1/3) nearest rows."""
    core = BLAS_CORES.get(torch.backends.cpu.get_cpu_capability())
    with mock.patch.dict(os.environ, {"OPENBLAS_CORETYPE": core} if core else {}):
        import faiss

    index = faiss.index_factory(keys.shape[1], name.format(width=keys.shape[1]))
    index.train(keys.numpy())
    index.add(keys.numpy())
    return partial(index.search, k=round(len(keys) ** (1 / 3)))
