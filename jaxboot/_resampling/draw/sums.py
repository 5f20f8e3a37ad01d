"""Replicates of a moment statistic, from weighted sums of a table of terms."""

import math
import threading
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.capacity import padded, room_for
from jaxboot._core.execution.hardware import Hardware
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.execution.tiles import ceil_div, take
from jaxboot._core.tree import Layout, Tree, static, table_of
from jaxboot._core.types import FLOAT32, AnyArray, PyTree, Shape, as_float, namespace
from jaxboot._resampling.draw.replicators import MAX_EXACT_EVALUATIONS, TILE, Replicator
from jaxboot._resampling.sample.sample import Sample
from jaxboot.random import Noise
from jaxboot.stats import Frame, Moment, aligned
from jaxboot.weights import Scheme

_TERMS_A_BLOCK = 2**18
# Two batched LAPACK calls side by side can deadlock in jaxlib 0.10.
_ONE_AT_A_TIME = threading.Lock()


def plan_sums(
    sample: Sample, frame: Frame, mode: Mode, count: int
) -> tuple[Replicator | None, PyTree]:
    """The replicator and the estimate."""
    statistic, data, design = cast(Moment, sample.statistic), sample.data, sample.design
    shapes = statistic.term_shapes(*data)
    finish = Finisher.of(statistic, shapes, not design.rows_are_units, frame)
    width = sum(map(math.prod, finish.shapes)) + finish.last_is_total
    size, row_weights, xp = len(data[0]), design.observed, namespace(data, design)

    # On the host the float64 terms exist a block at a time, beside the table in its own type.
    step = size if xp is jnp else max(_TERMS_A_BLOCK // width, 1)
    scheme, units = design.scheme, design.scheme.size
    if mode.eager and count and scheme.pads:
        scheme = scheme.padded(scheme.capacity_for_sums(width, count, mode.hardware), mode.hardware)
    shape = scheme.size, width
    table = jnp.zeros(shape, mode.dtype) if xp is jnp else room_for(shape, mode.dtype, units)
    sums: AnyArray = 0.0
    for start in range(0, size, step):
        rows = slice(start, min(start + step, size))
        terms = [*map(xp.asarray, statistic.terms_of(frame, *(x[rows] for x in data)))]
        block = table_of(terms + [xp.ones(len(terms[0]), terms[0].dtype)] * finish.last_is_total)
        table = design.add_to_units(table, block, rows)
        weights = row_weights[rows].astype(block.dtype)
        # A BLAS product would leave its threads spinning on the cores that the kernel needs next.
        sums += (
            np.einsum("i,ij->j", weights, block) if xp is np else (weights[:, None] * block).sum(0)
        )

    sums, total = mode.fetch(sums), as_float(design.scheme.observed).sum()
    estimate = (
        finish.of_rows(sums[None], total)[0] if mode.eager else finish(jnp.asarray(sums), total)
    )
    apart = statistic.solves and mode.eager and mode.hardware.stops_early and mode.mesh is None
    return FromSums(scheme, table, finish, None if count else sums, apart), estimate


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
        return cls(statistic.in_kernel(), shapes, last_is_total, statistic.constants_for(frame))

    def __call__(self, sums: Array, total: Array) -> Array:
        if self.last_is_total:
            sums, total = sums[:-1], sums[-1]
        constants = jax.tree.map(lambda array: array.astype(sums.dtype), self.constants)
        return self.statistic.from_sums(
            constants, Layout.of_list(self.shapes).unflatten(sums), total
        )

    @entry_point
    def of_rows(self, sums: np.ndarray, totals: AnyArray) -> AnyArray:
        """On the host, for any number of rows of sums."""
        totals = np.broadcast_to(totals, len(sums))
        if self.statistic.in_numpy:
            sums, totals = (sums[:, :-1], sums[:, -1]) if self.last_is_total else (sums, totals)
            parts = Layout.of_list(self.shapes).unflatten(sums)
            with np.errstate(all="ignore"):
                return self.statistic.from_sums(self.constants, parts, aligned(totals, parts[0])[0])
        step = max(min(2**15 // sums.shape[1], 4 * TILE), 1)
        blocks = []
        with _ONE_AT_A_TIME, jax.enable_x64(True), jax.default_device(None):
            for i in range(0, len(sums), step):
                block = (padded(x[i : i + step], step, x[i]) for x in (sums, totals))
                blocks.append(np.asarray(_finish_rows(self, *block)))
        return np.concatenate(blocks)[: len(sums)]


@kernel()
def _finish_rows(finish: Finisher, sums: Array, totals: Array) -> Array:
    return jax.vmap(finish)(sums, totals.astype(sums.dtype))


class FromSums(Replicator):
    """A moment statistic: the scheme supplies weighted sums, by whatever way is fastest."""

    scheme: Scheme
    terms: AnyArray
    finish: Finisher
    sums: AnyArray  # of the data itself, if there is to be a jackknife
    finishes_on_host: bool = False  # so that a solver does not keep the sums to one thread
    one_core = True

    @property
    def cost(self) -> int:
        width = self.terms.shape[1]
        a_unit = min(width, 4 + width // 16) + self.scheme.extra_cost
        return int(self.scheme.num_units) * a_unit + 64 * width

    def tile_size(self, hardware: Hardware) -> int:
        return self.scheme.resamples_a_tile(self.terms.shape[1], hardware)

    def tile_for(self, count: int, hardware: Hardware) -> int:
        least = TILE if self.scheme.takes_small_steps(self.terms.shape[1]) else 2 * TILE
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

    def without_on_host(self, groups: np.ndarray) -> np.ndarray:
        total, step = self.scheme.observed.sum() - groups.shape[1], ceil_div(2**18, len(self.sums))
        blocks = (self.terms[groups[i : i + step]].sum(1) for i in range(0, len(groups), step))
        rows = [self.finish.of_rows(self.sums - removed, float(total)) for removed in blocks]
        return np.concatenate(rows).reshape(len(groups), -1)

    def without(self, groups: Array) -> Array:
        dtype, size = self.terms.dtype, groups.shape[1]
        sums, total = self.sums.astype(dtype), jnp.sum(self.scheme.observed).astype(dtype)
        many = self.scheme.table is not None or self.scheme.size > MAX_EXACT_EVALUATIONS

        def less(removed: Array) -> Array:
            if dtype == FLOAT32 and many:
                # Float32 cannot resolve the difference that one row in so many makes.
                return jax.jvp(self.finish, (sums, total), (-removed, jnp.float32(-size)))[1]
            return self.finish(sums - removed, total - size)

        return jax.vmap(less)(take(self.terms, groups).sum(1)).reshape(len(groups), -1)
