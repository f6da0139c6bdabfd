"""Run an encoder over a loader, and leave it as it was."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map


def encode(
    encoder: Callable[[Any], Tensor],
    loader: Iterable[Any],
    device: torch.device,
    unpack: Callable[[Any], Any] | None = None,
) -> Iterator[dict[str, Any]]:
    """The keys, targets, and any ids and groups, of each batch."""
    for batch in loader:
        inputs, *columns = fields(batch, unpack)
        # Not tensors alone: a tokenizer's output and a graph also move themselves.
        inputs = tree_map(lambda part: part.to(device) if hasattr(part, "to") else part, inputs)
        with evaluating(encoder):
            keys = encoder(inputs)
        yield dict(zip(("keys", "targets", "ids", "groups"), (keys, *columns), strict=False))


def fields(batch: Any, unpack: Callable[[Any], Any] | None) -> Sequence[Any]:
    """A batch's inputs, targets, and any ids and groups."""
    batch = batch if unpack is None else unpack(batch)
    is_tuple = isinstance(batch, (tuple, list))
    if is_tuple and 2 <= len(batch) <= 4:
        return batch
    got = f"{len(batch)} fields" if is_tuple else type(batch).__name__
    forms = "(x, y), (x, y, ids) or (x, y, ids, groups)"
    if unpack is not None:
        raise ValueError(f"unpack must return {forms}, got {got}")
    raise ValueError(
        f"loader must yield {forms}, got {got}: give unpack=, a function from a batch to one of "
        "those"
    )


@contextlib.contextmanager
def evaluating(encoder: Callable[[Any], Tensor]) -> Iterator[None]:
    """Put the encoder in `eval()`; for a function, any module that it calls or is a method of."""
    modes: dict[nn.Module, bool] = {}
    thread = threading.get_ident()

    def switch(module: nn.Module, _: Any = None) -> None:
        if module not in modes and threading.get_ident() == thread:
            modes.update({part: part.training for part in module.modules() if part not in modes})
            module.eval()

    with contextlib.ExitStack() as stack:
        if isinstance(encoder, nn.Module):
            switch(encoder)
        else:
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(switch))
            method = encoder.func if isinstance(encoder, partial) else encoder
            if isinstance(owner := getattr(method, "__self__", None), nn.Module):
                switch(owner)
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode
