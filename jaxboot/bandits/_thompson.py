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
        terms = jnp.stack([jnp.ones_like(r), r, r * (1 - r)], axis=1)
        return jax.ops.segment_sum(terms, arms, self.num_arms)

    def _posterior(self, totals: Array) -> tuple[Array, ...]:
        """The shapes of three gamma draws; the last is 0 where the first two add up to it."""
        count, total, inner = (totals[:, i] for i in range(3))
        rest = count - total
        # Only these differences need float64. The last is count**2 times the variance.
        wide = count, total, rest, inner, total * rest - inner * count
        count, total, rest, inner, spread = (jnp.maximum(x, 0).astype(jnp.float32) for x in wide)
        clicks = (inner == 0) | (total * rest < 1e-30)
        ratio = jnp.clip(total * rest / spread, 1, 1e12)
        # A beta whose shapes add up to `strength` has the variance of the bootstrapped mean.
        strength = count * ratio + (ratio - 1)
        sharpening = jnp.where(clicks, 1, strength / count)
        shapes = total * sharpening, rest * sharpening, jnp.where(clicks, 0, count)
        return tuple(shape[:, None] for shape in shapes)

    def _draw(self, posterior: Any, stream: Array, draws: Array, contexts: Array | None) -> Array:
        arms = lax.iota(jnp.uint32, len(posterior[0]))[:, None]
        high, low, weight = (
            gamma_factors(Address(stream, draws, 3 * arms + i), posterior[i]) for i in range(3)
        )
        up, down, both = (draw * jnp.exp(boost) for draw, boost in (high, low, weight))
        clicks = posterior[2] == 0
        up = jnp.where(clicks, up, both * first_share(*high, *low))
        both = jnp.where(clicks, up + down, both)
        at_low, at_high = map(
            to_exponential, Address(stream, draws, arms).words(Purpose.WEIGHT)[:2]
        )
        return (up + at_high) / (both + at_low + at_high)
