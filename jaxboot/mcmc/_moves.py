"""Moves, which propose new positions, and the Metropolis-Hastings rule that accepts them.

``RandomWalk`` takes Gaussian steps, ``Jump`` is an independence sampler, and ``Hop`` changes a
discrete parameter. A move sees the chains as flat columns of unbounded coordinates, with axes
(coordinate, chain). One that *adapts* is given a ``Fit``: the mean and the Cholesky factor of the
covariance that warm-up has estimated. To *whiten* is to map that fit to mean 0 and unit covariance.

The sampler calls a move's ``_sized`` once, before warm-up, and its ``adapt`` and ``propose`` at
each step that is its turn. ``noise`` gives a move fresh random numbers at each call, with the
chains on the last axis, and its length is the number of chains.
"""

from collections.abc import Callable
from dataclasses import field
from typing import ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.settings import entry_point
from jaxboot._core.execution.tiles import add_up
from jaxboot._core.functions.bound import Function
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import check_positive
from jaxboot._core.tree import Layout, Tree
from jaxboot._core.types import (
    AnyArray,
    Data,
    Numbers,
    OptionalArray,
    PyTree,
    float_type,
    is_traced,
    namespace,
)
from jaxboot.mcmc.target.labels import aligned_covariance, parameter_names
from jaxboot.mcmc.target.space import Space
from jaxboot.mcmc.warmup.mixture import (
    STUDENT_DF,
    Fit,
    log_student,
    matrix_times_columns,
    squared_length,
)
from jaxboot.random import Address, Key, Noise, Purpose, stream_of, to_exponential, to_normal

LogDensity = Callable[[PyTree], Array]

FEW_FOR_A_JUMP = 16  # in more dimensions than this, a jump redraws only part of a position


class State(NamedTuple):
    """A position, which is any pytree of arrays, and its log density."""

    position: PyTree
    log_density: AnyArray

    def of_chains(self, sources: AnyArray | slice) -> "State":
        """Return the chains at these indices, from a state that has a column for each chain.

        Warm-up restarts chains as copies of others by this, so an index may repeat.
        """
        return State(self.position[:, sources], self.log_density[sources])


class Info(NamedTuple):
    """What became of a proposal. An invalid one had a log density of NaN or +inf."""

    accepted: AnyArray
    invalid: AnyArray


def accept_or_stay(threshold: Array, state: State, proposal: State) -> tuple[State, Info]:
    """Move if the log density gains more than ``threshold``; otherwise repeat the state.

    This is the Metropolis-Hastings rule, when the threshold is the log of a uniform number less
    Hastings' correction. It serves one chain, or many along the last axis.
    """
    invalid = ~(proposal.log_density < jnp.inf)
    accepted = ~invalid & (proposal.log_density - state.log_density > threshold)

    def choose(new: Array, old: Array) -> Array:
        return jnp.where(lax.broadcast_to_rank(accepted, new.ndim), new, old)

    return jax.tree.map(choose, proposal, state), Info(accepted, invalid)


def one_number(value: PyTree) -> AnyArray:
    """Return what a user's log density gave, or refuse it if it is not a scalar.

    The usual mistake is a term for each observation, which would otherwise fail obscurely later.
    """
    if isinstance(value, tuple | list | dict) or value is None or np.shape(value) != ():
        returned = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
        raise ValueError(f"log_density must return one number, not {returned}. Sum its terms.")
    return value


def state_at(log_density: LogDensity, position: PyTree) -> State:
    """Evaluate the log density at one position, as a float, and return the two together.

    Both the sampler's traced densities and ``RandomWalk.step`` call the user's function through
    this. ``Function.of`` only wraps that function as a pytree.
    """
    value = one_number(Function.of(log_density)(position))
    return State(position, jnp.asarray(value, jnp.result_type(value, 1.0)))


