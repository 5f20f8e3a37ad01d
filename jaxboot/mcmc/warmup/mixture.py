"""What warm-up fits to the target: a Student-t for each mode, or for each stretch of a curved one.

The mixture shapes the random walk's steps, and is the proposal of the independence sampler.
Positions are columns, with axes (coordinate, chain), and ``size`` is the number of coordinates. To
*whiten* a position is to take a component's centre from it and multiply by the inverse of the
Cholesky factor of its covariance.

All but ``select`` works in NumPy too, where an eager call does it with nothing to compile. Hardware
that ``waits_at_branches`` is a GPU, where it is cheaper to compute every component than to loop.

A *move* is a way to propose positions. A *jump* is the independence sampler's, and a *walk* is any
other. A chain's *label* is the index of its component.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.capacity import padded
from jaxboot._core.execution.hardware import current_hardware, matmul
from jaxboot._core.execution.loops import fori_loop
from jaxboot._core.execution.tiles import add_up, write_slice
from jaxboot._core.types import AnyArray, Count, OptionalArray, SameArray, namespace
from jaxboot.mcmc.target.space import wrap_angles

T = TypeVar("T")

# The degrees of freedom of each component. A Gaussian's tails would be lighter than many targets',
# and chains would stick there.
STUDENT_DF = 8
MAX_COMPONENTS = 9  # eight modes, and one broad component for any number of small ones
_JITTER = 1e-5  # of a covariance's diagonal, without which float32 may fail to factor it
_FEW_DIMENSIONS = 16  # up to so many terms, a GPU adds a sum's terms one by one
_MOST_MATRIX_ENTRIES = 2**24  # in the factors of all components, which bounds their memory


class Fit(NamedTuple):
    """What warm-up has learnt of the target, or if it has several modes, of the chain's own."""

    centre: AnyArray
    """The mean, as a column."""
    factor: AnyArray
    """The lower triangular Cholesky factor of the covariance."""
    whitener: AnyArray
    """The factor's inverse."""
    scale: OptionalArray
    """Each chain's step size, tuned so that the moves that adapt reach ``target_acceptance``."""

    def whiten(self, positions: Array) -> Array:
        """Map each column to coordinates in which the fit has mean 0 and unit covariance."""
        return matrix_times_columns(self.whitener, positions - self.centre)


class Components(NamedTuple):
    """The centres and shapes of a mixture's components, along a leading axis.

    Each component measures an angle the short way round from its own centre.
    """

    centre: AnyArray  # (component, size, 1)
    factor: AnyArray  # (component, size, size): the lower Cholesky factor of the fitted covariance
    whitener: AnyArray  # the factor's inverse
    is_angle: OptionalArray = None  # shaped as the centre, if any number is periodic

    def fit(self, scale: OptionalArray) -> Fit:
        """Return a single component, with no leading axis, as the ``Fit`` that a move is given."""
        return Fit(self.centre, self.factor, self.whitener, scale)

    @property
    def log_volume(self) -> AnyArray:
        """The log determinant of each component's factor.

        It normalises the density, and lets warm-up keep a step's volume when the fit changes.
        """
        xp = namespace(self.factor)
        return xp.log(xp.diagonal(self.factor, axis1=1, axis2=2)).sum(1)

    def whiten(self, positions: AnyArray) -> AnyArray:
        """Whiten the columns by each component, giving axes (component, coordinate, column)."""
        return matrix_times_columns(
            self.whitener, wrap_angles(positions[None] - self.centre, self.is_angle)
        )

    def log_density(self, positions: AnyArray) -> AnyArray:
        """Return the normalised Student-t log density, with axes (component, column)."""
        size = len(positions)
        constant = math.lgamma((size + STUDENT_DF) / 2) - math.lgamma(STUDENT_DF / 2)
        constant -= size / 2 * math.log(math.pi * (STUDENT_DF - 1))
        kernel = log_student(size, squared_length(self.whiten(positions)))
        return kernel + (constant - self.log_volume)[:, None]


