"""Summaries of periodic parameters, whose draws lie on a circle.

A plain mean or quantile is wrong for draws that straddle a bound, so a result's means, intervals
and modes go through ``Circles``. ``samples`` is a pytree with leading axes (chain, draw). The
``Space`` holds the bounds as flat rows, and its ``is_angle`` marks the periodic numbers. ``TURN``
is 2 pi.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.tree import Layout
from jaxboot._core.types import AnyArray, PyTree, namespace
from jaxboot.mcmc.target.space import TURN, Space, wrap_angles


class Circles(NamedTuple):
    """The lower bound and the period of each number, as pytrees shaped like one draw.

    A number that is not periodic has the period 0. If none is periodic, both fields are None.
    """

    low: PyTree
    period: PyTree

    @classmethod
    def of(cls, space: Space, samples: PyTree) -> "Circles":
        """Read the circles from the bounds of the space, in the structure of ``samples``."""
        if not space.periodic:
            return cls(None, None)

        def shaped_as_a_draw(row: AnyArray) -> PyTree:
            tree = space.layout.unflatten(namespace(space).where(space.is_angle, row, 0))
            if not isinstance(samples, dict):
                return tree
            # A model's draws hold its deterministic sites too, and a site such as a simplex has
            # more numbers than coordinates. Neither is periodic.
            return {
                name: tree[name] if has_its_shape(tree, name) else np.zeros(()) for name in samples
            }

        def has_its_shape(tree: dict[str, PyTree], name: str) -> bool:
            return name in tree and Layout.of(tree[name]) == Layout.of(samples[name], 2)

        return cls(shaped_as_a_draw(space.low), shaped_as_a_draw(space.high - space.low))

    def means(self, samples: PyTree, mean: Callable[[AnyArray], AnyArray]) -> PyTree:
        """Apply ``mean`` to each array. On a circle, give the direction of the mean unit vector.

        ``mean`` is the caller's own average, over all the draws or over those of each mode.
        """

        def one(draws: AnyArray, low: AnyArray, period: AnyArray) -> AnyArray:
            xp = namespace(draws, period)
            angles = _as_angles(draws - low, period)
            turns = xp.arctan2(mean(xp.sin(angles)), mean(xp.cos(angles))) / TURN % 1
            return xp.where(period > 0, low + period * turns, mean(draws))

        if self.low is None:
            return jax.tree.map(mean, samples)
        return jax.tree.map(one, samples, self.low, self.period)

    def near_the_means(self, samples: PyTree, values: PyTree) -> PyTree:
        """Move periodic ``values`` by whole periods, to within half a period of the samples' mean.

        A cloud of draws that straddles a bound then lies in one piece, and runs on past that bound.
        """
        if self.low is None:
            return values

        def one(draws: AnyArray, centre: AnyArray, period: AnyArray) -> AnyArray:
            if draws.dtype.kind != "f":
                return draws
            # This is the offset from the centre the short way round, as a share of the period.
            turns = wrap_angles(_as_angles(draws - centre, period), np.True_) / TURN
            return namespace(draws, period).where(period > 0, centre + period * turns, draws)

        centres = self.means(samples, lambda draws: draws.mean((0, 1)))
        return jax.tree.map(one, values, centres, self.period)


def _as_angles(offsets: AnyArray, period: AnyArray) -> AnyArray:
    """Convert offsets to radians. Where the period is 0, the result is finite but unused."""
    return TURN * offsets / namespace(period).where(period > 0, period, 1)
