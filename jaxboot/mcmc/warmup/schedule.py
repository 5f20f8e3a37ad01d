"""The stages of warm-up, as one list that eager and traced calls both follow.

1. The chains climb alone. A survey then looks for modes that none has reached, with scans if the
   target is rugged, and the chains that restart there climb in their turn.
2. The chains of each mode share a fit, and stragglers restart within their mode.
3. For the last 40% the modes are linked by jumps, and the chains settle.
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
_FIRST_CLIMB, _SECOND_CLIMB, _GROUPING = 0.16, 0.28, 0.6
_FEWEST_STEPS, _MOST_STEPS = 1000, 20_000
_STEPS_A_DIMENSION, _STEPS_A_DIMENSION_WITH_JUMPS, _STEPS_A_HOP = 100, 40, 200
_FITS = 40  # each halves a width at most, and scales may differ by many powers of ten

Action = Callable[[Density, Warmup, Count, Count], Warmup]


class Stage(NamedTuple):
    action: Action
    turns: int


Schedule = tuple[Stage, ...]


def schedule_of(steps: int, climbs: bool = True) -> Schedule:
    """Share out so many steps. Chains that have been warmed up before need not climb."""
    windows = ceil_div(steps, WINDOW)
    epochs = int(_GROUPING * windows / WINDOWS_AN_EPOCH + 0.25)
    first, second = (
        climbs * math.ceil(round(epochs * share / _GROUPING, 6))
        for share in (_FIRST_CLIMB, _SECOND_CLIMB)
    )
    second = min(second, max(epochs - 1, 0))
    first = min(first, second)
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
    turns = sum(stage.turns for stage in schedule_of(steps) if stage.action is stages.settle)
    return np.float32(WINDOW * WINDOWS_A_FIT * turns)


def default_steps(density: Density, num_chains: int, has_partial_jumps: bool) -> int:
    """Allow for the dimension, the discrete numbers and the chains. A costly density gets less."""
    size, hops = density.layout.size, int(density.space.discrete.sum())
    a_fit = steps_to_fit(size + 2, num_chains, has_partial_jumps) / num_chains
    to_climb = size * (_STEPS_A_DIMENSION_WITH_JUMPS if has_partial_jumps else _STEPS_A_DIMENSION)
    wanted = max(_FEWEST_STEPS, to_climb + _STEPS_A_HOP * hops, _FITS * a_fit)
    if density.is_costly:
        wanted = max(_FEWEST_STEPS / 2, to_climb + _STEPS_A_HOP * hops / 2, _FITS * a_fit / 4)
    most = max(_MOST_STEPS, 10 * _MOST_STEPS / num_chains)
    return WINDOW * math.ceil(min(wanted, most) / WINDOW)


def default_acceptance(size: int) -> float:
    """Close to the best rates for a Gaussian: 0.44 in one dimension, and 0.234 in many."""
    return 0.234 + 0.206 / size


@kernel("schedule")
def warm_up_in_a_trace(density: Density, warmup: Warmup, schedule: Schedule) -> Run:
    def on(hardware: Hardware) -> Run:
        now = jax.tree.map(jnp.asarray, warmup)
        for action, turns in schedule:
            turn = partial(_turn, action, density, turns)
            if action is not stages.scan:
                now = turn(0, now) if turns == 1 else stages.in_turns(turn, now, turns)
            elif now.origin is not None:
                now = while_loop(lambda warmup: warmup.scan.goes_on, partial(turn, 0), now)
        return now.run

    return by_platform(on)


def _turn(action: Action, density: Density, turns: Count, turn: Count, warmup: Warmup) -> Warmup:
    return action(density, warmup, turn, turns)


def turns_of(schedule: Schedule) -> list[tuple[Stage, int]]:
    return [(stage, turn) for stage in schedule for turn in range(stage.turns)]


@np.errstate(all="ignore")
def take_turn(
    density: Density, mode: Mode, warmup: Warmup, stage: Stage, turn: int
) -> tuple[Warmup, bool]:
    """Take one turn of an eager call, and tell whether the next one is due."""
    action, turns = stage
    if action is stages.scan and not warmup.scan.goes_on:
        return warmup, True
    if mode.hardware is CPU or density.on_host or action is stages.link:
        warmup = action(
            density, mode.fetch(warmup) if action is stages.link else warmup, turn, turns
        )
    else:
        warmup = _compiled_turn(action, density, turns, turn, warmup)
    return warmup, action is not stages.scan


@kernel("action")
def _compiled_turn(
    action: Action, density: Density, turns: Count, turn: Count, warmup: Warmup
) -> Warmup:
    return by_platform(lambda _: action(density, warmup, turn, turns))
