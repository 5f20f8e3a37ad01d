"""Many chains that step together. Each is a column, so that a CPU vectorises across them."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._backend import kernel, matmul
from jaxboot._tiling import add_up
from jaxboot.mcmc._kernel import Info, State, accept_or_stay, draw_noise
from jaxboot.mcmc._target import Density

CYCLE = 16
_FREEDOM = 8


class Proposal(NamedTuple):
    """A fit to the target, which shapes the random walk and is the law of a jump."""

    centre: Array  # (size, 1)
    factor: Array  # of the covariance, lower triangular
    whitener: Array  # the factor's inverse
    scale: Array  # of each chain's walk, as a multiple of the factor
    jumps_a_cycle: Array | None  # of every CYCLE steps; None compiles no jump at all

    def whiten(self, positions: Array) -> Array:
        return matmul(self.whitener, positions - self.centre)

    def is_jump(self, step: Array) -> Array:
        if self.jumps_a_cycle is None:
            return jnp.bool_(False)
        return (step % CYCLE).astype(jnp.int32) * self.jumps_a_cycle % CYCLE < self.jumps_a_cycle


def propose(
    proposal: Proposal, stream: Array, step: Array, positions: Array
) -> tuple[Array, Array]:
    """New positions, and the log density that each must gain to be accepted."""
    size, count = positions.shape
    draws = draw_noise(stream, step, lax.iota(jnp.uint32, count), size, 1 + _FREEDOM // 2)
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
    density: Density, proposal: Proposal, stream: Array, step: Array, state: State
) -> tuple[State, Info]:
    positions, threshold = propose(proposal, stream, step, state.position)
    return accept_or_stay(threshold, state, State(positions, density(positions)))


class Tally(NamedTuple):
    """Counts for each chain, over every step whether kept or not."""

    walks_accepted: Array
    jumps_accepted: Array
    invalid: Array
    stall: Array  # steps since the chain last moved
    longest_stall: Array
    jumps: Array  # one count for all chains

    @classmethod
    def empty(cls, count: int) -> "Tally":
        zeros: Any = np.zeros(count, np.int32)
        return cls(zeros, zeros, zeros, zeros, zeros, zeros[0])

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
    step: Array
    state: State
    proposal: Proposal


@kernel("count", "thin")
def sample(
    density: Density, run: Run, tally: Tally, stop: Array, count: int, thin: int
) -> tuple[Run, Tally, State]:
    """``count`` kept draws. Steps from ``stop`` on change nothing, so calls can share a shape."""

    def one_step(carry: tuple[Array, State, Tally], _: None) -> tuple[tuple, None]:
        step, state, tally = carry
        new, info = advance(density, run.proposal, run.stream, step, state)
        moved = (new.position != state.position).any(0)
        after = step + 1, new, tally.add(info, run.proposal.is_jump(step), moved)
        return jax.tree.map(partial(jnp.where, step < stop), after, carry), None

    def one_draw(carry: tuple[Array, State, Tally], _: None) -> tuple[tuple, State]:
        carry, _ = lax.scan(one_step, carry, length=thin)
        return carry, carry[1]

    (step, state, tally), draws = lax.scan(one_draw, (run.step, run.state, tally), length=count)
    return run._replace(step=step, state=state), tally, draws
