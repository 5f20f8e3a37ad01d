"""A few rows of each group of a stack, from which its frame and its range follow."""

import numpy as np
from jax import lax

from jaxboot._core.grouping import group_maxima, group_order, group_sums, run_starts
from jaxboot._core.types import AnyArray, as_float, is_traced, namespace
from jaxboot.stats import aligned
from jaxboot.weights import Design

_ROWS_SPACED = 29


def sketch(data: tuple[AnyArray, ...], design: Design) -> list[AnyArray]:
    """Return short arrays with an axis of groups after that of the rows.

    A statistic that keeps its columns apart thus treats each group as further columns. The rows are
    spaced evenly by weight. After them come the extremes, and a value that is neither 0 nor the
    greatest if there is one. Rows of weight 0 show in none of these.
    """
    groups, count = design.group_of_row, design.num_groups
    weights, xp = design.observed, namespace(data, design)
    data = lax.stop_gradient(data) if is_traced(data) else data
    rows = _spaced_rows(as_float(weights), groups, count)

    def of_array(x: AnyArray) -> AnyArray:
        x = as_float(xp.asarray(x))
        weighs = aligned(weights > 0, x)[0]

        def greatest(values: AnyArray, counts: AnyArray) -> AnyArray:
            return group_maxima(xp.where(counts, values, -np.inf), groups, count)

        high, low = greatest(x, weighs), -greatest(-x, weighs)
        other = xp.maximum(greatest(x, weighs & (x != 0) & (x != high[groups])), low)
        whole = xp.concatenate([xp.clip(x[rows], low, high), xp.stack([low, high, other])])
        return xp.where(xp.isfinite(whole), whole, 0)  # as for an empty group

    return [*map(of_array, aligned(*data))]


def _spaced_rows(weights: AnyArray, groups: AnyArray, count: int) -> AnyArray:
    xp, order = namespace(weights, groups), group_order(groups, count)
    totals = group_sums(weights, groups, count)
    # As shares, so that a light group keeps its digits beside a heavy one.
    shares = (weights / xp.where(totals > 0, totals, 1)[groups])[order]
    steps = (np.arange(_ROWS_SPACED)[:, None] + 0.5) / _ROWS_SPACED
    places = xp.searchsorted(shares.cumsum(), run_starts(1.0 * (totals > 0)) + steps)
    return xp.asarray(order)[xp.minimum(places, len(order) - 1)]
