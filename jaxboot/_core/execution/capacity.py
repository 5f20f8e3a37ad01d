"""Padding of arrays to a few fixed lengths, so that data of many sizes share compiled programs.

JAX compiles a kernel, which is a function under ``jit``, again for each new shape. So an eager
call, one outside any trace, rounds the length of its arrays up to a capacity and pads them to it.
"""

import math

import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.types import AnyArray, Numbers, Shape, namespace

# What numeric padding holds. No result depends on it, and a test makes it NaN to show that.
PADDING = 0.0

_LEAST_CAPACITY = 16
# A job is short up to this size and this work, which is the size times the passes over it.
_SHORT_SIZE = 2**12
_SHORT_WORK = 2**26
_CACHE_LINE = 64  # bytes


def roomy_capacity(size: int, steps: tuple[int, ...] = (16, 64, 2**8, 2**10, 2**12, 2**14)) -> int:
    """Return the first of ``steps`` that holds ``size``, or past them the next power of two.

    This suits a kernel whose loops stop at the real size, so that padding costs only memory. The
    steps can therefore be far apart, and few programs serve all sizes. The kernels that sum a
    resample's weighted rows are of this kind.
    """
    for step in steps:
        if size <= step:
            return step
    return _next_power_of_two(size)


def tight_capacity(size: int, passes: int = 1) -> int:
    """Return a capacity for a kernel that works on its padding too, ``passes`` times over.

    The passes are, for instance, the resamples. A short job gets the next power of two, since
    compiling costs it more than padding does. A long one gets the next multiple of an eighth of
    that, which wastes at most 25%.
    """
    power_of_two = max(_next_power_of_two(size), _LEAST_CAPACITY)
    if size <= _SHORT_SIZE and size * passes <= _SHORT_WORK:
        return power_of_two
    eighth = power_of_two // 8
    return eighth * ceil_div(size, eighth)


def _next_power_of_two(size: int) -> int:
    """Return the least power of two that is at least ``size``, which is positive."""
    return 1 << (size - 1).bit_length()


def padded(array: AnyArray, length: int, filler: Numbers | None = None) -> AnyArray:
    """Extend ``array`` along axis 0 to ``length`` rows of which the new ones hold ``filler``.

    The default filler is zero. A JAX array stays JAX's, a NumPy array NumPy's, and None stays None.
    This brings a kernel's input to its capacity. The kernel is told the real size separately, or
    the filler is a value that counts for nothing.
    """
    if array is None or len(array) == length:
        return array
    if namespace(array) is jnp:
        filler = jnp.asarray(0 if filler is None else filler, array.dtype)
        padding = jnp.broadcast_to(filler, (length - len(array), *array.shape[1:]))
        return jnp.concatenate([array, padding])
    whole = room_for((length, *array.shape[1:]), array.dtype, len(array))
    whole[: len(array)] = array
    if filler is not None:
        whole[len(array) :] = filler
    return whole


def room_for(shape: Shape, dtype: np.dtype, used: int) -> AnyArray:
    """Allocate NumPy zeros, of which the caller will fill the first ``used`` rows.

    The rest is padding, whose pages of memory stay untouched. The array starts on a cache line,
    since JAX's CPU back end then uses it in place, with no copy. A large table can thus be built
    directly at its capacity, and never copied to be padded.
    """
    num_bytes = math.prod(shape) * dtype.itemsize
    memory = np.zeros(num_bytes + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    array = memory[start : start + num_bytes].view(dtype).reshape(shape)
    if PADDING and dtype.kind == "f":
        array[used:] = PADDING
    return array
