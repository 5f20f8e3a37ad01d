"""What the engine asks of a way to draw weights."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._backend import Hardware, pytree, static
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


def count(indices: Array, size: int, counts: Array | None = None) -> Array:
    """How often each row of ``indices`` holds each unit. Indices of ``size`` are passed over."""
    rows = len(indices)
    if counts is None:
        counts = jnp.zeros((rows, size), jnp.int32)
    # One flat scatter is faster than a batch of them.
    flat = indices + size * jnp.arange(rows, dtype=jnp.int32)[:, None]
    flat = jnp.where(indices < size, flat, rows * size).ravel()
    added = counts.ravel().at[flat].add(1, mode="drop", wrap_negative_indices=False)
    return added.reshape(rows, size)


def take(table: AnyArray, indices: Array) -> Array:
    """``table[indices]`` for indices that are known to be in range."""
    rows = jnp.asarray(table).at[indices]
    return rows.get(mode="promise_in_bounds", wrap_negative_indices=False)
