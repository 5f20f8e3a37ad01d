"""Least-squares and logistic coefficients, computed where the columns of X are orthonormal.

A resample is one weight a row. So that float32 can fit it, the data is first put on a good scale,
which a ``Frame`` records. A *basis*, from the QR decomposition of X, gives ``z = X @ basis``, whose
columns are orthogonal with mean square 1. Each resample is solved for the coefficients of ``z``.
Those of X that it leaves undetermined are NaN.

The statistic is ``frame.origin + frame.scale * value``, where ``evaluate`` or ``finish`` gives
``value``. Their ``constants`` are the basis with each row divided by its largest entry, which maps
a solution for ``z`` to that value. ``influence`` gives the value's derivative with respect to each
row's weight, as (rows, coefficients).

Least squares is also a ``Moment``: a function of the weighted means of some *terms* of each row.
The bootstrap sums those as it draws the weights, or batch by batch in a *stream*, whose rows are
not kept, and ``finish`` solves from their means.
"""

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
from jaxboot.stats._frame import Frame, outlier_fences, power_of_two
from jaxboot.stats._moment import Moment

_MAX_TERMS = 2**26  # entries in the largest table of cross products that is held in memory
_MAX_NEWTON_STEPS = 60  # after these, a logistic fit has failed
_NUM_PROBES = 2  # one alone might by chance be orthogonal to the null space
_NUM_REFINEMENTS = 2  # further solves, which take away the bias of the ridge
# The size of a made-up row, relative to the largest that its column's norm can be.
_FAINT_ROW = 1e-3


def _product(a: AnyArray, b: AnyArray) -> AnyArray:
    """Return ``a @ b`` in NumPy or in JAX, since frames and terms are made in either.

    ``matmul`` keeps the full precision, where a GPU would round the factors.
    """
    return a @ b if namespace(a, b) is np else matmul(a, b)


