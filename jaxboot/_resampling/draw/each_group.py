"""The draws of the groups of ``by=``: all at once as a stack, or else one group after another."""

from typing import cast

import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import run_where_it_lies
from jaxboot._core.execution.runner import Runner
from jaxboot._core.inputs.labels import numbered
from jaxboot._core.inputs.options import UnfittableError
from jaxboot._core.printing import some_of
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
    """A group that is too small to resample is NaN throughout."""
    labels, num_groups = labels if rows.kept is None else labels[rows.kept], len(groups.keys)
    check_replicates(count, num_groups)
    if (strata := rows.options.strata) is not None and not is_traced(strata):
        # As numbers, by which a permutation test can match one group's strata with another's.
        numbers = numbered("strata", strata).of_row
        rows = rows._replace(options=rows.options._replace(strata=numbers))
    links = linked_groups(labels, num_groups, rows.options.clusters)
    members = GroupSamples(stream, rows, labels, links, bayesian)
    is_stack = (links < 0).all() and can_stack(rows, labels, num_groups)
    draws, source, groups = (_all_at_once if is_stack else _in_turn)(members, groups, count, mode)
    return draws, source._replace(num_omitted=_num_omitted(rows)), groups


def _all_at_once(
    members: GroupSamples, groups: Groups, count: int, mode: Mode
) -> tuple[Draws, Source, Groups]:
    rows, labels, num_groups = members.rows, members.labels, len(groups.keys)
    is_whole = np.ones(num_groups, bool)
    warnings: tuple[str, ...] = ()
    if not is_traced(labels) and not (is_whole := can_be_resampled(rows, labels, num_groups)).all():
        try:
            members.sample(int(is_whole.argmin()))
        except UnfittableError as reason:
            warnings = (_about_failures(groups, ~is_whole, reason),)
        rows, labels = rows.some(is_whole[labels]), labels[is_whole[labels]]
    stack, source = stack_of(members.stream, rows, labels, num_groups, members.bayesian)
    draws = draw_replicates(stack, count, mode)
    layout = Stacked(draws.layout.structure, (draws.layout.shapes[0][1:],), num_groups)
    source = members.rows.source._replace(warnings=source.warnings + warnings)
    groups = groups._replace(num_samples=tuple(is_whole.astype(int).tolist()))
    return draws._replace(layout=layout), source, groups


def _in_turn(
    members: GroupSamples, groups: Groups, count: int, mode: Mode
) -> tuple[Draws, Source, Groups]:
    rows, statistic, num_groups = members.rows, members.rows.statistic, len(groups.keys)
    drawn, sources, failures = {}, {}, {}

    def draw_one(number: int) -> None:
        nonlocal statistic
        sample, source = members.sample(number, statistic)
        drawn[number], sources[number] = draw_replicates(sample, count, mode), source
        check_replicates(count, num_groups * drawn[number].layout.size)
        if (used := drawn[number].samples[0].statistic)._switches.on_host:
            # So it is not traced again.
            statistic = statistic._replace(adapted=cast(UserStatistic, used).adapted)

    def advance(_: None, first: int, last: int) -> None:
        for number in range(first, last):
            try:
                draw_one(number)
            except UnfittableError as error:
                failures[number] = error
            except Exception as error:
                error.add_note(f"This arose in the group {groups.labels[number]!r} of by=.")
                raise

    [_] = Runner(mode, "groups").run(advance, [None], [num_groups])
    warnings = [*dict.fromkeys(note for source in sources.values() for note in source.warnings)]
    failed = np.array([number in failures for number in range(num_groups)])
    if failures:
        warnings.append(_about_failures(groups, failed, failures[min(failures)]))
    joined = _joined(drawn, groups)
    lacking = _lacking_entries(sources, num_groups, joined.layout.size // num_groups)
    if lacking.any():
        warnings.append(_about_lacking(rows, groups, sources))
    sizes, places = (~failed).astype(int).tolist(), np.flatnonzero(lacking).tolist()
    groups = groups._replace(num_samples=tuple(sizes), lacking=tuple(places))
    return joined, rows.source._replace(warnings=tuple(warnings)), groups


def _about_failures(groups: Groups, failed: np.ndarray, reason: Exception) -> str:
    """Word the warning, or raise an error if all groups have failed."""
    if failed.all():
        raise ValueError(f"No group of by= can be resampled. {reason}")
    return (
        f"These groups cannot be resampled, and are NaN: {groups.some(failed.tolist())}. {reason}"
    )


def _num_omitted(rows: Rows) -> AnyArray:
    """Count the gaps in all groups, among them those that cannot be resampled."""
    if not (rows.omits and rows.statistic.columnwise and metric_shape(rows.arguments)):
        return rows.source.num_omitted
    gaps = count_gaps(rows.arguments) if rows.has_gaps else 0
    return rows.source.num_omitted + gaps + np.zeros(metric_shape(rows.arguments), int)


def _lacking_entries(sources: dict[int, Source], num_groups: int, size: int) -> np.ndarray:
    """Metrics lie along the last axes of a statistic, so their flags repeat along the others."""
    lacking = np.zeros((num_groups, size), bool)
    for number, source in sources.items():
        lacking[number] = np.resize(source.lacking, size)
    return lacking


def _about_lacking(rows: Rows, groups: Groups, sources: dict[int, Source]) -> str:
    names = rows.source.column_names
    labels, pairs = groups.labels, []
    for number, source in sources.items():
        for metric in np.flatnonzero(source.lacking).tolist():
            is_named = names is not None and len(names) == np.size(source.lacking)
            pairs.append(
                f"column {names[metric] if names and is_named else metric!r} in {labels[number]!r}"
            )
    which = some_of(pairs, np.ones(len(pairs)))
    return f"These have under 2 rows once missing values are omitted, and are NaN: {which}."


def _side_by_side(arrays: list[AnyArray]) -> AnyArray:
    """Every later pass runs down one entry at a time, so the resamples stay last in memory."""
    return namespace(arrays).concatenate([array.T for array in arrays]).T


def _joined(drawn: dict[int, Draws], groups: Groups) -> Draws:
    first, samples = next(iter(drawn.values())), tuple(d.samples[0] for d in drawn.values())
    for number, own in drawn.items():
        if (own.layout, own.labels) != (first.layout, first.labels):
            raise ValueError(
                f"The statistic has the entries {first.labels or first.layout.shapes} in one "
                f"group, but {own.labels or own.layout.shapes} in {groups.labels[number]!r}."
            )
    nothing = np.broadcast_to(np.nan, first.replicates.shape)
    absent = first._replace(
        estimate=first.estimate * np.nan, replicates=nothing.astype(first.replicates.dtype)
    )
    each = [drawn.get(number, absent) for number in range(len(groups.keys))]
    origin, estimate, replicates = (
        run_where_it_lies(_side_by_side, [getattr(own, name) for own in each])
        for name in ("origin", "estimate", "replicates")
    )
    layout = Stacked(first.layout.structure, first.layout.shapes, len(each))
    return first._replace(
        samples=samples, layout=layout, origin=origin, estimate=estimate, replicates=replicates
    )
