"""Calibrated draws: replicates, corrected for what a small, sparse or skewed sample cannot show.

The default interval is a pair of quantiles of these draws. An entry is one number of the flattened
statistic, and a unit is what is resampled: a row or a cluster. An entry's ``Profile`` describes its
units' influence values, which say how much each moves the estimate. Its long side is the side of
the estimate on which the larger of those lie, and the other is its short side. An unseen unit is
one that the sample might have held, but does not.

A replicate's deviation from the estimate takes these steps, for both bootstraps.

1. The bias that the replicates show is turned round, as in BCa, and the classical bootstrap's
   counts get the skew of Dirichlet weights, which is twice their own.
2. Half an unseen unit joins on either side, with a Gamma(1/2) weight. On 0/1 data that is
   Jeffreys's prior.
3. The sum is scaled as Student's t is, and the long side of a skewed sample is stretched, since a
   sample understates the tail that it has begun to show.
4. The draw keeps to the statistic's range. It reaches 0, or an end of the range, if a typical unit
   of the long side would take it there from the short side. So three differences of 1, among many
   of 0, do not rule out a mean of 0. A contrast has such a unit on its short side anyway.

A contrast is an entry that rests on several others, as a paired difference does. The plug-in
standard error is the root sum of the squared influence values, with no correction for a small
sample.

``_recipe`` works out the coefficients of those steps, and ``_draws`` takes them. Arrays are updated
in place to spare NumPy copies. The same code is traced when the arrays are JAX's.

The random numbers are read from a fixed table by ``variates``, with axes (seed, resample), in runs
that must start at a multiple of ``LAP``.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxboot._core.quantiles import num_defined
from jaxboot._core.types import AnyArray, Numbers, OptionalArray, is_traced, namespace
from jaxboot._resampling.infer.distributions import normal_quantile
from jaxboot._resampling.infer.profile import Profile, no_gradient, safe_divide
from jaxboot._resampling.infer.variates import LAP, Variable, variates

# A fault in the replicates' centre or spread counts from about this many Monte Carlo errors on.
_SIGNIFICANT = 4
# A smooth statistic's bias is under this many standard errors. More is plainly something else,
# such as a maximum or a count of distinct values, whose truth may lie anywhere beyond the estimate.
_TRUSTED_BIAS = 0.25
# The correction of skew is a series, which would throw out replicates wilder than this many errors.
_WILD = 4
_VALUES_A_BLOCK = 8 * LAP  # so that NumPy's temporary arrays stay in the cache
# The upper side is the long one unless its unit is under this share of the lower side's, so that
# rounding does not choose the side of symmetric data.
_NEARLY_EQUAL = 0.999
# Wilson and Hilferty's normal variate can be negative, so it is held above this before it is cubed.
_LEAST_CUBE_ROOT = 0.02
_ROUNDING_IN_EPSILONS = 64  # how far rounding alone may displace replicates that hardly vary
_TIE_IN_ERRORS = 1e-4  # a replicate within this many standard errors of the estimate ties with it


class _Recipe(NamedTuple):
    """The coefficients that turn replicates into draws, each with axes (entry, 1).

    Deviations are measured in ``scale``, which has the sign that puts the long side above 0.
    """

    seeds: AnyArray  # choose the random weights of the unseen units
    student_seeds: AnyArray  # choose Student's scale, which two compared samples share
    centre: AnyArray  # of the replicates
    estimate: AnyArray  # less the trusted part of its bias
    scale: AnyArray
    gain: AnyArray  # multiplies a replicate's deviation, to bring it to that scale
    low: AnyArray  # the range of the statistic
    high: AnyArray
    floor: AnyArray  # the value that a draw may reach on the short side
    # The rest are of the order of 1, so that float32 serves.
    spread: AnyArray  # the plug-in standard error
    skew: AnyArray  # the coefficient of the squared deviation, which adds skew
    long_unit: AnyArray  # how far an unseen unit on the long side moves the estimate
    short_unit: AnyArray
    mirrored: AnyArray  # how much further than ``short_unit`` a unit of the long side would reach
    to_floor: AnyArray  # the deviation at which a draw equals ``floor``
    unit_share: AnyArray  # one unit's share of the whole weight
    inflation: AnyArray  # takes the plug-in standard error to the unbiased one
    df: AnyArray  # the degrees of freedom of Student's scale
    stretch: AnyArray  # the share by which deviations on the long side are lengthened
    doubtful_bias: OptionalArray  # twice the rest of the bias; a draw loses a uniform share of it
    clearance: OptionalArray  # how many standard errors a denominator lies from 0, if there is one


# The fields that are of the order of 1, and may be held in float32.
_NARROW_FIELDS = _Recipe._fields[_Recipe._fields.index("spread") :]


@np.errstate(all="ignore")
def calibrate(
    replicates: AnyArray,
    baseline: AnyArray,
    profile: Profile,
    bayesian: bool,
    estimate: AnyArray,
    origin: Numbers = 0.0,
) -> AnyArray:
    """Return a calibrated draw for each replicate. Both have axes (resample, entry).

    A replicate that is not finite stays as it is. ``baseline`` is the statistic of the data as the
    replicates measure it. The draws are measured from ``origin``, as ``estimate`` is, which spares
    the digits of a small difference.
    """
    recipe = _recipe(replicates, baseline, profile, bayesian, estimate, origin)
    num_resamples, num_entries = replicates.shape
    resamples = range(num_resamples)
    if namespace(replicates, recipe.spread) is not np:
        return _draws(replicates.T, recipe, resamples).T.astype(replicates.dtype)
    # NumPy works through blocks of entries and resamples that are small enough for the cache.
    draws = np.empty((num_entries, num_resamples), replicates.dtype)
    entries_a_block = max(_VALUES_A_BLOCK // num_resamples, 1)
    for first in range(0, num_entries, entries_a_block):
        entries = slice(first, first + entries_a_block)
        block_recipe = _Recipe._make(None if field is None else field[entries] for field in recipe)
        for start in range(0, num_resamples, _VALUES_A_BLOCK):
            run = slice(start, start + _VALUES_A_BLOCK)
            draws[entries, run] = _draws(replicates.T[entries, run], block_recipe, resamples[run])
    return draws.T


def _draws(replicates: AnyArray, recipe: _Recipe, resamples: range) -> AnyArray:
    """Take the module's four steps, on replicates with axes (entry, resample).

    ``resamples`` holds the numbers of the columns, which choose their random variates.
    """
    xp = namespace(replicates, recipe.seeds, recipe.spread)

    def matters(coefficients: AnyArray) -> bool:
        """Tell whether a step must be taken. NumPy skips one whose coefficients are all 0."""
        return xp is not np or bool(coefficients.any())

    deviations = replicates - recipe.centre
    all_are_finite = xp is np and np.isfinite(deviations.sum())
    if not all_are_finite:
        is_finite = xp.isfinite(deviations)
        deviations = xp.where(is_finite, deviations, 0)
    deviations *= recipe.gain
    deviations = deviations.astype(recipe.spread.dtype)
    if matters(recipe.skew):
        # Cornish and Fisher's term adds skew, and has a mean of about 0.
        variance = recipe.spread * recipe.spread
        skew_term = xp.minimum(deviations * deviations, _WILD**2 * variance)
        skew_term -= variance
        skew_term *= recipe.skew
        deviations += skew_term

    # Steps 2 and 3: the unseen units, Student's scale, and the stretch.
    noise = _Noise.of(recipe, resamples)
    deviations += noise.long_weight * recipe.long_unit
    deviations -= noise.short_weight * recipe.short_unit
    deviations *= noise.factor
    deviations += recipe.stretch * xp.maximum(deviations, 0)
    if recipe.doubtful_bias is not None:
        uniform = variates(Variable.UNIFORM, recipe.seeds[:, 0], resamples)
        deviations -= recipe.doubtful_bias * uniform
    draws = recipe.scale * deviations
    draws += recipe.estimate

    # Step 4: the floor, and the range.
    if matters((recipe.mirrored > 0) & (recipe.to_floor > -np.inf)):
        # This is the deviation if the short side's unseen unit were as large as a typical unit of
        # the long side. A draw that would then pass the floor is put on it.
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
    return draws if all_are_finite else xp.where(is_finite, draws, replicates)


class _Noise(NamedTuple):
    """The random numbers that calibration adds, with axes (entry, resample).

    They are the Gamma(1/2) weights of the two unseen units, and a factor that gives Student's law
    and renormalises the weights. The first axis has length 1 if all entries share their numbers.
    """

    long_weight: AnyArray
    short_weight: AnyArray
    factor: AnyArray

    @classmethod
    def of(cls, recipe: _Recipe, resamples: range) -> "_Noise":
        """Read the random numbers of steps 2 and 3, for the resamples with these numbers."""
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
        # The whole weight is now 1 + unit_share * (the two weights). The factor is divided by
        # that, and multiplied by the inflation.
        total = long_weight + short_weight
        total *= unit_share / inflation
        total += 1 / inflation
        factor = _student_scales(df, student_seeds[:, 0], resamples)
        factor /= total
        return cls(long_weight, short_weight, factor)


def _student_scales(df: AnyArray, seeds: AnyArray, resamples: range) -> AnyArray:
    """Draw sqrt(df / chi-squared), by which a normal variate becomes Student's.

    Wilson and Hilferty's cube of a normal gives a chi-squared variate with 2 more degrees of
    freedom, where it is accurate. Multiplying by uniform ** (2 / df) takes those 2 away exactly.
    The result has axes (entry, resample). Step 3 multiplies the deviations by it, to allow for a
    variance that was itself estimated.
    """
    xp = namespace(df, seeds)
    variance = 2 / (9 * (df + 2))
    root = variates(Variable.NORMAL, seeds, resamples) * xp.sqrt(variance)
    root += 1 - variance
    root = xp.maximum(root, _LEAST_CUBE_ROOT)
    root *= xp.sqrt(root)  # from the cube root of chi-squared / (df + 2) to its square root
    # An exponential variate is minus the logarithm of a uniform one.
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
    """Work out the coefficients of each entry's draws, from the arguments of ``calibrate``."""
    xp = namespace(replicates, profile.spread)
    is_long_above = profile.above >= _NEARLY_EQUAL * profile.below
    sign = xp.where(is_long_above, 1, -1)
    # The profile's ``above`` and ``below`` are how far an unseen unit on either side would move the
    # estimate. Its ``spread`` is the plug-in standard error, and its ``count`` the number of units.
    long_unit, short_unit = _unseen_units(profile, xp)
    # Any positive size would do. This one brings both the spread and the units to at most 1.
    size = no_gradient(xp.hypot(profile.spread, long_unit))
    size = xp.where(size > 0, size, 1)
    scale = sign * size

    to_plug_in = _to_plug_in_error(profile, bayesian, len(replicates), xp)
    # This is Bessel's factor, sqrt(count / own_df), where ``own_df`` is the count less the number
    # of strata. A further sqrt(count / (count - 1/2)) offsets part of the unseen units' weight.
    inflation = profile.count / xp.sqrt(profile.own_df * (profile.count - 0.5))
    spread = profile.spread / size
    # A term c * (x**2 - spread**2) adds 6 * c * spread to the skewness, and the classical bootstrap
    # lacks ``profile.skew``, the estimate's skewness. Dirichlet weights have the full skew already.
    skew = 0 * spread if bayesian else sign * safe_divide(profile.skew / 6, spread)

    excess = long_unit - short_unit
    # The stretch grows with the long unit's excess over the short one, and ``profile.stretch`` is
    # its greatest value. The asymmetry keeps the chance skew of symmetric data from widening its
    # interval.
    asymmetry = no_gradient(safe_divide(excess, long_unit + short_unit))
    stretch = no_gradient(excess) / size * xp.sqrt(asymmetry) * profile.stretch

    displacement, bias, doubtful_bias = _bias(replicates, baseline, profile, bayesian)
    has_doubtful_bias = is_traced(doubtful_bias) or doubtful_bias.any()

    # The floor is the short side's extreme value, or 0 if a draw would come to that first.
    # ``least`` and ``most`` are the statistic's values if all units were the lowest, or the
    # highest.
    extreme = xp.where(is_long_above, profile.least, profile.most)
    is_zero_on_short_side = sign * profile.estimate > 0
    zero_or_extreme = sign * xp.maximum(sign * extreme, 0)
    floor = xp.where(is_zero_on_short_side, zero_or_extreme, extreme) - origin

    recipe = _Recipe(
        seeds=profile.seeds,
        student_seeds=profile.student_seeds,
        centre=baseline + displacement,
        estimate=estimate - bias,
        scale=scale,
        gain=sign * to_plug_in / size,
        low=profile.low - origin,
        high=profile.high - origin,
        floor=floor,
        spread=spread,
        skew=skew,
        long_unit=long_unit / size,
        short_unit=short_unit / size,
        mirrored=xp.maximum(profile.event - short_unit, 0) / size,
        to_floor=no_gradient((floor - estimate + bias) / scale),
        unit_share=profile.unit_share,
        inflation=inflation,
        df=profile.df,
        stretch=stretch,
        doubtful_bias=2 * doubtful_bias / scale if has_doubtful_bias else None,
        clearance=profile.clearance,
    )
    return _as_columns(recipe, np.float32 if xp is np else replicates.dtype)


