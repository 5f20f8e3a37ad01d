"""Users' arrays, lists and tables as arrays of real numbers, or refused with the reason.

Nothing is lost on the way: a missing entry of any library becomes NaN, and dates or text are never
taken for numbers. Throughout, ``name`` is what an error message calls the values.
"""

import math
import numbers
from decimal import Decimal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.placement import on_one_device, stays_on_device
from jaxboot._core.inputs.columns import column_names, columns_of, read_column
from jaxboot._core.types import AnyArray, Data, is_traced


def as_numbers(name: str, values: Data, may_stay: bool = False) -> AnyArray:
    """Return real numbers as a NumPy array, with NaN for every kind of missing entry.

    Traced values stay in JAX. With ``may_stay``, so does a large array on an accelerator, which
    spares a copy to the host. Integers and booleans keep their type, and floats narrower than
    float32 become float32. Every public call reads its numeric arguments through this. A table
    comes out as (rows, columns).
    """
    if values is None:
        raise TypeError(f"{name} must hold real numbers, but is None.")
    if isinstance(values, list | tuple) and is_traced(values):
        values = jnp.asarray(values)
    if isinstance(values, jax.core.Tracer):
        array: AnyArray = values
    elif may_stay and isinstance(values, jax.Array) and stays_on_device(values):
        array = on_one_device(values)
    elif type(values) is np.ndarray and values.dtype != object:
        array = values
    elif columns := columns_of(values):  # a table whose columns must be converted one at a time
        labels = (f"{name}[{column!r}]" for column in column_names(values) or ())
        array = np.column_stack(list(map(_as_column, labels, columns)))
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


def is_list_of_numbers(node: Any) -> bool:
    """Tell whether ``node`` is a list of numbers, or nested lists of them, with none empty.

    JAX would take such a list for a pytree of scalars. As ``is_leaf``, this keeps it whole, so that
    a list in a user's starting point, or among a density's arguments, becomes one array.
    """
    return (
        isinstance(node, list)
        and len(node) > 0
        and all(isinstance(x, numbers.Number) or is_list_of_numbers(x) for x in node)
    )


def _as_column(name: str, column: Data) -> AnyArray:
    """Read one column of a table, which must hold a single number in each row."""
    array = as_numbers(name, column)
    if array.ndim != 1:
        raise ValueError(f"{name} holds sequences, not numbers. Give each entry a column.")
    return array


def _from_host(name: str, values: Data) -> np.ndarray:
    """Read a list, a column or a masked array into NumPy, with NaN for its missing entries."""
    try:
        array = read_column(values)  # in its own type, with any nulls masked
    except ValueError as error:
        raise ValueError(f"{name} has rows of unequal lengths.") from error
    if np.ma.is_masked(array):
        present = ~np.ma.getmaskarray(array)
        filled = np.full(array.shape, np.nan)
        filled[present] = as_numbers(name, np.asarray(array)[present])
        return filled
    array = np.asarray(array)
    return _from_objects(name, array) if array.dtype == object else array


def is_missing(entry: Any) -> bool:
    """Tell whether one entry is None, NaN, or pandas' ``NA`` or ``NaT``.

    A column of Python objects, whether numbers or labels, may mark a gap in any of these ways.
    """
    if entry is None or type(entry).__name__ in ("NAType", "NaTType"):
        return True
    return not isinstance(entry, np.ndarray) and bool(entry != entry)


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    """Convert an array of Python objects to floats: at once if all are real, else one by one."""
    types = set(map(type, array.flat))
    if all(map(_is_real, types)):
        return array.astype(float)
    return np.array([_as_number(name, entry) for entry in array.flat]).reshape(array.shape)


def _is_real(kind: type) -> bool:
    """Tell whether a type is a real number's. NumPy counts a duration as one, but this does not.

    Only objects of such types may be converted to floats, since ``float`` would also accept a
    string.
    """
    return issubclass(kind, numbers.Real | np.bool_ | Decimal) and kind is not np.timedelta64


def _as_number(name: str, entry: Any) -> float:
    """Convert one object to a float, or to NaN if it is missing, or raise the reason."""
    if _is_real(type(entry)):
        return float(entry)
    if np.ndim(entry):
        raise ValueError(f"{name} holds sequences, not numbers. Stack them into one array.")
    if is_missing(entry):
        return math.nan
    kind = "strings" if isinstance(entry, str) else type(entry).__name__
    raise TypeError(f"{name} must hold real numbers, but holds {kind}, such as {entry!r}.")
