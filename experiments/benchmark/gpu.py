"""Times on a GPU: each function yields a header, then rows."""

from collections.abc import Iterator
from functools import partial

import torch

from ..digits import Encoder
from . import peers
from .goals import KINDS, Row
from .timing import as_call, side_by_side
from .workloads import ROUTES, embeddings, filled, targets_for, training_steps

BANKS = (
    ("noise", 1000, 64),
    ("noise", 10_000, 64),
    ("noise", 60_000, 64),
    ("clusters", 100_000, 384),
    ("clusters", 1_000_000, 128),
)
BATCHES = (1, 256, 2048)
quickly = partial(side_by_side, seconds=0.02)


def against_cdist() -> Iterator[Row]:
    """The default layer's milliseconds, and its speed against `cdist` + `topk`."""
    yield "bank", "queries", "classes", "with backward", "scalar", "with backward"
    for kind, rows, width in BANKS:
        with torch.device("cuda"):
            keys, queries = embeddings(kind, rows + max(BATCHES), width).split([rows, max(BATCHES)])
        pairs = []
        for num_classes in (10, None):
            targets = targets_for(rows, num_classes=num_classes).cuda()
            head = filled(keys, targets, num_classes=num_classes)
            pairs.append((head, peers.softmax_head(keys, targets, num_classes)))
        for batch in BATCHES:
            if batch * rows > 2**29:  # The peer holds every distance at once, several times over.
                continue
            times = [
                quickly(*(as_call(head, queries[:batch], backward) for head in pair))
                for pair in pairs
                for backward in (False, True)
            ]
            cells = [f"{own:.2f} ({other / own:.1f}×)" for own, other in times]
            yield f"{rows:,} × {width}", f"{batch:,}", *cells


def against_linear() -> Iterator[Row]:
    """The milliseconds of one MNIST step, and how much longer it takes with the layer."""
    yield "targets", *ROUTES
    for kind, num_classes in zip(KINDS, (10, None), strict=True):
        other, *times = quickly(*training_steps(Encoder().cuda(), num_classes), rounds=9)
        yield kind, f"{other:.2f}", *(f"{own / other - 1:+.0%}" for own in times)
