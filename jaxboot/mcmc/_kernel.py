"""The Metropolis kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._backend import is_traced, matmul, pytree
from jaxboot._functions import Function
from jaxboot._inputs import AnyArray, as_numbers, check_positive, float_type, namespace
from jaxboot._layout import Layout
from jaxboot._settings import entry_points
from jaxboot.random._threefry import Address, Key, Purpose, stream_of
from jaxboot.random._words import to_exponential, to_normal

LogDensity = Callable[[Any], Array]


class State(NamedTuple):
    """A position, which is any pytree of arrays, and its log density."""

    position: Any
    log_density: Array


class Info(NamedTuple):
    """What became of a proposal. An invalid one had a log density of NaN or +inf."""

    accepted: Array
    invalid: Array


def draw_noise(
    stream: Array, step: Any, chain: Any, normals: int, exponentials: int
) -> list[Array]:
    """All of a step's randomness from one kernel, with a first axis before those of ``chain``."""
    row = lax.iota(jnp.uint32, normals + exponentials).reshape(-1, *[1] * jnp.ndim(chain))
    radius, angle, _, _ = Address(stream, chain, row).words(Purpose.NORMAL, step)
    noise = jnp.where(row < normals, to_normal(radius, angle), to_exponential(radius))
    return jnp.split(noise, [normals])


def accept_or_stay(threshold: Array, state: State, proposal: State) -> tuple[State, Info]:
    """Move if the log density gains more than ``threshold``; otherwise repeat the state."""
    invalid = ~(proposal.log_density < jnp.inf)
    accepted = ~invalid & (proposal.log_density - state.log_density > threshold)

    def choose(new: Array, old: Array) -> Array:
        return jnp.where(lax.broadcast_to_rank(accepted, new.ndim), new, old)

    return jax.tree.map(choose, proposal, state), Info(accepted, invalid)


def evaluate(log_density: LogDensity, position: Any) -> State:
    value = Function.of(log_density)(position)
    if isinstance(value, tuple | list | dict) or value is None or jnp.shape(value) != ():
        returned = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
        raise ValueError(f"log_density must return one number, not {returned}. Sum its terms.")
    return State(position, jnp.asarray(value, jnp.result_type(value, 1.0)))


def check_start(log_density: AnyArray) -> None:
    if not is_traced(log_density) and not np.isfinite(log_density).all():
        values = np.ravel(log_density)
        chain = f" of chain {np.isfinite(values).argmin()}" if len(values) > 1 else ""
        raise ValueError(
            f"The log density is {values[~np.isfinite(values)][0]} at the initial position{chain}. "
            "Start where it is finite, and check the data for NaN."
        )


def covariance_factor(covariance: Any, size: int) -> AnyArray:
    """Standard deviations for a scalar or diagonal covariance; else the Cholesky factor."""
    matrix = as_numbers("covariance", covariance)
    if matrix.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"The position has {size} numbers, so covariance must have shape (), ({size},) or "
            f"({size}, {size}), not {matrix.shape}."
        )
    xp, matrix = namespace(matrix), matrix.astype(float_type(matrix))
    if matrix.ndim < 2:
        check_positive("covariance", matrix)
        return xp.sqrt(xp.broadcast_to(matrix, (size,)))
    if xp is jnp:
        return jnp.linalg.cholesky(matrix)
    check_positive("The diagonal of covariance", np.diag(matrix))
    sd = np.sqrt(np.diag(matrix))
    correlation = matrix / np.outer(sd, sd)
    symmetric = np.allclose(correlation, correlation.T, atol=1e-4)
    if not symmetric or np.linalg.eigvalsh(correlation)[0] <= 0:
        raise ValueError("covariance must be symmetric and positive definite.")
    return sd[:, None] * np.linalg.cholesky(correlation)


@pytree
@entry_points
class RandomWalk:
    """Metropolis with Gaussian steps, for your own ``lax.scan`` and ``vmap``.

    The ``covariance`` of a step is one variance, a variance for each number in the flattened
    position, or a full matrix.

    >>> kernel = jb.mcmc.RandomWalk(5.7)
    >>> def log_density(x):
    ...     return -0.5 * x**2
    >>> def step(state, key):
    ...     state, info = kernel.step(key, state, log_density)
    ...     return state, state.position
    >>> keys = jax.random.split(jax.random.key(0), 50_000)
    >>> _, draws = jax.lax.scan(step, kernel.init(0.0, log_density), keys)
    >>> round(float(draws.std()), 1)
    1.0
    """

    covariance: Any

    def init(self, position: Any, log_density: LogDensity) -> State:
        """The state at ``position``, where the log density must be finite."""
        arrays = jax.tree.map(jnp.asarray, position)
        state = evaluate(log_density, jax.tree.map(lambda x: x.astype(float_type(x)), arrays))
        check_start(state.log_density)
        return state

    def step(self, key: Key, state: State, log_density: LogDensity) -> tuple[State, Info]:
        """Propose one step, and take it or repeat the state."""
        layout = Layout.of(state.position)
        noise, (exponential,) = draw_noise(stream_of(key), 0, 0, layout.size, 1)
        move = layout.unflatten(
            self._scale(noise.astype(jnp.result_type(*jax.tree.leaves(state.position))))
        )
        moved = jax.tree.map(lambda x, dx: x + dx.astype(x.dtype), state.position, move)
        return accept_or_stay(-exponential, state, evaluate(log_density, moved))

    def _scale(self, noise: Array) -> Array:
        factor = jnp.asarray(covariance_factor(self.covariance, len(noise)), noise.dtype)
        return factor * noise if factor.ndim == 1 else matmul(factor, noise)
