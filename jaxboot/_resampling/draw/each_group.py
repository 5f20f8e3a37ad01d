"""The draws of the groups of ``by=``, each of which is resampled apart.

If the statistic allows it and no cluster spans two groups, all groups are drawn at once as a
*stack*: one sample that resamples within each group. Otherwise ``GroupSamples`` cuts each group's
sample out of the call's ``Rows``, and they are drawn one after another.

Either way the ``Draws`` are flat. They hold an ``origin`` and an ``estimate`` of shape (entries,),
and ``replicates`` of shape (resamples, entries), with the entries of one group after those of
another. A ``Stacked`` layout restores the statistic's shape, with a first axis of groups.

A group that is too small to resample is NaN. So is a *metric*, a column that the statistic treats
on its own, in a group where its *gaps*, or missing values, leave too few rows. The warnings about
these go into the ``Source``, which records what was learned in reading the data.
"""

from typing import cast

import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import run_where_it_lies
from jaxboot._core.execution.runner import with_progress
from jaxboot._core.inputs.labels import numbered
from jaxboot._core.inputs.options import UnfittableError
from jaxboot._core.printing import list_labels
from jaxboot._core.types import AnyArray, is_traced, namespace
from jaxboot._resampling.draw.engine import Draws, draw_replicates
from jaxboot._resampling.draw.replicators import check_replicates
from jaxboot._resampling.sample.data import Source
from jaxboot._resampling.sample.groups import Groups, Stacked, linked_groups
from jaxboot._resampling.sample.members import GroupSamples
from jaxboot._resampling.sample.missing import count_gaps
from jaxboot._resampling.sample.sample import Rows
from jaxboot._resampling.sample.stack import can_be_resampled, can_stack, stack_of
from jaxboot.stats import UserStatistic, metric_shape


def draw_groups(
    stream: AnyArray,
    rows: Rows,
    groups: Groups,
    labels: AnyArray,
    bayesian: bool,
    count: int,
    mode: Mode,
) -> tuple[Draws, Source, Groups]:
    """Draw ``count`` replicates for every group, where ``labels`` numbers each row's group.

    Return the draws, the data's ``Source`` with any new warnings, and the groups with a
    ``num_samples`` of 1 for each that was drawn and 0 for the others. A group that is too small to
    resample is NaN throughout. This is the drawing step of a bootstrap with ``by=``. ``stream``
    keys the random draws, and ``mode`` says whether the call is traced, and in which float type it
    computes.
    """
    if rows.kept is not None:
        # Rows that were omitted for their gaps lose their labels too.
        labels = labels[rows.kept]
    num_groups = len(groups.keys)
    check_replicates(count, num_groups)
    strata = rows.options.strata
    if strata is not None and not is_traced(strata):
        # As numbers, by which a permutation test can match one group's strata with another's.
        numbers = numbered("strata", strata).of_row
        rows = rows._replace(options=rows.options._replace(strata=numbers))
    # Groups that share clusters are linked, and must draw them alike. Any other group gets -1.
    links = linked_groups(labels, num_groups, rows.options.clusters)
    members = GroupSamples(stream, rows, labels, links, bayesian)
    share_no_cluster = (links < 0).all()
    if share_no_cluster and can_stack(rows, labels, num_groups):
        draws, source, groups = _all_at_once(members, groups, count, mode)
    else:
        draws, source, groups = _in_turn(members, groups, count, mode)
    return draws, source._replace(num_omitted=_num_omitted(rows)), groups


