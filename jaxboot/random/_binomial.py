"""Exact binomial and multinomial draws, also for a billion trials in float32.

A binomial with a small mean is drawn by inverting its distribution function, and any other by
Hoermann's (1993) transformed rejection. The test of the latter is rearranged so that no large terms
cancel.

Resampling uses these to draw how often each row of a table of frequencies is picked, without
drawing its observations one by one. An ``Address`` says where in a counter-based generator an array
of draws lies: its ``row`` and ``column`` broadcast to their shape. It gives four random 32-bit
*words* for each purpose and attempt.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.execution.hardware import current_hardware, stored
from jaxboot._core.execution.loops import scan, while_loop
from jaxboot.random._gamma import first_accepted
from jaxboot.random._threefry import Address, Purpose
from jaxboot.random._words import polynomial, to_uniform

_MIN_MEAN_FOR_REJECTION = 10  # Hoermann's envelope holds only from here up
# Rounding can leave the masses' sum just short of 1, so an inversion ends at a mass this small.
_NEGLIGIBLE_MASS = 2.0**-32
# The series of (1 + t) log(1 + t) - t, over t squared, and how far from 0 it is used.
_ENTROPY = tuple((-1) ** k / (k * (k - 1)) for k in range(2, 13))
_SERIES_RADIUS = 0.2


def binomial_at(address: Address, trials: Array, p: Array) -> Array:
    """Draw Binomial(trials, p), in the integer type of ``trials``. ``p`` must lie in [0, 1].

    It counts the rarer outcome. Both methods run on the whole array, and each skips the other's
    entries.
    """
    shape = jnp.broadcast_shapes(*map(jnp.shape, (address.row, address.column, trials, p)))
    rarer_p = jnp.minimum(p, 1 - p)
    n = trials.astype(p.dtype)
    # A NaN must count as small, since rejection would never accept it.
    has_small_mean = ~(n * rarer_p >= _MIN_MEAN_FOR_REJECTION)
    word = address.words(Purpose.BINOMIAL)[2]  # rejection takes the first two
    uniform = jnp.broadcast_to(to_uniform(word, p.dtype), shape)
    by_inversion = _invert(uniform, jnp.where(has_small_mean, n, 0), rarer_p)
    mode, offset = _reject(address, n, rarer_p, skip=jnp.broadcast_to(has_small_mean, shape))
    # The mode and the offset are added as integers, because float32 cannot hold their sum.
    by_rejection = mode.astype(trials.dtype) + offset.astype(trials.dtype)
    count = jnp.where(has_small_mean, by_inversion.astype(trials.dtype), by_rejection)
    return jnp.where(p > 0.5, trials - count, count)


def share_of_trials(address: Address, trials: Array, mass: Array, rest: Array) -> Array:
    """Draw Binomial(trials, mass / (mass + rest)): how many trials fall on ``mass``.

    This is one step of a multinomial, in which ``rest`` is the mass of the categories still to
    come.
    """
    # A float holds a share near 0 more precisely than one near 1, so the smaller side is drawn.
    share = jnp.minimum(mass, rest) / jnp.where(mass + rest > 0, mass + rest, 1)
    rarer = binomial_at(address, trials, share)
    return jnp.where(mass <= rest, rarer, trials - rarer)


def multinomial_at(address: Address, trials: Array, masses: Array, later: Array) -> Array:
    """Draw multinomial counts for a run of *cells*, or categories, along the first axis.

    Each cell takes a binomial share of the trials that the cells before it have left. The run may
    hold several multinomials (*groups*) one after another. Cell ``i`` has the mass ``masses[i]``,
    and the cells after it in its group have ``later[i]`` between them. ``trials[i]`` is the group's
    number of trials at its first cell, and 0 at its others. Each cell draws from its own column of
    the address. The counts have the axis of cells, and then the shape of the address. A bandit
    resamples its arms' histograms in this way.
    """

    def draw_cell(left: Array, cell: tuple[Array, ...]) -> tuple[Array, Array]:
        """Draw one cell's count from the trials that are ``left``, and pass on the rest."""
        number, new_trials, mass, rest = cell
        column = address.column * len(masses) + number
        left = left + new_trials
        count = share_of_trials(address._replace(column=column), left, mass, rest)
        return left - count, count

    shape = jnp.broadcast_shapes(*map(jnp.shape, (address.row, address.column, trials[0])))
    cells = lax.iota(jnp.uint32, len(masses)), trials, masses, later
    return scan(draw_cell, jnp.zeros(shape, trials.dtype), cells)[1]


class _Walk(NamedTuple):
    """The state of a search up the binomial distribution function."""

    k: Array  # the value that all entries have reached
    left: Array  # the uniform, less P(X < k)
    mass: Array  # P(X = k)
    draw: Array  # the draw so far, which stops growing once the entry has found its value


