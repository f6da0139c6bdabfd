"""The weights that a bank is made from: tell whether they changed, share them, borrow others."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn

from ..layer import DRCMELayer


def digest(module: nn.Module, state: Mapping[str, Tensor]) -> bytes:
    """A hash of the weights outside the heads, with those in `state` for the module's own.

    Neither the step count nor a tensor's version will do: weight averaging writes through `.data`.
    """
    heads = [part for part in module.modules() if isinstance(part, DRCMELayer)]
    in_heads = {id(tensor) for head in heads for tensor in _tensors(head).values()}
    hashed = hashlib.sha256()
    for name, own in _tensors(module).items():
        if id(own) not in in_heads:
            tensor = state.get(name, own).detach().to("cpu", own.dtype)
            values = tensor if tensor.layout == torch.strided else tensor.to_sparse()._values()
            hashed.update(values.contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.digest()


@contextlib.contextmanager
def borrowed(module: nn.Module, state: Mapping[str, Tensor]) -> Iterator[None]:
    """Give the module the weights in `state`, and afterwards its own again, untouched."""
    tensors = _tensors(module)
    own = {name: tensor.data for name, tensor in tensors.items()}
    try:
        for name in tensors.keys() & state.keys():
            tensors[name].data = state[name].to(own[name])
        yield
    finally:
        for name, tensor in tensors.items():
            tensor.data = own[name]


@torch.inference_mode(False)
def share(strategy: Strategy, buffers: Iterable[Tensor]) -> None:
    """Give every process the buffers of rank 0, which are those that a checkpoint keeps."""
    own = list(buffers)
    values = strategy.broadcast([buffer.cpu() for buffer in own])
    if not strategy.is_global_zero:
        for buffer, value in zip(own, values, strict=True):
            buffer.data = value.to(buffer.device)


def running_statistics(module: nn.Module) -> Iterator[Tensor]:
    """The buffers of BatchNorm and its kin, which a layer in training writes but never reads."""
    for part in module.modules():
        if getattr(part, "track_running_stats", False):
            yield from part.buffers(recurse=False)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    named = chain(module.named_parameters(), module.named_buffers())
    return {name: tensor for name, tensor in named if not nn.parameter.is_lazy(tensor)}
