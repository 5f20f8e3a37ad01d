"""Intervals, p-values and bands from calibrated draws. Each is a quantile of them, or a share.

These are the default methods of a bootstrap's result. Calibrated draws are replicates that were
corrected for a small or skewed sample. Here they are a ``Table``'s ``replicates``, with axes
(resample, entry), where an entry is one number of the flattened statistic. A tail is the share of
the law beyond some value, on one side.

Draws run out at one in their number, and an adjustment for a thousand metrics asks for more. So
beyond the last few draws on either side, their law goes on as Student's does. ``table.tails`` gives
that law's degrees of freedom (``tail_df``), those of the estimate's variance (``df``), and the
statistic's range (``low`` and ``high``).

A band is a set of intervals that cover all the entries at once. Bands and adjusted p-values measure
from the draws how many independent tests the entries are worth, and then apply Sidak's rule for
that number.
"""

from typing import NamedTuple

import numpy as np

from jaxboot._core.quantiles import defined_quantiles
from jaxboot._core.types import AnyArray, Numbers, is_traced, namespace
from jaxboot._resampling.infer import intervals
from jaxboot._resampling.infer.distributions import (
    normal_cdf,
    normal_quantile,
    student_tail,
    t_over_z,
)
from jaxboot._resampling.infer.intervals import Table
from jaxboot._resampling.infer.profile import no_gradient, safe_divide

# Student's law takes over where this many draws are left, but never within a 99% interval.
_DRAWS_BEYOND = 10
_LARGEST_TAIL = 0.005
# With no more degrees of freedom than this, the entries' correlations are mostly chance.
_DF_FOR_CORRELATIONS = 8
_USUAL_LEVEL = 0.95  # of a band, near whose ends the draws' normal scores should be exact
# The tails at which a draw's score is exact. The last moves out as the entries grow in number.
_SCORED_AT = 0.1, 0.025, 0.01
_LEAST_TAIL = 1e-30  # which float32 still holds


class _Anchors(NamedTuple):
    """The median, and the distances from it down and up to the quantiles of one tail share."""

    median: AnyArray
    reaches: AnyArray  # (2, entry): down, and then up

    @classmethod
    def of(cls, table: Table, tail: Numbers) -> "_Anchors":
        """Measure the draws at this ``tail``, to centre and scale the law that lies beyond."""
        levels = namespace(tail).asarray([tail, 0.5, 1 - tail])[:, None]
        low, median, high = intervals.percentile(table, levels)
        return cls(median, table.xp.stack([median - low, high - median]))


def _last_tail(table: Table) -> float:
    """Return the least tail that is read from the draws, beyond which Student's law takes over.

    A quantile further out would rest on too few draws to be trusted.
    """
    count = len(table.replicates)
    return max(min(_DRAWS_BEYOND / count, _LARGEST_TAIL), 1 / (count + 3))


def _tail_df(table: Table) -> AnyArray:
    """Return the degrees of freedom of the Student's law that carries the draws on.

    They are lowered if the draws are few, since how far those reach is then itself uncertain.
    """
    return table.xp.maximum(1 / (1 / table.tails.tail_df + 3 / len(table.replicates)), 1)


def _student_quantile(tail: Numbers, df: AnyArray) -> AnyArray:
    """Return the value that Student's t exceeds with the chance ``tail``.

    The ratio of two of these tells how far an interval's end lies beyond the last tail that is
    read.
    """
    score = -normal_quantile(namespace(tail).asarray(tail))
    # ``t_over_z`` is Student's quantile over the normal one, at the same level.
    return score * t_over_z(score, df)


def quantiles(table: Table, levels: AnyArray) -> AnyArray:
    """Return the default interval's bounds, which are the draws' quantiles at ``levels``.

    The levels are a column, and the result has axes (level, entry).
    """
    return _at_tails(table, namespace(levels).minimum(levels, 1 - levels), levels > 0.5)


