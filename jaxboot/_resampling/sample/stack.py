"""Treat all the groups of ``by=`` as one sample, a stack, so that no step is taken group by group.

A sample is data with its statistic, its random stream and its design. The design's scheme draws a
weight for each unit, which is a row or a cluster. A row's weight is its unit's, times any fixed
multiplier. A stack's scheme resamples within segments. A segment is a group, or with ``strata=``
one stratum of one group, and a ``Nesting`` says which group each lies in.

Only a moment statistic is stacked. It is a function of the weighted sums of some terms, such as x
and x squared, and so can be finished for all groups at once.

Throughout, ``Rows`` holds the call's data, statistic and options, ``labels`` holds each row's group
number, and ``count`` is the number of groups.
"""

from typing import cast

import numpy as np

from jaxboot._core.execution.placement import run_where_it_lies, stays_on_device
from jaxboot._core.grouping import by_row, group_order, group_sums, run_starts
from jaxboot._core.inputs.labels import numbered
from jaxboot._core.inputs.options import check_positive
from jaxboot._core.types import AnyArray, as_float, is_traced, namespace
from jaxboot._resampling.sample.data import Source
from jaxboot._resampling.sample.groups import rows_of_each
from jaxboot._resampling.sample.missing import count_gaps
from jaxboot._resampling.sample.sample import Rows, Sample, sample_of, select_rows
from jaxboot.random import substream
from jaxboot.stats import Moment
from jaxboot.weights import (
    GROUP_BRANCH,
    MOST_TERMS_LOOKED_UP,
    SHORT_TABLE,
    Design,
    Nesting,
    Segments,
    scheme_for,
    segments_for,
)

# A wide table is summed faster a group at a time, once a group has this many terms in all.
_TERMS_A_GROUP = 2**9
# A stack counts the observations of all groups together in 32 bits. The limit stops one
# float32 step short of 2**31, since the total is checked in floating point.
_MOST_OBSERVATIONS = 2**31 - 128


def can_stack(rows: Rows, labels: AnyArray, count: int) -> bool:
    """Tell whether the groups can be drawn as a stack, and whether that is the faster way.

    If not, they are drawn one at a time. The statistic must be elementwise in its sums, the design
    one of segments, and the data have no missing values that only some of its columns omit.
    """
    statistic, options = rows.statistic, rows.options
    # Those that also run in NumPy are the built-in ones that are elementwise in their sums.
    if not (isinstance(statistic, Moment) and statistic._switches.takes_numpy):
        return False
    if options.blocks is not None or options.scheme is not None or stays_on_device(rows.arguments):
        return False
    if is_traced(options.columns) or (is_traced(labels) and options.columns):
        return False
    frequencies = options.frequencies
    if frequencies is not None and as_float(frequencies).sum() >= _MOST_OBSERVATIONS:
        return False  # 32 bits may still be enough for each group alone
    statistic.check(*rows.arguments)
    if rows.omits and rows.has_gaps and count_gaps(rows.arguments).any():
        return False
    width = statistic._num_terms(*rows.arguments)
    # A stack looks up the drawn rows of a narrow table of terms. A wide one needs a product with
    # the weights, and is stacked only if the groups are small, or are traced and cannot be cut out.
    is_narrow = width <= MOST_TERMS_LOOKED_UP or width * rows.num_kept <= _TERMS_A_GROUP * count
    return is_narrow or is_traced(labels)


def can_be_resampled(rows: Rows, labels: AnyArray, count: int) -> np.ndarray:
    """Tell which groups have two rows, two observations, two clusters and some weight.

    The others are left out of the stack, and come out as NaN with a warning. The answer has a flag
    for each group.
    """
    options = rows.options
    observations = np.ones(len(labels))
    for name, column in options.weights.items():
        check_positive(name, column, or_zero=True)
    if options.frequencies is not None:
        observations = as_float(options.frequencies)
    enough = np.bincount(labels, minlength=count) > 1
    enough &= group_sums(observations, labels, count) > 1
    if options.sample_weights is not None:
        enough &= group_sums(observations * options.sample_weights, labels, count) > 0
    if options.clusters is not None:
        first_rows = numbered("clusters", options.clusters).first_rows
        enough &= np.bincount(labels[first_rows], minlength=count) > 1
    return enough


