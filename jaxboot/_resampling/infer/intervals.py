"""Intervals and tail shares from a table of replicates, on the host or inside a trace."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jaxboot._core.execution.placement import run_where_it_lies
from jaxboot._core.inputs.options import central_levels
from jaxboot._core.quantiles import defined_quantiles, num_defined
from jaxboot._core.types import AnyArray, OptionalArray, PyTree, namespace
from jaxboot._resampling.infer.distributions import normal_cdf, normal_quantile

_STANDS_FOR_INFINITY = 1e30
_PAST_THE_POLE = (
    "This level lies past BCa's pole, so an end is clamped to the most extreme replicate."
)


class Tails(NamedTuple):
    """What is known of each entry's calibrated draws beyond the last of them."""

    df: AnyArray  # of the estimate's variance, on normal data
    tail_df: AnyArray  # of the Student's law that carries the draws on, which kurtosis lowers
    low: AnyArray
    high: AnyArray


class Table(NamedTuple):
    """A column for each entry. The optional fields are there for the methods that need them.

    For the default method, ``replicates`` holds the calibrated draws.
    """

    estimate: AnyArray
    replicates: AnyArray
    standard_error: AnyArray
    rounding: OptionalArray = None  # how far equal resamples may differ, as a share of the spread
    acceleration: OptionalArray = None
    tails: Tails | Any = None
    pivots: OptionalArray = None
    pivot_error: OptionalArray = None
    # If it is there, a method notes each reason to doubt an interval, with whether that applies.
    doubts: dict[str, AnyArray] | None = None

    @property
    def xp(self) -> ModuleType:
        return namespace(self.estimate)


