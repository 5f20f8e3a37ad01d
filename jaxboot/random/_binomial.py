"""Exact binomial draws, also for a billion trials in float32."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.execution.hardware import current_hardware, stored
from jaxboot._core.execution.loops import scan, while_loop
from jaxboot.random._gamma import first_accepted
from jaxboot.random._threefry import Address, Purpose
from jaxboot.random._words import polynomial, to_uniform

_MIN_MEAN_FOR_REJECTION = 10
# The series of (1 + t) log(1 + t) - t, over t squared.
_ENTROPY = tuple((-1) ** k / (k * (k - 1)) for k in range(2, 13))


def binomial_at(address: Address, trials: Array, p: Array) -> Array:
    """Successes, in the integer type of ``trials``. ``p`` must lie in [0, 1]."""
    shape = jnp.broadcast_shapes(*map(jnp.shape, (address.row, address.column, trials, p)))
    rarer = jnp.minimum(p, 1 - p)
    n = trials.astype(p.dtype)
    few = ~(n * rarer >= _MIN_MEAN_FOR_REJECTION)
    uniform = jnp.broadcast_to(to_uniform(address.words(Purpose.BINOMIAL)[2], p.dtype), shape)
    searched = _invert(uniform, jnp.where(few, n, 0), rarer)
    mode, offset = _reject(address, n, rarer, jnp.broadcast_to(few, shape))
    # The mode and the offset are added as integers, because float32 cannot hold their sum.
    rejected = mode.astype(trials.dtype) + offset.astype(trials.dtype)
    count = jnp.where(few, searched.astype(trials.dtype), rejected)
    return jnp.where(p > 0.5, trials - count, count)


def share_of_trials(address: Address, trials: Array, mass: Array, rest: Array) -> Array:
    """Draw how many of the trials fall on a ``mass``, and not on the ``rest``."""
    # The smaller side's share is the one that floats hold exactly.
    share = jnp.minimum(mass, rest) / jnp.where(mass + rest > 0, mass + rest, 1)
    rarer = binomial_at(address, trials, share)
    return jnp.where(mass <= rest, rarer, trials - rarer)


def multinomial_at(address: Address, trials: Array, masses: Array, later: Array) -> Array:
    """Counts for a run of cells, along a new first axis, by one binomial draw a cell.

    Cell ``i`` has ``masses[i]`` and the cells after it in its group have ``later[i]``. A group's
    first cell brings that group's ``trials``, and its others 0. Each cell takes a column.
    """

    def draw_cell(left: Array, cell: tuple[Array, ...]) -> tuple[Array, Array]:
        number, new_trials, mass, rest = cell
        column = address.column * len(masses) + number
        left = left + new_trials
        count = share_of_trials(address._replace(column=column), left, mass, rest)
        return left - count, count

    shape = jnp.broadcast_shapes(*map(jnp.shape, (address.row, address.column, trials[0])))
    cells = lax.iota(jnp.uint32, len(masses)), trials, masses, later
    return scan(draw_cell, jnp.zeros(shape, trials.dtype), cells)[1]


def _invert(uniform: Array, n: Array, p: Array) -> Array:
    """Walk up the distribution function from 0."""

    def goes_on(state: tuple[Array, ...]) -> Array:
        k, left, mass, _ = state
        # Rounding can leave the masses just short of 1, so the walk ends where they vanish.
        return (left > mass) & (k < n) & (mass > 2.0**-32)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, left, mass, count = state
        next_mass = mass * (n - k) / (k + 1) * p / (1 - p)
        return k + 1, left - mass, next_mass, count + goes_on(state).astype(count.dtype)

    first_mass = jnp.broadcast_to(jnp.exp(n * jnp.log1p(-p)), uniform.shape)
    start: tuple[Array, ...] = jnp.zeros((), p.dtype), uniform, first_mass, jnp.zeros_like(uniform)
    return while_loop(lambda state: goes_on(state).any(), step, start)[3]


def _reject(address: Address, n: Array, p: Array, skip: Array) -> tuple[Array, Array]:
    """Hoermann's transformed rejection (1993), as a mode and an offset from it."""
    mean = n * p
    mode = jnp.floor(mean + p)
    excess = mean - mode
    sd = jnp.sqrt(mean * (1 - p))
    b = 1.15 + 2.53 * sd
    a = -0.0873 + 0.0248 * b + 0.01 * p
    envelope = (2.83 + 5.1 / b) * sd
    slope = jnp.log1p((excess + 2 * p - 1) / ((mode + 1) * (1 - p)))

    def attempt(number: Array) -> Array:
        place, height = _uniforms(address, number, p.dtype)
        u = place - 0.5
        margin = 0.5 - jnp.abs(u)
        offset = jnp.floor((2 * a / margin + b) * u + excess + 0.5)
        log_ratio = (
            offset * slope - _factorial_gap(mode, offset) - _factorial_gap(n - mode, -offset)
        )
        level = height * envelope / (a / margin**2 + b)
        accepted = (offset >= -mode) & (offset <= n - mode) & (jnp.log(level) <= log_ratio)
        return jnp.where(accepted, offset, jnp.nan)

    return mode, first_accepted(attempt, jnp.where(skip, 0, jnp.nan).astype(p.dtype))


def _uniforms(address: Address, attempt: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """A CPU splits an attempt at each division, and would repeat the hash in every part."""

    def draw() -> Array:
        words = address.words(Purpose.BINOMIAL, attempt)[:2]
        return lax.complex(*(to_uniform(word, dtype) for word in words))

    both = draw() if current_hardware().fuses_reductions else stored(draw)
    return both.real, both.imag


def _factorial_gap(m: Array, offset: Array) -> Array:
    """``log((m + offset)! / m!) - offset * log(m + 1)``, with no large terms to cancel."""
    t = offset / (m + 1)
    # The direct form cancels near 0, and the series only there converges.
    is_near = jnp.abs(t) < 0.2
    near = t * t * polynomial(_ENTROPY, t)
    log1p = jnp.where(is_near, (near + t) / (1 + t), jnp.log(1 + t))
    entropy = jnp.where(is_near, near, (1 + t) * log1p - t)
    return (m + 1) * entropy - log1p / 2 + _stirling_error(m + 1 + offset) - _stirling_error(m + 1)


def _stirling_error(x: Array) -> Array:
    inverse = 1 / x
    series = polynomial((1 / 12, -1 / 360, 1 / 1260), inverse * inverse) * inverse
    return jnp.where(x > 1, series, 1 - math.log(2 * math.pi) / 2)
