"""The prior that arms share, learnt from all of them: empirical Bayes.

An arm starts with ``strength`` pseudo-observations, whose mean and variance are those of a reward
from a typical arm. For clicks that is a beta prior. Under the true prior, the arms' posterior
moments average to the prior's own however the policy chose among them (they are martingales), so
the fit solves that equation. Total clicks over total pulls would overrate a new arm.

Rewards are measured from their lower bound, and ``top`` is the upper one.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.arrays import as_numbers
from jaxboot._core.options import check_each, check_positive, choice
from jaxboot._core.types import AnyArray, Data
from jaxboot.bandits._names import Names, by_arm

_STRENGTHS = 4.0 ** np.arange(13, dtype=np.float32)
_PSEUDO_ARMS = 3  # the weight of a first guess at how much arms differ
_SAFEGUARD = 3


class Sums(NamedTuple):
    """Of each arm's rewards, with shape (arms, lanes)."""

    count: Array
    total: Array
    squares: Array


class Prior(NamedTuple):
    mean: Array
    variance: Array  # of one pseudo-observation
    strength: Array


def read_prior(
    prior: Data, bounds: tuple[float, float], num_arms: int, names: Names | None
) -> str | np.ndarray:
    """A name, or the mean and the strength as two rows with one column or one for each arm."""
    if prior is None or isinstance(prior, str):
        return choice("prior", "learnt" if prior is None else prior, ("learnt", "flat"))
    if not hasattr(prior, "__len__") or len(prior) != 2:
        raise TypeError(f'prior must be "learnt", "flat" or (mean, strength), not {prior!r}.')
    parts = [
        np.asarray(as_numbers("prior", by_arm("prior", x, num_arms, names)), float) for x in prior
    ]
    if not {part.shape for part in parts} <= {(), (num_arms,)}:
        raise ValueError(
            f"The prior's mean and strength must each be one number or {num_arms:,}, one an arm."
        )
    mean, strength = rows = np.stack(np.broadcast_arrays(*parts))
    inside = (bounds[0] < mean) & (mean < bounds[1])
    advice = "For Beta(a, b), pass prior=(a / (a + b), a + b)."
    check_each(
        "The prior's mean", np.ravel(mean), np.ravel(inside), "lie inside the bounds", advice
    )
    check_positive("The prior's strength", np.ravel(strength))
    rows.flags.writeable = False
    return rows


