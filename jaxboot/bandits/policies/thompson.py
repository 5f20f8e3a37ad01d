"""The default policy: Thompson sampling from a beta that is fitted to each arm's mean reward.

An arm keeps three sums: the count, the total and the sum of squares of its rewards. With the
pseudo-observations of a prior (``prior.py``), they give the mean and the variance of a Bayesian
bootstrap of the arm's mean, and the beta matches those two.

Between finite bounds, rewards are rescaled to [0, 1]. With an infinite bound the policy is *open*:
rewards keep their units, and the beta reaches so far that it is in effect a gamma. An open policy
whose rewards may be negative is *signed*. *Clicks* are rewards that all lie at one bound or the
other. ``totals`` has axes (arm, sum, lane), where *lanes* are independent bandits run side by side.

``Sums`` holds the three sums as ``pulls``, ``total`` and ``squares``, each with axes (arm, lane). A
``Prior`` is ``strength`` pseudo-observations with a ``mean`` and a ``variance``. Most methods
override hooks of the base class, which calls them to learn and to decide.
"""

from dataclasses import field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import current_hardware, with_shortcut
from jaxboot._core.types import AnyArray, Data, Flag, Numbers, OptionalArray, namespace
from jaxboot.bandits.policies import prior as _prior
from jaxboot.bandits.policies.inputs import read_bounds
from jaxboot.bandits.policies.model import LARGEST_VALUE
from jaxboot.bandits.policies.policy import Policy
from jaxboot.bandits.policies.prior import Prior, Sums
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

# A beta draw is the first of two gamma draws over their sum. This numbers those two sides.
_SIDES = np.arange(2, dtype=np.uint32).reshape(2, 1, 1)
_NEAR_THE_MEAN = 0.1  # within this signed root, the saddlepoint's correction is near 0 / 0


