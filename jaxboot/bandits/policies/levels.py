"""Comparing arms within periods, such as days, whose base rates differ.

The mean reward of an arm in a period is taken to be the arm's own mean times the period's *level*.
That is a Poisson regression on two factors, which for rare rewards is the stratified comparison of
Mantel and Haenszel (1959). Its fit is turned back into a count, a total and a sum of squares for
each arm, which say the same as the periods do: as if the level had always been the average one, and
with only as much data as the arm's *overlap* with the others is worth.

A *view* is one showing of an arm. Rewards are counted in typical *sales*, whose size is the sum of
squares over the sum, since in those units their variance is about their mean, as a Poisson's is.
Sums are float64, with axes (period, group, arm). Groups are separate bandits with their own levels.

A bandit shifts its traffic as it learns, so plain means would favour an arm that was shown mostly
on good days. A policy that is given ``period=`` therefore decides from the result of ``levelled``.
"""

import numpy as np

from jaxboot._core.execution.loops import repeat_while
from jaxboot._core.types import AnyArray, namespace
from jaxboot.bandits.policies.prior import Sums, has_rewards_between

# These count typical sales. They keep an arm or a period that has earned nothing from a mean of 0.
_PRIOR_OF_AN_ARM = 0.5
_PRIOR_OF_A_PERIOD = 0.01
# With full steps, two arms that overlap only each other would swap errors for ever.
_DAMPING = 2 / 3
_MOST_STEPS = 100
_TOLERANCE = 1e-5  # the fit ends when no arm's log mean moves by more
# Rewards that may be negative are measured from so many root mean squares below 0. Seen from that
# far off, to multiply them by a level is to shift them.
_ROOM_BELOW = 30
_TINY = 1e-100  # keeps divisors above 0


def levelled(sums: Sums, top: float, is_signed: bool) -> Sums:
    """Return the sums that each arm would have at the average level, with axes (group, arm).

    ``sums`` holds the count (``pulls``), the ``total`` and the ``squares`` of the rewards in each
    period. ``top`` is the largest reward, in the sums' units. ``is_signed`` says if one may be
    negative.
    """
    xp = namespace(sums.pulls)
    sums = sums._replace(pulls=xp.maximum(sums.pulls, 0), squares=xp.maximum(sums.squares, 0))
    origin = _origin_below(sums) if is_signed else 0.0
    sums = sums.measured_from(origin)  # the sums of `reward - origin`
    views, earned, squares = sums._replace(total=xp.maximum(sums.total, 0))
    levels, overlap = _fit(views, earned, squares)

    count = views.sum(0)
    total = earned.sum(0)
    exposure = (views * levels).sum(0)  # the views at the average level that the arm's are worth
    mean = xp.minimum(total / (exposure + _TINY), top)
    expected = mean * levels
    residual_squares = (squares - 2 * expected * earned + views * expected**2).sum(0)
    # Rescaled, these give a mean of `count` rewards the variance that total / exposure has.
    rescaled_squares = xp.maximum(residual_squares, 0) * (count / (exposure + _TINY)) ** 2
    second_moments = xp.minimum(count * mean**2 + rescaled_squares, top * count * mean)
    # If all rewards are 0 or top, the level says how often a click comes, and so scales the views.
    # Otherwise it says how large a reward is on average, and so scales the rewards.
    are_clicks = ~has_rewards_between(total.sum(), squares.sum(), top)
    result = Sums(
        overlap * xp.where(are_clicks, exposure, count),
        overlap * xp.where(are_clicks, total, count * mean),
        overlap * xp.where(are_clicks, squares.sum(0), second_moments),
    )
    return result.measured_from(-origin)


def _origin_below(sums: Sums) -> AnyArray:
    """Return a point far below all the rewards, from which they can be measured as positive.

    The Poisson model takes no negative rewards, so ``levelled`` shifts them first and back
    afterwards.
    """
    count = sums.pulls.sum() + _TINY
    return -_ROOM_BELOW * namespace(count).sqrt(sums.squares.sum() / count)


