"""The prior that arms share, learnt from all of them: empirical Bayes.

An arm starts with ``strength`` pseudo-observations, whose mean and variance are those of a reward
from a typical arm. For clicks that is a beta prior. Under the true prior, the arms' posterior
moments average to the prior's own however the policy chose among them (they are martingales), so
the fit solves that equation. Total clicks over total pulls would overrate a new arm.

Rewards are measured from their lower bound, and ``top`` is the upper one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxboot._core.execution.hardware import current_hardware, matmul, stored, with_shortcut
from jaxboot._core.execution.tiles import add_up
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import check_each, check_positive, choice
from jaxboot._core.types import AnyArray, Data, Numbers
from jaxboot.bandits.policies.names import Names, by_arm

_PSEUDO_ARMS = 3  # the weight of a first guess at how much arms differ
_SAFEGUARD = 3
_FEW_ARMS = 16
# An arm that has sold nothing may sell this many times what the others do. With much less, one that
# sells 500 at 0.2% is given up for one that sells 10 at 5%.
_UNSEEN_SALE = 100
_UNSEEN_DEVIATIONS = 3  # how far out, in standard deviations, an unseen reward lies at least
# Rewards with no lower bound are measured from this many standard deviations below the worst arm,
# where the beta that is fitted to them is as good as normal.
_ROOM_BELOW = 30


class Sums(NamedTuple):
    """Of each arm's rewards, with shape (arms, lanes)."""

    pulls: Array
    total: Array
    squares: Array

    def measured_from(self, origin: Numbers) -> "Sums":
        total = self.total - self.pulls * origin
        return Sums(self.pulls, total, self.squares - origin * (self.total + total))

    def with_reward(self, reward: Numbers, weight: Numbers) -> "Sums":
        return Sums(
            self.pulls + weight, self.total + weight * reward, self.squares + weight * reward**2
        )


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
    xp = current_hardware().xp
    rows = xp.asarray(prior, np.float64).reshape(2, -1)
    mean, strength = xp.tile(rows, cells // rows.shape[1])[..., None]
    return (mean - origin) / scale, strength


def _over_arms(weights: Array, columns: Sequence[Array]) -> list[Array]:
    """For each column, its sums under each row of (rows, arms, lanes) weights."""
    xp = current_hardware().xp
    if xp is np:
        return list(np.einsum("ral,cal->crl", weights, np.array(columns)))
    if weights.shape[1] <= _FEW_ARMS:  # spelt out, a sum fuses and is vectorised across the lanes
        each = range(weights.shape[1])
        return stored(lambda: [add_up(weights[:, i] * x[i, None] for i in each) for x in columns])
    if weights.shape[-1] > 1:
        return [(weights * column[None]).sum(1) for column in columns]
    # With one lane there is nothing to vectorise a sum over, but a product is fast.
    table = stored(lambda: xp.stack([column[:, 0] for column in columns]))
    return list(matmul(table, weights[..., 0].T)[..., None])


def _pooled(sums: Sums) -> list[Array]:
    """The sums over all arms, and how many have data, each as a row of lanes."""
    xp = current_hardware().xp
    return _over_arms(xp.ones_like(sums.pulls)[None], [*sums, 1.0 * (sums.pulls > 0)])


def _have_varied(count: Array, total: Array, squares: Array) -> Array:
    return squares * count - total * total > 1e-13 * squares * count


def _are_not_clicks(total: Array, squares: Array, top: float) -> Array:
    return top * total - squares > 1e-9 * top * total


def are_not_clicks(sums: Sums, top: float) -> Array:
    _, total, squares, _ = _pooled(sums)
    return _are_not_clicks(total, squares, top)


def has_varied(sums: Sums) -> Array:
    return _have_varied(*_pooled(sums)[:3])[0]


def _centre_and_spread(sums: Sums) -> tuple[Array, Array]:
    """Return the mean and the standard deviation of all rewards, which is 0 until two differ."""
    xp = current_hardware().xp
    count, total, squares, _ = _pooled(sums)
    centre = total / xp.maximum(count, 1e-30)
    variance = squares / xp.maximum(count, 1e-30) - centre**2
    return centre, xp.sqrt(xp.where(_have_varied(count, total, squares), variance, 0))


def origin_below(sums: Sums, lowest_mean: Numbers, low: Numbers) -> Array:
    """Choose where to measure rewards from, if their lower bound is far off or infinite.

    ``lowest_mean`` is that of the user's prior, or else infinite.
    """
    xp = current_hardware().xp
    centre, spread = _centre_and_spread(sums)
    means = xp.where(sums.pulls > 0, sums.total / xp.maximum(sums.pulls, 1e-30), centre)
    worst = xp.minimum(means.min(0, keepdims=True), lowest_mean)
    room = xp.where(spread > 0, _ROOM_BELOW * spread, xp.maximum(abs(worst), 1))
    return xp.maximum(worst - room, low)


def unseen_reward(sums: Sums, top: float) -> Array:
    """Return the largest reward that each arm should be allowed, where the bound says nothing.

    That is a large one of all arms' rewards, and many times more for an arm with few sales.
    """
    xp = current_hardware().xp
    centre, spread = _centre_and_spread(sums)
    reach = xp.maximum(spread**2 / xp.maximum(centre, 1e-300), _UNSEEN_DEVIATIONS * spread)
    reach = xp.where(spread > 0, reach, xp.maximum(centre, 1))
    num_sales = sums.total**2 / xp.maximum(sums.squares, 1e-300)
    return xp.minimum(centre + reach * (1 + _UNSEEN_SALE / (1 + num_sales) ** 2), top)


def with_first_sales(sums: Sums, top: float) -> Sums:
    """Give an arm that has earned nothing a large reward, until it shows what its own are like.

    The size of a click is known. Of many arms, each gets a part of such a reward.
    """
    is_unknown = are_not_clicks(sums, top) & (sums.total <= 0)
    return sums.with_reward(unseen_reward(sums, top), is_unknown * min(2 / len(sums.pulls), 1))


def learnt(sums: Sums, top: float) -> Prior:
    """With a row of lanes in each field."""
    xp = current_hardware().xp
    count, total, squares, tried = _pooled(sums)
    centre, varied = total / xp.maximum(count, 1e-30), _have_varied(count, total, squares)
    spread = xp.sqrt(xp.where(varied, squares / xp.maximum(count, 1e-30) - centre**2, 1))
    # Standardised, they can be searched in float32.
    first = (sums.total - sums.pulls * centre) * (1 / spread)
    second = (sums.squares - centre * (2 * sums.total - sums.pulls * centre)) * spread**-2
    standard = sums.pulls, first, second, centre / spread, (top - centre) / spread, tried
    strength = _strength(*stored(lambda: [x.astype(np.float32) for x in standard])).astype(
        np.float64
    )

    arms, total_weighed, squares_weighed = _over_arms(
        stored(lambda: 1 / (sums.pulls + strength))[None], sums
    )
    mean = total_weighed / arms
    # The mean is itself uncertain, which matters when few arms have data.
    strength = xp.maximum((strength + 1) / (1 + 1 / arms) - 1, 1)
    fitted = Prior(mean, xp.maximum(squares_weighed / arms - mean**2, 1e-15 * mean**2), strength)
    doubt = _are_not_clicks(total, squares, top) * 4 / xp.maximum(tried, 2)
    fitted = _with_large_rewards(fitted, doubt)

    # Until two rewards differ there is no scale, so a pseudo-observation at each end gives one.
    end = xp.clip(2 * centre, 1, top)
    mean = (total + end) / (count + 2)
    variance = (squares + end**2) / (count + 2) - mean**2
    guess = Prior(mean, variance, variance / _first_guess(mean, top - mean, variance) - 1)
    return Prior(*(xp.where(varied, a, b) for a, b in zip(fitted, guess, strict=True)))


def _first_guess(below: Array, above: Array, variance: Numbers) -> Array:
    """Of the variance between arms: that of a flat prior, or for rare rewards an exponential."""
    xp = current_hardware().xp
    return xp.minimum(xp.minimum(below, above) ** 2, variance / 3)


def _with_large_rewards(prior: Prior, weight: Array) -> Prior:
    """A few arms say little of what one may yet pay, so each gets the benefit of the doubt.

    A large reward is the size-biased mean, such as the purchase behind a typical unit of revenue.
    """
    large, strength = prior.mean + prior.variance / prior.mean, prior.strength + weight
    mean = (prior.strength * prior.mean + weight * large) / strength
    squares = prior.strength * (prior.variance + (prior.mean - mean) ** 2)
    return Prior(mean, (squares + weight * (large - mean) ** 2) / strength, strength)


def _strength(
    n: Array, first: Array, second: Array, below: Array, above: Array, tried: Array
) -> Array:
    """At which the posteriors' second moments average to the prior's, from a grid of them."""
    xp = current_hardware().xp
    # Even if all arms are alike, the first guess keeps it under this.
    log_most = xp.log(4 * (1 + tried / _PSEUDO_ARMS) / _first_guess(below, above, 1.0)).clip(1, 20)
    steps = np.linspace(0, 1, 6 if len(n) <= _FEW_ARMS else 12, dtype=np.float32)[:, None]
    strengths = xp.exp(steps * log_most)
    weights = stored(lambda: 1 / (n[None] + strengths[:, None]))
    arms, mean, square = _over_arms(weights, [n, first, second])
    mean = mean / arms
    variance = square / arms - mean**2
    between = variance / (strengths + 1)

    # An arm's second moment, less the prior's, is a quadratic in the mean over a common divisor.
    divisors = stored(lambda: weights / (n[None] + strengths[:, None] + 1))
    constant, linear, quadratic, size = _over_arms(
        divisors, [first**2 + second, first * (n + 1), n * (n + 1), n]
    )
    excess = (
        (constant - mean * (2 * linear - mean * quadratic)) / between
        - quadratic
        - 2 * strengths * size
    )
    excess += _PSEUDO_ARMS * (_first_guess(below + mean, above - mean, variance) / between - 1)

    # The excess turns positive at the root.
    share = xp.clip(excess[:-1] / (excess[:-1] - excess[1:]), 0, 1)
    crossings = strengths[:-1] * (strengths[1:] / strengths[:-1]) ** share
    root = xp.where(excess[1:] > 0, crossings, strengths[-1:]).min(0, keepdims=True)
    return xp.where(excess[:1] > 0, 1, root)


def beta_shapes(sums: Sums, prior: Prior, top: float) -> Array:
    """Of the beta on [0, top] that has the mean and variance of the bootstrapped mean."""
    xp = current_hardware().xp
    count = sums.pulls + prior.strength
    mean = (sums.total + prior.strength * prior.mean) / count
    square = (sums.squares + prior.strength * (prior.variance + prior.mean**2)) / count
    variance = xp.maximum(square - mean**2, 1e-15 * square) / (count + 1)
    both = xp.maximum(mean * (top - mean) / variance - 1, 0) / top
    is_first = np.array([True, False])[:, None, None]
    return xp.clip(both[None] * xp.where(is_first, mean[None], top - mean[None]), 1e-9, 1e30)


def top_of_dense_rewards(sums: Sums, top: float) -> Array:
    """Return how large an unseen reward may be: ``top``, unless the rewards lie far above 0."""
    xp = current_hardware().xp
    centre, spread = (row[0] for row in _centre_and_spread(sums))
    reach = _UNSEEN_DEVIATIONS * spread
    return xp.where((spread > 0) & (centre > reach), centre + reach, top)


def safeguard(sums: Sums, top: float, unseen: Numbers = None) -> Array:
    """The share of decisions to spread evenly, in case an arm has a large reward that is unseen.

    A learnt prior knows only the rewards so far. The share is the chance that a pseudo-observation
    at the top would lift some arm above the best, held under a cap that falls as 1 / sqrt(pulls).
    ``unseen`` takes the place of the top in that chance.
    """
    xp = current_hardware().xp
    count, total, squares, arms = (row[0] for row in _pooled(sums))

    def share() -> Array:
        means = xp.where(sums.pulls > 0, sums.total / xp.maximum(sums.pulls, 1e-30), -1)
        best = means.max(0)
        gaps = xp.where(
            (means >= 0) & (means < best[None]), sums.pulls * (best[None] - means), np.inf
        )
        cap = _SAFEGUARD * arms / xp.maximum(arms - 1, 1) / xp.sqrt(xp.maximum(count, 1))
        lift = xp.maximum((top if unseen is None else unseen) - best, 1e-300)
        return xp.where(needed, xp.minimum(cap, xp.exp(-gaps.min(0) / lift)), 0)

    needed = _are_not_clicks(total, squares, top)
    return with_shortcut(needed.any(), share, lambda: xp.zeros_like(count))
