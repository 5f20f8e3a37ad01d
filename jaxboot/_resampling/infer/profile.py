"""What a sample knows of its own uncertainty, from which ``calibration.py`` makes its draws.

An entry is one number of the flattened statistic, and a unit is what is resampled: a row or a
cluster. The units' influence values, which say how much each moves the estimate, give an entry's
shape: how many units there are, how skewed they lie, and how large those are that carry the
variance on either side of the estimate. That is its profile.

Calibration corrects the bootstrap's replicates for a small or skewed sample, and the default
interval is read from the corrected *draws*. It adds an unseen unit on each side, one that the
sample might have held, which is taken to be like those that it has. It also multiplies by Student's
scale, a random factor that allows for an estimated variance.

The long side is the one with the larger unseen unit, and calibration stretches the draws on it. An
event is a typical unit of that side, such as a purchase among many zeros.

``Influence`` holds power sums of the influence values, scaled so that their squares add up to 1,
and its ``size`` is the standard error that they give. ``Traits`` holds what those values cannot
show, such as the statistic's range. An outcome is one trial of a proportion, and a unit may hold
many.
"""

from typing import NamedTuple

import numpy as np
from jax import lax

from jaxboot._core.types import AnyArray, Numbers, OptionalArray, SameArray, is_traced, namespace
from jaxboot._resampling.infer.distributions import matched_df
from jaxboot._resampling.infer.influence import Influence
from jaxboot._resampling.infer.intervals import Tails
from jaxboot._resampling.infer.traits import Traits

# The jackknife of a statistic that moves in steps can be many times its standard error.
_MOST_OVER_ERROR = 2
# The long side is stretched while few units show it. This much takes Jeffreys's bound for no
# events, 2.5 / n, to the rule of three.
_STRETCH = 0.25
# Units that differ in size need more. Without it the mean of 20 lognormal values covers under 91%.
_STRETCH_OF_DISPERSION = 4
_FEW_UNITS = 12  # both stretches have halved once the long side has so many units
# A tail heavier than the exponential, whose dispersion is a third, is stretched at any size.
# Without this the mean of 2,000 sparse revenues covers under 90%.
_STRETCH_OF_A_HEAVY_TAIL = 8
_EXPONENTIAL_DISPERSION = 1 / 3
# A smaller sample has missed less of a heavy tail than a larger one has seen. With no allowance for
# that, an A/A test of revenue with ten times the users on one side covers over 99%.
_TAIL_SHRINKAGE = 0.7
# The square of the unseen unit of normal data, in variances: 8 / pi.
_NORMAL_UNIT = 8 / np.pi
_SIGNIFICANT_SKEW = 3  # the replicates' skew counts from this many Monte Carlo errors on
_KNOWN_VARIANCE = 1e6  # the degrees of freedom at which Student's scale is 1


class Profile(NamedTuple):
    """The shape of an estimate's uncertainty, with a number for each entry in each array.

    Distances, such as ``spread`` and ``above``, are on the statistic's own scale.
    """

    estimate: AnyArray
    seeds: AnyArray  # of the unseen units' weights
    student_seeds: AnyArray  # of Student's scale, which two compared samples share
    # The number of units that bear on the entry.
    count: AnyArray  # type: ignore[assignment]
    own_df: AnyArray  # that count, less the number of strata
    df: AnyArray  # of Student's scale, which a comparison takes from both samples
    spread: AnyArray  # the plug-in standard error
    skew: AnyArray  # of the estimate
    concentration: AnyArray  # the sum of the squares of the units' shares of the variance
    above: AnyArray  # how far one unseen unit above the others would move the estimate
    below: AnyArray
    dispersion: AnyArray  # of the units on the longer side: 0 if all are of one size, and under 1
    event: AnyArray  # the mean size of those units
    stretch: AnyArray  # the most by which calibration may lengthen that side of the draws
    correction: AnyArray  # the influence values' standard error, over the replicates'
    is_binomial: AnyArray  # whether it is a proportion, each of whose units is one outcome
    unit_share: AnyArray  # one unit's share of the whole weight
    least: AnyArray  # the values that it would have if all units were the lowest, or the highest
    most: AnyArray
    low: AnyArray  # the range of the statistic
    high: AnyArray
    is_unbiased: AnyArray  # whether the replicates have the unbiased variance already
    has_blocks: AnyArray  # whether a time series was resampled in blocks
    is_contrast: AnyArray  # whether it rests on several entries, so that an event may go either way
    clearance: OptionalArray  # how many standard errors its denominator lies from 0, if it has one

    def at(self, entries: AnyArray) -> "Profile":
        """Return the profile of the entries that have these indices.

        A comparison picks out its controls and its treatments in this way.
        """
        return Profile._make(None if x is None else x[entries] for x in self)

    @property
    def tails(self) -> Tails:
        """How the draws' distribution goes on past the last draw, as a Student's t within a range.

        Extreme levels and very small p-values are read from there. ``Tails`` holds the degrees of
        freedom that normal data would have, and then those of that t.

        An estimated variance has a relative variance of 2 / df on normal data, and of (kurtosis -
        1) / count in general. The larger of the two gives the tails' df, so kurtosis makes them
        heavier.
        """
        xp = namespace(self.concentration, self.count)
        variance_of_variance = xp.maximum(self.concentration - 1 / self.count, 2 / self.own_df)
        return Tails(self.own_df, 2 / variance_of_variance, self.low, self.high)


