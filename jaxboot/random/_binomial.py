"""Exact binomial draws, also for a billion trials in float32."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxboot._core.execution.loops import fori_loop, scan, while_loop
from jaxboot._core.execution.tiles import write_slice
from jaxboot._core.types import Count
from jaxboot.random._gamma import first_accepted
from jaxboot.random._threefry import Address, Purpose
from jaxboot.random._words import log1p_remainder, polynomial, to_uniform

_MIN_MEAN_FOR_REJECTION = 10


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


def multinomial_at(
    address: Address, trials: Array, masses: Array, later: Array, used: Count = None
) -> Array:
    """Counts for a run of cells, along a new first axis, by one binomial draw a cell.

    Cell ``i`` has ``masses[i]`` and the cells after it in its group have ``later[i]``. A group's
    first cell brings that group's ``trials``, and its others 0. Each cell takes a column. Cells
    from ``used`` on are empty, and cost nothing.
    """

    def draw_cell(left: Array, cell: tuple[Array, ...]) -> tuple[Array, Array]:
        number, new_trials, mass, rest = cell
        column = address.column * len(masses) + number
        left = left + new_trials
        # The smaller side's share is the one that floats hold exactly.
        share = jnp.minimum(mass, rest) / jnp.where(mass + rest > 0, mass + rest, 1)
        rarer = binomial_at(address._replace(column=column), left, share)
        count = jnp.where(mass <= rest, rarer, left - rarer)
        return left - count, count

    shape = jnp.broadcast_shapes(*map(jnp.shape, (address.row, address.column, trials[0])))
    left = jnp.zeros(shape, trials.dtype)
    cells = lax.iota(jnp.uint32, len(masses)), trials, masses, later
    if used is None:
        return scan(draw_cell, left, cells)[1]

    def write(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        left, count = draw_cell(state[0], tuple(array[number] for array in cells))
        return left, write_slice(state[1], count[None], number, 0)

    return fori_loop(0, used, write, (left, jnp.zeros((len(masses), *shape), trials.dtype)))[1]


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
        place, height, _, _ = address.words(Purpose.BINOMIAL, number)
        u = to_uniform(place, p.dtype) - 0.5
        margin = 0.5 - jnp.abs(u)
        offset = jnp.floor((2 * a / margin + b) * u + excess + 0.5)
        log_ratio = (
            offset * slope - _factorial_gap(mode, offset) - _factorial_gap(n - mode, -offset)
        )
        level = to_uniform(height, p.dtype) * envelope / (a / margin**2 + b)
        accepted = (offset >= -mode) & (offset <= n - mode) & (jnp.log(level) <= log_ratio)
        return jnp.where(accepted, offset, jnp.nan)

    return mode, first_accepted(attempt, jnp.where(skip, 0, jnp.nan).astype(p.dtype))


def _factorial_gap(m: Array, offset: Array) -> Array:
    """``log((m + offset)! / m!) - offset * log(m + 1)``, with no large terms to cancel."""
    t = offset / (m + 1)
    remainder = log1p_remainder(t)
    log1p = t * polynomial((1, -1 / 2, 1 / 3), t) + remainder
    entropy = t * t * polynomial((1 / 2, -1 / 6, 1 / 3), t) + (1 + t) * remainder
    return (m + 1) * entropy - log1p / 2 + _stirling_error(m + 1 + offset) - _stirling_error(m + 1)


def _stirling_error(x: Array) -> Array:
    series = polynomial((1 / 12, -1 / 360, 1 / 1260), 1 / (x * x)) / x
    return jnp.where(x > 1, series, 1 - math.log(2 * math.pi) / 2)
