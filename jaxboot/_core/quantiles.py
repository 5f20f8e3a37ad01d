"""Quantiles of the columns of a table, without JAX's slow sort on a CPU."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.programs import Kernel
from jaxboot._core.types import AnyArray, namespace

_LONG = 2**13


def defined_quantiles(table: AnyArray, levels: AnyArray) -> AnyArray:
    """Return NumPy's default quantiles of each column. NaN is left out, and infinity is ordered.

    ``levels`` has shape (levels, columns) or (levels, 1), and the result (levels, columns).
    """
    run = _quantiles if namespace(table, levels) is np else _quantiles_in_jax
    return run(table, levels)


@np.errstate(invalid="ignore", over="ignore")
def _quantiles(table: Any, levels: AnyArray) -> AnyArray:
    xp = namespace(table, levels)
    if xp is np and table.size < _LONG and levels.shape[1] == 1:
        # The bookkeeping below would take several times as long as a small table's sort.
        ordered, position = np.sort(table, axis=0), levels * (len(table) - 1)
        if np.isfinite(ordered).all() and np.isfinite(position).all():
            low, high = (ordered[side(position[:, 0]).astype(int)] for side in (np.floor, np.ceil))
            return low + position % 1 * (high - low)
    whole = xp is np and np.isfinite(table.sum())  # one pass, and no temporary array
    counts = np.full((1, table.shape[1]), len(table)) if whole else num_defined(table)[None]
    last = xp.maximum(counts - 1, 0)
    position = levels * last.astype(table.dtype)
    below = xp.minimum(xp.nan_to_num(position).astype(last.dtype), last)
    ranks = xp.concatenate([below, xp.minimum(below + 1, last)])
    values = (_select_on_host if xp is np else _select)(table, ranks)
    return between(values[: len(below)], values[len(below) :], position - below.astype(table.dtype))


_quantiles_in_jax = Kernel(_quantiles)


def between(low: AnyArray, high: AnyArray, share: AnyArray) -> AnyArray:
    """Interpolate from ``low`` to ``high``. Any step towards an infinite one is infinite."""
    xp = namespace(low, high, share)
    is_unbounded = xp.isinf(low) | xp.isinf(high)
    gap = xp.where(is_unbounded, 0, high) - xp.where(is_unbounded, 0, low)
    return xp.where(xp.isinf(high) & (share > 0), high, low + share * gap)


def num_defined(table: AnyArray) -> AnyArray:
    """Count the entries of each column that are not NaN."""
    return (table == table).sum(0)


def _select_by_brackets(entries: np.ndarray, ranks: np.ndarray, found: np.ndarray) -> bool:
    """Floyd and Rivest's way: a sample brackets each rank, so that few entries need sorting.

    False if a bracket missed, or there are too few entries or some are not finite.
    """
    if len(entries) < 8 * _LONG or not np.isfinite(entries.sum()):
        return False
    sample, inside, below = np.sort(entries[:: len(entries) // _LONG | 1]), entries[:0], 0
    for i in ranks.argsort():
        if not 0 <= ranks[i] - below < len(inside):
            share = ranks[i] / len(entries)
            reach = 5 * (len(sample) * share * (1 - share)) ** 0.5 + 5
            low, high = (int(share * len(sample) + side * reach) for side in (-1, 1))
            under = entries < (sample[low] if low > 0 else -np.inf)
            up_to = entries <= (sample[high] if high < len(sample) else np.inf)
            inside, below = np.sort(entries[up_to ^ under]), int(np.count_nonzero(under))
        if not 0 <= ranks[i] - below < len(inside):
            return False
        found[i] = inside[ranks[i] - below]
    return True


@np.errstate(invalid="ignore", over="ignore")
def _select_on_host(table: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    if len(table) < _LONG or len(ranks) > 8:
        return np.take_along_axis(np.sort(np.ascontiguousarray(table.T)).T, ranks, axis=0)
    values = np.empty(ranks.shape, table.dtype)
    for column, wanted in enumerate(ranks.T):
        if _select_by_brackets(table[:, column], wanted, values[:, column]):
            continue
        entries, settled = table[:, column].copy(), 0
        # NumPy vectorises a partition only at a single rank. The rank after it is a minimum.
        for rank in np.unique(wanted):
            if rank == settled:
                value = np.fmin.reduce(entries[settled:])
            else:
                entries[settled:].partition(rank - settled)
                value, settled = entries[rank], rank + 1
            values[wanted == rank, column] = value
    return values


def _select(table: Array, ranks: Array) -> Array:
    """Order statistics, found a bit at a time by counting: a tenth of the cost of sorting."""
    width = 8 * table.dtype.itemsize
    unsigned = np.dtype(f"uint{width}").type
    sign = unsigned(1 << (width - 1))
    bits = lax.bitcast_convert_type(lax.stop_gradient(table).T, unsigned)
    keys = jnp.where(bits >= sign, ~bits, bits | sign)
    keys = jnp.where(jnp.isnan(table).T, ~unsigned(0), keys)[None]

    def settle_bit(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        found, bit = state
        below = (keys < (found | bit)[..., None]).sum(-1, dtype=jnp.int32)
        return (jnp.where(below <= ranks, found | bit, found), bit >> 1), None

    start = jnp.zeros(ranks.shape, unsigned), jnp.asarray(sign)
    (found, _), _ = scan(settle_bit, start, length=width)
    # Looking the values up by row lets derivatives through.
    return jnp.take_along_axis(table, jnp.argmax(keys == found[..., None], axis=-1), axis=0)


def running_max(table: AnyArray) -> AnyArray:
    """Down the first axis."""
    return (
        np.maximum.accumulate(table) if namespace(table) is np else lax.cummax(jnp.asarray(table))
    )
