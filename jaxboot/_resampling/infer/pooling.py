"""Two samples as one, as they would be if the treatment had no effect.

A permutation test splits this pool at random, within strata, into groups of the original sizes. A
unit is what changes sides: a row, a cluster, or with frequencies a row that stands for several
observations, which may be divided. The control's units come first in the pool. A metric is a column
of the data.

A ``Sample`` is one group's data and statistic. Its design maps the rows to units, and holds a
scheme, which has the units' counts and strata. The design's ``unit_of_row`` is None unless there
are clusters, and its ``multipliers`` are any fixed factors on the rows' weights. The sample's
``shared_strata`` gives each of its strata a number that is common to both groups.

Shapes are fixed under a trace, so a unit that is to take no part is not removed. It goes to a
stratum past all others, whose number is the number of units.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.inputs.labels import numbered
from jaxboot._core.inputs.options import require
from jaxboot._core.printing import warn
from jaxboot._core.tree import table_of
from jaxboot._core.types import (
    AnyArray,
    Flag,
    Numbers,
    OptionalArray,
    as_float,
    is_traced,
    namespace,
)
from jaxboot._resampling.sample.sample import Sample
from jaxboot.random import substream
from jaxboot.stats import ByMetric, broadcastable, metric_shape
from jaxboot.weights import Design, Multinomial, Segments, scheme_for

# The largest total that int32 can count, less a margin for the rounding of a sum in float32.
_MOST_IN_32_BITS = 2.0**31 - 256


class Pooled(NamedTuple):
    """The pool of two samples, and the split of it that was observed."""

    sample: Sample
    treated: OptionalArray  # how many of each unit's observations were treated
    num_treated: int  # the number of the treatment's units
    smaller_size: OptionalArray  # the observations or clusters of the smaller group
    stratified: bool  # whether the user gave strata
    valid: Flag  # false if a trace cannot permute it

    def informative_parts(self) -> Iterator["Pooled"]:
        """Yield the pool, with the units that bear on no metric kept out of the splits.

        A unit with a missing value or no weight is such. If the metrics differ in which those are,
        this yields a pool for each metric. Each is tested on its own. If such units were split too,
        the groups would not keep their true sizes.
        """
        informative = self.sample.informative_units()  # (unit, metric)
        is_concrete = not is_traced(informative)
        if informative is None or (is_concrete and informative.all()):
            yield self
        elif informative.shape[1] == 1 or (
            is_concrete and (informative == informative[:, :1]).all()
        ):
            yield self._among(informative[:, 0])
        else:
            # Each array becomes a table (row, metric), with a shared column repeated for all.
            shape = len(self.sample.data[0]), *metric_shape(self.sample.data)
            tables = [
                table_of([namespace(x).broadcast_to(x, shape)])
                for x in broadcastable(*self.sample.data)
            ]
            for metric, takes_part in enumerate(informative.T):
                data = tuple(table[:, metric] for table in tables)
                of_metric = self._replace(sample=self.sample._replace(data=data))
                yield of_metric._among(takes_part)

    def _among(self, takes_part: AnyArray) -> "Pooled":
        """Return the pool in which only the units that this mask marks are split.

        The others go to the stratum past all others, where none counts as treated.
        """
        design = self.sample.design
        scheme = design.scheme
        if not is_traced(takes_part):
            takes_part = np.asarray(takes_part)
        xp = namespace(takes_part, scheme)
        strata = xp.where(takes_part, scheme._stratification()[0], scheme.size)
        # The False asks for classical counts, and not Bayesian weights.
        design = design._replace(scheme=scheme_for(scheme.size, False, strata, scheme._frequencies))
        sample = self.sample._replace(design=design)
        return _with_treated(self._replace(sample=sample), self.treated)


def _with_treated(pooled: Pooled, treated: AnyArray) -> Pooled:
    """Record the observed split and its smaller group's size, among the units that take part.

    Every random split treats as many in each stratum as this one does. The smaller size gives the
    degrees of freedom of the Student's law against which the test is checked.
    """
    scheme = pooled.sample.design.scheme
    # ``_stratification`` gives each unit's stratum, and then the number of strata.
    takes_part = scheme._stratification()[0] < scheme.size
    treated = treated * takes_part
    total = (scheme._observed_counts * takes_part).sum()
    smaller = namespace(treated, total).minimum(treated.sum(), total - treated.sum())
    return pooled._replace(treated=treated, smaller_size=smaller)


def shared_strata(control: AnyArray, treatment: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Number the strata of two groups together, from each group's label for each row.

    Return an array for each group, which gives the joint number of each of its own strata. Both are
    None unless both groups have labels. The test can then exchange units between the strata that
    have the same label.
    """
    if control is None or treatment is None:
        return None, None
    # ``numbered`` numbers labels in order of first appearance, so these are each group's distinct
    # ones.
    labels = [x[numbered("strata", x).first_rows] for x in (control, treatment)]
    if not is_traced(labels) and control.dtype.kind != treatment.dtype.kind:
        # NumPy would join 1 and "a" as strings.
        seen: dict[object, int] = {}
        for i, own in enumerate(labels):
            labels[i] = np.array([seen.setdefault(label, len(seen)) for label in own.tolist()])
    numbers = numbered("strata", _joined(*labels)).of_row
    return numbers[: len(labels[0])], numbers[len(labels[0]) :]


