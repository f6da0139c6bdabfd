"""The options that the functions and the layer share."""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from numbers import Integral, Real
from typing import Any, Literal, TypedDict, get_args

import torch
from torch import Tensor

Number = float | Tensor
TensorFunction = Callable[[Tensor, Tensor], Tensor]
DistanceName = Literal["euclidean", "cosine", "manhattan", "precomputed"]
Backend = Literal["closed_form", "socp"]
OnEmpty = Literal["raise", "nearest"]

# Each of the three settings can be given in any one of its units.
GAMMA_UNITS = ("gamma", "k")
RHO_UNITS = ("rho", "rho_ratio", "rho_spacing")
THETA_UNITS = ("theta", "target_radius")
SETTINGS = (*GAMMA_UNITS, *RHO_UNITS, *THETA_UNITS)
NUMBERS = (*SETTINGS, "smoothing")
RIVALS = (GAMMA_UNITS, RHO_UNITS, THETA_UNITS, ("quantile", "loss_fn"))
DEFAULT_DECAY = 2.0
MAX_DECAY = 32
MAX_OUTPUTS = 512

_CHOICES = {
    "norm": (2, math.inf),
    "distance": get_args(DistanceName),
    "backend": get_args(Backend),
    "on_empty": get_args(OnEmpty),
    "balanced": (False, True),
}
_CONFLICTS = (*RIVALS, ("num_classes", "quantile", "loss_fn"), ("num_classes", "bounds"))


class OptionArguments(TypedDict, total=False):
    """The options as keyword arguments. `drcme` explains each; None asks for the default."""

    gamma: Number | None
    k: Number | None
    rho: Number | None
    rho_ratio: Number | None
    rho_spacing: Number | None
    theta: Number | None
    target_radius: Number | None
    decay: float | None
    num_classes: int | None
    balanced: bool | None
    quantile: float | Sequence[float] | None
    loss_fn: TensorFunction | None
    bounds: Sequence[float] | None
    norm: float | None
    distance: DistanceName | TensorFunction | None
    backend: Backend | None
    smoothing: Number | None
    on_empty: OnEmpty | None


NAMES = tuple(OptionArguments.__annotations__)