def no_gradient(values: SameArray) -> SameArray:
    """Stop the gradient, to keep derivatives out of what only describes a sample's shape.

    An interval can be differentiated in the data, and its derivative should follow the estimate,
    the replicates and their spread alone. NumPy's arrays are returned as they are.
    """
    return values if isinstance(values, np.ndarray) else lax.stop_gradient(values)


def safe_divide(top: Numbers, bottom: AnyArray) -> AnyArray:
    """Divide, with 0 wherever ``bottom`` is not positive, and with no NaN in the derivative.

    A sample that does not vary has a spread of 0, and this keeps that from spoiling what is divided
    by it.
    """
    xp = namespace(top, bottom)
    return xp.where(bottom > 0, top, 0) / xp.where(bottom > 0, bottom, 1)


def profile_of(
    estimate: AnyArray, error: AnyArray, seeds: AnyArray, influence: Influence, traits: Traits
) -> Profile:
    """Return the profile of a sample whose replicates have the standard deviation ``error``.

    ``seeds`` choose calibration's random numbers. Each array has a number for each entry.
    """
    xp = namespace(estimate, error, influence)
    error = xp.nan_to_num(error, posinf=0)
    estimate = no_gradient(estimate)
    count = influence.count
    varies = error > 0
    # This is the influence values' standard error. It is written as a multiple of the replicates',
    # so that it has their derivative.
    spread = error * no_gradient(xp.minimum(safe_divide(influence.size, error), _MOST_OVER_ERROR))
    dispersion, stretch = _dispersion_and_stretch(influence)

    # A proportion that declares no range lies between 0 and 1.
    is_proportion = traits.is_proportion != 0
    most = xp.where(is_proportion & (traits.high == np.inf), 1, traits.high)
    least = xp.where(is_proportion & (traits.low == -np.inf), 0, traits.low)

    # An unseen unit has the mean size of its side's units, weighted by their shares of variance.
    above = spread * safe_divide(influence.cubes_above, influence.squares_above)
    below = spread * safe_divide(influence.cubes_below, influence.squares_below)
    if xp is not np or is_proportion.any():
        room_above = xp.where(is_proportion, most - estimate, 0)
        room_below = xp.where(is_proportion, estimate - least, 0)
        above, below = _with_whole_units(
            above, below, room_above, room_below, count, traits.num_outcomes
        )
    # Replicates that do not vary show no unit. ``traits.unit`` then stands in, which is how far one
    # unit would move a function of proportions, and otherwise 0.
    above = xp.where(varies, above, xp.maximum(above, traits.unit))
    below = xp.where(varies, below, xp.maximum(below, traits.unit))

    # The variance of single outcomes follows from their mean, so it adds no doubt of its own.
    # That of two classes' ranks does not, unless the classes lie wholly apart and show none.
    # ``most_df`` is finite only for a statistic that compares two classes, such as the AUC.
    has_own_variance = (traits.most_df < np.inf) & varies
    is_binomial = is_proportion & (traits.num_outcomes <= count) & ~has_own_variance
    df_of_variance = xp.minimum(influence.df, traits.most_df).astype(influence.df.dtype)

    # The clearance is infinite unless the statistic has a denominator that may be 0.
    may_divide_by_zero = is_traced(traits.clearance) or np.isfinite(traits.clearance).any()
    return Profile(
        estimate=estimate,
        seeds=seeds,
        student_seeds=seeds,
        count=count,
        own_df=influence.df,
        df=xp.where(is_binomial, _KNOWN_VARIANCE, df_of_variance),
        spread=spread,
        skew=influence.skew * varies,
        concentration=xp.where(spread > 0, influence.fourth_powers, 1),
        above=above,
        below=below,
        dispersion=dispersion,
        event=xp.maximum(above, below) * (1 - dispersion) ** 2,
        stretch=xp.where(varies, stretch, _STRETCH),
        correction=_correction_of_error(spread, error, influence.fourth_powers),
        is_binomial=is_binomial,
        unit_share=1 / xp.where(is_binomial, xp.maximum(traits.num_outcomes, 1), count),
        least=least,
        most=most,
        low=traits.low,
        high=traits.high,
        is_unbiased=traits.is_unbiased != 0,
        has_blocks=traits.has_blocks != 0,
        is_contrast=traits.is_derived != 0,
        clearance=traits.clearance if may_divide_by_zero else None,
    )


