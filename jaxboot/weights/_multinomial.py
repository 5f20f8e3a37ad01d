"""The classical bootstrap (Efron, 1979): as many draws with replacement as there are units.

``Multinomial`` is a *scheme*, or way to draw resamples, and overrides the hooks by which the
bootstrap uses a ``Scheme``. A *unit* is a row or a cluster. Most statistics need only a resample's
sums of a table of *terms*, of shape (units, terms). For a narrow table the drawn rows are gathered
and added up. For a wide one the draws are counted, and the counts multiply the table. All ways make
the same draws.

One hash gives four random words, so draws come in *quads*: quad ``q`` holds draws ``4 * q`` to
``4 * q + 3``. *Lane* ``j`` is the array of the ``j``-th draws of many quads. (In ``noise.lanes``
the word means the numbers of the resamples in the current batch, or *tile*.)

Outside ``jit``, in an *eager* call, a scheme is padded so that data of many sizes shares one
compiled program: ``size`` is then a capacity, and ``_num_units`` counts the real units. On a CPU
its loops then *stop early*, at the last real draw. ``stored`` and its kin write a value to memory,
which stops XLA from repeating the hash in each of its consumers.
"""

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
from jaxboot.weights._scheme import Scheme, Switches, count_picks, stored_indices, stored_lanes

# A CPU counts up to this many of a resample's draws in one turn of its loop.
_DRAWS_A_SCATTER = 2**18
# Up to this many units, draws are counted by comparisons.
_TINY = 12
# A tile of resamples is sized for this many draws of each, since longer data is summed in blocks.
_DRAWS_A_RESAMPLE = 512
# An index takes more bits past the first of these capacities, and a longer product past the second.
_GATHER_CAPACITIES = 2**12, 2**16 - 1, 2**20
# Counts multiply a padded table in blocks, whose lengths these two bound.
_LONGEST_PRODUCT = 2**13
_SHORT_PRODUCT = 1024
# Up to this many units, those blocks are few enough to add with no compensation for rounding.
_MOST_UNCOMPENSATED = 2**18


def _draws_a_block(num_terms: int, hardware: Hardware) -> int:
    """Return how many draws to gather at once, over all the resamples of a tile.

    It bounds the temporaries of a gather, and so sets both the size of a tile and the length of a
    block.
    """
    draws = hardware.tile_for(num_terms)  # as many as the device best makes at a time
    # A GPU, which fuses reductions, holds their indices too, so its tile is halved.
    return draws // 2 if hardware.fuses_reductions else draws


