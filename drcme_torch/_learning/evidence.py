"""How well a target fits the rows around a query: the scores behind sets, intervals and audits.

They come from a wider neighbourhood than the answer does, so that they also rank unlikely
targets. No score has a fitted part, which the conformal guarantee needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._engine import classes, regression
from .._engine.classes import Votes
from .._engine.neighbourhood import Neighbourhood
from .._engine.readouts import Measures
from .._engine.rule import k_of
from .._inputs.options import SETTINGS, Number, Options
from .._inputs.request import Request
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


def _wide_k(request: Request) -> Number:
    factor = (CLASS_WIDENING if request.options.num_classes else REAL_WIDENING)[0]
    k, usable = factor * k_of(Options(), request.usable), request.usable
    if isinstance(usable, Tensor):
        return usable.clamp_max(MOST_ROWS).double().clamp_max(k)
    return min(float(k), MOST_ROWS, usable)


def _wide(found: Neighbourhood) -> Neighbourhood:
    decay = (CLASS_WIDENING if found.options.num_classes else REAL_WIDENING)[1]
    changes = dict.fromkeys(SETTINGS) | {"k": _wide_k(found.request), "rho": 0.0, "decay": decay}
    return found.under(found.options.changed(changes))


def _centre_and_scale(found: Neighbourhood, spread: Tensor) -> tuple[Tensor, Tensor]:
    """Each (Q, m): the estimate, averaged over any levels, and how far targets stray from it."""
    estimate = regression.estimate(found.under(found.options))
    centre = estimate.view(len(estimate), -1, spread.numel()).mean(1)
    wide = _wide(found)
    weights = wide.membership[1][..., None]
    errors = (wide.targets.view(*weights.shape[:2], -1) - centre[:, None]).abs()
    local = (weights * errors).sum(1) / weights.sum(1)
    return centre, spread * (local / spread + SCALE_FLOOR) ** SCALE_POWER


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
        return max(super().rows_wanted(request), int(torch.as_tensor(_wide_k(request)).max()) + 1)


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
    """The centre of each query's interval, and the scale of its half-width."""

    spread: Tensor

    def __call__(self, found: Neighbourhood) -> Sequence[Tensor]:
        return _centre_and_scale(found, self.spread)

    def shapes(self, request: Request) -> Sequence[tuple[int, ...]]:
        return [(self.spread.numel(),)] * 2


@dataclass
class Plausible(_Evidence):
    """(Q, C): the classes whose misfit is within the limit."""

    limit: float

    def __call__(self, found: Neighbourhood) -> Sequence[Tensor]:
        votes = classes.votes(_wide(found))
        inside, rest = ((-p <= self.limit).byte() for p in (votes.probabilities, votes.rest))
        return [rest.repeat(1, votes.num_classes).scatter_reduce_(1, votes.classes, inside, "amax")]

    def shapes(self, request: Request) -> Sequence[tuple[int, ...]]:
        return [(request.options.num_classes or 0,)]
