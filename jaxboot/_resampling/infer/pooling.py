"""Two samples as one, as they would be if the treatment had no effect."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.inputs.labels import numbered
from jaxboot._core.inputs.options import require
from jaxboot._core.printing import warn
from jaxboot._core.tree import table_of
from jaxboot._core.types import AnyArray, Flag, OptionalArray, as_float, is_traced, namespace
from jaxboot._resampling.sample.sample import Sample
from jaxboot.random import substream
from jaxboot.stats import ByMetric, aligned, metric_shape
from jaxboot.weights import Design, Multinomial, Segments, scheme_for


class Pooled(NamedTuple):
    sample: Sample
    treated: OptionalArray  # how many of each unit's observations were
    num_treated: int  # units
    smaller_size: OptionalArray  # the observations or clusters of the smaller group
    stratified: bool  # by the user
    valid: Flag  # false if a trace cannot permute it

    def informative_parts(self) -> Iterator["Pooled"]:
        """With the units that bear on no metric kept out of the splits.

        If the metrics differ in which those are, each is a part of its own.
        """
        informative = self.sample.informative_units()
        if informative is None or (not is_traced(informative) and informative.all()):
            yield self
        elif informative.shape[1] == 1 or (
            not is_traced(informative) and (informative == informative[:, :1]).all()
        ):
            yield self._among(informative[:, 0])
        else:
            shape = len(self.sample.data[0]), *metric_shape(self.sample.data)
            tables = [
                table_of([namespace(x).broadcast_to(x, shape)]) for x in aligned(*self.sample.data)
            ]
            for i, column in enumerate(informative.T):
                data = tuple(table[:, i] for table in tables)
                yield self._replace(sample=self.sample._replace(data=data))._among(column)

    def _among(self, units: AnyArray) -> "Pooled":
        design, scheme = self.sample.design, self.sample.design.scheme
        units = units if is_traced(units) else np.asarray(units)
        strata = namespace(units, scheme).where(units, scheme._stratification()[0], scheme.size)
        design = design._replace(scheme=scheme_for(scheme.size, False, strata, scheme._table))
        return _with_treated(
            self._replace(sample=self.sample._replace(design=design)), self.treated
        )


def _with_treated(pooled: Pooled, treated: AnyArray) -> Pooled:
    """Units in the stratum past all others take no part."""
    scheme = pooled.sample.design.scheme
    takes_part = scheme._stratification()[0] < scheme.size
    treated, total = treated * takes_part, (scheme._observed * takes_part).sum()
    smaller = namespace(treated, total).minimum(treated.sum(), total - treated.sum())
    return pooled._replace(treated=treated, smaller_size=smaller)


def shared_strata(control: AnyArray, treatment: AnyArray) -> tuple[AnyArray, AnyArray]:
    """From two groups' labels: the number among both groups' strata of each of a group's own."""
    if control is None or treatment is None:
        return None, None
    labels = [x[numbered("strata", x).first_rows] for x in (control, treatment)]
    if not is_traced(labels) and control.dtype.kind != treatment.dtype.kind:
        # NumPy would join 1 and "a" as strings.
        seen: dict[object, int] = {}
        labels = [np.array([seen.setdefault(x, len(seen)) for x in own.tolist()]) for own in labels]
    numbers = numbered("strata", _joined(*labels)).of_row
    return numbers[: len(labels[0])], numbers[len(labels[0]) :]


def pool(control: Sample, treatment: Sample, wide: bool) -> Pooled:
    """``wide`` is whether the kernel will count in 64 bits."""
    samples, schemes = (control, treatment), (control.design.scheme, treatment.design.scheme)
    _check_alike(control.design, treatment.design)
    size, strata = sum(scheme.size for scheme in schemes), _strata(control, treatment)
    counts = _joined(*(scheme._observed for scheme in schemes))
    valid = _overlap(control, treatment) & require(
        wide | (as_float(counts).sum() < 2.0**31 - 256),
        "Frequencies that add up to 2**31 or more in both groups need JAX's x64 mode here.",
    )
    counts = namespace(counts, valid).where(valid, counts, 1)
    frequencies = None if all(scheme._table is None for scheme in schemes) else counts
    design = _with_rows(Design(scheme_for(size, False, strata, frequencies)), control, treatment)

    # One group may have gaps where the other has none.
    statistic = next((s.statistic for s in samples if _has_gaps(s)), control.statistic)
    parts = [s.data if type(s.statistic) is type(statistic) else _gapless(s.data) for s in samples]
    sample = Sample(substream(control.stream, 0), jax.tree.map(_joined, *parts), statistic, design)
    pooled = Pooled(sample, None, schemes[1].size, None, schemes[0]._unbiased, valid)
    return _with_treated(pooled, counts * (np.arange(size) >= schemes[0].size))


