"""Read the training data in the middle of a run, and leave no trace on the run."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

MOST_PARTS = 256  # A longer list holds rows, not data sets or transforms.


@contextlib.contextmanager
def undisturbed(module: LightningModule) -> Iterator[None]:
    """Act as in validation. Then put back the modes, the random state and the loaders' state."""
    trainer = module.trainer
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(isolate_rng())
        _keep(trainer.train_dataloader, stack, set())
        # Their batch hooks may draw.
        for owner in (module, trainer.datamodule):  # type: ignore[attr-defined]
            for value in getattr(owner, "__dict__", {}).values():
                _keep_generator(value, stack)
        for part in module.modules():
            stack.callback(setattr, part, "training", part.training)
            part.training = False
        stack.callback(setattr, trainer.state, "stage", trainer.state.stage)
        trainer.validating = True  # Hooks that augment only in training then leave the rows plain.
        # The same weights then give the same bank, at any time and on any rank.
        torch.default_generator.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        yield


def set_up_training_data(trainer: Trainer) -> None:
    """Have Lightning make its training loader now, for the sanity check, instead of just after.

    Making it draws random numbers. The random state is rewound for now, and wound forward again by
    Lightning's own call, which has nothing else left to do.
    """
    loop, later = trainer.fit_loop, ExitStack()
    trainer.training = True
    with isolate_rng():
        loop.setup_data()
        later.enter_context(isolate_rng())
    trainer.sanity_checking = True
    later.callback(forget_set_up, trainer)
    vars(loop)["setup_data"] = later.close


def forget_set_up(trainer: Trainer) -> None:
    """Give Lightning its own call back."""
    vars(trainer.fit_loop).pop("setup_data", None)


def _keep(value: Any, stack: ExitStack, seen: set[int]) -> None:
    """Restore a loader, data set, sampler or transform on exit: they count epochs and shuffle."""
    if id(value) in seen or _keep_generator(value, stack):
        return
    seen.add(id(value))
    parts: Any = ()
    if type(value) in (list, set, dict) or _holds_indices(value):
        stack.callback(_restore, value, value.copy())
    if isinstance(value, (list, tuple, dict)):
        parts = value.values() if isinstance(value, dict) else value
    elif _handles_data(value):
        parts = [vars(value)]
    for part in list(parts) if len(parts) <= MOST_PARTS else ():
        _keep(part, stack, seen)


def _keep_generator(value: Any, stack: ExitStack) -> bool:
    match value:
        case torch.Generator() | np.random.RandomState():
            stack.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
        case np.random.Generator():
            stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        case random.Random() if not isinstance(value, random.SystemRandom):
            stack.callback(value.setstate, value.getstate())
        case _:
            return False
    return True


def _handles_data(value: Any) -> bool:
    if isinstance(value, (Tensor, nn.Module, type)) or not hasattr(value, "__dict__"):
        return False
    return callable(value) or isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _holds_indices(value: Any) -> bool:
    plain = type(value) is np.ndarray and value.flags.writeable
    return plain and value.ndim == 1 and value.dtype.kind in "iub"


def _restore(value: Any, saved: Any) -> None:
    if isinstance(value, dict):
        for name in value.keys() - saved.keys():  # Another thread may be reading the rest.
            del value[name]
        value.update(saved)
    elif isinstance(value, set):
        value.intersection_update(saved)
        value.update(saved)
    else:
        value[:] = saved
