"""The default policy: three sums an arm, and a prior that is learnt from the other arms."""

from dataclasses import field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import current_hardware, with_shortcut
from jaxboot._core.types import AnyArray, Data, Flag, Numbers, namespace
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
    origin: Array | None = None  # of the beta, if the rewards may be negative


class Thompson(Policy):
    """Thompson sampling (1933) on the mean of clicks, revenue or any other reward.

    An arm's value is drawn from a beta that matches, in mean and variance, the Bayesian bootstrap
    of its rewards and the prior's pseudo-observations. For clicks that is the exact posterior.

    Args:
        num_arms: A count, or the arms' names.
        bounds: The least and greatest possible reward. Either may be infinite.
        prior: By default it is learnt from all arms. ``"flat"`` is one pseudo-observation at each
            bound, and ``(mean, strength)`` is ``strength`` of them, for all arms or for each.

    >>> policy = jb.bandits.Thompson(["plain", "bold"], bounds=(0, np.inf))
    >>> state = policy.update(policy.init(), ["plain", "bold"] * 200, [4.0, 20.0] * 200)
    >>> policy.choose(0, state).name
    'bold'
    """

    bounds: tuple[float, float] = (0.0, 1.0)
    prior: Data = field(default="learnt", kw_only=True)
    _is_open: bool = field(default=False, init=False, repr=False)  # whether a bound is infinite
    # Whether rewards may be negative too. Their sums are then taken from 0, and not from the bound.
    _is_signed: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("bounds", read_bounds(self.bounds, may_be_open=True))
        self._set("_is_open", bool(np.isinf(self.bounds).any()))
        self._set("_is_signed", self._is_open and self.bounds[0] < 0)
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
        if self._is_signed:
            return tuple(namespace(low).clip(end, -self._top, self._top) for end in self.bounds)  # type: ignore[return-value]
        return low, low + self._top if self._is_open else high

    def origin_and_scale(self) -> tuple[float, float]:
        low, high = self.bounds
        return 0.0 if self._is_signed else low, 1.0 if self._is_open else high - low

    def increments(self, rewards: AnyArray) -> list[tuple[Numbers, Numbers]]:
        origin, scale = self.origin_and_scale()
        r = (rewards - origin) / scale
        return [(0, 1.0), (1, r), (2, r * r)]

    def _knows_scale(self, totals: AnyArray) -> Flag:
        return not self._is_open or not isinstance(self.prior, str) or totals[:, 2].any()

    def _scale_for_periods(self) -> tuple[float, bool] | None:
        is_own = type(self).increments is Thompson.increments
        return (self._top, self._is_signed) if is_own else None

    def _from_format(self, version: int, totals: np.ndarray) -> np.ndarray:
        sums = Sums(*totals.T)
        if version == 1:  # its last sum was of r (1 - r), which loses small rewards' squares
            sums = sums._replace(squares=sums.total - sums.squares)
        if self._is_signed:  # up to format 3, all sums were taken from the lower bound
            sums = sums.measured_from(-self.bounds[0])
        return np.column_stack(sums)

    def _sums(self, totals: Array) -> tuple[Sums, Array | None]:
        """Return sums of rewards that are not negative, and their origin if it is not the bound."""
        xp = current_hardware().xp
        pulls, total, squares = (totals[:, i] for i in range(3))
        total = total if self._is_signed else xp.maximum(total, 0)
        # A click in a place that is seldom seen may come before a whole view has been counted.
        pulls = xp.maximum(pulls, xp.where(squares > 0, total * total / squares, 0))
        squares = xp.maximum(squares, 0)  # a reward that was replaced leaves its rounding behind
        sums = Sums(pulls, total, squares)
        if not self._is_signed:
            return sums, None
        lowest_mean = np.inf if isinstance(self.prior, str) else xp.asarray(self.prior)[0].min()
        origin = _prior.origin_below(sums, lowest_mean, self.bounds[0])
        return sums.measured_from(origin), origin

    def least_exploration(self, totals: Array) -> Array:
        xp = current_hardware().xp
        least = super().least_exploration(totals)
        if self._is_flat:
            return least
        sums, _ = self._sums(totals)
        unseen = _prior.top_of_dense_rewards(sums, self._top) if self._is_signed else None
        return xp.maximum(least, _prior.safeguard(sums, self._top, unseen))

    def posterior(self, totals: Array) -> _Posterior:
        (sums, origin), top = self._sums(totals), self._top
        if self._is_flat:
            flat = Prior(*map(current_hardware().xp.float64, (0.5, 0.25, 2)))
            return _Posterior(_prior.beta_shapes(sums, flat, top), _of_rewards_alone(sums))
        prior = self._prior_for(sums, origin)
        if isinstance(self.prior, str):
            sums = _prior.with_first_sales(sums, top)
        return _Posterior(_prior.beta_shapes(sums, prior, top), None, origin)

    def _prior_for(self, sums: Sums, origin: Array | None) -> Prior:
        xp = current_hardware().xp
        prior, top = _prior.learnt(sums, self._top), self._top
        if isinstance(self.prior, str):
            return prior
        mean, strength = _prior.given(self.prior, *self.origin_and_scale(), len(sums.pulls))
        mean = mean if origin is None else mean - origin
        # They are as near to the bounds as the rewards have been, so clicks stay clicks.
        variance = prior.variance * (mean * (top - mean)) / (prior.mean * (top - prior.mean))
        variance = xp.where(_prior.has_varied(sums)[None] | (top == 1), variance, mean**2)
        return Prior(mean, variance, strength)

    def _hopeful_posterior(self, totals: Array) -> _Posterior | None:
        """Each arm has one more reward of the largest kind, and may be unlike the rest."""
        if self._is_flat or type(self).posterior is not Thompson.posterior:
            return None
        (sums, origin), top = self._sums(totals), self._top
        prior, weight = self._prior_for(sums, origin), jnp.ones(())
        if isinstance(self.prior, str):
            prior = prior._replace(strength=jnp.ones_like(prior.strength))
        else:  # the user's own prior says all there is to say of clicks
            weight = 1.0 * _prior.are_not_clicks(sums, top)
        sums = sums.with_reward(_prior.unseen_reward(sums, top) if self._is_open else top, weight)
        return _Posterior(_prior.beta_shapes(sums, prior, top), None, origin)

    def draw(self, noise: Noise, posterior: _Posterior, contexts: AnyArray) -> Array:
        own = noise.address((posterior.shapes.shape[1], len(noise)))
        own = own._replace(column=3 * own.column)
        sides = own._replace(column=own.column[None] + 1 + _SIDES)
        if posterior.flat is not None:
            return _flat_draw(own, sides, *posterior.flat)
        up, down = unboosted_gamma(sides, posterior.shapes)
        boosts = log_boost(sides, posterior.shapes)
        values = self._top * first_share(up, boosts[0], down, boosts[1])
        return values if posterior.origin is None else posterior.origin + values

    def chance_above(self, posterior: _Posterior, values: Array) -> Array | None:
        """By Barndorff-Nielsen's saddlepoint approximation, which holds far into the tail."""
        if type(self).draw is not Thompson.draw:
            return None
        values = values if posterior.origin is None else values - posterior.origin
        (a, b), share = posterior.shapes, values / self._top
        gap = (a + b) * share - a
        root = jnp.sign(gap) * jnp.sqrt(2 * (a * _deviance(gap / a) + b * _deviance(-gap / b)))
        skew = jnp.log(gap * jnp.sqrt(1 / a + 1 / b) / root) / root
        z = root + jnp.where(abs(root) > 0.1, skew, (b - a) / (a + b) * jnp.sqrt(1 / a + 1 / b) / 3)
        chance = jnp.nan_to_num(lax.erfc(z * 0.5**0.5) / 2)
        return jnp.where(share <= 0, 1, jnp.where(share >= 1, 0, chance))


def _deviance(y: Array) -> Array:
    """``y - log(1 + y)``, without cancellation near 0."""
    series = y * y * (1 / 2 - y * (1 / 3 - y * (1 / 4 - y / 5)))
    return jnp.where(abs(y) < 0.05, series, y - jnp.log(1 + y))


def _of_rewards_alone(sums: Sums) -> tuple[Array, Array]:
    xp = current_hardware().xp
    count, total, squares = sums
    # Only these differences need float64. The last is count**2 times the variance.
    wide = count, total, count - total, total - squares, squares * count - total * total
    count, total, rest, inner, spread = (xp.maximum(x, 0).astype(np.float32) for x in wide)
    clicks = (inner == 0) | (total * rest < 1e-30)
    ratio = xp.clip(total * rest / spread, 1, 1e12)
    # A beta whose shapes add up to `strength` has the variance of the bootstrapped mean.
    strength = count * ratio + (ratio - 1)
    sides = xp.where(_SIDES == 0, total[None], rest[None])
    shapes = xp.where(clicks[None], sides + 1, sides * (strength / count)[None])
    return shapes, xp.where(clicks, 0, count)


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
