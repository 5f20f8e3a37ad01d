"""A stack: all the groups of ``by=`` as one sample, so that no step is taken group by group."""

from typing import Any, cast

import numpy as np

from jaxboot._core.execution.placement import run_where_it_lies, stays_on_device
from jaxboot._core.grouping import by_row, group_order, group_sums, run_starts
from jaxboot._core.inputs.labels import numbered
from jaxboot._core.inputs.options import check_positive
from jaxboot._core.types import AnyArray, as_float, is_traced, namespace
from jaxboot._resampling.sample.data import Source
from jaxboot._resampling.sample.groups import rows_of_each
from jaxboot._resampling.sample.missing import count_gaps
from jaxboot._resampling.sample.sample import Rows, Sample, sample_of, some_rows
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


def can_stack(rows: Rows, labels: AnyArray, count: int) -> bool:
    """Tell whether the statistic is elementwise in its sums, and the design one of segments."""
    statistic, options = rows.statistic, rows.options
    if not (isinstance(statistic, Moment) and statistic._switches.in_numpy):
        return False
    if options.blocks is not None or options.scheme is not None or stays_on_device(rows.arguments):
        return False
    if is_traced(options.columns) or (is_traced(labels) and options.columns):
        return False
    if options.frequencies is not None and as_float(options.frequencies).sum() >= 2**31 - 128:
        return False  # 32 bits may still count each group
    statistic.check(*rows.arguments)
    if rows.omits and rows.has_gaps and count_gaps(rows.arguments).any():
        return False
    width = statistic._num_terms(*rows.arguments)
    is_narrow = width <= MOST_TERMS_LOOKED_UP or width * rows.num_kept <= _TERMS_A_GROUP * count
    return is_narrow or is_traced(labels)


def can_be_resampled(rows: Rows, labels: AnyArray, count: int) -> np.ndarray:
    """Tell which groups have two rows, two observations, two clusters and some weight."""
    options, observations = rows.options, np.ones(len(labels))
    for name, column in options.weights.items():
        check_positive(name, column, or_zero=True)
    if options.frequencies is not None:
        observations = as_float(options.frequencies)
    enough = (np.bincount(labels, minlength=count) > 1) & (
        group_sums(observations, labels, count) > 1
    )
    if options.sample_weights is not None:
        enough &= group_sums(observations * options.sample_weights, labels, count) > 0
    if options.clusters is not None:
        first_rows = numbered("clusters", options.clusters).first_rows
        enough &= np.bincount(labels[first_rows], minlength=count) > 1
    return enough


def stack_of(
    stream: AnyArray, rows: Rows, labels: AnyArray, count: int, bayesian: bool
) -> tuple[Sample, Source]:
    """Each group draws from the stream, and by the numbers, that it would have on its own."""
    if (weights := rows.options.sample_weights) is not None:
        frequencies = rows.options.frequencies
        counts = np.ones(len(labels)) if frequencies is None else as_float(frequencies)
        totals, sizes = (group_sums(x, labels, count)[labels] for x in (weights * counts, counts))
        rows = rows._replace(options=rows.options._replace(sample_weights=weights * sizes / totals))
    sample, source = sample_of(stream, rows, bayesian)
    design, plain = sample.design, sample.design.scheme
    groups = namespace(labels).maximum(labels, 0)
    if design.unit_of_row is not None:
        groups = np.empty(plain.size, labels.dtype)
        groups[design.unit_of_row] = labels
    segments, shared = groups, None
    nesting = Nesting(np.arange(count, dtype=np.int32), np.zeros(count, np.int32), count)
    if plain._unbiased:
        segments, nesting, shared = _strata_in_groups(groups, count, *plain._stratification())
    splits = plain._table is None or np.bincount(groups)[groups] > SHORT_TABLE
    layout = segments, plain._table, plain._unbiased, nesting, splits, len(nesting.groups)
    scheme = segments_for(plain.size, bayesian, *layout)
    unit = "row" if design.unit_of_row is None else "cluster"
    warnings = scheme._warnings(unit) if plain._unbiased else ()
    design = design._replace(scheme=scheme, valid=design.valid & (labels >= 0).all())
    return sample._replace(design=design, shared_strata=shared), source._replace(warnings=warnings)


def _strata_in_groups(
    groups: AnyArray, count: int, strata: AnyArray, num_strata: int
) -> tuple[AnyArray, Nesting, AnyArray]:
    """Return each unit's segment, how those lie in the groups, and the stratum of each."""
    of_unit, first_units, *_ = numbered("strata", groups.astype(np.int64) * num_strata + strata)
    order = group_order(groups[first_units], count)
    owners, numbers = groups[first_units[order]], np.arange(len(order), dtype=np.int32)
    within = numbers - run_starts(np.bincount(owners))[owners]
    nesting = Nesting(owners.astype(np.int32), within.astype(np.int32), count)
    return by_row(order, numbers)[of_unit], nesting, strata[first_units[order]]


def unstack(stack: Sample, is_wanted: np.ndarray) -> list[Sample | None]:
    """Return a sample of its own for each wanted group of the stack, or of those it has chosen."""
    design, count = stack.design, stack.design.num_groups
    numbers = range(count) if stack.chosen is None else stack.chosen
    estimates = stack.value.reshape(len(numbers), -1)
    members: Any = None
    if not is_traced(design):
        owners = design.group_of_row, design.group_of_unit, design.scheme._nesting.groups
        members = [rows_of_each(np.asarray(groups), count) for groups in owners]

    def member(place: int) -> Sample:
        number = numbers[place]
        if members is None or len(members[1][number]) < 2:
            own = _masked(stack, number)
        else:
            own = _cut(stack, *(each[number] for each in members))
        return own._replace(
            stream=substream(stack.stream, number, GROUP_BRANCH),
            estimate=estimates[place],
            ties=None,
            chosen=None,
        )

    return [member(place) if wanted else None for place, wanted in enumerate(is_wanted)]


def _cut(stack: Sample, rows: np.ndarray, units: np.ndarray, segments: np.ndarray) -> Sample:
    design, whole = stack.design, cast(Segments, stack.design.scheme)
    strata = np.asarray(whole.strata[units] - segments[0]) if whole._unbiased else None
    frequencies = None if whole._table is None else np.asarray(whole._table[units])
    scheme = scheme_for(len(units), whole._switches.smooth, strata, frequencies, whole._unbiased)
    data, multipliers = run_where_it_lies(some_rows, (stack.data, design.multipliers), rows)
    unit_of_row = None
    if design.unit_of_row is not None:
        unit_of_row = np.searchsorted(units, design.unit_of_row[rows]).astype(np.int32)
    shared = None if stack.shared_strata is None else stack.shared_strata[segments]
    own = Design(scheme, unit_of_row, None, multipliers)
    return stack._replace(data=data, design=own, shared_strata=shared)


def _masked(stack: Sample, number: int) -> Sample:
    """Give the other groups' units no observations, where a group cannot be cut out."""
    design, whole = stack.design, cast(Segments, stack.design.scheme)
    is_own = design.group_of_unit == number
    frequencies = is_own if whole._table is None else is_own * whole._table
    strata = shared = None
    if whole._unbiased:
        strata, shared = stack.shared_strata[whole.strata], np.arange(whole.num_strata)
    options = whole._switches.smooth, strata, frequencies, whole._unbiased
    scheme = segments_for(
        whole.size, *options, num_strata=whole.num_strata if whole._unbiased else 1
    )
    return stack._replace(design=design._replace(scheme=scheme), shared_strata=shared)
