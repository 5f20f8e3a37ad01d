"""A policy's state, which is running sums for each arm, and how to decay, merge and reorder it.

The sums, or *totals*, have a row for each *cell*: one arm of one *group* (a separate bandit). Each
sum is stored as two float32 *parts* along a first axis, which ``join_totals`` adds up in float64.
*Shared* sums belong to no arm, and are stored likewise. To *decay* is to scale the sums down, which
forgets old rewards.

A *shard* is a copy of a state that learns on its own, to be merged with others later. A *period* is
a span such as a day, and the latest ones may keep their own sums beside the totals.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.execution.placement import brought_back, stays_on_device
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.settings import entry_points
from jaxboot._core.execution.wide import in_float64
from jaxboot._core.tree import Tree, static
from jaxboot._core.types import (
    AnyArray,
    Flag,
    Numbers,
    OptionalArray,
    PyTree,
    is_traced,
    namespace,
)
from jaxboot.bandits.policies import totals as _totals
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.policies.names import UNKNOWN, Names, Retired


class Backlog:
    """Totals that have yet to take in some rows, which they do when they are first read.

    A state never changes, so each update would otherwise copy the sums of the whole catalogue. A
    *batch* is one update's *rows* of feedback, each an arm and its reward. ``work`` holds the
    totals so far, the batches that wait and their number of rows. ``add(parts, batches)`` returns
    new totals with those batches in them.
    """

    def __init__(
        self,
        parts: np.ndarray,
        batches: tuple[PyTree, ...],
        size: int,
        add: Callable[..., np.ndarray],
    ) -> None:
        """Hold ``batches``, of ``size`` rows in all, until ``add`` is asked to put them in."""
        self.work = parts, batches, size  # one attribute, so that a thread sees all of it or none
        self._add = add

    def settled(self) -> np.ndarray:
        """Add any batches that wait, keep the result, and return it.

        Reading a state's ``_totals`` calls this, so no reader sees sums that are out of date.
        """
        parts, batches, _ = self.work
        if batches:
            parts = self._add(parts, batches)
            self.work = parts, (), 0
        return parts


class Periods(NamedTuple):
    """The latest periods' own sums, in a ring, by which arms are compared within periods.

    A period is *open* while it has its own sums, and *closed* once a newer one has taken its slot.
    """

    parts: AnyArray  # (2, (1 + open periods) x cells, sums), as if each period were a group
    codes: AnyArray  # (remembered periods, 2): the two words of each one's label
    num_seen: Numbers  # how many periods there have been, open or closed


@entry_points
class State(Tree):
    """What a policy has learnt: a pytree of fixed size."""

    _totals: AnyArray  # (2, cells, sums); a cell's first sum is its count
    num_rejected: AnyArray
    """Rows of feedback that were left out: of retired arms, or bad ones under ``jit``."""
    _owner: tuple[tuple[str, Any], ...] = static()  # the settings of the policy that made it
    feature_names: tuple[str, ...] | None = static(default=None)
    """The columns of the first data frame of contexts that it learnt from."""
    _names: Names | None = static(default=None)
    _retired: Retired = static(default=Retired())  # removed arms, whose late rewards are no error
    _num_decays: Numbers = 0  # by which merge tells that a shard no longer holds all of its base
    _shared: OptionalArray = None  # (2, sums), of those that belong to no arm
    _periods: Periods | None = None

    @cached_property
    def _last_fit(self) -> list[tuple[Any, Any]]:
        """A place for the policy that last served from this state, and for its fit.

        Decisions outside ``jit`` keep the fitted posterior here, so that each need not fit it
        again. It is a list because the state is frozen, and as it is no field, a new state starts
        without it.
        """
        return [(None, None)]

    def __getstate__(self) -> dict[str, Any]:
        """Settle any backlog, and drop the cached fit, before the state is pickled or copied.

        The copy then holds plain sums, and not the policy that those two refer to.
        """
        return vars(self._replace(_totals=self._totals))

    def _before_backlog(self) -> "State":
        """Return the state without its waiting rows, for checks that should not force them in."""
        return self._replace(_totals=self._totals_before_backlog)

    @property
    def _totals_before_backlog(self) -> AnyArray:
        """The totals without any rows that wait, which have the right shape, type and device."""
        return self._backlog[0]

    @property
    def _backlog(self) -> tuple[Any, tuple[PyTree, ...], int]:
        """The totals as they are stored, the batches that wait, and the number of their rows."""
        totals = vars(self)["_totals"]  # reading the attribute itself would add those batches
        return totals.work if type(totals) is Backlog else (totals, (), 0)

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


def _settled_totals(state: State) -> AnyArray:
    """Read ``State._totals``, first adding any rows that wait in a backlog."""
    totals = vars(state)["_totals"]
    return totals.settled() if type(totals) is Backlog else totals


# Whatever reads the field, JAX included, finds an array there.
State._totals = property(_settled_totals, lambda state, totals: state._set("_totals", totals))  # type: ignore[assignment]


def with_parts(state: State, parts: AnyArray, shared: OptionalArray) -> State:
    """Return the state with new sums. Totals that were committed to a device stay on it.

    Whatever computes new sums in NumPy stores them through this, so that the state does not leave
    the device on which the user put it.
    """
    if isinstance(state._totals, jax.Array) and state._totals.committed:
        parts = jax.device_put(parts, state._totals.sharding)
    return state._replace(_totals=parts, _shared=shared, num_rejected=np.array(state.num_rejected))


def rearranged(state: State, policy: RewardModel) -> State:
    """Return the state with the policy's named arms, in its order.

    A name keeps its sums, a new name starts from 0, and one that the policy lacks is retired.

    It serves ``with_arms``, and the loading of a file whose arms are in another order.
    """
    old = cast(Names, state._names)
    new = cast(Names, policy._names)
    places = np.array([old.places.get(name, UNKNOWN) for name in new.all])

    def moved(parts: AnyArray) -> AnyArray:
        """Put stored sums in the new arms' order, within each group or period."""
        by_arm = np.asarray(parts).reshape(2, -1, len(old), policy.num_sums)
        kept = np.where(places[:, None] == UNKNOWN, 0, by_arm[:, :, places])
        return kept.reshape(2, -1, policy.num_sums)

    if (periods := state._periods) is not None:
        state = state._replace(_periods=periods._replace(parts=moved(periods.parts)))
    retired = state._retired.after_change(old, new)
    state = with_parts(state, moved(state._totals), state._shared)
    return state._replace(_owner=policy._owner, _names=new, _retired=retired)


