"""The tiled engine: one jitted core, and the loop that returns to Python between long calls."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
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
from jaxboot._tiling import even_split, map_tiles


def _tiled(
    plan: Plan, stream: Array, first: Any, count: int, mesh: Mesh | None, hardware: Hardware
) -> Array:
    """Replicates ``first`` to ``first + count``, one a row."""

    def span(inputs: tuple[Plan, Array, Array], start: Any, length: int) -> Array:
        plan, stream, first = inputs
        tile = partial(plan.replicates, stream, hardware=hardware)
        return map_tiles(tile, length, plan.tile_size(hardware), first + start)

    return spread(span, (plan, stream, jnp.uint32(first)), count, mesh)


_replicate = jax.jit(
    _tiled, static_argnames=("count", "mesh", "hardware"), compiler_options=FULL_WIDTH
)


@partial(jax.jit, static_argnames=("count", "mesh"))
def replicate_traced(plan: Plan, stream: Array, count: int, mesh: Mesh | None = None) -> Array:
    return by_platform(partial(_tiled, plan, stream, 0, count, automatic(mesh)))


def replicate_in_parts(
    plan: Plan, stream: Array, count: int, device: Any, mesh: Mesh | None = None
) -> Generator[Array, None, None]:
    """The replicates in calls of one shape, short enough for Ctrl-C to get through.

    The last part may run past ``count``.
    """
    mesh = automatic(mesh)
    hardware = hardware_of(device if mesh is None else mesh.devices.flat[0])
    tile = plan.tile_size(hardware)
    most = max(hardware.call // (plan.cost * tile), 1) * tile * (1 if mesh is None else mesh.size)
    parts, size = even_split(count, most)
    if parts == 1 and mesh is None:
        with jax.default_device(device):  # a small job is spared a transfer of its own
            whole = _replicate(plan, stream, np.uint32(0), size, mesh, hardware)
        yield whole
        return
    plan, stream = place((plan, stream), device, mesh)
    # Compiled here, because JAX's scoped settings do not reach other threads.
    compiled = _replicate.lower(plan, stream, np.uint32(0), size, mesh, hardware).compile()
    x64 = jax.enable_x64.value

    def run(first: int) -> Array:
        with jax.enable_x64(x64):
            return compiled(plan, stream, np.uint32(first)).block_until_ready()

    # The devices of a mesh must all meet their calls in one order.
    with ThreadPoolExecutor(hardware.concurrent_calls if mesh is None else 1) as pool:
        try:
            yield from with_progress(pool.map(run, range(0, count, size)), parts, "resampling")
        finally:
            pool.shutdown(cancel_futures=True)
