"""The exact bootstrap of binned rewards, for ranking arms by any weighted statistic."""

from dataclasses import field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot import stats
from jaxboot._core.arrays import as_numbers
from jaxboot._core.functions import inspect_call
from jaxboot._core.hardware import runs_now
from jaxboot._core.options import check_flag, whole_number
from jaxboot._core.settings import entry_point
from jaxboot._core.types import FLOAT32, AnyArray, Data, UserFunction, namespace
from jaxboot.bandits._policy import Policy
from jaxboot.bandits._requests import read_bounds
from jaxboot.bandits._totals import Increments
from jaxboot.random import Noise, multinomial_at
from jaxboot.stats import as_statistic, check_weighted


class Histogram(Policy):
    """Thompson sampling on any statistic of the rewards, such as a median or a tail risk.

    A reward is shared between the two grid points around it, which keeps its mean. Each bound
    holds one pseudo-observation. The arm with the largest drawn statistic is chosen.

    Args:
        statistic: One of ``jb.stats`` or ``f(values, weights)``, giving one number.
        grid: The number of evenly spaced points, or rising points from one bound to the other.
        bayesian: Dirichlet weights, or if false multinomial ones, which explore less.

    >>> policy = jb.bandits.Histogram(2, (0, 10), jb.stats.quantile(0.1), grid=11)
    >>> state = policy.update(policy.init(), [0, 0, 1, 1] * 200, [0, 10, 3, 3] * 200)
    >>> int(policy.choose(0, state).arm)
    1
    """

    bounds: tuple[float, float] = (0.0, 1.0)
    statistic: UserFunction = stats.mean
    grid: Data = 33
    bayesian: bool = True
    _fingerprint: str = field(default="", init=False, repr=False)

    @entry_point
    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("bounds", read_bounds(self.bounds))
        check_flag("bayesian", self.bayesian)
        if np.ndim(self.grid) == 0:
            points = np.linspace(*self.bounds, whole_number("grid", self.grid, least=2, most=2**20))
        else:
            points = as_numbers("grid", self.grid).astype(float).ravel()
        if not (np.diff(points) > 0).all() or tuple(points[[0, -1]]) != self.bounds:
            raise ValueError(f"grid must rise from one bound to the other, {self.bounds}.")
        self._set("grid", tuple(points.tolist()))
        statistic = as_statistic(self.statistic)
        check_weighted(statistic, "a bandit")
        statistic.check(points)
        example = np.ones(len(points), np.float32 if self.bayesian else np.int32)
        trace = inspect_call("the statistic", jax.tree_util.Partial(self._statistic), example)
        self._set("_fingerprint", trace.fingerprint)
        if statistic.sees_raw_data and runs_now():
            grid = (points.astype(np.float32),)
            statistic.inspected((), grid, example)[0].check_trace(grid, example, large=False)

    def settings(self) -> dict[str, object]:
        return {"grid": self.grid}

    @property
    def num_sums(self) -> int:
        return 1 + len(self.grid)

    def draw_cost(self) -> int:
        return len(self.grid) if self.bayesian else 4

    def reward_bounds(self) -> tuple[float, float]:
        return self.bounds

    def origin_and_scale(self) -> tuple[float, float]:
        frame = as_statistic(self.statistic).frame_for([np.array(self.grid)])
        return float(frame.origin), float(frame.scale)

    def increments(self, rewards: AnyArray) -> Increments:
        xp = namespace(rewards)
        grid = xp.array(self.grid, np.float64)
        above = xp.clip(xp.searchsorted(grid, rewards), 1, len(grid) - 1)
        share = (rewards - grid[above - 1]) / (grid[above] - grid[above - 1])
        return [(0, 1.0), (above, 1 - share), (above + 1, share)]

    def posterior(self, totals: Array) -> Array:
        """The weight of each grid point (first axis) for each arm."""
        at_bounds = np.isin(self.grid, self.bounds).astype(np.float64)
        return totals[:, 1:].swapaxes(0, 1) + at_bounds[:, None, None]

    def draw(self, noise: Noise, posterior: Array, contexts: AnyArray) -> Array:
        masses, size = posterior, posterior.sum(0)
        if self.bayesian:
            weights = noise.gamma(masses)
            weights *= size[None] / weights.sum(0, keepdims=True)
        else:
            trials = jnp.zeros_like(masses, jnp.int32).at[0].set(jnp.round(size).astype(jnp.int32))
            later = jnp.roll(lax.cumsum(masses, reverse=True), -1, axis=0).at[-1].set(0)
            weights = multinomial_at(noise.address(size.shape), trials, masses, later)
        return jax.vmap(jax.vmap(self._statistic, 1), 1)(weights)

    def _statistic(self, weights: Array) -> Array:
        statistic, grid = as_statistic(self.statistic), np.array(self.grid)
        # On its own scale, where float32 resolves it whatever the rewards' offset.
        inputs = statistic.prepare_in(FLOAT32, statistic.frame_for([grid]), grid)
        constants, prepared = jax.tree.map(jnp.asarray, inputs)
        value = statistic.evaluate(constants, prepared, weights)
        if jnp.shape(value) != ():
            raise ValueError(f"The statistic must give one number, not shape {jnp.shape(value)}.")
        return value.astype(jnp.float32)
