"""From draws to the arrays of a result, in the kind of array that came in."""

from typing import Any

import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import run_where_it_lies
from jaxboot._core.execution.programs import Kernel
from jaxboot._core.types import AnyArray
from jaxboot._resampling.infer.intervals import spread


def restored(mode: Mode, dtype: np.dtype, *parts: AnyArray) -> Any:
    """From an origin, an estimate and replicates: those two, the error, and the undefined.

    The spread is measured before the origin is added, which may round it away. NumPy's replicates
    are changed in place.
    """
    if not mode.eager:
        return _restore_in_jax(parts, mode.dtype or parts[-1].dtype)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        arrays = run_where_it_lies(_restore, parts, None if mode.home is None else dtype)
    # For host data, replicates that lie on a device wait there until they are asked for.
    return mode.deliver(arrays)


def _restore(parts: tuple[AnyArray, ...], dtype: np.dtype | None) -> tuple[AnyArray, ...]:
    origin, estimate, replicates = parts
    error, num_undefined = spread(replicates)
    replicates += origin
    floats = origin + estimate, replicates, error
    if dtype is None:
        return *floats, num_undefined
    return *(array.astype(dtype) for array in floats), num_undefined.astype(np.int32)


_restore_in_jax = Kernel(_restore, ("dtype",))
