"""From posterior draws to decisions and their propensities."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboot._core.hardware import Hardware, by_platform, kernel, stored
from jaxboot._core.tiles import map_tiles, take
from jaxboot._core.types import AnyArray, PyTree
from jaxboot.bandits import _totals
from jaxboot.bandits._model import RewardModel
from jaxboot.bandits._requests import LARGEST_VALUE
from jaxboot.bandits._state import State
from jaxboot.random import Address, Noise, Purpose, stream_of, to_index

Chosen = tuple[Array, Array | None]  # arms, and their propensities


class Server(NamedTuple):
    """A policy with its posterior, for one batch. Decisions run along the last axis."""

    policy: RewardModel
    stream: Array
    posterior: PyTree
    threshold: Array  # a decision explores when its random word is at most this

    @classmethod
    def of(cls, policy: RewardModel, stream: Array, parts: Array) -> "Server":
        """With no contexts, the totals may end in an axis of bandits, one for each decision."""

        @_totals.in_float64
        def fit(parts: Array) -> tuple[Any, Array]:
            totals = _totals.join(parts)
            share = jnp.maximum(policy.least_exploration(totals[:, 0].sum(0)), policy.floor)
            posterior = jax.tree.map(lambda x: x.astype(jnp.float32), policy.posterior(totals))
            return posterior, (jnp.ceil(share * 2.0**32) - 1).astype(jnp.uint32)

        one_for_all = parts.ndim == 3 and policy.context_size is None
        return cls(policy, stream, *fit(parts[..., None] if one_for_all else parts))

    def draws_a_tile(self, hardware: Hardware) -> int:
        return max(hardware.rejection_tile // (self.policy.num_arms * self.policy.draw_cost()), 16)

    def values(self, count: int, context: Array | None, hardware: Hardware) -> Array:
        """The first ``count`` draws of every arm's value."""

        def tile(draws: Array) -> Array:
            return self.policy.draw(
                Noise(self.stream, draws), self.posterior, _rows(context, draws)
            )

        return map_tiles(tile, count, self.draws_a_tile(hardware), axis=-1)

    def shared_draws(self, hardware: Hardware) -> Callable[[Array], Array]:
        """A function from a mask to the winner of each draw that a batch shares."""
        values = self.values(self.policy.num_draws, None, hardware)
        ties = _tie_breakers(self.stream, lax.iota(jnp.uint32, values.shape[1]), len(values))
        return lambda allowed: _winners(values, ties, allowed[:, None])

    def picks(self, decisions: Array, num_allowed: Array) -> tuple[Array, Array]:
        """Whether each decision explores, and so which allowed arm or shared draw it takes."""
        coin, pick, spare, _ = Address(self.stream, decisions).words(Purpose.CHOICE)
        explores = coin <= self.threshold
        bound = jnp.where(explores, num_allowed, self.policy.num_draws)
        return explores, to_index(pick, spare, bound, max(self.policy.num_arms, 2**20))

    def fresh_arms(self, decisions: Array, contexts: Array | None, allowed: Array | None) -> Array:
        """Each from a draw of its own. ``allowed`` has a column for each, or one for all."""

        def greedy(posterior: PyTree, stream: Array, allowed: Array | None, draws: Array) -> Array:
            values = stored(lambda: self.policy.draw(Noise(stream, draws), posterior, contexts))
            return _winners(values, _tie_breakers(stream, draws, len(values)), allowed)

        if contexts is None:
            column = self.stream[:, None]
            arms = _batched_along_draws(greedy)(self.posterior, column, allowed, decisions)
        else:
            arms = greedy(self.posterior, self.stream, allowed, decisions)

        def or_explored() -> Array:
            if allowed is None:
                explores, place = self.picks(decisions, jnp.int32(self.policy.num_arms))
                return jnp.where(explores, place, arms)
            explores, place = self.picks(decisions, allowed.sum(0, dtype=jnp.int32))
            return jnp.where(explores, _nth_allowed(allowed, place), arms)

        return stored(or_explored)

    def mix(self, chance: Array, allowed: Array, num_allowed: Array) -> Array:
        """The propensity of an arm that Thompson sampling alone chooses with this chance."""
        share = (self.threshold.astype(jnp.float32) + 1) * 2.0**-32
        return jnp.where(allowed, (1 - share) * chance + share / num_allowed.astype(jnp.float32), 0)


