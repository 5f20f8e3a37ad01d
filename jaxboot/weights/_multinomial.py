"""The classical bootstrap: as many draws with replacement as there are units."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.execution.capacity import roomy_capacity, tight_capacity
from jaxboot._core.execution.hardware import CPU, Hardware, current_hardware, matmul, stored
from jaxboot._core.execution.loops import fori_loop
from jaxboot._core.execution.tiles import (
    SLAB,
    add_up,
    ceil_div,
    even_split,
    long_product,
    sum_blocks,
    sum_slabs,
    take,
)
from jaxboot._core.types import AnyArray, PyTree
from jaxboot.random import Address, Noise, Purpose, index_below, to_index, unboosted_gamma
from jaxboot.weights._scheme import Scheme, Switches, count, stored_indices, stored_lanes

_DRAWS_A_SCATTER = 2**18
_TINY = 12


def _draws_a_block(num_terms: int, hardware: Hardware) -> int:
    """A GPU holds their indices, so its tile is halved."""
    return hardware.tile_for(num_terms) // (1 + hardware.fuses_reductions)


class Multinomial(Scheme):
    _switches = Switches(plain=True, draws_ranks=True, pads=True)

    def _lanes(
        self, stream: AnyArray, resamples: Array, groups: Array, purpose: Purpose = Purpose.INDEX
    ) -> list[Array]:
        """Draws ``4 * group`` to ``4 * group + 3``."""
        words = Address(stream, resamples, groups).words(purpose)
        size = self._num_units
        return [to_index(words[j], words[(j + 1) % 4], size, self.size) for j in range(4)]

    def indices(self, noise: Noise) -> Array:
        address = noise.address((len(noise), self.size))
        return stored(lambda: index_below(self._num_units, self.size, *address))

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        return self._counts(noise.stream, noise.lanes, jnp.int32)

    def _counts(self, stream: AnyArray, resamples: Array, dtype: DTypeLike) -> Array:
        if current_hardware().fuses_reductions:
            # One scatter with the hash fused into it makes one pass over the counts, not four.
            draws = lax.iota(jnp.int32, self.size)
            indices = index_below(self._num_units, self.size, stream, resamples[:, None], draws)
            return count(indices, self.size, self._used).astype(dtype)
        blocks, length = self._blocks(_DRAWS_A_SCATTER // 4, least=128)
        cells = len(resamples) * self.size
        row_starts = self.size * lax.iota(jnp.int32, len(resamples))[:, None]

        def add_block(number: Array, counts: Array) -> Array:
            groups = (jnp.int32(number) * length + lax.iota(jnp.int32, length))[None]

            def places() -> list[Array]:
                lanes = enumerate(self._lanes(stream, resamples[:, None], groups))
                return [
                    jnp.where(4 * groups + j < self._num_units, row_starts + lane, cells)
                    for j, lane in lanes
                ]

            # One flat scatter is faster than a batch of them.
            for lane in stored_lanes(places):
                counts = counts.at[lane.ravel()].add(1, mode="drop", wrap_negative_indices=False)
            return counts

        return fori_loop(0, blocks, add_block, jnp.zeros(cells, dtype)).reshape(-1, self.size)

    def _gathers(self, num_terms: int, hardware: Hardware) -> bool:
        """On a CPU, counting costs as much as three gathers."""
        return num_terms <= max(hardware.fused_terms, 2)

    def _capacity_for_sums(self, num_terms: int, num_resamples: int, hardware: Hardware) -> int:
        if self.size <= _TINY:
            return roomy_capacity(self.size, (_TINY // 2, _TINY))
        if not hardware.stops_early:
            return tight_capacity(self.size, num_resamples)
        # An index takes more bits past the first of these, and a longer product past the second.
        steps = 2**12, 2**16 - 1, 2**20
        return (
            roomy_capacity(self.size, steps)
            if self._gathers(num_terms, hardware)
            else roomy_capacity(self.size)
        )

    def _takes_small_steps(self, num_terms: int) -> bool:
        return self._stops_early and self._gathers(num_terms, CPU)

    def _resamples_a_tile(self, num_terms: int, hardware: Hardware) -> int:
        if self._gathers(num_terms, hardware):
            return _draws_a_block(num_terms, hardware) // min(self.size, 512)
        return super()._resamples_a_tile(num_terms, hardware)

    def sums(self, noise: Noise, terms: Array, hardware: Hardware) -> tuple[Array, Array]:
        stream, resamples, size = noise.stream, noise.lanes, self._num_units
        num_terms, totals = terms.shape[1], jnp.full(len(resamples), self._num_units, terms.dtype)
        if self.size <= _TINY:
            # Counting gives a tiny sample's many equal resamples equal sums, in whatever order
            # their rows were drawn. Comparisons count faster here than a scatter does.
            units = lax.iota(jnp.int32, self.size)[:, None]
            drawn = stored(
                lambda: jnp.where(
                    units < size, index_below(size, self.size, stream, resamples, units), -1
                )
            )
            counts = add_up((row[None] == units).astype(terms.dtype) for row in drawn)
            return matmul(jnp.where(units < size, terms, 0).T, counts).T, totals
        if not self._gathers(num_terms, hardware):
            return self._product(self._counts(stream, resamples, terms.dtype), terms), totals
        if self._stops_early:
            return self._gather_slabs(noise, terms), totals
        most_groups = min(
            _draws_a_block(num_terms, hardware) // (4 * len(resamples)), hardware.longest_sum // 4
        )
        blocks, length = even_split(ceil_div(self.size, 4), most_groups)

        def fused_block(number: Array) -> Array:
            groups = (number * length + lax.iota(jnp.int32, length))[None]
            lanes = self._lanes(stream, resamples[:, None], groups)
            if self.size <= 2**16:
                # A GPU stores a hash that four gathers share, and these are half its size.
                lanes = stored(lambda: [lane.astype(jnp.uint16) for lane in lanes])
            drawn = (
                jnp.where((4 * groups + j < size)[..., None], take(terms, lanes[j]), 0)
                for j in range(4)
            )
            return add_up(drawn).sum(1)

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

    def _product(self, counts: Array, terms: Array) -> Array:
        if self._used is None:
            return long_product(counts, terms)
        blocks, length = self._blocks(2**13, 1, least=min(self.size // 2, 1024))

        def block(number: Array) -> Array:
            # The last block may step back to fit, so its rows are told by their numbers.
            start = jnp.minimum(number * length, self.size - length).astype(jnp.int32)
            rows = start + lax.iota(jnp.int32, length)[:, None]
            own = lax.dynamic_slice_in_dim(terms, start, length)
            own = jnp.where((rows >= number * length) & (rows < self._used), own, 0)
            return matmul(lax.dynamic_slice_in_dim(counts, start, length, axis=1), own)

        like = jnp.zeros((len(counts), terms.shape[1]), terms.dtype)
        return sum_blocks(block, blocks, like, few=self.size <= 2**18)

    def _gather_slabs(self, noise: Noise, terms: Array) -> Array:
        blocks, length = self._blocks(2 * SLAB // len(noise))
        dtype = jnp.result_type(terms.dtype, 1j) if terms.shape[1] == 2 else terms.dtype

        def slab(number: Array) -> Array:
            groups = ((number * length).astype(jnp.int32) + lax.iota(jnp.int32, length))[:, None]
            lanes = stored_indices(
                partial(self._lanes, noise.stream, noise.lanes, groups), self.size
            )
            sums = [
                add_up(
                    jnp.where(4 * groups + j < self._used, take(column, lanes[j]), 0)
                    for j in range(4)
                )
                for column in terms.T
            ]
            # One complex output keeps both sums in one fusion.
            return lax.complex(*sums) if len(sums) == 2 else sums[0]

        sums = sum_slabs(
            slab, blocks, self.size // (4 * length), jnp.zeros((length, len(noise)), dtype)
        )
        return jnp.stack([sums.real, sums.imag], 1) if terms.shape[1] == 2 else sums[:, None]

    def _rank_law(self, levels: np.ndarray) -> PyTree:
        """The gaps between the wanted order statistics, padded with zeros, and where each lies."""
        below, above = (side(levels * (self.size - 1)).astype(int) for side in (np.floor, np.ceil))
        wanted, room = np.union1d(below, above), 2 * len(levels)
        gaps = np.diff(wanted, prepend=-1, append=self.size)
        gaps = np.pad(gaps, (0, room + 1 - len(gaps))).astype(np.float32)
        in_lower_half = np.resize(2 * wanted < self.size, room)
        return gaps, in_lower_half, np.searchsorted(wanted, [below, above]).astype(np.int32)

    def _quantile_ranks(self, noise: Noise, law: PyTree) -> tuple[Array, Array]:
        """A resample's sorted indices are sorted uniform draws, scaled, with gamma gaps."""
        (shapes, in_lower_half, places), size = law, self._num_units
        address = Address(noise.stream, noise.lanes, lax.iota(jnp.uint32, len(shapes))[:, None])
        gaps = jnp.where(shapes[:, None] > 0, unboosted_gamma(address, shapes[:, None]), 0)
        gaps *= jnp.float32(size) / gaps.sum(0, keepdims=True)
        # Counting from the nearer end keeps extreme ranks exact in float32.
        from_bottom = jnp.cumsum(gaps, 0)[:-1].astype(jnp.int32)
        from_top = size - 1 - lax.cumsum(gaps, reverse=True)[1:].astype(jnp.int32)
        ranks = jnp.clip(jnp.where(in_lower_half[:, None], from_bottom, from_top), 0, size - 1)
        return take(ranks, places[0]).T, take(ranks, places[1]).T
