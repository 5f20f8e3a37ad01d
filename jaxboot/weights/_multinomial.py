"""The classical bootstrap: as many draws with replacement as there are units."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.hardware import Hardware, matmul, stored
from jaxboot._core.loops import fori_loop
from jaxboot._core.tiles import add_up, ceil_div, even_split, long_product, sum_blocks, take
from jaxboot.random import Address, Noise, Purpose, gamma_at, index_below, to_index
from jaxboot.weights._scheme import Scheme, stored_lanes

_DRAWS_A_SCATTER = 2**18
_TINY = 12


class Multinomial(Scheme):
    plain = draws_ranks = True

    def _lanes(self, stream: Array, resamples: Array, groups: Array) -> list[Array]:
        """Draws ``4 * group`` to ``4 * group + 3``."""
        words = Address(stream, resamples, groups).words(Purpose.INDEX)
        return [to_index(words[j], words[(j + 1) % 4], self.size, self.size) for j in range(4)]

    def indices(self, noise: Noise) -> Array:
        return noise.integers(self.size, (len(noise), self.size))

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        return self._counts(noise.stream, noise.lanes, jnp.int32)

    def _counts(self, stream: Array, resamples: Array, dtype: DTypeLike) -> Array:
        blocks, length = even_split(ceil_div(self.size, 4), _DRAWS_A_SCATTER // 4)
        cells = len(resamples) * self.size
        row_starts = self.size * lax.iota(jnp.int32, len(resamples))[:, None]

        def add_block(number: Array, counts: Array) -> Array:
            groups = (jnp.int32(number) * length + lax.iota(jnp.int32, length))[None]

            def places() -> list[Array]:
                lanes = enumerate(self._lanes(stream, resamples[:, None], groups))
                return [
                    jnp.where(4 * groups + j < self.size, row_starts + lane, cells)
                    for j, lane in lanes
                ]

            # One flat scatter is faster than a batch of them.
            for lane in stored_lanes(places):
                counts = counts.at[lane.ravel()].add(1, mode="drop", wrap_negative_indices=False)
            return counts

        return fori_loop(0, blocks, add_block, jnp.zeros(cells, dtype)).reshape(-1, self.size)

    def _gathers(self, num_terms: int) -> bool:
        """Counting costs as much as three gathers."""
        return num_terms <= 2

    def resamples_a_tile(self, num_terms: int, hardware: Hardware) -> int:
        if self._gathers(num_terms):
            return hardware.tile_for(num_terms) // min(self.size, 512)
        return super().resamples_a_tile(num_terms, hardware)

    def sums(self, noise: Noise, terms: Array, hardware: Hardware) -> tuple[Array, Array]:
        stream, resamples = noise.stream, noise.lanes
        num_terms, totals = terms.shape[1], jnp.full(len(resamples), self.size, terms.dtype)
        if self.size <= _TINY:
            # Counting gives a tiny sample's many equal resamples equal sums, in whatever order
            # their rows were drawn. Comparisons count faster here than a scatter does.
            units = lax.iota(jnp.int32, self.size)[:, None]
            drawn = stored(lambda: index_below(self.size, self.size, stream, resamples, units))
            counts = add_up((row[None] == units).astype(terms.dtype) for row in drawn)
            return matmul(terms.T, counts).T, totals
        if not self._gathers(num_terms):
            return long_product(self._counts(stream, resamples, terms.dtype), terms), totals
        most_groups = min(
            hardware.tile_for(num_terms) // (4 * len(resamples)), hardware.longest_sum // 4
        )
        blocks, length = even_split(ceil_div(self.size, 4), most_groups)

        def fused_block(number: Array) -> Array:
            # A GPU fuses a hash into one gather, but would store it for the sake of four.
            draws = 4 * number * length + lax.iota(jnp.int32, 4 * length)
            indices = index_below(self.size, self.size, stream, resamples[:, None], draws)
            drawn = jnp.where((draws < self.size)[None, :, None], take(terms, indices), 0)
            return drawn.sum(1)

        def stored_block(number: Array) -> Array:
            groups = (number * length + lax.iota(jnp.int32, length))[:, None]

            def gathered(column: int) -> Array:
                # Sliced in here, the column fuses with the gather and is never copied.
                lanes = self._lanes(stream, resamples, groups)
                drawn = [take(terms[:, column], lane) for lane in lanes]
                if 4 * blocks * length > self.size:
                    drawn = [jnp.where(4 * groups + j < self.size, drawn[j], 0) for j in range(4)]
                return add_up(drawn)

            return jnp.stack([stored(partial(gathered, k)).sum(0) for k in range(num_terms)], 1)

        block = fused_block if hardware.fuses_reductions else stored_block
        sums = sum_blocks(block, blocks, jnp.zeros((len(resamples), num_terms), terms.dtype))
        return sums, totals

    def quantile_ranks(self, noise: Noise, levels: tuple[float, ...]) -> tuple[Array, Array]:
        """A resample's sorted indices are ``size`` times sorted uniform draws, with gamma gaps."""
        positions = [level * (self.size - 1) for level in levels]
        below, above = (np.array([side(p) for p in positions]) for side in (math.floor, math.ceil))
        wanted = np.union1d(below, above)
        shapes = np.diff(wanted, prepend=-1, append=self.size)
        address = Address(noise.stream, noise.lanes, lax.iota(jnp.uint32, len(shapes))[:, None])
        gaps = gamma_at(address, jnp.asarray(shapes, jnp.float32)[:, None])
        gaps *= self.size / gaps.sum(0, keepdims=True)
        # Counting from the nearer end keeps extreme ranks exact in float32.
        from_bottom = jnp.cumsum(gaps, 0)[:-1].astype(jnp.int32)
        from_top = self.size - 1 - lax.cumsum(gaps, reverse=True)[1:].astype(jnp.int32)
        ranks = jnp.where((2 * wanted < self.size)[:, None], from_bottom, from_top)
        ranks = jnp.clip(ranks, 0, self.size - 1)
        return ranks[np.searchsorted(wanted, below)].T, ranks[np.searchsorted(wanted, above)].T
