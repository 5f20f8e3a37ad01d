"""From random words to simple laws, in arithmetic that XLA vectorises and fuses."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.execution.hardware import current_hardware
from jaxboot._core.execution.tiles import add_up
from jaxboot._core.types import Count

# The minimax fit of log(1 + m) / m on [sqrt(1/2) - 1, sqrt(2) - 1], lowest power first.
_LOG = (1, -0.50000323, 0.33334715, -0.24971228, 0.19906883, -0.17243226, 0.16180507, -0.10082381)
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(6))
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in range(7))
_POISSON_MASSES = [math.exp(-1) / math.factorial(k) for k in range(12)]
_POISSON_TAILS = np.round(2**32 * (1 - np.cumsum(_POISSON_MASSES)))
_BITS_OF_ROOT_HALF = 0x3F3504F3

# Up to this bound one word favours no index by more than a part in a million.
ONE_WORD_BOUND = 2**12


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    value: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def _odd_integer(word: Array) -> Array:
    """Uniform on (0, 2**31). A signed integer converts to float in one instruction."""
    return ((word >> 1) | 1).astype(jnp.int32)


def to_uniform(word: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """Uniform on (0, 1), never either end."""
    value = _odd_integer(word).astype(dtype) * 2.0**-31
    return jnp.minimum(value, 1 - float(jnp.finfo(dtype).epsneg))


def to_exponential(word: Array) -> Array:
    """Exp(1) in float32, never 0 and at most 21.5. Twice as fast as ``jnp.log`` on a CPU."""
    bits = lax.bitcast_convert_type(_odd_integer(word).astype(jnp.float32), jnp.int32)
    exponent = (bits - _BITS_OF_ROOT_HALF) >> 23
    m = lax.bitcast_convert_type(bits - (exponent << 23), jnp.float32) - 1
    value = (31 - exponent).astype(jnp.float32) * math.log(2) - m * polynomial(_LOG, m)
    return jnp.maximum(value, 2.0**-26)


def to_poisson(word: Array) -> Array:
    """Poisson(1) in float32, by counting the tail probabilities that the word falls under."""
    return add_up((word < np.uint32(tail)).astype(jnp.float32) for tail in _POISSON_TAILS)


def to_normals(radius_word: Array, angle_word: Array) -> tuple[Array, Array]:
    """Two independent normals by Box-Muller, in float32, with tails out to 6.5."""
    angle = lax.bitcast_convert_type(angle_word | 1, jnp.int32).astype(jnp.float32)
    angle *= math.pi * 2.0**-32
    radius, square = jnp.sqrt(2 * to_exponential(radius_word)), angle * angle
    # The angle covers half a turn, and its word's last bit picks the half.
    signed_radius = jnp.where(angle_word & 1 == 1, radius, -radius)
    return radius * angle * polynomial(_SINE, square), signed_radius * polynomial(_COSINE, square)


def to_normal(radius_word: Array, angle_word: Array) -> Array:
    return to_normals(radius_word, angle_word)[0]


def _high_product(a: Array, b: Array) -> Array:
    """The upper 32 bits of ``a * b``. XLA cannot partition ``lax.mulhi`` over devices."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (middle >> 16) + ((a_low * b_high + (middle & 0xFFFF)) >> 16)


def to_index(word: Array, spare: Array, bound: Count, largest: int, size: Count = None) -> Array:
    """An integer that is uniform below ``bound``, which is at most ``largest``.

    Past ``ONE_WORD_BOUND``, the spare word's upper half extends the fraction to 48 bits, which
    evens the odds. Given a ``size``, that decides so in place of ``largest``, so that each of
    several bounds draws as it would alone.
    """
    xp = current_hardware().xp
    bound = xp.asarray(bound, np.uint32)
    extended = bound if size is None else xp.where(size > ONE_WORD_BOUND, bound, 0)
    bound, extended = (xp.broadcast_to(x, word.shape) for x in (bound, extended))
    if largest < 2**16:
        low = (word & 0xFFFF) * bound
        if largest > ONE_WORD_BOUND:
            low += (spare >> 16) * extended >> 16
        return (((word >> 16) * bound + (low >> 16)) >> 16).astype(np.int32)
    remainder, extra = word * bound, _high_product(spare >> 16 << 16, extended)
    carry = (remainder + extra < remainder).astype(np.uint32)
    return (_high_product(word, bound) + carry).astype(np.int32)


def log1p_remainder(y: Array) -> Array:
    """``log(1 + y) - (y - y**2 / 2 + y**3 / 3)``, without cancellation near 0."""
    series = polynomial([(-1) ** (k + 1) / k for k in range(4, 14)], y) * (y * y) ** 2
    direct = jnp.log(1 + y) - y * polynomial((1, -1 / 2, 1 / 3), y)
    return jnp.where(jnp.abs(y) < 0.2, series, direct)
