"""Requests answered in NumPy, from posterior draws that the policy's kernel has made once.

A snapshot holds a table with a row of draws for each arm. A decision takes the winner of one
column, so the share of the columns that an arm wins is exactly its chance of being chosen.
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
from jaxboot.bandits.policies.argument import Argument
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.policies.state import State
from jaxboot.bandits.serving import requests
from jaxboot.bandits.serving.chosen import Decision
from jaxboot.bandits.serving.pairs import LOWEST
from jaxboot.bandits.serving.posterior import Fit, Server, ranked_in_numpy, traced_fit
from jaxboot.random import Key, stream_of

_LARGEST_TABLE, _FEWEST_DRAWS = 2**26, 32  # a larger catalogue gets fewer draws for each arm
_VALUES_A_CALL = 2**22
_WORD = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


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
    _thresholds: list[int] = field(repr=False)  # as in a ``Server``
    _salt: int = field(repr=False)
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
        policy, seed = self._policy, self._seed(key)
        length = 1
        if slate_size is not None:
            length = whole_number("slate_size", slate_size, most=policy.num_arms)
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
        if slate_size is None:
            arms, chances = arms[..., 0][()], chances[..., 0][()]
        return Decision.among(policy._names, (arms, chances if propensities else None))

    def _seed(self, key: Key) -> int:
        if type(key) is not int or not 0 <= key <= _WORD:
            if is_traced(key):
                raise TypeError("A snapshot serves outside jit. Under jit, use policy.choose.")
            key = int(key) if isinstance(key, np.integer) and key >= 0 else _as_word(stream_of(key))
        return _mixed(key ^ self._salt)

    def _is_one_group(self, groups: Data) -> bool:
        count = self._policy.num_groups
        return groups is None if count is None else type(groups) is int and 0 <= groups < count

    def _plain_offer(self, candidates: Data) -> np.ndarray | range | None:
        """Read a flat list of valid arms quickly. Anything else is left to the general reader."""
        policy = self._policy
        if candidates is None:
            return range(policy.num_arms)
        if type(candidates) is np.ndarray and candidates.dtype.kind in "iuUO":
            candidates = candidates.tolist()
        if type(candidates) is not list or not {str, int}.issuperset(map(type, candidates)):
            return None
        arms: Any = dict.fromkeys(candidates)
        if policy._names is not None:
            arms = [*map(policy._names.places.get, arms)]
            return np.array(arms) if arms and None not in arms else None
        arms = np.array([*arms])
        is_valid = arms.dtype.kind == "i" and arms.view(np.uint64).max() < policy.num_arms
        return arms if is_valid else None

    def _decide_one(self, seed: int, offer: np.ndarray | range, group: int) -> tuple[Any, Any]:
        """Choose one arm as ``_decide`` does, but without naming the winner of every draw."""
        size, threshold, pick = len(offer), self._thresholds[group], _mixed(seed)
        explores, num_draws = seed & 0xFFFFFFFF <= threshold, self._table.shape[-1]
        wins = None
        if isinstance(offer, np.ndarray):
            values = self._table[group].take(offer, 0)
            place = pick % size if explores else int(values[:, pick % num_draws].argmax())
            own, values[place] = values[place].copy(), -np.inf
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
        def decide(row: int, seeds: Numbers) -> tuple[np.ndarray, np.ndarray]:
            _, mask, arms, group = request.row(row)
            offer: np.ndarray | range = range(self._policy.num_arms)
            if arms is not None:
                offer = np.asarray(arms[arms >= 0])
            if mask is not None:
                offer = np.flatnonzero(mask) if arms is None else offer[mask[offer]]  # type: ignore[index]
            return self._decide(seeds, offer, 0 if group is None else int(group), length)

        if count is None:
            return decide(0, seed)
        seeds = _mixed(np.arange(count, dtype=np.uint64) * np.uint64(_GOLDEN) + np.uint64(seed))
        if not request.lengths:
            return decide(0, seeds)
        arms, chances = np.empty((count, length), np.int32), np.empty((count, length), np.float32)
        for row, own in enumerate(seeds.tolist()):
            arms[row], chances[row] = decide(row, own)
        return arms, chances

    def _decide(
        self, seeds: Numbers, offer: np.ndarray | range, group: int, length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the slate of one seed, or one for each of an array of them, from one offer."""
        size, winners = len(offer), self._winners(offer, group, min(length, len(offer)))
        threshold, (filled, num_draws) = self._thresholds[group], winners.shape
        explores, pick = seeds & 0xFFFFFFFF <= threshold, _mixed(seeds)
        arms = np.empty((*np.shape(seeds), length) if type(seeds) is not int else length, np.int32)
        chances = np.empty(arms.shape, np.float32)
        if filled < length:
            arms[..., filled:], chances[..., filled:] = -1, 0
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
        """Return the offer's best places in each draw, with a row for each position."""
        if not isinstance(offer, range):
            return _best_places(self._table[group].take(offer, 0), offer, length, self._salt)
        if (group, length) not in self._winners_of_all:
            values = self._table[group, : len(offer)]
            found = _best_places(values, np.arange(len(offer)), length, self._salt)
            self._winners_of_all[group, length] = found
        return self._winners_of_all[group, length]


