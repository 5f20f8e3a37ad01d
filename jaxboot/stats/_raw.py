"""The types in which a user's own function gets the data, which is neither centred nor scaled.

Resamples run in one float type, and the function must be traced and called on data of that width.
An integer sum would wrap around silently, so integers that are large enough for that become floats.
"""

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxboot._core.execution.placement import run_where_it_lies
from jaxboot._core.types import AnyArray, PyTree, is_traced


def _extremes(array: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the least and the greatest entry, which tell whether integer sums could overflow."""
    return array.min(), array.max()


def _integer_type_for(array: AnyArray, dtype: np.dtype, num_observations: int) -> DTypeLike:
    """Return the integer type as wide as the float ``dtype``, or ``dtype`` if that may overflow.

    int64 must hold the sum of the squares. int32 must hold the sum, and any one square. A sum runs
    over the rows, or over ``num_observations`` values if frequencies make that more.
    """
    # A large array is reduced on its own device, so that it is not copied.
    least, most = run_where_it_lies(_extremes, array)
    largest = max(int(most), -int(least))
    size = max(len(array), num_observations)
    if dtype == np.float64:
        return np.int64 if size * largest**2 < np.iinfo(np.int64).max else dtype
    return np.int32 if max(size * largest, largest**2) < np.iinfo(np.int32).max else dtype


def cast_raw_data(tree: PyTree, dtype: np.dtype, num_observations: int = 0) -> PyTree:
    """Cast the float arrays of a pytree to ``dtype``.

    Integers may be labels, so they stay integers unless sums of them could overflow. Traced ones
    cannot be checked, and are left alone. If the rows have frequencies, ``num_observations`` is
    their total, since a sum then runs over that many values.
    """

    def convert(array: AnyArray) -> AnyArray:
        if array.dtype.kind in "iu" and not is_traced(array):
            return array.astype(_integer_type_for(array, dtype, num_observations), copy=False)
        return array.astype(dtype, copy=False) if array.dtype.kind == "f" else array

    return jax.tree.map(convert, tree)
