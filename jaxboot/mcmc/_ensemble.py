"""Many chains that step together. Each is a column, so that a CPU vectorises across them."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import (
    Hardware,
    by_platform,
    stored,
    with_shortcut,
)
from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.tiles import add_up
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, Count, Numbers, OptionalArray, PyTree
from jaxboot.mcmc._moves import Info, Jump, Move, Proposal, RandomWalk, State, accept_or_stay
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.space import wrapped
from jaxboot.mcmc.warmup.mixture import Components, Fit, Mixture, pick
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
    jumps_a_cycle: Numbers  # of every CYCLE steps
    linked: bool = False  # whether a chain draws its component at each step, and so changes mode
    pinned: OptionalArray = None  # the numbers that every other chain may not change for now

    @property
    def all(self) -> tuple[Move, ...]:
        return self.walks + self.jumps

    @property
    def tunes(self) -> bool:
        """Whether any move uses the step size."""
        return any(move._adapts for move in self.walks)

    @property
    def refresh(self) -> OptionalArray:
        """The share of a position that a jump draws afresh, unless that is always all of it."""
        return next((move._refresh for move in self.jumps if type(move) is Jump), None)

    def with_refresh(self, refresh: AnyArray) -> "Moves":
        jumps = (x._replace(_refresh=refresh) if type(x) is Jump else x for x in self.jumps)
        return self._replace(jumps=tuple(jumps))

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

    stream: AnyArray
    step: Count
    state: State
    moves: Moves
    shortfall: Numbers  # the search that it would take to vouch for the modes, over what was done

    def with_moves(self, **changes: object) -> "Run":
        return self._replace(moves=self.moves._replace(**changes))


class Told(Tree):
    """Stands for a density on the host, in the one step whose proposals it has evaluated."""

    values: Any = None
    mesh: None = None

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

    is_angle = mixture.components.is_angle
    is_angle = None if is_angle is None else is_angle[0]

    def take_turns(proposal: Proposal, fit: Fit | None) -> Proposal:
        """Of the moves that adapt, or with no fit of the others."""
        for move, due in zip(moves.all, step.due, strict=True):
            if move._adapts == (fit is not None):
                noise = _noise(run, first, step.number, step.drawn)
                own = partial(_checked, move if fit is None else move.adapt(fit), noise, density)
                if is_angle is not None:
                    centre = 0.0 if fit is None else fit.centre
                    own = partial(_on_the_circle, own, centre, is_angle, type(move) is RandomWalk)
                proposal = _if_due(due, partial(own, position), proposal)
        return proposal

    def within(component: Components) -> Proposal:
        staying = Proposal(position, jnp.zeros(count, position.dtype))
        return take_turns(staying, component.fit(moves.scale))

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
    return take_turns(with_shortcut(mixture.count > 1, linked, alone), None)


def _if_due(due: Array, compute: Callable[[], Proposal], otherwise: Proposal) -> Proposal:
    def chosen() -> Proposal:
        return jax.tree.map(partial(jnp.where, due), compute(), otherwise)

    return with_shortcut(due, chosen, lambda: otherwise)


def _drawn_rows(chances: Array, lot: Array) -> Array:
    return add_up((total < lot).astype(jnp.int32) for total in itertools.accumulate(chances))


def _on_the_circle(
    propose: Callable[[Array], Proposal],
    centre: Numbers,
    is_angle: AnyArray,
    is_symmetric: bool,
    position: Array,
) -> Proposal:
    """Let a move see each angle as a real number within half a turn of ``centre``.

    Its correction holds on that stretch of the line, so only a symmetric step may leave it.
    """
    new, correction = propose(
        jnp.where(is_angle, centre + wrapped(position - centre, is_angle), position)
    )
    if not is_symmetric:
        correction = jnp.where(
            (is_angle & (abs(new - centre) > np.pi)).any(0), -jnp.inf, correction
        )
    return Proposal(wrapped(new, is_angle), correction)


def _checked(move: Move, noise: Noise, density: Density | Told, position: Array) -> Proposal:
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
        # Unrolling would save a third of the rest, but doubles a compilation of many seconds.
        steps = stored(lambda: jax.vmap(step_at)(numbers))
        return scan(one_step, carry, steps)

    return by_platform(on)
