"""What a statistic declares of its entries, and how many outcomes lie behind each."""

from typing import NamedTuple

import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.grouping import group_sums
from jaxboot._core.types import AnyArray, Flag, Numbers, as_float, is_traced, namespace
from jaxboot._resampling.infer.influence import influence_of
from jaxboot._resampling.sample.sample import Sample
from jaxboot._resampling.sample.sketch import sketch
from jaxboot.stats import aligned, mean, metric_shape
from jaxboot.weights import Blocks, Design


class Traits(NamedTuple):
    """Each broadcasts to the statistic. A stack's are flat, with one group after another."""

    num_outcomes: Numbers
    low: Numbers  # the range of the statistic
    high: Numbers
    is_proportion: Numbers = False
    num_informative: Numbers = np.inf  # of the units
    clearance: Numbers = np.inf  # how many standard errors its own denominator lies from 0
    unit: Numbers = 0.0  # how far one unit would move a function of proportions
    is_unbiased: Numbers = False  # whether the replicates have the unbiased variance already
    has_blocks: Numbers = False
    is_derived: Numbers = False
    most_df: Numbers = np.inf  # that a statistic which compares two classes can have


def traits_of(sample: Sample) -> Traits:
    scheme = sample.design.scheme
    own = _traits_of_statistic(sample)
    own = own._replace(is_unbiased=scheme._unbiased, has_blocks=isinstance(scheme, Blocks))
    if (derived := sample.derived) is None:
        return own
    xp = namespace(own, derived)
    num_units = xp.minimum(own.num_informative, as_float(scheme._observed).sum())
    width = xp.nan_to_num(xp.asarray(own.high - own.low), posinf=1)
    unit = own.is_proportion * width / xp.minimum(own.num_outcomes, num_units)
    unit = xp.resize(unit, sample.estimate.shape)  # metrics lie along a statistic's last axes
    informative = xp.resize(xp.asarray(own.num_informative), sample.estimate.shape)
    most_df = xp.resize(xp.asarray(own.most_df), sample.estimate.shape)
    for step in derived.slopes:
        unit = step.largest_move(unit)
        informative, most_df = step.least(informative), step.least(most_df)
    return own._replace(
        num_outcomes=np.inf,
        num_informative=informative,
        low=derived.range[0],
        high=derived.range[1],
        is_proportion=False,
        clearance=np.inf,
        unit=xp.nan_to_num(unit, posinf=0),
        is_derived=True,
        most_df=most_df,
    )


def _traits_of_statistic(sample: Sample) -> Traits:
    statistic, design = sample.statistic, sample.design
    if design.is_stack:
        low, high = statistic.range_of(*sketch(sample.data, design))
        is_proportion = _are_proportions(sample)
    else:
        data = sample.weighted_data()
        (low, high), is_proportion = statistic.range_of(*data), statistic._is_proportion(*data)
    if statistic._switches.linear:  # a mean of two outcomes, in any units
        is_proportion = is_proportion | (high - low < np.inf)
    if sample.limits is not None:
        low, high = sample.limits
    counts = {"num_informative": num_informative(sample), "clearance": _clearance(sample)}
    traits = Traits(
        _num_outcomes(sample), low, high, is_proportion, most_df=_df_of_classes(sample), **counts
    )
    if not design.is_stack:
        return traits
    shape = design.num_groups, *metric_shape(sample.data)
    return Traits(*(namespace(x).broadcast_to(x, shape).ravel() for x in traits))


def _sum_of_rows(values: AnyArray, design: Design) -> AnyArray:
    """Add up all the rows, or for a stack those of each group, along a first axis."""
    if not design.is_stack:
        return values.sum(0)
    return group_sums(as_float(values), design.group_of_row, design.num_groups)


def _row_weights(sample: Sample) -> AnyArray:
    """Shape them so that a stack's sums of them broadcast to its entries."""
    weights = as_float(sample.design.observed)
    return aligned(weights, *sample.data)[0] if sample.design.is_stack else weights


def _are_proportions(stack: Sample) -> Flag:
    """Ask it of each row, which passes for a column, and then of each group's rows that weigh."""
    holds = stack.statistic._is_proportion(*(x[None] for x in aligned(*stack.data)))
    if not np.ndim(holds):
        return holds
    return _sum_of_rows(~holds & (_row_weights(stack) > 0), stack.design) == 0


def _num_outcomes(sample: Sample) -> AnyArray:
    """Count those behind each metric. Under sample weights this is Kish's effective number."""
    design, exposure = sample.design, sample.statistic._exposure(*sample.data)
    weights, multipliers = _row_weights(sample), design.multipliers
    outcomes = weights if exposure is None else exposure * aligned(weights, exposure)[0]
    count = _sum_of_rows(outcomes, design)
    if (classes := sample.statistic._classes(*sample.data)) is not None:
        positives = _sum_of_rows(outcomes * aligned(classes, outcomes)[0], design)
        count = namespace(count, positives).minimum(positives, count - positives)
    if multipliers is None or multipliers.dtype.kind != "f":
        return count
    squares = weights * aligned(multipliers, weights)[0]
    return count * _sum_of_rows(weights, design) / _sum_of_rows(squares, design)


def _df_of_classes(sample: Sample) -> Numbers:
    """Return Welch's degrees of freedom for two classes of equal spread, if it compares two."""
    if (classes := sample.statistic._classes(*sample.data)) is None:
        return np.inf
    weights = _row_weights(sample)
    positives = _sum_of_rows(weights * aligned(classes, weights)[0], sample.design)
    negatives = _sum_of_rows(weights, sample.design) - positives
    xp = namespace(positives)
    counts = xp.maximum(xp.stack([positives, negatives]), 2)
    return (1 / counts).sum(0) ** 2 / (1 / (counts**2 * (counts - 1))).sum(0)


def num_informative(sample: Sample) -> Numbers:
    """Count the observations that bear on each metric, or give infinity if all do."""
    if (informative := sample.informative_units()) is None:
        return np.inf
    design = sample.design
    observations = informative * as_float(design.scheme._observed)[:, None]
    counts = group_sums(observations, design.group_of_unit, design.num_groups)
    shape = metric_shape(sample.data) if counts.shape[1] > 1 else ()
    if not design.is_stack:
        return counts.reshape(shape)
    return aligned(counts.reshape(-1, *shape), *sample.data)[0]


def _clearance(sample: Sample) -> Numbers:
    """A denominator whose values share a sign keeps that sign, however much its mean varies."""
    column, design = sample.statistic._denominator(*sample.data), sample.design
    if column is None:
        return np.inf
    mixed = (_sum_of_rows(column < 0, design) > 0) & (_sum_of_rows(column > 0, design) > 0)
    if not (is_traced(mixed) or mixed.any()):
        return np.inf
    xp, weights = Mode.of(sample).xp, aligned(as_float(design.observed), column)[0]
    centre = xp.asarray(_sum_of_rows(column * weights, design) / _sum_of_rows(weights, design))
    influence = influence_of(
        sample._replace(data=(column,), statistic=mean, estimate=centre.ravel(), derived=None)
    )
    error = influence.size * xp.sqrt(influence.count / influence.df)
    return xp.where(mixed, abs(centre) / error.reshape(centre.shape), np.inf)
