"""The ways to turn a tile of resamples into replicates. Each gives one flat row a resample."""

import math
import threading
from dataclasses import field
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.capacity import padded, roomy_capacity
from jaxboot._core.footprint import Footprint
from jaxboot._core.hardware import Hardware
from jaxboot._core.mode import Mode
from jaxboot._core.settings import entry_point
from jaxboot._core.tiles import ceil_div, take
from jaxboot._core.trees import Layout, Tree, flatten, static
from jaxboot._core.types import FLOAT32, AnyArray, PyTree, Shape
from jaxboot.random import Noise
from jaxboot.stats import Moment, Statistic, aligned
from jaxboot.weights import Design, Scheme, count

# What one weight costs an arbitrary function, roughly, in weights of a fused mean.
_COST_OF_A_FUNCTION = 16
MAX_EXACT_EVALUATIONS = 2048
_TILE = 256
# Two batched LAPACK calls side by side can deadlock in jaxlib 0.10.
_ONE_AT_A_TIME = threading.Lock()


class Replicator(Tree):
    one_core = False  # whether a call keeps to one core, and leaves the rest to other calls
    compiles_for_each_shape = False
    width = 1  # of its output, if that is wider than the statistic
    memory = 1  # values that the statistic itself holds, for one resample

    @property
    def cost(self) -> int:
        """The work of one resample, in weights of a fused mean."""
        raise NotImplementedError

    def tile_size(self, hardware: Hardware) -> int:
        return max(hardware.stored_tile * _COST_OF_A_FUNCTION // self.cost, 1)

    def tile_for(self, count: int, hardware: Hardware) -> int:
        """For a kernel that takes ``count`` as an argument, and so should seldom depend on it."""
        return min(self.tile_size(hardware), _TILE)

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        raise NotImplementedError

    @property
    def alone(self) -> "Replicator":
        """The one that makes the replicates, if this does more."""
        return self

    def finished(self, part: np.ndarray) -> np.ndarray:
        """What is left for the host to do with some of its output, resamples last."""
        return part

    def row_shape(self, num_outputs: int) -> Shape:
        return (num_outputs,)

    def without(self, groups: Array) -> Array:
        """The statistic of the data less the units in each row of ``groups``."""
        raise NotImplementedError

    def cost_without(self, group_size: int) -> int:
        return self.cost

    def jackknife(self, groups: AnyArray) -> "Replicator":
        return Jackknife(self, groups)

    def calls_at_once(self, hardware: Hardware) -> int:
        """As far as the statistic's own temporaries allow."""
        return hardware.temporaries


class Jackknife(Replicator):
    """Replicate ``r`` is the statistic without the units in row ``r`` of ``groups``."""

    inner: Replicator
    groups: AnyArray

    @property
    def cost(self) -> int:
        return self.inner.cost_without(self.groups.shape[1])

    def tile_size(self, hardware: Hardware) -> int:
        return min(super().tile_size(hardware), self.inner.calls_at_once(hardware))

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        return self.inner.without(self.groups.at[noise.lanes].get(mode="clip"))


class Finisher(Tree):
    """Finishes a moment statistic from one flat row of sums."""

    statistic: Moment
    shapes: tuple[Shape, ...] = static()
    last_is_total: bool  # a unit that is not one row carries its own size
    constants: PyTree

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
        step = max(min(2**15 // sums.shape[1], 4 * _TILE), 1)
        with _ONE_AT_A_TIME, jax.enable_x64(True), jax.default_device(None):
            starts = range(0, len(sums), step)
            blocks = ([padded(x[i : i + step], step, x[i]) for x in (sums, totals)] for i in starts)
            return np.concatenate([np.asarray(_finish_rows(self, *block)) for block in blocks])[
                : len(sums)
            ]


@jax.jit
def _finish_rows(finish: Finisher, sums: Array, totals: Array) -> Array:
    return jax.vmap(finish)(sums, totals.astype(sums.dtype))


class FromSums(Replicator):
    """A moment statistic: the scheme supplies weighted sums, by whatever way is fastest."""

    scheme: Scheme
    terms: AnyArray
    finish: Finisher
    sums: AnyArray  # of the data itself, if there is to be a jackknife
    finishes_on_host: bool = False
    one_core = True

    @property
    def cost(self) -> int:
        width = self.terms.shape[1]
        return (
            int(self.scheme.num_units) * (min(width, 4 + width // 16) + self.scheme.extra_cost)
            + 64 * width
        )

    def tile_size(self, hardware: Hardware) -> int:
        return self.scheme.resamples_a_tile(self.terms.shape[1], hardware)

    def tile_for(self, count: int, hardware: Hardware) -> int:
        least = _TILE if self.scheme.takes_small_steps(self.terms.shape[1]) else 2 * _TILE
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


class FromRanks(Replicator):
    """Quantiles of one sorted column, from ranks that are drawn with no weights."""

    scheme: Scheme
    values: AnyArray
    law: PyTree
    fractions: AnyArray  # of the way from the lower value to the higher
    places: AnyArray  # of the statistic's levels among the rising ones
    one_core = True

    @classmethod
    def of(
        cls, scheme: Scheme, values: AnyArray, levels: tuple[float, ...], mode: Mode
    ) -> "FromRanks":
        rising, places = np.unique(levels, return_inverse=True)
        law, fractions = (
            scheme.rank_law(rising),
            (rising * (scheme.size - 1) % 1).astype(values.dtype),
        )
        if mode.eager:
            capacity = roomy_capacity(scheme.size, (2**16, 2**20))
            scheme, values = scheme.padded(capacity, mode.hardware), padded(values, capacity)
        return cls(scheme, values, law, fractions, places.astype(np.int32))

    @property
    def cost(self) -> int:
        return 128 * len(self.places)

    def tile_size(self, hardware: Hardware) -> int:
        return hardware.rejection_tile

    def tile_for(self, count: int, hardware: Hardware) -> int:
        return 4 * _TILE

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        low, high = (
            take(self.values, rank) for rank in self.scheme.quantile_ranks(noise, self.law)
        )
        return take((low + self.fractions[None] * (high - low)).T, self.places).T


class FromWeights(Replicator):
    """Any weighted statistic, mapped over a tile of weights."""

    design: Design
    statistic: Statistic
    constants: PyTree
    prepared: PyTree
    dtype: np.dtype = static()
    footprint: Footprint = static(default=Footprint(0, 0))

    @property
    def memory(self) -> int:  # type: ignore[override]
        return max(self.footprint.memory, self.longest_array)

    @property
    def observed(self) -> AnyArray:
        """The data itself, in the form that ``draw`` gives a resample."""
        return self.design.scheme.observed

    @property
    def longest_array(self) -> int:
        return max(math.prod(np.shape(x)) for x in jax.tree.leaves((self.prepared, self.design)))

    @property
    def cost(self) -> int:
        return max(_COST_OF_A_FUNCTION * self.longest_array, self.footprint.work)

    def tile_size(self, hardware: Hardware) -> int:
        by_data, by_time = hardware.stored_tile // self.longest_array, hardware.call // self.cost
        return max(min(by_data, by_time, self.calls_at_once(hardware)), 1)

    def calls_at_once(self, hardware: Hardware) -> int:
        return self.footprint.calls_at_once(hardware)

    def draw(self, noise: Noise) -> Array:
        return self.design.scheme.weights(noise, self.dtype)

    def row_weights(self, unit_weights: AnyArray) -> AnyArray:
        weights = self.design.row_weights(unit_weights)
        return weights.astype(self.dtype) if weights.dtype.kind == "f" else weights

    def of(self, resample: Array) -> Array:
        weights = self.row_weights(resample)
        return flatten(self.statistic.evaluate(self.constants, self.prepared, weights), self.dtype)

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        return jax.vmap(self.of)(self.draw(noise))

    def without(self, groups: Array) -> Array:
        scheme = self.design.scheme
        return jax.vmap(self.of)(scheme.observed[None] - count(groups, scheme.size))


class FromRows(FromWeights):
    """A plain function, mapped over a tile of resampled rows."""

    def draw(self, noise: Noise) -> Array:
        return self.design.scheme.indices(noise)

    @property
    def observed(self) -> AnyArray:
        return np.arange(self.design.scheme.size, dtype=np.int32)

    def row_weights(self, unit_weights: AnyArray) -> None:
        return None

    def of(self, resample: Array) -> Array:
        rows = self.design.row_indices(resample)
        data = jax.tree.map(lambda array: take(array, rows), self.prepared)
        return flatten(self.statistic.evaluate((), data, cast(Array, None)), self.dtype)

    def without(self, groups: Array) -> Array:
        def all_but(group: Array) -> Array:
            kept = lax.iota(jnp.int32, self.design.scheme.size - len(group))
            passed = jnp.sort(group) - lax.iota(jnp.int32, len(group))
            method = "compare_all" if len(group) <= 16 else "scan"
            return self.of(
                kept + jnp.searchsorted(passed, kept, "right", method=method).astype(jnp.int32)
            )

        return jax.vmap(all_but)(groups)


class AllInOne(Replicator):
    """The replicates, the estimate or the jackknife, so that a user's function compiles once."""

    inner: FromWeights
    groups: AnyArray  # None if there is to be no jackknife
    task: AnyArray = field(default=np.int32(0))
    compiles_for_each_shape = True

    @property
    def cost(self) -> int:
        return self.inner.cost

    @property
    def memory(self) -> int:  # type: ignore[override]
        return self.inner.memory

    def tile_size(self, hardware: Hardware) -> int:
        return self.inner.tile_size(hardware)

    @property
    def alone(self) -> Replicator:
        return self.inner

    def estimate(self) -> Replicator:
        return self._replace(task=np.int32(1))

    def jackknife(self, groups: AnyArray) -> Replicator:
        return (
            self.inner.jackknife(groups) if self.groups is None else self._replace(task=np.int32(2))
        )

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        tasks = [
            lambda: self.inner.replicates(noise, hardware),
            lambda: jnp.tile(self.inner.of(jnp.asarray(self.inner.observed)), (len(noise), 1)),
            lambda: Jackknife(self.inner, self.groups).replicates(noise, hardware),
        ]
        return lax.switch(self.task, tasks[: 2 if self.groups is None else 3])
