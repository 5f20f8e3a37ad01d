"""Whole matrices of Dirichlet or multinomial weights, for code that wants them.

The bootstrap itself never holds such a matrix. Here it is filled a *tile*, or batch of resamples,
at a time, so that the temporaries stay small. Each weight is a hash of the key's ``stream``, its
resample and its column, so it does not depend on the tiling. The draws are made by the bootstrap's
own schemes, ``Dirichlet`` and ``Multinomial``, from a ``Noise`` that holds the stream and a tile's
resample numbers.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxboot._core.execution.hardware import Hardware, by_platform, stored
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.execution.tiles import map_tiles
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import check_positive, check_size, whole_number
from jaxboot._core.types import AnyArray, default_float
from jaxboot.random import Address, Key, Noise, Purpose, dirichlet_at, stream_of, to_exponential
from jaxboot.weights._dirichlet import Dirichlet, exponential_lanes, sums_over_lanes
from jaxboot.weights._multinomial import Multinomial

# A tile of resamples whose totals alone are wanted is sized for this many weights of each.
_WEIGHTS_A_RESAMPLE = 512
# A GPU counts straight into the matrix, as far as 32 bits can number its cells.
_MOST_CELLS_AT_ONCE = 2**30


@entry_point
def dirichlet(
    key: Key, n: int, num_resamples: int, concentration: ArrayLike | None = None
) -> Array:
    """Dirichlet weights of shape ``(num_resamples, n)``, whose rows sum to 1.

    With no ``concentration`` they are flat, and ``n`` times them are the weights that
    ``bayesian_bootstrap`` uses for the same key, under 10,000 rows or with ``rowwise=True``.

    Args:
        concentration: One positive number, or one for each of the ``n`` columns.

    >>> jb.weights.dirichlet(0, 5, 2).sum(1).round(5)
    Array([1., 1.], dtype=float32)
    """
    n, num_resamples = _shape(n, num_resamples)
    alpha = None
    if concentration is not None:
        alpha = as_numbers("concentration", concentration)
        if alpha.shape not in ((), (n,)):
            raise ValueError(f"concentration must be one number or {n}, not shape {alpha.shape}.")
        check_positive("concentration", alpha)
    return _dirichlet(stream_of(key), alpha, n, num_resamples, default_float())


@entry_point
def multinomial(key: Key, n: int, num_resamples: int) -> Array:
    """Multinomial counts of shape ``(num_resamples, n)``, whose rows sum to ``n``.

    They are the weights that ``bootstrap`` uses for the same key, under 10,000 rows or with
    ``rowwise=True``.

    >>> jb.weights.multinomial(0, 5, 2).sum(1)
    Array([5, 5], dtype=int32)
    """
    return _multinomial(stream_of(key), *_shape(n, num_resamples))


def _shape(n: int, num_resamples: int) -> tuple[int, int]:
    """Return both sizes as integers, or raise an error if one is invalid or the matrix too big.

    Both public functions check this first, so that the user gets advice and not a failed
    allocation.
    """
    n = whole_number("n", n)
    num_resamples = whole_number("num_resamples", num_resamples)
    advice = "jb.bootstrap and jb.bayesian_bootstrap never hold the matrix."
    check_size("The matrix of weights", n * num_resamples, 2**32, advice)
    return n, num_resamples


@kernel("n", "num_resamples", "dtype")
def _dirichlet(
    stream: AnyArray, alpha: AnyArray | None, n: int, num_resamples: int, dtype: DTypeLike
) -> Array:
    """Draw Dirichlet(``alpha``) rows, in a matrix of shape (num_resamples, n).

    With no ``alpha`` they are flat: Exp(1) draws divided by their row's total. A traced ``alpha``
    that is not positive gives NaN. This is the compiled part of ``dirichlet``.
    """

    def tile(resamples: Array) -> Array:
        """Draw the rows of the resamples with these numbers, with shape (resamples, n)."""
        if alpha is None:
            noise = Noise(stream, resamples, first=True)
            draws = Dirichlet(size=n).unnormalised(noise).astype(dtype)
            # With the totals written to memory, the product goes straight into the whole matrix.
            return draws * stored(lambda: 1 / draws.sum(1, keepdims=True))
        address = Address(stream, resamples[:, None], lax.iota(jnp.uint32, n))
        return dirichlet_at(address, jnp.where(alpha > 0, alpha, jnp.nan).astype(dtype))

    def totals_of(hardware: Hardware, resamples: Array) -> Array:
        """Add up the Exp(1) draws of each of these resamples, without storing them."""
        noise = Noise(stream, resamples, first=True)
        no_terms = jnp.zeros((n, 1), dtype)
        weights_of = partial(exponential_lanes, noise)
        # This draws a block at a time, and the last column of its sums is that of the weights.
        return sums_over_lanes(weights_of, len(noise), no_terms, hardware, Dirichlet(size=n))[:, -1]

    def whole(hardware: Hardware) -> Array:
        """Fill the matrix: a tile at a time, or on a GPU the totals first and then all at once."""
        # Only a GPU fuses reductions. Elsewhere a tile holds about ``stored_tile`` weights.
        if alpha is not None or not hardware.fuses_reductions:
            return map_tiles(tile, num_resamples, hardware.stored_tile // n)
        # A GPU hashes twice for less than it takes to store the draws between the two passes.
        resamples_a_tile = hardware.fused_tile // _WEIGHTS_A_RESAMPLE
        totals = map_tiles(partial(totals_of, hardware), num_resamples, resamples_a_tile)
        resamples = lax.iota(jnp.uint32, num_resamples)[:, None]
        address = Address(stream, resamples, lax.iota(jnp.uint32, n))
        return to_exponential(address.word(Purpose.WEIGHT)) * stored(lambda: 1 / totals[:, None])

    return by_platform(whole)


@kernel("n", "num_resamples")
def _multinomial(stream: AnyArray, n: int, num_resamples: int) -> Array:
    """Count ``n`` uniform draws from ``n`` columns, in each of ``num_resamples`` rows.

    This is the compiled part of ``multinomial``. It draws through ``Multinomial``, as the bootstrap
    does, so that the two agree.
    """

    def tile(resamples: Array) -> Array:
        """Draw the counts of the resamples with these numbers, with shape (resamples, n)."""
        return Multinomial(size=n).weights(Noise(stream, resamples, first=True), jnp.int32)

    def whole(hardware: Hardware) -> Array:
        """Fill the matrix in tiles: huge ones on a GPU, and on a CPU ones that fit the cache."""
        cells = _MOST_CELLS_AT_ONCE if hardware.fuses_reductions else hardware.stored_tile
        return map_tiles(tile, num_resamples, cells // n)

    return by_platform(whole)
