"""Quantiles of the columns of a table, without JAX's slow sort on a CPU.

A table is an array of shape (rows, columns). A quantile interpolates linearly between two
neighbouring order statistics, as NumPy's default does. A rank is a place in a sorted column,
counted from 0, with NaN last. Only the few ranks that are needed are selected: in NumPy by sorting,
partitioning or bracketing, as suits the size, and in JAX by bisection on the bits.

The rows are usually bootstrap replicates or posterior draws, and the quantiles the ends of their
intervals. A replicate may be undefined (NaN) or infinite, and neither may spoil the others.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.programs import Kernel
from jaxboot._core.types import AnyArray, namespace

_LONG = 2**13  # values from which selecting a few ranks beats sorting them all
_MOST_RANKS_SELECTED = 8  # each takes a pass of its own, so more are found by one sort
_SAMPLE_SIZE = 2**13  # about as many entries of a column are sorted to bracket a rank
_FEWEST_TO_BRACKET = 8 * _SAMPLE_SIZE
# A bracket reaches this many standard deviations of the sample's rank to each side, and as many
# places further for ranks near the ends, so that it seldom misses.
_BRACKET_REACH = 5


def defined_quantiles(table: AnyArray, levels: AnyArray) -> AnyArray:
    """Return NumPy's default quantiles of each column. NaN is left out, and infinity is ordered.

    ``levels`` are probabilities of shape (levels, columns) or (levels, 1), and the result has shape
    (levels, columns). For JAX's arrays the same code runs under ``jit``.
    """
    run = _quantiles if namespace(table, levels) is np else _quantiles_in_jax
    return run(table, levels)


@np.errstate(invalid="ignore", over="ignore")
def _quantiles(table: Any, levels: AnyArray) -> AnyArray:
    """Compute ``defined_quantiles`` in whichever of NumPy and JAX the arrays belong to.

    With n entries that are not NaN, level q lies at the fractional rank q * (n - 1).
    """
    xp = namespace(table, levels)
    if xp is np and table.size < _LONG and levels.shape[1] == 1:
        # The bookkeeping below would take several times as long as a small table's sort.
        quantiles = _quantiles_by_sorting(table, levels)
        if quantiles is not None:
            return quantiles

    is_all_finite = xp is np and np.isfinite(table.sum())  # one pass, and no temporary array
    counts = np.full((1, table.shape[1]), len(table)) if is_all_finite else num_defined(table)[None]
    last_rank = xp.maximum(counts - 1, 0)
    position = levels * last_rank.astype(table.dtype)
    # A NaN level is looked up at rank 0. Its share of the step to the next rank stays NaN.
    rank_below = xp.minimum(xp.nan_to_num(position).astype(last_rank.dtype), last_rank)
    rank_above = xp.minimum(rank_below + 1, last_rank)

    select = _select_on_host if xp is np else _select_by_bits
    values = select(table, xp.concatenate([rank_below, rank_above]))
    low = values[: len(rank_below)]
    high = values[len(rank_below) :]
    return interpolate(low, high, position - rank_below.astype(table.dtype))


def _quantiles_by_sorting(table: np.ndarray, levels: AnyArray) -> AnyArray | None:
    """Return the quantiles at ``levels`` of shape (levels, 1), or None unless all is finite.

    This is the quick path for a small table. On None the caller takes the general one.
    """
    ordered = np.sort(table, axis=0)
    position = levels * (len(table) - 1)
    if not (np.isfinite(ordered).all() and np.isfinite(position).all()):
        return None
    low = ordered[np.floor(position[:, 0]).astype(int)]
    high = ordered[np.ceil(position[:, 0]).astype(int)]
    return low + position % 1 * (high - low)


_quantiles_in_jax = Kernel(_quantiles)


def interpolate(low: AnyArray, high: AnyArray, share: AnyArray) -> AnyArray:
    """Return ``low + share * (high - low)``, but with no NaN from an infinite end.

    It interpolates a quantile between two order statistics, where the plain formula would take
    infinity from infinity. Any step towards an infinite ``high`` is infinite, and an infinite
    ``low`` stays so.
    """
    xp = namespace(low, high, share)
    is_unbounded = xp.isinf(low) | xp.isinf(high)
    gap = xp.where(is_unbounded, 0, high) - xp.where(is_unbounded, 0, low)
    return xp.where(xp.isinf(high) & (share > 0), high, low + share * gap)


def num_defined(table: AnyArray) -> AnyArray:
    """Count the entries of each column that are not NaN.

    Quantiles and tail shares leave out undefined replicates, so this is their sample size.
    """
    return (table == table).sum(0)


def _select_by_brackets(entries: np.ndarray, ranks: np.ndarray, found: np.ndarray) -> bool:
    """Write the order statistics of one column at ``ranks`` into ``found``, and tell if it worked.

    This is the idea of Floyd and Rivest (1975): a sample brackets each rank, so that only the
    entries inside the bracket need sorting. It fails if a bracket misses, or if there are too few
    entries or some are not finite.
    """
    if len(entries) < _FEWEST_TO_BRACKET or not np.isfinite(entries.sum()):
        return False
    # An even stride would sample only one half of entries that alternate between two kinds.
    odd_stride = (len(entries) // _SAMPLE_SIZE) | 1
    sample = np.sort(entries[::odd_stride])
    inside = entries[:0]
    num_below = 0
    # In rising order, so that neighbouring ranks can share a bracket.
    for i in ranks.argsort():
        if not 0 <= ranks[i] - num_below < len(inside):
            inside, num_below = _bracket(entries, sample, ranks[i])
        if not 0 <= ranks[i] - num_below < len(inside):
            return False
        found[i] = inside[ranks[i] - num_below]
    return True


def _bracket(entries: np.ndarray, sample: np.ndarray, rank: int) -> tuple[np.ndarray, int]:
    """Return the sorted entries that lie near ``rank``, and the number that lie below them.

    How many of the sorted ``sample`` lie below the entry of that rank is about binomial. So the
    bracket's ends are the sample's values some binomial standard deviations to each side.
    """
    share = rank / len(entries)
    binomial_sd = (len(sample) * share * (1 - share)) ** 0.5
    reach = _BRACKET_REACH * binomial_sd + _BRACKET_REACH
    low = int(share * len(sample) - reach)
    high = int(share * len(sample) + reach)
    is_below = entries < (sample[low] if low > 0 else -np.inf)
    is_not_above = entries <= (sample[high] if high < len(sample) else np.inf)
    inside = np.sort(entries[is_not_above ^ is_below])
    return inside, int(np.count_nonzero(is_below))


def _select_by_partitions(column: np.ndarray, ranks: np.ndarray, found: np.ndarray) -> None:
    """Write the order statistics of one column at ``ranks`` into ``found``.

    NumPy vectorises a partition only at a single rank. So the ranks are taken in rising order,
    and each partitions only the entries above the last.
    """
    entries = column.copy()
    num_settled = 0  # the entries before this place are the smallest
    for rank in np.unique(ranks):
        if rank == num_settled:
            value = np.fmin.reduce(entries[num_settled:])  # the next rank is just a minimum
        else:
            entries[num_settled:].partition(rank - num_settled)
            value = entries[rank]
            num_settled = rank + 1
        found[ranks == rank] = value


@np.errstate(invalid="ignore", over="ignore")
def _select_on_host(table: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return each column's order statistics at ``ranks``, of shape (ranks, columns), in NumPy."""
    if len(table) < _LONG or len(ranks) > _MOST_RANKS_SELECTED:
        ordered = np.sort(np.ascontiguousarray(table.T)).T
        return np.take_along_axis(ordered, ranks, axis=0)
    values = np.empty(ranks.shape, table.dtype)
    for column, wanted in enumerate(ranks.T):
        if not _select_by_brackets(table[:, column], wanted, values[:, column]):
            _select_by_partitions(table[:, column], wanted, values[:, column])
    return values


