"""From posterior draws to decisions and their propensities.

Thompson sampling chooses the arms with the largest values in a posterior draw, and a small share of
decisions explore evenly instead. A *propensity* is the probability with which an arm is chosen,
which users log so as to judge other policies later. There are three ways to decide:

- From *fresh* draws, one for each decision. This serves when no propensity is wanted, or with
  contexts, where the policy can integrate it.
- By a *lottery*, when all decisions have the same offer. The batch shares some draws and each
  decision takes one at random, so an arm's chance is exactly the share that it wins.
- *Row by row*, when the offers differ. The draws are shared too, but each decision ranks them among
  its own arms.

A *place* is an index into the arms on offer. A *slate* is the ``length`` arms that a decision
chooses, and a *position* is an index into it. *Groups* are separate bandits with the same arms, and
a *cell* is the posterior's row for one arm of one group. A *tile* is the decisions that are
computed together, and ``map_tiles`` calls a function on the numbers of each tile and joins the
results. The code runs in a *kernel*, which is a jitted function, or in NumPy.

A ``Request`` holds a batch's contexts (features), mask of allowed arms, lists of candidate arms and
groups, and its ``lengths`` are empty unless those differ between decisions. A ``PosteriorSampler``
is a fitted policy with the batch's random key. Its ``picks`` say whether each decision explores,
and give it a random index: of an allowed arm if so, and else of a shared draw. Its ``mix`` turns a
chance of winning a draw into a propensity, by allowing for exploration. A decision's random numbers
are a hash of its number, so ``first`` lets a long batch be made in blocks.
"""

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
from jaxboot.bandits.policies.argument import PolicyArgument
from jaxboot.bandits.policies.model import LARGEST_VALUE
from jaxboot.bandits.serving.lottery import FEW_ARMS, FEW_CANDIDATES, Lottery, hold_lottery
from jaxboot.bandits.serving.posterior import (
    PosteriorFit,
    PosteriorSampler,
    evenly_apart,
    nth_allowed,
    rank_allowed,
    tie_breakers,
    traced_fit,
)
from jaxboot.bandits.serving.requests import Request, padded_size
from jaxboot.random import stream_of

Chosen = tuple[Array, Array | None]  # arms and their propensities, as (decision, position)
# Past this many arms times decisions, a batch shares its draws even if it needs no propensities.
_MOST_FRESH_VALUES = 2**24
# The most values in a table of every cell's shared draws, from which candidates look theirs up.
_LARGEST_TABLE = 2**27


