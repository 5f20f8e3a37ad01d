"""The classical bootstrap of so many units that looking rows up would miss the cache."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.execution.hardware import Hardware, stored
from jaxboot._core.execution.tiles import add_up, ceil_div, even_split, sum_blocks, take
from jaxboot.random import Address, Noise, Purpose
from jaxboot.weights._counts import most_lacking, packed_counts, poisson_counts, poisson_tails
from jaxboot.weights._dirichlet import Dirichlet, sums_over_lanes
from jaxboot.weights._multinomial import Multinomial
from jaxboot.weights._scheme import stored_lanes

LONG = 2**16


class LongMultinomial(Multinomial):
    """It draws what ``Counts`` does, and sums the rows in their order as the Bayesian one does."""

    _capacity_for_sums = Dirichlet._capacity_for_sums  # type: ignore[assignment]
    _takes_small_steps = Dirichlet._takes_small_steps  # type: ignore[assignment]
    _resamples_a_tile = Dirichlet._resamples_a_tile  # type: ignore[assignment]

    def _top_ups(self, noise: Noise, lacking: Array, quads: Array) -> list[tuple[Array, Array]]:
        """For each draw of a quad: the unit that it picks, and whether it is still needed."""
        picks = partial(self._lanes, noise.stream, noise.lanes, quads[:, None], Purpose.TOP_UP)
        lanes = enumerate(stored_lanes(picks))
        return [(units, 4 * quads[:, None] + j < lacking) for j, units in lanes]

    @property
    def _num_top_up_quads(self) -> int:
        return ceil_div(int(most_lacking(np.float64(self.size))), 4)

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        tails = poisson_tails(self._num_units)
        quads = lax.iota(jnp.int32, ceil_div(self.size, 4))[:, None]

        def packed() -> Array:
            counts = poisson_counts(Address(noise.stream, noise.lanes, quads), 0, tails)
            return packed_counts(counts, quads, lambda places: places < self._num_units)

        counts = stored(packed).T[..., None] >> 8 * lax.iota(jnp.int32, 4) & 255
        counts = counts.reshape(len(noise), -1)[:, : self.size]
        lacking, flat = self._num_units - counts.sum(1, dtype=jnp.int32), counts.ravel()
        row_starts = self.size * lax.iota(jnp.int32, len(noise))
        top_ups = self._top_ups(noise, lacking, lax.iota(jnp.int32, self._num_top_up_quads))
        for units, is_needed in top_ups:
            flat = flat.at[(row_starts + units).ravel()].add(is_needed.ravel().astype(jnp.int32))
        return flat.reshape(counts.shape)

    def sums(self, noise: Noise, terms: Array, hardware: Hardware) -> tuple[Array, Array]:
        tails = poisson_tails(self._num_units)

        def weights_of(quads: Array) -> list[Array]:
            counts = poisson_counts(Address(noise.stream, noise.lanes, quads[:, None]), 0, tails)
            return [count.astype(jnp.float32) for count in counts]

        sums = sums_over_lanes(weights_of, len(noise), terms, hardware, self)
        lacking = self._num_units - sums[:, -1].round().astype(jnp.int32)
        most = max(hardware.stored_tile // (4 * len(noise) * terms.shape[1]), 1)
        blocks, length = even_split(self._num_top_up_quads, most)

        def block(number: Array) -> Array:
            quads = (number * length).astype(jnp.int32) + lax.iota(jnp.int32, length)
            rows = (
                jnp.where(is_needed[..., None], take(terms, units), 0)
                for units, is_needed in self._top_ups(noise, lacking, quads)
            )
            return add_up(rows).sum(0)

        count = ceil_div(lacking.max(), 4 * length) if self._stops_early else blocks
        whole = sums[:, :-1] + sum_blocks(block, count, sums[:, :-1], few=True)
        return whole, jnp.full(len(noise), self._num_units, terms.dtype)
