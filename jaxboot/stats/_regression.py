"""Regression coefficients, computed in a basis where the columns of X are orthonormal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._backend import is_traced, matmul
from jaxboot._inputs import AnyArray, as_float, namespace
from jaxboot.stats._base import Frame, Moment, Statistic, check_binary, fences, power_of_two

_MOST_TERMS = 2**26
_MOST_NEWTON_STEPS = 40


def _product(a: AnyArray, b: AnyArray) -> AnyArray:
    return a @ b if namespace(a, b) is np else matmul(a, b)


def _triangle(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The R of a QR decomposition, and which columns depend on those before them."""
    xp = namespace(x)
    upper = xp.linalg.qr(x, mode="r")
    independence = xp.abs(xp.diag(upper)) / xp.maximum(xp.linalg.norm(upper, axis=0), 1e-30)
    return upper, independence < 100 * xp.finfo(x.dtype).eps


def _symmetric(triangles: AnyArray, size: int) -> AnyArray:
    place = np.zeros((size, size), np.int32)
    place[np.triu_indices(size)] = np.arange(triangles.shape[-1])
    return triangles[..., np.maximum(place, place.T)]


def _solve(gram: Array, vectors: Array) -> Array:
    """NaN where the matrix is singular to within rounding."""
    lower = jnp.linalg.cholesky(gram)
    sizes, epsilon = jnp.diag(gram), jnp.finfo(gram.dtype).eps
    regular = (jnp.diag(lower) ** 2 > epsilon**0.7 * sizes) & (sizes > epsilon**1.5 * sizes.max())
    return jnp.where(regular.all(), jax.scipy.linalg.cho_solve((lower, True), vectors), jnp.nan)


def _gram(z: Array, weights: Array) -> Array:
    return matmul(z.T * weights[None], z)


@dataclass(frozen=True)
class Regression(Statistic):
    arguments = ("X", "y")
    columnwise = False

    def check(self, *data: AnyArray) -> None:
        super().check(*data)
        x, y = data
        if x.ndim != 2 or y.ndim != 1:
            raise ValueError(
                f"{self.name} needs X of shape (rows, columns) and y of shape (rows,), not "
                f"{x.shape} and {y.shape}."
            )

    def _basis(self, x: AnyArray) -> AnyArray:
        """The matrix that makes the columns of ``x`` uncorrelated, each with mean square 1."""
        if len(x) < x.shape[1]:
            raise ValueError(f"X has more columns than rows: its shape is {x.shape}.")
        xp, (upper, dependent) = namespace(x), _triangle(as_float(x))
        if not is_traced(x) and dependent.any():
            raise ValueError(
                f"Column {dependent.argmax()} of X is a combination of those before it."
            )
        return xp.linalg.inv(xp.where(dependent.any(), np.nan, upper)) * len(x) ** 0.5


@dataclass(frozen=True)
class Ols(Regression, Moment):
    """Least-squares coefficients; NaN where ``X`` is singular. ``X`` holds its own intercept.

    >>> jb.stats.ols([[1, 0], [1, 1], [1, 2]], [1, 3, 5]).round(9)
    array([1., 2.])
    """

    def fuses(self, *data: AnyArray) -> bool:
        return data[0].size * (data[0].shape[1] + 3) // 2 <= _MOST_TERMS

    def frame(self, *data: AnyArray) -> Frame:
        (x, y), xp = map(as_float, data), namespace(data)
        basis = self._basis(x)
        # A fit that followed a wild value would cost the other residuals their digits.
        fit = _product(basis, _product(xp.clip(y, *fences(y)), _product(x, basis)) / len(x))
        noise = power_of_two(xp.abs(y - _product(x, fit)).max())
        reach = xp.abs(basis).max(1)
        return Frame(fit, noise * reach, (basis, fit, noise), basis / reach[:, None])

    def prepare(self, frame: Frame, *data: AnyArray) -> tuple[AnyArray, AnyArray]:
        (x, y), (basis, fit, noise) = data, frame.inputs
        return _product(x, basis), (y - _product(x, fit)) / noise

    def terms(self, frame: Frame, *data: AnyArray) -> tuple[AnyArray, ...]:
        z, residuals = self.prepare(frame, *data)
        rows, columns = np.triu_indices(z.shape[1])
        return z[:, rows] * z[:, columns], z * residuals[:, None]

    def finish(self, constants: Any, means: tuple[Array, ...], total: Array) -> Array:
        return matmul(constants, _solve(_symmetric(means[0], len(constants)), means[1]))

    def frame_of_part(self, *data: AnyArray) -> Frame:
        """Where these rows leave a coefficient open, a faint row for each column fixes a basis."""
        (x, y), xp = map(as_float, data), namespace(data)
        size = x.shape[1]
        singular = _triangle(xp.pad(x, ((0, size), (0, 0))))[1].any()
        reach = xp.abs(x).max(0)
        faint = xp.diag(xp.where(reach > 0, reach, 1) * singular * 1e-3 * len(x) ** 0.5)
        return self.frame(xp.concatenate([x, faint]), xp.pad(y, (0, size)))

    def rebase(
        self, sums: Sequence[AnyArray], total: AnyArray, old: Frame, new: Frame
    ) -> tuple[AnyArray, ...]:
        (basis, fit, noise), (new_basis, new_fit, new_noise) = old.inputs, new.inputs
        xp, size = namespace(sums, basis), len(basis)
        change, shift = (xp.linalg.solve(basis, part) for part in (new_basis, fit - new_fit))
        gram = _symmetric(sums[0], size)
        cross = _product(noise * sums[1] + _product(gram, shift), change) / new_noise
        rows, columns = np.triu_indices(size)
        return _product(change.T[None], _product(gram, change))[:, rows, columns], cross

    def evaluate(self, constants: Any, prepared: Any, weights: Array) -> Array:
        z, residuals = prepared
        weights = weights.astype(z.dtype)
        return matmul(constants, _solve(_gram(z, weights), matmul(weights * residuals, z)))

    def influence(self, constants: Any, prepared: Any, weights: Array) -> Array:
        z, residuals = prepared
        leverage = _solve(_gram(z, weights.astype(z.dtype)), z.T)
        residuals -= matmul(z, matmul(leverage, weights.astype(z.dtype) * residuals))
        return matmul(constants, leverage).T * residuals[:, None]


