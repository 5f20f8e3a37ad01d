"""One Metropolis-Hastings step of many chains at once, and a block of such steps.

Each chain is a column, so that a CPU vectorises across them: positions have axes (coordinate,
chain). *Jumps* are moves that draw from a mixture fitted to the target, and *walks* are all the
others. They take turns in a fixed *cycle* of steps. A move that *adapts* takes its shape from one
component of the mixture. Once the modes are *linked*, a chain draws that component afresh at each
step.

Random numbers are a hash of the run's key (its *stream*), the step and the chain. So a part of the
chains can run alone, given ``first``, the number of its first chain. Warm-up and sampling both take
their steps through ``scan_block`` and ``advance``.
"""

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
from jaxboot.mcmc.target.space import wrap_angles
from jaxboot.mcmc.warmup.mixture import Components, Fit, Mixture, pick_by_label
from jaxboot.random import Address, Noise, Purpose, to_exponential, to_uniform

T = TypeVar("T")

CYCLE = 16  # steps, of which a set number are jumps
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
    pinned: OptionalArray = None  # marks the coordinates that odd-numbered chains hold fixed

    @property
    def all(self) -> tuple[Move, ...]:
        """The walks and then the jumps, in the order in which ``turns`` says which is due."""
        return self.walks + self.jumps

    @property
    def tunes(self) -> bool:
        """Whether any move uses the step size.

        If none does, warm-up leaves the step sizes as they are, and does not search for modes.
        """
        return any(move._adapts for move in self.walks)

    @property
    def refresh(self) -> OptionalArray:
        """The share of a position that a jump draws afresh, unless that is always all of it.

        It is then None. In many dimensions a whole draw is seldom accepted, so warm-up tunes this.
        """
        return next((move._refresh for move in self.jumps if type(move) is Jump), None)

    def with_refresh(self, refresh: AnyArray) -> "Moves":
        """Set the share of a position that each built-in jump draws afresh.

        Warm-up calls this as it tunes the share, and a checkpoint as it restores it.
        """
        jumps = (x._replace(_refresh=refresh) if type(x) is Jump else x for x in self.jumps)
        return self._replace(jumps=tuple(jumps))

    def is_jump(self, step: Array) -> Array:
        """Tell whether the step of this number is a jump. They are spread evenly over a cycle.

        This chooses the kind of move, and lets jumps' acceptances be counted apart from walks'.
        """
        if not (self.walks and self.jumps):
            return jnp.bool_(bool(self.jumps))
        place = (step % CYCLE).astype(jnp.int32)
        return place * self.jumps_a_cycle % CYCLE < self.jumps_a_cycle

    def turns(self, step: Array) -> list[Array]:
        """Tell, for each of ``all``, whether this step is its turn. Just one of them is true.

        The step keeps the proposal of that move, and tunes the step size only if the move uses it.
        """
        is_jump = self.is_jump(step)
        # The order shifts from cycle to cycle, so that the pattern of jumps shuts no move out.
        turn = step % CYCLE + step // CYCLE
        due = []
        for moves, is_their_step in (self.walks, ~is_jump), (self.jumps, is_jump):
            due += [is_their_step & (turn % len(moves) == i) for i in range(len(moves))]
        return due


class Run(NamedTuple):
    """The chains and their tuned moves: all that is needed to take the next step."""

    stream: AnyArray  # the key of all its random numbers
    step: Count  # the number of the next step, counting those of warm-up
    state: State
    moves: Moves
    shortfall: Numbers  # the search that it would take to vouch for the modes, over what was done

    def with_moves(self, **changes: object) -> "Run":
        """Return the run with these fields of its ``Moves`` replaced, as warm-up's tuning needs."""
        return self._replace(moves=self.moves._replace(**changes))


class KnownDensities(Tree):
    """Stands in for a density that runs in Python, for one step of a compiled kernel.

    The step's proposals are computed and evaluated beforehand. The kernel then makes the same
    proposals again, from the same random numbers, and is told their log densities, ``values``.
    """

    values: Any = None
    mesh: None = None

    def __call__(self, positions: Array) -> Array:
        """Return the known values. There are none yet while the proposals are being worked out."""
        if self.values is None:
            raise TypeError("A move cannot call a density that runs on the host.")
        return self.values

    @classmethod
    def of(cls, density: Density, run: Run) -> "KnownDensities":
        """Evaluate the density at the proposals of the run's next step.

        Warm-up and sampling call this before each step, and give the kernel the result as its
        density.
        """
        return cls(density.evaluate(np.asarray(_next_proposal(run))))


def steps_a_block(density: Density | KnownDensities) -> int:
    """Return how many steps ``scan_block`` takes. Values from Python are known for only one."""
    return 1 if isinstance(density, KnownDensities) else BLOCK


