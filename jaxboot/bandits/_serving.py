"""From posterior draws to decisions and their propensities."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboot._backend import Hardware, by_platform, kernel, stored
from jaxboot._tiling import map_tiles
from jaxboot.bandits import _totals
from jaxboot.bandits._requests import LARGEST_VALUE
from jaxboot.bandits._state import State
from jaxboot.random._threefry import Address, Purpose, stream_of
from jaxboot.random._words import to_index

if TYPE_CHECKING:
    from jaxboot.bandits._policy import Policy


class Server(NamedTuple):
    """A policy with its posterior, for one batch."""

    policy: "Policy"
    stream: Array
    posterior: Any
    threshold: Array  # a decision explores when its random word is at most this

    @classmethod
    def of(cls, policy: "Policy", stream: Array, state: State) -> "Server":
        @_totals.in_float64
        def fit(parts: Array) -> tuple[Any, Array]:
            totals = _totals.join(parts)
            share = jnp.maximum(policy._least_exploration(totals[:, 0].sum()), policy.floor)
            return policy._posterior(totals), (jnp.ceil(share * 2.0**32) - 1).astype(jnp.uint32)

        return cls(policy, stream, *fit(state._totals))

    def draw(self, draws: Array, contexts: Array | None) -> Array:
        return self.policy._draw(self.posterior, self.stream, draws, contexts)

    def fresh_winners(self, draws: Array, contexts: Array | None, allowed: Array) -> Array:
        def choose(posterior: Any, stream: Array, allowed: Array, draws: Array) -> Array:
            values = stored(lambda: self.policy._draw(posterior, stream, draws, contexts))
            return winners(values, tie_breakers(stream, draws, len(values)), allowed)

        if contexts is not None:
            return choose(self.posterior, self.stream, allowed, draws)
        return _batched_along_draws(choose)(self.posterior, self.stream[:, None], allowed, draws)

    def shared_draws(self, hardware: Hardware) -> tuple[Array, Array]:
        count, most = self.policy.num_draws, self.draws_a_tile(hardware)
        values = map_tiles(lambda draws: self.draw(draws, None).T, count, most).T
        return values, tie_breakers(self.stream, lax.iota(jnp.uint32, count), len(values))

    def draws_a_tile(self, hardware: Hardware) -> int:
        return max(hardware.rejection_tile // (self.policy.num_arms * self.policy._draw_cost()), 16)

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


def tie_breakers(stream: Array, draws: Array, num_arms: int) -> Array:
    address = Address(stream, draws, lax.iota(jnp.uint32, num_arms)[:, None])
    return stored(lambda: (address.words(Purpose.SIMPLE)[0] >> 1).astype(jnp.int32))


def winners(values: Array, ties: Array, allowed: Array) -> Array:
    """The best allowed arm in each column."""
    values = jnp.where(jnp.isnan(values), -jnp.inf, values)
    best = jnp.where(allowed, values, -jnp.inf).max(0, keepdims=True)
    tied = jnp.where(allowed & (values == best), ties, -1)
    arms = lax.iota(jnp.int32, len(values))[:, None]
    return jnp.where(tied == tied.max(0, keepdims=True), arms, -1).max(0)


def _shares(won: Array, num_arms: int) -> Array:
    return jnp.zeros(num_arms, jnp.float32).at[won].add(1) / len(won)


def _rows(array: Array, rows: Array) -> Array:
    """The given rows of a table, or one row for them all."""
    if array.ndim == 1:
        return jnp.broadcast_to(array, (len(rows), len(array)))
    return array.at[rows].get(mode="clip")


def decide(
    server: Server, contexts: Any, mask: Any, count: int, propensities: bool, hardware: Hardware
) -> tuple[Array, Array | None]:
    policy, arms = server.policy, lax.iota(jnp.int32, server.policy.num_arms)
    mask = jnp.ones(len(arms), bool) if mask is None else mask
    shared = propensities and contexts is None
    most = server.draws_a_tile(hardware)
    if shared:
        values, ties = server.shared_draws(hardware)
        most = hardware.stored_tile // (4 if mask.ndim == 1 else values.size // 8)
        if mask.ndim == 1:
            won = winners(values, ties, mask[:, None])
            shares = _shares(won, len(arms))

    def tile(rows: Array) -> tuple[Array, Array | None]:
        coin, pick, spare, _ = Address(server.stream, rows).words(Purpose.CHOICE)
        allowed = mask[None] if mask.ndim == 1 else _rows(mask, rows)
        num_allowed = allowed.sum(1, dtype=jnp.int32)
        usable = num_allowed > 0
        explores = coin <= server.threshold
        # One pick serves both: a decision either explores or takes a shared draw.
        place = to_index(pick, spare, jnp.where(explores, num_allowed, policy.num_draws), 2**31)

        def or_explore(greedy: Array) -> Array:
            if mask.ndim == 1:
                explored = (
                    jnp.nonzero(mask, size=len(arms))[0]
                    .astype(jnp.int32)
                    .at[place]
                    .get(mode="clip")
                )
            else:
                explored = (jnp.cumsum(allowed, 1) <= place[:, None]).sum(1, dtype=jnp.int32)
            return jnp.where(explores, explored, greedy)

        if shared and mask.ndim == 1:
            arm = or_explore(won.at[place].get(mode="clip"))
            chance = shares[arm]
        elif shared:
            each = jax.vmap(lambda row: winners(values, ties, row[:, None]))(allowed)
            arm = or_explore(jnp.take_along_axis(each, place[:, None], 1, mode="clip")[:, 0])
            chance = (each == arm[:, None]).mean(1, dtype=jnp.float32)
        else:
            features: Any = None if contexts is None else _rows(contexts, rows).astype(jnp.float32)
            arm = or_explore(server.fresh_winners(rows, features, allowed.T))
            if features is not None:
                usable &= (jnp.abs(features) <= LARGEST_VALUE).all(1)
            if not propensities:
                return jnp.where(usable, arm, -1), None
            chances = jax.vmap(partial(policy._chances, server.posterior))
            chance = chances(features, _rows(mask, rows), arm[:, None])[:, 0]
        return jnp.where(usable, arm, -1), server.mix(chance, usable, num_allowed)

    return map_tiles(tile, count, most)


def _choose(
    policy: "Policy",
    key: Array,
    state: State,
    contexts: Any,
    mask: Any,
    count: int | None,
    propensities: bool,
) -> tuple[Array, Array | None]:
    server = Server.of(policy, stream_of(key), state)
    chosen = by_platform(partial(decide, server, contexts, mask, count or 1, propensities))
    return jax.tree.map(lambda array: array[0], chosen) if count is None else chosen


choose_batch = kernel("count", "propensities")(_choose)
# One decision is too small to gain from wide vectors, and is spared the test for them.
choose_one = jax.jit(_choose, static_argnames=("count", "propensities"))


@jax.jit
def probabilities(policy: "Policy", key: Array, state: State, contexts: Any, mask: Any) -> Array:
    server, arms = Server.of(policy, stream_of(key), state), lax.iota(jnp.int32, policy.num_arms)
    mask = jnp.ones(len(arms), bool) if mask is None else mask
    if contexts is None:
        values, ties = by_platform(server.shared_draws)

    def one(context: Any, allowed: Array) -> Array:
        if context is None:
            chances = _shares(winners(values, ties, allowed[:, None]), len(arms))
        else:
            chances = policy._chances(server.posterior, context.astype(jnp.float32), allowed, arms)
        return server.mix(chances, allowed, allowed.sum())

    tables = [array for array in (contexts, mask) if array is not None and array.ndim == 2]
    if not tables:
        return one(contexts, mask)
    if len(tables[0]) != len(tables[-1]):
        raise ValueError("contexts and mask must have the same number of rows.")

    def tile(rows: Array) -> Array:
        return jax.vmap(one)(None if contexts is None else _rows(contexts, rows), _rows(mask, rows))

    work = len(arms) * max(policy.num_draws, 64 * len(arms))
    return by_platform(
        lambda hardware: map_tiles(tile, len(tables[0]), 8 * hardware.stored_tile // work)
    )


@partial(jax.jit, static_argnames="count")
def draw_values(policy: "Policy", key: Array, state: State, context: Any, count: int) -> Array:
    server = Server.of(policy, stream_of(key), state)

    def tile(draws: Array) -> Array:
        return server.draw(
            draws, None if context is None else _rows(context, draws).astype(jnp.float32)
        ).T

    return by_platform(lambda hardware: map_tiles(tile, count, server.draws_a_tile(hardware))).T
