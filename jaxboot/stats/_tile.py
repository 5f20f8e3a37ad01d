"""The weights of many resamples, laid out for one pass over sorted rows.

Statistics of ranks, such as quantiles and the AUC, need running sums of the weights in the order of
the data. A *tile* is a batch of resamples that are computed together. With the resamples along the
last axis, a running sum is an addition of vectors, and another column's order is a lookup of whole
rows. The sorted rows are cut into *blocks* of ``BLOCK``, which are all summed at once.

``stored(f)`` is ``f()`` written to memory, so that XLA does not repeat it in each of its consumers.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import stored
from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.tiles import add_up, take
from jaxboot._core.types import AnyArray, OptionalArray, PyTree

BLOCK = 32  # rows whose running sums are unrolled into one compiled pass


class Tile(NamedTuple):
    """The weight of each row of the data in each resample of a batch.

    A row's weights are those at its *slot* of the table, times its multiplier. Rows that are
    resampled together, as those of a cluster are, share a slot. A multiplier is the same in every
    resample, and is 0 for a row of padding. The table has the shape (slots, resamples). If it is
    packed, each word holds four counts of one byte: slot ``s`` is byte ``s % 4`` of row ``s // 4``.

    ``slots`` and ``multipliers`` have the shape (rows,) at first, and (blocks, BLOCK) after
    ``in_order``. The methods that speak of blocks need the second form.
    """

    table: Array
    is_packed: bool
    slots: Array
    multipliers: OptionalArray  # None if all are 1

    @property
    def num_resamples(self) -> int:
        """How many resamples the batch holds, which is the length of every result's last axis."""
        return self.table.shape[1]

    def in_order(self, order: AnyArray) -> "Tile":
        """Return the tile with its rows in this order, in blocks that are padded with weight 0.

        ``order`` lists the rows as a column sorts them. Only the slots and multipliers move, so all
        columns share one table.
        """

        def arranged() -> tuple[Array, Array]:
            if self.multipliers is None:
                multipliers = jnp.ones_like(order)
            else:
                multipliers = take(self.multipliers, order)
            return in_blocks(take(self.slots, order)), in_blocks(multipliers)

        slots, multipliers = stored(arranged)
        all_are_one = self.multipliers is None and len(order) % BLOCK == 0
        return self._replace(slots=slots, multipliers=None if all_are_one else multipliers)

    def at(self, place: PyTree) -> Array:
        """Return the weights of the rows at ``slots[place]``, with a new last axis of resamples."""
        slots = self.slots[place][..., None]
        # ``take`` indexes with no check of bounds. A packed row of the table holds four slots.
        values = take(self.table, slots[..., 0] >> 2 if self.is_packed else slots[..., 0])
        multipliers = None if self.multipliers is None else self.multipliers[place][..., None]
        return self._weights(values, slots, multipliers)

    def of_blocks(self, blocks: Array) -> Array:
        """Return resample ``i``'s weights in block ``blocks[i]``, as (BLOCK, resamples).

        A quantile lies in a different block in each resample, and only that one is searched.
        """
        slots = take(self.slots, blocks).T
        resamples = lax.iota(jnp.int32, self.num_resamples)
        table_rows = slots >> 2 if self.is_packed else slots
        values = take(self.table.ravel(), table_rows * self.num_resamples + resamples)
        multipliers = None if self.multipliers is None else take(self.multipliers, blocks).T
        return self._weights(values, slots, multipliers)

    def _weights(self, values: Array, slots: Array, multipliers: OptionalArray) -> Array:
        """Turn entries of the table into weights: unpack each slot's byte, and multiply."""
        weights = (values >> (8 * (slots & 3))) & 0xFF if self.is_packed else values
        return weights if multipliers is None else weights * multipliers

    def rows_of_blocks(self, *columns: Array) -> Iterator[tuple[Array, ...]]:
        """Yield the first row of every block, then the second, and so on.

        Each item holds those rows' weights, of shape (blocks, resamples), and then their entries in
        each of ``columns``, of shape (blocks, 1). The columns must already be in blocks. A Python
        loop over these unrolls into one fused pass, which runs through all blocks at once.
        """
        for row in range(BLOCK):
            weights = self.at((slice(None), row))
            entries = [column[:, row, None] for column in columns]
            yield weights, *entries

    def block_totals(self, dtype: np.dtype) -> Array:
        """Sum each block's weights, as (blocks, resamples). Only float weights take ``dtype``.

        Their running sum tells in which block a quantile or a cut lies.
        """
        totals = stored(lambda: add_up(weights for (weights,) in self.rows_of_blocks()))
        return totals.astype(dtype) if totals.dtype.kind == "f" else totals

    def block_sums(self, values: Array) -> Array:
        """Sum weight times value in each block, as (blocks, resamples). ``values`` is in blocks.

        With labels as the values this gives the weight of the positives, and with the data a
        trimmed mean's partial sums.
        """

        def sums() -> Array:
            rows = self.rows_of_blocks(values)
            return add_up(weights.astype(value.dtype) * value for weights, value in rows)

        return stored(sums)


def in_blocks(rows: AnyArray) -> Array:
    """Reshape a vector to (blocks, BLOCK), with zeros to fill the last block.

    That lays out sorted values or labels as ``Tile.in_order`` lays out their weights.
    """
    return jnp.pad(rows, (0, -len(rows) % BLOCK)).reshape(-1, BLOCK)


def column_by_column(function: Callable[[PyTree], Array], prepared: PyTree) -> Array:
    """Apply ``function`` to each column of ``prepared`` in turn, and stack on a last axis.

    ``prepared`` is a tuple of arrays of shape (rows, ...), whose later axes are flattened into
    columns. ``function`` gets the same tuple with one vector in place of each array. Each column
    sorts the rows in its own way, so each needs its own pass over a tile.
    """
    columns = jax.tree.map(lambda array: array.reshape(len(array), -1).T, prepared)
    if len(columns[0]) == 1:
        results = function(jax.tree.map(lambda array: array[0], columns))[None]
    else:
        results = scan(lambda _, column: (None, function(column)), None, columns)[1]
    return jnp.moveaxis(results, 0, -1)
