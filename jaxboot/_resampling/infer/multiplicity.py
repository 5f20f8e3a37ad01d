"""P-values adjusted for their number, whatever their correlation. NaN counts as no test."""

import numpy as np

from jaxboot._core.grouping import by_row
from jaxboot._core.quantiles import num_defined, running_max
from jaxboot._core.types import AnyArray, namespace


def adjusted(p_values: AnyArray, adjustment: str | None) -> AnyArray:
    if adjustment is None:
        return p_values
    return holm(p_values) if adjustment == "holm" else false_discovery_rate(p_values)


def holm(p_values: AnyArray) -> AnyArray:
    """Hold the chance of any false rejection, by Holm's (1979) step-down rule."""
    xp, order = namespace(p_values), p_values.argsort()
    remaining = num_defined(p_values) - np.arange(len(order), dtype=np.int32)
    raised = running_max(remaining * p_values[order])
    return by_row(order, xp.minimum(raised, 1))


def false_discovery_rate(p_values: AnyArray) -> AnyArray:
    """Hold the expected share of false rejections, as Benjamini and Hochberg (1995) do."""
    xp, order = namespace(p_values), p_values.argsort()
    places = np.arange(1, len(order) + 1, dtype=np.int32)
    scaled = xp.nan_to_num(p_values[order] * num_defined(p_values) / places, nan=1)
    raised = -running_max(-scaled[::-1])[::-1]
    return xp.where(xp.isnan(p_values), np.nan, by_row(order, xp.minimum(raised, 1)))
