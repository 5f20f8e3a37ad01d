"""The Bayesian bootstrap within segments."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.execution.hardware import Hardware, stored
from jaxboot._core.execution.loops import fori_loop
from jaxboot._core.execution.tiles import add_up, take
from jaxboot._core.grouping import group_sums
from jaxboot.random import Address, Noise, Purpose, to_exponential, unboosted_gamma
from jaxboot.weights._scheme import Switches, stored_lanes
from jaxboot.weights._segments import Segment, Segments


class SegmentDirichlet(Segments):
    """Each observation has an Exp(1) weight, and each segment's are scaled to its total.

    A heavy unit of f observations gets their sum, a Gamma(f). One weight times f would vary
    too much.
    """

    _switches = Switches(smooth=True, pads=True, extra_cost=8)

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        segments, parts = self._every_segment(noise), []
        if self.heavy is not None:
            gammas = self._all_heavy(noise, segments, dtype)
            parts.append(group_sums(gammas, self.heavy.units, self.size))
        if self.light is not None:
            parts.append(self._light_weights(noise, segments).astype(dtype))
        draws = add_up(parts)
        sums = group_sums(draws, self.strata, self.num_strata)
        factors = segments.total.astype(dtype) / jnp.where(sums > 0, sums, 1)
        return (draws * (factors if self.num_strata == 1 else take(factors, self.strata))).T

    def _light_weights(self, noise: Noise, segments: Segment) -> Array:
        """Give each unit the sum of its light observations' weights, a column a resample."""
        owners, places, exists = jnp.asarray(self.strata), self.places, self._present
        if self.frequencies is not None:
            owners = take(owners, self.light.units)
            numbers = lax.iota(jnp.int32, len(owners))
            places = numbers - take(self.light.starts, owners)
            exists = numbers < self.light.lengths.sum()
        own, places = segments.each(owners), jnp.asarray(places)[:, None]

        def draw() -> Array:
            word = Address(own.stream, noise.lanes, places).word(Purpose.WEIGHT, 0, own.number)
            return jnp.where(exists[:, None] & own.keeps(places), to_exponential(word), 0)

        if self.frequencies is None:
            return stored(draw)
        return group_sums(stored(draw), self.light.units, self.size)

    def _heavy_weight(
        self, noise: Noise, segment: Segment, cells: Array, dtype: DTypeLike
    ) -> Array:
        mass = self._remaining(segment, take(self.heavy.units, cells)).astype(dtype)
        address = Address(segment.stream, noise.lanes, take(self.heavy.columns, cells)[..., None])
        return jnp.where(mass > 0, unboosted_gamma(address, mass), 0)

    def _all_heavy(self, noise: Noise, segments: Segment, dtype: DTypeLike) -> Array:
        cells = lax.iota(jnp.int32, len(self.heavy.units))
        own = segments.each(take(self.strata, self.heavy.units))
        weights = self._heavy_weight(noise, own, cells, dtype)
        return jnp.where(cells[:, None] < self.heavy.bounds[-1], weights, 0)

    def _light_sums(self, noise: Noise, terms: Array, segment: Segment, quads: Array) -> Array:
        """Weigh a table whose last column is of ones. Two sums come as one complex number."""
        words = Address(segment.stream, noise.lanes, quads).words(Purpose.WEIGHT, segment.number)
        places = [4 * quads + j for j in range(4)]
        rows = [terms.at[segment.start + place].get(mode="clip") for place in places]

        def weights() -> list[Array]:
            pairs = zip(words, places, strict=True)
            return [jnp.where(segment.keeps(i), to_exponential(word), 0) for word, i in pairs]

        def sums(lanes: list[Array], column: int) -> Array:
            pairs = zip(lanes, rows, strict=True)
            return add_up(lane.astype(terms.dtype) * row[..., column] for lane, row in pairs)

        if terms.shape[1] == 2:  # a CPU fusion has one output, so this hashes only once
            return lax.complex(sums(weights(), 0), sums(weights(), 1))[..., None]
        pairs = zip(stored_lanes(weights), rows, strict=True)
        return add_up(lane.astype(terms.dtype)[..., None] * row for lane, row in pairs)

    def _sums_of_segment(self, noise: Noise, terms: Array, light: Array, number: Array) -> Array:
        segment = self._segment(noise, number)
        sums = jnp.zeros((len(noise), terms.shape[1] + 1), terms.dtype)

        def add_heavy(cell: Array, sums: Array) -> Array:
            row = _with_ones(take(terms, take(self.heavy.units, cell)))
            return sums + self._heavy_weight(noise, segment, cell, terms.dtype)[:, None] * row

        if self.light is not None:
            sums_of = partial(self._light_sums, noise, light)
            like = lax.complex(sums[:, :1], sums[:, 1:]) if terms.shape[1] == 1 else sums
            sums = _as_real(self._slabs_in_turn(sums_of, segment, segment.length.max(), like))
        if self.heavy is not None:
            first, last = take(self.heavy.bounds, number), take(self.heavy.bounds, number + 1)
            sums = fori_loop(first, last, add_heavy, sums)
        return _scaled(sums, segment.total)

    def _light_table(self, terms: Array) -> Array:
        return _with_ones(super()._light_table(terms))

    def _sums_at_once(self, noise: Noise, terms: Array, light: Array, hardware: Hardware) -> Array:
        segments, parts = self._every_segment(noise), []
        if self.heavy is not None:
            gammas = self._all_heavy(noise, segments, terms.dtype)
            parts.append(self._heavy_sums(gammas, _with_ones(terms)))
        if self.light is not None:
            sums_of = partial(self._light_sums, noise, light)
            values = 2 * len(noise) * light.shape[1]
            parts.append(_as_real(self._slabs_at_once(sums_of, segments, values, hardware)))
        return _scaled(add_up(parts), segments.total)


def _with_ones(terms: Array) -> Array:
    return jnp.concatenate([terms, jnp.ones_like(terms[..., :1])], -1)


def _as_real(sums: Array) -> Array:
    return jnp.concatenate([sums.real, sums.imag], -1) if jnp.iscomplexobj(sums) else sums


def _scaled(sums: Array, total: Array) -> Array:
    """Scale sums, the last of which is of the weights, so that the weights add up to ``total``."""
    weight = sums[..., -1:]
    return sums[..., :-1] * (total.astype(sums.dtype)[..., None] / jnp.where(weight > 0, weight, 1))
