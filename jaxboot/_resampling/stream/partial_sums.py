"""Weighted sums of a part of the rows, which add up across parts.

An exact count depends on all the draws of a resample, so classical weights are Poisson here.
"""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import Hardware, matmul, stored
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.tiles import ceil_div, sum_blocks
from jaxboot._core.tree import Layout, table_of
from jaxboot._core.types import FLOAT32, FLOAT64, AnyArray, Count, Numbers, Shape, namespace
from jaxboot._resampling.draw.batches import replicate_traced
from jaxboot._resampling.draw.engine import Draws
from jaxboot._resampling.draw.replicators import Replicator
from jaxboot._resampling.draw.sums import Finisher
from jaxboot._resampling.infer.traits import Traits
from jaxboot.random import Address, Noise, Purpose, to_exponential, to_poisson
from jaxboot.stats import Frame, Moment, aligned
from jaxboot.weights import Dirichlet, sums_over_lanes


class Part(NamedTuple):
    frame: Frame
    # Row 0 is the data's and the others the resamples'. The last column is the total weight.
    sums: Numbers


def kernel_dtype(statistic: Moment) -> np.dtype:
    """A part cannot be redrawn, so float32 is only for what its own frame always resolves."""
    return FLOAT32 if statistic._switches.resolves_any_part else FLOAT64


