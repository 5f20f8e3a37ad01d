"""What a statistic declares of its entries, and how many outcomes lie behind each.

Calibration corrects the replicates of a small or skewed sample, for the default interval. It reads
the influence values, which say how much each unit moves the statistic. But those cannot show a
range, or an event that never happened, so it needs these facts too.

An entry is one number of the statistic, and a metric is one column of the data. A unit is what is
resampled: a row or a cluster. An outcome is one trial of a proportion, and a row may hold many,
which is its exposure.

A ``Sample`` is the data and the statistic that a result keeps. Its design holds the scheme that
draws the units, and in ``observed`` each row's weight in the data. A stack is one sample that holds
all the groups of ``by=``. A sample is derived if ``map`` or a paired contrast has made a function
of its statistic.
"""

from typing import NamedTuple

import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.grouping import group_sums
from jaxboot._core.types import AnyArray, Flag, Numbers, as_float, is_traced, namespace
from jaxboot._resampling.infer.distributions import matched_df
from jaxboot._resampling.infer.influence import influence_of
from jaxboot._resampling.sample.sample import Derived, Sample
from jaxboot._resampling.sample.sketch import sketch_groups
from jaxboot.stats import broadcastable, mean, metric_shape
from jaxboot.weights import Blocks, Design


class Traits(NamedTuple):
    """Facts about each entry of a statistic that do not come from resampling.

    Each field broadcasts to the statistic. A stack's are flat, with one group after another.
    """

    num_outcomes: Numbers
    low: Numbers  # the range of the statistic
    high: Numbers
    is_proportion: Numbers = False
    num_informative: Numbers = np.inf  # how many units bear on it, or infinity if all do
    clearance: Numbers = np.inf  # how many standard errors its own denominator lies from 0
    unit: Numbers = 0.0  # how far one unit would move a function of proportions
    is_unbiased: Numbers = False  # whether the replicates have the unbiased variance already
    has_blocks: Numbers = False  # whether a time series was resampled in blocks
    is_derived: Numbers = False  # whether it is a function of the statistic that was resampled
    most_df: Numbers = np.inf  # a cap on the degrees of freedom, if it compares two classes


def traits_of(sample: Sample) -> Traits:
    """Return the traits of a sample's statistic, or of the function that was derived from it."""
    scheme = sample.design.scheme
    traits = _traits_of_statistic(sample)
    traits = traits._replace(
        is_unbiased=scheme._has_unbiased_variance, has_blocks=isinstance(scheme, Blocks)
    )
    if sample.derived is None:
        return traits
    return _traits_of_function(traits, sample, sample.derived)


def _traits_of_function(traits: Traits, sample: Sample, derived: Derived) -> Traits:
    """Carry the ``traits`` of a sample's statistic over to a function of it, by the chain rule.

    The function is no longer a proportion, but keeps how far one unit of a proportion could move
    it. Each output has the fewest units, and degrees of freedom, of the inputs that it rests on.
    ``derived.slopes`` are the Jacobians of the function's steps. Their ``largest_move`` carries the
    moves from inputs to outputs, and their ``least`` the counts.
    """
    xp = namespace(traits, derived)
    num_observed = as_float(sample.design.scheme._observed_counts).sum()
    num_units = xp.minimum(traits.num_informative, num_observed)
    width_of_range = xp.nan_to_num(xp.asarray(traits.high - traits.low), posinf=1)
    # One unit moves a proportion by at most its range over the sample's size. The move of any other
    # statistic is unknown, and is put at 0.
    move_of_unit = (
        traits.is_proportion * width_of_range / xp.minimum(traits.num_outcomes, num_units)
    )

    # Metrics lie along a statistic's last axes, so repeating them gives a number for each entry.
    shape = sample.estimate.shape
    move_of_unit = xp.resize(move_of_unit, shape)
    informative = xp.resize(xp.asarray(traits.num_informative), shape)
    most_df = xp.resize(xp.asarray(traits.most_df), shape)
    for jacobian in derived.slopes:
        move_of_unit = jacobian.largest_move(move_of_unit)
        informative = jacobian.least(informative)
        most_df = jacobian.least(most_df)
    return traits._replace(
        num_outcomes=np.inf,
        num_informative=informative,
        low=derived.range[0],
        high=derived.range[1],
        is_proportion=False,
        clearance=np.inf,
        unit=xp.nan_to_num(move_of_unit, posinf=0),
        is_derived=True,
        most_df=most_df,
    )


