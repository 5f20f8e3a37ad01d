"""Rows in numbered groups: their sums, extremes and order, in NumPy or inside a trace.

Throughout, ``values`` has its rows along axis 0, ``groups`` gives each row's group as a number from
0 to ``count - 1``, and a result for each group has the groups along axis 0.

The groups may be clusters, strata or those by which a user splits a result. Calls on concrete
values work in NumPy and those under ``jit`` in JAX, and these functions let one piece of code serve
both.
"""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.types import AnyArray, OptionalArray, SameArray, namespace

# NumPy scatters one column at full speed, and whole rows at a tenth of it.
_NARROW = 16  # the most columns that are scattered one at a time
_FEWEST_ROWS_BY_COLUMN = 256  # fewer do not repay a Python loop over the columns


def group_sums(values: AnyArray, groups: OptionalArray, count: int) -> Any:
    """Add up the rows of ``values`` in each group. With one group, ``groups`` may be None.

    This gives, for instance, each cluster's total, so that a resample can weigh clusters and not
    rows.
    """
    if count == 1:
        return values.sum(0, keepdims=True, dtype=values.dtype)
    if namespace(values, groups) is jnp:
        return jax.ops.segment_sum(jnp.asarray(values), groups, count)
    return scatter(np.add, np.zeros((count, *values.shape[1:]), values.dtype), groups, values)


def group_maxima(values: AnyArray, groups: OptionalArray, count: int) -> AnyArray:
    """Find each column's greatest float in each group, or minus infinity in an empty one.

    The jackknife, for one, scales each group's values by it, so that their powers do not overflow.
    """
    if count == 1:
        return values.max(0, keepdims=True)
    if namespace(values, groups) is jnp:
        return jax.ops.segment_max(jnp.asarray(values), groups, count)
    lowest = np.full((count, *values.shape[1:]), -np.inf, values.dtype)
    return scatter(np.maximum, lowest, groups, values)


def scatter(combine: np.ufunc, totals: AnyArray, groups: AnyArray, values: AnyArray) -> AnyArray:
    """Combine each row of ``values`` with its group's row of ``totals``, in place and in NumPy.

    ``combine`` is a ufunc such as ``np.add``. The updated ``totals`` are also returned. This is
    ``combine.at``, made faster for a long, narrow table, and it lets totals be built a block of
    rows at a time.
    """
    totals = np.asarray(totals)
    values = np.asarray(values, totals.dtype)
    if totals[0].size > _NARROW or len(values) < _FEWEST_ROWS_BY_COLUMN:
        combine.at(totals, groups, values)
        return totals
    groups = groups.astype(np.intp, copy=False)
    for column in np.ndindex(totals.shape[1:]):
        combine.at(totals[:, *column], groups, values[:, *column])
    return totals


def group_order(groups: AnyArray, count: int) -> AnyArray:
    """Return the numbers of the rows, group by group, with each group's in their own order.

    In that order each stratum or group is one run of rows, which can be drawn from or cut out.
    """
    if count == 1:
        return np.arange(len(groups), dtype=np.int32)
    # NumPy sorts short integers by their digits, in a time that grows as the rows do.
    if count <= 2**16 and namespace(groups) is np:
        return groups.astype(np.uint16).argsort(stable=True)
    return groups.argsort(stable=True)


def run_starts(lengths: SameArray) -> SameArray:
    """Tell where runs of these lengths begin, if they follow one another down axis 0.

    This is the exclusive cumulative sum. It locates each group among sorted rows, and gives a curve
    such as the ROC the weight that lies before each block of scores.
    """
    return cast(SameArray, lengths.cumsum(0) - lengths)


def by_row(order: AnyArray, values: SameArray) -> SameArray:
    """Undo a sort: given ``values = original[order]``, return ``original``.

    What was computed in sorted order, such as adjusted p-values, goes back to its own rows by this.
    """
    if namespace(order, values) is jnp:
        return cast(SameArray, jnp.zeros_like(values).at[order].set(values))
    restored = np.empty_like(values)
    restored[order] = values
    return cast(SameArray, restored)
