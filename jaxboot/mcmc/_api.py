"""``jb.metropolis``, the one-call sampler.

This module checks the user's options, fills in their defaults, and hands them as a ``SamplingPlan``
to the *driver*, which warms up and samples. A *move* is a way to propose positions. A *jump* is an
independence proposal from the mixture that warm-up fits, and a density *on the host* is called in
plain Python, one step at a time.

An *attempt* is a warm-up and then sampling. A density's trace is *faithful* if it agrees with plain
calls. If it proves not to be, the call is made again with the density marked ``InPython``, which
sends it to the host.
"""

import numbers
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

import jaxboot.mcmc._driver as _driver
from jaxboot._core.archive import PathLike
from jaxboot._core.execution.mode import Mode, home_of, with_automatic_axes
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.columns import is_table
from jaxboot._core.inputs.options import check_size, require, whole_number
from jaxboot._core.printing import warn
from jaxboot._core.types import (
    Data,
    Numbers,
    OptionalArray,
    PyTree,
    UserFunction,
    is_traced,
    namespace,
)
from jaxboot.mcmc._attempts import SamplingPlan
from jaxboot.mcmc._checkpoint import ran_on_the_host
from jaxboot.mcmc._moves import FEW_FOR_A_JUMP, Hop, Jump, Move, RandomWalk, covariance_factor
from jaxboot.mcmc.output.chains import Chains
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.labels import aligned_covariance, parameter_names
from jaxboot.mcmc.target.reading import InPython, is_same, read_again, read_target
from jaxboot.mcmc.target.space import Discrete, Periodic
from jaxboot.mcmc.warmup.schedule import default_acceptance, default_steps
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
    thin: int | None = None,
    jumps: bool | None = None,
    *,
    bounds: tuple[PyTree, PyTree] | None = None,
    discrete: Discrete = False,
    periodic: Periodic = False,
    effort: float = 16,
    checkpoint: PathLike | None = None,
    initial_per_chain: PyTree = None,
    resume: Chains | None = None,
    covariance: Data = None,
    moves: Move | Sequence[Move] | None = None,
    target_acceptance: float | None = None,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
) -> Chains:
    """Sample a density with self-tuning Metropolis, on many chains and with no gradients.

    Warm-up searches for modes and fits a mixture to them. Random-walk steps then take turns with
    jumps from that mixture, as in Pompe, Holmes and Łatuszyński (2020). An eager call that has not
    converged does more of what it lacks, and warns if that is still not enough.

    Args:
        key: A JAX key or an integer seed. A resumed run goes on with its own.
        log_density: ``log_density(position, *args)``, known up to a constant, or a NumPyro model
            that is called as ``model(*args)``. A density that JAX cannot trace faithfully runs
            on the host.
        initial: One position, any pytree of arrays. Warm-up scatters the chains around it. A
            model needs none, and takes a dict with values for any of its parameters.
        args: Data for the density. New data of the same shape compiles nothing.
        num_chains: 256 by default, 64 for a costly density, or 32 on the host.
        num_samples: Draws kept from each chain: 1,000 by default, 500 for a costly density or on
            the host, and more with few chains.
        num_warmup: Steps before those, which are not stored. By default there are as many at
            first, or more with few chains or many parameters.
        thin: Keep every ``thin``-th step. By default that is every one at first. It does not grow
            if this or ``num_samples`` is given.
        jumps: Mix in independence proposals from the fitted mixture, unless false.
        bounds: ``(low, high)``, each a number or shaped like ``initial``. None, or an entry that a
            dict leaves out, is no bound. They truncate the density, and add no prior.
        discrete: The names of the entries of ``initial`` that are whole numbers, or True for all.
            Booleans always are.
        periodic: The names of the parameters that wrap round between their bounds, such as phases.
        effort: The most work that it may do, in first attempts. With 1 it never repeats one.
        checkpoint: A file in which to keep the run's progress. The same call goes on from there.
        initial_per_chain: In place of ``initial``, positions with a leading chain axis.
        resume: An earlier result to go on from, with its tuning. Only new draws are returned.
        covariance: Fixes the proposal, as in ``RandomWalk``. There is then no tuning or jumping.
        moves: Instances of ``jb.mcmc.Move`` that take turns, in place of the walk and the jump.
        target_acceptance: For random-walk moves. By default it falls from 0.44 in one dimension
            towards 0.234.
        dtype: float32 or float64. By default an eager call uses float32 unless that would blur
            the target.
        mesh: A ``jax.sharding.Mesh`` over whose devices the chains are spread.

    Returns:
        The draws, with their modes, their diagnostics and a verdict.

    >>> def log_density(mu, y):
    ...     return -0.5 * jnp.sum((y - mu) ** 2)
    >>> chains = jb.metropolis(0, log_density, 0.0, args=([1.0, 2.0, 2.0, 3.0],))
    >>> print(f"{chains.samples.mean():.1f} +- {chains.samples.std():.1f}", chains.converged)
    2.0 +- 0.5 True
    """
    arguments = dict(locals())  # to make the same call again, if the density needs the host
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, such as args=(data,), not {type(args).__name__}.")
    if sum(start is not None for start in (initial, initial_per_chain, resume)) > 1:
        raise ValueError("Give only one of initial, initial_per_chain and resume.")
    may_thin_more = thin is None and num_samples is None
    thin = whole_number("thin", 1 if thin is None else thin)
    if isinstance(effort, bool) or not isinstance(effort, numbers.Real) or not 1 <= effort < np.inf:
        raise ValueError(f"effort must be a number of first attempts, 1 or more, not {effort!r}.")
    # The results go to the device of the user's JAX arrays, if there are any.
    home = home_of(initial, initial_per_chain, args, resume and resume.samples)
    if num_chains is not None:
        num_chains = whole_number("num_chains", num_chains)
    if resume is None:
        density, positions = read_target(
            key,
            log_density,
            args,
            initial,
            initial_per_chain,
            num_chains,
            bounds,
            discrete,
            periodic,
        )
        if not density.on_host and density.has_host_form and ran_on_the_host(checkpoint):
            return metropolis(**arguments | {"log_density": InPython(log_density)})
    else:
        fixed_options = (
            num_warmup or None,
            covariance,
            moves,
            target_acceptance,
            dtype,
            bounds,
            discrete or None,
            periodic or None,
            checkpoint,
        )
        _check_resumed(resume, num_chains, jumps, fixed_options)
        density = read_again(resume._density, log_density, args)
        positions = resume._run.state.position
    if density.on_host and mesh is not None:
        raise ValueError("A density that runs on the host cannot use a mesh.")
    # ``with_automatic_axes`` leaves it to the compiler to place arrays on the mesh's devices.
    density = density._replace(mesh=None if mesh is None else with_automatic_axes(mesh))
    size, chains = positions.shape
    whole_number("The dimension of the position", size, most=_MAX_DIMENSIONS)
    count = _read_num_samples(density, chains, num_samples, thin)

    if resume is not None:
        # A ``Mode`` says whether the call is eager, and in what dtype and where it runs.
        mode = Mode.of(density, resume._run, home=home, mesh=mesh)
        # This refuses a run whose steps would outgrow their 32-bit numbers.
        resume._check_room_for(count * thin)
        result = _driver.resume(
            density, resume, mode, is_same(density, resume._density), count, thin
        )
    else:
        has_default_jumps = jumps is not False and moves is None
        steps, acceptance = _read_tuning(
            density, chains, num_warmup, target_acceptance, has_default_jumps
        )
        start = initial if initial_per_chain is None else initial_per_chain
        names = parameter_names(start, density.layout)
        chosen, factor = _read_moves(
            size, names, moves, jumps, covariance, steps, target_acceptance
        )
        if density.space.discrete.any():
            # A hop is a move that changes one whole number.
            chosen += (Hop(density.space),)
        plan = SamplingPlan(
            stream=stream_of(key),
            positions=positions,
            scatter=initial_per_chain is None and steps > 0,
            moves=chosen,
            factor=factor,
            acceptance=acceptance,
            num_warmup=steps,
            num_samples=count,
            thin=thin,
            effort=float(effort),
            may_warm_up_more=num_warmup is None,
            may_thin_more=may_thin_more,
        )
        mode = Mode.of(density, plan, home=home, dtype=dtype, mesh=mesh)
        try:
            result = _driver.run(density, plan, mode, checkpoint)
        except _driver.NeedsTheHost:
            result = None
        except (LookupError, AttributeError) as error:
            # A function from ``jb.on_host`` counts as noisy, and gets its data frames as they are.
            if not density.noisy and any(map(is_table, args)):
                error.add_note(
                    "A DataFrame in args reaches log_density as a 2-D array. Pass dict(frame) for "
                    "its columns by name, or jb.on_host(log_density) for the frame itself."
                )
            raise
        if result is None:
            if checkpoint is not None:  # which holds the progress of the unfaithful trace
                Path(checkpoint).unlink(missing_ok=True)
            return metropolis(**arguments | {"log_density": InPython(log_density)})

    if not is_traced(result.converged) and not result.converged:
        warn(result.verdict())
    return result


