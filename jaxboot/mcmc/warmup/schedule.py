"""Warm-up: scatter the chains, find the modes, and fit a proposal to them.

1. Each chain climbs alone, and tunes its own step. Halfway, some leave to look for more modes.
2. Then the chains of each mode share a fit, and stragglers restart within their mode.
3. In the last 40% the modes are linked by jumps, and the chains settle with one step size while the
   fit is averaged. They begin in superchains that share a start, and whether they forget it is what
   the nested R-hat tests.

The steps are compiled. Between them an eager call on a CPU works in NumPy, which is as fast and
compiles nothing.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.hardware import CPU, Hardware, by_platform
from jaxboot._core.execution.loops import fori_loop
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.types import AnyArray, Count, OptionalArray, PyTree, namespace
from jaxboot.mcmc._ensemble import BLOCK, CYCLE, Run, Step, Told, advance, scan_block
from jaxboot.mcmc._moves import State
from jaxboot.mcmc.output.modes import as_columns
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.warmup.scatter import send_scouts
from jaxboot.mcmc.warmup.search import Search, regroup

WINDOW = BLOCK  # steps between two fits
_EPOCH = 4  # windows between two regroupings
_JUMPS_A_CYCLE = 4  # until their success is known
_MAX_JUMPS_A_CYCLE = 13


def superchain_size(num_chains: int) -> int:
    """Small groups keep the search's variety. Under 64 chains there is none to spare."""
    return 4 if num_chains >= 64 else 1


def steps_to_fit(size: int, num_chains: int) -> float:
    """Steps that give some ten independent draws a dimension; a walk needs ``3 * size`` for one."""
    return 30 * size**2 / num_chains


def default_steps(density: Density, num_chains: int) -> int:
    """A density on the host is taken to be costly, and gets a rougher fit."""
    size, hops = density.layout.size, int(density.space.discrete.sum())
    wanted = max(1000, 100 * size + 200 * hops, 40 * steps_to_fit(size + 2, num_chains))
    if density.on_host:
        wanted = max(500, 100 * size + 100 * hops, 10 * steps_to_fit(size + 2, num_chains))
    return WINDOW * math.ceil(min(wanted, max(20_000, 200_000 / num_chains)) / WINDOW)


def default_acceptance(size: int) -> float:
    """Close to the best rates for a Gaussian: 0.44 in one dimension, and 0.234 in many."""
    return 0.234 + 0.206 / size


class Schedule(NamedTuple):
    """The window at which each stage ends."""

    first_climb: Count
    alone: Count
    search: Count
    total: Count

    @classmethod
    def of(cls, steps: int) -> "Schedule":
        total = ceil_div(steps, WINDOW)
        epochs = int(0.6 * total / _EPOCH + 0.25)
        first_climb, alone = (_EPOCH * ceil_div(epochs * part, 15) for part in (4, 7))
        return cls(first_climb, alone, _EPOCH * epochs, total)

    @property
    def epochs(self) -> int:
        return ceil_div(self.total, _EPOCH)

    @property
    def settling_steps(self) -> np.float32:
        return np.float32(WINDOW * (self.total - self.search))


class Warmup(NamedTuple):
    run: Run
    search: Search
    origin: AnyArray  # of the scatter, or None if the user placed the chains
    acceptance: AnyArray  # the rate to aim at, were there no noise
    ceiling: AnyArray  # the rate at which a noisy density accepts the shortest steps
    jump_rate: AnyArray

    @classmethod
    def of(cls, run: Run, origin: OptionalArray, acceptance: AnyArray) -> "Warmup":
        values, dtype = run.state.log_density, run.state.position.dtype
        rates = (namespace(rate).asarray(rate, dtype) for rate in (acceptance, 1, 0))
        return cls(run, Search.new(len(values), values.dtype), origin, *rates)


