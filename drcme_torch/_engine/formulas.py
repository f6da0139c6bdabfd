"""The formulas from weights to answers, which the torch stages and the fused kernels share."""

from numba.extending import register_jitable

from .._runtime.elementwise import Value, minimum, relu

# With decay, a uniform guess joins the classes' vote with the weight of this many typical rows.
GUESS_ROWS = 0.1
# Without decay it adds this to each share, so that every log-probability is finite.
FLOOR = 1e-8
# The winner's log-probability is at least this far ahead, which float32 and softmax preserve.
LEAD = 2e-6
# Scales a median absolute deviation to the standard deviation of Gaussian noise.
NORMAL_SCALE = 1.4826


@register_jitable
def guess_of(squares: Value, total: Value, num_classes: int) -> Value:
    """What the guess adds to each class's share, from the sum of hi^2 and the sum of hi."""
    return squares / (total * total) * (GUESS_ROWS / num_classes)


@register_jitable
def probabilities(vote: Value, guess: Value, num_classes: int) -> tuple[Value, Value]:
    """Of a class with this part of the classes' worst-case shares, and of a class with none."""
    whole = guess * num_classes + 1
    return (vote + guess) / whole, guess / whole


@register_jitable
def lift(best: Value, runner_up: Value) -> Value:
    """What the winner's probability needs to be in the lead."""
    return relu(runner_up * (1 + LEAD) - best)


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
