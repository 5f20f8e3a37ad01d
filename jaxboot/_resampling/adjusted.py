"""The bootstrap with ``covariates=``: read the units, fit, draw the table's means, and adjust."""

import numpy as np

from jaxboot._core.tree import Layout
from jaxboot._core.types import AnyArray, namespace
from jaxboot._resampling.draw.engine import Draws
from jaxboot._resampling.infer import adjustment
from jaxboot._resampling.infer.adjustment import Adjustment
from jaxboot._resampling.sample.covariates import Units, by_cluster
from jaxboot._resampling.sample.design import DesignOptions
from jaxboot._resampling.sample.groups import Groups, Stacked


def table_of_groups(
    units: Units, groups: Groups, labels: AnyArray
) -> tuple[Adjustment, AnyArray, Units, AnyArray]:
    """Return the fit, the table to resample, and the units that are its rows, with their groups."""
    contests = adjustment.contests_of(groups.keys)
    if np.bincount(contests).max() < 2:
        raise ValueError("covariates= adjusts groups against each other, but by= has only one.")
    units, labels = by_cluster(units, labels)
    return *adjustment.fit(units, labels, contests), units, labels


def tables_of_pair(
    control: Units, treatment: Units
) -> tuple[Adjustment, list[AnyArray], list[Units]]:
    """Return the fit to two samples, and the table and the units of each."""
    both = [
        by_cluster(own, np.zeros(len(own.numerators), np.int32))[0] for own in (control, treatment)
    ]
    for what, shapes in {
        "metrics": [own.shape for own in both],
        "covariates": [own.covariates.shape[1:] for own in both],
    }.items():
        if shapes[0] != shapes[1]:
            raise ValueError(f"The {what} of control and of treatment differ in shape: {shapes}.")
    xp = namespace([own[:3] for own in both], [own.weights for own in both])
    denominators = None
    if given := [own.denominators.shape[1] for own in both if own.denominators is not None]:
        ones = [np.ones((len(own.numerators), max(given)), np.float32) for own in both]
        denominators = xp.concatenate(
            [
                x if own.denominators is None else x * own.denominators
                for x, own in zip(ones, both, strict=True)
            ]
        )
    joined = both[0]._replace(
        numerators=xp.concatenate([own.numerators for own in both]),
        denominators=denominators,
        covariates=xp.concatenate([own.covariates for own in both]),
        options=DesignOptions(sample_weights=xp.concatenate([own.weights for own in both])),
    )
    sizes = [len(own.numerators) for own in both]
    fit, table = adjustment.fit(joined, np.repeat([0, 1], sizes), np.zeros(2, np.int32))
    return fit, [table[: sizes[0]], table[sizes[0] :]], both


def _means(draws: Draws, num_groups: int) -> AnyArray:
    """Return the table's means, in the data and then in each resample."""
    origin, estimate, replicates = draws.mode.fetch(
        (draws.origin, draws.estimate, draws.replicates)
    )
    rows = draws.mode.xp.concatenate([estimate[None], replicates]) + origin
    return rows.reshape(len(rows), num_groups, -1)


def _with_values(draws: Draws, values: AnyArray, name: str, layout: Layout) -> Draws:
    rows = values.reshape(len(values), -1)
    origin = draws.mode.xp.nan_to_num(rows[0], posinf=0, neginf=0)
    rows = rows - origin
    replicates = np.asfortranarray(rows[1:]) if draws.mode.eager else rows[1:]
    return draws._replace(
        name=name, layout=layout, origin=origin, estimate=rows[0], replicates=replicates
    )


def draws_of_groups(fit: Adjustment, draws: Draws, groups: Groups, name: str) -> Draws:
    """Turn the draws of the table's means in each group into those of the adjusted metrics."""
    values = adjustment.adjusted(fit, _means(draws, len(groups.keys)))
    if draws.samples[0].design.is_stack:
        estimates = [values[0]]
    else:
        estimates = [values[0, number] for number in np.flatnonzero(groups.num_samples)]
    samples = (
        adjustment.of_metrics(fit, *each) for each in zip(draws.samples, estimates, strict=True)
    )
    layout = Stacked(draws.layout.structure, (fit.shape,), len(groups.keys))
    return _with_values(draws._replace(samples=tuple(samples)), values, name, layout)


def draws_of_pair(fit: Adjustment, both: list[Draws], name: str) -> list[Draws]:
    """Do the same for the control and the treatment of a comparison."""
    values = adjustment.adjusted(
        fit, both[0].mode.xp.concatenate([_means(own, 1) for own in both], 1)
    )
    layout = Layout(both[0].layout.structure, (fit.shape,))
    adjusted = []
    for i, own in enumerate(both):
        sample = adjustment.of_metrics(fit, own.samples[0], values[0, i])
        adjusted.append(_with_values(own._replace(samples=(sample,)), values[:, i], name, layout))
    return adjusted
