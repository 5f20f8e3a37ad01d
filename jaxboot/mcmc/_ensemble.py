"""Many chains that step together. Each is a column, so that a CPU vectorises across them."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.hardware import kernel
from jaxboot._core.loops import fori_loop, scan
from jaxboot._core.tiles import spread, write_slice
from jaxboot._core.trees import Tree
from jaxboot._core.types import AnyArray, Count, PyTree
from jaxboot.mcmc._moves import Fit, Info, Move, State, accept_or_stay
from jaxboot.mcmc._target import Density, chains_from
from jaxboot.random import Address, Noise, Purpose, to_exponential

CYCLE = 16
BLOCK = 10  # steps that a GPU takes without asking whether to go on


class Moves(Tree):
    """The moves, and when each takes its turn."""

    walks: tuple[Move, ...]
    jumps: tuple[Move, ...]
    fit: Fit
    jumps_a_cycle: AnyArray  # of every CYCLE steps

    @property
    def adapts(self) -> bool:
        return any(move.adapts for move in self.walks + self.jumps)

    def is_jump(self, step: Array) -> Array:
        if not (self.walks and self.jumps):
            return jnp.bool_(bool(self.jumps))
        return (step % CYCLE).astype(jnp.int32) * self.jumps_a_cycle % CYCLE < self.jumps_a_cycle

    def turns(self, step: Array) -> Iterator[tuple[Move, Array]]:
        """Each move, and whether this step is its own. The order shifts from cycle to cycle."""
        for kind, due in (self.walks, ~self.is_jump(step)), (self.jumps, self.is_jump(step)):
            for number, move in enumerate(kind):
                yield move, due & ((step % CYCLE + step // CYCLE) % len(kind) == number)


def advance(
    density: Density, moves: Moves, stream: Array, step: Array, state: State, first: Count = 0
) -> tuple[State, Info]:
    """One step of the chains that are numbered from ``first``."""
    position, (size, count) = state.position, state.position.shape
    chains = first + lax.iota(jnp.uint32, count)
    proposed, correction = position, jnp.zeros(count, position.dtype)
    # Computing every move and choosing spares a GPU the round trip to the host that a branch costs.
    for move, due in moves.turns(step):
        noise = Noise(stream, chains, step=step, spared=size)
        with jax.default_matmul_precision("highest"):
            own, own_correction = move.adapt(moves.fit).propose(noise, position, density)
        if own.shape != position.shape or np.shape(own_correction) not in ((), (count,)):
            raise ValueError(
                f"{type(move).__name__} must propose positions of shape {position.shape} with a "
                f"correction for each column, not {own.shape} and {np.shape(own_correction)}."
            )
        proposed = jnp.where(due, own.astype(position.dtype), proposed)
        correction = jnp.where(due, jnp.asarray(own_correction, position.dtype), correction)
    # The column that the moves were spared decides on acceptance.
    luck = to_exponential(Address(stream, chains, size).words(Purpose.NORMAL, step)[0])
    return accept_or_stay(-luck - correction, state, State(proposed, density(proposed)))


class Tally(NamedTuple):
    """Counts for each chain, over every step whether kept or not."""

    walks_accepted: Array
    jumps_accepted: Array
    invalid: Array
    stall: Array  # steps since the chain last moved
    longest_stall: Array
    jumps: Array

    @classmethod
    def empty(cls, count: int) -> "Tally":
        zeros: AnyArray = np.zeros(count, np.int32)
        return cls(*[zeros] * len(cls._fields))

    def add(self, info: Info, jump: Array, moved: Array) -> "Tally":
        stall = jnp.where(moved, 0, self.stall + 1)
        return Tally(
            self.walks_accepted + (info.accepted & ~jump),
            self.jumps_accepted + (info.accepted & jump),
            self.invalid + info.invalid,
            stall,
            jnp.maximum(self.longest_stall, stall),
            self.jumps + jump,
        )


class Run(NamedTuple):
    """All that is needed to go on."""

    stream: Array
    step: AnyArray
    state: State
    moves: Moves

    def with_fit(self, fit: Fit) -> "Run":
        return self._replace(moves=self.moves._replace(fit=fit))


@kernel("blocks")
def sample(
    density: Density,
    run: Run,
    tally: Tally,
    draws: State,
    start: Count,
    stop: Count,
    thin: Count,
    blocks: int | None = None,
) -> tuple[Run, Tally, State]:
    """Step on until step ``stop``. The rows of ``draws`` are every ``thin``-th step from ``start``.

    A call may end between two kept draws. A trace gives the number of ``blocks`` of steps.
    """

    def span(inputs: PyTree, first: Count, length: int) -> PyTree:
        density, run, tally, draws, start, stop, thin = inputs
        state, tally, draws, scale = jax.tree.map(
            lambda array: chains_from(array, first, length),
            (run.state, tally, draws, run.moves.fit.scale),
        )
        # Tuned chains need nothing from each other, so a device runs its own from end to end.
        density = density._replace(mesh=None)
        moves = run.moves._replace(fit=run.moves.fit._replace(scale=scale))

        def one_step(carry: PyTree, _: None) -> tuple[PyTree, None]:
            step, state, tally, draws = carry
            new, info = advance(density, moves, run.stream, step, state, first)
            moved = (new.position != state.position).any(0)
            after = step + 1, new, tally.add(info, moves.is_jump(step), moved)
            step, state, tally = jax.tree.map(partial(jnp.where, step < stop), after, carry[:3])
            # Each step overwrites its draw's row, so the last of the thin stays.
            row = (step - start - 1) // thin
            draws = jax.tree.map(lambda rows, x: write_slice(rows, x[None], row, 0), draws, state)
            return (step, state, tally, draws), None

        def block(_: Array, carry: PyTree) -> PyTree:
            return scan(one_step, carry, length=BLOCK)[0]

        count = blocks or ((stop - run.step + BLOCK - 1) // BLOCK).astype(jnp.int32)
        return fori_loop(0, count, block, (run.step, state, tally, draws))[1:]

    inputs = density, run, tally, draws, start, stop, thin
    state, tally, draws = spread(span, inputs, len(tally.stall), density.mesh, axis=-1)
    return run._replace(step=jnp.asarray(stop), state=state), tally, draws