def check_poolable(control: Sample, treatment: Sample) -> None:
    """Refuse concrete samples that share no stratum, and warn of strata that only one has."""
    _check_alike(control.design, treatment.design)
    a, b = control.shared_strata, treatment.shared_strata
    if a is None:
        return
    _overlap(control, treatment)
    if alone := len(a) + len(b) - 2 * np.isin(a, b).sum():
        warn(f"Strata that lie in one group only add nothing to the test, and there are {alone:,}.")


def _overlap(control: Sample, treatment: Sample) -> Flag:
    a, b = control.shared_strata, treatment.shared_strata
    return a is None or require(
        namespace(a, b).isin(a, b).any(),
        "The two groups share no stratum, so there is nothing to permute. Give them labels of one "
        "type.",
    )


def _joined(*arrays: AnyArray) -> AnyArray:
    return namespace(arrays).concatenate(arrays)


def _with_rows(design: Design, control: Sample, treatment: Sample) -> Design:
    """Each row keeps its cluster and its sample weight."""
    a, b = control.design, treatment.design
    if a.multipliers is not None or b.multipliers is not None:
        design = design._replace(multipliers=_joined(_multipliers(a), _multipliers(b)))
    if a.unit_of_row is None:
        return design
    design = design._replace(unit_of_row=_joined(a.unit_of_row, b.unit_of_row + a.scheme.size))
    if control.statistic._switches.weighted:
        return design
    if a.rows_of_unit.shape[1] != b.rows_of_unit.shape[1]:
        raise TypeError("Permuting clusters of two sizes needs a statistic that takes weights.")
    return design._replace(
        rows_of_unit=_joined(a.rows_of_unit, b.rows_of_unit + len(a.unit_of_row))
    )


def _multipliers(design: Design) -> AnyArray:
    """Sample weights average 1 in each group, over the rows that take part."""
    weights = design.multipliers
    if weights is None:
        return np.ones(len(design.observed), np.int32)
    counts = design._replace(multipliers=None).observed
    return weights * (
        (counts * (weights > 0)).sum() / counts.sum() if weights.dtype.kind == "f" else 1
    )


def _check_alike(a: Design, b: Design) -> None:
    if not all(isinstance(d.scheme, Segments | Multinomial) for d in (a, b)):
        raise ValueError("A permutation test cannot be combined with scheme.")
    given = {
        "clusters": [d.unit_of_row is not None for d in (a, b)],
        "strata": [d.scheme._unbiased for d in (a, b)],
    }
    for name, (first, second) in given.items():
        if first != second:
            raise ValueError(f"A permutation test needs {name} for both groups or for neither.")


def _strata(control: Sample, treatment: Sample) -> OptionalArray:
    """Of the pooled units. A trace's empty clusters lie in a stratum past all others."""
    schemes = [sample.design.scheme for sample in (control, treatment)]
    if all(scheme._stratification()[1] == 1 and not scheme._unbiased for scheme in schemes):
        return None
    xp, parts = namespace(schemes, control.shared_strata), []
    for scheme, shared in zip(
        schemes, (control.shared_strata, treatment.shared_strata), strict=True
    ):
        own = scheme._stratification()[0]
        strata = 0 if shared is None else xp.take(shared, own, mode="clip")
        parts.append(xp.where(own < scheme.size, strata, schemes[0].size + schemes[1].size))
    return xp.concatenate(parts)


def _has_gaps(sample: Sample) -> bool:
    return isinstance(sample.statistic, ByMetric)


def _gapless(data: tuple[AnyArray, ...]) -> tuple[AnyArray, ...]:
    return *data, np.ones((len(data[0]), *metric_shape(data)), bool)
