"""Runs a replicator over all the resamples.

A ``Replicator`` computes the statistic for one *tile*: a batch of resamples that is small enough
for the cache. A resample depends only on the key's ``stream`` and on its own number, so the work
may be cut up in any way. Under a trace all the tiles are one loop. An *eager* run, outside ``jit``,
is cut into *calls* of one compiled program, each of many tiles, so that Ctrl-C and progress reports
get through. On a CPU several threads, the *lanes*, make those calls side by side. A call's *span*
is the number of its first resample, and how many it is to make.

A *replicate* is one resample's statistic, as a flat row of *entries*, computed on standardised
data, and ``scale`` restores the data's units. The call's ``Mode`` gives the float type, and the
hardware or mesh. Each program is a ``Kernel``: a jitted function with the named arguments static.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple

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
from jaxboot._core.execution.tiles import ceil_div, map_tiles, share_among_devices, write_slice
from jaxboot._core.types import FLOAT64, AnyArray, Count, Flag, OptionalArray
from jaxboot._resampling.draw.replicators import Replicator
from jaxboot.random import Noise

ROWS_INSPECTED = 256  # the first replicates, in which to look for signs that float32 is too coarse
# A thread is started only for this much work, in the units of ``Replicator.cost``.
_MIN_WORK_FOR_A_THREAD = 2**21
# On a CPU a call has room for this many replicates, or for fewer if each has over this many values.
_REPLICATES_A_CALL = 2**16
_WIDE_REPLICATE = 16
# Threads are limited so that the statistic's temporaries in all of them stay within this.
_VALUES_IN_ALL_THREADS = 2**28


def replicate(
    replicator: Replicator,
    stream: AnyArray,
    count: int,
    mode: Mode,
    scale: AnyArray,
    gives_up: Callable[[np.ndarray], Flag] | None = None,
) -> OptionalArray:
    """Return ``count`` replicates, one a row, with their entries multiplied by ``scale``.

    An eager call gives float64. It also shows the first few replicates to ``gives_up``, with the
    resamples along the last axis, and returns None at once if that is true. That is how a run in
    float32 ends early, when it proves too coarse. The bootstrap, the jackknife and the bootstrap of
    streamed data all run their replicators through this.
    """
    if not mode.eager:
        rows = jnp.moveaxis(replicate_traced(replicator, stream, count, mode.mesh), -1, 0)
        return rows * (scale if isinstance(scale, Array) else jnp.asarray(scale, rows.dtype))
    if replicator.on_host:
        # This is a user's function, which sees the raw data, so there is no scale to restore.
        return replicator.run_on_host(stream, count, mode)
    return _replicate_eagerly(replicator, stream, count, mode, scale, gives_up)


def _replicate_eagerly(
    replicator: Replicator,
    stream: AnyArray,
    count: int,
    mode: Mode,
    scale: AnyArray,
    gives_up: Callable[[np.ndarray], Flag] | None,
) -> OptionalArray:
    """Do as ``replicate`` does, by collecting the outputs of many compiled calls.

    They are copied into one NumPy array, unless they are so large that they stay on the device.
    """
    shape = replicator.row_shape(len(scale))
    width = math.prod(shape)
    copies_to_host = count * width <= mode.hardware.largest_copy
    # Every later pass runs down one metric at a time, so the resamples stay last in memory.
    on_host = np.empty((*shape, count if copies_to_host else 0))
    on_device: dict[int, Array] = {}
    has_given_up = False

    def keep(first: int, length: int, part: Array) -> None:
        """Store a call's output, whose first ``length`` columns are resamples from ``first`` on."""
        nonlocal has_given_up
        if copies_to_host:
            # A replicator may leave its last step, from sums to the statistic, to the host.
            columns: AnyArray = replicator.finished(np.asarray(part)[..., :length])
            columns = columns[..., : len(scale), :]  # groups of by= that are padding come last
            np.multiply(columns, scale[:, None], out=on_host[..., first : first + length])
        else:
            with jax.enable_x64(True):
                part = on_one_device(part)
                if mode.mesh is not None:
                    part = jax.device_put(part, mode.device)
            columns = on_device[first] = part
        if first == 0 and gives_up is not None:
            inspected = np.asarray(columns[..., : min(length, ROWS_INSPECTED)])
            has_given_up = bool(gives_up(inspected))

    with mode.scope():
        for _ in _calls(replicator, stream, count, mode, width, keep):
            if has_given_up:
                return None
    if copies_to_host:
        return on_host.transpose(-1, *range(len(shape)))
    parts = [on_device[first] for first in sorted(on_device)]
    with mode.scope():
        return run_on_device(_joined, parts, count, scale)


