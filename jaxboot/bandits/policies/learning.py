"""Feedback, added to a state's sums: by NumPy on the host, and otherwise by a kernel."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.capacity import padded
from jaxboot._core.execution.placement import run_on_device, stays_on_device, together
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.tiles import add_up
from jaxboot._core.execution.wide import in_float64
from jaxboot._core.types import (
    AnyArray,
    Numbers,
    OptionalArray,
    PyTree,
    as_float,
    is_traced,
    namespace,
)
from jaxboot.bandits.policies import feedback as _feedback
from jaxboot.bandits.policies import totals as _totals
from jaxboot.bandits.policies.argument import Argument
from jaxboot.bandits.policies.feedback import Feedback
from jaxboot.bandits.policies.model import LARGEST_VALUE, RewardModel
from jaxboot.bandits.policies.state import Backlog, State, with_parts
from jaxboot.bandits.serving.requests import numbers_or_gaps, padded_size

_CANCELLED = 1e-12  # of a sum, which holds 48 bits
_SMALL_STATE = 2**13  # values, which take less time to add up than to pick from
_LONGEST_BACKLOG, _MOST_WAITING_ROWS = 256, 2**14  # the first counts updates


def learn(policy: RewardModel, argument: Argument, state: State, feedback: Feedback) -> State:
    """Add feedback that has been read, wherever it and the state lie."""
    totals = state._before_backlog()._totals
    if is_traced(feedback, totals):
        return add_feedback(argument, state, feedback)
    if not stays_on_device(feedback, totals):
        learnt = add_on_host(policy, state, feedback)
    else:
        learnt, is_valid = add_on_device(argument, state, feedback)
        if not is_valid:  # the host names the cause, or leaves the same rows out
            feedback = jax.device_get(feedback)
            _feedback.check(policy, feedback)
            learnt = add_on_host(policy, state, feedback)
    policy._check_learnt(learnt, feedback.rewards)
    return learnt


def add_on_host(policy: RewardModel, state: State, feedback: Feedback) -> State:
    """NumPy adds checked feedback in less time than JAX takes to receive it."""
    if (where := feedback.where) is not None:
        feedback = jax.tree.map(lambda rows: rows[where], feedback)
    cells, groups = feedback.arms.astype(np.intp, copy=False), feedback.groups
    cells = cells if groups is None else cells + policy.num_arms * groups.astype(np.intp)
    feedback = feedback._replace(arms=cells, where=None, groups=None)  # type: ignore[arg-type]
    if feedback.replaces is not None:
        state, feedback = _of_logged_views(policy, state, feedback)
    if state._shared is not None:
        shared = _plus(state._shared, _shared_sums_of(policy, feedback), feedback)
        state = state._replace(_shared=shared)
    held = vars(state)["_totals"]
    parts, batches, size = held.work if type(held) is Backlog else (held, (), 0)
    size += len(cells)
    may_wait = type(parts) is np.ndarray and policy._is_built_in
    if may_wait and len(batches) < _LONGEST_BACKLOG and size <= _MOST_WAITING_ROWS:
        # A copy, since the caller may reuse its arrays before they are read.
        rows = Feedback._make([None if x is None else x.copy() for x in feedback])
        return state._replace(
            _totals=Backlog(parts, (*batches, rows), size, partial(_with_batches, policy))
        )
    parts = _with_batches(policy, parts, (*batches, feedback))
    return with_parts(state._before_backlog(), parts, state._shared)


def _with_batches(
    policy: RewardModel, parts: AnyArray, batches: tuple[Feedback, ...]
) -> np.ndarray:
    """Return new totals, with batches whose arms are numbered as cells."""

    def kind(batch: Feedback) -> object:
        """Like batches are added as one, but a refund must find its sale in the totals."""
        return [x is None for x in batch] if batch.replaces is None else object()

    parts = np.array(parts)
    for _, alike in groupby(batches, kind):
        columns = zip(*alike, strict=True)
        rows = Feedback._make(
            x[0] if x[0] is None or len(x) == 1 else np.concatenate(x) for x in columns
        )
        if parts.size < _SMALL_STATE or len(rows.arms) >= parts.shape[1] or not policy._is_built_in:
            parts[:] = _plus(parts, _sums_of(policy, rows), rows)
        elif len(rows.arms):  # only the cells that were shown are summed
            shown, numbers = np.unique(rows.arms, return_inverse=True)
            few = policy._replace(num_arms=len(shown), num_groups=None)
            parts[:, shown] = _plus(
                parts[:, shown], _sums_of(few, rows._replace(arms=numbers)), rows
            )
    return parts


def _of_logged_views(
    policy: RewardModel, state: State, feedback: Feedback
) -> tuple[State, Feedback]:
    """Leave out the late rewards of arms that were reset, whose views are forgotten."""
    is_logged = np.asarray(state._before_backlog()._totals)[0, feedback.arms, 0] > 0
    if not is_logged.all():
        is_logged = np.asarray(state._totals)[0, feedback.arms, 0] > 0
    _check_replaced(policy, state, feedback.replaces, is_logged)
    num_rejected = np.asarray(state.num_rejected) + np.int32((~is_logged).sum())
    logged = jax.tree.map(lambda rows: rows[is_logged], feedback)
    return state._replace(num_rejected=num_rejected), logged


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


def _signed_parts(
    policy: RewardModel, feedback: Feedback
) -> Iterator[tuple[AnyArray, OptionalArray, int]]:
    """Give the feedback's ``parts`` in float64."""
    xp, (low, high) = namespace(feedback.arms), policy.reward_bounds()
    for given, counts, sign in feedback.parts():
        # A bound that was rounded to the rewards' own type may lie just outside the true one.
        rewards = xp.minimum(xp.maximum(given.astype(float), low), high)
        yield rewards, None if counts is None else counts.astype(float), sign


def _sums_of(policy: RewardModel, feedback: Feedback) -> AnyArray:
    """Return what rows add to the totals, if their arms are numbered as cells."""
    return add_up(
        sign * policy.sums(feedback.arms, rewards, feedback.contexts, counts)  # type: ignore[arg-type, misc]
        for rewards, counts, sign in _signed_parts(policy, feedback)
    )


def _shared_sums_of(policy: RewardModel, feedback: Feedback) -> AnyArray:
    """Return what the same rows add to the sums that belong to no arm."""
    is_used = 1.0 * (feedback.arms < policy._num_cells)
    return add_up(
        sign
        * policy._shared_sums(
            rewards, feedback.contexts, is_used if counts is None else is_used * counts
        )  # type: ignore[misc]
        for rewards, counts, sign in _signed_parts(policy, feedback)
    )


def _plus(parts: AnyArray, sums: AnyArray, feedback: Feedback) -> AnyArray:
    xp = namespace(sums)
    old = _totals.join(xp.asarray(parts))
    new = old + sums
    if feedback.replaces is not None:  # the rounding of a refunded sale must not pass for a sale
        new = xp.where(abs(new) < _CANCELLED * abs(old), 0, new)
    return _totals.split(new)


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


@in_float64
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

    @in_float64
    def add(argument: Argument, old: PyTree, cells: Array, rows: Feedback) -> PyTree:
        rows = jax.tree.map(lambda array: array.astype(jnp.float64), rows)
        policy, (parts, shared), rows = argument.in_float64(), old, rows._replace(arms=cells)
        if shared is not None:
            shared = _plus(shared, _shared_sums_of(policy, rows), rows)
        return _plus(parts, _sums_of(policy, rows), rows), shared

    totals, shared = add(argument, (parts, shared), cells, rows)
    return totals, shared, rejected.sum(0, dtype=jnp.int32)
