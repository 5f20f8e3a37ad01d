"""Many chains that step together. Each is a column, so that a CPU vectorises across them."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._backend import kernel, matmul
from jaxboot._inputs import AnyArray
from jaxboot._loops import fori_loop, scan
from jaxboot._mesh import spread
from jaxboot._tiling import add_up, write_slice
from jaxboot.mcmc._kernel import Info, State, accept_or_stay, draw_noise
from jaxboot.mcmc._target import Density, chains_from

CYCLE = 16
BLOCK = 10  # steps that a GPU takes without asking whether to go on
_FREEDOM = 8


class Proposal(NamedTuple):
    """A fit to the target, which shapes the random walk and is the law of a jump."""

    centre: AnyArray  # (size, 1)
    factor: AnyArray  # of the covariance, lower triangular
    whitener: AnyArray  # the factor's inverse
    scale: AnyArray  # of each chain's walk, as a multiple of the factor
    jumps_a_cycle: AnyArray  # of every CYCLE steps; None compiles no jump at all

    def whiten(self, positions: Array) -> Array:
        return matmul(self.whitener, positions - self.centre)

    def is_jump(self, step: Array) -> Array:
        if self.jumps_a_cycle is None:
            return jnp.bool_(False)
        return (step % CYCLE).astype(jnp.int32) * self.jumps_a_cycle % CYCLE < self.jumps_a_cycle


def propose(
    proposal: Proposal, stream: Array, step: Array, positions: Array, first: Any
) -> tuple[Array, Array]:
    """New positions, and the log density that each must gain to be accepted."""
    size, count = positions.shape
    draws = draw_noise(stream, step, first + lax.iota(jnp.uint32, count), size, 1 + _FREEDOM // 2)
    noise, exponentials = (array.astype(positions.dtype) for array in draws)
    move, threshold = matmul(proposal.factor, noise), -exponentials[0]
    walked = positions + proposal.scale[None] * move
    if proposal.jumps_a_cycle is None:
        return walked, threshold

    def log_student(distance_squared: Array) -> Array:
        return -(size + _FREEDOM) / 2 * jnp.log(1 + distance_squared / (_FREEDOM - 1))

    # Half of a chi-squared is a sum of exponentials. The t's covariance is 7/6 of the fitted one.
    stretch_squared = (_FREEDOM - 1) / (2 * add_up(exponentials[1:]))
    jumped = proposal.centre + jnp.sqrt(stretch_squared)[None] * move
    forward = log_student(stretch_squared * (noise * noise).sum(0))
    backward = log_student((proposal.whiten(positions) ** 2).sum(0))
    # Computing both and choosing spares a GPU the round trip to the host that a branch costs.
    jump = proposal.is_jump(step)
    return jnp.where(jump, jumped, walked), threshold + jnp.where(jump, forward - backward, 0)


def advance(
    density: Density, proposal: Proposal, stream: Array, step: Array, state: State, first: Any = 0
) -> tuple[State, Info]:
    """One step of the chains that are numbered from ``first``."""
    positions, threshold = propose(proposal, stream, step, state.position, first)
    return accept_or_stay(threshold, state, State(positions, density(positions)))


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
        zeros: Any = np.zeros(count, np.int32)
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
    proposal: Proposal


@kernel("blocks")
def sample(
    density: Density,
    run: Run,
    tally: Tally,
    draws: State,
    start: Array,
    stop: Array,
    thin: Array,
    blocks: int | None = None,
) -> tuple[Run, Tally, State]:
    """Step on until step ``stop``. The rows of ``draws`` are every ``thin``-th step from ``start``.

    A call may end between two kept draws. A trace gives the number of ``blocks`` of steps.
    """

    def span(inputs: tuple[Any, ...], first: Any, length: int) -> Any:
        density, run, tally, draws, start, stop, thin = inputs
        state, tally, draws, scale = jax.tree.map(
            lambda array: chains_from(array, first, length),
            (run.state, tally, draws, run.proposal.scale),
        )
        # Tuned chains need nothing from each other, so a device runs its own from end to end.
        density = dataclasses.replace(density, mesh=None)
        proposal = run.proposal._replace(scale=scale)

        def one_step(carry: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], None]:
            step, state, tally, draws = carry
            new, info = advance(density, proposal, run.stream, step, state, first)
            moved = (new.position != state.position).any(0)
            after = step + 1, new, tally.add(info, proposal.is_jump(step), moved)
            step, state, tally = jax.tree.map(partial(jnp.where, step < stop), after, carry[:3])
            # Each step overwrites its draw's row, so the last of the thin stays.
            row = (step - start - 1) // thin
            draws = jax.tree.map(lambda rows, x: write_slice(rows, x[None], row, 0), draws, state)
            return (step, state, tally, draws), None

        def block(_: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            return scan(one_step, carry, length=BLOCK)[0]

        count = blocks or ((stop - run.step + BLOCK - 1) // BLOCK).astype(jnp.int32)
        return fori_loop(0, count, block, (run.step, state, tally, draws))[1:]

    inputs = density, run, tally, draws, start, stop, thin
    state, tally, draws = spread(span, inputs, len(tally.stall), density.mesh, axis=-1)
    return run._replace(step=jnp.asarray(stop), state=state), tally, draws
