"""Missing values: which rows go, and which entries merely weigh nothing."""

import functools
import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxboot._core.inputs.options import UnfittableError
from jaxboot._core.types import AnyArray, Numbers, is_traced
from jaxboot._resampling.sample.design import DesignOptions
from jaxboot.stats import aligned


def present_entries(arrays: Sequence[AnyArray]) -> AnyArray:
    """A metric that pairs two columns needs both."""
    return functools.reduce(operator.and_, (array == array for array in aligned(*arrays)))


def filled(array: AnyArray) -> AnyArray:
    """A column's gaps repeat its own values, so that its centre and scale stay what they were."""
    if is_traced(array):
        return jnp.where(array == array, array, jnp.nan_to_num(jnp.nanmin(array, 0, keepdims=True)))
    if array.dtype.kind != "f" or not (gaps := np.isnan(array)).any():
        return array
    columns, gaps = array.reshape(len(array), -1).T.copy(), gaps.reshape(len(array), -1).T
    for column, own in zip(columns, gaps, strict=True):
        column[own] = np.resize(column[~own], own.sum())
    return columns.T.reshape(array.shape)


def entry_weights(present: AnyArray, options: DesignOptions) -> AnyArray:
    """Return 0 for a gap, and for every entry of a metric that has too few rows to resample.

    The other entries make a metric's sample weights average 1 over its own rows.
    """
    frequencies, sample_weights = options.frequencies, options.sample_weights
    if is_traced(frequencies, sample_weights):
        return present
    counts = np.ones(len(present)) if frequencies is None else frequencies
    weights = counts if sample_weights is None else counts * sample_weights
    sizes, totals = (np.einsum("i,i...->...", w, present, dtype=float) for w in (counts, weights))
    present = present & (sizes >= 2) & (totals > 0)
    if sample_weights is None:
        return present
    return present * (sizes / np.where(totals > 0, totals, 1) * weights.sum() / counts.sum())


def too_few_rows(name: str, lacking: Numbers, names: Sequence[str] | None) -> UnfittableError:
    """Make the error for data in which some metrics are ``lacking`` the rows to be resampled."""
    place = int(lacking.argmax())
    column = repr(names[place]) if names and len(names) == lacking.size else place
    return UnfittableError(
        f"Resampling needs at least 2 rows, but column {column} of {name} has too few left once "
        "its missing values are omitted."
    )


def count_gaps(arrays: Sequence[np.ndarray]) -> AnyArray:
    """Count each metric's gaps. With one metric there are none, as their rows have been omitted."""
    return len(arrays[0]) - present_entries(arrays).sum(0)
