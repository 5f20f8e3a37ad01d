"""Runs a replicator: under a trace in one piece, and eagerly in calls that share a compilation."""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxboot._core.execution.capacity import tight_capacity
from jaxboot._core.execution.hardware import Hardware, by_platform, formulated_for, poll_briefly
from jaxboot._core.execution.loops import fori_loop
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import on_one_device, run_on_device
from jaxboot._core.execution.programs import ONE_CORE, Kernel, kernel
from jaxboot._core.execution.runner import Runner
from jaxboot._core.execution.tiles import ceil_div, map_tiles, spread, write_slice
from jaxboot._core.types import FLOAT64, AnyArray, Count, Flag, OptionalArray
from jaxboot._resampling.draw.replicators import Replicator
from jaxboot.random import Noise

ROWS_INSPECTED = 256  # for signs that float32 is too coarse
_MIN_WORK_FOR_A_THREAD = 2**21
_VALUES_A_CALL = 2**16
_VALUES_IN_ALL_THREADS = 2**28


def replicate(
    replicator: Replicator,
    stream: AnyArray,
    count: int,
    mode: Mode,
    scale: AnyArray,
    gives_up: Callable[[np.ndarray], Flag] | None = None,
) -> OptionalArray:
    """A row for each resample, times ``scale``, and in an eager call in float64.

    None if ``gives_up`` holds of the first few.
    """
    if not mode.eager:
        rows = jnp.moveaxis(replicate_traced(replicator, stream, count, mode.mesh), -1, 0)
        return rows * (scale if isinstance(scale, Array) else jnp.asarray(scale, rows.dtype))
    if replicator.on_host:
        return replicator.run_on_host(stream, count, mode)
    # Every later pass runs down one metric at a time, so the resamples stay last in memory.
    shape = replicator.row_shape(len(scale))
    on_host = count * math.prod(shape) <= mode.hardware.largest_copy
    whole, parts, failed = np.empty((*shape, count * on_host)), {}, []

    def keep(first: int, length: int, part: Array) -> None:
        if on_host:
            columns: AnyArray = replicator.finished(np.asarray(part)[..., :length])
            columns = columns[..., : len(scale), :]  # a stack's padding groups come last
            np.multiply(columns, scale[:, None], out=whole[..., first : first + length])
        else:
            with jax.enable_x64(True):
                part = on_one_device(part)
                columns = parts[first] = (
                    part if mode.mesh is None else jax.device_put(part, mode.device)
                )
        if (
            first == 0
            and gives_up
            and gives_up(np.asarray(columns[..., : min(length, ROWS_INSPECTED)]))
        ):
            failed.append(True)

    with mode.scope():
        if any(failed for _ in _calls(replicator, stream, count, mode, math.prod(shape), keep)):
            return None
    if on_host:
        return whole.transpose(-1, *range(len(shape)))
    with mode.scope():
        return run_on_device(_joined, [parts[first] for first in sorted(parts)], count, scale)


def _joined(parts: list[Array], count: int, scale: AnyArray) -> Array:
    return jnp.moveaxis(jnp.concatenate(parts, -1)[..., :count], -1, 0).astype(FLOAT64) * scale


