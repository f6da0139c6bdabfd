"""Lightning support. The rest of the package does not import this module."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ._inputs.options import check_count
from ._lightning import checkpoints, isolation, untuned
from ._lightning.keeper import Keeper

__all__ = ["RefreshBank"]

AVERAGING = {"WeightAveraging", "StochasticWeightAveraging"}
SPLITTING = {"FSDPStrategy", "XLAFSDPStrategy", "ModelParallelStrategy"}


class RefreshBank(Callback):
    """Keep the head's bank in step with the encoder.

    Whenever the model is validated, tested, saved or handed back, the bank holds what those weights
    give on the training rows, each once, after the same batch hooks as in training. The steps,
    batches and random state of training stay as they are without the callback. Data that it cannot
    read raises a `ValueError` before the first step.

    Args:
        encoder: The name of the LightningModule's encoder, a module or a method.
        head: The name of its `DRCMELayer`.
        loader: The rows to use, such as the training data without augmentation. By default each
            row that the training loader can draw.
        unpack: A function from a batch, as `training_step` gets it, to `(x, y)`, `(x, y, ids)` or
            `(x, y, ids, groups)`. The encoder is called with `x`.
        every_n_steps: Refill for a validation only this many optimizer steps after the last
            refill. Those in between use an older bank; checkpoints and the final model never do.
        tune: Whether to run `head.tune()` on the final model and on each checkpoint's copy of the
            head. Training, also when resumed, goes on with the untuned settings.
        calibrate: A loader of held-out rows, read like `loader`. The final model and each
            checkpoint's head get `head.calibrate` on them, after any tuning.

    Example:
        >>> import torch
        >>> from drcme_torch import DRCMELayer
        >>> class Model(LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.encoder, self.head = torch.nn.Linear(8, 4), DRCMELayer(4, num_classes=2)
        ...
        ...     def training_step(self, batch):
        ...         return self.head.loss(self.encoder(batch["x"]), batch["y"])
        ...
        ...     def configure_optimizers(self):
        ...         return torch.optim.Adam(self.parameters())
        >>> rows = [{"x": torch.randn(8), "y": row % 2} for row in range(40)]
        >>> refresh = RefreshBank(unpack=lambda batch: (batch["x"], batch["y"]))
        >>> trainer = Trainer(devices=1, max_epochs=1, callbacks=[refresh], barebones=True)
        >>> trainer.fit(model := Model(), torch.utils.data.DataLoader(rows, 16, drop_last=True))
        >>> len(model.head.bank)
        40
    """

    def __init__(
        self,
        encoder: str = "encoder",
        head: str = "head",
        loader: Iterable[Any] | None = None,
        *,
        unpack: Callable[[Any], Any] | None = None,
        every_n_steps: int | None = None,
        tune: bool = False,
        calibrate: Iterable[Any] | None = None,
    ) -> None:
        if every_n_steps is not None:
            check_count("every_n_steps", every_n_steps)
        if not isinstance(calibrate, Iterable | None):
            raise ValueError(f"calibrate must be a loader of held-out rows, got {calibrate!r}")
        self.encoder, self.head, self.loader, self.unpack = encoder, head, loader, unpack
        self.every_n_steps, self.tune, self.calibrate = every_n_steps, tune, calibrate
        self._keeper: Keeper | None = None
        self._due = False

    @property
    def state_key(self) -> str:
        return self._generate_state_key(head=self.head)

    @property
    def _kept(self) -> Keeper:
        assert self._keeper is not None, "Lightning calls setup first"
        return self._keeper

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if _is_one_of(trainer.strategy, SPLITTING):
            raise ValueError(
                "RefreshBank needs the whole encoder in each process, and this strategy splits it: "
                "pass strategy='ddp', or drop the callback and call bank.fill yourself"
            )
        if stage != "fit" and self._keeper and self._keeper.fitted(pl_module):
            self._keeper.training = False  # It still has the rows and the hooks of training.
        else:
            self._keeper = Keeper(self, pl_module)
        isolation.forget_set_up(trainer)
        checkpoints.intercept(trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._kept.filled_from = None
        if self.tune and not self._kept.training:
            head = self._kept.head
            untuned.remember(head, checkpoints.resume_of(checkpoint, pl_module, head))
        if self._kept.training and self.calibrate is not None:  # As if it had never stopped.
            self._kept.head.bank.snapshot.calibration = None

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.loader is None:
            isolation.set_up_training_data(trainer)
        self._kept.rehearse()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._kept.filled_from is None:
            self._kept.rehearse()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._kept.filled_from = None  # The rows may change by the epoch, even if no weight does.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        last, spacing = self._kept.filled_at, self.every_n_steps or 0
        self._due = not self._kept.training or last is None or trainer.global_step >= last + spacing
        if self._due:
            self._refresh_for_other_hooks(trainer)

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        # Only now has every other hook had its turn to swap the weights.
        if self._due:
            self._due = False
            self._kept.refresh()
            if self._kept.source is None and not len(self._kept.head.bank):
                raise ValueError(
                    "the bank is empty, and RefreshBank has not seen this module's training "
                    "data: pass it as loader="
                )

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refresh_for_other_hooks(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with _on_accelerator(trainer, pl_module):
            self._kept.end_training()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":  # A hook may have swapped the weights back.
            with _on_accelerator(trainer, pl_module):
                self._kept.refresh()

    def _complete_checkpoint(self, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._keeper and self._keeper.module is pl_module:  # Trainers may share the callback.
            self._keeper.complete(checkpoint)

    def _refresh_for_other_hooks(self, trainer: Trainer) -> None:
        """They may read the bank. But a pass is wasted on weights that are about to be swapped."""
        if not any(_is_one_of(other, AVERAGING) for other in trainer.callbacks):  # type: ignore[attr-defined]
            self._kept.refresh()


def _is_one_of(value: object, names: set[str]) -> bool:
    """By name, since `lightning` and `pytorch_lightning` each have their own classes."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


@contextlib.contextmanager
def _on_accelerator(trainer: Trainer, pl_module: LightningModule) -> Iterator[None]:
    """By its last hooks, Lightning has moved the module to the CPU."""
    device = pl_module.device
    trainer.strategy.model_to_device()
    try:
        yield
    finally:
        pl_module.to(device)
