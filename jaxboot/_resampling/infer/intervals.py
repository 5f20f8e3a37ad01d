"""Intervals and tail shares from a table of replicates, on the host or inside a trace.

These are the textbook's methods: percentile, basic, normal, BCa and studentized (Efron and
Tibshirani, 1993). Each is a ``Method``: it takes a ``Table`` and a column of levels between 0 and
1, and returns the confidence bound at each, with axes (level, entry). An entry is one number of the
flattened statistic. A replicate is defined unless it is NaN.

The default method reads calibrated draws instead, which are replicates corrected for a small or
skewed sample. It lies in ``tails.py``, and builds on the quantiles and the counts here.

``Result``, which a bootstrap returns, answers a user's question by calling one of these functions
on its table. A p-value's ``alternative`` is ``"two-sided"``, ``"less"`` or ``"greater"``.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jaxboot._core.execution.placement import run_where_it_lies
from jaxboot._core.inputs.options import central_levels
from jaxboot._core.quantiles import defined_quantiles, num_defined
from jaxboot._core.types import AnyArray, OptionalArray, PyTree, namespace
from jaxboot._resampling.infer.distributions import normal_cdf, normal_quantile

# An infinite t is held as this, so that its quantiles can be interpolated.
_STANDS_FOR_INFINITY = 1e30
# A variance from two sums is trusted while it is this share of the sum of squares, or more.
_LEAST_UNCANCELLED = 1e-5
_REPLICATES_FOR_TIES = 512  # how many are read to tell their typical distance from the estimate
_NUM_HALVES = 32  # the random halves of the replicates from which a Monte Carlo error is measured
_SHUFFLE_LENGTH = 4096  # the pattern that picks a half repeats after so many replicates
_PAST_THE_POLE = (
    "This level lies past BCa's pole, so an end is clamped to the most extreme replicate."
)


class Tails(NamedTuple):
    """What is known of each entry's calibrated draws beyond the last of them."""

    df: AnyArray  # of the estimate's variance, on normal data
    tail_df: AnyArray  # of the Student's law that carries the draws on, which kurtosis lowers
    low: AnyArray  # the range of the statistic
    high: AnyArray


class Table(NamedTuple):
    """All that an interval method reads. The optional fields are there for those that need them.

    ``replicates`` and ``pivots`` have axes (resample, entry), and the other arrays a number for
    each entry. For the default method, ``replicates`` holds the calibrated draws.
    """

    estimate: AnyArray
    replicates: AnyArray
    standard_error: AnyArray
    rounding: OptionalArray = None  # how far equal resamples may differ, as a share of the spread
    acceleration: OptionalArray = None  # BCa's
    tails: Tails | Any = None
    pivots: OptionalArray = None  # the bootstrap t statistics
    pivot_error: OptionalArray = None  # the data's own standard error, of the kind in the pivots
    # If it is there, a method notes each reason to doubt an interval, with whether that applies.
    doubts: dict[str, AnyArray] | None = None

    @property
    def xp(self) -> ModuleType:
        """NumPy for an eager question and ``jax.numpy`` in a trace, so one method serves both."""
        return namespace(self.estimate)


