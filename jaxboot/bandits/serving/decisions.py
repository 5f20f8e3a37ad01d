"""From posterior draws to decisions and their propensities."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import Hardware, by_platform, current_hardware, stored
from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.tiles import map_tiles, take_along
from jaxboot._core.types import Count, PyTree
from jaxboot.bandits.policies.argument import Argument
from jaxboot.bandits.policies.model import LARGEST_VALUE
from jaxboot.bandits.serving.lottery import FEW_ARMS, FEW_CANDIDATES, Lottery, hold_lottery
from jaxboot.bandits.serving.posterior import (
    Fit,
    Server,
    evenly_apart,
    nth_allowed,
    ranked,
    tie_breakers,
    traced_fit,
)
from jaxboot.bandits.serving.requests import Request, padded_size
from jaxboot.random import stream_of

Chosen = tuple[Array, Array | None]  # arms and their propensities, as (decision, position)
_MOST_FRESH_VALUES = 2**24
_LARGEST_TABLE = 2**27


class Offer(NamedTuple):
    """What some decisions may choose from. Arrays have a column for each, or one for all."""

    server: Server  # with the thresholds of their groups
    arms: Array | None  # None for all of them, in order
    cells: Array | None
    allowed: Array | None
    contexts: Array | None  # a row for each

    @classmethod
    def of(cls, server: Server, request: Request, decisions: Array) -> "Offer":
        xp = current_hardware().xp

        def columns(table: Any) -> PyTree:
            if table is None:
                return None
            return (
                table[:, None] if table.ndim == 1 else xp.take(table, decisions, 0, mode="clip").T
            )

        policy, (contexts, allowed, arms) = server.policy, map(columns, request[:3])
        cells, valid = arms, []
        if arms is not None:
            valid.append(arms >= 0)
            allowed = None if allowed is None else take_along(allowed, arms, 0)
        if request.groups is not None:
            groups = columns(request.groups[..., None])
            own = xp.arange(policy.num_arms, dtype=np.int32)[:, None] if arms is None else arms
            cells = groups * policy.num_arms + own
            server = server._replace(threshold=server.threshold[groups[0]])
            valid.append(xp.broadcast_to(groups >= 0, cells.shape))
        for flags in valid:
            allowed = flags if allowed is None else allowed & flags
        if contexts is not None:
            contexts = xp.broadcast_to(contexts.T, (len(decisions), len(contexts)))
        return cls(server, arms, cells, allowed, contexts)

    @property
    def size(self) -> int:
        return self.server.policy.num_arms if self.arms is None else len(self.arms)

    def allowed_in(self, count: int) -> Array:
        xp = current_hardware().xp
        return xp.broadcast_to(True if self.allowed is None else self.allowed, (self.size, count))

    def chosen(self, places: Array, propensities: Array | None) -> Chosen:
        xp = current_hardware().xp
        arms = places if self.arms is None else take_along(self.arms, places, 0)
        real = places >= 0
        if self.contexts is not None:
            real &= (xp.abs(self.contexts) <= LARGEST_VALUE).all(1)[None]
        logged = None if propensities is None else xp.where(real, propensities, 0).T
        return xp.where(real, arms, -1).T, logged

    def integrated(self, places: Array) -> Array:
        """With contexts: the chance of winning of each of a column of places for each decision."""

        def one(context: Any, cells: Array | None, allowed: Array, places: Array) -> Array:
            own = self.server.narrowed(None if cells is None else cells[:, None])
            return own.policy.win_probabilities(own.posterior, context, allowed, places)

        count = places.shape[1]
        cells = None if self.cells is None else jnp.broadcast_to(self.cells, (self.size, count))
        return jax.vmap(one, (0, 1, 1, 1), 1)(self.contexts, cells, self.allowed_in(count), places)


def _from_fresh_draws(
    server: Server,
    request: Request,
    count: int,
    length: int,
    propensities: bool,
    hardware: Hardware,
    first: Count,
) -> Chosen:
    def tile(decisions: Array) -> Chosen:
        own, _, cells, allowed, contexts = offer = Offer.of(server, request, decisions)
        places = own.fresh_places(decisions + first, contexts, cells, allowed, length)
        if not propensities:
            return offer.chosen(places, None)
        num_allowed = offer.allowed_in(1 if allowed is None else allowed.shape[1]).sum(0)
        return offer.chosen(places, own.mix(offer.integrated(places), places >= 0, num_allowed))

    return map_tiles(
        tile, count, server.draws_a_tile(hardware, request.width(server.policy.num_arms))
    )


def _lottery(
    server: Server, request: Request, length: int, hardware: Hardware
) -> tuple[Offer, Lottery, Array]:
    """For decisions that all have one offer, with its propensities as (position, place)."""
    xp = current_hardware().xp
    offer = Offer.of(server, request, xp.zeros(1, np.uint32))
    allowed = offer.allowed_in(1)
    has_a_crowd = offer.size > (FEW_ARMS if offer.arms is None else FEW_CANDIDATES)
    lottery = hold_lottery(server, offer.cells, allowed, length, has_a_crowd, hardware)
    is_filled = xp.arange(length)[:, None] < allowed.sum()
    return (
        offer,
        lottery,
        offer.server.mix(lottery.chances(offer.size), allowed.T & is_filled, allowed.sum()),
    )


def _from_a_lottery(
    server: Server, request: Request, count: int, length: int, hardware: Hardware, first: Count
) -> Chosen:
    xp = current_hardware().xp
    offer, lottery, propensities = _lottery(server, request, length, hardware)
    allowed = offer.allowed_in(1)[:, 0]
    num_allowed, in_order = allowed.sum(dtype=np.int32), xp.arange(len(allowed), dtype=np.int32)
    if offer.allowed is not None:  # XLA would take minutes to fold this for a million constants
        in_order = (
            np.flatnonzero(allowed) if xp is np else xp.nonzero(allowed, size=len(allowed))[0]
        )

    def tile(decisions: Array) -> Chosen:
        explores, pick = stored(lambda: offer.server.picks(decisions, num_allowed))
        ranks = evenly_apart(pick, num_allowed, length)
        explored = xp.where(ranks < 0, -1, xp.take(in_order, ranks, mode="clip").astype(np.int32))
        places = xp.where(explores[None], explored, lottery.slates(server.stream, decisions, pick))
        return offer.chosen(places, take_along(propensities, places, 1))

    return map_tiles(tile, count, hardware.stored_tile // length, first)


def _row_by_row(
    server: Server,
    request: Request,
    count: int,
    length: int,
    hardware: Hardware,
    finish: Callable[[Offer, Array, Array], PyTree],
) -> PyTree:
    """``finish(offer, decisions, winners)``, with winners as (position, decision, draw)."""
    xp = current_hardware().xp
    policy, size = server.policy, request.width(server.policy.num_arms)
    num_draws, num_cells = policy.num_draws, policy._num_cells
    draws, table = xp.arange(num_draws, dtype=np.uint32), None
    takes_all = request.candidates is None and request.groups is None
    pays = num_cells <= min(count * size, _LARGEST_TABLE // num_draws)
    if request.contexts is None and (takes_all or pays):
        table = server.values(
            num_draws,
            None if takes_all else xp.arange(num_cells, dtype=np.int32)[:, None],
            None,
            hardware,
        )

    def winners_of(decisions: Array) -> Array:
        offer, shape = Offer.of(server, request, decisions), (size, len(decisions))
        every = xp.arange(size, dtype=np.int32)[:, None]
        cells = xp.broadcast_to(every if offer.cells is None else offer.cells, shape)

        def of_row(cells: Array, context: Array) -> Array:
            return server.draw(
                draws, cells[:, None], xp.broadcast_to(context, (num_draws, len(context)))
            )

        if offer.contexts is not None:
            values = jax.vmap(of_row, (1, 0), 1)(cells, offer.contexts)
        elif table is None:
            values = server.values(num_draws, cells.reshape(-1, 1), None, hardware).reshape(
                *shape, -1
            )
        else:
            values = table[:, None] if takes_all else xp.take(table, cells, 0, mode="clip")
        ties = partial(
            tie_breakers, server.stream, draws, (every if takes_all else cells)[..., None], size
        )
        values = xp.broadcast_to(values, (*shape, num_draws))
        return ranked(values, ties, offer.allowed_in(shape[1])[..., None], length)

    most = (8 if takes_all else 2) * hardware.stored_tile // (size * num_draws)

    def tile(decisions: Array) -> PyTree:
        if xp is np:  # only the ranking must stay in the cache, and the rest is dear for each call
            winners = map_tiles(winners_of, len(decisions), most, decisions[0], axis=1)
        else:
            winners = winners_of(decisions)
        return finish(Offer.of(server, request, decisions), decisions, winners)

    return map_tiles(
        tile, count, max(hardware.rejection_tile // (length * num_draws), 1) if xp is np else most
    )


def decide(offer: Offer, decisions: Array, winners: Array, first: Count = 0) -> Chosen:
    """Take one shared draw for each decision. Their random numbers are counted from ``first``."""
    xp = current_hardware().xp
    allowed = offer.allowed_in(len(decisions))
    num_allowed = allowed.sum(0, dtype=np.int32)
    explores, pick = offer.server.picks(decisions + first, num_allowed)
    greedy = take_along(winners, pick[None, :, None], 2)[..., 0]
    explored = nth_allowed(allowed, evenly_apart(pick, num_allowed, len(winners)))
    places = xp.where(explores[None], explored, greedy)
    chance = (winners == places[..., None]).mean(2, dtype=np.float32)
    return offer.chosen(places, offer.server.mix(chance, places >= 0, num_allowed))


def tabulate(offer: Offer, decisions: Array, winners: Array) -> Array:
    """(decision, place, position)"""
    xp = current_hardware().xp
    chances = Lottery(winners.reshape(-1, winners.shape[-1])).chances(offer.size)
    chances = chances.reshape(*winners.shape[:2], -1).swapaxes(1, 2)
    allowed = offer.allowed_in(len(decisions))
    is_filled = xp.arange(len(winners))[:, None, None] < allowed.sum(0)
    return offer.server.mix(chances, allowed[None] & is_filled, allowed.sum(0)).T


@kernel("count", "slate_size", "propensities")
def choose(
    argument: Argument,
    key: Array,
    known: Fit | Array,
    request: Request,
    count: int | None,
    slate_size: int | None,
    propensities: bool,
    first: Count = 0,
) -> Chosen:
    """Make ``count`` decisions, which are those from ``first`` on of a longer batch."""
    server = Server.of(argument, stream_of(key), known)
    chosen = choices(server, request, count or 1, slate_size or 1, propensities, first)
    index = 0 if count is None else slice(None), 0 if slate_size is None else slice(None)
    return jax.tree.map(lambda array: array[index], chosen)


def choices(
    server: Server, request: Request, size: int, length: int, propensities: bool, first: Count = 0
) -> Chosen:
    """Return ``size`` slates of this ``length``, in the way that suits the request."""
    by_row = request.contexts is not None or bool(request.lengths)
    width = request.width(server.policy.num_arms)
    is_cheap = (
        by_row or width <= FEW_ARMS or padded_size(width) * padded_size(size) <= _MOST_FRESH_VALUES
    )
    integrates = request.contexts is not None and length == 1

    def on(hardware: Hardware) -> Chosen:
        if integrates or (is_cheap and not propensities):
            return _from_fresh_draws(server, request, size, length, propensities, hardware, first)
        if by_row:
            return _row_by_row(
                server, request, size, length, hardware, partial(decide, first=first)
            )
        arms, logged = _from_a_lottery(server, request, size, length, hardware, first)
        return arms, logged if propensities else None

    return by_platform(on)


@kernel("slate_size")
def probabilities(
    argument: Argument, key: Array, known: Fit | Array, request: Request, slate_size: int | None
) -> Array:
    return chances(Server.of(argument, stream_of(key), known), request, slate_size)


def chances(server: Server, request: Request, slate_size: int | None) -> Array:
    """Return the propensity of everything on offer."""
    length = slate_size or 1
    count, size = max(request.lengths, default=1), request.width(server.policy.num_arms)

    def integrate(decisions: Array) -> Array:
        offer = Offer.of(server, request, decisions)
        allowed = offer.allowed_in(len(decisions))
        chances = offer.integrated(lax.broadcasted_iota(jnp.int32, allowed.shape, 0))
        return server.mix(chances, allowed, allowed.sum(0)).T[..., None]

    def on(hardware: Hardware) -> Array:
        if request.contexts is not None and length == 1:
            return map_tiles(integrate, count, hardware.stored_tile // (8 * size * size))
        if request.contexts is not None or request.lengths:
            return _row_by_row(server, request, count, length, hardware, tabulate)
        return _lottery(server, request, length, hardware)[2].T[None]

    index = (
        slice(None) if request.lengths else 0,
        slice(None),
        0 if slate_size is None else slice(None),
    )
    return by_platform(on)[index]


@kernel("count")
def draw_values(
    argument: Argument, key: Array, parts: Array, request: Request, count: int
) -> Array:
    """Return draws with axes (view, arm, draw). A second view, if any, is the hopeful one."""
    server = Server.of(argument, stream_of(key), traced_fit(argument, parts, with_hopes=True))
    _, _, cells, _, contexts = Offer.of(server, request, jnp.zeros(1, jnp.uint32))

    def of_view(posterior: PyTree) -> Array:
        own, context = (
            server._replace(posterior=posterior),
            None if contexts is None else contexts[0],
        )
        return by_platform(partial(own.values, count, cells, context))

    return scan(lambda _, posterior: (None, of_view(posterior)), None, server.posterior)[1]
