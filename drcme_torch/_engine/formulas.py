"""The formulas of the estimator, which the torch stages and the fused kernels share."""

from typing import Any

from numba.extending import register_jitable

from .._runtime.elementwise import at_least, minimum, power, relu

# Distances that differ by float64 rounding alone are tied.
TIE = 2.0**-48
# With decay, a uniform guess joins the classes' vote with the weight of this many typical rows.
GUESS_ROWS = 0.1
# Scales a median absolute deviation to the standard deviation of Gaussian noise.
NORMAL_SCALE = 1.4826

Value = Any  # A tensor, or in a kernel a number or its lanes.


@register_jitable
def with_ties(distance: Value, slack: float) -> Value:
    """Just past this distance and those that tie with it."""
    return distance * (1 + TIE) + slack if slack else distance * (1 + TIE)


@register_jitable
def without_ties(distance: Value, slack: float) -> Value:
    """Just short of them."""
    return distance * (1 - TIE) - slack


@register_jitable
def paper_membership(
    distance: Value, gamma: Value, rho: Value, slack: float
) -> tuple[Value, Value]:
    """lo and hi at decay 0, as booleans: whether a row is mandatory, and whether it is in reach."""
    return distance <= with_ties(gamma, slack) - rho, distance <= with_ties(gamma + rho, slack)


@register_jitable
def budget(distance: Value, gamma: Value, rho: Value) -> Value:
    """What is left of rho once a row has moved to within gamma."""
    return at_least(rho - relu(distance - gamma), 0.0)


@register_jitable
def falling_rho(rho_spacing: Value, spacing: Value, span: Value) -> Value:
    """Rho as a distance. The span caps the spacing, so that the nearest row keeps its weight."""
    return rho_spacing * minimum(spacing, span)


@register_jitable
def falling_weights(inside: Value, rho: Value, decay: float) -> tuple[Value, Value]:
    """lo and hi of a row that lies this far inside gamma + rho, in any one unit."""
    return power(relu(inside - 2 * rho), decay), power(relu(inside), decay)


@register_jitable
def guess_of(squares: Value, total: Value, num_classes: int) -> Value:
    """What the guess adds to each class's share, from the sum of hi^2 and the sum of hi."""
    return squares / (total * total) * (GUESS_ROWS / num_classes)


@register_jitable
def local_radius(below: Value, above: Value, typical: Value) -> Value:
    """One local deviation, from the two middle targets and the one at the median deviation."""
    return NORMAL_SCALE * abs(typical - (below + above) / 2)


@register_jitable
def confined(radius: Value, target: Value, least: Value, most: Value) -> Value:
    """The radius, cut short so that the target stays between `least` and `most`."""
    return minimum(relu(minimum(target - least, most - target)), radius)


@register_jitable
def steadied(bits: Value) -> Value:
    """The bits of a float64 estimate, rounded just enough to give the same float32 on every path.

    The mean of a few float32 targets often lies midway between two, where noise would decide.
    """
    return (bits + 512) & -1024
