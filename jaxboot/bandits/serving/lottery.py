"""The slates that a batch chooses among, and their exact probabilities.

A batch shares some posterior draws, and each decision takes the winners of one. Among thousands of
arms those would be too dear, and could reach only a few. So there the likeliest arms are drawn one
by one, and all the others, the *crowd*, enter each draw as a few anonymous values. A decision fills
a place that the crowd has won by a lottery, in which each arm holds tickets by its own chance.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import Hardware, current_hardware, stored
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.tiles import map_tiles, take, take_along
from jaxboot._core.grouping import group_sums
from jaxboot._core.types import AnyArray
from jaxboot.bandits.serving.posterior import Server, evenly_apart, ranked, tie_breakers
from jaxboot.bandits.serving.requests import LONGEST_SLATE
from jaxboot.random import Address, Purpose, to_index

FEW_ARMS = 64
FEW_CANDIDATES = 1024  # a longer list that a whole batch shares is served as a catalogue is
_TICKETS = 2**30


class Lottery(NamedTuple):
    winners: Array  # (position, draw): a place, or -1 for none, or -2 - j for the crowd's j-th best
    tickets: Array | None = None  # of each place

    def chances(self, size: int) -> Array:
        """(position, place)"""
        xp = current_hardware().xp
        length, draws = self.winners.shape
        bins = xp.where(self.winners >= 0, self.winners, size + (self.winners == -1))
        bins += (size + 2) * xp.arange(length, dtype=np.int32)[:, None]
        ones = xp.ones(bins.size, np.float32)
        counts = group_sums(ones, bins.ravel(), length * (size + 2)).reshape(length, -1)
        if self.tickets is None:
            return counts[:, :size] / draws
        shares = self.tickets.astype(np.float32) / xp.maximum(
            self.tickets.sum(dtype=np.int32), 1
        ).astype(np.float32)
        return (counts[:, :size] + counts[:, size, None] * shares[None]) / draws

    def slates(self, stream: AnyArray, decisions: Array, draws: Array) -> Array:
        """(position, decision), from the given shared draw of each."""
        xp = current_hardware().xp
        places = xp.take(self.winners, draws, 1, mode="clip")
        if self.tickets is None:
            return places
        ends = self.tickets.cumsum(dtype=np.int32)
        word, spare, *_ = Address(stream, decisions).words(Purpose.CHOICE, 1)
        # No arm holds as many tickets as lie between two of these, so a slate has no arm twice.
        drawn = stored(
            lambda: evenly_apart(to_index(word, spare, ends[-1], 2**31), ends[-1], len(places))
        )
        own = take_along(drawn, -2 - places, 0)
        return xp.where(places < -1, xp.searchsorted(ends, own, "right").astype(np.int32), places)


def hold_lottery(
    server: Server,
    cells: Array | None,
    allowed: Array,
    length: int,
    has_a_crowd: bool,
    hardware: Hardware,
) -> Lottery:
    """Draw the slates of one offer, whose ``cells`` and ``allowed`` are columns."""
    xp, size, num_draws = hardware.xp, len(allowed), server.policy.num_draws
    if has_a_crowd and length <= LONGEST_SLATE:
        cells = xp.arange(size, dtype=np.int32)[:, None] if cells is None else cells
        among_a_crowd = _among_a_crowd if xp is np else _among_a_crowd.function
        return among_a_crowd(server, cells, allowed, length)
    values = server.values(num_draws, cells, None, hardware)
    ties = partial(tie_breakers, server.stream, xp.arange(num_draws, dtype=np.uint32), cells, size)
    return Lottery(ranked(values, ties, allowed, length))


@kernel("length")
def _among_a_crowd(server: Server, cells: Array, allowed: Array, length: int) -> Lottery:
    size, num_draws, hardware = len(allowed), server.policy.num_draws, current_hardware()
    draws = lax.iota(jnp.uint32, num_draws)
    weights, best, places = _survey(server, cells, allowed[:, 0], length, hardware)
    likeliest, head = lax.top_k(jnp.where(allowed[:, 0], weights, -1), FEW_ARMS)
    num_allowed = allowed.sum(dtype=jnp.int32)
    # A rarer winner might win none of the shared draws, and a crowd must be able to fill a slate.
    leads = (likeliest >= length / FEW_ARMS) & (jnp.arange(FEW_ARMS) < num_allowed - length)
    leads = jnp.where(num_allowed <= FEW_ARMS, likeliest >= 0, leads)
    crowd = allowed[:, 0] & ~jnp.zeros(size, bool).at[head].set(leads)

    anonymous = lax.top_k(jnp.where(take(crowd, places), best, -jnp.inf), length)[0]
    values = server.values(num_draws, cells[head], None, hardware, first=num_draws)
    values = jnp.concatenate([values, anonymous[draws % len(anonymous)].T])
    enters = jnp.concatenate([leads, jnp.broadcast_to(crowd.any(), length)])[:, None]
    winners = ranked(
        values, partial(tie_breakers, server.stream, draws, None, len(values)), enters, length
    )
    names = jnp.concatenate([head, -2 - lax.iota(jnp.int32, length), jnp.full(1, -1, jnp.int32)])
    return Lottery(names[winners], _tickets(jnp.where(crowd, weights, 0), crowd, length))


def _survey(
    server: Server, cells: Array, allowed: Array, length: int, hardware: Hardware
) -> tuple[Array, Array, Array]:
    """Each arm's rough chance of making the slate, and each draw's best values and places."""
    size, policy = len(cells), server.policy
    one = server.narrowed(cells[:1])
    knows_tails = policy.chance_above(one.posterior, jnp.zeros((1, 1), jnp.float32)) is not None
    affordable = (2**18 if knows_tails else 2**26) >> (size - 1).bit_length()
    count = min(max(affordable, 32), policy.num_draws)
    values = server.values(count, cells, None, hardware)
    values = jnp.where(allowed[:, None] & ~jnp.isnan(values), values, -jnp.inf)
    kept = min(FEW_ARMS + length, size)
    if knows_tails:
        best, places = lax.top_k(values.T, kept)

        def chance(rows: Array) -> Array:
            """Of beating the last of the other arms that would make the slate."""
            last, runner_up = best[None, :, length - 1], best[None, :, length]
            bars = jnp.where(values[rows] >= last, runner_up, last)
            own = server.narrowed(cells[rows]).posterior
            return stored(lambda: jnp.asarray(policy.chance_above(own, bars))).mean(1)

        return map_tiles(chance, size, hardware.stored_tile // (4 * count)), best, places

    # top_k gives a tie to the first arm, so each draw begins at a random one.
    word, spare, *_ = Address(server.stream, lax.iota(jnp.uint32, count)).words(Purpose.INDEX)
    starts = to_index(word, spare, size, size)[:, None]
    best, places = lax.top_k(jax.vmap(jnp.roll)(values.T, -starts[:, 0]), kept)
    places = (places + starts) % size
    wins = jnp.zeros(size, jnp.float32).at[places[:, :length]].add(1 / count)
    alike = allowed & _is_like_a_new_arm(server, cells, allowed & server.is_new[cells[:, 0]])
    return (
        jnp.where(alike, jnp.where(alike, wins, 0).sum() / alike.sum(), wins).astype(jnp.float32),
        best,
        places,
    )


def _is_like_a_new_arm(server: Server, cells: Array, is_new: Array) -> Array:
    """Arms with one posterior have one chance, which their wins together estimate."""
    arrays, axes = map(jax.tree.leaves, (server.narrowed(cells).posterior, server.arm_axes()))
    for array, axis in zip(arrays, axes, strict=True):
        if axis >= 0:
            rows = jnp.moveaxis(array, axis, 0).reshape(len(cells), -1)
            is_new &= (rows == rows[is_new.argmax()][None]).all(1)
    return is_new


def _tickets(weights: Array, crowd: Array, length: int) -> Array:
    """At least one for each, and at most one in ``length`` of them all."""
    tickets = (weights / jnp.maximum(weights.sum(), 1e-30) * _TICKETS).astype(jnp.int32) + crowd
    if length == 1:
        return tickets
    largest = tickets[lax.top_k(jnp.where(crowd, weights, -1), length)[1]]
    others = tickets.sum(dtype=jnp.int32) - (largest.cumsum() - largest)
    return jnp.minimum(tickets, (others // (length - jnp.arange(length, dtype=jnp.int32))).min())
