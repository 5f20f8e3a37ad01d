"""The Bayesian bootstrap (Rubin, 1981): independent Exp(1) weights, normalised.

``Dirichlet`` is a *scheme*, or way to draw resamples, and its private methods override hooks of
``Scheme``. Each *unit*, a row or a cluster, gets a weight. Most statistics need only weighted sums
of a table of *terms*, of shape (units, terms), and ``sums_over_lanes`` makes those a block of units
at a time, without ever holding all the weights.

One hash gives four random words, so units come in *quads*: quad ``q`` holds units ``4 * q`` to
``4 * q + 3``. *Lane* ``j`` is the array of weights of the ``j``-th unit of many quads. (In
``noise.lanes`` the word means the numbers of the resamples.) ``stored`` writes a value to memory,
which stops XLA from fusing it into its consumers.

Outside ``jit``, in an *eager* call, a scheme is padded so that data of many sizes shares a compiled
program: ``size`` is then a *capacity*, and ``_num_units`` counts the real units. On a CPU loops
*stop early*, at the last of those. A *tile* is a batch of resamples.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.execution.capacity import roomy_capacity, tight_capacity
from jaxboot._core.execution.hardware import Hardware, current_hardware, matmul, stored
from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.tiles import SLAB, add_up, ceil_div, sum_blocks, sum_slabs
from jaxboot._core.types import Count, PyTree
from jaxboot.random import Address, Noise, Purpose, binomial_at, to_exponential
from jaxboot.weights._scheme import Scheme, Switches, stored_lanes

# On a GPU, a thread adds up the products of this many quads before the reduction.
_FOLD = 4
# On a CPU, the rows of a complex array are first added up as this many slices.
_SLICES = 16
# A tile of resamples is sized for this many values of each, since longer data is summed in blocks.
_VALUES_A_RESAMPLE = 512
# The capacities to which the units are padded, where loops stop early.
_CAPACITIES_FOR_ONE_TERM = 8, 2**16, 2**20
_CAPACITIES_FOR_SEVERAL_TERMS = 8, 64, 2**8, 2**10, 2**16, 2**20
# Where loops stop early, a block has at least a quarter of the capacity, up to the second of these
# numbers of units. A capacity within the first is one block.
_TINY_BLOCK = 64
_SHORT_BLOCK = 512
# The sums of up to this many blocks may be added with no compensation for rounding.
_FEW_BLOCKS = 2**8

# Draws the four lanes of a block, each of shape (quads, resamples). It is a function, so that the
# hash is traced inside whichever fusion is to consume it.
_DrawLanes = Callable[[], list[Array]]


def exponential_lanes(noise: Noise, quads: Array) -> list[Array]:
    """Draw the Exp(1) weights of these quads' units, as four arrays of shape (quads, resamples).

    These are the raw weights that ``sums_over_lanes`` takes a block at a time. They equal those of
    ``Dirichlet.unnormalised``, so sums and whole rows of weights describe the same resamples.
    """
    words = Address(noise.stream, noise.lanes, quads[:, None]).words(Purpose.WEIGHT)
    return [to_exponential(word) for word in words]


class Dirichlet(Scheme):
    """Flat Dirichlet weights on independent units, scaled to add up to the number of units."""

    _switches = Switches(
        has_equal_units=True, has_continuous_weights=True, draws_ranks=True, allows_padding=True
    )

    def unnormalised(self, noise: Noise) -> Array:
        """Draw Exp(1) weights of shape (resamples, units), which are 0 for padding.

        The bootstrap scales each row to average 1, and ``jb.weights.dirichlet`` to add up to 1.
        """
        address = noise.address((len(noise), self.size))

        def masked(values: Array) -> Array:
            """Give the padding no weight. ``_num_used`` is None if there is no padding."""
            if self._num_used is None:
                return values
            return jnp.where(address.column < self._num_used, values, 0)

        if not current_hardware().fuses_reductions:  # on a CPU
            return stored(lambda: masked(to_exponential(address.word(Purpose.WEIGHT))))
        # A GPU interleaves four arrays for less than it repeats their hash.
        quads = lax.iota(jnp.uint32, ceil_div(self.size, 4))
        words = address._replace(column=quads).words(Purpose.WEIGHT)

        def interleaved() -> Array:
            lanes = [to_exponential(word) for word in words]
            return jnp.stack(lanes, -1).reshape(len(noise), -1)

        return masked(stored(interleaved)[:, : self.size])

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        """Draw weights of shape (resamples, units) that average 1, for a weighted statistic."""
        draws = self.unnormalised(noise).astype(dtype)
        return draws * (self._num_units / draws.sum(1, keepdims=True))

    def _weights_by_unit(self, noise: Noise, dtype: DTypeLike) -> Array:
        """Draw unnormalised weights, with a column for each resample and a row for each unit.

        The rows fill whole quads, and those past the last real unit are 0. A statistic of sorted
        rows reads them a unit at a time for a whole tile, and does not depend on their scale.
        """
        quads = lax.iota(jnp.int32, ceil_div(self.size, 4))

        def draw() -> list[Array]:
            return [
                jnp.where(4 * quads[:, None] + j < self._num_units, lane, 0)
                for j, lane in enumerate(exponential_lanes(noise, quads))
            ]

        return jnp.stack(stored_lanes(draw), 1).reshape(-1, len(noise))

    def _capacity_for_sums(self, num_terms: int, num_resamples: int, hardware: Hardware) -> int:
        """Return the number of units to which an eager call pads the scheme before ``sums``.

        Where loops stop early, padding costs no time, so a few far-apart capacities spare
        compilations. A GPU works through its padding, and gets a close fit.
        """
        if not hardware.stops_early:
            return tight_capacity(self.size, num_resamples)
        steps = _CAPACITIES_FOR_ONE_TERM if num_terms == 1 else _CAPACITIES_FOR_SEVERAL_TERMS
        return roomy_capacity(self.size, steps)

    def _takes_small_steps(self, num_terms: int) -> bool:
        """Tell whether ``sums`` goes in blocks that are small enough for the first-level cache.

        It does for a single term on a CPU. ``sums_over_lanes`` then adds the blocks' products
        elementwise and reduces them only at the end, since a CPU does not vectorise a hash inside a
        reduction.
        """
        return self._stops_early and num_terms == 1

    def _resamples_a_tile(self, num_terms: int, hardware: Hardware) -> int:
        """Return how many resamples the bootstrap should hand to ``sums`` at once.

        ``hardware.tile_for`` is the number of weights that the device best draws at a time, and one
        block of weights for all the tile's resamples should fit in it.
        """
        return hardware.tile_for(num_terms) // min(self.size + num_terms, _VALUES_A_RESAMPLE)

    def sums(self, noise: Noise, terms: Array, hardware: Hardware) -> tuple[Array, Array]:
        """Return the weighted sums, of shape (resamples, terms), and each resample's total weight.

        A statistic such as a mean is finished from these. The terms are summed under Exp(1)
        weights, and only the sums are normalised.
        """
        sums = sums_over_lanes(partial(exponential_lanes, noise), len(noise), terms, hardware, self)
        total = jnp.full_like(sums[:, -1], self._num_units)
        return sums[:, :-1] * (total[:, None] / sums[:, -1:]), total

    def _rank_law(self, levels: np.ndarray) -> PyTree:
        """Return the binomial chances with which ``_quantile_ranks`` steps from level to level.

        A uniform draw that lies above the previous level falls below this one with some chance p.
        The first array holds the smaller of p and 1 - p, and the second is true where that is p.
        """
        previous = np.append(0, levels[:-1])
        chances = (levels - previous) / np.where(previous < 1, 1 - previous, 1)
        # Counting the rarer side keeps a level such as 0.999999 exact in float32.
        return np.minimum(chances, 1 - chances).astype(np.float32), chances <= 0.5

    def _quantile_ranks(self, noise: Noise, law: PyTree) -> tuple[Array, Array]:
        """Draw the rank in the sorted data of each weighted quantile, without forming weights.

        The running sums of the weights are sorted uniform draws, one fewer than the units, and a
        quantile's rank is how many of them lie below its level. So each level adds a binomial share
        of those that remain. Nothing is interpolated, so the lower and the upper ranks that are
        returned are one array, of shape (resamples, levels). A quantile's posterior draw then costs
        the same for any length of data.
        """

        def advance(rank: Array, level: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            """Add to the rank those remaining uniform draws that lie below the next level."""
            column, chance, below_is_rarer = level
            remaining = (self._num_units - 1 - rank).astype(jnp.int32)
            rarer = binomial_at(Address(noise.stream, noise.lanes, column), remaining, chance)
            next_rank = rank + jnp.where(below_is_rarer, rarer, remaining - rarer)
            return next_rank, next_rank

        chances, below_is_rarer = law
        columns = lax.iota(jnp.uint32, len(chances))
        start = jnp.zeros(len(noise), jnp.int32)
        _, by_level = scan(advance, start, (columns, chances, below_is_rarer))
        ranks = by_level.T
        return ranks, ranks


def sums_over_lanes(
    weights_of: Callable[[Array], list[Array]],
    num_resamples: int,
    terms: Array,
    hardware: Hardware,
    scheme: Scheme,
    start: Count = 0,
) -> Array:
    """Return weighted sums of the columns of ``terms``, drawing the weights a block at a time.

    The result has shape (resamples, terms + 1), and its last column is the sum of the weights.
    ``weights_of(quads)`` gives four lanes of shape (quads, resamples), and lane ``j`` of quad ``q``
    weighs row ``4 * q + j``. Only the scheme's real units from ``start`` on count.

    The sums are the same on any hardware, but a block takes whichever form XLA runs fastest there.
    Besides the Bayesian bootstrap, the bootstrap of streamed batches and the classical one of long
    data sum through this, each with its own weights.
    """
    num_terms = terms.shape[1]
    # A single term on a CPU goes in blocks of ``SLAB`` values, which fit the first-level cache.
    small_steps = scheme._takes_small_steps(num_terms)
    if small_steps:
        most_quads = SLAB // num_resamples
    else:
        most_quads = hardware.tile_for(num_terms) // (4 * num_resamples)
    least_units = min(scheme.size // 4, _SHORT_BLOCK) if scheme.size > _TINY_BLOCK else _TINY_BLOCK
    # The blocks cover the real units. None is longer than float32 can add up accurately.
    num_blocks, quads_a_block = scheme._blocks(
        min(most_quads, hardware.longest_sum // 4), least=least_units
    )
    # Only a GPU can sum several terms in one pass over the hash, up to ``fused_terms`` of them.
    folds = 1 < num_terms <= hardware.fused_terms
    if folds:
        quads_a_block = _FOLD * ceil_div(quads_a_block, _FOLD)

    def draw_and_table(quads: Array) -> tuple[_DrawLanes, Array]:
        """Return what draws these quads' weights, and their terms as (4, quads, terms + 1).

        The last term is 1, and so sums the weights. A row that does not count is 0 throughout.
        """
        rows = 4 * quads[None] + lax.iota(jnp.int32, 4)[:, None]
        present = ((rows >= start) & (rows < scheme._num_units))[..., None]
        own = jnp.where(present, terms.at[rows].get(mode="clip"), 0)
        table = jnp.concatenate([own, present.astype(terms.dtype)], axis=-1)
        return partial(weights_of, quads.astype(jnp.uint32)), table

    def block(number: Array) -> Array:
        """Return one block's sums, or in small steps its products, which are summed later."""
        first = (number * quads_a_block).astype(jnp.int32)
        if folds:
            run = lax.iota(jnp.int32, quads_a_block // _FOLD)
            return _folded_sums([draw_and_table(first + i * len(run) + run) for i in range(_FOLD)])
        draw, table = draw_and_table(first + lax.iota(jnp.int32, quads_a_block))
        if small_steps:
            return _products(draw, table)
        if num_terms == 1:
            return _fused_sums(draw, table, hardware)
        return _stored_sums(draw, table)

    units_a_block = 4 * quads_a_block
    if small_steps:
        like = jnp.zeros((quads_a_block, num_resamples), jnp.result_type(terms.dtype, 1j))
        # This adds the blocks' products entry by entry, and then sums over the quads.
        sums = sum_slabs(block, num_blocks, scheme.size // units_a_block, like)
        return jnp.stack([sums.real, sums.imag], axis=1)
    like = jnp.zeros((num_terms + 1, num_resamples), terms.dtype)
    # This adds up the blocks' sums, with compensation for rounding unless they are few.
    return sum_blocks(block, num_blocks, like, few=scheme.size <= _FEW_BLOCKS * units_a_block).T


def _products(draw: _DrawLanes, table: Array) -> Array:
    """Weigh a table of shape (4, quads, 2), and add up within each quad.

    The result has shape (quads, resamples), with the two columns as its real and imaginary parts.
    ``sums_over_lanes`` adds these up for a single term, whose table has that term and the ones. One
    complex output keeps both in one fusion, so that each quad is hashed once.
    """
    lanes = [lane.astype(table.dtype) for lane in draw()]

    def weighted(column: int) -> Array:
        return add_up(lanes[j] * table[j, :, column, None] for j in range(4))

    return lax.complex(weighted(0), weighted(1))


def _fused_sums(draw: _DrawLanes, table: Array, hardware: Hardware) -> Array:
    """Return the weighted sums of a table of shape (4, quads, 2), with shape (2, resamples).

    The weights are multiplied as they are drawn, and never written to memory. ``sums_over_lanes``
    takes this form for a single term where loops cannot stop early. The table then has that term
    and the ones.
    """
    products = partial(_products, draw, table)
    # A GPU fuses the hash with the reduction. A CPU must store the products first.
    sums = products().sum(0) if hardware.fuses_reductions else _add_rows(stored(products))
    return jnp.stack([sums.real, sums.imag])


def _folded_sums(parts: list[tuple[_DrawLanes, Array]]) -> Array:
    """Return the weighted sums of a few columns on a GPU, with shape (columns, resamples).

    ``sums_over_lanes`` cuts a block into parts for this. Each has its weights and a table of shape
    (4, quads, columns). A GPU fuses only one reduction with a hash, so the products must be stored.
    The parts are first added elementwise, which leaves less to store.
    """
    lanes_and_rows: list[tuple[Array, Array]] = []
    for draw, table in parts:
        lanes_and_rows.extend((lane, table[j]) for j, lane in enumerate(draw()))
    num_columns = parts[0][1].shape[-1]

    def weighted(column: int) -> Array:
        return add_up(lane * rows[:, column, None] for lane, rows in lanes_and_rows)

    folded = stored(lambda: [weighted(column) for column in range(num_columns)])
    return jnp.stack([products.sum(0) for products in folded])


def _add_rows(rows: Array) -> Array:
    """Return ``rows.sum(0)`` for a complex array, by first adding equal slices of it.

    ``_fused_sums`` ends with this on a CPU, which adds complex slices several times faster than it
    reduces a complex array.
    """
    slices = min(len(rows), _SLICES)
    step = len(rows) // slices
    folded = stored(lambda: add_up(rows[i * step : (i + 1) * step] for i in range(slices)))
    return folded.sum(0) + rows[slices * step :].sum(0)


def _stored_sums(draw: _DrawLanes, table: Array) -> Array:
    """Return the weighted sums of a table of shape (4, quads, columns), as (columns, resamples).

    The weights are written to memory, and each lane then takes one matrix product.
    ``sums_over_lanes`` takes this form for a table too wide to fuse with the hash.
    """
    lanes = stored_lanes(draw)
    return add_up(matmul(table[j].T, lanes[j].astype(table.dtype)) for j in range(4))
