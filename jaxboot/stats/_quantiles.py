"""Statistics of sorted data."""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import stored
from jaxboot._core.execution.loops import scan
from jaxboot._core.grouping import by_row
from jaxboot._core.inputs.options import as_probabilities
from jaxboot._core.types import AnyArray, PyTree, is_traced, namespace
from jaxboot.stats._base import Statistic, Switches, range_of_values
from jaxboot.stats._frame import Frame, centre_and_scale, extremes
from jaxboot.stats._tile import Tile, column_by_column, in_blocks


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


def each_column(function: Callable[[PyTree], Array], prepared: PyTree, weights: AnyArray) -> Any:
    """Map ``function`` over the columns of a tuple of arrays. Their axes come last."""
    columns = jax.tree.map(lambda array: array.reshape(len(array), -1), prepared)
    if namespace(prepared, weights) is np:
        count = jax.tree.leaves(columns)[0].shape[1]
        results: AnyArray = np.stack(
            [function(jax.tree.map(itemgetter((..., i)), columns)) for i in range(count)], -1
        )
    else:
        results = jax.vmap(function, in_axes=1, out_axes=-1)(columns)
    return results.reshape(results.shape[:-1] + prepared[0].shape[1:])


def are_counts(weights: Array) -> bool:
    return jnp.issubdtype(weights.dtype, jnp.integer)


def weighted_quantiles(values: AnyArray, weights: Array, levels: Array) -> Array:
    """Of sorted values: NumPy's default under counts, and the inverted CDF under floats."""
    xp = namespace(values, weights, levels)
    running = xp.cumsum(weights)
    total = running[-1]
    if are_counts(weights):
        position = levels * (total - 1).astype(values.dtype)
        below = xp.minimum(xp.floor(position).astype(total.dtype), total - 1)
        low, high = (
            values[xp.minimum((running[None] <= rank[:, None]).sum(1), len(values) - 1)]
            for rank in (below, xp.minimum(below + 1, total - 1))
        )
        quantiles = low + (position - below.astype(values.dtype)) * (high - low)
    else:
        # A parallel running sum may wobble by a rounding, even across rows of weight 0.
        present = weights > 0
        last = len(values) - 1 - xp.argmax(present[::-1])
        reached = present[None] & (running[None] >= (levels * total)[:, None])
        first = xp.where(reached, xp.arange(len(values))[None], last).min(1)
        quantiles = values[xp.where(levels < 1, first, last)]
    return xp.where(total > 0, quantiles, np.nan)


class _Found(NamedTuple):
    """Where each resample's running weight reaches a target."""

    block: Array
    weights: Array  # in that block, a column a resample
    running: Array  # up to and with each of them
    place: Array  # within the block


def _first_to_reach(weights: Array, running: Array, target: Array) -> Array:
    """Find it among the rows that have weight, or else take their last: a sum may be rounded."""
    rows, present = lax.iota(jnp.int32, len(weights))[:, None], weights > 0
    last = jnp.where(present, rows, 0).max(0)
    return jnp.where(present & (running >= target), rows, last).min(0)


def _find(tile: Tile, totals: Array, running: Array, target: Array) -> _Found:
    """Search the blocks' totals first, and then the rows of one block."""
    block = _first_to_reach(totals, running, target)
    before = jnp.take_along_axis(running - totals, block[None], 0)
    weights = stored(lambda: tile.of_blocks(block).astype(totals.dtype))
    within = before + weights.cumsum(0, dtype=weights.dtype)
    return _Found(block, weights, within, _first_to_reach(weights, within, target))


