"""Newton's method on a weighted sum of losses, which fits an M-estimator to each resample.

``start_from`` fits all the rows once. ``minimiser`` goes on from there under a resample's weights:
first by cheap chord steps, which reuse the Hessian of all the rows, and then by damped Newton
steps.

A row's *score* is the gradient of its loss. Convergence is judged by the score statistic, which is
the squared distance to the minimum in standard errors, and so does not depend on the loss's scale.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboot._core.execution.hardware import matmul
from jaxboot._core.execution.loops import fori_loop, while_loop

_MAX_CHORD_STEPS = 12  # after these, Newton steps take over
_MAX_NEWTON_STEPS = 80  # after these, the fit has failed
# A fit has converged when its score statistic is under the machine epsilon to this power.
_TOLERANCE_POWER = 0.4
# It has also converged when the step is within this many roundings of the largest parameter.
_NEGLIGIBLE_STEP = 100
# A step is accepted if it raises the objective by no more than this many roundings of the sum.
_ROUNDING_ALLOWANCE = 8
# The damping shrinks by this factor after an accepted step, and grows by it after a refused one.
_DAMPING_FACTOR = 10
_LEAST_DAMPING = 1e-3  # after a refused step, since the damping starts at 0


class Objective(NamedTuple):
    """A weighted sum of losses. ``losses`` maps a vector of parameters to one loss a row."""

    losses: Callable[[Array], Array]
    weights: Array

    def value(self, parameters: Array) -> Array:
        """Return the sum, leaving out rows of weight 0 even if their loss is not finite."""
        return jnp.where(self.weights > 0, self.weights * self.losses(parameters), 0).sum()

    def gradient(self, parameters: Array) -> Array:
        """Return the gradient of the weighted sum, which is 0 at the fit that is sought."""
        return jax.grad(self.value)(parameters)

    def hessian(self, parameters: Array) -> Array:
        """Return the weighted sum's second derivatives, whose inverse gives a Newton step."""
        return jax.jacfwd(self.gradient)(parameters)

    def scores(self, parameters: Array) -> Array:
        """Return the gradient of each row's unweighted loss, as (rows, parameters).

        The test of convergence and the estimator's influence values are both made from these.
        """
        return jax.jacfwd(self.losses)(parameters)

    def absolute_value(self, parameters: Array) -> Array:
        """Return the weighted sum of the absolute losses, which is the scale of the objective.

        The damping and the allowance for rounding are measured against it.
        """
        return self._replace(losses=lambda x: abs(self.losses(x))).value(parameters)

    def score_covariance(self, parameters: Array) -> Array:
        """Return the weighted sum of the scores' outer products: the gradient's covariance.

        The score statistic measures the gradient against it.
        """
        scores = jnp.where(self.weights[:, None] > 0, self.scores(parameters), 0)
        return matmul(scores.T * self.weights[None], scores)


class Start(NamedTuple):
    """The fit to all rows, with the inverse Hessian and the inverse score covariance there.

    If that fit failed, the parameters are the user's guess and the matrices are NaN.
    """

    parameters: Array
    of_hessian: Array  # the inverse of the Hessian, which gives a chord step
    of_scores: Array  # the inverse of the score covariance, which gives the score statistic


def inverse(matrix: Array) -> Array:
    """Invert a symmetric matrix, or give NaN unless it is positive definite by more than rounding.

    The matrix is scaled to a unit diagonal and swept on each pivot in turn, which leaves minus its
    inverse (Goodnight, 1979). This is written out because a call to LAPACK would keep the whole
    compiled program on one core. Steps, the test of convergence and influence values all use it.
    """
    scale = lax.rsqrt(jnp.diag(matrix))
    index = jnp.arange(len(matrix))
    least_pivot = 1000 * jnp.finfo(matrix.dtype).eps ** 1.2  # any less is taken for rounding

    def sweep(k: Array, a: Array) -> Array:
        pivot = jnp.where(a[k, k] > least_pivot, a[k, k], jnp.nan)
        is_pivot = index == k
        # With -1 at the pivot, one outer product also fills in the pivot's row and column.
        row = jnp.where(is_pivot, -1, a[k])
        others = jnp.where(is_pivot[:, None] | is_pivot[None], 0, a)
        return others - row[:, None] * row[None] / pivot

    scales = scale[:, None] * scale[None]
    return -fori_loop(0, len(matrix), sweep, matrix * scales) * scales


def _score_statistic(gradient: Array, inverse_covariance: Array) -> Array:
    """Return Rao's score statistic: the squared distance to the minimum, in standard errors."""
    return matmul(gradient, matmul(inverse_covariance, gradient))


class _Search(NamedTuple):
    """The state of the damped Newton iteration, after ``steps`` steps."""

    steps: Array
    parameters: Array
    damping: Array
    converged: Array