@kernel("schedule")
def warm_up_in_a_trace(density: Density, warmup: Warmup, schedule: Schedule) -> Run:
    def window(number: Array, warmup: Warmup) -> Warmup:
        return _window(density, warmup, number, schedule)

    def epoch(number: Array, warmup: Warmup) -> Warmup:
        warmup = fori_loop(0, _EPOCH, lambda i, w: window(_EPOCH * number + i, w), warmup)
        end, warmup = _EPOCH * (number + 1), _listen(density, warmup)
        warmup = when(end == schedule.first_climb, partial(_scout, density), warmup)
        later = (schedule.search - end) // _EPOCH
        return when(end >= schedule.alone, lambda w: _regroup(density, w, later), warmup)

    def when(due: Array, change: Callable[[Warmup], Warmup], warmup: Warmup) -> Warmup:
        return fori_loop(0, due.astype(np.int32), lambda _, warmup: change(warmup), warmup)

    def on(hardware: Hardware) -> Run:
        searched = fori_loop(0, schedule.search // _EPOCH, epoch, jax.tree.map(jnp.asarray, warmup))
        linked = _settle(density, searched, linked=warmup.run.moves.mixture.room > 1)
        return fori_loop(schedule.search, schedule.total, window, linked).run

    return by_platform(on)


@np.errstate(all="ignore")
def warm_up(
    density: Density, schedule: Schedule, mode: Mode, warmup: Warmup, first: int, last: int
) -> Warmup:
    """Epochs ``first`` to ``last`` of an eager call."""
    in_numpy = mode.hardware is CPU or density.on_host
    stages: tuple[Callable[..., Warmup], ...] = _window, _listen, _scout, _regroup
    window, listen, scout, regroup = (f if in_numpy else _compiled(f) for f in stages)
    for number in range(_EPOCH * first, min(_EPOCH * last, schedule.total), _EPOCH):
        end = min(number + _EPOCH, schedule.total)
        if number == schedule.search:
            warmup = mode.fetch(warmup)
            warmup = _settle(density, warmup, linked=bool(warmup.run.moves.mixture.count > 1))
        # A fit that is not made, or only averaged, can wait for the end of the epoch.
        waits = not (schedule.alone <= number < schedule.search or warmup.run.moves.linked)
        if waits and mode.hardware is CPU:
            warmup = window(density, warmup, number, schedule, end - number)
        else:
            for each in range(number, end):
                warmup = window(density, warmup, each, schedule)
        if end <= schedule.search:
            warmup = listen(density, warmup) if density.noisy else warmup
            if end == schedule.first_climb:
                warmup = scout(density, warmup)
            if end >= schedule.alone:
                warmup = regroup(density, warmup, (schedule.search - end) // _EPOCH)
    return warmup


@cache
def _compiled(function: Callable[..., Warmup]) -> Callable[..., Warmup]:
    @kernel()
    def stage(inputs: tuple[PyTree, ...]) -> Warmup:
        return by_platform(lambda _: function(*inputs))

    return lambda *inputs: stage(inputs)


def _window(
    density: Density, warmup: Warmup, number: Count, schedule: Schedule, length: int = 1
) -> Warmup:
    """``length`` windows from ``number`` on, and then a fit."""
    run, xp, dtype = warmup.run, namespace(warmup.run.moves.scale), warmup.jump_rate.dtype
    settled = xp.asarray(number - schedule.search, dtype)  # negative during the search
    shares_a_fit = number >= schedule.alone
    # Until the modes are linked, a jump into another would blur the fits of both.
    may_jump = (settled >= 0) | (shares_a_fit & (run.moves.mixture.count == 1))
    run = run.with_moves(jumps_a_cycle=xp.asarray(_JUMPS_A_CYCLE * may_jump, np.int32))
    if (discrete := density.space.discrete).any() and not discrete.all():
        # A discrete value may prove good only once the real numbers have had time to suit it.
        run = run.with_moves(pinned=xp.asarray(discrete & (number < schedule.alone)))
    run, seen = _walk(density, run, settled, warmup.acceptance * warmup.ceiling, length)
    positions, jumps, rates = seen
    snapshots = as_columns(positions[WINDOW // 2 - 1 :: WINDOW // 2])
    if xp is jnp or shares_a_fit:
        run = _refit(run, snapshots, warmup.search.housed & shares_a_fit, settled)

    rate = xp.where(jumps, rates, 0).sum() / xp.maximum(jumps.sum(), 1).astype(dtype)
    rate = warmup.jump_rate + (rate - warmup.jump_rate) * _newest_share(settled, length)
    # Steps go by what they yield: a jump its success rate, and a walk 1 / (1.5 size).
    share = xp.round(CYCLE * rate / (rate + 1 / (1.5 * len(snapshots)))).astype(np.int32)
    least = _JUMPS_A_CYCLE * (run.moves.mixture.count > 1).astype(np.int32)
    run = run.with_moves(jumps_a_cycle=xp.clip(share, least, _MAX_JUMPS_A_CYCLE), pinned=None)
    return warmup._replace(run=run, jump_rate=rate)


def _newest_share(settled: AnyArray, length: int) -> AnyArray:
    """Of an average over the settling stage, in which later windows count for more."""
    return (2 * length / (settled.clip(0) + length + 1)).clip(max=1)


def _walk(
    density: Density, run: Run, settled: AnyArray, acceptance: AnyArray, length: int
) -> tuple[Run, PyTree]:
    """Also, for each step: the positions, whether it was a jump, and the share accepted."""
    xp, parts = namespace(run.moves.scale), []
    by_step = density.on_host and xp is np
    for _ in range(length * WINDOW if by_step else length):
        told = Told.of(density, run) if by_step else density
        step, state, scale, seen = _tune(told, run, settled, acceptance)
        run = run._replace(step=step, state=state).with_moves(scale=scale)
        parts.append(seen)
    step, state, scale = jax.tree.map(xp.asarray, (step, state, scale))
    seen = [xp.concatenate(arrays) for arrays in zip(*parts, strict=True)]
    return run._replace(step=step, state=state).with_moves(scale=scale), seen


@kernel()
def _tune(density: Density | Told, run: Run, settled: AnyArray, acceptance: AnyArray) -> PyTree:
    """A block of steps, each of which nudges the step sizes towards the ``acceptance`` rate."""
    dtype, count = run.state.position.dtype, len(run.state.log_density)
    gain = jnp.minimum(0.5, (count**0.5 + 1) / (10 * jnp.maximum(settled, 0) + 10))

    def one_step(
        carry: tuple[State, AnyArray], step: Step
    ) -> tuple[tuple[State, AnyArray], PyTree]:
        state, scale = carry
        state, info = advance(density, run._replace(state=state).with_moves(scale=scale), step)
        accepted = info.accepted.astype(dtype)
        own, shared = 0.6 * (accepted - acceptance), gain * (accepted.mean() - acceptance)
        for move, due in zip(run.moves.all, step.due, strict=True):
            if move._adapts and not move.is_jump:
                scale *= jnp.exp(jnp.where(due, jnp.where(settled < 0, own, shared), 0))
        return (state, scale), (state.position, step.is_jump, accepted.mean())

    carry, seen = scan_block(density, run, one_step, (run.state, run.moves.scale))
    return run.step + len(seen[0]), *carry, seen


def _refit(run: Run, positions: AnyArray, counted: AnyArray, settled: AnyArray) -> Run:
    """To two snapshots a window. Once the modes are linked, this is a step of the EM algorithm."""
    moves, xp, size = run.moves, namespace(positions), len(positions)
    old = moves.mixture
    index = xp.arange(moves.mixture.room)
    copies = positions.shape[1] // len(counted)
    if moves.linked:
        shares = xp.exp(old.log_shares(positions)) * xp.tile(counted, copies)[None]
    else:
        members = (moves.labels[None] == index[:, None]) & counted[None]
        shares = xp.tile(members.astype(positions.dtype), copies)
    chains, length = shares.sum(1) / copies, copies // 2
    first_rates = (chains * (WINDOW / steps_to_fit(size, 1))).clip(max=0.7)
    rates = first_rates / (1 + first_rates * (settled.clip(0) + (length - 1) / 2) / 2)
    new = old.refitted(positions, shares, (1 - (1 - rates) ** length).clip(max=0.7))
    if moves.linked:
        # A light mode gets more than its share of jumps, so that its weight is known as well.
        even = (index < old.count).astype(chains.dtype)
        weight = 0.85 * chains / chains.sum() + 0.15 * even / even.sum()
        new = new._replace(
            weight=old.weight + (weight - old.weight) * _newest_share(settled, length)
        )
    # During the search, a wider fit must not undo the step sizes that the chains have found.
    growth = (new.components.log_volume - old.components.log_volume)[moves.labels] / size
    scale = moves.scale * xp.exp(-growth * ((settled < 0) & moves.tunes))
    return run.with_moves(mixture=new, scale=scale)


def _listen(density: Density, warmup: Warmup) -> Warmup:
    """Measure a density's noise, by proposals that are too close to differ for any other reason.

    Noise rejects even the shortest steps, so a fixed acceptance rate would shrink them to nothing.
    """
    if not density.noisy:
        return warmup
    xp, moves, (positions, values) = namespace(warmup), warmup.run.moves, warmup.run.state
    widths = xp.diagonal(moves.mixture.components.factor, axis1=1, axis2=2)[moves.labels].T
    errors = density.evaluate(positions + 1e-4 * moves.scale[None] * widths) - values
    errors = xp.where(xp.isfinite(errors), errors, 0)
    ceiling = (warmup.ceiling + xp.exp(errors.clip(max=0)).mean()) / 2
    search = warmup.search._replace(noise=xp.sqrt((errors * errors).mean() / 2))
    return warmup._replace(search=search, ceiling=ceiling.astype(warmup.ceiling.dtype))


def _scout(density: Density, warmup: Warmup) -> Warmup:
    if warmup.origin is None or not warmup.run.moves.tunes or warmup.origin.shape[1] < 16:
        return warmup
    return warmup._replace(run=send_scouts(density, warmup.run, warmup.origin, warmup.search.noise))


def _regroup(density: Density, warmup: Warmup, later: Count) -> Warmup:
    run, search = regroup(density, warmup.run, warmup.search, later)
    xp, in_search = namespace(run), -namespace(run).ones_like(warmup.ceiling)
    # Two parts of a cluster that has split must not go on with one fit.
    counted = search.housed & (run.moves.mixture.count > 1)
    if xp is jnp or counted.any():
        run = _refit(run, xp.tile(run.state.position, 2), counted, in_search)
    return warmup._replace(run=run, search=search)


def _settle(density: Density, warmup: Warmup, linked: bool) -> Warmup:
    """Form the superchains. The chains lie in order of mode, so each keeps its share of them."""
    run, xp, housed = warmup.run, namespace(warmup), warmup.search.housed
    # Between discrete values the density may dip anywhere, and hops cross such valleys.
    housed = housed | density.space.discrete.any()
    chain, group = np.arange(len(housed)), superchain_size(len(housed))
    leaders = np.minimum(chain - chain % group + group // 2, len(chain) - 1)
    scale = xp.full_like(run.moves.scale, xp.exp(xp.log(run.moves.scale).mean()))
    run = run._replace(state=run.state.of_chains(leaders), crowded=run.crowded | ~housed.all())
    run = run.with_moves(scale=scale, labels=run.moves.labels[leaders], linked=linked)
    return warmup._replace(run=run, search=warmup.search._replace(housed=housed[leaders]))
