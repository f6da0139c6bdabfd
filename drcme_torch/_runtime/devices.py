"""The precision that work is done in. MPS has no float64, so its tensors go through the CPU."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def working_device(device: torch.device) -> torch.device:
    """Where the work for tensors on this device is done."""
    return torch.device("cpu") if device.type == "mps" else device


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Autocast off on this tensor's device. Asking first is much the quicker way."""
    device = tensor.device.type
    is_on = torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext()


def through_cpu[**P, R](call: Callable[P, R]) -> Callable[P, R]:
    """Let a public call take tensors on MPS, and return its results there."""

    @functools.wraps(call)
    def moved(*arguments: Any, **keywords: Any) -> Any:
        for value in (*arguments, *keywords.values()):
            if isinstance(value, Tensor) and value.is_mps:
                arguments, keywords = tree_map_only(Tensor, Tensor.cpu, (arguments, keywords))
                back = functools.partial(_in_single_precision, device=value.device)
                return tree_map_only(Tensor, back, call(*arguments, **keywords))
        return call(*arguments, **keywords)

    return moved


def _in_single_precision(tensor: Tensor, device: torch.device) -> Tensor:
    return (tensor.float() if tensor.dtype == torch.float64 else tensor).to(device)


def lower_median(values: Tensor) -> Tensor:
    """Of each column. `median(0)` fails in deterministic mode on CUDA."""
    return values.sort(0).values[(len(values) - 1) // 2]
