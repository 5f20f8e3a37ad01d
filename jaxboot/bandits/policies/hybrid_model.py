"""The posterior of the hybrid model of Li, Chu, Langford and Schapire (2010), from its sums.

A reward is a linear function of its features, the same for all arms, plus the arm's own offset and
normal noise. The offsets are normal too. They are integrated out of the coefficients' posterior,
and their variance is learnt from the marginal likelihood, which adaptive choice does not bias.

A row is (1, features, reward), of length ``width``. Each arm keeps the sum of its rows, and all
share the sum of the rows' products. A *strength* is the noise's variance over a prior's, and so
counts rows.

The ``Hybrid`` policy calls ``fit`` on those sums, and then ranks each decision's *candidates*, the
arms on offer, by ``Posterior.values``, which is Thompson sampling.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import matmul

# The offsets' strength is averaged over these multiples of a first guess, given as logarithms.
_LOG_MULTIPLES = np.log(3) * np.arange(-6, 5)
_PRIOR_SD_OF_LOG_MULTIPLE = 1.5
_LEAST_STRENGTH = 3  # the least first guess, which is that of a flat prior on a click rate
# Clicks can outnumber views that were weighted by their places, and leave a negative residual. This
# many times the whole sum of squares is added to it for a while, so that Cholesky's method works.
_ROOM_FOR_THE_RESIDUAL = 1000


class Posterior(NamedTuple):
    """The normal posterior of the shared coefficients, and of each arm's offset given them.

    The regressors are a 1 and then the standardised features. Rewards are measured from their mean.
    """

    centre: Array  # the features' means
    scale: Array  # and their standard deviations
    level: Array  # the mean reward
    coefficients: Array  # their posterior mean
    root: Array  # root @ root.T is their posterior covariance
    # Given the coefficients, the offsets have the means `offsets - explained @ coefficients`.
    explained: Array  # (arms, coefficients): each arm's mean regressors, shrunk towards 0
    offsets: Array  # each arm's mean reward, shrunk likewise
    deviations: Array  # the offsets' standard deviations, given the coefficients

    def values(self, arms: Array, features: Array, normals: Array, own_normals: Array) -> Array:
        """Return draws of the candidates' mean rewards, with axes (candidate, decision, draw).

        They leave out ``level``, which is the same for all and so changes no ranking.

        Args:
            arms: Each candidate's arm, with axes (candidate, decision).
            features: Their raw features, along one more axis.
            normals: Standard normals with axes (decision or 1, coefficient, draw).
            own_normals: Standard normals for the offsets, which broadcast to the result.
        """
        ones = jnp.ones((*arms.shape, 1), jnp.float32)
        rows = jnp.concatenate([ones, (features - self.centre) / self.scale], -1)
        # The part of an offset's mean that depends on the coefficients is folded into the row.
        rows -= jnp.take(self.explained, arms, 0, mode="clip")
        coefficients = self.coefficients[:, None] + matmul(self.root, normals)
        if len(normals) == 1:  # all decisions share the draws of the coefficients
            fitted = matmul(rows, coefficients[0])
        else:
            fitted = jnp.einsum("pdc,dcn->pdn", rows, coefficients, precision="highest")
        offsets = jnp.take(self.offsets, arms, mode="clip")[..., None]
        deviations = jnp.take(self.deviations, arms, mode="clip")[..., None]
        return fitted + offsets + deviations * own_normals


class _Regression(NamedTuple):
    """The ridge regression of standardised rewards on features, for any strength of the offsets."""

    products: Array  # (width, width): the sum of the outer products of the standardised rows
    sums: Array  # (arms, width): each arm's sum of those rows
    pulls: Array  # each arm's number of rows
    num_rows: Array  # of all arms together
    penalties: Array  # each coefficient's prior strength, and a last entry that is not used
    room: Array  # what is added to the residual while it is factorised

    def solve(self, strength: Array) -> tuple[Array, Array, Array]:
        """Return the precision's Cholesky factor L, ``L.T @ coefficients``, and the residual.

        The reward is the last column of a row, so one factorisation gives all three. The residual
        is the penalised sum of squares plus 1, which keeps it positive after a perfect fit.

        The marginal likelihood needs them at each strength that is tried, and the posterior at the
        one that is chosen.
        """
        # Integrating the offsets out takes away the part of the products that they explain.
        within = self.products - matmul(self.sums.T, self.sums / (self.pulls + strength)[:, None])
        lower = jnp.linalg.cholesky(within + jnp.diag(self.penalties.at[-1].set(self.room)))
        return lower[:-1, :-1], lower[-1, :-1], 1 + jnp.maximum(lower[-1, -1] ** 2 - self.room, 0)

    def log_likelihood(self, strength: Array) -> Array:
        """Return the log marginal likelihood up to a constant, at the best noise variance.

        It weights each strength of the offsets that ``_strength_of_offsets`` tries.
        """
        lower, _, residual = self.solve(strength)
        log_determinant = 2 * jnp.log(jnp.diagonal(lower)).sum()
        # Each arm's offset, when integrated out, adds this term.
        log_determinant += jnp.log1p(self.pulls / strength).sum()
        return -(self.num_rows * jnp.log(residual) + log_determinant) / 2


def _strength_of_offsets(regression: _Regression, guess: Array) -> Array:
    """Return the posterior geometric mean of the strength, under a lognormal prior at ``guess``.

    The strength sets how far an arm's offset is shrunk towards 0, and so how long a new arm is
    explored. The mean is taken over a fixed grid of multiples of the guess.
    """
    log_likelihoods = lax.map(regression.log_likelihood, guess * np.exp(_LOG_MULTIPLES))
    minus_log_prior = (_LOG_MULTIPLES / _PRIOR_SD_OF_LOG_MULTIPLE) ** 2 / 2
    # A strength at which the factorisation failed gets no weight.
    log_posterior = jnp.nan_to_num(log_likelihoods, nan=-1e300) - minus_log_prior
    weights = jnp.exp(log_posterior - log_posterior.max())
    return guess * jnp.exp((weights * _LOG_MULTIPLES).sum() / weights.sum())


def fit(totals: Array, shared: Array) -> Posterior:
    """Return the posterior, in float32, from sums in float64.

    Args:
        totals: Each arm's sum of its rows, with axes (arm, entry of a row).
        shared: The flattened sum of all rows' outer products, and then the sum of ``|reward|``.
    """
    width = totals.shape[1]
    raw_products = shared[:-1].reshape(width, width)
    absolute_total = shared[-1]
    # The rows of arms that were retired or reset still teach the model, as one more arm. A row
    # starts with 1, so the products start with the sum of all rows.
    totals = jnp.concatenate([totals, (raw_products[0] - totals.sum(0))[None]])

    # Standardise every column but the leading 1, by a linear map that can be applied to sums.
    count = jnp.maximum(raw_products[0, 0], 1e-30)
    means = raw_products[0] / count
    squares = jnp.diagonal(raw_products) / count
    varies = squares - means**2 > 1e-12 * squares
    # A constant column has no standard deviation, so its size serves, or 1 if that is more.
    scales = jnp.where(varies, jnp.sqrt(abs(squares - means**2)), jnp.maximum(abs(means), 1))
    is_first = np.arange(width) == 0
    centres = jnp.where(is_first, 0, means)
    standardising = (jnp.eye(width) - jnp.outer(is_first, centres)) / scales
    sums = matmul(totals, standardising)
    products = matmul(standardising.T, matmul(raw_products, standardising))
    pulls = jnp.maximum(totals[:, 0], 0)

    # Guess that arms differ by as much as their mean. The strength is then E[r**2] / E[|r|]**2,
    # which for clicks is the number of views that one click takes.
    guess = jnp.where(
        absolute_total > 0, squares[-1] * (count / jnp.maximum(absolute_total, 1e-300)) ** 2, 0
    )
    guess = jnp.maximum(guess, _LEAST_STRENGTH)
    # A priori, all features together explain as much as the offsets. The intercept is nearly free.
    # The term in `count` keeps the precision definite through the rounding of large sums.
    num_features = width - 2
    penalties = jnp.full(width, guess * num_features).at[0].set(1) + 1e-11 * count
    room = _ROOM_FOR_THE_RESIDUAL * (count + 1)
    regression = _Regression(products, sums, pulls, count, penalties, room)
    strength = _strength_of_offsets(regression, guess)

    lower, whitened_fit, residual = regression.solve(strength)
    reward_scale = scales[-1]
    inverse = lax.linalg.triangular_solve(lower, jnp.eye(width - 1), left_side=True, lower=True)
    # Until two rewards differ, there is no noise to learn from.
    noise_sd = reward_scale * jnp.where(varies[-1], jnp.sqrt(residual / count), 1)
    counts_with_prior = pulls[:-1] + strength
    shrunk_means = sums[:-1] / counts_with_prior[:, None]
    posterior = Posterior(
        centre=centres[1:-1],
        scale=scales[1:-1],
        level=means[-1],
        coefficients=reward_scale * matmul(inverse.T, whitened_fit),
        root=noise_sd * inverse.T,
        explained=shrunk_means[:, :-1],
        offsets=reward_scale * shrunk_means[:, -1],
        deviations=noise_sd * lax.rsqrt(counts_with_prior),
    )
    return Posterior._make(array.astype(jnp.float32) for array in posterior)
