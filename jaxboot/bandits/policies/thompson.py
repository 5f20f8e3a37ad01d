"""The default policy: three sums an arm, and a prior that is learnt from the other arms."""

from dataclasses import field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import with_shortcut
from jaxboot._core.types import AnyArray, Data, Numbers
from jaxboot.bandits.policies import prior as _prior
from jaxboot.bandits.policies.model import LARGEST_VALUE
from jaxboot.bandits.policies.policy import Policy
from jaxboot.bandits.policies.prior import Prior, Sums
from jaxboot.bandits.serving.requests import read_bounds
from jaxboot.random import (
    Address,
    Noise,
    Purpose,
    first_share,
    gamma_at,
    log_boost,
    to_exponential,
    unboosted_gamma,
)

_SIDES = np.arange(2, dtype=np.uint32).reshape(2, 1, 1)


class _Posterior(NamedTuple):
    shapes: Array  # of each arm's beta
    # Under the flat prior, the beta of the rewards alone and their count; for clicks, shapes and 0.
    flat: tuple[Array, Array] | None = None


class Thompson(Policy):
    """Thompson sampling (1933) on the mean of clicks, revenue or any other reward.

    An arm's value is drawn from a beta that matches, in mean and variance, the Bayesian bootstrap
    of its rewards and the prior's pseudo-observations. For clicks that is the exact posterior.

    Args:
        num_arms: A count, or the arms' names.
        bounds: The least and greatest possible reward. The greatest may be infinite.
        prior: By default it is learnt from all arms. ``"flat"`` is one pseudo-observation at each
            bound, and ``(mean, strength)`` is ``strength`` of them, for all arms or for each.

    >>> policy = jb.bandits.Thompson(["plain", "bold"], bounds=(0, np.inf))
    >>> state = policy.update(policy.init(), ["plain", "bold"] * 200, [4.0, 20.0] * 200)
    >>> policy.choose(0, state).name
    'bold'
    """

    bounds: tuple[float, float] = (0.0, 1.0)
    prior: Data = field(default="learnt", kw_only=True)
    _is_open: bool = field(default=False, init=False, repr=False)  # whether it has no upper bound

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("bounds", read_bounds(self.bounds, open_above=True))
        self._set("_is_open", self.bounds[1] == np.inf)
        self._set("prior", _prior.read_prior(self.prior, self.bounds, self.num_arms, self._names))
        if self._is_flat and self._is_open:
            raise ValueError('prior="flat" spreads over the bounds, so they must be finite.')

    @property
    def _is_flat(self) -> bool:
        return isinstance(self.prior, str) and self.prior == "flat"

    @property
    def _top(self) -> float:
        """In the units of the sums."""
        return LARGEST_VALUE if self._is_open else 1.0

    def settings(self) -> dict[str, object]:
        return {"bounds": self.bounds}

    def _stand_ins(self) -> dict[str, object]:
        return super()._stand_ins() | {"bounds": (0.0, self._top)}

    def draw_cost(self) -> int:
        return 3

    def reward_bounds(self) -> tuple[float, float]:
        low, high = self.bounds
        return low, low + self._top if self._is_open else high

    def origin_and_scale(self) -> tuple[float, float]:
        low, high = self.bounds
        return low, 1.0 if self._is_open else high - low

    def increments(self, rewards: AnyArray) -> list[tuple[Numbers, Numbers]]:
        origin, scale = self.origin_and_scale()
        r = (rewards - origin) / scale
        return [(0, 1.0), (1, r), (2, r * r)]

    def _knows_scale(self, totals: np.ndarray) -> bool:
        return not self._is_open or not isinstance(self.prior, str) or bool(totals[:, 1].any())

    def _from_format_1(self, totals: np.ndarray) -> np.ndarray:
        """Its last sum was of r (1 - r), which loses small rewards' squares to rounding."""
        count, total, inner = totals.T
        return np.column_stack([count, total, total - inner])

    def least_exploration(self, totals: Array) -> Array:
        least = super().least_exploration(totals)
        return (
            least
            if self._is_flat
            else jnp.maximum(least, _prior.safeguard(_sums(totals), self._top))
        )

    def posterior(self, totals: Array) -> _Posterior:
        sums, top = _sums(totals), self._top
        if self._is_flat:
            flat = Prior(*map(jnp.float64, (0.5, 0.25, 2)))
            return _Posterior(_prior.beta_shapes(sums, flat, top), _of_rewards_alone(sums))
        prior = _prior.learnt(sums, top)
        if not isinstance(self.prior, str):
            mean, strength = _prior.given(self.prior, *self.origin_and_scale(), len(totals))
            # They are as near to the bounds as the rewards have been, so clicks stay clicks.
            variance = prior.variance * (mean * (top - mean)) / (prior.mean * (top - prior.mean))
            variance = jnp.where(_prior.has_varied(sums)[None] | (top == 1), variance, mean**2)
            prior = Prior(mean, variance, strength)
        return _Posterior(_prior.beta_shapes(sums, prior, top))

    def draw(self, noise: Noise, posterior: _Posterior, contexts: AnyArray) -> Array:
        own = noise.address((posterior.shapes.shape[1], len(noise)))
        own = own._replace(column=3 * own.column)
        sides = own._replace(column=own.column[None] + 1 + _SIDES)
        if posterior.flat is not None:
            return _flat_draw(own, sides, *posterior.flat)
        up, down = unboosted_gamma(sides, posterior.shapes)
        boosts = log_boost(sides, posterior.shapes)
        return self._top * first_share(up, boosts[0], down, boosts[1])

    def chance_above(self, posterior: _Posterior, values: Array) -> Array | None:
        """By Barndorff-Nielsen's saddlepoint approximation, which holds far into the tail."""
        if type(self).draw is not Thompson.draw:
            return None
        (a, b), share = posterior.shapes, values / self._top
        gap = (a + b) * share - a
        root = jnp.sign(gap) * jnp.sqrt(2 * (a * _deviance(gap / a) + b * _deviance(-gap / b)))
        skew = jnp.log(gap * jnp.sqrt(1 / a + 1 / b) / root) / root
        z = root + jnp.where(abs(root) > 0.1, skew, (b - a) / (a + b) * jnp.sqrt(1 / a + 1 / b) / 3)
        chance = jnp.nan_to_num(lax.erfc(z * 0.5**0.5) / 2)
        return jnp.where(share <= 0, 1, jnp.where(share >= 1, 0, chance))


