"""A policy's state, which is sums for each arm, and the arithmetic on it."""

from collections.abc import Iterable
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.capacity import padded
from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.execution.placement import brought_back, run_on_device, stays_on_device, together
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.settings import entry_points
from jaxboot._core.tree import Tree, static
from jaxboot._core.types import (
    AnyArray,
    Flag,
    Numbers,
    OptionalArray,
    PyTree,
    as_float,
    is_traced,
    namespace,
)
from jaxboot.bandits.policies import totals as _totals
from jaxboot.bandits.policies.argument import Argument
from jaxboot.bandits.policies.feedback import Feedback
from jaxboot.bandits.policies.model import LARGEST_VALUE, RewardModel
from jaxboot.bandits.policies.names import UNKNOWN, Names, Retired
from jaxboot.bandits.serving.requests import numbers_or_gaps, padded_size

_CANCELLED = 1e-12  # of a sum, which holds 48 bits
_SMALL_STATE = 2**13  # values, which take less time to add up than to pick from


@entry_points
class State(Tree):
    """What a policy has learnt: a pytree of fixed size."""

    _totals: AnyArray  # (2, cells, sums); a cell's first sum is its count
    num_rejected: AnyArray
    """Rows of feedback that were left out: of retired arms, or bad ones under ``jit``."""
    _owner: tuple[tuple[str, Any], ...] = static()
    feature_names: tuple[str, ...] | None = static(default=None)
    """The columns of the first data frame of contexts that it learnt from."""
    _names: Names | None = static(default=None)
    _retired: Retired = static(default=Retired())
    _num_decays: Numbers = 0  # by which merge tells that a shard no longer holds all of its base
    _shared: OptionalArray = None  # (2, sums), of those that belong to no arm

    @property
    def counts(self) -> AnyArray:
        """Each arm's number of rewards after any decay, with a row for each group if there are any.

        Outside ``jit`` it is exact, in float64.
        """
        if is_traced(self._totals):
            counts = self._totals[..., 0].sum(-2)
        else:
            counts = np.asarray(brought_back(self._totals)[..., 0]).sum(-2, dtype=float)
        groups = dict(self._owner)["num_groups"]
        return counts.reshape(*counts.shape[:-1], groups, -1) if groups else counts


def add_on_host(policy: RewardModel, state: State, feedback: Feedback) -> State:
    """NumPy adds checked feedback in less time than JAX takes to receive it."""
    if (where := feedback.where) is not None:
        feedback = jax.tree.map(lambda rows: rows[where], feedback)
    cells, groups = feedback.arms.astype(np.intp, copy=False), feedback.groups
    cells = cells if groups is None else cells + policy.num_arms * groups.astype(np.intp)
    parts = np.asarray(state._totals)
    if feedback.replaces is not None:
        is_logged = parts[0, cells, 0] > 0
        _check_replaced(policy, state, feedback.replaces, is_logged)
        # The views of an arm that was reset are forgotten, like those of one that was retired.
        cells, feedback = jax.tree.map(lambda rows: rows[is_logged], (cells, feedback))
        state = state._replace(num_rejected=state.num_rejected + np.int32((~is_logged).sum()))
    if parts.size < _SMALL_STATE or len(cells) >= parts.shape[1] or not policy._is_built_in:
        sums, shared = _sums_of(policy, cells, feedback)
        return _with_parts(
            state, _plus(parts, sums, feedback), _plus(state._shared, shared, feedback)
        )
    # Only the cells that were shown are summed. The rest are copied as they are.
    shown, numbers = np.unique(cells, return_inverse=True)
    sums, shared = _sums_of(
        policy._replace(num_arms=len(shown), num_groups=None), numbers, feedback
    )
    parts = parts.copy()
    parts[:, shown] = _plus(parts[:, shown], sums, feedback)
    return _with_parts(state, parts, _plus(state._shared, shared, feedback))


def _check_replaced(
    policy: RewardModel, state: State, former: AnyArray, is_logged: AnyArray
) -> None:
    if not state._num_decays and not is_logged.all():
        raise ValueError(
            "replaces= is for rewards that were logged, but one of these arms has none."
        )
    if state._num_decays and (former != _weightless_reward(policy)).any():
        raise ValueError(
            "After a decay or a reset, what is left of a former reward is not known, so replaces= "
            f"takes only {_weightless_reward(policy):g}."
        )


def _weightless_reward(policy: RewardModel) -> Numbers:
    """Return the reward that adds to no sum but a count, so that its age does not matter."""
    low, _ = policy.reward_bounds()
    return namespace(low).maximum(low, 0)


