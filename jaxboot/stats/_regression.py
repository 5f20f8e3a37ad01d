"""Regression coefficients, computed in a basis where the columns of X are orthonormal."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import matmul
from jaxboot._core.execution.loops import while_loop
from jaxboot._core.inputs.options import UnfittableError, check_range, require
from jaxboot._core.types import AnyArray, PyTree, Shape, as_float, namespace
from jaxboot.stats._base import Statistic, Switches
from jaxboot.stats._frame import Frame, fences, power_of_two
from jaxboot.stats._moment import Moment

_MAX_TERMS = 2**26
_MAX_NEWTON_STEPS = 60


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


def _factor(gram: Array) -> tuple[tuple[Array, bool], Array]:
    """With a faint ridge, which makes any Gram matrix definite; and that ridge, as a column."""
    sizes, epsilon = jnp.diag(gram), float(jnp.finfo(gram.dtype).eps)
    ridge = lax.stop_gradient(epsilon**0.7 * (sizes + epsilon**0.8 * sizes.max()))[:, None]
    return (jnp.linalg.cholesky(gram + ridge * np.eye(len(gram), dtype=gram.dtype)), True), ridge


def _solve(gram: Array, vectors: AnyArray, basis: Array) -> tuple[Array, Array]:
    """A solution, and which coefficients ``basis @ solution`` the matrix leaves undetermined.

    Two refinements take the ridge's bias away. They cannot do so along the null space, so what is
    left of a probe vector lies in it.
    """
    (factor, ridge), epsilon = _factor(gram), float(jnp.finfo(gram.dtype).eps)
    # Two probes, since one might by chance be square to the null space.
    probes = np.random.default_rng(0).normal(size=(len(gram), 2)).astype(gram.dtype)
    targets = jnp.pad(vectors if vectors.ndim == 2 else vectors[:, None], ((0, 0), (2, 0)))
    solved = jnp.pad(probes, ((0, 0), (0, targets.shape[1] - 2)))
    for _ in range(3):
        solved = jax.scipy.linalg.cho_solve(factor, targets + ridge * solved)
    undetermined = ~(jnp.abs(matmul(basis, solved[:, :2])).max(1) < epsilon**0.45)
    return solved[:, 2:].reshape(vectors.shape), undetermined


def _coefficients(gram: Any, vectors: Array, basis: Array) -> Array:
    solution, undetermined = _solve(gram, vectors, basis)
    return jnp.where(undetermined, jnp.nan, matmul(basis, solution).T)


def _gram(z: AnyArray, weights: Array) -> Array:
    return matmul(z.T * weights[None], z)


class Regression(Statistic):
    arguments = ("X", "y")
    columnwise = False
    _switches = Switches(pads=True, pools=True)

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
            raise UnfittableError(f"X has more columns than rows: its shape is {x.shape}.")
        xp, (upper, dependent) = namespace(x), _triangle(as_float(x))
        regular = require(
            ~dependent.any(),
            lambda: f"Column {dependent.argmax()} of X is a combination of those before it.",
            UnfittableError,
        )
        return xp.linalg.inv(xp.where(regular, upper, np.nan)) * len(x) ** 0.5


class Ols(Regression, Moment):
    """Least-squares coefficients. ``X`` holds its own intercept.

    A coefficient is NaN if the rows with weight cannot estimate it, as when its dummy is all 0.

    >>> jb.stats.ols([[1, 0], [1, 1], [1, 2]], [1, 3, 5]).round(9)
    array([1., 2.])
    """

    _switches = Switches(pads=True, pools=True, solves=True)

    def _fuses(self, *data: AnyArray) -> bool:
        return len(data[0]) * self._num_terms(*data) <= _MAX_TERMS

    def _term_shapes(self, *data: AnyArray) -> tuple[Shape, ...]:
        size = data[0].shape[1]
        return (size * (size + 1) // 2,), (size,)

    def frame(self, *data: AnyArray) -> Frame:
        (x, y), xp = map(as_float, data), namespace(data)
        basis = self._basis(x)
        # A fit that followed an outlier would cost the other residuals their digits.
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

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        return _coefficients(_symmetric(means[0], len(constants)), means[1], constants)

    def _frame_of_part(self, *data: AnyArray) -> Frame:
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

    def evaluate(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        z, residuals = prepared
        weights = weights.astype(z.dtype)
        return _coefficients(_gram(z, weights), matmul(weights * residuals, z), constants)

    def influence(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        z, residuals = prepared
        leverage, undetermined = _solve(_gram(z, weights.astype(z.dtype)), z.T, constants)
        residuals -= matmul(z, matmul(leverage, weights.astype(z.dtype) * residuals))
        return jnp.where(undetermined, jnp.nan, matmul(constants, leverage).T * residuals[:, None])


class _Signed(NamedTuple):
    """Rows signed by their nearer class, so that a positive margin is a right prediction."""

    rows: AnyArray
    slack: AnyArray  # how far each outcome lies from that class


class Logistic(Regression):
    """Unpenalised logistic coefficients. An outcome may be a share, such as 0.5 for a tie.

    A coefficient is NaN if the rows with weight cannot estimate it, or separation makes it
    infinite. The others then come from the rows that are not separated.

    >>> jb.stats.logistic([[1]] * 4, [0, 1, 1, 1]).round(4)
    array([1.0986])
    """

    def check(self, *data: AnyArray) -> None:
        super().check(*data)
        check_range("y", data[1], 0, 1)

    def frame(self, *data: AnyArray) -> Frame:
        basis = self._basis(data[0])
        reach = namespace(basis).abs(basis).max(1)
        return Frame(scale=reach, inputs=basis, constants=basis / reach[:, None])

    def prepare(self, frame: Frame, *data: AnyArray) -> _Signed:
        (x, y), xp = data, namespace(data)
        sign = xp.where((y >= 0) & (y <= 1), xp.where(y < 0.5, -1, 1), np.nan).astype(x.dtype)
        return _Signed(_product(x, frame.inputs) * sign[:, None], xp.where(y < 0.5, y, 1 - y))

    def evaluate(self, constants: PyTree, prepared: _Signed, weights: Array) -> Array:
        fit, undetermined = self._fit(prepared, weights.astype(prepared.rows.dtype), constants)
        return jnp.where(undetermined, jnp.nan, matmul(constants, fit))

    def influence(self, constants: PyTree, prepared: _Signed, weights: Array) -> Array:
        weights = weights.astype(prepared.rows.dtype)
        fit, undetermined = self._fit(prepared, weights, constants)
        residuals, curvature = self._local(prepared, weights, matmul(prepared.rows, fit))
        slopes = matmul(constants, _solve(curvature, prepared.rows.T, constants)[0]).T
        return jnp.where(undetermined, jnp.nan, slopes * residuals[:, None])

    def _local(self, signed: _Signed, weights: Array, margins: Array) -> tuple[Array, Array]:
        """Return each row's residual, and the curvature of the log likelihood."""
        misses = jax.nn.sigmoid(-margins)
        return misses - signed.slack, _gram(signed.rows, weights * misses * jax.nn.sigmoid(margins))

    def _fit(self, signed: _Signed, weights: Array, basis: Array) -> tuple[Array, Array]:
        """Newton's method, until each row's margin is settled or its prediction is certain.

        Also returns which coefficients the uncertain rows leave undetermined.
        """
        z = signed.rows
        epsilon = float(jnp.finfo(z.dtype).eps)
        fixed, fixed_weights, basis = lax.stop_gradient((signed, weights, basis))
        tolerance = epsilon**0.4
        # An outcome between the classes is never predicted with certainty.
        certain = jnp.where(fixed.slack > 0, jnp.inf, -0.6 * np.log(epsilon).item())

        def newton(signed: _Signed, weights: Array, margins: Array) -> Array:
            residuals, curvature = self._local(signed, weights, margins)
            gradient = matmul(weights * residuals, signed.rows)
            # The ridge shortens a step a little, and does not move the point where steps end.
            return jax.scipy.linalg.cho_solve(_factor(curvature)[0], gradient)

        def improve(state: tuple[Any, Array, Array, Any]) -> tuple[Any, Array, Array, Any]:
            count, fit, before, _ = state
            fit += newton(fixed, fixed_weights, before)
            margins = matmul(fixed.rows, fit)
            moved = jnp.abs(margins - before) > tolerance * (1 + jnp.abs(margins))
            return count + 1, fit, margins, (moved & (margins < certain) & (weights > 0)).any()

        start = 0, jnp.zeros(z.shape[1], z.dtype), jnp.zeros(len(z), z.dtype), True
        _, fit, _, moving = while_loop(lambda s: s[3] & (s[0] < _MAX_NEWTON_STEPS), improve, start)
        # One more step, outside the loop, carries the derivative.
        fit += newton(signed, weights, matmul(z, fit))
        uncertain = matmul(fixed.rows, lax.stop_gradient(fit)) < certain
        gram = _gram(fixed.rows, fixed_weights * uncertain)
        return fit, moving | _solve(gram, gram[:, :0], basis)[1]
