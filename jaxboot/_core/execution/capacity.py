"""An eager call pads its arrays to one of a few capacities, so that sizes share kernels."""

import math

import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.types import AnyArray, Numbers, Shape, namespace

# What numeric padding holds. No result depends on it, and a test makes it NaN to show that.
PADDING = 0.0


def roomy_capacity(size: int, steps: tuple[int, ...] = (16, 64, 2**8, 2**10, 2**12, 2**14)) -> int:
    """For a kernel whose loops stop at the real size, so that padding costs only memory."""
    return next((step for step in steps if size <= step), 1 << (size - 1).bit_length())


def tight_capacity(size: int, passes: int = 1) -> int:
    """For a kernel that works on its padding too: a power of two, or for a long job within 25%."""
    doubling = max(1 << (size - 1).bit_length(), 16)
    if size <= 2**12 and size * passes <= 2**26:
        return doubling
    return doubling // 8 * ceil_div(size, doubling // 8)


def padded(array: AnyArray, length: int, filler: Numbers | None = None) -> AnyArray:
    """Where it lies. None stays None."""
    if array is None or len(array) == length:
        return array
    if namespace(array) is jnp:
        filler = jnp.asarray(0 if filler is None else filler, array.dtype)
        return jnp.concatenate(
            [array, jnp.broadcast_to(filler, (length - len(array), *array.shape[1:]))]
        )
    whole = room_for((length, *array.shape[1:]), array.dtype, len(array))
    whole[: len(array)] = array
    if filler is not None:
        whole[len(array) :] = filler
    return whole


def room_for(shape: Shape, dtype: np.dtype, used: int) -> AnyArray:
    """Zeros for ``used`` rows, and padding after them, whose pages stay untouched.

    JAX's CPU back end uses an array in place, with no copy, if it starts on a cache line.
    """
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    array = memory[start : start + size].view(dtype).reshape(shape)
    if PADDING and dtype.kind == "f":
        array[used:] = PADDING
    return array
