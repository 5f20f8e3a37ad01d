"""The prior that arms share, learnt from all of them (empirical Bayes), and its safeguards.

An arm starts with ``strength`` pseudo-observations, whose mean and variance are those of a reward
from a typical arm. For clicks that is a beta prior. Under the true prior, the arms' posterior
moments average to the prior's own however the policy chose among them (they are martingales), so
the fit solves that equation. Total clicks over total pulls would overrate a new arm.

A learnt prior knows only the rewards so far. The functions about *unseen* rewards allow for a rare
large one, which an arm may pay but has not paid yet.

Rewards are measured from their lower bound, and ``top`` is the upper one. *Clicks* are rewards that
are all 0 or ``top``, and a *sale* is any reward above 0. Arrays have axes (arm, lane), where the
*lanes* are independent bandits that are run side by side. What is pooled over the arms has shape
(1, lanes). An arm's *pulls* are its count of rewards. The code runs in NumPy or in JAX, whichever
``xp`` is.

``Thompson`` draws from ``beta_shapes`` under the prior of ``learnt`` or ``given``, and spreads the
share of decisions that ``safeguard`` gives evenly over the arms. ``Histogram`` uses the same
strength and safeguard.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxboot._core.execution.hardware import current_hardware, matmul, stored, with_shortcut
from jaxboot._core.execution.tiles import add_up
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import check_each, check_positive, one_of
from jaxboot._core.types import AnyArray, Data, Numbers
from jaxboot.bandits.policies.names import Names, by_arm

_PSEUDO_ARMS = 3  # the weight, in arms, of a first guess at how much arms differ
_SAFEGUARD = 3  # with many arms, the safeguard explores at most this over sqrt(pulls) of the time
_FEW_ARMS = 16  # up to this many, sums over arms are unrolled and a coarser grid is searched
_COARSE_GRID = 6  # strengths that are tried for few arms
_FINE_GRID = 12  # and for many, whose range of strengths is wider
_LARGE_REWARDS = 4  # pseudo-observations of a large reward, shared among the arms that were tried
_FIRST_SALES = 2  # unseen rewards, shared among all arms, for those that have earned nothing
# An arm that has sold nothing may sell this many times what the others do. With much less, one that
# sells 500 at 0.2% is given up for one that sells 10 at 5%.
_UNSEEN_SALE = 100
_UNSEEN_DEVIATIONS = 3  # the fewest standard deviations from the mean to an unseen reward
# Rewards with no lower bound are measured from this many standard deviations below the worst arm,
# where the beta that is fitted to them is as good as normal.
_ROOM_BELOW = 30


class Sums(NamedTuple):
    """The count, the sum and the sum of squares of each arm's rewards."""

    pulls: Array
    total: Array
    squares: Array

    def measured_from(self, origin: Numbers) -> "Sums":
        """Return the sums of ``reward - origin``.

        Rewards that may be negative are shifted by this, since the fits need them to be positive.
        """
        total = self.total - self.pulls * origin
        return Sums(self.pulls, total, self.squares - origin * (self.total + total))

    def with_reward(self, reward: Numbers, weight: Numbers) -> "Sums":
        """Return the sums after ``weight`` more observations of ``reward``.

        It gives an arm the benefit of a large reward that it has not yet paid.
        """
        return Sums(
            self.pulls + weight, self.total + weight * reward, self.squares + weight * reward**2
        )


class Prior(NamedTuple):
    """A prior worth ``strength`` pseudo-observations, which have this mean and variance."""

    mean: Array
    variance: Array  # of one pseudo-observation, and not of the arms' means
    strength: Array