def _sums_of(
    policy: RewardModel, cells: AnyArray, feedback: Feedback
) -> tuple[AnyArray, OptionalArray]:
    """Return what the rows add to the totals, and to the shared sums if there are any."""
    xp, contexts, (low, high) = namespace(cells), feedback.contexts, policy.reward_bounds()
    sums: Numbers = None
    shared: Numbers = 0 if policy._num_shared_sums else None
    for given, counts, sign in feedback.parts():
        # A bound that was rounded to the rewards' own type may lie just outside the true one.
        rewards = xp.minimum(xp.maximum(given.astype(float), low), high)
        frequencies = None if counts is None else counts.astype(float)
        own = policy.sums(cells, rewards, contexts, frequencies)
        sums = own if sums is None else sums + sign * own
        if shared is not None:
            weights = (cells < policy._num_cells) * (1.0 if frequencies is None else frequencies)
            shared = shared + sign * policy._shared_sums(rewards, contexts, weights)
    return sums, shared


def _plus(parts: OptionalArray, sums: OptionalArray, feedback: Feedback) -> OptionalArray:
    if parts is None:
        return None
    xp = namespace(sums)
    old = _totals.join(xp.asarray(parts))
    new = old + sums
    if feedback.replaces is not None:  # the rounding of a refunded sale must not pass for a sale
        new = xp.where(abs(new) < _CANCELLED * abs(old), 0, new)
    return _totals.split(new)


def _with_totals(state: State, totals: AnyArray, shared: OptionalArray) -> State:
    return _with_parts(state, _totals.split(totals), shared)


def _with_parts(state: State, parts: AnyArray, shared: OptionalArray) -> State:
    """They go where the old ones lay."""
    if isinstance(state._totals, jax.Array) and state._totals.committed:
        parts = jax.device_put(parts, state._totals.sharding)
    return state._replace(_totals=parts, _shared=shared, num_rejected=np.array(state.num_rejected))


def rearranged(state: State, policy: RewardModel) -> State:
    """For the policy's named arms."""
    old, new = cast(Names, state._names), cast(Names, policy._names)
    places = np.array([old.places.get(name, UNKNOWN) for name in new.all])
    totals = _totals.join(np.asarray(state._totals)).reshape(-1, len(old), policy.num_sums)
    moved = np.where(places[:, None] == UNKNOWN, 0, totals[:, places]).reshape(-1, policy.num_sums)
    retired = state._retired.after_change(old, new)
    return _with_totals(state, moved, state._shared)._replace(
        _owner=policy._owner, _names=new, _retired=retired
    )


def add_on_device(policy: Argument, state: State, feedback: Feedback) -> tuple[State, bool]:
    """Return the new state, and whether every row was valid."""
    # Padded by a small program, batches of many sizes share the large one.
    rows = run_on_device(_padded_rows, feedback, padded_size(max(len(feedback.arms), 2)))
    with jax.enable_x64(True):
        inputs = state._totals, state._shared, state._num_decays, rows
        totals, shared, rejected = _added(policy, *together(inputs))
    num_rejected = np.array(state.num_rejected) + np.asarray(rejected)
    return state._replace(_totals=totals, _shared=shared, num_rejected=num_rejected), not rejected


def _padded_rows(feedback: Feedback, size: int) -> Feedback:
    where = jnp.ones(len(feedback.arms), bool) if feedback.where is None else feedback.where
    return jax.tree.map(lambda rows: padded(rows, size, 0), feedback._replace(where=where))


def add_feedback(policy: Argument, state: State, feedback: Feedback) -> State:
    """With no contexts, the state and the feedback may have a last axis of separate bandits."""
    # The state's settings and names stay outside, where new ones compile nothing.
    totals, shared, rejected = _added(
        policy, state._totals, state._shared, state._num_decays, feedback
    )
    return state._replace(
        _totals=totals, _shared=shared, num_rejected=state.num_rejected + rejected
    )


@_totals.in_float64
def _are_within_bounds(argument: Argument, rewards: Array) -> Array:
    low, high = argument.in_float64().reward_bounds()
    # Wider types hold a bound that was rounded to the rewards' own type, as it passed on the host.
    slack = 2.0**-23 * jnp.maximum(abs(low), abs(high)) * (rewards.dtype == jnp.float64)
    least, most = (jnp.asarray(end, rewards.dtype) for end in (low - slack, high + slack))
    return (rewards >= least) & (rewards <= most)


