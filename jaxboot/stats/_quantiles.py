"""Weighted quantiles and trimmed means, which are statistics of sorted data.

``prepare`` sorts each column once, after taking out an origin and a scale (the ``Frame``) so that
float32 keeps its digits. The bootstrap puts those back. A resample is one weight a row, so it only
needs the running sum of its weights in sorted order. Integer weights are *counts*, and act as
repeated rows.

``evaluate`` takes one resample. ``_evaluate_tile`` takes a *tile*, which holds the weights of a
batch of resamples along the last axis, with the sorted rows cut into *blocks* of equal length. It
searches the blocks' totals, and then the rows of just one block. ``influence`` gives the effect of
a unit of weight on each row, which intervals such as BCa need.

The levels and the trimmed proportion reach these methods as their ``constants``. ``_in_kernel``
blanks them in the statistic itself, so that new values compile nothing.
"""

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

# Two floats subtract exactly if they are this many times further from 0 than from each other.
_EXACT_OFFSET = 4
# The density at a quantile is estimated over this many standard errors of its level on either side.
_DENSITY_BANDWIDTH = 2


class Sorted(NamedTuple):
    """Each column in rising order, and the row that each entry came from."""

    values: AnyArray
    order: AnyArray


def sort_columns(x: AnyArray) -> Sorted:
    """Sort each column along the first axis. A column that holds any NaN becomes all NaN."""
    xp = namespace(x)
    order = xp.argsort(x, axis=0).astype(np.int32)
    values = xp.take_along_axis(x, order, axis=0)
    # NaN sorts last, where it would leave most order statistics looking plausible.
    return Sorted(xp.where(xp.isnan(values[-1:]), np.nan, values), order)


def each_column(function: Callable[[PyTree], Array], prepared: PyTree, weights: AnyArray) -> Any:
    """Apply ``function`` to each column of ``prepared``, a tuple of arrays of shape (rows, ...).

    ``function`` gets the same tuple with a vector in place of each array. The columns' axes come
    last in the result. ``weights`` only helps to choose between a loop in NumPy and ``vmap``. So a
    statistic that is written for one sorted column serves any number.
    """
    columns = jax.tree.map(lambda array: array.reshape(len(array), -1), prepared)
    if namespace(prepared, weights) is np:
        num_columns = jax.tree.leaves(columns)[0].shape[1]
        of_each = []
        for i in range(num_columns):
            column = jax.tree.map(itemgetter((..., i)), columns)
            of_each.append(function(column))
        results: AnyArray = np.stack(of_each, -1)
    else:
        results = jax.vmap(function, in_axes=1, out_axes=-1)(columns)
    return results.reshape(results.shape[:-1] + prepared[0].shape[1:])


def are_counts(weights: Array) -> bool:
    """Tell whether weights are integers, under which a quantile interpolates as NumPy's does."""
    return jnp.issubdtype(weights.dtype, jnp.integer)


