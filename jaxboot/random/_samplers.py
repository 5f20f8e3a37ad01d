"""The public samplers, with the signatures of ``jax.random``.

Each checks its arguments and runs one compiled program (a ``kernel``). The key becomes a *stream*,
which keys a hash, and a draw's place in the flattened output becomes its ``Address`` in that
stream. The hash gives four random 32-bit *words* for an address, and a *law* is a function that
turns those into a draw.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxboot._core.execution.hardware import Hardware, by_platform
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.execution.tiles import map_tiles
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import (
    as_probabilities,
    check_positive,
    check_size,
    check_whole,
    whole_number,
)
from jaxboot._core.types import AnyArray, is_traced
from jaxboot.random._binomial import binomial_at
from jaxboot.random._gamma import beta_at, gamma_at
from jaxboot.random._threefry import Address, Key, Purpose, stream_of
from jaxboot.random._words import to_exponential, to_normal, to_uniform

Sides = int | Sequence[int]  # a shape, or the length of a vector

_MAX_DRAWS = 2**31  # in one call, which numbers them with 32-bit integers


@entry_point
def uniform(
    key: Key,
    shape: Sides = (),
    dtype: DTypeLike = float,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> Array:
    """Uniform draws. With the default limits they are never 0 or 1.

    >>> round(float(jb.random.uniform(0, 100_000).mean()), 2)
    0.5
    """
    shape = _shape(shape, minval, maxval)
    dtype = _float(dtype)
    low = jnp.broadcast_to(jnp.asarray(minval, dtype), shape)
    high = jnp.broadcast_to(jnp.asarray(maxval, dtype), shape)
    return low + (high - low) * _draw_from_one_word(stream_of(key), to_uniform, shape, dtype)


@entry_point
def exponential(key: Key, shape: Sides = (), dtype: DTypeLike = float) -> Array:
    """Exp(1) draws, never 0.

    >>> round(float(jb.random.exponential(0, 100_000).mean()), 1)
    1.0
    """
    return _draw_from_one_word(stream_of(key), to_exponential, _shape(shape), _float(dtype))


@entry_point
def normal(key: Key, shape: Sides = (), dtype: DTypeLike = float) -> Array:
    """Standard normal draws.

    >>> round(float(jb.random.normal(0, 100_000).std()), 1)
    1.0
    """
    return _draw(stream_of(key), (), _normal_at, _shape(shape)).astype(_float(dtype))


@entry_point
def gamma(key: Key, a: ArrayLike, shape: Sides | None = None, dtype: DTypeLike = float) -> Array:
    """Gamma(``a``, 1) draws by Marsaglia and Tsang's (2000) method, differentiable in ``a``.

    >>> round(float(jb.random.gamma(0, 0.5, 100_000).mean()), 1)
    0.5
    """
    parameters = (_positive("a", a, dtype),)
    return _draw(stream_of(key), parameters, gamma_at, _shape(shape, *parameters))


@entry_point
def beta(
    key: Key, a: ArrayLike, b: ArrayLike, shape: Sides | None = None, dtype: DTypeLike = float
) -> Array:
    """Beta draws, differentiable in ``a`` and ``b``.

    >>> round(float(jb.random.beta(0, 1, 3, 100_000).mean()), 2)
    0.25
    """
    parameters = _positive("a", a, dtype), _positive("b", b, dtype)
    return _draw(stream_of(key), parameters, beta_at, _shape(shape, *parameters))


@entry_point
def binomial(key: Key, n: ArrayLike, p: ArrayLike, shape: Sides | None = None) -> Array:
    """Binomial draws, as integers. Under ``jit``, invalid parameters give -1.

    >>> round(float(jb.random.binomial(0, 10**9, 0.25, 1000).mean()) / 10**9, 4)
    0.25
    """
    integer = jax.dtypes.canonicalize_dtype(int)
    trials = as_numbers("n", n)
    chance = as_probabilities("p", p)
    check_positive("n", trials, or_zero=True)
    check_whole("n", trials)
    if not is_traced(trials) and int(trials.max(initial=0)) > np.iinfo(integer).max:
        raise ValueError(f"n must fit in {integer}, but holds {trials.max()}.")
    parameters = jnp.asarray(trials, integer), jnp.asarray(chance, float)
    return _draw(stream_of(key), parameters, _checked_binomial_at, _shape(shape, *parameters))


def _checked_binomial_at(address: Address, n: Array, p: Array) -> Array:
    """Draw binomials, with -1 for invalid parameters, which a trace could not refuse."""
    valid = (n >= 0) & (p >= 0) & (p <= 1)
    return jnp.where(valid, binomial_at(address, n, jnp.where(valid, p, 0)), -1)


def _normal_at(address: Address) -> Array:
    """Draw the standard normals of ``normal``, by Box-Muller from two words of each address."""
    return to_normal(*address.words(Purpose.NORMAL)[:2])


def _float(dtype: DTypeLike) -> np.dtype:
    """Check a sampler's ``dtype``, and return the float type of 32 or 64 bits that JAX gives it."""
    dtype = jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
    if dtype not in (np.float32, np.float64):
        raise TypeError(f"dtype must be float32 or float64, not {dtype}.")
    return dtype


def _positive(name: str, value: ArrayLike, dtype: DTypeLike) -> Array:
    """Return a shape parameter of ``gamma`` or ``beta`` as floats, if all of it is positive."""
    values = as_numbers(name, value)
    check_positive(name, values)
    return jnp.asarray(values, _float(dtype))


def _shape(shape: Sides | None, *parameters: ArrayLike) -> tuple[int, ...]:
    """Check the shape of the draws and return it as a tuple. None means that of the parameters."""
    if shape is None:
        shape = jnp.broadcast_shapes(*map(np.shape, parameters))
    sides = tuple(whole_number("shape", side, least=0) for side in np.atleast_1d(shape).tolist())
    check_size("The draws", math.prod(sides), _MAX_DRAWS, "Split the key and draw in parts.")
    return sides


@kernel("law", "shape", "dtype")
def _draw_from_one_word(
    stream: AnyArray, law: Callable[[Array], Array], shape: tuple[int, ...], dtype: np.dtype
) -> Array:
    """Draw uniforms or exponentials, which take one word each, so that four share a hash."""
    word = Address(stream, 0, lax.iota(jnp.uint32, math.prod(shape))).word(Purpose.SIMPLE)
    return law(word).astype(dtype).reshape(shape)


@kernel("law", "shape")
def _draw(
    stream: AnyArray,
    parameters: tuple[Array, ...],
    law: Callable[..., Array],
    shape: tuple[int, ...],
) -> Array:
    """Return ``law(address, *parameters)`` for each entry of an array of this shape.

    The flattened array is drawn a *tile*, or run of entries, at a time. A rejection sampler redraws
    a whole tile until its last entry is accepted, so the tile's size bounds both the waste and the
    memory.
    """
    flat_parameters = [
        values if values.ndim == 0 else jnp.broadcast_to(values, shape).ravel()
        for values in parameters
    ]

    def draw_tile(numbers: Array) -> Array:
        tile_parameters = [
            values if values.ndim == 0 else values.at[numbers].get(mode="clip")
            for values in flat_parameters
        ]
        return law(Address(stream, numbers), *tile_parameters)

    def draw_all(hardware: Hardware) -> Array:
        # A law with no parameters rejects nothing and stores nothing, so its tiles may be larger.
        tile_size = hardware.rejection_tile if parameters else hardware.fused_tile
        return map_tiles(draw_tile, math.prod(shape), tile_size)

    # The tile's size is that of whichever device the program is compiled for.
    return by_platform(draw_all).reshape(shape)
