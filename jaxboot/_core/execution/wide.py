"""Work in 64 bits inside a trace, whether or not JAX's x64 mode is on.

With that mode off, ``jit`` and ``scan`` would cut a 64-bit array to 32 bits. So such an array
travels as pairs of 32-bit words, and is read only on the host or inside a scope that has x64 on.

Bandits need this, and so do accumulators, which bootstrap data a chunk at a time. Each keeps a
state, a pytree of running sums, which passes through the user's ``jit`` and adds up more rows than
32 bits could count or sum accurately.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.execution.placement import brought_back, run_where_it_lies
from jaxboot._core.execution.programs import kernel
from jaxboot._core.functions.bound import Function
from jaxboot._core.types import AnyArray, Numbers, PyTree

T = TypeVar("T")


def as_words(values: Numbers, dtype: DTypeLike) -> AnyArray:
    """Return the bits of values of a 64-bit type, as a last axis of low and high words.

    This is the form in which a state stores them. JAX arrays must be converted with x64 on.
    """
    if isinstance(values, jax.Array):
        return lax.bitcast_convert_type(values.astype(dtype), np.uint32)
    return np.array(values, dtype, order="C")[..., None].view(np.uint32)


def integers_as_words(integers: AnyArray) -> AnyArray:
    """Return traced integers of any width as the low and high words of 64-bit ones.

    A narrow integer gets its sign as the high word, which needs no x64 mode. So an id or a
    bandit's period has the same words in a trace as on the host, whatever its type.
    """
    if integers.dtype.itemsize == 8:
        return as_words(integers, integers.dtype)
    sign_extension = jnp.where(integers < 0, np.uint32(2**32 - 1), np.uint32(0))
    return jnp.stack([integers.astype(jnp.uint32), sign_extension], -1)


def from_words(words: AnyArray, dtype: DTypeLike) -> AnyArray:
    """Undo ``as_words``: read a last axis of two 32-bit words as values of a 64-bit type.

    A state's sums and row numbers are opened by this before any arithmetic on them.
    """
    if isinstance(words, jax.Array):
        return lax.bitcast_convert_type(words, dtype)
    return np.ascontiguousarray(words).view(dtype)[..., 0]


def in_float64(function: Callable[..., T]) -> Callable[..., T]:
    """Wrap ``function`` so that it is traced with x64 on, even under an outer ``vmap``.

    A state's sums are added in this way under the user's ``jit``. The function should return only
    32-bit arrays, such as words, and has no derivative. A plain scope would end before an outer
    ``vmap`` reached it, which rounds matrix products. So a custom batching rule applies the
    ``vmap`` inside the scope.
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


def run_wide(function: Callable[..., T], *args: PyTree) -> T:
    """Return ``function(*args)`` in 64 bits: in NumPy, on a device, or in the caller's trace.

    Concrete arguments are handled in NumPy, unless they are large and lie on an accelerator. Under
    ``jit``, arguments that are not arrays or floats are static. An accumulator updates, merges and
    finishes its state through this, with one function for all three places.
    """
    if runs_now(args):  # the values are concrete, and no jit is staging the work
        return run_where_it_lies(function, *brought_back(args))
    return _traced_wide(Function.of(function, *args))


@kernel()
def _traced_wide(bound: Function) -> PyTree:
    """Run a function on the arguments that are bound to it, with x64 on inside the trace.

    This is the traced case of ``run_wide``. ``bound`` is a pytree of the function and its
    arguments, and ``kernel`` puts this under ``jit``, so a function is traced once for each set of
    shapes.
    """
    return in_float64(Function.call_as_bound)(bound)
