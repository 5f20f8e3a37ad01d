"""The ways to turn a tile of resamples into replicates. Each gives one flat row a resample."""

import math
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.footprint import Footprint
from jaxboot._core.hardware import Hardware
from jaxboot._core.tiles import take
from jaxboot._core.trees import Layout, Tree, flatten, static
from jaxboot._core.types import FLOAT32, AnyArray, PyTree, Shape
from jaxboot.random import Noise
from jaxboot.stats import Moment, Statistic
from jaxboot.weights import Design, Scheme, count

# What one weight costs an arbitrary function, roughly, in weights of a fused mean.
_COST_OF_A_FUNCTION = 16
MAX_EXACT_EVALUATIONS = 2048


class Replicator(Tree):
    @property
    def cost(self) -> int:
        """The work of one resample, in weights of a fused mean."""
        raise NotImplementedError

    def tile_size(self, hardware: Hardware) -> int:
        return max(hardware.stored_tile * _COST_OF_A_FUNCTION // self.cost, 1)

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        raise NotImplementedError

    def row_shape(self, num_outputs: int) -> Shape:
        return (num_outputs,)

    def without(self, groups: Array) -> Array:
        """The statistic of the data less the units in each row of ``groups``."""
        raise NotImplementedError

    def cost_without(self, group_size: int) -> int:
        return self.cost

    def calls_at_once(self, hardware: Hardware) -> int:
        """As far as the statistic's own temporaries allow."""
        return hardware.temporaries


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


class FromSums(Replicator):
    """A moment statistic: the scheme supplies weighted sums, by whatever way is fastest."""

    scheme: Scheme
    terms: AnyArray
    finish: Finisher
    sums: AnyArray  # of the data itself

    @property
    def cost(self) -> int:
        width = self.terms.shape[1]
        return self.scheme.size * min(width, 4 + width // 16) + 64 * width

    def tile_size(self, hardware: Hardware) -> int:
        return self.scheme.resamples_a_tile(self.terms.shape[1], hardware)

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        sums, totals = self.scheme.sums(noise, self.terms, hardware)
        return jax.vmap(self.finish)(sums, totals).reshape(len(noise), -1)

    def cost_without(self, group_size: int) -> int:
        return 64 * group_size * self.terms.shape[1]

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
    levels: tuple[float, ...] = static()

    @property
    def cost(self) -> int:
        return 128 * len(self.levels)

    def tile_size(self, hardware: Hardware) -> int:
        return hardware.rejection_tile

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        rising, place = np.unique(self.levels, return_inverse=True)
        ranks = self.scheme.quantile_ranks(noise, tuple(rising.tolist()))
        low, high = (take(self.values, rank) for rank in ranks)
        fraction = (rising * (self.scheme.size - 1) % 1).astype(self.values.dtype)
        return (low + fraction[None] * (high - low))[:, place]


class FromWeights(Replicator):
    """Any weighted statistic, mapped over a tile of weights."""

    design: Design
    statistic: Statistic
    constants: PyTree
    prepared: PyTree
    dtype: np.dtype = static()
    footprint: Footprint = static(default=Footprint(0, 0))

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
            return self.of(kept + jnp.searchsorted(passed, kept, side="right").astype(jnp.int32))

        return jax.vmap(all_but)(groups)
