"""The bootstrap with ``covariates=``: read the units, fit, draw the table's means, and adjust.

``infer/adjustment.py`` regresses the metrics on the covariates, and gives a table with a row for
each unit, which is a row of the data or a whole cluster. The adjusted metrics are a function of
that table's column means. A *contest* is a set of groups that are adjusted against each other, and
share one slope. The functions here come before and after an ordinary bootstrap of those means, both
for the groups of ``by=`` and for the pair of samples of ``compare``.

``Units`` holds a sample's numerators, denominators and covariates, each with a row for each unit. A
metric is the mean of a column of numerators, over that of its denominators if it has any. ``Draws``
holds a bootstrap's flat estimate, its replicates with axes (resample, entry), and the *samples*
that they came from: the data, with its statistic and the way in which it was resampled. Its
``layout`` gives a flat row the statistic's own shape again.
"""

import numpy as np

from jaxboot._core.tree import Layout
from jaxboot._core.types import AnyArray, Shape, is_traced, namespace
from jaxboot._resampling.draw.engine import Draws
from jaxboot._resampling.infer import adjustment
from jaxboot._resampling.infer.adjustment import Adjustment
from jaxboot._resampling.sample.covariates import Units, by_cluster
from jaxboot._resampling.sample.data import Source
from jaxboot._resampling.sample.design import DesignOptions
from jaxboot._resampling.sample.groups import Groups, Stacked
from jaxboot._resampling.sample.missing import too_few_rows


def table_of_groups(
    units: Units, groups: Groups, labels: AnyArray
) -> tuple[Adjustment, AnyArray, Units, AnyArray]:
    """Fit the regression to the groups of ``by=``, where ``labels`` numbers each row's group.

    Return the fit, the table to resample, the units that are its rows, and the group of each.
    ``by_cluster`` first adds up the rows of each cluster, if there are any.
    """
    contests = adjustment.contests_of(groups.keys)  # the number of each group's contest
    if np.bincount(contests).max() < 2:
        raise ValueError("covariates= adjusts groups against each other, but by= has only one.")
    if units.keep is not None:
        labels = labels[units.keep]
    units, labels = by_cluster(units, labels)
    fit, table = adjustment.fit(units, labels, contests)
    return fit, table, units, labels


def tables_of_pair(
    control: Units, treatment: Units
) -> tuple[Adjustment, list[AnyArray], list[Units]]:
    """Fit one regression to two samples, and return it with the table and the units of each.

    ``compare`` then resamples each table on its own. The control comes first in both lists.
    """
    control = _clusters_as_units(control)
    treatment = _clusters_as_units(treatment)
    _check_same_shape("metrics", control.shape, treatment.shape)
    _check_same_shape("covariates", control.covariates.shape[1:], treatment.covariates.shape[1:])
    num_control = len(control.numerators)
    group_of_unit = np.repeat([0, 1], [num_control, len(treatment.numerators)])
    # Both samples are rivals in contest 0, and so share one slope.
    one_contest = np.zeros(2, np.int32)
    fit, table = adjustment.fit(_joined(control, treatment), group_of_unit, one_contest)
    if not is_traced(fit.lacking):
        for name, lacking in zip(("control", "treatment"), fit.lacking, strict=True):
            if lacking.any():
                raise too_few_rows(name, lacking, control.source.column_names)
    return fit, [table[:num_control], table[num_control:]], [control, treatment]


def _clusters_as_units(units: Units) -> Units:
    """Add up the rows of each cluster, if there are clusters, in a sample that is one group.

    Clusters are drawn whole, so the regression must be fitted to them and not to their rows.
    """
    all_in_one_group = np.zeros(len(units.numerators), np.int32)
    return by_cluster(units, all_in_one_group)[0]


def _check_same_shape(what: str, control: Shape, treatment: Shape) -> None:
    """Refuse samples whose metrics or covariates differ in shape, since one fit must serve both."""
    if control != treatment:
        shapes = [control, treatment]
        raise ValueError(f"The {what} of control and of treatment differ in shape: {shapes}.")


def _joined(control: Units, treatment: Units) -> Units:
    """Return the control's units and then the treatment's, as one sample for the fit."""
    both = control, treatment
    xp = namespace(
        [(own.numerators, own.denominators, own.covariates, own.weights) for own in both]
    )
    widths = [own.denominators.shape[1] for own in both if own.denominators is not None]
    denominators = None
    if widths:
        # A sample with no denominators has ones, and a single column serves all the metrics.
        parts = []
        for own in both:
            ones = np.ones((len(own.numerators), max(widths)), np.float32)
            parts.append(ones if own.denominators is None else ones * own.denominators)
        denominators = xp.concatenate(parts)
    # A unit's sizes are the weight of the rows behind each of its covariates, which is 1 for a row.
    sizes = [np.ones(own.covariates.shape) if own.sizes is None else own.sizes for own in both]
    # Counts are frequencies, and weights are those times the sample weights.
    counts = xp.concatenate([own.counts for own in both])
    weights = xp.concatenate([own.weights for own in both])
    is_present = None
    if any(own.is_present is not None for own in both):
        is_present = xp.concatenate([_present_entries(own) for own in both])
    (low, high), (other_low, other_high) = control.limits, treatment.limits
    return control._replace(
        limits=(xp.minimum(low, other_low), xp.maximum(high, other_high)),
        is_present=is_present,
        sizes=None if control.sizes is treatment.sizes is None else xp.concatenate(sizes),
        numerators=xp.concatenate([own.numerators for own in both]),
        denominators=denominators,
        covariates=xp.concatenate([own.covariates for own in both]),
        options=DesignOptions(frequencies=counts, sample_weights=weights / xp.maximum(counts, 1)),
    )