def _at_tails(table: Table, tails: AnyArray, is_upper: AnyArray) -> AnyArray:
    """Return the values that leave these tails above them where ``is_upper``, and else below.

    Beyond the last tail of the draws, the distance from the median grows in proportion to Student's
    quantile, up to the end of the statistic's range.
    """
    xp = table.xp
    last = _last_tail(table)
    df = _tail_df(table)
    ends = intervals.percentile(table, namespace(tails).where(is_upper, 1 - tails, tails))
    # Rounding must not put the end of a 99% interval beyond the draws.
    is_beyond = tails < last * (1 - 1e-5)
    if not is_traced(is_beyond) and not is_beyond.any():
        return ends + 0.0  # so that no end reads -0
    median, reaches = _Anchors.of(table, last)
    t = _student_quantile(xp.clip(tails, _LEAST_TAIL, last), df)
    growth = t / _student_quantile(last, df)
    reach = xp.where(is_upper, reaches[1:], -reaches[:1])
    is_bounded = xp.isfinite(reach)
    further = median[None] + no_gradient(growth) * xp.where(is_bounded, reach, 0)
    further = xp.clip(further, table.tails.low[None], table.tails.high[None])
    return xp.where(is_beyond & is_bounded, further, ends) + 0.0


def p_value(table: Table, null: AnyArray, alternative: str) -> AnyArray:
    """Return each entry's p-value: 1 less the level at which its interval just reaches ``null``.

    A draw that ties with the null counts in both tails.
    """
    xp = table.xp
    last = _last_tail(table)
    df = _tail_df(table)
    table = table._replace(replicates=no_gradient(table.replicates))
    # These count the draws below the null, those that tie with it, and all that are not NaN.
    below, ties, total = intervals.tail_counts(table, null)
    # Row 0 is the one-sided p-value for "greater", and row 1 that for "less".
    tails = xp.stack([below + ties, total - below]) / total[None]
    if is_traced(tails) or (tails < last).any():
        # Beyond the draws, invert the extrapolation of ``_at_tails``.
        median, reaches = _Anchors.of(table, last)
        distances = xp.maximum(xp.stack([median - null, null - median]), 0)
        t = _student_quantile(last, df) * xp.maximum(safe_divide(distances, reaches), 1)
        further = xp.clip(student_tail(no_gradient(t), df[None]), _LEAST_TAIL, last)
        # Draws that do not vary, or have no end, give no scale. The data then counts as a draw.
        further = xp.where((reaches > 0) & (reaches < np.inf), further, 1 / (total[None] + 1))
        is_impossible = xp.stack([null < table.tails.low, null > table.tails.high])
        tails = xp.where(tails < last, xp.where(is_impossible, _LEAST_TAIL, further), tails)
    # This picks one row, or doubles the lesser, and gives NaN where the mask is false.
    return intervals.from_tails(tails, (total > 0) & ~xp.isnan(null), alternative)


class _Family(NamedTuple):
    """How the entries err together, and so how many independent tests they are worth."""

    extremes: AnyArray  # each draw's largest normal score, on the side that is tested
    size: AnyArray  # the number of entries that vary
    doubt: Numbers  # for each entry, how little its correlations with the others can be trusted

    @classmethod
    def of(cls, table: Table, alternative: str) -> "_Family":
        """Turn each entry's draws into normal scores, and keep the most extreme of each draw.

        A normal score is the standard normal quantile of a draw's level. A band and an adjusted
        p-value both read from these extremes how often any entry errs.
        """
        table = table._replace(replicates=no_gradient(table.replicates))
        xp = namespace(table)
        draws = table.replicates
        size = xp.maximum(_varies(draws).sum(), 1)

        # The furthest tail that is scored is where a usual band of independent entries would end.
        tail_if_independent = _sidak(1 - _USUAL_LEVEL, 1 / size) / 2
        furthest = xp.clip(tail_if_independent, _last_tail(table), _SCORED_AT[-1])
        tails = xp.append(xp.asarray(_SCORED_AT[:-1]), furthest)[:, None]
        lower, upper = xp.split(intervals.percentile(table, xp.concatenate([tails, 1 - tails])), 2)
        normal_scores = -normal_quantile(tails)

        largest_by_side = []
        if alternative != "less":
            largest_by_side.append(_largest_scores(-draws, -lower, normal_scores))
        if alternative != "greater":
            largest_by_side.append(_largest_scores(draws, upper, normal_scores))
        extremes = xp.nan_to_num(xp.stack(largest_by_side).max(0))
        doubt = 0 if table.tails is None else xp.minimum(_DF_FOR_CORRELATIONS / table.tails.df, 1)
        return cls(extremes, size, doubt)

    def num_tests(self, each: AnyArray, any_of_all: AnyArray) -> AnyArray:
        """Count the independent tests of which some would err with the chance ``any_of_all``.

        One errs with the chance ``each``, so this is Sidak's rule solved for the number. The doubt
        then moves it towards the number of entries, which is the safe side.
        """
        xp = namespace(each, any_of_all, self)
        count = xp.nan_to_num(xp.log1p(-any_of_all) / xp.log1p(-each), nan=1)
        count = xp.clip(count, 1, self.size)
        return count + self.doubt * (self.size - count)