def stack_of(
    stream: AnyArray, rows: Rows, labels: AnyArray, count: int, bayesian: bool
) -> tuple[Sample, Source]:
    """Return the stack of all groups, and what its result must know of the user's data.

    The rows are first read as one plain sample, whose scheme is then replaced by one of segments.
    Each group draws the same random numbers as it would as a sample of its own. The stack's
    ``shared_strata`` gives each segment's stratum as the whole call numbers them, so that a
    permutation test can match strata between groups.
    """
    sample, source = sample_of(stream, _with_weights_scaled_by_group(rows, labels, count), bayesian)
    design = sample.design
    plain = design.scheme
    has_strata = plain._has_unbiased_variance  # only strata make a scheme unbiased here

    # A trace marks a bad label with -1, which makes the design invalid below.
    group_of_unit = namespace(labels).maximum(labels, 0)
    if design.unit_of_row is not None:
        group_of_unit = np.empty(plain.size, labels.dtype)
        group_of_unit[design.unit_of_row] = labels
    if has_strata:
        strata, num_strata = plain._stratification()
        segments, nesting, shared = _strata_in_groups(group_of_unit, count, strata, num_strata)
    else:
        segments = group_of_unit
        nesting = Nesting(np.arange(count, dtype=np.int32), np.zeros(count, np.int32), count)
        shared = None

    # To split is to draw the observations of a unit of low frequency one by one, and not by one
    # binomial or gamma draw. As on its own, a group with frequencies does so only if it has over
    # SHORT_TABLE units.
    splits = plain._frequencies is None or np.bincount(group_of_unit)[group_of_unit] > SHORT_TABLE
    scheme = segments_for(
        plain.size,
        bayesian,
        strata=segments,
        frequencies=plain._frequencies,
        unbiased=has_strata,
        nesting=nesting,
        splits=splits,
        num_strata=len(nesting.groups),
    )
    unit = "row" if design.unit_of_row is None else "cluster"
    warnings = scheme._warnings(unit) if has_strata else ()
    design = design._replace(scheme=scheme, valid=design.valid & (labels >= 0).all())
    return sample._replace(design=design, shared_strata=shared), source._replace(warnings=warnings)


def _with_weights_scaled_by_group(rows: Rows, labels: AnyArray, count: int) -> Rows:
    """Scale any sample weights to average 1 over the observations of each group.

    A group on its own would have them scaled so, and must give the same result in a stack.
    """
    weights, frequencies = rows.options.sample_weights, rows.options.frequencies
    if weights is None:
        return rows
    counts = np.ones(len(labels)) if frequencies is None else as_float(frequencies)
    totals = group_sums(weights * counts, labels, count)[labels]
    sizes = group_sums(counts, labels, count)[labels]
    return rows._replace(options=rows.options._replace(sample_weights=weights * sizes / totals))


def _strata_in_groups(
    groups: AnyArray, count: int, strata: AnyArray, num_strata: int
) -> tuple[AnyArray, Nesting, AnyArray]:
    """Make a segment of each stratum of each group, given each unit's group and stratum.

    Return each unit's segment, how the segments lie in the groups, and each segment's stratum.
    Segments are numbered group by group. Each group is to be resampled within its own strata, so
    these are the parts that the stack's scheme draws apart.
    """
    cells = numbered("strata", groups.astype(np.int64) * num_strata + strata)
    order = group_order(groups[cells.first_rows], count)
    first_units = cells.first_rows[order]  # of each segment
    group_of_segment = groups[first_units]
    segments = np.arange(len(order), dtype=np.int32)
    # Each segment's number within its own group, from 0.
    within_group = segments - run_starts(np.bincount(group_of_segment))[group_of_segment]
    nesting = Nesting(group_of_segment.astype(np.int32), within_group.astype(np.int32), count)
    segment_of_cell = by_row(order, segments)  # the inverse of the permutation
    return segment_of_cell[cells.of_row], nesting, strata[first_units]