class Step(NamedTuple):
    """All that a step needs and that does not depend on the state."""

    number: Array
    is_jump: Array
    due: list[Array]  # whether it is each move's turn
    luck: Array  # for each chain, minus the log of the uniform number that decides on acceptance
    lot: Array  # for each chain, the uniform number that picks its component
    drawn: dict  # such of the moves' random numbers as were drawn beforehand, by their request


def _noise(run: Run, first: Count, number: Array, drawn: dict) -> Noise:
    """Return the moves' source of random numbers at a step, which reuses any that are ``drawn``.

    A ``Noise`` numbers the chains as its *lanes*. Each call on it is a *request*, which it enters
    in ``drawn`` if that has no answer yet. It leaves the hash's column ``size`` unused, for the
    step's own ``luck`` and ``lot``.
    """
    size, count = run.state.position.shape
    chains = first + lax.iota(jnp.uint32, count)
    return Noise(run.stream, chains, step=number, spared=size, ahead=drawn)


def _step_at(run: Run, first: Count, requests: Iterable, number: Array) -> Step:
    """Prepare the step of this ``number``, drawing the random numbers that moves will request.

    ``requests`` are those known in advance. Drawing them here lets all components share them, and
    lets a GPU draw those of a whole block at once.
    """
    noise = _noise(run, first, number, {})
    spared_column = len(run.state.position)  # of the hash, which ``noise`` never gives to a move
    # These are two of the random words that the hash gives to each chain at this step.
    luck, lot, *_ = Address(run.stream, noise.lanes, spared_column).words(Purpose.NORMAL, number)
    drawn = {request: noise.answer(request) for request in requests}
    is_jump = run.moves.is_jump(number)
    due = run.moves.turns(number)
    return Step(number, is_jump, due, to_exponential(luck), to_uniform(lot), drawn)


def propose(density: Density | KnownDensities, run: Run, step: Step, first: Count) -> Proposal:
    """Return each chain's proposal, with its Hastings correction, from the move that is due.

    With linked modes, the chain is on positions and components jointly (Pompe et al., 2020).
    A walk takes its shape from a component that is drawn given the position, so the chance of
    drawing it at the other end enters Hastings' correction. The same term turns the correction of
    a jump from one component into that of a jump from the whole mixture.
    """
    moves = run.moves
    mixture = moves.mixture
    position = run.state.position
    num_chains = position.shape[1]
    angles = mixture.components.is_angle
    is_angle = None if angles is None else angles[0]

    def take_turns(proposal: Proposal, fit: Fit | None) -> Proposal:
        """Replace the proposal if a move that adapts is due or, given no fit, any other move.

        The two kinds are taken apart, since a move that adapts is computed for each component and
        any other only once.
        """
        for move, due in zip(moves.all, step.due, strict=True):
            if move._adapts != (fit is not None):
                continue
            noise = _noise(run, first, step.number, step.drawn)
            adapted = move if fit is None else move.adapt(fit)
            propose_from = partial(_checked, adapted, noise, density)
            if is_angle is not None:
                centre = 0.0 if fit is None else fit.centre
                is_symmetric = type(move) is RandomWalk
                propose_from = partial(_on_the_circle, propose_from, centre, is_angle, is_symmetric)
            proposal = _if_due(due, partial(propose_from, position), proposal)
        return proposal

    def within(component: Components) -> Proposal:
        """Propose for all chains as if they were in this component."""
        staying = Proposal(position, jnp.zeros(num_chains, position.dtype))
        return take_turns(staying, component.fit(moves.scale))

    def within_drawn_components() -> Proposal:
        """Draw a component for each chain, and propose within it, correcting for that draw."""
        # A jump draws its component by the weights, and a walk by the responsibilities.
        log_shares = mixture.log_shares(position)
        chances = jnp.where(step.is_jump, mixture.weight[:, None], jnp.exp(log_shares))
        labels = jnp.minimum(_drawn_rows(chances, step.lot), mixture.count - 1)
        # ``select`` gives each chain the proposal of the component that its label names.
        new, correction = mixture.select(labels, within)
        # The term for the component belongs to every move but a jump of the user's own.
        takes_term = [not move.is_jump or type(move) is Jump for move in moves.all]
        applies = (jnp.stack(step.due) & np.array(takes_term)).any()
        term = pick_by_label(mixture.log_shares(new) - log_shares, labels)
        return Proposal(new, correction + jnp.where(applies, term, 0).astype(correction.dtype))

    def within_the_only_component() -> Proposal:
        """Propose within the first component, which needs no draw and no further term."""
        return within(jax.tree.map(lambda array: array[0], mixture.components))

    if moves.linked:
        are_several = mixture.count > 1
        # A CPU takes the second, cheaper form if there is just one component.
        adapted = with_shortcut(are_several, within_drawn_components, within_the_only_component)
        return take_turns(adapted, None)
    new, correction = take_turns(mixture.select(moves.labels, within), None)
    # While the chains climb, half of them keep their discrete values, so that the reals can adjust.
    if moves.pinned is not None:
        is_odd = np.arange(num_chains) % 2 == 1
        new = jnp.where(moves.pinned[:, None] & is_odd[None], position, new)
    return Proposal(new, correction)


