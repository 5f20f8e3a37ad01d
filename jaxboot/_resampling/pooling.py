"""Two samples as one, as they would be if the treatment had no effect."""

from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.labels import numbered
from jaxboot._core.types import AnyArray, is_traced, namespace
from jaxboot._resampling.sample import Sample
from jaxboot.random import substream
from jaxboot.stats import ByMetric, metric_shape
from jaxboot.weights import Design, Grouped, Multinomial, scheme_for


class Pooled(NamedTuple):
    sample: Sample
    treated: AnyArray  # how many of each unit's observations were
    num_treated: int  # units
    smaller_size: AnyArray  # the observations or clusters of the smaller group
    stratified: bool


def shared_strata(control: AnyArray, treatment: AnyArray) -> tuple[AnyArray, AnyArray]:
    """From two groups' labels: the number among both groups' strata of each of a group's own."""
    if control is None or treatment is None:
        return None, None
    labels = [x[numbered("strata", x).first_rows] for x in (control, treatment)]
    if not is_traced(labels) and control.dtype.kind + treatment.dtype.kind != "MM":
        labels = [x.astype(object) for x in labels]  # NumPy would join 1 and "a" as strings
    numbers = numbered("strata", namespace(labels).concatenate(labels)).of_row
    return numbers[: len(labels[0])], numbers[len(labels[0]) :]


def pool(control: Sample, treatment: Sample) -> Pooled:
    samples, schemes = (control, treatment), (control.design.scheme, treatment.design.scheme)
    _check_alike(control.design, treatment.design)
    size, strata = sum(scheme.size for scheme in schemes), _strata(control, treatment)
    counts = [scheme.observed for scheme in schemes]
    frequencies = None if all(scheme.table is None for scheme in schemes) else _joined(*counts)
    design = _with_rows(Design(scheme_for(size, False, strata, frequencies)), control, treatment)

    # One group may have gaps where the other has none.
    statistic = next((s.statistic for s in samples if _has_gaps(s)), control.statistic)
    parts = [s.data if type(s.statistic) is type(statistic) else _gapless(s.data) for s in samples]
    sample = Sample(substream(control.stream, 0), jax.tree.map(_joined, *parts), statistic, design)
    real = _joined(*counts) * (True if strata is None else strata < size)
    treated = real * (np.arange(size) >= schemes[0].size)
    smaller = namespace(treated).minimum(treated.sum(), (real - treated).sum())
    return Pooled(sample, treated, schemes[1].size, smaller, schemes[0].unbiased)


def _joined(*arrays: AnyArray) -> AnyArray:
    return namespace(arrays).concatenate(arrays)


def _with_rows(design: Design, control: Sample, treatment: Sample) -> Design:
    """Each row keeps its cluster and its sample weight."""
    a, b = control.design, treatment.design
    if a.multipliers is not None or b.multipliers is not None:
        own = (
            np.ones(len(d.observed), np.int32) if d.multipliers is None else d.multipliers
            for d in (a, b)
        )
        design = design._replace(multipliers=_joined(*own))
    if a.unit_of_row is None:
        return design
    design = design._replace(unit_of_row=_joined(a.unit_of_row, b.unit_of_row + a.scheme.size))
    if control.statistic.weighted:
        return design
    if a.rows_of_unit.shape[1] != b.rows_of_unit.shape[1]:
        raise TypeError("Permuting clusters of two sizes needs a statistic that takes weights.")
    return design._replace(
        rows_of_unit=_joined(a.rows_of_unit, b.rows_of_unit + len(a.unit_of_row))
    )


def _check_alike(a: Design, b: Design) -> None:
    if not all(isinstance(d.scheme, Grouped) or type(d.scheme) is Multinomial for d in (a, b)):
        raise ValueError("A permutation test cannot be combined with scheme.")
    given = {
        "clusters": [d.unit_of_row is not None for d in (a, b)],
        "strata": [d.scheme.unbiased for d in (a, b)],
    }
    for name, (first, second) in given.items():
        if first != second:
            raise ValueError(f"A permutation test needs {name} for both groups or for neither.")


def _strata(control: Sample, treatment: Sample) -> AnyArray:
    """Of the pooled units. A trace's empty clusters lie in a stratum past all others."""
    schemes = [sample.design.scheme for sample in (control, treatment)]
    if all(scheme.stratification()[1] == 1 and not scheme.unbiased for scheme in schemes):
        return None
    xp, parts = namespace(schemes, control.shared_strata), []
    for scheme, shared in zip(
        schemes, (control.shared_strata, treatment.shared_strata), strict=True
    ):
        own = scheme.stratification()[0]
        strata = 0 if shared is None else xp.take(shared, own, mode="clip")
        parts.append(xp.where(own < scheme.size, strata, schemes[0].size + schemes[1].size))
    return xp.concatenate(parts)


def _has_gaps(sample: Sample) -> bool:
    return isinstance(sample.statistic, ByMetric)


def _gapless(data: tuple[AnyArray, ...]) -> tuple[AnyArray, ...]:
    return *data, np.ones((len(data[0]), *metric_shape(data)), bool)
