"""Replicates of a moment statistic, from weighted sums of a table of terms."""

import math
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.capacity import padded, room_for
from jaxboot._core.execution.hardware import Hardware
from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.execution.tiles import ceil_div, even_split, take
from jaxboot._core.tree import Layout, Tree, static, table_of
from jaxboot._core.types import (
    FLOAT32,
    AnyArray,
    Numbers,
    OptionalArray,
    PyTree,
    Shape,
    UserFunction,
    as_float,
    namespace,
)
from jaxboot._resampling.draw.replicators import MAX_EXACT_EVALUATIONS, TILE, Replicator
from jaxboot._resampling.sample.sample import Sample
from jaxboot.random import Noise
from jaxboot.stats import Frame, Moment, aligned
from jaxboot.weights import Design, Scheme

_TERMS_A_BLOCK, _TERMS_A_TRACED_BLOCK = 2**18, 2**24
# Two batched LAPACK calls side by side can deadlock in jaxlib 0.10.
_ONE_AT_A_TIME = threading.Lock()


def plan_sums(sample: Sample, frame: Frame, mode: Mode, count: int) -> tuple[Replicator, PyTree]:
    """Return the replicator and the estimate."""
    statistic, data, design = cast(Moment, sample.statistic), sample.data, sample.design
    shapes = statistic._term_shapes(*data)
    finish = Finisher.of(statistic, shapes, not design.rows_are_units, frame)
    width = sum(map(math.prod, shapes)) + finish.last_is_total
    scheme = design.scheme
    if mode.eager and count and scheme._switches.pads:
        capacity = scheme._capacity_for_sums(width, count, mode.hardware)
        scheme = scheme._padded(capacity, mode.hardware)

    def terms_of(*rows: AnyArray) -> AnyArray:
        terms = statistic._terms_of(frame, *rows)
        ones = [namespace(terms).ones(len(terms[0]), terms[0].dtype)] * finish.last_is_total
        return table_of(terms + ones)

    tabulate = _table_on_host if namespace(data, design) is np else _table_in_a_trace
    table, sums = tabulate(terms_of, data, design, (scheme.size, width), mode.dtype)
    total = as_float(design.scheme._observed).sum()
    estimate = (
        finish.of_rows(sums[None], total)[0] if mode.eager else finish(jnp.asarray(sums), total)
    )
    on_a_cpu = mode.eager and mode.hardware.stops_early and mode.mesh is None
    apart = statistic._switches.solves and on_a_cpu
    return FromSums(scheme, table, finish, None if count else sums, apart), estimate


