"""The exact bootstrap of binned rewards, for ranking arms by any weighted statistic."""

from dataclasses import field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot import stats
from jaxboot._core.execution.hardware import current_hardware, runs_now
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import check_flag, whole_number
from jaxboot._core.types import FLOAT32, AnyArray, Data, Numbers, PyTree, UserFunction, namespace
from jaxboot.bandits.policies import prior as _prior
from jaxboot.bandits.policies.policy import Policy
from jaxboot.bandits.serving.requests import read_bounds
from jaxboot.random import Noise, multinomial_at
from jaxboot.stats import as_statistic, check_weighted, in_type

_REWARDS_TO_JUDGE_A_GRID = 100


class Histogram(Policy):
    """Thompson sampling on any statistic of the rewards, such as a median or a tail risk.

    A reward is shared between the two grid points around it, which keeps its mean. An arm's
    value is the statistic under a bootstrap of those counts and the prior's pseudo-observations.

    Args:
        statistic: One of ``jb.stats`` or ``f(values, weights)``, giving one number.
        grid: The number of evenly spaced points, or rising points from one bound to the other.
        bayesian: Dirichlet weights, or if false multinomial ones, which explore less.
        prior: By default pseudo-observations are spread as all arms' rewards are. ``"flat"`` is
            one at each bound, and ``(mean, strength)`` shares ``strength`` between the bounds.

    >>> policy = jb.bandits.Histogram(2, (0, 10), jb.stats.quantile(0.1), grid=11)
    >>> state = policy.update(policy.init(), [0, 0, 1, 1] * 200, [0, 10, 3, 3] * 200)
    >>> int(policy.choose(0, state).arm)
    1
    """

    bounds: tuple[float, float] = (0.0, 1.0)
    statistic: UserFunction = stats.mean
    grid: Data = 33
    bayesian: bool = True
    prior: Data = field(default="learnt", kw_only=True)
    # As a kernel takes it. In a list, it is compared by its structure and the values of its arrays.
    _statistic: Any = field(default=None, init=False, repr=False)
    _prepared: PyTree = field(default=None, init=False, repr=False)  # inside a kernel

    @entry_point
    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("bounds", read_bounds(self.bounds))
        self._set("prior", _prior.read_prior(self.prior, self.bounds, self.num_arms, self._names))
        check_flag("bayesian", self.bayesian)
        if np.ndim(self.grid) == 0:
            points = np.linspace(*self.bounds, whole_number("grid", self.grid, least=2, most=2**20))
        else:
            points = np.array(as_numbers("grid", self.grid), float).ravel()
        if not (np.diff(points) > 0).all() or tuple(points[[0, -1]]) != self.bounds:
            raise ValueError(f"grid must rise from one bound to the other, {self.bounds}.")
        self._set("grid", tuple(points.tolist()))
        statistic = as_statistic(self.statistic)
        check_weighted(statistic, "a bandit")
        statistic.check(points)
        example = np.ones(len(points), np.float32 if self.bayesian else np.int32)
        grid = in_type((points,), FLOAT32)
        statistic = statistic._adapted(grid, example, eager=runs_now(), may_use_host=False)
        self._set("_statistic", [statistic._in_kernel()])
        jax.eval_shape(self._value, self._prepared_grid(), example)

    def settings(self) -> dict[str, object]:
        return {"grid": self.grid}

    def _stand_ins(self) -> dict[str, object]:
        grid = tuple(np.linspace(0, 1, len(self.grid)).tolist())
        return super()._stand_ins() | {"bounds": (0.0, 1.0), "grid": grid, "statistic": stats.mean}

    def _draw_inputs(self) -> dict[str, PyTree]:
        return {"_prepared": self._prepared_grid()}

    @property
    def num_sums(self) -> int:
        return 1 + len(self.grid)

    def draw_cost(self) -> int:
        return len(self.grid) if self.bayesian else 4

    def reward_bounds(self) -> tuple[float, float]:
        return self.bounds

    def origin_and_scale(self) -> tuple[float, float]:
        frame = as_statistic(self.statistic)._frame_for([np.array(self.grid)])
        return float(frame.origin), float(frame.scale)

    def increments(self, rewards: AnyArray) -> list[tuple[Numbers, Numbers]]:
        xp = namespace(rewards)
        grid = xp.array(self.grid, np.float64)
        above = xp.clip(xp.searchsorted(grid, rewards), 1, len(grid) - 1)
        share = (rewards - grid[above - 1]) / (grid[above] - grid[above - 1])
        return [(0, 1.0), (above, 1 - share), (above + 1, share)]

    def _check_learnt(self, state: PyTree, rewards: AnyArray) -> None:
        if self.statistic is stats.mean or self.num_arms == 1:
            return
        masses = np.asarray(state._totals[0, :, 1:].sum(0))
        used = np.flatnonzero(masses)
        if masses.sum() >= _REWARDS_TO_JUDGE_A_GRID and len(used) == 2 == used[1] - used[0] + 1:
            low, high = self.grid[used[0]], self.grid[used[1]]
            if ((low < rewards) & (rewards < high)).any():
                raise ValueError(
                    f"Every reward lies between the grid points {low:g} and {high:g}, where the "
                    "statistic cannot tell arms apart. Pass tighter bounds, or a grid with more "
                    "points there."
                )

    def least_exploration(self, totals: Array) -> Array:
        xp = current_hardware().xp
        least = super().least_exploration(totals)
        if isinstance(self.prior, str) and self.prior == "learnt":
            return xp.maximum(least, _prior.safeguard(self._sums(totals), 1))
        return least

    def posterior(self, totals: Array) -> Array:
        """The weight of each grid point (first axis) for each arm."""
        xp = current_hardware().xp
        masses = xp.maximum(totals[:, 1:], 0).swapaxes(0, 1)
        places = np.arange(len(self.grid))[:, None, None]
        at_low, at_high = (1.0 * (places == end) for end in (0, len(self.grid) - 1))
        if not isinstance(self.prior, str):
            low, high = self.bounds
            mean, strength = _prior.given(self.prior, low, high - low, len(totals))
            return masses + strength * (mean * at_high + (1 - mean) * at_low)
        if self.prior == "flat":
            return masses + at_low + at_high
        sums = self._sums(totals)
        strength, varied = _prior.learnt(sums, 1).strength, _prior.has_varied(sums)
        # An arm counts by how well it is known, so that the best does not stand for all.
        pooled = (masses * xp.where(varied, 1 / (sums.pulls + strength), 1)).sum(1, keepdims=True)
        pooled += xp.where(varied, 0, at_low + at_high)
        return masses + strength * pooled / pooled.sum(0, keepdims=True)

    def _hopeful_posterior(self, totals: Array) -> Array | None:
        """Under the flat prior, each arm has a reward at either bound."""
        is_learnt = isinstance(self.prior, str) and self.prior == "learnt"
        return self._replace(prior="flat").posterior(totals) if is_learnt else None

    def _sums(self, totals: Array) -> _prior.Sums:
        xp = current_hardware().xp
        low, high = self.bounds
        x = (xp.asarray(self.grid)[None, :, None] - low) / (high - low)
        return _prior.Sums(
            *((xp.maximum(totals[:, 1:], 0) * x**power).sum(1) for power in range(3))
        )

    def draw(self, noise: Noise, posterior: Array, contexts: AnyArray) -> Array:
        masses, size = posterior, posterior.sum(0)
        if self.bayesian:
            weights = noise.gamma(masses)
            weights *= size[None] / weights.sum(0, keepdims=True)
        else:
            trials = (
                jnp.zeros_like(masses, jnp.int32)
                .at[0]
                .set(jnp.round(size).clip(1).astype(jnp.int32))
            )
            later = jnp.roll(lax.cumsum(masses, reverse=True), -1, axis=0).at[-1].set(0)
            weights = multinomial_at(noise.address(size.shape), trials, masses, later)
        statistic = partial(self._value, self._prepared or self._prepared_grid())
        return jax.vmap(jax.vmap(statistic, 1), 1)(weights)

    def _prepared_grid(self) -> tuple[PyTree, PyTree]:
        """On the statistic's own scale, where float32 resolves it whatever the rewards' offset."""
        statistic, grid = as_statistic(self.statistic), np.array(self.grid)
        statistic = self._statistic[0] if statistic._switches.sees_raw_data else statistic
        return statistic._prepare_in(FLOAT32, statistic._frame_for([grid]), grid)

    def _value(self, inputs: tuple[PyTree, PyTree], weights: Array) -> Array:
        constants, prepared = jax.tree.map(jnp.asarray, inputs)
        value = self._statistic[0].evaluate(constants, prepared, weights)
        if jnp.shape(value) != ():
            raise ValueError(f"The statistic must give one number, not shape {jnp.shape(value)}.")
        return value.astype(jnp.float32)
