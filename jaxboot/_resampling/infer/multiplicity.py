"""P-values adjusted for the number of tests, with no use of how the tests are correlated.

They serve the user's ``adjust="holm"`` and ``adjust="fdr"``, when all the numbers of a result are
tested at once. Each function takes and returns a flat array of p-values, in which NaN counts as no
test. It works on them in sorted order, and ``by_row`` then undoes the sort.
"""

import numpy as np

from jaxboot._core.grouping import by_row
from jaxboot._core.quantiles import num_defined, running_max
from jaxboot._core.types import AnyArray, namespace


def adjusted_p_values(p_values: AnyArray, adjustment: str | None) -> AnyArray:
    """Adjust by Holm's rule for "holm", not at all for None, and else for false discoveries."""
    if adjustment is None:
        return p_values
    return holm(p_values) if adjustment == "holm" else false_discovery_rate(p_values)


def holm(p_values: AnyArray) -> AnyArray:
    """Bound the chance of any false rejection, by Holm's (1979) step-down rule.

    Each sorted p-value is multiplied by the number of tests that remain, and raised to the largest
    before it.
    """
    xp = namespace(p_values)
    order = p_values.argsort()
    remaining = num_defined(p_values) - np.arange(len(order), dtype=np.int32)
    raised = running_max(remaining * p_values[order])
    return by_row(order, xp.minimum(raised, 1))


def false_discovery_rate(p_values: AnyArray) -> AnyArray:
    """Bound the expected share of false rejections, as Benjamini and Hochberg (1995) do.

    Each sorted p-value is multiplied by the number of tests over its rank, and lowered to the least
    after it.
    """
    xp = namespace(p_values)
    order = p_values.argsort()
    ranks = np.arange(1, len(order) + 1, dtype=np.int32)
    scaled = xp.nan_to_num(p_values[order] * num_defined(p_values) / ranks, nan=1)
    least_from_here_on = -running_max(-scaled[::-1])[::-1]
    return xp.where(xp.isnan(p_values), np.nan, by_row(order, xp.minimum(least_from_here_on, 1)))
