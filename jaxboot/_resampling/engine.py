"""The tiled engine: one jitted core, and the loop that returns to Python between long calls."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxboot._backend import FULL_WIDTH, Hardware, by_platform, hardware_of
from jaxboot._progress import with_progress
from jaxboot._resampling.plans import Plan
from jaxboot._tiling import even_split, map_tiles


def _tiled(plan: Plan, stream: Array, first: Any, count: int, hardware: Hardware) -> Array:
    """Replicates ``first`` to ``first + count``, one a row."""

    def tile(resamples: Array) -> Array:
        return plan.replicates(stream, resamples, hardware)

    return map_tiles(tile, count, plan.tile_size(hardware), first)


_replicate = jax.jit(_tiled, static_argnames=("count", "hardware"), compiler_options=FULL_WIDTH)


@partial(jax.jit, static_argnames="count")
def replicate_traced(plan: Plan, stream: Array, count: int) -> Array:
    return by_platform(partial(_tiled, plan, stream, 0, count))


def replicate_in_parts(
    plan: Plan, stream: Array, count: int, device: Any
) -> Generator[Array, None, None]:
    """The replicates in calls of one shape, short enough for Ctrl-C to get through.

    The last part may run past ``count``.
    """
    plan, stream = jax.device_put((plan, stream), device, may_alias=True)
    hardware = hardware_of(device)
    tile = plan.tile_size(hardware)
    parts, size = even_split(count, max(hardware.call // (plan.cost * tile), 1) * tile)
    if parts == 1:
        yield _replicate(plan, stream, np.uint32(0), size, hardware)
        return
    # Compiled here, because JAX's scoped settings do not reach other threads.
    compiled = _replicate.lower(plan, stream, np.uint32(0), size, hardware).compile()
    x64 = jax.enable_x64.value

    def run(first: int) -> Array:
        with jax.enable_x64(x64):
            return compiled(plan, stream, np.uint32(first)).block_until_ready()

    with ThreadPoolExecutor(hardware.concurrent_calls) as pool:
        try:
            yield from with_progress(pool.map(run, range(0, count, size)), parts, "resampling")
        finally:
            pool.shutdown(cancel_futures=True)
