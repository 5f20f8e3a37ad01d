"""Linear Thompson sampling, with a Bayesian ridge regression for each arm."""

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
from jaxboot._core.inputs.options import check_positive, choice, whole_number
from jaxboot._core.types import AnyArray, Flag, Numbers, namespace
from jaxboot.bandits.policies.policy import Policy
from jaxboot.random import Noise

_REACH = 5.5  # standard deviations beyond which a normal holds under 1e-7
_ROUNDING = 1e-12  # a share of the totals that their rounding stays well under


class _Posterior(NamedTuple):
    means: Array  # (arms, features)
    roots: Array  # (arms, features, features); a prediction's sd is the length of root @ x


def _root_of_inverse(matrices: Array) -> Array:
    """Return the inverse of each matrix's Cholesky factor."""
    identity = jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)
    lower = jnp.linalg.cholesky(matrices)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def _ridge(gram: Array, cross: Array, squares: Array, penalty: Array) -> tuple[Array, Array, Array]:
    """For each arm: the fit, a root of its unscaled covariance, and its penalised residual."""
    # The totals hold 48 bits. This keeps the matrix definite through their rounding.
    roots = _root_of_inverse((gram + penalty) * (1 + _ROUNDING * jnp.eye(gram.shape[-1])))
    explained = matmul(roots, cross)
    residual = jnp.maximum(squares - (explained**2).sum((1, 2)), 1e-14 * jnp.abs(squares))
    return matmul(roots.swapaxes(1, 2), explained)[..., 0], roots, residual


