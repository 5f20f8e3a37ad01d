"""Each arm's count and value, which the report of a contrast shows beside the effect."""

import numpy as np

from jaxboot._core.execution.placement import brought_back, for_a_trace
from jaxboot._core.grouping import group_sums
from jaxboot._core.types import AnyArray, as_float, is_traced, namespace
from jaxboot._resampling.infer.influence import is_real_unit
from jaxboot._resampling.result.contents import Replicated, Sides
from jaxboot._resampling.sample.sample import Sample
from jaxboot.stats import ByMetric, by_metric, mean


def sides_of(result: Replicated, pairs: np.ndarray) -> Sides:
    """``pairs`` holds the result's entries that are controls, over those that are treatments."""
    values = brought_back(result._estimate)
    return Sides(
        _counts(result)[pairs], (for_a_trace(values) if is_traced(result) else values)[pairs]
    )


def _counts(result: Replicated) -> AnyArray:
    """Count the units behind each entry: observations, or clusters if those were resampled."""
    size = result._each.size

    def by_entry(counts: AnyArray, is_derived: bool) -> AnyArray:
        """Metrics lie along a statistic's last axes. What is made of several gets the largest."""
        if is_derived or size % counts.shape[1]:
            counts = counts.max(1, keepdims=True)
        return namespace(counts).tile(counts, size // counts.shape[1]).ravel()

    if result._streamed is not None:
        return by_entry(brought_back(result._streamed.num_rows), False)

    def of_group(samples: tuple[Sample, ...], _: slice) -> AnyArray:
        return sum(by_entry(_num_units(s), s.derived is not None) for s in samples)  # type: ignore[return-value]

    return result._of_all(of_group) * np.repeat(result._has_samples, size)


def _num_units(sample: Sample) -> AnyArray:
    """Return a row for each group, with the units that have each metric or that have all."""
    design, scheme = sample.design, sample.design.scheme
    units = (as_float(scheme._observed) * is_real_unit(scheme, scheme._stratification()[0]))[
        :, None
    ]
    # As a mean's, so that a unit counts even if it adds nothing to a ratio's denominator.
    has_gaps = isinstance(sample.statistic, ByMetric)
    present = sample._replace(statistic=by_metric(mean) if has_gaps else mean).informative_units()
    if present is not None:
        units = units * present
    counts = group_sums(units, design.group_of_unit, design.num_groups)
    return counts if sample.chosen is None else counts[np.array(sample.chosen)]
