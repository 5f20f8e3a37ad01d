"""The chain rule: how influence on a statistic becomes influence on a function of it.

Each kind of slopes maps a table, with a row for each unit and a column for each input, to one with
a column for each output. An undefined input spoils only the outputs that use it.
"""

from functools import partial

import jax
import numpy as np

from jaxboot._core.execution.programs import Kernel
from jaxboot._core.functions.bound import Function
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, Numbers, is_traced, namespace


class Slopes(Tree):
    def __call__(self, values: AnyArray) -> AnyArray:
        raise NotImplementedError

    def largest_move(self, moves: AnyArray) -> Numbers:
        """Tell how far each output can go if one input makes its move, or 0 if that is unknown."""
        return 0.0

    def least(self, counts: AnyArray) -> Numbers:
        """Give each output the least count of the inputs that it may rest on."""
        return counts.min()


class Matrix(Slopes):
    """A whole Jacobian, with a row for each output."""

    matrix: AnyArray

    def __call__(self, values: AnyArray) -> AnyArray:
        xp = namespace(values, self)
        finite, slopes = xp.isfinite(values), xp.asarray(self.matrix, values.dtype)
        spoilt = (~finite).astype(values.dtype) @ abs(slopes).T > 0
        return xp.where(spoilt, np.nan, xp.where(finite, values, 0) @ slopes.T)

    def largest_move(self, moves: AnyArray) -> Numbers:
        return (namespace(self).abs(self.matrix) * moves).max(1)

    def least(self, counts: AnyArray) -> Numbers:
        return namespace(self, counts).where(self.matrix != 0, counts, np.inf).min(1)


class Picks(Slopes):
    """Each output rests on a few inputs. Both arrays have a row for each of those few."""

    sources: AnyArray
    weights: AnyArray

    @classmethod
    def scaling(cls, factors: AnyArray) -> "Picks":
        return cls(np.arange(len(factors), dtype=np.int32)[None], factors[None])

    def __call__(self, values: AnyArray) -> AnyArray:
        values = namespace(values, self).asarray(values)
        pairs = zip(self.sources, self.weights.astype(values.dtype), strict=True)
        return sum(values[:, source] * weight[None] for source, weight in pairs)  # type: ignore[return-value]

    def largest_move(self, moves: AnyArray) -> Numbers:
        if np.ndim(moves):
            moves = namespace(moves, self).asarray(moves)[self.sources]
        return (namespace(self).abs(self.weights) * moves).max(0)

    def least(self, counts: AnyArray) -> Numbers:
        xp = namespace(self, counts)
        return xp.asarray(counts)[self.sources].min(0) if np.ndim(counts) else counts


class Tangents(Slopes):
    """The derivative of a compiled function at a point, whose Jacobian would be too large."""

    function: Function
    point: AnyArray

    def __call__(self, values: AnyArray) -> AnyArray:
        if is_traced(values, self):
            return _pushed_forward(self.function, self.point, values)
        with jax.enable_x64(True):
            return np.asarray(_push_forward(self.function, self.point, values))


def _pushed_forward(function: Function, point: AnyArray, values: AnyArray) -> AnyArray:
    point = jax.numpy.asarray(point, values.dtype)
    return jax.vmap(partial(_tangent, function, point))(values)


def _tangent(function: Function, point: AnyArray, row: AnyArray) -> AnyArray:
    return jax.jvp(function, (point,), (row,))[1]


_push_forward = Kernel(_pushed_forward)