def check_start(log_density: AnyArray) -> None:
    """Refuse starting log densities that are not finite. Traced ones cannot be checked.

    A proposal is judged by its gain over the current log density, which must therefore be finite.
    """
    if not is_traced(log_density) and not np.isfinite(log_density).all():
        values = np.ravel(log_density)
        chain = f" of chain {np.isfinite(values).argmin()}" if len(values) > 1 else ""
        raise ValueError(
            f"The log density is {values[~np.isfinite(values)][0]} at the initial position{chain}. "
            "Start where it is finite, and check the data for NaN."
        )


def covariance_factor(covariance: Data, size: int) -> AnyArray:
    """Check a covariance, and return its square root.

    That is a vector of standard deviations for a scalar or diagonal one, and otherwise the lower
    Cholesky factor.
    """
    matrix = as_numbers("covariance", covariance)
    if matrix.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"The position has {size} numbers, so covariance must have shape (), ({size},) or "
            f"({size}, {size}), not {matrix.shape}."
        )
    xp = namespace(matrix)
    matrix = matrix.astype(float_type(matrix))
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


class Proposal(NamedTuple):
    """Where each chain might go, and Hastings' correction: log q(old | new) - log q(new | old)."""

    position: Array
    log_correction: Numbers = 0.0


class Move(Tree):
    """A way to propose new positions. Subclass it, and pass instances as ``moves=``.

    Moves take turns, and ``jb.metropolis`` accepts or rejects what they propose. A subclass is a
    frozen dataclass; new values of its ``int``, ``bool`` and ``str`` fields compile again.

    >>> class Box(jb.mcmc.Move):
    ...     def propose(self, noise, position, log_density):
    ...         return jb.mcmc.Proposal(position + 6 * (noise.uniform(position.shape) - 0.5))
    >>> round(float(jb.metropolis(0, lambda x: -x * x / 2, 0.0, moves=[Box()]).samples.std()), 1)
    1.0
    """

    is_jump: ClassVar[bool] = False
    """Whether it ignores the current position. Warm-up chooses what share of steps jumps get."""

    def propose(self, noise: Noise, position: Array, log_density: LogDensity) -> Proposal:
        """Return a ``Proposal`` for every chain, made with random numbers from ``noise``.

        ``position`` has a flat column for each chain, and ``log_density`` takes such columns.
        """
        raise NotImplementedError(f"{type(self).__name__} must define propose.")

    def adapt(self, fit: Fit) -> "Move":
        """Return this move, tuned to the fit. It is called before each proposal."""
        return self

    @property
    def _adapts(self) -> bool:
        """Whether the move uses warm-up's fit, as any does that overrides ``adapt``.

        The sampler gives a fit only to such moves, and tunes the step size only on their steps.
        """
        return type(self).adapt is not Move.adapt

    def _sized(self, size: int) -> "Move":
        """Return this move, checked and made ready, once, for positions of ``size`` numbers.

        Most need nothing. A fixed random walk factors its covariance here, and not at every step.
        """
        return self


