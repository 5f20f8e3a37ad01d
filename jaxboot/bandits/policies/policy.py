"""The public calls that every policy shares: choosing, learning, merging, summarising and saving.

``Policy`` checks its arguments and hands the work on. A subclass supplies the mathematics, through
the hooks of ``RewardModel``. To *serve* is to answer a ``Request``, which holds the contexts, mask,
candidates and groups of a batch of decisions. That goes one of two ways. Outside ``jit`` on a CPU,
*eager* serving fits the posterior once, keeps the fit with the state, and ranks draws in NumPy.
Otherwise one compiled *kernel* does it all. A kernel takes the policy as a ``PolicyArgument``,
which holds its numeric options as arrays, so that new values compile nothing.

Each new shape would compile a new program, so batches, candidates and named arms are padded with
*spare* entries to a few standard sizes, and the answers are cut back.

A state's *totals* are its sums of rewards. They are stored as two float32 *parts*, with axes (part,
cell, sum), where a *cell* is one arm of one *group* (a separate bandit). A *slate* is a decision
that shows several arms, each in its own *place*. A *propensity* is the chance with which an arm was
chosen.
"""

import functools
from contextlib import nullcontext
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jaxboot._core import archive
from jaxboot._core.execution.capacity import tight_capacity
from jaxboot._core.execution.hardware import poll_briefly, runs_now
from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.placement import colocated, stays_on_device
from jaxboot._core.execution.programs import LAPACK_LOCK
from jaxboot._core.execution.settings import entry_points
from jaxboot._core.inputs.alignment import check_column_order, check_row_order
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import as_probabilities, central_levels, check_size, whole_number
from jaxboot._core.printing import Summary
from jaxboot._core.types import AnyArray, Data, OptionalArray, PyTree, is_traced, namespace
from jaxboot.bandits.policies import feedback as _feedback
from jaxboot.bandits.policies import learning, periods, saving, summary
from jaxboot.bandits.policies import state as _state
from jaxboot.bandits.policies.argument import PolicyArgument
from jaxboot.bandits.policies.inputs import check_numbers, feature_names, read_contexts
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.policies.names import Names, by_arm, by_row_number, entries_of
from jaxboot.bandits.policies.state import State
from jaxboot.bandits.serving import decisions, eager, regressions, requests, snapshot
from jaxboot.bandits.serving.chosen import Decision
from jaxboot.bandits.serving.lottery import FEW_CANDIDATES
from jaxboot.bandits.serving.posterior import PosteriorFit
from jaxboot.bandits.serving.requests import Request
from jaxboot.bandits.serving.snapshot import Snapshot
from jaxboot.random import Key, as_argument


