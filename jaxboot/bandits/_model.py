"""What a policy defines: its sums, and its draws from them."""

from dataclasses import field

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.options import as_probabilities, whole_number
from jaxboot._core.trees import Tree
from jaxboot._core.types import AnyArray, PyTree
from jaxboot.bandits._requests import LARGEST_VALUE
from jaxboot.bandits._totals import Increments, add_up_in_jax, add_up_on_host
from jaxboot.random import Noise


class RewardModel(Tree):
    """The hooks of a ``Policy``. Totals are float64: NumPy's, or JAX's in an x64 scope."""

    _all_static = True
    num_arms: int
    floor: float = field(default=0.0, kw_only=True)
    num_draws: int = field(default=1024, kw_only=True)

    def __post_init__(self) -> None:
        self._set("num_arms", whole_number("num_arms", self.num_arms))
        self._set("num_draws", whole_number("num_draws", self.num_draws, most=2**20))
        self._set("floor", float(as_probabilities("floor", self.floor)))

    @property
    def num_sums(self) -> int:
        """How many sums an arm has. The first must be its count."""
        return len(self.increments(np.zeros(1)))

    def increments(self, rewards: AnyArray) -> Increments:
        """Pairs of which sum of its arm each reward adds to, and how much."""
        raise NotImplementedError(f"{type(self).__name__} must define increments.")

    def posterior(self, totals: Array) -> PyTree:
        """Arrays for ``draw``, from totals of shape (arms, sums, lanes). Keep that last axis."""
        raise NotImplementedError(f"{type(self).__name__} must define posterior.")

    def draw(self, noise: Noise, posterior: PyTree, contexts: AnyArray) -> Array:
        """Independent values of the arms, with shape (arms, len(noise)). The largest wins."""
        raise NotImplementedError(f"{type(self).__name__} must define draw.")

    def settings(self) -> dict[str, object]:
        """Those that give the totals their meaning. A state made with others is refused."""
        return {}

    def reward_bounds(self) -> tuple[float, float]:
        """A reward outside them is refused."""
        return -LARGEST_VALUE, LARGEST_VALUE

    def origin_and_scale(self) -> tuple[float, float]:
        """What turns a drawn value into the units of a reward."""
        return 0.0, 1.0

    def draw_cost(self) -> int:
        """Random numbers behind one value of one arm, by which tiles are sized."""
        return 1

    def least_exploration(self, pulls: Array) -> Array:
        """Keeps every propensity positive, at a logarithmic cost in regret."""
        return 1 / jnp.maximum(pulls, self.num_draws)

    @property
    def context_size(self) -> int | None:
        """A policy with contexts has no axis of lanes in its totals, and defines the next two."""
        return None

    def sums(self, arms: AnyArray, rewards: AnyArray, contexts: AnyArray) -> AnyArray:
        """What the rows add to the totals. Under a trace, arm ``num_arms`` marks a row to skip."""
        add = add_up_on_host if isinstance(arms, np.ndarray) else add_up_in_jax
        return add(self.increments, arms, rewards, (self.num_arms, self.num_sums))

    def win_probabilities(
        self, posterior: PyTree, context: Array, allowed: Array, arms: Array
    ) -> Array:
        """The probability that each of ``arms`` draws the most."""
        raise NotImplementedError(f"{type(self).__name__} must define win_probabilities.")
