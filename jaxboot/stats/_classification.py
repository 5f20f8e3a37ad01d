"""A classifier's precision, recall and F1.

For classes 0 and 1, each is a ratio of two weighted means: of the *hits* (true positives), over the
predicted positives, the actual positives, or the average of the two. ``terms`` gives the two values
for each row, and ``finish`` divides their means under a resample's weights. Counts need no
rescaling, so the ``frame`` and ``constants`` that the bootstrap passes go unused.

Labels of any other kind are first *coded* as numbers from 0. A score for each class is then the
binary score of that class's indicators, and an average over the classes is a statistic of its own,
``Averaged``.

Labels have the shape (rows,), and predictions that or (rows, models). ``broadcastable`` appends an
axis so that they broadcast.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxboot._core.inputs.alignment import check_row_order
from jaxboot._core.inputs.classes import class_codes
from jaxboot._core.inputs.columns import column_names
from jaxboot._core.inputs.options import check_each, check_size, one_of
from jaxboot._core.types import AnyArray, Data, Flag, Numbers, PyTree, as_float, namespace
from jaxboot.stats._averaged import Averaged
from jaxboot.stats._base import Statistic
from jaxboot.stats._descriptive import Paired
from jaxboot.stats._frame import Frame, broadcastable

_AVERAGES = "macro", "weighted", "micro"
_MAX_INDICATORS = 2**29  # entries in the table of indicators that a score for each class needs


class Coded(NamedTuple):
    """A statistic, with its data in the form that it computes on."""

    statistic: Any
    data: Data
    names: tuple[str, ...] | None = None  # of its entries, if the data no longer has them


class _ShareOfHits(Paired):
    """The weight of the true positives, divided by that of the rows that ``positives`` counts."""

    average: str | None = "binary"
    classes: int | Sequence[Hashable] | None = None
    arguments = ("labels", "predictions")
    columnwise = True

    def __call__(self, *data: Data, weights: Data = None, **options: object) -> AnyArray:
        """Code the classes as numbers, if they need it, and compute the score once."""
        named = dict(zip(self.arguments, data, strict=False))
        check_row_order(named | {"weights": weights})
        coded = with_classes_coded(replace(self, **options), data)  # type: ignore[arg-type]
        return Statistic.__call__(coded.statistic, *coded.data, weights=weights)

    def check(self, *data: AnyArray) -> None:
        """Refuse anything but 0, 1 and NaN, and say what to do with scores or more classes."""
        super().check(*data)
        for_many = (
            f"For more classes, pass functools.partial(jb.stats.{self.name}, average='macro')."
        )
        for_scores = f"Turn scores into classes first, as in scores > 0.5. {for_many}"
        for name, values, advice in zip(self.arguments, data, (for_many, for_scores), strict=True):
            valid = (values == 0) | (values == 1) | (values != values)  # NaN is a missing value
            check_each(name, values, valid, "hold only 0 and 1", advice)

    def terms(self, frame: Frame, *data: AnyArray) -> tuple[AnyArray, ...]:
        """Return each row's numerator and denominator. A value other than 0 or 1 gives NaN."""
        labels, predictions = broadcastable(*data)
        valid = (labels * (1 - labels) == 0) & (predictions * (1 - predictions) == 0)
        hits = namespace(data).where(valid, labels * predictions, np.nan)
        return hits, self._exposure(*data)

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        """Return the score: the weighted mean of the hits, over that of their denominator."""
        return means[0] / means[1]

    def _exposure(self, *data: AnyArray) -> AnyArray:
        """Return each row's part of the denominator, for each model.

        The confidence interval also reads this, as the number of trials that each row holds.
        """
        labels, predictions = map(as_float, broadcastable(*data))
        labels, predictions = namespace(data).broadcast_arrays(labels, predictions)
        return self.positives(labels, predictions)

    def positives(self, labels: AnyArray, predictions: AnyArray) -> AnyArray:
        """Return the score's denominator, from the actual and the predicted positives.

        Each score defines its own. It gets each row's 0 or 1 here, and each class's share of the
        weight in an ``Averaged``.
        """
        raise NotImplementedError

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        """Keep confidence intervals within [0, 1]."""
        return 0, 1

    def _is_proportion(self, *data: AnyArray) -> Flag:
        """Say yes, so that the confidence interval allows for a hit or a miss never seen."""
        return True


