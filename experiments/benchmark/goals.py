"""Each speed goal, measured: rows of (what, ours, peer, result, target, met)."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from drcme_torch import drcme, solve
from drcme_torch.sklearn import DRCMEClassifier, DRCMERegressor

from ..datasets import INTENTS, load_banking77
from ..digits import Encoder
from . import peers
from .timing import Call, as_call, in_new_process, in_rounds, in_turn, side_by_side
from .workloads import ROUTES, embeddings, episodes, filled, targets_for, training_steps

HEADER = ("whole call", "ours, ms", "peer, ms", "result", "target", "met")
KINDS = ("classes", "scalar")
Row = tuple[str, ...]


def ratio(what: str, ours: Call, peer: Call, target: float, rounds: int = 5) -> Row:
    own, other = side_by_side(ours, peer, rounds=rounds)
    return compared(what, own, other, target)


def compared(what: str, own: float, other: float, target: float) -> Row:
    met = "yes" if other / own >= target else "**no**"
    return what, f"{own:.3g}", f"{other:.3g}", f"{other / own:.3g}×", f"{target:.3g}×", met


def against_cvxpylayers() -> Iterator[Row]:
    keys, k, rho_ratio = torch.randn(1000, 16), 23, 0.03
    one_hot = F.one_hot(torch.randint(10, (1000,))).float()
    for name, targets, goals in (
        ("scalar", torch.randn(1000), (100, 400)),
        ("ten dense outputs", torch.randn(1000, 10), (25, 100)),
        ("ten one-hot outputs", one_hot, (25, 100)),
    ):
        ours = partial(drcme, keys=keys, targets=targets, k=k, rho_ratio=rho_ratio)
        for count, goal in zip((128, 1024), goals, strict=True):
            queries = torch.randn(count, 16)
            reach = solve(queries, keys, targets, k=k, rho_ratio=rho_ratio).gamma * (1 + rho_ratio)
            rows = (torch.cdist(queries, keys) <= reach[:, None]).sum() / count
            yield ratio(
                f"{name}, backward, cvxpylayers; {count:,} queries, {rows:.0f} rows in reach",
                as_call(ours, queries, True),
                as_call(peers.cone_head(keys, targets, k, rho_ratio, 32), queries, True),
                goal,
                rounds=3,
            )


def against_cdist() -> Iterator[Row]:
    for rows, goal in ((1000, 1), (3000, 1), (10_000, 1), (60_000, 3)):
        for num_classes, training in ((None, False), (10, False), (None, True), (10, True)):
            keys, queries = torch.randn(rows + 256, 64).split(rows)
            targets = targets_for(rows, num_classes=num_classes)
            head = filled(keys, targets, num_classes=num_classes).train(training)
            kind = f"{KINDS[num_classes is None]}, {'train' if training else 'eval'}()"
            yield ratio(
                f"{kind}, backward, cdist + topk; 256 queries, {rows:,} × 64",
                as_call(head, queries, True),
                as_call(peers.softmax_head(keys, targets, num_classes), queries, True),
                goal,
            )


def on_a_small_bank() -> Iterator[Row]:
    keys, queries = torch.randn(1256, 64).split(1000)
    for num_classes in (10, None):
        targets = targets_for(len(keys), num_classes=num_classes)
        heads = (
            filled(keys, targets, num_classes=num_classes),
            peers.softmax_head(keys, targets, num_classes),
        )
        for backward in (False, True):
            for count, goal in ((1, 1), (32, 1.5), (256, 2)):
                kind = f"{KINDS[num_classes is None]}, {'backward' if backward else 'forward'}"
                ours, peer = (as_call(head, queries[:count], backward) for head in heads)
                yield ratio(f"{kind}, cdist + topk; {count} on 1,000 × 64", ours, peer, goal)


def on_real_embeddings(folder: Path) -> Iterator[Row]:
    """Each timed call takes other queries, since a peer that prunes is faster on some."""
    train, test, _ = load_banking77(folder)
    queries = test.inputs[torch.randperm(len(test.inputs))[:2048]]
    copies = train.inputs.repeat(10, 1) + 0.01 * torch.randn(10 * len(train.inputs), 384)
    for keys in (train.inputs, copies):
        labels = train.targets.repeat(len(keys) // len(train.inputs))
        heads = filled(keys, labels, num_classes=INTENTS), filled(keys, targets_for(len(keys)))
        for head in heads:
            head(queries)  # Both sides are timed with their index built.
        searches = [peers.faiss_search(keys, name) for name in ("Flat", peers.PANORAMA)]
        for count, goal in ((1, 1), (8, 2), (256, 4)):
            batches = queries.split(count)
            calls = [in_turn(head, batches) for head in heads]
            calls += [in_turn(search, [batch.numpy() for batch in batches]) for search in searches]
            *own, flat, panorama = side_by_side(*calls)
            peer = "faiss flat" if flat < panorama else "Panorama"
            for kind, time in zip(KINDS, own, strict=True):
                what = f"{kind}, {peer} search alone; {count} on {len(keys):,} × 384"
                yield compared(what, time, min(flat, panorama), goal)


def on_episodes() -> Iterator[Row]:
    for num_classes in (5, None):
        together, loop = (episodes(num_classes, looped) for looped in (False, True))
        what = f"{KINDS[num_classes is None]}, 32 episodes of 75 queries on 100 × 512"
        yield ratio(f"{what}, backward, a loop over `drcme`", together, loop, 2)


def against_grid_search() -> Iterator[Row]:
    """`fit`, which tunes and calibrates, beside five folds of six values of k."""
    keys = embeddings("clusters", 20_000, 64).numpy()
    numbers = keys[:, 0] + torch.randn(20_000).numpy()
    for kind, ours, peer, targets in (
        ("classes", DRCMEClassifier(), KNeighborsClassifier(), np.digitize(numbers, [-2, 0, 2])),
        ("scalar", DRCMERegressor(), KNeighborsRegressor(), numbers),
    ):
        search = GridSearchCV(peer, {"n_neighbors": [1, 3, 5, 10, 20, 40]})
        own, other = (partial(model.fit, keys, targets) for model in (ours, search))
        yield ratio(f"{kind}, `fit`, `GridSearchCV`; 20,000 × 64", own, other, 5, rounds=3)


def against_faiss() -> Iterator[Row]:
    for kind, goal in (("noise", 0.85), ("clusters", 2), ("trained", 2)):
        keys, queries = embeddings(kind, 200_256, 64).split(200_000)
        head = filled(keys, targets_for(len(keys)))
        head(keys[:4096])  # Both sides are timed with their index built.
        yield ratio(
            f"inference, faiss search alone; 256 queries, 200,000 × 64, {kind}",
            as_call(head, queries, False),
            partial(peers.faiss_search(keys, "Flat"), queries.numpy()),
            goal,
            rounds=9,
        )


def against_linear() -> Iterator[Row]:
    encoders = ("`train_mnist`'s encoder", 16), ("one twice as wide", 32)
    for (name, width), num_classes in itertools.product(encoders, (10, None)):
        # The encoder is shared: where its weights lie moves a step by a few percent.
        steps = training_steps(Encoder(width), num_classes)
        linear, *times = np.array(in_rounds(steps, seconds=0.05, rounds=121))
        for route, goal, record in zip(ROUTES[1:], (0.05, 0.1, 0.1), times, strict=True):
            # Round by round, since the machine's speed drifts by more than this difference.
            extra, own, other = (np.median(t) for t in (record / linear - 1, record, linear))
            met = "yes" if extra <= goal else "**no**"
            what = f"{KINDS[num_classes is None]}, training step by {route}, linear head; {name}"
            yield what, f"{own:.3g}", f"{other:.3g}", f"{extra:+.1%}", f"{goal:+.0%}", met


def peak_growth(set_up: str, call: str) -> tuple[float, float]:
    """The rise in peak megabytes, and the milliseconds, of `call` on all of `queries` (Linux)."""
    megabytes, milliseconds = in_new_process(f"""
        import re, time, torch
        from drcme_torch import DRCMELayer, drcme
        def resident(field):
            return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
        {set_up}
        everything, queries = queries, queries[:2]
        {call}
        queries = everything
        open("/proc/self/clear_refs", "w").write("5")  # Resets the peak.
        before, start = resident("VmRSS"), time.perf_counter()
        {call}
        print((resident("VmHWM") - before) / 1024, 1e3 * (time.perf_counter() - start))
    """)
    return megabytes, milliseconds


def memory_growth(rows: int, training: bool = False) -> tuple[float, float]:
    """For 2,048 queries with backward, above the bank and its index."""
    return peak_growth(
        f"head = DRCMELayer(64).train({training}); "
        "queries = torch.randn(2048, 64).requires_grad_(); "
        f"head.bank.add(torch.randn({rows}, 64), torch.randn({rows}))",
        "head(queries).sum().backward()",
    )


def memory() -> Iterator[Row]:
    wide = (
        "head = DRCMELayer(64, num_classes=100_000).eval(); queries = torch.randn(1024, 64); "
        "head.bank.add(torch.randn(200_000, 64), torch.arange(200_000) // 2)"
    )
    output = 1024 * 100_000 * 4 / 2**20
    episode = (
        "queries, keys = (torch.randn(32, *s, 512).requires_grad_() for s in ([75], [1, 100]))"
    )
    on_its_own = (
        "n = len(queries); drcme(queries, keys[:n], torch.randn(n, 1, 100)).sum().backward()"
    )
    batch = "queries, y = torch.randn(16_384, 64).requires_grad_(), torch.arange(16_384) % 10"
    loss = "DRCMELayer(64, num_classes={}).loss(queries, y[: len(queries)]).backward()"
    for what, (megabytes, milliseconds), goal in (
        ("eval(), backward; 2,048 queries, 1,000,000 × 64", memory_growth(1_000_000), 600),
        ("train(), backward; 2,048 queries, 1,000,000 × 64", memory_growth(1_000_000, True), 600),
        ("32 episodes of 75 queries on 100 × 512, backward", peak_growth(episode, on_its_own), 200),
        ("`head.loss` on 16,384 rows, classes", peak_growth(batch, loss.format(10)), 1024),
        ("`head.loss` on 16,384 rows, scalar", peak_growth(batch, loss.format(None)), 1024),
        ("1,024 queries, 100,000 classes", peak_growth(wide, "head(queries)"), 2 * output),
        (
            "the same by `solve`, with three such outputs",
            peak_growth(wide, "head.solve(queries)"),
            6 * output,
        ),
    ):
        met = "yes" if megabytes <= goal else "**no**"
        yield what, f"{milliseconds:.0f}", "", f"{megabytes:.0f} MB", f"{goal:.0f} MB", met


def start_up() -> Iterator[Row]:
    script = """
        import time, torch
        marks = [time.perf_counter()]
        from drcme_torch import drcme
        marks.append(time.perf_counter())
        for shape in ((), (3,)):
            queries = torch.randn(9, 4, requires_grad=True)
            drcme(queries, torch.randn(50, 4), torch.randn(50, *shape)).sum().backward()
            marks.append(time.perf_counter())
        print(*torch.tensor(marks, dtype=torch.float64).diff().tolist())
    """
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        cold, warm = in_new_process(script), in_new_process(script)
    steps = ("import, after torch", "first scalar call", "first vector call")
    for step, first, later in zip(steps, cold, warm, strict=True):
        met = "yes" if later <= 3 else "**no**"
        yield step, "", "", f"{later:.2f} s ({first:.1f} s with no cache)", "3 s", met