def _correction_of_error(spread: AnyArray, error: AnyArray, concentration: AnyArray) -> AnyArray:
    """Return the factor from the replicates' ``error`` to the influence values' ``spread``.

    Resamples understate the error of a fit that a few units pull towards themselves, and overstate
    that of a proportion whose denominator varies. The influence values do neither. But only a few
    large units can excuse a large gap, and not a jackknife that is itself erratic. So the factor is
    bounded by how concentrated the variance is. Calibration rescales the replicates by it, where it
    is further from 1 than chance explains.
    """
    xp = namespace(spread, error, concentration)
    ratio = no_gradient(safe_divide(spread, error))
    return xp.clip(ratio, 1 / (1 + concentration), 1 + concentration)


def _dispersion_and_stretch(influence: Influence) -> tuple[AnyArray, AnyArray]:
    """Return how much the long side's units differ in size, and the most that it may stretch.

    With Sk for the sum of the k-th powers of their sizes, the dispersion is 1 - S2**2 / (S1 S3),
    and their effective number is S1**2 / S2. A sample with few or very unequal units on that side
    has probably missed larger ones, and the stretch lengthens its interval for them. Calibration
    applies a share of it, which grows with the sample's asymmetry and is 0 if there is none.
    """
    xp = namespace(influence)
    # This compares S3 / S2 of the two sides, without dividing.
    is_long_above = (
        influence.cubes_above * influence.squares_below
        >= influence.cubes_below * influence.squares_above
    )
    total = influence.total / 2  # the values are centred, so each side has half
    squares = xp.where(is_long_above, influence.squares_above, influence.squares_below)
    cubes = xp.where(is_long_above, influence.cubes_above, influence.cubes_below)
    dispersion = xp.clip(safe_divide(cubes * total - squares * squares, cubes * total), 0, 1)
    num_units = safe_divide(total * total, squares)
    fading = 1 + (num_units / _FEW_UNITS) ** 2
    while_few = (_STRETCH + _STRETCH_OF_DISPERSION * dispersion) / fading
    if_heavy = _STRETCH_OF_A_HEAVY_TAIL * xp.maximum(dispersion - _EXPONENTIAL_DISPERSION, 0)
    return dispersion, while_few + if_heavy


def _with_whole_units(
    above: AnyArray,
    below: AnyArray,
    room_above: AnyArray,
    room_below: AnyArray,
    count: AnyArray,
    num_outcomes: AnyArray,
) -> list[AnyArray]:
    """Return a proportion's unseen units, moved towards those whose outcomes all pass or all fail.

    Such a whole unit moves the estimate by the room to that end of the range, over the number of
    units. The unseen units grow all the way to it if only one kind of outcome was seen, half of the
    way after one exception, and so on, on a log scale. Where each unit is one outcome, they are
    only kept from passing it. An entry that is no proportion has no room, and keeps its units.
    Without this, clusters that nearly all pass would give no sign that a whole cluster might fail.
    """
    xp = namespace(above, room_above)
    rarer_share = safe_divide(xp.minimum(room_above, room_below), room_above + room_below)
    # The product is the number of exceptions, that is of outcomes of the rarer kind.
    doubt = 1 / (1 + rarer_share * num_outcomes)
    is_single = (num_outcomes <= count) & (room_above + room_below > 0)

    def moved(unit: AnyArray, room: AnyArray) -> AnyArray:
        """Return one side's unseen unit, where the estimate lies ``room`` from that end."""
        whole = xp.nan_to_num(safe_divide(room, xp.minimum(count, num_outcomes)))
        ratio = no_gradient(safe_divide(whole, unit))
        growth = xp.where(is_single, xp.minimum(ratio, 1), xp.maximum(ratio, 1) ** doubt)
        return xp.where(unit > 0, unit * growth, whole)

    return [moved(above, room_above), moved(below, room_below)]