def _qr_triangle(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the R of a QR decomposition, and whether each column depends on those before it.

    The basis is the inverse of R, and exists only if no column does.
    """
    xp = namespace(x)
    upper = xp.linalg.qr(x, mode="r")
    # This is the sine of the angle between a column and the span of the earlier ones.
    independence = xp.abs(xp.diag(upper)) / xp.maximum(xp.linalg.norm(upper, axis=0), 1e-30)
    return upper, independence < 100 * xp.finfo(x.dtype).eps


def symmetric_matrices(triangles: AnyArray, size: int) -> AnyArray:
    """Unpack upper triangles, flat on the last axis, into symmetric (..., size, size) matrices.

    The terms hold only the upper triangle of the Gram matrix, which halves what is summed.
    """
    place = np.zeros((size, size), np.int32)
    place[np.triu_indices(size)] = np.arange(triangles.shape[-1])
    return triangles[..., np.maximum(place, place.T)]


def _ridge_cholesky(gram: Array) -> tuple[tuple[Array, bool], Array]:
    """Factor a Gram matrix plus a faint ridge, which makes even a singular one definite.

    A resample that drops every row of a dummy column has a singular Gram matrix. The ridge is well
    above the rounding of the diagonal, and far below the diagonal itself.

    Returns the Cholesky factor as ``cho_solve`` takes it, and the ridge's diagonal as a column.
    """
    diagonal = jnp.diag(gram)
    epsilon = float(jnp.finfo(gram.dtype).eps)
    # The second term gives a ridge to a column that is all zeros.
    ridge = lax.stop_gradient(epsilon**0.7 * (diagonal + epsilon**0.8 * diagonal.max()))[:, None]
    lower = jnp.linalg.cholesky(gram + ridge * np.eye(len(gram), dtype=gram.dtype))
    return (lower, True), ridge


def _solve(gram: Array, vectors: AnyArray, basis: Array) -> tuple[Array, Array]:
    """Solve ``gram @ solution = vectors``, where the Gram matrix may be singular.

    Returns the solution, in the shape of ``vectors``, and whether each coefficient of ``basis @
    solution`` is left undetermined.

    The method is iterated Tikhonov regularisation: ``x <- (gram + ridge)^-1 (vectors + ridge x)``.
    That forgets its start except along the null space. So random *probes* are iterated too, with a
    right side of 0, and a coefficient is undetermined if what is left of them moves it.
    """
    factor, ridge = _ridge_cholesky(gram)
    epsilon = float(jnp.finfo(gram.dtype).eps)
    probes = np.random.default_rng(0).normal(size=(len(gram), _NUM_PROBES)).astype(gram.dtype)
    columns = vectors if vectors.ndim == 2 else vectors[:, None]
    # The probes take the first columns, and the solutions, which start at 0, take the rest.
    right_sides = jnp.pad(columns, ((0, 0), (_NUM_PROBES, 0)))
    iterates = jnp.pad(probes, ((0, 0), (0, columns.shape[1])))
    for _ in range(1 + _NUM_REFINEMENTS):
        iterates = jax.scipy.linalg.cho_solve(factor, right_sides + ridge * iterates)
    left_of_probes = jnp.abs(matmul(basis, iterates[:, :_NUM_PROBES])).max(1)
    undetermined = ~(left_of_probes < epsilon**0.45)  # which NaN is too
    return iterates[:, _NUM_PROBES:].reshape(vectors.shape), undetermined


def _coefficients(gram: Any, vectors: Array, basis: Array) -> Array:
    """Solve the normal equations and return ``basis @ solution``, with NaN where undetermined."""
    solution, undetermined = _solve(gram, vectors, basis)
    return jnp.where(undetermined, jnp.nan, matmul(basis, solution).T)


def _gram(z: AnyArray, weights: Array) -> Array:
    """Return ``z.T @ diag(weights) @ z``, the matrix of the weighted normal equations."""
    return matmul(z.T * weights[None], z)


class Regression(Statistic):
    """A statistic of a design matrix ``X`` and outcomes ``y``, with one coefficient a column."""

    arguments = ("X", "y")
    columnwise = False
    # The bootstrap may pad the data with rows of weight 0, and merge equal rows.
    _switches = Switches(allows_padding=True, pools_ties=True)

    def check(self, *data: AnyArray) -> None:
        """Refuse the data before any resampling, unless ``X`` is a matrix and ``y`` a vector."""
        super().check(*data)
        x, y = data
        if x.ndim != 2 or y.ndim != 1:
            raise ValueError(
                f"{self.name} needs X of shape (rows, columns) and y of shape (rows,), not "
                f"{x.shape} and {y.shape}."
            )

    def _basis(self, x: AnyArray) -> AnyArray:
        """Return the matrix that makes the columns of ``x @ basis`` orthogonal, with mean square 1.

        Collinear columns raise an error, or under a trace give NaN.
        """
        if len(x) < x.shape[1]:
            raise UnfittableError(f"X has more columns than rows: its shape is {x.shape}.")
        xp = namespace(x)
        upper, dependent = _qr_triangle(as_float(x))
        # ``require`` raises if its condition is concrete and false, and otherwise returns it.
        has_full_rank = require(
            ~dependent.any(),
            lambda: f"Column {dependent.argmax()} of X is a combination of those before it.",
            UnfittableError,
        )
        return xp.linalg.inv(xp.where(has_full_rank, upper, np.nan)) * len(x) ** 0.5


class Ols(Regression, Moment):
    """Least-squares coefficients. ``X`` holds its own intercept.

    A coefficient is NaN if the rows with weight cannot estimate it, as when its dummy is all 0.

    >>> jb.stats.ols([[1, 0], [1, 1], [1, 2]], [1, 3, 5]).round(9)
    array([1., 2.])
    """

    # LAPACK would keep a compiled program on one thread, so ``finish`` may be run outside it.
    _switches = Switches(allows_padding=True, pools_ties=True, calls_lapack=True)

    def _runs_as_sums(self, *data: AnyArray) -> bool:
        """Tell whether all rows' ``terms`` fit in memory. If not, resamples use ``evaluate``."""
        return len(data[0]) * self._num_terms(*data) <= _MAX_TERMS

    def _term_shapes(self, *data: AnyArray) -> tuple[Shape, ...]:
        """Return the shape of one row of each of the two ``terms``, without computing them.

        The bootstrap budgets its memory by these, and splits its flat sums into the two terms.
        """
        size = data[0].shape[1]
        return (size * (size + 1) // 2,), (size,)

    def frame(self, *data: AnyArray) -> Frame:
        """Make a pilot fit, so that a resample need only find its small departure from that.

        The frame's ``inputs`` are the basis, the pilot's coefficients and the scale of its
        residuals, which is a power of two so that dividing by it rounds nothing.
        """
        x, y = map(as_float, data)
        xp = namespace(data)
        basis = self._basis(x)
        # A pilot that followed an outlier would cost the other residuals their digits, so y is
        # clipped. The columns of z are orthonormal, so least squares is only a projection.
        # Its ``outlier_fences`` lie so far out that only an extreme outlier passes them.
        pilot_of_z = _product(xp.clip(y, *outlier_fences(y)), _product(x, basis)) / len(x)
        pilot = _product(basis, pilot_of_z)
        residual_scale = power_of_two(xp.abs(y - _product(x, pilot)).max())
        row_sizes = xp.abs(basis).max(1)
        return Frame(
            origin=pilot,
            scale=residual_scale * row_sizes,
            inputs=(basis, pilot, residual_scale),
            constants=basis / row_sizes[:, None],
        )

    def prepare(self, frame: Frame, *data: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the orthonormal columns ``z``, and the scaled residuals of the pilot fit."""
        x, y = data
        basis, pilot, residual_scale = frame.inputs
        return _product(x, basis), (y - _product(x, pilot)) / residual_scale

    def terms(self, frame: Frame, *data: AnyArray) -> tuple[AnyArray, ...]:
        """Return each row's part of the normal equations: the upper triangle of z z', and z r."""
        z, residuals = self.prepare(frame, *data)
        rows, columns = np.triu_indices(z.shape[1])
        return z[:, rows] * z[:, columns], z * residuals[:, None]

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        """Solve the normal equations, given the weighted means of the two ``terms``."""
        triangle, cross_products = means
        return _coefficients(
            symmetric_matrices(triangle, len(constants)), cross_products, constants
        )

    def _frame_of_part(self, *data: AnyArray) -> Frame:
        """Return a frame from some of the rows, such as a stream's first batch.

        Their columns may be collinear though the whole data's are not. Then a faint made-up row for
        each column gives them full rank, so that there is a basis. Otherwise those rows are zeros.
        """
        x, y = map(as_float, data)
        xp = namespace(data)
        num_columns = x.shape[1]
        # Rows of zeros keep the triangle square when there are fewer rows than columns.
        _, dependent = _qr_triangle(xp.pad(x, ((0, num_columns), (0, 0))))
        is_singular = dependent.any()
        largest = xp.abs(x).max(0)
        column_sizes = xp.where(largest > 0, largest, 1)
        faint_rows = xp.diag(column_sizes * is_singular * _FAINT_ROW * len(x) ** 0.5)
        return self.frame(xp.concatenate([x, faint_rows]), xp.pad(y, (0, num_columns)))

    def rebase(
        self, sums: Sequence[AnyArray], total: AnyArray, old: Frame, new: Frame
    ) -> tuple[AnyArray, ...]:
        """Convert sums of the ``terms``, one resample a row, from the frame ``old`` to ``new``.

        The new columns are ``z @ change``, and before scaling the new residuals are the old plus
        ``z @ shift``. Both sums are bilinear in those, so no row is needed again. A stream needs
        this to add up batches that were summed in different frames.
        """
        basis, pilot, residual_scale = old.inputs
        new_basis, new_pilot, new_residual_scale = new.inputs
        xp = namespace(sums, basis)
        change = xp.linalg.solve(basis, new_basis)
        shift = xp.linalg.solve(basis, pilot - new_pilot)
        gram = symmetric_matrices(sums[0], len(basis))
        shifted_cross = residual_scale * sums[1] + _product(gram, shift)
        new_cross = _product(shifted_cross, change) / new_residual_scale
        new_gram = _product(change.T[None], _product(gram, change))
        rows, columns = np.triu_indices(len(basis))
        return new_gram[:, rows, columns], new_cross

    def evaluate(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        """Form and solve the weighted normal equations, with no table of terms."""
        z, residuals = prepared
        weights = weights.astype(z.dtype)
        return _coefficients(_gram(z, weights), matmul(weights * residuals, z), constants)

    def influence(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        """Return ``(Z'WZ)^-1 z`` times the residual for each row, mapped to the coefficients."""
        z, residuals = prepared
        # Column i is how far the solution moves for a unit of weighted outcome in row i.
        sensitivity, undetermined = _solve(_gram(z, weights.astype(z.dtype)), z.T, constants)
        solution = matmul(sensitivity, weights.astype(z.dtype) * residuals)
        residuals -= matmul(z, solution)  # from the pilot's residuals to those of the weighted fit
        slopes = matmul(constants, sensitivity).T
        return jnp.where(undetermined, jnp.nan, slopes * residuals[:, None])


class _Signed(NamedTuple):
    """Logistic data, with each row of ``z`` negated if its outcome is nearer to 0 than to 1.

    A row's *margin*, ``rows @ fit``, is then the log odds of its nearer class, so a positive margin
    is a right prediction.
    """

    rows: AnyArray
    slack: AnyArray  # how far each outcome lies from that class: 0 unless it is a share


class _Search(NamedTuple):
    """The state of Newton's method for a logistic fit."""

    steps: Any
    fit: Array  # the coefficients of z
    margins: Array
    is_moving: Any  # whether the last step changed a margin that matters


def _residuals_and_information(
    signed: _Signed, weights: Array, margins: Array
) -> tuple[Array, Array]:
    """Return each signed row's outcome less its fitted probability, and the Fisher information.

    A Newton step and the influence values are both made from these.
    """
    chance_of_other = jax.nn.sigmoid(-margins)
    residuals = chance_of_other - signed.slack
    return residuals, _gram(signed.rows, weights * chance_of_other * jax.nn.sigmoid(margins))


def _newton_step(signed: _Signed, weights: Array, margins: Array) -> Array:
    """Return the step up the weighted log likelihood, from the fit that has these margins."""
    residuals, information = _residuals_and_information(signed, weights, margins)
    gradient = matmul(weights * residuals, signed.rows)
    # The ridge shortens a step a little, and does not move the point where steps end.
    factor, _ = _ridge_cholesky(information)
    return jax.scipy.linalg.cho_solve(factor, gradient)


def _fit_logistic(signed: _Signed, weights: Array, basis: Array) -> tuple[Array, Array]:
    """Maximise the weighted likelihood by Newton's method, allowing for separation.

    The margins of separated rows grow without end. So a row whose margin is large enough counts as
    predicted with certainty, and the steps stop when the margins of all other rows have settled.

    Returns the coefficients of ``z``, and whether each coefficient of ``basis @ fit`` is left
    undetermined by the uncertain rows. All are undetermined if the steps did not settle.
    """
    z = signed.rows
    epsilon = float(jnp.finfo(z.dtype).eps)
    # The loop cannot be differentiated in reverse, so it works on fixed copies.
    fixed, fixed_weights, basis = lax.stop_gradient((signed, weights, basis))
    tolerance = epsilon**0.4
    # A row is certain once its other class has a chance under epsilon**0.6. An outcome between the
    # classes is never predicted with certainty.
    certain_margin = jnp.where(fixed.slack > 0, jnp.inf, -0.6 * np.log(epsilon).item())

    def goes_on(search: _Search) -> Array:
        return search.is_moving & (search.steps < _MAX_NEWTON_STEPS)

    def improve(search: _Search) -> _Search:
        fit = search.fit + _newton_step(fixed, fixed_weights, search.margins)
        margins = matmul(fixed.rows, fit)
        moved = jnp.abs(margins - search.margins) > tolerance * (1 + jnp.abs(margins))
        steps = search.steps + 1
        is_moving = (moved & (margins < certain_margin) & (weights > 0)).any()
        return _Search(steps, fit, margins, is_moving)

    first = _Search(0, jnp.zeros(z.shape[1], z.dtype), jnp.zeros(len(z), z.dtype), True)
    last = while_loop(goes_on, improve, first)
    # One more step, outside the loop, carries the derivative.
    fit = last.fit + _newton_step(signed, weights, matmul(z, last.fit))
    is_uncertain = matmul(fixed.rows, lax.stop_gradient(fit)) < certain_margin
    gram = _gram(fixed.rows, fixed_weights * is_uncertain)
    _, undetermined = _solve(gram, gram[:, :0], basis)  # there is no right side to solve for
    return fit, last.is_moving | undetermined


class Logistic(Regression):
    """Unpenalised logistic coefficients. An outcome may be a share, such as 0.5 for a tie.

    A coefficient is NaN if the rows with weight cannot estimate it, or separation makes it
    infinite. The others then come from the rows that are not separated.

    >>> jb.stats.logistic([[1]] * 4, [0, 1, 1, 1]).round(4)
    array([1.0986])
    """

    def check(self, *data: AnyArray) -> None:
        """Refuse bad shapes, and outcomes outside [0, 1], which have no likelihood."""
        super().check(*data)
        check_range("y", data[1], 0, 1)

    def frame(self, *data: AnyArray) -> Frame:
        """Find the orthonormal basis, which is the frame's ``inputs``. There is no pilot fit."""
        basis = self._basis(data[0])
        row_sizes = namespace(basis).abs(basis).max(1)
        return Frame(scale=row_sizes, inputs=basis, constants=basis / row_sizes[:, None])

    def prepare(self, frame: Frame, *data: AnyArray) -> _Signed:
        """Sign each orthonormal row by its nearer class. An outcome outside [0, 1] gives NaN."""
        x, y = data
        xp = namespace(data)
        sign = xp.where((y >= 0) & (y <= 1), xp.where(y < 0.5, -1, 1), np.nan).astype(x.dtype)
        rows = _product(x, frame.inputs) * sign[:, None]
        return _Signed(rows, slack=xp.where(y < 0.5, y, 1 - y))

    def evaluate(self, constants: PyTree, prepared: _Signed, weights: Array) -> Array:
        """Fit one resample, and return its coefficients in the frame, or NaN if undetermined."""
        fit, undetermined = _fit_logistic(prepared, weights.astype(prepared.rows.dtype), constants)
        return jnp.where(undetermined, jnp.nan, matmul(constants, fit))

    def influence(self, constants: PyTree, prepared: _Signed, weights: Array) -> Array:
        """Return each row's score times the inverse information, mapped to the coefficients."""
        weights = weights.astype(prepared.rows.dtype)
        fit, undetermined = _fit_logistic(prepared, weights, constants)
        margins = matmul(prepared.rows, fit)
        residuals, information = _residuals_and_information(prepared, weights, margins)
        sensitivity, _ = _solve(information, prepared.rows.T, constants)
        slopes = matmul(constants, sensitivity).T
        return jnp.where(undetermined, jnp.nan, slopes * residuals[:, None])
