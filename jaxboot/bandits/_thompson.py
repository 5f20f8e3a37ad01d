"""The default policy: three sums an arm, and a draw that cannot lock on to the wrong one."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.hardware import current_hardware
from jaxboot._core.types import AnyArray, PyTree
from jaxboot.bandits._policy import Policy
from jaxboot.bandits._requests import read_bounds
from jaxboot.bandits._totals import Increments
from jaxboot.random import (
    Noise,
    Purpose,
    first_share,
    gamma_at,
    log_boost,
    to_exponential,
    unboosted_gamma,
)

_SIDES = np.arange(2, dtype=np.uint32).reshape(2, 1, 1)


class Thompson(Policy):
    """Thompson sampling on the mean of rewards within ``bounds``.

    An arm's value is the Bayesian bootstrap of its rewards and one pseudo-observation at each
    bound, with the rewards' part matched by a beta in mean and variance. On rewards that take
    only the two bounds, that is exactly Beta(1, 1) Thompson sampling.

    Args:
        bounds: The least and greatest possible reward. Tighter bounds explore less.

    >>> policy = jb.bandits.Thompson(2, bounds=(0, 50))
    >>> state = policy.update(policy.init(), [0, 1] * 200, [4.0, 20.0] * 200)
    >>> int(policy.choose(0, state).arm)
    1
    """

    bounds: tuple[float, float] = (0.0, 1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("bounds", read_bounds(self.bounds))

    def settings(self) -> dict[str, object]:
        return {"bounds": self.bounds}

    def draw_cost(self) -> int:
        return 3

    def reward_bounds(self) -> tuple[float, float]:
        return self.bounds

    def origin_and_scale(self) -> tuple[float, float]:
        return self.bounds[0], self.bounds[1] - self.bounds[0]

    def increments(self, rewards: AnyArray) -> Increments:
        origin, scale = self.origin_and_scale()
        r = (rewards - origin) / scale
        # The last is 0 for clicks, so they are told from other rewards exactly.
        return [(0, 1.0), (1, r), (2, r * (1 - r))]

    def posterior(self, totals: Array) -> tuple[Array, Array]:
        """The two shapes of a beta, and the count that weighs it against the pseudo-observations.

        For clicks the shapes include those, and the count is 0.
        """
        count, total, inner = (totals[:, i] for i in range(3))
        rest = count - total
        # Only these differences need float64. The last is count**2 times the variance.
        wide = count, total, rest, inner, total * rest - inner * count
        count, total, rest, inner, spread = (jnp.maximum(x, 0).astype(jnp.float32) for x in wide)
        clicks = (inner == 0) | (total * rest < 1e-30)
        ratio = jnp.clip(total * rest / spread, 1, 1e12)
        # A beta whose shapes add up to `strength` has the variance of the bootstrapped mean.
        strength = count * ratio + (ratio - 1)
        sides = jnp.where(_SIDES == 0, total[None], rest[None])
        shapes = jnp.where(clicks[None], sides + 1, sides * (strength / count)[None])
        return shapes, jnp.where(clicks, 0, count)

    def draw(self, noise: Noise, posterior: PyTree, contexts: AnyArray) -> Array:
        shapes, count = posterior
        own = noise.address((len(count), len(noise)))
        own = own._replace(column=3 * own.column)
        sides = own._replace(column=own.column[None] + 1 + _SIDES)
        up, down = unboosted_gamma(sides, shapes)

        def of_clicks() -> Array:
            return up / (up + down)

        def of_any_rewards() -> Array:
            boosts = log_boost(sides, shapes)
            mean, weight = first_share(up, boosts[0], down, boosts[1]), gamma_at(own, count)
            at_low, at_high = map(to_exponential, own.words(Purpose.WEIGHT)[:2])
            value = (weight * mean + at_high) / (weight + at_low + at_high)
            return jnp.where(count == 0, of_clicks(), value)

        if current_hardware().waits_at_branches:
            return of_any_rewards()
        return lax.cond((count == 0).all(), of_clicks, of_any_rewards)
