"""Step 3, the draws: the plan, run a tile of resamples at a time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxboot._core.hardware import Hardware, Kernel, by_platform, poll_briefly
from jaxboot._core.mode import Mode
from jaxboot._core.options import whole_number
from jaxboot._core.run import Runner
from jaxboot._core.tiles import ceil_div, even_split, map_tiles, spread
from jaxboot._core.trees import Layout
from jaxboot._core.types import FLOAT32, FLOAT64, AnyArray, Count, is_traced
from jaxboot._resampling.plan import Plan, make_plan
from jaxboot._resampling.replicators import Replicator
from jaxboot._resampling.sample import Sample
from jaxboot.random import Noise


class Draws(NamedTuple):
    """A flat estimate and replicates, less an ``origin`` that would cost them digits."""

    mode: Mode
    samples: tuple[Sample, ...]
    name: str
    layout: Layout
    origin: AnyArray
    estimate: AnyArray
    replicates: AnyArray


def draw(sample: Sample, num_resamples: int, mode: Mode) -> Draws:
    count = whole_number("num_resamples", num_resamples)
    plan = make_plan(sample, mode, count)
    may_widen = mode.dtype is None and not sample.statistic.sees_raw_data
    rows = replicate(plan, sample.stream, count, may_widen and plan.mode.dtype == FLOAT32)
    if rows is None:
        plan = make_plan(sample, mode.in_type(FLOAT64), count)
        rows = replicate(plan, sample.stream, count)

    mode, origin, estimate = plan.mode, plan.origin, plan.estimate * plan.scale
    if not mode.eager:
        # A resample that misses a bad row would otherwise be a plausible number.
        finite = [jnp.isfinite(x).all() for x in jax.tree.leaves(sample.data) if is_traced(x)]
        valid = jnp.array([*finite, sample.design.valid]).all()
        estimate, rows = (jnp.where(valid, x, jnp.nan).astype(mode.dtype) for x in (estimate, rows))
        origin = jnp.asarray(origin, mode.dtype)
    if (factor := sample.design.scheme.rescaling()) is not None:
        with jax.enable_x64(mode.eager or jax.enable_x64.value):
            rows = estimate[None] + factor * (rows - estimate[None])
    whole = (origin + estimate).astype(plan.estimate.dtype)
    sample = sample._replace(estimate=whole, has_outlier=plan.has_outlier, dtype=mode.dtype)
    return Draws(mode, (sample,), sample.statistic.name, plan.layout, origin, estimate, rows)


def replicate(plan: Plan, stream: Array, count: int, may_give_up: bool = False) -> AnyArray:
    """A row for each resample, scaled, and in an eager call in float64.

    None if it ``may_give_up`` and float32 rounding would exceed the Monte Carlo error.
    """
    mode = plan.mode
    if not mode.eager:
        rows = jnp.moveaxis(_replicate_traced(plan.replicator, stream, count, mode.mesh), -1, 0)
        return rows * jnp.asarray(plan.scale, rows.dtype)
    # Every later pass runs down one metric at a time, so the resamples stay last in memory.
    shape = (*plan.replicator.row_shape(plan.layout.size), count)
    whole, parts = np.empty(shape if mode.home is None else 0), {}

    def keep(first: int, part: Array) -> None:
        if mode.home is None:
            place = whole[..., first : first + part.shape[-1]]
            np.multiply(np.asarray(part)[..., : place.shape[-1]], plan.scale[:, None], out=place)
        else:
            parts[first] = part

    with mode.scope():
        if not _in_parts(plan.replicator, stream, count, mode, keep, may_give_up):
            return None
    if mode.home is None:
        return np.moveaxis(whole, -1, 0)
    with jax.enable_x64(True):
        joined = jnp.concatenate([parts[first] for first in sorted(parts)], -1)
        joined = jax.device_put(joined, parts[0].sharding)  # commits it there
        return jnp.moveaxis(joined[..., :count], -1, 0).astype(FLOAT64) * plan.scale


def _in_parts(
    replicator: Replicator,
    stream: Array,
    count: int,
    mode: Mode,
    keep: Callable[[int, Array], None],
    may_give_up: bool,
) -> bool:
    """Calls of one shape, short enough for Ctrl-C to get through. The last may run past the end."""
    runner, hardware = Runner(mode, "resampling"), mode.hardware
    tile, lanes = replicator.tile_size(hardware), runner.num_lanes
    longest = max(hardware.call // (replicator.cost * tile), 1) * tile
    longest *= 1 if mode.mesh is None else mode.mesh.size
    # Each lane gets as many calls, unless that would make them very short.
    share = ceil_div(count, lanes * ceil_div(count, lanes * longest))
    parts, size = even_split(count, max(share, longest // 8, tile))
    static = size, mode.mesh, hardware
    if parts == 1 and mode.mesh is None:  # a small job is spared a transfer and threads
        poll_briefly(part := _tiled(replicator, stream, np.uint32(0), *static))
        keep(0, part)
        return not (may_give_up and _is_blurred(part))
    replicator, stream = runner.place((replicator, stream))
    call = runner.share(_tiled.lower(replicator, stream, np.uint32(0), *static))
    blurred = []

    def advance(lane: int, first: int, last: int) -> int:
        for number in range(first * lanes + lane, min(last * lanes, parts), lanes):
            keep(
                number * size,
                part := jax.block_until_ready(call(replicator, stream, np.uint32(number * size))),
            )
            if number == 0 and may_give_up and _is_blurred(part):
                blurred.append(True)
        return lane

    stops = 1, ceil_div(parts, lanes)
    return not any(blurred for _ in runner.run(advance, [*range(lanes)], stops))


def _is_blurred(part: Array) -> bool:
    """Whether float32 resolves the replicates' spread too coarsely, or may have lost some."""
    rows = np.asarray(part)[:, :256].T
    if not np.isfinite(rows).all():
        return True
    return len(rows) > 1 and bool((np.ptp(rows, axis=0) < 2**-11 * np.abs(rows[0])).any())


def _tiles(
    replicator: Replicator,
    stream: Array,
    first: Count,
    count: int,
    mesh: Mesh | None,
    hardware: Hardware,
) -> Array:
    """Replicates ``first`` to ``first + count``, along the last axis, where a CPU wants them."""

    def span(inputs: tuple[Replicator, Array, Array], start: Count, length: int) -> Array:
        replicator, stream, first = inputs

        def tile(resamples: Array) -> Array:
            noise = Noise(stream, resamples, first=True)
            return jnp.moveaxis(replicator.replicates(noise, hardware), 0, -1)

        return map_tiles(tile, length, replicator.tile_size(hardware), first + start, axis=-1)

    return spread(span, (replicator, stream, jnp.uint32(first)), count, mesh, axis=-1)


_tiled = Kernel(_tiles, ("count", "mesh", "hardware"))


@jax.jit(static_argnames=("count", "mesh"))
def _replicate_traced(
    replicator: Replicator, stream: Array, count: int, mesh: Mesh | None
) -> Array:
    return by_platform(partial(_tiles, replicator, stream, 0, count, mesh))
