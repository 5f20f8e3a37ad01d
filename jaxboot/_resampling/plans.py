"""The ways to turn a tile of resamples into replicates. Each gives one flat row a resample."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._backend import Hardware, pytree, static
from jaxboot._footprint import Footprint
from jaxboot._layout import flatten
from jaxboot._resampling.statistics import UserStatistic
from jaxboot.stats._base import Moment, Statistic
from jaxboot.weights._design import Design
from jaxboot.weights._scheme import Scheme, take

# What one weight costs an arbitrary function, roughly, in weights of a fused mean.
_COST_OF_A_FUNCTION = 16


class Plan:
    @property
    def cost(self) -> int:
        """The work of one resample, in weights of a fused mean."""
        raise NotImplementedError

    def tile_size(self, hardware: Hardware) -> int:
        return max(hardware.stored_tile * _COST_OF_A_FUNCTION // self.cost, 1)

    def replicates(self, stream: Array, resamples: Array, hardware: Hardware) -> Array:
        raise NotImplementedError


@pytree
class Finisher:
    """Finishes a moment statistic from one flat row of sums."""

    statistic: Moment = static()
    shapes: tuple[tuple[int, ...], ...] = static()
    last_is_total: bool = static()  # a unit that is not one row carries its own size
    constants: Any

    def __call__(self, sums: Array, total: Array) -> Array:
        if self.last_is_total:
            sums, total = sums[:-1], sums[-1]
        parts = jnp.split(sums / total, np.cumsum([math.prod(s) for s in self.shapes])[:-1])
        means = tuple(part.reshape(s) for part, s in zip(parts, self.shapes, strict=True))
        constants = jax.tree.map(lambda array: array.astype(sums.dtype), self.constants)
        return self.statistic.finish(constants, means, total)


@pytree
class SumsPlan(Plan):
    """A moment statistic: the scheme supplies weighted sums, by whatever way is fastest."""

    scheme: Scheme
    terms: Array
    finish: Finisher

    @property
    def cost(self) -> int:
        width = self.terms.shape[1]
        return self.scheme.size * min(width, 4 + width // 16) + 64 * width

    def tile_size(self, hardware: Hardware) -> int:
        return self.scheme.resamples_a_tile(self.terms.shape[1], hardware)

    def replicates(self, stream: Array, resamples: Array, hardware: Hardware) -> Array:
        sums, totals = self.scheme.sums(stream, resamples, self.terms, hardware)
        return jax.vmap(self.finish)(sums, totals).reshape(len(resamples), -1)


@pytree
class RanksPlan(Plan):
    """Quantiles of one sorted column, from ranks that are drawn with no weights."""

    scheme: Any
    values: Array
    levels: tuple[float, ...] = static()

    @property
    def cost(self) -> int:
        return 128 * len(self.levels)

    def tile_size(self, hardware: Hardware) -> int:
        return hardware.rejection_tile

    def replicates(self, stream: Array, resamples: Array, hardware: Hardware) -> Array:
        rising, place = np.unique(self.levels, return_inverse=True)
        dtype = self.values.dtype
        ranks = self.scheme.quantile_ranks(stream, resamples, tuple(rising.tolist()))
        low, high = (take(self.values, rank) for rank in ranks)
        fraction = (rising * (self.scheme.size - 1) % 1).astype(dtype)
        return (low + fraction[None] * (high - low))[:, place]


@pytree
class Prepared:
    """A built-in statistic as a function of its prepared data and weights."""

    statistic: Statistic = static()
    weighted = True

    def __call__(self, data: tuple[Any, Any], weights: Array) -> Array:
        return self.statistic.evaluate(*data, weights)


@pytree
class FunctionPlan(Plan):
    """Any function, mapped over a tile of weights or, if it is plain, of resampled rows."""

    design: Design
    function: Prepared | UserStatistic
    data: Any
    dtype: Any = static()
    footprint: Footprint = static(default=Footprint(0, 0))

    @property
    def longest_array(self) -> int:
        return max(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves((self.data, self.design)))

    @property
    def cost(self) -> int:
        return max(_COST_OF_A_FUNCTION * self.longest_array, self.footprint.work)

    def tile_size(self, hardware: Hardware) -> int:
        by_data, by_time = hardware.stored_tile // self.longest_array, hardware.call // self.cost
        return max(min(by_data, by_time, self.footprint.calls_at_once(hardware)), 1)

    def row_weights(self, unit_weights: Array) -> Array:
        weights = self.design.row_weights(unit_weights)
        return weights.astype(self.dtype) if weights.dtype.kind == "f" else weights

    def of_weights(self, unit_weights: Array) -> Array:
        return flatten(self.function(self.data, self.row_weights(unit_weights)), self.dtype)

    def of_units(self, units: Array) -> Array:
        rows = self.design.row_indices(units)
        resample = jax.tree.map(lambda array: take(array, rows), self.data)
        return flatten(self.function(resample, None), self.dtype)  # type: ignore[arg-type]

    def replicates(self, stream: Array, resamples: Array, hardware: Hardware) -> Array:
        scheme = self.design.scheme
        if self.function.weighted:
            return jax.vmap(self.of_weights)(scheme.weights(stream, resamples, self.dtype))
        return jax.vmap(self.of_units)(scheme.indices(stream, resamples))
