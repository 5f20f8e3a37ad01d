"""Gamma, beta and Dirichlet draws, by rejection over a whole array at once.

The method is Marsaglia and Tsang's (2000), which needs a shape of at least 1. For a smaller shape
``a``, Gamma(a) is Gamma(a + 1) times ``U**(1 / a)`` for a uniform U. The first factor is here
called the *unboosted* draw, and the second the *boost*. The boost can underflow, so it is kept as a
logarithm.

The bootstrap draws Dirichlet weights and order statistics from these, and Thompson sampling its
beta posteriors. An ``Address`` says where in a counter-based generator an array of draws lies: its
``row`` and ``column`` broadcast to their shape. It gives four random 32-bit *words* for each
purpose and attempt.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboot._core.execution.hardware import current_hardware
from jaxboot._core.execution.loops import while_loop
from jaxboot.random._threefry import Address, Purpose
from jaxboot.random._words import log1p_remainder, to_exponential, to_normals

# A GPU makes this many attempts, of two tries each, in place of a loop. All eight tries fail with a
# chance under 2**-34, which is finer than a random word resolves.
_ENOUGH_ATTEMPTS = 4
_LARGEST_FUSED = 2**20  # draws, past which those attempts are kept apart


def first_accepted(attempt: Callable[[Array], Array], start: Array) -> Array:
    """Run a rejection sampler until every entry has been accepted.

    ``attempt(number)`` gives a whole array of draws, with NaN for those it rejects. Each NaN in
    ``start`` is replaced by the first draw that is accepted there, and the other entries are kept.
    The gamma and the binomial samplers share this loop.
    """

    def any_rejected(state: tuple[Array, Array]) -> Array:
        _, values = state
        return jnp.isnan(values).any()

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        number, values = state
        return number + 1, jnp.where(jnp.isnan(values), attempt(number), values)

    _, accepted = while_loop(any_rejected, retry, (jnp.uint32(0), start))
    return accepted


@jax.custom_jvp
def _marsaglia_tsang(address: Address, a: Array) -> Array:
    """Draw Gamma(a) for finite ``a >= 1``. Entries of 0 cost no attempt, and give a placeholder.

    With the paper's d and c, a normal x proposes ``d * (1 + y)**3``, where ``y = c * x``. It is
    accepted if the logarithm of a uniform is under ``x**2 / 2 + d - d * (1 + y)**3 + 3 * d * log(1
    + y)``.
    """
    d = a - 1 / 3
    c = lax.rsqrt(9 * d)

    def proposal_or(normal: Array, uniform_word: Array, otherwise: Array | float) -> Array:
        """Return the normal's proposal where it is accepted, and ``otherwise`` elsewhere."""
        y = c * normal.astype(a.dtype)
        # This equals the paper's bound, whose terms of size a would cancel badly in float32. The
        # remainder is log(1 + y) less the first three terms of its series.
        log_ratio = 3 * d * log1p_remainder(y)
        # Minus an Exp(1) draw is the logarithm of a uniform.
        accepted = (y > -1) & (-to_exponential(uniform_word).astype(a.dtype) < log_ratio)
        return jnp.where(accepted, d + d * y * (3 + y * (3 + y)), otherwise)

    def attempt(number: Array) -> Array:
        """Make two tries from one hash, so that most arrays are done in one pass."""
        radius, angle, first_word, second_word = address.words(Purpose.GAMMA, number)
        first_normal, second_normal = to_normals(radius, angle)
        second_try = proposal_or(second_normal, second_word, jnp.nan)
        return proposal_or(first_normal, first_word, second_try)

    draws = jnp.where(a > 0, jnp.nan, jnp.ones_like(a))  # NaN marks what is still to be drawn
    if current_hardware().waits_at_branches:  # a GPU waits for the host at each turn of a loop
        for number in range(_ENOUGH_ATTEMPTS):
            draws = jnp.where(jnp.isnan(draws), attempt(jnp.uint32(number)), draws)
            # XLA would store the hashes of several attempts, unless all are small enough to fuse.
            if draws.size > _LARGEST_FUSED:
                draws = lax.optimization_barrier(draws)
        # An entry that all the tries rejected gets d, the proposal for a normal of 0.
        draws = jnp.where(jnp.isnan(draws), d, draws)
    else:
        draws = first_accepted(attempt, draws)
    # A draw must be positive, but the expanded cube may round to 0 or below when y is near -1.
    return jnp.maximum(draws, jnp.finfo(a.dtype).eps / 2)


