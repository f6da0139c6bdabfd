"""Every solver with seeded data."""

import datetime
import math
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F

from drcme_torch import DRCMELayer

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def huber(y, beta):
    return F.huber_loss(beta, y, reduction="none", delta=0.5)


def expectile(y, beta):
    return torch.where(y > beta, 0.8, 0.2).to(y) * (y - beta) ** 2


# Every solver on both back ends: the options, and the shape of a target.
SOLVERS = {
    "scalar": ({}, ()),
    "quantile": ({"quantile": 0.3}, ()),
    "levels": ({"quantile": [0.2, 0.7]}, ()),
    "convex": ({"loss_fn": expectile}, ()),
    "ball": ({}, (3,)),
    "box": ({"norm": math.inf}, (3,)),
    "classes": ({"num_classes": 4}, ()),
    "socp": ({"backend": "socp"}, ()),
    "socp-ball": ({"backend": "socp"}, (3,)),
}


DISTANCES = {
    "euclidean": lambda a, b: (a[:, None] - b).norm(dim=2),
    "cosine": lambda a, b: (F.normalize(a, eps=1e-99)[:, None] - F.normalize(b, eps=1e-99)).norm(
        dim=2
    ),
    "manhattan": lambda a, b: (a[:, None] - b).abs().sum(2),
}
# Ways to make Gaussian points hard to search.
LAYOUTS = {
    "plain": lambda x: x,
    "offset": lambda x: x + 1e4,
    "far clusters": lambda x: x + 1e5 * torch.randint(2, (len(x), 1)),
    "tiny": lambda x: x * 1e-30,
    "huge": lambda x: x * 1e30,
    "grid": lambda x: x.round(),
    "sparse": lambda x: 1.0 * (x > 2).to(x),
    "repeated": lambda x: x[torch.arange(len(x)) % 7],
    "wild": lambda x: x * 10 ** torch.randint(-25, 26, (len(x), 1)).to(x),
    "sorted": lambda x: x.sort(0).values,
}


class Case:
    """One solver with seeded data."""

    def __init__(self, name, rows=40, width=5, queries=6, dtype=torch.float64):
        self.name, (self.options, self.target_shape) = name, SOLVERS[name]
        self.queries = torch.randn(queries, width, dtype=dtype)
        self.keys = torch.randn(rows, width, dtype=dtype)
        self.targets = torch.randn(rows, *self.target_shape, dtype=dtype)
        if name == "classes":
            self.targets = torch.randint(4, (rows,))
        self.tolerance = 2e-3 if "socp" in name else 1e-6

    @property
    def data(self):
        return self.queries, self.keys, self.targets

    def layer(self, filled=True, **options):
        head = DRCMELayer(self.keys.shape[1], *self.target_shape, **self.options | options)
        if filled:
            head.bank.add(self.keys, self.targets, ids=torch.arange(len(self.keys)))
        return head.eval()

    def close(self, actual, expected, tolerance=0.0):
        tolerance = max(tolerance, self.tolerance)
        torch.testing.assert_close(
            actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False
        )


def join_two_ranks(rank, folder):
    """Over gloo, on the loopback interface."""
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, MASTER_ADDR="127.0.0.1", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    store, timeout = (folder / "store").as_uri(), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
