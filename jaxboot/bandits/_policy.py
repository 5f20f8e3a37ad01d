"""What the policies share: serving, learning, pooling and saving."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxboot._core import archive
from jaxboot._core.arrays import as_numbers, check_row_order
from jaxboot._core.hardware import poll_briefly
from jaxboot._core.mode import Mode
from jaxboot._core.options import (
    as_probabilities,
    central_levels,
    check_range,
    check_size,
    whole_number,
)
from jaxboot._core.report import Summary
from jaxboot._core.residence import is_resident
from jaxboot._core.settings import entry_points
from jaxboot._core.types import AnyArray, Data, is_traced, namespace
from jaxboot.bandits import _requests, _serving, _state
from jaxboot.bandits._model import RewardModel
from jaxboot.bandits._requests import LARGEST_VALUE
from jaxboot.bandits._state import State
from jaxboot.random import Key, as_argument

_FORMAT = 1
_DRAWS_A_SUMMARY = 2**14


class Decision(NamedTuple):
    """The chosen arms, and the probability with which each was really chosen."""

    arm: Array
    propensity: Array | None


@entry_points
class Policy(RewardModel):
    """A way to choose arms and learn from rewards, such as ``Thompson``.

    For one of your own, subclass it and define ``increments``, ``posterior`` and ``draw``. A
    subclass is a frozen dataclass of options, and its state is sums, which is what gives it
    ``merge``, ``decay``, ``reset`` and ``save``.

    Every method but ``summary``, ``save`` and ``load`` works under ``jit``, ``vmap`` and ``scan``.

    Args:
        floor: The least share of decisions that is spread evenly over the allowed arms.
        num_draws: Posterior draws behind a batch's propensities.

    >>> policy = jb.bandits.Thompson(3, bounds=(0, 1))
    >>> state = policy.update(policy.init(), [0, 1, 1], [0, 1, 1])
    >>> state.counts
    array([1., 2., 0.])
    >>> policy.choose(0, state, 5).arm.shape
    (5,)
    """

    def init(self) -> State:
        """The state with no data."""
        size = self.num_arms * self.num_sums
        check_size("The state", size, 2**28, "Use fewer arms, features or grid points.")
        xp = Mode.of().xp
        totals = xp.zeros((2, self.num_arms, self.num_sums), np.float32)
        return State(totals, xp.zeros((), np.int32), self._owner)

    def choose(
        self,
        key: Key,
        state: State,
        num_decisions: int | None = None,
        *,
        contexts: Data = None,
        mask: Data = None,
        propensities: bool = True,
    ) -> Decision:
        """Choose an arm for each decision.

        Args:
            num_decisions: By default one for each row of ``contexts`` or ``mask``, or else a
                single decision with no batch axis.
            contexts: For ``Linear``: a row of features for each decision, or one for all.
            mask: True for the arms that may be chosen, for the batch or for each row. Under
                ``jit``, a row with no such arm, or with a bad context, gets arm -1.
            propensities: If false, they are None, and a decision costs one draw.
        """
        contexts, mask, count = self._read_request(state, contexts, mask, num_decisions)
        if propensities:
            self._check_shared_draws(contexts)
        key = as_argument(key)
        request = self, key, state, contexts, mask, count, propensities
        if count is None:
            decision = Decision(*_serving.choose(*request))
            poll_briefly(decision.arm)
            return decision
        if count and is_traced(key, state, contexts, mask):
            return Decision(*_serving.choose(*request))

        size = _requests.padded_size(count)
        contexts, mask = (_requests.pad_rows(table, size) for table in (contexts, mask))
        chosen = _serving.choose(self, key, state, contexts, mask, size, propensities)
        return Decision(*jax.tree.map(functools.partial(_first_rows, count), chosen))

    def probabilities(
        self, key: Key, state: State, *, contexts: Data = None, mask: Data = None
    ) -> Array:
        """Each arm's propensity, as ``choose`` would log it with the same key."""
        contexts, mask, count = self._read_request(state, contexts, mask, None)
        self._check_shared_draws(contexts)
        check_size("The probabilities", (count or 1) * self.num_arms, 2**30, "Take fewer rows.")
        return _serving.probabilities(self, as_argument(key), state, contexts, mask)

    def update(
        self, state: State, arms: Data, rewards: Data, *, contexts: Data = None, where: Data = None
    ) -> State:
        """Learn from rewards, of any arms and in any order.

        Under ``jit``, pad ragged batches to a fixed size and mark the real rows with ``where``.
        """
        self._check(state)
        rows = self._read_contexts(state, contexts)
        # Names are part of the state's structure, which a traced loop may not change.
        if rows is not None and state.feature_names is None and not is_traced(state):
            state = state._replace(feature_names=_requests.feature_names(contexts))
        check_row_order({"arms": arms, "rewards": rewards, "contexts": contexts, "where": where})
        feedback = _requests.read_feedback(
            arms, rewards, rows, where, self.num_arms, self.reward_bounds()
        )
        if is_traced(feedback, state):
            return _state.add_feedback(self, state, feedback)
        add = _state.add_on_device if is_resident(feedback, state) else _state.add_on_host
        return add(self, state, feedback)

    def reset(self, state: State, arms: Data) -> State:
        """Forget one arm or several, given as numbers or as a mask, to reuse their slots."""
        self._check(state)
        chosen = as_numbers("arms", _requests.by_arm(arms, self.num_arms))
        if chosen.dtype != bool:
            _requests.check_arms(chosen, self.num_arms)
            chosen = namespace(chosen).isin(np.arange(self.num_arms), chosen)
        if chosen.shape != (self.num_arms,):
            raise ValueError(f"A mask of arms needs shape ({self.num_arms},), not {chosen.shape}.")
        return self.decay(state, 1 - chosen.astype(np.float32))

    def decay(self, state: State, factor: Data) -> State:
        """Multiply the weight of the data so far, but not of the prior, by ``factor``.

        ``factor`` is one number between 0 and 1, or one for each arm.
        """
        self._check(state)
        factors = as_probabilities("factor", _requests.by_arm(factor, self.num_arms))
        if factors.shape not in ((), (self.num_arms,)):
            raise ValueError(f"factor must be one number or one an arm, not shape {factors.shape}.")
        # Two float32 parts carry a factor such as 1 - 1e-9, which one would round to 1.
        high = factors.astype(np.float32)
        return _state.scale_data(state, high, (factors - high).astype(np.float32))

    def merge(self, *states: State, base: State | None = None) -> State:
        """Pool what several shards have learnt.

        Shards that all began from ``base`` each hold its data, so pass it to count that once.
        """
        if not states:
            raise TypeError("merge needs at least one state.")
        for state in states if base is None else (*states, base):
            self._check(state)
        checkable = base is not None and not is_traced(states, base)
        if checkable and any((s.counts < base.counts * (1 - 1e-12)).any() for s in states):  # type: ignore[union-attr]
            raise ValueError("A shard has less data than base. Decay and reset after merging.")
        return _state.pool(states, base)

    def summary(
        self, key: Key, state: State, level: float = 0.95, *, context: Data = None
    ) -> Summary:
        """Each arm's count, posterior mean and interval, and probability of being the best.

        ``Linear`` needs the ``context`` at which to compare the arms.
        """
        self._check(state)
        levels = central_levels(level)
        row = self._read_contexts(state, context)
        if row is not None and row.ndim != 1:
            raise ValueError(f"context must be one row of features, not shape {row.shape}.")
        advice = "Read state.counts, or summarise a policy with fewer arms."
        check_size("The summary's draws", self.num_arms * _DRAWS_A_SUMMARY, 2**29, advice)
        draws = np.asarray(
            _serving.draw_values(self, as_argument(key), state, row, _DRAWS_A_SUMMARY)
        )
        best = draws == draws.max(0)
        shares, (origin, scale) = 1 / (best.sum(0) * _DRAWS_A_SUMMARY), self.origin_and_scale()
        rows = []
        for own, won in zip(draws, best, strict=True):
            values = origin + scale * own.astype(float)
            rows.append(
                (values.mean(), *np.quantile(values, levels), shares[won].sum(), values.std())
            )
        mean, low, high, chance, sd = np.transpose(rows)
        columns = {"count": state.counts, "mean": mean, "low": low, "high": high}
        columns["probability_best"] = chance
        title = f"{type(self).__name__} posterior of each arm; {100 * level:g}% intervals"
        notes = [f"Rejected rows: {int(state.num_rejected):,}."] * bool(state.num_rejected)
        return Summary(title, [f"arm {i}" for i in range(self.num_arms)], columns, notes, sd)

    def save(self, path: archive.PathLike, state: State) -> None:
        """Write one state to ``path``. If that fails, any file already there is left whole."""
        self._check(state)
        arrays = {"totals": state._totals, "num_rejected": state.num_rejected}
        names = {"feature_names": state.feature_names} if state.feature_names else {}
        self._restore(arrays | names)  # a state that could not be loaded must not replace one
        archive.save(path, _FORMAT, dict(self._owner), arrays | names)

    def load(self, path: archive.PathLike) -> State:
        """Read a state that a policy with the same arms and reward settings saved."""
        arrays = archive.load(path, _FORMAT, dict(self._owner))
        with archive.refusing_damage(path):
            return self._restore(arrays)

    def _restore(self, arrays: dict[str, AnyArray]) -> State:
        archive.check_array("totals", arrays["totals"], "f", (2, self.num_arms, self.num_sums))
        archive.check_array("num_rejected", arrays["num_rejected"], "iu", ())
        names = tuple(map(str, arrays.get("feature_names", ()))) or None
        if names:
            archive.check_array("feature_names", names, "U", (self.context_size or 0,))
        state = State(arrays["totals"], arrays["num_rejected"], self._owner, names)
        if state.counts.min() < -1e-6:
            raise ValueError("An arm has a negative count.")
        return state

    @functools.cached_property
    def _owner(self) -> tuple[tuple[str, Any], ...]:
        return tuple(
            ({"kind": type(self).__name__, "num_arms": self.num_arms} | self.settings()).items()
        )

    def _read_contexts(self, state: State, contexts: Data) -> AnyArray:
        return _requests.read_contexts(contexts, self.context_size, state.feature_names)

    def _read_request(
        self, state: State, contexts: Data, mask: Data, count: int | None
    ) -> tuple[AnyArray, AnyArray, int | None]:
        """The contexts, the mask, and how many decisions they or ``count`` call for."""
        self._check(state)
        if getattr(contexts, "ndim", 1) == getattr(mask, "ndim", 1) == 2:
            check_row_order({"contexts": contexts, "mask": mask})
        contexts, mask = (
            self._read_contexts(state, contexts),
            _requests.read_mask(mask, self.num_arms),
        )
        if contexts is not None:
            check_range("contexts", contexts, -LARGEST_VALUE, LARGEST_VALUE)
            # A copy, as JAX may read it after this call returns and the caller reuses the array.
            contexts = contexts.astype(np.float32)
        counts = {len(table) for table in (contexts, mask) if table is not None and table.ndim == 2}
        if count is not None:
            counts.add(whole_number("num_decisions", count, least=0, most=2**30))
        if len(counts) > 1:
            raise ValueError(f"num_decisions and the rows of contexts and mask differ: {counts}.")
        return contexts, mask, counts.pop() if counts else None

    def _check_shared_draws(self, contexts: AnyArray) -> None:
        if contexts is None:
            advice = "Lower num_draws, or pass propensities=False."
            check_size(
                "The draws behind propensities", self.num_arms * self.num_draws, 2**29, advice
            )

    def _check(self, state: State) -> None:
        if not isinstance(state, State):
            raise TypeError(f"state must come from policy.init(), not be {type(state).__name__}.")
        if state._owner != self._owner:
            archive.check_owner("The state", dict(state._owner), dict(self._owner))
        if state._totals.ndim != 3:
            raise ValueError("state holds a batch of bandits. Map over it with jax.vmap.")


def _first_rows(count: int, array: Array) -> Array:
    """Slicing a concrete array on its device would compile once for every length."""
    if count == len(array) or is_traced(array) or is_resident(array):
        return array if count == len(array) else array[:count]
    return jax.device_put(np.asarray(array)[:count], array.device if array.committed else None)
