"""The exact bootstrap of binned rewards, for ranking arms by any weighted statistic."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot import stats
from jaxboot._backend import is_eager
from jaxboot._functions import inspect_call
from jaxboot._inputs import AnyArray, as_numbers, check_flag, namespace, whole_number
from jaxboot._purity import check_pure
from jaxboot._resampling.statistics import BuiltIn, UserStatistic, as_built_in, resolve
from jaxboot._settings import entry_points
from jaxboot.bandits._policy import Policy
from jaxboot.bandits._requests import read_bounds
from jaxboot.bandits._totals import Increments
from jaxboot.random._binomial import multinomial_at
from jaxboot.random._gamma import gamma_at
from jaxboot.random._threefry import Address
from jaxboot.stats._base import Frame


@dataclass(frozen=True)
@entry_points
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
    statistic: Callable[..., Any] = stats.mean
    grid: Any = 33
    bayesian: bool = True
    _fingerprint: str = field(default="", init=False, repr=False)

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
        statistic = resolve(self.statistic)
        statistic.check((points,), "a bandit")
        example = np.ones(len(points), np.float32 if self.bayesian else np.int32)
        fingerprint, _ = inspect_call(
            "the statistic", jax.tree_util.Partial(self._statistic), example
        )
        self._set("_fingerprint", fingerprint)
        if isinstance(statistic, UserStatistic) and is_eager():
            _check_statistic(statistic, points.astype(np.float32), example.dtype, fingerprint)

    def _settings(self) -> dict[str, Any]:
        return {"grid": self.grid}

    def _num_sums(self) -> int:
        return 1 + len(self.grid)

    def _draw_cost(self) -> int:
        return len(self.grid) if self.bayesian else 4

    def _reward_bounds(self) -> tuple[float, float]:
        return self.bounds

    def _origin_and_scale(self) -> tuple[float, float]:
        built_in = as_built_in(self.statistic)
        frame = Frame() if built_in is None else built_in.frame(np.array(self.grid))
        return float(frame.origin), float(frame.scale)

    def _increments(self, rewards: AnyArray) -> Increments:
        xp = namespace(rewards)
        grid = xp.array(self.grid, np.float64)
        above = xp.clip(xp.searchsorted(grid, rewards), 1, len(grid) - 1)
        share = (rewards - grid[above - 1]) / (grid[above] - grid[above - 1])
        return [(0, 1.0), (above, 1 - share), (above + 1, share)]

    def _posterior(self, totals: Array) -> Array:
        """The weight of each grid point (first axis) for each arm."""
        at_bounds = np.isin(self.grid, self.bounds).astype(np.float64)
        return (totals[:, 1:].swapaxes(0, 1) + at_bounds[:, None, None]).astype(jnp.float32)

    def _draw(self, posterior: Array, stream: Array, draws: Array, contexts: Array | None) -> Array:
        points, arms = (lax.iota(jnp.uint32, size) for size in posterior.shape[:2])
        masses, size, address = posterior, posterior.sum(0), Address(stream, draws, arms[:, None])
        if self.bayesian:
            columns = len(points) * arms[None, :, None] + points[:, None, None]
            weights = gamma_at(address._replace(column=columns), masses)
            weights *= size[None] / weights.sum(0, keepdims=True)
        else:
            trials = jnp.zeros_like(masses, jnp.int32).at[0].set(jnp.round(size).astype(jnp.int32))
            later = jnp.roll(lax.cumsum(masses, reverse=True), -1, axis=0).at[-1].set(0)
            weights = multinomial_at(address, trials, masses, later)
        return jax.vmap(jax.vmap(self._statistic, 1), 1)(weights)

    def _statistic(self, weights: Array) -> Array:
        statistic, grid = resolve(self.statistic), np.array(self.grid)
        if isinstance(statistic, BuiltIn):
            # On its own scale, where float32 resolves it whatever the rewards' offset.
            frame = statistic.statistic.frame(grid)
            prepared = jax.tree.map(jnp.asarray, statistic.statistic.prepare(frame, grid))
            value = statistic.statistic.evaluate(frame.constants, prepared, weights)
        else:
            value = statistic((jnp.asarray(grid, jnp.float32),), weights)
        if jnp.shape(value) != ():
            raise ValueError(f"The statistic must give one number, not shape {jnp.shape(value)}.")
        return value.astype(jnp.float32)


def _check_statistic(
    statistic: UserStatistic, grid: np.ndarray, dtype: np.dtype, fingerprint: str
) -> None:
    def examples() -> list[tuple[Any, ...]]:
        counts = 1 + np.random.default_rng(0).geometric(0.1, (16, len(grid)))
        return [((grid,), row) for row in counts.astype(dtype)]

    traced = jax.jit(lambda *example: statistic(*example))
    shapes = grid.tobytes(), dtype
    check_pure(
        "the statistic", statistic.function, fingerprint, statistic.apply, traced, examples, shapes
    )