def _batched_along_draws(function: Callable[..., Array]) -> Callable[..., Array]:
    """Under ``vmap``, fold the bandits into the last axis, which every argument has for draws.

    ``vmap`` would put them first and leave a few arms last, which a CPU does not vectorise.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: Any, *arguments: Any) -> tuple[Array, bool]:
        count = arguments[-1].shape[-1]

        def folded(array: Array, mapped: bool) -> Array:
            array = jnp.moveaxis(array, 0, -1) if mapped else array[..., None]
            rest = array.shape[:-2]
            return jnp.broadcast_to(array, (*rest, count, size)).reshape(*rest, -1)

        inputs = stored(lambda: jax.tree.map(folded, arguments, tuple(batched)))
        return stored(lambda: wrapped(*inputs)).reshape(count, size).T, True

    return wrapped


def _tie_breakers(stream: Array, draws: Array, num_arms: int) -> Array:
    address = Address(stream, draws, lax.iota(jnp.uint32, num_arms)[:, None])
    return stored(lambda: (address.words(Purpose.SIMPLE)[0] >> 1).astype(jnp.int32))


def _winners(values: Array, ties: Array, allowed: Array | None) -> Array:
    """The best allowed arm in each column, or -1 if none is allowed."""
    allowed = jnp.bool_(True) if allowed is None else allowed
    values = jnp.where(allowed & ~jnp.isnan(values), values, -jnp.inf)
    tied = jnp.where(allowed & (values == values.max(0, keepdims=True)), ties, -1)
    arms = lax.iota(jnp.int32, len(values))[:, None]
    return jnp.where(allowed & (tied == tied.max(0, keepdims=True)), arms, -1).max(0)


def _nth_allowed(allowed: Array, place: Array) -> Array:
    arms = (jnp.cumsum(allowed, 0, jnp.int32) <= place[None]).sum(0, dtype=jnp.int32)
    return jnp.where(allowed.any(0), arms, -1)


def _shares(won: Array, num_arms: int) -> Array:
    return jnp.zeros(num_arms, jnp.float32).at[won].add(1) / len(won)


def _rows(array: Any, rows: Array) -> Any:
    """The given rows of a mask or of contexts, which may hold one row for them all."""
    if array is None:
        return None
    array = array if array.dtype == bool else array.astype(jnp.float32)
    if array.ndim == 1:
        return jnp.broadcast_to(array, (len(rows), len(array)))
    return array.at[rows].get(mode="clip")


def _or_all(mask: Array | None, num_arms: int) -> Array:
    return jnp.ones(num_arms, bool) if mask is None else mask


def _from_fresh_draws(
    server: Server,
    contexts: AnyArray,
    mask: AnyArray,
    count: int,
    propensities: bool,
    hardware: Hardware,
) -> Chosen:
    def tile(decisions: Array) -> Chosen:
        features, allowed = _rows(contexts, decisions), _rows(mask, decisions)
        arms = server.fresh_arms(decisions, features, None if mask is None else allowed.T)
        if features is not None:
            arms = jnp.where((jnp.abs(features) <= LARGEST_VALUE).all(1), arms, -1)
        if not propensities:
            return arms, None
        allowed = _rows(_or_all(mask, server.policy.num_arms), decisions)
        chances = jax.vmap(partial(server.policy.win_probabilities, server.posterior))
        chance = chances(features, allowed, arms[:, None])[:, 0]
        return arms, server.mix(chance, arms >= 0, allowed.sum(1))

    return map_tiles(tile, count, server.draws_a_tile(hardware))


def _from_shared_draws(server: Server, mask: Array, count: int, hardware: Hardware) -> Chosen:
    """With one mask for the batch, a decision is a look-up among the winners or allowed arms."""
    won, num_allowed = server.shared_draws(hardware)(mask), mask.sum(dtype=jnp.int32)
    explored = jnp.nonzero(mask, size=len(mask), fill_value=-1)[0].astype(jnp.int32)
    arms = jnp.concatenate([won, explored])
    propensities = server.mix(_shares(won, len(mask)), mask, num_allowed)[arms]

    def look_ups() -> Array:
        explores, place = server.picks(lax.iota(jnp.uint32, count), num_allowed)
        return jnp.where(explores, len(won) + place, place)

    places = stored(look_ups)
    return take(arms, places), take(propensities, places)


def _from_shared_draws_by_row(
    server: Server, masks: Array, count: int, hardware: Hardware
) -> Chosen:
    winners = server.shared_draws(hardware)

    def tile(decisions: Array) -> Chosen:
        allowed = _rows(masks, decisions)
        won, num_allowed = jax.vmap(winners)(allowed), allowed.sum(1, dtype=jnp.int32)
        explores, place = server.picks(decisions, num_allowed)
        greedy = jnp.take_along_axis(won, place[:, None], 1, mode="clip")[:, 0]
        arms = jnp.where(explores, _nth_allowed(allowed.T, place), greedy)
        chance = (won == arms[:, None]).mean(1, dtype=jnp.float32)
        return arms, server.mix(chance, arms >= 0, num_allowed)

    work = server.policy.num_arms * server.policy.num_draws
    return map_tiles(tile, count, 8 * hardware.stored_tile // work)


@kernel("count", "propensities")
def choose(
    policy: RewardModel,
    key: Array,
    state: State,
    contexts: AnyArray,
    mask: AnyArray,
    count: int | None,
    propensities: bool,
) -> Chosen:
    server, size = Server.of(policy, stream_of(key), state._totals), count or 1
    if contexts is not None or not propensities:
        chosen = by_platform(partial(_from_fresh_draws, server, contexts, mask, size, propensities))
    else:
        mask = _or_all(mask, policy.num_arms)
        serve = _from_shared_draws if mask.ndim == 1 else _from_shared_draws_by_row
        chosen = by_platform(partial(serve, server, mask, size))
    return jax.tree.map(lambda array: array[0], chosen) if count is None else chosen


@kernel()
def probabilities(
    policy: RewardModel, key: Array, state: State, contexts: AnyArray, mask: AnyArray
) -> Array:
    server, mask = Server.of(policy, stream_of(key), state._totals), _or_all(mask, policy.num_arms)
    arms = lax.iota(jnp.int32, policy.num_arms)
    sizes = [len(table) for table in (contexts, mask) if table is not None and table.ndim == 2]

    def on(hardware: Hardware) -> Array:
        winners = server.shared_draws(hardware) if contexts is None else None

        def one(context: AnyArray, allowed: Array) -> Array:
            if winners is None:
                chances = policy.win_probabilities(server.posterior, context, allowed, arms)
            else:
                chances = _shares(winners(allowed), len(arms))
            return server.mix(chances, allowed, allowed.sum())

        def tile(rows: Array) -> Array:
            return jax.vmap(one)(_rows(contexts, rows), _rows(mask, rows))

        work = len(arms) * max(policy.num_draws, 64 * len(arms))
        return map_tiles(tile, max(sizes, default=1), 8 * hardware.stored_tile // work)

    return by_platform(on) if sizes else by_platform(on)[0]


@kernel("count")
def draw_values(
    policy: RewardModel, key: Array, state: State, context: AnyArray, count: int
) -> Array:
    server = Server.of(policy, stream_of(key), state._totals)
    return by_platform(partial(server.values, count, context))