@kernel()
def _added(
    argument: Argument,
    parts: AnyArray,
    shared: OptionalArray,
    num_decays: Numbers,
    feedback: Feedback,
) -> tuple[Array, OptionalArray, Array]:
    """Return the new totals and shared sums, and the number of rows that were rejected."""
    policy = argument.policy
    arms, rewards, contexts, where, frequencies, groups, replaces, exposure = feedback
    rewards, replaces = jax.tree.map(as_float, (rewards, replaces))
    cells = numbers_or_gaps(arms, policy.num_arms)
    valid = (cells >= 0) & _are_within_bounds(argument, rewards)
    if contexts is not None:
        valid &= (jnp.abs(contexts) <= LARGEST_VALUE).all(1)
    for counts in jax.tree.leaves((frequencies, exposure)):
        valid &= (counts >= 0) & (counts <= LARGEST_VALUE)
    if groups is not None:
        groups = numbers_or_gaps(groups, policy.num_groups or 1)
        cells, valid = cells + policy.num_arms * groups, valid & (groups >= 0)
    if replaces is not None:
        valid &= _are_within_bounds(argument, replaces) & (jnp.asarray(parts)[0, cells, 0] > 0)
        valid &= (num_decays == 0) | (replaces == _weightless_reward(policy))
    rejected = ~valid if where is None else where & ~valid
    used = valid if where is None else where & valid
    cells = jnp.where(used, cells, policy._num_cells)
    rows = Feedback(None, rewards, None, None, frequencies, None, replaces, exposure)  # type: ignore[arg-type]
    rows = jax.tree.map(lambda values: jnp.where(used, values, 0), rows)
    rows = rows._replace(
        contexts=None if contexts is None else jnp.where(used[:, None], contexts, 0)
    )

    @_totals.in_float64
    def add(argument: Argument, old: PyTree, cells: Array, rows: Feedback) -> PyTree:
        rows = jax.tree.map(lambda array: array.astype(jnp.float64), rows)
        return [
            *map(partial(_plus, feedback=rows), old, _sums_of(argument.in_float64(), cells, rows))
        ]

    totals, shared = add(argument, (parts, shared), cells, rows)
    return totals, shared, rejected.sum(0, dtype=jnp.int32)


def _is_on_host(*trees: PyTree) -> bool:
    return runs_now(trees) and not stays_on_device(trees)


def scaled(state: State, factors: AnyArray) -> State:
    xp = np if _is_on_host(state, factors) else jnp
    state = state._replace(_num_decays=xp.asarray(state._num_decays) + (factors < 1).any())
    # What arms share fades no faster than any of them, so that it still holds all their rows.
    if xp is np:
        totals = _totals.join(np.asarray(state._totals)) * factors.reshape(-1, 1)
        shared = state._shared
        if shared is not None:
            shared = _totals.split(_totals.join(np.asarray(shared)) * factors.max())
        return _with_totals(state, totals, shared)
    totals, valid = _scaled_in_jax(state._totals, *_in_two_parts(factors))
    if state._shared is not None:
        slowest = jnp.where(valid, factors.max(), 1)
        shared, _ = _scaled_in_jax(state._shared[:, None], *_in_two_parts(slowest))
        state = state._replace(_shared=shared[:, 0])
    return state._replace(_totals=totals, num_rejected=state.num_rejected + ~valid)


def _in_two_parts(factors: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Two float32 parts carry a factor such as 1 - 1e-9, which one would round to 1."""
    high = factors.astype(np.float32)
    return high, (factors - high).astype(np.float32)


@kernel()
def _scaled_in_jax(parts: AnyArray, high: AnyArray, low: AnyArray) -> tuple[Array, Flag]:
    valid = ((high >= 0) & (high <= 1)).all()

    @_totals.in_float64
    def scale(parts: Array, factors: Array) -> Array:
        return _totals.split(_totals.join(parts) * _totals.join(factors).reshape(-1, 1))

    return jnp.where(valid, scale(parts, jnp.stack([high, low])), parts), valid


def check_base(states: tuple[State, ...], base: State) -> None:
    for state in states:
        decayed = int(state._num_decays) != int(base._num_decays)
        if decayed or (state.counts < base.counts * (1 - 1e-12)).any():
            raise ValueError(
                "A shard holds less data from base than base does, so it cannot be counted once. "
                "Decay and reset after merging."
            )


def pooled(states: tuple[State, ...], base: State | None) -> State:
    shares, parts = [1] * len(states), list(states)
    if base is not None:
        shares, parts = [*shares, 1 - len(states)], [*parts, base]

    def combine(values: Iterable[AnyArray]) -> Numbers:
        return sum(share * value for share, value in zip(shares, values, strict=True))

    features = {state.feature_names for state in parts} - {None}
    if len(features) > 1:
        raise ValueError(
            f"These states learnt from other columns, or in another order: {features}."
        )
    first = states[0]._replace(
        feature_names=next(iter(features), None),
        _retired=Retired(name for state in parts for name in state._retired.in_order),
    )

    def add(each: list[AnyArray]) -> AnyArray:
        return _totals.split(combine(map(_totals.join, each)))

    totals, shared = [x._totals for x in parts], [x._shared for x in parts if x._shared is not None]
    if _is_on_host(parts):
        first = first._replace(num_rejected=combine(np.asarray(x.num_rejected) for x in parts))
        totals, shared = jax.device_get((totals, shared))
        return _with_parts(first, add(totals), add(shared) if shared else None)
    add_in_jax = _totals.in_float64(add)
    return first._replace(
        _totals=add_in_jax(totals),
        _shared=add_in_jax(shared) if shared else None,
        num_rejected=combine(x.num_rejected for x in parts),
    )
