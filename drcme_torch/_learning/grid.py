"""The settings that `tune` tries."""

import math
from collections.abc import Sequence
from typing import Any

from .._engine.rule import k_of, rho_of
from .._inputs.options import GAMMA_UNITS, RHO_UNITS, THETA_UNITS, Options
from .._inputs.settings import as_plain

Grid = dict[str, list[Any]]

DECAYS = (1.0, 2.0, 4.0)
TARGET_RADII = (0.0, 3.0, 30.0)


def complete_grid(
    given: dict[str, Any], options: Options, rows: int, learnt: Sequence[str]
) -> Grid:
    """The given axes with the other settings held, or the default grid if none is given."""
    is_local = options.theta is None and options.num_classes is None and options.power > 0
    own_units = (
        "k" if options.gamma is None else "gamma",
        options.rho_unit,
        "target_radius"
        if options.target_radius is not None or (is_local and not given)
        else "theta",
    )
    grid = {}
    for units, own in zip((GAMMA_UNITS, RHO_UNITS, THETA_UNITS), own_units, strict=True):
        names = [name for name in units if name in given]
        if len(names) > 1:
            raise ValueError(f"got both {names[0]} and {names[1]}: give only one of them")
        value = None if getattr(options, own) is None else float(getattr(options, own))
        if names:
            grid[names[0]] = _as_list(given[names[0]])
        else:
            grid[own] = (
                [value] if given else _default_axis(own, value, options, rows, own in learnt)
            )
    if "decay" in given:
        grid["decay"] = _as_list(given["decay"])
    elif options.power and not given:
        grid["decay"] = sorted({*DECAYS, options.power})
    for name, values in grid.items():
        if not values:
            raise ValueError(f"the grid of {name} is empty: give at least one value")
    for name in learnt:
        if name not in grid or not all(value and value < math.inf for value in grid[name]):
            raise ValueError(f"{name} is learnt: tune it in that unit, over positive numbers")
    return grid


def _as_list(values: Any) -> list[Any]:
    values = as_plain(values)
    return list(values) if isinstance(values, Sequence) else [values]


def _default_axis(name: str, value: Any, options: Options, rows: int, learnt: bool) -> list[Any]:
    """Values around the layer's own, which is always one of them."""
    if name == "k":
        centre = float(k_of(options, rows))
        if options.power:
            ranks = {max(2, round(centre * 2.0**step)) for step in range(-2, 3)}
            return sorted({min(k, rows) for k in ranks} | {min(centre, rows)})
        ranks = {max(1, round(centre * 2 ** (step / 2))) for step in range(-6, 4)} | {1}
        return sorted(k for k in ranks | {centre} if k <= max(1, rows // 2))
    if name == "target_radius":
        return list(dict.fromkeys([value, *TARGET_RADII]))
    if name == "theta" and (
        options.num_classes is not None or options.rho_value == 0 < options.power
    ):
        return [value]
    if name == "theta" and value is None and options.rho_unit == "rho_spacing":
        return [None, math.inf]
    if name == "rho_spacing" and options.power:
        return [value]
    if name == "rho_spacing":
        values = {0.1, 0.25, 0.5, 0.75, 1.0, float(rho_of(options, 1))}
    else:
        factors = (0.5, 0.7, 1, 1.4, 2) if name == "gamma" else (0.1, 0.3, 1, 3, 10)
        values = {factor * (value if value and value < math.inf else 1) for factor in factors}
    plain = {} if learnt or name == "gamma" else {math.inf if name == "theta" else 0.0}
    return sorted(values.union(plain))
