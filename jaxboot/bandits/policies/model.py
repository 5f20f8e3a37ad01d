"""What a policy defines: its sums, and its draws from them."""

import functools
import numbers
from collections.abc import Sequence
from dataclasses import field
from types import ModuleType
from typing import Any

import numpy as np
from jax import Array

from jaxboot._core.execution.hardware import current_hardware
from jaxboot._core.inputs.options import as_probabilities, whole_number
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, Flag, Numbers, OptionalArray, PyTree
from jaxboot.bandits.policies.names import Name, Names
from jaxboot.bandits.policies.totals import add_up_in_jax, add_up_on_host
from jaxboot.random import Noise

LARGEST_VALUE = 1e14  # sums of squares must fit in float32


class RewardModel(Tree):
    """The hooks of a ``Policy``. Totals are float64: NumPy's, or JAX's in an x64 scope."""

    _all_static = True
    num_arms: int
    floor: float = field(default=0.0, kw_only=True)
    num_draws: int = field(default=1024, kw_only=True)
    num_groups: int | None = field(default=None, kw_only=True)
    _names: Names | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        arms: Any = self.num_arms
        if not isinstance(arms, numbers.Number | str) and getattr(arms, "shape", None) != ():
            self._set("_names", Names(arms))
            arms = len(arms)
        self._set("num_arms", whole_number("num_arms", arms))
        if self._names is not None and len(self._names) != arms:
            raise ValueError("To change a policy's named arms, use with_arms.")
        if self.num_groups is not None:
            self._set("num_groups", whole_number("num_groups", self.num_groups))
            if self.context_size is not None:
                raise ValueError("A policy with contexts has no num_groups. Make groups features.")
        self._set("num_draws", whole_number("num_draws", self.num_draws, most=2**20))
        self._set("floor", float(as_probabilities("floor", self.floor)))

    @property
    def arms(self) -> Sequence[Name]:
        """Their names, or if they have none their numbers."""
        return range(self.num_arms) if self._names is None else self._names.all

    @property
    def _is_built_in(self) -> bool:
        return type(self).__module__.startswith("jaxboot.")

    @property
    def _num_cells(self) -> int:
        """The rows of the totals: one for each arm of each group."""
        return self.num_arms * (self.num_groups or 1)

    @functools.cached_property
    def _owner(self) -> tuple[tuple[str, Any], ...]:
        """What a state must have been made with."""
        own = {
            "kind": type(self).__name__,
            "num_arms": self.num_arms,
            "num_groups": self.num_groups,
        }
        return tuple((own | self.settings()).items())

    @functools.cached_property
    def num_sums(self) -> int:
        """How many sums an arm has. The first must be its count."""
        return len(self.increments(np.zeros(1)))

    def increments(self, rewards: AnyArray) -> list[tuple[Numbers, Numbers]]:
        """Pairs of which sum of its arm each reward adds to, and how much."""
        raise NotImplementedError(f"{type(self).__name__} must define increments.")

    def posterior(self, totals: Array) -> PyTree:
        """Arrays for ``draw``, from totals of shape (arms, sums, lanes). Keep that last axis.

        With groups, there is a row for each arm of each, so what is pooled is pooled over all.
        """
        raise NotImplementedError(f"{type(self).__name__} must define posterior.")

    def draw(self, noise: Noise, posterior: PyTree, contexts: OptionalArray) -> Array:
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

    def least_exploration(self, totals: Array) -> Array:
        """The share of decisions to spread evenly, which keeps every propensity positive."""
        xp = current_hardware().xp
        return 1 / xp.maximum(totals[:, 0].sum(0), self.num_draws)

    def chance_above(self, posterior: PyTree, values: Array) -> Array | None:
        """Roughly, that a draw exceeds each of (arms, lanes) values. It speeds up many arms."""
        return None

    def _check_learnt(self, state: PyTree, rewards: AnyArray) -> None:
        """After an eager update, a chance to refuse rewards from which it can learn nothing."""

    def _knows_scale(self, totals: AnyArray) -> Flag:
        """Whether its options or its rewards so far say how large a reward may be."""
        return True

    def _hopeful_posterior(self, totals: Array) -> PyTree:
        """Give a posterior that allows for what each arm has not yet shown, unless its own does."""
        return None

    def _scale_for_periods(self) -> tuple[float, bool] | None:
        """If it takes periods, give its sums' largest reward, and whether one may be negative."""
        return None

    @property
    def _num_shared_sums(self) -> int:
        """How many sums belong to no arm. If there are any, ``_shared_sums`` gives them."""
        return 0

    def _shared_sums(
        self, rewards: AnyArray, contexts: AnyArray, frequencies: AnyArray
    ) -> AnyArray:
        raise NotImplementedError

    def _empty_shared(self, xp: ModuleType) -> OptionalArray:
        """Give the shared sums before any data, if it has them."""
        return xp.zeros((2, self._num_shared_sums), np.float32) if self._num_shared_sums else None

    def _stand_ins(self) -> dict[str, object]:
        """Give a fixed value for each option whose numbers reach a kernel as arrays."""
        return {"floor": 0.0}

    def _draw_inputs(self) -> dict[str, PyTree]:
        """Give the fields that ``draw`` reads, as arrays of 32 bits."""
        return {}

    def _from_format(self, version: int, totals: np.ndarray) -> np.ndarray:
        """Convert the totals of a file in an earlier format."""
        return totals

    @property
    def context_size(self) -> int | None:
        """A policy with contexts has no axis of lanes in its totals, and defines the next two."""
        return None

    def sums(
        self, cells: AnyArray, rewards: AnyArray, contexts: AnyArray, frequencies: OptionalArray
    ) -> AnyArray:
        """What the rows add to the totals. Under a trace, ``num_cells`` marks a row to skip."""
        add = add_up_on_host if isinstance(cells, np.ndarray) else add_up_in_jax
        return add(self.increments, cells, rewards, frequencies, (self._num_cells, self.num_sums))

    def win_probabilities(
        self, posterior: PyTree, context: Array, allowed: Array, arms: Array
    ) -> Array:
        """The probability that each of ``arms`` draws the most."""
        raise NotImplementedError(f"{type(self).__name__} must define win_probabilities.")
