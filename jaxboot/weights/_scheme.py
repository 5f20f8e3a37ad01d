"""The base class of all ways to draw a resample, and what the bootstrap may ask of one.

Such a way is a *scheme*. A resample is a row of weights, one for each *unit*: a row of the data, or
a cluster of rows. Most statistics need only weighted sums of a table of *terms*, which has a row
for each unit and a column for each quantity to be summed. Resamples are drawn a *tile*, or batch,
at a time, and a ``Noise`` holds the random stream and the numbers of the tile's resamples.

Outside ``jit``, in an *eager* call, a built-in scheme is *padded* with units of weight 0 to one of
a few capacities, so that data of many sizes shares one compiled program, or *kernel*. On a CPU its
loops then *stop early*, at the last real unit.

Random numbers come from a *hash* of the stream and a counter, four words at a time. A *replicate*
is the statistic of one resample. The *engine*, which runs the kernel over all the tiles, sees a
scheme only through the methods here. The private ones are hooks that built-in schemes override.
"""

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

# Where loops stop early, a large capacity is cut into this many blocks or more.
_BLOCKS_A_CAPACITY = 32
# A tile that outgrows the cache for the sake of a wide table stays within both of these.
_WIDE_TILE_RESAMPLES = 32
_WIDE_TILE_WEIGHTS = 2**24


