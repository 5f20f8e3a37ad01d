"""A classifier's precision, recall and F1, from the means of its hits, its calls and the truth."""

import numpy as np
from jax import Array

from jaxboot._core.inputs.options import check_each
from jaxboot._core.types import AnyArray, Flag, Numbers, PyTree, as_float, namespace
from jaxboot.stats._base import check_binary
from jaxboot.stats._descriptive import Paired
from jaxboot.stats._frame import Frame, aligned


class _ShareOfHits(Paired):
    """True positives, over the positives that ``exposure`` counts."""

    arguments = ("labels", "predictions")
    columnwise = True

    def check(self, *data: AnyArray) -> None:
        super().check(*data)
        labels, predictions = data
        check_binary("labels", namespace(labels).nan_to_num(labels))
        valid = (predictions == 0) | (predictions == 1) | (predictions != predictions)
        advice = "Turn scores into classes first, as in scores > 0.5."
        check_each("predictions", predictions, valid, "hold only 0 and 1", advice)

    def terms(self, frame: Frame, *data: AnyArray) -> tuple[AnyArray, ...]:
        labels, predictions = aligned(*data)
        valid = (labels * (1 - labels) == 0) & (predictions * (1 - predictions) == 0)
        hits = namespace(data).where(valid, labels * predictions, np.nan)
        return hits, self._exposure(*data)

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        return means[0] / means[1]

    def _exposure(self, *data: AnyArray) -> AnyArray:
        return self.positives(*namespace(data).broadcast_arrays(*map(as_float, aligned(*data))))

    def positives(self, labels: AnyArray, predictions: AnyArray) -> AnyArray:
        raise NotImplementedError

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        return 0, 1

    def _is_proportion(self, *data: AnyArray) -> Flag:
        return True


class Precision(_ShareOfHits):
    """The share of predicted positives that are true; NaN if there are none.

    ``predictions`` may have a column for each of several models, here and for recall and F1.

    >>> float(jb.stats.precision([1, 0, 1, 1], [1, 1, 0, 0]))
    0.5
    """

    def positives(self, labels: AnyArray, predictions: AnyArray) -> AnyArray:
        return predictions


class Recall(_ShareOfHits):
    """The share of true positives that are predicted; NaN if there are none.

    >>> float(jb.stats.recall([1, 1, 1, 1], [1, 0, 0, 0]))
    0.25
    """

    def positives(self, labels: AnyArray, predictions: AnyArray) -> AnyArray:
        return labels


class F1(_ShareOfHits):
    """The harmonic mean of precision and recall (van Rijsbergen, 1979).

    >>> float(jb.stats.f1([1, 0, 1, 1], [1, 1, 0, 0]))
    0.4
    """

    def positives(self, labels: AnyArray, predictions: AnyArray) -> AnyArray:
        return (labels + predictions) / 2
