"""How well a target fits the rows around a query: the scores behind sets, intervals and audits.

They come from a wider neighbourhood than the answer does, so that they also rank unlikely
targets. No score has a fitted part, which the conformal guarantee needs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from .._engine import classes, fused, regression
from .._engine.classes import Votes
from .._engine.fused.answer import Found, answer, posed
from .._engine.fused.plan import Plan, plan_of
from .._engine.neighbourhood import Neighbourhood
from .._engine.readouts import Measures, Nearest
from .._engine.rule import k_of
from .._inputs.options import SETTINGS, Number, Options
from .._inputs.request import Request, Support
from .._runtime.arrays import Array
from .._runtime.devices import lower_median
from .._search import Neighbours, nearest

# The wider neighbourhood: its k as a multiple of the default k, and its decay.
CLASS_WIDENING, REAL_WIDENING = (8, 6.0), (2, 2.0)
MOST_ROWS = 256
# A scale is (local + SCALE_FLOOR) to this power, in units of the bank's spread. A power of 1 would
# pass all the noise of the local spread on to the widths.
SCALE_POWER, SCALE_FLOOR = 0.6, 0.05
NOVELTY_ROWS = 2
# In place of the guess, which is largest beside a near copy, and so would excuse clear cases.
AUDIT_FLOOR = 0.01
KEPT_NEIGHBOURS = 2**25  # An audit keeps so many from its first search: 512 MB.
TOP_CLASSES = 16  # For fitting a temperature, the other classes share their probability evenly.


def typical_deviation(targets: Tensor) -> Tensor:
    """For each coordinate, the median of the non-zero distances from the median; 1 if none."""
    targets = targets.double()
    deviations = (targets - lower_median(targets)).abs().sort(0).values
    middle = ((deviations == 0).sum(0, keepdim=True) + len(targets)) // 2
    typical = deviations.gather(0, middle.clamp_max(len(targets) - 1))[0]
    return typical.where(typical > 0, 1)


def novelty_distance(distances: Tensor, usable: int | Tensor) -> Tensor:
    """(Q,): the mean distance to the nearest few rows."""
    few = distances[:, :NOVELTY_ROWS]
    found = torch.arange(few.shape[1], device=few.device).expand_as(few) < usable
    return (few * found).sum(1) / found.sum(1)


def _wide_k(options: Options, usable: int | Tensor) -> Number:
    k = (CLASS_WIDENING if options.num_classes else REAL_WIDENING)[0] * k_of(Options(), usable)
    if isinstance(usable, Tensor):
        return usable.clamp_max(MOST_ROWS).double().clamp_max(k)
    return min(float(k), MOST_ROWS, usable)


def _wide_options(options: Options, usable: int | Tensor) -> Options:
    decay = (CLASS_WIDENING if options.num_classes else REAL_WIDENING)[1]
    changes = {"k": _wide_k(options, usable), "rho": 0.0, "decay": decay}
    return options.changed(dict.fromkeys(SETTINGS) | changes)


def _wide(found: Neighbourhood) -> Neighbourhood:
    return found.under(_wide_options(found.options, found.usable))


def _wide_plan(options: Options, bank: Support) -> Plan | None:
    rows = bank.targets.shape[0]
    known = options.memo.get("wide")
    if known is None or known[0] != rows:
        known = options.memo["wide"] = rows, _wide_options(options, rows)
    return plan_of(known[1], rows, bank.key_dtype)


def _scaled(estimate: Array, targets: Array, weights: Array, spread: Array) -> tuple[Array, Array]:
    """Each (Q, m): the estimate, averaged over any levels, and how far targets stray from it."""
    centre, weights = estimate.reshape(len(estimate), -1, len(spread)).mean(1), weights[..., None]
    errors = abs(targets.reshape(*weights.shape[:2], -1) - centre[:, None])
    local = (weights * errors).sum(1) / weights.sum(1)
    return centre, spread * (local / spread + SCALE_FLOOR) ** SCALE_POWER


def _centre_and_scale(found: Neighbourhood, spread: Tensor) -> tuple[Tensor, Tensor]:
    estimate, wide = regression.estimate(found.under(found.options)), _wide(found)
    return _scaled(estimate, wide.targets, wide.membership[1], spread)


def _misfit(found: Neighbourhood, spread: Tensor, targets: Tensor) -> Tensor:
    centre, scale = _centre_and_scale(found, spread)
    return (targets.view_as(centre) - centre).abs() / scale


def _ranked(votes: Votes) -> Tensor:
    """(Q, min(C, TOP_CLASSES)): the largest probabilities."""
    count = min(TOP_CLASSES, votes.num_classes)
    spare = votes.rest.expand(-1, min(count, votes.num_classes - votes.classes.shape[1]))
    return torch.cat([votes.probabilities, spare], 1).topk(count).values


class _Evidence(Measures):
    def rows_wanted(self, request: Request) -> int:
        wide_k = torch.as_tensor(_wide_k(request.options, request.usable))
        return max(super().rows_wanted(request), int(wide_k.max()) + 1)


@dataclass
class Judged(_Evidence):
    """For queries with known targets: the novelty distance, and the (Q, m) misfit of the target.

    For classes also the answer's probability of the target, and its largest probabilities.
    """

    targets: Tensor
    spread: Tensor

    def __call__(self, found: Neighbourhood) -> Sequence[Tensor]:
        targets = self.targets[found.request.position]
        distance = novelty_distance(found.distances, found.usable)
        if found.options.num_classes is None:
            return distance, _misfit(found, self.spread, targets)
        votes = classes.votes(found.under(found.options))
        misfit = -classes.votes(_wide(found)).of(targets)[:, None]
        return distance, misfit, votes.of(targets), _ranked(votes)


@dataclass
class Suspicion(_Evidence):
    """(Q,): how likely each query's known target is to be wrong. It is at least about 0.

    It may be read again for the same queries and rows under other weights, with less searching.
    """

    targets: Tensor
    spread: Tensor
    _found: dict[tuple[int, int], tuple[Tensor, Neighbours]] = field(default_factory=dict)
    _room: int = KEPT_NEIGHBOURS

    def search(self, request: Request, wanted: int) -> Neighbours:
        key = wanted, int(request.position[0])
        if key in self._found and torch.equal(self._found[key][0], request.position):
            return self._found[key][1]
        found = nearest(request, wanted)
        self._room -= found.indices.numel()
        if self._room >= 0:
            self._found[key] = request.position, found
        return found

    def __call__(self, found: Neighbourhood) -> Sequence[Tensor]:
        targets = self.targets[found.request.position]
        if found.options.num_classes is None:
            return [_misfit(found, self.spread, targets).amax(1)]
        votes = classes.votes(_wide(found))
        support = votes.of(targets) - votes.rest[:, 0] + AUDIT_FLOOR / votes.num_classes
        return [(votes.probabilities.amax(1) / support).log()]


@dataclass
class Scales(_Evidence):
    """(..., 2, m): the centre of each query's interval, and the scale of its half-width."""

    spread: Tensor

    def __call__(self, found: Neighbourhood) -> Sequence[Tensor]:
        return [torch.stack(_centre_and_scale(found, self.spread), 1)]

    def usual(
        self, queries: Tensor, bank: Support, options: Options, general: fused.General
    ) -> Tensor | None:
        plan = plan_of(options, bank.targets.shape[0], bank.key_dtype)
        if plan is None or (wide := _wide_plan(options, bank)) is None:
            return None

        def scales(found: Found, some: Tensor) -> fused.Results:
            estimate, verdicts, _ = answer(plan, found, torch.float64)
            targets, (_, _, weights) = posed(wide, found, others := np.empty_like(verdicts))
            both = _scaled(estimate.numpy(), targets, weights, self.spread.numpy())
            return torch.from_numpy(np.stack(both, 1)), np.maximum(verdicts, others)

        size = max(plan.wanted, wide.wanted), fused.VECTOR_COPIES * len(self.spread)
        return fused.read(queries, bank, options, general, scales, *size)

    def shapes(self, request: Request) -> Sequence[tuple[int, ...]]:
        return [(2, len(self.spread))]

    def result(self, columns: Sequence[Tensor], support: Support, request: Request) -> Tensor:
        return columns[0]


