"""Replicates of a statistic of ranks, from one pass over its sorted rows for each tile."""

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
    design: Design
    statistic: Statistic
    constants: PyTree
    prepared: PyTree
    counts: Counts | None  # for a classical resample
    dtype: np.dtype = static()
    one_core = True

    @property
    def cost(self) -> int:
        return 2 * self.design.scheme.size + self.prepared.order.size

    @property
    def memory(self) -> int:  # type: ignore[override]
        return self.design.scheme.size

    def tile_size(self, hardware: Hardware) -> int:
        words = self.design.scheme.size // (1 if self.counts is None else 4)
        by_cache = max(hardware.stored_tile // words // _VECTOR * _VECTOR, _VECTOR)
        by_memory = 4 * hardware.temporaries // max(words, len(self.prepared.order) // 4)
        return max(min(by_cache, by_memory), 1)

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        rows = self.statistic._of_tile(self.constants, self.prepared, self._tile(noise))
        return rows.reshape(len(noise), -1).astype(self.dtype)

    def _tile(self, noise: Noise) -> Tile:
        design, scheme = self.design, self.design.scheme
        if self.counts is None:
            table = stored(lambda: scheme._by_unit(noise, self.dtype))
            slots = lax.iota(jnp.int32, scheme.size)
        else:
            table, slots = self.counts.words(noise), self.counts.slots
        multipliers = design.multipliers
        if design.unit_of_row is not None:
            slots = take(slots, design.unit_of_row)
        if multipliers is not None and multipliers.dtype.kind == "f":
            multipliers = multipliers.astype(self.dtype)
        return Tile(table, self.counts is not None, slots, multipliers)