class _Posterior(NamedTuple):
    """The beta that each arm's value is drawn from."""

    shapes: Array  # (2, arms, lanes)
    flat: tuple[Array, Array] | None = None  # under the flat prior, see _beta_of_rewards_alone
    origin: Array | None = None  # the beta's lower end, if the rewards may be negative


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
        """Whether the prior is one pseudo-observation at each bound, which has its own draw."""
        return isinstance(self.prior, str) and self.prior == "flat"

    @property
    def _top(self) -> float:
        """The largest reward, in the units of the sums.

        It is the upper end of the beta, so a huge one stands in for an infinite bound.
        """
        return LARGEST_VALUE if self._is_open else 1.0

    def settings(self) -> dict[str, object]:
        """Return the bounds, which a state must match, since its sums are measured by them."""
        return {"bounds": self.bounds}

    def _stand_ins(self) -> dict[str, object]:
        """Add a placeholder for the bounds, so that new bounds compile nothing.

        Compiled code is keyed on the placeholders, and gets the true numbers as arrays.
        """
        return super()._stand_ins() | {"bounds": (0.0, self._top)}

    def draw_cost(self) -> int:
        """Return about how many random numbers one value takes, by which batches are sized."""
        return 3

    def reward_bounds(self) -> tuple[float, float]:
        """Return the range outside which an update refuses a reward.

        An open policy's is cut to a huge finite one, so that sums of squares fit in float32.
        """
        low, high = self.bounds
        if self._is_signed:
            xp = namespace(low)
            return xp.clip(low, -self._top, self._top), xp.clip(high, -self._top, self._top)
        if self._is_open:
            return low, low + self._top
        return low, high

    def origin_and_scale(self) -> tuple[float, float]:
        """Return the two numbers by which ``origin + scale * value`` is a reward.

        The sums and the draws are in the units of such values, and a summary converts them back.
        """
        low, high = self.bounds
        origin = 0.0 if self._is_signed else low
        scale = 1.0 if self._is_open else high - low
        return origin, scale

    def increments(self, rewards: AnyArray) -> list[tuple[Numbers, Numbers]]:
        """Return what rewards add to their arm's count, total and squares, once rescaled.

        An update adds up these (index of a sum, amount) pairs, which is all the learning there is.
        """
        origin, scale = self.origin_and_scale()
        scaled = (rewards - origin) / scale
        return [(0, 1.0), (1, scaled), (2, scaled * scaled)]

    def _knows_scale(self, totals: AnyArray, shared: OptionalArray) -> Flag:
        """Tell whether finite bounds, a user's prior or a reward give the size of rewards.

        Until one does, a summary gives no means and the expected loss is infinite. Here ``totals``
        has no axis of lanes.
        """
        return not self._is_open or not isinstance(self.prior, str) or totals[:, 2].any()

    def _scale_for_periods(self) -> tuple[float, bool] | None:
        """Allow periods, unless a subclass keeps other sums than the three that they need.

        An update's ``period=`` compares arms within spans, such as days, whose base rates differ.
        That needs the largest reward and whether one may be negative. None refuses periods.
        """
        has_usual_sums = type(self).increments is Thompson.increments
        return (self._top, self._is_signed) if has_usual_sums else None

    def _from_format(self, version: int, totals: np.ndarray) -> np.ndarray:
        """Convert the (arms, sums) totals of a file in an earlier format.

        Loading calls this, so that a state that an earlier release saved keeps its meaning.
        """
        sums = Sums(*totals.T)
        if version == 1:  # its last sum was of r (1 - r), which loses small rewards' squares
            sums = sums._replace(squares=sums.total - sums.squares)
        if self._is_signed:  # up to format 3, all sums were taken from the lower bound
            sums = sums.measured_from(-self.bounds[0])
        return np.column_stack(sums)

    def _sums(self, totals: Array) -> tuple[Sums, Array | None]:
        """Return each arm's sums, of rewards that are measured so as not to be negative.

        The second value is the origin that signed rewards were moved to, and None for other
        rewards.

        The prior and the beta are fitted to these, and a beta has no mass below its origin.
        """
        xp = current_hardware().xp
        pulls, total, squares = (totals[:, i] for i in range(3))
        total = total if self._is_signed else xp.maximum(total, 0)
        # A click in a place that is seldom seen may come before a whole view has been counted. The
        # count is raised to the least that leaves the variance at 0 or more.
        pulls = xp.maximum(pulls, xp.where(squares > 0, total * total / squares, 0))
        squares = xp.maximum(squares, 0)  # a reward that was replaced leaves its rounding behind
        sums = Sums(pulls, total, squares)
        if not self._is_signed:
            return sums, None
        lowest_mean = np.inf if isinstance(self.prior, str) else xp.asarray(self.prior)[0].min()
        # This lies many sds below the worst arm's mean, but not below the bound.
        origin = _prior.origin_below(sums, lowest_mean, self.bounds[0])
        return sums.measured_from(origin), origin

    def least_exploration(self, totals: Array) -> Array:
        """Return the share of decisions to spread evenly, allowing for an unseen large reward.

        The flat prior needs no such allowance, since it gives each arm a reward at the upper bound.

        Under any other, ``safeguard`` gives the capped chance that one such reward would lift a
        trailing arm to the top. The base class's share keeps every arm's chance positive.
        """
        xp = current_hardware().xp
        least = super().least_exploration(totals)
        if self._is_flat:
            return least
        sums, _ = self._sums(totals)
        # Signed rewards have no useful top, so an unseen one is put a few sds above their mean.
        unseen = _prior.top_of_dense_rewards(sums, self._top) if self._is_signed else None
        return xp.maximum(least, _prior.safeguard(sums, self._top, unseen))

    def posterior(self, totals: Array) -> _Posterior:
        """Fit each arm's beta to its rewards and the prior's pseudo-observations.

        ``draw`` samples from this fit.
        """
        sums, origin = self._sums(totals)
        if self._is_flat:
            as_float64 = current_hardware().xp.float64
            # These are the moments of one pseudo-observation at 0 and one at 1.
            flat = Prior(mean=as_float64(0.5), variance=as_float64(0.25), strength=as_float64(2))
            shapes = _prior.beta_shapes(sums, flat, self._top)
            return _Posterior(shapes, flat=_beta_of_rewards_alone(sums))
        prior = self._prior_for(sums, origin)
        if isinstance(self.prior, str):
            # An arm that has earned nothing gets a large reward, lest it be given up too soon.
            sums = _prior.with_first_sales(sums, self._top)
        return _Posterior(_prior.beta_shapes(sums, prior, self._top), origin=origin)

    def _prior_for(self, sums: Sums, origin: Array | None) -> Prior:
        """Return the learnt prior, or the user's mean and strength with a learnt variance.

        Both posteriors add its pseudo-observations to each arm. The user's mean is converted to the
        units of ``sums``, which for signed rewards are measured from ``origin``.
        """
        xp = current_hardware().xp
        top = self._top
        learnt = _prior.learnt(sums, top)
        if isinstance(self.prior, str):  # the user gave no (mean, strength)
            return learnt
        mean, strength = _prior.given(self.prior, *self.origin_and_scale(), len(sums.pulls))
        if origin is not None:
            mean = mean - origin
        # The largest variance that a mean allows is mean * (top - mean). The pseudo-observations
        # have the same share of it as the rewards have had, so clicks stay clicks.
        variance = learnt.variance * (mean * (top - mean)) / (learnt.mean * (top - learnt.mean))
        # Open rewards that have not varied give no scale, so the mean serves as their sd.
        variance = xp.where(_prior.has_varied(sums)[None] | (top == 1), variance, mean**2)
        return Prior(mean, variance, strength)

    def _hopeful_posterior(self, totals: Array) -> _Posterior | None:
        """Return a posterior in which each arm has had one more reward, of the largest kind.

        A learnt prior is also cut to one pseudo-observation, since the arm may be unlike the rest.
        The expected loss, which is what keeping an arm would lose against the best, sees its rivals
        this way. A test that stops on a small loss then does not stop too soon. None means that the
        usual posterior serves, as it does under the flat prior or for a subclass with its own.
        """
        if self._is_flat or type(self).posterior is not Thompson.posterior:
            return None
        top = self._top
        sums, origin = self._sums(totals)
        prior = self._prior_for(sums, origin)
        weight = jnp.ones(())
        if isinstance(self.prior, str):
            prior = prior._replace(strength=jnp.ones_like(prior.strength))
        else:  # the user's own prior says all there is to say of clicks
            weight = 1.0 * _prior.are_not_clicks(sums, top)
        # With no upper bound, the largest reward is judged from the rewards so far.
        largest = _prior.unseen_reward(sums, top) if self._is_open else top
        sums = sums.with_reward(largest, weight)
        return _Posterior(_prior.beta_shapes(sums, prior, top), origin=origin)

    def draw(self, noise: Noise, posterior: _Posterior, contexts: AnyArray) -> Array:
        """Draw from each arm's beta, as the share of the first of two gamma draws.

        A gamma draw of a small shape would underflow, so it comes as a factor and a *boost*, the
        logarithm of a second factor, which is 0 for a shape of 1 or more.

        ``noise`` supplies the random numbers for ``len(noise)`` draws. The values have axes (arm,
        draw), and in each draw the arm with the largest is chosen. ``contexts`` is not used.
        """
        own = noise.address((posterior.shapes.shape[1], len(noise)))
        # A random number is the hash of an address, so distinct addresses give independent ones.
        # A value takes three addresses: its own, and one for each of the two gammas.
        own = own._replace(column=3 * own.column)
        sides = own._replace(column=own.column[None] + 1 + _SIDES)
        if posterior.flat is not None:
            return _flat_draw(own, sides, *posterior.flat)
        up, down = unboosted_gamma(sides, posterior.shapes)
        boosts = log_boost(sides, posterior.shapes)
        values = self._top * first_share(up, boosts[0], down, boosts[1])
        return values if posterior.origin is None else posterior.origin + values

    def chance_above(self, posterior: _Posterior, values: Array) -> Array | None:
        """Approximate the chance that each arm's draw exceeds ``values``.

        It is None for a subclass with its own ``draw``, whose values need not follow the beta.

        A choice among very many arms uses it to find the likely winners from few draws. ``values``
        has axes (arm, draw).
        """
        if type(self).draw is not Thompson.draw:
            return None
        if posterior.origin is not None:
            values = values - posterior.origin
        a, b = posterior.shapes
        return _beta_upper_tail(a, b, values / self._top)