def _varies(draws: AnyArray) -> AnyArray:
    """Tell which entries have two different draws, not counting NaN.

    One that is constant cannot err, and so does not count as a test.
    """
    xp = namespace(draws)
    is_defined = draws == draws
    greatest = xp.where(is_defined, draws, -np.inf).max(0)
    least = xp.where(is_defined, draws, np.inf).min(0)
    return greatest > least


def _largest_scores(draws: AnyArray, ends: AnyArray, normal_scores: AnyArray) -> AnyArray:
    """Return, for each resample, the greatest normal score among its entries' draws.

    ``ends`` holds three rising quantiles of each entry, and ``normal_scores`` the scores of their
    levels. A draw's score is linear on either side of the middle one. Since each entry is scored by
    its own quantiles, skew favours none of them. The draws have axes (resample, entry). Scores put
    all entries on one scale, so that their maximum means something.
    """
    xp = namespace(draws, ends)
    shifts = draws - ends[1:2]
    slopes = safe_divide(xp.diff(normal_scores, axis=0), xp.diff(ends, axis=0))
    slopes = xp.where(shifts > 0, slopes[1:], slopes[:1])
    # An end that is infinite, or at the edge of the range, cannot be passed.
    scores = xp.where(
        (slopes > 0) & (shifts == shifts), normal_scores[1] + slopes * shifts, -np.inf
    )
    return scores.max(1)


def _sidak(chance: Numbers, num_tests: Numbers) -> AnyArray:
    """Return the chance that any of so many independent tests errs, if each has this chance.

    That is Sidak's rule, 1 - (1 - chance) ** num_tests. Passing 1 / num_tests inverts it.
    """
    xp = namespace(chance, num_tests)
    return -xp.expm1(num_tests * xp.log1p(-chance))


def band(table: Table, level: float) -> AnyArray:
    """Return each entry's interval, at a level that makes all of them cover at once.

    The result has axes (2, entry), with the low ends first.
    """
    family = _Family.of(table, "two-sided")
    xp = namespace(family, level)
    # All entries stay within this normal score in ``level`` of the draws. One entry alone passes it
    # with the normal law's chance, and the two chances give the number of tests.
    score = defined_quantiles(family.extremes[:, None], xp.full((1, 1), level))[0]
    num_tests = family.num_tests(2 * normal_cdf(-score), xp.asarray(1 - level))
    tail = _sidak(1 - level, 1 / num_tests) / 2
    return _at_tails(table, xp.stack([tail, tail]), np.array([[False], [True]]))


def adjusted_by_maximum(table: Table, p_values: AnyArray, alternative: str) -> AnyArray:
    """Adjust each p-value to how often a draw's most extreme entry is as extreme as it.

    This is the single-step maximum of Westfall and Young (1993). A two-sided p-value is the level
    at which the band reaches the null.
    """
    family = _Family.of(table, alternative)
    xp = namespace(family, p_values)
    count = len(family.extremes)
    tails = p_values / 2 if alternative == "two-sided" else p_values
    normal_scores = -normal_quantile(xp.clip(xp.nan_to_num(tails, nan=0.5), _LEAST_TAIL, 1 - 1e-7))
    as_extreme = (family.extremes[:, None] >= normal_scores[None]).sum(0)
    # Too few draws cannot tell how the entries err together, and independence is the worst case.
    num_tests = family.num_tests(p_values, as_extreme / count)
    return _sidak(p_values, xp.where(as_extreme < _DRAWS_BEYOND, family.size, num_tests))
