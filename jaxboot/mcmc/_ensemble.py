"""Many chains that step together. Each is a column, so that a CPU vectorises across them."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.hardware import Hardware, by_platform, current_hardware, kernel, stored
from jaxboot._core.loops import fori_loop, scan
from jaxboot._core.tiles import add_up, spread, write_slice
from jaxboot._core.trees import Tree
from jaxboot._core.types import AnyArray, Count, PyTree
from jaxboot.mcmc._mixture import Components, Fit, Mixture, pick
from jaxboot.mcmc._moves import Info, Jump, Move, Proposal, State, accept_or_stay
from jaxboot.mcmc._target import Density, chains_from
from jaxboot.random import Address, Noise, Purpose, to_exponential, to_uniform

T = TypeVar("T")

CYCLE = 16
BLOCK = 10  # steps that a GPU takes without asking whether to go on


class Moves(Tree):
    """The moves, and when each takes its turn."""

    walks: tuple[Move, ...]
    jumps: tuple[Move, ...]
    mixture: Mixture
    scale: AnyArray  # each chain's step size
    labels: AnyArray  # each chain's component, until they are linked
    jumps_a_cycle: AnyArray  # of every CYCLE steps
    linked: bool = False  # whether a chain draws its component at each step, and so changes mode
    pinned: AnyArray = None  # the numbers that every other chain may not change for now

    @property
    def all(self) -> tuple[Move, ...]:
        return self.walks + self.jumps

    @property
    def tunes(self) -> bool:
        """Whether any move uses the step size."""
        return any(move.adapts for move in self.walks)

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
    crowded: AnyArray  # whether the search found more modes than the mixture holds

    def with_moves(self, **changes: object) -> "Run":
        return self._replace(moves=self.moves._replace(**changes))


class Told(Tree):
    """Stands for a density on the host, in the one step whose proposals it has evaluated."""

    values: AnyArray = None
    mesh: None = None
    is_short = False

    def __call__(self, positions: Array) -> Array:
        if self.values is None:
            raise TypeError("A move cannot call a density that runs on the host.")
        return self.values

    @classmethod
    def of(cls, density: Density, run: Run) -> "Told":
        return cls(density.evaluate(np.asarray(_next_proposal(run))))


def steps_a_block(density: Density | Told) -> int:
    return 1 if isinstance(density, Told) else BLOCK


class Step(NamedTuple):
    """All that a step needs and that does not depend on the state."""

    number: Array
    is_jump: Array
    due: list[Array]  # whether it is each move's turn
    luck: Array  # decides on acceptance
    lot: Array  # decides on the component
    drawn: dict  # such of the moves' random numbers as were drawn beforehand


def _noise(run: Run, first: Count, number: Array, drawn: dict) -> Noise:
    size, count = run.state.position.shape
    chains = first + lax.iota(jnp.uint32, count)
    return Noise(run.stream, chains, step=number, spared=size, ahead=drawn)


def _step_at(run: Run, first: Count, requests: Iterable, number: Array) -> Step:
    noise, size = _noise(run, first, number, {}), len(run.state.position)
    address = Address(run.stream, noise.lanes, size)  # the column that the moves are spared
    luck, lot, *_ = address.words(Purpose.NORMAL, number)
    drawn = {request: noise.answer(request) for request in requests}
    turns = run.moves.is_jump(number), run.moves.turns(number)
    return Step(number, *turns, to_exponential(luck), to_uniform(lot), drawn)


def propose(density: Density | Told, run: Run, step: Step, first: Count) -> Proposal:
    """With linked modes, the chain is on positions and components jointly (Pompe et al., 2020).

    A walk takes its shape from a component that is drawn given the position, so the chance of
    drawing it at the other end enters Hastings' correction. The same term turns the correction of
    a jump from one component into that of a jump from the whole mixture.
    """
    moves, position = run.moves, run.state.position
    mixture, count = moves.mixture, position.shape[1]

    def take_turns(proposal: Proposal, fit: Fit | None) -> Proposal:
        """Of the moves that adapt, or with no fit of the others."""
        # Computing every move and choosing spares a GPU the wait for the host that a branch costs.
        for move, due in zip(moves.all, step.due, strict=True):
            if move.adapts == (fit is not None):
                noise = _noise(run, first, step.number, step.drawn)
                own = _checked(move if fit is None else move.adapt(fit), noise, position, density)
                proposal = jax.tree.map(partial(jnp.where, due), own, proposal)
        return proposal

    def within(component: Components) -> Proposal:
        staying = Proposal(position, jnp.zeros(count, position.dtype))
        return take_turns(staying, Fit(*component, moves.scale))

    def linked() -> Proposal:
        before = mixture.log_shares(position)
        chances = jnp.where(step.is_jump, mixture.weight[:, None], jnp.exp(before))
        labels = jnp.minimum(_drawn_rows(chances, step.lot), mixture.count - 1)
        new, correction = mixture.select(labels, within)
        counts = [not move.is_jump or type(move) is Jump for move in moves.all]
        applies = (jnp.stack(step.due) & np.array(counts)).any()
        change = pick(mixture.log_shares(new) - before, labels)
        return Proposal(new, correction + jnp.where(applies, change, 0).astype(correction.dtype))

    def alone() -> Proposal:
        return within(jax.tree.map(lambda array: array[0], mixture.components))

    if not moves.linked:
        new, correction = take_turns(mixture.select(moves.labels, within), None)
        if moves.pinned is not None:
            new = jnp.where(
                moves.pinned[:, None] & (np.arange(count) % 2 == 1)[None], position, new
            )
        return Proposal(new, correction)
    if current_hardware().waits_at_branches:
        return take_turns(linked(), None)
    return take_turns(lax.cond(mixture.count > 1, linked, alone), None)


def _drawn_rows(chances: Array, lot: Array) -> Array:
    return add_up((total < lot).astype(jnp.int32) for total in itertools.accumulate(chances))


def _checked(move: Move, noise: Noise, position: Array, density: Density | Told) -> Proposal:
    with jax.default_matmul_precision("highest"):
        new, correction = move.propose(noise, position, density)
    if new.shape != position.shape or np.shape(correction) not in ((), position.shape[1:]):
        raise ValueError(
            f"{type(move).__name__} must propose positions of shape {position.shape} with a "
            f"correction for each column, not {new.shape} and {np.shape(correction)}."
        )
    return Proposal(new.astype(position.dtype), jnp.asarray(correction, position.dtype))


@kernel()
def _next_proposal(run: Run) -> Array:
    return propose(Told(), run, _step_at(run, 0, (), run.step), 0).position


def advance(density: Density | Told, run: Run, step: Step, first: Count = 0) -> tuple[State, Info]:
    """One step of the chains that are numbered from ``first``."""
    proposed, correction = propose(density, run, step, first)
    return accept_or_stay(-step.luck - correction, run.state, State(proposed, density(proposed)))


def scan_block(
    density: Density | Told,
    run: Run,
    one_step: Callable[[T, Step], tuple[T, PyTree]],
    carry: T,
    first: Count = 0,
) -> tuple[T, PyTree]:
    """Over the next block of the run's steps."""
    numbers = run.step + lax.iota(jnp.uint32, steps_a_block(density))

    def on(hardware: Hardware) -> tuple[T, PyTree]:
        rehearsal = _step_at(run, first, (), run.step)
        if hardware.waits_at_branches or run.moves.mixture.room > 1:
            # This learns which random numbers the moves draw, so that components can share them.
            jax.eval_shape(lambda: propose(density, run.with_moves(linked=False), rehearsal, first))
        step_at = partial(_step_at, run, first, list(rehearsal.drawn))
        if not hardware.waits_at_branches:
            return scan(lambda carry, number: one_step(carry, step_at(number)), carry, numbers)
        # A step costs a GPU its launches, so the random numbers of all are drawn at once.
        # Unrolling saves as many again, but would multiply a long density's compilation.
        steps = stored(lambda: jax.vmap(step_at)(numbers))
        return scan(one_step, carry, steps, unroll=BLOCK if density.is_short else 1)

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
    density: Density | Told,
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
            (run.state, tally, draws, run.moves.scale),
        )
        # Tuned chains need nothing from each other, so a device runs its own from end to end.
        density = density._replace(mesh=None)
        own = run.with_moves(scale=scale, labels=jnp.zeros(length, jnp.int32))
        size = steps_a_block(density)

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

            now = own._replace(step=run.step + size * jnp.uint32(number), state=carry[0])
            (state, tally, draws), states = scan_block(density, now, one_step, carry, first)
            if states is not None:
                # One launch writes the whole block, of which only each row's last step counts.
                rows = row_of(now.step + lax.iota(jnp.uint32, size)).astype(jnp.int32)
                rows = jnp.where(jnp.diff(rows, append=-1) == 0, len(draws.log_density), rows)
                draws = jax.tree.map(lambda d, x: d.at[rows].set(x, mode="drop"), draws, states)
            return state, tally, draws

        count = blocks or ((stop - run.step + size - 1) // size).astype(jnp.int32)
        return by_platform(
            lambda on: fori_loop(0, count, partial(block, on), (state, tally, draws))
        )

    inputs = density, run, tally, draws, start, stop, thin
    state, tally, draws = spread(span, inputs, len(tally.stall), density.mesh, axis=-1)
    return run._replace(step=jnp.asarray(stop), state=state), tally, draws