def pool(control: Sample, treatment: Sample, wide: bool) -> Pooled:
    """Join two samples into the pool that the test splits, and record the observed split.

    ``wide`` is whether the splits will be counted in 64 bits.
    """
    _check_alike(control.design, treatment.design)
    samples = control, treatment
    control_scheme = control.design.scheme
    treatment_scheme = treatment.design.scheme
    num_units = control_scheme.size + treatment_scheme.size
    strata = _strata(control, treatment)
    counts = _joined(control_scheme._observed_counts, treatment_scheme._observed_counts)
    # ``require`` raises if its condition is false, or in a trace returns that as a flag.
    valid = _require_overlap(control, treatment) & require(
        wide | (as_float(counts).sum() < _MOST_IN_32_BITS),
        "Frequencies that add up to 2**31 or more in both groups need JAX's x64 mode here.",
    )
    # A trace cannot raise, so it goes on with harmless counts, and its p-values are NaN.
    counts = namespace(counts, valid).where(valid, counts, 1)
    has_frequencies = (
        control_scheme._frequencies is not None or treatment_scheme._frequencies is not None
    )
    # The False asks for classical counts. The test reads the strata and frequencies from this.
    scheme = scheme_for(num_units, False, strata, counts if has_frequencies else None)
    design = _with_rows(Design(scheme), control, treatment)

    # One group may have gaps where the other has none. Then both take the form that allows them.
    statistic = next((s.statistic for s in samples if _has_gaps(s)), control.statistic)
    parts = [s.data if type(s.statistic) is type(statistic) else _gapless(s.data) for s in samples]
    data = jax.tree.map(_joined, *parts)
    # The splits take their random numbers from a key that is derived from the control's.
    pooled = Pooled(
        sample=Sample(substream(control.stream, 0), data, statistic, design),
        treated=None,
        num_treated=treatment_scheme.size,
        smaller_size=None,
        # Only a scheme with the user's strata corrects the variance.
        stratified=control_scheme._has_unbiased_variance,
        valid=valid,
    )
    is_treated = np.arange(num_units) >= control_scheme.size
    return _with_treated(pooled, counts * is_treated)


def check_poolable(control: Sample, treatment: Sample) -> None:
    """Refuse concrete samples that share no stratum, and warn of strata that only one has.

    It runs before the test, which may be one compiled program that can neither raise nor warn.
    """
    _check_alike(control.design, treatment.design)
    a = control.shared_strata
    b = treatment.shared_strata
    if a is None:
        return
    _require_overlap(control, treatment)
    alone = len(a) + len(b) - 2 * np.isin(a, b).sum()
    if alone:
        warn(f"Strata that lie in one group only add nothing to the test, and there are {alone:,}.")


def _require_overlap(control: Sample, treatment: Sample) -> Flag:
    """Raise if stratified samples share no stratum. A trace gets a false flag instead.

    Units change sides only within a stratum, so every split would then be the observed one.
    """
    a = control.shared_strata
    b = treatment.shared_strata
    if a is None:
        return True
    return require(
        namespace(a, b).isin(a, b).any(),
        "The two groups share no stratum, so there is nothing to permute. Give them labels of one "
        "type.",
    )


def _joined(*arrays: AnyArray) -> AnyArray:
    """Put the control's array before the treatment's, as the pool has them, in NumPy or JAX."""
    return namespace(arrays).concatenate(arrays)


