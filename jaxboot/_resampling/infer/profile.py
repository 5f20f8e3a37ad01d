"""What a sample knows of its own uncertainty, from which ``calibration.py`` makes its draws.

The units' influence values give the shape: how many units there are, how skewed they lie, and how
large those are that carry the variance on either side. An unseen unit is taken to be like those.
"""

from typing import NamedTuple

import numpy as np
from jax import lax

from jaxboot._core.types import AnyArray, Numbers, OptionalArray, SameArray, is_traced, namespace
from jaxboot._resampling.infer.influence import Influence
from jaxboot._resampling.infer.intervals import Tails
from jaxboot._resampling.infer.traits import Traits

# The jackknife of a statistic that moves in steps can be many times its standard error.
_MOST_OVER_ERROR = 2
# The longer side is stretched while few units show it. The first takes Jeffreys's bound for no
# events, 2.5 / n, to the rule of three. The second is for units that differ in size: without it the
# mean of 20 lognormal values covers under 91%. Both have halved once that side has so many units.
_STRETCH, _STRETCH_OF_DISPERSION, _FEW_UNITS = 0.25, 4, 12
# A tail heavier than the exponential, whose dispersion is a third, is stretched at any size.
# Without this the mean of 2,000 sparse revenues covers under 90%.
_STRETCH_OF_A_HEAVY_TAIL, _EXPONENTIAL_DISPERSION = 8, 1 / 3
# A smaller sample has missed less of a heavy tail than a larger one has seen. With no allowance for
# that, an A/A test of revenue with ten times the users on one side covers over 99%.
_TAIL_SHRINKAGE = 0.7
# The square of the unseen unit of normal data, in variances: 8 / pi.
_NORMAL_UNIT = 8 / np.pi
_SIGNIFICANT_SKEW = 3  # in Monte Carlo errors
_KNOWN_VARIANCE = 1e6  # the degrees of freedom at which Student's scale is 1


class Profile(NamedTuple):
    """Each array has a number for each entry of the statistic. Sizes are in its own units."""

    estimate: AnyArray
    seeds: AnyArray  # of the unseen units' weights
    student_seeds: AnyArray  # of Student's scale, which two compared samples share
    # Of the units that bear on the entry.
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
    stretch: AnyArray  # of that side of the draws, if one unit were all of the spread
    correction: AnyArray  # of the replicates' error, by the influence values'
    is_binomial: AnyArray  # whether it is a proportion, each of whose units is one outcome
    unit_share: AnyArray  # of the whole weight
    least: AnyArray  # the values that it would have if all units were the lowest, or the highest
    most: AnyArray
    low: AnyArray  # the range of the statistic
    high: AnyArray
    is_unbiased: AnyArray  # whether the replicates have the unbiased variance already
    has_blocks: AnyArray
    is_contrast: AnyArray  # whether it rests on several entries, so that an event may go either way
    clearance: OptionalArray  # as in ``Traits``, if the statistic divides

    def at(self, entries: AnyArray) -> "Profile":
        return Profile._make(None if x is None else x[entries] for x in self)

    @property
    def tails(self) -> Tails:
        """The variance of a variance grows with the kurtosis, and the tails grow with it."""
        xp = namespace(self.concentration, self.count)
        variance_of_variance = xp.maximum(self.concentration - 1 / self.count, 2 / self.own_df)
        return Tails(self.own_df, 2 / variance_of_variance, self.low, self.high)


def constant(values: SameArray) -> SameArray:
    """Keep derivatives out of what only describes a sample's shape."""
    return values if isinstance(values, np.ndarray) else lax.stop_gradient(values)


def quotient(top: Numbers, bottom: AnyArray) -> AnyArray:
    """Divide, with 0 wherever ``bottom`` is not positive, and with no NaN in the derivative."""
    xp = namespace(top, bottom)
    return xp.where(bottom > 0, top, 0) / xp.where(bottom > 0, bottom, 1)


