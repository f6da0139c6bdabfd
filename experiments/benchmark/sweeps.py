"""Times over sizes and features: each yields a header, then rows."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from drcme_torch import DRCMELayer, drcme
from drcme_torch.sklearn import DRCMEClassifier, DRCMERegressor

from . import peers
from .goals import Row, memory_growth
from .timing import Call, as_call, side_by_side
from .workloads import embeddings, filled, targets_for

FEATURES: dict[str, dict[str, Any]] = {
    "scalar": {},
    "classes": {"num_classes": 10},
    "three quantiles": {"quantile": [0.1, 0.5, 0.9]},
    "Huber `loss_fn`": {"loss_fn": partial(F.huber_loss, reduction="none")},
    "ten outputs, 2-norm": {"out_features": 10},
    "ten outputs, ∞-norm": {"out_features": 10, "norm": math.inf},
    "cosine": {"distance": "cosine"},
    "Manhattan": {"distance": "manhattan"},
    "callable (`torch.cdist`)": {"distance": torch.cdist},
    "SOCP, scalar": {"backend": "socp"},
}
CLASSES = {"num_classes": 10}
# The layer's options, and any method to call after `calibrate`.
OPTIONS: dict[str, tuple[dict[str, Any], str | None]] = {
    "`k=10`, classes": (CLASSES | {"k": 10}, None),
    "`k=10`, scalar": ({"k": 10}, None),
    "`k=10`, classes, with backward": (CLASSES | {"k": 10}, None),
    "`gamma=12, rho=0.1`": ({"gamma": 12, "rho": 0.1}, None),
    "`balanced`": (CLASSES | {"balanced": True}, None),
    "`bounds`": ({"bounds": (-9, 9)}, None),
    "three quantiles": (FEATURES["three quantiles"], None),
    "two outputs": ({"out_features": 2}, None),
    "ten outputs": ({"out_features": 10}, None),
    "ten outputs, with backward": ({"out_features": 10}, None),
    "a learnt ρ": ({"learn": ["rho"]}, None),
    "a learnt ρ, with backward": ({"learn": ["rho"]}, None),
    "calibrated classes": (CLASSES, "__call__"),
    "`predict_set`": (CLASSES, "predict_set"),
    "`predict_interval`": ({}, "predict_interval"),
    "`novelty`": ({}, "novelty"),
    "`solve`, classes": (CLASSES, "solve"),
    "`solve`, scalar": ({}, "solve"),
    "`solve`, scalar, with a gradient that is not used": ({}, "solve"),
    "`solve`, ten outputs": ({"out_features": 10}, "solve"),
    "`certified_radius`": (CLASSES, "certified_radius"),
}
BATCHES = (1, 32, 256, 4096)
quickly = partial(side_by_side, seconds=0.02, rounds=3)


def sizes() -> Iterator[Row]:
    """The default layer's milliseconds, and its speed against `cdist` + `topk`."""
    yield "bank", "pass", *(f"batch {batch:,}" for batch in BATCHES)
    shapes = [("noise", rows, 64) for rows in (100, 1000, 10_000, 100_000, 1_000_000)]
    shapes += [("noise", 30_000, 16), ("noise", 30_000, 768), ("trained", 30_000, 64)]
    for kind, rows, width in shapes:
        points = embeddings(kind, rows + max(BATCHES), width)
        keys, queries, targets = points[:rows], points[rows:], targets_for(rows)
        head, peer = filled(keys, targets), peers.softmax_head(keys, targets)
        for backward in (False, True):
            cells = []
            for batch in BATCHES:
                # The peer holds every distance at once, several times over.
                heads = (head, peer) if batch * rows <= 2**27 else (head,)
                own, *other = quickly(*(as_call(h, queries[:batch], backward) for h in heads))
                cells.append(f"{own:.2f}" + "".join(f" ({t / own:.1f}×)" for t in other))
            yield f"{rows:,} × {width}, {kind}", "backward" if backward else "forward", *cells


def features(device: str = "cpu") -> Iterator[Row]:
    """Milliseconds of each feature, for 256 queries on 20,000 × 64."""
    yield "feature", "layer", "layer, backward", "`drcme`", "`drcme`, backward", "`solve`"
    keys, queries = embeddings("clusters", 20_256, 64).to(device).split(20_000)
    for name, given in FEATURES.items():
        targets = targets_for(len(keys), given.get("out_features"), given.get("num_classes"))
        targets = targets.to(device)
        head = filled(keys, targets, **given)
        shared = {key: value for key, value in given.items() if key != "out_features"}
        function = partial(drcme, keys=keys, targets=targets, **shared)
        heads: list[peers.Head] = [head, function]
        calls = [as_call(h, queries, backward) for h in heads for backward in (False, True)]
        yield name, *(f"{time:.1f}" for time in quickly(*calls, partial(head.solve, queries)))


