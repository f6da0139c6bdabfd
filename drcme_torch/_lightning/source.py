"""Where a bank's rows come from: loaders, read through the input path of training."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader

from .._bank.encoding import fields
from .sampling import each_once

HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")

Hooks = list[Callable[..., Any]]


@dataclass(frozen=True)
class Source:
    """One loader, or several whose batches come together, with the batch hooks that they pass."""

    loaders: CombinedLoader
    hooks: Hooks
    limits: list[int | None]
    """The most batches that an epoch takes from each loader."""
    epochs: int = 1

    @classmethod
    def of_training(cls, trainer: Trainer, hooks: Hooks) -> Self:
        """The loaders that the trainer has been training on."""
        loaders = CombinedLoader(trainer.train_dataloader)
        limits = [_limit(trainer, sized_len(loader)) for loader in loaders.flattened]
        epochs = max(1, trainer.fit_loop.epoch_progress.total.ready)
        return cls(loaders, hooks, limits, epochs)

    @classmethod
    def of_loader(cls, trainer: Trainer, loader: Iterable[Any], hooks: Hooks) -> Self:
        """A loader that the user gave. Only `fast_dev_run` cuts it short."""
        given = getattr(loader, "iterables", loader)  # Those of a `CombinedLoader`.
        loaders = CombinedLoader(given)
        if not all(isinstance(part, DataLoader) for part in loaders.flattened):
            loaders = CombinedLoader(None)
            loaders.flattened = [given]  # One loader, though it may be a list of batches.
        limit = int(trainer.fast_dev_run) or None  # type: ignore[attr-defined]
        return cls(loaders, hooks, [limit] * len(loaders.flattened))

    def sample(self) -> Source:
        """A batch or two, to try before training. A shorter loader runs out here too."""
        sizes = [sized_len(loader) or 0 for loader in self.loaders.flattened]
        longest = 1 if 1 in self.limits else 2
        return Source(self.loaders, self.hooks, [longest if n == max(sizes) else 1 for n in sizes])

    def read(self) -> tuple[Iterator[Any], int | None]:
        """Batches that hold each row once, and their number if it is known."""
        loaders = [
            each_once(loader, limit, self.epochs)
            for loader, limit in zip(self.loaders.flattened, self.limits, strict=True)
        ]
        return self._together(loaders), max(sized_len(loader) or 0 for loader in loaders) or None

    def unpacked(
        self, trainer: Trainer, batch: Any, unpack: Callable[[Any], Any] | None
    ) -> tuple[Any, ...]:
        """The inputs, targets, and any ids and groups, that `training_step` would have got."""
        before, transfer, after = self.hooks
        converted = before(trainer.precision_plugin.convert_input(batch), 0)
        device = trainer.lightning_module.device
        inputs, targets, *labels = fields(after(transfer(converted, device, 0), 0), unpack)
        return inputs, _unrounded(targets, batch), *labels

    def _together(self, loaders: list[Iterable[Any]]) -> Iterator[Any]:
        """Training starts a shorter loader again. Here it gives batches of no rows instead."""
        batch = copy.copy(self.loaders)
        last: list[Any] = [None] * len(loaders)
        for parts in zip_longest(*loaders):
            if any(part is not None for part in parts):  # Training skips a batch of None too.
                batch.flattened = last = [
                    apply_to_collection(old, Tensor, lambda rows: rows[:0]) if new is None else new
                    for new, old in zip(parts, last, strict=True)
                ]
                yield batch.iterables


def batch_hooks(trainer: Trainer) -> Hooks:
    """The module's or the data module's, as Lightning chooses for this run."""
    selector: Any = trainer._data_connector._datahook_selector
    return [getattr(selector.get_instance(name), name) for name in HOOKS]


def _limit(trainer: Trainer, length: int | None) -> int | None:
    limit = trainer.limit_train_batches
    if length is not None:
        limit = limit if isinstance(limit, int) else int(limit * length)
        return limit if limit < length else None
    if isinstance(limit, int):
        return limit
    # A stream may be endless, but training then reads no more than this.
    return trainer.max_steps * trainer.accumulate_grad_batches if trainer.max_steps > 0 else None


def _unrounded(targets: Any, batch: Any) -> Any:
    """A precision such as "bf16-true" rounds the targets too. The bank keeps them as loaded."""
    if not isinstance(targets, Tensor) or targets.dtype not in (torch.bfloat16, torch.float16):
        return targets
    loaded: list[Tensor] = []
    apply_to_collection(batch, Tensor, loaded.append, allow_frozen=True)
    return next((own for own in loaded if torch.equal(own.to(targets), targets)), targets)