def _typical_row(gram: Array, pulls: Array) -> Array:
    """Return the mean product of the contexts: Zellner's g-prior, which no change of units alters.

    In a direction in which the contexts have never varied, a row is taken to be as large as its
    features have been, and a feature that has always been 0 to be of size 1.
    """
    mean, identity = gram / jnp.maximum(pulls, 1e-30), jnp.eye(gram.shape[-1])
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
        self._set("prior", choice("prior", self.prior, ("learnt", "flat")))
        for name in "prior_precision", "noise_scale":
            if getattr(self, name) is not None:
                check_positive(name, as_numbers(name, getattr(self, name)))
                self._set(name, float(getattr(self, name)))

    def settings(self) -> dict[str, object]:
        return {"num_features": self.num_features}

    def _stand_ins(self) -> dict[str, object]:
        given = {} if self.noise_scale is None else {"noise_scale": 1.0}
        return super()._stand_ins() | {"prior_precision": 1.0} | given

    @property
    def num_sums(self) -> int:
        return 1 + (self.num_features + 1) ** 2

    @property
    def context_size(self) -> int:
        return self.num_features

    def _knows_scale(self, totals: AnyArray) -> Flag:
        return self.noise_scale is not None or totals[:, -1].any()

    def least_exploration(self, totals: Array) -> Array:
        if self.noise_scale is not None:
            return super().least_exploration(totals)
        # A learnt scale knows nothing of a rare large reward until some decision happens on it.
        return jnp.minimum(0.02, lax.rsqrt(totals[:, 0].sum(0)))

    def sums(
        self, cells: Any, rewards: AnyArray, contexts: AnyArray, frequencies: AnyArray
    ) -> AnyArray:
        xp = namespace(cells)
        table = xp.column_stack([contexts, rewards])
        if frequencies is None:
            frequencies = xp.ones_like(rewards)
        else:
            table *= xp.sqrt(frequencies)[:, None]
        counts = group_sums(frequencies, cells, self.num_arms + 1)[:-1]
        products = self._products_on_host if xp is np else self._products
        return xp.column_stack([counts, products(cells, table).reshape(self.num_arms, -1)])

    def _products_on_host(self, arms: np.ndarray, table: np.ndarray) -> np.ndarray:
        products = np.zeros((self.num_arms, table.shape[1], table.shape[1]))
        order = arms.argsort()
        present, starts = np.unique(arms[order], return_index=True)
        for arm, rows in zip(present, np.split(table[order], starts)[1:], strict=True):
            products[arm] = rows.T @ rows
        return products

    def _products(self, arms: Array, table: Array) -> Array:
        width = table.shape[1]
        blocks, length = even_split(len(table), max(2**18 // width**2, 256))

        def block(number: Array) -> Array:
            rows = number * length + lax.iota(jnp.int32, length)
            arm = arms.at[rows].get(mode="fill", fill_value=self.num_arms)
            z = table.at[rows].get(mode="clip")
            if self.num_arms > 8:
                return jax.ops.segment_sum(z[:, :, None] * z[:, None, :], arm, self.num_arms)
            own = arm[None, :, None] == lax.iota(jnp.int32, self.num_arms)[:, None, None]
            return jnp.einsum("ani,nj->aij", jnp.where(own, z[None], 0), z, precision="highest")

        return sum_blocks(block, blocks, jnp.zeros((self.num_arms, width, width), jnp.float64))

    def posterior(self, totals: Array) -> _Posterior:
        counts, size = totals[:, 0], self.num_features
        products = totals[:, 1:].reshape(-1, size + 1, size + 1)
        gram, cross, squares = products[:, :-1, :-1], products[:, :-1, -1:], products[:, -1, -1]
        if self.noise_scale is not None:
            means, roots, _ = _ridge(gram, cross, squares, self.prior_precision * jnp.eye(size))
            roots *= self.noise_scale
        else:
            # Arms are shrunk towards one fit to all rewards. Shrinking them towards 0 would let
            # an offset that they share pass for differences between them, and for noise.
            pulls = counts.sum()
            pooled = gram.sum(0)[None], cross.sum(0)[None], squares.sum()[None]
            penalty = self.prior_precision * _typical_row(pooled[0], pulls)
            common, _, spread = _ridge(*pooled, penalty / (1 + pulls))
            left = cross - (gram * common[:, None, :]).sum(2, keepdims=True)
            squares -= ((cross + left)[..., 0] * common).sum(1)
            # This makes the two fits take turns: side by side, jaxlib 0.10's LAPACK can deadlock.
            gram += 0 * spread[0]
            means, roots, residual = _ridge(gram, left, squares, penalty)
            variance = jnp.where(spread > 0, spread / jnp.maximum(pulls, 1e-30), 1)
            weight: Numbers = 2
            if self.prior == "learnt":
                # For clicks, the noise over the fit's square is the pulls that one click takes.
                weight += 4 * spread / jnp.maximum(pooled[2] - spread, 1e-9 * spread + 1e-300)
            roots *= jnp.sqrt((weight * variance + residual) / (weight + counts))[:, None, None]
            means += common
        return _Posterior(means, roots)

    def _predict(self, posterior: _Posterior, contexts: AnyArray) -> tuple[Array, Array]:
        """Means and sds with the arms first, of one context or of a column for each."""
        spread = matmul(posterior.roots.reshape(-1, self.num_features), contexts)
        variances = (spread * spread).reshape(*posterior.means.shape, *contexts.shape[1:]).sum(1)
        return matmul(posterior.means, contexts), jnp.sqrt(variances)

    def draw(self, noise: Noise, posterior: _Posterior, contexts: AnyArray) -> Array:
        means, sds = self._predict(posterior, contexts.T)
        return means + sds * noise.normal((self.num_arms, len(noise)))

    def win_probabilities(
        self, posterior: _Posterior, context: Array, allowed: Array, arms: Array
    ) -> Array:
        means, sds = self._predict(posterior, context)
        sds = jnp.maximum(sds, 1e-30)  # a context of zeros ties all arms
        nodes, weights = np.polynomial.legendre.leggauss(96)
        nodes, weights = (nodes + 1) / 2, weights / 2

        def chance(arm: Array) -> Array:
            rivals = allowed & (lax.iota(jnp.int32, self.num_arms) != arm)
            gaps, ratios = (means - means[arm]) / sds[arm], sds / sds[arm]
            # Below this some rival surely wins. A narrow rival's step lies just above it, so
            # the nodes crowd towards that end.
            low = jnp.clip(
                jnp.where(rivals, gaps - _REACH * ratios, -jnp.inf).max(), -_REACH, _REACH
            )
            z = low + (_REACH - low) * (nodes**3).astype(np.float32)
            beaten = 0.5 + 0.5 * lax.erf((z[None] - gaps[:, None]) / (2**0.5 * ratios[:, None]))
            heights = jnp.where(rivals[:, None], beaten, 1).prod(0) * jnp.exp(-z * z / 2)
            widths = (3 * nodes**2 * weights / np.sqrt(2 * np.pi)).astype(np.float32)
            return jnp.minimum((_REACH - low) * (widths * heights).sum(), 1)

        return bounded_vmap(chance, arms)
