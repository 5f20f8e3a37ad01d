"""The areas under the ROC curve and the precision-recall curve.

The scores are sorted once, into a ``Ranking``: the labels in sorted order, the row at each place,
and the span ``num_below:num_up_to`` of the places that tie with each. Under any weights, both areas
are then running sums over that order. Each column of scores is a model, which is scored on its own.

``evaluate`` takes a bootstrap resample, which is one weight a row, and ``_evaluate_tile`` a whole
batch of them (a *tile*). ``influence`` gives the derivative of the area with respect to each row's
weight, in the order of the rows, from which intervals see how much each matters. Ranks need no
rescaling, so the ``frame`` and ``constants`` that the bootstrap passes go unused.
"""

from functools import partial
from types import ModuleType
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
from jaxboot.stats._curves import Ranking, average_precisions, roc_areas
from jaxboot.stats._frame import Frame
from jaxboot.stats._quantiles import each_column, sort_columns
from jaxboot.stats._tile import Tile, column_by_column

_BLOCK = 32  # the side of the triangle of ones that a running sum is multiplied by


def _at(values: AnyArray, places: AnyArray) -> AnyArray:
    """Return ``values[places]`` in NumPy or in JAX, where ``take`` skips the check of bounds.

    The areas are computed in either library, and their places are always in range.
    """
    return values[places] if namespace(values, places) is np else take(values, places)


def _running_sum(values: AnyArray) -> AnyArray:
    """Return the cumulative sum of a vector.

    In compiled code on a CPU it is faster to sum within blocks by a product with a triangle of
    ones, and then to add the total of the earlier blocks.
    """
    # Hardware that fuses reductions, as a GPU does, gains nothing from the blocks.
    if namespace(values) is np or current_hardware().fuses_reductions:
        return values.cumsum()
    blocks = jnp.pad(values, (0, -len(values) % _BLOCK)).reshape(-1, _BLOCK)
    within = matmul(blocks, jnp.triu(jnp.ones((_BLOCK, _BLOCK), values.dtype)))
    before = jnp.pad(within[:-1, -1].cumsum(), (1, 0))
    return (within + before[:, None]).ravel()[: len(values)]


def _dot(a: AnyArray, b: AnyArray) -> Any:
    """Return the dot product that adds up the average precision, in NumPy or in JAX.

    JAX gets a matrix product, since on a CPU it would not vectorise the work inside a sum.
    """
    return (a * b).sum() if namespace(a, b) is np else matmul(a, b)


def _weight_below(ranking: Ranking, weights: Array) -> Array:
    """Return the weight of the scores below each, plus half of those that tie with it.

    The weights and the result are both in sorted order. Given the negatives' weights, this is how
    many pairs a positive at each place wins.
    """
    running = namespace(weights).pad(_running_sum(weights), (1, 0))
    return (_at(running, ranking.num_below) + _at(running, ranking.num_up_to)) / 2


def _sorted_weights(ranking: Ranking, weights: Array) -> Any:
    """Put the rows' weights in the order of their scores, as floats."""
    return _at(weights, ranking.order).astype(ranking.labels.dtype)


def _class_weights(ranking: Ranking, weights: Array) -> tuple[Array, Array]:
    """Return the weights of the positives and of the negatives, sorted, with 0 for other rows."""
    in_order = _sorted_weights(ranking, weights)
    return in_order * ranking.labels, in_order * (1 - ranking.labels)