class Switches(NamedTuple):
    """Facts about a built-in scheme that let the bootstrap take shortcuts with it."""

    # Whether the units are drawn alike and independently. Replicates then vary as the rows do, so
    # that float32 resolves them.
    has_equal_units: bool = False
    has_continuous_weights: bool = False  # whether every unit always has some weight
    draws_ranks: bool = False  # whether it can draw a quantile's ranks with no weights
    allows_padding: bool = False  # whether it gives padded units no weight
    extra_cost: int = 0  # of drawing a unit's weight, on the scale of ``_cost_of_sums``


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
    _num_used: Count = field(default=None, kw_only=True, repr=False)
    _stops_early: bool = field(default=False, kw_only=True, repr=False)

    def indices(self, noise: Noise) -> Array:
        """Return the units that each resample picks, from 0 up to ``size``, one resample a row."""
        raise NotImplementedError(f"{type(self).__name__} must define indices or weights.")

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        """Return a row for each resample: integer counts, or ``dtype`` floats that average 1."""
        return count_picks(self.indices(noise), self.size, self._num_used)

    def rescaling(self) -> float | None:
        """Return what multiplies each replicate's distance from the estimate, if anything.

        A scheme whose resamples are smaller than the data needs this, since its replicates vary
        more than the estimate does.
        """
        return None

    def sums(self, noise: Noise, terms: Array, hardware: Hardware) -> tuple[Array, Array]:
        """Return ``weights @ terms``, and each resample's total weight.

        ``terms`` has shape (units, terms), and the results (resamples, terms) and (resamples,).
        Replace this method if there is a faster way than to form the weights.
        """
        weights = self.weights(noise, terms.dtype)
        if self._num_used is not None:
            terms = jnp.where(self._is_real_unit[:, None], terms, 0)
        # This is ``weights @ terms``, added in blocks so that float32 stays accurate.
        return long_product(weights, terms), weights.sum(1).astype(terms.dtype)

    # What the rest of the bootstrap may ask. These defaults suit independent, equal units.

    _switches = Switches()

    @property
    def _has_unbiased_variance(self) -> bool:
        """Whether a mean's replicates have its unbiased variance, and not the plug-in one.

        The plug-in variance of n observations is too small by the factor (n - 1) / n, which matters
        in small strata, so a stratified scheme corrects it. An interval must know of that, so as
        not to correct it twice. Callers also tell by this whether the user gave any strata.
        """
        return False

    @property
    def _num_units(self) -> Count:
        """The number of real units, which leaves out any padding.

        Draws and totals go by this, so that padding changes no resample.
        """
        return self.size if self._num_used is None else self._num_used

    @property
    def _is_real_unit(self) -> AnyArray:
        """A mask of length ``size`` that is true for real units, and false for padding.

        It keeps the padding out of sums, and out of the data's own weights.
        """
        return np.arange(self.size, dtype=np.int32) < self._num_units

    def _capacity_for_sums(self, num_terms: int, num_resamples: int, hardware: Hardware) -> int:
        """Return the number of units to which an eager call pads the scheme for ``sums``.

        By default that is a close fit, since the padding is worked on too. A scheme whose loops
        skip the padding overrides this with fewer, larger capacities, and so compiles less often.
        """
        return tight_capacity(self.size, num_resamples)

    def _weights_by_unit(self, noise: Noise, dtype: DTypeLike) -> Array:
        """Draw weights of shape (units, resamples). If they are floats, any scale will do.

        A statistic of sorted rows, such as an AUC, reads these a unit at a time for a whole tile,
        and so wants the resamples last. A scheme that can draw them in that order overrides this,
        to spare the transpose.
        """
        return self.weights(noise, dtype).T

    def _padded_for_sums(self, num_terms: int, num_resamples: int, hardware: Hardware) -> Self:
        """Return the scheme padded as suits ``sums`` in an eager call.

        A statistic of weighted sums asks for this, and then pads its table of terms to the new
        ``size``.
        """
        return self._padded(self._capacity_for_sums(num_terms, num_resamples, hardware), hardware)

    def _cost_of_sums(self, num_terms: int) -> int:
        """Estimate the work of one resample's ``sums``, where drawing and adding a weight is 1.

        From it the engine decides how many threads to start, and how many resamples to make between
        two returns to Python.
        """
        # Past a few terms the sums are a matrix product, in which a further term costs little.
        cost_of_terms = min(num_terms, 4 + num_terms // 16)
        return int(self._num_units) * (cost_of_terms + self._switches.extra_cost)

    def _padded(self, capacity: int, hardware: Hardware) -> Self:
        """Return a scheme with the same draws, whose kernel serves up to ``capacity`` units.

        An eager call does this so that a new size of data need not compile. It is only for a scheme
        with the switch ``allows_padding``.
        """
        return self._replace(
            size=capacity, _num_used=np.int32(self.size), _stops_early=hardware.stops_early
        )

    def _blocks(self, most: int, unit: int = 4, least: int = 64) -> tuple[Count, int]:
        """Divide the units into equal blocks for a loop, and return their number and length.

        The weighted sums of long data are drawn and added a block at a time, so that only one
        block's weights are ever in memory. ``most`` is the length that the caller has room for.

        Lengths count runs of ``unit`` consecutive units, by default the four that share a hash. An
        even split may pass ``most`` by a quarter, to spare a second block. Where loops stop early,
        the number of blocks may be traced and covers only the real units. A block then has
        ``least`` units or a small share of the capacity, so that the last one holds little padding.
        """
        num_groups = ceil_div(self.size, unit)
        if not self._stops_early:
            return even_split(num_groups, most)
        preferred = max(num_groups // _BLOCKS_A_CAPACITY, least // unit)
        length = max(min(most, preferred, num_groups), 1)
        # A single block covers the whole capacity, and needs no loop of traced length.
        if length == num_groups:
            return 1, length
        return ceil_div(self._num_used, unit * length), length

    def _takes_small_steps(self, num_terms: int) -> bool:
        """Tell whether ``sums`` loops over steps that are too short to share among cores.

        Such a step fits the first-level cache of a CPU. A scheme that takes them is given smaller
        tiles, and blocks of units to match.
        """
        return False

    @property
    def _picks_units(self) -> bool:
        """Whether the scheme defines ``indices``, so that a resample can be a list of units.

        If it does not, the bootstrap refuses a statistic that takes rows and no weights.
        """
        return type(self).indices is not Scheme.indices

    @property
    def _nesting(self) -> Any:
        """The map from strata to the groups of ``by=``, or None if the scheme has no groups.

        The user's ``by=`` asks for a statistic of each group of rows. A scheme that resamples all
        those groups at once overrides this, to give each stratum's group and the number of groups.
        The bootstrap then keeps each group's sums and influence values apart.
        """
        return None

    @property
    def _frequencies(self) -> OptionalArray:
        """How many observations each unit stands for. None means one each.

        The jackknife and the permutation test move single observations, and so must know of these.
        """
        return None

    @property
    def _observed_counts(self) -> AnyArray:
        """The integer weight of each unit in the data itself, which is 0 for padding.

        The estimate is the statistic under these weights, and the jackknife subtracts from them.
        """
        if self._frequencies is not None:
            return self._frequencies
        if self._num_used is None:
            return np.ones(self.size, np.int32)
        return self._is_real_unit.astype(np.int32)

    def _stratification(self) -> tuple[AnyArray, int]:
        """Return each unit's stratum, and the number of strata.

        Influence values are centred within strata, a permutation stays within them, and equal rows
        are merged into frequencies only within them. By default all units lie in one.
        """
        return np.zeros(self.size, np.int32), 1

    def _rank_law(self, levels: np.ndarray) -> PyTree:
        """Return the parameters from which ``_quantile_ranks`` draws, for these rising levels.

        Their shapes depend only on the number of levels, so that all sizes share a kernel. This
        runs once, in NumPy, to bootstrap the quantiles at those levels. Only a scheme with the
        switch ``draws_ranks`` defines it.
        """
        raise NotImplementedError

    def _quantile_ranks(self, noise: Noise, law: PyTree) -> tuple[Array, Array]:
        """Draw where each resample's quantiles lie in the sorted data, without forming weights.

        The two arrays, of shape (resamples, levels), hold the ranks of the values just below and
        just above each quantile. ``law`` comes from ``_rank_law``. A resample of a quantile then
        costs the same for any length of data.
        """
        raise NotImplementedError

    def _jackknife_order(self, length: int) -> tuple[AnyArray, int]:
        """Order the units so that a grouped jackknife may leave out runs of them together.

        Return that order and the length of a run, which a scheme may change from the ``length``
        asked for. Runs of independent units are random, since the data may be sorted.
        """
        units = np.arange(self.size, dtype=np.int32)
        if length > 1:
            return np.random.default_rng(0).permutation(units), length
        return units, length

    def _jackknife_groups(self, most: int, xp: ModuleType = np) -> AnyArray:
        """Return the units that each turn of the jackknife leaves out, in a row for each turn.

        A turn leaves out one unit, unless that would take over ``most`` turns. Units that do not
        fill a last row are never left out. The result has shape (turns, units a turn), and is an
        array of the library ``xp`` if a turn leaves out one unit. The cap bounds the cost of a
        statistic that each turn must evaluate afresh.
        """
        units, length = self._jackknife_order(ceil_div(self.size, most))
        if length == 1:  # in a trace, NumPy's numbers would be a constant as long as the data
            return xp.arange(self.size, dtype=np.int32)[:, None]
        return units[: self.size - self.size % length].reshape(-1, length)

    def _with_plug_in_variance(self) -> Self:
        """Return the textbook's form of the scheme, which has no correction of the variance.

        A studentized interval draws from this, as it divides by plug-in standard errors, and so
        does the counterpart of SciPy's bootstrap. Only a stratified scheme has a correction to
        undo.
        """
        return self

    def _check_studentizable(self, weighted: bool) -> None:
        """Raise an error if the scheme allows no studentized interval.

        That interval calls this before it draws. ``weighted`` says whether the statistic takes
        weights, and not resampled rows, which matters to an override.
        """
        if self.rescaling() is not None:
            raise ValueError(f"{type(self).__name__} rescales, so it has no studentized interval.")

    def _warnings(self, unit: str) -> tuple[str, ...]:
        """Return any warnings about how the data is resampled. By default there are none.

        The user sees them with the result. ``unit`` is their word for a unit: "row" or "cluster". A
        stratified scheme, for one, reports strata of a single unit.
        """
        return ()

    def _resamples_a_tile(self, num_terms: int, hardware: Hardware) -> int:
        """Return how many resamples to hand to ``sums`` at once.

        That is as many as keep their weights and sums within ``hardware.stored_tile`` values, which
        suits the cache.
        """
        by_cache = hardware.stored_tile // (self.size + num_terms)
        # A wide table is read once a tile, so that read is worth a tile past the cache.
        by_width = min(num_terms, _WIDE_TILE_RESAMPLES, _WIDE_TILE_WEIGHTS // self.size)
        return max(by_cache, by_width, 1)


def count_picks(indices: Array, size: int, used: Count = None) -> Array:
    """Count how often each row of ``indices`` holds each of ``size`` units.

    The result has shape (rows, size). With ``used``, only that many entries of a row are counted.
    This turns the units that resamples pick, or that a jackknife leaves out, into weights. A padded
    scheme passes ``used``, since it draws more indices than it has real units.
    """
    num_rows = len(indices)
    num_cells = num_rows * size
    cells = indices + size * lax.iota(jnp.int32, num_rows)[:, None]
    if used is not None:
        # The other entries are sent past the end, where the scatter drops them.
        cells = jnp.where(lax.iota(jnp.int32, cells.shape[1]) < used, cells, num_cells)
    counts = jnp.zeros(num_cells, jnp.int32)
    counts = counts.at[cells.ravel()].add(1, mode="drop", wrap_negative_indices=False)
    return counts.reshape(-1, size)


def stored_lanes(draw: Callable[[], list[Array]]) -> list[Array]:
    """Return ``draw()``, four 32-bit arrays that share a hash, written to memory.

    One hash gives four random words, and a *lane* is the array of draws made from one of the four.
    Storing the lanes keeps XLA from fusing the hash into each of their consumers. A CPU fusion has
    one output, so four arrays would repeat the hash four times. With their bits packed as two
    complex arrays they repeat it only twice.
    """
    dtype = jax.eval_shape(draw)[0].dtype

    def in_pairs() -> tuple[Array, Array]:
        a, b, c, d = (lax.bitcast_convert_type(lane, jnp.float32) for lane in draw())
        return lax.complex(a, b), lax.complex(c, d)

    return [
        lax.bitcast_convert_type(part, dtype) for z in stored(in_pairs) for part in (z.real, z.imag)
    ]


def stored_indices(draw: Callable[[], list[Array]], bound: int) -> list[Array]:
    """Return ``draw()``, four arrays of indices under ``bound``, written to memory.

    The four share a hash, and a CPU with no fast gather would not vectorise a hash that is fused
    with one. Four 16-bit indices fit one complex number, so that one fusion hashes them once.
    """
    if bound > 2**16:
        return stored_lanes(draw)

    def packed() -> Array:
        a, b, c, d = draw()
        real = lax.bitcast_convert_type(a | (b << 16), jnp.float32)
        imaginary = lax.bitcast_convert_type(c | (d << 16), jnp.float32)
        return lax.complex(real, imaginary)

    all_four = stored(packed)
    lanes: list[Array] = []
    for part in (all_four.real, all_four.imag):
        pair = lax.bitcast_convert_type(part, jnp.int32)
        lanes.extend((pair >> shift) & 0xFFFF for shift in (0, 16))
    return lanes
