"""Newton's method on a weighted sum of losses, for one resample after another."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboot._core.execution.hardware import matmul
from jaxboot._core.execution.loops import fori_loop, while_loop

_MAX_CHORD_STEPS = 12
_MAX_NEWTON_STEPS = 80


class Objective(NamedTuple):
    losses: Callable[[Array], Array]
    weights: Array

    def value(self, parameters: Array) -> Array:
        return jnp.where(self.weights > 0, self.weights * self.losses(parameters), 0).sum()

    def gradient(self, parameters: Array) -> Array:
        return jax.grad(self.value)(parameters)

    def hessian(self, parameters: Array) -> Array:
        return jax.jacfwd(self.gradient)(parameters)

    def scores(self, parameters: Array) -> Array:
        """Each row's gradient."""
        return jax.jacfwd(self.losses)(parameters)

    def score_covariance(self, parameters: Array) -> Array:
        scores = jnp.where(self.weights[:, None] > 0, self.scores(parameters), 0)
        return matmul(scores.T * self.weights[None], scores)


class Start(NamedTuple):
    """The fit to all rows, and the inverses of two matrices there; or the user's guess, and NaN."""

    parameters: Array
    of_hessian: Array
    of_scores: Array


def inverse(matrix: Array) -> Array:
    """NaN unless the matrix is positive definite, by more than rounding.

    This is Gauss-Jordan elimination, since a call to LAPACK would keep the kernel on one core.
    """
    scale, index = lax.rsqrt(jnp.diag(matrix)), jnp.arange(len(matrix))
    least = 1000 * jnp.finfo(matrix.dtype).eps ** 1.2

    def sweep(k: Array, a: Array) -> Array:
        pivot, own = jnp.where(a[k, k] > least, a[k, k], jnp.nan), index == k
        row = jnp.where(own, -1, a[k])
        return jnp.where(own[:, None] | own[None], 0, a) - row[:, None] * row[None] / pivot

    scales = scale[:, None] * scale[None]
    return -fori_loop(0, len(matrix), sweep, matrix * scales) * scales


def _squared_errors(gradient: Array, of_scores: Array) -> Array:
    """How far the minimum is, in standard errors and squared, whatever the scale of the loss."""
    return matmul(gradient, matmul(of_scores, gradient))


class _Search(NamedTuple):
    steps: Array
    parameters: Array
    damping: Array
    converged: Array


def _newton(objective: Objective, start: Array) -> Array:
    """Levenberg and Marquardt's damping makes a step safe where the loss is flat or not convex."""
    epsilon = float(jnp.finfo(start.dtype).eps)

    def improve(search: _Search) -> _Search:
        x, damping = search.parameters, search.damping
        value, gradient = jax.value_and_grad(objective.value)(x)
        hessian, covariance = objective.hessian(x), objective.score_covariance(x)
        # In the units of the Hessian, however the loss is scaled.
        metric = jnp.diag(covariance) * objective.weights.sum() / (_total_size(objective, x))
        matrices = jnp.stack([hessian, hessian + jnp.diag(damping * metric), covariance])
        of_hessian, of_damped, of_scores = jax.vmap(inverse)(matrices)
        step, damped = matmul(of_hessian, gradient), matmul(of_damped, gradient)
        # The second test serves a perfect fit, whose scores are only rounding.
        near = _squared_errors(gradient, of_scores) < epsilon**0.4
        near |= abs(step).max() <= 100 * epsilon * abs(x).max()
        converged = near & jnp.isfinite(step).all()
        better = objective.value(x - damped) <= value + 8 * epsilon * _total_size(objective, x)
        x = jnp.where(converged, x - step, jnp.where(better, x - damped, x))
        damping = jnp.where(better, damping / 10, jnp.maximum(10 * damping, 1e-3))
        return _Search(search.steps + 1, x, damping, converged)

    first = _Search(jnp.int32(0), start, jnp.zeros((), start.dtype), jnp.bool_(False))
    last = while_loop(lambda s: ~s.converged & (s.steps < _MAX_NEWTON_STEPS), improve, first)
    return jnp.where(last.converged, last.parameters, jnp.nan)


def _total_size(objective: Objective, parameters: Array) -> Array:
    return objective._replace(losses=lambda x: abs(objective.losses(x))).value(parameters)


def start_from(losses: Callable[[Array], Array], initial: Array) -> Start:
    objective = Objective(losses, jnp.ones(jax.eval_shape(losses, initial).shape, initial.dtype))
    fit = _newton(objective, initial)
    matrices = objective.hessian(fit), objective.score_covariance(fit)
    return lax.stop_gradient(
        Start(jnp.where(jnp.isnan(fit), initial, fit), *map(inverse, matrices))
    )


def _chord(objective: Objective, start: Start) -> Array:
    """Steps with the Hessian of all rows, which cost only a gradient, for as long as they gain."""
    epsilon = float(jnp.finfo(start.parameters.dtype).eps)

    def step(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        count, best, least, x = carry
        gradient = objective.gradient(x)
        distance = _squared_errors(gradient, start.of_scores)
        gains = distance < least / 2
        count = jnp.where(gains & (distance > epsilon**0.4), count + 1, _MAX_CHORD_STEPS)
        return count, jnp.where(gains, x, best), distance, x - matmul(start.of_hessian, gradient)

    x = start.parameters
    first = jnp.int32(0), x, jnp.array(jnp.inf, x.dtype), x
    return while_loop(lambda carry: carry[0] < _MAX_CHORD_STEPS, step, first)[1]


def minimiser(objective: Objective, start: Start) -> Array:
    """NaN if there is none, or it is not found. Its derivative is the implicit function's."""

    def solve(_: Callable[[Array], Array], __: Array) -> Array:
        return _newton(objective, _chord(objective, start))

    def tangent(linear: Callable[[Array], Array], change: Array) -> Array:
        return matmul(inverse(jax.jacfwd(linear)(change)), change)

    fixed = lax.stop_gradient(start.parameters)
    return lax.custom_root(objective.gradient, fixed, solve, tangent)