def _sums(totals: Array) -> Sums:
    return Sums(*(jnp.maximum(totals[:, i], 0) for i in range(3)))


def _deviance(y: Array) -> Array:
    """``y - log(1 + y)``, without cancellation near 0."""
    series = y * y * (1 / 2 - y * (1 / 3 - y * (1 / 4 - y / 5)))
    return jnp.where(abs(y) < 0.05, series, y - jnp.log(1 + y))


def _of_rewards_alone(sums: Sums) -> tuple[Array, Array]:
    count, total, squares = sums
    # Only these differences need float64. The last is count**2 times the variance.
    wide = count, total, count - total, total - squares, squares * count - total * total
    count, total, rest, inner, spread = (jnp.maximum(x, 0).astype(jnp.float32) for x in wide)
    clicks = (inner == 0) | (total * rest < 1e-30)
    ratio = jnp.clip(total * rest / spread, 1, 1e12)
    # A beta whose shapes add up to `strength` has the variance of the bootstrapped mean.
    strength = count * ratio + (ratio - 1)
    sides = jnp.where(_SIDES == 0, total[None], rest[None])
    shapes = jnp.where(clicks[None], sides + 1, sides * (strength / count)[None])
    return shapes, jnp.where(clicks, 0, count)


def _flat_draw(own: Address, sides: Address, shapes: Array, count: Array) -> Array:
    """The two pseudo-observations keep their own weights, and so their long tails."""
    up, down = unboosted_gamma(sides, shapes)

    def of_clicks() -> Array:
        return up / (up + down)

    def of_any_rewards() -> Array:
        boosts = log_boost(sides, shapes)
        mean, weight = first_share(up, boosts[0], down, boosts[1]), gamma_at(own, count)
        at_low, at_high = map(to_exponential, own.words(Purpose.WEIGHT)[:2])
        value = (weight * mean + at_high) / (weight + at_low + at_high)
        return jnp.where(count == 0, of_clicks(), value)

    return with_shortcut((count != 0).any(), of_any_rewards, of_clicks)
