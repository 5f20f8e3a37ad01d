"""Statistics that are functions of a few weighted means."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.tiles import long_product
from jaxboot._core.types import AnyArray, Flag, Numbers, PyTree, Shape, as_float, namespace
from jaxboot.stats._base import Statistic, Switches
from jaxboot.stats._frame import Frame, aligned, fences

# A sample this small often resamples to a few rows, whose moments cancel almost wholly.
_TINY_SAMPLE = 24


class Moment(Statistic):
    """A function of a few weighted means, which gets the fused kernel, streaming and sharding.

    Subclass it, list the ``powers`` to average, and define ``finish``. To average anything else,
    define ``terms``, and set ``columnwise = True`` if they keep the columns apart. If ``frame``
    returns ``Frame.standardising(*data)``, the powers are of centred and scaled data, which keeps
    an offset from costing digits and lets float32 serve.

    >>> class GeometricMean(jb.stats.Moment):
    ...     def terms(self, frame, x):
    ...         return (jnp.log(x),)
    ...     def finish(self, constants, means, total):
    ...         return jnp.exp(means[0])
    >>> round(float(jb.bootstrap(0, [1, 10, 100], GeometricMean()).estimate), 9)
    10.0
    """

    columnwise = True
    powers: ClassVar[tuple[Shape, ...]] = ()
    """For each term, the power of each argument. Streaming needs all lower powers there too."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "terms" in vars(cls) and "columnwise" not in vars(cls):
            cls.columnwise = False  # they may join columns, for all that is known

    def terms(self, frame: Frame, *data: AnyArray) -> tuple[AnyArray, ...]:
        """Arrays with a row for each row of the data, which may be any part of the whole."""
        z = aligned(*data)
        if frame.inputs:
            z = [(x - c[None]) / s[None] for x, (c, s) in zip(z, frame.inputs, strict=True)]
        factors = ([x for x, n in zip(z, ns, strict=True) for _ in range(n)] for ns in self.powers)
        return tuple(functools.reduce(operator.mul, each) for each in factors)

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        """The statistic, from the weighted means of the terms and the total weight."""
        raise NotImplementedError(f"{type(self).__name__} must define finish.")

    def rebase(
        self, sums: Sequence[AnyArray], total: AnyArray, old: Frame, new: Frame
    ) -> tuple[Numbers, ...]:
        """Weighted sums of terms, one resample a row, as they would be in another frame.

        Streaming needs this of a subclass that has both a ``frame`` and its own ``terms``.
        """
        if not old.inputs:
            return tuple(sums)
        known = dict(zip(self.powers, sums, strict=False))
        known[(0,) * len(old.inputs)] = aligned(total, sums[0])[0]
        # Each new z is a * z + b, whose powers follow from the binomial theorem.
        lines = [
            (s / t, (c - d) / t) for (c, s), (d, t) in zip(old.inputs, new.inputs, strict=True)
        ]

        def share(high: Shape, low: Shape) -> Any:
            triples = zip(high, low, lines, strict=True)
            return known[low] * math.prod(
                math.comb(n, k) * a**k * b ** (n - k) for n, k, (a, b) in triples if n
            )

        lower = {ns: list(itertools.product(*(range(n + 1) for n in ns))) for ns in self.powers}
        if not lower or any(low not in known for lows in lower.values() for low in lows):
            raise TypeError(
                f"To be streamed, {self.name} needs all lower powers or its own rebase."
            )
        return tuple(sum(share(high, low) for low in lows) for high, lows in lower.items())

    _switches = Switches(pads=True)

    def _frame_of_part(self, *data: AnyArray) -> Frame:
        """For some of the rows, on which alone the statistic need not be defined."""
        return self.frame(*data)

    def _terms_of(self, frame: Frame, *data: AnyArray) -> list[AnyArray]:
        """Of concrete data in NumPy's float64, even if a user's ``terms`` calls ``jax.numpy``."""
        xp = namespace(data, frame)
        with nullcontext() if self._switches.in_numpy or xp is jnp else jax.enable_x64(True):
            data = tuple(map(as_float, data))
            dtype = xp.asarray(data[0]).dtype  # terms such as x > 0 must add up as numbers
            return [xp.asarray(term).astype(dtype, copy=False) for term in self.terms(frame, *data)]

    def _term_shapes(self, *data: AnyArray) -> tuple[Shape, ...]:
        return _term_shapes(self, *(array.shape[1:] for array in data))

    def _num_terms(self, *data: AnyArray) -> int:
        return sum(map(math.prod, self._term_shapes(*data)))

    def _fuses(self, *data: AnyArray) -> bool:
        return True

    def _suits_float32(self, size: int, smooth: bool, frame: Frame) -> bool:
        # Under four rows are too few to tell an outlier from the rest.
        return bool(frame.inputs) and size > (
            3 if smooth and self._switches.linear else _TINY_SAMPLE
        )

    def _has_outlier(self, frame: Frame, *data: AnyArray) -> Flag:
        if not (self.powers and frame.inputs):
            return super()._has_outlier(frame, *data)
        # The frame's scales already tell how far the furthest value lies.
        found = np.False_
        for x, (_, scale) in zip(aligned(*data), frame.inputs, strict=True):
            low, high = fences(x)
            found |= (4 * scale > high - low).any()
        return found

    def prepare(self, frame: Frame, *data: AnyArray) -> PyTree:
        return tuple(self._terms_of(frame, *data))

    def evaluate(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        return self._from_sums(constants, *_sums(prepared, weights))

    def influence(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        sums, total = _sums(prepared, weights)
        _, slope = jax.linearize(partial(self._from_sums, constants), sums, total)
        return jax.vmap(slope, (0, None))(tuple(prepared), jnp.ones_like(total))

    def _from_sums(self, constants: PyTree, sums: Sequence[Array], total: Any) -> Array:
        value = self.finish(constants, tuple(part / total for part in sums), total)
        if not hasattr(value, "shape"):
            raise TypeError(f"The finish of {self.name} must return one array. Stack its parts.")
        return value


@functools.lru_cache(256)
def _term_shapes(moment: Moment, *columns: Shape) -> tuple[Shape, ...]:
    row = [np.ones((1, *shape)) for shape in columns]
    with np.errstate(all="ignore"):
        return tuple(term.shape[1:] for term in moment.terms(moment._frame_of_part(*row), *row))


def _sums(terms: tuple[Array, ...], weights: Array) -> tuple[tuple[Array, ...], Array]:
    weights = weights.astype(terms[0].dtype)
    product = long_product if namespace(terms, weights) is jnp else np.matmul
    sums = (product(weights, t.reshape(len(t), -1)).reshape(t.shape[1:]) for t in terms)
    return tuple(sums), weights.sum()
