"""Adding feedback to a state's sums: in NumPy on the host, and otherwise by a compiled kernel.

The sums, or *totals*, have a row for each *cell*, which is one arm of one group. They are worked on
in float64, and stored as two float32 *parts*, with axes (part, cell, sum). A cell's first sum is
its count. *Shared* sums, which only some policies have, belong to no arm. On the host, small
updates wait in a ``Backlog`` and are added when the sums are next read.

Feedback on the host has been checked already. A kernel cannot raise, so it leaves bad rows out and
counts them as rejected. It takes the policy as a ``PolicyArgument``, whose numeric options are
arrays, and reads their true values by ``in_float64()`` while x64 mode is on.

A row of ``Feedback`` tells of one *view*, which is one showing of an arm. Its ``frequencies`` say
how many times it counts, its ``exposure`` is the chance that it was seen, ``replaces`` is a reward
that was logged for it before and is to be taken back, ``contexts`` are its features, and ``where``
is false if it is to be ignored.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby, starmap

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.capacity import padded
from jaxboot._core.execution.placement import colocated, run_on_device, stays_on_device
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
from jaxboot.bandits.policies.argument import PolicyArgument
from jaxboot.bandits.policies.feedback import Feedback
from jaxboot.bandits.policies.inputs import numbers_or_gaps
from jaxboot.bandits.policies.model import LARGEST_VALUE, RewardModel
from jaxboot.bandits.policies.state import Backlog, State, with_parts
from jaxboot.bandits.serving.requests import padded_size

_CANCELLED = 1e-12  # a sum holds 48 bits, so if it falls to this share of itself it is taken for 0
_SMALL_STATE = 2**13  # with fewer values, to add to them all is quicker than to pick some out
# A backlog is added to the sums once it holds more updates, or more rows, than these.
_LONGEST_BACKLOG = 256
_MOST_WAITING_ROWS = 2**14


def learn(policy: RewardModel, argument: PolicyArgument, state: State, feedback: Feedback) -> State:
    """Return the state after ``feedback``, which is added wherever the two of them lie.

    This is the work of ``Policy.update``. Only arrays that are too large to fetch are added on
    their accelerator.
    """
    # These lack any rows that wait, but suffice to tell where the state lies.
    totals = state._totals_before_backlog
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
    # A policy may raise here if it can learn nothing from such rewards, as with too coarse a grid.
    policy._check_learnt(learnt, feedback.rewards)
    return learnt


def add_on_host(policy: RewardModel, state: State, feedback: Feedback) -> State:
    """Add checked feedback in NumPy, which takes less time than JAX would take to receive it.

    The rows wait in the returned state's backlog while that is short, so that a small update need
    not copy every cell's sums.
    """
    if (where := feedback.where) is not None:
        feedback = jax.tree.map(lambda rows: rows[where], feedback)
    cells = feedback.arms.astype(np.intp, copy=False)
    if feedback.groups is not None:
        cells = cells + policy.num_arms * feedback.groups.astype(np.intp)
    feedback = feedback._replace(arms=cells, where=None, groups=None)  # type: ignore[arg-type]
    if feedback.replaces is not None:
        state, feedback = _of_logged_views(policy, state, feedback)
    if state._shared is not None:
        shared = _plus(state._shared, _shared_sums_of(policy, feedback), feedback)
        state = state._replace(_shared=shared)

    parts, batches, num_waiting = state._backlog
    num_waiting += len(cells)
    # Rows do not wait if the sums are JAX's, or if the policy is a user's own subclass.
    may_wait = type(parts) is np.ndarray and policy._is_built_in
    if may_wait and len(batches) < _LONGEST_BACKLOG and num_waiting <= _MOST_WAITING_ROWS:
        # The rows are copied, since the caller may reuse its arrays before they are read.
        rows = Feedback._make([None if x is None else x.copy() for x in feedback])
        backlog = Backlog(parts, (*batches, rows), num_waiting, partial(with_batches, policy))
        return state._replace(_totals=backlog)
    parts = with_batches(policy, parts, (*batches, feedback))
    # This stores the sums, and puts them back on any device that the old ones were committed to.
    return with_parts(state._before_backlog(), parts, state._shared)


def with_batches(policy: RewardModel, parts: AnyArray, batches: tuple[Feedback, ...]) -> np.ndarray:
    """Return a copy of ``parts`` with the batches added. Their ``arms`` hold cells' numbers.

    A backlog calls this when the totals are read, and so does an update that cannot wait.
    """

    def kind(batch: Feedback) -> object:
        """Return a key that is equal for neighbouring batches that may be added as one.

        They must have the same fields. A batch that replaces rewards stays alone, since the
        rewards that it takes away must be in the totals first.
        """
        return [x is None for x in batch] if batch.replaces is None else object()

    parts = np.array(parts)
    for _, alike in groupby(batches, kind):
        rows = _concatenated(alike)
        is_dense = parts.size < _SMALL_STATE or len(rows.arms) >= parts.shape[1]
        # A user's policy may treat its arms unalike, so it always sees their true numbers.
        if is_dense or not policy._is_built_in:
            parts[:] = _plus(parts, _sums_of(policy, rows), rows)
        elif len(rows.arms):  # only the cells that were shown are summed, as a small policy's arms
            shown, numbers = np.unique(rows.arms, return_inverse=True)
            small_policy = policy._replace(num_arms=len(shown), num_groups=None)
            sums = _sums_of(small_policy, rows._replace(arms=numbers))
            parts[:, shown] = _plus(parts[:, shown], sums, rows)
    return parts


def _concatenated(batches: Iterable[Feedback]) -> Feedback:
    """Join batches that have the same fields into one. A lone batch is not copied.

    A backlog of many small updates is then summed in one pass.
    """
    fields = []
    for arrays in zip(*batches, strict=True):
        needs_joining = arrays[0] is not None and len(arrays) > 1
        fields.append(np.concatenate(arrays) if needs_joining else arrays[0])
    return Feedback._make(fields)


def _of_logged_views(
    policy: RewardModel, state: State, feedback: Feedback
) -> tuple[State, Feedback]:
    """Drop the rows that replace a reward of an arm with no views, as after a reset.

    To take a reward from such an arm would leave it sums with no count behind them. Returns the
    state, in which those rows are counted as rejected, and the rows that are left to add.
    """
    is_logged = np.asarray(state._totals_before_backlog)[0, feedback.arms, 0] > 0
    if not is_logged.all():  # the views may still be waiting in the backlog
        is_logged = np.asarray(state._totals)[0, feedback.arms, 0] > 0
    _check_replaced(policy, state, feedback.replaces, is_logged)
    num_rejected = np.asarray(state.num_rejected) + np.int32((~is_logged).sum())
    logged = jax.tree.map(lambda rows: rows[is_logged], feedback)
    return state._replace(num_rejected=num_rejected), logged


def _check_replaced(
    policy: RewardModel, state: State, former: AnyArray, is_logged: AnyArray
) -> None:
    """Raise if the ``former`` rewards cannot be taken out of the sums.

    A *decay* multiplies the sums by a factor, to forget old rewards, and a *reset* is a decay of
    some arms to 0. With neither so far, and no arm retired, every arm must have views. After a
    decay, a reward's weight depends on its age, which is unknown, so only the reward that weighs
    nothing can be replaced.
    """
    if not (state._num_decays or state._retired or is_logged.all()):
        raise ValueError(
            "replaces= is for rewards that were logged, but one of these arms has none."
        )
    if state._num_decays and (former != _weightless_reward(policy)).any():
        raise ValueError(
            "After a decay or a reset, what is left of a former reward is not known, so replaces= "
            f"takes only {_weightless_reward(policy):g}."
        )


def _weightless_reward(policy: RewardModel) -> Numbers:
    """Return the reward that adds to no sum but a count, so that its age does not matter.

    It is the only one that can be replaced after a decay. Rewards are summed from their lower
    bound, or from 0 if they may be negative.
    """
    low, _ = policy.reward_bounds()
    return namespace(low).maximum(low, 0)


def _signed_terms(
    policy: RewardModel, feedback: Feedback
) -> Iterator[tuple[AnyArray, OptionalArray, int]]:
    """Yield the feedback's (rewards, frequencies, sign) terms, in float64 and within bounds.

    Each term is summed as ordinary rewards are, and then added or taken away by its sign. That is
    how a reward is replaced, and how a view is cut down to its exposure.
    """
    xp = namespace(feedback.arms)
    low, high = policy.reward_bounds()
    for given, counts, sign in feedback.signed_terms():
        # A bound that was rounded to the rewards' own type may lie just outside the true one.
        rewards = xp.minimum(xp.maximum(given.astype(float), low), high)
        yield rewards, None if counts is None else counts.astype(float), sign


def _sums_of(policy: RewardModel, feedback: Feedback) -> AnyArray:
    """Return what the rows add to the totals. Their ``arms`` must hold cells' numbers.

    The policy's ``sums`` hook says what ordinary rewards add. The result has axes (cell, sum), and
    is the same on the host and in a kernel.
    """
    return add_up(
        sign * policy.sums(feedback.arms, rewards, feedback.contexts, counts)  # type: ignore[arg-type, misc]
        for rewards, counts, sign in _signed_terms(policy, feedback)
    )


def _shared_sums_of(policy: RewardModel, feedback: Feedback) -> AnyArray:
    """Return what the rows add to the shared sums. A row past the last cell adds nothing.

    ``Hybrid`` fits the coefficients that all its arms share from these.
    """
    is_used = 1.0 * (feedback.arms < policy._num_cells)

    def term(rewards: AnyArray, counts: OptionalArray, sign: int) -> PyTree:
        """Return what one signed term adds to the shared sums."""
        weights = is_used if counts is None else is_used * counts
        return sign * policy._shared_sums(rewards, feedback.contexts, weights)

    return add_up(starmap(term, _signed_terms(policy, feedback)))


def _plus(parts: AnyArray, sums: AnyArray, feedback: Feedback) -> AnyArray:
    """Return the two parts of ``parts + sums``, where ``sums`` came from ``feedback``.

    Every update is stored through this, so that it is added in float64.
    """
    xp = namespace(sums)
    old = _totals.join_totals(xp.asarray(parts))
    new = old + sums
    if feedback.replaces is not None:  # the rounding of a refunded sale must not pass for a sale
        new = xp.where(abs(new) < _CANCELLED * abs(old), 0, new)
    return _totals.split_totals(new)


def add_on_device(policy: PolicyArgument, state: State, feedback: Feedback) -> tuple[State, bool]:
    """Add feedback on an accelerator, and return the new state and whether every row was valid.

    This spares copying a large batch or state to the host. If a row was not valid, ``learn`` does
    the update again there, where an error can name the cause.
    """
    # Padded by a small program, batches of many sizes share the large one.
    rows = run_on_device(_padded_rows, feedback, padded_size(max(len(feedback.arms), 2)))
    with jax.enable_x64(True):
        inputs = state._totals, state._shared, state._num_decays, rows
        totals, shared, rejected = _added(policy, *colocated(inputs))
    num_rejected = np.array(state.num_rejected) + np.asarray(rejected)
    return state._replace(_totals=totals, _shared=shared, num_rejected=num_rejected), not rejected


def _padded_rows(feedback: Feedback, size: int) -> Feedback:
    """Lengthen the feedback to ``size`` rows, with ``where`` false in the new ones.

    Batches of many lengths then share one compiled update, which ignores the new rows.
    """
    where = jnp.ones(len(feedback.arms), bool) if feedback.where is None else feedback.where
    return jax.tree.map(lambda rows: padded(rows, size, 0), feedback._replace(where=where))


def add_feedback(policy: PolicyArgument, state: State, feedback: Feedback) -> State:
    """Add feedback under a trace, where bad rows are left out and counted in ``num_rejected``.

    With no contexts, the state and the feedback may have a last axis of separate bandits.

    It serves an update inside the user's ``jit``, and each step of a simulation.
    """
    # The state's settings and names stay outside, where new ones compile nothing.
    totals, shared, rejected = _added(
        policy, state._totals, state._shared, state._num_decays, feedback
    )
    return state._replace(
        _totals=totals, _shared=shared, num_rejected=state.num_rejected + rejected
    )


@in_float64
def _are_within_bounds(argument: PolicyArgument, rewards: Array) -> Array:
    """Tell which rewards lie within the policy's bounds, once those are rounded to their type.

    The kernel rejects the others. The rounding lets a float32 reward that equals a bound pass.
    """
    low, high = argument.in_float64().reward_bounds()
    # A float64 reward may be a bound that was once rounded to float32, which the host lets pass.
    slack = 2.0**-23 * jnp.maximum(abs(low), abs(high)) * (rewards.dtype == jnp.float64)
    least, most = (jnp.asarray(end, rewards.dtype) for end in (low - slack, high + slack))
    return (rewards >= least) & (rewards <= most)


@in_float64
def _are_weightless(argument: PolicyArgument, rewards: Array) -> Array:
    """Tell which rewards are the one whose age does not matter, to the precision of float32.

    After a decay, the kernel rejects a row that replaces any other reward.
    """
    weightless = jnp.asarray(_weightless_reward(argument.in_float64()), jnp.float32)
    return rewards.astype(jnp.float32) == weightless


def _cells_and_validity(
    argument: PolicyArgument, parts: AnyArray, num_decays: Numbers, feedback: Feedback
) -> tuple[AnyArray, AnyArray]:
    """Return each row's cell, and whether the row passes the checks that the host would make.

    The kernel leaves out the rows that fail, so that a NaN or a bad arm cannot spoil the sums.
    """
    policy = argument.policy
    cells = numbers_or_gaps(feedback.arms, policy.num_arms)  # -1 for what is no arm
    valid = (cells >= 0) & _are_within_bounds(argument, feedback.rewards)
    if feedback.contexts is not None:
        valid &= (jnp.abs(feedback.contexts) <= LARGEST_VALUE).all(1)
    for counts in feedback.frequencies, feedback.exposure:
        if counts is not None:
            valid &= (counts >= 0) & (counts <= LARGEST_VALUE)
    if feedback.groups is not None:
        groups = numbers_or_gaps(feedback.groups, policy.num_groups or 1)
        cells = cells + policy.num_arms * groups
        valid &= groups >= 0
    if (former := feedback.replaces) is not None:
        is_in_bounds = _are_within_bounds(argument, former)
        has_views = jnp.asarray(parts)[0, cells, 0] > 0
        valid &= is_in_bounds & has_views
        valid &= (num_decays == 0) | _are_weightless(argument, former)
    return cells, valid


@kernel()
def _added(
    argument: PolicyArgument,
    parts: AnyArray,
    shared: OptionalArray,
    num_decays: Numbers,
    feedback: Feedback,
) -> tuple[Array, OptionalArray, Array]:
    """Return the new totals and shared sums, and the number of rows that were rejected.

    This is the compiled update, for feedback that is traced or that stays on an accelerator.
    """
    _, rewards, contexts, where, frequencies, _, replaces, exposure = feedback
    rewards, replaces = jax.tree.map(as_float, (rewards, replaces))
    feedback = feedback._replace(rewards=rewards, replaces=replaces)
    cells, valid = _cells_and_validity(argument, parts, num_decays, feedback)
    rejected = ~valid if where is None else where & ~valid
    used = valid if where is None else where & valid

    # A row that is not used goes to a cell past the last, and its values, even NaN, become 0.
    cells = jnp.where(used, cells, argument.policy._num_cells)
    rows = Feedback(None, rewards, None, None, frequencies, None, replaces, exposure)  # type: ignore[arg-type]
    rows = jax.tree.map(lambda values: jnp.where(used, values, 0), rows)
    if contexts is not None:
        rows = rows._replace(contexts=jnp.where(used[:, None], contexts, 0))

    @in_float64
    def add(argument: PolicyArgument, old: PyTree, cells: Array, rows: Feedback) -> PyTree:
        """Add the cleaned rows to ``old``, which is the totals and the shared sums."""
        parts, shared = old
        rows = jax.tree.map(lambda array: array.astype(jnp.float64), rows)
        rows = rows._replace(arms=cells)
        policy = argument.in_float64()
        if shared is not None:
            shared = _plus(shared, _shared_sums_of(policy, rows), rows)
        return _plus(parts, _sums_of(policy, rows), rows), shared

    totals, shared = add(argument, (parts, shared), cells, rows)
    return totals, shared, rejected.sum(0, dtype=jnp.int32)
