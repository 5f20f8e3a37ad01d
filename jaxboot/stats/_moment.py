"""Statistics that are functions of a few weighted means, such as a variance or a correlation.

The *terms* are what is averaged: x and x**2 for a variance. A resample is one weight a row, so it
only needs the weighted sums of the terms, from which ``finish`` gives the statistic. Sums can be
made as the weights are drawn, by one compiled program (the *fused kernel*), and added up across
batches and machines.

A ``Frame`` holds the centre and scale of each argument as its ``inputs``. The data is
*standardised* by these before the terms are formed, so that float32 keeps its digits. In a *stream*
of batches only the sums are kept. Each batch is summed in a frame of its own, and ``rebase`` brings
the sums to a common one.
"""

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
from jaxboot.stats._frame import Frame, broadcastable, outlier_fences

# A sample this small often resamples to a few rows, whose moments cancel almost wholly.
_TINY_SAMPLE = 24
# So few rows cannot tell an outlier from the rest.
_TOO_FEW_FOR_FENCES = 3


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
        """Turn off ``columnwise`` for a subclass with its own ``terms``, unless it sets that too.

        The flag lets the bootstrap treat each column on its own, as when they have gaps in
        different rows. That would be wrong for terms that mix the columns.
        """
        super().__init_subclass__()
        if "terms" in vars(cls) and "columnwise" not in vars(cls):
            cls.columnwise = False

    def terms(self, frame: Frame, *data: AnyArray) -> tuple[AnyArray, ...]:
        """Return the arrays to average, each with a row for each row of the data.

        The data may be any part of the whole. By default there is one term for each entry of
        ``powers``: the product of the standardised arguments, each raised to its power.
        """
        # Axes are appended, so that an argument of one column pairs with one of many.
        arguments = broadcastable(*data)
        if frame.inputs:
            arguments = [
                (x - centre[None]) / scale[None]
                for x, (centre, scale) in zip(arguments, frame.inputs, strict=True)
            ]
        return tuple(_monomial(arguments, powers) for powers in self.powers)

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        """Return the statistic, from the weighted means of the terms and the total weight.

        ``constants`` are any further numbers that it needs, which by default are the frame's.
        """
        raise NotImplementedError(f"{type(self).__name__} must define finish.")

    def rebase(
        self, sums: Sequence[AnyArray], total: AnyArray, old: Frame, new: Frame
    ) -> tuple[Numbers, ...]:
        """Convert weighted sums of the terms, one resample a row, from one frame to another.

        Streaming needs this of a subclass that has both a ``frame`` and its own ``terms``. By
        default each newly standardised argument is ``slope * z + intercept`` in the old one, so the
        binomial theorem gives the sums of its powers from the sums of all lower powers. ``total``
        is the sum of power 0.
        """
        if not old.inputs:
            return tuple(sums)
        old_sums = dict(zip(self.powers, sums, strict=False))
        old_sums[(0,) * len(old.inputs)] = broadcastable(total, sums[0])[0]
        lines = []
        for (centre, scale), (new_centre, new_scale) in zip(old.inputs, new.inputs, strict=True):
            lines.append((scale / new_scale, (centre - new_centre) / new_scale))

        expansions = {powers: _powers_up_to(powers) for powers in self.powers}
        needed = set(itertools.chain.from_iterable(expansions.values()))
        if not expansions or not needed <= old_sums.keys():
            raise TypeError(
                f"To be streamed, {self.name} needs all lower powers or its own rebase."
            )
        new_sums = []
        for powers, all_lower in expansions.items():
            parts = (old_sums[low] * _expansion_factor(powers, low, lines) for low in all_lower)
            new_sums.append(sum(parts))
        return tuple(new_sums)

    # Rows of weight 0 add nothing to a sum, so the bootstrap may pad the data with them.
    _switches = Switches(allows_padding=True)

    def _frame_of_part(self, *data: AnyArray) -> Frame:
        """Return a frame from some of the rows, such as one batch of a stream.

        Unlike ``frame``, it must not fail if the statistic is undefined on those rows alone. Least
        squares overrides it, since a batch's columns may be collinear when the whole data's are
        not.
        """
        return self.frame(*data)

    def _terms_of(self, frame: Frame, *data: AnyArray) -> list[AnyArray]:
        """Return ``terms`` as floats of the data's type, ready for the bootstrap to add up.

        Concrete data gives NumPy's float64, even if a user's ``terms`` calls ``jax.numpy``.
        """
        xp = namespace(data, frame)
        # Terms that are not known to stay in NumPy may call JAX, which would round to float32.
        needs_x64 = xp is not jnp and not self._switches.takes_numpy
        with jax.enable_x64(True) if needs_x64 else nullcontext():
            data = tuple(map(as_float, data))
            dtype = xp.asarray(data[0]).dtype  # terms such as x > 0 must add up as numbers
            return [xp.asarray(term).astype(dtype, copy=False) for term in self.terms(frame, *data)]

    def _term_shapes(self, *data: AnyArray) -> tuple[Shape, ...]:
        """Return the shape of one row of each term.

        The bootstrap sums all the terms as one flat table, and needs these to split the sums again.
        """
        return _term_shapes(self, *(array.shape[1:] for array in data))

    def _sparse_terms(self, *data: AnyArray) -> tuple[AnyArray, AnyArray] | None:
        """Return the few terms of each row that may not be 0, and their places among all of them.

        Both arrays have axes (row, term). A stream then adds up only these. The default, None, says
        that the whole table of ``terms`` is the faster way.
        """
        return None

    def _num_terms(self, *data: AnyArray) -> int:
        """Count the numbers that are summed for each resample, by which memory is budgeted."""
        return sum(map(math.prod, self._term_shapes(*data)))

    def _runs_as_sums(self, *data: AnyArray) -> bool:
        """Say yes: the bootstrap may tabulate the terms, and sum them as it draws the weights."""
        return True

    def _suits_float32(self, size: int, continuous: bool, frame: Frame) -> bool:
        """Allow float32 for standardised data, unless there are so few rows that moments cancel.

        The bootstrap otherwise runs its ``size`` rows in float64. Nothing cancels in a mean under
        ``continuous`` weights, such as the Bayesian bootstrap's, so that needs only enough rows to
        tell an outlier.
        """
        too_few = _TOO_FEW_FOR_FENCES if continuous and self._switches.is_mean else _TINY_SAMPLE
        return bool(frame.inputs) and size > too_few

    def _has_outlier(self, frame: Frame, *data: AnyArray) -> Flag:
        """Tell whether any value is thousands of times the rest, so that float64 must be used.

        ``outlier_fences`` gives the limits of each column past which a value is such an outlier.
        """
        if not (self.powers and frame.inputs):
            return super()._has_outlier(frame, *data)
        # A scale is at least half the largest departure from the centre, so four of them span the
        # data. That spares a pass over it.
        found = np.False_
        for x, (_, scale) in zip(broadcastable(*data), frame.inputs, strict=True):
            low, high = outlier_fences(x)
            found |= (4 * scale > high - low).any()
        return found

    def prepare(self, frame: Frame, *data: AnyArray) -> PyTree:
        """Compute the terms once, for ``evaluate`` and ``influence`` to weigh."""
        return tuple(self._terms_of(frame, *data))

    def evaluate(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        """Return the statistic under one weight a row, from the terms that were ``prepared``."""
        return self._from_sums(constants, *_sums(prepared, weights))

    def influence(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        """Return the derivative of the statistic with respect to each row's weight.

        A unit of weight adds the row's terms to the sums and 1 to the total, so this is the
        derivative of ``finish`` in that direction (the delta method). Intervals use it to see how
        much each row matters. The rows lie along the first axis.
        """
        sums, total = _sums(prepared, weights)
        _, derivative = jax.linearize(partial(self._from_sums, constants), sums, total)
        return jax.vmap(derivative, (0, None))(tuple(prepared), jnp.ones_like(total))

    def _from_sums(self, constants: PyTree, sums: Sequence[Array], total: Any) -> Array:
        """Return the statistic, from the weighted sums of the terms and the total weight."""
        value = self.finish(constants, tuple(part / total for part in sums), total)
        if not hasattr(value, "shape"):
            raise TypeError(f"The finish of {self.name} must return one array. Stack its parts.")
        return value


def _monomial(arguments: Sequence[AnyArray], powers: Shape) -> AnyArray:
    """Form one of the default terms: the product of the arguments, each raised to its power."""
    factors: list[AnyArray] = []
    for argument, power in zip(arguments, powers, strict=True):
        factors.extend(itertools.repeat(argument, power))
    return functools.reduce(operator.mul, factors)


def _powers_up_to(powers: Shape) -> list[Shape]:
    """List every tuple of powers that nowhere exceeds ``powers``, itself and all zeros included.

    These are the old sums that ``rebase`` needs, to expand a term by the binomial theorem.
    """
    ranges = [range(power + 1) for power in powers]
    return list(itertools.product(*ranges))


def _expansion_factor(powers: Shape, lower: Shape, lines: Sequence[tuple[Any, Any]]) -> Any:
    """Return the coefficient of ``prod(z**lower)`` in ``prod((slope * z + intercept)**powers)``.

    The products run over the arguments, and ``lines`` holds the (slope, intercept) of each.
    ``rebase`` weighs each old sum by this.
    """
    return math.prod(
        math.comb(n, k) * slope**k * intercept ** (n - k)
        for n, k, (slope, intercept) in zip(powers, lower, lines, strict=True)
        if n
    )


@functools.lru_cache(256)
def _term_shapes(moment: Moment, *columns: Shape) -> tuple[Shape, ...]:
    """Find the shape of one row of each term, by computing the terms of a single row of ones.

    ``columns`` holds the shape of one row of each argument. This is the method of the same name,
    made a function so that it can be cached by shape.
    """
    row = [np.ones((1, *shape)) for shape in columns]
    with np.errstate(all="ignore"):
        terms = moment.terms(moment._frame_of_part(*row), *row)
        return tuple(term.shape[1:] for term in terms)


def _sums(terms: tuple[Array, ...], weights: Array) -> tuple[tuple[Array, ...], Array]:
    """Return the weighted sum of each term over its rows, and the total weight.

    They are all that the statistic depends on. ``long_product`` is a matrix product that stays
    accurate in float32 over any number of rows.
    """
    weights = weights.astype(terms[0].dtype)
    product = long_product if namespace(terms, weights) is jnp else np.matmul
    sums = []
    for term in terms:
        table = term.reshape(len(term), -1)
        sums.append(product(weights, table).reshape(term.shape[1:]))
    return tuple(sums), weights.sum()