class Quantile(Statistic):
    """Quantiles of each column. See ``quantile``."""

    q: float | tuple[float, ...]
    columnwise = True

    @cached_property
    def _switches(self) -> Switches:  # type: ignore[override]
        levels = self.q if isinstance(self.q, tuple) else (self.q,)
        return Switches(in_numpy=True, pads=True, pools=True, sweeps=True, quantile_levels=levels)

    @property
    def name(self) -> str:
        return "median" if self.q == 0.5 else f"quantile {self.q}"

    def frame(self, *data: AnyArray) -> Frame:
        """Only an offset well beyond the range is removed, since that rounds nothing."""
        low, high = extremes(data[0])
        xp = namespace(low)
        return Frame(xp.where(xp.abs(low) > 4 * (high - low), low, 0))

    def _constants_for(self, frame: Frame) -> PyTree:
        return np.array(self._switches.quantile_levels)

    def range_of(self, *data: AnyArray) -> tuple[AnyArray, AnyArray]:
        return range_of_values(data[0])

    def _in_kernel(self) -> Self:
        return self._replace(q=(0.0,) * len(self.q) if isinstance(self.q, tuple) else 0.0)

    def prepare(self, frame: Frame, *data: AnyArray) -> Sorted:
        return sort_columns(data[0] - frame.origin[None])

    def evaluate(self, constants: PyTree, prepared: Sorted, weights: Array) -> Array:
        levels = constants.astype(prepared.values.dtype)
        quantiles = each_column(
            lambda c: weighted_quantiles(c.values, weights[c.order], levels), prepared, weights
        )
        return quantiles.reshape(np.shape(self.q) + quantiles.shape[1:])

    def _of_tile(self, constants: PyTree, prepared: Sorted, tile: Tile) -> Array:
        levels = constants.astype(prepared.values.dtype)[:, None]

        def of_column(column: Sorted) -> Array:
            own, values = tile.in_order(column.order), in_blocks(column.values)
            totals = own.block_totals(values.dtype)
            running = totals.cumsum(0, dtype=totals.dtype)
            total = running[-1]

            def values_at(targets: Array) -> Array:
                def one(_: None, target: Array) -> tuple[None, Array]:
                    found = _find(own, totals, running, target)
                    return None, values[found.block, found.place]

                return scan(one, None, targets)[1]

            if are_counts(totals):
                position = levels * (total - 1).astype(levels.dtype)
                below = jnp.minimum(jnp.floor(position).astype(total.dtype), total - 1)
                low, high = jnp.split(values_at(jnp.concatenate([below + 1, below + 2])), 2)
                quantiles = low + (position - below.astype(levels.dtype)) * (high - low)
            else:
                quantiles = values_at(jnp.where(levels < 1, levels * total, np.inf))
            return jnp.where(total > 0, quantiles, np.nan).T

        return column_by_column(of_column, prepared)

    def influence(self, constants: PyTree, prepared: Sorted, weights: Array) -> Array:
        """The derivative is 0, so this is the influence function with an estimated density."""
        xp, levels = namespace(prepared), constants.astype(prepared.values.dtype)
        total = weights.sum().astype(levels.dtype)
        reach = 2 * xp.sqrt(levels * (1 - levels) / total) + 1 / total
        around = xp.stack([xp.maximum(levels - reach, 0), levels, xp.minimum(levels + reach, 1)])

        def of_column(column: Sorted) -> Array:
            found = weighted_quantiles(column.values, weights[column.order], around.ravel())
            low, middle, high = found.reshape(3, 1, -1)
            above = xp.sign(column.values[:, None] - middle) / 2 + levels[None] - 0.5
            return by_row(column.order, above * (high - low) / (around[2:] - around[:1]) / total)

        return each_column(of_column, prepared, weights)


