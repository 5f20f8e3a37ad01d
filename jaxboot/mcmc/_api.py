"""The one-call sampler."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxboot._core.arrays import as_numbers
from jaxboot._core.functions import Function
from jaxboot._core.mode import Mode, automatic, home_of
from jaxboot._core.options import check_size, require, whole_number
from jaxboot._core.report import warn
from jaxboot._core.settings import entry_point
from jaxboot._core.trees import Layout, flatten
from jaxboot._core.types import (
    FLOAT64,
    AnyArray,
    Data,
    PyTree,
    UserFunction,
    default_float,
    is_traced,
    namespace,
)
from jaxboot.mcmc._chains import Chains
from jaxboot.mcmc._driver import Start, resumed, sampled, warmed_up
from jaxboot.mcmc._moves import Jump, Move, RandomWalk, covariance_factor
from jaxboot.mcmc._numpyro import Model, read_model
from jaxboot.mcmc._target import Density, read_arrays
from jaxboot.mcmc._warmup import SEARCH_SHARE, default_acceptance, default_steps
from jaxboot.random import Key, stream_of

_MAX_DIMENSIONS = 2**14  # the proposal holds several full matrices


@entry_point
def metropolis(
    key: Key,
    log_density: UserFunction,
    initial: PyTree = None,
    args: tuple[Data, ...] = (),
    num_chains: int | None = None,
    num_samples: int | None = None,
    num_warmup: int | None = None,
    thin: int = 1,
    jumps: bool | None = None,
    *,
    initial_per_chain: PyTree = None,
    resume: Chains | None = None,
    covariance: Data = None,
    moves: Move | Sequence[Move] | None = None,
    target_acceptance: float | None = None,
    dtype: DTypeLike | None = None,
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
        jumps: Mix in independence proposals from a Student-t that warm-up fits, unless false.
        initial_per_chain: In place of ``initial``, positions with a leading chain axis.
        resume: An earlier result to go on from, with its tuning. Only new draws are returned.
        covariance: Fixes the proposal, as in ``RandomWalk``. There is then no tuning or jumping.
        moves: Instances of ``jb.mcmc.Move`` that take turns, in place of the walk and the jump.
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
        fixed = num_warmup or None, covariance, moves, target_acceptance, dtype
        density, positions = _read_resumed(log_density, args, resume, num_chains, fixed)
    density = density._replace(mesh=None if mesh is None else automatic(mesh))
    size, chains = positions.shape
    whole_number("The dimension of the position", size, most=_MAX_DIMENSIONS)
    default_count = max(1000, 100_000 // chains)
    count = whole_number("num_samples", default_count if num_samples is None else num_samples)
    whole_number("num_samples times thin", count * thin, most=2**30)
    advice = "Raise thin and lower num_samples or num_chains."
    check_size("The draws", count * chains * (density.size_of_a_draw() + 1), 2**30, advice)

    if resume is not None:
        mode = Mode.of(density, resume._run, home=home, mesh=mesh)
        run, settling_steps = resume._run, resume._settling_steps
        require(
            run.step < np.uint32(2**32 - count * thin),
            "A run can take 2**32 steps in all. Start a new one from its last draws.",
        )
        typed, run, mode = resumed(density, run, mode)
    else:
        steps, acceptance = _read_tuning(size, chains, num_warmup, target_acceptance)
        chosen, factor = _read_moves(size, moves, jumps, covariance, steps, target_acceptance)
        scatter = initial_per_chain is None and steps > 0
        start = Start(stream_of(key), positions, scatter, chosen, factor, acceptance, steps, count)
        mode = Mode.of(density, start, home=home, dtype=dtype, mesh=mesh)
        settling_steps = np.float32((1 - SEARCH_SHARE) * steps)
        typed, run, mode = warmed_up(density, start, mode)

    result = sampled(density, typed, run, mode, count, thin, settling_steps)
    if mode.eager and not result.converged:
        warn(result.verdict())
    return result


def _read_target(
    log_density: UserFunction,
    args: tuple[Data, ...],
    initial: PyTree,
    per_chain: PyTree,
    num_chains: int | None,
) -> tuple[Density, AnyArray]:
    """The density, and a column for each chain's start."""
    chains = whole_number("num_chains", 256 if num_chains is None else num_chains)
    if initial is None and per_chain is None:
        # A model's integers are usually the sizes of plates, which cannot be traced.
        model = read_model(Function.of(log_density, *read_arrays("args", args, integers=False)))
        return model, np.broadcast_to(0.0, (model.layout.size, chains))
    leading = int(per_chain is not None)
    tree = read_arrays("initial", per_chain if leading else initial)
    traced = is_traced(tree)
    tree = tree if traced else jax.tree.map(np.asarray, tree)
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
    rows = flatten(tree, default_float() if traced else FLOAT64, leading)
    require((abs(rows) < np.inf).all(), "The initial position holds NaN or an infinite value.")
    positions = (
        rows.T if leading else namespace(rows).broadcast_to(rows[:, None], (len(rows), chains))
    )
    return Density(Function.of(log_density, *read_arrays("args", args)), layout), positions


def _read_tuning(
    size: int, chains: int, num_warmup: int | None, acceptance: AnyArray
) -> tuple[int, AnyArray]:
    """The steps of warm-up, and the acceptance rate to aim at."""
    steps = default_steps(size, chains) if num_warmup is None else num_warmup
    acceptance = default_acceptance(size) if acceptance is None else acceptance
    require(
        (acceptance > 0) & (acceptance < 1),
        lambda: f"target_acceptance must be between 0 and 1, not {acceptance}.",
    )
    return whole_number("num_warmup", steps, least=0), acceptance


def _read_moves(
    size: int,
    moves: Move | Sequence[Move] | None,
    jumps: bool | None,
    covariance: Data,
    steps: int,
    acceptance: AnyArray,
) -> tuple[tuple[Move, ...], AnyArray]:
    """With the factor of a fixed covariance, if one was given."""
    factor = None
    if moves is not None:
        if jumps is not None or covariance is not None:
            raise ValueError("moves replaces the default ones, so leave out jumps and covariance.")
        moves = moves if isinstance(moves, list | tuple) else [moves]  # type: ignore[list-item]
        if not moves or not all(isinstance(move, Move) for move in moves):
            raise TypeError(f"moves must hold instances of jb.mcmc.Move, not {moves!r}.")
    elif covariance is not None:
        factor = covariance_factor(covariance, size)
        factor = namespace(factor).diag(factor) if factor.ndim == 1 else factor
        moves = [RandomWalk(as_numbers("covariance", covariance))]
    else:
        moves = [RandomWalk(), Jump()] if jumps is None or jumps else [RandomWalk()]
    adapts = any(move.adapts for move in moves)
    if acceptance is not None and not adapts:
        raise ValueError(
            "A fixed covariance or move is not tuned, so it takes no target_acceptance."
        )
    if adapts and steps == 0:
        raise ValueError("With num_warmup=0 nothing is tuned, so pass a covariance.")
    return tuple(move.sized(size) for move in moves), factor


def _read_resumed(
    log_density: UserFunction,
    args: tuple[Data, ...],
    resume: Chains,
    num_chains: int | None,
    fixed: tuple,
) -> tuple[Density, AnyArray]:
    earlier, positions = resume._density, resume._run.state.position
    if any(option is not None for option in fixed) or num_chains not in (None, positions.shape[1]):
        raise ValueError(
            "A resumed run keeps its chains and tuning, so leave out num_chains, num_warmup, "
            "covariance, moves, target_acceptance and dtype."
        )
    data = read_arrays("args", args, not isinstance(earlier, Model)) or earlier.function.unpack()[1]
    return earlier._replace(function=Function.of(log_density, *data)), positions