def is_on_host(*trees: PyTree) -> bool:
    """Tell whether NumPy may work on these arrays: no trace is on, and none stays on a device.

    An array stays if it is too large to leave its accelerator. If none does, decay, merging and the
    work on periods use NumPy, which has float64 and compiles nothing.
    """
    return runs_now(trees) and not stays_on_device(trees)


def scaled(state: State, factors: AnyArray) -> State:
    """Multiply a state's sums by ``factors``, which is one number or one for each cell.

    The shared sums take the largest factor, so that they still hold all of every arm's rows. Under
    a trace, factors outside [0, 1] leave the sums alone and add one to ``num_rejected``.

    This is the work of ``decay``, and of ``reset``, whose factors are 0 and 1.
    """
    xp = np if is_on_host(state, factors) else jnp
    forgets = (factors < 1).any() & ((factors >= 0) & (factors <= 1)).all()
    state = state._replace(_num_decays=xp.asarray(state._num_decays) + forgets)
    if state._periods is not None:
        state = state._replace(_periods=_scaled_periods(state, state._periods, factors))
    if xp is np:
        totals = _totals.join_totals(np.asarray(state._totals)) * factors.reshape(-1, 1)
        shared = state._shared
        if shared is not None:
            shared = _totals.split_totals(_totals.join_totals(np.asarray(shared)) * factors.max())
        return with_parts(state, _totals.split_totals(totals), shared)
    totals, valid = _scaled_in_jax(state._totals, *_in_two_parts(factors))
    if state._shared is not None:
        slowest = jnp.where(valid, factors.max(), 1)
        shared, _ = _scaled_in_jax(state._shared[:, None], *_in_two_parts(slowest))
        state = state._replace(_shared=shared[:, 0])
    return state._replace(_totals=totals, num_rejected=state.num_rejected + ~valid)


