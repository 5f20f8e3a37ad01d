"""Checks of counts, levels, choices and ranges."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from jax.core import Tracer

from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.types import AnyArray, Data, Flag, is_traced, namespace

_ROUNDING_OF_A_PROBABILITY = 1e-6


class UnfittableError(ValueError):
    """These rows are too few for the statistic or the design. With ``by=``, other groups go on."""


def require(
    holds: Flag, problem: str | Callable[[], str], kind: type[ValueError] = ValueError
) -> Flag:
    """Refuse bad values. A trace cannot, so there this returns the flag for a NaN to follow."""
    if not isinstance(holds, Tracer) and not holds:
        raise kind(problem if isinstance(problem, str) else problem())
    return holds


def whole_number(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    """A count, which may be written as a float such as 1e6."""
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
    def problem() -> str:
        hint = f" For {level:g}%, write {level / 100:g}." if 1 < level < 100 else ""
        return f"level must be between 0 and 1, not {level}.{hint}"

    require((level > 0) & (level < 1), problem)


def central_levels(level: float) -> tuple[float, float]:
    """The quantile levels of a central interval's two ends."""
    check_level(level)
    return (1 - level) / 2, (1 + level) / 2


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """The choice that ``value`` names, in upper or lower case."""
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value.lower()


def check_flag(name: str, value: Any, advice: str = "") -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}. {advice}".rstrip())


def check_each(name: str, values: AnyArray, valid: AnyArray, rule: str, advice: str = "") -> Flag:
    def problem() -> str:
        return f"{name} must {rule}, but holds {values[~valid][0]}. {advice}".rstrip()

    return require(valid.all(), problem)


def check_positive(name: str, values: AnyArray, *, or_zero: bool = False) -> Flag:
    valid = (values < np.inf) & (values >= 0 if or_zero else values > 0)
    return check_each(
        name, values, valid, f"be finite and {'not negative' if or_zero else 'positive'}"
    )


def check_range(name: str, values: Data, low: float, high: float) -> None:
    if isinstance(values, Tracer) or values.size == 0:
        return
    least, most = (values.min(), values.max()) if values.size > 1 else (values.flat[0],) * 2
    if not (low <= least and most <= high):
        check_each(name, values, (low <= values) & (values <= high), f"lie in [{low:g}, {high:g}]")


def as_probabilities(name: str, values: Any) -> AnyArray:
    """Numbers in [0, 1]. One that misses it by a rounding, as a float32 sum may, is put on it."""
    array = as_numbers(name, values)
    if array.dtype.kind == "f":
        xp, slack = namespace(array), _ROUNDING_OF_A_PROBABILITY
        array = xp.where((array > 1) & (array <= 1 + slack), 1, array)
        array = xp.where((array < 0) & (array >= -slack), 0, array)
    check_range(name, array, 0, 1)
    return array


def check_whole(name: str, values: AnyArray, advice: str = "") -> Flag:
    if values.dtype.kind != "f":
        return True
    return check_each(name, values, values % 1 == 0, "hold whole numbers", advice)


def check_size(what: str, count: int, limit: int, advice: str) -> None:
    if count > limit:
        raise ValueError(
            f"{what} would be too large to hold: {count:,} values, and the limit is {limit:,}. "
            f"{advice}"
        )