def named_options(call: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a public call was given a value for."""
    for name in arguments:
        if name not in NAMES:
            hint = "".join(
                f". Did you mean {n!r}?" for n in difflib.get_close_matches(name, NAMES, 1)
            )
            raise TypeError(f"{call}() got an unexpected keyword argument {name!r}{hint}")
    return {name: value for name, value in arguments.items() if value is not None}


@dataclass(frozen=True)
class Options:
    """How to estimate."""

    gamma: Number | None = None
    k: Number | None = None
    rho: Number | None = None
    rho_ratio: Number | None = None
    rho_spacing: Number | None = None
    theta: Number | None = None
    target_radius: Number | None = None
    decay: float | None = None
    num_classes: int | None = None
    balanced: bool = False
    quantile: float | Sequence[float] | None = None
    loss_fn: TensorFunction | None = None
    bounds: Sequence[float] | None = None
    norm: float = 2
    distance: str | TensorFunction = "euclidean"
    backend: str = "closed_form"
    smoothing: Number | None = None
    on_empty: str = "raise"
    # Set by a layer in `train()`: hard membership without a `smoothing` gets one from the data.
    training: bool = False

    @cached_property
    def memo(self) -> dict[str, Any]:
        """For what the engine derives from these options alone."""
        return {}

    def changed(self, changes: Mapping[str, Any]) -> Options:
        """A copy with these options replaced."""
        return replace(self, **changes) if changes else self

    @property
    def smooths_itself(self) -> bool:
        """Weights that fall with distance have a gradient without smoothing."""
        return self.training and self.smoothing is None and not self.power

    def exact(self) -> Options:
        """A copy with no smoothing."""
        if self.smoothing is None and not self.training:
            return self
        return replace(self, smoothing=None, training=False)

    def in_training(self) -> Options:
        """A copy for a layer in `train()`."""
        return replace(self, training=True)

    def in_numbers(self, names: Iterable[str]) -> Options:
        """A copy in which these options, if they are tensors, are the numbers they now hold."""
        values = {name: getattr(self, name) for name in names}
        return self.changed({n: v.item() for n, v in values.items() if isinstance(v, Tensor)})

    @property
    def power(self) -> float:
        """The decay in force."""
        if self.decay is not None:
            return self.decay
        is_default = self.gamma is None and self.k is None and self.rho_value is None
        return DEFAULT_DECAY if is_default else 0.0

    @property
    def rho_unit(self) -> str:
        """The name of the option that gives rho."""
        if self.rho is not None:
            return "rho"
        return "rho_spacing" if self.rho_ratio is None else "rho_ratio"

    @property
    def rho_value(self) -> Number | None:
        """Rho in that unit, if it was given."""
        return getattr(self, self.rho_unit)

    @property
    def levels(self) -> tuple[float, ...]:
        """The quantile levels, if any."""
        if self.quantile is None:
            return ()
        return tuple(map(float, self.quantile)) if self.level_shape else (float(self.quantile),)  # type: ignore[arg-type]

    @property
    def level_shape(self) -> tuple[int, ...]:
        """The dimension that a sequence of levels adds to the estimate."""
        if isinstance(self.quantile, (list, tuple)):
            return (len(self.quantile),)
        return tuple(getattr(self.quantile, "shape", ()))

    def estimate_shape(self, target_shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of one query's estimate."""
        return (self.num_classes,) if self.num_classes else (*self.level_shape, *target_shape)

    def check(self) -> None:
        """Raise a `ValueError` for a bad value, or a combination without a meaning."""
        if "is_valid" in self.memo:
            return
        values = vars(self)
        for group in _CONFLICTS:
            given = [name for name in group if values[name] is not None]
            if len(given) > 1:
                raise ValueError(f"got both {given[0]} and {given[1]}: give only one of them")
        for name, choices in _CHOICES.items():
            value = values[name]
            if value not in choices and not (name == "distance" and callable(value)):
                raise ValueError(f"{name} must be one of {choices}, got {value!r}")
        for name in NUMBERS:
            if values[name] is not None:
                _check_number(name, values[name])
        if not (isinstance(self.power, Real) and 0 <= self.power <= MAX_DECAY):
            raise ValueError(f"decay must be a number from 0 to {MAX_DECAY}, got {self.decay!r}")
        if self.gamma is not None and self.rho_unit == "rho_spacing":
            raise ValueError("gamma needs rho or rho_ratio: rho_spacing works only with k")
        self._check_loss()
        if not any(isinstance(value, Tensor) for value in values.values()):  # One may change.
            self.memo["is_valid"] = True

    def check_outputs(self, outputs: int) -> None:
        """Raise a `ValueError` unless targets with this many columns suit the options."""
        if not 1 <= outputs <= MAX_OUTPUTS:
            raise ValueError(f"targets must have 1 to {MAX_OUTPUTS} columns, got {outputs}")
        for name in ("quantile", "loss_fn", "bounds"):
            if outputs > 1 and getattr(self, name) is not None:
                raise ValueError(
                    f"{name} needs scalar targets, got vectors of {outputs}: "
                    "estimate each column on its own"
                )

    def _check_loss(self) -> None:
        if self.num_classes is not None:
            check_count("num_classes", self.num_classes)
        elif self.balanced:
            raise ValueError("balanced needs num_classes: for real targets, give rows weights")
        if self.quantile is not None and not (self.levels and all(0 < q < 1 for q in self.levels)):
            raise ValueError(f"quantile must lie strictly between 0 and 1, got {self.quantile}")
        if self.loss_fn is not None and not callable(self.loss_fn):
            raise ValueError(f"loss_fn must be a callable of (y, beta), got {self.loss_fn!r}")
        if self.bounds is not None and not (
            len(self.bounds) == 2 and self.bounds[0] < self.bounds[1]
        ):
            raise ValueError(f"bounds must be (a, b) with a < b, got {self.bounds}")
        for name in ("num_classes", "loss_fn"):
            if self.backend == "socp" and getattr(self, name) is not None:
                raise ValueError(f"backend='socp' cannot take {name}: use backend='closed_form'")


def options_of(call: str, arguments: Mapping[str, Any]) -> Options:
    """For one call of a function. Calls with the same plain values share what is derived."""
    named = named_options(call, arguments)
    is_plain = all(type(value) in (int, float, str, bool) for value in named.values())
    return _shared(**named) if is_plain and not torch.compiler.is_compiling() else Options(**named)


_shared = lru_cache(typed=True)(lambda **named: Options(**named))


def check_count(name: str, value: Any) -> None:
    """Raise a `ValueError` unless `value` is a positive integer."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")


def _check_number(name: str, value: Any) -> None:
    if not isinstance(value, (Real, Tensor)):
        raise ValueError(f"{name} must be a number or a tensor, got {value!r}")
    if isinstance(value, Tensor) and value.is_meta:
        return
    number: Any = value
    least = 1 if name == "k" else 0
    valid = number > 0 if name == "theta" else (number >= least) & (number < math.inf)
    if valid is True or torch.as_tensor(valid, device="cpu").all():
        return
    rule = "positive" if name == "theta" else f"finite and at least {least}"
    if isinstance(value, Tensor) and value.numel() > 1:
        row = int((~valid).flatten().nonzero()[0])
        raise ValueError(f"{name} must be {rule}, got {value.flatten()[row].item()} in row {row}")
    raise ValueError(f"{name} must be {rule}, got {torch.as_tensor(value).item():g}")
