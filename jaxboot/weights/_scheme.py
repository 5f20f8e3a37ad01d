"""What the engine asks of a way to draw weights."""

from collections.abc import Callable
from dataclasses import field
from types import ModuleType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.execution.capacity import tight_capacity
from jaxboot._core.execution.hardware import Hardware, stored
from jaxboot._core.execution.tiles import ceil_div, even_split, long_product
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, Count, OptionalArray, PyTree
from jaxboot.random import Noise


class Switches(NamedTuple):
    """What lets the engine take shortcuts with a built-in scheme."""

    plain: bool = False  # whether replicates vary as the rows do, so that float32 resolves them
    smooth: bool = False  # whether every unit always has some weight
    draws_ranks: bool = False  # whether it can draw a quantile's ranks with no weights
    pads: bool = False  # whether it gives padded units no weight
    extra_cost: int = 0  # of drawing a unit's weight, in weights of a fused mean


class Scheme(Tree):
    """A way to draw resamples. Subclass it, and pass an instance as ``scheme=``.

    Define ``indices`` if a resample picks units, and otherwise ``weights``. A unit is a row, or
    with ``clusters=`` a cluster. The other methods have defaults. A subclass is a frozen
    dataclass; new values of its ``int``, ``bool`` and ``str`` fields compile again.

    >>> class Halves(jb.weights.Scheme):
    ...     def weights(self, noise, dtype):
    ...         return 2 * (noise.uniform((len(noise), self.size)) < 0.5)
    >>> round(float(jb.bootstrap(0, [0, 1] * 200, scheme=Halves()).standard_error), 3)
    0.025
    """

    size: int = field(default=0, kw_only=True, repr=False)
    """The number of units, which the bootstrap fills in."""
    # A built-in scheme may be padded. Its size is then a capacity, of which this many are units.
    _used: Count = field(default=None, kw_only=True, repr=False)
    _stops_early: bool = field(default=False, kw_only=True, repr=False)

    def indices(self, noise: Noise) -> Array:
        """The units that each resample picks, from 0 up to ``size``, one resample a row."""
        raise NotImplementedError(f"{type(self).__name__} must define indices or weights.")

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        """One resample a row: integer counts, or floats of type ``dtype`` that average 1."""
        return count(self.indices(noise), self.size, self._used)

    def rescaling(self) -> float | None:
        """What multiplies each replicate's distance from the estimate, if anything."""
        return None

    def sums(self, noise: Noise, terms: Array, hardware: Hardware) -> tuple[Array, Array]:
        """``weights @ terms``, and each row's total weight. Replace it if there is a faster way."""
        weights = self.weights(noise, terms.dtype)
        terms = terms if self._used is None else jnp.where(self._present[:, None], terms, 0)
        return long_product(weights, terms), weights.sum(1).astype(terms.dtype)

    # What the rest of the bootstrap may ask. These defaults suit independent, equal units.

    _switches = Switches()

    @property
    def _unbiased(self) -> bool:
        """Whether a mean's replicates have its unbiased variance, and not the plug-in one."""
        return False

    @property
    def _num_units(self) -> Count:
        return self.size if self._used is None else self._used

    @property
    def _present(self) -> AnyArray:
        return np.arange(self.size, dtype=np.int32) < self._num_units

    def _capacity_for_sums(self, num_terms: int, num_resamples: int, hardware: Hardware) -> int:
        return tight_capacity(self.size, num_resamples)

    def _by_unit(self, noise: Noise, dtype: DTypeLike) -> Array:
        """Give its weights with a row for each unit, on any scale if they are floats."""
        return self.weights(noise, dtype).T

    def _for_sums(self, num_terms: int, num_resamples: int, hardware: Hardware) -> Self:
        """Return it padded for ``sums`` in an eager call."""
        return self._padded(self._capacity_for_sums(num_terms, num_resamples, hardware), hardware)

    def _cost_of_sums(self, num_terms: int) -> int:
        """Estimate the work of one resample's ``sums``, in weights of a fused mean."""
        a_unit = min(num_terms, 4 + num_terms // 16) + self._switches.extra_cost
        return int(self._num_units) * a_unit

    def _padded(self, capacity: int, hardware: Hardware) -> Self:
        """The same draws, from a kernel that serves any number of units up to ``capacity``."""
        return self._replace(
            size=capacity, _used=np.int32(self.size), _stops_early=hardware.stops_early
        )

    def _blocks(self, most: int, unit: int = 4, least: int = 64) -> tuple[Count, int]:
        """How many blocks cover the units, and their length, in groups of ``unit``.

        Where loops stop early, a block has ``least`` units or a small share of the capacity, so
        that the last holds little padding.
        """
        groups = ceil_div(self.size, unit)
        if not self._stops_early:
            return even_split(groups, most)
        length = max(min(most, max(groups // 32, least // unit), groups), 1)
        return (1 if length == groups else ceil_div(self._used, unit * length)), length

    def _takes_small_steps(self, num_terms: int) -> bool:
        """Whether its sums come in steps too short to share among cores."""
        return False

    @property
    def _picks_units(self) -> bool:
        return type(self).indices is not Scheme.indices

    @property
    def _nesting(self) -> Any:
        """How its strata lie in the groups of ``by=``, if it draws for all of those at once."""
        return None

    @property
    def _table(self) -> OptionalArray:
        """How many observations each unit stands for, unless all stand for one."""
        return None

    @property
    def _observed(self) -> AnyArray:
        """The integer weights that give the data itself."""
        if self._table is not None:
            return self._table
        return (
            np.ones(self.size, np.int32) if self._used is None else self._present.astype(np.int32)
        )

    def _stratification(self) -> tuple[AnyArray, int]:
        """Each unit's stratum, and the number of strata."""
        return np.zeros(self.size, np.int32), 1

    def _rank_law(self, levels: np.ndarray) -> PyTree:
        """Arrays for ``quantile_ranks``. Their shapes depend only on the number of levels."""
        raise NotImplementedError

    def _quantile_ranks(self, noise: Noise, law: PyTree) -> tuple[Array, Array]:
        """The ranks in the data of each resample's values on either side of each level."""
        raise NotImplementedError

    def _jackknife_order(self, length: int) -> tuple[AnyArray, int]:
        """The units in an order whose runs may be left out together, and the length of a run."""
        units = np.arange(self.size, dtype=np.int32)
        return (np.random.default_rng(0).permutation(units) if length > 1 else units), length

    def _jackknife_groups(self, most: int, xp: ModuleType = np) -> AnyArray:
        """Give the units to leave out together: one each, unless that takes over ``most`` turns."""
        units, length = self._jackknife_order(ceil_div(self.size, most))
        if length == 1:  # in a trace, NumPy's numbers would be a constant as long as the data
            return xp.arange(self.size, dtype=np.int32)[:, None]
        return units[: self.size - self.size % length].reshape(-1, length)

    def _plug_in(self) -> Self:
        """The textbook's form of an unbiased scheme."""
        return self

    def _check_studentizable(self, weighted: bool) -> None:
        if self.rescaling() is not None:
            raise ValueError(f"{type(self).__name__} rescales, so it has no studentized interval.")

    def _warnings(self, unit: str) -> tuple[str, ...]:
        return ()

    def _resamples_a_tile(self, num_terms: int, hardware: Hardware) -> int:
        """How many resamples to hand to ``sums`` at once."""
        # A wide table is read once a tile, so that read is worth a tile past the cache.
        wide = min(num_terms, 32, 2**24 // self.size)
        return max(hardware.stored_tile // (self.size + num_terms), wide, 1)


def count(indices: Array, size: int, used: Count = None) -> Array:
    """How often each row of ``indices`` holds each unit, among its first ``used`` entries."""
    flat = indices + size * lax.iota(jnp.int32, len(indices))[:, None]
    if used is not None:
        flat = jnp.where(lax.iota(jnp.int32, flat.shape[1]) < used, flat, len(indices) * size)
    counts = jnp.zeros(len(indices) * size, jnp.int32).at[flat.ravel()]
    return counts.add(1, mode="drop", wrap_negative_indices=False).reshape(-1, size)


def stored_lanes(draw: Callable[[], list[Array]]) -> list[Array]:
    """Write to memory four 32-bit arrays that share a hash.

    A CPU fusion has one output, so as two complex arrays they repeat the hash only twice.
    """
    dtype = jax.eval_shape(draw)[0].dtype

    def in_pairs() -> tuple[Array, Array]:
        a, b, c, d = (lax.bitcast_convert_type(lane, jnp.float32) for lane in draw())
        return lax.complex(a, b), lax.complex(c, d)

    return [
        lax.bitcast_convert_type(part, dtype) for z in stored(in_pairs) for part in (z.real, z.imag)
    ]


def stored_indices(draw: Callable[[], list[Array]], bound: int) -> list[Array]:
    """Write to memory four arrays of indices under ``bound``, which share a hash.

    A CPU with no fast gather would not vectorise a hash that is fused with one.
    """
    if bound > 2**16:
        return stored_lanes(draw)

    def packed() -> Array:
        """Four short indices fit one complex number, so that one fusion hashes them once."""
        a, b, c, d = draw()
        pairs = (lax.bitcast_convert_type(x | y << 16, jnp.float32) for x, y in ((a, b), (c, d)))
        return lax.complex(*pairs)

    both = stored(packed)
    pairs = (lax.bitcast_convert_type(half, jnp.int32) for half in (both.real, both.imag))
    return [pair >> shift & 0xFFFF for pair in pairs for shift in (0, 16)]