@_marsaglia_tsang.defjvp
def _implicit_derivative(
    primals: tuple[Address, Array], tangents: tuple[Address, Array]
) -> tuple[Array, Array]:
    """Differentiate a draw with respect to its shape, with its quantile level held fixed.

    This is implicit reparameterisation (Figurnov, Mohamed and Mnih, 2018).
    """
    address, a = primals
    _, a_tangent = tangents
    draws = _marsaglia_tsang(address, a)
    return draws, a_tangent * lax.random_gamma_grad(jnp.maximum(a, 1), draws)


def unboosted_gamma(address: Address, a: Array) -> Array:
    """Draw Gamma(a) where ``a >= 1``, and Gamma(a + 1) where it is less.

    A shape of 0 gives a positive placeholder, and a negative or infinite one gives NaN. A caller
    whose shapes are counts needs no boost, and uses this alone.
    """
    shape = jnp.broadcast_shapes(jnp.shape(address.row), jnp.shape(address.column), a.shape)
    a = jnp.broadcast_to(a, shape)
    is_valid = jnp.isfinite(a) & (a >= 0)
    needs_draw = is_valid & (a > 0)
    at_least_one = jnp.where(a < 1, a + 1, a)
    draws = _marsaglia_tsang(address, jnp.where(needs_draw, at_least_one, 0))
    return jnp.where(is_valid, draws, jnp.nan)


def log_boost(address: Address, a: Array) -> Array:
    """Return the logarithm of the factor that turns an unboosted draw into Gamma(a).

    That is log(U) / a where ``a < 1``, and 0 elsewhere. A shape of 0 gives -inf.
    """
    # An Exp(1) draw is -log(U).
    exponential = to_exponential(address.words(Purpose.BOOST)[0]).astype(a.dtype)
    rank = max(a.ndim, exponential.ndim)
    exponential = lax.broadcast_to_rank(exponential, rank)
    a = lax.broadcast_to_rank(a, rank)
    return jnp.where(a < 1, -exponential / a, 0)


def gamma_factors(address: Address, a: Array) -> tuple[Array, Array]:
    """Draw Gamma(a) in two parts: the unboosted draw, and the logarithm of its boost.

    For small ``a`` the draw itself underflows, but ratios of such draws can still be found from the
    parts.
    """
    return unboosted_gamma(address, a), log_boost(address, a)


def gamma_at(address: Address, a: Array) -> Array:
    """Draw Gamma(a), with scale 1, at each entry of the address.

    This serves ``jb.random.gamma``, and whatever needs the draw itself and not a ratio of draws.
    """
    return unboosted_gamma(address, a) * jnp.exp(log_boost(address, a))


def beta_at(address: Address, a: Array, b: Array) -> Array:
    """Draw Beta(a, b) from two gammas, at the columns ``2 * column`` and ``2 * column + 1``."""
    g, g_boost = gamma_factors(address._replace(column=2 * address.column), a)
    h, h_boost = gamma_factors(address._replace(column=2 * address.column + 1), b)
    return first_share(g, g_boost, h, h_boost)


def first_share(g: Array, g_boost: Array, h: Array, h_boost: Array) -> Array:
    """Return G / (G + H) for two gamma draws, each given as an unboosted draw and its log boost.

    That is a beta draw. Thompson sampling draws the gammas itself, and calls this directly.
    """
    # The ratio is unchanged if both are divided by the larger boost, and then one cannot underflow.
    largest = jnp.maximum(g_boost, h_boost)
    first = g * jnp.exp(g_boost - largest)
    second = h * jnp.exp(h_boost - largest)
    # Dividing the smaller part keeps the resolution near 1 as well as near 0.
    return jnp.where(first < second, first / (first + second), 1 - second / (first + second))


def dirichlet_at(address: Address, concentration: Array) -> Array:
    """Draw Dirichlet vectors along the last axis, as gamma draws over their sum.

    Each vector is first divided by its largest boost, so that it cannot all underflow. These are
    the Bayesian bootstrap's weights under a given concentration.
    """
    draws, boost = gamma_factors(address, concentration)
    draws *= jnp.exp(boost - boost.max(-1, keepdims=True))
    return draws / draws.sum(-1, keepdims=True)
