"""The paper's five estimators, each tuned by leave-one-out squared error."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from drcme_torch import DRCMELayer, drcme

Setting = dict[str, float]
NAMES = ("k-NN", "N-W", "N-E", "BertEtAl", "DRCME")


class Method(Protocol):
    def tune(self, keys: Tensor, targets: Tensor, scored: Tensor) -> Setting:
        """The setting with the least leave-one-out squared error on the `scored` rows."""

    def predict(self, queries: Tensor, keys: Tensor, targets: Tensor, setting: Setting) -> Tensor:
        """The estimate of each query."""


def _without_own_row(keys: Tensor, scored: Tensor) -> Tensor:
    return torch.cdist(keys, keys).fill_diagonal_(math.inf)[scored]


@dataclass
class Robust:
    """DRCME over a grid of the layer's options. With rho = 0 it is k-NN."""

    grid: dict[str, Any]

    def tune(self, keys: Tensor, targets: Tensor, scored: Tensor) -> Setting:
        head = DRCMELayer(keys.shape[1], theta=1.0)
        head.bank.add(keys, targets)
        return head.tune(**self.grid, rows=scored, progress=False).best

    def predict(self, queries: Tensor, keys: Tensor, targets: Tensor, setting: Any) -> Tensor:
        return drcme(queries, keys, targets, **setting)


@dataclass
class RobustKNearest:
    """BertEtAl: the k nearest rows all stay, and each target may move by rho."""

    ranks: Sequence[int]
    radii: Sequence[float]

    def tune(self, keys: Tensor, targets: Tensor, scored: Tensor) -> Setting:
        distances, radii = _without_own_row(keys, scored), keys.new_tensor(self.radii)
        estimates = torch.stack([self._estimates(distances, targets, k, radii) for k in self.ranks])
        best = int((estimates - targets[scored]).square().mean(2).argmin())
        return {"k": self.ranks[best // len(radii)], "rho": self.radii[best % len(radii)]}

    def predict(self, queries: Tensor, keys: Tensor, targets: Tensor, setting: Setting) -> Tensor:
        distances, radius = torch.cdist(queries, keys), keys.new_tensor([setting["rho"]])
        return self._estimates(distances, targets, int(setting["k"]), radius)[0]

    @staticmethod
    def _estimates(distances: Tensor, targets: Tensor, k: int, radii: Tensor) -> Tensor:
        """(radii, queries). Placed on their query, well within gamma, all k rows are mandatory."""
        near = targets[distances.topk(k, largest=False).indices][None]
        origin, rho = (
            near.new_zeros(len(radii), near.shape[1], 1),
            radii[:, None].expand(-1, near.shape[1]),
        )
        return drcme(origin, torch.zeros_like(near)[..., None], near, gamma=rho + 1, rho=rho)


@dataclass
class Kernel:
    """A weighted mean of all targets, with weights `kernel(d^2 / h^2)`."""

    kernel: Callable[[Tensor], Tensor]
    bandwidths: Sequence[float]

    def tune(self, keys: Tensor, targets: Tensor, scored: Tensor) -> Setting:
        squares = _without_own_row(keys, scored).square()
        errors = [self._means(squares, targets, h) - targets[scored] for h in self.bandwidths]
        return {"h": self.bandwidths[int(torch.stack(errors).square().mean(1).argmin())]}

    def predict(self, queries: Tensor, keys: Tensor, targets: Tensor, setting: Setting) -> Tensor:
        return self._means(torch.cdist(queries, keys).square(), targets, setting["h"])

    def _means(self, squares: Tensor, targets: Tensor, bandwidth: float) -> Tensor:
        weights = self.kernel(squares / bandwidth**2)
        weights = weights.where(weights.any(1, keepdim=True), squares.isfinite())
        return weights @ targets / weights.sum(1)


def gaussian(squares: Tensor) -> Tensor:
    # Relative to the nearest row, so that a narrow kernel does not underflow to no weight at all.
    return ((squares.amin(1, keepdim=True) - squares) / 2).clamp_min(
        -300
    ).exp() * squares.isfinite()


def epanechnikov(squares: Tensor) -> Tensor:
    return (1 - squares).relu()


def all_methods(
    ranks: Sequence[int], bandwidths: Sequence[float], radii: Sequence[float], grid: dict[str, Any]
) -> dict[str, Method]:
    methods: list[Method] = [
        Robust({"k": ranks, "rho": [0.0]}),
        Kernel(gaussian, bandwidths),
        Kernel(epanechnikov, bandwidths),
        RobustKNearest(ranks, radii),
        Robust(grid),
    ]
    return dict(zip(NAMES, methods, strict=True))


def log_spaced(first: float, last: float, count: int) -> list[float]:
    return torch.logspace(math.log10(first), math.log10(last), count, dtype=torch.float64).tolist()
