"""``period=``: a base rate that changes from period to period, for all arms alike.

A reward's mean is taken to be the arm's own times the period's level. That level is what the period
has earned, over what the arms that it showed were expected to earn. A view then counts as that many
ordinary ones, so an arm gains nothing by having been shown in a good period.

The table of levels has a row (period, earned, expected) for each of some recent periods, and a last
row with the latest level. All are relative to the first period that earned anything.
"""

import zlib
from operator import itemgetter

import jax
import numpy as np

from jaxboot._core.inputs.labels import numbered, read_labels
from jaxboot._core.types import AnyArray, Data, Numbers, is_traced, namespace
from jaxboot.bandits.policies.feedback import Feedback
from jaxboot.bandits.policies.model import NUM_PERIODS, RewardModel

_LARGEST_NUMBER = 2**24 - 1  # which float32 still holds
_FIXED = 1e30  # as both earnings and expectation, this keeps the first period's level at 1
_PRIOR_SALES = 2  # a period starts with so many large rewards, earned at the last one's level


def by_period(
    policy: RewardModel, feedback: Feedback, period: Data, length: int
) -> list[tuple[Numbers, Feedback]]:
    """Return a number for each period, with its own rows, of which ``length`` make one decision."""
    if not policy._takes_periods or policy.reward_bounds()[0] != 0:
        raise TypeError("period= needs a Thompson policy whose lower bound is 0.")
    if is_traced(period):
        if period.shape or period.dtype.kind not in "iu":
            raise TypeError("A traced period must be one whole number, for all the rows.")
        return [(period % _LARGEST_NUMBER, feedback)]
    if np.ndim(period) == 0:
        return [(_number_of(read_labels("period", [period], 1)[0]), feedback)]
    labels = read_labels("period", period, len(feedback.arms) // length)
    of_row, first_rows, *_ = numbered("period", labels)
    of_entry = of_row.repeat(length)
    return [
        (_number_of(labels[row]), jax.tree.map(itemgetter(of_entry == of_row[row]), feedback))
        for row in np.sort(first_rows)
    ]


def with_level(
    policy: RewardModel, totals: AnyArray, levels: AnyArray, feedback: Feedback, number: Numbers
) -> tuple[AnyArray, Feedback]:
    """Return the new table, and one period's feedback with the exposure that its level gives it."""
    xp = namespace(totals, levels, feedback, number)
    _, scale = policy.origin_and_scale()
    low, high = policy.reward_bounds()
    cells = feedback.arms + (0 if feedback.groups is None else policy.num_arms * feedback.groups)
    counts = xp.asarray((cells >= 0) & (cells < len(totals)))
    counts &= (feedback.rewards >= low) & (feedback.rewards <= high)
    counts &= True if feedback.where is None else feedback.where
    cells = xp.where(counts, cells, 0).astype(np.int32)
    frequencies = 1 if feedback.frequencies is None else feedback.frequencies
    exposure = 1 if feedback.exposure is None else feedback.exposure

    pulls, total, squares = xp.asarray(totals).T
    has_history = total.sum() > 0
    sale = xp.where(has_history, squares.sum() / xp.where(has_history, total.sum(), 1), 1)
    # Each arm's mean so far, drawn towards that of all by the views that one sale takes.
    views_a_sale = sale * pulls.sum() / xp.where(has_history, total.sum(), 1)
    means = (total[cells] + sale) / xp.maximum(pulls[cells] + views_a_sale, 1e-30)
    earned = feedback.rewards - (0 if feedback.replaces is None else feedback.replaces)
    earned = xp.where(counts, frequencies * earned / scale, 0)
    expected = xp.where(counts & (feedback.replaces is None), frequencies * exposure * means, 0)

    sums = xp.where(has_history, xp.stack([earned.sum(), expected.sum()]), _FIXED)
    levels = _added(xp.asarray(levels), number, sums, _PRIOR_SALES * sale)
    return levels, feedback._replace(exposure=exposure * xp.full(len(cells), levels[-1, 0]))


def _number_of(label: Data) -> int:
    label = np.asarray(label)[()]
    if isinstance(label, np.datetime64):  # a day is one period, in whatever unit it is held
        label = label.astype("datetime64[us]")
    is_whole = isinstance(label, np.integer | np.floating) and label % 1 == 0
    return (int(label) if is_whole else zlib.crc32(str(label).encode())) % _LARGEST_NUMBER


def _added(levels: AnyArray, number: Numbers, sums: AnyArray, weight: AnyArray) -> AnyArray:
    """Add to the period's row. One that is new takes the place of the longest unused."""
    xp, (slots, latest) = namespace(levels, number, sums), (levels[:-1], levels[-1, 0])
    is_own = slots[:, 0] == number + 1
    earned, expected = xp.minimum(sums + (slots[:, 1:] * is_own[:, None]).sum(0), _FIXED)
    level = (earned + weight * xp.where(latest > 0, latest, 1)) / (expected + weight)
    dropped, places = (
        xp.where(is_own.any(), is_own.argmax(), NUM_PERIODS),
        np.arange(NUM_PERIODS - 1),
    )
    rows = [
        xp.stack([xp.asarray(number + 1.0), earned, expected])[None],
        slots[places + (places >= dropped)],
        xp.full((1, 3), xp.clip(level, 1e-3, 1e3)),
    ]
    return xp.concatenate(rows).astype(np.float32)