def unstack(stack: Sample, is_wanted: np.ndarray) -> list[Sample | None]:
    """Split a stack into a sample for each group, with None for those that are not wanted.

    The groups are all of the stack's, or those in ``stack.chosen`` if it is one side of a contrast,
    such as the controls of a difference. ``is_wanted`` has an entry for each of them.

    Work that takes one group at a time needs this, such as ``map``, a studentized interval or a
    permutation test.
    """
    design, count = stack.design, stack.design.num_groups
    numbers = range(count) if stack.chosen is None else stack.chosen
    estimates = stack.value.reshape(len(numbers), -1)
    can_cut = not is_traced(design)
    if can_cut:
        rows = rows_of_each(np.asarray(design.group_of_row), count)
        units = rows_of_each(np.asarray(design.group_of_unit), count)
        segments = rows_of_each(np.asarray(design.scheme._nesting.groups), count)

    def member(place: int) -> Sample:
        """Return the group at this place, with its estimate and the stream that it drew from."""
        number = numbers[place]
        if can_cut and len(units[number]) >= 2:
            own = _cut(stack, rows[number], units[number], segments[number])
        else:
            own = _masked(stack, number)
        return own._replace(
            stream=substream(stack.stream, number, GROUP_BRANCH),
            estimate=estimates[place],
            ties=None,
            chosen=None,
            num_present=None if stack.num_present is None else stack.num_present[number][None],
        )

    return [member(place) if wanted else None for place, wanted in enumerate(is_wanted)]


def _cut(stack: Sample, rows: np.ndarray, units: np.ndarray, segments: np.ndarray) -> Sample:
    """Cut one group out of a stack, given the sorted numbers of its rows, units and segments.

    The group gets a plain scheme of its own, with its units and strata numbered from 0 again. The
    stack's scheme shows how it was made: its weights are continuous if it is Bayesian, and its
    variance is unbiased if the user gave strata.
    """
    design = stack.design
    whole = cast(Segments, design.scheme)
    strata = np.asarray(whole.strata[units] - segments[0]) if whole._has_unbiased_variance else None
    frequencies = None if whole._frequencies is None else np.asarray(whole._frequencies[units])
    scheme = scheme_for(
        len(units),
        whole._switches.has_continuous_weights,
        strata,
        frequencies,
        whole._has_unbiased_variance,
    )
    data, multipliers = run_where_it_lies(select_rows, (stack.data, design.multipliers), rows)
    unit_of_row = None
    if design.unit_of_row is not None:
        unit_of_row = np.searchsorted(units, design.unit_of_row[rows]).astype(np.int32)
    shared = None if stack.shared_strata is None else stack.shared_strata[segments]
    own = Design(scheme, unit_of_row, multipliers=multipliers)
    return stack._replace(data=data, design=own, shared_strata=shared)


def _masked(stack: Sample, number: int) -> Sample:
    """Return one group that cannot be cut out, as all the units with frequency 0 for the others.

    Traced labels give a group no known size, and a group of under two units has no scheme of its
    own. The new scheme is Bayesian if the stack's weights are continuous. Its strata are the whole
    call's, which ``shared_strata`` gives for each segment.
    """
    design = stack.design
    whole = cast(Segments, design.scheme)
    is_own = design.group_of_unit == number
    frequencies = is_own if whole._frequencies is None else is_own * whole._frequencies
    strata = shared = None
    num_strata = 1
    if whole._has_unbiased_variance:  # it has strata
        num_strata = whole.num_strata
        strata = stack.shared_strata[whole.strata]
        shared = np.arange(num_strata)
    bayesian = whole._switches.has_continuous_weights
    scheme = segments_for(
        whole.size,
        bayesian,
        strata,
        frequencies,
        whole._has_unbiased_variance,
        num_strata=num_strata,
    )
    return stack._replace(design=design._replace(scheme=scheme), shared_strata=shared)