@dataclass(frozen=True)
class Logistic(Regression):
    """Unpenalised logistic coefficients; NaN where ``X`` is singular or separates the classes.

    >>> jb.stats.logistic([[1]] * 4, [0, 1, 1, 1]).round(4)
    array([1.0986])
    """

    def check(self, *data: AnyArray) -> None:
        super().check(*data)
        check_binary("y", data[1])

    def frame(self, *data: AnyArray) -> Frame:
        basis = self._basis(data[0])
        reach = namespace(basis).abs(basis).max(1)
        return Frame(scale=reach, inputs=basis, constants=basis / reach[:, None])

    def prepare(self, frame: Frame, *data: AnyArray) -> AnyArray:
        """Rows signed by their class, so that a positive margin is a right prediction."""
        x, y = data
        sign = namespace(y).where((y == 0) | (y == 1), 2 * y - 1, np.nan)
        return _product(x, frame.inputs) * sign[:, None]

    def evaluate(self, constants: Any, prepared: Any, weights: Array) -> Array:
        return matmul(constants, self._fit(prepared, weights.astype(prepared.dtype)))

    def influence(self, constants: Any, prepared: Any, weights: Array) -> Array:
        weights = weights.astype(prepared.dtype)
        misses, curvature = self._local(prepared, weights, self._fit(prepared, weights))
        return matmul(constants, _solve(curvature, prepared.T)).T * misses[:, None]

    def _local(self, z: Array, weights: Array, fit: Array) -> tuple[Array, Array]:
        margins = matmul(z, fit)
        misses = jax.nn.sigmoid(-margins)
        return misses, _gram(z, weights * misses * jax.nn.sigmoid(margins))

    def _fit(self, z: Array, weights: Array) -> Array:
        """Newton's method. Under separation its steps never shrink."""
        tolerance = jnp.finfo(z.dtype).eps ** 0.4

        def newton(z: Array, weights: Array, fit: Array) -> Array:
            misses, curvature = self._local(z, weights, fit)
            # Separation along one axis of the basis shows as curvature that vanishes there.
            sizes = jnp.diag(curvature)
            flat = sizes.min() < jnp.finfo(z.dtype).eps ** 0.7 * sizes.max()
            return jnp.where(flat, jnp.nan, _solve(curvature, matmul(weights * misses, z)))

        def is_large(step: Array, fit: Array) -> Array:
            return jnp.abs(step).max() > tolerance * (1 + jnp.abs(fit).max())

        def improve(state: tuple[Any, Array, Any]) -> tuple[Any, Array, Any]:
            count, fit, _ = state
            step = newton(*lax.stop_gradient((z, weights)), fit)
            return count + 1, fit + step, is_large(step, fit)

        start = 0, jnp.zeros(z.shape[1], z.dtype), True
        _, fit, moving = lax.while_loop(
            lambda s: s[2] & (s[0] < _MOST_NEWTON_STEPS), improve, start
        )
        # One more step, outside the loop, carries the derivative.
        return jnp.where(moving, jnp.nan, fit + newton(z, weights, fit))
