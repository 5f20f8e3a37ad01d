"""Many chains that step together. Each is a column, so that a CPU vectorises across them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.hardware import Hardware, by_platform, kernel, stored
from jaxboot._core.loops import fori_loop, scan
from jaxboot._core.tiles import spread, write_slice
from jaxboot._core.trees import Tree
from jaxboot._core.types import AnyArray, Count, PyTree
from jaxboot.mcmc._moves import Fit, Info, Move, Proposal, State, accept_or_stay
from jaxboot.mcmc._target import Density, chains_from
from jaxboot.random import Address, Noise, Purpose, to_exponential

T = TypeVar("T")

CYCLE = 16
BLOCK = 10  # steps that a GPU takes without asking whether to go on


class Moves(Tree):
    """The moves, and when each takes its turn."""

    walks: tuple[Move, ...]
    jumps: tuple[Move, ...]
    fit: Fit
    jumps_a_cycle: AnyArray  # of every CYCLE steps

    @property
    def all(self) -> tuple[Move, ...]:
        return self.walks + self.jumps

    @property
    def adapts(self) -> bool:
        return any(move.adapts for move in self.all)

    def is_jump(self, step: Array) -> Array:
        if not (self.walks and self.jumps):
            return jnp.bool_(bool(self.jumps))
        return (step % CYCLE).astype(jnp.int32) * self.jumps_a_cycle % CYCLE < self.jumps_a_cycle

    def turns(self, step: Array) -> list[Array]:
        """Whether this step is each move's own. The order shifts from cycle to cycle."""
        kinds = (self.walks, ~self.is_jump(step)), (self.jumps, self.is_jump(step))
        turn = step % CYCLE + step // CYCLE
        return [due & (turn % len(kind) == i) for kind, due in kinds for i in range(len(kind))]


class Run(NamedTuple):
    """All that is needed to go on."""

    stream: Array
    step: AnyArray
    state: State
    moves: Moves

    def with_fit(self, fit: Fit) -> "Run":
        return self._replace(moves=self.moves._replace(fit=fit))


class Step(NamedTuple):
    """All that a step needs and that does not depend on the state."""

    number: Array
    is_jump: Array
    due: list[Array]  # whether it is each move's turn
    luck: Array
    drawn: dict  # such of the moves' random numbers as were drawn beforehand


def _noise(run: Run, first: Count, number: Array, drawn: dict) -> Noise:
    size, count = run.state.position.shape
    chains = first + lax.iota(jnp.uint32, count)
    return Noise(run.stream, chains, step=number, spared=size, ahead=drawn)


def _step_at(run: Run, first: Count, requests: Iterable, number: Array) -> Step:
    noise, size = _noise(run, first, number, {}), len(run.state.position)
    # The column that the moves are spared decides on acceptance.
    luck = to_exponential(Address(run.stream, noise.lanes, size).words(Purpose.NORMAL, number)[0])
    drawn = {request: noise.answer(request) for request in requests}
    return Step(number, run.moves.is_jump(number), run.moves.turns(number), luck, drawn)


def propose(density: Density, run: Run, step: Step, first: Count) -> Proposal:
    position, count = run.state.position, len(run.state.log_density)
    proposed, correction = position, jnp.zeros(count, position.dtype)
    # Computing every move and choosing spares a GPU the round trip to the host that a branch costs.
    for move, due in zip(run.moves.all, step.due, strict=True):
        noise = _noise(run, first, step.number, step.drawn)
        with jax.default_matmul_precision("highest"):
            own, own_correction = move.adapt(run.moves.fit).propose(noise, position, density)
        if own.shape != position.shape or np.shape(own_correction) not in ((), (count,)):
            raise ValueError(
                f"{type(move).__name__} must propose positions of shape {position.shape} with a "
                f"correction for each column, not {own.shape} and {np.shape(own_correction)}."
            )
        proposed = jnp.where(due, own.astype(position.dtype), proposed)
        correction = jnp.where(due, jnp.asarray(own_correction, position.dtype), correction)
    return Proposal(proposed, correction)


def advance(density: Density, run: Run, step: Step, first: Count = 0) -> tuple[State, Info]:
    """One step of the chains that are numbered from ``first``."""
    proposed, correction = propose(density, run, step, first)
    return accept_or_stay(-step.luck - correction, run.state, State(proposed, density(proposed)))


def scan_block(
    density: Density,
    run: Run,
    one_step: Callable[[T, Step], tuple[T, PyTree]],
    carry: T,
    first: Count = 0,
) -> tuple[T, PyTree]:
    """Over the next ``BLOCK`` steps of the run."""
    numbers = run.step + lax.iota(jnp.uint32, BLOCK)

    def on(hardware: Hardware) -> tuple[T, PyTree]:
        if not hardware.waits_at_branches:
            return scan(
                lambda c, number: one_step(c, _step_at(run, first, (), number)), carry, numbers
            )
        # A step costs a GPU its launches, so the random numbers of all are drawn at once.
        # Unrolling saves as many again, but would multiply a long density's compilation.
        rehearsal = _step_at(run, first, (), run.step)
        jax.eval_shape(lambda: propose(density, run, rehearsal, first))
        steps = jax.vmap(partial(_step_at, run, first, list(rehearsal.drawn)))(numbers)
        return scan(one_step, carry, stored(lambda: steps), unroll=BLOCK if density.is_short else 1)

    return by_platform(on)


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

        own = run._replace(moves=moves)

        def row_of(number: Array) -> Array:
            return (jnp.minimum(number, stop - 1) - start) // thin

        def block(hardware: Hardware, number: Array, carry: PyTree) -> PyTree:
            def one_step(carry: PyTree, step: Step) -> tuple[PyTree, State | None]:
                state, tally, draws = carry
                new, info = advance(density, own._replace(state=state), step, first)
                moved = (new.position != state.position).any(0)
                after = new, tally.add(info, step.is_jump, moved)
                keep = partial(jnp.where, step.number < stop)
                state, tally = jax.tree.map(keep, after, carry[:2])
                if hardware.waits_at_branches:
                    return (state, tally, draws), state
                # Each step overwrites its draw's row, so the last of the thin stays.
                write = partial(write_slice, start=row_of(step.number), axis=0)
                return (
                    state,
                    tally,
                    jax.tree.map(lambda d, x: write(d, x[None]), draws, state),
                ), None

            now = own._replace(step=run.step + BLOCK * jnp.uint32(number), state=carry[0])
            (state, tally, draws), states = scan_block(density, now, one_step, carry, first)
            if states is not None:
                # One launch writes the whole block, of which only each row's last step counts.
                rows = row_of(now.step + lax.iota(jnp.uint32, BLOCK)).astype(jnp.int32)
                rows = jnp.where(jnp.diff(rows, append=-1) == 0, len(draws.log_density), rows)
                draws = jax.tree.map(lambda d, x: d.at[rows].set(x, mode="drop"), draws, states)
            return state, tally, draws

        count = blocks or ((stop - run.step + BLOCK - 1) // BLOCK).astype(jnp.int32)
        return by_platform(
            lambda on: fori_loop(0, count, partial(block, on), (state, tally, draws))
        )

    inputs = density, run, tally, draws, start, stop, thin
    state, tally, draws = spread(span, inputs, len(tally.stall), density.mesh, axis=-1)
    return run._replace(step=jnp.asarray(stop), state=state), tally, draws
