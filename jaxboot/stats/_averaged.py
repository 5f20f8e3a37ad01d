"""Precision, recall or F1, averaged over many classes as in Sokolova and Lapalme (2009).

Each is a function of three weighted counts for each class: its hits, its true rows and its
predicted rows. A resample is one weight a row. With few classes, ``terms`` tabulates the three
indicators of each row, and the bootstrap passes their weighted means to ``finish``. With many, that
table would be nearly all zeros, and ``evaluate`` adds up the weights by class instead.

The methods override those of ``Moment``, the base class of functions of weighted means. Its
``frame`` and ``constants`` rescale the data, which counts do not need.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.types import AnyArray, Flag, Numbers, PyTree, namespace
from jaxboot.stats._base import Statistic, Switches
from jaxboot.stats._frame import Frame, broadcastable
from jaxboot.stats._moment import Moment

_MOST_CLASSES_IN_A_TABLE = 48  # with more, the weights are added up by class
_MOST_CLASSES_IN_A_BATCH = 96  # the same for a stream, whose table holds only one batch
_MISSING = -2  # the number of a label that is NaN or infinite
_LEAST_SHARE = 1e-13  # less is the rounding that is left when a class's only row is taken out


class Averaged(Moment):
    """The ``"macro"``, ``"weighted"`` or ``"micro"`` average of a score over the classes.

    Labels and predictions are class numbers from 0, with -1 for a class that does not count. The
    predictions may have a column for each of several models.
    """

    score: Any  # the binary precision, recall or F1, whose ``positives`` is the denominator
    average: str
    num_classes: int
    arguments = ("labels", "predictions")
    columnwise = True
    # Rows of weight 0 change nothing, equal rows may merge, and float32 serves any batch of rows.
    _switches = Switches(allows_padding=True, pools_ties=True, resolves_any_part=True)

    @property
    def name(self) -> str:
        """The name that summaries and messages show, such as "macro f1"."""
        return f"{self.average} {self.score.name}"

    def terms(self, frame: Frame, *data: AnyArray) -> tuple[AnyArray, ...]:
        """Return indicators of a hit, the true class and the predicted class.

        Each has axes (row, class), and then any models. A missing label makes the hits NaN.
        """
        # The one column of labels is repeated for each model.
        labels, predictions = namespace(data).broadcast_arrays(*broadcastable(*data))
        numbers = np.arange(self.num_classes, dtype=np.float32).reshape(
            -1, *[1] * (labels.ndim - 1)
        )
        is_true = labels[:, None] == numbers
        is_predicted = predictions[:, None] == numbers
        # Adding 0 times the codes carries a NaN through.
        hits = (is_true & is_predicted) + 0 * (labels + predictions)[:, None]
        return hits, is_true, is_predicted

    def _sparse_terms(self, *data: AnyArray) -> tuple[AnyArray, AnyArray] | None:
        """With many classes, return the three of a row's ``terms`` that may be 1, for each model.

        They are the indicators of a hit, of its true class and of its predicted class. Their places
        are their numbers among the flattened ``terms``. A class that does not count gets a 0.
        """
        if self.num_classes <= _MOST_CLASSES_IN_A_BATCH:
            return None
        xp = namespace(data)
        labels, predictions = xp.broadcast_arrays(*(x.reshape(len(x), -1) for x in data))
        num_models = labels.shape[1]
        # The axes are (row, term, model). A hit is counted under its label's class.
        classes = xp.stack([labels, labels, predictions], 1)
        is_counted = xp.isfinite(classes) & (classes >= 0)
        hits = (labels == predictions) + 0 * (labels + predictions)  # NaN if either is
        values = xp.stack([hits, xp.ones_like(hits), xp.ones_like(hits)], 1) * is_counted
        # Flattened, the ``terms`` run through (term, class, model).
        numbers = xp.where(is_counted, classes, 0).astype(np.int32)
        first_of_term = self.num_classes * np.arange(3, dtype=np.int32)[:, None]
        places = (first_of_term + numbers) * num_models + np.arange(num_models, dtype=np.int32)
        return values.reshape(len(values), -1), places.reshape(len(values), -1)

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        """Average the classes' scores, from their weighted shares of hits, truths and predictions.

        The micro average pools the classes before dividing. In the others an undefined score counts
        as 0. Each of the ``means`` has the classes on its first axis, and then any models.
        """
        hits, true, predicted = means
        # This is the predicted share for precision, the true for recall, and their mean for F1.
        positives = self.score.positives(true, predicted)
        if self.average == "micro":
            return hits.sum(0) / positives.sum(0)
        is_defined = positives > _LEAST_SHARE
        scores = hits * is_defined / jnp.where(is_defined, positives, 1)
        # The macro average counts once each class that occurs, as a label or as a prediction.
        class_weights = true if self.average == "weighted" else (true + predicted > _LEAST_SHARE)
        return (scores * class_weights).sum(0) / class_weights.sum(0)

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        """Keep confidence intervals within [0, 1]."""
        return 0, 1

    def _is_proportion(self, *data: AnyArray) -> Flag:
        """Tell for each model whether its score may be read as a share of successes.

        A micro average may. So may any score of a model that is never wrong, whose resamples show
        no spread. The confidence interval can then allow for an error that the sample never showed.
        """
        labels, predictions = broadcastable(*data)
        return (labels == predictions).all(0) | (self.average == "micro")

    def _runs_as_sums(self, *data: AnyArray) -> bool:
        """Tell whether there are few enough classes to hold the table of ``terms``.

        If so the bootstrap sums that table, and otherwise it calls ``evaluate`` on each resample.
        """
        return self.num_classes <= _MOST_CLASSES_IN_A_TABLE

    def prepare(self, frame: Frame, *data: AnyArray) -> PyTree:
        """Give ``evaluate`` the labels and predictions as integers, or else as ``_MISSING``."""
        xp = namespace(data)
        return tuple(xp.where(xp.isfinite(x), x, _MISSING).astype(np.int32) for x in data)

    def evaluate(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        """Add up the weights by class, with no table of terms, and ``finish`` for each model."""
        labels, predictions = prepared
        weights = weights.astype(jnp.result_type(float, weights))
        shares = weights / weights.sum()

        def of_model(predicted: Array) -> Array:
            # A class has one bin for its misses and one for its hits. Negative bins are dropped.
            bins = 2 * labels + (predicted == labels)
            outcomes = jax.ops.segment_sum(shares, bins, 2 * self.num_classes).reshape(-1, 2)
            predicted_shares = jax.ops.segment_sum(shares, predicted, self.num_classes)
            hit_shares = outcomes[:, 1]
            true_shares = outcomes.sum(1)
            score = self.finish(
                constants, (hit_shares, true_shares, predicted_shares), shares.sum()
            )
            is_missing = (labels == _MISSING) | (predicted == _MISSING)
            return jnp.where((is_missing & (shares > 0)).any(), np.nan, score)

        if predictions.ndim == 1:
            return of_model(predictions)
        return jax.vmap(of_model, in_axes=1)(predictions)

    def influence(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        """Return how much a unit of weight on each row moves the score, which intervals need.

        This differentiates ``evaluate``. ``Moment``'s own way needs ``prepared`` to be the terms.
        """
        return Statistic.influence(self, constants, prepared, weights)
