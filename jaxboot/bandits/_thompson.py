"""The default policy: three sums an arm, and a draw that cannot lock on to the wrong one."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboot.bandits._policy import Policy
from jaxboot.bandits._requests import read_bounds
from jaxboot.random._gamma import first_share, gamma_factors
from jaxboot.random._threefry import Address, Purpose
from jaxboot.random._words import to_exponential


@dataclass(frozen=True)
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

    def _settings(self) -> dict[str, Any]:
        return {"bounds": self.bounds}

    def _num_sums(self) -> int:
        return 3

    def _draw_cost(self) -> int:
        return 3

    def _reward_bounds(self) -> tuple[float, float]:
        return self.bounds

    def _origin_and_scale(self) -> tuple[float, float]:
        return self.bounds[0], self.bounds[1] - self.bounds[0]

    def _sums(self, arms: Array, rewards: Array, contexts: Array | None) -> Array:
        origin, scale = self._origin_and_scale()
        r = (rewards - origin) / scale
        # The last is 0 for clicks, so they are told from other rewards exactly.
        terms = jnp.ones_like(r), r, r * (1 - r)
        return jnp.stack([jax.ops.segment_sum(term, arms, self.num_arms) for term in terms], axis=1)

    def _posterior(self, totals: Array) -> Array:
        """The shapes of three gamma draws; the last is 0 where the first two add up to it."""
        count, total, inner = totals.T
        size = jnp.where(count > 1e-20, count, 1)
        mean = jnp.clip(total / size, 0, 1)
        widest = mean * (1 - mean)
        variance = jnp.maximum(widest - inner / size, 1e-12 * widest)
        clicks = (inner <= 0) | (widest == 0)
        strength = jnp.where(clicks, size, jnp.maximum(widest * (size + 1) / variance - 1, size))
        shapes = jnp.stack([mean * strength, (1 - mean) * strength, jnp.where(clicks, 0, size)])
        return jnp.where(count[None] > 1e-20, shapes, 0).astype(jnp.float32)

    def _draw(self, posterior: Array, stream: Array, draws: Array, contexts: Array | None) -> Array:
        arms = lax.iota(jnp.uint32, self.num_arms)[:, None]
        shapes = posterior[..., None]
        high, low, weight = (
            gamma_factors(Address(stream, draws, 3 * arms + i), shapes[i]) for i in range(3)
        )
        up, down, both = (draw * jnp.exp(boost) for draw, boost in (high, low, weight))
        clicks = shapes[2] == 0
        up = jnp.where(clicks, up, both * first_share(*high, *low))
        both = jnp.where(clicks, up + down, both)
        at_low, at_high = map(
            to_exponential, Address(stream, draws, arms).words(Purpose.WEIGHT)[:2]
        )
        return (up + at_high) / (both + at_low + at_high)
