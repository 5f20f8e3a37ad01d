"""Summarise each group of a stack by a few rows, which show its centre, scale and range.

A stack is the data of all the groups of ``by=``, resampled in one pass. A statistic finds its frame
(the centre and scale that it takes out of the data, to keep digits) and its range from a table's
columns. Given the sketch, it finds those of all groups at once, though the groups differ in length.

The design, which describes how the rows are resampled, says which group each lies in, and its
``observed`` holds the rows' weights in the data itself.
"""

import numpy as np
from jax import lax

from jaxboot._core.grouping import group_maxima, group_order, group_sums, run_starts
from jaxboot._core.types import AnyArray, as_float, is_traced, namespace
from jaxboot.stats import broadcastable
from jaxboot.weights import Design

_ROWS_SPACED = 29  # with the three values that follow them, a sketch has 32 rows


def sketch_groups(data: tuple[AnyArray, ...], design: Design) -> list[AnyArray]:
    """Return a short array for each in ``data``, with the axes (row, group, columns...).

    A statistic that keeps its columns apart thus treats each group as further columns. The first
    rows are spaced evenly by weight. After them come the least value, the greatest, and one that is
    neither 0 nor the greatest if there is one, which shows that the data is not just 0 and one
    other value. Rows of weight 0 show in none of these.
    """
    groups = design.group_of_row
    num_groups = design.num_groups
    weights = design.observed
    xp = namespace(data, design)
    data = lax.stop_gradient(data) if is_traced(data) else data
    rows = _spaced_rows(as_float(weights), groups, num_groups)

    def greatest(values: AnyArray, where: AnyArray) -> AnyArray:
        """Return each group's greatest value among those that ``where`` marks, or else -inf."""
        return group_maxima(xp.where(where, values, -np.inf), groups, num_groups)

    def of_array(array: AnyArray) -> AnyArray:
        """Sketch one argument of the statistic, from (row, ...) to (32, group, ...)."""
        x = as_float(xp.asarray(array))
        has_weight = broadcastable(weights > 0, x)[0]
        high = greatest(x, has_weight)
        low = -greatest(-x, has_weight)
        other = xp.maximum(greatest(x, has_weight & (x != 0) & (x != high[groups])), low)
        whole = xp.concatenate([xp.clip(x[rows], low, high), xp.stack([low, high, other])])
        return xp.where(xp.isfinite(whole), whole, 0)  # an empty group has infinite extremes

    return [of_array(array) for array in broadcastable(*data)]


def _spaced_rows(weights: AnyArray, groups: AnyArray, count: int) -> AnyArray:
    """Take a systematic sample of each group's rows, in proportion to their weights.

    Return row numbers with the axes (``_ROWS_SPACED``, ``count`` groups).

    They are the typical rows of the sketch, from which each group's centre and scale are found.
    """
    xp = namespace(weights, groups)
    order = group_order(groups, count)  # the rows, group by group
    totals = group_sums(weights, groups, count)
    # As shares, so that a light group keeps its digits beside a heavy one.
    shares = (weights / xp.where(totals > 0, totals, 1)[groups])[order]
    # The running sum of the shares rises by 1 over each group that has any weight.
    running = shares.cumsum()
    group_starts = run_starts(1.0 * (totals > 0))  # an exclusive cumulative sum
    midpoints = (np.arange(_ROWS_SPACED)[:, None] + 0.5) / _ROWS_SPACED
    places = xp.searchsorted(running, group_starts + midpoints)
    return xp.asarray(order)[xp.minimum(places, len(order) - 1)]