def read_prior(
    prior: Data, bounds: tuple[float, float], num_arms: int, names: Names | None
) -> str | np.ndarray:
    """Check a user's ``prior=``, and return it as a policy keeps it.

    That is "learnt", "flat", or a read-only array of the mean and the strength. The array has shape
    (2,) if all arms share them, and otherwise (2, arms).
    """
    if prior is None or isinstance(prior, str):
        return one_of("prior", "learnt" if prior is None else prior, ("learnt", "flat"))
    if not hasattr(prior, "__len__") or len(prior) != 2:
        raise TypeError(f'prior must be "learnt", "flat" or (mean, strength), not {prior!r}.')
    parts = [
        np.asarray(as_numbers("prior", by_arm("prior", x, num_arms, names)), float) for x in prior
    ]
    if not {part.shape for part in parts} <= {(), (num_arms,)}:
        raise ValueError(
            f"The prior's mean and strength must each be one number or {num_arms:,}, one an arm."
        )
    rows = np.stack(np.broadcast_arrays(*parts))
    mean, strength = rows
    inside = (bounds[0] < mean) & (mean < bounds[1])
    advice = "For Beta(a, b), pass prior=(a / (a + b), a + b)."
    check_each(
        "The prior's mean", np.ravel(mean), np.ravel(inside), "lie inside the bounds", advice
    )
    check_positive("The prior's strength", np.ravel(strength))
    rows.flags.writeable = False
    return rows