class Precision(_ShareOfHits):
    """The share of predicted positives that are true; NaN if there are none.

    ``predictions`` may have a column for each of several models. Recall and F1 take the same data,
    and the same options, which ``functools.partial`` binds.

    Args:
        average: By default the classes are 0 and 1, and it is of class 1. Otherwise labels may be
            of any kind. None gives each class's own. ``"macro"`` gives the mean over the classes
            that occur, ``"weighted"`` weighs them by their true rows, and ``"micro"`` pools all
            rows. In a mean, a class whose own is undefined counts as 0.
        classes: The labels that count, or how many there are if they run from 0. By default they
            are found in the data, which a trace or an ``Accumulator`` cannot do.

    >>> float(jb.stats.precision([1, 0, 1, 1], [1, 1, 0, 0]))
    0.5
    >>> jb.stats.precision(["cat", "dog", "eel"], ["cat", "cat", "eel"], average="macro").item()
    0.5
    """

    def positives(self, labels: AnyArray, predictions: AnyArray) -> AnyArray:
        """Return the predicted positives, by which precision divides the hits."""
        return predictions


class Recall(_ShareOfHits):
    """The share of actual positives that are predicted; NaN if there are none.

    >>> float(jb.stats.recall([1, 1, 1, 1], [1, 0, 0, 0]))
    0.25
    """

    def positives(self, labels: AnyArray, predictions: AnyArray) -> AnyArray:
        """Return the actual positives, by which recall divides the hits."""
        return labels


class F1(_ShareOfHits):
    """The harmonic mean of precision and recall (van Rijsbergen, 1979).

    >>> float(jb.stats.f1([1, 0, 1, 1], [1, 1, 0, 0]))
    0.4
    """

    def positives(self, labels: AnyArray, predictions: AnyArray) -> AnyArray:
        """Average the actual and predicted positives. Hits over that is the harmonic mean, F1."""
        return (labels + predictions) / 2


def has_classes(statistic: object) -> bool:
    """Tell whether a statistic takes labels of any kind, which must first be given numbers."""
    return isinstance(statistic, _ShareOfHits) and statistic.average != "binary"


def of_coded_classes(statistic: Any, classes: Sequence[Hashable]) -> Statistic:
    """Return the statistic that takes the data of ``with_classes_coded``.

    That is the binary score if each class gets its own, and otherwise an ``Averaged``. A bootstrap
    of data that arrives in batches asks for it directly, since it must know its statistic before
    the first one.
    """
    # This is the same score with its default options.
    binary = type(statistic)()
    if statistic.average is None:
        return binary
    average = one_of("average", statistic.average, _AVERAGES)
    return Averaged(binary, average, num_classes=len(classes))


def with_classes_coded(statistic: Any, data: Data) -> Coded:
    """Turn a classifier's labels into numbers, and return them with the statistic that takes them.

    Any other statistic is returned as it is, with its data. For an average, the data becomes class
    numbers. With ``average=None`` it becomes a column of indicators for each class, for the binary
    score. The bootstrap passes every call's data through this, since it resamples only numbers.
    """
    if not has_classes(statistic):
        return Coded(statistic, data)
    if not (isinstance(data, tuple) and len(data) == 2):
        raise TypeError(f"{statistic.name} takes the data (labels, predictions), as a tuple.")
    # A code is a place in ``classes``: NaN if the entry is missing, and -1 if it is not listed.
    classes, labels, predictions = class_codes(*data, statistic.classes)
    models = column_names(data[1])
    if statistic.average is not None:
        return Coded(of_coded_classes(statistic, classes), (labels, predictions), models)

    num_indicators = predictions.size * len(classes)
    check_size("The indicators", num_indicators, _MAX_INDICATORS, "Pass fewer classes=.")
    names = tuple(map(str, classes))
    if predictions.ndim == 2:
        models = models or tuple(map(str, range(predictions.shape[1])))
        names = tuple(f"{name}: {model}" for name in names for model in models)
    indicators = _indicators(labels, len(classes)), _indicators(predictions, len(classes))
    return Coded(of_coded_classes(statistic, classes), indicators, names)


def _indicators(codes: AnyArray, count: int) -> AnyArray:
    """Insert a second axis, of ``count`` classes, with a 1 at each row's own class.

    Each class is then a column of 0 and 1, which the binary score treats as a problem of its own.
    """
    numbers = np.arange(count, dtype=np.float32).reshape((-1,) + (1,) * (codes.ndim - 1))
    xp = namespace(codes)
    column = codes[:, None]
    # A missing label stays NaN, and a bad one infinite.
    return xp.where(xp.isfinite(column), column == numbers[None], column)