def influence_shown_by(
    replicates: AnyArray, error: AnyArray, count: AnyArray, bayesian: bool
) -> Influence:
    """Infer the influence summary from the replicates' skew, if only sums of the rows were kept.

    ``replicates`` has axes (resample, entry), and the standard deviation ``error``. The ``count``
    units are taken to be of two sizes, one on either side, which are those of normal data if there
    is no skew. Calibration then treats them as it would a sample that had kept its rows.
    """
    xp = namespace(replicates, error)
    is_finite = xp.isfinite(replicates)
    scores = safe_divide(xp.where(is_finite, replicates, 0), error[None] + 0 * is_finite)
    scores = xp.where(is_finite, scores - scores.sum(0, keepdims=True) / is_finite.sum(0)[None], 0)
    skew = (scores * scores * scores).mean(0)
    # The skewness of so many normal replicates has a variance of 6 over their number.
    is_significant = abs(skew) > _SIGNIFICANT_SKEW * (6 / len(replicates)) ** 0.5
    # Bayesian replicates have twice the estimate's skew.
    skew = xp.clip(xp.where(is_significant, skew / (1 + bayesian), 0), -1, 1)
    # The two sizes differ by the skew, and their product is the square of the normal unit.
    middle = xp.sqrt(skew * skew / 4 + xp.minimum(_NORMAL_UNIT / count, 0.5))
    above = middle + skew / 2
    below = middle - skew / 2
    share = above / (above + below)  # the upper side's, of the variance
    return Influence(
        # Bayesian replicates have count / (count + 1) times the plug-in variance.
        size=error * (1 + bayesian / count) ** 0.5,
        total=2 / (above + below),
        squares_above=share,
        squares_below=1 - share,
        cubes_above=share * above,
        cubes_below=(1 - share) * below,
        fourth_powers=share * above**2 + (1 - share) * below**2,
        count=count,
        df=xp.maximum(count - 1, 1),
    )


def pooled_influence(a: Influence, b: Influence) -> Influence:
    """Summarise the units of two independent samples, for a quantity that is derived from both.

    Each sample's power sums are relative to its own standard error, so they are rescaled to the
    joint one before they are added. The degrees of freedom are Satterthwaite's, and the count is
    such that count / df still takes the plug-in variance to the unbiased one.
    """
    xp = namespace(a, b)
    both = Influence._make(xp.stack(pair) for pair in zip(a, b, strict=True))  # (sample, entry)
    size = xp.hypot(a.size, b.size)
    shares = xp.where(size > 0, safe_divide(both.size, size[None]), 0.5**0.5)
    df = satterthwaite_df(shares * xp.sqrt(both.count / both.df), both.df)
    return Influence(
        size=size,
        total=(both.total * shares).sum(0),
        squares_above=(both.squares_above * shares**2).sum(0),
        squares_below=(both.squares_below * shares**2).sum(0),
        cubes_above=(both.cubes_above * shares**3).sum(0),
        cubes_below=(both.cubes_below * shares**3).sum(0),
        fourth_powers=(both.fourth_powers * shares**4).sum(0),
        count=df * (both.count / both.df * shares**2).sum(0),
        df=df,
    )