def _beta_upper_tail(a: Array, b: Array, x: Array) -> Array:
    """Approximate the chance that a Beta(a, b) variable exceeds ``x``.

    This is Barndorff-Nielsen's saddlepoint approximation, which holds far into the tail: with ``r``
    the signed root of the deviance and ``u`` the Wald statistic, ``r + log(u / r) / r`` is close to
    a standard normal. Near the mean, the correction to ``r`` is replaced by its limit.

    ``chance_above`` needs it for every arm of a large catalogue, so it has no loop.
    """
    gap = (a + b) * x - a
    root = jnp.sign(gap) * jnp.sqrt(2 * (a * _deviance(gap / a) + b * _deviance(-gap / b)))
    correction = jnp.log(gap * jnp.sqrt(1 / a + 1 / b) / root) / root
    is_far = abs(root) > _NEAR_THE_MEAN
    correction_at_mean = (b - a) / (a + b) * jnp.sqrt(1 / a + 1 / b) / 3
    z = root + jnp.where(is_far, correction, correction_at_mean)
    chance = jnp.nan_to_num(lax.erfc(z * 0.5**0.5) / 2)
    return jnp.where(x <= 0, 1, jnp.where(x >= 1, 0, chance))


def _deviance(y: Array) -> Array:
    """Return ``y - log(1 + y)``, from its Taylor series near 0, where the two terms cancel.

    The beta's deviance in ``_beta_upper_tail`` is a sum of two such terms.
    """
    series = y * y * (1 / 2 - y * (1 / 3 - y * (1 / 4 - y / 5)))
    return jnp.where(abs(y) < 0.05, series, y - jnp.log(1 + y))