@np.errstate(invalid="ignore")
def spread_of_replicates(replicates: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the standard deviation of each column's finite values, and the number of the others.

    It is 0 where only rounding makes them differ, and NaN where fewer than two are finite. These
    are a result's standard error and its count of undefined replicates.
    """
    xp = namespace(replicates)
    size = len(replicates)
    if xp is np:
        # Two sums with no temporary array will do, unless they cancel or a replicate is NaN.
        squares = np.einsum("ij,ij->j", replicates, replicates)
        variation = squares - replicates.sum(0) ** 2 / size
        if (variation > _LEAST_UNCANCELLED * squares).all():
            return np.sqrt(variation / (size - 1)), np.zeros(len(squares), int)
    finite = xp.isfinite(replicates)
    count = finite.sum(0)
    mean = xp.where(finite, replicates, 0).sum(0) / count.astype(replicates.dtype)
    deviations = xp.where(finite, replicates - mean[None], 0)
    # Squares of float32 deviations of 1e-25 or 1e25 would leave its range.
    largest = xp.abs(deviations).max(0)
    scaled_squares = ((deviations / xp.where(largest > 0, largest, 1)[None]) ** 2).sum(0)
    scaled_variance = xp.where(largest > 0, scaled_squares, 1) / (count - 1).astype(largest.dtype)
    deviation = largest * xp.sqrt(scaled_variance)
    rounding = 8 * xp.finfo(replicates.dtype).eps * xp.abs(mean)
    deviation = xp.where(deviation <= rounding, 0, deviation)
    return xp.where(count > 1, deviation, np.nan), len(replicates) - count


def tie_margin(table: Table, value: AnyArray) -> AnyArray:
    """Return the distance from ``value`` within which a replicate ties with it, for each entry.

    Equal resamples may differ by a rounding. The margin covers that, and is too narrow to matter
    otherwise. Discrete data has many true ties, which BCa and the p-values must count as such.
    """
    xp = table.xp
    replicates = table.replicates
    # Unlike the standard error, a quantile of the distances is not led by wild replicates.
    distances = xp.abs(xp.asarray(replicates[:_REPLICATES_FOR_TIES]) - table.estimate[None])
    distances = xp.where((distances > 0) & (distances < np.inf), distances, np.nan)
    typical = defined_quantiles(distances, xp.full((1, 1), 0.9))[0]
    rounding_of_replicates = table.rounding * xp.nan_to_num(typical, posinf=0)
    rounding_of_value = xp.finfo(replicates.dtype).eps * xp.nan_to_num(abs(value), posinf=0)
    return rounding_of_replicates + rounding_of_value


def tail_counts(table: Table, value: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Count each entry's defined replicates: below ``value``, tied with it, and in all.

    BCa's bias correction counts about the estimate, and a p-value about its null.
    """
    replicates = table.replicates
    margin = tie_margin(table, value)
    below = (replicates < (value - margin)[None]).sum(0)
    up_to = (replicates <= (value + margin)[None]).sum(0)
    counts = below, up_to - below, num_defined(replicates)
    return tuple(table.xp.asarray(x, replicates.dtype) for x in counts)  # type: ignore[return-value]


def _probit(count: AnyArray, total: AnyArray) -> AnyArray:
    """Return the normal score of count / total, kept finite by half a count at either end.

    BCa works in such scores, which would be infinite if all replicates lay to one side.
    """
    xp = namespace(count)
    total = xp.maximum(total, 1)
    return normal_quantile(xp.clip(count, 0.5, total - 0.5) / total)


def bias_correction(table: Table) -> AnyArray:
    """Return BCa's z0: the normal score of the share of replicates below the estimate.

    A tie counts half. It measures the median bias, by which BCa shifts the levels of its bounds and
    its p-values.
    """
    below, ties, total = tail_counts(table, table.estimate)
    return _probit(below + ties / 2, total)


def percentile(table: Table, levels: AnyArray) -> AnyArray:
    """Return the replicates' own quantiles at these levels, which are the percentile bounds."""
    return table.xp.asarray(defined_quantiles(table.replicates, levels))


def basic(table: Table, levels: AnyArray) -> AnyArray:
    """Return the basic bounds: the replicates' opposite quantiles, reflected about the estimate."""
    return 2 * table.estimate[None] - percentile(table, 1 - levels)


def normal(table: Table, levels: AnyArray) -> AnyArray:
    """Return the bounds of a normal law about the estimate, with the bootstrap's standard error."""
    return table.estimate[None] + normal_quantile(levels) * table.standard_error[None]


def bca(table: Table, levels: AnyArray) -> AnyArray:
    """Return Efron's (1987) bias-corrected and accelerated bounds.

    Each is the replicates' quantile at the level Phi(z0 + z / (1 - a z)), where z0 is the bias
    correction, a is the acceleration, and z is z0 plus the level's normal score. Past the pole at a
    z = 1 that formula turns back, so the bound is then the most extreme replicate.
    """
    xp = table.xp
    bias = bias_correction(table)
    z = bias + normal_quantile(levels)
    denominator = 1 - table.acceleration[None] * z
    past_pole = denominator <= 0
    if table.doubts is not None:
        table.doubts[_PAST_THE_POLE] = past_pole.any()
    adjusted = normal_cdf(bias + z / xp.where(past_pole, 1, denominator))
    extreme_level = z > 0  # which counts as 1 for an upper bound, and as 0 for a lower one
    return percentile(table, xp.where(past_pole, extreme_level, adjusted))


def studentized(table: Table, levels: AnyArray) -> AnyArray:
    """Return the bootstrap-t bounds: the estimate, less a quantile of t times its own error.

    The resamples' t statistics are the table's ``pivots``. A bound at level p takes their quantile
    at 1 - p.
    """
    xp = table.xp
    t = table.xp.asarray(defined_quantiles(table.pivots, 1 - levels))
    # A quantile that was interpolated towards an infinite t is infinite too.
    t = xp.where(xp.abs(t) > _STANDS_FOR_INFINITY**0.5, xp.copysign(np.inf, t), t)
    return table.estimate[None] - t * table.pivot_error[None]


def pivots(values: AnyArray, errors: AnyArray) -> AnyArray:
    """Return each resample's t: its departure from the estimate, over its own standard error.

    Row 0 of both arrays is of the data, and the rest are of the resamples. A resample with no
    spread has an infinite t, or 0 if it has not moved. Dropping it would narrow the interval. Both
    have axes (resample, entry). The studentized interval reads the quantiles of the result.
    """
    xp = namespace(values)
    shifts = values[1:] - values[:1]
    data_error = errors[:1]
    has_no_spread = errors[1:] <= xp.finfo(errors.dtype).eps ** 0.5 * data_error
    has_moved = xp.abs(shifts) > 1e-4 * data_error
    direction = xp.where(has_moved, xp.sign(shifts), 0 * shifts)  # NaN stays NaN
    unbounded = xp.where(data_error > 0, direction * _STANDS_FOR_INFINITY, 0)
    return xp.where(has_no_spread, unbounded, shifts / xp.where(has_no_spread, 1, errors[1:]))


def hdi(table: Table, levels: AnyArray) -> AnyArray:
    """Return the highest-density interval: the shortest that holds the share between two levels.

    Each sorted replicate is tried as its low end. NaN sorts last, and is never reached. A posterior
    offers this interval. Its low and its high end are the two rows of the result.
    """
    xp = namespace(table)
    count = num_defined(table.replicates)[None]
    ordered = xp.sort(table.replicates.T).T
    span = xp.round((levels[1:] - levels[:1]) * (count - 1)).astype(np.int32)
    ends = xp.arange(len(ordered))[:, None] + span
    highs = xp.take_along_axis(ordered, xp.minimum(ends, len(ordered) - 1), axis=0)
    widths = xp.where(ends < count, xp.nan_to_num(highs - ordered), np.inf)
    best = widths.argmin(0, keepdims=True)
    both = xp.concatenate([xp.take_along_axis(side, best, axis=0) for side in (ordered, highs)])
    return table.xp.asarray(both)


Method = Callable[[Table, AnyArray], AnyArray]


def ends(table: Table, method: Method, level: float, alternative: str) -> AnyArray:
    """Return a method's interval at this confidence level, with the low end in row 0.

    This is what ``Result.interval`` reports. The open end of a one-sided interval is infinite, or
    the end of the statistic's range if the table knows it.
    """
    xp = table.xp
    as_levels = namespace(level).asarray  # a concrete level stays concrete under a trace
    if alternative == "two-sided":
        return method(table, as_levels(central_levels(level))[:, None])
    bound = method(table, as_levels([[level if alternative == "less" else 1 - level]]))
    limits = (-np.inf, np.inf) if table.tails is None else (table.tails.low, table.tails.high)
    low, high = (xp.zeros_like(bound) + limit for limit in limits)
    return xp.concatenate([low, bound] if alternative == "less" else [bound, high])


def _defined_std(replicates: AnyArray) -> AnyArray:
    """Return the standard deviation of each column's finite values, or NaN if it has none.

    The Monte Carlo error uses it to give each half of the replicates a standard error of its own.
    """
    finite = namespace(replicates).isfinite(replicates)
    return replicates.std(0, where=finite | ~finite.any(0))


def monte_carlo_errors(table: Table, ask: Callable[..., AnyArray], *question: PyTree) -> np.ndarray:
    """Return the Monte Carlo standard error of each number in ``ask(table, *question)``.

    ``ask`` is a function of a table, such as ``ends``, and ``question`` holds its other arguments.
    A random half strays from all the replicates as far as they do from infinitely many. So this is
    the root mean square of how far the answers of such halves lie from the whole table's. It tells
    the user whether more resamples would move the ends of an interval.
    """
    rng = np.random.default_rng(0)
    num_repeats, remainder = divmod(len(table.replicates), _SHUFFLE_LENGTH)
    # Each such call is a plain one, or one compiled program if the replicates lie on a device.
    whole = run_where_it_lies(ask, table, *question)
    std = run_where_it_lies(_defined_std, table.replicates)
    squares = []
    for _ in range(_NUM_HALVES):
        # A half is where a shuffle has its even numbers. So all halves have one length, and a
        # device compiles for it once.
        repeated = np.tile(rng.permutation(_SHUFFLE_LENGTH), num_repeats)
        shuffle = np.concatenate([repeated, rng.permutation(remainder)])
        half = np.flatnonzero(shuffle % 2 == 0)
        found = run_where_it_lies(_answer_of_half, table, half, std, ask, question)
        # Equal answers differ by 0, even if they are infinite.
        squares.append(np.where(found == whole, 0, found - whole) ** 2)
    return np.sqrt(np.mean(squares, axis=0))


def _answer_of_half(
    table: Table, half: AnyArray, std: AnyArray, ask: Callable[..., AnyArray], question: PyTree
) -> AnyArray:
    """Return ``ask``'s answer from only the resamples in ``half``, for the Monte Carlo error.

    The standard error changes in the ratio of their standard deviation to ``std``, that of all.
    """
    replicates = table.replicates.T[:, half].T
    error = table.standard_error * table.xp.nan_to_num(_defined_std(replicates) / std)
    pivots = None if table.pivots is None else table.pivots[half]
    halved = table._replace(replicates=replicates, standard_error=error, pivots=pivots)
    return ask(halved, *question)


def bias(table: Table) -> AnyArray:
    """Return the bootstrap's estimate of bias: the finite replicates' mean, less the estimate."""
    xp = table.xp
    shifts = table.replicates - table.estimate[None]
    return xp.where(xp.isfinite(shifts), shifts, 0).sum(0) / xp.isfinite(shifts).sum(0)


def covariance(table: Table, is_absent: AnyArray) -> AnyArray:
    """Return the entries' covariance matrix, over the resamples in which all of them are finite.

    The entries that ``is_absent`` marks, those of empty groups, rule out no resample. This is
    ``Result.covariance``.
    """
    xp = table.xp
    whole = (xp.isfinite(table.replicates) | is_absent[None]).all(1, keepdims=True)
    shifts = xp.where(whole, table.replicates - table.estimate[None], 0)
    centred = xp.where(whole, shifts - shifts.sum(0, keepdims=True) / whole.sum(), 0)
    return centred.T @ centred / (whole.sum() - 1)


def share_between(table: Table, low: AnyArray, high: AnyArray) -> AnyArray:
    """Return the share of each entry's defined replicates that lie strictly between two bounds.

    An infinite bound leaves out nothing, not even an infinite replicate. Of a Bayesian bootstrap,
    this share is the posterior probability.
    """
    values = table.replicates
    is_above = (values > low[None]) | (low == -np.inf)[None]
    is_below = (values < high[None]) | (high == np.inf)[None]
    return (is_above & is_below & (values == values)).sum(0) / num_defined(values)


def mean_of_replicates(table: Table) -> AnyArray:
    """Return the mean of each entry's defined replicates, which a posterior's summary shows.

    The comparison leaves out NaN, which alone differs from itself.
    """
    xp = namespace(table.replicates)
    values = table.replicates
    return xp.where(values == values, values, 0).sum(0) / num_defined(values)


def joint_multiple(table: Table, level: float) -> AnyArray:
    """Return the multiple of the standard errors within which ``level`` of whole resamples lie.

    It is that quantile of each resample's largest standardised distance from the estimate, and has
    shape (1, 1). A resample with no finite entry is left out. A simultaneous band is made so wide,
    to cover all the entries at once.
    """
    xp = namespace(table.replicates)
    error = table.standard_error
    divisor = xp.where(error > 0, error, np.inf)  # so a constant entry is never the worst
    distances = xp.abs(table.replicates - table.estimate[None]) / divisor[None]
    worst = xp.where(xp.isfinite(distances), distances, -np.inf).max(1, keepdims=True)
    worst = xp.where(worst < 0, np.nan, worst)
    return table.xp.asarray(defined_quantiles(worst, table.xp.asarray([[level]])))


def band(table: Table, method: Method, level: float) -> AnyArray:
    """Return the low and the high ends of a simultaneous band, with axes (2, entry).

    Each entry has the method's own interval, at the level whose normal score is the joint multiple.
    """
    multiple = joint_multiple(table, level)
    scores = namespace(multiple).concatenate([-multiple, multiple])
    if method is normal:  # float32 would blur a score on its way through a level
        return table.estimate[None] + scores * table.standard_error[None]
    # Scores within 5 have levels that float32 still tells from 0 and 1.
    return method(table, normal_cdf(namespace(scores).nan_to_num(scores).clip(-5, 5)))


def p_value(table: Table, null: AnyArray, alternative: str) -> AnyArray:
    """Return each entry's p-value: 1 less the level at which its interval just reaches ``null``.

    That is the percentile interval, or BCa if the table has an acceleration.
    """
    xp = table.xp
    below, ties, total = tail_counts(table, null)
    # Ties count in both tails, and the data counts as a resample, so that it is never 0.
    counts = xp.stack([below + ties, total - below]) + 1
    tails = counts / (total + 1)[None]
    if table.acceleration is not None:
        # Solve BCa's formula for the nominal level. The upper tail is the lower one, mirrored.
        sides = xp.asarray([[1], [-1]])
        bias = sides * bias_correction(table)[None]
        w = _probit(counts, (total + 1)[None]) - bias
        denominator = xp.maximum(1 + sides * table.acceleration[None] * w, 1e-6)
        tails = xp.maximum(normal_cdf(w / denominator - bias), 1 / (total + 1)[None])
    return from_tails(tails, total > 0, alternative)


def from_tails(tails: AnyArray, defined: AnyArray, alternative: str) -> AnyArray:
    """Return the p-value for an alternative, or NaN for the entries that are not ``defined``.

    Row 0 of ``tails`` holds the one-sided p-values for "greater", and row 1 those for "less". Both
    the textbook's p-values and the default's end with this choice.
    """
    xp = namespace(tails)
    chosen = {"greater": tails[0], "less": tails[1], "two-sided": xp.minimum(2 * tails.min(0), 1)}
    return xp.where(defined, chosen[alternative], np.nan)
