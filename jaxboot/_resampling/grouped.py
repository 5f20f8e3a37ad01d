"""One bootstrap for each group of ``by=``, joined into one set of draws."""

import numpy as np

from jaxboot._core.labels import numbered
from jaxboot._core.mode import Mode
from jaxboot._core.options import UnfittableError
from jaxboot._core.residence import precise
from jaxboot._core.run import Runner
from jaxboot._core.types import AnyArray, is_traced, namespace
from jaxboot._resampling.data import Source
from jaxboot._resampling.engine import Draws, draw
from jaxboot._resampling.groups import Groups, Stacked, check_nested, rows_of_each
from jaxboot._resampling.replicators import check_replicates
from jaxboot._resampling.sample import Rows, sample_of
from jaxboot.random import substream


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
        sample, source = sample_of(substream(stream, number, 2), own, bayesian)
        if strata is not None and not is_traced(strata):
            sample = sample._replace(
                shared_strata=source.strata[numbered("strata", source.strata).first_rows]
            )
        drawn[number], sources[number] = draw(sample, count, mode), source
        check_replicates(count, len(members) * drawn[number].layout.size)
        if (used := drawn[number].samples[0].statistic).on_host:
            statistic = used  # so that it is not traced again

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
    omitted = rows.source.num_omitted + sum(source.num_omitted for source in sources.values())
    source = rows.source._replace(num_omitted=omitted, warnings=tuple(warnings))
    sizes = tuple(int(number in drawn) for number in range(len(members)))
    return _joined(drawn, groups), source, groups._replace(num_samples=sizes)


def _joined(drawn: dict[int, Draws], groups: Groups) -> Draws:
    first, samples = next(iter(drawn.values())), tuple(d.samples[0] for d in drawn.values())
    for number, own in drawn.items():
        if (own.layout, own.labels) != (first.layout, first.labels):
            raise ValueError(
                f"The statistic has the entries {first.labels or first.layout.shapes} in one "
                f"group, but {own.labels or own.layout.shapes} in {groups.labels[number]!r}."
            )
    with precise(first.replicates):
        xp = namespace(first.replicates)
        absent = first._replace(
            estimate=first.estimate * np.nan, replicates=first.replicates * np.nan
        )
        each = [drawn.get(number, absent) for number in range(len(groups.keys))]
        origin, estimate = (
            namespace(x).concatenate(x)
            for x in zip(*((d.origin, d.estimate) for d in each), strict=True)
        )
        # Every later pass runs down one entry at a time, so the resamples stay last in memory.
        replicates = xp.concatenate([d.replicates.T for d in each]).T
    layout = Stacked(first.layout.structure, first.layout.shapes, len(each))
    return first._replace(
        samples=samples, layout=layout, origin=origin, estimate=estimate, replicates=replicates
    )