def profile_of(
    estimate: AnyArray, error: AnyArray, seeds: AnyArray, influence: Influence, traits: Traits
) -> Profile:
    """Return that of a sample whose replicates have the standard deviation ``error``."""
    xp = namespace(estimate, error, influence)
    error, value = xp.nan_to_num(error, posinf=0), constant(estimate)
    count, df = influence.count, influence.df
    # As a multiple of the error, so that it has the error's derivative.
    spread = error * constant(xp.minimum(quotient(influence.size, error), _MOST_OVER_ERROR))
    above = spread * quotient(influence.cubes_above, influence.squares_above)
    below = spread * quotient(influence.cubes_below, influence.squares_below)
    dispersion, stretch = _longer_side(influence)

    is_proportion = traits.is_proportion != 0
    most = xp.where(is_proportion & (traits.high == np.inf), 1, traits.high)
    least = xp.where(is_proportion & (traits.low == -np.inf), 0, traits.low)
    if xp is not np or is_proportion.any():
        room_above = xp.where(is_proportion, most - value, 0)
        room_below = xp.where(is_proportion, value - least, 0)
        counts = count, traits.num_outcomes
        above, below = _with_whole_units(above, below, room_above, room_below, *counts)
    above, below = (xp.where(error > 0, x, xp.maximum(x, traits.unit)) for x in (above, below))
    may_divide_by_zero = is_traced(traits.clearance) or np.isfinite(traits.clearance).any()
    # The variance of single outcomes follows from their mean, so it adds no doubt of its own.
    # That of two classes' ranks does not, unless the classes lie wholly apart and show none.
    has_own_variance = (traits.most_df < np.inf) & (error > 0)
    is_binomial = is_proportion & (traits.num_outcomes <= count) & ~has_own_variance
    # Resamples understate the error of a fit that a few units pull towards themselves, and
    # overstate that of a proportion whose denominator varies. The influence values do neither. But
    # only a few large units can excuse so large a gap, and not a jackknife that is itself erratic.
    reach = influence.fourth_powers
    correction = xp.clip(constant(quotient(spread, error)), 1 / (1 + reach), 1 + reach)
    return Profile(
        estimate=value,
        seeds=seeds,
        student_seeds=seeds,
        count=count,
        own_df=df,
        df=xp.where(is_binomial, _KNOWN_VARIANCE, xp.minimum(df, traits.most_df).astype(df.dtype)),
        spread=spread,
        skew=influence.skew * (error > 0),
        concentration=xp.where(spread > 0, influence.fourth_powers, 1),
        above=above,
        below=below,
        dispersion=dispersion,
        event=xp.maximum(above, below) * (1 - dispersion) ** 2,
        stretch=xp.where(error > 0, stretch, _STRETCH),
        correction=correction,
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


def _longer_side(influence: Influence) -> tuple[AnyArray, AnyArray]:
    """Return the dispersion of its units, and its stretch."""
    xp, own = namespace(influence), influence
    is_above = own.cubes_above * own.squares_below >= own.cubes_below * own.squares_above
    total = own.total / 2
    squares = xp.where(is_above, own.squares_above, own.squares_below)
    cubes = xp.where(is_above, own.cubes_above, own.cubes_below)
    dispersion = xp.clip(quotient(cubes * total - squares * squares, cubes * total), 0, 1)
    num_units = quotient(total * total, squares)
    while_few = (_STRETCH + _STRETCH_OF_DISPERSION * dispersion) / (
        1 + (num_units / _FEW_UNITS) ** 2
    )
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
    """Move a proportion's unseen units towards those whose outcomes all pass, or all fail.

    They go all the way if only one outcome was seen, half of it after one exception, and so on, on
    a log scale. Where each unit is one outcome, they only go no further.
    """
    xp = namespace(above, room_above)
    rarer = quotient(xp.minimum(room_above, room_below), room_above + room_below)
    doubt = 1 / (1 + rarer * num_outcomes)
    is_single = (num_outcomes <= count) & (room_above + room_below > 0)

    def moved(unit: AnyArray, room: AnyArray) -> AnyArray:
        whole = xp.nan_to_num(quotient(room, xp.minimum(count, num_outcomes)))
        ratio = constant(quotient(whole, unit))
        growth = xp.where(is_single, xp.minimum(ratio, 1), xp.maximum(ratio, 1) ** doubt)
        return xp.where(unit > 0, unit * growth, whole)

    return [moved(above, room_above), moved(below, room_below)]


def influence_shown_by(
    replicates: AnyArray, error: AnyArray, count: AnyArray, bayesian: bool
) -> Influence:
    """Infer it from the replicates' skew, for rows that were streamed and are gone.

    The units are taken to be of two sizes, one on either side, which are those of normal data if
    there is no skew.
    """
    xp = namespace(replicates, error)
    is_finite = xp.isfinite(replicates)
    scores = quotient(xp.where(is_finite, replicates, 0), error[None] + 0 * is_finite)
    scores = xp.where(is_finite, scores - scores.sum(0, keepdims=True) / is_finite.sum(0)[None], 0)
    skew = (scores * scores * scores).mean(0)
    is_real = abs(skew) > _SIGNIFICANT_SKEW * (6 / len(replicates)) ** 0.5
    skew = xp.clip(xp.where(is_real, skew / (1 + bayesian), 0), -1, 1)
    middle = xp.sqrt(skew * skew / 4 + xp.minimum(_NORMAL_UNIT / count, 0.5))
    above, below = middle + skew / 2, middle - skew / 2
    share = above / (above + below)
    return Influence(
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
    """Return that of two independent samples' units, on one quantity that is derived from both."""
    xp = namespace(a, b)
    both = Influence._make(map(xp.stack, zip(a, b, strict=True)))
    size = xp.hypot(a.size, b.size)
    shares = xp.where(size > 0, quotient(both.size, size[None]), 0.5**0.5)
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


def compared(control: Profile, treatment: Profile, slopes: list[Numbers]) -> list[Profile]:
    """Return the profiles of two independent samples, once each has learnt from the other.

    They share Student's scale, with Satterthwaite's (1946) degrees of freedom for the effect,
    which has these ``slopes`` in the two.
    """
    both, xp = (control, treatment), namespace(control, treatment)
    errors = [
        xp.abs(slope) * own.spread * (own.count / own.own_df) ** 0.5
        for slope, own in zip(slopes, both, strict=True)
    ]
    df = satterthwaite_df(xp.stack(errors), xp.stack([own.df for own in both]))
    shared = {"df": df, "student_seeds": control.seeds + treatment.seeds}
    return [_borrowing(own, other)._replace(**shared) for own, other in (both, both[::-1])]


def satterthwaite_df(errors: AnyArray, df: AnyArray) -> AnyArray:
    """Return the degrees of freedom of the sum of the squared errors, down the first axis."""
    xp = namespace(errors, df)
    errors = xp.nan_to_num(constant(errors), posinf=0)
    largest = errors.max(0, keepdims=True)
    variances = xp.where(largest > 0, quotient(errors, largest), 1) ** 2
    return variances.sum(0) ** 2 / (variances**2 / df).sum(0)


def _borrowing(own: Profile, other: Profile) -> Profile:
    """Let a sample's unseen unit be as far out as the other's long side, if it could be like it.

    A sample with light tails is unlike one whose units lie far beyond its own, so its unit grows by
    at most its kurtosis. One that has seen no event knows nothing, and takes all from the other.
    """
    xp = namespace(own, other)
    is_flat, other_varies = own.spread == 0, other.spread > 0
    at_bottom, at_top = own.estimate == other.least, own.estimate == other.most
    is_eventless = is_flat & other_varies & (at_bottom | at_top)

    def limit(name: str, widest: np.ufunc) -> AnyArray:
        ours, theirs = getattr(own, name), getattr(other, name)
        return xp.where(is_eventless, theirs, xp.where(other_varies, widest(ours, theirs), ours))

    limits = {name: limit(name, xp.minimum) for name in ("least", "low")}
    limits |= {name: limit(name, xp.maximum) for name in ("most", "high")}

    # A tail whose units differ in size is taken for a power law, to tell what fewer would show.
    steps = xp.minimum(_TAIL_SHRINKAGE * xp.log(xp.maximum(other.count / own.count, 1)), 2)
    to_own_units = other_varies * (1 - other.dispersion) ** steps * other.count / own.count
    excess = (other.above - other.below) * to_own_units
    event = (other.above + other.below) * to_own_units
    most_lent = xp.maximum(own.above, own.below) * own.concentration * own.count * ~is_flat

    def unit(own_unit: AnyArray, lent: AnyArray, is_away: AnyArray, room: AnyArray) -> AnyArray:
        lent = xp.minimum(xp.minimum(lent, most_lent), xp.nan_to_num(room / own.count))
        return xp.where(is_eventless, event * is_away, xp.where(lent > own_unit, lent, own_unit))

    above = unit(own.above, excess, at_bottom, limits["most"] - own.estimate)
    below = unit(own.below, -excess, at_top, own.estimate - limits["least"])
    has_borrowed = (xp.maximum(above, below) > xp.maximum(own.above, own.below)) & ~is_eventless
    return own._replace(
        above=above,
        below=below,
        event=xp.where(is_eventless, event, own.event),
        # Two samples show more of a tail than one, and one that borrows has it from the other.
        stretch=xp.where(has_borrowed, 0, xp.minimum(own.stretch, _STRETCH)),
        **limits,
    )
