"""The calibrated draws of an effect, from those of the control and the treatment.

An effect is a difference, a ratio or a lift, which is the difference over the control's absolute
value. The control and the treatment are its *arms*. Calibrated draws are replicates that were
corrected for a small or skewed sample (``calibration.py``), with axes (resample, entry), where an
entry is one number of a flattened statistic. A ``Profile`` describes each entry's uncertainty, and
``Tails`` says how its law goes on beyond the last draws. That holds the degrees of freedom of the
estimate's variance (``df``), those of the Student's law beyond the draws (``tail_df``), and the two
ends of the range.

The arms of all comparisons lie side by side, as the entries of ``both``. ``pairs`` has two rows of
indices into those: the effect's entry ``i`` sets the treatment ``pairs[1, i]`` against the control
``pairs[0, i]``. The default interval and p-value of a comparison are read from what this module
returns.
"""

from typing import NamedTuple

import numpy as np

from jaxboot._core.quantiles import defined_quantiles, num_defined
from jaxboot._core.types import AnyArray, is_traced, namespace
from jaxboot._resampling.infer import effects
from jaxboot._resampling.infer.calibration import calibrate
from jaxboot._resampling.infer.intervals import Tails
from jaxboot._resampling.infer.profile import (
    Profile,
    no_gradient,
    profiles_in_comparison,
    satterthwaite_df,
)


class Arm(NamedTuple):
    """The estimates and the replicates of the samples that are compared, with entries last."""

    estimate: AnyArray
    baseline: AnyArray  # the estimate, as the replicates measure it
    replicates: AnyArray

    def at(self, entries: AnyArray) -> "Arm":
        """Return the entries that have these indices.

        With indices from ``pairs``, it lines up the controls and the treatments for calibration.
        """
        return Arm(self.estimate[entries], self.baseline[entries], self.replicates.T[entries].T)


@np.errstate(all="ignore")
def effect_draws(
    effect: str, estimate: AnyArray, both: Arm, profile: Profile, pairs: AnyArray, bayesian: bool
) -> tuple[AnyArray, Tails]:
    """Return the draws and the tails of an effect of independent samples, with this ``estimate``.

    ``calibrate`` turns each arm's replicates into draws, in the light of the other's profile, and
    those are then combined.
    """
    xp = namespace(both, profile)
    # One call calibrates all: the controls' entries come first, and then the treatments'.
    arms = both.at(pairs.ravel())
    estimates = arms.estimate.reshape(2, -1)
    slopes = effects.slopes(effect, no_gradient(estimates))
    # The two come to share their degrees of freedom, and each may borrow the other's sign of a long
    # tail. The slopes are the effect's derivatives in the two estimates.
    control, treatment = profiles_in_comparison(profile.at(pairs[0]), profile.at(pairs[1]), slopes)
    joined = Profile._make(
        None if a is None else xp.append(a, b) for a, b in zip(control, treatment, strict=True)
    )

    # A profile's spread is its standard error, so these are the arms' parts of the effect's. Its
    # ``own_df`` is the arm's degrees of freedom from before they were shared.
    errors = xp.stack([xp.abs(slopes[0]) * control.spread, xp.abs(slopes[1]) * treatment.spread])
    df = satterthwaite_df(errors, xp.stack([control.own_df, treatment.own_df]))
    tail_df = satterthwaite_df(errors, xp.stack([control.tails.tail_df, treatment.tails.tail_df]))

    if not effects.divides(effect):
        # Both arms are measured from the control's estimate, so the treatment's is the effect. That
        # spares the digits of a small difference between large values.
        origin = xp.nan_to_num(estimates[0], posinf=0, neginf=0)
        shifted = xp.append(estimates[0] - origin, xp.where(origin == 0, estimates[1], estimate))
        draws = calibrate(
            arms.replicates, arms.baseline, joined, bayesian, shifted, xp.tile(origin, 2)
        )
        differences = draws[:, len(origin) :] - draws[:, : len(origin)]
        limits = treatment.low - control.high, treatment.high - control.low
        return differences, Tails(df, tail_df, *limits)

    # An arm's sign is 1 if no replicate is negative, or else -1 if none is positive, or else 0. So
    # one that is always 0 would pass for positive, though its range may say otherwise.
    is_zero_at_most = (arms.estimate == 0) & (joined.spread == 0) & (joined.high <= 0)
    signs = effects.sign_kept(arms.replicates, arms.baseline, arms.estimate)
    signs = xp.where(is_zero_at_most, -1, signs)
    draws = calibrate(arms.replicates, arms.baseline, joined, bayesian, arms.estimate)
    quotients, limits = quotient_draws(
        effect, estimates[0], xp.split(draws, 2, axis=1), signs.reshape(2, -1)
    )
    return quotients, Tails(df, tail_df, *limits)


