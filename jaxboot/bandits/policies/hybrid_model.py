"""The posterior of the hybrid model of Li, Chu, Langford and Schapire (2010), from its sums.

A reward is a linear function of its features, the same for all arms, plus the arm's own offset and
normal noise. The offsets are normal too. They are integrated out of the coefficients' posterior,
and their variance is learnt from the marginal likelihood, which adaptive choice does not bias.

A row is (1, features, reward). Each arm keeps the sum of its rows, and all share the sum of the
rows' products. A *strength* is the noise's variance over a prior's, and so counts rows.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import matmul

# The offsets' strength is sought among these multiples of a first guess, as logarithms.
_LOG_MULTIPLES = np.log(3) * np.arange(-6, 5)
_DOUBT_OF_THE_GUESS = 1.5  # the standard deviation of that logarithm
_LEAST_STRENGTH = 3  # of the first guess, which is that of a flat prior
_ROOM_FOR_THE_RESIDUAL = 1000  # times the whole sum of squares, while it is factorised


class Posterior(NamedTuple):
    """Features are standardised and follow a 1, and rewards are measured from their mean."""

    centre: Array  # of the features
    scale: Array
    level: Array  # the mean reward
    coefficients: Array
    root: Array  # of their covariance
    explained: (
        Array  # (arms, coefficients): the part of a row that the arm's own data stands in for
    )
    offsets: Array  # each arm's, if the coefficients were 0
    deviations: Array  # of the offsets

    def values(self, arms: Array, features: Array, normals: Array, own_normals: Array) -> Array:
        """Return draws with axes (place, decision, draw), for arms with axes (place, decision).

        ``normals`` has axes (decision or 1, coefficient, draw), and ``own_normals`` the result's.
        """
        ones = jnp.ones((*arms.shape, 1), jnp.float32)
        rows = jnp.concatenate([ones, (features - self.centre) / self.scale], -1)
        rows -= jnp.take(self.explained, arms, 0, mode="clip")
        coefficients = self.coefficients[:, None] + matmul(self.root, normals)
        if len(normals) == 1:
            fitted = matmul(rows, coefficients[0])
        else:
            fitted = (rows[..., None] * coefficients[None]).sum(2)
        offsets, deviations = (
            jnp.take(x, arms, mode="clip")[..., None] for x in (self.offsets, self.deviations)
        )
        return fitted + offsets + deviations * own_normals


def fit(totals: Array, shared: Array) -> Posterior:
    """Return it from float64 sums. The last shared one is of the rewards' sizes."""
    width = totals.shape[1]
    products, sizes = shared[:-1].reshape(width, width), shared[-1]
    # The rows of arms that were retired or reset still teach the model, as one more arm.
    totals = jnp.concatenate([totals, (products[0] - totals.sum(0))[None]])
    count = jnp.maximum(products[0, 0], 1e-30)
    means, squares = products[0] / count, jnp.diagonal(products) / count
    varies = squares - means**2 > 1e-12 * squares
    scales = jnp.where(varies, jnp.sqrt(abs(squares - means**2)), jnp.maximum(abs(means), 1))
    is_first = np.arange(width) == 0
    centres = jnp.where(is_first, 0, means)
    standardising = (jnp.eye(width) - jnp.outer(is_first, centres)) / scales
    sums = matmul(totals, standardising)
    products = matmul(standardising.T, matmul(products, standardising))
    pulls = jnp.maximum(totals[:, 0], 0)

    # For clicks the guess is the views that one takes: arms differ by as much as their mean.
    guess = jnp.where(sizes > 0, squares[-1] * (count / jnp.maximum(sizes, 1e-300)) ** 2, 0)
    guess = jnp.maximum(guess, _LEAST_STRENGTH)
    # The features together explain as much, a priori.
    penalties = jnp.full(width, guess * (width - 2)).at[0].set(1) + 1e-11 * count
    # Clicks can outnumber views that were weighted by their places, and leave a negative residual.
    room = _ROOM_FOR_THE_RESIDUAL * (count + 1)

    def fit_at(strength: Array) -> tuple[Array, Array, Array]:
        """Give Cholesky's factor of the precision, the fit in its units, and the residual."""
        left = products - matmul(sums.T, sums / (pulls + strength)[:, None])
        lower = jnp.linalg.cholesky(left + jnp.diag(penalties.at[-1].set(room)))
        return lower[:-1, :-1], lower[-1, :-1], 1 + jnp.maximum(lower[-1, -1] ** 2 - room, 0)

    def log_likelihood(strength: Array) -> Array:
        lower, _, residual = fit_at(strength)
        log_determinant = 2 * jnp.log(jnp.diagonal(lower)).sum() + jnp.log1p(pulls / strength).sum()
        return -(count * jnp.log(residual) + log_determinant) / 2

    scores = lax.map(log_likelihood, guess * np.exp(_LOG_MULTIPLES))
    scores = jnp.nan_to_num(scores, nan=-1e300) - (_LOG_MULTIPLES / _DOUBT_OF_THE_GUESS) ** 2 / 2
    weights = jnp.exp(scores - scores.max())
    strength = guess * jnp.exp((weights * _LOG_MULTIPLES).sum() / weights.sum())

    (lower, fitted, residual), unit = fit_at(strength), scales[-1]
    inverse = lax.linalg.triangular_solve(lower, jnp.eye(width - 1), left_side=True, lower=True)
    # Until two rewards differ, there is no noise to learn from.
    noise = unit * jnp.where(varies[-1], jnp.sqrt(residual / count), 1)
    rows = pulls[:-1] + strength
    shares = sums[:-1] / rows[:, None]
    posterior = Posterior(
        centre=centres[1:-1],
        scale=scales[1:-1],
        level=means[-1],
        coefficients=unit * matmul(inverse.T, fitted),
        root=noise * inverse.T,
        explained=shares[:, :-1],
        offsets=unit * shares[:, -1],
        deviations=noise * lax.rsqrt(rows),
    )
    return Posterior._make(array.astype(jnp.float32) for array in posterior)
