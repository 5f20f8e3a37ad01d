"""The areas under the ROC curve and the precision-recall curve."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.hardware import current_hardware, matmul
from jaxboot._core.execution.tiles import take
from jaxboot._core.grouping import by_row
from jaxboot._core.quantiles import running_max
from jaxboot._core.types import AnyArray, Flag, Numbers, PyTree, namespace
from jaxboot.stats._base import Statistic, Switches, check_binary
from jaxboot.stats._curves import Ranking, areas, average_precisions
from jaxboot.stats._frame import Frame
from jaxboot.stats._quantiles import each_column, sort_columns
from jaxboot.stats._tile import Tile, column_by_column

_BLOCK = 32


def _at(values: AnyArray, places: AnyArray) -> AnyArray:
    return values[places] if namespace(values, places) is np else take(values, places)


def _running_sum(values: AnyArray) -> AnyArray:
    """A CPU does most of it faster as a product with a triangle of ones."""
    if namespace(values) is np or current_hardware().fuses_reductions:
        return values.cumsum()
    blocks = jnp.pad(values, (0, -len(values) % _BLOCK)).reshape(-1, _BLOCK)
    within = matmul(blocks, jnp.triu(jnp.ones((_BLOCK, _BLOCK), values.dtype)))
    before = jnp.pad(within[:-1, -1].cumsum(), (1, 0))
    return (within + before[:, None]).ravel()[: len(values)]


def _dot(a: AnyArray, b: AnyArray) -> Any:
    """As a product, since a CPU would not vectorise the terms inside a sum."""
    return (a * b).sum() if namespace(a, b) is np else matmul(a, b)


def _beaten(ranking: Ranking, weights: Array) -> Array:
    """The weight of the scores below each, with half of those that tie."""
    running = namespace(weights).pad(_running_sum(weights), (1, 0))
    return (_at(running, ranking.num_below) + _at(running, ranking.num_up_to)) / 2


def _class_weights(ranking: Ranking, weights: Array) -> tuple[Array, Array]:
    in_order = _at(weights, ranking.order).astype(ranking.labels.dtype)
    return in_order * ranking.labels, in_order * (1 - ranking.labels)


class Auc(Statistic):
    """The chance that a positive outscores a negative, with ties as half; NaN for one class.

    ``scores`` may have a column for each of several models.

    >>> float(jb.stats.auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]))
    0.75
    """

    arguments = ("labels", "scores")
    columnwise = True
    _switches = Switches(in_numpy=True, pads=True, pools=True, sweeps=True)

    def check(self, *data: AnyArray) -> None:
        super().check(*data)
        if data[0].ndim != 1:
            raise ValueError(f"{self.name} needs one column of labels, not shape {data[0].shape}.")
        check_binary("labels", data[0])

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        return 0, 1

    def _is_proportion(self, *data: AnyArray) -> Flag:
        return True

    def _classes(self, *data: AnyArray) -> AnyArray:
        return data[0]

    def prepare(self, frame: Frame, *data: AnyArray) -> Ranking:
        labels, (scores, order), xp = data[0], sort_columns(data[1]), namespace(data)
        places = np.arange(1, len(order), dtype=np.int32).reshape(-1, *[1] * (order.ndim - 1))
        rises, edge = scores[1:] > scores[:-1], xp.zeros_like(order[:1])
        below = xp.concatenate([edge, xp.where(rises, places, 0)])
        above = xp.concatenate([xp.where(rises, len(order) - places, 0), edge])[::-1]
        below, above = running_max(below), running_max(above)
        valid = ((labels == 0) | (labels == 1))[order] & ~xp.isnan(scores)
        return Ranking(
            xp.where(valid, labels[order], np.nan), order, below, len(order) - above[::-1]
        )

    def evaluate(self, constants: PyTree, prepared: Ranking, weights: Array) -> Array:
        def area(ranking: Ranking) -> Array:
            positives, negatives = _class_weights(ranking, weights)
            return (positives * _beaten(ranking, negatives)).sum() / (
                positives.sum() * negatives.sum()
            )

        return each_column(area, prepared, weights)

    def _of_tile(self, constants: PyTree, prepared: Ranking, tile: Tile) -> Array:
        return column_by_column(partial(areas, tile), prepared)

    def influence(self, constants: PyTree, prepared: Ranking, weights: Array) -> Array:
        def placements(ranking: Ranking) -> Array:
            positives, negatives = _class_weights(ranking, weights)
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


class AveragePrecision(Auc):
    """The mean precision at the score of each positive, as in scikit-learn; NaN with none.

    ``scores`` may have a column for each of several models.

    >>> round(float(jb.stats.average_precision([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])), 3)
    0.833
    """

    @property
    def name(self) -> str:
        return "average_precision"

    def prepare(self, frame: Frame, *data: AnyArray) -> Ranking:
        """From the highest score down, so that running sums count the rows at or above each."""
        return super().prepare(frame, data[0], -data[1])

    def evaluate(self, constants: PyTree, prepared: Ranking, weights: Array) -> Array:
        def average(ranking: Ranking) -> Array:
            in_order = _at(weights, ranking.order).astype(ranking.labels.dtype)
            hits, called = _running_sum(in_order * ranking.labels), _running_sum(in_order)
            # The last row of each tie stands for all of it, which spares a gather.
            xp = namespace(hits)
            is_last = ranking.num_up_to == np.arange(1, len(hits) + 1, dtype=np.int32)
            gained = hits - _at(xp.pad(hits, (1, 0)), ranking.num_below)
            terms = gained * hits / xp.where(called > 0, called, 1)
            return _dot(terms, is_last.astype(terms.dtype)) / hits[-1]

        return each_column(average, prepared, weights)

    def _of_tile(self, constants: PyTree, prepared: Ranking, tile: Tile) -> Array:
        return column_by_column(partial(average_precisions, tile), prepared)

    def influence(self, constants: PyTree, prepared: Ranking, weights: Array) -> Array:
        def slopes(ranking: Ranking) -> Array:
            positives, precisions, called = _precisions(ranking, weights)
            average, labels = (positives * precisions).sum() / positives.sum(), ranking.labels

            def from_each_down(terms: Array) -> Array:
                return terms[::-1].cumsum()[::-1][ranking.num_below]

            # A row has its own term, and enters the precision of each positive at or below it.
            shares = positives / called
            others = labels * from_each_down(shares) - from_each_down(shares * precisions)
            return by_row(
                ranking.order, (labels * (precisions - average) + others) / positives.sum()
            )

        return each_column(slopes, prepared, weights)


def _precisions(ranking: Ranking, weights: Array) -> tuple[Array, Array, Array]:
    """In order: each row's positive weight, the precision at its score, and the weight called."""
    in_order = _at(weights, ranking.order).astype(ranking.labels.dtype)
    positives, last = in_order * ranking.labels, ranking.num_up_to - 1
    hits, called = (_at(_running_sum(x), last) for x in (positives, in_order))
    called = namespace(called).where(called > 0, called, 1)
    return positives, hits / called, called