def _present_entries(units: Units) -> AnyArray:
    """Tell for each unit and metric whether it has a value, even if all of them do."""
    return np.ones(units.numerators.shape, bool) if units.is_present is None else units.is_present


def _means(draws: Draws, num_groups: int) -> AnyArray:
    """Return the table's means, with axes (resample, group, column). Resample 0 is the data.

    The adjusted metrics are computed from these. The draws are kept as distances from an origin,
    which is added back here.
    """
    # An eager call goes on in NumPy, and a traced one in JAX. ``mode.xp`` is that library.
    origin, estimate, replicates = draws.mode.fetch(
        (draws.origin, draws.estimate, draws.replicates)
    )
    rows = draws.mode.xp.concatenate([estimate[None], replicates]) + origin
    return rows.reshape(len(rows), num_groups, -1)


def _with_values(draws: Draws, values: AnyArray, name: str, layout: Layout) -> Draws:
    """Return ``draws`` with ``values`` as its estimate, in row 0, and as its replicates after that.

    ``Draws`` measures both from an origin, which here is the estimate wherever that is finite. This
    puts the adjusted metrics in place of the table's means, in the form from which a result is
    built.
    """
    rows = values.reshape(len(values), -1)
    origin = draws.mode.xp.nan_to_num(rows[0], posinf=0, neginf=0)
    rows = rows - origin
    # NumPy reduces each entry's replicates faster if they lie together in memory.
    replicates = np.asfortranarray(rows[1:]) if draws.mode.eager else rows[1:]
    return draws._replace(
        name=name, layout=layout, origin=origin, estimate=rows[0], replicates=replicates
    )


def draws_of_groups(fit: Adjustment, draws: Draws, groups: Groups, name: str) -> Draws:
    """Turn the draws of the table's means in each group into those of the adjusted metrics.

    The result of a call with ``by=`` is made from these, and ``name`` is that of the user's
    statistic. The samples are changed too, so that an interval finds the influence values of the
    metrics.
    """
    values = adjustment.regression_adjusted(fit, _means(draws, len(groups.keys)))
    if draws.samples[0].design.is_stack:  # one sample holds all the groups
        spans = [slice(None)]
    else:  # each group that is present has a sample of its own
        spans = [slice(number, number + 1) for number in np.flatnonzero(groups.num_samples)]
    samples = (
        adjustment.of_metrics(fit, sample, span, values[0])
        for sample, span in zip(draws.samples, spans, strict=True)
    )
    # A flat row holds the metrics of one group after those of another.
    layout = Stacked(draws.layout.structure, (fit.shape,), len(groups.keys))
    return _with_values(draws._replace(samples=tuple(samples)), values, name, layout)


def with_gaps_noted(fit: Adjustment, groups: Groups, source: Source) -> tuple[Groups, Source]:
    """Record, and warn of, the metrics that too few units of some group have.

    The table that was resampled shows no gaps, so its bootstrap could not tell. A trace cannot
    either, and only has those entries as NaN.
    """
    if is_traced(fit.lacking):
        return groups, source
    lacking = fit.lacking & np.array(groups.num_samples, bool)[:, None]
    groups, warnings = groups.with_lacking(lacking)
    return groups, source._replace(warnings=source.warnings + warnings)


def draws_of_pair(fit: Adjustment, both: list[Draws], name: str) -> list[Draws]:
    """Turn the control's and the treatment's draws of their tables' means into adjusted metrics.

    They are adjusted together, since they share a slope in each resample. ``compare`` then takes
    the effect between the two draws that are returned.
    """
    means = both[0].mode.xp.concatenate([_means(own, num_groups=1) for own in both], axis=1)
    # These have axes (resample, sample, metric), with the data as resample 0.
    values = adjustment.regression_adjusted(fit, means)
    layout = Layout(both[0].layout.structure, (fit.shape,))
    adjusted = []
    for i, own in enumerate(both):
        sample = adjustment.of_metrics(fit, own.samples[0], slice(i, i + 1), values[0])
        adjusted.append(_with_values(own._replace(samples=(sample,)), values[:, i], name, layout))
    return adjusted