def _all_at_once(
    members: GroupSamples, groups: Groups, count: int, mode: Mode
) -> tuple[Draws, Source, Groups]:
    """Draw the groups as one stack, less any that are too small. Return as ``draw_groups`` does.

    One compiled program then serves any number of groups, which is far faster than a call for each.
    """
    rows = members.rows
    labels = members.labels
    num_groups = len(groups.keys)
    if is_traced(labels):
        is_usable = np.ones(num_groups, bool)
    else:
        is_usable = can_be_resampled(rows, labels, num_groups)
    warnings: tuple[str, ...] = ()
    if not is_usable.all():
        try:
            # Reading the first such group alone raises an error that says what is wrong with it.
            members.sample(int(is_usable.argmin()))
        except UnfittableError as reason:
            warnings = (_about_failures(groups, ~is_usable, reason),)
        is_kept = is_usable[labels]
        rows = rows.select(is_kept)
        labels = labels[is_kept]
    stack, stack_source = stack_of(members.stream, rows, labels, num_groups, members.bayesian)
    draws = draw_replicates(stack, count, mode)
    # A stack's statistic is one array, whose first axis is the groups.
    shape_in_a_group = draws.layout.shapes[0][1:]
    layout = Stacked(draws.layout.structure, (shape_in_a_group,), num_groups)
    source = members.rows.source._replace(warnings=stack_source.warnings + warnings)
    groups = groups._replace(num_samples=tuple(is_usable.astype(int).tolist()))
    return draws._replace(layout=layout), source, groups


