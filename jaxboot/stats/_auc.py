"""The area under the ROC curve."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxboot._core.types import AnyArray, PyTree, namespace
from jaxboot.stats._base import Statistic, check_binary
from jaxboot.stats._frame import Frame
from jaxboot.stats._quantiles import by_row, each_column, sort_columns


class _Ranking(NamedTuple):
    """Rows in the order of their scores, with the span of the scores that tie with each."""

    labels: AnyArray
    order: AnyArray
    num_below: AnyArray
    num_up_to: AnyArray


def _beaten(ranking: _Ranking, weights: Array) -> Array:
    """The weight of the scores below each, with half of those that tie."""
    running = namespace(weights).pad(weights.cumsum(), (1, 0))
    return (running[ranking.num_below] + running[ranking.num_up_to]) / 2


def _classes(ranking: _Ranking, weights: Array) -> tuple[Array, Array]:
    in_order = weights[ranking.order].astype(ranking.labels.dtype)
    return in_order * ranking.labels, in_order * (1 - ranking.labels)


class Auc(Statistic):
    """The chance that a positive outscores a negative, with ties as half; NaN for one class.

    ``scores`` may have a column for each of several models.

    >>> float(jb.stats.auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]))
    0.75
    """

    arguments = ("labels", "scores")
    columnwise = in_numpy = pads = True

    def check(self, *data: AnyArray) -> None:
        super().check(*data)
        if data[0].ndim != 1:
            raise ValueError(f"auc needs one column of labels, not shape {data[0].shape}.")
        check_binary("labels", data[0])

    def range_of(self, *data: AnyArray) -> tuple[AnyArray, AnyArray]:
        return 0, 1

    def prepare(self, frame: Frame, *data: AnyArray) -> _Ranking:
        labels, (scores, order), xp = data[0], sort_columns(data[1]), namespace(data)
        places = np.arange(1, len(order), dtype=np.int32).reshape(-1, *[1] * (order.ndim - 1))
        rises, edge = scores[1:] > scores[:-1], xp.zeros_like(order[:1])
        below = xp.concatenate([edge, xp.where(rises, places, 0)])
        above = xp.concatenate([xp.where(rises, len(order) - places, 0), edge])[::-1]
        running_max: Callable[..., AnyArray] = np.maximum.accumulate if xp is np else jax.lax.cummax
        below, above = running_max(below), running_max(above)
        valid = ((labels == 0) | (labels == 1))[order] & ~xp.isnan(scores)
        return _Ranking(
            xp.where(valid, labels[order], np.nan), order, below, len(order) - above[::-1]
        )

    def evaluate(self, constants: PyTree, prepared: _Ranking, weights: Array) -> Array:
        def area(ranking: _Ranking) -> Array:
            positives, negatives = _classes(ranking, weights)
            return (positives * _beaten(ranking, negatives)).sum() / (
                positives.sum() * negatives.sum()
            )

        return each_column(area, prepared, weights)

    def influence(self, constants: PyTree, prepared: _Ranking, weights: Array) -> Array:
        def placements(ranking: _Ranking) -> Array:
            positives, negatives = _classes(ranking, weights)
            wins = _beaten(ranking, negatives) / negatives.sum()
            losses = 1 - _beaten(ranking, positives) / positives.sum()
            area = (positives * wins).sum() / positives.sum()
            values = namespace(ranking).where(
                ranking.labels == 1,
                (wins - area) / positives.sum(),
                (losses - area) / negatives.sum(),
            )
            return by_row(ranking.order, values)

        return each_column(placements, prepared, weights)