def _propensity(chance: Numbers, threshold: int, num_offered: int) -> Numbers:
    """Mix an arm's chance of winning a draw with the share of decisions that explore."""
    share = (threshold + 1) / 2**32
    return (1 - share) * chance + share / num_offered


def _best_places(values: np.ndarray, arms: np.ndarray, length: int, salt: int) -> np.ndarray:
    """Rank each column. Arms that tie take turns, in an order of each draw's own."""
    num_draws = values.shape[1]

    def ties() -> np.ndarray:
        entries = arms[:, None].astype(np.int64) * num_draws + np.arange(num_draws)
        return _mixed(entries.astype(np.uint64) ^ np.uint64(salt))

    return ranked_in_numpy(values, ties, None, length)


def _mixed(word: Any) -> Any:
    """Return SplitMix64's output (Steele, Lea and Flood, 2014) for an integer or an array."""
    word = word + _GOLDEN & _WORD
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _WORD
    return word ^ word >> 31


def _as_word(stream: AnyArray) -> int:
    return int.from_bytes(np.asarray(stream).tobytes()[:8], "little")


def take(
    policy: RewardModel, state: State, argument: Argument, key: Key, known: Fit | AnyArray
) -> Snapshot:
    """Draw the table from a fit or from totals, which may have spare places for arms."""
    num_cells, stream = argument.policy._num_cells, stream_of(key)
    affordable = 1 << max(_LARGEST_TABLE // policy._num_cells, 1).bit_length() - 1
    num_draws = min(policy.num_draws, max(affordable, _FEWEST_DRAWS))
    check_size("The snapshot", num_cells * num_draws, 2**29, "Use fewer arms or groups.")
    fitted = known if isinstance(known, Fit) else _fit(argument, known)
    table = np.empty((num_cells, num_draws), np.float32)
    size = min(num_cells, max(_VALUES_A_CALL // num_draws, 1))
    draw: Callable[..., Array] = functools.partial(_draw, argument, stream, fitted)
    for first in range(0, num_cells, size):
        rows = table[first : first + size]
        rows[:] = np.asarray(draw(np.int32(first), size, num_draws))[: len(rows)]
    table.flags.writeable = False
    by_group = table.reshape(policy.num_groups or 1, -1, num_draws)
    names_alone = jax.tree.map(lambda _: None, state)
    return Snapshot(
        policy, names_alone, by_group, np.ravel(fitted.threshold).tolist(), _as_word(stream)
    )


@kernel()
def _fit(argument: Argument, parts: Any) -> Fit:
    return traced_fit(argument, parts)


@kernel("size", "num_draws")
def _draw(
    argument: Argument,
    stream: AnyArray,
    fitted: Fit,
    first: Numbers,
    size: int,
    num_draws: int,
) -> Array:
    server = Server.of(argument, stream, fitted)
    is_whole = size == argument.policy._num_cells and argument.policy.num_groups is None
    cells = None if is_whole else lax.iota(jnp.int32, size)[:, None] + first
    values = by_platform(functools.partial(server.values, num_draws, cells, None))
    return jnp.where(values > LOWEST, values, LOWEST)