def _joined(parts: list[Array], count: int, scale: AnyArray) -> Array:
    """Join the calls' outputs, whose resamples are last, into ``count`` scaled float64 rows.

    It runs on the device, for replicates that are too many to copy to the host. Only the last
    call's output can have surplus columns, which are cut off.
    """
    columns = jnp.concatenate(parts, -1)[..., :count]
    return jnp.moveaxis(columns, -1, 0).astype(FLOAT64) * scale


class _Schedule(NamedTuple):
    """How an eager run is cut into calls of ``program(replicator, stream, span, *static)``."""

    program: Kernel
    static: tuple[Hashable, ...]
    resamples_a_call: int
    num_lanes: int


def _longest_call(cost: int, tile: int, hardware: Hardware) -> int:
    """Return the most resamples, in whole tiles, to make between two returns to Python.

    ``cost`` is the work of one resample, and ``hardware.call`` the work that one call may take
    before Ctrl-C and the progress bar would lag.
    """
    return max(hardware.call // (cost * tile), 1) * tile


def _schedule_for_threads(
    replicator: Replicator, count: int, width: int, most_lanes: int, hardware: Hardware
) -> _Schedule:
    """Share ``count`` resamples, of ``width`` values each, among the threads of a CPU.

    The program loops over as many tiles as its span asks for, so that all counts share it.
    ``_calls`` makes the calls that the result describes.
    """
    cost = replicator.cost
    tile = replicator.tile_for(count, hardware)
    width = max(width, replicator.width)
    values_a_call = _REPLICATES_A_CALL * min(width, _WIDE_REPLICATE)
    # The length of a call's output, in whole tiles of resamples, which is compiled in.
    room = max(values_a_call // (width * tile), 1) * tile
    lanes_by_work = count * cost // _MIN_WORK_FOR_A_THREAD
    lanes_by_memory = _VALUES_IN_ALL_THREADS // (tile * replicator.memory)
    num_lanes = max(min(most_lanes, lanes_by_work, lanes_by_memory), 1)
    # All lanes get the same number of calls, of about equal length, so that they finish together.
    longest = min(_longest_call(cost, tile, hardware), room)
    num_calls = num_lanes * ceil_div(count, num_lanes * longest)
    resamples_a_call = tile * ceil_div(count, num_calls * tile)
    program = _SOME_TILES[replicator.one_core]
    return _Schedule(program, (tile, room, hardware), resamples_a_call, num_lanes)


def _schedule_of_fixed_calls(replicator: Replicator, count: int, mode: Mode) -> _Schedule:
    """Cut ``count`` resamples into calls of one fixed length, for a GPU or a mesh of devices.

    A loop of unknown length would wait for the host. So the length is compiled in, and is rounded
    up to one of a few. ``_calls`` makes the calls that the result describes.
    """
    hardware = mode.hardware
    cost = replicator.cost
    longest = _longest_call(cost, replicator.tile_size(hardware), hardware)
    if mode.mesh is not None:
        longest *= mode.mesh.size
    resamples_a_call = min(longest, tight_capacity(count, cost))
    static = (resamples_a_call, mode.mesh, hardware)
    return _Schedule(_all_tiles, static, resamples_a_call, num_lanes=1)


def _calls(
    replicator: Replicator,
    stream: AnyArray,
    count: int,
    mode: Mode,
    width: int,
    keep: Callable[[int, int, Array], None],
) -> Iterator[object]:
    """Make the compiled calls of an eager run, and hand each output to ``keep``.

    ``keep`` gets the call's first resample, its number of resamples, and its output. ``width`` is
    the number of values in a replicate. This generator yields after each lane's first call, so that
    the caller can give up early, and again after the last.
    """
    # The runner owns the threads and the progress bar.
    runner = Runner(mode, "resampling")
    hardware = mode.hardware
    # ``stops_early`` is true of a CPU, where a loop of unknown length is free.
    if hardware.stops_early and mode.mesh is None:
        schedule = _schedule_for_threads(replicator, count, width, runner.num_lanes, hardware)
    else:
        schedule = _schedule_of_fixed_calls(replicator, count, mode)
    program, static, resamples_a_call, num_lanes = schedule

    def span(first: int) -> np.ndarray:
        """Return the span of the call that starts at resample ``first``. The last may be short."""
        return np.array([first, min(resamples_a_call, count - first)], np.int32)

    if count <= resamples_a_call and mode.mesh is None:
        # A small job is spared a transfer and threads.
        part = program(replicator, stream, span(0), *static)
        poll_briefly(part)  # spins, since waking from a blocked read takes longer than the job
        keep(0, count, part)
        yield part
        return
    # The inputs go to the devices once, and the program is compiled here for all the threads.
    inputs = runner.place((replicator, stream))
    call = runner.share(program.lower(*inputs, span(0), *static))
    resamples_a_round = num_lanes * resamples_a_call

    def advance(lane: int, first_round: int, last_round: int) -> int:
        """Make one lane's calls in these rounds. In a round, each lane makes one call."""
        begin = first_round * resamples_a_round + lane * resamples_a_call
        end = min(last_round * resamples_a_round, count)
        for first in range(begin, end, resamples_a_round):
            part = jax.block_until_ready(call(*inputs, span(first)))
            keep(first, min(resamples_a_call, count - first), part)
        return lane

    num_rounds = ceil_div(count, resamples_a_round)
    # The runner takes all lanes to the end of round 1, and then to the end of the last.
    yield from runner.run(advance, list(range(num_lanes)), (1, num_rounds))


def _tile(replicator: Replicator, stream: AnyArray, hardware: Hardware, resamples: Array) -> Array:
    """Return the replicates of these numbered resamples, along the last axis as suits a CPU.

    Every program here repeats this step. ``formulated_for`` makes the code inside take the form
    that suits this hardware.
    """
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
    """Make the ``span[1]`` replicates from number ``span[0]`` on, in tiles of ``size``.

    The span is traced, so the output has a fixed last axis of length ``room``, and the replicates
    lie at its start. This is one call of an eager run on a CPU, and one compilation of it serves
    any number of resamples.
    """
    tile = jax.jit(partial(_tile, replicator, stream, hardware), inline=True)
    numbers = span[0].astype(jnp.uint32) + lax.iota(jnp.uint32, size)
    count = span[1]
    like = jax.eval_shape(tile, numbers)

    def write(number: Array, whole: Array) -> Array:
        """Compute the tile of this number, and write it into its place in the output."""
        start = (number * size).astype(jnp.uint32)
        return write_slice(whole, tile(numbers + start), start, -1)

    num_tiles = ceil_div(count, size)
    return fori_loop(0, num_tiles, write, jnp.zeros((*like.shape[:-1], room), like.dtype))


def _tiles(
    replicator: Replicator,
    stream: AnyArray,
    span: AnyArray | tuple[int, int],
    count: int,
    mesh: Mesh | None,
    hardware: Hardware,
) -> Array:
    """Make ``count`` replicates from number ``span[0]`` on, with the resamples along the last axis.

    The loop has a fixed length, so ``span[1]`` goes unused. With a mesh, each device makes an equal
    share. This is the program of a traced run, and of each eager call on a GPU or a mesh.
    """

    def share(inputs: tuple[Replicator, Array, Array], start: Count, length: int) -> Array:
        """Make one device's ``length`` replicates, from place ``start`` in the call on."""
        replicator, stream, first = inputs
        tile = partial(_tile, replicator, stream, hardware)
        return map_tiles(tile, length, replicator.tile_size(hardware), first + start, axis=-1)

    return share_among_devices(
        share, (replicator, stream, jnp.uint32(span[0])), count, mesh, axis=-1
    )


# The program of a CPU's calls, by whether XLA must keep each call to one core.
_SOME_TILES = {
    one_core: Kernel(_some_tiles, ("size", "room", "hardware"), ONE_CORE if one_core else None)
    for one_core in (False, True)
}
_all_tiles = Kernel(_tiles, ("count", "mesh", "hardware"))


@kernel("count", "mesh")
def replicate_traced(
    replicator: Replicator, stream: AnyArray, count: int, mesh: Mesh | None
) -> Array:
    """Make all ``count`` replicates in one program, with the resamples along the last axis.

    This serves a call inside the user's ``jit``, which cannot return to Python between tiles.
    ``by_platform`` supplies the tuning of whichever device it is compiled for.
    """
    return by_platform(partial(_tiles, replicator, stream, (0, count), count, mesh))