def _tie_spans(xp: ModuleType, scores: AnyArray, order: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Count the scores below each sorted score, and those at or below it, column by column.

    ``order`` is the integer array that sorted them. Where the score rises, the count on either side
    is known from the place alone. A running maximum carries that count across each tie. These are a
    ``Ranking``'s ``num_below`` and ``num_up_to``, by which tied scores are treated alike.
    """
    size = len(order)
    places = np.arange(1, size, dtype=np.int32).reshape((-1,) + (1,) * (order.ndim - 1))
    rises = scores[1:] > scores[:-1]
    zero = xp.zeros_like(order[:1])
    below_at_starts = xp.concatenate([zero, xp.where(rises, places, 0)])
    above_at_ends = xp.concatenate([xp.where(rises, size - places, 0), zero])
    num_below = running_max(below_at_starts)
    num_above = running_max(above_at_ends[::-1])[::-1]
    return num_below, size - num_above


class Auc(Statistic):
    """The chance that a positive outscores a negative, with ties as half; NaN for one class.

    This is the area under the ROC curve, computed as the weighted Mann-Whitney statistic.

    ``scores`` may have a column for each of several models.

    >>> float(jb.stats.auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]))
    0.75
    """

    arguments = ("labels", "scores")
    columnwise = True
    # The bootstrap may run it in NumPy, pad it with rows of weight 0, merge equal rows, and call
    # ``_evaluate_tile``.
    _switches = Switches(
        takes_numpy=True, allows_padding=True, pools_ties=True, sweeps_sorted_rows=True
    )

    def check(self, *data: AnyArray) -> None:
        """Refuse, before any resampling, labels that are not one column of 0 and 1."""
        super().check(*data)
        if data[0].ndim != 1:
            raise ValueError(f"{self.name} needs one column of labels, not shape {data[0].shape}.")
        check_binary("labels", data[0])

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        """Keep confidence intervals within [0, 1]."""
        return 0, 1

    def _is_proportion(self, *data: AnyArray) -> Flag:
        """Say that the area is a share, so that its interval allows for an outcome never seen."""
        return True

    def _classes(self, *data: AnyArray) -> AnyArray:
        """Return the labels, so that the interval takes its sample size from the rarer class."""
        return data[0]

    def prepare(self, frame: Frame, *data: AnyArray) -> Ranking:
        """Sort each column of scores, and find its ties.

        A label that is not 0 or 1, or a score that is NaN, becomes a NaN label and so a NaN area.
        """
        xp = namespace(data)
        labels = data[0]
        scores, order = sort_columns(data[1])
        num_below, num_up_to = _tie_spans(xp, scores, order)
        valid = ((labels == 0) | (labels == 1))[order] & ~xp.isnan(scores)
        return Ranking(xp.where(valid, labels[order], np.nan), order, num_below, num_up_to)

    def evaluate(self, constants: PyTree, prepared: Ranking, weights: Array) -> Array:
        """Divide the weight of the pairs that the positive wins by that of all mixed pairs."""

        def area(ranking: Ranking) -> Array:
            positives, negatives = _class_weights(ranking, weights)
            wins = (positives * _weight_below(ranking, negatives)).sum()
            return wins / (positives.sum() * negatives.sum())

        return each_column(area, prepared, weights)

    def _evaluate_tile(self, constants: PyTree, prepared: Ranking, tile: Tile) -> Array:
        """Do what ``evaluate`` does for a whole tile in one pass, as (resamples, models)."""
        return column_by_column(partial(roc_areas, tile), prepared)

    def influence(self, constants: PyTree, prepared: Ranking, weights: Array) -> Array:
        """Return each row's placement less the area, over the total weight of its class.

        A positive's placement is the share of the negatives that it outscores, and a negative's is
        the share of the positives that outscore it (DeLong, DeLong and Clarke-Pearson, 1988).
        """

        def of_column(ranking: Ranking) -> Array:
            positives, negatives = _class_weights(ranking, weights)
            negatives_below = _weight_below(ranking, negatives) / negatives.sum()
            positives_above = 1 - _weight_below(ranking, positives) / positives.sum()
            area = (positives * negatives_below).sum() / positives.sum()
            values = namespace(ranking).where(
                ranking.labels == 1,
                (negatives_below - area) / positives.sum(),
                (positives_above - area) / negatives.sum(),
            )
            return by_row(ranking.order, values)

        return each_column(of_column, prepared, weights)


class AveragePrecision(Auc):
    """The mean precision at the score of each positive, as in scikit-learn; NaN with none.

    ``scores`` may have a column for each of several models.

    >>> round(float(jb.stats.average_precision([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])), 3)
    0.833
    """

    @property
    def name(self) -> str:
        """The name that summaries and messages show, spelled as in ``jb.stats``."""
        return "average_precision"

    def prepare(self, frame: Frame, *data: AnyArray) -> Ranking:
        """Sort from the highest score down, so that running sums cover the higher scores."""
        return super().prepare(frame, data[0], -data[1])

    def evaluate(self, constants: PyTree, prepared: Ranking, weights: Array) -> Array:
        """Sum, over the distinct scores, the gain in recall times the precision at that score."""

        def average(ranking: Ranking) -> Array:
            in_order = _sorted_weights(ranking, weights)
            hits = _running_sum(in_order * ranking.labels)
            predicted = _running_sum(in_order)
            xp = namespace(hits)
            # The last row of each tie stands for all of it, which spares a gather.
            ends_tie = ranking.num_up_to == np.arange(1, len(hits) + 1, dtype=np.int32)
            hits_in_tie = hits - _at(xp.pad(hits, (1, 0)), ranking.num_below)
            terms = hits_in_tie * hits / xp.where(predicted > 0, predicted, 1)
            return _dot(terms, ends_tie.astype(terms.dtype)) / hits[-1]

        return each_column(average, prepared, weights)

    def _evaluate_tile(self, constants: PyTree, prepared: Ranking, tile: Tile) -> Array:
        """Do what ``evaluate`` does for a whole tile in one pass, as (resamples, models)."""
        return column_by_column(partial(average_precisions, tile), prepared)

    def influence(self, constants: PyTree, prepared: Ranking, weights: Array) -> Array:
        """Return the derivative of the average precision with respect to each row's weight.

        A positive adds its own precision to the average. Every row also enters the precision of
        each positive whose score is at or below its own, which it moves by (label - precision) /
        predicted weight.
        """

        def of_column(ranking: Ranking) -> Array:
            labels = ranking.labels
            positives, precisions, predicted = _precisions(ranking, weights)
            average = (positives * precisions).sum() / positives.sum()

            def sum_at_or_below(terms: Array) -> Array:
                return terms[::-1].cumsum()[::-1][ranking.num_below]

            shares = positives / predicted
            on_others = labels * sum_at_or_below(shares) - sum_at_or_below(shares * precisions)
            values = (labels * (precisions - average) + on_others) / positives.sum()
            return by_row(ranking.order, values)

        return each_column(of_column, prepared, weights)


def _precisions(ranking: Ranking, weights: Array) -> tuple[Array, Array, Array]:
    """Return three vectors that the average precision's influence needs, highest score first.

    They are the row's weight if it is a positive, the precision with its score as the threshold,
    and the weight that is predicted positive at that threshold. Where the last is 0 it is given as
    1. That makes it safe to divide by.
    """
    in_order = _sorted_weights(ranking, weights)
    positives = in_order * ranking.labels
    end_of_tie = ranking.num_up_to - 1
    hits = _at(_running_sum(positives), end_of_tie)
    predicted = _at(_running_sum(in_order), end_of_tie)
    predicted = namespace(predicted).where(predicted > 0, predicted, 1)
    return positives, hits / predicted, predicted
