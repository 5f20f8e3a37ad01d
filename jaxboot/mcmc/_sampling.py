"""The steps after warm-up, whose draws are kept."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import CPU, Hardware, by_platform
from jaxboot._core.execution.loops import fori_loop
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.runner import Runner
from jaxboot._core.execution.tiles import ceil_div, spread, write_slice
from jaxboot._core.types import Count, PyTree
from jaxboot.mcmc._ensemble import BLOCK, Run, Step, Told, advance, scan_block, steps_a_block
from jaxboot.mcmc._moves import Info, State
from jaxboot.mcmc.target.density import Density, chains_from

_MAX_PARTS = 50
_MIN_DRAWS_A_PART = 2**15
_MIN_CHAINS_A_LANE = 128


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


class Drawn(NamedTuple):
    """A run, and what it has drawn since warm-up."""

    run: Run
    tally: Tally
    draws: State  # with axes (draw, size, chain) and (draw, chain)

    @classmethod
    def none(cls, run: Run) -> "Drawn":
        draws = jax.tree.map(lambda x: np.zeros((0, *x.shape), x.dtype), run.state)
        return cls(run, Tally.empty(len(run.state.log_density)), draws)


@kernel("blocks")
def _sample(
    density: Density | Told,
    run: Run,
    tally: Tally,
    draws: State,
    start: Count,
    stop: Count,
    thin: Count,
    offset: Count,
    blocks: int | None = None,
) -> tuple[Run, Tally, State]:
    """Step on until step ``stop``. The rows of ``draws`` are every ``thin``-th step from ``start``.

    The chains are numbered from ``offset``. A call may end between two kept draws. A trace gives
    the number of ``blocks`` of steps.
    """

    def span(inputs: PyTree, first: Count, length: int) -> PyTree:
        density, run, tally, draws, start, stop, thin, offset = inputs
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
                new, info = advance(density, own._replace(state=state), step, offset + first)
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
            (state, tally, draws), states = scan_block(
                density, now, one_step, carry, offset + first
            )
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

    inputs = density, run, tally, draws, start, stop, thin, offset
    state, tally, draws = spread(span, inputs, len(tally.stall), density.mesh, axis=-1)
    return run._replace(step=jnp.asarray(stop), state=state), tally, draws


def sample_in_a_trace(density: Density, run: Run, count: int, thin: int) -> Drawn:
    tally, steps = Tally.empty(len(run.state.log_density)), count * thin
    room = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), run.state)
    bounds = run.step, run.step + np.uint32(steps), np.uint32(thin), np.uint32(0)
    return Drawn(*_sample(density, run, tally, room, *bounds, ceil_div(steps, BLOCK)))


class _Lane(NamedTuple):
    """Some of the chains, for one core."""

    run: Run
    tally: Tally
    draws: State  # room for some of them; each call copies it, so it is kept small
    offset: np.uint32


class Sampler:
    """Samples for an eager call. Tuned chains are independent, so each core takes some."""

    def __init__(self, density: Density, earlier: Drawn, mode: Mode, count: int) -> None:
        """Make ready to add ``count`` draws to the earlier ones."""
        self.density, self.earlier, self.mode, self.count = density, earlier, mode, count
        self.run = run = earlier.run
        self.runner, chains = Runner(mode, "sampling"), len(run.state.log_density)
        most = 1 if density.on_host else min(self.runner.num_lanes, chains // _MIN_CHAINS_A_LANE)
        width = chains // next(n for n in range(max(most, 1), 0, -1) if chains % n == 0)
        parts = min(_MAX_PARTS, ceil_div(count * chains, _MIN_DRAWS_A_PART))
        length = min(BLOCK * ceil_div(count, BLOCK * parts), count)
        room = jax.tree.map(lambda x: np.zeros((length, *x.shape[:-1], width), x.dtype), run.state)
        self.room = room if mode.hardware is CPU else jax.device_put(room)

        def lane(offset: int) -> _Lane:
            own = slice(offset, offset + width)
            part = run._replace(state=run.state.of_chains(own))
            part = part.with_moves(scale=run.moves.scale[own], labels=run.moves.labels[own])
            return _Lane(
                part,
                jax.tree.map(lambda counts: counts[own], earlier.tally),
                self.room,
                np.uint32(offset),
            )

        self.lanes = list(map(lane, range(0, chains, width)))

    def compilation(self) -> Callable[[], Callable[..., PyTree]]:
        """A job that gives the kernel. Another thread may do it, which the next one then finds."""
        if self.density.on_host or self.density.mesh is not None:
            return lambda: _sample
        run, tally, room, zero = self.lanes[0]
        lowered = _sample.lower(self.density, run, tally, room, zero, zero, zero, zero)
        return partial(self.runner.share, lowered)

    def __call__(self, thin: int) -> Drawn:
        sample, origin, steps = self.compilation()(), int(self.run.step), self.count * thin
        blocks, blocks_a_part = (ceil_div(n, BLOCK) for n in (steps, len(self.room[1]) * thin))

        def go_on(lane: _Lane, first: int, last: int) -> _Lane:
            start = origin + BLOCK * (first - first % blocks_a_part)
            stop = origin + min(BLOCK * last, steps)
            lane = lane if first % blocks_a_part else lane._replace(draws=self.room)
            for end in range(origin + BLOCK * first, stop) if self.density.on_host else [stop - 1]:
                density = Told.of(self.density, lane.run) if self.density.on_host else self.density
                bounds = map(np.uint32, (start, end + 1, thin))
                lane = _Lane._make([*sample(density, *lane[:3], *bounds, lane.offset), lane.offset])
            return lane

        stops = [*range(blocks_a_part, blocks, blocks_a_part), blocks]
        parts = list(self.runner.run(go_on, self.lanes, stops))
        on_host = self.mode.hardware is CPU or self.density.on_host

        def joined(axis: int, trees: list[PyTree]) -> PyTree:
            join = np.concatenate if on_host else jnp.concatenate
            return jax.tree.map(lambda *arrays: join(arrays, axis), *trees)

        state, tally = joined(-1, [(lane.run.state, lane.tally) for lane in parts[-1]])
        draws = joined(0, [joined(-1, [lane.draws for lane in lanes]) for lanes in parts])
        run = self.run._replace(step=np.uint32(origin + steps), state=state)
        draws = jax.tree.map(lambda array: array[: self.count], draws)
        if len(self.earlier.draws.log_density):
            draws = joined(0, [self.earlier.draws, draws])
        return Drawn(run, self.mode.fetch(tally), draws)
