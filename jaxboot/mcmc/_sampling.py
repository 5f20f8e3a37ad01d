"""The steps after warm-up, whose draws are kept.

Nothing is tuned any more, so the chains are independent. They take their steps in *blocks* of ten.
A traced call takes all of them in one *kernel*, or compiled function. An eager call splits the
chains into *lanes*, one for each core, and the draws into *parts*, each of which fills a small
buffer. Random numbers are a hash of the step and the chain, so they do not depend on those splits.

A ``Run`` holds the chains' state, their tuned moves and the number of the next step. Positions have
axes (coordinate, chain). A *jump* is a proposal from the fitted mixture, and a *walk* is any other.
A density that runs in Python is *on the host*. It is evaluated before each step, and the kernel is
given those values as ``KnownDensities``.
"""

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
from jaxboot._core.execution.tiles import ceil_div, share_among_devices, write_slice
from jaxboot._core.types import Count, PyTree
from jaxboot.mcmc._ensemble import (
    BLOCK,
    KnownDensities,
    Run,
    Step,
    advance,
    scan_block,
    steps_a_block,
)
from jaxboot.mcmc._moves import Info, State
from jaxboot.mcmc.target.density import Density, chains_from

# Each part and each lane costs calls of the kernel, so they are not made too many or too small.
_MAX_PARTS = 50
_MIN_DRAWS_A_PART = 2**15
_MIN_CHAINS_A_LANE = 128


class Tally(NamedTuple):
    """Counts for each chain, over every step whether kept or not.

    The acceptance rates that the user sees come from these, and so does the check for stuck chains.
    """

    walks_accepted: Array
    jumps_accepted: Array
    invalid: Array  # proposals whose log density was NaN or +inf
    stall: Array  # steps since the chain last moved
    longest_stall: Array
    jumps: Array  # that were proposed

    @classmethod
    def empty(cls, count: int) -> "Tally":
        """Return counts of 0 for ``count`` chains, from which sampling starts."""
        zeros: Any = np.zeros(count, np.int32)
        return cls(*[zeros] * len(cls._fields))

    def add(self, info: Info, jump: Array, moved: Array) -> "Tally":
        """Count one more step, given whether it was a ``jump`` and which chains ``moved``."""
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
        """Return the run with no draws yet, and all its counts at 0.

        Sampling adds to earlier draws, so it starts from this after a warm-up, or when a run is
        resumed.
        """
        draws = jax.tree.map(lambda x: np.zeros((0, *x.shape), x.dtype), run.state)
        return cls(run, Tally.empty(len(run.state.log_density)), draws)


@kernel("blocks")
def _sample(
    density: Density | KnownDensities,
    run: Run,
    tally: Tally,
    draws: State,
    start: Count,
    stop: Count,
    thin: Count,
    offset: Count,
    blocks: int | None = None,
) -> tuple[Run, Tally, State]:
    """Step on until step ``stop``, and return the run, its tally and the filled-in ``draws``.

    Row i of ``draws`` gets the last of the i-th ``thin`` steps from step ``start``. A call may end
    between two kept draws. The chains are numbered from ``offset``. A trace gives the number of
    ``blocks`` of steps, so that the loop has a static length.
    """

    def on_one_device(inputs: PyTree, first: Count, num_chains: int) -> PyTree:
        """Return the state, tally and draws of so many chains, from chain ``first`` on."""
        density, run, tally, draws, start, stop, thin, offset = inputs
        state, tally, draws, scale = jax.tree.map(
            lambda array: chains_from(array, first, num_chains),
            (run.state, tally, draws, run.moves.scale),
        )
        # Tuned chains need nothing from each other, so a device runs its own from end to end.
        density = density._replace(mesh=None)
        own = run.with_moves(scale=scale, labels=jnp.zeros(num_chains, jnp.int32))
        block_length = steps_a_block(density)

        def row_of(number: Array) -> Array:
            """Return the row of ``draws`` to which the step of this number belongs."""
            return (jnp.minimum(number, stop - 1) - start) // thin

        def block(hardware: Hardware, index: Array, carry: PyTree) -> PyTree:
            """Take the ``index``-th block of steps, and write their draws."""

            def one_step(carry: PyTree, step: Step) -> tuple[PyTree, State | None]:
                """Step every chain and count the outcome. A CPU writes the draw at once."""
                state, tally, draws = carry
                # This is one Metropolis-Hastings step.
                new, info = advance(density, own._replace(state=state), step, offset + first)
                moved = (new.position != state.position).any(0)
                after = new, tally.add(info, step.is_jump, moved)
                # The last block may run past ``stop``, and those steps change nothing.
                keep = partial(jnp.where, step.number < stop)
                state, tally = jax.tree.map(keep, after, (state, tally))
                if hardware.waits_at_branches:  # a GPU, which writes its draws after the block
                    return (state, tally, draws), state
                # Each step overwrites its draw's row, so the last of the thin stays.
                write = partial(write_slice, start=row_of(step.number), axis=0)
                draws = jax.tree.map(lambda rows, row: write(rows, row[None]), draws, state)
                return (state, tally, draws), None

            now = own._replace(step=run.step + block_length * jnp.uint32(index), state=carry[0])
            # This scans ``one_step`` over the block, and prepares each step's random numbers.
            carry, states = scan_block(density, now, one_step, carry, offset + first)
            state, tally, draws = carry
            if states is not None:
                rows = row_of(now.step + lax.iota(jnp.uint32, block_length))
                draws = _with_block_written(draws, states, rows.astype(jnp.int32))
            return state, tally, draws

        num_blocks = blocks or ((stop - run.step + block_length - 1) // block_length).astype(
            jnp.int32
        )
        return by_platform(
            lambda on: fori_loop(0, num_blocks, partial(block, on), (state, tally, draws))
        )

    inputs = density, run, tally, draws, start, stop, thin, offset
    # With a mesh, each device takes an equal share of the chains. Otherwise one takes them all.
    state, tally, draws = share_among_devices(
        on_one_device, inputs, len(tally.stall), density.mesh, axis=-1
    )
    return run._replace(step=jnp.asarray(stop), state=state), tally, draws