def _unseen_units(profile: Profile, xp: ModuleType) -> tuple[AnyArray, AnyArray]:
    """Return how far an unseen unit moves the estimate on the long side, and on the short one.

    These are the sizes of the units that step 2 adds. The profile's ``event`` is the mean size of
    the long side's units.
    """
    long_unit = xp.maximum(profile.above, profile.below)
    short_unit = xp.minimum(profile.above, profile.below)
    # In a contrast, an event may go either way. So its short side takes a typical unit of the long
    # side, but only where it has shown next to nothing of its own.
    short_unit_of_contrast = xp.maximum(short_unit, profile.event - 2 * short_unit)
    return long_unit, xp.where(profile.is_contrast, short_unit_of_contrast, short_unit)


def _to_plug_in_error(
    profile: Profile, bayesian: bool, num_resamples: int, xp: ModuleType
) -> AnyArray:
    """Return the factor that takes the replicates' standard deviation to the plug-in error.

    The steps assume deviations of the plug-in size, so each is multiplied by this factor first. As
    a rule the way of resampling gives it. Unbiased replicates, as under strata, have count / df
    times the plug-in variance, and Bayesian ones count / (count + 1) times.

    ``profile.correction`` is the same factor as measured: the influence values' standard error over
    the replicates'. It is used instead if it is significantly larger. For a binomial proportion,
    each of whose units is one trial, it is also used if it is significantly smaller.
    """
    count = profile.count
    variance_ratio = xp.where(profile.is_unbiased, profile.own_df / count, 1 + bayesian / count)
    expected = variance_ratio**0.5
    # The relative Monte Carlo error of a standard deviation goes as 1 / sqrt(num_resamples).
    noise = _SIGNIFICANT / (4 * num_resamples) ** 0.5
    is_larger = profile.correction > xp.maximum(expected, 1) + noise
    is_smaller = profile.correction < xp.minimum(expected, 1) - noise
    return xp.where(is_larger | (profile.is_binomial & is_smaller), profile.correction, expected)


