"""The weights of many resamples, laid out for one pass over sorted rows.

With the resamples along the last axis, a running sum is an addition of vectors, and another
column's order is a lookup of whole rows.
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

BLOCK = 32  # rows whose running sums one fusion makes


class Tile(NamedTuple):
    """A row's weights are those at its slot of the table, times its multiplier."""

    table: Array  # a column for each resample; if it is packed, each word holds four counts
    is_packed: bool
    slots: Array
    multipliers: OptionalArray

    @property
    def num_resamples(self) -> int:
        return self.table.shape[1]

    def in_order(self, order: AnyArray) -> "Tile":
        """Return it with its rows in this order, and in blocks. Rows of weight 0 fill the last."""

        def arranged() -> tuple[Array, Array]:
            own = (
                jnp.ones_like(order) if self.multipliers is None else take(self.multipliers, order)
            )
            return in_blocks(take(self.slots, order)), in_blocks(own)

        slots, multipliers = stored(arranged)
        is_whole = self.multipliers is None and len(order) % BLOCK == 0
        return self._replace(slots=slots, multipliers=None if is_whole else multipliers)

    def at(self, place: PyTree) -> Array:
        """Give the weights of the rows at this index of the slots, along a new last axis."""
        slots = self.slots[place][..., None]
        values = take(self.table, slots[..., 0] >> 2 if self.is_packed else slots[..., 0])
        multipliers = None if self.multipliers is None else self.multipliers[place][..., None]
        return self._weights(values, slots, multipliers)

    def of_blocks(self, blocks: Array) -> Array:
        """Give each resample's weights in one block of its own, a column a resample."""
        slots, columns = take(self.slots, blocks).T, lax.iota(jnp.int32, self.num_resamples)
        rows = slots >> 2 if self.is_packed else slots
        values = take(self.table.ravel(), rows * self.num_resamples + columns)
        multipliers = None if self.multipliers is None else take(self.multipliers, blocks).T
        return self._weights(values, slots, multipliers)

    def _weights(self, values: Array, slots: Array, multipliers: OptionalArray) -> Array:
        weights = values >> 8 * (slots & 3) & 255 if self.is_packed else values
        return weights if multipliers is None else weights * multipliers

    def rows_of_blocks(self, *columns: Array) -> Iterator[tuple[Array, ...]]:
        """Yield the first row of every block, then the second, and so on.

        Each comes as its weights and its entries in the columns, with a row for each block.
        """
        for row in range(BLOCK):
            yield self.at((slice(None), row)), *(column[:, row, None] for column in columns)

    def block_totals(self, dtype: np.dtype) -> Array:
        """Add up each block's weights. Counts stay integers, and floats take this type."""
        totals = stored(lambda: add_up(weights for (weights,) in self.rows_of_blocks()))
        return totals.astype(dtype) if totals.dtype.kind == "f" else totals

    def block_sums(self, values: Array) -> Array:
        """Add up each block's weights times values that are in blocks too."""
        pairs = self.rows_of_blocks
        return stored(lambda: add_up(w.astype(x.dtype) * x for w, x in pairs(values)))


def in_blocks(rows: AnyArray) -> Array:
    return jnp.pad(rows, (0, -len(rows) % BLOCK)).reshape(-1, BLOCK)


def column_by_column(function: Callable[[PyTree], Array], prepared: PyTree) -> Array:
    """Apply a function of a tile to each column in turn. Their axes come last."""
    columns = jax.tree.map(lambda array: array.reshape(len(array), -1).T, prepared)
    if len(columns[0]) == 1:
        results = function(jax.tree.map(lambda array: array[0], columns))[None]
    else:
        results = scan(lambda _, column: (None, function(column)), None, columns)[1]
    return jnp.moveaxis(results, 0, -1)