def _beta_of_rewards_alone(sums: Sums) -> tuple[Array, Array]:
    """Return what ``_flat_draw`` needs: a beta's shapes, and the count of rewards behind it.

    The beta matches the Bayesian bootstrap of the mean of an arm's rewards in [0, 1], with no
    prior. An arm whose rewards are all 0 or 1 gets its exact posterior under the flat prior
    instead, and a count of 0 to say so. The shapes have axes (side, arm, lane).
    """
    xp = current_hardware().xp

    def narrowed(values: Array) -> Array:
        """Cast to float32, and clip any negative rounding error to 0."""
        return xp.maximum(values, 0).astype(np.float32)

    # Only these differences need float64.
    failures = sums.pulls - sums.total
    interior = sums.total - sums.squares  # the sum of r (1 - r), which is 0 for clicks
    scatter = sums.squares * sums.pulls - sums.total * sums.total  # count**2 times the variance
    count, successes, failures, interior, scatter = map(
        narrowed, (sums.pulls, sums.total, failures, interior, scatter)
    )
    are_clicks = (interior == 0) | (successes * failures < 1e-30)
    # The variance of clicks with the same mean, over that of these rewards.
    ratio = xp.clip(successes * failures / scatter, 1, 1e12)
    # A beta whose shapes add up to `strength` has the variance of the bootstrapped mean.
    strength = count * ratio + (ratio - 1)
    sides = xp.where(_SIDES == 0, successes[None], failures[None])
    shapes = xp.where(are_clicks[None], sides + 1, sides * (strength / count)[None])
    return shapes, xp.where(are_clicks, 0, count)


def _flat_draw(own: Address, sides: Address, shapes: Array, count: Array) -> Array:
    """Draw each arm's mean under the flat prior, which is a pseudo-observation at 0 and one at 1.

    As in a Bayesian bootstrap, the rewards together weigh Gamma(count) and each pseudo-observation
    has an exponential weight. One beta fitted to all three would lose the long tails that those two
    give. ``shapes`` and ``count`` come from ``_beta_of_rewards_alone``. ``sides`` is the random
    address of the beta's two gammas, and ``own`` that of the weights.
    """
    up, down = unboosted_gamma(sides, shapes)

    def of_clicks() -> Array:
        """Draw from the exact beta of clicks, whose shapes are at least 1 and need no boost."""
        return up / (up + down)

    def of_any_rewards() -> Array:
        """Mix the rewards' mean with the two pseudo-observations, except for arms of clicks."""
        boosts = log_boost(sides, shapes)
        mean = first_share(up, boosts[0], down, boosts[1])
        weight = gamma_at(own, count)
        at_low, at_high = map(to_exponential, own.words(Purpose.WEIGHT)[:2])
        value = (weight * mean + at_high) / (weight + at_low + at_high)
        return jnp.where(count == 0, of_clicks(), value)

    # A CPU takes the cheaper draw if every arm has only clicks.
    return with_shortcut((count != 0).any(), of_any_rewards, of_clicks)