class Jump(Move):
    """Independent draws from a Student-t that warm-up fits to the chains."""

    fit: Fit | None = field(default=None, kw_only=True, repr=False)
    # How much of a position is drawn afresh. In many dimensions a whole draw is seldom accepted.
    _refresh: OptionalArray = field(default=None, kw_only=True, repr=False)
    is_jump = True

    def adapt(self, fit: Fit) -> Move:
        """Override ``Move.adapt`` to keep the fit, whose centre and shape the Student-t takes."""
        return self._replace(fit=fit)

    def _sized(self, size: int) -> Move:
        """Override ``Move._sized`` to give warm-up a ``_refresh`` to tune, in many dimensions."""
        return self._replace(_refresh=np.float32(1)) if size > FEW_FOR_A_JUMP else self

    def propose(self, noise: Noise, position: Array, log_density: LogDensity) -> Proposal:
        """Draw from the Student-t, with the ratio of its densities as Hastings' correction."""
        fit = cast(Fit, self.fit)
        size, num_chains = position.shape
        old = fit.whiten(position)
        normal = noise.normal(position.shape).astype(position.dtype)
        # A Student-t is a normal over the root of a chi-squared, which is twice a sum of
        # exponentials. With df - 1 on top, its covariance is 7/6 of the fitted one.
        exponentials = noise.exponential((STUDENT_DF // 2, num_chains)).astype(position.dtype)
        # ``STUDENT_DF`` is 8, and ``add_up`` sums over the first axis.
        chi_squared = 2 * add_up(exponentials)
        new = jnp.sqrt((STUDENT_DF - 1) / chi_squared)[None] * normal
        if self._refresh is not None:
            new = jnp.where(self._refresh < 1, self._crank_nicolson(noise, old, normal), new)
        # These are log densities up to a constant, which cancels in the correction.
        forward = log_student(size, squared_length(new))
        backward = log_student(size, squared_length(old))
        return Proposal(matrix_times_columns(fit.factor, new) + fit.centre, backward - forward)

    def _crank_nicolson(self, noise: Noise, old: Array, normal: Array) -> Array:
        """Keep part of a whitened position, in a step that leaves the Student-t as it is.

        This is the preconditioned Crank-Nicolson step of Cotter and others (2013). A Student-t is
        a normal with a random variance, which is drawn from its inverse gamma given the position.
        """
        shape = jnp.full(1, (STUDENT_DF + len(old)) / 2, old.dtype)
        variance = (STUDENT_DF - 1 + squared_length(old)) / (2 * noise.gamma(shape))
        refresh = jnp.asarray(self._refresh, old.dtype)
        return jnp.sqrt(1 - refresh**2) * old + refresh * jnp.sqrt(variance)[None] * normal


class Hop(Move):
    """Changes one discrete number: to a neighbour, or half the time to any value between bounds.

    A whole number is sampled as a real one in the unit cell around it. The step is symmetric in
    those reals, so Hastings' correction is only the Jacobian of their map to coordinates.
    """

    space: Space

    def propose(self, noise: Noise, position: Array, log_density: LogDensity) -> Proposal:
        """Change one discrete number of each chain, chosen at random, and keep the reals.

        A random walk's steps may be too short ever to leave a cell, so any target with discrete
        parameters gets this move too. ``space`` maps rows of coordinates to values and back, and
        its ``log_slopes`` are the terms of the log Jacobian. A number is *boxed* if it has two
        finite bounds. A proposal that passes a bound is rejected.
        """
        space = self.space
        discrete = space.discrete
        rows = position.T
        pick, way = noise.uniform((2, len(noise)))[..., None].astype(rows.dtype)
        # ``pick`` chooses one of the discrete numbers, with equal chances.
        is_chosen = discrete & (discrete.cumsum() == jnp.ceil(pick * discrete.sum()))

        # Between two bounds the values form a ring. There the upper half of ``way`` is a step of
        # any length. Otherwise ``way`` gives a step of 1 or -1, with equal chances.
        low = jnp.where(space.is_boxed, space.low, 0)
        num_values = jnp.where(space.is_boxed, space.high - low + 1, 2)
        old = space.values(rows)
        any_step = jnp.ceil((2 * way - 1) * (num_values - 1))
        unit_step = 2 * (way % 0.5 < 0.25) - 1
        new = old + jnp.where(space.is_boxed & (way > 0.5), any_step, unit_step)
        new = jnp.where(space.is_boxed, low + (new - low) % num_values, new)

        # The density is flat over a cell, so every number may take a fresh place in its own.
        place = noise.uniform(position.shape).T.astype(rows.dtype) - 0.5
        reals = jnp.where(is_chosen, new, old) + place
        moved = jnp.where(discrete, space.coordinates(reals), rows)
        inside = jnp.isfinite(moved).all(1)
        correction = (space.log_slopes(rows) - space.log_slopes(moved)).sum(1)
        return Proposal(
            jnp.where(inside, moved.T, position), jnp.where(inside, correction, -jnp.inf)
        )


class RandomWalk(Move):
    """Gaussian steps, for ``moves=`` or, by ``init`` and ``step``, your own ``scan`` and ``vmap``.

    The ``covariance`` of a step is one variance, a variance for each number in the flattened
    position, or a full matrix. As one of ``moves=`` it may have none, and warm-up then tunes it.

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

    covariance: Data = None
    _factor: OptionalArray = field(default=None, kw_only=True, repr=False)
    _scale: OptionalArray = field(default=None, kw_only=True, repr=False)

    @property
    def _adapts(self) -> bool:
        """Override ``Move._adapts``, so that warm-up tunes only a walk with no fixed covariance."""
        return self.covariance is None

    def _sized(self, size: int) -> Move:
        """Override ``Move._sized`` to factor a fixed covariance once, so that no step has to."""
        if self._adapts:
            return self
        return self._replace(_factor=covariance_factor(self.covariance, size))

    def adapt(self, fit: Fit) -> Move:
        """Take the fit's shape and each chain's tuned step size, unless the covariance is fixed."""
        return self._replace(_factor=fit.factor, _scale=fit.scale) if self._adapts else self

    def propose(self, noise: Noise, position: Array, log_density: LogDensity) -> Proposal:
        """Add a Gaussian step, which is symmetric, so the acceptance ratio needs no correction."""
        step = _coloured(self._factor, noise.normal(position.shape).astype(position.dtype))
        return Proposal(position + (step if self._scale is None else self._scale[None] * step))

    @entry_point
    def init(self, position: PyTree, log_density: LogDensity) -> State:
        """Return the state at ``position``, where the log density must be finite."""
        arrays = jax.tree.map(jnp.asarray, position)
        state = state_at(log_density, jax.tree.map(lambda x: x.astype(float_type(x)), arrays))
        check_start(state.log_density)
        return state

    @entry_point
    def step(self, key: Key, state: State, log_density: LogDensity) -> tuple[State, Info]:
        """Propose one step, and take it or repeat the state."""
        layout = Layout.of(state.position)
        arrays = jax.tree.leaves(state.position)
        normal, exponential = _noise_of_one_step(stream_of(key), layout.size)
        # A labelled covariance is put in the order of the flattened position.
        covariance = aligned_covariance(self.covariance, parameter_names(state.position, layout))
        factor = covariance_factor(covariance, layout.size)
        move = layout.unflatten(_coloured(factor, normal.astype(jnp.result_type(*arrays))))
        moved = jax.tree.map(lambda x, dx: x + dx.astype(x.dtype), state.position, move)
        # Minus an exponential is the log of a uniform number.
        return accept_or_stay(-exponential, state, state_at(log_density, moved))


def _noise_of_one_step(stream: AnyArray, size: int) -> tuple[Array, Array]:
    """Return ``size`` standard normals for a step, and one exponential to decide on its acceptance.

    ``RandomWalk.step`` uses these, and ``stream`` is its key. They come from one hash, since under
    the user's ``vmap`` each would cost a pass.
    """
    column = lax.iota(jnp.uint32, size + 1)
    # Each column of the hash gives four random words. Box-Muller makes a normal of two.
    radius, angle, _, _ = Address(stream, 0, column).words(Purpose.NORMAL)
    noise = jnp.where(column < size, to_normal(radius, angle), to_exponential(radius))
    return noise[:size], noise[size]


def _coloured(factor: AnyArray, normal: Array) -> AnyArray:
    """Give standard normals the covariance with the root ``factor``, a vector or a matrix.

    This makes a random walk's step. ``normal`` has axes (coordinate,) or (coordinate, chain).
    """
    factor = jnp.asarray(factor, normal.dtype)
    return (factor * normal.T).T if factor.ndim == 1 else matrix_times_columns(factor, normal)