def _table_on_host(
    terms_of: UserFunction,
    data: tuple[AnyArray, ...],
    design: Design,
    shape: Shape,
    dtype: np.dtype,
) -> tuple[AnyArray, Numbers]:
    """Return each unit's sums of the terms, in the kernel's type, and the data's own, in float64.

    The float64 terms exist only a block of rows at a time.
    """
    table, weights = room_for(shape, dtype, design.scheme.size), design.observed
    step, sums = max(_TERMS_A_BLOCK // shape[1], 1), 0.0
    for start in range(0, len(weights), step):
        rows = slice(start, min(start + step, len(weights)))
        block = terms_of(*(x[rows] for x in data))
        table = design.add_to_units(table, block, rows)
        # A BLAS product would leave its threads spinning on the cores that the kernel needs next.
        sums += np.einsum("i,ij->j", weights[rows].astype(block.dtype), block)
    return table, sums


def _table_in_a_trace(
    terms_of: UserFunction,
    data: tuple[AnyArray, ...],
    design: Design,
    shape: Shape,
    dtype: np.dtype,
) -> tuple[Array, Array]:
    """Do what ``_table_on_host`` does, with the data's own sums in the type of the data."""
    data, size = tuple(map(jnp.asarray, data)), len(data[0])
    design = jax.tree.map(jnp.asarray, design)
    num_blocks, length = even_split(size, max(_TERMS_A_TRACED_BLOCK // shape[1], 1))

    def add_block(table: Array, number: Array) -> tuple[Array, Array]:
        # The last block steps back to fit, and the rows that it repeats add nothing.
        start = jnp.minimum(number * length, size - length)
        cut = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=length)
        rows = start + lax.iota(jnp.int32, length)
        block = jnp.where(rows[:, None] >= number * length, terms_of(*map(cut, data)), 0)
        weights = cut(jnp.asarray(design.observed)).astype(block.dtype)
        return design.add_to_units(table, block, rows), (weights[:, None] * block).sum(0)

    table = jnp.zeros(shape, dtype)
    if num_blocks == 1:
        block = terms_of(*data)
        sums = (design.observed.astype(block.dtype)[:, None] * block).sum(0)
        return design.add_to_units(table, block, slice(None)), sums
    table, sums = scan(add_block, table, lax.iota(jnp.int32, num_blocks))
    return table, sums.sum(0)


class Finisher(Tree):
    """Finishes a moment statistic from one flat row of sums."""

    statistic: Moment
    shapes: tuple[Shape, ...] = static()
    last_is_total: bool  # a unit that is not one row carries its own size
    constants: PyTree

    @classmethod
    def of(
        cls, statistic: Moment, shapes: tuple[Shape, ...], last_is_total: bool, frame: Frame
    ) -> "Finisher":
        return cls(statistic._in_kernel(), shapes, last_is_total, statistic._constants_for(frame))

    def __call__(self, sums: Array, total: Array) -> Array:
        if self.last_is_total:
            sums, total = sums[:-1], sums[-1]
        constants = jax.tree.map(lambda array: array.astype(sums.dtype), self.constants)
        return self.statistic._from_sums(
            constants, Layout.of_list(self.shapes).unflatten(sums), total
        )

    @entry_point
    def of_rows(self, sums: AnyArray, totals: Any) -> Any:
        """On the host, for any number of rows of sums."""
        totals = np.broadcast_to(totals, len(sums))
        if self.statistic._switches.in_numpy:
            sums, totals = (sums[:, :-1], sums[:, -1]) if self.last_is_total else (sums, totals)
            parts = Layout.of_list(self.shapes).unflatten(sums)
            with np.errstate(all="ignore"):
                return self.statistic._from_sums(
                    self.constants, parts, aligned(totals, parts[0])[0]
                )
        step = max(min(2**15 // sums.shape[1], 4 * TILE), 1)
        blocks = []
        with _ONE_AT_A_TIME, jax.enable_x64(True):
            for i in range(0, len(sums), step):
                block: Iterable[Any] = (padded(x[i : i + step], step, x[i]) for x in (sums, totals))
                blocks.append(np.asarray(_finish_rows(self, *block)))
        return np.concatenate(blocks)[: len(sums)]


@kernel()
def _finish_rows(finish: Finisher, sums: Array, totals: Array) -> Array:
    return jax.vmap(finish)(sums, totals.astype(sums.dtype))


class FromSums(Replicator):
    """A moment statistic: the scheme supplies weighted sums, by whatever way is fastest."""

    scheme: Scheme
    terms: Any
    finish: Finisher
    sums: OptionalArray  # of the data itself, if there is to be a jackknife
    finishes_on_host: bool = False  # so that a solver does not keep the sums to one thread
    one_core = True

    @property
    def cost(self) -> int:
        width = self.terms.shape[1]
        a_unit = min(width, 4 + width // 16) + self.scheme._switches.extra_cost
        return int(self.scheme._num_units) * a_unit + 64 * width

    def tile_size(self, hardware: Hardware) -> int:
        return self.scheme._resamples_a_tile(self.terms.shape[1], hardware)

    def tile_for(self, count: int, hardware: Hardware) -> int:
        least = TILE if self.scheme._takes_small_steps(self.terms.shape[1]) else 2 * TILE
        tile = min(self.tile_size(hardware), max(least, 2**14 // self.scheme.size))
        # A few resamples of long data get a smaller tile, as the rest of a whole one is costly.
        few = count < 2 * tile and tile * self.cost > 2**23
        return min(tile, 16 * ceil_div(count, 32)) if few else tile

    @property
    def width(self) -> int:  # type: ignore[override]
        return self.terms.shape[1] if self.finishes_on_host else 1

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        sums, totals = self.scheme.sums(noise, self.terms, hardware)
        if self.finishes_on_host:
            return jnp.column_stack([sums, totals])
        return jax.vmap(self.finish)(sums, totals).reshape(len(noise), -1)

    def finished(self, part: np.ndarray) -> np.ndarray:
        if not self.finishes_on_host:
            return part
        return self.finish.of_rows(part[:-1].T, part[-1]).reshape(part.shape[1], -1).T

    def cost_without(self, group_size: int) -> int:
        return 64 * group_size * self.terms.shape[1]

    def without_on_host(self, groups: AnyArray) -> np.ndarray:
        total, step = self.scheme._observed.sum() - groups.shape[1], ceil_div(2**18, len(self.sums))
        blocks = (self.terms[groups[i : i + step]].sum(1) for i in range(0, len(groups), step))
        rows = [self.finish.of_rows(self.sums - removed, float(total)) for removed in blocks]
        return np.concatenate(rows).reshape(len(groups), -1)

    def without(self, groups: Array) -> Array:
        dtype, size = self.terms.dtype, groups.shape[1]
        sums, total = self.sums.astype(dtype), jnp.sum(self.scheme._observed).astype(dtype)
        many = self.scheme._table is not None or self.scheme.size > MAX_EXACT_EVALUATIONS

        def less(removed: Array) -> Array:
            if dtype == FLOAT32 and many:
                # Float32 cannot resolve the difference that one row in so many makes.
                return jax.jvp(self.finish, (sums, total), (-removed, jnp.float32(-size)))[1]
            return self.finish(sums - removed, total - size)

        return jax.vmap(less)(take(self.terms, groups).sum(1)).reshape(len(groups), -1)
