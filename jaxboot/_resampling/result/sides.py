"""Find the count and the value of each side of a contrast, which its report shows by the effect.

A contrast is a result that holds an effect, such as a difference, and its sides are the control and
the treatment. A count is of units: observations, or clusters if those were resampled. An entry is
one number of the flattened statistic, and a metric is one column of the data. Metrics differ in
their counts when each omits its own missing values.
"""

import numpy as np

from jaxboot._core.execution.placement import brought_back, for_a_trace
from jaxboot._core.grouping import group_sums
from jaxboot._core.types import AnyArray, as_float, is_traced, namespace
from jaxboot._resampling.infer.influence import is_real_unit
from jaxboot._resampling.result.contents import Replicated, Sides
from jaxboot._resampling.sample.sample import Sample
from jaxboot.stats import ByMetric, by_metric, mean


def sides_of(result: Replicated, pairs: np.ndarray) -> Sides:
    """Return the counts and the estimates of the entries of ``result`` that a contrast compares.

    ``pairs`` holds the controls' entries in row 0, and the treatments' in row 1.
    """
    # As NumPy's, or for a trace in a type that it can hold.
    values = brought_back(result._estimate)
    counts = _counts(result)[pairs]
    if is_traced(result):
        values = for_a_trace(values)
    return Sides(counts, values[pairs])


def _counts(result: Replicated) -> AnyArray:
    """Count the units behind each entry: observations, or clusters if those were resampled.

    The answer is a flat row, group after group, with 0 for a group that could not be resampled.
    Units are counted in the samples, which are the data that the result keeps for each group or for
    all at once. Streamed rows were not kept, and only their number is known.
    """
    size = result._group_layout.size  # the entries of one group

    def by_entry(counts: AnyArray, is_derived: bool) -> AnyArray:
        """Spread counts with the axes (group, metric) over the flat entries.

        Metrics lie along a statistic's last axes, so their counts repeat. Entries that may each be
        made of several metrics, as those derived by ``map`` are, get the largest count.
        """
        if is_derived or size % counts.shape[1]:
            counts = counts.max(1, keepdims=True)
        return namespace(counts).tile(counts, size // counts.shape[1]).ravel()

    if result._streamed is not None:
        return by_entry(brought_back(result._streamed.num_rows), is_derived=False)

    def of_group(samples: tuple[Sample, ...], _: slice) -> AnyArray:
        """Count the units behind a group's entries, over both its samples if it has two."""
        return sum(by_entry(_num_units(s), s.derived is not None) for s in samples)  # type: ignore[return-value]

    return result._by_group_or_stack(of_group) * np.repeat(result._has_samples, size)


def _num_units(sample: Sample) -> AnyArray:
    """Count a sample's units, as (group, metric), with one column if all metrics share theirs.

    A unit counts by its frequency, and not at all if it is padding, has no weight, or lacks that
    metric. The design's scheme is what draws the units. A contrast may use one sample of all the
    groups for both its sides, and ``chosen`` then numbers the groups of this side.
    """
    counts = _counted_in_the_data(sample) if sample.num_present is None else sample.num_present
    return counts if sample.chosen is None else counts[np.array(sample.chosen)]


def _counted_in_the_data(sample: Sample) -> AnyArray:
    """Count the units of all a sample's groups. Data with covariates taken out hides its gaps."""
    design = sample.design
    scheme = design.scheme
    # A trace keeps its empty clusters as padding, which ``is_real_unit`` knows by their stratum.
    strata, _ = scheme._stratification()
    units = (as_float(scheme._observed_counts) * is_real_unit(scheme, strata))[:, None]
    # Ask as for a mean, so that a unit counts even if it adds nothing to a ratio's denominator.
    # ``ByMetric`` wraps a statistic whose metrics each omit their own missing values.
    has_gaps = isinstance(sample.statistic, ByMetric)
    present = sample._replace(statistic=by_metric(mean) if has_gaps else mean).informative_units()
    if present is not None:  # None means that every unit has weight and a value
        units = units * present
    return group_sums(units, design.group_of_unit, design.num_groups)
