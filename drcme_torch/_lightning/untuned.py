"""Remember what a head was before the callback tuned it, since any more training starts there."""

from weakref import WeakKeyDictionary

import torch

from .._bank.packed import EXTRA_STATE
from ..layer import DRCMELayer
from .checkpoints import State

_BEFORE_AND_AFTER: WeakKeyDictionary[DRCMELayer, tuple[State, State]] = WeakKeyDictionary()


def tune(head: DRCMELayer) -> None:
    before = of(head)
    head.tune(progress=False)
    remember(head, before)


def remember(head: DRCMELayer, before: State) -> None:
    now = _settings(head)
    _BEFORE_AND_AFTER[head] = {name: before.get(name, now[name]) for name in now}, now


def of(head: DRCMELayer) -> State:
    """Its own entries of a `state_dict`. Any change since the tuning stands."""
    now = _settings(head)
    before, after = _BEFORE_AND_AFTER.get(head, (now, now))
    return before if all(torch.equal(now[name], after[name]) for name in now) else now


def restore(head: DRCMELayer) -> None:
    if head in _BEFORE_AND_AFTER:
        head.load_state_dict(of(head), strict=False)
        del _BEFORE_AND_AFTER[head]


def _settings(head: DRCMELayer) -> State:
    entries = dict(head.named_parameters(recurse=False)) | {EXTRA_STATE: head.get_extra_state()}
    return {name: value.detach().to("cpu", copy=True) for name, value in entries.items()}