def given(prior: AnyArray, origin: float, scale: float, cells: int) -> tuple[Array, Array]:
    """The user's mean and strength, as columns with a row for each arm of each group."""
    rows = jnp.asarray(prior, jnp.float64).reshape(2, -1)
    mean, strength = jnp.tile(rows, cells // rows.shape[1])[..., None]
    return (mean - origin) / scale, strength


def has_varied(sums: Sums) -> Array:
    count, total, squares = (x.sum(0) for x in sums)
    return squares * count - total * total > 1e-13 * squares * count


def learnt(sums: Sums, top: float) -> Prior:
    """With a row of lanes in each field."""
    count, total, squares = (x.sum(0, keepdims=True) for x in sums)
    centre, varied = total / jnp.maximum(count, 1e-30), has_varied(sums)[None]
    spread = jnp.sqrt(jnp.where(varied, squares / jnp.maximum(count, 1e-30) - centre**2, 1))
    # Standardised, they can be searched in float32.
    first = (sums.total - sums.count * centre) / spread
    second = (sums.squares - centre * (2 * sums.total - sums.count * centre)) / spread**2
    standard = sums.count, first, second, centre / spread, (top - centre) / spread
    strength = _strength(*(x.astype(jnp.float32) for x in standard)).astype(jnp.float64)

    weights = 1 / (sums.count + strength)
    arms, first, second = ((x * weights).sum(0, keepdims=True) for x in standard[:3])
    shift = first / arms
    fitted = Prior(
        centre + spread * shift,
        spread**2 * (second / arms - shift**2),
        # The mean is itself uncertain, which matters when few arms have data.
        jnp.maximum((strength + 1) / (1 + 1 / arms) - 1, 1),
    )
    # Until two rewards differ there is no scale, so a pseudo-observation at each end gives one.
    end = jnp.clip(2 * centre, 1, top)
    mean = (total + end) / (count + 2)
    variance = (squares + end**2) / (count + 2) - mean**2
    guess = Prior(mean, variance, variance / _first_guess(mean, top - mean, variance) - 1)
    return Prior(*(jnp.where(varied, a, b) for a, b in zip(fitted, guess, strict=True)))


def _first_guess(below: Array, above: Array, variance: Array) -> Array:
    """Of the variance between arms: that of a flat prior, or for rare rewards an exponential."""
    return jnp.minimum(jnp.minimum(below, above) ** 2, variance / 3)


def _strength(count: Array, first: Array, second: Array, below: Array, above: Array) -> Array:
    """At which the posteriors' second moments average to the prior's, from a grid of them."""
    strengths = _STRENGTHS[:, None, None]
    count, first, second, below, above = (x[None] for x in (count, first, second, below, above))
    weights = 1 / (count + strengths)
    arms, mean, square = ((x * weights).sum(1, keepdims=True) for x in (count, first, second))
    mean = mean / arms
    variance = square / arms - mean**2
    shifts = (first - count * mean) * weights
    spreads = (second - mean * (2 * first - count * mean) + strengths * variance) * weights
    moments = shifts**2 + (spreads - shifts**2) / (count + strengths + 1)
    between = variance / (strengths + 1)
    excess = jnp.where(count > 0, moments / between - 1, 0).sum(1, keepdims=True)
    excess += _PSEUDO_ARMS * (_first_guess(below + mean, above - mean, variance) / between - 1)

    # The excess turns positive at the root. Each step before that counts whole, and that one in part.
    before, after = excess[:-1], excess[1:]
    index = np.arange(len(_STRENGTHS), dtype=np.float32)[:, None, None]
    crossing = index[:-1] + jnp.clip(before / (before - after), 0, 1)
    root = jnp.where(after > 0, crossing, index[-1]).min(0)
    return 4 ** jnp.where(excess[0] > 0, 0, root)


def beta_shapes(sums: Sums, prior: Prior, top: float) -> Array:
    """Of the beta on [0, top] that has the mean and variance of the bootstrapped mean."""
    count = sums.count + prior.strength
    mean = (sums.total + prior.strength * prior.mean) / count
    square = (sums.squares + prior.strength * (prior.variance + prior.mean**2)) / count
    variance = jnp.maximum(square - mean**2, 1e-15 * square) / (count + 1)
    both = jnp.maximum(mean * (top - mean) / variance - 1, 0) / top
    is_first = np.array([True, False])[:, None, None]
    return jnp.clip(both[None] * jnp.where(is_first, mean[None], top - mean[None]), 1e-9, 1e30)


def safeguard(sums: Sums, top: float) -> Array:
    """The share of decisions to spread evenly, in case an arm has a large reward that is unseen.

    A learnt prior knows only the rewards so far. The share is the chance that a pseudo-observation
    at the top would lift some arm above the best, held under a cap that falls as 1 / sqrt(pulls).
    """
    count, tried = sums.count, sums.count > 0
    means = jnp.where(tried, sums.total / jnp.where(tried, count, 1), -1)
    best, arms = means.max(0, keepdims=True), tried.sum(0)
    lifts = jnp.where(tried & (means < best), count * (best - means) / (top - best), jnp.inf)
    is_inside = (top * sums.total - sums.squares).sum(0) > 1e-9 * top * sums.total.sum(0)
    share = _SAFEGUARD * arms / jnp.maximum(arms - 1, 1) / jnp.sqrt(jnp.maximum(count.sum(0), 1))
    return jnp.where(is_inside, jnp.minimum(share, jnp.exp(-lifts.min(0))), 0)