def _newton(objective: Objective, start: Array) -> Array:
    """Minimise the objective from ``start`` by Newton's method, or give NaN if that fails.

    Levenberg and Marquardt's damping makes a step safe where the loss is flat or not convex: a
    diagonal is added to the Hessian, and grows until the step lowers the objective. The last step
    is undamped.
    """
    epsilon = float(jnp.finfo(start.dtype).eps)

    def goes_on(search: _Search) -> Array:
        return ~search.converged & (search.steps < _MAX_NEWTON_STEPS)

    def improve(search: _Search) -> _Search:
        x = search.parameters
        value, gradient = jax.value_and_grad(objective.value)(x)
        hessian = objective.hessian(x)
        covariance = objective.score_covariance(x)
        # Squared scores over the mean loss have the units of the Hessian, however that is scaled.
        diagonal = jnp.diag(covariance) * objective.weights.sum() / objective.absolute_value(x)
        damped_hessian = hessian + jnp.diag(search.damping * diagonal)
        matrices = jnp.stack([hessian, damped_hessian, covariance])
        inverse_hessian, inverse_damped, inverse_covariance = jax.vmap(inverse)(matrices)
        step = matmul(inverse_hessian, gradient)
        damped_step = matmul(inverse_damped, gradient)

        is_near = _score_statistic(gradient, inverse_covariance) < epsilon**_TOLERANCE_POWER
        # The second test serves a perfect fit, whose scores are only rounding.
        is_near |= abs(step).max() <= _NEGLIGIBLE_STEP * epsilon * abs(x).max()
        converged = is_near & jnp.isfinite(step).all()

        new_value = objective.value(x - damped_step)
        accepted = new_value <= value + _ROUNDING_ALLOWANCE * epsilon * objective.absolute_value(x)
        new_x = jnp.where(converged, x - step, jnp.where(accepted, x - damped_step, x))
        damping = jnp.where(
            accepted,
            search.damping / _DAMPING_FACTOR,
            jnp.maximum(_DAMPING_FACTOR * search.damping, _LEAST_DAMPING),
        )
        return _Search(search.steps + 1, new_x, damping, converged)

    first = _Search(jnp.int32(0), start, jnp.zeros((), start.dtype), jnp.bool_(False))
    last = while_loop(goes_on, improve, first)
    return jnp.where(last.converged, last.parameters, jnp.nan)


def start_from(losses: Callable[[Array], Array], initial: Array) -> Start:
    """Fit all the rows with weight 1, from the guess ``initial``, for resamples to start from."""
    weights = jnp.ones(jax.eval_shape(losses, initial).shape, initial.dtype)
    objective = Objective(losses, weights)
    fit = _newton(objective, initial)
    hessian = objective.hessian(fit)
    covariance = objective.score_covariance(fit)
    parameters = jnp.where(jnp.isnan(fit), initial, fit)
    return lax.stop_gradient(Start(parameters, inverse(hessian), inverse(covariance)))


class _ChordSearch(NamedTuple):
    """The state of the chord iteration."""

    steps: Array  # set to the limit to stop early
    best: Array  # the last point that was a gain
    distance: Array  # the score statistic of the last point that was tried
    candidate: Array  # the point to try next


def _chord(objective: Objective, start: Start) -> Array:
    """Approach the minimum by the chord method, and return the best point that it reaches.

    Its steps use the Hessian of the fit to all rows, so each costs only a gradient. They stop once
    they have converged, or fail to halve the score statistic.
    """
    epsilon = float(jnp.finfo(start.parameters.dtype).eps)

    def step(search: _ChordSearch) -> _ChordSearch:
        gradient = objective.gradient(search.candidate)
        distance = _score_statistic(gradient, start.of_scores)
        is_gain = distance < search.distance / 2
        goes_on = is_gain & (distance > epsilon**_TOLERANCE_POWER)
        return _ChordSearch(
            steps=jnp.where(goes_on, search.steps + 1, _MAX_CHORD_STEPS),
            best=jnp.where(is_gain, search.candidate, search.best),
            distance=distance,
            candidate=search.candidate - matmul(start.of_hessian, gradient),
        )

    x = start.parameters
    first = _ChordSearch(jnp.int32(0), x, jnp.array(jnp.inf, x.dtype), x)
    return while_loop(lambda search: search.steps < _MAX_CHORD_STEPS, step, first).best


def minimiser(objective: Objective, start: Start) -> Array:
    """Return the parameters that minimise the objective, or NaN if none are found.

    Derivatives do not pass through the iterations. They come from the implicit function theorem,
    applied to the equation that the gradient is 0.
    """

    def solve(_: Callable[[Array], Array], __: Array) -> Array:
        return _newton(objective, _chord(objective, start))

    def tangent(linear: Callable[[Array], Array], change: Array) -> Array:
        # ``linear`` is the gradient linearised at the minimum, so its Jacobian is the Hessian.
        return matmul(inverse(jax.jacfwd(linear)(change)), change)

    fixed = lax.stop_gradient(start.parameters)
    return lax.custom_root(objective.gradient, fixed, solve, tangent)
