"""Quantiles of the columns of a table, without JAX's slow sort on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._inputs import AnyArray, namespace


def finite_quantiles(table: AnyArray, levels: AnyArray) -> AnyArray:
    """NumPy's default quantiles of each column's finite entries.

    ``levels`` has shape (levels, columns) or (levels, 1), and the result (levels, columns).
    """
    xp = namespace(table, levels)
    finite = xp.isfinite(table)
    last = xp.maximum(finite.sum(0, keepdims=True) - 1, 0)
    position = levels * last.astype(table.dtype)
    below = xp.minimum(xp.nan_to_num(position).astype(last.dtype), last)
    ranks = xp.concatenate([below, xp.minimum(below + 1, last)])
    if xp is np:
        columns = np.array(table.T, order="C")
        if not finite.all():
            columns[~finite.T] = np.nan
        columns.sort()
        values = np.take_along_axis(columns.T, ranks, axis=0)
    else:
        values = _select(jnp.where(finite, table, jnp.inf), ranks)
    low, high = values[: len(below)], values[len(below) :]
    return low + (position - below.astype(table.dtype)) * (high - low)


@jax.jit
def _select(table: Array, ranks: Array) -> Array:
    """Order statistics, found a bit at a time by counting: a tenth of the cost of sorting."""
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
    (found, _), _ = lax.scan(settle_bit, start, length=width)
    # Looking the values up by row lets derivatives through.
    return jnp.take_along_axis(table, jnp.argmax(keys == found[..., None], axis=-1), axis=0)