def _with_rows(design: Design, control: Sample, treatment: Sample) -> Design:
    """Return the pool's design with both samples' rows, each in its cluster and with its weight.

    The statistic is of rows, so this tells the test which rows change sides with each unit.
    """
    a = control.design
    b = treatment.design
    if a.multipliers is not None or b.multipliers is not None:
        design = design._replace(multipliers=_joined(_multipliers(a), _multipliers(b)))
    if a.unit_of_row is None:
        return design
    design = design._replace(unit_of_row=_joined(a.unit_of_row, b.unit_of_row + a.scheme.size))
    if control.statistic._switches.takes_weights:
        return design
    # A function that takes no weights is handed each cluster's rows, which must fill one table.
    if a.rows_of_unit.shape[1] != b.rows_of_unit.shape[1]:
        raise TypeError("Permuting clusters of two sizes needs a statistic that takes weights.")
    return design._replace(
        rows_of_unit=_joined(a.rows_of_unit, b.rows_of_unit + len(a.unit_of_row))
    )


def _multipliers(design: Design) -> AnyArray:
    """Return the factors by which one group's rows are weighted in the pool.

    Sample weights, which are floats, are rescaled to average 1 over the rows that take part. A row
    keeps its weight when it changes sides, so both groups' must be on one scale.
    """
    weights = design.multipliers
    if weights is None:
        return np.ones(len(design.observed), np.int32)
    # These are the rows' counts in the data. Sample weights come averaging 1 over all the rows,
    # those of weight 0 among them.
    counts = design._replace(multipliers=None).observed
    share_taking_part: Numbers = 1
    if weights.dtype.kind == "f":
        share_taking_part = (counts * (weights > 0)).sum() / counts.sum()
    return weights * share_taking_part


def _check_alike(a: Design, b: Design) -> None:
    """Refuse a scheme that cannot be permuted, and clusters or strata that only one group has.

    The units of the two groups must be of one kind to be exchanged, and a user's own scheme does
    not say which units may be. ``Segments`` and ``Multinomial`` are built-in schemes of independent
    units. Only one with the user's strata has an unbiased variance, which tells of them here.
    """
    if not all(isinstance(d.scheme, Segments | Multinomial) for d in (a, b)):
        raise ValueError("A permutation test cannot be combined with scheme.")
    given = {
        "clusters": [d.unit_of_row is not None for d in (a, b)],
        "strata": [d.scheme._has_unbiased_variance for d in (a, b)],
    }
    for name, (first, second) in given.items():
        if first != second:
            raise ValueError(f"A permutation test needs {name} for both groups or for neither.")


def _strata(control: Sample, treatment: Sample) -> OptionalArray:
    """Return the stratum of each pooled unit, or None if there are no strata.

    Splits exchange units only within these strata, which are numbered alike for both samples. Under
    a trace, a sample's empty clusters lie in its stratum past all others, and go to the pool's. So
    there may be strata even if the user gave none.
    """
    schemes = [sample.design.scheme for sample in (control, treatment)]
    # A scheme has an unbiased variance only with the user's strata, of which it may hold just one.
    if all(
        scheme._stratification()[1] == 1 and not scheme._has_unbiased_variance for scheme in schemes
    ):
        return None
    xp = namespace(schemes, control.shared_strata)
    parts = []
    for sample in control, treatment:
        scheme = sample.design.scheme
        shared = sample.shared_strata
        own = scheme._stratification()[0]
        strata = 0 if shared is None else xp.take(shared, own, mode="clip")
        parts.append(xp.where(own < scheme.size, strata, schemes[0].size + schemes[1].size))
    return xp.concatenate(parts)


def _has_gaps(sample: Sample) -> bool:
    """Tell whether the sample has missing values, and so a mask as the last array of its data.

    Its statistic is then wrapped in ``ByMetric``, which leaves each metric's own gaps out.
    """
    return isinstance(sample.statistic, ByMetric)


def _gapless(data: tuple[AnyArray, ...]) -> tuple[AnyArray, ...]:
    """Append the mask that a ``ByMetric`` statistic reads, with every value marked as present.

    A complete sample can then be joined, array by array, to one that has gaps.
    """
    return *data, np.ones((len(data[0]), *metric_shape(data)), bool)
