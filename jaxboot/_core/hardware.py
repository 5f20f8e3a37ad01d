"""What differs between a CPU and an accelerator, and how the kernels are compiled."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state
from jax.stages import Lowered

from jaxboot._core.loops import varying_as
from jaxboot._core.types import AnyArray, Device, PyTree, is_traced

T = TypeVar("T")
P = ParamSpec("P")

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
    stops_early: bool  # whether a loop of unknown length is free, and not a wait for the host
    takes_threads: bool  # whether calls side by side fill it better than one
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
    stops_early=True,
    takes_threads=True,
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
    stops_early=False,
    takes_threads=False,
    fuses_reductions=True,
)


def hardware_of(device: Device) -> Hardware:
    return CPU if device.platform == "cpu" else GPU


# It is part of the key of JAX's caches, so no trace made under it serves another device.
_for_cpu_alone = jax.make_user_context(False)


def by_platform(kernel: Callable[[Hardware], T]) -> T:
    """Run the form of ``kernel`` that suits whichever device it is compiled for."""
    if _for_cpu_alone.value:
        return kernel(CPU)
    return lax.platform_dependent(cpu=lambda: kernel(CPU), default=lambda: kernel(GPU))


_OUTSIDE_TRANSFORMATIONS = get_opaque_trace_state()
_constant = jax.jit(lambda: jnp.int32(0))


def is_transformed() -> bool:
    return get_opaque_trace_state() != _OUTSIDE_TRANSFORMATIONS


def runs_now(*trees: PyTree) -> bool:
    """Inside ``jit`` not even constants do, but inside ``vmap`` or ``grad`` alone they may."""
    return not is_transformed() or not is_traced(trees, _constant())


# XLA stops at 256-bit vectors by default, which costs the hash a third of its speed on AVX-512.
FULL_WIDTH: dict[str, int | str] = {"xla_cpu_prefer_vector_width": 512}
# Sharing a step of a few microseconds among cores costs more than the step.
ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


class Kernel(Generic[P, T]):
    """``jax.jit``, at the CPU's full vector width where JAX allows it: in an outermost call."""

    def __init__(self, function: Callable[P, T], static: tuple[str, ...] = ()) -> None:
        @functools.wraps(function)
        def outermost(*args: P.args, **kwargs: P.kwargs) -> T:
            # With no accelerator to run on, tracing its form would only double the wait.
            with _for_cpu_alone(jax.default_backend() == "cpu"):
                return function(*args, **kwargs)

        self._nested = jax.jit(function, static_argnames=static)
        self._outermost = jax.jit(outermost, static_argnames=static, compiler_options=FULL_WIDTH)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return (self._outermost if runs_now(args, kwargs) else self._nested)(*args, **kwargs)

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> Lowered:
        return self._outermost.lower(*args, **kwargs)


def kernel(*static: str) -> Callable[[Callable[P, T]], Kernel[P, T]]:
    return lambda function: Kernel(function, static)


def poll_briefly(array: AnyArray) -> None:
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
