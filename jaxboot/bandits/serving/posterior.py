"""A policy's posterior for one batch: its draws, their winners, and its exploration.

Arms run along the first axis, and decisions or draws along the last. The totals have a row, or
*cell*, for each arm of each group.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import Hardware, by_platform, stored
from jaxboot._core.execution.loops import scan, varying_as
from jaxboot._core.execution.tiles import map_tiles
from jaxboot._core.types import AnyArray, PyTree
from jaxboot.bandits.policies import totals as _totals
from jaxboot.bandits.policies.argument import Argument
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.random import Address, Noise, Purpose, to_index


class Server(NamedTuple):
    policy: RewardModel
    stream: AnyArray
    posterior: PyTree
    threshold: Array  # for each group: a decision explores when its random word is at most this
    draw_inputs: dict[str, PyTree]

    @classmethod
    def of(
        cls, argument: Argument, stream: AnyArray, parts: Array, with_hopes: bool = False
    ) -> "Server":
        """With no contexts, the totals may end in an axis of bandits, one for each decision.

        ``with_hopes`` gives the posterior a first axis, which holds any hopeful one too.
        """
        policy = argument.policy

        @_totals.in_float64
        def fit(parts: Array, argument: Argument) -> tuple[Any, Array]:
            policy = argument.in_float64()
            totals = by_group = _totals.join(parts)
            if policy.num_groups:
                by_group = jnp.moveaxis(
                    totals.reshape(policy.num_groups, policy.num_arms, -1), 0, -1
                )
            posterior = policy.posterior(totals)
            if with_hopes:
                views = [x for x in (posterior, policy._hopeful_posterior(totals)) if x is not None]
                posterior = jax.tree.map(lambda *each: jnp.stack(each), *views)
            posterior = jax.tree.map(lambda x: x.astype(jnp.float32), posterior)
            return posterior, exploration_threshold(policy, by_group)

        one_for_all = parts.ndim == 3 and policy.context_size is None
        parts = parts[..., None] if one_for_all else parts
        posterior, threshold = by_platform(lambda _: fit(parts, argument))
        return cls(policy, stream, posterior, threshold, argument.draw_inputs)

    def draws_a_tile(self, hardware: Hardware, num_arms: int) -> int:
        return max(
            hardware.rejection_tile // (num_arms * self.policy.draw_cost()),
            1 + 15 * (num_arms < 2**14),
        )

    def arm_axes(self) -> PyTree:
        """In each array of the posterior, the axis that grows with the arms, or else -1."""
        policy = self.policy
        tail = (policy.num_sums,) if policy.context_size else (policy.num_sums, 1)
        with jax.enable_x64(True):
            shapes = [
                jax.eval_shape(policy.posterior, jax.ShapeDtypeStruct((rows, *tail), np.float64))
                for rows in (policy._num_cells, 2 * policy._num_cells)
            ]
        return jax.tree.map(
            lambda a, b: next(iter(np.flatnonzero(np.not_equal(a.shape, b.shape))), -1), *shapes
        )

    def narrowed(self, cells: Array | None) -> "Server":
        """To ``cells``, which has a column for each decision or one for all."""
        if cells is None:
            return self

        def gather(array: Array, axis: int) -> Array:
            if axis < 0:
                return array
            if self.policy.context_size:
                return jnp.take(array, cells[:, 0], axis, mode="clip")
            return jnp.moveaxis(jnp.take(array[..., 0], cells, axis, mode="clip"), axis + 1, -1)

        posterior = jax.tree.map(gather, self.posterior, self.arm_axes())
        return self._replace(policy=self.policy._replace(num_arms=len(cells)), posterior=posterior)

    def draw(self, lanes: Array, cells: Array | None, contexts: Array | None) -> Array:
        """A cell's values do not depend on which other cells are drawn."""
        own = self.narrowed(cells)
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
        """``count`` draws of the value of each of a column of cells."""
        size = self.policy.num_arms if cells is None else len(cells)

        def of_draws(cells: Array | None, draws: Array) -> Array:
            contexts = (
                None if context is None else jnp.broadcast_to(context, (len(draws), len(context)))
            )
            return self.draw(draws, cells, contexts)

        def of_arms(places: Array) -> Array:
            own = places.astype(jnp.int32)[:, None] if cells is None else cells[places]
            return of_draws(own, first + lax.iota(jnp.uint32, count))

        if size > count:
            return map_tiles(of_arms, size, self.draws_a_tile(hardware, count))
        most = self.draws_a_tile(hardware, size)
        return map_tiles(lambda draws: of_draws(cells, draws), count, most, first, axis=-1)

    def picks(self, decisions: Array, num_allowed: Array) -> tuple[Array, Array]:
        """Whether each decision explores, and so which allowed arm or shared draw it takes."""
        coin, pick, spare, _ = Address(self.stream, decisions).words(Purpose.CHOICE)
        explores = coin <= self.threshold
        bound = jnp.where(explores, num_allowed, self.policy.num_draws)
        return explores, to_index(pick, spare, bound, max(self.policy.num_arms, 2**20))

    def fresh_places(
        self,
        decisions: Array,
        contexts: Array | None,
        cells: Array | None = None,
        allowed: Array | None = None,
        length: int = 1,
    ) -> Array:
        """A slate for each decision, from a draw of its own."""

        def greedy(
            inputs: PyTree, posterior: PyTree, stream: AnyArray, allowed: Array | None, draws: Array
        ) -> Array:
            server = self._replace(posterior=posterior, stream=stream, draw_inputs=inputs)

            def of_row(draw: Array, cells: Array, context: Array) -> Array:
                return server.draw(draw[None], cells[:, None], context[None])[:, 0]

            if contexts is not None and cells is not None and cells.shape[1] > 1:
                values = jax.vmap(of_row, (0, 1, 0), 1)(draws, cells, contexts)
            else:
                values = stored(lambda: server.draw(draws, cells, contexts))
            return ranked(values, tie_breakers(stream, draws, cells, len(values)), allowed, length)

        if contexts is None and cells is None:
            column = self.stream[:, None]
            places = _batched_along_draws(greedy)(
                self.draw_inputs, self.posterior, column, allowed, decisions
            )
        else:
            places = greedy(self.draw_inputs, self.posterior, self.stream, allowed, decisions)

        def or_explored() -> Array:
            size = self.policy.num_arms if cells is None else len(cells)
            count = jnp.int32(size) if allowed is None else allowed.sum(0, dtype=jnp.int32)
            explores, pick = self.picks(decisions, count)
            return jnp.where(
                explores, nth_allowed(allowed, evenly_apart(pick, count, length)), places
            )

        return stored(or_explored)

    def mix(self, chance: Array, allowed: Array, num_allowed: Array) -> Array:
        """The propensity of an arm that Thompson sampling alone chooses with this chance."""
        share = (self.threshold.astype(jnp.float32) + 1) * 2.0**-32
        return jnp.where(allowed, (1 - share) * chance + share / num_allowed.astype(jnp.float32), 0)


