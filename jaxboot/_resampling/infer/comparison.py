"""The calibrated draws of an effect, from those of two independent samples."""

from typing import NamedTuple

import numpy as np

from jaxboot._core.quantiles import defined_quantiles, num_defined
from jaxboot._core.types import AnyArray, is_traced, namespace
from jaxboot._resampling.infer import effects
from jaxboot._resampling.infer.calibration import calibrate
from jaxboot._resampling.infer.intervals import Tails
from jaxboot._resampling.infer.profile import Profile, compared, constant, satterthwaite_df


class Arm(NamedTuple):
    """One side of a comparison, with a column for each of the effect's entries."""

    estimate: AnyArray
    baseline: AnyArray  # the estimate, as the replicates measure it
    replicates: AnyArray

    def at(self, entries: AnyArray) -> "Arm":
        return Arm(self.estimate[entries], self.baseline[entries], self.replicates.T[entries].T)


@np.errstate(all="ignore")
def effect_draws(
    effect: str, estimate: AnyArray, both: Arm, profile: Profile, pairs: AnyArray, bayesian: bool
) -> tuple[AnyArray, Tails]:
    """Return the draws of ``estimate``, which sets entries ``pairs[1]`` against ``pairs[0]``."""
    xp, arms = namespace(both, profile), both.at(pairs.ravel())
    values = arms.estimate.reshape(2, -1)
    slopes = effects.slopes(effect, constant(values))
    profiles = control, treatment = compared(profile.at(pairs[0]), profile.at(pairs[1]), slopes)
    errors = xp.stack([xp.abs(slopes[0]) * control.spread, xp.abs(slopes[1]) * treatment.spread])
    df = satterthwaite_df(errors, xp.stack([own.own_df for own in profiles]))
    tail_df = satterthwaite_df(errors, xp.stack([own.tails.tail_df for own in profiles]))
    joined = Profile._make(
        a if a is None else xp.append(a, b) for a, b in zip(*profiles, strict=True)
    )

    if not effects.divides(effect):
        # Both arms are measured from the control's estimate, so the treatment's is the effect.
        origin = xp.nan_to_num(values[0], posinf=0, neginf=0)
        starts = xp.append(values[0] - origin, xp.where(origin == 0, values[1], estimate))
        draws = calibrate(
            arms.replicates, arms.baseline, joined, bayesian, starts, xp.tile(origin, 2)
        )
        limits = treatment.low - control.high, treatment.high - control.low
        return draws[:, len(origin) :] - draws[:, : len(origin)], Tails(df, tail_df, *limits)

    signs = effects.sign_kept(arms.replicates, arms.baseline, arms.estimate)
    signs = xp.where((arms.estimate == 0) & (joined.spread == 0) & (joined.high <= 0), -1, signs)
    draws = calibrate(arms.replicates, arms.baseline, joined, bayesian, arms.estimate)
    quotients, limits = quotient_draws(
        effect, values[0], xp.split(draws, 2, 1), signs.reshape(2, -1)
    )
    return quotients, Tails(df, tail_df, *limits)


@np.errstate(all="ignore")
def combined_draws(
    effect: str, both: Arm, draws: AnyArray, tails: Tails, pairs: AnyArray
) -> tuple[AnyArray, Tails]:
    """Do the same from draws that need no more calibration, as those of quantiles."""
    xp, sides = namespace(both, draws), [draws.T[side].T for side in pairs]
    df = xp.asarray(tails.df)[pairs].min(0)
    if effects.divides(effect):
        signs = effects.sign_kept(both.replicates, both.baseline, both.estimate)[pairs]
        values, limits = quotient_draws(effect, both.estimate[pairs[0]], sides, signs)
    else:
        low, high = xp.asarray(tails.low)[pairs], xp.asarray(tails.high)[pairs]
        values, limits = sides[1] - sides[0], (low[1] - high[0], high[1] - low[0])
    is_unknown = xp.isnan(values) & xp.isinf(sides[0]) & xp.isinf(sides[1])
    return xp.where(is_unknown, at_either_end(len(values), *limits), values), Tails(df, df, *limits)


def at_either_end(count: int, low: AnyArray, high: AnyArray) -> AnyArray:
    """Return draws that lie at the two ends in turn, for those of which nothing is known."""
    xp = namespace(low, high)
    return xp.where((xp.arange(count) % 2 == 0).reshape(-1, *[1] * low.ndim), low, high)


@np.errstate(all="ignore")
def paired_quotients(
    effect: str, both: Arm, draws: AnyArray, difference: tuple[AnyArray, Tails], pairs: AnyArray
) -> tuple[AnyArray, Tails]:
    """Do the same for a ratio or a lift of paired entries, given the draws of their difference."""
    (gaps, tails), control = difference, draws.T[pairs[0]].T
    signs = effects.sign_kept(both.replicates, both.baseline, both.estimate)[pairs]
    # A treatment that keeps its sign cannot fall by more than the control is.
    control = namespace(gaps).where((control + gaps) * signs[1:] < 0, -gaps, control)
    sides = [control, control + gaps]
    values, limits = quotient_draws(effect, both.estimate[pairs[0]], sides, signs)
    return values, Tails(tails.df, tails.tail_df, *limits)


def quotient_draws(
    effect: str, control_estimate: AnyArray, draws: list[AnyArray], signs: AnyArray
) -> tuple[AnyArray, tuple[AnyArray, AnyArray]]:
    """Return the draws of a ratio or a lift, and its range.

    A sample whose replicates keep a sign keeps it in its draws. Where the control's draw reaches 0,
    the effect is infinite, so an interval is unbounded when Fieller's is.
    """
    xp = namespace(draws, signs)
    control, treatment = (
        xp.where(side * sign[None] < 0, 0, side) for side, sign in zip(draws, signs, strict=True)
    )
    facing = xp.where(signs[0] == 0, xp.where(control_estimate < 0, -1, 1), signs[0])[None]
    size = facing * control
    top = facing * treatment if effect == "ratio" else treatment - control
    is_finite = (size > 0) & xp.isfinite(top) & xp.isfinite(size)
    quotients = xp.where(is_finite, top, 0) / xp.where(is_finite, size, 1)
    limit = constant(top) / xp.where(size <= 0, 0.0, constant(size))
    if effect == "lift":  # against an infinite control, any finite treatment has lost all
        limit = xp.where(xp.isinf(size) & xp.isfinite(treatment), -facing, limit)
    elif is_traced(size) or (size < 0).any():
        # A control that passes 0 turns the ratio round, to the other infinity. As many of the
        # draws that lie furthest from 0 stand for that.
        share = (size < 0).sum(0, keepdims=True) / num_defined(size)[None]
        is_far = size > defined_quantiles(constant(size), 1 - share)
        is_far &= share > 0
        limit = xp.where(is_far, -xp.copysign(np.inf, constant(top)), limit)
        is_finite &= ~is_far
    limits = effects.range_of(effect, signs)
    return xp.where(is_finite, quotients, limit).astype(control.dtype), limits
