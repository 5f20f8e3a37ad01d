"""The weighted sums of a batch of rows, whose weights are keyed by their numbers or their ids.

An *accumulator* bootstraps rows that arrive in batches. It keeps no rows, but adds up each batch's
sums from here, and in the end computes every resample's statistic from the totals. The bootstrap of
rows that are sharded over devices does the same with each shard.

The statistic turns each row into a few *terms*, such as x and x², which make one row of a *table*.
The terms are taken in a *frame*: a centre and scale that are fitted to the batch. Each resample
then sums the table with independent random weights of mean 1. Those are exponential in the Bayesian
bootstrap. An exact multinomial count depends on all the draws of a resample, so classical weights
are Poisson here.

One hash gives four random words, so the rows numbered 4k to 4k + 3, which are called a *four*,
share one. A *tile* is the resamples that are computed together. Its ``Noise`` holds the random key,
as ``stream``, and the numbers of those resamples, as ``lanes``.

The *engine*, ``replicate``, gets a row of output for each resample by running a ``Replicator`` on
one tile after another, in a compiled program, the *kernel*. The arrays of an eager call are
NumPy's, and are padded to a *capacity*, so that many lengths share a compiled kernel.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.capacity import padded, room_for, tight_capacity
from jaxboot._core.execution.hardware import Hardware, matmul, stored
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import run_where_it_lies
from jaxboot._core.execution.tiles import ceil_div, sum_blocks
from jaxboot._core.execution.wide import as_words
from jaxboot._core.grouping import group_sums
from jaxboot._core.tree import Tree, static, table_of
from jaxboot._core.types import FLOAT64, AnyArray, Count, OptionalArray, namespace
from jaxboot._resampling.draw.batches import replicate, replicate_traced
from jaxboot._resampling.draw.replicators import Replicator
from jaxboot._resampling.stream.partial_sums import Part
from jaxboot._resampling.stream.tallies import tally
from jaxboot.random import Address, Noise, Purpose
from jaxboot.stats import Moment
from jaxboot.weights import Dirichlet, law_of_a_weight, sums_over_lanes, weights_of_ids

ROWS_A_HASH = 4
# Up to this width each group has columns of its own in one table. Past it, a scatter is faster.
_MOST_COLUMNS_FOR_GROUPS = 256
_MOST_PRODUCTS_A_SUM = 4  # in a block that is scattered, which bounds its memory


class BatchRows(NamedTuple):
    """A batch that has been read. Each array has an entry for each row."""

    arrays: tuple[AnyArray, ...]
    is_kept: OptionalArray = None  # unless all are; a row that is omitted keeps its number
    ids: OptionalArray = None  # as pairs of words
    groups: OptionalArray = None  # numbered from 0

    def are_counted(self, length: Count) -> AnyArray:
        """Mark the rows that are among the first ``length``, and so no padding, and not omitted."""
        is_real = namespace(self, length).arange(len(self.arrays[0])) < length
        return is_real if self.is_kept is None else is_real & self.is_kept


class Resamples(Tree):
    """All that the weights of a batch depend on, but for its rows."""

    stream: AnyArray  # the words of the random key
    count: int  # of resamples
    bayesian: bool
    dtype: np.dtype = static()  # of the kernel
    num_groups: int = 1


def part_of(
    statistic: Moment,
    rows: BatchRows,
    resamples: Resamples,
    first_row: Count,
    length: Count,
    room: int,
) -> Part:
    """Return the frame, sums and tallies of the first ``length`` rows. A trace needs x64 on.

    The caller moves these sums into one frame with those of the other batches or shards, and adds
    them, so that the rows can be dropped.

    The rows are numbered from ``first_row``. An eager call has at most ``room`` rows, and compiles
    one kernel for all lengths up to that. A trace ignores ``room``. The sums have axes (1 +
    resample, group, term). The data's own come first, and the last term is the total weight.
    """
    xp = namespace(rows, resamples, first_row)
    arrays = [array.astype(FLOAT64, copy=False) for array in rows.arrays]
    is_kept = rows.is_kept
    if is_kept is None:
        frame = statistic._frame_of_part(*arrays)
    else:
        frame = statistic._frame_of_part(*(repeating(array, is_kept) for array in arrays))
    is_counted = rows.are_counted(length)
    tallies = tally(statistic, arrays, is_counted, rows.groups, resamples.num_groups)

    # With many classes a row has only a few terms that are not 0, and only those are summed.
    if (sparse := statistic._sparse_terms(*arrays)) is not None:
        width = statistic._num_terms(*arrays) + 1
        table, places = _with_total_and_groups(*sparse, width, is_counted, rows.groups)
        # Each place among the sums is then summed as if it were a group.
        resamples = resamples._replace(num_groups=resamples.num_groups * width)
        observed = group_sums(table.ravel(), places.ravel(), resamples.num_groups)
        sums = _resampled(table, rows.ids, places, resamples, first_row, length, room)
        return Part(frame, run_where_it_lies(_stacked, observed.reshape(-1, width), sums), tallies)

    table = table_of(statistic._terms_of(frame, *arrays))
    # The kernel's own total weight is of all the rows. With omitted rows or with groups, a column
    # of ones is summed for the total instead.
    has_own_total = is_kept is not None or rows.groups is not None
    if has_own_total:
        table = xp.column_stack([table, xp.ones(len(table))])
    if xp is jnp or is_kept is not None:
        table = xp.where(is_counted[:, None], table, 0)
    observed = group_sums(table, rows.groups, resamples.num_groups)
    if not has_own_total:
        observed = xp.append(observed, length)[None]

    groups = rows.groups
    if groups is not None and observed.size <= _MOST_COLUMNS_FOR_GROUPS:
        # Give each group its own copy of the columns, which is 0 in the rows of the others.
        is_member = groups[:, None] == np.arange(resamples.num_groups)
        table = (is_member[:, :, None] * table[:, None]).reshape(len(table), -1)
        groups = None
    sums = _resampled(table, rows.ids, groups, resamples, first_row, length, room)
    return Part(frame, run_where_it_lies(_stacked, observed, sums), tallies)


def _with_total_and_groups(
    values: AnyArray, places: AnyArray, width: int, is_counted: AnyArray, groups: OptionalArray
) -> tuple[AnyArray, AnyArray]:
    """Give each row's sparse terms a last one for the total weight, and move them to its group.

    ``values`` and their ``places`` among all the statistic's terms have axes (row, sparse term).
    Each group has ``width`` places among the flattened sums. A row that is not counted adds 0.
    """
    xp = namespace(values, is_counted, groups)
    values = xp.column_stack([values, xp.ones(len(values))])
    places = xp.column_stack([places, xp.full(len(places), width - 1, np.int32)])
    if groups is not None:
        places = places + width * groups[:, None].astype(np.int32)
    return xp.where(is_counted[:, None], values, 0), places


def repeating(array: AnyArray, is_chosen: AnyArray) -> AnyArray:
    """Return the rows of ``array`` that ``is_chosen`` marks.

    A trace cannot shorten an array. There the chosen rows come first and then repeat up to the full
    length, so that nothing of the others remains. If none is chosen, every entry is 1. This keeps
    omitted rows out of the frame, and moves a traced batch's real rows in front of its padding.
    """
    if namespace(array, is_chosen) is np:
        return array[is_chosen]
    count = is_chosen.sum()
    # These three lines do the work of ``jnp.nonzero``, which from JAX 0.12 would be expanded only
    # after a scope of x64 mode has ended.
    numbers = jnp.arange(len(array))
    places = jnp.where(is_chosen, jnp.cumsum(is_chosen) - 1, len(array))
    chosen = jnp.zeros_like(numbers).at[places].set(numbers, mode="drop")
    rows = jnp.asarray(array)[chosen[jnp.arange(len(array)) % jnp.maximum(count, 1)]]
    return jnp.where(count > 0, rows, jnp.ones((), rows.dtype))


def _stacked(observed: AnyArray, sums: AnyArray) -> AnyArray:
    """Stack the data's own sums and the resamples' into axes (1 + resample, group, term).

    ``observed`` has axes (group, term), and ``sums`` a flat row for each resample. That row may end
    in the kernel's own total weight, which is dropped if ``observed`` has no place for it. The
    estimate and the replicates can then be added up and finished as one array.
    """
    wanted = sums[:, : observed.size].reshape(-1, *observed.shape)
    return namespace(observed, sums).concatenate([observed[None], wanted])


def _resampled(
    table: AnyArray,
    ids: OptionalArray,
    groups: OptionalArray,
    resamples: Resamples,
    first_row: Count,
    length: Count,
    room: int,
) -> AnyArray:
    """Return the weighted sums of the columns of ``table``, with a row for each resample.

    With ``groups``, a row holds the sums of each group in turn. Without, it ends in the total
    weight. ``groups`` has one for each row of the table, or for each of its entries. The first
    ``length`` rows count. Their weights are keyed by their ``ids``, or else by their numbers from
    ``first_row``. An eager table has at most ``room`` rows.
    """
    stream = resamples.stream
    dtype = resamples.dtype
    is_eager = namespace(table) is np
    # Rows share a hash in fours, so the table starts where the first row's four does.
    first_four = as_words(first_row // ROWS_A_HASH, np.int64)
    skip = np.int32(0) if ids is not None else (first_row % ROWS_A_HASH).astype(np.int32)
    stop = skip + length
    if is_eager:
        mode = Mode(True, dtype)
        if mode.hardware.stops_early:  # its loop ends at the last row, so padding costs nothing
            capacity = room + ROWS_A_HASH
        else:  # it works on the padding too; claiming 2**26 passes keeps the padding small
            capacity = tight_capacity(int(stop), 2**26)
        # This ``Dirichlet`` draws nothing. It only tells the kernel how many rows are in use.
        scheme = Dirichlet(size=int(stop))._padded(capacity, mode.hardware)
    else:
        capacity = len(table) + ROWS_A_HASH - 1
        scheme = Dirichlet(size=capacity, _num_used=stop.astype(np.int32))

    def laid_out(values: AnyArray, dtype: np.dtype) -> AnyArray:
        """Pad ``values`` to ``capacity`` rows, with ``skip`` rows of padding in front.

        Each row then lies at its own place in its four, and so gets the weight of its number.
        """
        shape = capacity, *values.shape[1:]
        if not is_eager:
            return lax.dynamic_update_slice_in_dim(
                jnp.zeros(shape, dtype), values.astype(dtype), skip, axis=0
            )
        whole = room_for(shape, dtype, stop)
        whole[skip:stop] = values  # type: ignore[index]
        return whole

    shared = scheme, laid_out(table, dtype), resamples.bayesian, first_four, skip
    if ids is None and groups is None:
        replicator = _ByNumber(*shared)
    else:
        groups = None if groups is None else laid_out(groups, np.dtype(np.int32))
        num_groups = 1 if groups is None else resamples.num_groups
        replicator = _RowByRow(*shared, padded(ids, capacity), groups, num_groups)
    if is_eager:
        unscaled = np.ones(replicator.num_sums)
        return replicate(replicator, stream, resamples.count, mode, unscaled)
    return replicate_traced(replicator, stream, resamples.count, None).T


class _ByNumber(Replicator):
    """Computes each resample's sums of ``table``, and then its total weight.

    A row's number keys its weight, so the sums do not depend on how the rows were cut into batches.
    """

    rows: Dirichlet  # draws nothing, but says where the padding starts and cuts the rows in blocks
    table: AnyArray
    bayesian: bool
    first_four: AnyArray  # a quarter of the number of the table's first row, as a pair of words
    skip: Count  # the rows before the first that counts
    one_core = True  # a call keeps to one core, and leaves the rest to other calls

    @property
    def num_sums(self) -> int:
        """How many sums a resample has: one for each column, and the total weight."""
        return self.table.shape[1] + 1

    @property
    def cost(self) -> int:
        """The rough work of one resample, in which columns past the first few count for little.

        The engine sizes its compiled calls by it. The unit is one weight drawn and added to a sum.
        """
        return int(self.rows._num_units) * min(self.table.shape[1], 4 + self.table.shape[1] // 16)

    def tile_size(self, hardware: Hardware) -> int:
        """Return how many resamples to compute at once, for their weights to fit the cache."""
        return self.rows._resamples_a_tile(self.table.shape[1], hardware)

    def tile_for(self, count: int, hardware: Hardware) -> int:
        """Return the size of a tile for an eager run of ``count`` resamples on a CPU.

        An accumulator keeps one count for many calls, so it pays to compile a tile that fits it:
        at most about half of the resamples, rounded up to a multiple of 16.
        """
        return min(super().tile_for(count, hardware), 16 * ceil_div(count, 32))

    def weights_of(self, noise: Noise, fours: Array) -> list[Array]:
        """Draw the weights of the rows of these fours, which are counted from the table's first.

        The list has an array for each place in a four, with axes (four, resample). The hash is
        addressed by the resample and by the four's 64-bit number among all the rows, so no other
        batch or shard need be known.
        """
        low = self.first_four[0] + fours[:, None]
        high = self.first_four[1] + (low < self.first_four[0])  # carry if the low word wrapped
        # The purpose is one more word of the address, which keeps the two kinds of weight apart.
        purpose = Purpose.WEIGHT if self.bayesian else Purpose.INDEX
        words = Address(noise.stream, noise.lanes, low).words(purpose, high)
        return list(map(law_of_a_weight(self.bayesian), words))  # Exp(1), or else Poisson(1)

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        """Return the tile's weighted sums, with axes (resample, column), and the total weight last.

        ``sums_over_lanes`` draws the weights a block at a time, and leaves out the padding at both
        ends.
        """

        def weights_of(fours: Array) -> list[Array]:
            return self.weights_of(noise, fours)

        table = jnp.asarray(self.table)
        return sums_over_lanes(weights_of, len(noise), table, hardware, self.rows, self.skip)


class _RowByRow(_ByNumber):
    """Computes the sums for rows that have ids, or that fall in many groups.

    It forms the weights of a block of rows in memory. Those multiply the table or, with ``groups``,
    the products are scattered to each row's group, and no total weight is added.
    """

    ids: OptionalArray
    groups: OptionalArray  # one for each row of the table, or for each entry
    num_groups: int

    @property
    def num_sums(self) -> int:
        """How many sums a resample has: for each group, one for each column that it takes in."""
        if self.groups is None:
            return super().num_sums
        return self.num_groups * (self.table.size // self.groups.size)

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        """Return the tile's weighted sums, with a row for each resample.

        A row holds the table's columns and then the total weight or, with ``groups``, the columns
        of each group in turn. The blocks are short enough for the cache, and for float32 to add
        accurately.
        """
        table = jnp.asarray(self.table)
        values_a_row = len(noise) * (1 if self.groups is None else table.shape[1])
        # A block has a row for each group, so that adding its sums to the others' costs little,
        # unless its products would then be several times as many as those sums.
        least = min(self.num_groups, _MOST_PRODUCTS_A_SUM * self.num_sums // table.shape[1])
        most = min(max(hardware.stored_tile // values_a_row, least), hardware.longest_sum)
        # ``most`` is the longest block in rows, and this gives the blocks' number and length.
        blocks, length = self.rows._blocks(most, unit=1)

        def block(number: Array) -> Array:
            """Return the sums of one block of rows, with axes (sum, resample)."""
            rows = (number * length).astype(jnp.int32) + lax.iota(jnp.int32, length)
            present = (rows < self.rows._num_units)[:, None]
            own = jnp.where(present, table.at[rows].get(mode="clip"), 0)
            # ``stored`` writes them to memory, so that XLA does not fuse the hash into the sums.
            weights = stored(lambda: self._weights(noise, rows)).astype(table.dtype)
            if self.groups is None:
                return matmul(weights, jnp.concatenate([own, present], 1, table.dtype)).T
            groups = jnp.asarray(self.groups).at[rows].get(mode="clip")
            products = (own[:, :, None] * weights.T[:, None]).reshape(groups.size, -1, len(noise))
            sums = jax.ops.segment_sum(products, groups.ravel(), self.num_groups)
            return sums.reshape(-1, len(noise))

        return sum_blocks(block, blocks, jnp.zeros((self.num_sums, len(noise)), table.dtype)).T

    def _weights(self, noise: Noise, rows: Array) -> Array:
        """Draw the weights of these rows of the table, with axes (resample, row).

        Rows with one id share a weight, and so are resampled as a cluster. With no ids, each row
        takes its own word of its four's hash, and has the weight that ``_ByNumber`` would give it.
        """
        if self.ids is not None:
            ids = jnp.asarray(self.ids).at[rows].get(mode="clip")
            return weights_of_ids(noise.stream, noise.lanes, ids, self.bayesian)
        fours, places = jnp.divmod(rows, ROWS_A_HASH)
        by_place = self.weights_of(noise, fours.astype(jnp.uint32))
        return lax.select_n(jnp.broadcast_to(places[:, None], by_place[0].shape), *by_place).T