class Multinomial(Scheme):
    """Each resample picks as many units as there are, uniformly and with replacement."""

    _switches = Switches(has_equal_units=True, draws_ranks=True, allows_padding=True)

    def _lanes(
        self, stream: AnyArray, resamples: Array, quads: Array, purpose: Purpose = Purpose.INDEX
    ) -> list[Array]:
        """Return four arrays of units, picked by draws ``4 * quads`` to ``4 * quads + 3``.

        ``resamples`` and ``quads`` broadcast to the shape of each. An index that needs more than 32
        random bits borrows them from the next word of its quad. These are the draws of ``indices``,
        in a form that takes one hash for four, which the loops that count or gather use. Another
        ``purpose`` gives independent draws, which a subclass needs.
        """
        words = Address(stream, resamples, quads).words(purpose)
        num_units = self._num_units
        return [to_index(words[j], words[(j + 1) % 4], num_units, self.size) for j in range(4)]

    def indices(self, noise: Noise) -> Array:
        """Draw the units that each resample picks, with shape (resamples, size).

        A function of resampled rows gets its rows by these. If the scheme is padded, only the first
        ``_num_units`` of a row are the resample.
        """
        address = noise.address((len(noise), self.size))
        return stored(lambda: index_below(self._num_units, self.size, *address))

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        """Draw int32 counts of shape (resamples, units), for a statistic that takes weights."""
        return self._counts(noise.stream, noise.lanes, jnp.int32)

    def _counts(self, stream: AnyArray, resamples: Array, dtype: DTypeLike) -> Array:
        """Count how often each resample draws each unit, with shape (resamples, units).

        These are the scheme's weights, and in a float ``dtype`` they multiply a wide table of
        terms.
        """
        if current_hardware().fuses_reductions:  # on a GPU
            # One scatter with the hash fused into it makes one pass over the counts, not four.
            draws = lax.iota(jnp.int32, self.size)
            indices = index_below(self._num_units, self.size, stream, resamples[:, None], draws)
            return count_picks(indices, self.size, self._num_used).astype(dtype)
        # A CPU loops over blocks of ``length`` quads, which between them cover the real draws.
        num_blocks, length = self._blocks(_DRAWS_A_SCATTER // 4, least=128)
        num_cells = len(resamples) * self.size
        row_starts = self.size * lax.iota(jnp.int32, len(resamples))[:, None]

        def add_block(number: Array, counts: Array) -> Array:
            """Add one block of every resample's draws to the flat counts."""
            quads = (jnp.int32(number) * length + lax.iota(jnp.int32, length))[None]

            def cells() -> list[Array]:
                """Find each draw's cell in the flat counts. Surplus draws fall off the end."""
                lanes = self._lanes(stream, resamples[:, None], quads)
                return [
                    jnp.where(4 * quads + j < self._num_units, row_starts + lane, num_cells)
                    for j, lane in enumerate(lanes)
                ]

            # One flat scatter is faster than a batch of them.
            for lane in stored_lanes(cells):
                counts = counts.at[lane.ravel()].add(1, mode="drop", wrap_negative_indices=False)
            return counts

        flat_counts = fori_loop(0, num_blocks, add_block, jnp.zeros(num_cells, dtype))
        return flat_counts.reshape(-1, self.size)

    def _gathers(self, num_terms: int, hardware: Hardware) -> bool:
        """Tell whether gathering the drawn rows is faster than multiplying the table by counts.

        ``sums`` chooses its way by this. ``hardware.fused_terms`` is how many sums can share one
        pass over the hash, which is several on a GPU. On a CPU it is one, but counting costs as
        much as three gathers, so two terms are gathered too.
        """
        return num_terms <= max(hardware.fused_terms, 2)

    def _capacity_for_sums(self, num_terms: int, num_resamples: int, hardware: Hardware) -> int:
        """Return the number of units to which an eager call pads the scheme before ``sums``.

        A tiny sample stays tiny, so that it is still counted by comparisons. A GPU works through
        its padding, and gets a close fit. A CPU's gathers skip it, so a few far-apart capacities
        spare compilations. Its counts fill an array as long as the capacity, and so get only the
        next power of two.
        """
        if self.size <= _TINY:
            return roomy_capacity(self.size, (_TINY // 2, _TINY))
        if not hardware.stops_early:
            return tight_capacity(self.size, num_resamples)
        if self._gathers(num_terms, hardware):
            return roomy_capacity(self.size, _GATHER_CAPACITIES)
        return roomy_capacity(self.size)

    def _takes_small_steps(self, num_terms: int) -> bool:
        """Tell whether ``sums`` loops over steps that are too short to share among cores.

        It does when it uses ``_gather_slabs``: for one or two terms, in an eager call on a CPU. The
        bootstrap then makes its tiles smaller.
        """
        return self._stops_early and self._gathers(num_terms, CPU)

    def _resamples_a_tile(self, num_terms: int, hardware: Hardware) -> int:
        """Return how many resamples the bootstrap hands to ``sums`` at once, to fit the cache.

        A gather holds only a block of each resample's draws. Counting holds all its weights, as the
        base class assumes.
        """
        if self._gathers(num_terms, hardware):
            return _draws_a_block(num_terms, hardware) // min(self.size, _DRAWS_A_RESAMPLE)
        return super()._resamples_a_tile(num_terms, hardware)

    def sums(self, noise: Noise, terms: Array, hardware: Hardware) -> tuple[Array, Array]:
        """Return each resample's sums, of shape (resamples, terms), and its number of draws.

        A statistic of weighted sums, such as a mean, is finished from these. The way to make them
        is whichever is fastest for this size, width and hardware.
        """
        totals = jnp.full(len(noise.lanes), self._num_units, terms.dtype)
        if self.size <= _TINY:
            sums = self._tiny_sums(noise, terms)
        elif not self._gathers(terms.shape[1], hardware):
            sums = self._product(self._counts(noise.stream, noise.lanes, terms.dtype), terms)
        elif self._stops_early:
            sums = self._gather_slabs(noise, terms)
        else:
            sums = self._gather_blocks(noise, terms, hardware)
        return sums, totals

    def _tiny_sums(self, noise: Noise, terms: Array) -> Array:
        """Return the sums of a tiny sample, of shape (resamples, terms), by way of counts.

        Counting gives its many equal resamples equal sums, in whatever order their rows were
        drawn. Comparisons count faster here than a scatter does.
        """
        num_units = self._num_units
        units = lax.iota(jnp.int32, self.size)[:, None]

        def draw() -> Array:
            """Pick a unit for each draw and resample. Draws of padding are -1, and match none."""
            picks = index_below(num_units, self.size, noise.stream, noise.lanes, units)
            return jnp.where(units < num_units, picks, -1)

        counts = add_up((picks[None] == units).astype(terms.dtype) for picks in stored(draw))
        return matmul(jnp.where(units < num_units, terms, 0).T, counts).T

    def _gather_blocks(self, noise: Noise, terms: Array, hardware: Hardware) -> Array:
        """Add up the drawn rows in a loop of fixed length, giving shape (resamples, terms).

        ``sums`` takes this way for a narrow table where loops cannot stop early: on a GPU, or under
        the user's ``jit``.
        """
        resamples = noise.lanes
        num_terms = terms.shape[1]
        quads_in_tile = _draws_a_block(num_terms, hardware) // (4 * len(resamples))
        # A block is also no longer than float32 can add up accurately.
        most_quads = min(quads_in_tile, hardware.longest_sum // 4)
        num_blocks, length = even_split(ceil_div(self.size, 4), most_quads)

        def fused_block(number: Array) -> Array:
            """Sum a block on a GPU, which gathers whole rows inside the reduction."""
            quads = (number * length + lax.iota(jnp.int32, length))[None]
            lanes = self._lanes(noise.stream, resamples[:, None], quads)
            if self.size <= 2**16:
                # A GPU stores a hash that four gathers share, and these are half its size.
                lanes = stored(lambda: [lane.astype(jnp.uint16) for lane in lanes])
            drawn = (
                jnp.where((4 * quads + j < self._num_units)[..., None], take(terms, lane), 0)
                for j, lane in enumerate(lanes)
            )
            return add_up(drawn).sum(1)

        def stored_block(number: Array) -> Array:
            """Sum a block on a CPU, which stores each column's gathered values to reduce them."""
            quads = (number * length + lax.iota(jnp.int32, length))[:, None]

            def gathered(column: int) -> Array:
                # Sliced in here, the column fuses with the gather and is never copied.
                lanes = self._lanes(noise.stream, resamples, quads)
                drawn = [take(terms[:, column], lane) for lane in lanes]
                if 4 * num_blocks * length > self.size:
                    drawn = [jnp.where(4 * quads + j < self.size, drawn[j], 0) for j in range(4)]
                return add_up(drawn)

            sums = [stored(partial(gathered, column)).sum(0) for column in range(num_terms)]
            return jnp.stack(sums, 1)

        block = fused_block if hardware.fuses_reductions else stored_block
        return sum_blocks(block, num_blocks, jnp.zeros((len(resamples), num_terms), terms.dtype))

    def _product(self, counts: Array, terms: Array) -> Array:
        """Return ``counts @ terms``, over the real units alone if the scheme is padded.

        ``sums`` takes this way for a wide table. ``counts`` has shape (resamples, units), and the
        result (resamples, terms). The product is made in blocks, so that float32 stays accurate for
        long data.
        """
        if self._num_used is None:
            return long_product(counts, terms)
        least = min(self.size // 2, _SHORT_PRODUCT)
        num_blocks, length = self._blocks(_LONGEST_PRODUCT, unit=1, least=least)

        def block(number: Array) -> Array:
            # The last block may step back to fit, so its rows are told by their numbers.
            start = jnp.minimum(number * length, self.size - length).astype(jnp.int32)
            rows = start + lax.iota(jnp.int32, length)[:, None]
            own = lax.dynamic_slice_in_dim(terms, start, length)
            own = jnp.where((rows >= number * length) & (rows < self._num_used), own, 0)
            return matmul(lax.dynamic_slice_in_dim(counts, start, length, axis=1), own)

        like = jnp.zeros((len(counts), terms.shape[1]), terms.dtype)
        # This adds up the blocks' products, with compensation for rounding unless they are few.
        return sum_blocks(block, num_blocks, like, few=self.size <= _MOST_UNCOMPENSATED)

    def _gather_slabs(self, noise: Noise, terms: Array) -> Array:
        """Add up the drawn rows of one or two columns on a CPU, giving shape (resamples, terms).

        ``sums`` takes this way in an eager call, where the loop stops at the last real draw. Each
        turn takes a slab: a run of quads that is short enough for its values to stay in the
        first-level cache.
        """
        num_slabs, length = self._blocks(2 * SLAB // len(noise))
        # Two sums travel as one complex number, since one output keeps both in one fusion.
        is_pair = terms.shape[1] == 2
        dtype = jnp.result_type(terms.dtype, 1j) if is_pair else terms.dtype

        def slab(number: Array) -> Array:
            """Add up the four rows that each quad of a slab draws, as (quads, resamples)."""
            quads = ((number * length).astype(jnp.int32) + lax.iota(jnp.int32, length))[:, None]
            draw = partial(self._lanes, noise.stream, noise.lanes, quads)
            lanes = stored_indices(draw, self.size)

            def gathered(column: Array) -> Array:
                return add_up(
                    jnp.where(4 * quads + j < self._num_used, take(column, lane), 0)
                    for j, lane in enumerate(lanes)
                )

            sums = [gathered(column) for column in terms.T]
            return lax.complex(*sums) if is_pair else sums[0]

        like = jnp.zeros((length, len(noise)), dtype)
        # This adds the slabs entry by entry, and then sums over the quads.
        sums = sum_slabs(slab, num_slabs, self.size // (4 * length), like)
        return jnp.stack([sums.real, sums.imag], 1) if is_pair else sums[:, None]

    def _rank_law(self, levels: np.ndarray) -> PyTree:
        """Describe the order statistics of a resample between which these quantiles lie.

        This runs once, in NumPy, for rising ``levels``. ``_quantile_ranks`` draws from its result.

        Returns:
            The gaps between the ranks of those order statistics, from before the first draw to
            past the last; whether each lies in the lower half; and, with shape (2, levels), which
            of them lie below and above each level. The first two are padded as if each level
            needed two of its own, so that their shapes depend only on the number of levels.
        """
        positions = levels * (self.size - 1)
        below = np.floor(positions).astype(int)
        above = np.ceil(positions).astype(int)
        wanted = np.union1d(below, above)
        most_wanted = 2 * len(levels)
        gaps = np.diff(wanted, prepend=-1, append=self.size)
        padded_gaps = np.pad(gaps, (0, most_wanted + 1 - len(gaps))).astype(np.float32)
        in_lower_half = np.resize(2 * wanted < self.size, most_wanted)
        return padded_gaps, in_lower_half, np.searchsorted(wanted, [below, above]).astype(np.int32)

    def _quantile_ranks(self, noise: Noise, law: PyTree) -> tuple[Array, Array]:
        """Draw the ranks in the sorted data of the values below and above each quantile.

        A resample's sorted indices are sorted uniform draws, times the size and rounded down. The
        spacings of uniform order statistics are normalised gamma draws, whose shapes are the gaps
        in rank, so a few of those replace the whole resample. Both results are (resamples, levels).
        The bootstrap of a quantile interpolates between the values at these ranks, at a cost that
        does not grow with the data.
        """
        shapes, in_lower_half, places = law
        size = self._num_units
        address = Address(noise.stream, noise.lanes, lax.iota(jnp.uint32, len(shapes))[:, None])
        # The shapes are whole numbers, for which this is a plain gamma draw. Padding has shape 0.
        gaps = jnp.where(shapes[:, None] > 0, unboosted_gamma(address, shapes[:, None]), 0)
        gaps *= jnp.float32(size) / gaps.sum(0, keepdims=True)
        # Counting from the nearer end keeps extreme ranks exact in float32.
        from_bottom = jnp.cumsum(gaps, 0)[:-1].astype(jnp.int32)
        from_top = size - 1 - lax.cumsum(gaps, reverse=True)[1:].astype(jnp.int32)
        ranks = jnp.clip(jnp.where(in_lower_half[:, None], from_bottom, from_top), 0, size - 1)
        return take(ranks, places[0]).T, take(ranks, places[1]).T
