"""Linear Thompson sampling, with a Bayesian ridge regression for each arm.

An arm's sums are its count of rows and the flattened sum of the outer products of (context,
reward). Those hold X'X, X'y and y'y, which are called ``gram``, ``cross`` and ``squares`` here.
``totals`` has axes (arm, sum), in float64. An arm's value at a context is normal, so the chance
that it is the largest is an integral in one dimension. Most methods override hooks of the base
class, which calls them to learn and to decide.

A *context* is the features of one decision, and a *row* is one context with its reward. *Pulls* are
a count of rows. A regression's *noise* is the spread of rewards about their mean. A *propensity* is
the chance with which an arm was chosen.
"""

from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import matmul
from jaxboot._core.execution.tiles import even_split, sum_blocks
from jaxboot._core.functions.footprint import bounded_vmap
from jaxboot._core.grouping import group_sums
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import check_positive, one_of, whole_number
from jaxboot._core.types import AnyArray, Flag, Numbers, OptionalArray, namespace
from jaxboot.bandits.policies.model import exploration_for_learnt_noise
from jaxboot.bandits.policies.policy import Policy
from jaxboot.random import Noise

_REACH = 5.5  # standard deviations beyond which a normal holds under 1e-7
_ROUNDING = 1e-12  # a share of the totals that their rounding stays well under
_QUADRATURE_NODES = 96  # for each probability of winning
_PRODUCTS_A_BLOCK = 2**18  # entries of the rows' outer products that are held at once
_LEAST_ROWS_A_BLOCK = 256
_FEW_ARMS = 8  # up to this many, a masked matrix product takes the place of a scatter
# An arm's noise variance is shrunk towards that of all arms, which counts for this many rows.
_PRIOR_ROWS_OF_NOISE = 2
_RARE_REWARDS_TO_WAIT_FOR = 4  # a learnt prior adds the rows in which so many would be expected


class _Posterior(NamedTuple):
    """The normal posterior of each arm's coefficients."""

    means: Array  # (arms, features)
    roots: Array  # (arms, features, features); a prediction's sd is the length of root @ x


def _root_of_inverse(matrices: Array) -> Array:
    """Return the inverse of each matrix's Cholesky factor.

    For such a result R, R'R is the matrix's inverse. Of a precision it is thus a root of the
    covariance, which gives both the fit and the spread of its predictions.
    """
    identity = jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)
    lower = jnp.linalg.cholesky(matrices)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def _ridge(gram: Array, cross: Array, squares: Array, penalty: Array) -> tuple[Array, Array, Array]:
    """Solve a ridge regression for each arm, which is the first axis of every array.

    ``cross`` has axes (arm, feature, 1), and ``penalty`` is a matrix that all arms share.

    The coefficients are the posterior mean, R times the noise's sd is a root of their covariance,
    and the residual serves to learn that noise.

    Returns:
        The coefficients; a matrix R for which R'R is the inverse of ``gram + penalty``; and the
        residual sum of squares, including the penalty.
    """
    # The totals hold 48 bits. This keeps the matrix definite through their rounding.
    roots = _root_of_inverse((gram + penalty) * (1 + _ROUNDING * jnp.eye(gram.shape[-1])))
    explained = matmul(roots, cross)
    residual = jnp.maximum(squares - (explained**2).sum((1, 2)), 1e-14 * jnp.abs(squares))
    return matmul(roots.swapaxes(1, 2), explained)[..., 0], roots, residual


def _typical_row(gram: Array, pulls: Array) -> Array:
    """Return the mean outer product of the contexts, which is the precision of one typical row.

    As a prior's precision that is Zellner's g-prior, which no change of units alters. In a
    direction in which the contexts have never varied, a row is taken to be as large as its features
    have been, and a feature that has always been 0 to be of size 1.

    ``gram`` is that of all arms together, with axes (1, feature, feature), as the result has.
    """
    mean = gram / jnp.maximum(pulls, 1e-30)
    identity = jnp.eye(gram.shape[-1])
    squares = (mean * identity).sum(-1, keepdims=True)
    sizes = jnp.sqrt(jnp.where(squares > 0, squares, 1))
    units = sizes * sizes.swapaxes(-1, -2)
    root = _root_of_inverse(mean / units + _ROUNDING * identity)
    # This has the eigenvalue 1 in those directions and less in all others, so its powers project.
    unseen = _ROUNDING * matmul(root.swapaxes(-1, -2), root)
    for _ in range(3):
        unseen = matmul(unseen, unseen)
    return mean + units * (unseen + _ROUNDING * identity)


