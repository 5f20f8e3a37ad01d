"""What differs between a CPU and an accelerator, and how the kernels are compiled."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer

from jaxboot._loops import varying_as

T = TypeVar("T")

_POLLS = 1000  # a few tenths of a millisecond at most


@dataclass(frozen=True)
class Hardware:
    """Sizes, in random weights, that suit one kind of device."""

    stored_tile: int  # weights that are written to memory at once
    fused_tile: int  # weights that are drawn and summed at once
    rejection_tile: int  # draws that are all redrawn until the last is accepted
    temporaries: int  # values that the calls of a user's function may hold between them
    longest_sum: int  # rows that one reduction adds accurately in float32
    call: int  # weights between two returns to Python
    concurrent_calls: int
    fuses_reductions: bool  # whether a hash inside a reduction runs at full speed

    def tile_for(self, num_terms: int) -> int:
        """Only a single weighted sum fuses with the hash."""
        return self.fused_tile if num_terms == 1 else self.stored_tile


# A CPU tile fits the L2 cache. XLA gives small steps one core, so concurrent calls fill the rest.
CPU = Hardware(
    stored_tile=2**18,
    fused_tile=2**18,
    rejection_tile=2**14,
    temporaries=2**24,
    longest_sum=2**13,
    call=2**27,
    concurrent_calls=min(os.cpu_count() or 1, 4),
    fuses_reductions=False,
)
# A GPU tile runs long enough to hide the launch of its kernels.
GPU = Hardware(
    stored_tile=2**25,
    fused_tile=2**28,
    rejection_tile=2**21,
    temporaries=2**28,
    longest_sum=2**18,
    call=2**35,
    concurrent_calls=1,
    fuses_reductions=True,
)


def hardware_of(device: Any) -> Hardware:
    return CPU if device.platform == "cpu" else GPU


def by_platform(kernel: Callable[[Hardware], T]) -> T:
    """Run the form of ``kernel`` that suits whichever device it is compiled for."""
    return lax.platform_dependent(cpu=lambda: kernel(CPU), default=lambda: kernel(GPU))


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree_util.tree_leaves(trees))


_constant = jax.jit(lambda: jnp.int32(0))


def default_device() -> Any:
    return min(_constant().devices(), key=lambda device: device.id)


def is_eager(*trees: Any) -> bool:
    """Whether a computation on these values runs now. Inside ``jit``, even constants do not."""
    return not is_traced(trees, _constant())


# XLA stops at 256-bit vectors by default, which costs the hash a third of its speed on AVX-512.
FULL_WIDTH = {"xla_cpu_prefer_vector_width": 512}


def kernel(*static: str) -> Callable[[Callable[..., Any]], Any]:
    """``jax.jit``, at the CPU's full vector width where JAX allows it: in an outermost call."""

    def decorate(function: Callable[..., Any]) -> Any:
        nested = jax.jit(function, static_argnames=static)
        outermost = jax.jit(function, static_argnames=static, compiler_options=FULL_WIDTH)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (outermost if is_eager(args, kwargs) else nested)(*args, **kwargs)

        vars(call)["lower"] = outermost.lower
        return call

    return decorate


def poll_briefly(array: Any) -> None:
    """Before reading a small result: waking from a blocked read takes longer than computing it."""
    if not isinstance(array, Tracer):
        any(array.is_ready() for _ in range(_POLLS))


def stored(compute: Callable[[], T]) -> T:
    """``compute()``, written to memory.

    Left alone, XLA repeats a hash in each of its consumers, among them reductions and
    concatenations that a CPU does not vectorise. It drops an optimization barrier before it
    fuses, but it does not fuse across a conditional.
    """
    compute = jax.jit(compute, inline=True)
    shapes = jax.eval_shape(compute)
    always = lax.optimization_barrier(jnp.bool_(True))

    def zeros() -> T:
        return varying_as(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes), shapes)

    return lax.cond(always, compute, zeros)


def matmul(a: Array, b: Array) -> Array:
    """A GPU rounds the factors of any other float32 product to ten bits."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def static(**options: Any) -> Any:
    """A pytree field that is part of the structure, not a leaf."""
    return field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """A frozen dataclass that is a pytree, and whose class is part of its structure.

    Under ``register_dataclass`` two classes with like fields have equal structures. When their
    hashes collide in a cache, ``jit`` then runs the one's kernel for the other.
    """
    record: Any = dataclass(frozen=True, eq=False)(cls)
    fixed = [each.name for each in fields(record) if each.metadata.get("static")]
    leaves = [each.name for each in fields(record) if each.name not in fixed]

    def flatten(instance: Any) -> tuple[list[Any], tuple[Any, ...]]:
        value_of = vars(instance).get
        return [*map(value_of, leaves)], (record, *map(value_of, fixed))

    def unflatten(structure: tuple[Any, ...], values: Any) -> Any:
        instance = object.__new__(record)
        vars(instance).update(zip(fixed + leaves, (*structure[1:], *values), strict=True))
        return instance

    jax.tree_util.register_pytree_node(record, flatten, unflatten)
    return record