def exploration_threshold(policy: RewardModel, totals: Array) -> Array:
    """Return the largest random word on which a decision explores. This needs x64 mode to be on."""
    share = jnp.maximum(policy.least_exploration(totals), policy.floor).clip(max=1)
    return (jnp.ceil(share * 2.0**32) - 1).astype(jnp.uint32)


def _batched_along_draws(function: Callable[..., Array]) -> Callable[..., Array]:
    """Under ``vmap``, fold the bandits into the last axis, which all but the first argument have.

    ``vmap`` would put them first and leave a few arms last, which a CPU does not vectorise.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    @jax.default_matmul_precision("highest")  # a user's vmap may get here after our call has ended
    def rule(size: int, batched: Any, shared: PyTree, *arguments: Any) -> tuple[Array, bool]:
        count = arguments[-1].shape[-1]

        def folded(array: Array, mapped: bool) -> Array:
            array = jnp.moveaxis(array, 0, -1) if mapped else array[..., None]
            rest = array.shape[:-2]
            return jnp.broadcast_to(array, (*rest, count, size)).reshape(*rest, -1)

        inputs = stored(lambda: jax.tree.map(folded, arguments, tuple(batched[1:])))
        return jnp.moveaxis(
            stored(lambda: wrapped(shared, *inputs)).reshape(-1, count, size), -1, 0
        ), True

    return wrapped


def tie_breakers(stream: AnyArray, draws: Array, cells: Array | None, size: int) -> Array:
    """A random order of the cells in each draw. MurmurHash3's finaliser spares a hash for each."""
    cells = lax.iota(jnp.int32, size)[:, None] if cells is None else cells
    word = stored(lambda: Address(stream, draws).words(Purpose.SIMPLE)[0])
    x = lax.broadcast_to_rank(word, cells.ndim) + cells.astype(jnp.uint32) * np.uint32(0x9E3779B9)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        x = (x ^ x >> shift) * np.uint32(factor)
    return ((x ^ x >> 16) >> 1).astype(jnp.int32)


def ranked(values: Array, ties: Array, allowed: Array | None, length: int) -> Array:
    """The places of the ``length`` best allowed values down the first axis, or else -1."""
    places = lax.broadcasted_iota(jnp.int32, values.shape, 0)
    values = jnp.where(jnp.isnan(values), -jnp.inf, values)

    def best(left: Array) -> Array:
        own = jnp.where(left, values, -jnp.inf)
        tied = jnp.where(left & (own == own.max(0, keepdims=True)), ties, -1)
        return jnp.where(left & (tied == tied.max(0, keepdims=True)), places, -1).max(0)

    def take(left: Array, _: None) -> tuple[Array, Array]:
        place = best(left)
        return left & (places != place[None]), place

    left = jnp.broadcast_to(True if allowed is None else allowed, values.shape)
    if length == 1:
        return best(left)[None]
    return scan(take, varying_as(left, values), length=length)[1]


def evenly_apart(start: Array, count: Array, length: int) -> Array:
    """Distinct numbers below ``count``, each of which is uniform if ``start`` is; or else -1."""
    if length == 1:
        return jnp.where(count > 0, start, -1)[None]
    position, count = lax.iota(jnp.int32, length)[:, None], jnp.ravel(count)[None]
    numbers = start[None] - count + position * jnp.maximum(count // length, 1)
    return jnp.where(position < count, jnp.where(numbers < 0, numbers + count, numbers), -1)


def nth_allowed(allowed: Array | None, ranks: Array) -> Array:
    if allowed is None:
        return ranks
    counts = jnp.cumsum(allowed, 0, jnp.int32)
    if allowed.shape[1] == 1 < ranks.shape[1] and len(allowed) > 64:
        places = jnp.searchsorted(counts[:, 0], ranks, "right").astype(jnp.int32)
    else:
        places = (counts[None] <= ranks[:, None]).sum(1, dtype=jnp.int32)
    return jnp.where(ranks < 0, -1, places)