class Offer(NamedTuple):
    """What some decisions may choose from.

    ``arms``, ``cells`` and ``allowed`` have a row for each place, and a column for each decision or
    one for all.
    """

    sampler: PosteriorSampler  # with their groups' thresholds for exploring
    arms: Array | None  # None for all of them, in order
    cells: Array | None  # the same as ``arms``, unless there are groups
    allowed: Array | None  # None if every place is
    contexts: Array | None  # a row for each decision

    @classmethod
    def of(cls, sampler: PosteriorSampler, request: Request, decisions: Array) -> "Offer":
        """Gather the offer of the decisions with these row numbers in the request.

        Every way of deciding starts a tile with this. It merges the mask, the gaps among the
        candidates and any invalid group into ``allowed``, and finds each place's cell in its group.
        """
        xp = current_hardware().xp
        num_arms = sampler.policy.num_arms

        def columns(table: Any) -> PyTree:
            """Turn a part of the request into a column for each decision, or one for all."""
            if table is None:
                return None
            if table.ndim == 1:
                return table[:, None]
            return xp.take(table, decisions, 0, mode="clip").T

        contexts = columns(request.contexts)
        allowed = columns(request.mask)
        arms = columns(request.candidates)
        cells = arms
        valid = []  # a candidate or a group of -1 is not
        if arms is not None:
            valid.append(arms >= 0)
            allowed = None if allowed is None else take_along(allowed, arms, 0)
        if request.groups is not None:
            groups = columns(request.groups[..., None])
            offered = xp.arange(num_arms, dtype=np.int32)[:, None] if arms is None else arms
            cells = groups * num_arms + offered
            sampler = sampler._replace(threshold=sampler.threshold[groups[0]])
            valid.append(xp.broadcast_to(groups >= 0, cells.shape))
        for flags in valid:
            allowed = flags if allowed is None else allowed & flags
        if contexts is not None:
            contexts = xp.broadcast_to(contexts.T, (len(decisions), len(contexts)))
        return cls(sampler, arms, cells, allowed, contexts)

    @property
    def size(self) -> int:
        """The number of places that each decision has, whether or not they are allowed."""
        return self.sampler.policy.num_arms if self.arms is None else len(self.arms)

    def allowed_in(self, count: int) -> Array:
        """Return which places are allowed in each of ``count`` decisions, as (place, decision).

        This spells out an ``allowed`` that is None or one column, for code that counts or ranks the
        allowed places of each decision.
        """
        xp = current_hardware().xp
        return xp.broadcast_to(True if self.allowed is None else self.allowed, (self.size, count))

    def chosen(self, places: Array, propensities: Array | None) -> Chosen:
        """Turn places and their propensities, as (position, decision), into what is returned.

        That has arms for places, and the axes swapped. An empty position gets arm -1 and propensity
        0. So does a decision whose context is NaN or huge, which a trace cannot refuse.
        """
        xp = current_hardware().xp
        arms = places if self.arms is None else take_along(self.arms, places, 0)
        real = places >= 0
        if self.contexts is not None:
            real &= (xp.abs(self.contexts) <= LARGEST_VALUE).all(1)[None]
        logged = None if propensities is None else xp.where(real, propensities, 0).T
        return xp.where(real, arms, -1).T, logged

    def integrated(self, places: Array) -> Array:
        """Return the chance that each of these places wins a draw, given its decision's context.

        The policy integrates it from the posterior. ``places`` and the result have a column for
        each decision. A decision that has a context and chooses one arm gets its propensity from
        this, and so needs only one draw.
        """

        def one(context: Any, cells: Array | None, allowed: Array, places: Array) -> Array:
            """Return one decision's chances, from the posterior of its own cells alone."""
            own = self.sampler.narrowed(None if cells is None else cells[:, None])
            return own.policy.win_probabilities(own.posterior, context, allowed, places)

        count = places.shape[1]
        cells = None if self.cells is None else jnp.broadcast_to(self.cells, (self.size, count))
        return jax.vmap(one, (0, 1, 1, 1), 1)(self.contexts, cells, self.allowed_in(count), places)


def _from_fresh_draws(
    sampler: PosteriorSampler,
    request: Request,
    count: int,
    length: int,
    propensities: bool,
    hardware: Hardware,
    first: Count,
) -> Chosen:
    """Make ``count`` decisions, each from a posterior draw of its own.

    No draws are shared from which to count propensities. So those may be asked for only with
    contexts and slates of one arm, where the policy integrates them.
    """

    def tile(decisions: Array) -> Chosen:
        """Choose for the decisions with these row numbers, and add any propensities."""
        offer = Offer.of(sampler, request, decisions)
        places = offer.sampler.fresh_places(
            decisions + first, offer.contexts, offer.cells, offer.allowed, length
        )
        if not propensities:
            return offer.chosen(places, None)
        num_columns = 1 if offer.allowed is None else offer.allowed.shape[1]
        num_allowed = offer.allowed_in(num_columns).sum(0)
        logged = offer.sampler.mix(offer.integrated(places), places >= 0, num_allowed)
        return offer.chosen(places, logged)

    width = request.width(sampler.policy.num_arms)
    return map_tiles(tile, count, sampler.draws_a_tile(hardware, width))


def _lottery(
    sampler: PosteriorSampler, request: Request, length: int, hardware: Hardware
) -> tuple[Offer, Lottery, Array]:
    """Make the shared draws of a batch whose decisions all have the same offer.

    It returns that offer, its lottery, and the propensities with axes (position, place). Among many
    arms, the unlikely ones are not drawn one by one, but as a *crowd*. A ``Lottery`` holds the
    winning slate of each draw. Choosing and reporting probabilities both start here, and so agree.
    """
    xp = current_hardware().xp
    offer = Offer.of(sampler, request, xp.zeros(1, np.uint32))
    allowed = offer.allowed_in(1)
    has_a_crowd = offer.size > (FEW_ARMS if offer.arms is None else FEW_CANDIDATES)
    lottery = hold_lottery(sampler, offer.cells, allowed, length, has_a_crowd, hardware)
    is_filled = xp.arange(length)[:, None] < allowed.sum()
    propensities = offer.sampler.mix(
        lottery.chances(offer.size), allowed.T & is_filled, allowed.sum()
    )
    return offer, lottery, propensities


