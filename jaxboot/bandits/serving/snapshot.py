"""Requests answered in NumPy, from posterior draws that a jitted function has made once.

A snapshot holds a table with a row of draws for each arm. A decision takes the winner of one
column, so the share of the columns that an arm wins is exactly its chance of being chosen. A small
share of the decisions *explore* instead, and choose evenly among the arms on offer.

An *offer* is the arms that a decision may choose, as an array or as a ``range`` of them all, and a
*place* is an index into it. A *slate* is the ordered arms that it chooses, and a *position* is an
index into that. A decision's randomness is one 64-bit *seed*, whose low half says whether it
explores, and whose hash picks the column or the arm.

A *propensity* is the probability with which an arm is chosen. *Groups* are separate bandits with
the same arms. A single plain request takes a fast path. Any other goes to the *general reader*,
``requests.read``, whose ``Request`` holds contexts, a mask of allowed arms, candidate arms and
groups, each for all decisions or with a row for each.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import by_platform
from jaxboot._core.execution.programs import kernel
from jaxboot._core.inputs.options import check_size, whole_number
from jaxboot._core.types import AnyArray, Data, Numbers, is_traced
from jaxboot.bandits.policies.argument import PolicyArgument
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.policies.state import State
from jaxboot.bandits.serving import requests
from jaxboot.bandits.serving.chosen import Decision
from jaxboot.bandits.serving.pairs import LOWEST
from jaxboot.bandits.serving.posterior import (
    PosteriorFit,
    PosteriorSampler,
    ranked_in_numpy,
    traced_fit,
)
from jaxboot.random import Key, stream_of

# A large catalogue gets fewer draws for each arm, to keep the table within so many values, but
# not fewer than the fewest.
_LARGEST_TABLE = 2**26
_FEWEST_DRAWS = 32
_VALUES_A_CALL = 2**22  # of ``_draw``, which fills the table
_WORD = 2**64 - 1  # cuts one of Python's integers to 64 bits
_GOLDEN = 0x9E3779B97F4A7C15  # SplitMix64's increment, 2**64 over the golden ratio


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A policy's posterior at one moment, which answers a request in microseconds.

    ``policy.snapshot`` makes one. It never changes, so any number of threads may share it.

    >>> policy = jb.bandits.Thompson(["plain", "bold", "photo"])
    >>> state = policy.update(policy.init(), ["plain", "bold"] * 200, [0, 1] * 200)
    >>> policy.snapshot(0, state).choose(1, candidates=["plain", "bold"]).name
    'bold'
    """

    _policy: RewardModel
    _state: State = field(repr=False)  # less its sums
    _table: np.ndarray = field(repr=False)  # (group, arm, draw)
    _thresholds: list[int] = field(repr=False)  # for each group, the largest word that explores
    _salt: int = field(repr=False)  # from the snapshot's own key, and mixed into every seed
    # A cache of the winners when every arm is on offer, by group and length of slate.
    _winners_of_all: dict[tuple[int, int], np.ndarray] = field(default_factory=dict, repr=False)

    def choose(
        self,
        key: Key,
        num_decisions: int | None = None,
        *,
        slate_size: int | None = None,
        candidates: Data = None,
        groups: Data = None,
        mask: Data = None,
        propensities: bool = True,
    ) -> Decision:
        """Do as ``policy.choose`` does, outside ``jit``. The decision holds NumPy's arrays.

        An integer is the fastest key, such as a count of the requests.
        """
        policy = self._policy
        seed = self._seed(key)
        length = 1
        if slate_size is not None:
            length = whole_number("slate_size", slate_size, most=policy.num_arms)
        # One plain decision skips the general reader of requests, which is far slower.
        is_one = num_decisions is None and mask is None and self._is_one_group(groups)
        offer = self._plain_offer(candidates) if is_one else None
        if offer is not None and slate_size is None:
            arm, chance = self._decide_one(seed, offer, groups or 0)
            return Decision.among(policy._names, (arm, chance if propensities else None))
        if offer is not None:
            arms, chances = self._decide(seed, offer, groups or 0, length)
        else:
            request = requests.read(policy, self._state, None, mask, candidates, groups)
            count = request.num_decisions(num_decisions, slate_size)
            arms, chances = self._decide_each(seed, request, count, length)
        if slate_size is None:  # indexing by () makes a scalar of an array with no axes
            arms, chances = arms[..., 0][()], chances[..., 0][()]
        return Decision.among(policy._names, (arms, chances if propensities else None))

    def _seed(self, key: Key) -> int:
        """Return a request's 64-bit seed, from its key and the snapshot's salt.

        A plain integer is hashed in Python, with no call to JAX. The salt keeps two snapshots from
        deciding alike when both are keyed by a count of the requests.
        """
        if type(key) is not int or not 0 <= key <= _WORD:
            if is_traced(key):
                raise TypeError("A snapshot serves outside jit. Under jit, use policy.choose.")
            key = int(key) if isinstance(key, np.integer) and key >= 0 else _as_word(stream_of(key))
        return _mixed(key ^ self._salt)

    def _is_one_group(self, groups: Data) -> bool:
        """Tell whether ``groups`` is one valid plain integer, or None for a policy with none.

        Only then may ``choose`` take its fast path. Anything else is left to the general reader,
        which words the errors.
        """
        num_groups = self._policy.num_groups
        if num_groups is None:
            return groups is None
        return type(groups) is int and 0 <= groups < num_groups

    def _plain_offer(self, candidates: Data) -> np.ndarray | range | None:
        """Read a flat list of valid arms quickly, and return their numbers with no repeats.

        Anything else gives None, and is left to the general reader. This is the fast path of
        ``choose`` for a single decision.
        """
        policy = self._policy
        if candidates is None:
            return range(policy.num_arms)
        if type(candidates) is np.ndarray and candidates.dtype.kind in "iuUO":
            candidates = candidates.tolist()
        if type(candidates) is not list or not {str, int}.issuperset(map(type, candidates)):
            return None
        distinct = dict.fromkeys(candidates)
        if policy._names is not None:
            numbers = [*map(policy._names.places.get, distinct)]
            return np.array(numbers) if numbers and None not in numbers else None
        arms = np.array([*distinct])
        # Read as unsigned, a negative number is huge, so one comparison checks both ends.
        is_valid = arms.dtype.kind == "i" and arms.view(np.uint64).max() < policy.num_arms
        return arms if is_valid else None

    def _decide_one(self, seed: int, offer: np.ndarray | range, group: int) -> tuple[Any, Any]:
        """Return one arm and its propensity as ``_decide`` does, but faster.

        It counts the draws in which the chosen arm beats the best of the others, which spares it
        naming the winner of every draw.
        """
        size = len(offer)
        num_draws = self._table.shape[-1]
        threshold = self._thresholds[group]
        explores = (seed & 0xFFFFFFFF) <= threshold
        pick = _mixed(seed)
        wins = None
        if isinstance(offer, np.ndarray):
            values = self._table[group].take(offer, 0)
            place = pick % size if explores else int(values[:, pick % num_draws].argmax())
            own = values[place].copy()
            values[place] = -np.inf  # ``take`` has made a copy, so the table is untouched
            best_of_others = np.maximum.reduce(values)
            if not np.count_nonzero(own == best_of_others):
                wins = np.count_nonzero(own > best_of_others)
        if wins is None:  # all arms are on offer, or this one ties in some draw
            (winners,) = self._winners(offer, group, 1)
            place = pick % size if explores else winners.item(pick % num_draws)
            wins = np.count_nonzero(winners == place)
        return np.int32(offer[place]), np.float32(_propensity(wins / num_draws, threshold, size))

    def _decide_each(
        self, seed: int, request: requests.Request, count: int | None, length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the arms and propensities of a checked request, with axes (decision, position).

        A ``count`` of None asks for one decision, with no axis of decisions. This is the general
        path of ``choose``, for batches, masks and whatever the fast path declines.
        """

        def decide(row: int, seeds: Numbers) -> tuple[np.ndarray, np.ndarray]:
            """Decide for these seeds, among the arms that this row of the request allows."""
            _, mask, arms, group = request.row(row)
            offer: np.ndarray | range = range(self._policy.num_arms)
            if arms is not None:
                offer = np.asarray(arms[arms >= 0])
            if mask is not None:
                offer = np.flatnonzero(mask) if arms is None else offer[mask[offer]]  # type: ignore[index]
            return self._decide(seeds, offer, 0 if group is None else int(group), length)

        if count is None:
            return decide(0, seed)
        # The decisions' seeds are SplitMix64's sequence from the request's seed.
        seeds = _mixed(np.arange(count, dtype=np.uint64) * np.uint64(_GOLDEN) + np.uint64(seed))
        if not request.lengths:  # all decisions have the same offer
            return decide(0, seeds)
        arms = np.empty((count, length), np.int32)
        chances = np.empty((count, length), np.float32)
        for row, own in enumerate(seeds.tolist()):
            arms[row], chances[row] = decide(row, own)
        return arms, chances

    def _decide(
        self, seeds: Numbers, offer: np.ndarray | range, group: int, length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the arms and propensities of a slate for one seed, or for each of an array.

        Positions run along the last axis. Any that the offer cannot fill has arm -1 and propensity
        0.
        """
        size = len(offer)
        winners = self._winners(offer, group, min(length, size))
        filled, num_draws = winners.shape
        threshold = self._thresholds[group]
        explores = (seeds & 0xFFFFFFFF) <= threshold
        pick = _mixed(seeds)
        shape = (length,) if type(seeds) is int else (*np.shape(seeds), length)
        arms = np.empty(shape, np.int32)
        chances = np.empty(shape, np.float32)
        if filled < length:
            arms[..., filled:] = -1
            chances[..., filled:] = 0
        for position, column in enumerate(winners):
            # Explored places lie evenly apart, so that they are distinct and each is uniform.
            explored = (pick % size + position * (size // filled)) % size
            if type(seeds) is int:
                place = explored if explores else column[pick % num_draws]
                wins: Numbers = np.count_nonzero(column == place)
            else:
                place = np.where(explores, explored.astype(np.intp), column[pick % num_draws])
                wins = np.bincount(column, minlength=size)[place]
            arms[..., position] = place if isinstance(offer, range) else offer[place]
            chances[..., position] = _propensity(wins / num_draws, threshold, size)
        return arms, chances

    def _winners(self, offer: np.ndarray | range, group: int, length: int) -> np.ndarray:
        """Return the offer's best places in each draw, with a row for each position.

        A decision takes one column for its slate, and counts its propensities along the rows. The
        winners among all the arms are the same for every request, and so are cached.
        """
        if not isinstance(offer, range):
            return _best_places(self._table[group].take(offer, 0), offer, length, self._salt)
        if (group, length) not in self._winners_of_all:
            values = self._table[group, : len(offer)]
            found = _best_places(values, np.arange(len(offer)), length, self._salt)
            self._winners_of_all[group, length] = found
        return self._winners_of_all[group, length]


def _propensity(chance: Numbers, threshold: int, num_offered: int) -> Numbers:
    """Mix an arm's chance of winning a draw with the share of decisions that explore.

    The result is what a decision logs. It explores when its 32-bit word is at most ``threshold``.
    """
    share = (threshold + 1) / 2**32
    return (1 - share) * chance + share / num_offered


def _best_places(values: np.ndarray, arms: np.ndarray, length: int, salt: int) -> np.ndarray:
    """Return the ``length`` best rows of each column of ``values``, with axes (position, draw).

    Ties go by a hash of the arm and the draw, so arms that often tie share the wins evenly.
    ``values`` has axes (place, draw), and ``arms`` holds the arm at each place.
    """
    num_draws = values.shape[1]

    def ties() -> np.ndarray:
        """Return a random priority for each value, which is computed only if some values tie."""
        entries = arms[:, None].astype(np.int64) * num_draws + np.arange(num_draws)
        return _mixed(entries.astype(np.uint64) ^ np.uint64(salt))

    return ranked_in_numpy(values, ties, None, length)


def _mixed(word: Any) -> Any:
    """Return SplitMix64's output (Steele, Lea and Flood, 2014) for an integer or an array.

    This is a snapshot's only hash. It makes seeds, picks and the priorities of ties, at far less
    cost than a call to JAX.
    """
    word = (word + _GOLDEN) & _WORD
    word = ((word ^ (word >> 30)) * 0xBF58476D1CE4E5B9) & _WORD
    word = ((word ^ (word >> 27)) * 0x94D049BB133111EB) & _WORD
    return word ^ (word >> 31)


def _as_word(stream: AnyArray) -> int:
    """Return the first 64 bits of a random key's words as one integer.

    That is the form of a snapshot's salt, and of a request's key when it is not an integer already.
    """
    return int.from_bytes(np.asarray(stream).tobytes()[:8], "little")


def take_snapshot(
    policy: RewardModel,
    state: State,
    argument: PolicyArgument,
    key: Key,
    known: PosteriorFit | AnyArray,
) -> Snapshot:
    """Make a snapshot, by drawing its table from a state's totals or from their fit, ``known``.

    The *totals* are the sums that the policy has learnt. ``argument`` is the policy as a jitted
    function takes it. It and ``known`` may be padded with spare arms, which get rows in the table
    but are never offered. A *cell* is one arm of one group. This is the work of
    ``Policy.snapshot``.
    """
    num_cells = argument.policy._num_cells
    stream = stream_of(key)
    draws_that_fit = max(_LARGEST_TABLE // policy._num_cells, 1)
    affordable = 1 << (draws_that_fit.bit_length() - 1)  # rounded down to a power of two
    num_draws = min(policy.num_draws, max(affordable, _FEWEST_DRAWS))
    check_size("The snapshot", num_cells * num_draws, 2**29, "Use fewer arms or groups.")
    fitted = known if isinstance(known, PosteriorFit) else _fit(argument, known)
    table = np.empty((num_cells, num_draws), np.float32)
    size = min(num_cells, max(_VALUES_A_CALL // num_draws, 1))
    draw: Callable[..., Array] = functools.partial(_draw, argument, stream, fitted)
    for first in range(0, num_cells, size):
        rows = table[first : first + size]
        rows[:] = np.asarray(draw(np.int32(first), size, num_draws))[: len(rows)]
    table.flags.writeable = False
    by_group = table.reshape(policy.num_groups or 1, -1, num_draws)
    # Reading a request needs only the state's static fields, such as its retired arms.
    names_alone = jax.tree.map(lambda _: None, state)
    return Snapshot(
        policy, names_alone, by_group, np.ravel(fitted.threshold).tolist(), _as_word(stream)
    )


@kernel()
def _fit(argument: PolicyArgument, parts: Any) -> PosteriorFit:
    """Fit the posterior to a state's stored totals, when the policy has no fit at hand.

    It is a program of its own, so that the calls which fill the table share one fit.
    """
    return traced_fit(argument, parts)


@kernel("size", "num_draws")
def _draw(
    argument: PolicyArgument,
    stream: AnyArray,
    fitted: PosteriorFit,
    first: Numbers,
    size: int,
    num_draws: int,
) -> Array:
    """Return the table's ``size`` rows from row ``first``, with axes (cell, draw).

    Every value is raised to at least ``LOWEST``, so that minus infinity can mark an arm that is
    out. The table is filled by several such calls, which bounds the memory on the device.
    """
    sampler = PosteriorSampler.of(argument, stream, fitted)
    is_whole = size == argument.policy._num_cells and argument.policy.num_groups is None
    cells = None if is_whole else lax.iota(jnp.int32, size)[:, None] + first
    values = by_platform(functools.partial(sampler.values, num_draws, cells, None))
    return jnp.where(values > LOWEST, values, LOWEST)
