"""The one-call sampler."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxboot._backend import is_eager, is_traced
from jaxboot._functions import Function
from jaxboot._inputs import (
    FLOAT64,
    check_dtype,
    check_size,
    default_float,
    home_of,
    namespace,
    whole_number,
)
from jaxboot._layout import Layout, flatten
from jaxboot._mesh import automatic
from jaxboot._settings import entry_point
from jaxboot._summary import warn
from jaxboot.mcmc import _warmup
from jaxboot.mcmc._chains import Chains
from jaxboot.mcmc._driver import Start, finish_run, start_eagerly, start_run
from jaxboot.mcmc._kernel import covariance_factor
from jaxboot.mcmc._model import Model, read_model
from jaxboot.mcmc._target import Density, read_arrays
from jaxboot.random._threefry import Key, stream_of

_MOST_DIMENSIONS = 2**14  # the proposal holds several full matrices


@entry_point
def metropolis(
    key: Key,
    log_density: Callable[..., Any],
    initial: Any = None,
    args: tuple[Any, ...] = (),
    num_chains: int | None = None,
    num_samples: int | None = None,
    num_warmup: int | None = None,
    thin: int = 1,
    jumps: bool = True,
    *,
    initial_per_chain: Any = None,
    resume: Chains | None = None,
    covariance: Any = None,
    target_acceptance: float | None = None,
    dtype: Any = None,
    mesh: Mesh | None = None,
) -> Chains:
    """Sample a density with self-tuning Metropolis, on many chains and with no gradients.

    An eager call warns if the run has not converged.

    Args:
        key: A JAX key or an integer seed. A resumed run goes on with its own.
        log_density: ``log_density(position, *args)``, known up to a constant. With no initial
            position, a NumPyro model that is called as ``model(*args)``.
        initial: One position, any pytree of arrays. Warm-up scatters the chains around it.
        args: Data for the density. New data of the same shape compiles nothing.
        num_chains: 256 by default.
        num_samples: Draws kept from each chain: 1,000 by default, or more with few chains.
        num_warmup: Steps before those: 1,000 by default, or more with few chains or above ten
            dimensions. They are not stored.
        thin: Keep every ``thin``-th step.
        jumps: Mix in independence proposals from a Student-t that warm-up fits.
        initial_per_chain: In place of ``initial``, positions with a leading chain axis.
        resume: An earlier result to go on from, with its tuning. Only new draws are returned.
        covariance: Fixes the proposal, as in ``RandomWalk``. There is then no tuning or jumping.
        target_acceptance: For random-walk moves. By default it falls from 0.44 in one dimension
            towards 0.234.
        dtype: float32 or float64. By default an eager call uses float32 unless that would blur
            the target.
        mesh: A ``jax.sharding.Mesh`` over whose devices the chains are spread.

    >>> def log_density(mu, y):
    ...     return -0.5 * jnp.sum((y - mu) ** 2)
    >>> chains = jb.metropolis(0, log_density, 0.0, args=([1.0, 2.0, 2.0, 3.0],))
    >>> print(f"{chains.samples.mean():.1f} +- {chains.samples.std():.1f}", chains.converged)
    2.0 +- 0.5 True
    """
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, such as args=(data,), not {type(args).__name__}.")
    if sum(start is not None for start in (initial, initial_per_chain, resume)) > 1:
        raise ValueError("Give only one of initial, initial_per_chain and resume.")
    thin = whole_number("thin", thin)
    home = home_of(initial, initial_per_chain, args, resume and resume.samples)
    if resume is None:
        density, positions = _read_target(log_density, args, initial, initial_per_chain, num_chains)
    else:
        fixed = num_warmup or None, covariance, target_acceptance, dtype
        density, positions = _read_resumed(log_density, args, resume, num_chains, fixed)
    density = dataclasses.replace(density, mesh=automatic(mesh))
    size, chains = positions.shape
    whole_number("The dimension of the position", size, most=_MOST_DIMENSIONS)
    default_count = max(1000, 100_000 // chains)
    count = whole_number("num_samples", default_count if num_samples is None else num_samples)
    whole_number("num_samples times thin", count * thin, most=2**30)
    advice = "Raise thin and lower num_samples or num_chains."
    check_size("The draws", count * chains * (density.size_of_a_draw() + 1), 2**30, advice)

    run: Any
    if resume is not None:
        typed, run, settling_steps = None, resume._run, resume._settling_steps
        if not is_traced(run) and int(run.step) + count * thin >= 2**32:
            raise ValueError(
                "A run can take 2**32 steps in all. Start a new one from its last draws."
            )
    else:
        steps, factor, acceptance = _read_tuning(
            positions, num_warmup, covariance, target_acceptance
        )
        scatter = initial_per_chain is None and steps > 0
        start = Start(stream_of(key), positions, scatter, factor, jumps, acceptance, steps, count)
        settling_steps = np.float32((1 - _warmup.SEARCH_SHARE) * start.num_warmup)
        usual, closes_over_tracers = density.inspected(default_float())
        eager = is_eager(vars(start)) and not closes_over_tracers
        check_dtype(dtype, eager)
        if eager:
            dtype = dtype or (FLOAT64 if jax.enable_x64.value else None)
            typed, run = start_eagerly(density, usual, start, dtype)
        else:
            typed = usual if dtype is None else density.inspected(np.dtype(dtype))[0]
            run = start_run(typed, start, np.dtype(dtype or default_float()), strict=True)

    result = finish_run(density, typed, run, count, thin, settling_steps, home)
    if not is_traced(result) and not result.converged:
        warn(result.verdict())
    return result


def _read_target(
    log_density: Any, args: tuple[Any, ...], initial: Any, per_chain: Any, num_chains: int | None
) -> tuple[Density, Any]:
    """The density, and a column for each chain's start."""
    chains = whole_number("num_chains", 256 if num_chains is None else num_chains)
    if initial is None and per_chain is None:
        # A model's integers are usually the sizes of plates, which cannot be traced.
        model = read_model(Function.of(log_density, *read_arrays("args", args, integers=False)))
        return model, np.broadcast_to(0.0, (model.layout.size, chains))
    leading = int(per_chain is not None)
    tree = read_arrays("initial", per_chain if leading else initial)
    tree = tree if is_traced(tree) else jax.tree.map(np.asarray, tree)
    if leading:
        counts = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(tree)}
        if len(counts) != 1 or () in counts or (num_chains and counts != {(chains,)}):
            raise ValueError(
                "Every array of initial_per_chain needs a leading axis with an entry for each "
                f"chain, but their shapes are {Layout.of(tree).shapes}."
            )
    layout = Layout.of(tree, leading)
    if layout.size == 0:
        raise ValueError("The initial position is empty.")
    rows = flatten(tree, default_float() if is_traced(tree) else FLOAT64, leading)
    if not is_traced(rows) and not np.isfinite(rows).all():
        raise ValueError("The initial position holds NaN or an infinite value.")
    positions = (
        rows.T if leading else namespace(rows).broadcast_to(rows[:, None], (len(rows), chains))
    )
    return Density(Function.of(log_density, *read_arrays("args", args)), layout), positions