def _traits_of_statistic(sample: Sample) -> Traits:
    """Return the traits that follow from the statistic and the data, before any function of it."""
    statistic = sample.statistic
    design = sample.design
    if design.is_stack:
        # The sketch is a few rows that stand for each group's data.
        low, high = statistic.range_of(*sketch_groups(sample.data, design))
        is_proportion = _are_proportions(sample)
    else:
        # Rows of weight 0 are replaced here, so that they show nothing of the range.
        data = sample.weighted_data()
        low, high = statistic.range_of(*data)
        is_proportion = statistic._is_proportion(*data)
    if statistic._switches.is_mean:
        # A mean with a finite range is of two outcomes, in any units, and so a proportion too.
        is_proportion = is_proportion | (high - low < np.inf)
    if sample.limits is not None:
        # Data that was adjusted for covariates no longer shows its range.
        low, high = sample.limits
    traits = Traits(
        num_informative=num_informative(sample),
        clearance=_clearance(sample),
        num_outcomes=_num_outcomes(sample),
        low=low,
        high=high,
        is_proportion=is_proportion,
        most_df=_df_of_classes(sample),
    )
    if not design.is_stack:
        return traits
    shape = design.num_groups, *metric_shape(sample.data)
    return Traits._make(namespace(field).broadcast_to(field, shape).ravel() for field in traits)


def _sum_of_rows(values: AnyArray, design: Design) -> AnyArray:
    """Add up all the rows, or for a stack those of each group, along a first axis.

    The counts in this module are thus written once for both kinds of sample. A stack's sums have
    axes (group, ...).
    """
    if not design.is_stack:
        return values.sum(0)
    return group_sums(as_float(values), design.group_of_row, design.num_groups)


def _row_weights(sample: Sample) -> AnyArray:
    """Return the rows' weights, shaped so that a stack's sums broadcast to its entries.

    The counts of outcomes and of classes are sums of these, so that a row counts as often as it
    occurs.
    """
    weights = as_float(sample.design.observed)
    # ``broadcastable`` appends axes of length 1 until the arrays have one rank.
    return broadcastable(weights, *sample.data)[0] if sample.design.is_stack else weights


def _are_proportions(stack: Sample) -> Flag:
    """Tell, for each group and metric of a stack, whether the statistic is a proportion.

    The statistic's ``_is_proportion`` tells whether each column is of 0/1 outcomes, or gives one
    flag for all. A new first axis makes each row pass for a column, and a group has a proportion if
    all of its rows with any weight do. Calibration knows how large a proportion's unseen event
    would be, even in a group that has had none.
    """
    holds = stack.statistic._is_proportion(*(x[None] for x in broadcastable(*stack.data)))
    if not np.ndim(holds):
        return holds
    return _sum_of_rows(~holds & (_row_weights(stack) > 0), stack.design) == 0


