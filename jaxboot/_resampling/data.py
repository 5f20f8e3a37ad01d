"""The data to resample, checked and brought to one form."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._backend import is_traced
from jaxboot._inputs import AnyArray, as_numbers, check_choice, device_of, float_type


class Source(NamedTuple):
    """What the user's data had that the bare arrays lack."""

    column_names: tuple[str, ...] | None
    device: Any  # where the user's JAX arrays lie, or None for host arrays
    dtype: np.dtype  # of results that go back to that device
    num_omitted: int = 0
    doubts: tuple[str, ...] = ()


def merge_sources(control: Source, treatment: Source) -> Source:
    names = control.column_names, treatment.column_names
    if names[0] and names[1] and names[0] != names[1] and len(names[0]) > 1:
        raise ValueError(
            f"control and treatment must have the same columns in one order, not {names}."
        )
    return (treatment if control.device is None else control)._replace(
        column_names=names[0] if names[0] == names[1] else None,
        num_omitted=control.num_omitted + treatment.num_omitted,
        doubts=control.doubts + treatment.doubts,
    )


def read_data(
    data: Any, name: str = "data", allow_empty: bool = False
) -> tuple[tuple[Any, ...], Source]:
    """The statistic's arguments: on the host, or all as JAX arrays if any is traced."""
    if isinstance(data, Mapping):
        names, parts = [f"{name}[{key!r}]" for key in data], list(data.values())
    elif isinstance(data, tuple) and not all(np.isscalar(part) for part in data):
        names, parts = [f"{name}[{i}]" for i in range(len(data))], list(data)
    else:
        names, parts = [name], [data]
    arrays = [as_numbers(*pair) for pair in zip(names, parts, strict=True)]
    if not arrays or any(
        array.size == 0 and not (allow_empty and len(array) == 0) for array in arrays
    ):
        raise ValueError(f"{name} is empty.")
    _check_shapes(name, names, arrays)
    if is_traced(arrays):
        arrays = [jnp.asarray(array) for array in arrays]
    arguments = (dict(zip(data, arrays, strict=True)),) if isinstance(data, Mapping) else arrays
    resident = [part for part in parts if isinstance(part, jax.Array) and not is_traced(part)]
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *map(float_type, resident)))
    return tuple(arguments), Source(_column_names(parts), device_of(resident), dtype)


def _column_names(parts: list[Any]) -> tuple[str, ...] | None:
    for part in parts:
        for attribute in "column_names", "columns":  # Arrow's columns are its arrays
            if hasattr(part, attribute):
                return tuple(map(str, getattr(part, attribute)))
    name = getattr(parts[0], "name", None)
    return (name,) if len(parts) == 1 and name and isinstance(name, str) else None


def _check_shapes(name: str, names: list[str], arrays: list[AnyArray]) -> None:
    for part, array in zip(names, arrays, strict=True):
        if array.ndim == 0:
            raise ValueError(f"{part} is a single number, but needs a row for each observation.")
    if len({len(array) for array in arrays}) > 1:
        lengths = ", ".join(f"{n} has {len(a):,}" for n, a in zip(names, arrays, strict=True))
        raise ValueError(
            f"The arrays of {name} are resampled together, so they must have equal lengths, but "
            f"{lengths}. For two independent samples use jb.compare."
        )
    if len(arrays[0]) >= 2**31 - 2**20:
        raise ValueError(f"{name} has too many rows to resample in memory: {len(arrays[0]):,}.")


@np.errstate(over="ignore", invalid="ignore")
def _has_finite_sum(array: np.ndarray) -> bool:
    return bool(np.isfinite(array.sum()))


def rows_to_keep(arguments: Any, nan_policy: str, name: str = "data") -> np.ndarray | None:
    """A mask of the complete rows, or None if all are. Infinite values are always refused."""
    check_choice("nan_policy", nan_policy, ("raise", "omit"))
    if is_traced(arguments):
        if nan_policy == "omit":
            raise ValueError(
                "nan_policy='omit' changes the number of rows, which traced data does not allow. "
                "Drop the missing rows before jit."
            )
        return None
    missing = None
    for array in jax.tree.leaves(arguments):
        if array.dtype.kind != "f" or _has_finite_sum(array):
            continue
        table = array.reshape(len(array), -1)
        if (infinite := np.isinf(table).any(1)).any():
            raise ValueError(f"{name} has an infinite value (inf) in row {infinite.argmax():,}.")
        missing = np.isnan(table).any(1) | (False if missing is None else missing)
    if missing is None or not missing.any():
        return None
    if nan_policy == "raise":
        raise ValueError(
            f"{name} has missing values (NaN, NA or masked) in {missing.sum():,} of "
            f"{len(missing):,} rows, first in row {missing.argmax():,}. Pass nan_policy='omit' to "
            "drop those rows."
        )
    return ~missing