def _from_a_lottery(
    sampler: PosteriorSampler,
    request: Request,
    count: int,
    length: int,
    hardware: Hardware,
    first: Count,
) -> Chosen:
    """Decide for a batch with one offer. Each decision takes a shared draw's slate, or explores.

    The draws are made and ranked once, so each further decision costs little but a hash.
    """
    xp = current_hardware().xp
    offer, lottery, propensities = _lottery(sampler, request, length, hardware)
    allowed = offer.allowed_in(1)[:, 0]
    num_allowed = allowed.sum(dtype=np.int32)
    if offer.allowed is None:  # XLA would take minutes to fold ``nonzero`` of a million constants
        allowed_places = xp.arange(len(allowed), dtype=np.int32)
    elif xp is np:
        allowed_places = np.flatnonzero(allowed)
    else:
        allowed_places = xp.nonzero(allowed, size=len(allowed))[0]

    def tile(decisions: Array) -> Chosen:
        """Choose for the decisions with these numbers, and look up their propensities."""
        explores, pick = stored(lambda: offer.sampler.picks(decisions, num_allowed))
        # An exploring slate takes distinct ranks among the allowed arms, with -1 if they run out.
        ranks = evenly_apart(pick, num_allowed, length)
        explored = xp.where(
            ranks < 0, -1, xp.take(allowed_places, ranks, mode="clip").astype(np.int32)
        )
        places = xp.where(explores[None], explored, lottery.slates(sampler.stream, decisions, pick))
        return offer.chosen(places, take_along(propensities, places, 1))

    return map_tiles(tile, count, hardware.stored_tile // length, first)


def _row_by_row(
    sampler: PosteriorSampler,
    request: Request,
    count: int,
    length: int,
    hardware: Hardware,
    finish: Callable[[Offer, Array, Array], PyTree],
) -> PyTree:
    """Rank the shared draws among each decision's own arms, and hand the winners to ``finish``.

    ``finish(offer, decisions, winners)`` is ``decide`` or ``tabulate_propensities``. It is called
    for each tile, with winning places that have axes (position, decision, draw), and its results
    are joined. This gives exact propensities when each decision has its own mask, candidates, group
    or context.
    """
    xp = current_hardware().xp
    size = request.width(sampler.policy.num_arms)
    num_draws = sampler.policy.num_draws
    num_cells = sampler.policy._num_cells
    draws = xp.arange(num_draws, dtype=np.uint32)

    # With no contexts a cell has the same draws in every decision, so one table can serve them all.
    takes_all_cells = request.candidates is None and request.groups is None
    table_pays = num_cells <= min(count * size, _LARGEST_TABLE // num_draws)
    table = None
    if request.contexts is None and (takes_all_cells or table_pays):
        all_cells = None if takes_all_cells else xp.arange(num_cells, dtype=np.int32)[:, None]
        table = sampler.values(num_draws, all_cells, None, hardware)

    def values_in_context(cells: Array, context: Array) -> Array:
        """Return the shared draws of one decision's cells in its context, as (place, draw)."""
        shape = num_draws, len(context)
        return sampler.draw(draws, cells[:, None], xp.broadcast_to(context, shape))

    def winners_of(decisions: Array) -> Array:
        """Return each draw's best places for these decisions, as (position, decision, draw)."""
        offer = Offer.of(sampler, request, decisions)
        shape = size, len(decisions)
        every_place = xp.arange(size, dtype=np.int32)[:, None]
        cells = xp.broadcast_to(every_place if offer.cells is None else offer.cells, shape)
        if offer.contexts is not None:
            values = jax.vmap(values_in_context, (1, 0), 1)(cells, offer.contexts)
        elif table is None:
            values = sampler.values(num_draws, cells.reshape(-1, 1), None, hardware)
            values = values.reshape(*shape, -1)
        elif takes_all_cells:
            values = table[:, None]
        else:
            values = xp.take(table, cells, 0, mode="clip")
        tied_cells = every_place if takes_all_cells else cells
        ties = partial(tie_breakers, sampler.stream, draws, tied_cells[..., None], size)
        values = xp.broadcast_to(values, (*shape, num_draws))
        return rank_allowed(values, ties, offer.allowed_in(len(decisions))[..., None], length)

    # A tile ranks a small multiple of the values that the device likes to hold at once. It can take
    # more if all its decisions read the same draws.
    most_ranked = (8 if takes_all_cells else 2) * hardware.stored_tile // (size * num_draws)
    # In NumPy only the ranking must stay in the cache, and the rest is dear for each call. So there
    # a tile is sized by its winners alone, and is ranked in smaller pieces.
    most_finished = most_ranked
    if xp is np:
        most_finished = max(hardware.rejection_tile // (length * num_draws), 1)

    def tile(decisions: Array) -> PyTree:
        """Rank the draws for these decisions, and finish them."""
        if xp is np:
            winners = map_tiles(winners_of, len(decisions), most_ranked, decisions[0], axis=1)
        else:
            winners = winners_of(decisions)
        return finish(Offer.of(sampler, request, decisions), decisions, winners)

    return map_tiles(tile, count, most_finished)


def decide(offer: Offer, decisions: Array, winners: Array, first: Count = 0) -> Chosen:
    """Give each decision the slate of one of the shared draws at random, unless it explores.

    ``winners`` holds places, with axes (position, decision, draw). An arm's chance is the share of
    the draws in which it wins that position. The decisions' random numbers are counted from
    ``first``.
    """
    xp = current_hardware().xp
    allowed = offer.allowed_in(len(decisions))
    num_allowed = allowed.sum(0, dtype=np.int32)
    explores, pick = offer.sampler.picks(decisions + first, num_allowed)
    greedy = take_along(winners, pick[None, :, None], 2)[..., 0]
    # An exploring slate takes distinct ranks among the allowed arms, which then become places.
    explored = nth_allowed(allowed, evenly_apart(pick, num_allowed, len(winners)))
    places = xp.where(explores[None], explored, greedy)
    chance = (winners == places[..., None]).mean(2, dtype=np.float32)
    return offer.chosen(places, offer.sampler.mix(chance, places >= 0, num_allowed))


def tabulate_propensities(offer: Offer, decisions: Array, winners: Array) -> Array:
    """Return the propensity of every place, with axes (decision, place, position).

    ``winners`` is as for ``decide``. That gives the propensities of the chosen arms alone, and this
    the whole table that a policy's ``probabilities`` returns.
    """
    xp = current_hardware().xp
    # A lottery counts each place's share of the wins, here for every (position, decision) pair.
    chances = Lottery(winners.reshape(-1, winners.shape[-1])).chances(offer.size)
    chances = chances.reshape(*winners.shape[:2], -1).swapaxes(1, 2)
    allowed = offer.allowed_in(len(decisions))
    is_filled = xp.arange(len(winners))[:, None, None] < allowed.sum(0)
    return offer.sampler.mix(chances, allowed[None] & is_filled, allowed.sum(0)).T


@kernel("count", "slate_size", "propensities")
def choose(
    argument: PolicyArgument,
    key: Array,
    known: PosteriorFit | Array,
    request: Request,
    count: int | None,
    slate_size: int | None,
    propensities: bool,
    first: Count = 0,
) -> Chosen:
    """Make ``count`` decisions, which are those from ``first`` on of a longer batch.

    ``known`` is a state's *totals*, the sums that it has learnt, or the posterior fitted to them.
    ``argument`` is the policy with its numeric options as arrays. The result has no axis of
    decisions if ``count`` is None, and none of positions if ``slate_size`` is. This is the compiled
    program behind ``Policy.choose``.
    """
    sampler = PosteriorSampler.of(argument, stream_of(key), known)
    chosen = choices(sampler, request, count or 1, slate_size or 1, propensities, first)
    decisions = 0 if count is None else slice(None)
    positions = 0 if slate_size is None else slice(None)
    return jax.tree.map(lambda array: array[decisions, positions], chosen)


def choices(
    sampler: PosteriorSampler,
    request: Request,
    size: int,
    length: int,
    propensities: bool,
    first: Count = 0,
) -> Chosen:
    """Return ``size`` slates of this ``length``, in the way that suits the request.

    The arms and their propensities, or None, have axes (decision, position). ``choose`` traces
    this, and a call outside ``jit`` may run it in NumPy, so both choose alike.
    """
    by_row = request.contexts is not None or bool(request.lengths)
    width = request.width(sampler.policy.num_arms)
    # The sizes are rounded as for padding, so that a padded and an unpadded call go the same way.
    fresh_draws_are_cheap = (
        by_row or width <= FEW_ARMS or padded_size(width) * padded_size(size) <= _MOST_FRESH_VALUES
    )
    integrates = request.contexts is not None and length == 1

    def on(hardware: Hardware) -> Chosen:
        """Decide with one kind of device's tile sizes. ``by_platform`` picks the kind in use."""
        if integrates or (fresh_draws_are_cheap and not propensities):
            return _from_fresh_draws(sampler, request, size, length, propensities, hardware, first)
        if by_row:
            return _row_by_row(
                sampler, request, size, length, hardware, partial(decide, first=first)
            )
        arms, logged = _from_a_lottery(sampler, request, size, length, hardware, first)
        return arms, logged if propensities else None

    return by_platform(on)


@kernel("slate_size")
def probabilities(
    argument: PolicyArgument,
    key: Array,
    known: PosteriorFit | Array,
    request: Request,
    slate_size: int | None,
) -> Array:
    """Run ``chances`` as one compiled program, from a key and a state's totals or their fit.

    ``Policy.probabilities`` calls it, unless the request can be served in NumPy.
    """
    return chances(PosteriorSampler.of(argument, stream_of(key), known), request, slate_size)


def chances(sampler: PosteriorSampler, request: Request, slate_size: int | None) -> Array:
    """Return the propensity of everything on offer, with axes (decision, place, position).

    There is no axis of decisions if they all ask the same, and none of positions if ``slate_size``
    is None. It goes the way that ``choices`` does for propensities, so the table holds what a
    decision with the same key would log.
    """
    length = slate_size or 1
    count = max(request.lengths, default=1)
    size = request.width(sampler.policy.num_arms)

    def integrate(decisions: Array) -> Array:
        """Return these decisions' integrated propensities, with axes (decision, place, 1)."""
        offer = Offer.of(sampler, request, decisions)
        allowed = offer.allowed_in(len(decisions))
        chances = offer.integrated(lax.broadcasted_iota(jnp.int32, allowed.shape, 0))
        return sampler.mix(chances, allowed, allowed.sum(0)).T[..., None]

    def on(hardware: Hardware) -> Array:
        """Return the table with all three of its axes, in the way that suits the request."""
        if request.contexts is not None and length == 1:
            return map_tiles(integrate, count, hardware.stored_tile // (8 * size * size))
        if request.contexts is not None or request.lengths:
            return _row_by_row(sampler, request, count, length, hardware, tabulate_propensities)
        _, _, propensities = _lottery(sampler, request, length, hardware)
        return propensities.T[None]

    rows = slice(None) if request.lengths else 0
    positions = 0 if slate_size is None else slice(None)
    return by_platform(on)[rows, :, positions]


@kernel("count")
def draw_values(
    argument: PolicyArgument, key: Array, parts: Array, request: Request, count: int
) -> Array:
    """Return ``count`` posterior draws of each offered arm's value, with axes (view, arm, draw).

    The first view is the policy's posterior. Some policies have a second, *hopeful* one, which
    allows for rewards that an arm has not yet shown. A summary of the arms, and their expected
    loss, are computed from these. ``parts`` is a state's stored totals, and the request is of one
    decision.
    """
    sampler = PosteriorSampler.of(
        argument, stream_of(key), traced_fit(argument, parts, with_hopes=True)
    )
    offer = Offer.of(sampler, request, jnp.zeros(1, jnp.uint32))

    def of_view(posterior: PyTree) -> Array:
        """Return the draws of one of the posteriors, with axes (arm, draw)."""
        own = sampler._replace(posterior=posterior)
        context = None if offer.contexts is None else offer.contexts[0]
        return by_platform(partial(own.values, count, offer.cells, context))

    _, values = scan(lambda _, posterior: (None, of_view(posterior)), None, sampler.posterior)
    return values
