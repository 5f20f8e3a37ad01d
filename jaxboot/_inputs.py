"""Users' arrays and options, converted without loss or refused with the reason."""

import itertools
import math
import numbers
import operator
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._backend import is_traced
from jaxboot._columns import column_names, columns_of, is_pandas, read_column

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_ROUNDING_OF_A_PROBABILITY = 1e-6

# A NumPy or a JAX array. Code that takes one runs in float64 on the host, or inside a trace.
AnyArray = Any


def namespace(*arrays: Any) -> Any:
    """``jax.numpy`` if any of the arrays is JAX's, and otherwise NumPy."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays)) else np


def default_float() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(float)


def float_type(array: AnyArray) -> np.dtype:
    """The type to compute in: float64 on the host, and at least float32 in JAX."""
    if not isinstance(array, jax.Array) or array.dtype == np.float64:
        return np.dtype(np.float64)
    return np.dtype(np.float32) if jnp.issubdtype(array.dtype, jnp.floating) else default_float()


def as_float(array: AnyArray) -> AnyArray:
    return array.astype(float_type(array), copy=False)


def as_numbers(name: str, values: Any) -> AnyArray:
    """Real numbers as a NumPy array, with NaN for every kind of missing entry.

    Traced values stay in JAX. Integers and booleans keep their type.
    """
    if values is None:
        raise TypeError(f"{name} must hold real numbers, but is None.")
    if isinstance(values, list | tuple) and is_traced(values):
        values = jnp.asarray(values)
    if isinstance(values, jax.core.Tracer):
        array: AnyArray = values
    elif type(values) is np.ndarray and values.dtype != object:
        array = values
    elif columns := columns_of(values):
        labels = (f"{name}[{column!r}]" for column in column_names(values) or ())
        array = np.column_stack([*map(_as_column, labels, columns)])
    else:
        array = _from_host(name, values)
    if array.dtype.kind in "biuf" and array.dtype != np.float16:
        return array
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(np.float32)
    kinds = {"U": "strings", "S": "strings", "c": "complex numbers", "M": "dates", "m": "durations"}
    raise TypeError(
        f"{name} must hold real numbers, but holds {kinds.get(array.dtype.kind, array.dtype)}. "
        "Convert them first."
    )


def _as_column(name: str, column: Any) -> np.ndarray:
    array = as_numbers(name, column)
    if array.ndim != 1:
        raise ValueError(f"{name} holds sequences, not numbers. Give each entry a column.")
    return array


def _from_host(name: str, values: Any) -> np.ndarray:
    try:
        array = read_column(values)
    except ValueError as error:
        raise ValueError(f"{name} has rows of unequal lengths.") from error
    if np.ma.is_masked(array):
        present, filled = ~np.ma.getmaskarray(array), np.full(array.shape, np.nan)
        filled[present] = as_numbers(name, np.asarray(array)[present])
        return filled
    array = np.asarray(array)
    return _from_objects(name, array) if array.dtype == object else array


def is_missing(entry: Any) -> bool:
    return entry is None or type(entry).__name__ in ("NAType", "NaTType") or bool(entry != entry)


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    if all(map(_is_real, set(map(type, array.flat)))):
        return array.astype(float)
    return np.array([_as_number(name, entry) for entry in array.flat]).reshape(array.shape)


def _is_real(kind: type) -> bool:
    """NumPy counts a duration among its integers."""
    return issubclass(kind, numbers.Real | np.bool_ | Decimal) and kind is not np.timedelta64


def _as_number(name: str, entry: Any) -> float:
    if _is_real(type(entry)):
        return float(entry)
    if np.ndim(entry):
        raise ValueError(f"{name} holds sequences, not numbers. Stack them into one array.")
    if is_missing(entry):
        return math.nan
    kind = "strings" if isinstance(entry, str) else type(entry).__name__
    raise TypeError(f"{name} must hold real numbers, but holds {kind}, such as {entry!r}.")


def check_row_order(inputs: Mapping[str, Any]) -> None:
    """Refuse pandas objects whose rows pair one way by position and another way by label."""
    indexes = [(name, value.index) for name, value in inputs.items() if is_pandas(value)]
    for (name, index), (other_name, other) in itertools.combinations(indexes, 2):
        alike = len(index) == len(other) and index.nlevels == other.nlevels
        if alike and not index.equals(other) and set(index) == set(other):
            raise ValueError(
                f"{name} and {other_name} have the same pandas index in different orders. To pair "
                "their rows by label, reindex one; to pair them by position, pass .to_numpy()."
            )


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
    if not is_traced(level) and not 0 < level < 1:
        hint = f" For {level:g}%, write {level / 100:g}." if 1 < level < 100 else ""
        raise ValueError(f"level must be between 0 and 1, not {level}.{hint}")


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


def check_positive(name: str, values: AnyArray, *, or_zero: bool = False) -> None:
    if is_traced(values):
        return
    values = np.asarray(values)
    valid = np.isfinite(values) & (values >= 0 if or_zero else values > 0)
    if not valid.all():
        bound = "not negative" if or_zero else "positive"
        raise ValueError(f"{name} must be finite and {bound}, but holds {values[~valid][0]}.")


def check_range(name: str, values: AnyArray, low: float, high: float) -> None:
    if isinstance(values, jax.core.Tracer) or values.size == 0:
        return
    least, most = (values.min(), values.max()) if values.size > 1 else (values.flat[0],) * 2
    if not (low <= least and most <= high):
        bad = values[~((low <= values) & (values <= high))][0]
        raise ValueError(f"{name} must lie in [{low:g}, {high:g}], but holds {bad}.")


def as_probabilities(name: str, values: Any) -> AnyArray:
    """Numbers in [0, 1]. One that misses it by a rounding, as a float32 sum may, is put on it."""
    array = as_numbers(name, values)
    if array.dtype.kind == "f":
        xp, slack = namespace(array), _ROUNDING_OF_A_PROBABILITY
        array = xp.where((array > 1) & (array <= 1 + slack), 1, array)
        array = xp.where((array < 0) & (array >= -slack), 0, array)
    check_range(name, array, 0, 1)
    return array


def check_whole(name: str, values: AnyArray, advice: str = "") -> None:
    if values.dtype.kind == "f" and not is_traced(values) and (broken := values % 1 != 0).any():
        bad = values[broken][0]
        raise ValueError(f"{name} must hold whole numbers, but holds {bad}. {advice}".rstrip())


def check_size(what: str, count: int, limit: int, advice: str) -> None:
    if count > limit:
        raise ValueError(
            f"{what} would be too large to hold: {count:,} values, and the limit is {limit:,}. "
            f"{advice}"
        )


def check_dtype(dtype: Any, eager: bool) -> None:
    if dtype is not None and np.dtype(dtype) not in (FLOAT32, FLOAT64):
        raise TypeError(f"dtype must be float32 or float64, not {np.dtype(dtype)}.")
    if dtype is not None and not eager and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError("dtype=float64 inside jit, vmap or grad needs JAX's x64 mode to be on.")


def home_of(*trees: Any) -> Any:
    """Where results go so that they combine with the user's concrete JAX arrays, if any."""
    arrays = [x for x in jax.tree.leaves(trees) if isinstance(x, jax.Array) and not is_traced(x)]
    if not arrays:
        return None
    sharding = arrays[0].sharding
    if isinstance(sharding, jax.NamedSharding) and sharding.is_fully_addressable:
        return jax.NamedSharding(sharding.mesh, jax.P())
    return jax.sharding.SingleDeviceSharding(arrays[0].addressable_shards[0].device)


def device_in(home: Any) -> Any:
    """The device that does the work."""
    return None if home is None else min(home.addressable_devices, key=lambda device: device.id)
