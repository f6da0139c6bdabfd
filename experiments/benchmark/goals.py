"""Each speed goal, measured: rows of (what, ours, peer, result, target, met)."""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F

from drcme_torch import drcme, solve

from . import peers
from .timing import Call, as_call, in_new_process, side_by_side
from .workloads import embeddings, filled, targets_for, training_step

HEADER = ("whole call", "ours, ms", "peer, ms", "result", "target", "met")
Row = tuple[str, ...]


def ratio(what: str, ours: Call, peer: Call, target: float, rounds: int = 5) -> Row:
    own, other = side_by_side(ours, peer, rounds=rounds)
    met = "yes" if other / own >= target else "**no**"
    return what, f"{own:.2f}", f"{other:.2f}", f"{other / own:.3g}×", f"{target:.3g}×", met


def against_cvxpylayers() -> Iterator[Row]:
    keys, k, rho_ratio = torch.randn(1000, 16), 23, 0.03
    one_hot = F.one_hot(torch.randint(10, (1000,))).float()
    for name, targets, goals in (
        ("scalar", torch.randn(1000), (100, 200)),
        ("ten dense outputs", torch.randn(1000, 10), (25, 50)),
        ("ten one-hot outputs", one_hot, (25, 50)),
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


def against_cdist(device: str = "cpu") -> Iterator[Row]:
    for rows, goal in ((1000, 1), (3000, 1), (10_000, 1), (60_000, 3)):
        for num_classes, training in ((None, False), (10, False), (None, True), (10, True)):
            keys, queries = torch.randn(rows + 256, 64, device=device).split(rows)
            targets = targets_for(rows, num_classes=num_classes).to(device)
            head = filled(keys, targets, num_classes=num_classes).train(training)
            kind = f"{'classes' if num_classes else 'scalar'}, {'train' if training else 'eval'}()"
            yield ratio(
                f"{kind}, backward, cdist + topk; 256 queries, {rows:,} × 64",
                as_call(head, queries, True),
                as_call(peers.softmax_head(keys, targets, num_classes), queries, True),
                goal if device == "cpu" else 2,
            )


def against_faiss() -> Iterator[Row]:
    for kind, goal in (("noise", 0.85), ("clusters", 2), ("trained", 2)):
        keys, queries = embeddings(kind, 200_256, 64).split(200_000)
        yield ratio(
            f"inference, faiss search alone; 256 queries, 200,000 × 64, {kind}",
            as_call(filled(keys, targets_for(len(keys))), queries, False),
            peers.flat_search(queries, keys),
            goal,
            rounds=9,
        )


def against_linear() -> Iterator[Row]:
    for name, width in (("`train_mnist`'s encoder", 16), ("the study's full-MNIST encoder", 32)):
        own, other = side_by_side(
            training_step(width, False), training_step(width, True), rounds=21
        )
        met = "yes" if own <= 1.1 * other else "**no**"
        what = f"training step, linear head; {name}"
        yield what, f"{own:.2f}", f"{other:.2f}", f"{own / other - 1:+.1%}", "+10%", met


def memory_growth(rows: int, training: bool = False) -> tuple[float, float]:
    """Peak megabytes above the bank, and milliseconds, for 2,048 queries with backward (Linux)."""
    megabytes, milliseconds = in_new_process(f"""
        import re, time, torch, drcme_torch
        def resident(field):
            return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
        head = drcme_torch.DRCMELayer(64).train({training})
        head.bank.add(torch.randn({rows}, 64), torch.randn({rows}))
        queries = torch.randn(2048, 64, requires_grad=True)
        head(queries[:1]).sum().backward()
        open("/proc/self/clear_refs", "w").write("5")  # Resets the peak.
        before, start = resident("VmRSS"), time.perf_counter()
        head(queries).sum().backward()
        print((resident("VmHWM") - before) / 1024, 1e3 * (time.perf_counter() - start))
    """)
    return megabytes, milliseconds


def memory() -> Iterator[Row]:
    for training in (False, True):
        megabytes, milliseconds = memory_growth(1_000_000, training)
        what = f"{'train' if training else 'eval'}(), backward; 2,048 queries, 1,000,000 × 64"
        met = "yes" if megabytes <= 600 else "**no**"
        yield what, f"{milliseconds:.0f}", "", f"{megabytes:.0f} MB", "600 MB", met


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