class Mixture(NamedTuple):
    """A weighted mixture of Student-t components.

    Shapes are fixed under ``jit``, so there is ``room`` for a fixed number of components, and only
    the first ``count`` are in use.
    """

    components: Components
    weight: AnyArray  # 0 for a component that is not in use
    count: Count

    @classmethod
    def of_one(
        cls, centre: AnyArray, factor: AnyArray, chains: int, is_angle: OptionalArray
    ) -> "Mixture":
        """Return a mixture of one component, with room for as many as chains and memory allow.

        Warm-up starts from this. ``centre`` is a column, and ``factor`` is a Cholesky factor.
        """
        xp = namespace(centre, factor)
        size = len(factor)
        room = max(min(MAX_COMPONENTS, chains, _MOST_MATRIX_ENTRIES // size**2), 1)
        one = Components(centre, factor, lower_inverse(factor[None])[0], is_angle)
        components = jax.tree.map(lambda x: xp.repeat(x[None], room, 0), one)
        return cls(components, (np.arange(room) == 0).astype(factor.dtype), np.int32(1))

    @property
    def room(self) -> int:
        """The number of components that the arrays can hold."""
        return len(self.weight)

    def trimmed(self) -> "Mixture":
        """Drop the spare room if there is known to be one component, which a trace cannot tell.

        Sampling then compiles a simpler program, with no choice among components.
        """
        return self if namespace(self.count) is jnp or self.count > 1 else self.first()

    def first(self) -> "Mixture":
        """Return the first component alone, with no room for others.

        Chains that climb alone, or that sample a single mode, need no more.
        """
        return Mixture(jax.tree.map(lambda x: x[:1], self.components), self.weight[:1], self.count)

    def map(self, function: Callable[..., T], *others: AnyArray) -> T:
        """Return ``function(components, *others)``, skipping unused components if that is faster.

        All inputs and outputs have a leading axis of components. Rows that were skipped hold zeros.
        Densities and fits go through this, so that a CPU pays only for the modes that were found.
        """
        inputs = self.components, *others
        if namespace(self.weight, self.components.factor, *others) is np:
            used = function(*jax.tree.map(lambda x: x[: self.count], inputs))
            return jax.tree.map(partial(padded, length=self.room), used)
        if self.room == 1 or current_hardware().waits_at_branches:
            return function(*inputs)

        def one(index: Array) -> T:
            return function(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index, 1), inputs))

        def write(index: Array, whole: T) -> T:
            return jax.tree.map(partial(write_slice, start=index, axis=0), whole, one(index))

        # ``count`` is traced, so a loop fills in the rows of the components in use.
        shapes = jax.eval_shape(one, self.count)
        zeros = jax.tree.map(lambda x: jnp.zeros((self.room, *x.shape[1:]), x.dtype), shapes)
        return fori_loop(0, self.count, write, zeros)

    def select(self, labels: AnyArray, function: Callable[[Components], T]) -> T:
        """Give each chain the result of ``function`` for the component that its label names.

        ``function`` takes one component, and returns arrays whose last axis runs over all chains.
        This is how each chain gets a proposal shaped by its own mode, with no matrix for each
        chain.
        """

        def one(index: Count) -> T:
            return function(jax.tree.map(lambda x: jnp.asarray(x)[index], self.components))

        if self.room == 1:
            return one(0)
        if current_hardware().waits_at_branches:
            return jax.tree.map(
                partial(pick_by_label, labels=labels), jax.vmap(function)(self.components)
            )

        def keep(index: Array, chosen: T) -> T:
            return jax.tree.map(partial(jnp.where, labels == index), one(index), chosen)

        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(one, self.count))
        return fori_loop(0, self.count, keep, zeros)

    def log_terms(self, positions: AnyArray) -> AnyArray:
        """Return log weight plus log density, with axes (component, column); -inf if not in use.

        ``log_sum`` of these is the mixture's log density, and the largest marks a column's
        component.
        """
        xp = namespace(self.weight, positions)
        used = self.weight[:, None] > 0
        log_densities = self.map(lambda components: components.log_density(positions))
        # A position can be too far for its square to be finite.
        terms = xp.fmax(log_densities, -1e30) + xp.log(xp.where(used, self.weight[:, None], 1))
        return xp.where(used, terms, -np.inf)

    def log_shares(self, positions: AnyArray) -> AnyArray:
        """Return the log responsibilities: the chance that each column came from each component.

        They have axes (component, column). A walk draws its component by them, and a refit weighs
        the positions by them.
        """
        terms = self.log_terms(positions)
        return terms - log_sum(terms)[None]

    def refitted(self, positions: AnyArray, shares: AnyArray, rates: AnyArray) -> "Mixture":
        """Move each component ``rates`` of the way to a fit to its ``shares`` of the positions.

        ``shares`` has axes (component, column), and there is a rate for each component. Warm-up
        calls this after every few steps, so that the fit is a running average.
        """
        return self.with_components(self.map(partial(refit, positions), shares, rates))

    def with_components(self, new: Components) -> "Mixture":
        """Take the new components, except for any that is unused or not finite.

        A fit that has failed then leaves the old one in place, and cannot spread NaN to the
        proposals.
        """
        xp = namespace(self.weight, new.factor)
        finite = (xp.isfinite(new.factor) & xp.isfinite(new.whitener)).all((1, 2))
        keep = partial(xp.where, (finite & (self.weight > 0))[:, None, None])
        return self._replace(components=jax.tree.map(keep, new, self.components))


def refit(positions: AnyArray, old: Components, shares: AnyArray, rates: AnyArray) -> Components:
    """Blend each component's mean and covariance with those of the weighted positions.

    ``shares`` holds the weights, with axes (component, column). ``rates`` says how much of each old
    component is replaced. The work is done in the coordinates that the old fit whitens, where the
    matrix to factor is near the identity. So float32 copes with any scales and correlations.
    """
    xp = namespace(positions, old.factor)
    rate = rates[:, None, None]
    shift, white, weights = whitened_and_centred(old, positions, shares)
    # The shift counts as spread, since few chains show the covariance only over time.
    covariance = dense_product(white * weights, white.mT) + (1 - rate) * shift * shift.mT
    identity = xp.eye(len(positions), dtype=positions.dtype)[None]
    blend = (1 - rate) * identity + rate * covariance
    blend = xp.where(xp.isfinite(blend).all((1, 2), keepdims=True), blend, identity)
    factor = dense_product(old.factor, xp.linalg.cholesky(blend + _JITTER * identity * blend))
    centre = old.centre + rate * dense_product(old.factor, shift)
    return Components(centre, factor, lower_inverse(factor), old.is_angle)