def _read_tuning(
    positions: Any, num_warmup: int | None, covariance: Any, acceptance: Any
) -> tuple[int, Any, Any]:
    """The steps of warm-up, the factor of a fixed covariance, and the acceptance rate to aim at."""
    size, chains = positions.shape
    default_steps = _warmup.default_steps(size, chains)
    steps = whole_number("num_warmup", default_steps if num_warmup is None else num_warmup, least=0)
    factor = None
    if covariance is not None:
        if acceptance is not None:
            raise ValueError("A fixed covariance is not tuned, so it takes no target_acceptance.")
        factor = covariance_factor(covariance, size)
        factor = namespace(factor).diag(factor) if factor.ndim == 1 else factor
    elif steps == 0:
        raise ValueError("With num_warmup=0 nothing is tuned, so pass a covariance.")
    if acceptance is None:
        acceptance = _warmup.default_acceptance(size)
    if not is_traced(acceptance) and not 0 < acceptance < 1:
        raise ValueError(f"target_acceptance must be between 0 and 1, not {acceptance}.")
    return steps, factor, acceptance


def _read_resumed(
    log_density: Any, args: tuple[Any, ...], resume: Chains, num_chains: int | None, fixed: tuple
) -> tuple[Density, Any]:
    earlier, positions = resume._density, resume._run.state.position
    if any(option is not None for option in fixed) or num_chains not in (None, positions.shape[1]):
        raise ValueError(
            "A resumed run keeps its chains and tuning, so leave out num_chains, num_warmup, "
            "covariance, target_acceptance and dtype."
        )
    data = read_arrays("args", args, not isinstance(earlier, Model)) or earlier.function.unpack()[1]
    return dataclasses.replace(earlier, function=Function.of(log_density, *data)), positions
