"""Statistics of sorted data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._backend import is_traced
from jaxboot._inputs import AnyArray, as_numbers, namespace
from jaxboot.stats._base import Frame, Statistic


class Sorted(NamedTuple):
    """Each column in rising order, and the row that each entry came from."""

    values: AnyArray
    order: AnyArray


def sort_columns(x: AnyArray) -> Sorted:
    xp = namespace(x)
    order = xp.argsort(x, axis=0).astype(np.int32)
    values = xp.take_along_axis(x, order, axis=0)
    # NaN sorts last, where it would leave most order statistics looking plausible.
    return Sorted(xp.where(xp.isnan(values[-1:]), np.nan, values), order)


def each_column(function: Any, prepared: Sorted) -> Array:
    """Map ``function(values, order)`` over the columns; their axes come last."""
    columns = [array.reshape(len(array), -1) for array in prepared]
    results = jax.vmap(function, in_axes=1, out_axes=-1)(*columns)
    return results.reshape(results.shape[:-1] + prepared.values.shape[1:])


def are_counts(weights: Array) -> bool:
    return jnp.issubdtype(weights.dtype, jnp.integer)


def weighted_quantiles(values: Array, weights: Array, levels: Array) -> Array:
    """Of sorted values: NumPy's default under counts, and the inverted CDF under floats."""
    running = jnp.cumsum(weights)
    total = running[-1]
    if are_counts(weights):
        position = levels * (total - 1).astype(values.dtype)
        below = jnp.minimum(jnp.floor(position).astype(total.dtype), total - 1)
        low, high = (
            values[(running[None] <= rank[:, None]).sum(1)]
            for rank in (below, jnp.minimum(below + 1, total - 1))
        )
        quantiles = low + (position - below.astype(values.dtype)) * (high - low)
    else:
        # A parallel running sum may wobble by a rounding, even across rows of weight 0.
        present = weights > 0
        last = len(values) - 1 - jnp.argmax(present[::-1])
        reached = present[None] & (running[None] >= (levels * total)[:, None])
        first = jnp.where(reached, jnp.arange(len(values))[None], last).min(1)
        quantiles = values[jnp.where(levels < 1, first, last)]
    return jnp.where(total > 0, quantiles, jnp.nan)


@dataclass(frozen=True)
class Quantile(Statistic):
    """Quantiles of each column. See ``quantile``."""

    q: float | tuple[float, ...]

    @property
    def name(self) -> str:
        return "median" if self.q == 0.5 else f"quantile {self.q}"

    def prepare(self, frame: Frame, *data: AnyArray) -> Sorted:
        return sort_columns(data[0])

    def evaluate(self, constants: Any, prepared: Sorted, weights: Array) -> Array:
        levels = jnp.asarray(np.ravel(self.q), prepared.values.dtype)
        quantiles = each_column(
            lambda x, rows: weighted_quantiles(x, weights[rows], levels), prepared
        )
        return quantiles.reshape(np.shape(self.q) + quantiles.shape[1:])


def quantile(q: float | Sequence[float]) -> Quantile:
    """The statistic that gives the ``q``-quantile, or several, of each column.

    Under integer counts it is NumPy's default quantile of the repeated rows. Under float weights
    it is the smallest value whose share of the weight, with all below it, reaches ``q``.

    >>> jb.stats.quantile([0, 0.75, 1])([1, 2, 3, 4, 5], weights=[0, 1, 2, 1, 0])
    array([2.  , 3.25, 4.  ])
    """
    if is_traced(q):
        raise TypeError("q cannot be traced. Make it a static argument.")
    levels = as_numbers("q", q).astype(float)
    if levels.ndim > 1 or levels.size == 0 or not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"q must be a number between 0 and 1, or a list of them, not {q}.")
    return Quantile(tuple(levels.tolist()) if levels.ndim else float(levels))
