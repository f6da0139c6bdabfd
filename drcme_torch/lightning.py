"""Lightning support. The rest of the package does not import this module."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)

BATCH_SIZE = 256  # Where the training loader does not say.


class RefreshBank(Callback):
    """Refill the head's bank from the training data, so that it matches the encoder.

    That happens before each validation, for each checkpoint and at the end of training, so a
    saved checkpoint predicts on its own.

    Args:
        encoder: The name of the LightningModule's encoder, a module or a method.
        head: The name of its `DRCMELayer`.
        loader: The rows to use, such as the training data without augmentation. By default each
            row that the training loader can draw.
    """

    def __init__(
        self, encoder: str = "encoder", head: str = "head", loader: Iterable[Any] | None = None
    ) -> None:
        self.encoder, self.head, self.loader = encoder, head, loader
        self._filled_at: int | None = None

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._filled_at = None

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._refresh(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        # A checkpoint of weights alone is saved without a word to the callbacks.
        if trainer.checkpoint_callbacks and not trainer.enable_validation:
            self._refresh(trainer, module)

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and self._filled_at != trainer.global_step:
            self._refresh(trainer, module)
            checkpoint["state_dict"] = trainer.strategy.lightning_module_state_dict()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._refresh(trainer, module)

    def _refresh(self, trainer: Trainer, module: LightningModule) -> None:
        if self._filled_at == trainer.global_step:
            return
        encoder, head = attrgetter(self.encoder, self.head)(module)
        loader = _training_rows(trainer) if self.loader is None else self.loader
        if isinstance(trainer.strategy, DDPStrategy):
            # Each rank has its own BatchNorm statistics, and a checkpoint keeps those of rank 0.
            for buffer in module.buffers():
                torch.distributed.broadcast(buffer, 0)
        with trainer.precision_plugin.forward_context():
            head.bank.fill(
                lambda inputs: encoder(trainer.precision_plugin.convert_input(inputs)), loader
            )
        self._filled_at = trainer.global_step


def _training_rows(trainer: Trainer) -> Iterable[Any]:
    """Each training row once, whatever the training loader shuffles, resamples or drops."""
    trainer.fit_loop.setup_data()  # The sanity check comes before Lightning's own call.
    loader: Any = trainer.train_dataloader
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return loader
    if loader.batch_sampler is None:  # Its data set holds whole batches.
        return loader
    return DataLoader(
        loader.dataset,
        getattr(loader.batch_sampler, "batch_size", None) or BATCH_SIZE,
        sampler=_each_once(loader),
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        generator=torch.Generator(),
    )


def _each_once(loader: Any) -> Any:
    """The sampler, not the data set, says which rows are for training: it may hold a split back."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, DistributedSampler):
        plain = sampler.dataset is loader.dataset
        return DistributedSampler(loader.dataset, shuffle=False) if plain else sampler
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    if isinstance(sampler, RandomSampler):
        return range(len(sampler.data_source))
    drawn = chain.from_iterable(loader.batch_sampler) if sampler is None else sampler
    return sorted(set(map(int, drawn)))
