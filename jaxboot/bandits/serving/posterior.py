"""A policy's posterior for one batch: its draws, their winners, and its exploration.

Thompson sampling draws a value for each arm from the posterior, and chooses the largest. A small
share of the decisions *explore* instead, and choose evenly among the allowed arms, so that every
arm has some chance.

A *propensity* is the probability with which an arm is chosen. One draw does not reveal it. So a
batch that logs propensities usually makes some *shared draws*, and each decision takes one at
random. An arm's chance is then exactly the share of them that it wins.

- The *totals* are the sums that a policy has learnt. They have a row, or *cell*, for each arm of
  each group (a separate bandit), and are stored as pairs of float32, their ``parts``.
- A *place* is an index into the arms that a decision is offered. A *slate* is the ordered arms that
  it chooses, and a *position* is an index into that.
- A *stream* is the words of a random key. A *lane* is the number of one draw, and a random value is
  a hash of the stream, the lane and the cell. ``Noise`` hands such values to a policy's sampler.
- A *tile* is as many lanes or arms as are computed at once. ``map_tiles`` calls a function on the
  numbers of each tile and joins the results, and a ``Hardware`` holds one device's tile sizes.

Arms run along the first axis, and decisions or draws along the last. The code runs in a *kernel*,
which is a jitted function, or in NumPy. ``stored(f)`` is ``f()``, written to memory so that XLA
does not repeat it for each use.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import NUMPY, Hardware, by_platform, current_hardware, stored
from jaxboot._core.execution.loops import scan, varying_as
from jaxboot._core.execution.tiles import map_tiles
from jaxboot._core.execution.wide import in_float64
from jaxboot._core.types import AnyArray, PyTree
from jaxboot.bandits.policies import totals as _totals
from jaxboot.bandits.policies.argument import PolicyArgument
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.bandits.serving.pairs import draw_pairs
from jaxboot.random import Address, Noise, Purpose, to_index

# A tile has at least so many lanes for a CPU to vectorise, unless its arms are very many.
_LEAST_DRAWS_A_TILE = 16
_VERY_MANY_ARMS = 2**14
# Past this many arms, a mask that all decisions share is searched by bisection, not by counting.
_MOST_ARMS_TO_COUNT = 64


class PosteriorFit(NamedTuple):
    """All that decisions need to know of a state, which is what a policy has learnt."""

    posterior: PyTree
    threshold: Array  # for each group: a decision explores when its random word is at most this
    is_new: Array  # for each cell, whether it has no data; such arms often share a posterior


def fit_of(policy: RewardModel, parts: Array, with_hopes: bool = False) -> PosteriorFit:
    """Fit the posterior to the totals that ``parts`` stores, in NumPy or with x64 mode on.

    With no contexts, the totals may end in an axis of independent bandits, one for each decision.

    Some policies also have a *hopeful* posterior, which allows for rewards that an arm has not yet
    shown. ``with_hopes`` gives the posterior a first axis of *views*: the usual one, and then any
    hopeful one. A summary of the arms uses that to estimate what is lost by settling on each one.

    ``parts`` has axes (2, cell, sum), and a cell's first sum is its count. The posterior comes back
    in float32, in which decisions draw from it.
    """
    xp = current_hardware().xp
    totals = _totals.join_totals(parts)
    is_new = totals[:, 0] == 0
    if totals.ndim == 2 and policy.context_size is None:
        totals = totals[..., None]  # one bandit, which serves every decision
    by_group = totals
    if policy.num_groups:
        # Each group explores by its own count of rewards, so the groups become a last axis.
        by_group = xp.moveaxis(totals.reshape(policy.num_groups, policy.num_arms, -1), 0, -1)
    posterior = policy.posterior(totals)
    if with_hopes:
        views = [x for x in (posterior, policy._hopeful_posterior(totals)) if x is not None]
        posterior = jax.tree.map(lambda *each: xp.stack(each), *views)
    posterior = jax.tree.map(lambda x: x.astype(np.float32), posterior)
    return PosteriorFit(posterior, exploration_threshold(policy, by_group), is_new)


def traced_fit(argument: PolicyArgument, parts: Array, with_hopes: bool = False) -> PosteriorFit:
    """Do ``fit_of`` in float64 inside a trace. ``argument`` is the policy as a kernel takes it.

    Kernels fit by this, since the totals need 64 bits even when the user's x64 mode is off. The
    argument's numeric options are arrays, and its ``in_float64()`` is the policy with their true
    values.
    """

    @in_float64
    def fit(parts: Array, argument: PolicyArgument) -> PosteriorFit:
        return fit_of(argument.in_float64(), parts, with_hopes)

    # The fit is traced for each kind of device, and the compiler keeps the form that it needs.
    return by_platform(lambda _: fit(parts, argument))


class PosteriorSampler(NamedTuple):
    """A fitted policy with the random stream of one batch.

    Every way of deciding takes its posterior draws and its exploration from one.
    """

    policy: RewardModel
    stream: AnyArray
    posterior: PyTree
    threshold: Array  # as in a ``PosteriorFit``
    is_new: Array
    draw_inputs: dict[str, PyTree]  # the policy's options that its draws read, as arrays

    @classmethod
    def of(
        cls, argument: PolicyArgument, stream: AnyArray, known: PosteriorFit | Array
    ) -> "PosteriorSampler":
        """Make one from a state's totals, or from a fit that was made of them before.

        Outside ``jit`` a policy keeps the fit between calls, while a trace has only the totals.
        """
        fit = known if isinstance(known, PosteriorFit) else traced_fit(argument, known)
        return cls(argument.policy, stream, *fit, argument.draw_inputs)

    def draws_a_tile(self, hardware: Hardware, num_arms: int) -> int:
        """Return how many draws of ``num_arms`` arms to make at once.

        A sampler that rejects redraws a whole tile until its last value is accepted, so a tile's
        random numbers are kept to about ``hardware.rejection_tile``.
        """
        affordable = hardware.rejection_tile // (num_arms * self.policy.draw_cost())
        least = _LEAST_DRAWS_A_TILE if num_arms < _VERY_MANY_ARMS else 1
        return max(affordable, least)

    def arm_axes(self) -> PyTree:
        """Return, for each array of the posterior, the axis that grows with the arms, or else -1.

        A policy lays out its posterior as it likes. So the axis is found by comparing the shapes
        that it gives for its own number of cells and for twice as many. Picking some arms out of a
        posterior needs it. ``policy.num_sums`` is the length of a cell's totals.
        """
        policy = self.policy
        tail = (policy.num_sums,) if policy.context_size else (policy.num_sums, 1)

        def shapes_for(num_cells: int) -> PyTree:
            totals = jax.ShapeDtypeStruct((num_cells, *tail), np.float64)
            return jax.eval_shape(policy.posterior, totals)

        def growing_axis(before: jax.ShapeDtypeStruct, after: jax.ShapeDtypeStruct) -> int:
            axes = np.flatnonzero(np.not_equal(before.shape, after.shape))
            return axes[0] if len(axes) else -1

        with jax.enable_x64(True):
            own = shapes_for(policy._num_cells)
            doubled = shapes_for(2 * policy._num_cells)
        return jax.tree.map(growing_axis, own, doubled)

    def narrowed(self, cells: Array | None) -> "PosteriorSampler":
        """Return a sampler whose arms are only these cells, or this one if ``cells`` is None.

        ``cells`` has one column for all decisions or, with no contexts, may have one for each. A
        decision among a few candidates, or in one group, then pays for no other arm's draws.
        """
        if cells is None:
            return self

        def gather(array: Array, axis: int) -> Array:
            """Pick the cells out of one array of the posterior, unless all arms share it."""
            if axis < 0:
                return array
            if self.policy.context_size:
                return jnp.take(array, cells[:, 0], axis, mode="clip")
            # The columns of ``cells`` take the place of the last axis, which was of one bandit.
            gathered = jnp.take(array[..., 0], cells, axis, mode="clip")
            return jnp.moveaxis(gathered, axis + 1, -1)

        posterior = jax.tree.map(gather, self.posterior, self.arm_axes())
        return self._replace(policy=self.policy._replace(num_arms=len(cells)), posterior=posterior)

    def draw(self, lanes: Array, cells: Array | None, contexts: Array | None) -> Array:
        """Draw each cell's value from the posterior, with axes (cell, lane).

        ``cells`` is as for ``narrowed``, and ``contexts`` has a row for each lane. A cell's values
        do not depend on which other cells are drawn.
        """
        if current_hardware() is NUMPY:
            cells = np.arange(self.policy.num_arms)[:, None] if cells is None else cells  # type: ignore[assignment]
            # NumPy borrows the policy's sampler from one compiled program, which fits any shape
            # since it takes a flat list of (cell, lane) pairs. Only a policy with no contexts
            # comes this way.
            return draw_pairs(
                self.policy, self.stream, self.posterior, self.draw_inputs, cells, lanes
            )
        own = self.narrowed(cells)
        # Told which rows these are, the noise gives each what it would get among all cells.
        chosen = None if cells is None else (cells, self.policy._num_cells)
        policy = own.policy._replace(**self.draw_inputs)
        return policy.draw(Noise(self.stream, lanes, rows=chosen), own.posterior, contexts)

    def values(
        self,
        count: int,
        cells: Array | None,
        context: Array | None,
        hardware: Hardware,
        first: int = 0,
    ) -> Array:
        """Return ``count`` draws for each of a column of cells, with axes (cell, draw).

        The draws are numbered from ``first``, and all have the one ``context``. The work is cut
        into tiles along the longer of the two axes. These are the draws that a batch shares, and
        those that are tabulated for fast serving or for a summary of the arms. None for ``cells``
        stands for all the arms.
        """
        xp = current_hardware().xp
        size = self.policy.num_arms if cells is None else len(cells)

        def of_draws(cells: Array | None, draws: Array) -> Array:
            """Make the draws with these numbers for these cells, all in the one context."""
            contexts = (
                None if context is None else xp.broadcast_to(context, (len(draws), len(context)))
            )
            return self.draw(draws, cells, contexts)

        def of_arms(places: Array) -> Array:
            """Make all the draws for one tile of the cells."""
            own = places.astype(np.int32)[:, None] if cells is None else cells[places]
            return of_draws(own, first + xp.arange(count, dtype=np.uint32))

        if size > count:
            return map_tiles(of_arms, size, self.draws_a_tile(hardware, count))
        most = self.draws_a_tile(hardware, size)
        return map_tiles(lambda draws: of_draws(cells, draws), count, most, first, axis=-1)

    def picks(self, decisions: Array, num_allowed: Array) -> tuple[Array, Array]:
        """Return whether each of these decisions explores, and a uniform random index for it.

        If it explores, the index is below ``num_allowed``, and picks an allowed arm. If not, it
        picks one of the ``num_draws`` posterior draws that the batch shares. ``decisions`` holds
        their numbers, whose hash gives both answers. The last argument of ``to_index`` is only a
        static limit on the bound.
        """
        xp = current_hardware().xp
        coin, pick, spare, _ = Address(self.stream, decisions).words(Purpose.CHOICE)
        explores = coin <= self.threshold
        bound = xp.where(explores, num_allowed, self.policy.num_draws)
        return explores, to_index(pick, spare, bound, max(self.policy.num_arms, 2**20))

    def fresh_places(
        self,
        decisions: Array,
        contexts: Array | None,
        cells: Array | None = None,
        allowed: Array | None = None,
        length: int = 1,
    ) -> Array:
        """Choose a slate for each decision from a posterior draw of its own, or by exploring.

        ``decisions`` holds their numbers, and ``contexts`` has a row of features for each.
        ``cells`` and ``allowed`` have a column for each, or one for all. The result holds places,
        with axes (position, decision), and -1 where too few arms are allowed. This is plain
        Thompson sampling. It serves the simulator, batches that log no propensities, and those with
        contexts, whose propensities the caller can integrate from the posterior.
        """
        xp = current_hardware().xp

        def greedy(
            inputs: PyTree, posterior: PyTree, stream: AnyArray, allowed: Array | None, draws: Array
        ) -> Array:
            """Rank one draw for each decision. What ``vmap`` may batch comes as an argument."""
            sampler = self._replace(posterior=posterior, stream=stream, draw_inputs=inputs)

            def of_row(draw: Array, cells: Array, context: Array) -> Array:
                """Draw the values of one decision's own cells, in its own context."""
                return sampler.draw(draw[None], cells[:, None], context[None])[:, 0]

            if contexts is not None and cells is not None and cells.shape[1] > 1:
                values = jax.vmap(of_row, (0, 1, 0), 1)(draws, cells, contexts)
            else:
                values = stored(lambda: sampler.draw(draws, cells, contexts))
            ties = partial(tie_breakers, stream, draws, cells, len(values))
            return rank_allowed(values, ties, allowed, length)

        # The branches choose alike. The first is faster under a user's ``vmap`` over bandits.
        if contexts is None and cells is None and xp is jnp:
            column = self.stream[:, None]
            places = _batched_along_draws(greedy)(
                self.draw_inputs, self.posterior, column, allowed, decisions
            )
        else:
            places = greedy(self.draw_inputs, self.posterior, self.stream, allowed, decisions)

        def or_explored() -> Array:
            """Replace the slate of each decision that explores with one of evenly chosen arms."""
            size = self.policy.num_arms if cells is None else len(cells)
            count = xp.int32(size) if allowed is None else allowed.sum(0, dtype=np.int32)
            explores, pick = self.picks(decisions, count)
            explored = nth_allowed(allowed, evenly_apart(pick, count, length))
            return xp.where(explores, explored, places)

        return stored(or_explored)

    def mix(self, chance: Array, allowed: Array, num_allowed: Array) -> Array:
        """Return the propensity of an arm that Thompson sampling alone chooses with this chance.

        It mixes in the share of the decisions that explore, and is 0 if the arm is not allowed.
        This is the number that a decision logs. The arguments broadcast together.
        """
        xp = current_hardware().xp
        share = (self.threshold.astype(np.float32) + 1) * 2.0**-32
        return xp.where(allowed, (1 - share) * chance + share / num_allowed.astype(np.float32), 0)


