"""Running totals that keep 48 bits whether or not JAX's x64 mode is on.

A total is stored as two float32 numbers along a first axis, and worked on as their float64 sum
inside a scope. Float32 alone stops counting at 2**24.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._backend import is_traced
from jaxboot._inputs import AnyArray

T = TypeVar("T")


def in_float64(function: Callable[..., T]) -> Callable[..., T]:
    """Trace ``function`` with x64 on. It should return only 32-bit arrays, and has no derivative.

    A plain scope would end before an outer ``vmap`` reached it, which rounds matrix products.
    """

    @jax.custom_batching.custom_vmap
    def scoped(*args: Any) -> T:
        with jax.enable_x64(True):
            return function(*args)

    @scoped.def_vmap
    def batched(size: int, is_batched: Any, *args: Any) -> tuple[T, Any]:
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(is_batched))
        outputs = in_float64(jax.vmap(function, axes))(*args)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return lambda *args: scoped(*lax.stop_gradient(args))


def join(parts: Array) -> Array:
    """For use within ``in_float64``."""
    return parts[0].astype(jnp.float64) + parts[1].astype(jnp.float64)


def split(totals: Array) -> Array:
    flat = totals.reshape(1, -1)
    # A GPU would optimise away a cast to float32 and back.
    high = lax.reduce_precision(flat, exponent_bits=8, mantissa_bits=23)
    # A CPU vectorises a selection, but not a concatenation.
    parts = jnp.where(np.array([[True], [False]]), high, flat - high)
    return parts.astype(jnp.float32).reshape(2, *totals.shape)


def read(high: AnyArray, low: AnyArray) -> AnyArray:
    """In float64 on the host, or inside a trace in float32."""
    return high + low if is_traced(high) else np.asarray(high, float) + np.asarray(low, float)
