"""What is known to be slow or wrong on a GPU, checked on the CPU by the path that a GPU takes."""

from functools import partialmethod
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from drcme_torch import DRCMELayer, _search
from drcme_torch._engine import fused
from drcme_torch._learning import fused_loss, fused_prototypes

# Their results, or the shapes of those, have to reach the host.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "bincount"}


def _tolist(tensor, waits):
    """It is not dispatched on the CPU."""
    waits.append("tolist")
    return torch._C.TensorBase.tolist(tensor)


class Recorded(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits, self.products, self.names = [], set(), set()
        self.lists = mock.patch.object(torch.Tensor, "tolist", partialmethod(_tolist, self.waits))

    def __enter__(self):
        self.lists.start()
        return super().__enter__()

    def __exit__(self, *error):
        self.lists.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name = function.overloadpacket.__name__
        indices = arguments[1] if name in ("index", "index_put", "index_put_") else ()
        by_mask = any(getattr(index, "dtype", None) == torch.bool for index in indices)
        self.waits += [name] * (name in WAITING or by_mask)
        self.products |= {arguments[-1].dtype} if name in ("mm", "addmm") else set()
        self.names.add(str(function))
        return function(*arguments, **keywords or {})


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_search, "_scannable", lambda request: False)
    monkeypatch.setattr(fused, "estimate", lambda *call: None)
    monkeypatch.setattr(fused.found, "shortcut_for", lambda *call: None)
    monkeypatch.setattr(fused_loss, "is_usual", lambda *batch: False)
    monkeypatch.setattr(fused_prototypes, "is_usual", lambda *batch: False)


def targets_for(count, num_classes):
    return torch.randint(num_classes, (count,)) if num_classes else torch.randn(count)


@pytest.mark.parametrize("num_classes", [None, 10])
def test_a_call_multiplies_in_float32_and_seldom_waits_for_the_host(num_classes):
    head = DRCMELayer(32, num_classes=num_classes).eval()
    head.bank.add(torch.randn(5000, 32), targets_for(5000, num_classes))
    with Recorded() as call:
        head(torch.randn(200, 32, requires_grad=True)).sum().backward()
    assert call.products == {torch.float32} and len(call.waits) <= 3 + bool(num_classes), call.waits


def test_the_operators_are_kept_out_of_cuda_graphs():
    for operator in (torch.ops.drcme.estimate, torch.ops.drcme.estimate_backward):
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


@pytest.mark.parametrize("num_classes", [None, 10])
@pytest.mark.parametrize("route", ["swap", "loss", "loss with prototypes"])
def test_a_training_step_seldom_waits_for_the_host_and_is_deterministic(route, num_classes):
    head = DRCMELayer(32, num_classes=num_classes, learn=["prototypes"] * (route != "loss"))
    embeddings, targets = torch.randn(128, 32, requires_grad=True), targets_for(128, num_classes)
    with Recorded() as step:
        (head(embeddings).sum() if route == "swap" else head.loss(embeddings, targets)).backward()
    assert len(step.waits) <= (0 if route == "swap" else 3), step.waits
    assert not {"aten.median.dim", "aten.nanmedian.dim"} & step.names


def test_the_memory_of_a_small_batch_adds_few_waits():
    head = DRCMELayer(32, learn=["prototypes"])
    for _ in range(2):
        with Recorded() as step:
            head.loss(torch.randn(16, 32), torch.randn(16), memory=True).backward()
        torch.optim.SGD(head.parameters(), lr=0.1).step()
    assert len(step.waits) <= 5, step.waits
