"""A policy's state, which is sums for each arm, and the arithmetic on it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.capacity import padded
from jaxboot._core.residence import brought_back, together
from jaxboot._core.settings import entry_points
from jaxboot._core.tiles import add_up
from jaxboot._core.trees import Tree, static
from jaxboot._core.types import AnyArray, is_traced
from jaxboot.bandits import _totals
from jaxboot.bandits._model import RewardModel
from jaxboot.bandits._requests import LARGEST_VALUE, Feedback, padded_size


@entry_points
class State(Tree):
    """What a policy has learnt: a pytree of fixed size."""

    _totals: AnyArray  # (2, arms, sums); an arm's first sum is its count
    num_rejected: AnyArray
    """Rows of feedback that were left out under ``jit``, where no error can be raised."""
    _owner: tuple[tuple[str, Any], ...] = static()
    feature_names: tuple[str, ...] | None = static(default=None)
    """The columns of the first data frame of contexts that it learnt from."""

    @property
    def counts(self) -> AnyArray:
        """Each arm's number of rewards, after any decay. Exact, in float64, outside ``jit``."""
        if is_traced(self._totals):
            return self._totals[..., 0].sum(-2)
        return np.asarray(brought_back(self._totals)[..., 0]).sum(-2, dtype=float)


def add_on_host(policy: RewardModel, state: State, feedback: Feedback) -> State:
    """NumPy adds checked feedback in less time than JAX takes to receive it."""
    arms, rewards, contexts, where = feedback
    if where is not None:
        arms, rewards, contexts = jax.tree.map(lambda rows: rows[where], (arms, rewards, contexts))
    # A bound that was rounded to the rewards' own type may lie just outside the true one.
    low, high = policy.reward_bounds()
    rewards = np.minimum(np.maximum(rewards, low, dtype=float), high)
    sums = policy.sums(arms.astype(np.intp, copy=False), rewards, contexts)
    totals = _totals.split(_totals.join(np.asarray(state._totals)) + sums)
    if isinstance(state._totals, jax.Array) and state._totals.committed:
        totals = jax.device_put(totals, state._totals.sharding)
    return State(totals, np.array(state.num_rejected), state._owner, state.feature_names)


def add_on_device(policy: RewardModel, state: State, feedback: Feedback) -> State:
    """Checked feedback, padded so that batches of many sizes share a kernel."""
    count = len(feedback.arms)
    size = padded_size(max(count, 2))
    with jax.enable_x64(True):
        where = np.ones(count, bool) if feedback.where is None else feedback.where
        rows = jax.tree.map(lambda x: padded(x, size, 0), feedback._replace(where=where))
        return add_feedback(policy, *together((state, rows)))


@jax.jit
def add_feedback(policy: RewardModel, state: State, feedback: Feedback) -> State:
    """With no contexts, the state and the feedback may have a last axis of separate bandits."""
    arms, rewards, contexts, where = feedback
    low, high = policy.reward_bounds()
    if rewards.dtype.kind != "f":
        rewards = rewards.astype(jnp.float32)
    # Wider types hold a bound that was rounded to the rewards' own type, as it passed on the host.
    slack = 2.0**-23 * max(abs(low), abs(high)) * (rewards.dtype == jnp.float64)
    if arms.dtype.itemsize < 4:  # the number of arms may not fit a narrow type
        arms = arms.astype(jnp.float32)
    valid = (arms >= 0) & (arms < policy.num_arms) & (arms == jnp.floor(arms))
    valid &= (rewards >= low - slack) & (rewards <= high + slack)
    if contexts is not None:
        valid &= (jnp.abs(contexts) <= LARGEST_VALUE).all(1)
    rejected = ~valid if where is None else where & ~valid
    used = valid if where is None else where & valid
    arms = jnp.where(used, arms.astype(jnp.int32), policy.num_arms)
    rewards = jnp.where(used, rewards, 0)
    contexts = None if contexts is None else jnp.where(used[:, None], contexts, 0)

    @_totals.in_float64
    def add(parts: Array, arms: Array, *values: AnyArray) -> Array:
        rewards, contexts = jax.tree.map(lambda array: array.astype(jnp.float64), values)
        sums = policy.sums(arms, jnp.clip(rewards, low, high), contexts)
        return _totals.split(_totals.join(parts) + sums)

    totals = add(state._totals, arms, rewards, contexts)
    num_rejected = state.num_rejected + rejected.sum(0, dtype=jnp.int32)
    return state._replace(_totals=totals, num_rejected=num_rejected)


@jax.jit
def scale_data(state: State, high: Array, low: Array) -> State:
    valid = ((high >= 0) & (high <= 1)).all()

    @_totals.in_float64
    def scale(parts: Array, factors: Array) -> Array:
        return _totals.split(_totals.join(parts) * _totals.join(factors).reshape(-1, 1))

    totals = jnp.where(valid, scale(state._totals, jnp.stack([high, low])), state._totals)
    return state._replace(_totals=totals, num_rejected=state.num_rejected + ~valid)


@jax.jit
def pool(states: tuple[State, ...], base: State | None) -> State:
    shares, parts = [1] * len(states), list(states)
    if base is not None:
        shares, parts = [*shares, 1 - len(states)], [*parts, base]

    def combine(values: AnyArray) -> Array:
        return add_up(share * value for share, value in zip(shares, values, strict=True))

    add = _totals.in_float64(lambda totals: _totals.split(combine(map(_totals.join, totals))))
    totals = add([state._totals for state in parts])
    names = {state.feature_names for state in parts} - {None}
    if len(names) > 1:
        raise ValueError(f"These states learnt from other columns, or in another order: {names}.")
    num_rejected = combine(state.num_rejected for state in parts)
    return State(totals, num_rejected, states[0]._owner, next(iter(names), None))
