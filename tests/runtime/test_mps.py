"""Apple's MPS has no float64. Without the hardware, tensors that claim to be on it stand in."""

import pytest
import torch
from cases import Case
from torch.utils._pytree import tree_leaves, tree_map_only

from drcme_torch import drcme, solve


class OnMps(torch.Tensor):
    """It can be asked for its shape and device, and moved to the CPU. Any arithmetic fails."""

    @staticmethod
    def __new__(cls, values):
        assert values.dtype != torch.float64
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="mps")
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        assert function is torch.ops.aten._to_copy.default and keywords["device"].type == "cpu"
        return arguments[0].on_cpu


@pytest.fixture
def to_mps(monkeypatch):
    if torch.backends.mps.is_available():
        return lambda tensor: tensor.to("mps")
    move = torch.Tensor.to

    def to(tensor, *arguments, **keywords):
        is_mps = arguments and getattr(arguments[0], "type", None) == "mps"
        return OnMps(tensor) if is_mps else move(tensor, *arguments, **keywords)

    monkeypatch.setattr(torch.Tensor, "to", to)
    return OnMps


@pytest.mark.parametrize("name", ["scalar", "classes"])
def test_tensors_on_mps_are_answered_through_the_cpu(name, to_mps):
    def results(place):
        torch.manual_seed(0)
        case = Case(name, dtype=torch.float32)
        queries, keys, targets = data = list(map(place, case.data))
        head = case.layer()
        head.tune(queries=keys, targets=targets, progress=False)
        head.calibrate(keys, targets)
        promise = head.predict_set if name == "classes" else head.predict_interval
        calls = head, head.solve, head.novelty, promise
        return [call(queries) for call in calls] + [
            f(*data, **case.options) for f in (drcme, solve)
        ]

    moved = results(to_mps)
    assert all(leaf.device.type == "mps" for leaf in tree_leaves(moved) if leaf is not None)
    moved = tree_map_only(torch.Tensor, torch.Tensor.cpu, moved)
    torch.testing.assert_close(moved, results(lambda tensor: tensor))
