"""Arms compared within periods, whose base rates differ.

The mean reward of an arm in a period is taken to be the arm's own mean times the period's level.
That is a Poisson regression on two factors, which for rare rewards is the stratified comparison of
Mantel and Haenszel (1959). Its fit is turned back into three sums an arm, which say the same as the
periods do: as if the level had always been the average one, and with only as much data as the arm's
overlap with the others is worth.

Sums are float64, with axes (period, group, arm). Each group has levels of its own.
"""

import numpy as np

from jaxboot._core.execution.loops import repeat
from jaxboot._core.types import AnyArray, namespace
from jaxboot.bandits.policies.prior import Sums

# In typical sales. They keep an arm or a period that has earned nothing from a mean of exactly 0.
_PRIOR_OF_AN_ARM, _PRIOR_OF_A_PERIOD = 0.5, 0.01
_DAMPING = (
    2 / 3
)  # with full steps, two arms that overlap only each other would swap errors for ever
_MOST_STEPS, _TOLERANCE = 100, 1e-5
_ROOM_BELOW = 30  # standard deviations, from where signed rewards' levels act as shifts
_TINY = 1e-100


def levelled(sums: Sums, top: float, is_signed: bool) -> Sums:
    """Return sums with axes (group, arm). ``top`` is the largest reward, in their units."""
    xp = namespace(sums.pulls)
    sums = sums._replace(pulls=xp.maximum(sums.pulls, 0), squares=xp.maximum(sums.squares, 0))
    origin = _origin_below(sums) if is_signed else 0.0
    sums = sums.measured_from(origin)
    views, earned, squares = sums._replace(total=xp.maximum(sums.total, 0))
    levels, overlap = _fit(views, earned, squares)

    count, total, exposure = views.sum(0), earned.sum(0), (views * levels).sum(0)
    mean = xp.minimum(total / (exposure + _TINY), top)
    expected = mean * levels
    residual = (squares - 2 * expected * earned + views * expected**2).sum(0)
    residual = xp.maximum(residual, 0) * (count / (exposure + _TINY)) ** 2
    second_moments = xp.minimum(count * mean**2 + residual, top * count * mean)
    # The level says how often a click comes, and how large any other reward is on average.
    are_clicks = top * total.sum() - squares.sum() <= 1e-9 * top * total.sum()
    result = Sums(
        overlap * xp.where(are_clicks, exposure, count),
        overlap * xp.where(are_clicks, total, count * mean),
        overlap * xp.where(are_clicks, squares.sum(0), second_moments),
    )
    return result.measured_from(-origin)


def _origin_below(sums: Sums) -> AnyArray:
    count = sums.pulls.sum() + _TINY
    return -_ROOM_BELOW * namespace(count).sqrt(sums.squares.sum() / count)


def _fit(views: AnyArray, earned: AnyArray, squares: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the periods' levels, which average 1, and each arm's overlap."""
    xp = namespace(views)

    def of_group(values: AnyArray) -> AnyArray:
        return values.sum((0, 2), keepdims=True)

    has_earned = of_group(earned) > 0
    sale = xp.where(has_earned, of_group(squares) / (of_group(earned) + _TINY), 1) + _TINY
    # In these units the mean of all rewards is 1, so a view is worth what it is expected to sell.
    worth = views / (of_group(views) + _TINY) * of_group(earned) / sale
    sales_of_arm, sales_of_period = (earned / sale).sum(0), (earned / sale).sum(2, keepdims=True)

    def given(means: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Return the levels that fit these means, each arm's expected sales, and its overlap."""
        unlevelled = worth * means
        totals = unlevelled.sum(2, keepdims=True) + _PRIOR_OF_A_PERIOD
        levels = (sales_of_period + _PRIOR_OF_A_PERIOD) / totals
        expected = unlevelled * levels
        return levels, expected.sum(0), _overlap(expected)

    def step(carry: tuple[AnyArray, AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Take Newton's step for each arm's logarithm, as if the other arms stood still."""
        means, _, number = carry
        _, expected, overlap = given(means)
        fitted = expected + _PRIOR_OF_AN_ARM * means
        informative = overlap * expected + _PRIOR_OF_AN_ARM * means
        change = xp.log((sales_of_arm + _PRIOR_OF_AN_ARM) / fitted) * fitted / informative
        change = _DAMPING * xp.clip(change, -1, 1)
        return means * xp.exp(change), abs(change).max(), number + 1

    start = xp.ones_like(sales_of_arm), xp.ones((), views.dtype), xp.zeros((), np.int32)
    means, *_ = repeat(
        lambda x: (x[1] > _TOLERANCE) & (x[2] < _MOST_STEPS), step, start, xp is not np
    )
    levels, _, overlap = given(means)
    average = (of_group(views * levels) + _TINY) / (of_group(views) + _TINY)
    return levels / average, overlap


def _overlap(expected: AnyArray) -> AnyArray:
    """Return the share of what an arm's sales say of it that is left once periods are kept apart.

    It is 1 for an arm with the same share of every period, and 0 for one that was only shown alone.
    """

    def information(sales: AnyArray) -> AnyArray:
        return sales * (1 - sales / (sales.sum(-1, keepdims=True) + _TINY))

    rounding = 1e-9 * expected.sum(0) + _TINY
    return (information(expected).sum(0) + rounding) / (information(expected.sum(0)) + rounding)
