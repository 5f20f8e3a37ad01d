"""Handle the gaps that stay in the data when each metric omits its own missing values.

A metric is one column, for a statistic that treats its columns apart, and a gap is a missing value
(NaN). A row that some metric can use is kept. Its gaps are filled with harmless values, and get a
weight of 0 for their metric alone. Arrays have the axes (row, metrics...).
"""

import functools
import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxboot._core.inputs.options import UnfittableError
from jaxboot._core.types import AnyArray, Numbers, is_traced
from jaxboot._resampling.sample.design import DesignOptions
from jaxboot.stats import broadcastable


def present_entries(arrays: Sequence[AnyArray]) -> AnyArray:
    """Tell for each row and metric whether no array has a gap there, as a ratio needs both.

    A metric gives weight to these rows alone. ``arrays`` are the statistic's arguments. Only NaN
    differs from itself.
    """
    return functools.reduce(operator.and_, (array == array for array in broadcastable(*arrays)))


def with_gaps_filled(array: AnyArray) -> AnyArray:
    """Fill each column's gaps with its own values, so that its centre and scale stay much the same.

    Concrete data repeats the column's values in turn, and traced data takes its least value. A gap
    gets no weight, but left as NaN it would still spoil its column's sums.
    """
    if is_traced(array):
        return jnp.where(array == array, array, jnp.nan_to_num(jnp.nanmin(array, 0, keepdims=True)))
    if array.dtype.kind != "f":
        return array
    gaps = np.isnan(array)
    if not gaps.any():
        return array
    columns = array.reshape(len(array), -1).T.copy()
    gaps_by_column = gaps.reshape(len(array), -1).T
    for column, is_gap in zip(columns, gaps_by_column, strict=True):
        column[is_gap] = np.resize(column[~is_gap], is_gap.sum())
    return columns.T.reshape(array.shape)


def entry_weights(present: AnyArray, options: DesignOptions) -> AnyArray:
    """Return the factor by which each metric multiplies each row's weight, shaped as ``present``.

    It is 0 for a gap, and throughout a metric that has too few rows to resample. Elsewhere it is 1,
    or with sample weights what makes those average 1 over the metric's own rows. If the weights are
    traced, only the gaps are marked.

    The statistic takes these factors as a further argument, by which one resample of the rows
    serves metrics with different gaps.
    """
    frequencies, sample_weights = options.frequencies, options.sample_weights
    if is_traced(frequencies, sample_weights):
        return present
    counts = np.ones(len(present)) if frequencies is None else frequencies
    weights = counts if sample_weights is None else counts * sample_weights
    # Each metric's number of observations, and their total weight.
    sizes = np.einsum("i,i...->...", counts, present, dtype=float)
    totals = np.einsum("i,i...->...", weights, present, dtype=float)
    is_usable = present & (sizes >= 2) & (totals > 0)
    if sample_weights is None:
        return is_usable
    # Sample weights get divided by their mean over all rows. Trade that for the metric's own mean.
    rescaling = sizes / np.where(totals > 0, totals, 1) * weights.sum() / counts.sum()
    return is_usable * rescaling


def too_few_rows(name: str, lacking: Numbers, names: Sequence[str] | None) -> UnfittableError:
    """Make the error for data in which some metrics are ``lacking`` the rows to be resampled.

    ``lacking`` has a flag for each metric, and the message names the first that is set, by its
    column's name in ``names`` if there is one. ``name`` is what it calls the data.
    """
    place = int(lacking.argmax())
    column = repr(names[place]) if names and len(names) == lacking.size else place
    return UnfittableError(
        f"Resampling needs at least 2 rows, but column {column} of {name} has too few left once "
        "its missing values are omitted."
    )


def count_gaps(arrays: Sequence[np.ndarray]) -> AnyArray:
    """Count each metric's gaps. With one metric there are none, as their rows have been omitted.

    A result reports these counts, and the groups of ``by=`` are resampled in one pass only if all
    are 0.
    """
    return len(arrays[0]) - present_entries(arrays).sum(0)