def whitened_and_centred(
    components: Components, positions: AnyArray, shares: AnyArray
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Whiten the positions by each component, and centre them on their mean weighted by ``shares``.

    ``refit`` measures the chains' spread from these, and so does warm-up when it shrinks a
    component around a newly found mode.

    Returns:
        That mean, with axes (component, size, 1); the centred positions, with axes (component,
        size, column); and weights that sum to 1, with axes (component, 1, column).
    """
    xp = namespace(positions, components.factor)
    weights = (shares / xp.maximum(shares.sum(1, keepdims=True), 1e-30))[:, None]
    # A position of no weight may be infinitely far off, and would turn the sums into NaN.
    white = xp.where(weights > 0, components.whiten(positions), 0)
    shift = (white * weights).sum(2, keepdims=True)
    return shift, white - shift, weights


def log_student(size: int, distance_squared: AnyArray) -> AnyArray:
    """Return a Student-t's log density, up to a constant, at a squared whitened distance.

    Dividing by df - 1 makes its covariance (df - 1) / (df - 2) times the fitted one, which is 7/6.
    A jump's Hastings correction is a difference of two of these, in which the constant cancels.
    """
    xp = namespace(distance_squared)
    return -(size + STUDENT_DF) / 2 * xp.log(1 + distance_squared / (STUDENT_DF - 1))


def log_sum(terms: AnyArray) -> AnyArray:
    """Return ``log(exp(terms).sum(0))``, without overflow.

    It adds the components' terms, with axes (component, column), into the mixture's log density.
    """
    xp = namespace(terms)
    if not _adds_term_by_term(terms):
        top = terms.max(0)
        return top + xp.log(xp.exp(terms - top[None]).sum(0))
    top = jax.tree.reduce(jnp.maximum, list(terms))
    return top + jnp.log(add_up(jnp.exp(row - top) for row in terms))


def pick_by_label(table: AnyArray, labels: AnyArray) -> Array:
    """Return ``table[labels[i], ..., i]`` for each column ``i``.

    The table's first axis is of components, so each chain gets the entry of its own.
    """
    return jnp.take_along_axis(table, lax.broadcast_to_rank(labels, table.ndim), 0, mode="clip")[0]


def lower_inverse(factors: AnyArray) -> AnyArray:
    """Invert a stack of lower triangular matrices. The inverse of a singular one is not finite.

    This gives the components' whiteners. It never raises, so that a failed fit can be dropped.
    """
    if namespace(factors) is np:
        # NumPy has no triangular solver, but its general one does not pivot an upper triangle.
        usable = np.diagonal(factors, axis1=1, axis2=2).min(1)[:, None, None] > 0
        safe = np.where(usable, factors, np.eye(factors.shape[1], dtype=factors.dtype))
        return np.where(usable, np.linalg.inv(safe.mT).mT, np.nan)
    identity = jnp.broadcast_to(jnp.eye(factors.shape[1], dtype=factors.dtype), factors.shape)
    return lax.linalg.triangular_solve(factors, identity, left_side=True, lower=True)


def _adds_term_by_term(columns: AnyArray) -> bool:
    """Tell whether a sum over the second last axis should be written as separate additions.

    On a GPU a product or a reduction is a launch of its own, but additions fuse with neighbours.
    """
    is_short = columns.ndim >= 2 and columns.shape[-2] <= _FEW_DIMENSIONS
    return is_short and namespace(columns) is jnp and current_hardware().waits_at_branches


def dense_product(a: AnyArray, b: AnyArray) -> AnyArray:
    """Return ``a @ b`` in NumPy or JAX, at full precision even on a GPU."""
    return a @ b if namespace(a, b) is np else matmul(a, b)


def matrix_times_columns(matrix: AnyArray, columns: SameArray) -> SameArray:
    """Return ``matrix @ columns``, in a form that a GPU can fuse if the matrix is small.

    Every step multiplies by a factor or a whitener, so a launch that is saved here counts.
    """
    if not _adds_term_by_term(columns):
        return cast(SameArray, dense_product(matrix, columns))
    terms: Iterable[Any] = (
        matrix[..., i, None] * columns[..., i, None, :] for i in range(matrix.shape[-1])
    )
    return cast(SameArray, add_up(terms))


def squared_length(columns: AnyArray) -> AnyArray:
    """Return the sum of squares down each column, which is the second last axis.

    For whitened positions, that is the squared distance on which a Student-t's density depends.
    """
    squares = columns * columns
    return add_up(jnp.moveaxis(squares, -2, 0)) if _adds_term_by_term(columns) else squares.sum(-2)
