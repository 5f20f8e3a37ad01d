"""The eager fit of a large ``Linear`` policy, made for its arms as requests come to offer them.

Each arm has a regression, which costs the cube of the number of features to fit. A server that
learns after each request would pay that for the whole catalogue every time. But an arm's posterior
rests only on its own sums and on those of all arms together. So a *block* of arms is fitted as a
small policy, whose one further arm holds the sums of all the rest, and the answer is the same.

A state's *totals* are its sums, with axes (arm, sum). They are stored as two float32 *parts*. The
rows of small updates wait in a *backlog*, and are added to the parts when those are next read.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxboot._core.execution.capacity import padded, room_for
from jaxboot._core.types import AnyArray, OptionalArray
from jaxboot.bandits.policies import learning
from jaxboot.bandits.policies.argument import PolicyArgument
from jaxboot.bandits.policies.feedback import Feedback
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.policies.state import State
from jaxboot.bandits.policies.totals import join_totals, split_totals
from jaxboot.bandits.serving import eager
from jaxboot.bandits.serving.posterior import PosteriorFit

# A block has about so many sums, and at least so many arms, which a usual request does not pass.
_SUMS_A_BLOCK = 2**18
_LEAST_ARMS_A_BLOCK = 64


def _arms_a_block(policy: RewardModel) -> int:
    """Return how many arms are fitted at once. Blocks of one size share a compiled program."""
    return max(_SUMS_A_BLOCK // policy.num_sums, _LEAST_ARMS_A_BLOCK)


def applies(policy: RewardModel, state: State) -> bool:
    """Tell whether a built-in policy has a regression for each arm, and more arms than a block.

    Groups are separate bandits, which each explore by their own count, and are fitted whole. So is
    a state that the user has put on a certain device, where its fit is then kept.
    """
    if policy.num_groups or getattr(state._totals_before_backlog, "committed", False):
        return False
    is_linear = policy.context_size is not None and state._shared is None
    return is_linear and policy.num_arms > _arms_a_block(policy)


class GrandTotal:
    """The sums of all arms together, for the stored parts that were last asked about.

    The states of a loop share their parts until the backlog is added, so this is seldom computed.
    """

    def __init__(self) -> None:
        """Start with no parts known."""
        self._last: tuple[Callable[[], Any], Any] = (lambda: None), None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Leave the remembered parts out of a pickle of the policy."""
        return GrandTotal, ()

    def of(self, parts: AnyArray) -> AnyArray:
        """Return the sum over the arms, in float64."""
        reference, total = self._last
        if reference() is not parts:
            total = np.asarray(parts).sum((0, 1), np.float64)
            self._last = weakref.ref(parts), total
        return total


def _stored_and_waiting(policy: RewardModel, state: State) -> tuple[AnyArray, tuple[Feedback, ...]]:
    """Return a state's stored parts, and the batches of rows that each block must add to them.

    To add the backlog for good copies the whole catalogue. That is done only if it has more rows
    than there are arms, or replaces rewards, which could cancel the digits of the other arms' sums.
    """
    parts, waiting, num_rows = state._backlog
    if num_rows > policy.num_arms or any(batch.replaces is not None for batch in waiting):
        return state._totals, ()
    return parts, waiting


class FitOnDemand:
    """One state's posterior, in arrays that have a place for every arm and are filled by blocks.

    Threads may share it: a lock guards the fitting, and an arm's values never change afterwards.
    """

    def __init__(
        self, policy: RewardModel, argument: PolicyArgument, state: State, grand_total: GrandTotal
    ) -> None:
        """Make room for the arms of ``argument``, which is the policy with any spare arms."""
        self._policy = policy
        self._argument = argument
        self._parts, self._waiting = _stored_and_waiting(policy, state)
        self._grand_total = grand_total.of(self._parts)
        self._is_fitted = np.zeros(policy.num_arms, bool)
        self._fit: PosteriorFit | None = None
        self._lock = threading.Lock()

    def covering(self, candidates: OptionalArray) -> PosteriorFit:
        """Return a fit that holds for these arms, among which -1 is none, or for all if None."""
        offered = np.arange(self._policy.num_arms) if candidates is None else np.asarray(candidates)
        size = _arms_a_block(self._policy)
        with self._lock:
            arms = np.unique(offered[(offered >= 0) & ~self._is_fitted[offered]])
            # The last block costs the same if it is full, so other arms take its spare places.
            if spare := -len(arms) % size:
                others = np.setdiff1d(np.flatnonzero(~self._is_fitted), arms, assume_unique=True)
                arms = np.append(arms, others[:spare])
            for first in range(0, len(arms), size):
                self._fit_block(arms[first : first + size])
            # With no arm on offer, a first block still gives the arrays their shapes.
            return self._fit or self._fit_block(arms)

    def _fit_block(self, arms: np.ndarray) -> PosteriorFit:
        """Fit these arms, write them into their places in the whole fit, and return that."""
        block = jax.device_get(eager.fit(self._policy, self._argument, self._condensed(arms), None))

        def room_for_all(values: AnyArray) -> AnyArray:
            """Return zeros like a block's values, with a first axis of all the arms."""
            shape = self._argument.policy.num_arms, *values.shape[1:]
            return room_for(shape, values.dtype, used=0)

        by_arm = block.posterior, block.is_new
        if self._fit is None:
            posterior, is_new = jax.tree.map(room_for_all, by_arm)
            self._fit = PosteriorFit(posterior, block.threshold, is_new)
        wholes = jax.tree.leaves((self._fit.posterior, self._fit.is_new))
        for whole, values in zip(wholes, jax.tree.leaves(by_arm), strict=True):
            whole[arms] = values[: len(arms)]
        self._is_fitted[arms] = True
        return self._fit

    def _condensed(self, arms: np.ndarray) -> AnyArray:
        """Return the parts of a small policy: these arms, empty ones, and last all the others."""
        size = _arms_a_block(self._policy)
        totals = padded(join_totals(np.asarray(self._parts)[:, arms]), size + 1)
        totals[-1] = self._grand_total - totals.sum(0)
        # The waiting rows are renumbered likewise: a row of any other arm goes to the last.
        places = np.full(self._policy.num_arms, size)
        places[arms] = np.arange(len(arms))
        waiting = tuple(batch._replace(arms=places[batch.arms]) for batch in self._waiting)
        small_policy = self._policy._replace(num_arms=size + 1)
        return learning.with_batches(small_policy, split_totals(totals), waiting)