def profiles_in_comparison(
    control: Profile, treatment: Profile, slopes: list[Numbers]
) -> list[Profile]:
    """Return the profiles of two independent samples, once each has learnt from the other.

    They share Student's scale, with Satterthwaite's (1946) degrees of freedom for the effect.
    ``slopes`` are the effect's derivatives in the control's statistic and in the treatment's. The
    default interval of an effect is calibrated from these. Each may also take a larger unseen unit
    from the other, which has seen a tail that it has missed.
    """
    xp = namespace(control, treatment)
    unbiased_errors = [
        xp.abs(slope) * own.spread * (own.count / own.own_df) ** 0.5
        for slope, own in zip(slopes, (control, treatment), strict=True)
    ]
    df = satterthwaite_df(xp.stack(unbiased_errors), xp.stack([control.df, treatment.df]))
    seeds = control.seeds + treatment.seeds
    return [
        _borrowing(control, treatment)._replace(df=df, student_seeds=seeds),
        _borrowing(treatment, control)._replace(df=df, student_seeds=seeds),
    ]


def satterthwaite_df(errors: AnyArray, df: AnyArray) -> AnyArray:
    """Return Satterthwaite's (1946) degrees of freedom for a sum of squared standard errors.

    Both arrays have axes (sample, entry). The errors are divided by the largest, to keep their
    fourth powers in range, and are taken to be equal if all are 0. They set Student's law for a
    quantity that rests on two independent samples.
    """
    xp = namespace(errors, df)
    errors = xp.nan_to_num(no_gradient(errors), posinf=0)
    largest = errors.max(0, keepdims=True)
    variances = xp.where(largest > 0, safe_divide(errors, largest), 1) ** 2
    return matched_df(variances, variances**2 / df)


def _borrowing(own: Profile, other: Profile) -> Profile:
    """Return ``own`` with an unseen unit as far out as the other sample's long side, if plausible.

    A sample with light tails is unlike one whose units lie far beyond its own, so its unit grows by
    at most its kurtosis. One that has seen no event knows nothing, and takes all from the other.
    Its replicates do not vary, and it lies at an end of the other's range, as a rate of 0 does.

    Without this, the arm of an experiment that has missed a rare large value would seem more
    certain than the arm that has seen one.
    """
    xp = namespace(own, other)
    is_flat = own.spread == 0
    other_varies = other.spread > 0
    at_bottom = own.estimate == other.least
    at_top = own.estimate == other.most
    is_eventless = is_flat & other_varies & (at_bottom | at_top)

    def shared_limit(ours: AnyArray, theirs: AnyArray, wider: np.ufunc) -> AnyArray:
        """Widen our limit to theirs if they vary, and adopt theirs if we have seen no event."""
        return xp.where(is_eventless, theirs, xp.where(other_varies, wider(ours, theirs), ours))

    least = shared_limit(own.least, other.least, xp.minimum)
    low = shared_limit(own.low, other.low, xp.minimum)
    most = shared_limit(own.most, other.most, xp.maximum)
    high = shared_limit(own.high, other.high, xp.maximum)

    # A unit moves an estimate in inverse proportion to the size of the sample. And a tail whose
    # units differ in size is taken for a power law, to tell what fewer units would show of it.
    exponent = xp.minimum(_TAIL_SHRINKAGE * xp.log(xp.maximum(other.count / own.count, 1)), 2)
    to_own_units = other_varies * (1 - other.dispersion) ** exponent * other.count / own.count
    excess_above = (other.above - other.below) * to_own_units
    event = (other.above + other.below) * to_own_units
    own_long_unit = xp.maximum(own.above, own.below)
    # The concentration times the count is the kurtosis.
    most_lent = own_long_unit * own.concentration * own.count * ~is_flat

    def unseen_unit(
        own_unit: AnyArray, offered: AnyArray, is_at_other_end: AnyArray, room: AnyArray
    ) -> AnyArray:
        """Return the unit of one side, on which the estimate has so much ``room`` to move."""
        lent = xp.minimum(xp.minimum(offered, most_lent), xp.nan_to_num(room / own.count))
        larger = xp.where(lent > own_unit, lent, own_unit)
        return xp.where(is_eventless, event * is_at_other_end, larger)

    above = unseen_unit(own.above, excess_above, at_bottom, most - own.estimate)
    below = unseen_unit(own.below, -excess_above, at_top, own.estimate - least)
    has_borrowed = (xp.maximum(above, below) > own_long_unit) & ~is_eventless
    return own._replace(
        above=above,
        below=below,
        event=xp.where(is_eventless, event, own.event),
        # Two samples show more of a tail than one, and one that borrows has it from the other.
        stretch=xp.where(has_borrowed, 0, xp.minimum(own.stretch, _STRETCH)),
        least=least,
        most=most,
        low=low,
        high=high,
    )