def exploration_threshold(policy: RewardModel, totals: Array) -> Array:
    """Return the largest random 32-bit word on which a decision explores.

    The share of decisions that explore is the larger of the user's floor and the least that the
    policy asks for. In JAX this needs x64 mode to be on. ``totals`` has axes (arm, sum), and
    perhaps a last one of groups or bandits, which the result keeps. As a whole word, the share that
    decides is exactly the one that propensities report.
    """
    xp = current_hardware().xp
    share = xp.maximum(policy.least_exploration(totals), policy.floor).clip(max=1)
    return (xp.ceil(share * 2.0**32) - 1).astype(np.uint32)


def _batched_along_draws(function: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap ``function`` so that ``vmap`` folds its batch of bandits into the axis of draws.

    ``vmap`` would put the bandits first and leave a few arms last, which a CPU does not vectorise.
    The first argument is shared by all bandits. The arrays of the others end in an axis of draws or
    of length 1, and the last argument has an entry for each draw.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    @jax.default_matmul_precision("highest")  # a user's vmap may get here after our call has ended
    def rule(size: int, batched: Any, shared: PyTree, *arguments: Any) -> tuple[Array, bool]:
        """Run ``size`` bandits as one with more draws, and return (bandit, position, decision)."""
        count = arguments[-1].shape[-1]

        def folded(array: Array, mapped: bool) -> Array:
            """Merge the axes of draws and of bandits into a last one, bandits innermost."""
            array = jnp.moveaxis(array, 0, -1) if mapped else array[..., None]
            rest = array.shape[:-2]
            return jnp.broadcast_to(array, (*rest, count, size)).reshape(*rest, -1)

        inputs = stored(lambda: jax.tree.map(folded, arguments, tuple(batched[1:])))
        places = stored(lambda: wrapped(shared, *inputs)).reshape(-1, count, size)
        return jnp.moveaxis(places, -1, 0), True

    return wrapped


def tie_breakers(stream: AnyArray, draws: Array, cells: Array | None, size: int) -> Array:
    """Return a random non-negative priority for each cell in each draw, to settle equal values.

    None for ``cells`` stands for a column of the first ``size``. Each draw takes one full hash.
    Each cell adds its own multiple of the golden ratio to that, and MurmurHash3's finaliser mixes
    the sum, which is much cheaper than a full hash for each cell.

    Without them the first of several equal arms would always win. ``cells`` broadcasts against a
    last axis of draws, and so gives the result's shape.
    """
    xp = current_hardware().xp
    cells = xp.arange(size, dtype=np.int32)[:, None] if cells is None else cells
    word = stored(lambda: Address(stream, draws).words(Purpose.SIMPLE)[0])
    new_axes = (1,) * (cells.ndim - word.ndim)
    bits = word.reshape(new_axes + word.shape) + cells.astype(np.uint32) * np.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    bits = bits ^ (bits >> 16)
    return (bits >> 1).astype(np.int32)


def rank_allowed(
    values: Array, ties: Callable[[], Array] | None, allowed: Array | None, length: int
) -> Array:
    """Return the places of the ``length`` best allowed values down the first axis.

    In the result that axis is of positions, best first, and holds -1 once no allowed value is left.
    Of equal values, the one with the larger of ``ties()`` comes first. This is how posterior draws
    become slates. ``ties`` is a function so that NumPy need call it only if values do tie. A kernel
    whose values are all continuous may pass None, and the later of equal values then comes first.
    """
    if current_hardware() is NUMPY:
        assert ties is not None
        return ranked_in_numpy(values, ties, allowed, length)
    priorities = None if ties is None else ties()
    places = lax.broadcasted_iota(jnp.int32, values.shape, 0)
    values = jnp.where(jnp.isnan(values), -jnp.inf, values)

    def best(left: Array) -> Array:
        """Return the place of the largest of the values that are ``left``, or else -1."""
        own = jnp.where(left, values, -jnp.inf)
        leads = left & (own == own.max(0, keepdims=True))
        if priorities is not None:
            tied = jnp.where(leads, priorities, -1)
            leads = left & (tied == tied.max(0, keepdims=True))
        return jnp.where(leads, places, -1).max(0)

    def take(left: Array, _: None) -> tuple[Array, Array]:
        """Fill the next position with the best place, and strike that out."""
        place = best(left)
        return left & (places != place[None]), place

    left = jnp.broadcast_to(True if allowed is None else allowed, values.shape)
    if length == 1:
        return best(left)[None]
    # ``varying_as`` changes no value. It gives the loop's carry the type that ``shard_map`` needs.
    return scan(take, varying_as(left, values), length=length)[1]


def ranked_in_numpy(
    values: AnyArray, ties: Callable[[], AnyArray], allowed: AnyArray | None, length: int
) -> Any:
    """Do as ``rank_allowed`` does for values above minus infinity, but hash only if some tie.

    Decisions that are made in NumPy, so as to compile nothing, rank by this. ``values`` has places
    along its first axis, where the result has positions.
    """
    size, *shape = values.shape
    if allowed is not None and not allowed.all():
        values = np.array(values)
        # A mask that all draws share strikes out whole rows at once.
        is_out = np.broadcast_to(~allowed, (*values.shape[:-1], allowed.shape[-1]))
        values[is_out[..., 0] if allowed.shape[-1] == 1 else is_out] = -np.inf
    elif length > 1:
        values = np.array(values)
    # Winners are struck out of the table in place, which is why a slate's values were copied.
    table = np.asarray(values).reshape(size, -1)
    width = table.shape[1]
    winners = np.full((length, width), -1, np.int32)
    for position, places in enumerate(winners):
        best = np.maximum.reduce(table)
        best[best == -np.inf] = np.nan  # which equals nothing, so the column keeps its -1
        is_best = table == best
        has_ties = np.count_nonzero(is_best) > np.count_nonzero(best == best)
        if size < 256 and not has_ties:  # in bytes, this is several times as fast as a search
            # Negated, a true byte has all its bits set, and so lets only the winner's number
            # through. The numbers count from 1, since they are added to -1.
            numbers = np.arange(1, size + 1, dtype=np.uint8)[:, None]
            places += np.maximum.reduce(-is_best.view(np.uint8) & numbers)
        else:
            (hits,) = is_best.ravel().nonzero()
            if has_ties:  # the hit with the highest priority is written last, and so stays
                priorities = np.broadcast_to(ties(), values.shape).flat[hits]
                hits = hits[priorities.argsort(stable=True)]
            places[hits % width] = hits // width
        if position + 1 < length:
            table[places, np.arange(width)] = -np.inf
    return winners.reshape(length, *shape)


def evenly_apart(start: Array, count: Array, length: int) -> Array:
    """Return ``length`` distinct numbers below ``count``, with axes (position, decision).

    This is a circular systematic sample: from ``start`` it takes equal steps, and wraps round. So
    each number is uniform if ``start`` is. Positions from ``count`` on hold -1. An exploring
    decision thus fills a whole slate from one random number, with every allowed arm equally likely
    in each position.
    """
    xp = current_hardware().xp
    if length == 1:
        return xp.where(count > 0, start, -1)[None]
    position = xp.arange(length, dtype=np.int32)[:, None]
    count = xp.ravel(count)[None]
    # Taking off the count first, and adding it back where needed, wraps round with no overflow.
    numbers = start[None] - count + position * xp.maximum(count // length, 1)
    return xp.where(position < count, xp.where(numbers < 0, numbers + count, numbers), -1)


def nth_allowed(allowed: Array | None, ranks: Array) -> Array:
    """Turn ranks among the allowed arms, counted from 0, into places among all that are offered.

    ``allowed`` has axes (place, decision or 1), and ``ranks`` and the result have (position,
    decision). A rank of -1 stays -1. An exploring decision picks ranks, so that it never lands on
    an arm that is masked.
    """
    xp = current_hardware().xp
    if allowed is None:
        return ranks
    counts = allowed.cumsum(0, np.int32)
    is_shared = allowed.shape[1] == 1 and ranks.shape[1] > 1
    if is_shared and len(allowed) > _MOST_ARMS_TO_COUNT:
        places = xp.searchsorted(counts[:, 0], ranks, "right").astype(np.int32)
    else:
        places = (counts[None] <= ranks[:, None]).sum(1, dtype=np.int32)
    return xp.where(ranks < 0, -1, places)
