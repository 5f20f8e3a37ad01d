"""The stages of warm-up, as one list that eager and traced calls both follow.

1. The chains climb alone. A survey then looks for modes that none has reached, with scans if the
   target is rugged, and the chains that restart there climb in their turn.
2. The chains of each mode share a fit, and stragglers restart within their mode.
3. For the last 40% the modes are linked by jumps, and the chains settle.

Each stage takes some *turns*, and ``stages.py`` says what one does. A *window* is ten steps of
every chain, and an *epoch* is the four windows in a turn of climbing or grouping. A *jump* is a
proposal from the fitted mixture, and a *hop* is a move of one discrete parameter.

A target is *rugged* if it has a great many peaks, and a *scan* searches one of its coordinates for
the best. A ``Warmup`` carries the chains and their tuning from turn to turn. An eager call takes
the turns one by one, so that it can show progress and save a checkpoint.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.hardware import CPU, Hardware, by_platform
from jaxboot._core.execution.loops import while_loop
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.types import Count
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.warmup import stages
from jaxboot.mcmc.warmup.stages import WINDOWS_A_FIT, WINDOWS_AN_EPOCH, Warmup
from jaxboot.mcmc.warmup.tuning import WINDOW, steps_to_fit

# The shares of the steps by which the first climb, the second and the grouping are over.
_FIRST_CLIMB = 0.16
_SECOND_CLIMB = 0.28
_GROUPING = 0.6
# The limits of the default warm-up. Fewer than ten chains may take more.
_FEWEST_STEPS = 1000
_MOST_STEPS = 20_000
# The steps that the chains are given to climb, for each coordinate and each discrete one.
_STEPS_A_DIMENSION = 100
_STEPS_A_DIMENSION_WITH_JUMPS = 40
_STEPS_A_HOP = 200
_FITS = 40  # each halves a width at most, and scales may differ by many powers of ten

Action = Callable[[Density, Warmup, Count, Count], Warmup]


class Stage(NamedTuple):
    """A part of warm-up, which calls ``action(density, warmup, turn, turns)`` for each turn."""

    action: Action
    turns: int


Schedule = tuple[Stage, ...]


def schedule_of(steps: int, climbs: bool = True) -> Schedule:
    """Share so many steps among the stages. Chains that were warmed up before need not climb.

    Return the stages that get any turns, in the order in which warm-up takes them.
    """
    windows = ceil_div(steps, WINDOW)
    epochs = int(_GROUPING * windows / WINDOWS_AN_EPOCH + 0.25)  # before the modes are linked

    def end_of_climb(share: float) -> int:
        # The rounding keeps a whole number that is off in its last digit from being raised.
        return math.ceil(round(epochs * share / _GROUPING, 6)) if climbs else 0

    # These are the epochs at which the two climbs end. The last epoch is always left for grouping.
    second = min(end_of_climb(_SECOND_CLIMB), max(epochs - 1, 0))
    first = min(end_of_climb(_FIRST_CLIMB), second)
    listed = [
        Stage(stages.climb, first),
        Stage(stages.survey, min(first, 1)),
        Stage(stages.scan, min(first, 1)),  # this turn is repeated until the scans are over
        Stage(stages.climb, second - first),
        Stage(stages.group, epochs - second),
        Stage(stages.link, min(windows, 1)),
        Stage(stages.settle, ceil_div(windows - WINDOWS_AN_EPOCH * epochs, WINDOWS_A_FIT)),
    ]
    return tuple(stage for stage in listed if stage.turns)


def settling_steps(steps: int) -> np.float32:
    """Return how many steps of a warm-up of this length are taken after the modes are linked.

    The convergence checks take a quarter of this as the longest autocorrelation time to tolerate,
    and so set how far the chains' means may differ.
    """
    turns = sum(stage.turns for stage in schedule_of(steps) if stage.action is stages.settle)
    return np.float32(WINDOW * WINDOWS_A_FIT * turns)


def default_steps(density: Density, num_chains: int, has_partial_jumps: bool) -> int:
    """Return the default length of warm-up: enough both to climb and to fit a covariance.

    It is a whole number of windows. A density that is costly to evaluate gets fewer. A *partial*
    jump redraws only part of a position, as jumps do in many dimensions.
    """
    size = density.layout.size
    num_discrete = int(density.space.discrete.sum())
    a_dimension = _STEPS_A_DIMENSION_WITH_JUMPS if has_partial_jumps else _STEPS_A_DIMENSION
    to_climb = size * a_dimension
    to_hop = _STEPS_A_HOP * num_discrete
    # ``steps_to_fit`` counts the steps, of all chains together, that one fit of a covariance needs.
    to_fit = _FITS * (steps_to_fit(size + 2, num_chains, has_partial_jumps) / num_chains)
    if density.is_costly:
        wanted = max(_FEWEST_STEPS / 2, to_climb + to_hop / 2, to_fit / 4)
    else:
        wanted = max(_FEWEST_STEPS, to_climb + to_hop, to_fit)
    most = max(_MOST_STEPS, 10 * _MOST_STEPS / num_chains)
    return WINDOW * math.ceil(min(wanted, most) / WINDOW)


def default_acceptance(size: int) -> float:
    """Return about the best acceptance rate for a random walk on a Gaussian of ``size`` dimensions.

    That is 0.44 in one dimension, and tends to 0.234 in many (Roberts, Gelman and Gilks, 1997).
    """
    return 0.234 + 0.206 / size


@kernel("schedule")
def warm_up_in_a_trace(density: Density, warmup: Warmup, schedule: Schedule) -> Run:
    """Follow the whole schedule in one program, and return the run that is ready to sample.

    This is the warm-up of a call under ``jit`` or ``vmap``. Its ``origin`` holds the starts around
    which it searches for modes. If that is None there is no search, and so no scan.
    """

    def on(hardware: Hardware) -> Run:
        now = jax.tree.map(jnp.asarray, warmup)
        for action, turns in schedule:
            turn = partial(_turn, action, density, turns)
            if action is not stages.scan:
                # ``in_turns`` is a loop of JAX's, so the stage is traced only once.
                now = turn(0, now) if turns == 1 else stages.in_turns(turn, now, turns)
            elif now.origin is not None:
                now = while_loop(lambda warmup: warmup.scan.goes_on, partial(turn, 0), now)
        return now.run

    return by_platform(on)


def _turn(action: Action, density: Density, turns: Count, turn: Count, warmup: Warmup) -> Warmup:
    """Call an action, with the turn and the carry last, where a loop passes them."""
    return action(density, warmup, turn, turns)


def turns_of(schedule: Schedule) -> list[tuple[Stage, int]]:
    """List every turn in order, as its stage and its number within that stage.

    An eager call's progress is an index into this list, from which a checkpoint can go on.
    """
    return [(stage, turn) for stage in schedule for turn in range(stage.turns)]


@np.errstate(all="ignore")
def take_turn(
    density: Density, mode: Mode, warmup: Warmup, stage: Stage, turn: int
) -> tuple[Warmup, bool]:
    """Take one turn of an eager call, and tell whether it is over or must be taken again.

    Only the scans repeat their turn. On a CPU, or with a density that runs in plain Python, the
    action is called directly. On an accelerator a turn is one compiled program. The exception is
    the linking, which fetches the number of modes to the host so that later programs can be
    simpler.
    """
    action, turns = stage
    if action is stages.scan and not warmup.scan.goes_on:
        return warmup, True
    if action is stages.link:
        warmup = action(density, mode.fetch(warmup), turn, turns)
    elif mode.hardware is CPU or density.on_host:
        warmup = action(density, warmup, turn, turns)
    else:
        warmup = _compiled_turn(action, density, turns, turn, warmup)
    return warmup, action is not stages.scan


@kernel("action")
def _compiled_turn(
    action: Action, density: Density, turns: Count, turn: Count, warmup: Warmup
) -> Warmup:
    """Take one turn as a single program, so that an accelerator does not wait for the host.

    ``by_platform`` lets the code inside know which kind of device it is compiled for.
    """
    return by_platform(lambda _: action(density, warmup, turn, turns))
