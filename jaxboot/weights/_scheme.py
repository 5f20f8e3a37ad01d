"""What the engine asks of a way to draw weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._backend import Hardware, pytree, static, stored
from jaxboot._inputs import AnyArray
from jaxboot._tiling import long_product


@pytree
class Scheme:
    """A law for rows of weights over ``size`` units, addressed by the resample's number.

    A scheme defines ``weights``, or ``indices`` if it picks units. The rest are defaults that it
    may replace with something faster.
    """

    size: int = static()

    @property
    def observed(self) -> AnyArray:
        """The integer weights that give the data itself."""
        return np.ones(self.size, np.int32)

    def indices(self, stream: Array, resamples: Array) -> Array:
        """The units that each resample picks, one resample a row."""
        raise NotImplementedError

    def weights(self, stream: Array, resamples: Array, dtype: Any) -> Array:
        """One resample a row: integer counts, or floats of type ``dtype`` that average 1."""
        return count(self.indices(stream, resamples), self.size)

    def sums(
        self, stream: Array, resamples: Array, terms: Array, hardware: Hardware
    ) -> tuple[Array, Array]:
        """``weights @ terms``, and each row's total weight."""
        weights = self.weights(stream, resamples, terms.dtype)
        return long_product(weights, terms), weights.sum(1).astype(terms.dtype)

    def resamples_a_tile(self, num_terms: int, hardware: Hardware) -> int:
        """How many resamples to hand to ``sums`` at once."""
        # A wide table is read once a tile, so that read is worth a tile past the cache.
        wide = min(num_terms, 32, 2**24 // self.size)
        return max(hardware.stored_tile // (self.size + num_terms), wide, 1)


def count(indices: Array, size: int) -> Array:
    """How often each row of ``indices`` holds each unit."""
    flat = indices + size * lax.iota(jnp.int32, len(indices))[:, None]
    counts = jnp.zeros(len(indices) * size, jnp.int32).at[flat.ravel()]
    return counts.add(1, mode="promise_in_bounds", wrap_negative_indices=False).reshape(-1, size)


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


def take(table: AnyArray, indices: Array) -> Array:
    """``table[indices]`` for indices that are known to be in range."""
    rows = jnp.asarray(table).at[indices]
    return rows.get(mode="promise_in_bounds", wrap_negative_indices=False)
