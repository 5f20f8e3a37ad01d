"""Weighted sums of a part of the rows, which add up across parts.

An exact count depends on all the draws of a resample, so classical weights are Poisson here.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Sharding

from jaxboot._core.hardware import Hardware, by_platform, matmul, stored
from jaxboot._core.mode import Mode
from jaxboot._core.tiles import even_split, map_tiles, sum_blocks
from jaxboot._core.trees import Layout, table_of
from jaxboot._core.types import FLOAT32, FLOAT64, AnyArray, Count, PyTree, Shape, namespace
from jaxboot._resampling.engine import Draws
from jaxboot._resampling.replicators import Finisher
from jaxboot.random import Address, Purpose, to_exponential, to_poisson
from jaxboot.stats import Frame, Moment, aligned
from jaxboot.weights import Dirichlet, sums_over_lanes


class Part(NamedTuple):
    frame: Frame
    # Row 0 is the data's and the others the resamples'. The last column is the total weight.
    sums: AnyArray


def kernel_dtype(statistic: Moment) -> np.dtype:
    """A part cannot be redrawn, so float32 is only for what its own frame always resolves."""
    return FLOAT32 if statistic.resolves_any_part else FLOAT64


def sums_by_position(
    stream: AnyArray,
    table: AnyArray,
    span: tuple[Count, Count],
    first_group: AnyArray,
    count: int,
    bayesian: bool,
) -> Array:
    """``table`` starts at row ``4 * first_group``, a 64-bit number as (low, high) words."""
    law, purpose = (to_exponential, Purpose.WEIGHT) if bayesian else (to_poisson, Purpose.INDEX)

    def on(hardware: Hardware) -> Array:
        def tile(resamples: Array) -> Array:
            def weights_of(groups: Array) -> list[Array]:
                low = first_group[0] + groups[:, None]
                high = first_group[1] + (low < first_group[0])
                return list(map(law, Address(stream, resamples, low).words(purpose, high)))

            return sums_over_lanes(weights_of, len(resamples), table, hardware, span)

        return map_tiles(
            tile, count, Dirichlet(size=len(table)).resamples_a_tile(table.shape[1], hardware)
        )

    return by_platform(on)


def sums_by_id(
    stream: AnyArray, table: AnyArray, stop: Count, ids: AnyArray, count: int, bayesian: bool
) -> Array:
    """``ids`` holds each row's 64-bit id as (low, high) words. Padding starts at ``stop``."""
    law = to_exponential if bayesian else to_poisson

    def on(hardware: Hardware) -> Array:
        def tile(resamples: Array) -> Array:
            blocks, length = even_split(
                len(table), min(hardware.stored_tile // len(resamples), hardware.longest_sum)
            )

            def block(number: Array) -> Array:
                rows = number * length + lax.iota(jnp.int32, length)
                present = (rows < stop).astype(table.dtype)[:, None]
                terms = jnp.concatenate(
                    [table.at[rows].get(mode="clip") * present, present], axis=1
                )
                low, high = ids.at[rows].get(mode="clip").T
                address = Address(stream, resamples[:, None], low)
                weights = stored(lambda: law(address.words(Purpose.IDENTITY, high)[0]))
                return matmul(weights.astype(table.dtype), terms)

            return sum_blocks(
                block, blocks, jnp.zeros((len(resamples), table.shape[1] + 1), table.dtype)
            )

        return map_tiles(tile, count, hardware.stored_tile // min(len(table), 1024))

    return by_platform(on)


def rebased(statistic: Moment, shapes: tuple[Shape, ...], part: Part, frame: Frame) -> AnyArray:
    """The part's sums as they would be in ``frame``."""
    layout = Layout.of_list(shapes)
    total = part.sums[:, -1]
    return table_of(
        [*statistic.rebase(layout.unflatten(part.sums), total, part.frame, frame), total]
    )


def add(statistic: Moment, shapes: tuple[Shape, ...], a: Part, b: Part, by_metric: bool) -> Part:
    """In the frame of the larger side, which suits most rows."""
    if by_metric:
        sizes = (side.sums[0, -1 - math.prod(shapes[-1]) : -1] for side in (a, b))
        larger = np.greater(*sizes).reshape(shapes[-1])
        frame = jax.tree.map(partial(np.where, larger), a.frame, b.frame)
        return Part(frame, sum(rebased(statistic, shapes, side, frame) for side in (a, b)))
    small, large = sorted([a, b], key=lambda side: side.sums[0, -1])
    return Part(large.frame, large.sums + rebased(statistic, shapes, small, large.frame))


def with_metric_totals(shapes: tuple[Shape, ...], part: Part) -> Part:
    """The sums of rows with no gaps, laid out as those of rows with some."""
    total, terms = part.sums[:, -1], Layout.of_list(shapes)
    widened = np.broadcast_arrays(*aligned(*terms.unflatten(part.sums), total))
    return Part(part.frame, table_of([*widened, total]))


@jax.jit(static_argnames=("shapes", "bayesian"))
def _finish(
    constants: PyTree, sums: Array, statistic: Moment, shapes: tuple[Shape, ...], bayesian: bool
) -> Array:
    if bayesian:  # weights average 1, as ddof expects
        sums *= sums[:1, -1:] / sums[:, -1:]
    return jax.vmap(Finisher(statistic, shapes, True, constants))(sums, sums[:, -1])


def finish(
    statistic: Moment,
    shapes: tuple[Shape, ...],
    part: Part,
    bayesian: bool,
    home: Sharding | None = None,
) -> Draws:
    values = _finish(part.frame.constants, part.sums, statistic, shapes, bayesian)
    xp = namespace(part.sums)
    values = xp.asarray(values)
    origin, scale = (xp.broadcast_to(side, values.shape[1:]).ravel() for side in part.frame[:2])
    rows = values.reshape(len(values), math.prod(values.shape[1:])) * scale[None]
    return Draws(
        Mode(True, home=home), (), statistic.name, Layout.of(values, 1), origin, rows[0], rows[1:]
    )
