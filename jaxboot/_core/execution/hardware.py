"""What differs between a CPU and an accelerator, and the form that a kernel takes on each.

A kernel is a function that the library compiles. It is written in a form for each kind of device,
and every form computes the same thing. On a CPU it works in small pieces, or tiles, that fit the
cache, and branches to skip needless work. On a GPU it takes large tiles and avoids branches, since
each would wait for the host, the CPU on which Python runs. A third form runs the same code in
NumPy, for small eager calls: those on concrete values, outside any trace.

A resample's random weights come from a hash, so they can be summed as they are drawn, or else be
stored first. Much of the tuning concerns that choice.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state

from jaxboot._core.execution.loops import fori_loop, in_shard_map, repeat_while, varying_as
from jaxboot._core.types import AnyArray, Device, Flag, PyTree, is_traced

T = TypeVar("T")

_POLLS = 1000  # checks for a result before blocking: a few tenths of a millisecond at most


@dataclass(frozen=True)
class Hardware:
    """The tuning that suits one kind of device. Sizes count random weights or other values."""

    stored_tile: int  # weights that are written to memory at once
    fused_tile: int  # weights that are drawn and summed at once
    fused_terms: int  # sums that can share one pass over the hash
    rejection_tile: int  # draws that are all redrawn until the last is accepted
    ranked_tile: int  # values that are passed over several times, to find the best of them
    temporaries: int  # values that the calls of a user's function may hold between them
    longest_sum: int  # rows that one reduction adds accurately in float32
    largest_copy: float  # values in an array that an eager call still hands to NumPy
    largest_on_host: float  # values in host data that NumPy still checks and prepares
    call: int  # weights between two returns to Python
    stops_early: bool  # whether a loop of unknown length is free, and not a wait for the host
    takes_threads: bool  # whether calls side by side fill it better than one
    fuses_reductions: bool  # whether a hash inside a reduction runs at full speed
    xp: ModuleType = jnp  # the array library that kernels' code calls

    @property
    def waits_at_branches(self) -> bool:
        """Whether the host must decide each conditional, and launches each small step.

        That is so on a GPU, where kernels therefore prefer straight code and loops of fixed length.
        """
        return not self.stops_early

    def tile_for(self, num_terms: int) -> int:
        """Return how many weights to draw at once when they feed ``num_terms`` weighted sums.

        A few sums are fused with the hash. For more, the weights are written to memory first.
        """
        return self.fused_tile if num_terms <= self.fused_terms else self.stored_tile


# A CPU tile fits the L2 cache. XLA gives small steps one core, so concurrent calls fill the rest.
CPU = Hardware(
    stored_tile=2**18,
    fused_tile=2**18,
    fused_terms=1,
    rejection_tile=2**14,
    ranked_tile=2**15,
    temporaries=2**24,
    longest_sum=2**13,
    largest_copy=math.inf,
    largest_on_host=math.inf,
    call=2**27,
    stops_early=True,
    takes_threads=True,
    fuses_reductions=False,
)
# A GPU tile runs long enough to hide the launch of its kernels.
GPU = Hardware(
    stored_tile=2**25,
    fused_tile=2**28,
    fused_terms=5,
    rejection_tile=2**23,
    ranked_tile=2**26,
    temporaries=2**28,
    longest_sum=2**18,
    largest_copy=2**16,
    largest_on_host=2**22,
    call=2**35,
    stops_early=False,
    takes_threads=False,
    fuses_reductions=True,
)
# Code that is written for both libraries runs in this form with nothing to compile.
NUMPY = replace(CPU, xp=np, rejection_tile=2**19, stored_tile=2**16)


# In its scope all work takes the form that suits the given hardware, which is also how a CPU tests
# an accelerator's. It is part of the key of JAX's caches, so no trace serves the other form.
formulated_for = jax.make_user_context(None)


@contextmanager
def in_numpy() -> Iterator[None]:
    """Run kernels' code on NumPy's arrays in this scope. Like JAX, it is silent about a NaN.

    On a CPU a bandit makes its eager decisions in this way, by the code that ``jit`` would trace,
    which spares it a compilation for each shape of its inputs.
    """
    with formulated_for(NUMPY), np.errstate(all="ignore"):
        yield


def hardware_of(device: Device) -> Hardware:
    """Return the hardware that suits ``device``, unless ``formulated_for`` has chosen another.

    An eager call knows its device, and sizes its work by this before it enters a kernel.
    """
    return formulated_for.value or (CPU if device.platform == "cpu" else GPU)


def current_hardware() -> Hardware:
    """Return the hardware for which the code inside a kernel should be written.

    Either form runs anywhere, so by default it is the CPU's.
    """
    return formulated_for.value or CPU


def only_hardware() -> Hardware | None:
    """Return ``CPU`` if JAX has no accelerator, and otherwise None.

    An outermost kernel is traced with ``formulated_for`` set to this. With no accelerator to run
    on, ``by_platform`` then traces one form, where both would only double the wait.
    """
    return CPU if jax.default_backend() == "cpu" else None


def by_platform(kernel: Callable[[Hardware], T]) -> T:
    """Run the form of ``kernel`` that suits whichever device it is compiled for.

    A trace does not know its device. So both forms are traced, and the compiler keeps one, unless
    ``formulated_for`` has already chosen.
    """

    def on(hardware: Hardware) -> T:
        with formulated_for(hardware):
            return kernel(hardware)

    if formulated_for.value:
        return kernel(formulated_for.value)
    return lax.platform_dependent(cpu=lambda: on(CPU), default=lambda: on(GPU))


_OUTSIDE_TRANSFORMATIONS = get_opaque_trace_state()
# Its output is a tracer only where operations are being staged for compilation, as inside jit.
_constant = jax.jit(lambda: jnp.int32(0))


def is_transformed() -> bool:
    """Tell whether the caller is inside a JAX transformation, such as ``jit`` or ``vmap``.

    There a kernel is part of the user's program, and can have no compiler options of its own.
    """
    return get_opaque_trace_state() != _OUTSIDE_TRANSFORMATIONS


def runs_now(*trees: PyTree) -> bool:
    """Tell whether work on ``trees`` gives concrete values here, and not tracers.

    Inside ``jit`` not even work on constants does, but inside ``vmap`` or ``grad`` alone it may.
    This is the test of whether a call is eager, and so may use NumPy and raise errors about values.
    """
    return not is_transformed() or not is_traced(trees, _constant())


def poll_briefly(array: Any) -> None:
    """Spin for a moment until a small result is ready, before the caller reads it.

    Waking from a blocked read takes longer than computing such a result. That matters to a single
    bandit decision or a small bootstrap.
    """
    if isinstance(array, Tracer):
        return
    for _ in range(_POLLS):
        if array.is_ready():
            return


def with_shortcut(is_needed: Flag, general: Callable[[], T], shortcut: Callable[[], T]) -> T:
    """Return ``general()``, or the cheaper ``shortcut()`` where that is safe and pays.

    ``is_needed`` is false when the shortcut would give the same answer. Only a CPU branches on it:
    a GPU would wait for the host at the branch, and inside ``shard_map`` the two may differ in
    type. Metropolis, for one, uses it to skip a kind of proposal on the steps that do not use it.
    """
    if current_hardware() is NUMPY:
        return general() if is_needed else shortcut()
    if current_hardware().waits_at_branches or in_shard_map():
        return general()
    return lax.cond(is_needed, general, shortcut)


def stored(compute: Callable[[], T]) -> T:
    """Return ``compute()``, and make XLA write it to memory and not fuse it into its consumers.

    Left alone, XLA repeats a hash in each of its consumers, among them reductions and
    concatenations that a CPU does not vectorise. On a GPU an optimization barrier stops that. On a
    CPU, XLA drops the barrier before it fuses, but does not fuse across a conditional. So there the
    work is put in a branch that is always taken, which on a GPU would wait for the host.
    """
    if current_hardware() is NUMPY:
        return compute()
    if current_hardware().waits_at_branches:
        return lax.optimization_barrier(compute())
    compute = jax.jit(compute, inline=True)
    shapes = jax.eval_shape(compute)
    always = lax.optimization_barrier(jnp.bool_(True))

    def zeros() -> T:
        # Inside shard_map, both branches must be declared to vary over the same mesh axes.
        return varying_as(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes), shapes)

    return lax.cond(always, compute, zeros)


def matmul(a: AnyArray, b: AnyArray) -> Array:
    """Return ``a @ b`` in full precision. By default a GPU rounds float32 factors to ten bits.

    That error could be as large as the differences between resamples that the library measures.
    """
    if current_hardware() is NUMPY:
        return cast(Array, a @ b)
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def repeat_at_most(
    most: int, goes_on: Callable[[T], Flag], step: Callable[[T], T], carry: T, traced: bool
) -> T:
    """Apply ``step`` to ``carry`` while ``goes_on(carry)``, which ends within ``most`` turns.

    Without ``traced``, this is a Python loop. A GPU takes all the turns and drops those that
    it did not need, which spares it a wait for the host after each. The search for a density's
    modes uses it for short loops over the modes that it has found.
    """
    if not (traced and current_hardware().waits_at_branches):
        return repeat_while(goes_on, step, carry, traced)

    def turn(_: Array, old: T) -> T:
        return jax.tree.map(partial(jnp.where, goes_on(old)), step(old), old)

    return fori_loop(0, most, turn, carry)
