"""Replicates of a statistic of ranks, such as an AUC, by sweeps over its sorted rows.

The rows are sorted once. A *sweep* is one pass over them in that order, which keeps running sums of
the weights for a whole *tile*, or batch, of resamples. The resamples lie along the last axis, so
each step is a vector addition. The statistic does the sweep, and this module draws its weights. The
*engine* asks ``FromSweeps`` for one tile after another, with a ``Noise`` that holds the random
stream and the tile's resample numbers.

The design's *scheme* draws a table of weights for the *units*, which are rows or clusters of rows.
A row's *slot* is where its unit's weight lies in that table, and its *multiplier* is a fixed factor
on that weight, such as a sample weight.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import Hardware, stored
from jaxboot._core.execution.tiles import take
from jaxboot._core.tree import static
from jaxboot._core.types import PyTree
from jaxboot._resampling.draw.replicators import Replicator
from jaxboot.random import Noise
from jaxboot.stats import Statistic, Tile
from jaxboot.weights import Counts, Design

_VECTOR = 16  # resamples, short of which a CPU would leave part of each instruction idle


class FromSweeps(Replicator):
    """Draws a table of weights for each tile, and has the statistic sweep its sorted rows."""

    design: Design
    statistic: Statistic
    constants: PyTree  # what the statistic needs besides its data, such as a quantile's levels
    prepared: PyTree  # what the statistic made of the data, with the ``order`` that sorts its rows
    counts: Counts | None  # which draws a classical resample as bytes, four to a 32-bit word
    dtype: np.dtype = static()
    one_core = True

    @property
    def cost(self) -> int:
        """The work of one resample, to draw each unit and pass each row, where a mean's row is 1.

        The engine sizes its compiled calls by this, and decides how many threads are worth
        starting.
        """
        return 2 * self.design.scheme.size + self.prepared.order.size

    @property
    def memory(self) -> int:  # type: ignore[override]
        """The values that one resample holds, a weight a unit, by which the threads are limited."""
        return self.design.scheme.size

    def tile_size(self, hardware: Hardware) -> int:
        """Return how many resamples the engine should put in a tile.

        That is as many whole vectors of them as fit the cache, or fewer if memory is short. The
        hardware's ``stored_tile`` is how many values suit the cache, and its ``temporaries`` is an
        allowance of values in memory, of which a sweep may take four times as many. A resample is
        charged its column of the table, or a value for every four rows if that is more.
        """
        units_a_word = 1 if self.counts is None else 4
        words = self.design.scheme.size // units_a_word
        by_cache = max(hardware.stored_tile // words // _VECTOR * _VECTOR, _VECTOR)
        by_memory = 4 * hardware.temporaries // max(words, len(self.prepared.order) // 4)
        return max(min(by_cache, by_memory), 1)

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        """Return the statistic of the tile's resamples, a flat row for each, from one sweep."""
        rows = self.statistic._evaluate_tile(self.constants, self.prepared, self._tile(noise))
        return rows.reshape(len(noise), -1).astype(self.dtype)

    def _tile(self, noise: Noise) -> Tile:
        """Draw the tile's table of weights, a column a resample, and find each row's slot in it.

        The ``Tile`` is all that the statistic's sweep sees of the resamples. With ``counts``, the
        table has shape (words, resamples) and a slot is a byte. Otherwise it is (units, resamples).
        """
        design = self.design
        scheme = design.scheme
        if self.counts is None:
            # The table is written to memory once, or XLA would draw it again wherever it is read.
            table = stored(lambda: scheme._weights_by_unit(noise, self.dtype))
            slots = lax.iota(jnp.int32, scheme.size)
        else:
            table = self.counts.words(noise)
            slots = self.counts.slots
        multipliers = design.multipliers
        if design.unit_of_row is not None:
            slots = take(slots, design.unit_of_row)
        if multipliers is not None and multipliers.dtype.kind == "f":
            multipliers = multipliers.astype(self.dtype)
        return Tile(table, self.counts is not None, slots, multipliers)
