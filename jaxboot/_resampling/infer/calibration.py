"""Calibrated draws: replicates, corrected for what a small, sparse or skewed sample cannot show.

A replicate's deviation from the estimate takes these steps, for both bootstraps.

1. The bias that the replicates show is turned round, as in BCa, and counts get the skew of
   Dirichlet weights, which is twice their own.
2. Half an unseen unit joins on either side, with a Gamma(1/2) weight. On 0/1 data that is
   Jeffreys's prior.
3. The sum is scaled as Student's t is, and the longer side of a skewed sample is stretched, since a
   sample understates the tail that it has begun to show.
4. The draw keeps to the statistic's range. It reaches 0, or an end of the range, if a typical unit
   of the long side would take it there from the short side. So three differences of 1, among many
   of 0, do not rule out a mean of 0. A contrast has such a unit on its short side anyway.

``profile.py`` says what a sample knows of each of these.
"""

from typing import NamedTuple

import numpy as np

from jaxboot._core.quantiles import num_defined
from jaxboot._core.types import AnyArray, Numbers, OptionalArray, is_traced, namespace
from jaxboot._resampling.infer.distributions import normal_quantile
from jaxboot._resampling.infer.profile import Profile, constant, quotient
from jaxboot._resampling.infer.variates import LAP, Variable, variates

# A fault in the replicates' centre or spread counts from about this many Monte Carlo errors on.
_SIGNIFICANT = 4
# A smooth statistic's bias is under this many standard errors. More is plainly something else,
# such as a maximum or a count of distinct values, whose truth may lie anywhere beyond the estimate.
_TRUSTED_BIAS = 0.25
# The correction of skew is a series, which would throw out replicates wilder than this many errors.
_WILD = 4
_VALUES_A_BLOCK = 8 * LAP  # so that NumPy's temporary arrays stay in the cache


class _Recipe(NamedTuple):
    """The coefficients of each entry's draws.

    Deviations are measured in ``scale``, which has the sign that puts the longer side above 0.
    """

    seeds: AnyArray
    student_seeds: AnyArray
    centre: AnyArray  # of the replicates
    estimate: AnyArray  # less the bias
    scale: AnyArray
    gain: AnyArray  # from a replicate's deviation to that scale
    low: AnyArray
    high: AnyArray
    floor: AnyArray  # the value that a draw may reach on the short side
    # The rest are of the order of 1, so that float32 serves.
    spread: AnyArray
    skew: AnyArray
    long_unit: AnyArray
    short_unit: AnyArray
    mirrored: AnyArray  # how much further than ``short_unit`` a unit of the long side would reach
    to_floor: AnyArray
    unit_share: AnyArray
    inflation: AnyArray
    df: AnyArray
    stretch: AnyArray
    doubtful_bias: OptionalArray
    clearance: OptionalArray


_FIRST_NARROW = _Recipe._fields.index("spread")


