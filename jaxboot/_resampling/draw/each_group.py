"""One bootstrap for each group of ``by=``, joined into one set of draws."""

from typing import cast

import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import (
    run_where_it_lies,
)
from jaxboot._core.execution.runner import Runner
from jaxboot._core.inputs.labels import numbered
from jaxboot._core.inputs.options import UnfittableError
from jaxboot._core.printing import some_of
from jaxboot._core.types import AnyArray, is_traced, namespace
from jaxboot._resampling.draw.engine import Draws, draw_replicates
from jaxboot._resampling.draw.replicators import check_replicates
from jaxboot._resampling.sample.data import Source
from jaxboot._resampling.sample.groups import Groups, Stacked, check_nested, rows_of_each
from jaxboot._resampling.sample.missing import count_gaps
from jaxboot._resampling.sample.sample import Rows, sample_of
from jaxboot.random import substream
from jaxboot.stats import UserStatistic, metric_shape


def draw_groups(
    stream: AnyArray,
    rows: Rows,
    groups: Groups,
    group_of_row: np.ndarray,
    bayesian: bool,
    count: int,
    mode: Mode,
) -> tuple[Draws, Source, Groups]:
    """A group that is too small to resample is NaN throughout."""
    group_of_row = group_of_row if rows.kept is None else group_of_row[rows.kept]
    check_nested(groups, group_of_row, rows.options.clusters)
    check_replicates(count, len(groups.keys))
    if (strata := rows.options.strata) is not None and not is_traced(strata):
        # As numbers, by which a permutation test can match one group's strata with another's.
        rows = rows._replace(
            options=rows.options._replace(strata=numbered("strata", strata).of_row)
        )
    members, statistic = rows_of_each(group_of_row, len(groups.keys)), rows.statistic
    drawn, sources, failures = {}, {}, {}

    def draw_one(number: int) -> None:
        nonlocal statistic
        own = rows.some(members[number])._replace(statistic=statistic)
        sample, source = sample_of(substream(stream, number, 2), own, bayesian, is_one_group=True)
        if strata is not None and not is_traced(strata):
            sample = sample._replace(
                shared_strata=source.strata[numbered("strata", source.strata).first_rows]
            )
        drawn[number], sources[number] = draw_replicates(sample, count, mode), source
        check_replicates(count, len(members) * drawn[number].layout.size)
        if (used := drawn[number].samples[0].statistic)._switches.on_host:
            statistic = statistic._replace(
                adapted=cast(UserStatistic, used).adapted
            )  # not to trace it again

    def advance(_: None, first: int, last: int) -> None:
        for number in range(first, last):
            try:
                draw_one(number)
            except UnfittableError as error:
                failures[number] = error
            except Exception as error:
                error.add_note(f"This arose in the group {groups.labels[number]!r} of by=.")
                raise

    [_] = Runner(mode, "groups").run(advance, [None], [len(members)])
    if not drawn:
        raise ValueError(f"No group of by= can be resampled. {failures[0]}")
    warnings = [
        *dict.fromkeys(warning for source in sources.values() for warning in source.warnings)
    ]
    if failures:
        which = groups.some([number in failures for number in range(len(members))])
        reason = failures[min(failures)]
        warnings.append(f"These groups cannot be resampled, and are NaN: {which}. {reason}")
    joined = _joined(drawn, groups)
    lacking = _lacking_entries(sources, len(members), joined.layout.size // len(members))
    if lacking.any():
        warnings.append(_about_lacking(rows, groups, sources))
    source = rows.source._replace(num_omitted=_num_omitted(rows), warnings=tuple(warnings))
    sizes = tuple(int(number in drawn) for number in range(len(members)))
    places = tuple(np.flatnonzero(lacking).tolist())
    return joined, source, groups._replace(num_samples=sizes, lacking=places)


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
