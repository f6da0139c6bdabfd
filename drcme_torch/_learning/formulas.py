"""The formulas of training, which its torch code and its kernels share."""

import math

from numba.extending import register_jitable

from .._inputs.options import Options
from .._runtime.elementwise import Value, at_least, at_most, log_of_sum, minimum

TINY = 1e-30
# A larger batch is judged in parts, so that time and memory do not grow with its square.
MAX_PEERS = 1024
# The smoothing, as a share of the standard deviation of the batch's distances.
SMOOTHING = 0.5
# Its range, as shares of their mean. The top binds with a handful of classes, where a wider
# neighbourhood would never be pure and the encoder would go on to fit noise.
LEAST_SMOOTHING, MOST_SMOOTHING = 1e-3, 0.15
# Real targets must be told apart more finely than classes.
REAL_SMOOTHING = 0.4
# Rho, in units of the smoothing. Any loss on a worst case grows with rho, so it is not the layer's.
RHO = 0.1
# Rows farther out, in the same units, weigh e^-40: subnormal numbers would be very slow.
FARTHEST = 40.0
# A share is low under this many times its chance level, and under a half.
LOW = 4.0
# The floor under all shares reaches that level once this part of the rows has a low one.
NOISY = 0.35
# Real targets agree by 1/e at this share of their typical deviation, and by at least e^-20.
TOLERANCE, LEAST_AGREEMENT = 0.4, -20.0
# The floor of their share: an outlier, with which no row agrees, has little pull.
REAL_FLOOR = 0.01
# Beside class prototypes. More makes the classes tighter, but fits wrong labels sooner.
PEER_WEIGHT = 0.5
# Prototypes' weights have a heavy tail, which keeps pulling a query to its row, as the bank needs.
# Gaussian weights would be a linear head in other coordinates.
POWER = 16
# A step of the optimiser on a key, and on the scale, counts this many times.
KEY_GAIN, SCALE_GAIN = 0.7, 6.0


def fineness_of(options: Options) -> float:
    """The factor on the smoothing for this kind of target."""
    return 1.0 if options.num_classes else REAL_SMOOTHING


@register_jitable
def smoothing_of(mean: Value, deviation: Value) -> Value:
    """From the mean and the standard deviation of the distances between peers."""
    smoothing = minimum(SMOOTHING * deviation, MOST_SMOOTHING * mean)
    return at_least(at_least(smoothing, LEAST_SMOOTHING * mean), TINY)


@register_jitable
def low_share(chance: Value) -> Value:
    """The share under which a row's label looks wrong."""
    return at_most(LOW * chance, 0.5)


@register_jitable
def noisiness(low: Value, count: Value) -> Value:
    """From 0 to 1: the part of `low_share` that is the floor, if `low` of `count` rows are low.

    Many such rows point to wrong labels. A few are just hard, and worth learning.
    """
    # The square of their part of the rows, from pairs, so that small batches do not inflate it.
    squared = low * (low - 1) / at_least(count * (count - 1), 1.0)
    return at_most(squared / NOISY**2, 1.0)


@register_jitable
def surprise(log_share: Value, floor: Value) -> Value:
    """-log((share + floor) / (1 + floor))."""
    return log_of_sum(0 * floor, floor) - log_of_sum(log_share, floor)


@register_jitable
def query_scale(growth: Value, width: int) -> Value:
    """What the prototypes multiply a query by. At first, numbers of size 1 give it length 1.

    The scale can only halve: at a high learning rate it would fall to 0 at once, and stay there.
    """
    return (1 + growth) / (2 * math.sqrt(width))