def _if_due(due: Array, compute: Callable[[], Proposal], otherwise: Proposal) -> Proposal:
    """Return ``compute()`` if it is ``due``. A CPU skips the work if not, and a GPU discards it."""

    def chosen() -> Proposal:
        return jax.tree.map(partial(jnp.where, due), compute(), otherwise)

    return with_shortcut(due, chosen, lambda: otherwise)


def _drawn_rows(chances: Array, lot: Array) -> Array:
    """Draw a row for each column of probabilities, by inverting their running sum at ``lot``.

    ``chances`` has axes (component, chain), and ``lot`` is a uniform number for each chain. This is
    how a chain picks its component once the modes are linked.
    """
    return add_up((total < lot).astype(jnp.int32) for total in itertools.accumulate(chances))


def _on_the_circle(
    propose: Callable[[Array], Proposal],
    centre: Numbers,
    is_angle: AnyArray,
    is_symmetric: bool,
    position: Array,
) -> Proposal:
    """Let a move see each angle as a real number within half a turn of ``centre``.

    Its correction holds on that stretch of the line, so only a symmetric step may leave it. Moves
    know nothing of periodic parameters, so each proposes through this if there are any.
    """
    unrolled = jnp.where(is_angle, centre + wrap_angles(position - centre, is_angle), position)
    new, correction = propose(unrolled)
    if not is_symmetric:
        has_left = (is_angle & (abs(new - centre) > np.pi)).any(0)
        correction = jnp.where(has_left, -jnp.inf, correction)
    return Proposal(wrap_angles(new, is_angle), correction)


def _checked(
    move: Move, noise: Noise, density: Density | KnownDensities, position: Array
) -> Proposal:
    """Return a move's proposal in the dtype of the positions, or refuse it for its shape.

    A move may be the user's own, and a wrong shape could otherwise broadcast unnoticed.
    """
    new, correction = move.propose(noise, position, density)
    if new.shape != position.shape or np.shape(correction) not in ((), position.shape[1:]):
        raise ValueError(
            f"{type(move).__name__} must propose positions of shape {position.shape} with a "
            f"correction for each column, not {new.shape} and {np.shape(correction)}."
        )
    return Proposal(new.astype(position.dtype), jnp.asarray(correction, position.dtype))


@kernel()
def _next_proposal(run: Run) -> Array:
    """Return the positions that the run's next step will propose.

    A density that runs in Python is evaluated at these, before the step itself is taken.
    """
    return propose(KnownDensities(), run, _step_at(run, 0, (), run.step), 0).position


def advance(
    density: Density | KnownDensities, run: Run, step: Step, first: Count = 0
) -> tuple[State, Info]:
    """Take one Metropolis-Hastings step of every chain, and report which were accepted.

    A chain moves if its log density gains more than the log of a uniform number less Hastings'
    correction.
    """
    proposed, correction = propose(density, run, step, first)
    return accept_or_stay(-step.luck - correction, run.state, State(proposed, density(proposed)))


def scan_block(
    density: Density | KnownDensities,
    run: Run,
    one_step: Callable[[T, Step], tuple[T, PyTree]],
    carry: T,
    first: Count = 0,
) -> tuple[T, PyTree]:
    """Scan ``one_step(carry, step)`` over the run's next block of steps, as ``lax.scan`` does.

    Warm-up and sampling each give their own ``one_step``, and this prepares each ``Step`` in the
    way that suits the device. ``by_platform`` traces a form for each kind of hardware, and the kind
    that ``waits_at_branches`` is a GPU. The mixture's ``room`` is the most components that it can
    hold.
    """
    numbers = run.step + lax.iota(jnp.uint32, steps_a_block(density))

    def on(hardware: Hardware) -> tuple[T, PyTree]:
        rehearsal = _step_at(run, first, (), run.step)
        if hardware.waits_at_branches or run.moves.mixture.room > 1:
            # This learns which random numbers the moves draw, so that components can share them.
            jax.eval_shape(lambda: propose(density, run.with_moves(linked=False), rehearsal, first))
        step_at = partial(_step_at, run, first, list(rehearsal.drawn))
        if not hardware.waits_at_branches:
            return scan(lambda carry, number: one_step(carry, step_at(number)), carry, numbers)
        # A step costs a GPU its launches, so the random numbers of all are drawn at once, and
        # ``stored`` keeps XLA from hashing them again wherever they are used.
        # Unrolling would save a third of the rest, but doubles a compilation of many seconds.
        steps = stored(lambda: jax.vmap(step_at)(numbers))
        return scan(one_step, carry, steps)

    return by_platform(on)
