"""The slates that a batch chooses among, and their exact probabilities.

A batch shares some posterior draws, and each decision takes the winners of one. Among thousands of
arms those would be too dear, and could reach only a few. So there the likeliest arms are drawn one
by one, and all the others, the *crowd*, enter each draw as a few anonymous values. A decision fills
a position that the crowd has won by a lottery, in which each arm holds tickets by its own chance.

A *slate* is the ordered arms that a decision chooses, and a *position* is an index into it. A
*place* is an index into the arms on offer, and a *cell* is an arm's row in the posterior. The
probabilities are exact because they are counted from the same draws and tickets that decide.

The draws come from a ``PosteriorSampler``, a fitted policy with the batch's random ``stream``. Its
``values`` have axes (cell, draw), and ``narrowed`` keeps only some cells of its posterior.
``rank_allowed`` gives the places of the best values in each draw, with axes (position, draw), and
settles ties at random.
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
from jaxboot.bandits.serving.posterior import (
    PosteriorSampler,
    evenly_apart,
    rank_allowed,
    tie_breakers,
)
from jaxboot.bandits.serving.requests import LONGEST_SLATE
from jaxboot.random import Address, Purpose, to_index

FEW_ARMS = 64  # the most that are drawn one by one; a larger catalogue has a crowd
FEW_CANDIDATES = 1024  # a longer list that a whole batch shares is served as a catalogue is
_TICKETS = 2**30  # shared out among the crowd; with one more for each arm they still fit an int32
# The survey of all arms makes about so many values, but no fewer draws than the least. It needs
# far fewer values if the policy can give tail probabilities than if wins must be counted.
_SURVEY_VALUES_WITH_TAILS = 2**18
_SURVEY_VALUES_WITHOUT_TAILS = 2**26
_LEAST_SURVEY_DRAWS = 32


class Lottery(NamedTuple):
    """The winning slate of each shared draw, and the tickets of the crowd if there is one."""

    winners: Array  # (position, draw): a place, or -1 for none, or -2 - j for the crowd's j-th best
    tickets: Array | None = None  # of each place

    def chances(self, size: int) -> Array:
        """Return the chance of each of ``size`` places, with axes (position, place).

        It is the share of the draws that the place wins, plus the crowd's share times the place's
        share of the tickets. The caller allows for the few decisions that choose evenly instead,
        and logs the result as the probability of each choice.
        """
        xp = current_hardware().xp
        length, num_draws = self.winners.shape
        # Each position has a bin for each place, then one for the crowd, and one for no arm.
        bins = xp.where(self.winners >= 0, self.winners, size + (self.winners == -1))
        bins += (size + 2) * xp.arange(length, dtype=np.int32)[:, None]
        ones = xp.ones(bins.size, np.float32)
        counts = group_sums(ones, bins.ravel(), length * (size + 2)).reshape(length, -1)
        if self.tickets is None:
            return counts[:, :size] / num_draws
        tickets = self.tickets.astype(np.float32)
        shares = tickets / xp.maximum(self.tickets.sum(dtype=np.int32), 1).astype(np.float32)
        return (counts[:, :size] + counts[:, size, None] * shares[None]) / num_draws

    def slates(self, stream: AnyArray, decisions: Array, draws: Array) -> Array:
        """Return the places that these decisions choose, with axes (position, decision).

        ``draws`` says which shared draw each decision takes. Where the crowd has won, the decision
        draws tickets, evenly apart, and takes the arms that hold them.
        """
        xp = current_hardware().xp
        places = xp.take(self.winners, draws, 1, mode="clip")
        if self.tickets is None:
            return places
        ends = self.tickets.cumsum(dtype=np.int32)
        # ``to_index`` makes a uniform index of two hashed words. ``evenly_apart`` steps on from it.
        # The 1 asks for other words than those by which the decision picked its draw.
        word, spare, *_ = Address(stream, decisions).words(Purpose.CHOICE, 1)
        # No arm holds as many tickets as lie between two of these, so a slate has no arm twice.
        drawn = stored(
            lambda: evenly_apart(to_index(word, spare, ends[-1], 2**31), ends[-1], len(places))
        )
        ticket = take_along(drawn, -2 - places, 0)  # the crowd's j-th best takes the j-th ticket
        crowd_has_won = places < -1
        holders = xp.searchsorted(ends, ticket, "right").astype(np.int32)
        return xp.where(crowd_has_won, holders, places)


def hold_lottery(
    sampler: PosteriorSampler,
    cells: Array | None,
    allowed: Array,
    length: int,
    has_a_crowd: bool,
    hardware: Hardware,
) -> Lottery:
    """Draw the slates of ``length`` arms that all the decisions of a batch choose among.

    ``cells`` and ``allowed`` are columns, with an entry for each place. None for ``cells`` stands
    for all the arms. Unless ``has_a_crowd`` and the slate is short, every arm is drawn in every
    draw. A batch with the same arms on offer throughout takes both its choices and their
    probabilities from the result. ``hardware`` says how much work to do at once, and whether in
    NumPy or in JAX.
    """
    xp = hardware.xp
    size = len(allowed)
    num_draws = sampler.policy.num_draws
    if has_a_crowd and length <= LONGEST_SLATE:
        cells = xp.arange(size, dtype=np.int32)[:, None] if cells is None else cells
        # NumPy calls it under ``jit``, and a trace takes in its plain function.
        among_a_crowd = _among_a_crowd if xp is np else _among_a_crowd.function
        return among_a_crowd(sampler, cells, allowed, length)
    values = sampler.values(num_draws, cells, None, hardware)
    ties = partial(tie_breakers, sampler.stream, xp.arange(num_draws, dtype=np.uint32), cells, size)
    return Lottery(rank_allowed(values, ties, allowed, length))


@kernel("length")
def _among_a_crowd(sampler: PosteriorSampler, cells: Array, allowed: Array, length: int) -> Lottery:
    """Draw the likeliest arms, the *leaders*, one by one, and rank them against the crowd.

    A survey of all the arms says which lead. It also gives the crowd's best values, which are used
    over again in the shared draws, and the chances by which the crowd holds tickets. ``cells`` and
    ``allowed`` are columns, as for ``hold_lottery``, and ``length`` is that of a slate.
    """
    size = len(allowed)
    num_draws = sampler.policy.num_draws
    hardware = current_hardware()
    draws = lax.iota(jnp.uint32, num_draws)
    chances, best_values, best_places = _survey(sampler, cells, allowed[:, 0], length, hardware)

    top_chances, top_places = lax.top_k(jnp.where(allowed[:, 0], chances, -1), FEW_ARMS)
    num_allowed = allowed.sum(dtype=jnp.int32)
    # A rarer winner might win none of the shared draws, and a crowd must be able to fill a slate.
    leads = (top_chances >= length / FEW_ARMS) & (jnp.arange(FEW_ARMS) < num_allowed - length)
    # If few arms are allowed, all of them lead and there is no crowd.
    leads = jnp.where(num_allowed <= FEW_ARMS, top_chances >= 0, leads)
    crowd = allowed[:, 0] & ~jnp.zeros(size, bool).at[top_places].set(leads)

    # These are the crowd's best values in each draw of the survey, with axes (draw, rank).
    anonymous = lax.top_k(jnp.where(take(crowd, best_places), best_values, -jnp.inf), length)[0]
    # These draws are numbered after the survey's, so the leaders' values are independent of it.
    top_values = sampler.values(num_draws, cells[top_places], None, hardware, first=num_draws)
    values = jnp.concatenate([top_values, anonymous[draws % len(anonymous)].T])
    enters = jnp.concatenate([leads, jnp.broadcast_to(crowd.any(), length)])[:, None]
    ties = partial(tie_breakers, sampler.stream, draws, None, len(values))
    winners = rank_allowed(values, ties, enters, length)

    # Recode the rows of ``values`` as a ``Lottery`` holds them. A winner of -1 reads the last code.
    crowd_codes = -2 - lax.iota(jnp.int32, length)
    codes = jnp.concatenate([top_places, crowd_codes, jnp.full(1, -1, jnp.int32)])
    return Lottery(codes[winners], _tickets(jnp.where(crowd, chances, 0), crowd, length))


def _survey(
    sampler: PosteriorSampler, cells: Array, allowed: Array, length: int, hardware: Hardware
) -> tuple[Array, Array, Array]:
    """Estimate each arm's chance of making the slate, from as many draws of all as are affordable.

    It returns those chances, and then the best values of each draw and their places, both with axes
    (draw, rank). The chances come from tail probabilities if the policy can give them, and
    otherwise from counting wins. Errors in them shift the crowd's tickets a little, but leave the
    logged probabilities exact. ``cells`` is a column, and ``allowed`` a vector with an entry for
    each place.
    """
    size = len(cells)
    policy = sampler.policy
    one = sampler.narrowed(cells[:1])
    # This hook gives the chance that an arm's draw exceeds a value, or None if it is not known.
    knows_tails = policy.chance_above(one.posterior, jnp.zeros((1, 1), jnp.float32)) is not None
    budget = _SURVEY_VALUES_WITH_TAILS if knows_tails else _SURVEY_VALUES_WITHOUT_TAILS
    # The shift divides by the number of arms, rounded up to a power of two.
    affordable = budget >> (size - 1).bit_length()
    count = min(max(affordable, _LEAST_SURVEY_DRAWS), policy.num_draws)
    values = sampler.values(count, cells, None, hardware)
    values = jnp.where(allowed[:, None] & ~jnp.isnan(values), values, -jnp.inf)
    kept = min(FEW_ARMS + length, size)  # enough to fill a slate when the leaders are taken out
    if knows_tails:
        best, places = lax.top_k(values.T, kept)

        def chance(rows: Array) -> Array:
            """Return these arms' chances of making the slate, averaged over the survey's draws.

            In each draw an arm must beat the ``length``-th best value of the other arms.
            """
            last = best[None, :, length - 1]
            runner_up = best[None, :, length]
            bars = jnp.where(values[rows] >= last, runner_up, last)
            own = sampler.narrowed(cells[rows]).posterior
            return stored(lambda: jnp.asarray(policy.chance_above(own, bars))).mean(1)

        return map_tiles(chance, size, hardware.stored_tile // (4 * count)), best, places

    # top_k gives a tie to the first arm, so each draw begins at a random one.
    word, spare, *_ = Address(sampler.stream, lax.iota(jnp.uint32, count)).words(Purpose.INDEX)
    starts = to_index(word, spare, size, size)[:, None]
    best, rolled_places = lax.top_k(jax.vmap(jnp.roll)(values.T, -starts[:, 0]), kept)
    places = (rolled_places + starts) % size
    wins = jnp.zeros(size, jnp.float32).at[places[:, :length]].add(1 / count)
    # Arms with one posterior have one chance, which their wins together estimate.
    alike = allowed & _is_like_a_new_arm(sampler, cells, allowed & sampler.is_new[cells[:, 0]])
    pooled_wins = jnp.where(alike, wins, 0).sum() / alike.sum()
    return jnp.where(alike, pooled_wins, wins).astype(jnp.float32), best, places


def _is_like_a_new_arm(sampler: PosteriorSampler, cells: Array, is_new: Array) -> Array:
    """Mark those of the ``is_new`` arms, which have no data, whose posterior is the first one's.

    The survey pools their wins, since its few draws would give most of them none. Priors may differ
    by arm, so having no data is not enough. ``is_new`` and the result have an entry for each place.
    """
    arrays = jax.tree.leaves(sampler.narrowed(cells).posterior)
    # Each array's axis of arms, or -1 if all arms share it.
    axes = jax.tree.leaves(sampler.arm_axes())
    for array, axis in zip(arrays, axes, strict=True):
        if axis >= 0:
            rows = jnp.moveaxis(array, axis, 0).reshape(len(cells), -1)
            is_new &= (rows == rows[is_new.argmax()][None]).all(1)
    return is_new


def _tickets(weights: Array, crowd: Array, length: int) -> Array:
    """Share out tickets among the crowd in proportion to ``weights``, with at least one for each.

    No arm may hold more than one in ``length`` of them all, or it could be drawn twice for a slate.
    So the largest holdings are capped. ``weights``, the mask ``crowd`` and the result have an entry
    for each place.
    """
    tickets = (weights / jnp.maximum(weights.sum(), 1e-30) * _TICKETS).astype(jnp.int32) + crowd
    if length == 1:
        return tickets
    largest = tickets[lax.top_k(jnp.where(crowd, weights, -1), length)[1]]
    # If the j largest are capped, the others' tickets must span the other length - j positions.
    others = tickets.sum(dtype=jnp.int32) - (largest.cumsum() - largest)
    caps = others // (length - jnp.arange(length, dtype=jnp.int32))
    return jnp.minimum(tickets, caps.min())
