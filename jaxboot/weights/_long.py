"""The classical bootstrap of so many units that looking rows up would miss the cache.

Given their total, independent Poisson counts are multinomial. So each unit (a row or a cluster)
gets a Poisson count with a mean just under 1, and the rows can be summed in their order. The few
draws that are then lacking, the *top-ups*, pick units by index. A *quad* is four consecutive units,
or four consecutive draws, whose random words come from one hash.

A table of *terms* has a row for each unit, and a column for each quantity that a statistic sums.
The scheme may be padded to ``size`` units, so that other sizes share its compiled program, and
``_num_units`` counts the real ones. ``noise.lanes`` numbers the resamples of a batch.
"""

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

LONG = 2**16  # units, from which on this scheme takes the place of ``Multinomial``


class LongMultinomial(Multinomial):
    """Multinomial counts, as Poisson counts and top-ups. The bootstrap uses it for long data.

    Its sums run through the rows as the Bayesian bootstrap's do, so it is padded and batched alike.
    """

    _capacity_for_sums = Dirichlet._capacity_for_sums  # type: ignore[assignment]
    _takes_small_steps = Dirichlet._takes_small_steps  # type: ignore[assignment]
    _resamples_a_tile = Dirichlet._resamples_a_tile  # type: ignore[assignment]

    def _top_ups(self, noise: Noise, lacking: Array, quads: Array) -> list[tuple[Array, Array]]:
        """Draw these quads of top-ups, for resamples that are ``lacking`` so many draws each.

        Return four pairs, one for each draw of a quad: the unit that it picks, and whether it is
        still needed. Each array has shape (quads, resamples). ``weights`` and ``sums`` add the
        needed ones to the Poisson counts, which brings each resample up to its full size.
        """
        # The inherited ``_lanes`` picks a uniform unit for each of a quad's four draws.
        picks = partial(self._lanes, noise.stream, noise.lanes, quads[:, None], Purpose.TOP_UP)
        lanes = enumerate(stored_lanes(picks))
        return [(units, 4 * quads[:, None] + j < lacking) for j, units in lanes]

    @property
    def _num_top_up_quads(self) -> int:
        """The most quads of top-ups that a resample may need.

        Compiled code has fixed shapes, so it makes room for this many. They fall short with a
        chance of about 2**-32.
        """
        return ceil_div(int(most_lacking(np.float64(self.size))), 4)

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        """Draw integer counts of shape (resamples, units).

        They serve a statistic that takes weights, and are the same resamples that ``sums`` adds up.
        """
        # These thresholds turn a random word into a Poisson count, by inversion.
        tails = poisson_tails(self._num_units)
        quads = lax.iota(jnp.int32, ceil_div(self.size, 4))[:, None]

        def packed() -> Array:
            """Draw each quad's four Poisson counts as the bytes of one word, with 0 for padding."""
            counts = poisson_counts(Address(noise.stream, noise.lanes, quads), 0, tails)
            return packed_counts(counts, quads, lambda places: places < self._num_units)

        # Each word holds the counts of a quad in its four bytes.
        words = stored(packed).T[..., None]
        by_quad = (words >> (8 * lax.iota(jnp.int32, 4))) & 255
        counts = by_quad.reshape(len(noise), -1)[:, : self.size]
        lacking = self._num_units - counts.sum(1, dtype=jnp.int32)
        flat = counts.ravel()
        row_starts = self.size * lax.iota(jnp.int32, len(noise))
        top_ups = self._top_ups(noise, lacking, lax.iota(jnp.int32, self._num_top_up_quads))
        for units, is_needed in top_ups:
            flat = flat.at[(row_starts + units).ravel()].add(is_needed.ravel().astype(jnp.int32))
        return flat.reshape(counts.shape)

    def sums(self, noise: Noise, terms: Array, hardware: Hardware) -> tuple[Array, Array]:
        """Return the weighted sums of ``terms``, and each resample's total weight.

        ``terms`` has shape (units, terms), and the sums (resamples, terms). They are the sums under
        the Poisson counts, plus the rows that the top-ups pick. A statistic such as a mean is
        finished from them.
        """
        tails = poisson_tails(self._num_units)

        def weights_of(quads: Array) -> list[Array]:
            """Draw these quads' Poisson counts, as four arrays of shape (quads, resamples)."""
            counts = poisson_counts(Address(noise.stream, noise.lanes, quads[:, None]), 0, tails)
            return [count.astype(jnp.float32) for count in counts]

        # This draws and sums a block of quads at a time. Its last column is the counts' total.
        sums = sums_over_lanes(weights_of, len(noise), terms, hardware, self)
        lacking = self._num_units - sums[:, -1].round().astype(jnp.int32)
        most_quads = max(hardware.stored_tile // (4 * len(noise) * terms.shape[1]), 1)
        num_blocks, length = even_split(self._num_top_up_quads, most_quads)

        def sum_top_ups(number: Array) -> Array:
            """Add up the rows that one block of top-ups picks, with shape (resamples, terms)."""
            quads = (number * length).astype(jnp.int32) + lax.iota(jnp.int32, length)
            rows = (
                jnp.where(is_needed[..., None], take(terms, units), 0)
                for units, is_needed in self._top_ups(noise, lacking, quads)
            )
            return add_up(rows).sum(0)

        # A CPU outside ``jit`` can stop after the last block that any resample needs.
        num_needed = ceil_div(lacking.max(), 4 * length) if self._stops_early else num_blocks
        whole = sums[:, :-1] + sum_blocks(sum_top_ups, num_needed, sums[:, :-1], few=True)
        return whole, jnp.full(len(noise), self._num_units, terms.dtype)