@entry_points
class Policy(RewardModel):
    """A way to choose arms and learn from rewards, such as ``Thompson``.

    For one of your own, subclass it and define ``increments``, ``posterior`` and ``draw``. A
    subclass is a frozen dataclass of options, and its state is sums, which is what gives it
    ``merge``, ``decay``, ``reset`` and ``save``.

    Every method but ``snapshot``, ``with_arms``, ``save`` and ``load`` works under ``jit``,
    ``vmap`` and ``scan``. There arms are numbers, even if they have names.

    Args:
        num_arms: A count, or the arms' names: strings, or integers such as item ids.
        num_groups: Makes this many separate bandits with the same arms, in one state.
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
        """Return the state with no data."""
        size = self._num_cells * self.num_sums
        check_size("The state", size, 2**28, "Use fewer arms, groups, features or grid points.")
        xp = Mode.of().xp  # `jax.numpy` under a trace, and otherwise NumPy
        totals = xp.zeros((2, self._num_cells, self.num_sums), np.float32)
        return State(
            totals,
            xp.zeros((), np.int32),
            self._owner,
            None,
            self._names,
            _num_decays=xp.zeros((), np.int32),
            _shared=self._empty_shared(xp),
        )

    def choose(
        self,
        key: Key,
        state: State,
        num_decisions: int | None = None,
        *,
        slate_size: int | None = None,
        candidates: Data = None,
        groups: Data = None,
        contexts: Data = None,
        mask: Data = None,
        propensities: bool = True,
    ) -> Decision:
        """Choose an arm, or a slate of distinct arms, for each decision.

        Each of ``candidates``, ``groups``, ``contexts`` and ``mask`` has a row for each decision,
        or is one for them all. A place that no arm is left to fill gets arm -1, and the name None.

        Args:
            num_decisions: By default one for each row, or else one with no batch axis.
            slate_size: How many arms each decision shows, best first.
            candidates: The arms to choose among. Rows may differ in length, or be padded with -1
                or, among names, None.
            groups: With ``num_groups``, the number of each decision's bandit.
            contexts: For ``Linear``, the features.
            mask: True for the arms that may be chosen.
            propensities: If false they are None, which is faster.
        """
        request, slate_size = self._request(state, slate_size, contexts, mask, candidates, groups)
        if propensities:
            request.check_draws(self, slate_size)  # refuses a table of draws too large to hold
        count = request.num_decisions(num_decisions, slate_size)
        totals = state._totals_before_backlog  # which tells where the state lies
        is_eager = eager.applies(self, key, totals, request)
        is_a_habit = (
            is_eager
            and self._gains_by_a_kernel(key, state)
            and self._habit.includes(request, count, slate_size, propensities)
        )
        if is_eager and not is_a_habit:
            inputs = self._for_eager_serving(key, state, request.with_rows(count or 1))
            chosen = eager.choose(*inputs, count or 1, slate_size or 1, propensities)
            # The answer has axes (decision, place), and loses those that were not asked for.
            rows = 0 if count is None else slice(count)
            places = 0 if slate_size is None else slice(None)
            index = rows, places
            return Decision.among(self._names, index_and_deliver(chosen, index, totals, key))
        size = count
        # A batch of a fixed size needs no padding, unless it is empty.
        has_fixed_size = is_a_habit or is_traced(key, state, request)
        if count is not None and (count == 0 or not has_fixed_size):
            size = requests.padded_size(count)
            request = request.with_rows(size)
        inputs = self._for_a_kernel(key, state, request)
        chosen = decisions.choose(*inputs, size, slate_size, propensities)
        if count is None:
            # A lone decision is ready sooner than a blocked read would wake, so spin for it.
            poll_briefly(chosen[0])
        elif count != size:
            chosen = jax.tree.map(functools.partial(index_on_host, slice(count)), chosen)
        return Decision.among(self._names, chosen)

    def snapshot(self, key: Key, state: State) -> Snapshot:
        """Draw from the posterior once, so that single requests can be answered in microseconds.

        Take a new one, with a new key, whenever the state has learnt enough to matter.
        """
        self._check(state)
        if self.context_size is not None:
            raise TypeError(f"{type(self).__name__} has contexts, and so no snapshot. Use choose.")
        if not runs_now(key, state):  # a trace is on
            raise TypeError("A snapshot is taken outside jit. Under jit, use choose.")
        is_eager = eager.applies(self, state)
        known = self._fit(state) if is_eager else self._totals_to_serve(state)
        return snapshot.take_snapshot(self, state, self._for_serving, key, known)

    def probabilities(
        self,
        key: Key,
        state: State,
        *,
        slate_size: int | None = None,
        candidates: Data = None,
        groups: Data = None,
        contexts: Data = None,
        mask: Data = None,
    ) -> Array:
        """Each arm's propensity, as ``choose`` would log it with the same key, up to rounding.

        With ``candidates`` it is each candidate's. A slate adds a last axis of positions.
        """
        request, slate_size = self._request(state, slate_size, contexts, mask, candidates, groups)
        request.check_draws(self, slate_size)
        width = request.width(self.num_arms)
        rows = request.num_decisions(None, slate_size) or 1
        check_size("The probabilities", rows * width * (slate_size or 1), 2**30, "Take fewer rows.")
        # This cuts off the spare candidates, which lie on the axis before a slate's places.
        index = (..., slice(width), slice(None)) if slate_size else (..., slice(width))
        totals = state._totals_before_backlog  # which tells where the state lies
        if not eager.applies(self, key, totals, request):
            inputs = self._for_a_kernel(key, state, request)
            return index_on_host(index, decisions.probabilities(*inputs, slate_size))
        table = eager.probabilities(*self._for_eager_serving(key, state, request), slate_size)
        return index_and_deliver(table, index, totals, key)

    def update(
        self,
        state: State,
        arms: Data,
        rewards: Data,
        *,
        frequencies: Data = None,
        groups: Data = None,
        contexts: Data = None,
        where: Data = None,
        replaces: Data = None,
        position_weights: Data = None,
        period: Data = None,
    ) -> State:
        """Learn from rewards, of any arms and in any order, and return the new state.

        A reward of an arm that has been retired is left out, and counted in ``num_rejected``.

        Args:
            arms: An entry for each decision, or a row for each slate.
            rewards: One for each entry, or one for all.
            frequencies: How often this very reward was seen; the reward is not a mean. Slates may
                have one for each place.
            where: False for entries to ignore, such as the padding of a batch under ``jit``.
            replaces: The reward that these views were first logged with, such as 0 for a click that
                came late. They are not counted again. After a decay, only 0 can be replaced.
            position_weights: The chance that each place of a slate is seen.
            period: When these views happened, such as the day: one label, or one for each
                decision. Arms are then compared within periods.
        """
        self._check(state)
        options = frequencies, groups, contexts, where, replaces, position_weights, period
        if all(option is None for option in options):
            # One plain, valid reward skips the general checks. Anything else gives None.
            single = _feedback.read_one(self, arms, rewards)
            if single is not None:
                return learning.learn(self, self._for_learning, state, single)
        # Reading the totals would force in the rows that wait, so the checks look at this instead.
        form = state._before_backlog()
        context_rows = self._read_contexts(contexts, form)
        # Feature names are part of the state's structure, which a traced loop may not change.
        if context_rows is not None and state.feature_names is None and not is_traced(form):
            state = state._replace(feature_names=feature_names(contexts))
        columns = {
            "arms": arms,
            "rewards": rewards,
            "frequencies": frequencies,
            "groups": groups,
            "replaces": replaces,
        }
        # Arguments are paired by position, so these refuse tables whose labels pair otherwise.
        check_row_order(columns | {"contexts": contexts, "where": where, "period": period})
        check_column_order(columns | {"where": where})
        feedback, num_retired = _feedback.read(
            self, form, context_rows, where, position_weights=position_weights, **columns
        )
        if period is None:
            state = learning.learn(self, self._for_learning, state, feedback)
        else:
            state = periods.learn(self, self._for_learning, state, feedback, period, np.shape(arms))
        if num_retired:
            state = state._replace(num_rejected=state.num_rejected + np.int32(num_retired))
        return state

    def _read_contexts(self, contexts: Data, state: State) -> AnyArray:
        """Return an update's contexts as an array, with columns in the state's order.

        That is the order of the named columns that the state first learnt from. ``Hybrid``
        overrides this, to take a table of features for each slate.
        """
        return read_contexts(contexts, self.context_size, state.feature_names)

    def with_arms(self, state: State, names: Data, *, prior: Data = None) -> tuple[Self, State]:
        """A policy and a state for these arms, which keep what was known of each name.

        A new name starts from the prior, and one that is left out is retired and forgotten. If the
        policy has a prior for each arm, pass one for each of the new ``names``.

        >>> policy = jb.bandits.Thompson(["red", "green"])
        >>> state = policy.update(policy.init(), ["red", "green", "green"], [0, 1, 1])
        >>> policy, state = policy.with_arms(state, ["green", "blue"])
        >>> state.counts
        array([2., 0.])
        """
        self._check(state)
        if self._names is None or is_traced(state):
            raise TypeError(
                "with_arms works outside jit, on a policy that was made with names, such as "
                'Thompson(["red", "green"]).'
            )
        named = Names(names)
        if type(named.all[0]) is not type(self._names.all[0]):
            raise TypeError(f"The arms have names such as {self.arms[0]!r}, not {named.all[0]!r}.")
        policy = self._replace(_names=named, num_arms=len(named))
        old_prior = getattr(self, "prior", "")
        if prior is not None:
            if not hasattr(self, "prior"):
                raise TypeError(f"{type(self).__name__} takes no prior.")
            policy = policy._replace(prior=prior)
            policy.__post_init__()  # which reads and checks the prior, as for a new policy
        elif np.ndim(old_prior) == 2:  # it has a column for each arm
            if new := named.places.keys() - self._names.places.keys():
                raise ValueError(f"Each arm has its own prior, but not {new.pop()!r}. Pass prior=.")
            kept = self._names.numbers("names", names)
            policy = policy._replace(prior=np.asarray(old_prior)[:, kept])
        state = periods.with_room_for(self, state, policy._num_cells)
        # This moves each name's sums to its new position, with zeros for a new name.
        return policy, _state.rearranged(state, policy)

    def reset(self, state: State, arms: Data) -> State:
        """Forget one arm or several, in every group. ``arms`` may also be a mask."""
        self._check(state)
        if self._names is not None and runs_now(state, arms):
            is_mask = all(isinstance(entry, bool) for entry in entries_of(arms).ravel().tolist())
            if not is_mask:
                arms = self._names.numbers("arms", arms)
        chosen = as_numbers("arms", by_arm("arms", arms, self.num_arms, self._names))
        if chosen.dtype != bool:
            check_numbers("arms", chosen, self.num_arms)
            chosen = namespace(chosen).isin(np.arange(self.num_arms), chosen)
        if chosen.shape != (self.num_arms,):
            raise ValueError(f"A mask of arms needs shape ({self.num_arms},), not {chosen.shape}.")
        return self.decay(state, 1 - chosen.astype(np.float32))

    def decay(self, state: State, factor: Data) -> State:
        """Multiply the weight of the data so far by ``factor``. An idle arm returns to the prior.

        ``factor`` is between 0 and 1: one number, one for each arm, or a row for each group.
        """
        self._check(state)
        # Factors that are labelled by arm or by group are put in the state's order.
        in_order = by_arm("factor", by_row_number(factor), self.num_arms, self._names)
        factors = as_probabilities("factor", in_order)
        shape = self.num_groups or 1, self.num_arms
        if factors.shape not in ((), shape[1:], shape):
            raise ValueError(f"factor must be one number or one an arm, not shape {factors.shape}.")
        if factors.ndim:
            factors = namespace(factors).broadcast_to(factors, shape).ravel()
        return _state.scaled(state, factors)

    def merge(self, *states: State, base: State | None = None) -> State:
        """Pool what several shards have learnt. A shard is a state that learns on its own.

        Shards that all began from ``base`` each hold its data, so pass it to count that once.
        Such shards must not ``decay`` or ``reset``: do that after merging.
        """
        if not states:
            raise TypeError("merge needs at least one state.")
        for state in states if base is None else (*states, base):
            self._check(state)
        if base is not None and not is_traced(states, base):
            _state.check_base(states, base)
        merged = _state.pooled(states, base)
        if all(state._periods is None for state in states):
            return merged
        # The sums of each period, such as a day, are matched across the shards by its label.
        return periods.merge_periods(self, merged, states, base)

    def summary(
        self,
        key: Key,
        state: State,
        level: float = 0.95,
        *,
        context: Data = None,
        group: int | None = None,
    ) -> Summary:
        """Each arm's count, posterior mean and interval, chance of being best, and expected loss.

        ``Linear`` needs the ``context`` at which to compare, ``Hybrid`` a row of it for each arm,
        and groups need a ``group``.
        """
        levels = central_levels(level)
        draws = self._draws(key, state, context, group)
        return summary.summarise(self, state, draws, group, levels)

    def expected_loss(
        self, key: Key, state: State, *, context: Data = None, group: int | None = None
    ) -> AnyArray:
        """What keeping each arm for good would lose against the best, on each decision.

        Every other arm is given the benefit of a reward that it has not yet shown. A test may stop
        once some arm's loss is too small to matter. The options are those of ``summary``.

        >>> policy = jb.bandits.Thompson(2)
        >>> state = policy.update(policy.init(), [0, 1] * 500, [0, 0, 0, 1] * 250)
        >>> policy.expected_loss(0, state).round(1)
        array([0.5, 0. ])
        """
        return summary.expected_loss(self, state, self._draws(key, state, context, group))

    def _draws(self, key: Key, state: State, context: Data, group: Data) -> AnyArray:
        """Return the draws behind a summary, with axes (posterior, arm, draw).

        The first posterior is the policy's own. A second allows for rewards that are not yet seen.
        The draws are a NumPy array, unless they are traced.
        """
        count = summary.num_draws(self._for_serving.policy)
        advice = "Read state.counts, or summarise a policy with fewer arms."
        check_size("The summary's draws", self.num_arms * count, 2**29, advice)
        with LAPACK_LOCK if self.context_size else nullcontext():  # a regression is fitted here
            draws: AnyArray = self._draw_values(key, state, context, group, count)
            if not is_traced(draws):
                draws = np.asarray(draws)
        return draws[:, : self.num_arms]

    def _draw_values(self, key: Key, state: State, context: Data, group: Data, count: int) -> Array:
        """Draw ``count`` values of every arm, spare ones included, for one context or group.

        The result has the axes of ``_draws``. ``Hybrid`` overrides this, since its context has a
        row for each arm.
        """
        request, _ = self._request(state, None, contexts=context, groups=group)
        # `lengths` is empty unless the context or the group has an axis of decisions.
        if request.lengths:
            raise ValueError("A summary is of one group, and of one row of features as context.")
        return decisions.draw_values(*self._for_a_kernel(key, state, request), count)

    def save(self, path: archive.PathLike, state: State) -> None:
        """Write one state to ``path``. If that fails, any file already there is left whole."""
        self._check(state)
        saving.save(self, path, state)

    def load(self, path: archive.PathLike) -> State:
        """Read a state that a policy with the same arms and reward settings saved."""
        return saving.load(self, path)

    def _request(
        self,
        state: State,
        slate_size: int | None,
        contexts: Data = None,
        mask: Data = None,
        candidates: Data = None,
        groups: Data = None,
    ) -> tuple[Request, int | None]:
        """Check the arguments of a batch of decisions, and return its request and slate size.

        Choosing, the table of probabilities and a summary's draws all start here.
        """
        self._check(state)
        if slate_size is not None:
            slate_size = whole_number("slate_size", slate_size, most=self.num_arms)
        return requests.read(self, state, contexts, mask, candidates, groups), slate_size

    def _for_a_kernel(
        self, key: Key, state: State, request: Request
    ) -> tuple[PolicyArgument, Any, Any, Request]:
        """Return a serving kernel's inputs on one device: policy, key, totals and request.

        The candidates and the arms are padded with spare ones, so that many sizes share the kernel.
        """
        request = self._with_spare_places(request.with_spare_candidates())
        # `jit` refuses a mix of devices. `as_argument` turns an integer seed into an array.
        parts, request, key = colocated((self._totals_to_serve(state), request, as_argument(key)))
        return self._for_serving, key, parts, request

    def _for_eager_serving(
        self, key: Key, state: State, request: Request
    ) -> tuple[PolicyArgument, Any, Any, Request]:
        """Return the inputs of eager serving: the policy, the key, the fit and the request.

        NumPy takes any shape, so candidates are padded only if their list is very long, or with
        contexts, for which a kernel still decides.
        """
        # `width(0)` is the length of a list of candidates, or 0 if there is none.
        if self.context_size is not None or request.width(0) > FEW_CANDIDATES:
            request = request.with_spare_candidates()
        fitted, key = colocated((self._fit(state, request.candidates), key))
        return self._for_serving, key, fitted, self._with_spare_places(request)

    def _gains_by_a_kernel(self, key: Key, state: State) -> bool:
        """Tell whether an eager request would have to fit its state, as one kernel could too.

        Periods are levelled in NumPy either way. Arrays that the user has put on certain devices
        keep to NumPy too, which reads them once and sends the answer back there.
        """
        is_fitted = state._last_fit[0][0] is self
        arrays = key, state._totals_before_backlog
        is_placed = any(getattr(array, "committed", False) for array in arrays)
        return not is_fitted and not is_placed and state._periods is None

    def _fit(self, state: State, candidates: OptionalArray = None) -> PosteriorFit:
        """Return the posterior fitted to a state, which keeps it for this policy's next call.

        Eager serving thus fits once for each state, however many decisions it makes from it. The
        fit is sure to hold only for the ``candidates``, if there are any.
        """
        policy, fitted = state._last_fit[0]
        if policy is not self:
            if regressions.applies(self, state):
                fitted = regressions.FitOnDemand(self, self._for_serving, state, self._grand_total)
            else:
                parts = self._totals_to_serve(state)
                fitted = eager.fit(self, self._for_serving, parts, state._shared)
            state._last_fit[0] = self, fitted
        return fitted if isinstance(fitted, PosteriorFit) else fitted.covering(candidates)

    def _totals_to_serve(self, state: State) -> AnyArray:
        """Return the totals to decide from: adjusted for any periods, and with 0 for spare arms.

        A period, such as a day, has its own base rate, which the adjustment removes so that arms
        compare fairly. The axes are those of the stored sums.
        """
        parts = state._totals if state._periods is None else periods.levelled(self, state)
        by_group = parts.reshape(2, -1, self.num_arms, self.num_sums)
        by_group = requests.widened(by_group, self._capacity - self.num_arms, 0, axis=2)
        return by_group.reshape(2, -1, self.num_sums)

    def _with_spare_places(self, request: Request) -> Request:
        """Extend a request to the spare arms, so that none of them can be chosen.

        It masks them out. Only a policy with named arms has any.
        """
        if self._names is None:
            return request
        return request.with_spare_arms(self.num_arms, self._capacity - self.num_arms)

    @property
    def _capacity(self) -> int:
        """The number of arms, with spare ones if they are named, since those come and go.

        Serving kernels are compiled for this rounded-up number, so most calls of ``with_arms``
        compile none anew.
        """
        return self.num_arms if self._names is None else tight_capacity(self.num_arms)

    @functools.cached_property
    def _habit(self) -> eager.Habit:
        """The watch on this policy's requests, by which a long loop of like ones is compiled."""
        return eager.Habit(self._num_cells)

    @functools.cached_property
    def _grand_total(self) -> regressions.GrandTotal:
        """The sums of all arms together, which a loop of updates and requests need not redo."""
        return regressions.GrandTotal()

    @functools.cached_property
    def _for_serving(self) -> PolicyArgument:
        """This policy as serving kernels take it, with its spare arms.

        It is cached, since every decision needs it.
        """
        return PolicyArgument.of(self._replace(num_arms=self._capacity))

    @functools.cached_property
    def _for_learning(self) -> PolicyArgument:
        """This policy as the kernel of an update takes it, with no spare arms.

        An update works on the state's own sums, which are not padded. It is cached, since every
        update needs it.
        """
        return PolicyArgument.of(self)

    def _check(self, state: State) -> None:
        """Refuse a state that is not this policy's.

        Small updates wait in a backlog until the totals are read, and this leaves them waiting.
        """
        if not isinstance(state, State):
            raise TypeError(f"state must come from policy.init(), not be {type(state).__name__}.")
        if state._names != self._names:
            raise ValueError(
                "The state has other arms than the policy. Keep both of what with_arms returns."
            )
        if state._owner != self._owner:
            archive.check_owner("The state", dict(state._owner), dict(self._owner))
        if state._totals_before_backlog.ndim != 3:
            raise ValueError("state holds a batch of bandits. Map over it with jax.vmap.")


def index_on_host(index: Any, array: Array) -> Array:
    """Return ``array[index]``, through NumPy if it can, since JAX would compile for each length.

    It trims the spare decisions and candidates from a kernel's answer. The result stays on the
    array's device.
    """
    if is_traced(array) or stays_on_device(array):
        return array[index]
    return jax.device_put(np.asarray(array)[index], array.device if array.committed else None)


def index_and_deliver(arrays: PyTree, index: Any, *inputs: Data) -> PyTree:
    """Index NumPy arrays, and put them where a kernel of ``inputs`` would have left them.

    Eager serving trims its padded answers by this, so that the user gets the same JAX arrays
    whichever way a call was served. The first input that is committed to a device decides.
    """
    committed = [x for x in inputs if getattr(x, "committed", False)]
    return jax.device_put(jax.tree.map(lambda array: array[index], arrays), home_of(committed))
