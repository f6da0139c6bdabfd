"""Where a layer's options come from, and which source wins."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .options import NUMBERS, RIVALS, Options

Values = dict[str, Any]
CALLABLE = "callable"  # Stands in a checkpoint for a function.
# And in a calibration for a setting that is learnt, or that was given as a parameter.
LEARNT, GIVEN = "parameter", "given"


def merged(*sources: Mapping[str, Any]) -> Values:
    """A later source wins, also over the same setting in another unit."""
    values: Values = {}
    for source in sources:
        values = without(values, source) | dict(source)
    return values


def without(values: Mapping[str, Any], names: Any) -> Values:
    """Less these options, in whichever unit."""
    dropped = {*names, *(name for group in RIVALS if {*group} & {*names} for name in group)}
    return {name: value for name, value in values.items() if name not in dropped}


def storable(values: Mapping[str, Any]) -> Values:
    """As JSON values. The back end decides no answer, so it is left out."""
    plain = {name: as_plain(value) for name, value in values.items() if name != "backend"}
    return {n: v[0] if n in NUMBERS and isinstance(v, list) else v for n, v in plain.items()}


def are_same(first: Values, second: Values) -> bool:
    """Of storable values. A learnt one is kept as a float32 logarithm, which rounds it."""
    pairs = ((first.get(name), second.get(name)) for name in first.keys() | second.keys())
    return all(
        math.isclose(a, b, rel_tol=1e-6) if type(a) is type(b) is float else a == b
        for a, b in pairs
    )


def as_plain(value: Any) -> Any:
    if callable(value):
        return CALLABLE
    if isinstance(value, torch.Tensor) and value.is_meta:
        return None
    if hasattr(value, "tolist"):
        return as_plain(value.tolist())
    return [as_plain(item) for item in value] if isinstance(value, (list, tuple)) else value


@dataclass(frozen=True)
class Settings:
    """A layer's options, from the weakest source to the strongest. Parameters override them all."""

    loaded: Values = field(default_factory=dict)  # What a checkpoint's layer had been given.
    named: Values = field(default_factory=dict)  # What the constructor was given.
    tuned: Values = field(default_factory=dict)

    @property
    def given(self) -> Values:
        return merged(self.loaded, self.named)

    def options(self) -> Options:
        """The options in force, checked."""
        values = merged(self.given, self.tuned)
        for name in {"quantile", "bounds"} & values.keys():  # A compiler cannot read arrays.
            plain = as_plain(values[name])
            values[name] = tuple(plain) if isinstance(values[name], tuple) else plain
        options = Options(**values)
        options.check()
        for name in NUMBERS:
            value = getattr(options, name)
            if isinstance(value, torch.Tensor) and value.numel() != 1:
                raise ValueError(f"a layer's {name} must be one number, got {tuple(value.shape)}")
        return options

    @property
    def names_kind(self) -> bool:
        """Whether the constructor said that the targets are classes, or that they are real."""
        return any(name in self.named for name in ("num_classes", "quantile", "loss_fn", "bounds"))

    def after_loading(self, given: Values | None, tuned: Values, learnt: Sequence[str]) -> Settings:
        """With a checkpoint's options. Format version 1 does not say what was `given`.

        A tuned value stays in force, unless this layer was built with another value for it than
        the saved layer was.
        """
        if given is None:
            return replace(self, loaded={}, tuned=tuned)
        loaded, own = without(given, self.named), storable(self.named)
        for name in loaded:
            if loaded[name] == CALLABLE:
                raise ValueError(
                    f"the checkpoint's {name} was a function, which cannot be stored: "
                    f"pass {name}= again"
                )
        changed = [name for name in own if own[name] != given.get(name)]
        loaded, tuned = (_in_units(values, learnt) for values in (loaded, without(tuned, changed)))
        return replace(self, loaded=loaded, tuned=tuned)


def _in_units(values: Values, learnt: Sequence[str]) -> Values:
    """Less any setting that the layer learns in another unit."""
    return without(values, [unit for unit in learnt if unit not in values])


def learnt_unit(name: str, options: Options) -> str:
    """The option whose logarithm is the parameter for `learn=[name]`."""
    if name not in ("rho", "gamma", "theta"):
        raise ValueError(f"learn takes 'prototypes', 'rho', 'gamma' and 'theta', got {name!r}")
    if name == "theta" and options.num_classes is not None:
        raise ValueError("theta cannot be learnt with num_classes, since labels do not move")
    unit = options.rho_unit if name == "rho" else name
    value = getattr(options, unit)
    if not (name == "rho" if value is None else 0 < value < math.inf):
        raise ValueError(f"to learn {name}, give it as a positive, finite number; got {value}")
    return unit


def as_names(learn: Sequence[str]) -> list[str]:
    return [learn] if isinstance(learn, str) else list(dict.fromkeys(learn))
