"""No result depends on how a tensor lies in memory. Kernels read raw addresses."""

import math

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from drcme_torch import DRCMELayer
from drcme_torch._search.cpu.exclusions import NO_EXCLUSIONS
from drcme_torch._search.cpu.scan import scan


def by_columns(tensor):
    backwards = [*range(tensor.ndim)][::-1]
    return tensor.permute(backwards).contiguous().permute(backwards)


def with_gaps(tensor):
    return torch.stack([tensor, torch.ones_like(tensor)], -1)[..., 0]


def cut_out(tensor):
    return torch.cat([torch.ones_like(tensor[..., :1]), tensor], -1)[..., 1:]


KINDS = [
    {},
    {"num_classes": 3, "balanced": True},
    {"out_features": 2},
    {"quantile": [0.2, 0.7], "distance": "cosine"},
    {"num_classes": 3, "learn": ["rho", "prototypes"]},
    {"learn": ["rho"], "distance": "manhattan"},
    {"k": 5, "rho": 0.1, "out_features": 2, "norm": math.inf},
]


def results_of(options, laid, with_gradient):
    """Of every call, when each tensor that it takes, or that is sent back, is `laid` out anew."""
    torch.manual_seed(0)
    head, classes = DRCMELayer(16, **options).eval(), options.get("num_classes")
    keys, queries, ids = torch.randn(80, 16), torch.randn(12, 16), torch.arange(80)
    shape = (80, options["out_features"]) if "out_features" in options else (80,)
    targets = torch.randint(classes, shape) if classes else torch.randn(shape)
    weights, mask, results = torch.rand(80) + 0.1, torch.rand(12, 80) < 0.9, []

    def call(function, *arguments, **keywords):
        arguments, keywords = tree_map_only(torch.Tensor, laid, (arguments, keywords))
        leaves = [a.requires_grad_() for a in arguments[:2] if with_gradient and a.shape[-1] == 16]
        results.append(result := function(*arguments, **keywords))
        if isinstance(result, torch.Tensor) and result.requires_grad:
            sent = laid(torch.randn(result.shape)) if result.ndim else None
            inputs = [*leaves, *head.parameters()]
            results.append(torch.autograd.grad(result, inputs, sent, materialize_grads=True))

    call(head.bank.add, keys, targets, ids=ids, groups=ids % 20, weights=weights)
    call(head.bank.update, ids[:4], keys=queries[:4] + 1, targets=targets[4:8])
    for function in (head, head.solve, *[head.certified_radius] * bool(classes)):
        call(function, queries)
        call(function, queries, mask=mask)
        call(function, queries, groups=ids[:12])
        call(function, queries, keys, targets, weights=weights)
        call(
            function, queries.view(2, 6, 16), *(t.unflatten(0, (2, 1, 40)) for t in (keys, targets))
        )
    beta = head(queries).detach()
    call(head.risk, queries, beta.argmax(1) if classes else beta)
    head.load_state_dict(
        {n: laid(t) if t.ndim else t for n, t in head.state_dict().items()}, assign=True
    )
    call(head.calibrate, queries, targets[:12])
    for function in (head, head.novelty, head.predict_set if classes else head.predict_interval):
        call(function, queries)
    call(head.train(), queries, keys, targets)
    call(head.loss, keys, targets)
    call(head.loss, keys, targets, ids % 20, reduction="none")
    return results


@pytest.mark.parametrize("with_gradient", [False, True])
@pytest.mark.parametrize("options", KINDS, ids=str)
def test_every_call_reads_strided_tensors(options, with_gradient):
    expected = results_of(options, torch.clone, with_gradient)
    for laid in (by_columns, with_gaps, cut_out):
        found = results_of(options, lambda tensor: laid(tensor.clone()), with_gradient)  # noqa: B023
        torch.testing.assert_close(found, expected)


def test_the_scan_refuses_strided_keys():
    keys = np.ones((9, 8), np.float32)[:, ::2]
    with pytest.raises(AssertionError, match="other numbers"):
        scan(np.ones((1, 4)), keys, 2, 0, NO_EXCLUSIONS)
