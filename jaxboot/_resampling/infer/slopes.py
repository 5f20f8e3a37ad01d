"""The chain rule: how influence on a statistic becomes influence on a function of it.

``Slopes`` stand for the function's Jacobian, whose inputs are the numbers of the flattened
statistic. An influence value says how much one resampled unit, a row or a cluster, moves an input.
Each kind maps a table of them, with axes (unit, input), to one with axes (unit, output). An
undefined input spoils only the outputs that use it.

``Result.map`` makes such functions, and so does a contrast between two numbers of one statistic.
Their intervals need influence values of their own. The default interval also needs to know how far
one unit could move each output, and how many units lie behind it. ``largest_move`` and ``least``
carry those facts over from the inputs. A subclass overrides their defaults if it knows its slopes.
"""

import jax
import numpy as np

from jaxboot._core.execution.programs import Kernel
from jaxboot._core.functions.bound import Function
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, Numbers, is_traced, namespace


class Slopes(Tree):
    """A Jacobian, in whichever form is cheapest to apply."""

    def __call__(self, values: AnyArray) -> AnyArray:
        """Multiply each row of ``values`` by the Jacobian, from (unit, input) to (unit, output)."""
        raise NotImplementedError

    def largest_move(self, moves: AnyArray) -> Numbers:
        """Tell how far each output can go if any one input changes by its entry of ``moves``.

        The answer is 0 where that is unknown.
        """
        return 0.0

    def least(self, counts: AnyArray) -> Numbers:
        """Give each output the least of the ``counts`` of the inputs that it may rest on.

        The counts are of units or of degrees of freedom, and an output is as poorly known as its
        sparsest input. By default every output is taken to rest on all the inputs.
        """
        return counts.min()


class Matrix(Slopes):
    """A whole Jacobian, with a row for each output."""

    matrix: AnyArray

    def __call__(self, values: AnyArray) -> AnyArray:
        """Apply the Jacobian, with NaN in each output that uses a value that is not finite."""
        xp = namespace(values, self)
        finite = xp.isfinite(values)
        slopes = xp.asarray(self.matrix, values.dtype)
        # In a plain product, NaN times a slope of 0 would spoil every output.
        spoilt = (~finite).astype(values.dtype) @ abs(slopes).T > 0
        return xp.where(spoilt, np.nan, xp.where(finite, values, 0) @ slopes.T)

    def largest_move(self, moves: AnyArray) -> Numbers:
        """Return for each output the greatest of its absolute slopes times their inputs' moves."""
        return (namespace(self).abs(self.matrix) * moves).max(1)

    def least(self, counts: AnyArray) -> Numbers:
        """Return each output's least count among the inputs in which its slope is not 0."""
        return namespace(self, counts).where(self.matrix != 0, counts, np.inf).min(1)


class Picks(Slopes):
    """A sparse Jacobian, in which each output is a weighted sum of a few inputs.

    Both arrays have axes (term, output). Output ``j`` is the sum over ``k`` of ``weights[k, j]``
    times the input numbered ``sources[k, j]``.
    """

    sources: AnyArray
    weights: AnyArray

    @classmethod
    def scaling(cls, factors: AnyArray) -> "Picks":
        """Return the diagonal Jacobian that multiplies each input by its own factor.

        A comparison of two samples gives an effect: the difference, ratio or lift of their
        statistics. Each sample gets one such step, whose ``factors`` are the effect's partial
        derivatives in that sample's statistic. For a / b, those are 1 / b and -a / b**2.
        """
        return cls(np.arange(len(factors), dtype=np.int32)[None], factors[None])

    def __call__(self, values: AnyArray) -> AnyArray:
        """Apply the Jacobian, by adding up each output's weighted columns of ``values``."""
        values = namespace(values, self).asarray(values)
        pairs = zip(self.sources, self.weights.astype(values.dtype), strict=True)
        return sum(values[:, source] * weight[None] for source, weight in pairs)  # type: ignore[return-value]

    def largest_move(self, moves: AnyArray) -> Numbers:
        """Return each output's greatest weighted move among its sources. All may share one move."""
        if np.ndim(moves):
            moves = namespace(moves, self).asarray(moves)[self.sources]
        return (namespace(self).abs(self.weights) * moves).max(0)

    def least(self, counts: AnyArray) -> Numbers:
        """Return each output's least count among its sources, or the one count that all share."""
        xp = namespace(self, counts)
        return xp.asarray(counts)[self.sources].min(0) if np.ndim(counts) else counts


class Tangents(Slopes):
    """The derivative of a compiled function at a point, whose Jacobian would be too large."""

    function: Function
    point: AnyArray

    def __call__(self, values: AnyArray) -> AnyArray:
        """Apply the Jacobian by forward differentiation: in the trace, or compiled in float64."""
        if is_traced(values, self):
            return _pushed_forward(self.function, self.point, values)
        with jax.enable_x64(True):
            return np.asarray(_push_forward(self.function, self.point, values))


def _pushed_forward(function: Function, point: AnyArray, values: AnyArray) -> AnyArray:
    """Return the function's derivative at ``point`` in the direction of each row of ``values``.

    That is the Jacobian's product with each row, as (unit, output), and the Jacobian is never
    formed.
    """
    point = jax.numpy.asarray(point, values.dtype)

    def tangent(row: AnyArray) -> AnyArray:
        return jax.jvp(function, (point,), (row,))[1]

    return jax.vmap(tangent)(values)


# This is the same function, compiled.
_push_forward = Kernel(_pushed_forward)
