"""Quantiles of the columns of a table, without JAX's slow sort on a CPU."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.programs import Kernel
from jaxboot._core.types import AnyArray, namespace

_LONG = 2**13


def finite_quantiles(table: AnyArray, levels: AnyArray, is_sorted: bool = False) -> AnyArray:
    """NumPy's default quantiles of each column's finite entries.

    ``levels`` has shape (levels, columns) or (levels, 1), and the result (levels, columns).
    """
    run = _quantiles if namespace(table, levels) is np else _quantiles_in_jax
    return run(table, levels, is_sorted)


def _quantiles(table: Any, levels: AnyArray, is_sorted: bool) -> AnyArray:
    xp = namespace(table, levels)
    if xp is np and not is_sorted and table.size < _LONG and levels.shape[1] == 1:
        # The bookkeeping below would take several times as long as a small table's sort.
        ordered, position = np.sort(table, axis=0), levels * (len(table) - 1)
        if np.isfinite(ordered).all() and np.isfinite(position).all():
            low, high = (ordered[side(position[:, 0]).astype(int)] for side in (np.floor, np.ceil))
            return low + position % 1 * (high - low)
    with np.errstate(invalid="ignore", over="ignore"):
        whole = xp is np and np.isfinite(table.sum())  # one pass, and no temporary array
    counts = np.full((1, table.shape[1]), len(table)) if whole else xp.isfinite(table).sum(0)[None]
    last = xp.maximum(counts - 1, 0)
    position = levels * last.astype(table.dtype)
    below = xp.minimum(xp.nan_to_num(position).astype(last.dtype), last)
    ranks = xp.concatenate([below, xp.minimum(below + 1, last)])
    select = _select_on_host if xp is np else _select
    values = xp.take_along_axis(table, ranks, axis=0) if is_sorted else select(table, ranks)
    low, high = values[: len(below)], values[len(below) :]
    return low + (position - below.astype(table.dtype)) * (high - low)


_quantiles_in_jax = Kernel(_quantiles, ("is_sorted",))


def finite_first(table: AnyArray) -> AnyArray:
    """Each column sorted, with NaN last for the entries that are not finite."""
    xp = namespace(table)
    return xp.sort(xp.where(xp.isfinite(table), table, np.nan).T).T


def _nan_last(values: np.ndarray) -> np.ndarray:
    copy = np.array(values, order="C")
    if not np.isfinite(copy.sum()):
        copy[~np.isfinite(copy)] = np.nan
    return copy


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
        return np.take_along_axis(np.sort(_nan_last(table.T)).T, ranks, axis=0)
    values = np.empty(ranks.shape, table.dtype)
    for column, wanted in enumerate(ranks.T):
        if _select_by_brackets(table[:, column], wanted, values[:, column]):
            continue
        entries, settled = _nan_last(table[:, column]), 0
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
    table = jnp.where(jnp.isfinite(table), table, jnp.inf)
    width = 8 * table.dtype.itemsize
    unsigned = np.dtype(f"uint{width}").type
    sign = unsigned(1 << (width - 1))
    bits = lax.bitcast_convert_type(lax.stop_gradient(table).T, unsigned)
    keys = jnp.where(bits >= sign, ~bits, bits | sign)[None]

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