def given(prior: AnyArray, origin: float, scale: float, cells: int) -> tuple[Array, Array]:
    """Return the mean and the strength of a user's prior, each with shape (cells, 1).

    ``prior`` is the array of ``read_prior``, and a cell is one arm of one group, where groups are
    separate bandits that share this prior. The mean is converted to the units of the sums, which
    are ``(reward - origin) / scale``, so that a policy can add the pseudo-observations to them.
    """
    xp = current_hardware().xp
    rows = xp.asarray(prior, np.float64).reshape(2, -1)
    mean, strength = xp.tile(rows, cells // rows.shape[1])[..., None]
    return (mean - origin) / scale, strength


def _weighted_sums(weights: Array, columns: Sequence[Array]) -> list[Array]:
    """Sum each of ``columns`` over the arms, under each of several weightings.

    ``weights`` has axes (weighting, arm, lane) and a column (arm, lane). Each column gives an array
    with axes (weighting, lane). The branches compute the same thing, and differ only in speed.

    Every sum over the arms in the prior's fit goes through this. The search for the strength has a
    weighting for each strength that it tries. ``stored(f)`` is ``f()``, written to memory so that
    XLA does not compute it again for each use.
    """
    xp = current_hardware().xp
    if xp is np:
        return list(np.einsum("ral,cal->crl", weights, np.array(columns)))
    _, num_arms, num_lanes = weights.shape
    if num_arms <= _FEW_ARMS:  # spelt out, a sum fuses and is vectorised across the lanes

        def unrolled_sum(column: Array) -> Array:
            """Sum one column over the arms, as a chain of additions."""
            return add_up(weights[:, arm] * column[arm, None] for arm in range(num_arms))

        return stored(lambda: [unrolled_sum(column) for column in columns])
    if num_lanes > 1:
        return [(weights * column[None]).sum(1) for column in columns]
    # With one lane there is nothing to vectorise a sum over, but a product is fast.
    table = stored(lambda: xp.stack([column[:, 0] for column in columns]))
    return list(matmul(table, weights[..., 0].T)[..., None])


def _pooled(sums: Sums) -> list[Array]:
    """Return the count, total and squares of all arms together, and how many arms have data.

    Each has shape (1, lanes). The prior and its safeguards take the scale of a typical reward from
    them.
    """
    xp = current_hardware().xp
    return _weighted_sums(xp.ones_like(sums.pulls)[None], [*sums, 1.0 * (sums.pulls > 0)])


def _have_varied(count: Array, total: Array, squares: Array) -> Array:
    """Tell whether rewards with these sums have a variance that is more than rounding error.

    Until they have, there is no spread to standardise them by or to learn a prior from.
    """
    return squares * count - total * total > 1e-13 * squares * count


def has_rewards_between(total: Array, squares: Array, top: float) -> Array:
    """Tell whether some reward lies strictly between 0 and ``top``.

    The sum of ``reward * (top - reward)`` is positive just then, if rounding is allowed for.

    The allowances for unseen rewards apply only then, since the size of a click is known.
    """
    return top * total - squares > 1e-9 * top * total


def are_not_clicks(sums: Sums, top: float) -> Array:
    """Tell whether any arm has a reward strictly between 0 and ``top``, with shape (1, lanes).

    If none has, the rewards are clicks, whose size is known, and need no allowance for an unseen
    one.
    """
    _, total, squares, _ = _pooled(sums)
    return has_rewards_between(total, squares, top)


def has_varied(sums: Sums) -> Array:
    """Tell for each lane whether any two of its rewards differ, whichever arms they came from.

    Until two do, a policy takes its prior's spread from the bounds or the user's mean, and not from
    the data.
    """
    count, total, squares, _ = _pooled(sums)
    return _have_varied(count, total, squares)[0]


def _pooled_mean_and_sd(sums: Sums) -> tuple[Array, Array]:
    """Return the mean and the standard deviation of all rewards, which is 0 until two differ.

    They set the scale on which an origin or an unseen reward is placed.
    """
    xp = current_hardware().xp
    count, total, squares, _ = _pooled(sums)
    mean = total / xp.maximum(count, 1e-30)
    variance = squares / xp.maximum(count, 1e-30) - mean**2
    return mean, xp.sqrt(xp.where(_have_varied(count, total, squares), variance, 0))


def origin_below(sums: Sums, lowest_mean: Numbers, low: Numbers) -> Array:
    """Choose where to measure rewards from, if their lower bound ``low`` is far off or infinite.

    The origin lies far below the worst arm's mean, and below ``lowest_mean``, which is the least
    mean of the user's prior or else infinite. It never lies below the bound.

    ``Thompson`` puts the lower end of its betas there, when rewards may be negative. Here the sums
    are of rewards as they came.
    """
    xp = current_hardware().xp
    pooled_mean, sd = _pooled_mean_and_sd(sums)
    means = xp.where(sums.pulls > 0, sums.total / xp.maximum(sums.pulls, 1e-30), pooled_mean)
    worst = xp.minimum(means.min(0, keepdims=True), lowest_mean)
    room = xp.where(sd > 0, _ROOM_BELOW * sd, xp.maximum(abs(worst), 1))
    return xp.maximum(worst - room, low)


def unseen_reward(sums: Sums, top: float) -> Array:
    """Return the largest reward that each arm should be allowed, where the bound says nothing.

    That is a large one of all arms' rewards: their size-biased mean, ``mean + variance / mean``, or
    a few standard deviations above their mean if that is more. An arm with few sales has said
    little about their size, so its reward lies many times further out.

    ``with_first_sales`` gives it to an arm with no sale. The expected loss of keeping an arm, on
    which a test may stop, gives it to each of that arm's rivals.
    """
    xp = current_hardware().xp
    mean, sd = _pooled_mean_and_sd(sums)
    reach = xp.maximum(sd**2 / xp.maximum(mean, 1e-300), _UNSEEN_DEVIATIONS * sd)
    reach = xp.where(sd > 0, reach, xp.maximum(mean, 1))
    # This effective sample size is the number of sales if all are of one size.
    num_sales = sums.total**2 / xp.maximum(sums.squares, 1e-300)
    return xp.minimum(mean + reach * (1 + _UNSEEN_SALE / (1 + num_sales) ** 2), top)


def with_first_sales(sums: Sums, top: float) -> Sums:
    """Give an arm that has earned nothing a large reward, until it shows what its own are like.

    The size of a click is known. Of many arms, each gets a part of such a reward.

    Without this, an arm whose sales are rare but large would be given up before its first.
    """
    is_unknown = are_not_clicks(sums, top) & (sums.total <= 0)
    weight = min(_FIRST_SALES / len(sums.pulls), 1)
    return sums.with_reward(unseen_reward(sums, top), is_unknown * weight)


def learnt(sums: Sums, top: float) -> Prior:
    """Fit the prior that all arms share. Each of its fields has shape (1, lanes).

    The strength is found first, and then the mean and the variance that go with it. Unless the
    rewards are clicks, a share of a large reward is added. Until two rewards differ there is
    nothing to fit, and a first guess is returned.
    """
    xp = current_hardware().xp
    count, total, squares, num_tried = _pooled(sums)
    mean = total / xp.maximum(count, 1e-30)
    varied = _have_varied(count, total, squares)
    sd = xp.sqrt(xp.where(varied, squares / xp.maximum(count, 1e-30) - mean**2, 1))

    # With the rewards standardised, the strength can be sought in float32.
    z_total = (sums.total - sums.pulls * mean) * (1 / sd)
    z_squares = (sums.squares - mean * (2 * sums.total - sums.pulls * mean)) * sd**-2
    # The fourth and fifth are the distances from the mean to the two bounds.
    standardised = sums.pulls, z_total, z_squares, mean / sd, (top - mean) / sd, num_tried
    in_float32 = stored(lambda: [array.astype(np.float32) for array in standardised])
    strength = _solve_for_strength(*in_float32).astype(np.float64)

    fitted = _prior_at_strength(sums, strength)
    large_weight = (
        has_rewards_between(total, squares, top) * _LARGE_REWARDS / xp.maximum(num_tried, 2)
    )
    fitted = _with_large_rewards(fitted, large_weight)
    guess = _prior_before_variation(Sums(count, total, squares), mean, top)
    return Prior(*(xp.where(varied, a, b) for a, b in zip(fitted, guess, strict=True)))


def _prior_at_strength(sums: Sums, strength: Array) -> Prior:
    """Return the prior whose mean and variance the arms' posteriors average to, at this strength.

    That weights each arm's sums by ``1 / (pulls + strength)``, so that an arm counts at most once
    however often it was pulled. The strength is then lowered, since the mean is itself uncertain.

    This is the second step of ``learnt``, once the strength has been found.
    """
    xp = current_hardware().xp
    weights = stored(lambda: 1 / (sums.pulls + strength))
    effective_arms, total, squares = _weighted_sums(weights[None], sums)
    mean = total / effective_arms
    # The variance between arms is that of a reward over strength + 1. The error of the mean
    # multiplies it by 1 + 1 / arms, as in a prediction interval.
    lowered_strength = xp.maximum((strength + 1) / (1 + 1 / effective_arms) - 1, 1)
    variance = xp.maximum(squares / effective_arms - mean**2, 1e-15 * mean**2)
    return Prior(mean, variance, lowered_strength)


def _prior_before_variation(pooled: Sums, pooled_mean: Array, top: float) -> Prior:
    """Return the prior to use while all rewards are the same, and so give no scale.

    Two pseudo-observations give one: the first at 0, the second at twice the mean but at least 1.
    ``learnt`` falls back on this, so that the first draws still have a spread and explore.
    """
    xp = current_hardware().xp
    upper_end = xp.clip(2 * pooled_mean, 1, top)
    mean = (pooled.total + upper_end) / (pooled.pulls + 2)
    variance = (pooled.squares + upper_end**2) / (pooled.pulls + 2) - mean**2
    # The variance between arms is that of a reward over strength + 1.
    strength = variance / _guess_variance_between(mean, top - mean, variance) - 1
    return Prior(mean, variance, strength)


def _guess_variance_between(below: Array, above: Array, variance: Numbers) -> Array:
    """Guess the variance of the arms' means, before comparing the arms.

    ``variance`` is that of one reward, and ``below`` and ``above`` are the distances from the mean
    reward to the bounds. A flat prior has a third of ``variance``. Near a bound the guess is that
    of an exponential law, whose standard deviation is the distance to that bound.

    The guess steadies the fitted strength while arms are few, and gives it outright until rewards
    differ.
    """
    xp = current_hardware().xp
    return xp.minimum(xp.minimum(below, above) ** 2, variance / 3)


def _with_large_rewards(prior: Prior, weight: Array) -> Prior:
    """Add ``weight`` pseudo-observations of a large reward to the prior.

    A few arms say little of what one may yet pay, so each gets the benefit of the doubt. A large
    reward is the size-biased mean, such as the purchase behind a typical unit of revenue.
    """
    large = prior.mean + prior.variance / prior.mean
    strength = prior.strength + weight
    mean = (prior.strength * prior.mean + weight * large) / strength
    squares = prior.strength * (prior.variance + (prior.mean - mean) ** 2)
    return Prior(mean, (squares + weight * (large - mean) ** 2) / strength, strength)


def _solve_for_strength(
    pulls: Array, total: Array, squares: Array, below: Array, above: Array, num_tried: Array
) -> Array:
    """Return the strength at which the arms' posterior second moments average to the prior's.

    The first three arguments are each arm's sums of standardised rewards. ``below`` and ``above``
    are the distances from the mean reward to the bounds, in the same units, and ``num_tried``
    counts the arms with data. The equation is evaluated on a geometric grid of strengths, and its
    first root is interpolated.

    This is the learnt prior's strength: large if the arms are alike, so that they are pooled, and
    small if they differ.
    """
    xp = current_hardware().xp
    # Even if all arms are alike, the first guess keeps the strength under this.
    most = 4 * (1 + num_tried / _PSEUDO_ARMS) / _guess_variance_between(below, above, 1.0)
    log_most = xp.log(most).clip(1, 20)
    grid_size = _COARSE_GRID if len(pulls) <= _FEW_ARMS else _FINE_GRID
    steps = np.linspace(0, 1, grid_size, dtype=np.float32)[:, None]
    strengths = xp.exp(steps * log_most)
    excess = _excess_second_moment(Sums(pulls, total, squares), strengths, below, above)
    return _first_root(strengths, excess)


def _excess_second_moment(sums: Sums, strengths: Array, below: Array, above: Array) -> Array:
    """Return how much more the arms' posteriors spread than a prior of each strength expects.

    An arm's share is the posterior mean of ``(arm's mean - prior's mean)**2``, over the prior's
    variance between arms, less 1. The shares are summed, along with those of a few pseudo-arms that
    differ as the first guess says. ``strengths`` and the result have axes (grid point, lane).

    The learnt strength is the one at which this is 0.
    """
    pulls, total, squares = sums
    weights = stored(lambda: 1 / (pulls[None] + strengths[:, None]))
    effective_arms, weighted_total, weighted_squares = _weighted_sums(weights, sums)
    mean = weighted_total / effective_arms
    variance = weighted_squares / effective_arms - mean**2
    between = variance / (strengths + 1)

    # An arm's second moment, less the prior's, is a quadratic in the mean over a common divisor.
    reciprocals = stored(lambda: weights / (pulls[None] + strengths[:, None] + 1))
    constant, linear, quadratic, weighted_pulls = _weighted_sums(
        reciprocals, [total**2 + squares, total * (pulls + 1), pulls * (pulls + 1), pulls]
    )
    excess = (
        (constant - mean * (2 * linear - mean * quadratic)) / between
        - quadratic
        - 2 * strengths * weighted_pulls
    )
    guess = _guess_variance_between(below + mean, above - mean, variance)
    excess += _PSEUDO_ARMS * (guess / between - 1)
    return excess


def _first_root(strengths: Array, excess: Array) -> Array:
    """Return the strength at which ``excess`` first turns positive, interpolated on a log scale.

    Both have axes (grid point, lane), and the grid starts at 1. With no root, it is the nearer end.

    This solves the equation for the prior's strength with no loop, in all lanes at once.
    """
    xp = current_hardware().xp
    # This is how far along each interval of the grid the chord of `excess` crosses 0.
    fraction = xp.clip(excess[:-1] / (excess[:-1] - excess[1:]), 0, 1)
    crossings = strengths[:-1] * (strengths[1:] / strengths[:-1]) ** fraction
    root = xp.where(excess[1:] > 0, crossings, strengths[-1:]).min(0, keepdims=True)
    return xp.where(excess[:1] > 0, 1, root)


def beta_shapes(sums: Sums, prior: Prior, top: float) -> Array:
    """Return the two shapes of each arm's beta posterior, with axes (shape, arm, lane).

    The beta lies on [0, top]. By the method of moments, it has the mean and the variance that the
    arm's mean has under a Bayesian bootstrap of its rewards and the prior's pseudo-observations.

    Thompson sampling draws each arm's value from it.
    """
    xp = current_hardware().xp
    count = sums.pulls + prior.strength
    mean = (sums.total + prior.strength * prior.mean) / count
    square = (sums.squares + prior.strength * (prior.variance + prior.mean**2)) / count
    variance = xp.maximum(square - mean**2, 1e-15 * square) / (count + 1)
    # The shapes are in proportion to the distances from the mean to the two bounds.
    per_distance = xp.maximum(mean * (top - mean) / variance - 1, 0) / top
    is_first = np.array([True, False])[:, None, None]
    shapes = per_distance[None] * xp.where(is_first, mean[None], top - mean[None])
    return xp.clip(shapes, 1e-9, 1e30)


def top_of_dense_rewards(sums: Sums, top: float) -> Array:
    """Return, for each lane, how large an unseen reward may be.

    Rewards that all lie far above 0 are not rare sales among zeros, so an unseen one is taken to be
    only a few standard deviations above their mean. Otherwise it may be ``top``.

    ``Thompson`` passes this to ``safeguard`` when rewards may be negative. Those are measured from
    far below and have no useful top, which would keep it exploring at the cap.
    """
    xp = current_hardware().xp
    mean, sd = (row[0] for row in _pooled_mean_and_sd(sums))
    reach = _UNSEEN_DEVIATIONS * sd
    return xp.where((sd > 0) & (mean > reach), mean + reach, top)


def safeguard(sums: Sums, top: float, unseen: Numbers = None) -> Array:
    """Return each lane's share of decisions to spread evenly, in case a large reward is unseen.

    A learnt prior knows only the rewards so far. The share is the chance that a pseudo-observation
    at the top would lift some arm above the best, held under a cap that falls as 1 / sqrt(pulls).
    ``unseen`` takes the place of the top in that chance. Clicks hide no large reward, so get 0.
    """
    xp = current_hardware().xp
    count, total, squares, num_tried = (row[0] for row in _pooled(sums))
    is_needed = has_rewards_between(total, squares, top)

    def share() -> Array:
        """Compute the capped chance, for the trailing arm that is easiest to lift."""
        # An arm with no data gets the mean -1, so that it neither leads nor trails.
        means = xp.where(sums.pulls > 0, sums.total / xp.maximum(sums.pulls, 1e-30), -1)
        best = means.max(0)
        trails = (means >= 0) & (means < best[None])
        shortfalls = xp.where(trails, sums.pulls * (best[None] - means), np.inf)
        # The leader gets its part of an even spread too, so the cap is raised to make up for that.
        cap = _SAFEGUARD * num_tried / xp.maximum(num_tried - 1, 1) / xp.sqrt(xp.maximum(count, 1))
        lift = xp.maximum((top if unseen is None else unseen) - best, 1e-300)
        # The pseudo-observation's bootstrap weight is exponential, and must pass shortfall / lift.
        chance = xp.exp(-shortfalls.min(0) / lift)
        return xp.where(is_needed, xp.minimum(cap, chance), 0)

    # A CPU skips the work if every lane has only clicks.
    return with_shortcut(is_needed.any(), share, lambda: xp.zeros_like(count))
