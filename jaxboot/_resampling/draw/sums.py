"""Replicates of a moment statistic, from weighted sums of a table of terms."""

import threading
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.capacity import padded
from jaxboot._core.execution.hardware import Hardware
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.execution.tiles import ceil_div, take
from jaxboot._core.grouping import group_sums
from jaxboot._core.tree import Layout, Tree, static
from jaxboot._core.types import (
    FLOAT32,
    AnyArray,
    OptionalArray,
    PyTree,
    Shape,
    as_float,
)
from jaxboot._resampling.draw.replicators import MAX_EXACT_EVALUATIONS, TILE, Replicator
from jaxboot._resampling.sample.sample import Sample
from jaxboot._resampling.sample.terms import num_columns, tabulate
from jaxboot.random import Noise
from jaxboot.stats import Frame, Moment, aligned
from jaxboot.weights import Scheme

# Two batched LAPACK calls side by side can deadlock in jaxlib 0.10.
_ONE_AT_A_TIME = threading.Lock()


def plan_sums(sample: Sample, frame: Frame, mode: Mode, count: int) -> tuple[Replicator, PyTree]:
    """Return the replicator and the estimate."""
    statistic, data, design = cast(Moment, sample.statistic), sample.data, sample.design
    shapes = statistic._term_shapes(*data)
    finish = Finisher.of(statistic, shapes, not design.rows_are_units, frame)
    scheme = design.scheme if sample.ties is None or not count else sample.ties.scheme
    if mode.eager and count and scheme._switches.pads:
        scheme = scheme._for_sums(num_columns(sample), count, mode.hardware)
    if sample.ties is None or not count:
        table, sums = tabulate(sample, frame, scheme.size, mode.dtype)
    else:
        table, sums = tabulate(sample, frame, design.scheme.size, mode.dtype)
        table = padded(table[sample.ties.units], scheme.size)
    totals = group_sums(as_float(design.scheme._observed), design.group_of_unit, design.num_groups)
    rows = sums.reshape(len(totals), -1)
    if mode.eager:
        estimates = finish.of_rows(rows, totals)
    elif design.is_stack:
        estimates = jax.vmap(finish)(jnp.asarray(rows), totals.astype(rows.dtype))
    else:
        estimates = finish(jnp.asarray(sums), totals[0])[None]
    on_a_cpu = mode.eager and mode.hardware.stops_early and mode.mesh is None
    apart = statistic._switches.solves and on_a_cpu
    whole = None if count else Whole(rows, totals, design.group_of_unit)
    estimate = estimates if design.is_stack else estimates[0]
    return FromSums(scheme, table, finish, whole, apart), estimate


class Whole(NamedTuple):
    """The data's own sums and total, in a row for each group, for the jackknife to take from."""

    sums: AnyArray
    totals: AnyArray
    group_of_unit: OptionalArray

    def around(self, units: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Give the rows of the groups in which these units lie, or else the only row."""
        if self.group_of_unit is None:
            return self.sums, self.totals
        groups = self.group_of_unit[units]
        return self.sums[groups], self.totals[groups]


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
    whole: Whole | None  # if there is to be a jackknife
    finishes_on_host: bool = False  # so that a solver does not keep the sums to one thread
    one_core = True

    @property
    def cost(self) -> int:
        width = self.terms.shape[1]
        return self.scheme._cost_of_sums(width) + 64 * width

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
        rows = sums.reshape(-1, sums.shape[-1])  # a stack has one for each resample and group
        return jax.vmap(self.finish)(rows, totals.ravel()).reshape(len(noise), -1)

    def finished(self, part: np.ndarray) -> np.ndarray:
        if not self.finishes_on_host:
            return part
        return self.finish.of_rows(part[:-1].T, part[-1]).reshape(part.shape[1], -1).T

    def cost_without(self, group_size: int) -> int:
        return 64 * group_size * self.terms.shape[1]

    def without_on_host(self, groups: AnyArray) -> np.ndarray:
        whole, step = cast(Whole, self.whole), ceil_div(2**18, self.terms.shape[1])

        def of_block(block: AnyArray) -> np.ndarray:
            sums, totals = whole.around(block[:, 0])
            return self.finish.of_rows(sums - self.terms[block].sum(1), totals - block.shape[1])

        rows = [of_block(groups[i : i + step]) for i in range(0, len(groups), step)]
        return np.concatenate(rows).reshape(len(groups), -1)

    def without(self, groups: Array) -> Array:
        dtype, size = self.terms.dtype, groups.shape[1]
        whole = jax.tree.map(jnp.asarray, self.whole)
        many = self.scheme._table is not None or self.scheme.size > MAX_EXACT_EVALUATIONS

        def less(unit: Array, removed: Array) -> Array:
            sums, total = (x[0].astype(dtype) for x in whole.around(unit[None]))
            exact = self.finish(sums - removed, total - size)
            if dtype != FLOAT32 or not many:
                return exact
            # Float32 cannot resolve the difference that one row in so many makes.
            slope = jax.jvp(self.finish, (sums, total), (-removed, jnp.float32(-size)))[1]
            return jnp.where(total <= MAX_EXACT_EVALUATIONS, exact, slope)

        removed = take(self.terms, groups).sum(1)
        return jax.vmap(less)(groups[:, 0], removed).reshape(len(groups), -1)