class TrimmedMean(Statistic):
    """See ``trimmed_mean``."""

    proportion: float
    columnwise = True
    _switches = Switches(in_numpy=True, pads=True, pools=True, sweeps=True)

    @property
    def name(self) -> str:
        return "trimmed mean"

    def frame(self, *data: AnyArray) -> Frame:
        return Frame(*centre_and_scale(data[0]))

    def _constants_for(self, frame: Frame) -> PyTree:
        return np.array(self.proportion)

    def _in_kernel(self) -> Self:
        return self._replace(proportion=0.0)

    def range_of(self, *data: AnyArray) -> tuple[AnyArray, AnyArray]:
        return range_of_values(data[0])

    def prepare(self, frame: Frame, *data: AnyArray) -> Sorted:
        return sort_columns((data[0] - frame.origin[None]) / frame.scale[None])

    def evaluate(self, constants: PyTree, prepared: Sorted, weights: Array) -> Array:
        def of_column(column: Sorted) -> Array:
            kept = self._kept(constants, column, weights)
            return (kept * column.values).sum() / kept.sum()

        return each_column(of_column, prepared, weights)

    def _of_tile(self, constants: PyTree, prepared: Sorted, tile: Tile) -> Array:
        def of_column(column: Sorted) -> Array:
            own, values = tile.in_order(column.order), in_blocks(column.values)
            totals = own.block_totals(values.dtype)
            running = totals.cumsum(0, dtype=totals.dtype)
            low, high = _cuts(constants, running[-1], values.dtype)

            def cut_block(_: None, cut: Array) -> tuple[None, tuple[Array, Array]]:
                found = _find(own, totals, running, cut)
                kept = _between(low, high, found.weights, found.running).astype(values.dtype)
                return None, (found.block, (kept * values[found.block].T).sum(0))

            (first, last), (head, tail) = scan(cut_block, None, jnp.stack([low, high]))[1]
            blocks = lax.iota(jnp.int32, len(totals))[:, None]
            middle = jnp.where((blocks > first) & (blocks < last), own.block_sums(values), 0).sum(0)
            whole = head + middle + jnp.where(last > first, tail, 0)
            return whole / (high - low).astype(values.dtype)

        return column_by_column(of_column, prepared)

    def influence(self, constants: PyTree, prepared: Sorted, weights: Array) -> Array:
        def of_column(column: Sorted) -> Array:
            kept, x, xp = self._kept(constants, column, weights), column.values, namespace(column)
            ends = xp.where(kept > 0, x, np.inf).min(), xp.where(kept > 0, x, -np.inf).max()
            winsorised = xp.clip(x, *ends)
            centre = xp.average(winsorised, weights=weights[column.order].astype(x.dtype))
            return by_row(column.order, (winsorised - centre) / kept.sum())

        return each_column(of_column, prepared, weights)

    def _kept(self, proportion: AnyArray, column: Sorted, weights: Array) -> Array:
        """The part of each row's weight that is not trimmed."""
        weights, dtype = weights[column.order], column.values.dtype
        running = namespace(weights).cumsum(weights)
        return _between(*_cuts(proportion, running[-1], dtype), weights, running).astype(dtype)


def _cuts(proportion: Any, total: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """Give the running weights between which rows are kept. Counts are cut at whole numbers."""
    cut = (proportion * total.astype(dtype)).astype(total.dtype)
    return cut, total - cut


def _between(low: Array, high: Array, weights: Array, running: Array) -> Array:
    xp = namespace(weights)
    return xp.maximum(xp.minimum(running, high) - xp.maximum(running - weights, low), 0)


def trimmed_mean(proportion: float) -> TrimmedMean:
    """The statistic that averages each column less ``proportion`` of its weight at either end.

    Under counts it cuts whole rows, as ``scipy.stats.trim_mean`` does.

    >>> float(jb.stats.trimmed_mean(0.2)([1, 2, 3, 4, 100]))
    3.0
    """
    if not 0 <= proportion < 0.5:
        raise ValueError(f"proportion must be at least 0 and under 0.5, not {proportion}.")
    return TrimmedMean(float(proportion))


def quantile(q: float | Sequence[float]) -> Quantile:
    """The statistic that gives the ``q``-quantile, or several, of each column.

    Under integer counts it is NumPy's default quantile of the repeated rows. Under float weights
    it is the smallest value whose share of the weight, with all below it, reaches ``q``.

    >>> jb.stats.quantile([0, 0.75, 1])([1, 2, 3, 4, 5], weights=[0, 1, 2, 1, 0])
    array([2.  , 3.25, 4.  ])
    """
    if is_traced(q):
        raise TypeError("q cannot be traced. Make it a static argument.")
    levels = as_probabilities("q", q).astype(float)
    if levels.ndim > 1 or levels.size == 0:
        raise ValueError(f"q must be a number between 0 and 1, or a list of them, not {q}.")
    return Quantile(tuple(levels.tolist()) if levels.ndim else float(levels))