@np.errstate(invalid="ignore")
def spread(replicates: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The standard deviation of each column's finite entries, and the number of the others."""
    xp, size = namespace(replicates), len(replicates)
    if xp is np:
        # Two sums with no temporary array will do, unless they cancel or a replicate is NaN.
        squares = np.einsum("ij,ij->j", replicates, replicates)
        variation = squares - replicates.sum(0) ** 2 / size
        if (variation > 1e-5 * squares).all():
            return np.sqrt(variation / (size - 1)), np.zeros(len(squares), int)
    finite = xp.isfinite(replicates)
    count = finite.sum(0)
    mean = xp.where(finite, replicates, 0).sum(0) / count.astype(replicates.dtype)
    deviations = xp.where(finite, replicates - mean[None], 0)
    # Squares of float32 deviations of 1e-25 or 1e25 would leave its range.
    unit = xp.abs(deviations).max(0)
    squares = ((deviations / xp.where(unit > 0, unit, 1)[None]) ** 2).sum(0)
    deviation = unit * xp.sqrt(xp.where(unit > 0, squares, 1) / (count - 1).astype(unit.dtype))
    rounding = 8 * xp.finfo(replicates.dtype).eps * xp.abs(mean)
    deviation = xp.where(deviation <= rounding, 0, deviation)
    return xp.where(count > 1, deviation, np.nan), len(replicates) - count


def tie_margin(table: Table, value: AnyArray) -> AnyArray:
    """Equal resamples may differ by a rounding. This is too narrow to matter otherwise."""
    xp, replicates = table.xp, table.replicates
    # Unlike the standard error, a quantile of the distances is not led by wild replicates.
    distances = xp.abs(xp.asarray(replicates[:512]) - table.estimate[None])
    distances = xp.where((distances > 0) & (distances < np.inf), distances, np.nan)
    typical = defined_quantiles(distances, xp.full((1, 1), 0.9))[0]
    epsilon = xp.finfo(replicates.dtype).eps
    return table.rounding * xp.nan_to_num(typical, posinf=0) + epsilon * xp.nan_to_num(
        abs(value), posinf=0
    )


def tail_counts(table: Table, value: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """How many defined replicates lie below ``value``, tie with it, and there are in all."""
    replicates = table.replicates
    margin = tie_margin(table, value)
    below = (replicates < (value - margin)[None]).sum(0)
    up_to = (replicates <= (value + margin)[None]).sum(0)
    counts = below, up_to - below, num_defined(replicates)
    return tuple(table.xp.asarray(x, replicates.dtype) for x in counts)  # type: ignore[return-value]


def _probit(count: AnyArray, total: AnyArray) -> AnyArray:
    xp = namespace(count)
    total = xp.maximum(total, 1)
    return normal_quantile(xp.clip(count, 0.5, total - 0.5) / total)


def bias_correction(table: Table) -> AnyArray:
    below, ties, total = tail_counts(table, table.estimate)
    return _probit(below + ties / 2, total)


def percentile(table: Table, levels: AnyArray) -> AnyArray:
    return table.xp.asarray(defined_quantiles(table.replicates, levels))


def basic(table: Table, levels: AnyArray) -> AnyArray:
    return 2 * table.estimate[None] - percentile(table, 1 - levels)


def normal(table: Table, levels: AnyArray) -> AnyArray:
    return table.estimate[None] + normal_quantile(levels) * table.standard_error[None]


def bca(table: Table, levels: AnyArray) -> AnyArray:
    xp, bias = table.xp, bias_correction(table)
    z = bias + normal_quantile(levels)
    denominator = 1 - table.acceleration[None] * z
    past_pole = denominator <= 0
    if table.doubts is not None:
        table.doubts[_PAST_THE_POLE] = past_pole.any()
    adjusted = normal_cdf(bias + z / xp.where(past_pole, 1, denominator))
    return percentile(table, xp.where(past_pole, z > 0, adjusted))


def studentized(table: Table, levels: AnyArray) -> AnyArray:
    xp, t = table.xp, table.xp.asarray(defined_quantiles(table.pivots, 1 - levels))
    t = xp.where(xp.abs(t) > _STANDS_FOR_INFINITY**0.5, xp.copysign(np.inf, t), t)
    return table.estimate[None] - t * table.pivot_error[None]


def pivots(values: AnyArray, errors: AnyArray) -> AnyArray:
    """Bootstrap t statistics, from the data's row and then the resamples'.

    A resample with no spread has an infinite t. Dropping it would narrow the interval.
    """
    xp, shifts = namespace(values), values[1:] - values[:1]
    spreadless = errors[1:] <= xp.finfo(errors.dtype).eps ** 0.5 * errors[:1]
    unbounded = xp.where(xp.abs(shifts) > 1e-4 * errors[:1], xp.sign(shifts), 0 * shifts)
    unbounded = xp.where(errors[:1] > 0, unbounded * _STANDS_FOR_INFINITY, 0)
    return xp.where(spreadless, unbounded, shifts / xp.where(spreadless, 1, errors[1:]))


def hdi(table: Table, levels: AnyArray) -> AnyArray:
    """The shortest interval that holds as much as lies between the two levels."""
    xp, count = namespace(table), num_defined(table.replicates)[None]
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
    """The low end in row 0 and the high end in row 1."""
    xp, as_levels = table.xp, namespace(level).asarray
    if alternative == "two-sided":
        return method(table, as_levels(central_levels(level))[:, None])
    bound = method(table, as_levels([[level if alternative == "less" else 1 - level]]))
    limits = (-np.inf, np.inf) if table.tails is None else (table.tails.low, table.tails.high)
    low, high = (xp.zeros_like(bound) + limit for limit in limits)
    return xp.concatenate([low, bound] if alternative == "less" else [bound, high])


def _defined_std(replicates: AnyArray) -> AnyArray:
    finite = namespace(replicates).isfinite(replicates)
    return replicates.std(0, where=finite | ~finite.any(0))


def monte_carlo_errors(table: Table, ask: Callable[..., AnyArray], *question: PyTree) -> np.ndarray:
    """Return those of ``ask(table, *question)``.

    A random half strays from all the replicates as far as they do from infinitely many.
    """
    rng, size, squares = np.random.default_rng(0), len(table.replicates), []
    whole = run_where_it_lies(ask, table, *question)
    error = run_where_it_lies(_defined_std, table.replicates)
    for _ in range(32):
        # All halves have one length, so that a device compiles for it once.
        marks = np.tile(rng.permutation(4096), size // 4096), rng.permutation(size % 4096)
        half = np.flatnonzero(np.concatenate(marks) % 2 == 0)
        found = run_where_it_lies(_ends_of_half, table, half, error, ask, question)
        squares.append(np.where(found == whole, 0, found - whole) ** 2)
    return np.sqrt(np.mean(squares, axis=0))


def _ends_of_half(
    table: Table, half: AnyArray, error: AnyArray, ask: Callable[..., AnyArray], question: PyTree
) -> AnyArray:
    replicates = table.replicates.T[:, half].T
    own = table.standard_error * table.xp.nan_to_num(_defined_std(replicates) / error)
    pivots = None if table.pivots is None else table.pivots[half]
    return ask(table._replace(replicates=replicates, standard_error=own, pivots=pivots), *question)


def bias(table: Table) -> AnyArray:
    xp, shifts = table.xp, table.replicates - table.estimate[None]
    return xp.where(xp.isfinite(shifts), shifts, 0).sum(0) / xp.isfinite(shifts).sum(0)


def covariance(table: Table, is_absent: AnyArray) -> AnyArray:
    """Take it over the resamples that define every entry, but for the absent ones."""
    xp = table.xp
    whole = (xp.isfinite(table.replicates) | is_absent[None]).all(1, keepdims=True)
    shifts = xp.where(whole, table.replicates - table.estimate[None], 0)
    centred = xp.where(whole, shifts - shifts.sum(0, keepdims=True) / whole.sum(), 0)
    return centred.T @ centred / (whole.sum() - 1)


def share_between(table: Table, low: AnyArray, high: AnyArray) -> AnyArray:
    """Return the share strictly between the two, of which an infinite one leaves out nothing."""
    values = table.replicates
    is_above = (values > low[None]) | (low == -np.inf)[None]
    is_below = (values < high[None]) | (high == np.inf)[None]
    return (is_above & is_below & (values == values)).sum(0) / num_defined(values)


def mean(table: Table) -> AnyArray:
    xp, values = namespace(table.replicates), table.replicates
    return xp.where(values == values, values, 0).sum(0) / num_defined(values)


def joint_multiple(table: Table, level: float) -> AnyArray:
    """The multiple of every standard error at which a band holds that share of whole replicates."""
    xp, error = namespace(table.replicates), table.standard_error
    distances = (
        xp.abs(table.replicates - table.estimate[None]) / xp.where(error > 0, error, np.inf)[None]
    )
    worst = xp.where(xp.isfinite(distances), distances, -np.inf).max(1, keepdims=True)
    worst = xp.where(worst < 0, np.nan, worst)
    return table.xp.asarray(defined_quantiles(worst, table.xp.asarray([[level]])))


def band(table: Table, method: Method, level: float) -> AnyArray:
    """Each entry's interval, at the level that the joint multiple stands for."""
    multiple = joint_multiple(table, level)
    scores = namespace(multiple).concatenate([-multiple, multiple])
    if method is normal:  # float32 would blur a score on its way through a level
        return table.estimate[None] + scores * table.standard_error[None]
    return method(table, normal_cdf(namespace(scores).nan_to_num(scores).clip(-5, 5)))


def p_value(table: Table, null: AnyArray, alternative: str) -> AnyArray:
    """The level at which a percentile interval, or with an acceleration BCa, reaches ``null``."""
    xp = table.xp
    below, ties, total = tail_counts(table, null)
    # Ties count in both tails, and the data counts as a resample, so that it is never 0.
    counts = xp.stack([below + ties, total - below]) + 1
    tails = counts / (total + 1)[None]
    if table.acceleration is not None:
        sides = xp.asarray([[1], [-1]])
        bias = sides * bias_correction(table)[None]
        w = _probit(counts, (total + 1)[None]) - bias
        denominator = xp.maximum(1 + sides * table.acceleration[None] * w, 1e-6)
        tails = xp.maximum(normal_cdf(w / denominator - bias), 1 / (total + 1)[None])
    return from_tails(tails, total > 0, alternative)


def from_tails(tails: AnyArray, defined: AnyArray, alternative: str) -> AnyArray:
    """A p-value, from those against a greater and against a lesser value."""
    xp = namespace(tails)
    chosen = {"greater": tails[0], "less": tails[1], "two-sided": xp.minimum(2 * tails.min(0), 1)}
    return xp.where(defined, chosen[alternative], np.nan)
