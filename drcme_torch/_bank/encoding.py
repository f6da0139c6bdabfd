"""Run an encoder over a loader, and leave it as it was."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def encode(
    encoder: Callable[[Any], Tensor],
    loader: Iterable[Any],
    device: torch.device,
    unpack: Callable[[Any], Any] | None = None,
) -> Iterator[dict[str, Any]]:
    """The keys, targets, and any ids and groups, of each batch."""
    for batch in loader:
        batch = batch if unpack is None else unpack(batch)
        if not isinstance(batch, (tuple, list)) or not 2 <= len(batch) <= 4:
            source = "loader must yield" if unpack is None else "unpack must return"
            raise ValueError(
                f"{source} (x, y), (x, y, ids) or (x, y, ids, groups), got "
                f"{type(batch).__name__}: give unpack=, a function from a batch to one of those"
            )
        inputs, *columns = batch
        with _evaluating(encoder):
            keys = encoder(tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs))
        yield dict(zip(("keys", "targets", "ids", "groups"), (keys, *columns), strict=False))


@contextlib.contextmanager
def _evaluating(encoder: Callable[[Any], Tensor]) -> Iterator[None]:
    """Put the encoder in `eval()`; for a plain function, each module that it calls."""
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
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode
