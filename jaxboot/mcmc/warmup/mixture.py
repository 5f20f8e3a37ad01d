"""What warm-up fits to the target: a Student-t for each mode, or for each stretch of a curved one.

All but ``select`` works in NumPy too, where an eager call does it with nothing to compile.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import current_hardware, matmul
from jaxboot._core.execution.loops import fori_loop
from jaxboot._core.execution.tiles import add_up, write_slice
from jaxboot._core.types import AnyArray, Count, OptionalArray, SameArray, namespace
from jaxboot.mcmc.target.space import wrapped

T = TypeVar("T")

FREEDOM = 8  # a Gaussian's tails would be lighter than many targets', and chains would stick there
MAX_COMPONENTS = 9  # eight modes, and one broad component for any number of small ones
_JITTER = 1e-5  # of a covariance's diagonal, without which float32 may fail to factor it
_FEW_DIMENSIONS = 16


class Fit(NamedTuple):
    """What warm-up has learnt of the target, or if it has several modes, of the chain's own."""

    centre: AnyArray
    """The mean, as a column."""
    factor: AnyArray
    """Of the covariance, lower triangular."""
    whitener: AnyArray
    """The factor's inverse."""
    scale: OptionalArray
    """Each chain's step size, tuned so that the moves that adapt reach ``target_acceptance``."""

    def whiten(self, positions: Array) -> Array:
        return product(self.whitener, positions - self.centre)


class Components(NamedTuple):
    """The first three fields of a ``Fit``, with a leading axis.

    Each component measures an angle the short way round from its own centre.
    """

    centre: AnyArray
    factor: AnyArray
    whitener: AnyArray
    is_angle: OptionalArray = None  # shaped as the centre, if any number is periodic

    def fit(self, scale: OptionalArray) -> Fit:
        return Fit(self.centre, self.factor, self.whitener, scale)

    @property
    def log_volume(self) -> AnyArray:
        xp = namespace(self.factor)
        return xp.log(xp.diagonal(self.factor, axis1=1, axis2=2)).sum(1)

    def whiten(self, positions: AnyArray) -> AnyArray:
        return product(self.whitener, wrapped(positions[None] - self.centre, self.is_angle))

    def log_density(self, positions: AnyArray) -> AnyArray:
        """With a row for each component, and a column for each position."""
        size = len(positions)
        constant = math.lgamma((size + FREEDOM) / 2) - math.lgamma(FREEDOM / 2)
        constant -= size / 2 * math.log(math.pi * (FREEDOM - 1))
        kernel = log_student(size, squared_length(self.whiten(positions)))
        return kernel + (constant - self.log_volume)[:, None]


class Mixture(NamedTuple):
    """Shapes are fixed under ``jit``, so only the first ``count`` components are in use."""

    components: Components
    weight: AnyArray  # 0 for the others
    count: Count

    @classmethod
    def of_one(
        cls, centre: AnyArray, factor: AnyArray, chains: int, is_angle: OptionalArray
    ) -> "Mixture":
        xp, size = namespace(centre, factor), len(factor)
        room = max(min(MAX_COMPONENTS, chains, 2**24 // size**2), 1)
        one = Components(centre, factor, lower_inverse(factor[None])[0], is_angle)
        components = jax.tree.map(lambda x: xp.repeat(x[None], room, 0), one)
        return cls(components, (np.arange(room) == 0).astype(factor.dtype), np.int32(1))

    @property
    def room(self) -> int:
        return len(self.weight)

    def trimmed(self) -> "Mixture":
        """With no room to spare, if it is known to have one component."""
        return self if namespace(self.count) is jnp or self.count > 1 else self.first()

    def first(self) -> "Mixture":
        return Mixture(jax.tree.map(lambda x: x[:1], self.components), self.weight[:1], self.count)

    def map(self, function: Callable[..., T], *others: AnyArray) -> T:
        """``function(components, *others)``, all along the leading axis. Unused rows are zeros."""
        inputs = self.components, *others
        if namespace(self.weight, self.components.factor, *others) is np:
            used = function(*jax.tree.map(lambda x: x[: self.count], inputs))
            return jax.tree.map(partial(_padded, length=self.room), used)
        if self.room == 1 or current_hardware().waits_at_branches:
            return function(*inputs)

        def one(index: Array) -> T:
            return function(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index, 1), inputs))

        def write(index: Array, whole: T) -> T:
            return jax.tree.map(partial(write_slice, start=index, axis=0), whole, one(index))

        shapes = jax.eval_shape(one, self.count)
        zeros = jax.tree.map(lambda x: jnp.zeros((self.room, *x.shape[1:]), x.dtype), shapes)
        return fori_loop(0, self.count, write, zeros)

    def select(self, labels: AnyArray, function: Callable[[Components], T]) -> T:
        """For each chain, its column of what ``function`` gives for its own component."""

        def one(index: Count) -> T:
            return function(jax.tree.map(lambda x: jnp.asarray(x)[index], self.components))

        if self.room == 1:
            return one(0)
        if current_hardware().waits_at_branches:
            return jax.tree.map(partial(pick, labels=labels), jax.vmap(function)(self.components))

        def keep(index: Array, chosen: T) -> T:
            return jax.tree.map(partial(jnp.where, labels == index), one(index), chosen)

        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(one, self.count))
        return fori_loop(0, self.count, keep, zeros)

    def log_terms(self, positions: AnyArray) -> AnyArray:
        """Each component's weighted log density, in a row. Rows that are unused are -inf."""
        xp, used = namespace(self.weight, positions), self.weight[:, None] > 0
        table = self.map(lambda components: components.log_density(positions))
        # A position can be too far for its square to be finite.
        table = xp.fmax(table, -1e30) + xp.log(xp.where(used, self.weight[:, None], 1))
        return xp.where(used, table, -np.inf)

    def log_shares(self, positions: AnyArray) -> AnyArray:
        """The log probability that each position came from each component."""
        terms = self.log_terms(positions)
        return terms - log_sum(terms)[None]

    def refitted(self, positions: AnyArray, shares: AnyArray, rates: AnyArray) -> "Mixture":
        """With each component moved its ``rates`` of the way to its ``shares`` of the positions."""
        return self.with_components(self.map(partial(refit, positions), shares, rates))

    def with_components(self, new: Components) -> "Mixture":
        """One that is unused or has overflowed stays as it was."""
        xp = namespace(self.weight, new.factor)
        finite = (xp.isfinite(new.factor) & xp.isfinite(new.whitener)).all((1, 2))
        keep = partial(xp.where, (finite & (self.weight > 0))[:, None, None])
        return self._replace(components=jax.tree.map(keep, new, self.components))


def refit(positions: AnyArray, old: Components, shares: AnyArray, rates: AnyArray) -> Components:
    """It works in the coordinates that the last fit whitens, where the matrix to factor is near
    the identity. So float32 copes with any scales and correlations.
    """
    xp, rate = namespace(positions, old.factor), rates[:, None, None]
    shift, white, weights = centred(old, positions, shares)
    # The shift counts as spread, since few chains show the covariance only over time.
    spread = dense_product(white * weights, white.mT) + (1 - rate) * shift * shift.mT
    identity = xp.eye(len(positions), dtype=positions.dtype)[None]
    blend = (1 - rate) * identity + rate * spread
    blend = xp.where(xp.isfinite(blend).all((1, 2), keepdims=True), blend, identity)
    factor = dense_product(old.factor, xp.linalg.cholesky(blend + _JITTER * identity * blend))
    centre = old.centre + rate * dense_product(old.factor, shift)
    return Components(centre, factor, lower_inverse(factor), old.is_angle)


def centred(
    components: Components, positions: AnyArray, shares: AnyArray
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Each component's whitened mean, the whitened positions less that, and their weights."""
    xp = namespace(positions, components.factor)
    weights = (shares / xp.maximum(shares.sum(1, keepdims=True), 1e-30))[:, None]
    white = xp.where(weights > 0, components.whiten(positions), 0)
    shift = (white * weights).sum(2, keepdims=True)
    return shift, white - shift, weights


def log_student(size: int, distance_squared: AnyArray) -> AnyArray:
    """Up to a constant, for a covariance that is 7/6 of the fitted one."""
    return (
        -(size + FREEDOM)
        / 2
        * namespace(distance_squared).log(1 + distance_squared / (FREEDOM - 1))
    )


def log_sum(terms: AnyArray) -> AnyArray:
    """Of the exponentials of the rows."""
    xp = namespace(terms)
    if not _is_spelt_out(terms):
        top = terms.max(0)
        return top + xp.log(xp.exp(terms - top[None]).sum(0))
    top = jax.tree.reduce(jnp.maximum, list(terms))
    return top + jnp.log(add_up(jnp.exp(row - top) for row in terms))


def pick(table: AnyArray, labels: AnyArray) -> Array:
    """Each column from the row that its label names."""
    return jnp.take_along_axis(table, lax.broadcast_to_rank(labels, table.ndim), 0, mode="clip")[0]


def lower_inverse(factors: AnyArray) -> AnyArray:
    if namespace(factors) is np:
        # NumPy has no triangular solver, but its general one does not pivot an upper triangle.
        usable = np.diagonal(factors, axis1=1, axis2=2).min(1)[:, None, None] > 0
        safe = np.where(usable, factors, np.eye(factors.shape[1], dtype=factors.dtype))
        return np.where(usable, np.linalg.inv(safe.mT).mT, np.nan)
    identity = jnp.broadcast_to(jnp.eye(factors.shape[1], dtype=factors.dtype), factors.shape)
    return lax.linalg.triangular_solve(factors, identity, left_side=True, lower=True)


def _padded(array: np.ndarray, length: int) -> np.ndarray:
    whole = np.zeros((length, *array.shape[1:]), array.dtype)
    whole[: len(array)] = array
    return whole


def _is_spelt_out(columns: AnyArray) -> bool:
    """On a GPU a product or a sum is a launch, but its terms fuse with their neighbours."""
    few = columns.ndim >= 2 and columns.shape[-2] <= _FEW_DIMENSIONS
    return few and namespace(columns) is jnp and current_hardware().waits_at_branches


def dense_product(a: AnyArray, b: AnyArray) -> AnyArray:
    return a @ b if namespace(a, b) is np else matmul(a, b)


def product(matrix: AnyArray, columns: SameArray) -> SameArray:
    if not _is_spelt_out(columns):
        return cast(SameArray, dense_product(matrix, columns))
    terms: Iterable[Any] = (
        matrix[..., i, None] * columns[..., i, None, :] for i in range(matrix.shape[-1])
    )
    return cast(SameArray, add_up(terms))


def squared_length(columns: AnyArray) -> AnyArray:
    squares = columns * columns
    return add_up(jnp.moveaxis(squares, -2, 0)) if _is_spelt_out(columns) else squares.sum(-2)