def _num_outcomes(sample: Sample) -> AnyArray:
    """Count the outcomes behind each metric, or those of the rarer class if there are two classes.

    Under sample weights this is Kish's effective number: the squared sum of the weights, over the
    sum of their squares. It is a proportion's sample size, which tells calibration how far one more
    outcome would move it.
    """
    design = sample.design
    # This is each row's number of trials, such as the views behind its clicks, or None for one
    # each.
    exposure = sample.statistic._exposure(*sample.data)
    weights = _row_weights(sample)
    multipliers = design.multipliers  # sample weights if they are floats, and else counts
    outcomes = weights if exposure is None else exposure * broadcastable(weights, exposure)[0]
    count = _sum_of_rows(outcomes, design)
    # A statistic such as the AUC gives each row's class, 0 or 1.
    if (classes := sample.statistic._classes(*sample.data)) is not None:
        positives = _sum_of_rows(outcomes * broadcastable(classes, outcomes)[0], design)
        count = namespace(count, positives).minimum(positives, count - positives)
    if multipliers is None or multipliers.dtype.kind != "f":
        return count
    squares = weights * broadcastable(multipliers, weights)[0]
    return count * _sum_of_rows(weights, design) / _sum_of_rows(squares, design)


def _df_of_classes(sample: Sample) -> Numbers:
    """Return the degrees of freedom of a statistic that compares two classes, or else infinity.

    They are Welch's for classes of equal spread: a class of n rows has a variance in proportion to
    1 / n, with n - 1 degrees of freedom. This caps the degrees of freedom of an AUC, say, whose
    variance is poorly known if either class is small.
    """
    if (classes := sample.statistic._classes(*sample.data)) is None:
        return np.inf
    weights = _row_weights(sample)
    positives = _sum_of_rows(weights * broadcastable(classes, weights)[0], sample.design)
    negatives = _sum_of_rows(weights, sample.design) - positives
    xp = namespace(positives)
    counts = xp.maximum(xp.stack([positives, negatives]), 2)
    # This is Satterthwaite's formula, of the two variances and of their squares over their df.
    return matched_df(1 / counts, 1 / (counts**2 * (counts - 1)))


def num_informative(sample: Sample) -> Numbers:
    """Count the observations that bear on each metric, or give infinity if all do.

    A row with no weight or no exposure, such as a missing value, does not. The count is the sample
    size that calibration allows for.
    """
    if (informative := sample.informative_units()) is None:
        return np.inf
    design = sample.design
    # The mask has axes (unit, metric), and each unit counts for the observations it stands for.
    observations = informative * as_float(design.scheme._observed_counts)[:, None]
    counts = group_sums(observations, design.group_of_unit, design.num_groups)
    shape = metric_shape(sample.data) if counts.shape[1] > 1 else ()
    if not design.is_stack:
        return counts.reshape(shape)
    return broadcastable(counts.reshape(-1, *shape), *sample.data)[0]


def _clearance(sample: Sample) -> Numbers:
    """Return how many standard errors the mean that the statistic divides by lies from 0.

    It is infinite if there is no denominator, or if all of its values share a sign, since their
    mean then keeps that sign however much it varies. At a level at which the denominator may be 0,
    calibration leaves the interval unbounded, as Fieller's is.
    """
    # This is the column whose mean the statistic divides by, as a ratio's second array is.
    denominator = sample.statistic._denominator(*sample.data)
    if denominator is None:
        return np.inf
    design = sample.design
    has_negatives = _sum_of_rows(denominator < 0, design) > 0
    has_positives = _sum_of_rows(denominator > 0, design) > 0
    has_both_signs = has_negatives & has_positives
    if not (is_traced(has_both_signs) or has_both_signs.any()):
        return np.inf
    xp = Mode.of(sample).xp
    weights = broadcastable(as_float(design.observed), denominator)[0]
    centre = xp.asarray(_sum_of_rows(denominator * weights, design) / _sum_of_rows(weights, design))
    # The influence's ``size`` is the plug-in standard error of the denominator's mean, under the
    # design. It then gets Bessel's correction.
    influence = influence_of(
        sample._replace(data=(denominator,), statistic=mean, estimate=centre.ravel(), derived=None)
    )
    error = influence.size * xp.sqrt(influence.count / influence.df)
    return xp.where(has_both_signs, abs(centre) / error.reshape(centre.shape), np.inf)