def options(device: str = "cpu") -> Iterator[Row]:
    """Milliseconds with each option on a small bank, and the speed against `topk`."""
    batches = BATCHES[:3]
    yield "on 3,000 rows", *(f"{batch} at once" for batch in batches)
    keys, queries = embeddings("clusters", 3256, 48).to(device).split(3000)
    for name, (given, method) in OPTIONS.items():
        classes, is_trained = given.get("num_classes"), name.endswith("backward")
        targets = targets_for(len(keys), given.get("out_features"), classes).to(device)
        head = filled(keys, targets, **given).train(is_trained)
        if method:
            head.calibrate()
        heads = getattr(head, method or "__call__"), peers.softmax_head(keys, targets, classes)
        cells = []
        for batch in batches:
            pair = (as_call(each, queries[:batch], is_trained) for each in heads)
            if name.endswith("not used"):
                pair = (partial(each, queries[:batch].clone().requires_grad_()) for each in heads)
            own, other = side_by_side(*pair, seconds=0.05)
            cells.append(f"{own:.2f} ({other / own:.2g}×)")
        yield name, *cells


def inputs(device: str = "cpu") -> Iterator[Row]:
    """Milliseconds with other kinds of input, and the speed against `topk` on the same."""
    sizes = [(1000, 1), (1000, 256), (30_000, 1), (30_000, 256)]
    yield "input", *(f"{batch} on {rows:,} rows" for rows, batch in sizes)
    columns = [_times_with_inputs(*size, device) for size in sizes]
    for name in columns[0]:
        times = (column[name] for column in columns)
        yield name, *(f"{own:.2f} ({other / own:.2g}×)" for own, other in times)


def _times_with_inputs(rows: int, batch: int, device: str) -> dict[str, list[float]]:
    keys, queries = embeddings("clusters", rows + batch, 96).to(device).split([rows, batch])
    targets, mask = targets_for(rows).to(device), torch.rand(batch, rows, device=device) < 0.7
    layer, peer = partial(filled, keys, targets), partial(peers.softmax_head, keys, targets)
    weighted, wide = DRCMELayer(96, device=device).eval(), (keys.double(), targets.double())
    weighted.bank.add(keys, targets, weights=torch.rand(rows, device=device) + 0.1)
    named, ids = DRCMELayer(96, device=device).eval(), torch.arange(rows, device=device)
    named.bank.add(keys, targets, ids=ids)
    cases: dict[str, tuple[peers.Head, peers.Head, torch.Tensor]] = {
        "`drcme`, with no bank": (partial(drcme, keys=keys, targets=targets), peer(), queries),
        "Manhattan": (layer(distance="manhattan"), peer(None, partial(torch.cdist, p=1)), queries),
        "float64": (
            filled(*wide, dtype=torch.float64),
            peers.softmax_head(*wide),
            queries.double(),
        ),
        "weights": (weighted, peer(), queries),
        "ids": (
            partial(named, ids=ids[:batch]),
            peer(None, lambda *pair: torch.cdist(*pair).where(ids != ids[:batch, None], math.inf)),
            queries,
        ),
        "a mask": (
            partial(layer(), mask=mask),
            peer(None, lambda *pair: torch.cdist(*pair).where(mask, math.inf)),
            queries,
        ),
        "a callable distance": (layer(distance=torch.cdist), peer(), queries),
        "precomputed distances": (
            partial(drcme, keys=None, targets=targets, distance="precomputed"),
            peer(None, lambda distances, _: distances),
            torch.cdist(queries, keys),
        ),
    }
    return {
        name: side_by_side(*(as_call(head, given, False) for head in heads), seconds=0.05)
        for name, (*heads, given) in cases.items()
    }


def tables(device: str = "cpu") -> Iterator[Row]:
    """Milliseconds on narrow and discrete keys, and the speed against `topk`."""
    kinds: dict[str, Callable[[int], torch.Tensor]] = {
        "8 real numbers": lambda rows: torch.randn(rows, 8),
        "6 ratings from 1 to 5": lambda rows: torch.randint(1, 6, (rows, 6)).float(),
        "20 bits": lambda rows: (torch.rand(rows, 20) < 0.3).float(),
        "200 sparse bits": lambda rows: (torch.rand(rows, 200) < 0.02).float(),
        "only 64 distinct keys": lambda rows: torch.randint(4, (rows, 3)).float(),
    }
    sizes = [(2000, 1), (2000, 256), (20_000, 1), (20_000, 256)]
    yield "keys", *(f"{batch} on {rows:,} rows" for rows, batch in sizes)
    for name, draw in kinds.items():
        cells = []
        for rows, batch in sizes:
            keys, labels = draw(rows).to(device), targets_for(rows, None, 5).to(device)
            heads = filled(keys, labels, num_classes=5), peers.softmax_head(keys, labels, 5)
            # One query may or may not meet a tie, so each call takes other ones.
            batches = draw(32 * batch).to(device).split(batch)
            with torch.no_grad():
                own, other = side_by_side(*(_over(head, batches) for head in heads), seconds=0.05)
            cells.append(f"{own / len(batches):.2f} ({other / own:.2g}×)")
        yield name, *cells


