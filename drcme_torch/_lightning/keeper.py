"""Keep one module's bank true to its weights. The callback says when to look."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule
from torch import nn
from tqdm.auto import tqdm

from .._bank.bank import Bank
from .._bank.encoding import evaluating
from ..layer import DRCMELayer
from . import checkpoints, untuned, weights
from .checkpoints import State
from .isolation import undisturbed
from .source import Source, batch_hooks

if TYPE_CHECKING:
    from ..lightning import RefreshBank

QUIET_SECONDS = 2  # A shorter refill shows no progress bar.


class Keeper:
    """What a `RefreshBank` knows of one module, from its `fit` through any later tests."""

    def __init__(self, options: RefreshBank, module: LightningModule) -> None:
        self.options, self.module = options, module
        self.training = module.trainer.state.fn == "fit"
        self.filled_from: bytes | None = None  # The digest of the bank's weights.
        self.filled_at: int | None = None
        self._fitted_on = module.trainer.world_size if self.training else None
        self._hooks = batch_hooks(module.trainer)
        self._trained_on: Source | None = None
        if self.training and options.tune:
            untuned.restore(self.head)

    @property
    def head(self) -> DRCMELayer:
        return self._attribute("head", DRCMELayer)

    @property
    def source(self) -> Source | None:
        """The bank's rows, if they are known."""
        trainer = self.module.trainer
        if self.options.loader is not None:
            return Source.of_loader(trainer, self.options.loader, self._hooks)
        if self.training and trainer.train_dataloader is not None:
            self._trained_on = Source.of_training(trainer, self._hooks)
        return self._trained_on

    @property
    def _held_out(self) -> Source | None:
        rows = self.options.calibrate
        return None if rows is None else Source.of_loader(self.module.trainer, rows, self._hooks)

    def fitted(self, module: LightningModule) -> bool:
        """Whether it saw this module fitted, on as many processes: each knows only its own rows."""
        return module is self.module and module.trainer.world_size == self._fitted_on

    def rehearse(self) -> None:
        """Fill a spare bank from a batch or two, so that no mistake waits for the end."""
        encoder = self._attribute("encoder", Callable)
        if self.head.bank.is_shard and (self.options.tune or self._held_out):
            raise ValueError(
                "a sharded bank cannot be tuned or calibrated: pass tune=False and calibrate=None"
            )
        for source in filter(None, (self.source, self._held_out)):
            with undisturbed(self.module):
                encoded = self._encoded(encoder, source, list(source.sample().read()[0]))
                try:
                    self._spare_bank().fill(nn.Identity(), encoded)
                except Exception as error:
                    raise ValueError(
                        f"RefreshBank cannot make bank rows from these batches ({error}). Unless a "
                        "batch is (x, y), (x, y, ids) or (x, y, ids, groups), pass unpack= with a "
                        "function that makes it so, or loader= with a loader of such batches"
                    ) from error

    def refresh(self) -> None:
        """Refill the bank, unless it comes from the weights that the module has now."""
        if (source := self.source) is None:
            return
        trainer = self.module.trainer
        weights.share(trainer.strategy, weights.running_statistics(self.module))
        if trainer.strategy.broadcast(self._stale({})):
            bank, before = self.head.bank, self.head.bank.snapshot
            self._fill(bank, source)
            self.filled_from, self.filled_at = weights.digest(self.module, {}), trainer.global_step
            # A checkpoint whose rows were right is tested with the settings that it holds.
            if not self.training and trainer.strategy.broadcast(bank.snapshot is not before):
                self._finish(self.head)

    def end_training(self) -> None:
        """Leave every process with the same finished model."""
        self.refresh()
        weights.share(self.module.trainer.strategy, self.module.buffers())
        if len(self.head.bank):
            self._finish(self.head)
        self.training = False

    def complete(self, checkpoint: State) -> None:
        """Give a checkpoint the bank of its own weights, which may not be the module's."""
        trainer, source, state = self.module.trainer, self.source, dict(checkpoint["state_dict"])
        if source is None:
            return
        if not trainer.interrupted:
            self._complete(checkpoint, state, source)
            return
        # The file matters most. Other ranks may be gone, and a SIGTERM leaves little time.
        if trainer.world_size == 1 and not trainer.received_sigterm:
            with contextlib.suppress(Exception):
                self._complete(checkpoint, state, source)
                return
        with weights.borrowed(self.module, state):
            saved = copy.deepcopy(self.head)
            if self._stale({}):
                saved.bank.clear()  # Better no answers than wrong ones.
            self._write(checkpoint, saved, self.head.bank.state_dict(prefix="bank."))

    def _complete(self, checkpoint: State, state: State, source: Source) -> None:
        module, head = self.module, self.head
        if not self.training:
            self.refresh()
            if not module.trainer.strategy.broadcast(self._stale(state)):
                self._write(checkpoint, head, self._untuned())
                return
        with weights.borrowed(module, state):
            if self.training:
                self.refresh()
            saved = copy.deepcopy(head)
            if not self.training:  # The model in the user's hands keeps the bank of its weights.
                self._fill(saved.bank, source)
            self._finish(saved)
            self._write(checkpoint, saved, self._untuned())

    def _write(self, checkpoint: State, saved: DRCMELayer, resume: State) -> None:
        checkpoints.write_head(checkpoint, self.module, self.head, saved.state_dict(), resume)

    def _untuned(self) -> State:
        return untuned.of(self.head) if self.options.tune else {}

    def _stale(self, state: State) -> bool:
        return not len(self.head.bank) or weights.digest(self.module, state) != self.filled_from

    def _finish(self, head: DRCMELayer) -> None:
        if self.options.tune:
            with undisturbed(self.module):
                untuned.tune(head)
        if source := self._held_out:
            self._fill(rows := self._spare_bank(), source)
            with undisturbed(self.module):
                head.calibrate(rows.keys, rows.targets)

    def _spare_bank(self) -> Bank:
        """Empty, and with no capacity. It checks rows and gathers them as the head's does."""
        bank = self.head.bank
        return Bank(bank.schema, None, bank.distributed, bank._current.rows["keys"].new_empty(0))

    def _fill(self, bank: Bank, source: Source) -> None:
        trainer, encoder = self.module.trainer, self._attribute("encoder", Callable)
        with undisturbed(self.module), weights.borrowed(self.module, {}):
            weights.share(trainer.strategy, self.module.buffers())
            batches, count = source.read()
            hidden = trainer.progress_bar_callback is None or not trainer.is_global_zero
            with tqdm(
                batches, "Filling the bank", count, leave=False, disable=hidden, delay=QUIET_SECONDS
            ) as shown:
                bank.fill(nn.Identity(), self._encoded(encoder, source, shown))

    def _encoded(
        self, encoder: Callable[[Any], Any], source: Source, batches: Iterable[Any]
    ) -> Iterator[tuple[Any, ...]]:
        """Encoded here, since the hooks have already put each input on the device they want."""
        trainer = self.module.trainer
        for batch in batches:
            inputs, targets, *labels = source.unpacked(trainer, batch, self.options.unpack)
            if len(targets):
                with evaluating(encoder), trainer.precision_plugin.forward_context():
                    keys = encoder(inputs)
                yield keys, targets, *labels

    def _attribute(self, argument: str, kind: Any) -> Any:
        name, found = getattr(self.options, argument), None
        with contextlib.suppress(AttributeError):
            found = attrgetter(name)(self.module)
        if not isinstance(found, kind):
            raise ValueError(
                f"{type(self.module).__name__} has no {argument} named {name!r}: pass its name to "
                f"RefreshBank as {argument}="
            )
        return found