def _read_num_samples(density: Density, chains: int, num_samples: int | None, thin: int) -> int:
    """Return the draws to keep from each chain, or refuse more than can be counted or held.

    The defaults give few chains more draws each, so that the total stays large enough. Steps are
    counted in 32 bits, and each draw is stored with its log density. A density that is slow to
    evaluate gets fewer draws.
    """
    if num_samples is None and density.is_costly:
        num_samples = max(500, 16_000 // chains)
    elif num_samples is None:
        num_samples = max(1000, 100_000 // chains)
    count = whole_number("num_samples", num_samples)
    whole_number("num_samples times thin", count * thin, most=2**30)
    advice = "Raise thin and lower num_samples or num_chains."
    check_size("The draws", count * chains * (density.size_of_a_draw() + 1), 2**30, advice)
    return count


def _read_tuning(
    density: Density, chains: int, num_warmup: int | None, acceptance: OptionalArray, jumps: bool
) -> tuple[int, Numbers]:
    """Return the steps of warm-up and the acceptance rate to aim at, checked or by default.

    ``jumps`` says whether the default jump is among the moves. In many dimensions it redraws only
    part of a position, which mends a rough fit sooner and so shortens the default warm-up.
    """
    has_partial_jumps = jumps and density.layout.size > FEW_FOR_A_JUMP
    steps = default_steps(density, chains, has_partial_jumps) if num_warmup is None else num_warmup
    acceptance = default_acceptance(density.layout.size) if acceptance is None else acceptance
    require(
        (acceptance > 0) & (acceptance < 1),
        lambda: f"target_acceptance must be between 0 and 1, not {acceptance}.",
    )
    return whole_number("num_warmup", steps, least=0), acceptance


def _read_moves(
    size: int,
    names: Sequence[str] | None,
    moves: Move | Sequence[Move] | None,
    jumps: bool | None,
    covariance: Data,
    steps: int,
    acceptance: OptionalArray,
) -> tuple[tuple[Move, ...], OptionalArray]:
    """Return the moves that the options ask for, and the Cholesky factor of ``covariance`` or None.

    ``size`` and ``names`` describe the parameters, and ``steps`` is the length of warm-up. A move
    ``_adapts`` if warm-up tunes it, and its ``_sized`` prepares it for ``size`` parameters.
    """
    factor = None
    if moves is not None:
        if jumps is not None or covariance is not None:
            raise ValueError("moves replaces the default ones, so leave out jumps and covariance.")
        moves = moves if isinstance(moves, list | tuple) else [moves]  # type: ignore[list-item]
        if not moves or not all(isinstance(move, Move) for move in moves):
            raise TypeError(f"moves must hold instances of jb.mcmc.Move, not {moves!r}.")
        moves = [_aligned(move, names) for move in moves]
    elif covariance is not None:
        covariance = aligned_covariance(covariance, names)
        factor = covariance_factor(covariance, size)
        factor = namespace(factor).diag(factor) if factor.ndim == 1 else factor
        moves = [RandomWalk(as_numbers("covariance", covariance))]
    else:
        moves = [RandomWalk(), Jump()] if jumps is None or jumps else [RandomWalk()]
    adapts = any(move._adapts for move in moves)
    if acceptance is not None and not adapts:
        raise ValueError(
            "A fixed covariance or move is not tuned, so it takes no target_acceptance."
        )
    if adapts and steps == 0:
        raise ValueError("With num_warmup=0 nothing is tuned, so pass a covariance.")
    return tuple(move._sized(size) for move in moves), factor


def _aligned(move: Move, names: Sequence[str] | None) -> Move:
    """Put a random walk's labelled covariance in the order of the parameters' ``names``.

    A table in another order would otherwise give each parameter another's variance. Any other move
    is returned as it is.
    """
    if not isinstance(move, RandomWalk) or not is_table(move.covariance):
        return move
    covariance = as_numbers("covariance", aligned_covariance(move.covariance, names))
    return move._replace(covariance=covariance)


def _check_resumed(
    resume: Chains, num_chains: int | None, jumps: bool | None, fixed: tuple
) -> None:
    """Refuse options that would change a resumed run. Each of ``fixed`` must be None.

    ``fixed`` holds the options that only a new run reads, which would be silently ignored. The
    earlier ``moves`` have a step size, ``scale``, for each chain, and so give the number of chains.
    """
    moves = resume._run.moves
    same_chains = num_chains in (None, len(moves.scale))
    same_jumps = jumps in (None, bool(moves.jumps))
    if not (same_chains and same_jumps) or any(option is not None for option in fixed):
        raise ValueError(
            "A resumed run keeps its chains and tuning, so leave out num_chains, num_warmup, "
            "jumps, bounds, discrete, periodic, checkpoint, covariance, moves, target_acceptance "
            "and dtype."
        )