def _interpolation_rank(levels: Array, total: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """Return where NumPy's default quantiles lie among ``total`` sorted values, counting from 0.

    The first result is that position as a float, and the second is the whole rank at or below it.
    """
    xp = namespace(levels, total)
    position = levels * (total - 1).astype(dtype)
    return position, xp.minimum(xp.floor(position).astype(total.dtype), total - 1)


def weighted_quantiles(values: AnyArray, weights: Array, levels: Array) -> Array:
    """Return a quantile of the sorted ``values`` for each level, or NaN if nothing has weight.

    Under counts it interpolates between order statistics of the repeated rows, as NumPy does by
    default. Under float weights it inverts the weighted distribution function. These are types 7
    and 1 of Hyndman and Fan (1996).
    """
    xp = namespace(values, weights, levels)
    running = xp.cumsum(weights)
    total = running[-1]

    def order_statistics(ranks: Array) -> Array:
        num_rows_before = (running[None] <= ranks[:, None]).sum(1)
        return values[xp.minimum(num_rows_before, len(values) - 1)]

    if are_counts(weights):
        position, rank = _interpolation_rank(levels, total, values.dtype)
        next_rank = xp.minimum(rank + 1, total - 1)
        low = order_statistics(rank)
        high = order_statistics(next_rank)
        quantiles = low + (position - rank.astype(values.dtype)) * (high - low)
    else:
        # A parallel running sum may wobble by a rounding, even across rows of weight 0, so only
        # rows that have weight may be chosen.
        present = weights > 0
        last = len(values) - 1 - xp.argmax(present[::-1])
        reached = present[None] & (running[None] >= (levels * total)[:, None])
        first = xp.where(reached, xp.arange(len(values))[None], last).min(1)
        quantiles = values[xp.where(levels < 1, first, last)]
    return xp.where(total > 0, quantiles, np.nan)


class _Found(NamedTuple):
    """The row at which each resample's running weight reaches a target."""

    block: Array  # (resamples,): the block that holds the row
    weights: Array  # (rows of a block, resamples): the weights in that block
    running: Array  # the weight up to and including each of those rows, earlier blocks too
    place: Array  # (resamples,): the row's place within the block


def _first_to_reach(weights: Array, running: Array, target: Array) -> Array:
    """Return, for each resample, the first row with weight whose running sum reaches the target.

    ``weights`` and ``running`` are (rows, resamples). If no row reaches it, as may happen by
    rounding, the answer is the last row with weight.
    """
    rows = lax.iota(jnp.int32, len(weights))[:, None]
    present = weights > 0
    last = jnp.where(present, rows, 0).max(0)
    return jnp.where(present & (running >= target), rows, last).min(0)


def _find(tile: Tile, totals: Array, running: Array, target: Array) -> _Found:
    """Find where each resample's running weight reaches its target: first the block, then the row.

    ``tile`` is in sorted order. ``totals`` holds each block's weight and ``running`` their
    cumulative sum, both as (blocks, resamples).
    """
    block = _first_to_reach(totals, running, target)
    before = jnp.take_along_axis(running - totals, block[None], 0)
    # These are the weights in each resample's own block, stored so that XLA computes them once.
    weights = stored(lambda: tile.of_blocks(block).astype(totals.dtype))
    within = before + weights.cumsum(0, dtype=weights.dtype)
    return _Found(block, weights, within, _first_to_reach(weights, within, target))


def _sorted_blocks(tile: Tile, column: Sorted) -> tuple[Tile, Array, Array, Array]:
    """Lay out a column and a tile's weights in sorted blocks.

    Returns the sorted tile, the values as (blocks, rows of a block), and the blocks' total weights
    and the cumulative sum of those, both as (blocks, resamples). ``_find`` searches them for a
    quantile or a trimmed mean's cut.
    """
    sorted_tile = tile.in_order(column.order)
    values = in_blocks(column.values)
    totals = sorted_tile.block_totals(values.dtype)
    return sorted_tile, values, totals, totals.cumsum(0, dtype=totals.dtype)


class Quantile(Statistic):
    """Quantiles of each column. See ``quantile``."""

    q: float | tuple[float, ...]
    columnwise = True

    @cached_property
    def _switches(self) -> Switches:  # type: ignore[override]
        """List the shortcuts that the bootstrap may take.

        It may run in NumPy, pad with rows of weight 0, merge equal rows and call
        ``_evaluate_tile``. Given the levels, it may also draw each quantile's rank directly, with
        no weights.
        """
        levels = self.q if isinstance(self.q, tuple) else (self.q,)
        return Switches(
            takes_numpy=True,
            allows_padding=True,
            pools_ties=True,
            sweeps_sorted_rows=True,
            quantile_levels=levels,
        )

    @property
    def name(self) -> str:
        """The name that summaries and messages show."""
        return "median" if self.q == 0.5 else f"quantile {self.q}"

    def frame(self, *data: AnyArray) -> Frame:
        """Take a column's minimum as its origin if that is far from 0 compared with its range.

        Only then is the subtraction sure to round nothing. Other columns are left as they are.
        """
        low, high = extremes(data[0])
        xp = namespace(low)
        return Frame(xp.where(xp.abs(low) > _EXACT_OFFSET * (high - low), low, 0))

    def _constants_for(self, frame: Frame) -> PyTree:
        """Return the levels as a vector, which the other methods get as ``constants``."""
        return np.array(self._switches.quantile_levels)

    def range_of(self, *data: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the limits that intervals keep to, which are those of the column's values.

        A column whose minimum is exactly 0 is taken to be never negative, and one of zeros and ones
        to lie in [0, 1]. Other limits are infinite.
        """
        return range_of_values(data[0])

    def _in_kernel(self) -> Self:
        """Return the copy that compiled code gets, which keeps only the shape of the levels."""
        return self._replace(q=(0.0,) * len(self.q) if isinstance(self.q, tuple) else 0.0)

    def prepare(self, frame: Frame, *data: AnyArray) -> Sorted:
        """Take out the frame's origin and sort each column, once for all resamples."""
        return sort_columns(data[0] - frame.origin[None])

    def evaluate(self, constants: PyTree, prepared: Sorted, weights: Array) -> Array:
        """Return one resample's quantiles, as (levels, columns...). A scalar ``q`` has no axis."""
        levels = constants.astype(prepared.values.dtype)

        def of_column(column: Sorted) -> Array:
            return weighted_quantiles(column.values, weights[column.order], levels)

        quantiles = each_column(of_column, prepared, weights)
        return quantiles.reshape(np.shape(self.q) + quantiles.shape[1:])

    def _evaluate_tile(self, constants: PyTree, prepared: Sorted, tile: Tile) -> Array:
        """Return ``weighted_quantiles`` for a whole tile, as (resamples, levels, columns).

        Each column sorts the rows in its own way, so a compiled loop takes them one at a time.
        """
        levels = constants.astype(prepared.values.dtype)[:, None]

        def of_column(column: Sorted) -> Array:
            sorted_tile, values, totals, running = _sorted_blocks(tile, column)
            total = running[-1]

            def values_at(targets: Array) -> Array:
                """Find the values where the running weight reaches (targets, resamples)."""

                def value_at(_: None, target: Array) -> tuple[None, Array]:
                    found = _find(sorted_tile, totals, running, target)
                    return None, values[found.block, found.place]

                return scan(value_at, None, targets)[1]

            if are_counts(totals):
                position, rank = _interpolation_rank(levels, total, levels.dtype)
                # The value of rank r, from 0, is where the running count reaches r + 1.
                low, high = jnp.split(values_at(jnp.concatenate([rank + 1, rank + 2])), 2)
                quantiles = low + (position - rank.astype(levels.dtype)) * (high - low)
            else:
                # An infinite target is never reached, and so gives the last row with weight.
                quantiles = values_at(jnp.where(levels < 1, levels * total, np.inf))
            return jnp.where(total > 0, quantiles, np.nan).T

        return column_by_column(of_column, prepared)

    def influence(self, constants: PyTree, prepared: Sorted, weights: Array) -> Array:
        """Return the influence function over the total weight, as (rows, levels, columns...).

        A sample quantile moves in steps, so its derivative is 0 and of no use. The influence
        function is ``(q - [x < quantile]) / density``, in which a tie counts as half. One over the
        density is estimated by the slope of the quantile function between two nearby levels
        (Siddiqui, 1960). ``by_row`` puts the sorted values back in the order of the rows.
        """
        xp = namespace(prepared)
        levels = constants.astype(prepared.values.dtype)
        total = weights.sum().astype(levels.dtype)
        # The last term keeps the two levels apart even at a level of 0 or 1.
        bandwidth = _DENSITY_BANDWIDTH * xp.sqrt(levels * (1 - levels) / total) + 1 / total
        lower_levels = xp.maximum(levels - bandwidth, 0)
        upper_levels = xp.minimum(levels + bandwidth, 1)
        around = xp.stack([lower_levels, levels, upper_levels])

        def of_column(column: Sorted) -> Array:
            found = weighted_quantiles(column.values, weights[column.order], around.ravel())
            low, middle, high = found.reshape(3, 1, -1)
            score = xp.sign(column.values[:, None] - middle) / 2 + levels[None] - 0.5
            return by_row(column.order, score * (high - low) / (around[2:] - around[:1]) / total)

        return each_column(of_column, prepared, weights)


class TrimmedMean(Statistic):
    """The mean of each column less a share of its weight at either end. See ``trimmed_mean``."""

    proportion: float
    columnwise = True
    # The bootstrap may take the same shortcuts as for a quantile, except drawing ranks directly.
    _switches = Switches(
        takes_numpy=True, allows_padding=True, pools_ties=True, sweeps_sorted_rows=True
    )

    @property
    def name(self) -> str:
        """The name that summaries and messages show."""
        return "trimmed mean"

    def frame(self, *data: AnyArray) -> Frame:
        """Take out each column's typical value and spread, so that float32 sums keep digits."""
        return Frame(*centre_and_scale(data[0]))

    def _constants_for(self, frame: Frame) -> PyTree:
        """Return the trimmed proportion, which the other methods get as ``constants``."""
        return np.array(self.proportion)

    def _in_kernel(self) -> Self:
        """Return the copy that compiled code gets, which is the same for every proportion."""
        return self._replace(proportion=0.0)

    def range_of(self, *data: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the limits that intervals keep to, which are those of the column's values.

        A column whose minimum is exactly 0 is taken to be never negative, and one of zeros and ones
        to lie in [0, 1]. Other limits are infinite.
        """
        return range_of_values(data[0])

    def prepare(self, frame: Frame, *data: AnyArray) -> Sorted:
        """Centre, scale and sort each column, once for all resamples."""
        return sort_columns((data[0] - frame.origin[None]) / frame.scale[None])

    def evaluate(self, constants: PyTree, prepared: Sorted, weights: Array) -> Array:
        """Return each column's mean under the part of one resample's weights that is kept."""

        def of_column(column: Sorted) -> Array:
            kept = self._kept(constants, column, weights)
            return (kept * column.values).sum() / kept.sum()

        return each_column(of_column, prepared, weights)

    def _evaluate_tile(self, constants: PyTree, prepared: Sorted, tile: Tile) -> Array:
        """Return the trimmed means of a whole tile, as (resamples, columns).

        Only the two blocks in which the cuts fall are trimmed row by row. Those between them are
        kept whole.
        """

        def of_column(column: Sorted) -> Array:
            sorted_tile, values, totals, running = _sorted_blocks(tile, column)
            low, high = _cuts(constants, running[-1], values.dtype)

            def cut_block(_: None, cut: Array) -> tuple[None, tuple[Array, Array]]:
                """Give the block in which a cut falls, and the weighted sum that it keeps."""
                found = _find(sorted_tile, totals, running, cut)
                kept = _between(low, high, found.weights, found.running).astype(values.dtype)
                return None, (found.block, (kept * values[found.block].T).sum(0))

            _, (cut_blocks, cut_sums) = scan(cut_block, None, jnp.stack([low, high]))
            first, last = cut_blocks
            first_sum, last_sum = cut_sums
            blocks = lax.iota(jnp.int32, len(totals))[:, None]
            is_inner = (blocks > first) & (blocks < last)
            # ``block_sums`` adds up weight times value in each block.
            inner_sum = jnp.where(is_inner, sorted_tile.block_sums(values), 0).sum(0)
            # A block that holds both cuts must count only once.
            kept_sum = first_sum + inner_sum + jnp.where(last > first, last_sum, 0)
            return kept_sum / (high - low).astype(values.dtype)

        return column_by_column(of_column, prepared)

    def influence(self, constants: PyTree, prepared: Sorted, weights: Array) -> Array:
        """Return each row's winsorised value less the winsorised mean, over the kept weight.

        ``by_row`` puts the sorted values back in the order of the rows.
        """

        def of_column(column: Sorted) -> Array:
            xp = namespace(column)
            x = column.values
            kept = self._kept(constants, column, weights)
            least_kept = xp.where(kept > 0, x, np.inf).min()
            greatest_kept = xp.where(kept > 0, x, -np.inf).max()
            winsorised = xp.clip(x, least_kept, greatest_kept)
            centre = xp.average(winsorised, weights=weights[column.order].astype(x.dtype))
            return by_row(column.order, (winsorised - centre) / kept.sum())

        return each_column(of_column, prepared, weights)

    def _kept(self, proportion: AnyArray, column: Sorted, weights: Array) -> Array:
        """Return the part of each row's weight that is not trimmed, in sorted order."""
        dtype = column.values.dtype
        in_order = weights[column.order]
        running = namespace(in_order).cumsum(in_order)
        low, high = _cuts(proportion, running[-1], dtype)
        return _between(low, high, in_order, running).astype(dtype)


def _cuts(proportion: Any, total: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """Give the running weights between which rows are kept. Counts are cut at whole numbers."""
    cut = (proportion * total.astype(dtype)).astype(total.dtype)
    return cut, total - cut


def _between(low: Array, high: Array, weights: Array, running: Array) -> Array:
    """Return how much of each row's weight lies between the running weights ``low`` and ``high``.

    A row spans the interval from ``running - weights`` to ``running``.
    """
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
