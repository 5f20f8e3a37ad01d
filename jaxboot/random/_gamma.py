"""Gamma and beta draws by rejection over a whole array at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboot._core.execution.hardware import current_hardware
from jaxboot._core.execution.loops import while_loop
from jaxboot.random._threefry import Address, Purpose
from jaxboot.random._words import log1p_remainder, to_exponential, to_normals

# Their eight tries all fail with a chance under 2**-34, which is finer than a random word resolves.
_ENOUGH_ATTEMPTS = 4


def first_accepted(attempt: Callable[[Array], Array], start: Array) -> Array:
    """Replace each NaN in ``start`` by the first attempt that is not NaN there."""

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        number, values = state
        return number + 1, jnp.where(jnp.isnan(values), attempt(number), values)

    return while_loop(lambda state: jnp.isnan(state[1]).any(), retry, (jnp.uint32(0), start))[1]


@jax.custom_jvp
def _marsaglia_tsang(address: Address, a: Array) -> Array:
    """Gamma(a) for finite ``a >= 1``. Entries of 0 cost no attempt, and give a placeholder."""
    d = a - 1 / 3
    c = lax.rsqrt(9 * d)

    def tested(normal: Array, threshold: Array, otherwise: Array | float) -> Array:
        y = c * normal.astype(a.dtype)
        # The textbook test subtracts terms of size a, which float32 cannot do for large a.
        log_ratio = 3 * d * log1p_remainder(y)
        accepted = (y > -1) & (-to_exponential(threshold).astype(a.dtype) < log_ratio)
        return jnp.where(accepted, d + d * y * (3 + y * (3 + y)), otherwise)

    def attempt(number: Array) -> Array:
        """One hash makes two tries, so that most arrays are done in one pass."""
        radius, angle, *thresholds = address.words(Purpose.GAMMA, number)
        first, second = to_normals(radius, angle)
        return tested(first, thresholds[0], tested(second, thresholds[1], jnp.nan))

    # An accepted draw is positive; the sum above may round to 0 or below when y is near -1.
    draws = jnp.where(a > 0, jnp.nan, jnp.ones_like(a))
    if current_hardware().waits_at_branches:
        for number in range(_ENOUGH_ATTEMPTS):
            draws = jnp.where(jnp.isnan(draws), attempt(jnp.uint32(number)), draws)
            # XLA would store the hashes of several attempts, unless all are small enough to fuse.
            draws = lax.optimization_barrier(draws) if draws.size > 2**20 else draws
        draws = jnp.where(jnp.isnan(draws), d, draws)
    else:
        draws = first_accepted(attempt, draws)
    return jnp.maximum(draws, jnp.finfo(a.dtype).eps / 2)


@_marsaglia_tsang.defjvp
def _implicit_derivative(
    primals: tuple[Address, Array], tangents: tuple[Address, Array]
) -> tuple[Array, Array]:
    draws = _marsaglia_tsang(*primals)
    return draws, tangents[1] * lax.random_gamma_grad(jnp.maximum(primals[1], 1), draws)


def unboosted_gamma(address: Address, a: Array) -> Array:
    """Gamma(a), or below 1 Gamma(a + 1). A negative or infinite shape gives NaN."""
    shape = jnp.broadcast_shapes(jnp.shape(address.row), jnp.shape(address.column), a.shape)
    a = jnp.broadcast_to(a, shape)
    valid = jnp.isfinite(a) & (a >= 0)
    draws = _marsaglia_tsang(address, jnp.where(valid & (a > 0), jnp.where(a < 1, a + 1, a), 0))
    return jnp.where(valid, draws, jnp.nan)


def log_boost(address: Address, a: Array) -> Array:
    """The logarithm of what turns an unboosted draw into Gamma(a). Shape 0 gives -inf."""
    boost = to_exponential(address.words(Purpose.BOOST)[0]).astype(a.dtype)
    boost, a = (lax.broadcast_to_rank(x, max(a.ndim, boost.ndim)) for x in (boost, a))
    return jnp.where(a < 1, -boost / a, 0)


def gamma_factors(address: Address, a: Array) -> tuple[Array, Array]:
    """For small ``a`` their product underflows, but ratios of such draws are still well defined."""
    return unboosted_gamma(address, a), log_boost(address, a)


def gamma_at(address: Address, a: Array) -> Array:
    return unboosted_gamma(address, a) * jnp.exp(log_boost(address, a))


def beta_at(address: Address, a: Array, b: Array) -> Array:
    """Uses columns ``2 * column`` and ``2 * column + 1``."""
    g, g_boost = gamma_factors(address._replace(column=2 * address.column), a)
    h, h_boost = gamma_factors(address._replace(column=2 * address.column + 1), b)
    return first_share(g, g_boost, h, h_boost)


def first_share(g: Array, g_boost: Array, h: Array, h_boost: Array) -> Array:
    """The first of two gamma draws over their sum."""
    largest = jnp.maximum(g_boost, h_boost)
    g, h = g * jnp.exp(g_boost - largest), h * jnp.exp(h_boost - largest)
    # Dividing the smaller part keeps the resolution near 1 as well as near 0.
    return jnp.where(g < h, g / (g + h), 1 - h / (g + h))


def dirichlet_at(address: Address, concentration: Array) -> Array:
    """Rows, along the last axis, that sum to 1."""
    draws, boost = gamma_factors(address, concentration)
    draws *= jnp.exp(boost - boost.max(-1, keepdims=True))
    return draws / draws.sum(-1, keepdims=True)