def _in_turn(
    members: GroupSamples, groups: Groups, count: int, mode: Mode
) -> tuple[Draws, Source, Groups]:
    """Draw each group as a sample of its own, and join them. Return as ``draw_groups`` does.

    This serves any statistic, and groups that share clusters. It also gathers the groups' warnings,
    and records which entries are NaN for lack of rows.
    """
    rows = members.rows
    num_groups = len(groups.keys)
    drawn, sources, failures = _draw_each(members, groups, count, mode)
    all_warnings = (warning for source in sources.values() for warning in source.warnings)
    warnings = list(dict.fromkeys(all_warnings))  # each once, in their order
    failed = np.array([number in failures for number in range(num_groups)])
    if failures:
        warnings.append(_about_failures(groups, failed, failures[min(failures)]))
    joined = _joined(drawn, groups)
    lacking = _lacking_entries(sources, num_groups, joined.layout.size // num_groups)
    if lacking.any():
        warnings.append(_about_lacking(rows, groups, sources))
        # Most statistics are NaN on no rows already, but a total is 0.
        nans = np.where(lacking.ravel(), np.nan, 0).astype(np.float32)
        joined = joined._replace(
            estimate=joined.estimate + nans, replicates=joined.replicates + nans
        )
    groups = groups._replace(
        num_samples=tuple((~failed).astype(int).tolist()),
        lacking=tuple(np.flatnonzero(lacking).tolist()),
    )
    return joined, rows.source._replace(warnings=tuple(warnings)), groups


def _draw_each(
    members: GroupSamples, groups: Groups, count: int, mode: Mode
) -> tuple[dict[int, Draws], dict[int, Source], dict[int, UnfittableError]]:
    """Draw the groups one after another.

    Return, by the number of the group, the draws and the sources of those that could be resampled,
    and the errors of those that could not. So one group that is too small does not end the call,
    while any other error does, with a note of its group.
    """
    statistic = members.rows.statistic
    num_groups = len(groups.keys)
    drawn: dict[int, Draws] = {}
    sources: dict[int, Source] = {}
    failures: dict[int, UnfittableError] = {}

    def draw_one(number: int) -> None:
        """Draw one group, and record its draws and its source."""
        nonlocal statistic
        sample, source = members.sample(number, statistic)
        drawn[number] = draw_replicates(sample, count, mode)
        sources[number] = source
        check_replicates(count, num_groups * drawn[number].layout.size)
        used = drawn[number].samples[0].statistic
        if used._switches.on_host:
            # JAX could not trace the function, so later groups call it from Python at once.
            statistic = statistic._replace(adapted=cast(UserStatistic, used).adapted)

    for number in with_progress(range(num_groups), num_groups, "groups"):
        try:
            draw_one(number)
        except UnfittableError as error:
            failures[number] = error
        except Exception as error:
            error.add_note(f"This arose in the group {groups.labels[number]!r} of by=.")
            raise
    return drawn, sources, failures


def _about_failures(groups: Groups, failed: np.ndarray, reason: Exception) -> str:
    """Return a warning that names the ``failed`` groups, or raise an error if all have failed.

    The user sees the warning with the result. ``failed`` has a flag for each group, and ``reason``
    is the error of the first of them.
    """
    if failed.all():
        raise ValueError(f"No group of by= can be resampled. {reason}")
    return (
        f"These groups cannot be resampled, and are NaN: {groups.listed(failed.tolist())}. {reason}"
    )


def _num_omitted(rows: Rows) -> AnyArray:
    """Count the rows that were omitted for missing values, even in groups that were not drawn.

    If each metric omits only its own gaps, there is a count for each metric. The result reports
    this as ``num_omitted``.
    """
    if not (rows.omits and rows.statistic.columnwise and metric_shape(rows.arguments)):
        return rows.source.num_omitted
    gaps = count_gaps(rows.arguments) if rows.has_gaps else 0
    # The zeros give each metric a count, even if there are no gaps.
    return rows.source.num_omitted + gaps + np.zeros(metric_shape(rows.arguments), int)


def _lacking_entries(sources: dict[int, Source], num_groups: int, size: int) -> np.ndarray:
    """Flag the entries whose metric has too few rows in their group, with shape (groups, size).

    Metrics lie along the last axes of a statistic, so their flags repeat along the others. ``size``
    is the number of entries in one group. The result records these flags, since such entries are
    NaN although their group was drawn.
    """
    lacking = np.zeros((num_groups, size), bool)
    for number, source in sources.items():
        lacking[number] = np.resize(source.lacking, size)
    return lacking


def _about_lacking(rows: Rows, groups: Groups, sources: dict[int, Source]) -> str:
    """Return a warning that names each column that has too few rows in some group.

    It tells the user why those entries are NaN. A source's ``lacking`` has a flag for each metric.
    """
    names = rows.source.column_names
    labels = groups.labels
    pairs = []
    for number, source in sources.items():
        for metric in np.flatnonzero(source.lacking).tolist():
            column: int | str = metric
            if names is not None and len(names) == np.size(source.lacking):
                column = names[metric]
            pairs.append(f"column {column!r} in {labels[number]!r}")
    which = list_labels(pairs, np.ones(len(pairs)))
    return f"These have under 2 rows once missing values are omitted, and are NaN: {which}."


def _join_entries(arrays: list[AnyArray]) -> AnyArray:
    """Concatenate vectors, or tables of shape (resamples, entries), along their entries.

    ``_joined`` puts the groups' draws together by this. Every later pass runs down one entry at a
    time, so the resamples stay last in memory.
    """
    return namespace(arrays).concatenate([array.T for array in arrays]).T


def _joined(drawn: dict[int, Draws], groups: Groups) -> Draws:
    """Join the groups' draws into one, with NaN for a group that is not in ``drawn``.

    Groups that were drawn in turn then have the flat form that a stack gives. A statistic whose
    shape or labels differ between groups is refused, since its entries would not line up.
    """
    first = next(iter(drawn.values()))
    for number, own in drawn.items():
        if (own.layout, own.labels) != (first.layout, first.labels):
            raise ValueError(
                f"The statistic has the entries {first.labels or first.layout.shapes} in one "
                f"group, but {own.labels or own.layout.shapes} in {groups.labels[number]!r}."
            )
    nans = np.broadcast_to(np.nan, first.replicates.shape)
    absent = first._replace(
        estimate=first.estimate * np.nan, replicates=nans.astype(first.replicates.dtype)
    )
    each = [drawn.get(number, absent) for number in range(len(groups.keys))]
    return first._replace(
        samples=tuple(own.samples[0] for own in drawn.values()),
        layout=Stacked(first.layout.structure, first.layout.shapes, len(each)),
        origin=run_where_it_lies(_join_entries, [own.origin for own in each]),
        estimate=run_where_it_lies(_join_entries, [own.estimate for own in each]),
        replicates=run_where_it_lies(_join_entries, [own.replicates for own in each]),
    )