def _scaled_periods(state: State, periods: Periods, factors: AnyArray) -> Periods:
    """Scale each period's own sums, by treating them as the totals of a state with more groups.

    They are a part of the totals, and so must decay in step with them.
    """
    if factors.ndim:
        factors = namespace(factors).tile(factors, periods.parts.shape[1] // factors.size)
    as_state = state._replace(_totals=periods.parts, _periods=None)
    return periods._replace(parts=scaled(as_state, factors)._totals)


def _in_two_parts(factors: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Split factors into two float32 parts, since one alone would round 1 - 1e-9 to 1.

    The compiled decay takes them in this form, since JAX narrows a float64 argument unless x64 mode
    is on.
    """
    high = factors.astype(np.float32)
    return high, (factors - high).astype(np.float32)


@kernel()
def _scaled_in_jax(parts: AnyArray, high: AnyArray, low: AnyArray) -> tuple[Array, Flag]:
    """Return ``parts`` times the factors ``high + low``, and whether all those lie in [0, 1].

    If they do not, ``parts`` is returned as it was.

    This is the decay under a trace or on an accelerator, where a bad factor cannot raise.
    """
    valid = ((high >= 0) & (high <= 1)).all()

    @in_float64
    def scale(parts: Array, factors: Array) -> Array:
        """Multiply each cell's sums by its factor in float64. Both come as two parts."""
        return _totals.split_totals(
            _totals.join_totals(parts) * _totals.join_totals(factors).reshape(-1, 1)
        )

    return jnp.where(valid, scale(parts, jnp.stack([high, low])), parts), valid


def check_base(states: tuple[State, ...], base: State) -> None:
    """Raise unless every shard still holds all the data of ``base``, from which it began.

    A merge subtracts the surplus copies of ``base``, and would take too much from a shard that has
    been decayed or reset.
    """
    for state in states:
        decayed = int(state._num_decays) != int(base._num_decays)
        if decayed or (state.counts < base.counts * (1 - 1e-12)).any():
            raise ValueError(
                "A shard holds less data from base than base does, so it cannot be counted once. "
                "Decay and reset after merging."
            )


def pooled(states: tuple[State, ...], base: State | None) -> State:
    """Return the sum of some shards. Their periods are left for ``merge_periods`` to combine.

    If all n shards began from ``base``, it is subtracted n - 1 times, so that it counts once.
    """
    terms = list(states)
    coefficients = [1] * len(states)
    if base is not None:
        terms.append(base)
        coefficients.append(1 - len(states))

    def combine(values: Iterable[AnyArray]) -> Numbers:
        """Add up a value of each shard, less the surplus copies of the base's."""
        return sum(factor * value for factor, value in zip(coefficients, values, strict=True))

    def add(parts_of_each: list[AnyArray]) -> AnyArray:
        """Combine the states' stored sums in float64, and split the result into parts again."""
        return _totals.split_totals(combine(map(_totals.join_totals, parts_of_each)))

    features = {state.feature_names for state in terms} - {None}
    if len(features) > 1:
        raise ValueError(
            f"These states learnt from other columns, or in another order: {features}."
        )
    xp = np if is_on_host(terms) else jnp
    merged = states[0]._replace(
        feature_names=next(iter(features), None),
        _retired=Retired(name for state in terms for name in state._retired.in_order),
        _num_decays=xp.asarray([state._num_decays for state in terms]).max(),
    )
    totals = [state._totals for state in terms]
    shared = [state._shared for state in terms if state._shared is not None]
    if xp is np:
        num_rejected = combine(np.asarray(state.num_rejected) for state in terms)
        merged = merged._replace(num_rejected=num_rejected)
        totals, shared = jax.device_get((totals, shared))
        return with_parts(merged, add(totals), add(shared) if shared else None)
    add_in_jax = in_float64(add)  # traced with x64 mode on
    return merged._replace(
        _totals=add_in_jax(totals),
        _shared=add_in_jax(shared) if shared else None,
        num_rejected=combine(state.num_rejected for state in terms),
    )
