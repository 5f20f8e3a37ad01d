"""The counts that a stream keeps for the default interval, in place of its rows.

Calibration corrects that interval for a small or sparse sample, and reads the statistic's
``Traits``, such as its range, from the data. A stream drops its rows, so it *tallies* them as they
pass. Tallies have axes (group, tally, metric), and add up across batches and shards. A *metric* is
one column, for a statistic that treats each column apart. Any other statistic has a single one.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxboot._core.grouping import group_sums
from jaxboot._core.types import AnyArray, Numbers, OptionalArray, Shape, namespace
from jaxboot._resampling.infer.traits import Traits
from jaxboot.stats import ByMetric, Moment, broadcastable, metric_shape


class _Tallies(NamedTuple):
    """What is counted, in the order of the tallies' second axis."""

    outcomes: AnyArray  # the trials: a mean's rows, the views behind clicks, a recall's positives
    informative: AnyArray  # the rows that hold any outcome
    # Of the rest, it matters only whether they are 0. Each is positive once a row has had:
    exceptions: AnyArray  # what a proportion could not have, such as a 0.5 in a mean
    negatives: AnyArray  # a value below 0, in any of the statistic's arguments
    zeros: AnyArray  # a first argument of 0
    positives: AnyArray  # a first argument above 0


def shape_of(statistic: Moment, example: Sequence[AnyArray], num_groups: int) -> Shape:
    """Return the shape of the tallies of data whose rows are like those of ``example``."""
    num_metrics = math.prod(metric_shape(example)) if statistic.columnwise else 1
    return num_groups, len(_Tallies._fields), num_metrics


def tally(
    statistic: Moment,
    arrays: Sequence[AnyArray],
    is_counted: AnyArray,
    groups: OptionalArray,
    num_groups: int,
) -> AnyArray:
    """Return the tallies of the rows that ``is_counted`` marks. The others may hold anything.

    A trace needs x64 to be on.
    """
    if not statistic.columnwise:
        num_rows = group_sums(is_counted.astype(np.float64), groups, num_groups)
        return of_unknown_rows(num_rows[:, None], shape_of(statistic, arrays, num_groups))
    xp = namespace(arrays, is_counted)
    of_rows = _of_each_row(statistic, arrays, is_counted)
    if groups is not None:  # one scatter serves all the tallies
        return group_sums(xp.stack(xp.broadcast_arrays(*of_rows), 1), groups, num_groups)
    outcomes, informative, *flags = of_rows
    # To find a flag is several times as fast as to count them.
    totals = outcomes.sum(0), informative.sum(0), *(flag.any(0) for flag in flags)
    return xp.stack(xp.broadcast_arrays(*totals))[None]


def _of_each_row(statistic: Moment, arrays: Sequence[AnyArray], is_counted: AnyArray) -> _Tallies:
    """Return what each row adds to each tally, in arrays that broadcast to (row, metric)."""
    xp = namespace(arrays, is_counted)
    columns = broadcastable(*arrays)
    shape = len(is_counted), *metric_shape(arrays)

    def by_metric(values: Numbers) -> AnyArray:
        """Give one value for all rows, or one for each, the axes (row, metric)."""
        return xp.broadcast_to(values, shape).reshape(shape[0], -1)

    is_present = is_counted[:, None]
    if isinstance(statistic, ByMetric):  # whose last array is 0 where an entry only fills a gap
        is_present = is_present & by_metric(arrays[-1] > 0)
    # A row's exposure is its number of trials, such as the views behind its clicks. None means 1.
    exposure = statistic._exposure(*arrays)
    outcomes = xp.where(is_present, 1.0 if exposure is None else by_metric(exposure), 0)
    # ``_is_proportion`` judges whole columns. A new first axis makes each row pass for a column.
    suits_a_proportion = statistic._is_proportion(*(x[None] for x in columns))
    has_negative = functools.reduce(operator.or_, (x < 0 for x in columns))
    return _Tallies(
        outcomes=outcomes,
        informative=outcomes > 0,
        exceptions=is_present & ~by_metric(suits_a_proportion),
        negatives=is_present & by_metric(has_negative),
        zeros=is_present & by_metric(columns[0] == 0),
        positives=is_present & by_metric(columns[0] > 0),
    )


def of_unknown_rows(num_rows: AnyArray, shape: Shape) -> AnyArray:
    """Return tallies of this ``shape`` that know only the number of rows, as (group, metric).

    Every tally is that number. So a row is one outcome, and nothing suggests a proportion or a
    bound. This serves a statistic such as a regression, and a file that was saved with no tallies.
    """
    return num_rows[:, None] + np.zeros(shape)


def traits_of(
    statistic: Moment,
    example: Sequence[AnyArray],
    tallies: AnyArray,
    num_units: AnyArray,
    estimate: AnyArray,
) -> Traits:
    """Return the traits of each number of the ``estimate``, flattened, one group after another.

    ``num_units`` counts the clusters of rows that share an id, as (group, metric), and is infinite
    with no ids. ``example`` holds a row of ones for each array of the data.
    """
    xp = namespace(tallies, num_units, estimate)
    num_metrics = tallies.shape[-1]
    # A user's statistic may mix its columns as it finishes. Its entries then rest on all of them.
    if estimate[0].size % num_metrics:
        tallies = tallies.max(-1, keepdims=True)
    counts = _Tallies._make(by_entry(each, estimate) for each in tallies.swapaxes(0, 1))
    num_informative = xp.minimum(by_entry(num_units, estimate), counts.informative)
    low, high = _range_of(statistic, example, counts)
    traits = Traits(
        num_outcomes=xp.maximum(counts.outcomes, 1),
        num_informative=xp.maximum(num_informative, 1),
        low=low,
        high=high,
        is_proportion=counts.exceptions == 0,
    )
    return Traits._make((xp.zeros(estimate.shape) + each).ravel() for each in traits)


def _range_of(
    statistic: Moment, example: Sequence[AnyArray], counts: _Tallies
) -> tuple[Numbers, Numbers]:
    """Return the limits that the statistic would have inferred from the rows, for each entry.

    It is asked about made-up rows of each kind that the tallies tell apart: those of a proportion,
    those that end at 0 on either side, and any others.
    """
    xp = namespace(counts)

    def limits_given(*values: float) -> tuple[Numbers, Numbers]:
        """Return the range of the statistic of rows that hold these values."""
        return statistic.range_of(*(np.concatenate([x * row for x in values]) for row in example))

    low, high = limits_given(-2, 3)
    if not statistic.columnwise:
        return low, high
    # Each key holds the values of some made-up rows, and its flags say which entries are like them.
    kinds = {
        (0, -2, -3): (counts.zeros > 0) & (counts.positives == 0),
        (0, 2, 3): (counts.zeros > 0) & (counts.negatives == 0),
        (0, 1): counts.exceptions == 0,
    }
    # Rows that are all 0 are of every kind, and take the limits of the last.
    for values, is_of_kind in kinds.items():
        own_low, own_high = limits_given(*values)
        low = xp.where(is_of_kind, own_low, low)
        high = xp.where(is_of_kind, own_high, high)
    return low, high


def by_entry(values: AnyArray, estimate: AnyArray) -> AnyArray:
    """Spread values with axes (group, metric) over the estimate, whose last axes are metrics."""
    return namespace(values).tile(values, estimate.size // values.size).reshape(estimate.shape)
