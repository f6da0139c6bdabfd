"""What a call asks of each query's neighbourhood."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._inputs import checks
from .._inputs.options import SETTINGS, Options
from .._inputs.request import Request, Support
from .._search import Neighbours, nearest
from . import certificate, classes, fused, regression
from .neighbourhood import Neighbourhood
from .solution import Solution, with_row_names
from .widening import first_guess


class Readout(ABC):
    """Columns of results, a row a query."""

    needs_rival = False  # Whether it looks for the nearest row of another class, however far.

    @abstractmethod
    def __call__(self, neighbourhood: Neighbourhood) -> Sequence[Tensor]:
        """The columns of some of the queries."""

    def usual(
        self, queries: Tensor, support: Support, options: Options, general: fused.General
    ) -> Any:
        """The whole result, or None unless the fused kernels can find it."""
        return None

    def shapes(self, request: Request) -> Sequence[tuple[int, ...]]:
        """The shape of one query's entry in each column."""
        return [()]

    def prepared(self, request: Request) -> Request:
        """The request, with whatever this read-out checks or adds."""
        return request

    def rows_wanted(self, request: Request) -> int:
        """How many rows to search for first."""
        return first_guess(request)

    def search(self, request: Request, wanted: int) -> Neighbours:
        return nearest(request, wanted)

    def dtype(self, request: Request) -> torch.dtype:
        return request.dtype

    def result(self, columns: Sequence[Tensor], support: Support, request: Request) -> Any:
        """What the call returns."""
        return columns[0]


def _kind(neighbourhood: Neighbourhood) -> Any:
    return regression if neighbourhood.options.num_classes is None else classes


class Estimate(Readout):
    def __call__(self, neighbourhood: Neighbourhood) -> Sequence[Tensor]:
        return [_kind(neighbourhood).estimate(neighbourhood)]

    def usual(
        self, queries: Tensor, support: Support, options: Options, general: fused.General
    ) -> Tensor | None:
        return fused.estimate(queries, support, options, general)

    def shapes(self, request: Request) -> Sequence[tuple[int, ...]]:
        return [request.options.estimate_shape(request.target_shape)]


class Solve(Readout):
    def __call__(self, neighbourhood: Neighbourhood) -> Sequence[Tensor]:
        return _kind(neighbourhood).solution(neighbourhood)[:-1]

    def usual(
        self, queries: Tensor, support: Support, options: Options, general: fused.General
    ) -> Solution | None:
        return fused.solve(queries, support, options, general)

    def shapes(self, request: Request) -> Sequence[tuple[int, ...]]:
        options, target = request.options, tuple(request.target_shape)
        estimate, levels = options.estimate_shape(target), options.level_shape
        atoms, bounds = (*levels, 0), estimate[len(levels) :]
        return [estimate, levels, (), (), atoms, atoms, atoms + target, bounds, bounds, atoms]

    def result(self, columns: Sequence[Tensor], support: Support, request: Request) -> Solution:
        solution = Solution(*columns)
        targets = solution.worst_targets
        targets = targets.long() if request.options.num_classes else targets
        solution = solution._replace(indices=solution.indices.long(), worst_targets=targets)
        return with_row_names(solution, support)


@dataclass
class Risk(Readout):
    beta: Tensor

    def __call__(self, neighbourhood: Neighbourhood) -> Sequence[Tensor]:
        return [_kind(neighbourhood).risk(neighbourhood, neighbourhood.request.beta)]

    def shapes(self, request: Request) -> Sequence[tuple[int, ...]]:
        return [request.options.level_shape]

    def prepared(self, request: Request) -> Request:
        beta, own = self.beta, (*request.options.level_shape, *request.target_shape)
        checks.check_tensor("beta", beta, request.points.device)
        if beta.shape != (shape := (*request.shape, *own)):
            raise ValueError(f"beta must have shape {shape}, one a query, got {tuple(beta.shape)}")
        checks.check_targets(beta, request.options.num_classes, None, "beta")
        dtype = torch.promote_types(request.dtype, beta.dtype)
        return replace(request, beta=beta.reshape((len(request), *own)), dtype=dtype)


class CertifiedRadius(Readout):
    needs_rival = True

    def __call__(self, neighbourhood: Neighbourhood) -> Sequence[Tensor]:
        return [certificate.radius_of(neighbourhood)]

    def usual(
        self, queries: Tensor, support: Support, options: Options, general: fused.General
    ) -> Tensor | None:
        return certificate.usual(queries, support, options, general)

    def prepared(self, request: Request) -> Request:
        if request.options.num_classes is None:
            raise ValueError(
                "certified_radius needs num_classes: for regression, see lower and upper"
            )
        return request

    def rows_wanted(self, request: Request) -> int:
        return certificate.MORE_ROWS * first_guess(request)


class Measures(Readout):
    """Several columns, all in float64."""

    def dtype(self, request: Request) -> torch.dtype:
        return torch.float64

    def result(self, columns: Sequence[Tensor], support: Support, request: Request) -> Any:
        return columns


@dataclass
class Nearest(Measures):
    """(Q, count): the distances and positions of the nearest rows, whatever the options' reach."""

    count: int

    def __call__(self, found: Neighbourhood) -> Sequence[Tensor]:
        return found.distances[:, : self.count], found.found.indices[:, : self.count]

    def prepared(self, request: Request) -> Request:
        self.count = min(
            self.count, int(torch.as_tensor(request.usable).min()) if len(request) else 1
        )
        changes = dict.fromkeys(SETTINGS) | {"k": self.count, "rho": 0.0, "decay": 1.0}
        return replace(request, options=request.options.changed(changes))

    def rows_wanted(self, request: Request) -> int:
        return self.count + 1

    def shapes(self, request: Request) -> Sequence[tuple[int, ...]]:
        return [(self.count,)] * 2
