"""The tiled engine: one jitted core, and the loop that returns to Python between long calls."""

from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxboot._backend import FULL_WIDTH, Hardware, by_platform, hardware_of
from jaxboot._mesh import automatic, place, spread
from jaxboot._progress import with_progress
from jaxboot._resampling.plans import Plan
from jaxboot._threads import Threaded
from jaxboot._tiling import ceil_div, even_split, map_tiles


def _tiled(
    plan: Plan, stream: Array, first: Any, count: int, mesh: Mesh | None, hardware: Hardware
) -> Array:
    """Replicates ``first`` to ``first + count``, along the last axis, where a CPU wants them."""

    def span(inputs: tuple[Plan, Array, Array], start: Any, length: int) -> Array:
        plan, stream, first = inputs

        def tile(resamples: Array) -> Array:
            return jnp.moveaxis(plan.replicates(stream, resamples, hardware), 0, -1)

        return map_tiles(tile, length, plan.tile_size(hardware), first + start, axis=-1)

    return spread(span, (plan, stream, jnp.uint32(first)), count, mesh, axis=-1)


_replicate = jax.jit(
    _tiled, static_argnames=("count", "mesh", "hardware"), compiler_options=FULL_WIDTH
)


@partial(jax.jit, static_argnames=("count", "mesh"))
def replicate_traced(plan: Plan, stream: Array, count: int, mesh: Mesh | None = None) -> Array:
    columns = by_platform(partial(_tiled, plan, stream, 0, count, automatic(mesh)))
    return jnp.moveaxis(columns, -1, 0)


def replicate_in_parts(
    plan: Plan, stream: Array, count: int, device: Any, mesh: Mesh | None = None
) -> Generator[Array, None, None]:
    """The replicates in calls of one shape, short enough for Ctrl-C to get through.

    They lie along the last axis, and the last part may run past ``count``.
    """
    mesh = automatic(mesh)
    hardware = hardware_of(device if mesh is None else mesh.devices.flat[0])
    # The devices of a mesh must all meet their calls in one order.
    workers, devices = (hardware.concurrent_calls, 1) if mesh is None else (1, mesh.size)
    tile = plan.tile_size(hardware)
    longest = max(hardware.call // (plan.cost * tile), 1) * tile * devices
    # Each worker gets as many calls, unless that would make them very short.
    share = ceil_div(count, workers * ceil_div(count, workers * longest))
    parts, size = even_split(count, max(share, longest // 8, tile))
    if parts == 1 and mesh is None:
        with jax.default_device(device):  # a small job is spared a transfer of its own
            whole = _replicate(plan, stream, np.uint32(0), size, mesh, hardware)
        yield whole
        return
    plan, stream = place((plan, stream), device, mesh)
    lowered = _replicate.lower(plan, stream, np.uint32(0), size, mesh, hardware)
    calls = ((plan, stream, np.uint32(first)) for first in range(0, count, size))
    with closing(Threaded(lowered, workers).map(calls)) as results:
        yield from with_progress(results, parts, "resampling")