def _over(head: peers.Head, batches: Sequence[torch.Tensor]) -> Call:
    return lambda: [head(batch) for batch in batches]


def losses() -> Iterator[Row]:
    """Milliseconds of `head.loss` alone, with prototypes, its backward pass and their update."""
    kinds: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "classes": (CLASSES, {}),
        "with `label_smoothing`": (CLASSES, {"label_smoothing": 0.1}),
        "scalar": ({}, {}),
        "with `memory`": ({}, {"memory": True}),
        "ten outputs": ({"out_features": 10}, {}),
    }
    yield "batch", *kinds

    def step(rows: int, given: dict[str, Any], arguments: dict[str, Any]) -> Call:
        head = DRCMELayer(32, learn=["prototypes"], **given)
        optimiser = torch.optim.SGD(head.parameters(), 1e-3)

        def call() -> None:
            targets = targets_for(rows, head.out_features, given.get("num_classes"))
            optimiser.zero_grad()
            head.loss(torch.randn(rows, 32, requires_grad=True), targets, **arguments).backward()
            optimiser.step()

        return call

    for rows in (32, 128, 256):
        steps = (step(rows, *kind) for kind in kinds.values())
        yield str(rows), *(f"{time:.1f}" for time in side_by_side(*steps))


def growth() -> Iterator[Row]:
    """Time and memory as the bank grows tenfold, and the cost of adding its rows."""
    yield (
        "rows of width 64",
        "2,048 queries with backward, ms",
        "MB above the bank",
        "`add`, µs a row",
    )
    for rows in (10_000, 100_000, 1_000_000):
        megabytes, milliseconds = memory_growth(rows)

        def add_all(rows: int = rows) -> None:
            batch = torch.ones(250, 64), torch.ones(250)
            bank = filled(*batch).bank
            for _ in range(rows // 250 - 1):
                bank.add(*batch)

        per_row = 1e3 * quickly(add_all)[0] / rows
        yield f"{rows:,}", f"{milliseconds:.0f}", f"{megabytes:.0f}", f"{per_row:.2f}"


def calls(device: str = "cpu") -> Iterator[Row]:
    """Milliseconds of every other public call, with 256 queries where it takes any."""
    banks = [(rows, width, c) for rows, width in ((700, 24), (100_000, 200)) for c in (30, None)]
    yield "call", *(f"{r:,} × {w}, {'classes' if c else 'scalar'}" for r, w, c in banks)
    columns = [_times_of_calls(*bank, device) for bank in banks]
    for name in dict.fromkeys(name for column in columns for name in column):
        yield name, *(f"{column[name]:.1f}" if name in column else "" for column in columns)


def _times_of_calls(
    rows: int, width: int, num_classes: int | None, device: str
) -> dict[str, float]:
    keys, queries = embeddings("clusters", rows + 256, width).to(device).split(rows)
    targets = targets_for(rows, num_classes=num_classes).to(device)
    head, edited = (
        DRCMELayer(width, num_classes=num_classes, device=device).eval() for _ in range(2)
    )
    for layer in (head, edited):
        layer.bank.add(keys, targets, ids=range(rows))
    head.calibrate()
    state, ids = head.state_dict(), itertools.count()
    model = DRCMEClassifier() if num_classes else DRCMERegressor()
    timed: dict[str, Call] = {
        "`head(...)`": lambda: head(queries),
        "`solve`": lambda: head.solve(queries),
        "`risk`": lambda: head.risk(queries, targets[:256]),
        "`predict_set`, `predict_interval`": partial(
            head.predict_set if num_classes else head.predict_interval, queries
        ),
        "`novelty`": lambda: head.novelty(queries),
        "`tune`": lambda: DRCMELayer.from_state_dict(state, device=device).tune(progress=False),
        "`calibrate`": head.calibrate,
        "`audit`": head.audit,
        "`state_dict`": head.state_dict,
        "`from_state_dict`": lambda: DRCMELayer.from_state_dict(state, device=device),
        "`update` of a target": lambda: edited.bank.update(
            [0], targets=targets[next(ids) % 99, None]
        ),
        "`update` of a key": lambda: edited.bank.update([0], torch.randn(1, width, device=device)),
        "`remove` and `add` of a row": lambda: (
            edited.bank.remove([9]),
            edited.bank.add(keys[:1], targets[:1], [9]),
        ),
    }
    if device == "cpu":
        timed["scikit-learn `fit`"] = lambda: model.fit(keys.numpy(), targets.numpy())
        timed["scikit-learn `predict`"] = lambda: model.predict(queries.numpy())
    if num_classes:
        timed["`certified_radius`"] = lambda: head.certified_radius(queries)
    return {
        name: side_by_side(call, seconds=0.1, rounds=1, warm_up=1)[0]
        for name, call in timed.items()
    }