@np.errstate(all="ignore")
def calibrate(
    replicates: AnyArray,
    baseline: AnyArray,
    profile: Profile,
    bayesian: bool,
    estimate: AnyArray,
    origin: Numbers = 0.0,
) -> AnyArray:
    """Return the draws, with a row for each replicate. One that is not finite stays as it is.

    ``baseline`` is the statistic of the data as the replicates measure it. The draws are measured
    from ``origin``, as ``estimate`` is, which spares the digits of a small difference.
    """
    recipe = _recipe(replicates, baseline, profile, bayesian, estimate, origin)
    count, size = replicates.shape
    if namespace(replicates, recipe.spread) is not np:
        return _draws(replicates.T, recipe, range(count)).T.astype(replicates.dtype)
    draws, step = np.empty((size, count), replicates.dtype), max(_VALUES_A_BLOCK // count, 1)
    for first in range(0, size, step):
        entries = slice(first, first + step)
        some = _Recipe._make(None if x is None else x[entries] for x in recipe)
        for start in range(0, count, _VALUES_A_BLOCK):
            run = slice(start, start + _VALUES_A_BLOCK)
            draws[entries, run] = _draws(replicates.T[entries, run], some, range(count)[run])
    return draws.T


def _draws(replicates: AnyArray, recipe: _Recipe, resamples: range) -> AnyArray:
    """Take the module's steps. Here each entry is a row, and each resample a column."""
    xp = namespace(replicates, recipe.seeds, recipe.spread)

    def matters(coefficients: AnyArray) -> bool:
        """NumPy is spared a pass that would change nothing."""
        return xp is not np or bool(coefficients.any())

    deviations = replicates - recipe.centre
    are_finite = xp is np and np.isfinite(deviations.sum())
    if not are_finite:
        is_finite = xp.isfinite(deviations)
        deviations = xp.where(is_finite, deviations, 0)
    deviations *= recipe.gain
    deviations = deviations.astype(recipe.spread.dtype)
    if matters(recipe.skew):
        variance = recipe.spread * recipe.spread
        tame = xp.minimum(deviations * deviations, _WILD**2 * variance)
        tame -= variance
        tame *= recipe.skew
        deviations += tame

    noise = _Noise.of(recipe, resamples)
    deviations += noise.long_weight * recipe.long_unit
    deviations -= noise.short_weight * recipe.short_unit
    deviations *= noise.factor
    deviations += recipe.stretch * xp.maximum(deviations, 0)
    if recipe.doubtful_bias is not None:
        deviations -= recipe.doubtful_bias * variates(
            Variable.UNIFORM, recipe.seeds[:, 0], resamples
        )
    draws = recipe.scale * deviations
    draws += recipe.estimate

    if matters((recipe.mirrored > 0) & (recipe.to_floor > -np.inf)):
        mirrored = deviations - noise.short_weight * noise.factor * recipe.mirrored
        reaches_floor = (mirrored < recipe.to_floor) & (deviations >= recipe.to_floor)
        if matters(reaches_floor):
            draws = xp.where(reaches_floor, recipe.floor, draws)
    if recipe.clearance is not None:
        # Fieller's interval is unbounded at each level at which the denominator may be 0.
        t = noise.factor * variates(Variable.SPARE_NORMAL, recipe.seeds[:, 0], resamples)
        draws = xp.where(xp.abs(t) > recipe.clearance, xp.copysign(np.inf, t), draws)
    if matters((recipe.low > -np.inf) | (recipe.high < np.inf)):
        draws = xp.minimum(xp.maximum(draws, recipe.low), recipe.high)
    return draws if are_finite else xp.where(is_finite, draws, replicates)


class _Noise(NamedTuple):
    """The weights of the two unseen units, and the factor that gives Student's law."""

    long_weight: AnyArray
    short_weight: AnyArray
    factor: AnyArray

    @classmethod
    def of(cls, recipe: _Recipe, resamples: range) -> "_Noise":
        inputs = [
            recipe.seeds,
            recipe.student_seeds,
            recipe.df,
            recipe.unit_share,
            recipe.inflation,
        ]
        if namespace(*inputs) is np and all((each == each[0]).all() for each in inputs):
            inputs = [each[:1] for each in inputs]  # as for the columns of one table
        seeds, student_seeds, df, unit_share, inflation = inputs
        long_weight = variates(Variable.LONG_WEIGHT, seeds[:, 0], resamples)
        short_weight = variates(Variable.SHORT_WEIGHT, seeds[:, 0], resamples)
        # The unseen units take their share of the whole weight.
        total = long_weight + short_weight
        total *= unit_share / inflation
        total += 1 / inflation
        factor = _student_scales(df, student_seeds[:, 0], resamples)
        factor /= total
        return cls(long_weight, short_weight, factor)


def _student_scales(df: AnyArray, seeds: AnyArray, resamples: range) -> AnyArray:
    """Draw sqrt(df / chi-squared), by which a normal variate becomes Student's.

    Wilson and Hilferty's cube of a normal gives a chi-squared variate with 2 more degrees of
    freedom, where it is accurate. A power of a uniform one then takes those 2 away exactly.
    """
    xp, variance = namespace(df, seeds), 2 / (9 * (df + 2))
    root = variates(Variable.NORMAL, seeds, resamples) * xp.sqrt(variance)
    root += 1 - variance
    root = xp.maximum(root, 0.02)
    root *= xp.sqrt(root)
    exponent = variates(Variable.EXPONENTIAL, seeds, resamples) * (1 / df)
    exponent += xp.log(df / (df + 2)) / 2
    return xp.exp(exponent) / root


def _recipe(
    replicates: AnyArray,
    baseline: AnyArray,
    profile: Profile,
    bayesian: bool,
    estimate: AnyArray,
    origin: Numbers,
) -> _Recipe:
    xp, count = namespace(replicates, profile.spread), profile.count
    # Rounding must not choose the side of symmetric data.
    is_rising = profile.above >= 0.999 * profile.below
    sign = xp.where(is_rising, 1, -1)
    long_unit = xp.maximum(profile.above, profile.below)
    short_unit = xp.minimum(profile.above, profile.below)
    # This tells only where the short side has shown next to nothing.
    opposite = xp.maximum(short_unit, profile.event - 2 * short_unit)
    short_unit = xp.where(profile.is_contrast, opposite, short_unit)
    size = constant(xp.hypot(profile.spread, long_unit))
    size = xp.where(size > 0, size, 1)

    # These bring the replicates' variance to the plug-in one, and then all to the unbiased one.
    to_plug_in = xp.where(profile.is_unbiased, profile.own_df / count, 1 + bayesian / count) ** 0.5
    noise = _SIGNIFICANT / (4 * len(replicates)) ** 0.5
    is_corrected = profile.correction > xp.maximum(to_plug_in, 1) + noise
    is_corrected |= profile.is_binomial & (profile.correction < xp.minimum(to_plug_in, 1) - noise)
    to_plug_in = xp.where(is_corrected, profile.correction, to_plug_in)
    inflation = count / xp.sqrt(profile.own_df * (count - 0.5))
    spread = profile.spread / size
    skew = 0 * spread if bayesian else sign * quotient(profile.skew / 6, spread)

    excess = long_unit - short_unit
    # The asymmetry keeps the chance skew of symmetric data from widening its interval.
    asymmetry = constant(quotient(excess, long_unit + short_unit))
    share = constant(excess) / size
    stretch = share * xp.sqrt(asymmetry) * profile.stretch

    displacement, bias, doubtful_bias = _bias(replicates, baseline, profile, bayesian)
    edge = xp.where(is_rising, profile.least, profile.most)
    floor = xp.where(sign * profile.estimate > 0, sign * xp.maximum(sign * edge, 0), edge) - origin
    has_doubts = is_traced(doubtful_bias) or doubtful_bias.any()
    recipe = _Recipe(
        seeds=profile.seeds,
        student_seeds=profile.student_seeds,
        centre=baseline + displacement,
        estimate=estimate - bias,
        scale=sign * size,
        gain=sign * to_plug_in / size,
        low=profile.low - origin,
        high=profile.high - origin,
        floor=floor,
        spread=spread,
        skew=skew,
        long_unit=long_unit / size,
        short_unit=short_unit / size,
        mirrored=xp.maximum(profile.event - short_unit, 0) / size,
        to_floor=constant((floor - estimate + bias) / (sign * size)),
        unit_share=profile.unit_share,
        inflation=inflation,
        df=profile.df,
        stretch=stretch,
        doubtful_bias=2 * doubtful_bias / (sign * size) if has_doubts else None,
        clearance=profile.clearance,
    )
    narrow = np.float32 if xp is np else replicates.dtype

    def as_column(place: int, values: OptionalArray) -> OptionalArray:
        is_narrow = values is not None and place >= _FIRST_NARROW and values.dtype.kind == "f"
        return None if values is None else (values.astype(narrow) if is_narrow else values)[:, None]

    return _Recipe._make(as_column(*each) for each in enumerate(recipe))


def _bias(
    replicates: AnyArray, baseline: AnyArray, profile: Profile, bayesian: bool
) -> tuple[Numbers, Numbers, AnyArray]:
    """Return how far the replicates are displaced, and that as the estimate's bias, in two parts.

    The first part is trusted, and the second is not. Under blocks the displacement comes from their
    joins, and says nothing of the estimate.
    """
    xp, spread = namespace(replicates, profile.spread), profile.spread
    replicates, baseline = constant(replicates), constant(baseline)
    mean = replicates.mean(0) - baseline if xp is np else np.nan
    if xp is not np or not np.isfinite(mean).all():
        shifts = replicates - baseline[None]
        mean = xp.where(xp.isfinite(shifts), shifts, 0).sum(0) / xp.isfinite(shifts).sum(0)
    # Rounding alone can displace replicates that hardly vary.
    rounding = 64 * xp.finfo(replicates.dtype).eps * abs(baseline)
    is_displaced = (abs(mean) > _SIGNIFICANT * spread / len(replicates) ** 0.5 + rounding) & (
        spread > 0
    )
    if xp is np and not is_displaced.any():
        return 0, 0, np.zeros(1)
    # BCa's measure, which no change of scale alters, less what skew explains.
    margin = 1e-4 * constant(spread) + rounding
    below = sum((replicates < (baseline + side * margin)[None]).sum(0) for side in (-1, 1))
    score = normal_quantile(
        xp.clip(below / (2 * xp.maximum(num_defined(replicates), 1)), 0.01, 0.99)
    )
    by_rank = profile.skew * (1 + bayesian) / 6 - score
    errors = xp.where((xp.abs(score) > 1) | profile.has_blocks, quotient(mean, spread), by_rank)
    errors = constant(xp.where(is_displaced, errors, 0)).astype(spread.dtype)
    bias = xp.where(profile.has_blocks, 0, errors)
    trusted = xp.clip(bias, -_TRUSTED_BIAS, _TRUSTED_BIAS)
    return errors * spread, trusted * spread, (bias - trusted) * spread