@np.errstate(all="ignore")
def combined_draws(
    effect: str, both: Arm, draws: AnyArray, tails: Tails, pairs: AnyArray
) -> tuple[AnyArray, Tails]:
    """Return an effect's draws and tails, from arms' draws that need no more calibration.

    Those of quantiles are such, as they come from the exact law of the order statistics. So are
    those of a nonlinear ``map``. The effect has the lesser of its two arms' degrees of freedom.
    Where both arms' draws are infinite, it may be anything in its range.
    """
    xp = namespace(both, draws)
    sides = [draws.T[entries].T for entries in pairs]  # the control's draws, and the treatment's
    df = xp.asarray(tails.df)[pairs].min(0)
    if effects.divides(effect):
        signs = effects.sign_kept(both.replicates, both.baseline, both.estimate)[pairs]
        values, limits = quotient_draws(effect, both.estimate[pairs[0]], sides, signs)
    else:
        low = xp.asarray(tails.low)[pairs]
        high = xp.asarray(tails.high)[pairs]
        values = sides[1] - sides[0]
        limits = (low[1] - high[0], high[1] - low[0])
    is_unknown = xp.isnan(values) & xp.isinf(sides[0]) & xp.isinf(sides[1])
    values = xp.where(is_unknown, at_either_end(len(values), *limits), values)
    return values, Tails(df, df, *limits)


def at_either_end(count: int, low: AnyArray, high: AnyArray) -> AnyArray:
    """Return ``count`` draws that are ``low`` and ``high`` in turn, along a new first axis.

    They stand in where nothing is known of a value, such as infinity less infinity. NaN would be
    left out of an interval, but these widen it towards both ends of the range.
    """
    xp = namespace(low, high)
    is_even = xp.arange(count) % 2 == 0
    return xp.where(is_even.reshape((-1,) + (1,) * low.ndim), low, high)


@np.errstate(all="ignore")
def paired_quotients(
    effect: str, both: Arm, draws: AnyArray, difference: tuple[AnyArray, Tails], pairs: AnyArray
) -> tuple[AnyArray, Tails]:
    """Return the draws and the tails of a ratio or a lift of two entries of the same sample.

    ``draws`` are those of ``both``, and ``difference`` holds the draws and the tails of the
    treatment less the control. The treatment's draws are rebuilt as the control's plus that
    difference, which was calibrated with the pairing in view. So the ratio, the lift and the
    difference agree on whether there is an effect.
    """
    gaps, tails = difference
    control = draws.T[pairs[0]].T
    # Each is the sign that all of an arm's replicates keep, or 0 if they have both.
    signs = effects.sign_kept(both.replicates, both.baseline, both.estimate)[pairs]
    # A treatment that keeps its sign cannot fall by more than the control is.
    control = namespace(gaps).where((control + gaps) * signs[1:] < 0, -gaps, control)
    sides = [control, control + gaps]
    values, limits = quotient_draws(effect, both.estimate[pairs[0]], sides, signs)
    return values, Tails(tails.df, tails.tail_df, *limits)


def quotient_draws(
    effect: str, control_estimate: AnyArray, draws: list[AnyArray], signs: AnyArray
) -> tuple[AnyArray, tuple[AnyArray, AnyArray]]:
    """Return the draws of a ratio or a lift, and the two ends of its range.

    ``draws`` holds the control's and the treatment's. ``signs`` has a row for each, with the sign
    that all of its replicates keep, or 0. Such a sample keeps that sign in its draws. Where the
    control's draw reaches 0, the effect is infinite, so an interval is unbounded when Fieller's is.
    """
    xp = namespace(draws, signs)
    control, treatment = (
        xp.where(side * sign[None] < 0, 0, side) for side, sign in zip(draws, signs, strict=True)
    )
    # The denominator is made positive, but for draws of the control that have crossed 0.
    sign_of_estimate = xp.where(control_estimate < 0, -1, 1)
    control_sign = xp.where(signs[0] == 0, sign_of_estimate, signs[0])[None]
    denominator = control_sign * control
    numerator = control_sign * treatment if effect == "ratio" else treatment - control

    # The other draws take a limiting value, and are kept out of the division and its derivative.
    is_regular = (denominator > 0) & xp.isfinite(numerator) & xp.isfinite(denominator)
    quotients = xp.where(is_regular, numerator, 0) / xp.where(is_regular, denominator, 1)
    limiting = no_gradient(numerator) / xp.where(denominator <= 0, 0.0, no_gradient(denominator))
    if effect == "lift":  # against an infinite control, any finite treatment has lost all
        limiting = xp.where(xp.isinf(denominator) & xp.isfinite(treatment), -control_sign, limiting)
    elif is_traced(denominator) or (denominator < 0).any():
        # A control that passes 0 turns the ratio round, to the other infinity, so both ends of an
        # interval must open. The draws that crossed are at one infinity. An equal share, those
        # whose denominators are largest, are sent to the other.
        share_crossed = (denominator < 0).sum(0, keepdims=True) / num_defined(denominator)[None]
        is_far = denominator > defined_quantiles(no_gradient(denominator), 1 - share_crossed)
        is_far &= share_crossed > 0
        limiting = xp.where(is_far, -xp.copysign(np.inf, no_gradient(numerator)), limiting)
        is_regular &= ~is_far
    values = xp.where(is_regular, quotients, limiting).astype(control.dtype)
    return values, effects.range_of(effect, signs)