def _with_block_written(draws: State, states: State, rows: Array) -> State:
    """Write the state after each step of a block into its row of ``draws``, in one launch.

    Of the steps that share a row only the last counts. The others are sent out of bounds. A GPU
    does this after a block, since a write at each step would be a launch of its own. ``states`` has
    a leading axis of steps, and ``rows`` gives each step's row.
    """
    is_superseded = jnp.diff(rows, append=-1) == 0
    targets = jnp.where(is_superseded, len(draws.log_density), rows)
    return jax.tree.map(lambda old, new: old.at[targets].set(new, mode="drop"), draws, states)


def sample_in_a_trace(density: Density, run: Run, count: int, thin: int) -> Drawn:
    """Take ``count`` draws of each chain, ``thin`` steps apart, in one call of the kernel.

    Under ``jit`` there is no return to Python between parts, so this stands in for a ``Sampler``.
    """
    steps = count * thin
    tally = Tally.empty(len(run.state.log_density))
    room = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), run.state)
    stop = run.step + np.uint32(steps)
    offset = np.uint32(0)
    blocks = ceil_div(steps, BLOCK)
    return Drawn(
        *_sample(density, run, tally, room, run.step, stop, np.uint32(thin), offset, blocks)
    )


class _Lane(NamedTuple):
    """Some of the chains, for one core."""

    run: Run
    tally: Tally
    draws: State  # the buffer for one part; each call copies it, so it is kept small
    offset: np.uint32  # the number of its first chain


