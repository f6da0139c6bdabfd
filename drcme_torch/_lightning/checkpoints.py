"""See every checkpoint on its way to the disk and back.

A callback's own hook will not do: Lightning skips it when it saves weights alone, and a later
callback, such as weight averaging, may replace the weights after it.
"""

from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

RESUME = "drcme_heads_in_training"

State = dict[str, Any]


def intercept(trainer: Trainer) -> None:
    """Call `_complete_checkpoint` on each callback that has it, just before a file is written."""
    vars(trainer.strategy).update(
        save_checkpoint=partial(_save, trainer), load_checkpoint=partial(_load, trainer)
    )


def write_head(
    checkpoint: State, module: nn.Module, head: nn.Module, entries: State, resume: State
) -> None:
    """Put in the head's `entries`, and beside them any others that training must `resume` from."""
    for name, part in module.named_modules(remove_duplicate=False):
        if part is head:
            _replace(checkpoint["state_dict"], f"{name}.", entries)
            if resume and "optimizer_states" in checkpoint:
                checkpoint.setdefault(RESUME, {})[f"{name}."] = resume


def resume_of(checkpoint: State, module: nn.Module, head: nn.Module) -> State:
    """What `write_head` put beside the head's entries."""
    name = next(name for name, part in module.named_modules() if part is head)
    return checkpoint.get(RESUME, {}).get(f"{name}.", {})


def _save(trainer: Trainer, checkpoint: State, *args: Any, **kwargs: Any) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if hasattr(callback, "_complete_checkpoint"):
            callback._complete_checkpoint(trainer.lightning_module, checkpoint)
    type(trainer.strategy).save_checkpoint(trainer.strategy, checkpoint, *args, **kwargs)


def _load(trainer: Trainer, *args: Any, **kwargs: Any) -> State:
    checkpoint = type(trainer.strategy).load_checkpoint(trainer.strategy, *args, **kwargs)
    if trainer.state.fn == "fit":
        for prefix, state in checkpoint.pop(RESUME, {}).items():
            _replace(checkpoint["state_dict"], prefix, state)
    return checkpoint


def _replace(state: State, prefix: str, entries: State) -> None:
    """An entry that the module's own hook has taken out stays out."""
    state.update({prefix + name: entries[name] for name in entries if prefix + name in state})