def _fit(views: AnyArray, earned: AnyArray, squares: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Fit the Poisson regression, and return the periods' levels and the arms' overlaps.

    The levels have axes (period, group, 1), and average 1 over a group's views. The overlaps have
    axes (group, arm). Given the arms' means the levels have a closed form, so only the means are
    iterated. They are relative to the mean of all the group's rewards.

    The arguments are the count, the total and the squares of the rewards. ``levelled`` corrects
    each arm's mean by the levels, and discounts its data by its overlap.
    """
    xp = namespace(views)

    def group_sum(values: AnyArray) -> AnyArray:
        """Sum over the periods and the arms of each group, to shape (1, group, 1)."""
        return values.sum((0, 2), keepdims=True)

    has_earned = group_sum(earned) > 0
    sale = xp.where(has_earned, group_sum(squares) / (group_sum(earned) + _TINY), 1) + _TINY
    # The sales that these views would make if all arms and periods were alike.
    baseline = views / (group_sum(views) + _TINY) * group_sum(earned) / sale
    sales_of_arm = (earned / sale).sum(0)
    sales_of_period = (earned / sale).sum(2, keepdims=True)

    def fit_levels(means: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Return the levels that fit these means, each arm's expected sales, and its overlap."""
        unlevelled = baseline * means
        totals = unlevelled.sum(2, keepdims=True) + _PRIOR_OF_A_PERIOD
        levels = (sales_of_period + _PRIOR_OF_A_PERIOD) / totals
        expected = unlevelled * levels
        return levels, expected.sum(0), _overlap(expected)

    def is_unsettled(carry: tuple[AnyArray, AnyArray, AnyArray]) -> AnyArray:
        """Tell the fit's while loop whether it needs another step, and may still take one."""
        _, largest_change, num_steps = carry
        return (largest_change > _TOLERANCE) & (num_steps < _MOST_STEPS)

    def step(carry: tuple[AnyArray, AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Take a damped Newton step in each arm's log mean, as if the other arms stood still."""
        means, _, num_steps = carry
        _, expected, overlap = fit_levels(means)
        fitted = expected + _PRIOR_OF_AN_ARM * means
        information = overlap * expected + _PRIOR_OF_AN_ARM * means
        # Alone, the log ratio would match the arm's fitted sales to its real ones. The levels
        # absorb part of any change, so the step is lengthened where the overlap is small.
        full_step = xp.log((sales_of_arm + _PRIOR_OF_AN_ARM) / fitted) * fitted / information
        change = _DAMPING * xp.clip(full_step, -1, 1)
        return means * xp.exp(change), abs(change).max(), num_steps + 1

    start = xp.ones_like(sales_of_arm), xp.ones((), views.dtype), xp.zeros((), np.int32)
    means, _, _ = repeat_while(is_unsettled, step, start, traced=xp is not np)
    levels, _, overlap = fit_levels(means)
    average = (group_sum(views * levels) + _TINY) / (group_sum(views) + _TINY)
    return levels / average, overlap


def _overlap(expected: AnyArray) -> AnyArray:
    """Return the share of the information on each arm that is left once periods are kept apart.

    Given a period's sales, an arm's part of them is binomial, with the Fisher information ``sales *
    (1 - share)`` on its log mean. The overlap is the sum of that over the periods, divided by its
    value with the periods pooled. It is 1 for an arm with the same share of every period, and 0 for
    one that was only shown alone. ``expected`` holds the fitted sales.

    An arm's sums are scaled by it, so that rewards which allow no comparison give no certainty.
    """

    def information(sales: AnyArray) -> AnyArray:
        """Return the binomial information on each arm, given the sales of all arms."""
        return sales * (1 - sales / (sales.sum(-1, keepdims=True) + _TINY))

    # This gives an arm with no sales the overlap 1, in place of 0 / 0.
    rounding = 1e-9 * expected.sum(0) + _TINY
    return (information(expected).sum(0) + rounding) / (information(expected.sum(0)) + rounding)