def _calls(
    replicator: Replicator,
    stream: AnyArray,
    count: int,
    mode: Mode,
    width: int,
    keep: Callable[[int, int, Array], None],
) -> Iterator[object]:
    """Each is short enough for Ctrl-C to get through. This pauses after the first, and the last."""
    runner, hardware, cost = Runner(mode, "resampling"), mode.hardware, replicator.cost
    stops_early = hardware.stops_early and mode.mesh is None
    tile = replicator.tile_for(count, hardware) if stops_early else replicator.tile_size(hardware)
    longest = max(hardware.call // (cost * tile), 1) * tile
    if stops_early:
        width = max(width, replicator.width)
        room = max(_VALUES_A_CALL * min(width, 16) // (width * tile), 1) * tile
        by_memory = _VALUES_IN_ALL_THREADS // (tile * replicator.memory)
        lanes = max(min(runner.num_lanes, count * cost // _MIN_WORK_FOR_A_THREAD, by_memory), 1)
        # Each lane gets as many calls.
        calls = lanes * ceil_div(count, lanes * min(longest, room))
        size = tile * ceil_div(count, calls * tile)
        program: Kernel = _SOME_TILES[replicator.one_core]
        static: tuple[Hashable, ...] = tile, room, hardware
    else:
        # A loop of unknown length would wait for the host, so the count is one of a few.
        longest *= 1 if mode.mesh is None else mode.mesh.size
        lanes, size = 1, min(longest, tight_capacity(count, cost))
        program, static = _all_tiles, (size, mode.mesh, hardware)

    def span(first: int) -> np.ndarray:
        return np.array([first, min(size, count - first)], np.int32)

    if count <= size and mode.mesh is None:  # a small job is spared a transfer and threads
        poll_briefly(part := program(replicator, stream, span(0), *static))
        keep(0, count, part)
        yield part
        return
    inputs = runner.place((replicator, stream))
    call = runner.share(program.lower(*inputs, span(0), *static))

    def advance(lane: int, first: int, last: int) -> int:
        stride = lanes * size
        for start in range(first * stride + lane * size, min(last * stride, count), stride):
            part = jax.block_until_ready(call(*inputs, span(start)))
            keep(start, min(size, count - start), part)
        return lane

    yield from runner.run(advance, [*range(lanes)], (1, ceil_div(count, lanes * size)))


def _tile(replicator: Replicator, stream: AnyArray, hardware: Hardware, resamples: Array) -> Array:
    """With the resamples along the last axis, where a CPU wants them."""
    with formulated_for(hardware):
        rows = replicator.replicates(Noise(stream, resamples, first=True), hardware)
    return jnp.moveaxis(rows, 0, -1)


def _some_tiles(
    replicator: Replicator,
    stream: AnyArray,
    span: Array,
    size: int,
    room: int,
    hardware: Hardware,
) -> Array:
    """``span[1]`` replicates from ``span[0]`` on, at the start of an array of length ``room``."""
    tile = jax.jit(partial(_tile, replicator, stream, hardware), inline=True)
    numbers, count = span[0].astype(jnp.uint32) + lax.iota(jnp.uint32, size), span[1]
    like = jax.eval_shape(tile, numbers)

    def write(number: Array, whole: Array) -> Array:
        start = (number * size).astype(jnp.uint32)
        return write_slice(whole, tile(numbers + start), start, -1)

    return fori_loop(
        0, ceil_div(count, size), write, jnp.zeros((*like.shape[:-1], room), like.dtype)
    )


def _tiles(
    replicator: Replicator,
    stream: AnyArray,
    span: AnyArray | tuple[int, int],
    count: int,
    mesh: Mesh | None,
    hardware: Hardware,
) -> Array:
    def some(inputs: tuple[Replicator, Array, Array], start: Count, length: int) -> Array:
        replicator, stream, first = inputs
        tile = partial(_tile, replicator, stream, hardware)
        return map_tiles(tile, length, replicator.tile_size(hardware), first + start, axis=-1)

    return spread(some, (replicator, stream, jnp.uint32(span[0])), count, mesh, axis=-1)


_SOME_TILES = {
    one_core: Kernel(_some_tiles, ("size", "room", "hardware"), ONE_CORE if one_core else None)
    for one_core in (False, True)
}
_all_tiles = Kernel(_tiles, ("count", "mesh", "hardware"))


@kernel("count", "mesh")
def replicate_traced(
    replicator: Replicator, stream: AnyArray, count: int, mesh: Mesh | None
) -> Array:
    """With the resamples along the last axis."""
    return by_platform(partial(_tiles, replicator, stream, (0, count), count, mesh))