def _as_columns(recipe: _Recipe, narrow_dtype: DTypeLike) -> _Recipe:
    """Give each field a last axis for the resamples, and cast those that need few digits.

    The fields then broadcast against replicates with axes (entry, resample), and a narrow type
    makes the passes over those cheaper.
    """
    columns = {}
    for name, values in recipe._asdict().items():
        if values is None:
            continue
        if name in _NARROW_FIELDS and values.dtype.kind == "f":
            values = values.astype(narrow_dtype)
        columns[name] = values[:, None]
    return recipe._replace(**columns)


def _bias(
    replicates: AnyArray, baseline: AnyArray, profile: Profile, bayesian: bool
) -> tuple[Numbers, Numbers, AnyArray]:
    """Return the replicates' displacement, and the trusted and the doubtful part of the bias.

    The displacement is how far the replicates' centre lies from ``baseline``, or 0 where Monte
    Carlo error explains that. It is also the estimate's bias, which is trusted up to
    ``_TRUSTED_BIAS`` standard errors. Under a block bootstrap, though, it comes from the joins of
    the blocks, and says nothing of the estimate. Step 1 takes all of the trusted part from each
    draw, and a random multiple of the doubtful part, which widens the interval.
    """
    xp = namespace(replicates, profile.spread)
    spread = profile.spread
    replicates = no_gradient(replicates)
    baseline = no_gradient(baseline)
    mean_shift = _mean_shift(replicates, baseline, xp)
    rounding = _ROUNDING_IN_EPSILONS * xp.finfo(replicates.dtype).eps * abs(baseline)
    threshold = _SIGNIFICANT * spread / len(replicates) ** 0.5 + rounding
    is_displaced = (abs(mean_shift) > threshold) & (spread > 0)
    if xp is np and not is_displaced.any():
        return 0, 0, np.zeros(1)

    # BCa's measure is the normal score of the share of replicates below the estimate, in which a
    # tie counts half. No change of scale alters it. What skew explains of it is not bias.
    margin = _TIE_IN_ERRORS * no_gradient(spread) + rounding
    twice_below = sum((replicates < (baseline + side * margin)[None]).sum(0) for side in (-1, 1))
    share_below = twice_below / (2 * xp.maximum(num_defined(replicates), 1))
    score = normal_quantile(xp.clip(share_below, 0.01, 0.99))
    by_rank = profile.skew * (1 + bayesian) / 6 - score

    # From here on, all is in standard errors.
    # The share tells the displacement well only while the estimate lies among the bulk of the
    # replicates. Further out, and under a block bootstrap, their mean is used.
    goes_by_mean = (xp.abs(score) > 1) | profile.has_blocks
    displacement = xp.where(goes_by_mean, safe_divide(mean_shift, spread), by_rank)
    displacement = no_gradient(xp.where(is_displaced, displacement, 0)).astype(spread.dtype)
    bias = xp.where(profile.has_blocks, 0, displacement)
    trusted = xp.clip(bias, -_TRUSTED_BIAS, _TRUSTED_BIAS)
    return displacement * spread, trusted * spread, (bias - trusted) * spread


def _mean_shift(replicates: AnyArray, baseline: AnyArray, xp: ModuleType) -> AnyArray:
    """Return the mean of each entry's finite replicates, less ``baseline``.

    It shows whether the replicates are displaced at all, and so whether there is a bias to correct.
    They have axes (resample, entry).
    """
    if xp is np:
        # If all are finite, one pass with no temporary array will do.
        mean_shift = replicates.mean(0) - baseline
        if np.isfinite(mean_shift).all():
            return mean_shift
    shifts = replicates - baseline[None]
    return xp.where(xp.isfinite(shifts), shifts, 0).sum(0) / xp.isfinite(shifts).sum(0)
