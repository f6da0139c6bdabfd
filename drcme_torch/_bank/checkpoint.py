"""A layer's own entry in a checkpoint, of either format version. `docs/checkpoints.md` lists it."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._inputs.options import NAMES, NUMBERS, RHO_UNITS, Options
from .._inputs.settings import GIVEN, LEARNT, Settings, Values, merged, without
from .packed import EXTRA_STATE, pack, unpack
from .rows import Schema
from .stored import take_bank
from .table import Calibration

_VERSION_1_TUNED = ("gamma", "k", "rho", "rho_ratio", "rho_spacing", "theta")


class StoredLayer(NamedTuple):
    """What decides a layer's answers, beside its rows and parameters."""

    widths: list[Any] | None  # in_features and out_features; None in format version 1
    given: Values | None  # None in format version 1
    tuned: Values

    def packed(self) -> Tensor:
        return pack(self._asdict(), {})

    def check_widths(self, schema: Schema) -> None:
        if self.widths is None:
            return
        stored = dict(zip(("in_features", "out_features"), self.widths, strict=True))
        for name, own in (("in_features", schema.width), ("out_features", schema.out_features)):
            if (stored[name] or 1) != (own or 1):
                raise ValueError(
                    f"the checkpoint has {name}={stored[name]}, but the layer has width {own}"
                )


def as_stored(entry: Any, name: str = "layer") -> StoredLayer:
    """From the packed entry, unless it has been read already."""
    if isinstance(entry, StoredLayer):
        return entry
    return StoredLayer(**unpack(entry, name)[0])


def read_layer(state: dict[str, Any], prefix: str, own: Sequence[str]) -> StoredLayer | None:
    """The layer's entry; None if `state` has none.

    A setting that was a parameter, but is none of the loading layer's `own`, moves into it.
    """
    if (entry := state.get(prefix + EXTRA_STATE)) is None:
        return None
    learnt, given = (_parameter_units(state, prefix + kind) for kind in ("log_", "given_"))
    if isinstance(entry, Tensor) and entry.is_floating_point() and entry.shape == (6,):
        stored = _from_version_1(entry, bool(learnt))
    else:
        stored = as_stored(entry, prefix + EXTRA_STATE)
    fixed = {u: float(state.pop(f"{prefix}given_{u}")) for u in given if f"given_{u}" not in own}
    fixed = without(fixed, stored.tuned)
    for unit in learnt:
        if f"log_{unit}" not in own:
            fixed[unit] = math.exp(state.pop(f"{prefix}log_{unit}"))
            fixed["decay"] = Options(**merged(stored.given or {}, stored.tuned)).power
    return stored._replace(tuned=merged(stored.tuned, fixed))


def calibrated_options(state: dict[str, Any], prefix: str, known: Calibration) -> Values | None:
    """As plain values. None if the checkpoint's parameters have changed since that calibration."""
    kinds = prefix + "given_", prefix + "log_"
    saved = [state[kind + unit] for kind in kinds for unit in sorted(_parameter_units(state, kind))]
    if not known.was_made_with(saved):
        return None
    stored, options = read_layer(dict(state), prefix, ()), json.loads(known.settings)
    for name, value in options.items():
        if value == GIVEN:
            options[name] = float(state[kinds[0] + name])
        elif value == LEARNT and stored is not None:
            options[name] = stored.tuned.get(name)
    return options


def constructor_arguments(state: dict[str, Any], named: Values, prefix: str) -> dict[str, Any]:
    """Those that give a layer the parameters and the kind of target that `state` has."""
    stored = read_layer(dict(state), "", list(state))
    if stored is None:
        raise ValueError(
            f"the checkpoint has no {prefix + EXTRA_STATE!r}: give the layer's prefix, with its dot"
        )
    widths = stored.widths or _widths_of_version_1(state, named)
    options = Settings(named=named).after_loading(stored.given, stored.tuned, ()).options()
    arguments = {name: getattr(options, name) for name in NAMES}
    units = _parameter_units(state, "log_")
    arguments = merged(arguments, dict.fromkeys(units, 1.0))
    learn = ["rho" if unit in RHO_UNITS else unit for unit in units]
    learn += ["prototypes"] * any(name.startswith("prototypes.") for name in state)
    dtypes = [
        value.dtype for name, value in state.items() if name.startswith(("log_", "prototypes."))
    ]
    layout = {"in_features": widths[0], "out_features": widths[1], "learn": learn}
    return arguments | layout | {"dtype": dtypes[0] if dtypes else None}


def _from_version_1(entry: Tensor, has_learnt: bool) -> StoredLayer:
    values = zip(_VERSION_1_TUNED, entry.tolist(), strict=True)
    tuned = {name: value for name, value in values if value != -1}
    if tuned:  # Tuning had set every setting, if only to its default.
        tuned = dict.fromkeys(_VERSION_1_TUNED) | tuned
    # Such values were chosen for the paper's estimator.
    return StoredLayer(None, None, tuned | ({"decay": 0.0} if tuned or has_learnt else {}))


def _widths_of_version_1(state: dict[str, Any], named: Values) -> list[Any]:
    bank = take_bank(dict(state), "bank.")
    if bank is None or not (bank.rows["targets"].is_floating_point() or "num_classes" in named):
        raise ValueError(
            "a checkpoint of format version 1 does not say whether its targets are classes: pass "
            "num_classes=, or build the layer yourself and call load_state_dict"
        )
    keys, targets = bank.rows["keys"], bank.rows["targets"]
    return [keys.shape[1], targets.shape[1] if targets.ndim == 2 else None]


def _parameter_units(state: dict[str, Any], prefix: str) -> list[str]:
    return [unit for unit in NUMBERS if prefix + unit in state]
