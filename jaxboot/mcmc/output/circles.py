"""Summaries of periodic parameters, whose draws lie on a circle."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.types import AnyArray, PyTree, namespace
from jaxboot.mcmc.target.space import TURN, Space, wrapped


class Circles(NamedTuple):
    """The lower bound and the period of each number, shaped as a draw. Others have period 0."""

    low: PyTree
    period: PyTree

    @classmethod
    def of(cls, space: Space, samples: PyTree) -> "Circles":
        if not space.periodic:
            return cls(None, None)
        xp = namespace(space)
        rows = (xp.where(space.is_angle, x, 0) for x in (space.low, space.high - space.low))
        trees = [*map(space.layout.unflatten, rows)]
        if isinstance(samples, dict):  # a model's draws hold its deterministic sites too
            trees = [{name: tree.get(name, np.zeros(())) for name in samples} for tree in trees]
        return cls(*trees)

    def means(self, samples: PyTree, mean: Callable[[AnyArray], AnyArray]) -> PyTree:
        """Apply ``mean`` to each array. On a circle, give the direction of the mean unit vector."""

        def one(draws: AnyArray, low: AnyArray, period: AnyArray) -> AnyArray:
            xp, angles = namespace(draws, period), _as_angles(draws - low, period)
            turns = xp.arctan2(mean(xp.sin(angles)), mean(xp.cos(angles))) / TURN % 1
            return xp.where(period > 0, low + period * turns, mean(draws))

        return (
            jax.tree.map(mean, samples) if self.low is None else jax.tree.map(one, samples, *self)
        )

    def near_the_means(self, samples: PyTree, values: PyTree) -> PyTree:
        """Cut each circle opposite the samples' mean, so that these values run on past a bound."""
        if self.low is None:
            return values

        def one(draws: AnyArray, centre: AnyArray, period: AnyArray) -> AnyArray:
            if draws.dtype.kind != "f":
                return draws
            turns = wrapped(_as_angles(draws - centre, period), np.True_) / TURN
            return namespace(draws, period).where(period > 0, centre + period * turns, draws)

        centres = self.means(samples, lambda draws: draws.mean((0, 1)))
        return jax.tree.map(one, values, centres, self.period)


def _as_angles(offsets: AnyArray, period: AnyArray) -> AnyArray:
    return TURN * offsets / namespace(period).where(period > 0, period, 1)
