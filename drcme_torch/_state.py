"""What a layer holds: its settings, parameters and bank, and how they are saved and loaded."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ._bank.bank import Bank
from ._bank.checkpoint import StoredLayer, as_stored, calibrated_options, read_layer
from ._bank.packed import EXTRA_STATE
from ._bank.processes import Mode
from ._bank.rows import Schema
from ._bank.stored import check_kind
from ._engine.rule import k_of, rho_of
from ._inputs.options import NAMES, Options, check_count
from ._inputs.settings import (
    GIVEN,
    LEARNT,
    Settings,
    Values,
    are_same,
    as_names,
    learnt_unit,
    storable,
)
from ._learning.memory import Memory
from ._learning.plateau import off_the_plateau
from ._learning.prototypes import Prototypes
from ._runtime.devices import working_device

# The exponential of a learnt logarithm stays positive and finite, in float32 too.
LOG_LIMIT = 80.0
TYPICAL_ROWS = 1000  # The default rho of an empty bank is the one that so many rows would have.


class LayerState(nn.Module):
    """The state of a `DRCMELayer`, which adds the public calls."""

    def __init__(
        self,
        in_features: int,
        out_features: int | None,
        named: Values,
        learn: Sequence[str],
        capacity: int | None,
        distributed: Mode,
        like: Tensor,
    ) -> None:
        super().__init__()
        check_count("in_features", in_features)
        if out_features is not None:
            check_count("out_features", out_features)
        self.in_features, self.out_features = int(in_features), out_features and int(out_features)
        settings = Settings(named=named)
        options = settings.options()
        names = as_names(learn)
        schema = Schema(self.in_features, self.out_features, "prototypes" in names).under(options)
        self._awaits_values = like.is_meta

        self._given_parameters = [name for name in named if isinstance(named[name], nn.Parameter)]
        for name in self._given_parameters:
            self.register_parameter(f"given_{name}", named[name])
        self._learnt = [learnt_unit(name, options) for name in names if name != "prototypes"]
        for unit in self._learnt:
            self.register_parameter(f"log_{unit}", nn.Parameter(like.new_empty(())))
        self.bank = Bank(schema, capacity, distributed, like)
        self.prototypes = Prototypes(schema, options, like) if "prototypes" in names else None
        self._memory = Memory()
        self._configure(settings)
        self._start_learnt()

    @property
    def options(self) -> Options:
        """The options in force, with loaded, tuned and learnt values."""
        if not (self._learnt or self._given_parameters):
            return self._fixed
        values = {name: self._on_host(f"given_{name}") for name in self._parameters_in_force()}
        for unit in self._learnt:
            values[unit] = self._on_host(f"log_{unit}").double().clamp(-LOG_LIMIT, LOG_LIMIT).exp()
        if self.training and "rho_spacing" in self._learnt:
            values["rho_spacing"] = off_the_plateau(values["rho_spacing"], self._fixed.power)
        return self._fixed.changed(values | {"decay": self._fixed.power})

    def reset_parameters(self) -> None:
        """Start the learnt settings and rows afresh, as after `to_empty`. The bank stays.

        Example:
            >>> head = DRCMELayer(4, rho=0.5, learn=["rho"], device="meta").to_empty(device="cpu")
            >>> head.reset_parameters()
            >>> round(float(head.rho), 3)
            0.5
        """
        self._start_learnt()
        self._memory = Memory()
        if self.prototypes is not None:
            self.prototypes.reset_parameters()

    def extra_repr(self) -> str:
        options = [(name, getattr(self.options, name)) for name in NAMES]
        shown = [
            f"{name}={value}" for name, value in options if value is not getattr(Options, name)
        ]
        return ", ".join([f"{self.in_features}, out_features={self.out_features}", *shown])

    def get_extra_state(self) -> Tensor:
        given, tuned = storable(self._settings.given), storable(self._settings.tuned)
        return StoredLayer([self.in_features, self.out_features], given, tuned).packed()

    def set_extra_state(self, state: Any) -> None:
        self._configure(self._after_loading(as_stored(state), self._parameters, ""))
        self._memory = Memory()

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """Refuse a checkpoint before any of it is loaded."""
        own = [name for name, _ in self.named_parameters(recurse=False)]
        saved = dict(state)
        stored, schema = read_layer(state, prefix, own), self.bank.schema
        if stored is not None:
            state[prefix + EXTRA_STATE] = stored
            schema = schema.under(self._after_loading(stored, state, prefix).options())
        if self.prototypes is not None:
            self.prototypes.check_fit(state, prefix + "prototypes.")
        self.bank._read(state, prefix + "bank.", schema)
        super()._load_from_state_dict(state, prefix, *rest)
        if stored is not None:
            self._start_learnt(
                [unit for unit in self._learnt if f"{prefix}log_{unit}" not in state]
            )
            self._keep_calibration(state, saved, prefix)

    def _keep_calibration(self, state: dict[str, Any], saved: dict[str, Any], prefix: str) -> None:
        """This layer may hold the same settings in another form, such as fixed and not learnt."""
        bank = state.get(entry := f"{prefix}bank.{EXTRA_STATE}")
        if bank is None or (known := bank.calibration) is None:
            return
        options = calibrated_options(saved, prefix, known)
        if options is not None and are_same(options, _plain_values(self.options)):
            known = known._replace(settings=self._described, learnt=self._setting_values())
            state[entry] = bank._replace(calibration=known)

    def _after_loading(self, stored: StoredLayer, parameters: Any, prefix: str) -> Settings:
        """The constructor's own parameters may be empty memory, or have been replaced."""
        stored.check_widths(self.bank.schema)
        if stored.given is not None and (self.prototypes is not None or self._settings.names_kind):
            check_kind("num_classes" in stored.given, self._fixed.num_classes)
        named = dict(self._settings.named)
        for name in self._given_parameters:
            named[name] = parameters.get(f"{prefix}given_{name}", named[name])
        settings = replace(self._settings, named=named)
        return settings.after_loading(stored.given, stored.tuned, self._learnt)

    def _configure(self, settings: Settings) -> None:
        options = settings.options()
        self.bank.schema = self.bank.schema.under(options)
        self._settings, self._fixed = settings, options
        self._by_mode = options.exact(), options.in_training()
        parameters = dict.fromkeys(self._parameters_in_force(), GIVEN)
        parameters |= dict.fromkeys(self._learnt, LEARNT)
        self._described = json.dumps(_plain_values(options) | parameters, sort_keys=True)

    def _parameters_in_force(self) -> list[str]:
        """The options that were given as parameters, unless tuning has replaced them."""
        given = (name for name in self._given_parameters if name not in self._settings.tuned)
        return [name for name in given if getattr(self._fixed, name) is not None]

    @property
    def _is_hf_initialized(self) -> bool:
        return not self._awaits_values

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, _: bool) -> None:
        # Transformers sets this once it has loaded what a checkpoint holds. It leaves the other
        # parameters of a module that it does not know as empty memory.
        if self._awaits_values and not any(parameter.is_meta for parameter in self.parameters()):
            self.reset_parameters()
            self._awaits_values = False

    def _start_learnt(self, units: Sequence[str] | None = None) -> None:
        options = self._fixed
        for unit in self._learnt if units is None else units:
            value = getattr(options, unit) or rho_of(
                Options(decay=options.power), k_of(options, TYPICAL_ROWS)
            )
            nn.init.constant_(
                getattr(self, f"log_{unit}"), math.log(min(value, math.exp(LOG_LIMIT)))
            )

    def _answering(self) -> Options:
        """The options for a call in the layer's mode."""
        in_mode = self._by_mode[int(self.training)]
        if not (self._learnt or self._given_parameters):
            return in_mode
        values = None if torch.is_grad_enabled() else self._setting_values()
        if values is not None and (known := in_mode.memo.get("learnt")) and known[0] == values:
            return known[1]
        options = self.options.in_training() if self.training else self.options.exact()
        if values is not None:  # As plain numbers, they keep what is derived from them.
            options = options.in_numbers(self._learnt + self._given_parameters)
            in_mode.memo["learnt"] = values, options
        return options

    def _setting_parameters(self) -> list[Tensor]:
        names = [f"log_{unit}" for unit in self._learnt]
        names += [f"given_{name}" for name in self._given_parameters]
        return [self._on_host(name) for name in sorted(names)]

    def _setting_values(self) -> list[float] | None:
        """Those parameters as numbers. None while they are traced, or if one holds several."""
        parameters = self._setting_parameters()
        if torch.compiler.is_compiling() or any(p.numel() != 1 for p in parameters):
            return None
        return [parameter.item() for parameter in parameters]

    def _on_host(self, name: str) -> Tensor:
        parameter = getattr(self, name)
        return parameter.to(working_device(parameter.device))

    def _with_parameters(self, value: Tensor, prototypes: bool = False) -> Tensor:
        """DistributedDataParallel needs every parameter in every step's graph, used or not."""
        for parameter in self.parameters() if prototypes else self._setting_parameters():
            value = value + 0 * parameter.sum().to(value)
        return value


def _plain_values(options: Options) -> Values:
    return storable({name: getattr(options, name) for name in NAMES} | {"decay": options.power})