class Sampler:
    """Samples for an eager call. Tuned chains are independent, so each core takes some."""

    def __init__(self, density: Density, earlier: Drawn, mode: Mode, count: int) -> None:
        """Make ready to add ``count`` draws of each chain to the earlier ones."""
        self.density = density
        self.earlier = earlier
        self.mode = mode
        self.count = count
        self.run = earlier.run
        # The runner takes the lanes through their blocks in threads, and shows the progress.
        self.runner = Runner(mode, "sampling")

        # The lanes are of equal width, so that one compiled kernel serves them all.
        num_chains = len(self.run.state.log_density)
        num_lanes = 1
        if not density.on_host:
            num_lanes = max(min(self.runner.num_lanes, num_chains // _MIN_CHAINS_A_LANE), 1)
        while num_chains % num_lanes:
            num_lanes -= 1
        width = num_chains // num_lanes

        num_parts = min(_MAX_PARTS, ceil_div(count * num_chains, _MIN_DRAWS_A_PART))
        # A part is a whole number of blocks, so that no block straddles two buffers.
        draws_a_part = min(BLOCK * ceil_div(count, BLOCK * num_parts), count)
        buffer = jax.tree.map(
            lambda x: np.zeros((draws_a_part, *x.shape[:-1], width), x.dtype), self.run.state
        )
        self.empty_buffer = buffer if mode.hardware is CPU else jax.device_put(buffer)
        self.lanes = [self._lane(offset, width) for offset in range(0, num_chains, width)]

    def _lane(self, offset: int, width: int) -> _Lane:
        """Return the lane of ``width`` chains that begins with chain ``offset``.

        It holds their share of all that has an entry for each chain, so that a core can run it
        alone. Among the moves, that is the step size ``scale`` and the mixture's component
        ``labels``.
        """
        own = slice(offset, offset + width)
        moves = self.run.moves
        run = self.run._replace(state=self.run.state.of_chains(own))
        run = run.with_moves(scale=moves.scale[own], labels=moves.labels[own])
        tally = jax.tree.map(lambda counts: counts[own], self.earlier.tally)
        return _Lane(run, tally, self.empty_buffer, np.uint32(offset))

    def compilation(self) -> Callable[[], Callable[..., PyTree]]:
        """Trace the kernel, and return a job that compiles it and returns it.

        Another thread may do the job ahead of time. A later one then finds the program cached.
        """
        if self.density.on_host or self.density.mesh is not None:
            return lambda: _sample
        run, tally, buffer, zero = self.lanes[0]
        # The zeros give only the types of ``start``, ``stop``, ``thin`` and ``offset``.
        lowered = _sample.lower(self.density, run, tally, buffer, zero, zero, zero, zero)
        # ``share`` compiles it in a form that the lanes' threads may call side by side.
        return partial(self.runner.share, lowered)

    def __call__(self, thin: int) -> Drawn:
        """Keep every ``thin``-th step, and return the earlier draws followed by the new ones."""
        compile_kernel = self.compilation()
        sample = compile_kernel()
        origin = int(self.run.step)
        steps = self.count * thin
        num_blocks = ceil_div(steps, BLOCK)
        blocks_a_part = ceil_div(len(self.empty_buffer.log_density) * thin, BLOCK)

        def step_until(
            density: Density | KnownDensities, lane: _Lane, start: int, stop: int
        ) -> _Lane:
            """Take a lane up to step ``stop``, in a part whose first step is ``start``."""
            limits = np.uint32(start), np.uint32(stop), np.uint32(thin)
            run, tally, draws = sample(
                density, lane.run, lane.tally, lane.draws, *limits, lane.offset
            )
            return _Lane(run, tally, draws, lane.offset)

        def take_blocks(lane: _Lane, first: int, last: int) -> _Lane:
            """Take the blocks from ``first`` up to ``last``, which all lie in one part."""
            blocks_into_part = first % blocks_a_part
            if blocks_into_part == 0:
                lane = lane._replace(draws=self.empty_buffer)
            start_of_part = origin + BLOCK * (first - blocks_into_part)
            stop = origin + min(BLOCK * last, steps)
            if not self.density.on_host:
                return step_until(self.density, lane, start_of_part, stop)
            for step in range(origin + BLOCK * first, stop):
                lane = step_until(
                    KnownDensities.of(self.density, lane.run), lane, start_of_part, step + 1
                )
            return lane

        ends_of_parts = [*range(blocks_a_part, num_blocks, blocks_a_part), num_blocks]
        # The runner advances every lane, and yields them all at the end of each part.
        parts = list(self.runner.run(take_blocks, self.lanes, ends_of_parts))
        return self._gathered(parts, origin + steps)

    def _gathered(self, parts: list[list[_Lane]], next_step: int) -> Drawn:
        """Join the lanes, as they stood at the end of each part, onto the earlier draws.

        ``parts[i][j]`` is lane j after part i. This undoes both splits, for the caller's one
        result. ``mode.fetch`` turns the counts into NumPy arrays.
        """
        on_host = self.mode.hardware is CPU or self.density.on_host
        concatenate = np.concatenate if on_host else jnp.concatenate

        def joined(trees: list[PyTree], axis: int) -> PyTree:
            return jax.tree.map(lambda *arrays: concatenate(arrays, axis), *trees)

        state, tally = joined([(lane.run.state, lane.tally) for lane in parts[-1]], axis=-1)
        draws = joined([joined([lane.draws for lane in lanes], axis=-1) for lanes in parts], axis=0)
        # The last part may not have filled its buffer.
        draws = jax.tree.map(lambda array: array[: self.count], draws)
        if len(self.earlier.draws.log_density):
            draws = joined([self.earlier.draws, draws], axis=0)
        run = self.run._replace(step=np.uint32(next_step), state=state)
        return Drawn(run, self.mode.fetch(tally), draws)
