"""Checks of users' counts, levels, choices and ranges, with messages that say what to do.

Throughout, ``name`` is what a message calls the argument. A check of traced values cannot raise. It
returns a flag instead, which is true if they are valid, and its caller makes the result NaN where
the flag is false.

Public calls run these on their arguments first, so that a mistake is named at once and does not
come out as a wrong number or an obscure error from compiled code.
"""

import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from jax.core import Tracer

from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.types import AnyArray, Data, Flag, is_traced, namespace

_ROUNDING_OF_A_PROBABILITY = 1e-6  # how far outside [0, 1] one may lie and still be accepted


class UnfittableError(ValueError):
    """The rows, or their clusters, are too few for the statistic or for resampling.

    A bootstrap of each group of ``by=`` catches it, and goes on with the other groups.
    """


def require(
    holds: Flag, problem: str | Callable[[], str], kind: type[ValueError] = ValueError
) -> Flag:
    """Raise ``kind(problem)`` if ``holds`` is concrete and false, and otherwise return ``holds``.

    ``problem`` may be a function that words the message, which is called only to raise it. One
    check thus serves both kinds of call: it raises outside a trace, and is a flag inside one.
    """
    if not isinstance(holds, Tracer) and not holds:
        raise kind(problem if isinstance(problem, str) else problem())
    return holds


def whole_number(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    """Return a count from ``least`` to ``most`` as an int. It may be a float such as 1e6.

    It reads options such as ``num_resamples``, which fix the shapes of arrays. The default limit is
    that of JAX's 32-bit indices.
    """
    if is_traced(value):
        raise TypeError(f"{name} fixes a shape, so it cannot be traced. Make it a static argument.")
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    count = operator.index(value)
    if count < least:
        raise ValueError(f"{name} must be at least {least:,}, not {count:,}.")
    if count > most:
        raise ValueError(f"{name} is too large: the limit is {most:,}, not {count:,}.")
    return count


def check_level(level: float) -> None:
    """Refuse a confidence level outside (0, 1), with a hint if it looks like a percentage."""

    def problem() -> str:
        hint = f" For {level:g}%, write {level / 100:g}." if 1 < level < 100 else ""
        return f"level must be between 0 and 1, not {level}.{hint}"

    require((level > 0) & (level < 1), problem)


def central_levels(level: float) -> tuple[float, float]:
    """Return the quantile levels of a central interval's ends, such as 0.025 and 0.975.

    Those belong to a confidence ``level`` of 0.95, since each tail gets half of the rest. The level
    is checked first.
    """
    check_level(level)
    return (1 - level) / 2, (1 + level) / 2


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Return the one of the lower-case ``choices`` that ``value`` names, in any case.

    It reads an option that names a method, and lists the valid names if there is no such one.
    """
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value.lower()


def check_flag(name: str, value: Any, advice: str = "") -> None:
    """Refuse anything but a Python or NumPy boolean.

    A string or a misplaced count would otherwise pass for true. ``advice`` ends the message.
    """
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}. {advice}".rstrip())


def check_each(name: str, values: AnyArray, valid: AnyArray, rule: str, advice: str = "") -> Flag:
    """Require that all of ``valid`` is true, and quote the first of ``values`` for which it is not.

    ``rule`` completes the sentence "``name`` must ...".
    """

    def problem() -> str:
        return f"{name} must {rule}, but holds {values[~valid][0]}. {advice}".rstrip()

    return require(valid.all(), problem)


def check_positive(name: str, values: AnyArray, *, or_zero: bool = False) -> Flag:
    """Require that all values are finite and positive, or with ``or_zero`` not negative.

    It guards weights and the parameters of distributions. A NaN fails too.
    """
    is_finite = values < np.inf
    if or_zero:
        return check_each(name, values, is_finite & (values >= 0), "be finite and not negative")
    return check_each(name, values, is_finite & (values > 0), "be finite and positive")


def check_range(name: str, values: Data, low: float, high: float) -> None:
    """Refuse concrete values that are NaN or lie outside [low, high]. Traced ones pass.

    It guards such inputs as a bandit's rewards and features. The extremes are tested first, so that
    valid values need no mask.
    """
    if isinstance(values, Tracer) or values.size == 0:
        return
    if values.size == 1:  # which needs no reduction
        least = most = values.flat[0]
    else:
        least = values.min()
        most = values.max()
    if not (low <= least and most <= high):
        check_each(name, values, (low <= values) & (values <= high), f"lie in [{low:g}, {high:g}]")


def as_probabilities(name: str, values: Any) -> AnyArray:
    """Return the values as an array of numbers in [0, 1], or refuse them.

    One that misses the range by a rounding, as a float32 sum may, is moved onto its end. It reads
    such inputs as quantile levels and the logged probabilities of a bandit's choices. Traced values
    are not refused.
    """
    array = as_numbers(name, values)
    if array.dtype.kind == "f":
        xp = namespace(array)
        slack = _ROUNDING_OF_A_PROBABILITY
        array = xp.where((array > 1) & (array <= 1 + slack), 1, array)
        array = xp.where((array < 0) & (array >= -slack), 0, array)
    check_range(name, array, 0, 1)
    return array


def check_whole(name: str, values: AnyArray, advice: str = "") -> Flag:
    """Require that all values are whole numbers, though their type may be a float.

    Counts such as frequencies often arrive as floats, and a cast would silently cut off a fraction.
    """
    if values.dtype.kind != "f":
        return True
    return check_each(name, values, values % 1 == 0, "hold whole numbers", advice)


def check_size(what: str, count: int, limit: int, advice: str) -> None:
    """Refuse an array of more than ``limit`` values, before it is allocated.

    An oversized request thus gets ``advice`` on which option to lower, and does not exhaust the
    memory.
    """
    if count > limit:
        raise ValueError(
            f"{what} would be too large to hold: {count:,} values, and the limit is {limit:,}. "
            f"{advice}"
        )