def _invert(uniform: Array, n: Array, p: Array) -> Array:
    """Return the binomial quantile of each uniform, as a float, by sequential search from 0.

    This is the draw for a small mean, at which the search is short.
    """

    def goes_on(walk: _Walk) -> Array:
        """Tell which entries' uniforms still lie above P(X <= k), with more values to try."""
        return (walk.left > walk.mass) & (walk.k < n) & (walk.mass > _NEGLIGIBLE_MASS)

    def step(walk: _Walk) -> _Walk:
        """Move on to k + 1, whose mass follows from the ratio of successive binomial masses."""
        k, left, mass, draw = walk
        next_mass = mass * (n - k) / (k + 1) * p / (1 - p)
        return _Walk(k + 1, left - mass, next_mass, draw + goes_on(walk).astype(draw.dtype))

    mass_at_zero = jnp.broadcast_to(jnp.exp(n * jnp.log1p(-p)), uniform.shape)
    start = _Walk(jnp.zeros((), p.dtype), uniform, mass_at_zero, jnp.zeros_like(uniform))
    return while_loop(lambda walk: goes_on(walk).any(), step, start).draw


def _reject(address: Address, n: Array, p: Array, skip: Array) -> tuple[Array, Array]:
    """Draw Binomial(n, p) by Hoermann's (1993) transformed rejection, for p <= 1/2 and n p >= 10.

    Returns the mode and the draw's offset from it, both as floats. Entries in ``skip`` get an
    offset of 0. A uniform u is transformed into a proposal, which is accepted if a uniform height
    under the envelope is below P(proposal) / P(mode). The constants a, b and alpha, and their
    numbers, are the paper's.
    """
    mean = n * p
    mode = jnp.floor(mean + p)
    mean_less_mode = mean - mode
    sd = jnp.sqrt(mean * (1 - p))
    b = 1.15 + 2.53 * sd
    a = -0.0873 + 0.0248 * b + 0.01 * p
    alpha = (2.83 + 5.1 / b) * sd
    # This is log((n - mode + 1) p / ((mode + 1) (1 - p))), the part of the log ratio for each unit
    # of offset that ``_factorial_gap`` leaves out.
    slope = jnp.log1p((mean_less_mode + 2 * p - 1) / ((mode + 1) * (1 - p)))

    def attempt(number: Array) -> Array:
        """Propose an offset from the mode for every entry, with NaN where it is rejected."""
        place, height = _uniforms(address, number, p.dtype)
        u = place - 0.5
        margin = 0.5 - jnp.abs(u)
        offset = jnp.floor((2 * a / margin + b) * u + mean_less_mode + 0.5)
        log_ratio = (
            offset * slope - _factorial_gap(mode, offset) - _factorial_gap(n - mode, -offset)
        )
        level = height * alpha / (a / margin**2 + b)
        is_possible = (offset >= -mode) & (offset <= n - mode)
        accepted = is_possible & (jnp.log(level) <= log_ratio)
        return jnp.where(accepted, offset, jnp.nan)

    # This repeats the attempt until no entry is NaN, and keeps each entry's first success.
    return mode, first_accepted(attempt, jnp.where(skip, 0, jnp.nan).astype(p.dtype))


def _uniforms(address: Address, attempt: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Return the two uniforms of one attempt at rejection: for the proposal, and for its test.

    On a CPU, XLA splits an attempt into fused loops at each division, and would repeat the
    generator's hash in each. So there the two are written to memory, as one complex number, since
    such a loop has only one output.
    """

    def draw() -> Array:
        words = address.words(Purpose.BINOMIAL, attempt)[:2]
        return lax.complex(*(to_uniform(word, dtype) for word in words))

    # A GPU fuses reductions, and needs nothing stored.
    both = draw() if current_hardware().fuses_reductions else stored(draw)
    return both.real, both.imag


def _factorial_gap(m: Array, offset: Array) -> Array:
    """Return ``log((m + offset)! / m!) - offset * log(m + 1)``, with no large terms to cancel.

    With ``t = offset / (m + 1)``, Stirling's formula makes this ``(m + 1) * ((1 + t) log(1 + t) -
    t) - log(1 + t) / 2``, plus the difference of the formula's two errors. The rejection test
    builds log(P(proposal) / P(mode)) from two of these.
    """
    t = offset / (m + 1)
    # The direct form cancels near 0, and the series converges only there.
    is_near = jnp.abs(t) < _SERIES_RADIUS
    series = t * t * polynomial(_ENTROPY, t)
    log1p = jnp.where(is_near, (series + t) / (1 + t), jnp.log(1 + t))
    entropy = jnp.where(is_near, series, (1 + t) * log1p - t)
    return (m + 1) * entropy - log1p / 2 + _stirling_error(m + 1 + offset) - _stirling_error(m + 1)


def _stirling_error(x: Array) -> Array:
    """Return log Gamma(x) less Stirling's ``(x - 1/2) log(x) - x + log(2 pi) / 2``, for whole x.

    It uses three terms of the asymptotic series, and the exact value at 1, where those are poor.
    ``_factorial_gap`` corrects Stirling's formula by it.
    """
    inverse = 1 / x
    series = polynomial((1 / 12, -1 / 360, 1 / 1260), inverse * inverse) * inverse
    return jnp.where(x > 1, series, 1 - math.log(2 * math.pi) / 2)
