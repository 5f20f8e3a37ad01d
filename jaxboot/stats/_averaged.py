"""Precision, recall or F1, averaged over many classes as in Sokolova and Lapalme (2009).

Each is a function of three weighted counts for each class: its hits, its true rows and its
predicted rows. With few classes those are columns of a table of terms. With many, that table would
be nearly all zeros, and each resample adds up its weights by class instead.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.inputs.options import check_each
from jaxboot._core.types import AnyArray, Flag, Numbers, PyTree, namespace
from jaxboot.stats._base import Statistic, Switches
from jaxboot.stats._frame import Frame, aligned
from jaxboot.stats._moment import Moment

_MOST_CLASSES_IN_A_TABLE = 48
_LEAST_SHARE = 1e-13  # less is the rounding that is left when a class's only row is taken out


class Averaged(Moment):
    """It takes classes as numbers from 0, with -1 for any that does not count."""

    score: Any  # of two classes
    average: str
    num_classes: int
    arguments = ("labels", "predictions")
    _switches = Switches(pads=True, pools=True, resolves_any_part=True)

    @property
    def name(self) -> str:
        return f"{self.average} {self.score.name}"

    def check(self, *data: AnyArray) -> None:
        for name, codes in zip(self.arguments, data, strict=True):
            check_each(name, codes, codes == codes, "have no missing values")

    def terms(self, frame: Frame, *data: AnyArray) -> tuple[AnyArray, ...]:
        both = namespace(data).broadcast_arrays(*aligned(*data))
        numbers = np.arange(self.num_classes, dtype=np.float32)
        is_true, is_predicted = (codes[..., None] == numbers for codes in both)
        return is_true & is_predicted, is_true, is_predicted

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        hits, true, predicted = means
        positives = self.score.positives(true, predicted)
        if self.average == "micro":
            return hits.sum(-1) / positives.sum(-1)
        is_defined = positives > _LEAST_SHARE
        scores = jnp.where(is_defined, hits, 0) / jnp.where(is_defined, positives, 1)
        weights = true if self.average == "weighted" else true + predicted > _LEAST_SHARE
        return (scores * weights).sum(-1) / weights.sum(-1)

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        return 0, 1

    def _is_proportion(self, *data: AnyArray) -> Flag:
        """A model that is never wrong shows no spread, and is read as so many successes."""
        labels, predictions = aligned(*data)
        return (labels == predictions).all(0) | (self.average == "micro")

    def _fuses(self, *data: AnyArray) -> bool:
        return self.num_classes <= _MOST_CLASSES_IN_A_TABLE

    def prepare(self, frame: Frame, *data: AnyArray) -> PyTree:
        return tuple(codes.astype(np.int32) for codes in data)

    def evaluate(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        labels, predictions = prepared
        weights = weights.astype(jnp.result_type(float, weights))
        shares = weights / weights.sum()

        def of_model(predicted: Array) -> Array:
            # A class has one bin for its misses and one for its hits.
            bins = 2 * labels + (predicted == labels)
            outcomes = jax.ops.segment_sum(shares, bins, 2 * self.num_classes).reshape(-1, 2)
            calls = jax.ops.segment_sum(shares, predicted, self.num_classes)
            return self.finish(constants, (outcomes[:, 1], outcomes.sum(1), calls), shares.sum())

        return (of_model if predictions.ndim == 1 else jax.vmap(of_model, 1))(predictions)

    def influence(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        return Statistic.influence(self, constants, prepared, weights)
