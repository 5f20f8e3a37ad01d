"""Users' arrays and options, converted without loss or refused with the reason."""

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._backend import is_traced

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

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
    else:
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise ValueError(f"{name} has rows of unequal lengths.") from error
        if np.ma.is_masked(values):
            array = np.where(np.ma.getmaskarray(values), None, array)
        if array.dtype == object:
            entries = [_as_number(name, entry) for entry in array.flat]
            array = np.array(entries, float).reshape(array.shape)
    if array.dtype.kind in "biuf":
        return array
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(np.float32)
    kinds = {"U": "strings", "S": "strings", "c": "complex numbers", "M": "dates", "m": "durations"}
    raise TypeError(
        f"{name} must hold real numbers, but holds {kinds.get(array.dtype.kind, array.dtype)}. "
        "Convert them first."
    )


def is_missing(entry: Any) -> bool:
    return entry is None or type(entry).__name__ in ("NAType", "NaTType") or bool(entry != entry)


def _as_number(name: str, entry: Any) -> float:
    if isinstance(entry, numbers.Number | np.bool_):
        return float(entry)  # type: ignore[arg-type]
    if np.ndim(entry):
        raise ValueError(f"{name} holds sequences, not numbers. Stack them into one array.")
    if is_missing(entry):
        return math.nan
    kind = "strings" if isinstance(entry, str) else type(entry).__name__
    raise TypeError(f"{name} must hold real numbers, but holds {kind}, such as {entry!r}.")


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


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_positive(name: str, values: AnyArray, *, or_zero: bool = False) -> None:
    if is_traced(values):
        return
    values = np.asarray(values)
    valid = np.isfinite(values) & (values >= 0 if or_zero else values > 0)
    if not valid.all():
        bound = "not negative" if or_zero else "positive"
        raise ValueError(f"{name} must be finite and {bound}, but holds {values[~valid][0]}.")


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


def device_of(*trees: Any) -> Any:
    """Where the user's concrete JAX arrays lie, or None if there are none."""
    arrays = [x for x in jax.tree.leaves(trees) if isinstance(x, jax.Array) and not is_traced(x)]
    return arrays[0].addressable_shards[0].device if arrays else None
