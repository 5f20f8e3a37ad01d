"""From random words to simple laws, in arithmetic that XLA vectorises and fuses.

A *word* is a uniformly random uint32, and each function works entry by entry on arrays of them.
Logarithms, sines and cosines are written as polynomials, so that they compile into the same loop as
the hash that makes the words.

The library's resampling weights, Metropolis proposals and posterior draws are all made from these.
"""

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
# The Taylor series of sin(x) / x and of cos(x), in powers of x**2.
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(6))
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in range(7))
# The series of log(1 + y) from its fourth power on, over y**4, and how far from 0 it is used.
_LOG_REMAINDER = tuple((-1) ** (k + 1) / k for k in range(4, 14))
_SERIES_RADIUS = 0.2
# P(X = k) for X ~ Poisson(1), and then P(X > k) as a number of the 2**32 words.
_POISSON_MASSES = [math.exp(-1) / math.factorial(k) for k in range(12)]
_POISSON_TAILS = np.round(2**32 * (1 - np.cumsum(_POISSON_MASSES)))
_BITS_OF_ROOT_HALF = 0x3F3504F3  # sqrt(1/2) as a float32

# Up to this bound one word favours no index by more than a part in a million.
ONE_WORD_BOUND = 2**12


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluate a polynomial by Horner's rule. The coefficients start at the lowest power.

    The samplers use it for the series that stand in for logarithms, sines and cosines.
    """
    value: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def _odd_integer(word: Array) -> Array:
    """Return a uniform odd int32 in (0, 2**31). Being signed, it converts to float cheaply.

    Uniform and exponential draws start from it, since an odd number is never 0.
    """
    return ((word >> 1) | 1).astype(jnp.int32)


def to_uniform(word: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """Return a uniform draw on (0, 1), which is never either end even after rounding."""
    value = _odd_integer(word).astype(dtype) * 2.0**-31
    return jnp.minimum(value, 1 - float(jnp.finfo(dtype).epsneg))


def to_exponential(word: Array) -> Array:
    """Return an Exp(1) draw in float32, which is never 0 and at most 21.5.

    It is -log(n / 2**31) for a uniform integer n. The float's bits split n into ``2**exponent * (1
    + m)``, with 1 + m between sqrt(1/2) and sqrt(2), where a polynomial gives the logarithm. On a
    CPU that is twice as fast as ``jnp.log``.
    """
    bits = lax.bitcast_convert_type(_odd_integer(word).astype(jnp.float32), jnp.int32)
    exponent = (bits - _BITS_OF_ROOT_HALF) >> 23  # a float32 has 23 bits below its exponent
    m = lax.bitcast_convert_type(bits - (exponent << 23), jnp.float32) - 1
    value = (31 - exponent).astype(jnp.float32) * math.log(2) - m * polynomial(_LOG, m)
    return jnp.maximum(value, 2.0**-26)  # n may have been rounded up to 2**31


def to_poisson(word: Array) -> Array:
    """Return a Poisson(1) draw in float32, by counting the upper tails that hold the word.

    This is a row's weight in a bootstrap of data that arrives in batches, where it must not depend
    on the other rows.
    """
    return add_up((word < np.uint32(tail)).astype(jnp.float32) for tail in _POISSON_TAILS)


def to_normals(radius_word: Array, angle_word: Array) -> tuple[Array, Array]:
    """Return two independent standard normals by the Box-Muller transform.

    They are in float32, and their tails reach to 6.5.
    """
    # The angle covers the half turn from -pi/2 to pi/2, where short series are accurate.
    angle = lax.bitcast_convert_type(angle_word | 1, jnp.int32).astype(jnp.float32)
    angle *= math.pi * 2.0**-32
    radius = jnp.sqrt(2 * to_exponential(radius_word))
    square = angle * angle
    # The word's last bit, which the angle ignores, picks the half by the sign of the cosine.
    signed_radius = jnp.where(angle_word & 1 == 1, radius, -radius)
    return radius * angle * polynomial(_SINE, square), signed_radius * polynomial(_COSINE, square)


def to_normal(radius_word: Array, angle_word: Array) -> Array:
    """Return one standard normal from two words, for a caller with no use for the second."""
    return to_normals(radius_word, angle_word)[0]


def _high_product(a: Array, b: Array) -> Array:
    """Return the upper 32 bits of ``a * b``, by long multiplication of their 16-bit halves.

    ``lax.mulhi`` does the same, but XLA cannot partition it over devices. ``to_index`` needs it to
    scale a word by a large bound without 64-bit integers.
    """
    a_high, a_low = a >> 16, a & 0xFFFF
    b_high, b_low = b >> 16, b & 0xFFFF
    middle = a_high * b_low + ((a_low * b_low) >> 16)
    return a_high * b_high + (middle >> 16) + ((a_low * b_high + (middle & 0xFFFF)) >> 16)


def to_index(word: Array, spare: Array, bound: Count, largest: int, size: Count = None) -> Array:
    """Return a uniform int32 from 0 up to but not including ``bound``.

    The word is read as a fraction of 1, and the index is ``floor(fraction * bound)``. For bounds
    past ``ONE_WORD_BOUND`` that would favour some indices, so the upper half of the word ``spare``
    extends the fraction to 48 bits.

    ``bound`` may be traced or an array. ``largest`` is a Python integer that no bound exceeds, and
    it picks the arithmetic. If ``size`` is given, the fraction is extended only where that is past
    ``ONE_WORD_BOUND``, so that each of several bounds draws as it would alone. The classical
    bootstrap picks its rows in this way.
    """
    xp = current_hardware().xp  # NumPy if a small untraced call is running this without JAX
    bound = xp.asarray(bound, np.uint32)
    # This multiplies the spare bits, so a 0 leaves them out.
    spare_bound = bound if size is None else xp.where(size > ONE_WORD_BOUND, bound, 0)
    bound = xp.broadcast_to(bound, word.shape)
    spare_bound = xp.broadcast_to(spare_bound, word.shape)
    if largest < 2**16:
        # The bound times 16 bits fits in a word, so each part is multiplied and carried upwards.
        low = (word & 0xFFFF) * bound
        if largest > ONE_WORD_BOUND:
            low += ((spare >> 16) * spare_bound) >> 16
        return (((word >> 16) * bound + (low >> 16)) >> 16).astype(np.int32)
    # The index is the upper word of the product, plus any carry that the spare bits cause.
    low_product = word * bound
    from_spare = _high_product((spare >> 16) << 16, spare_bound)
    carry = (low_product + from_spare < low_product).astype(np.uint32)  # whether the sum wrapped
    return (_high_product(word, bound) + carry).astype(np.int32)


def log1p_remainder(y: Array) -> Array:
    """Return ``log(1 + y) - (y - y**2 / 2 + y**3 / 3)``, by a series near 0, where that cancels.

    The gamma sampler's test of acceptance multiplies this by its shape, which may be huge.
    """
    series = polynomial(_LOG_REMAINDER, y) * (y * y) ** 2
    direct = jnp.log(1 + y) - y * polynomial((1, -1 / 2, 1 / 3), y)
    return jnp.where(jnp.abs(y) < _SERIES_RADIUS, series, direct)
