"""Finish the four arrays of a result, in the kind of array that came in.

The estimate and the replicates are computed less an origin, a value near the estimate, so that
their differences keep their digits. Here the origin is added back. An entry is one number of the
statistic. Replicates have the axes (resample, entry), and the other arrays have (entry,).

The ``Mode`` says whether the call is eager or traced. Its ``home`` is where the user's JAX arrays
lie, if there were any, and ``deliver`` sends arrays there. ``run_where_it_lies`` calls a function
in NumPy, or as one compiled program if an argument is a large array on an accelerator.
"""

from typing import Any

import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import run_where_it_lies
from jaxboot._core.execution.programs import Kernel
from jaxboot._core.types import AnyArray
from jaxboot._resampling.infer.intervals import spread_of_replicates


def restore_origin(
    mode: Mode, dtype: np.dtype, origin: AnyArray, estimate: AnyArray, replicates: AnyArray
) -> Any:
    """Return the estimate, the replicates, the standard error and the count of undefined ones.

    ``estimate`` and ``replicates`` come less the ``origin``, and NumPy's replicates are changed in
    place. ``dtype`` is the type of an eager result that goes back to the user's device.

    Every result gets its arrays here, whether from a bootstrap, a comparison or ``Result.map``.
    """
    parts = origin, estimate, replicates
    if not mode.eager:
        return _restore_in_jax(parts, mode.dtype or replicates.dtype)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        arrays = run_where_it_lies(_restore, parts, None if mode.home is None else dtype)
    # For host data, replicates that lie on a device wait there until they are asked for.
    return mode.deliver(arrays)


def _restore(parts: tuple[AnyArray, ...], dtype: np.dtype | None) -> tuple[AnyArray, ...]:
    """Do the arithmetic of ``restore_origin``, and convert to ``dtype`` unless that is None.

    It is written once for NumPy, for a device's program and for a trace. ``spread_of_replicates``
    gives the standard deviation of each entry's finite replicates, and the number of the others.
    """
    origin, estimate, replicates = parts
    # The standard error comes first, since adding the origin may round the spread away.
    error, num_undefined = spread_of_replicates(replicates)
    replicates += origin
    floats = origin + estimate, replicates, error
    if dtype is None:
        return *floats, num_undefined
    return *(array.astype(dtype) for array in floats), num_undefined.astype(np.int32)


_restore_in_jax = Kernel(_restore, ("dtype",))  # compiled, with ``dtype`` static