@dataclass
class Plausible(_Evidence):
    """(..., C): the classes whose misfit is within the limit."""

    limit: float

    def __call__(self, found: Neighbourhood) -> Sequence[Tensor]:
        votes = classes.votes(_wide(found))
        inside, rest = ((-p <= self.limit).byte() for p in (votes.probabilities, votes.rest))
        return [rest.repeat(1, votes.num_classes).scatter_reduce_(1, votes.classes, inside, "amax")]

    def usual(
        self, queries: Tensor, bank: Support, options: Options, general: fused.General
    ) -> Tensor | None:
        if (wide := _wide_plan(options, bank)) is None:
            return None
        least = math.log(-self.limit) if self.limit < 0 else -math.inf

        def inside(found: Found, some: Tensor) -> fused.Results:
            logs, verdicts, _ = answer(wide, found, torch.float64)
            return torch.from_numpy(logs.numpy() >= least), verdicts

        numbers = 1 + (options.num_classes or 0) / wide.wanted
        return fused.read(queries, bank, options, general, inside, wide.wanted, numbers)

    def shapes(self, request: Request) -> Sequence[tuple[int, ...]]:
        return [(request.options.num_classes or 0,)]

    def result(self, columns: Sequence[Tensor], support: Support, request: Request) -> Tensor:
        return columns[0].bool()


class Remoteness(Nearest):
    """(...): the mean distance to the nearest rows."""

    def usual(
        self, queries: Tensor, bank: Support, options: Options, general: fused.General
    ) -> Tensor | None:
        def mean(found: Found, some: Tensor) -> fused.Results:
            return torch.from_numpy(found.distances.mean(1)), np.zeros(len(found.distances))

        wanted = min(self.count, bank.targets.shape[0])
        return fused.read(queries, bank, options, general, mean, wanted, 1)

    def result(self, columns: Sequence[Tensor], support: Support, request: Request) -> Tensor:
        return columns[0].mean(-1)
