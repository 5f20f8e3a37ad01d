"""The data as a user's own function gets it."""

import jax
import numpy as np

from jaxboot._core.execution.placement import run_where_it_lies
from jaxboot._core.types import AnyArray, PyTree, is_traced


def _extremes(array: AnyArray) -> tuple[AnyArray, AnyArray]:
    return array.min(), array.max()


def in_type(tree: PyTree, dtype: np.dtype, num_observations: int = 0) -> PyTree:
    """Floats in ``dtype``. Integers stay, as they may be labels, unless sums could overflow.

    A table with frequencies is summed over its ``num_observations``, and not over its rows.
    """

    def convert(array: AnyArray) -> AnyArray:
        if array.dtype.kind in "iu" and not is_traced(array):
            least, most = run_where_it_lies(_extremes, array)
            largest = max(int(most), -int(least))
            integer: type[np.integer] = np.int64 if dtype == np.float64 else np.int32
            size = max(len(array), num_observations)
            bound = largest * (size * largest if integer == np.int64 else max(size, largest))
            return array.astype(integer if bound < np.iinfo(integer).max else dtype, copy=False)
        return array.astype(dtype, copy=False) if array.dtype.kind == "f" else array

    return jax.tree.map(convert, tree)
