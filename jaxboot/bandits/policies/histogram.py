"""The exact bootstrap of binned rewards, for ranking arms by any weighted statistic.

An arm's sums are its count and then its *mass* at each point of a grid, which is a histogram of its
rewards. The prior adds pseudo-observations to the masses. A draw resamples the masses, and takes
the statistic of the grid under those weights.

``totals`` has axes (arm, sum, lane), where *lanes* are independent bandits run side by side. Most
methods override hooks of the base class, which calls them to learn and to decide.

Compiled code, or a *kernel*, is keyed on the policy with *stand-ins* for its numeric options, so
that new values compile nothing. The true values reach it as arrays. The statistic *prepares* the
grid once, as by sorting it, and is then evaluated under many weights.
"""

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
from jaxboot.bandits.policies.inputs import read_bounds
from jaxboot.bandits.policies.policy import Policy
from jaxboot.random import Noise, multinomial_at
from jaxboot.stats import as_statistic, cast_raw_data, check_weighted

_REWARDS_TO_JUDGE_A_GRID = 100  # fewer may all fall between two grid points by chance


def _read_grid(grid: Data, bounds: tuple[float, float]) -> np.ndarray:
    """Return the grid's points, given either those or their number.

    They must span the bounds exactly, so that every reward has a point on either side to be shared
    between.
    """
    if np.ndim(grid) == 0:
        points = np.linspace(*bounds, whole_number("grid", grid, least=2, most=2**20))
    else:
        points = np.array(as_numbers("grid", grid), float).ravel()
    if not (np.diff(points) > 0).all() or tuple(points[[0, -1]]) != bounds:
        raise ValueError(f"grid must rise from one bound to the other, {bounds}.")
    return points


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
    # The statistic as compiled code takes it. It lies in a list, so that policies compare it by its
    # structure and the values of its arrays.
    _statistic: Any = field(default=None, init=False, repr=False)
    # Compiled code has only a placeholder for the grid, and finds `_prepared_grid()` here.
    _prepared: PyTree = field(default=None, init=False, repr=False)

    @entry_point
    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("bounds", read_bounds(self.bounds))
        self._set("prior", _prior.read_prior(self.prior, self.bounds, self.num_arms, self._names))
        check_flag("bayesian", self.bayesian)
        points = _read_grid(self.grid, self.bounds)
        self._set("grid", tuple(points.tolist()))
        self._adapt_statistic(points)

    def _adapt_statistic(self, points: np.ndarray) -> None:
        """Trace the statistic on the grid now, so that one that cannot serve fails at once.

        It is kept in ``_statistic``, in the form that draws evaluate inside a kernel.
        """
        statistic = as_statistic(self.statistic)
        check_weighted(statistic, "a bandit")
        statistic.check(points)
        example = np.ones(len(points), np.float32 if self.bayesian else np.int32)
        grid = cast_raw_data((points,), FLOAT32)
        # This traces a user's function. Draws are compiled, so it may not fall back on Python.
        statistic = statistic._adapted(grid, example, eager=runs_now(), may_use_host=False)
        # `_in_kernel` blanks options such as a quantile's level, which travel as constants.
        self._set("_statistic", [statistic._in_kernel()])
        # This raises unless the statistic gives one number.
        jax.eval_shape(self._value, self._prepared_grid(), example)

    def settings(self) -> dict[str, object]:
        """Return the grid, which a state must match, since its masses mean nothing on another."""
        return {"grid": self.grid}

    def _stand_ins(self) -> dict[str, object]:
        """Add stand-ins for the bounds, the grid's points and the statistic as the user gave it.

        Grids of one length then share a kernel. Draws use ``_statistic`` and ``_prepared``.
        """
        grid = tuple(np.linspace(0, 1, len(self.grid)).tolist())
        return super()._stand_ins() | {"bounds": (0.0, 1.0), "grid": grid, "statistic": stats.mean}

    def _draw_inputs(self) -> dict[str, PyTree]:
        """Hand a kernel's draws the true grid, prepared beforehand, in place of its stand-in."""
        return {"_prepared": self._prepared_grid()}

    @property
    def num_sums(self) -> int:
        """The length of an arm's sums in the state: its count, and a mass for each grid point."""
        return 1 + len(self.grid)

    def draw_cost(self) -> int:
        """Return about how many random numbers one value takes, by which batches are sized.

        Dirichlet weights take a gamma draw for each point. Multinomial ones are counted as a few.
        """
        return len(self.grid) if self.bayesian else 4

    def reward_bounds(self) -> tuple[float, float]:
        """Return the grid's ends. An update refuses a reward beyond them, which has no bin."""
        return self.bounds

    def origin_and_scale(self) -> tuple[float, float]:
        """Return the two numbers by which ``origin + scale * value`` turns a draw into a reward.

        They are the statistic's *frame* on the grid: the units in which it computes, so as to keep
        its precision in float32. A summary reports draws in the rewards' own units.
        """
        frame = as_statistic(self.statistic)._frame_for([np.array(self.grid)])
        return float(frame.origin), float(frame.scale)

    def increments(self, rewards: AnyArray) -> list[tuple[Numbers, Numbers]]:
        """Count each reward, and share it between the grid points on either side of it.

        The count is sum 0, so grid point ``i`` is sum ``i + 1``.

        An update adds these (index of a sum, amount) pairs to the sums of each reward's arm.
        """
        xp = namespace(rewards)
        grid = xp.array(self.grid, np.float64)
        above = xp.clip(xp.searchsorted(grid, rewards), 1, len(grid) - 1)
        share = (rewards - grid[above - 1]) / (grid[above] - grid[above - 1])
        return [(0, 1.0), (above, 1 - share), (above + 1, share)]

    def _check_learnt(self, state: PyTree, rewards: AnyArray) -> None:
        """Refuse a grid so coarse that all rewards fall between two neighbouring points.

        Binning keeps the mean exactly, so that statistic is content with any grid.

        This runs after each update outside ``jit``, with the new state and that update's rewards.
        """
        if self.statistic is stats.mean or self.num_arms == 1:
            return
        # The state's axes are (part, arm, sum), and part 0 is the sums rounded to float32.
        masses = np.asarray(state._totals[0, :, 1:].sum(0))
        used = np.flatnonzero(masses)
        fills_one_bin = len(used) == 2 and used[1] == used[0] + 1
        if masses.sum() >= _REWARDS_TO_JUDGE_A_GRID and fills_one_bin:
            low = self.grid[used[0]]
            high = self.grid[used[1]]
            if ((low < rewards) & (rewards < high)).any():
                raise ValueError(
                    f"Every reward lies between the grid points {low:g} and {high:g}, where the "
                    "statistic cannot tell arms apart. Pass tighter bounds, or a grid with more "
                    "points there."
                )

    @property
    def _learns_prior(self) -> bool:
        """Whether the prior is fitted to the rewards so far, and so may miss a rare large one."""
        return isinstance(self.prior, str) and self.prior == "learnt"

    def least_exploration(self, totals: Array) -> Array:
        """Return the share of decisions to spread evenly, allowing for an unseen large reward.

        There is a share for each lane. The base class's keeps every arm's chance positive.
        ``safeguard`` is the capped chance that one reward at the upper bound would lift a trailing
        arm to the top.
        """
        xp = current_hardware().xp
        least = super().least_exploration(totals)
        if self._learns_prior:
            return xp.maximum(least, _prior.safeguard(self._sums(totals), 1))
        return least

    def posterior(self, totals: Array) -> Array:
        """Return the masses of the rewards and the prior together, with axes (point, arm, lane).

        These are what ``draw`` resamples. A prior's *strength* is its number of
        pseudo-observations.
        """
        xp = current_hardware().xp
        masses = xp.maximum(totals[:, 1:], 0).swapaxes(0, 1)
        places = np.arange(len(self.grid))[:, None, None]
        at_low = 1.0 * (places == 0)
        at_high = 1.0 * (places == len(self.grid) - 1)
        if not isinstance(self.prior, str):
            low, high = self.bounds
            # The user's mean comes back rescaled to [0, 1], which makes it the upper bound's share.
            mean, strength = _prior.given(self.prior, low, high - low, len(totals))
            return masses + strength * (mean * at_high + (1 - mean) * at_low)
        if self.prior == "flat":
            return masses + at_low + at_high
        sums = self._sums(totals)
        # This empirical Bayes strength is large if the arms' means are alike.
        strength = _prior.learnt(sums, 1).strength
        varied = _prior.has_varied(sums)  # whether any two rewards differ
        # The prior is shaped like all arms' histograms together. Each arm counts at most once, so
        # that the most pulled does not stand for all. Until rewards differ, the bounds are added.
        pooled = (masses * xp.where(varied, 1 / (sums.pulls + strength), 1)).sum(1, keepdims=True)
        pooled += xp.where(varied, 0, at_low + at_high)
        return masses + strength * pooled / pooled.sum(0, keepdims=True)

    def _hopeful_posterior(self, totals: Array) -> Array | None:
        """Swap a learnt prior for the flat one, which gives each arm a reward at either bound.

        The expected loss, which is what keeping an arm would lose against the best, sees its rivals
        this way. A test that stops on a small loss then waits for a rare reward to show itself.
        None means that the usual posterior serves.
        """
        return self._replace(prior="flat").posterior(totals) if self._learns_prior else None

    def _sums(self, totals: Array) -> _prior.Sums:
        """Return each arm's count, total and squares of its binned rewards, rescaled to [0, 1].

        The prior's strength and the share of exploration are learnt from these moments, as for a
        policy that keeps no histogram. Each has axes (arm, lane).
        """
        xp = current_hardware().xp
        low, high = self.bounds
        points = (xp.asarray(self.grid)[None, :, None] - low) / (high - low)

        def sum_of_powers(power: int) -> Array:
            """Sum each arm's rescaled rewards, raised to this power."""
            return (xp.maximum(totals[:, 1:], 0) * points**power).sum(1)

        return _prior.Sums(sum_of_powers(0), sum_of_powers(1), sum_of_powers(2))

    def draw(self, noise: Noise, posterior: Array, contexts: AnyArray) -> Array:
        """Resample each arm's masses, and return the statistic of each resample.

        ``noise`` supplies the random numbers for ``len(noise)`` draws. The values have axes (arm,
        draw), and in each draw the arm with the largest is chosen. ``contexts`` is not used.
        """
        # The last axis has one lane for each draw, or one for all, which the samplers broadcast.
        masses = posterior
        size = masses.sum(0)
        if self.bayesian:  # Dirichlet weights, scaled to add up to the sample's size
            weights = noise.gamma(masses)
            weights *= size[None] / weights.sum(0, keepdims=True)
        else:
            # A multinomial is a chain of binomials. All trials enter at the first point, and each
            # point takes its share of what is left, against the mass of the points after it.
            trials = jnp.zeros_like(masses, jnp.int32)
            trials = trials.at[0].set(jnp.round(size).clip(1).astype(jnp.int32))
            mass_after = jnp.roll(lax.cumsum(masses, reverse=True), -1, axis=0).at[-1].set(0)
            # The address says which of the noise's random numbers this sampler may use.
            weights = multinomial_at(noise.address(size.shape), trials, masses, mass_after)
        statistic = partial(self._value, self._prepared or self._prepared_grid())
        return jax.vmap(jax.vmap(statistic, 1), 1)(weights)

    def _prepared_grid(self) -> tuple[PyTree, PyTree]:
        """Return the statistic's constants, and the grid as the statistic prepares its data.

        The grid is moved to the statistic's own origin and scale, where float32 resolves it
        whatever the rewards' offset.

        Every draw weights this same grid, so ``_value`` takes the pair ready made. The constants
        are the statistic's own numbers, such as a quantile's level.
        """
        grid = np.array(self.grid)
        statistic = as_statistic(self.statistic)
        # A user's function or loss takes the grid as it is, and is needed in its traced form.
        if statistic._switches.sees_raw_data:
            statistic = self._statistic[0]
        return statistic._prepare_in(FLOAT32, statistic._frame_for([grid]), grid)

    def _value(self, inputs: tuple[PyTree, PyTree], weights: Array) -> Array:
        """Return the statistic of ``inputs``, from ``_prepared_grid``, under a weight a point.

        This is an arm's value in one draw. It must be one number, since arms are ranked by it.
        """
        constants, prepared = jax.tree.map(jnp.asarray, inputs)
        value = self._statistic[0].evaluate(constants, prepared, weights)
        if jnp.shape(value) != ():
            raise ValueError(f"The statistic must give one number, not shape {jnp.shape(value)}.")
        return value.astype(jnp.float32)