class Linear(Policy):
    """Thompson sampling where an arm's mean reward is linear in the context.

    Each arm has a Bayesian linear regression, much as in Agrawal and Goyal (2013).
    Each decision gets its own draw. Its propensity comes from quadrature, and is within 1e-4 of
    the true probability.

    Args:
        num_features: The length of a context, which holds its own intercept if one is wanted.
        prior_precision: The prior is worth this many typical rows. With a ``noise_scale``,
            coefficients have the prior variance ``noise_scale**2 / prior_precision``.
        noise_scale: The sd of a reward about its mean, for a prior that is centred on 0. By
            default each arm's is learnt, from 1 before there is any data, and the prior is
            centred on one fit to all arms' rewards.
        prior: By default an arm's noise stays near that of all arms until it has had time to see a
            rare reward. With ``"flat"`` it follows the arm's own rewards from the start.

    >>> policy = jb.bandits.Linear(2, num_features=2)
    >>> contexts = np.tile(np.eye(2), (200, 1))
    >>> arms, rewards = [0, 0, 1, 1] * 100, [1, 0, 0, 1] * 100
    >>> state = policy.update(policy.init(), arms, rewards, contexts=contexts)
    >>> policy.choose(0, state, contexts=np.eye(2)).arm
    Array([0, 1], dtype=int32)
    """

    num_features: int
    prior_precision: float = 1.0
    noise_scale: float | None = None
    prior: str = field(default="learnt", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("num_features", whole_number("num_features", self.num_features))
        if not isinstance(self.prior, str):
            raise TypeError(
                "Linear takes no (mean, strength). See prior_precision and noise_scale."
            )
        self._set("prior", one_of("prior", self.prior, ("learnt", "flat")))
        for name in "prior_precision", "noise_scale":
            if getattr(self, name) is not None:
                check_positive(name, as_numbers(name, getattr(self, name)))
                self._set(name, float(getattr(self, name)))

    def settings(self) -> dict[str, object]:
        """Return what a state must match to be used here: the number of features in its sums."""
        return {"num_features": self.num_features}

    def _stand_ins(self) -> dict[str, object]:
        """Add placeholders for the prior's numbers, so that new values compile nothing.

        Compiled code is keyed on the placeholders, and gets the true numbers as arrays. A
        ``noise_scale`` of None stays, since it selects other code.
        """
        given = {} if self.noise_scale is None else {"noise_scale": 1.0}
        return super()._stand_ins() | {"prior_precision": 1.0} | given

    @property
    def num_sums(self) -> int:
        """The length of an arm's sums in the state: its count, and a flattened outer product."""
        return 1 + (self.num_features + 1) ** 2

    @property
    def context_size(self) -> int:
        """The length of a context, by which the base class knows to ask for and check contexts."""
        return self.num_features

    def _knows_scale(self, totals: AnyArray, shared: OptionalArray) -> Flag:
        """Tell whether the noise was given, or some reward has been other than 0.

        Until then nothing says how large a reward may be, so a summary gives no means and the
        expected loss, on which a test may stop, is infinite.
        """
        return self.noise_scale is not None or totals[:, -1].any()  # the last sum is y'y

    def least_exploration(self, totals: Array) -> Array:
        """Return the share of decisions to spread evenly over the arms.

        With a given noise it is just enough to keep every propensity positive. A learnt noise knows
        nothing of a rare large reward, so the share then falls only as 1 / sqrt(pulls).
        """
        if self.noise_scale is not None:
            return super().least_exploration(totals)
        return exploration_for_learnt_noise(totals)

    def sums(
        self, cells: Any, rewards: AnyArray, contexts: AnyArray, frequencies: AnyArray
    ) -> AnyArray:
        """Return each arm's count and flattened outer products, from the rows of an update.

        ``cells`` holds each row's arm. Under a trace, ``num_arms`` there marks a row to skip.

        An update adds the result to the totals. ``frequencies`` says how many times each row
        counts.
        """
        xp = namespace(cells)
        table = xp.column_stack([contexts, rewards])
        if frequencies is None:
            frequencies = xp.ones_like(rewards)
        else:
            # A row appears twice in its outer product, so it is weighted by the square root.
            table *= xp.sqrt(frequencies)[:, None]
        # The extra group takes the rows that are to be skipped.
        counts = group_sums(frequencies, cells, self.num_arms + 1)[:-1]
        products = self._products_on_host if xp is np else self._products_in_jax
        return xp.column_stack([counts, products(cells, table).reshape(self.num_arms, -1)])

    def _products_on_host(self, arms: np.ndarray, table: np.ndarray) -> np.ndarray:
        """Return ``rows.T @ rows`` for each arm's rows of ``table``, in NumPy.

        These are the outer products of an update outside ``jit``, with axes (arm, column, column).
        Sorting by arm makes each one matrix product.
        """
        products = np.zeros((self.num_arms, table.shape[1], table.shape[1]))
        order = arms.argsort()
        present, starts = np.unique(arms[order], return_index=True)
        for arm, rows in zip(present, np.split(table[order], starts)[1:], strict=True):
            products[arm] = rows.T @ rows
        return products

    def _products_in_jax(self, arms: Array, table: Array) -> Array:
        """Return ``rows.T @ rows`` for each arm's rows of ``table``, a block of rows at a time.

        These are the outer products of a compiled update, with axes (arm, column, column). The
        blocks bound the memory that a large batch takes.
        """
        width = table.shape[1]
        most_rows = max(_PRODUCTS_A_BLOCK // width**2, _LEAST_ROWS_A_BLOCK)
        num_blocks, length = even_split(len(table), most_rows)

        def block(number: Array) -> Array:
            """Return each arm's products over the block of rows with this number."""
            indices = number * length + lax.iota(jnp.int32, length)
            # Rows past the end belong to no arm, and so are dropped.
            arm = arms.at[indices].get(mode="fill", fill_value=self.num_arms)
            rows = table.at[indices].get(mode="clip")
            if self.num_arms > _FEW_ARMS:
                return jax.ops.segment_sum(rows[:, :, None] * rows[:, None, :], arm, self.num_arms)
            is_own = arm[None, :, None] == lax.iota(jnp.int32, self.num_arms)[:, None, None]
            own_rows = jnp.where(is_own, rows[None], 0)
            return jnp.einsum("ani,nj->aij", own_rows, rows, precision="highest")

        # This adds up `block(0)` to `block(num_blocks - 1)`. The zeros give the shape.
        return sum_blocks(block, num_blocks, jnp.zeros((self.num_arms, width, width), jnp.float64))

    def posterior(self, totals: Array) -> _Posterior:
        """Fit each arm's regression, with the noise that was given or with one that is learnt.

        Draws and propensities are both computed from this fit.
        """
        size = self.num_features
        counts = totals[:, 0]
        products = totals[:, 1:].reshape(-1, size + 1, size + 1)
        gram = products[:, :-1, :-1]
        cross = products[:, :-1, -1:]
        squares = products[:, -1, -1]
        if self.noise_scale is None:
            return self._posterior_with_learnt_noise(counts, gram, cross, squares)
        means, roots, _ = _ridge(gram, cross, squares, self.prior_precision * jnp.eye(size))
        return _Posterior(means, roots * self.noise_scale)

    def _posterior_with_learnt_noise(
        self, counts: Array, gram: Array, cross: Array, squares: Array
    ) -> _Posterior:
        """Shrink each arm's coefficients, and its noise, towards those of one fit to all rewards.

        Shrinking them towards 0 would let an offset that the arms share pass for differences
        between them, and for noise.
        """
        pulls = counts.sum()
        pooled_gram = gram.sum(0)[None]
        pooled_cross = cross.sum(0)[None]
        pooled_squares = squares.sum()[None]
        penalty = self.prior_precision * _typical_row(pooled_gram, pulls)
        # The common fit is barely penalised, and less so as the data grow.
        common, _, pooled_residual = _ridge(
            pooled_gram, pooled_cross, pooled_squares, penalty / (1 + pulls)
        )

        # Each arm fits what the common coefficients leave of its rewards.
        cross_left = cross - (gram * common[:, None, :]).sum(2, keepdims=True)
        squares_left = squares - ((cross + cross_left)[..., 0] * common).sum(1)
        # This makes the two fits take turns: side by side, jaxlib 0.10's LAPACK can deadlock.
        gram += 0 * pooled_residual[0]
        departures, roots, residual = _ridge(gram, cross_left, squares_left, penalty)

        pooled_variance = jnp.where(
            pooled_residual > 0, pooled_residual / jnp.maximum(pulls, 1e-30), 1
        )
        prior_rows: Numbers = _PRIOR_ROWS_OF_NOISE
        if self.prior == "learnt":
            # For clicks, the residual over the explained squares is the pulls that one click takes.
            explained = jnp.maximum(
                pooled_squares - pooled_residual, 1e-9 * pooled_residual + 1e-300
            )
            prior_rows += _RARE_REWARDS_TO_WAIT_FOR * pooled_residual / explained
        noise_sds = jnp.sqrt((prior_rows * pooled_variance + residual) / (prior_rows + counts))
        roots *= noise_sds[:, None, None]
        return _Posterior(departures + common, roots)

    def _predict(self, posterior: _Posterior, contexts: AnyArray) -> tuple[Array, Array]:
        """Return the posterior mean and sd of each arm's mean reward at the contexts.

        One context gives results with axes (arm,), and a column for each decision (arm, decision).

        A draw samples these normals, and a propensity integrates over them.
        """
        whitened = matmul(posterior.roots.reshape(-1, self.num_features), contexts)
        squares = (whitened * whitened).reshape(*posterior.means.shape, *contexts.shape[1:])
        variances = squares.sum(1)
        return matmul(posterior.means, contexts), jnp.sqrt(variances)

    def draw(self, noise: Noise, posterior: _Posterior, contexts: AnyArray) -> Array:
        """Draw each arm's mean reward at each decision's context. The largest is chosen.

        Here ``noise`` is the source of random numbers, and its length is the number of decisions.
        ``contexts`` has axes (decision, feature), and the result (arm, decision).
        """
        means, sds = self._predict(posterior, contexts.T)
        return means + sds * noise.normal((self.num_arms, len(noise)))

    def win_probabilities(
        self, posterior: _Posterior, context: Array, allowed: Array, arms: Array
    ) -> Array:
        """Return the chance that each of ``arms`` draws more than every other ``allowed`` arm.

        With ``z`` the arm's standardised draw, that is the integral of the normal density of ``z``
        times the chance that each rival falls short. It is taken by Gauss-Legendre quadrature.

        Propensities are made from these. ``context`` is one decision's, and ``allowed`` is a mask
        of all arms.
        """
        means, sds = self._predict(posterior, context)
        sds = jnp.maximum(sds, 1e-30)  # a context of zeros ties all arms
        nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODES)
        nodes = (nodes + 1) / 2  # from [-1, 1] to [0, 1]
        weights = weights / 2
        # Cubing crowds the nodes towards the lower end, where a narrow rival's step lies. The
        # weights take in the cube's derivative and the constant of the normal density.
        cubed_nodes = (nodes**3).astype(np.float32)
        cubed_weights = (3 * nodes**2 * weights / np.sqrt(2 * np.pi)).astype(np.float32)

        def chance(arm: Array) -> Array:
            """Integrate one arm's chance of winning, from the least ``z`` at which it could win."""
            rivals = allowed & (lax.iota(jnp.int32, self.num_arms) != arm)
            # These are all arms' means and sds, on the scale of z.
            gaps = (means - means[arm]) / sds[arm]
            ratios = sds / sds[arm]
            surely_lost_below = jnp.where(rivals, gaps - _REACH * ratios, -jnp.inf).max()
            low = jnp.clip(surely_lost_below, -_REACH, _REACH)
            z = low + (_REACH - low) * cubed_nodes
            beaten = 0.5 + 0.5 * lax.erf((z[None] - gaps[:, None]) / (2**0.5 * ratios[:, None]))
            integrand = jnp.where(rivals[:, None], beaten, 1).prod(0) * jnp.exp(-z * z / 2)
            return jnp.minimum((_REACH - low) * (cubed_weights * integrand).sum(), 1)

        # This is `vmap`, over only as many arms at a time as memory allows.
        return bounded_vmap(chance, arms)