def _select_by_bits(table: Array, ranks: Array) -> Array:
    """Return each column's order statistics at ``ranks``, of shape (ranks, columns), in JAX.

    This is a radix selection, at a tenth of the cost of sorting. Each float becomes an unsigned
    key in the same order. The key of rank r is the largest number with at most r keys below it,
    and is built from its highest bit down by counting.
    """
    num_bits = 8 * table.dtype.itemsize
    unsigned = np.dtype(f"uint{num_bits}").type
    sign_bit = unsigned(1 << (num_bits - 1))
    bits = lax.bitcast_convert_type(lax.stop_gradient(table).T, unsigned)
    # Flipping a negative float's bits reverses their order. The sign bit lifts the others above.
    ordered_bits = jnp.where(bits >= sign_bit, ~bits, bits | sign_bit)
    # NaN takes the largest key. The axes are (1, columns, rows).
    keys = jnp.where(jnp.isnan(table).T, ~unsigned(0), ordered_bits)[None]

    def settle_bit(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        found, bit = state
        num_below = (keys < (found | bit)[..., None]).sum(-1, dtype=jnp.int32)
        found = jnp.where(num_below <= ranks, found | bit, found)
        return (found, bit >> 1), None

    start = jnp.zeros(ranks.shape, unsigned), jnp.asarray(sign_bit)
    (found, _), _ = scan(settle_bit, start, length=num_bits)
    # Looking the values up by row lets derivatives through.
    rows = jnp.argmax(keys == found[..., None], axis=-1)
    return jnp.take_along_axis(table, rows, axis=0)


def running_max(table: AnyArray) -> AnyArray:
    """Return the cumulative maximum down the first axis, in NumPy or JAX.

    The two libraries spell it differently. It makes Holm's adjusted p-values rise. With signs
    flipped, it makes the autocorrelations behind an effective sample size fall.
    """
    if namespace(table) is np:
        return np.maximum.accumulate(table)
    return lax.cummax(jnp.asarray(table))