class ByPosition(Replicator):
    """Each resample's sums of ``table`` and its total weight. A row's number keys its weight."""

    rows: Dirichlet  # how many there are, beside the padding
    table: AnyArray
    bayesian: bool
    # The table starts at row 4 * keys, a 64-bit number as (low, high) words, and counts from start.
    keys: AnyArray
    start: Count = 0
    one_core = True

    @property
    def cost(self) -> int:
        return int(self.rows._num_units) * min(self.table.shape[1], 4 + self.table.shape[1] // 16)

    def tile_size(self, hardware: Hardware) -> int:
        return self.rows._resamples_a_tile(self.table.shape[1], hardware)

    def tile_for(self, count: int, hardware: Hardware) -> int:
        # A stream has one count, and is long.
        return min(super().tile_for(count, hardware), 16 * ceil_div(count, 32))

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        law, purpose = (
            (to_exponential, Purpose.WEIGHT) if self.bayesian else (to_poisson, Purpose.INDEX)
        )

        def weights_of(groups: Array) -> list[Array]:
            low = self.keys[0] + groups[:, None]
            high = self.keys[1] + (low < self.keys[0])
            return list(map(law, Address(noise.stream, noise.lanes, low).words(purpose, high)))

        return sums_over_lanes(
            weights_of, len(noise), jnp.asarray(self.table), hardware, self.rows, self.start
        )


class ById(ByPosition):
    """Here ``keys`` holds each row's 64-bit id as (low, high) words."""

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        law, table = to_exponential if self.bayesian else to_poisson, jnp.asarray(self.table)
        blocks, length = self.rows._blocks(
            min(hardware.stored_tile // len(noise), hardware.longest_sum), unit=1
        )

        def block(number: Array) -> Array:
            rows = number * length + lax.iota(jnp.int32, length)
            present = (rows < self.rows._num_units)[:, None]
            own = jnp.where(present, table.at[rows].get(mode="clip"), 0)
            low, high = jnp.asarray(self.keys).at[rows].get(mode="clip").T
            address = Address(noise.stream, noise.lanes[:, None], low)
            weights = stored(lambda: law(address.words(Purpose.IDENTITY, high)[0]))
            return matmul(
                weights.astype(table.dtype), jnp.concatenate([own, present], 1, table.dtype)
            )

        return sum_blocks(block, blocks, jnp.zeros((len(noise), table.shape[1] + 1), table.dtype))


def part_in_a_trace(
    statistic: Moment,
    arrays: Sequence[Array],
    stream: AnyArray,
    count: int,
    bayesian: bool,
    dtype: np.dtype,
    keys: Array,
    skip: Count,
) -> Part:
    """Return the frame and the sums of these rows, whose ``keys`` are as in the replicators.

    Rows share a hash in fours, and the first comes ``skip`` places after the start of its four.
    This needs x64 mode to be on.
    """
    rows, size = [array.astype(FLOAT64) for array in arrays], len(arrays[0])
    frame = statistic._frame_of_part(*rows)
    table = table_of(statistic._terms_of(frame, *rows))
    room = jnp.zeros((size + 3, table.shape[1]), dtype)
    terms = lax.dynamic_update_slice_in_dim(room, table.astype(dtype), skip, axis=0)
    kind = ByPosition if keys.ndim == 1 else ById
    replicator = kind(Dirichlet(size=size + 3, _used=skip + size), terms, bayesian, keys, skip)
    sums = replicate_traced(replicator, stream, count, None).T
    return Part(frame, jnp.vstack([jnp.append(table.sum(0), size), sums]))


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
        larger = operator.gt(*sizes).reshape(shapes[-1])
        frame = jax.tree.map(partial(namespace(a, b).where, larger), a.frame, b.frame)
        return Part(frame, sum(rebased(statistic, shapes, side, frame) for side in (a, b)))
    where = partial(namespace(a, b).where, a.sums[0, -1] > b.sums[0, -1])
    small, large = jax.tree.map(where, b, a), jax.tree.map(where, a, b)
    return Part(large.frame, large.sums + rebased(statistic, shapes, small, large.frame))


def with_metric_totals(shapes: tuple[Shape, ...], part: Part) -> Part:
    """The sums of rows with no gaps, laid out as those of rows with some."""
    total, terms = part.sums[:, -1], Layout.of_list(shapes)
    widened = np.broadcast_arrays(*aligned(*terms.unflatten(part.sums), total))
    return Part(part.frame, table_of([*widened, total]))


def finish(
    statistic: Moment, shapes: tuple[Shape, ...], part: Part, bayesian: bool, mode: Mode
) -> Draws:
    sums = np.asarray(part.sums)
    if bayesian:  # weights average 1, as ddof expects
        with np.errstate(invalid="ignore", divide="ignore"):
            sums = sums * (sums[:1, -1:] / sums[:, -1:])
    values = Finisher.of(statistic, shapes, True, part.frame).of_rows(sums, sums[:, -1])
    origin, scale = (np.broadcast_to(side, values.shape[1:]).ravel() for side in part.frame[:2])
    rows = values.reshape(len(values), -1) * scale[None]
    return Draws(mode, (), statistic.name, Layout.of(values, 1), origin, rows[0], rows[1:])


def num_units(part: Part, shapes: tuple[Shape, ...], by_metric: bool, has_ids: bool) -> AnyArray:
    """Count the independent units behind each metric.

    A unit's weight has a variance of 1, so with ids the resamples' total weights show Kish's
    effective number of units, though nobody has counted them.
    """
    sums = np.asarray(part.sums)
    totals = sums[:, -1 - math.prod(shapes[-1]) : -1] if by_metric else sums[:, -1:]
    if not has_ids:
        return totals[0]
    variances = ((totals[1:] - totals[:1]) ** 2).mean(0)
    return np.minimum(totals[0], totals[0] ** 2 / np.maximum(variances, 1))


def traits_of(
    statistic: Moment, example: Sequence[np.ndarray], draws: Draws, counts: Numbers
) -> Traits:
    """Return what calibration can know of rows that are gone. ``example`` holds one like them."""
    unbounded = [np.concatenate([-2 * row, 3 * row]) for row in example]
    low, high = (draws.layout.broadcast(limit) for limit in statistic.range_of(*unbounded))
    # A mean of 0 or 1 that no resample moves is one of outcomes that were all the same.
    is_flat = ((draws.replicates == draws.estimate) | np.isnan(draws.replicates)).all(0)
    is_outcome = np.isin(draws.origin + draws.estimate, (0, 1))
    is_proportion = is_flat & is_outcome & statistic._switches.linear
    limits = np.where(is_proportion, 0, low), np.where(is_proportion, 1, high)
    traits = Traits(np.maximum(counts, 1), *limits, is_proportion)
    return Traits._make(np.resize(1.0 * values, draws.layout.size) for values in traits)
