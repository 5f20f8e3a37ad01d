"""Warm-up and sampling from end to end, in the precision that the target needs."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.hardware import CPU, by_platform
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.runner import Runner
from jaxboot._core.inputs.options import require
from jaxboot._core.printing import read_only
from jaxboot._core.types import (
    FLOAT32,
    FLOAT64,
    AnyArray,
    Numbers,
    PyTree,
    default_float,
    namespace,
)
from jaxboot.mcmc._ensemble import Moves, Run
from jaxboot.mcmc._moves import Move, State, check_start
from jaxboot.mcmc._sampling import Sampler, Tally, sample_in_a_trace
from jaxboot.mcmc.output.chains import Chains
from jaxboot.mcmc.output.modes import Visits
from jaxboot.mcmc.output.verdict import judge
from jaxboot.mcmc.target.density import Density, is_faithful
from jaxboot.mcmc.target.host import HostDensity
from jaxboot.mcmc.target.space import Space
from jaxboot.mcmc.warmup.mixture import Mixture
from jaxboot.mcmc.warmup.scatter import disperse
from jaxboot.mcmc.warmup.schedule import Schedule, Warmup, warm_up, warm_up_in_a_trace

_CHAINS_COMPARED = 256


class Start(NamedTuple):
    stream: AnyArray
    positions: AnyArray  # (size, chains)
    scatter: bool
    moves: tuple[Move, ...]
    factor: AnyArray  # of a fixed covariance, or None
    acceptance: AnyArray
    schedule: Schedule
    num_samples: int


def warmed_up(density: Density, start: Start, mode: Mode) -> tuple[Density, Run, Mode] | None:
    """Return the density as it was run, the run and its mode; or None if it needs the host.

    Unless the user chose, an eager call takes float32 if the log density is the same in float64.
    """
    usual, closes_over_tracers = density.inspected(default_float())
    mode = mode.traced() if closes_over_tracers else mode
    if not mode.eager:
        mode = mode.in_type(mode.dtype or default_float())
        typed = usual if mode.dtype == default_float() else density.inspected(mode.dtype)[0]
        return typed, cast(Run, _warm_up(typed, start, mode, strict=True)), mode
    if isinstance(density, HostDensity):
        mode = mode.in_type(mode.dtype or FLOAT64)
        with mode.scope():
            typed = density.inspected(mode.dtype)[0]
            run = mode.fetch(_warm_up(typed, start, mode, strict=True))
            _is_faithful_near_the_chains(typed, None, run, False)
        return typed, run, mode
    with jax.enable_x64(True):
        # One that is written for float32 alone leaves nothing to compare with.
        adapted = density.adapted(FLOAT64, may_use_host=True)
        wide = None if adapted.on_host else density.as_adapted(adapted, FLOAT64)
    free = mode.dtype is None and default_float() == FLOAT32
    known = {FLOAT64: wide, default_float(): usual}
    for dtype in (FLOAT32, FLOAT64) if free else (mode.dtype or FLOAT64,):
        mode, last = mode.in_type(dtype), dtype == FLOAT64 or not free
        with mode.scope():
            typed = _placed(known.get(dtype) or density.inspected(dtype)[0], mode)
            run = mode.fetch(_warm_up(typed, start, mode, strict=last))
        if run is None and last:
            return None
        if run is not None:
            if not _is_faithful_near_the_chains(typed, wide, run, typed.has_host_form):
                return None
            if last or _float32_suffices(typed, wide, run):
                break
    require(
        not free or run.state.log_density.dtype == dtype,
        "float32 is too coarse for this log density, and it returns float32 even when given "
        "float64. Use float64 for the arrays and casts inside it.",
    )
    return typed, run, mode


def _placed(density: Density, mode: Mode) -> Density:
    """Large host data goes to an accelerator once, and not with every call of a kernel."""

    def one(array: AnyArray) -> AnyArray:
        large = isinstance(array, np.ndarray) and array.size > mode.hardware.largest_copy
        return jax.device_put(array) if large else array

    function = density.function if density.on_host else jax.tree.map(one, density.function)
    return density._replace(function=function)


def resumed(density: Density, run: Run, mode: Mode, is_same: bool) -> tuple[Density, Run, Mode]:
    """The density may have changed since. If it has not, its values are kept to the last bit.

    A noisy one cannot show that, so it counts as unchanged if its function and data are the same.
    """
    mode, old = mode.in_type(run.state.position.dtype), run.state.log_density
    with mode.scope():
        typed, closes_over_tracers = density.inspected(mode.dtype)
        mode = replace(mode, eager=mode.eager and not closes_over_tracers)
        if mode.eager:
            typed = _placed(typed, mode)
            _is_faithful_near_the_chains(typed, None, mode.fetch(run), False)
        new = old if density.noisy and is_same else mode.fetch(typed.evaluate(run.state.position))
        check_start(new)
        same = abs(new - old) <= 1e-5 + 16 * jnp.finfo(new.dtype).eps * abs(new)
        return (
            typed,
            run._replace(state=State(run.state.position, mode.xp.where(same, old, new))),
            mode,
        )


def _warm_up(density: Density, start: Start, mode: Mode, strict: bool) -> Run | None:
    """A start with no finite density gives None, unless ``strict`` and the trace is faithful."""
    dtype, (size, count) = mode.dtype, start.positions.shape
    positions = mode.xp.array(start.positions, dtype).copy()
    tuned, schedule = start.factor is None, start.schedule
    scale = np.full(count, size**-0.5 if tuned else 1, dtype)
    factor = np.eye(size, dtype=dtype) if tuned else start.factor.astype(dtype)
    mixture = Mixture.of_one(positions.mean(1, keepdims=True), factor, count)
    walks, jumps = (tuple(m for m in start.moves if m.is_jump == kind) for kind in (False, True))
    moves = Moves(walks, jumps, mixture, scale, np.zeros(count, np.int32), np.int32(4))

    def from_state(state: State) -> Warmup:
        run = Run(start.stream, np.uint32(0), state, moves, np.False_)
        return Warmup.of(run, positions if start.scatter else None, start.acceptance)

    state, at_start = disperse(density, mode.fetch(start.stream), positions, start.scatter)
    checked = at_start if density.starts_where_asked else state.log_density
    checked = checked[: 1 if start.scatter else None]
    if not mode.eager:
        state = jax.tree.map(lambda x: jnp.where(jnp.isfinite(checked).all(), x, jnp.nan), state)
        return warm_up_in_a_trace(density, from_state(state), schedule)
    if not np.isfinite(checked).all() and not strict:
        return None
    if isinstance(density, HostDensity):
        density.check_repeats(state.position[:, :2])
    elif not np.isfinite(checked).all() and not is_faithful(
        density, positions[:, :1], 1, density.has_host_form
    ):
        return None
    check_start(checked)
    warmup = mode.fetch(from_state(state))
    with ThreadPoolExecutor(1) as pool:
        # Sampling compiles on another core meanwhile.
        pool.submit(Sampler(density, _trimmed(warmup.run), mode, start.num_samples).compilation())
        advance = partial(warm_up, density, schedule, mode)
        [[warmup]] = Runner(mode, "warm-up").run(advance, [warmup], [schedule.epochs])
    return _trimmed(mode.fetch(warmup.run))


def _trimmed(run: Run) -> Run:
    return run.with_moves(mixture=run.moves.mixture.trimmed())


def _is_blurred(space: Space, run: Run) -> Array:
    """Whether rounding is coarse beside the log density's variation or the narrowest step."""
    (positions, value), mixture = run.state, run.moves.mixture
    epsilon = max(jnp.finfo(value.dtype).eps, jnp.finfo(positions.dtype).eps)
    centres, _, whiteners = mixture.components
    xp = namespace(run, space)
    in_steps = ((whiteners * epsilon * xp.abs(centres).mT) ** 2).sum(1).max(1)
    blurred = (epsilon * xp.abs(value).mean() > 0.1) | (
        (in_steps > 0.1**2) & (mixture.weight > 0)
    ).any()
    if space.is_plain:
        return blurred
    values = space.values(positions.T)
    # How far a value moves in one standard deviation of its coordinate, or a whole number's cell.
    spread = xp.exp(space.log_slopes(positions.T)).mean(0) / abs(whiteners[0]).max(0)
    return (
        blurred
        | (epsilon * xp.abs(values).mean(0) > 0.1 * xp.where(space.discrete, 1, spread)).any()
    )


def _float32_suffices(typed: Density, wide: Density | None, run: Run) -> bool:
    if (blurred := _is_blurred(typed.space, run)) or wide is None:
        return not blurred
    positions, values = (array[..., :_CHAINS_COMPARED] for array in run.state)
    with jax.enable_x64(True):
        errors = values - wide.evaluate(positions.astype(FLOAT64))
    # A constant error is harmless, but a lone chain cannot show that it is constant.
    return bool((errors.std() if len(errors) > 3 else np.abs(errors).max()) < 0.03)


def _is_faithful_near_the_chains(
    typed: Density, wide: Density | None, run: Run, may_use_host: bool
) -> bool:
    """There the log density varies by about 1, so any fault of its trace that matters shows."""
    positions = run.state.position[:, :_CHAINS_COMPARED]
    factors = run.moves.mixture.components.factor
    noise = np.random.default_rng(0).normal(0, 0.1, (len(positions), 4))
    nearby = positions[:, np.arange(4) * positions.shape[1] // 4] + factors[0] @ noise
    if isinstance(typed, HostDensity):
        typed.check_repeats(nearby)
        return True
    dtype = positions.dtype if wide is None else FLOAT64
    with jax.enable_x64(dtype == FLOAT64):
        return is_faithful(wide or typed, nearby.astype(dtype), positions.shape[1], may_use_host)


def sampled(
    density: Density,
    typed: Density,
    run: Run,
    mode: Mode,
    count: int,
    thin: int,
    settling_steps: Numbers,
) -> Chains:
    """Sample from a warmed-up run, judge the draws, and return the kind of array that came in."""
    with mode.scope():
        if mode.eager:
            run, tally, draws = Sampler(typed, mode.fetch(run), mode, count)(thin)
        else:
            run, tally, draws = sample_in_a_trace(typed, run, count, thin)
        outcome = typed.space, run, tally, draws, settling_steps
        if mode.eager and (mode.hardware is CPU or typed.on_host):
            # NumPy is about as fast at this, and saves a second of compilation.
            with np.errstate(all="ignore"):
                positions, *public, verdict, visits = _collect(mode.fetch(outcome), count, thin)
        else:
            positions, *public, verdict, visits = _collect_in_jax(outcome, count=count, thin=thin)
        public = [typed.samples(positions), *public]
    # Outside x64 mode, a float64 JAX array would drop to float32 at its next operation.
    on_host = mode.home is None or (mode.dtype == FLOAT64 and not jax.enable_x64.value)
    public = jax.tree.map(_to_host, public) if mode.eager and on_host else mode.deliver(public)
    visits = mode.fetch(visits) if on_host else visits
    return Chains(*public, *mode.fetch((verdict, run)), visits, settling_steps, density)  # type: ignore[call-arg]


def _collect(outcome: tuple[Space, Run, Tally, State, AnyArray], count: int, thin: int) -> PyTree:
    """The positions, as (chain, draw, size), and the other fields of ``Chains``."""
    space, run, tally, (columns, values), settling_steps = outcome
    xp, steps, dtype = namespace(columns), count * thin, columns.dtype
    visits, positions = Visits.of(columns, values, run.moves.mixture), columns.transpose(2, 0, 1)
    if not space.is_plain:
        values = values - space.log_jacobian(positions).T
        columns = xp.where(space.discrete, space.values(positions), positions).transpose(1, 2, 0)
    judged = xp.concatenate([columns, values[:, None].astype(dtype)], 1)
    verdict = judge(
        judged, space.discrete, visits, run, tally, steps, settling_steps, _is_blurred(space, run)
    )
    walk_rate = tally.walks_accepted.astype(dtype).mean() / (steps - tally.jumps[0]).astype(dtype)
    jump_rate = tally.jumps_accepted.astype(dtype).mean() / tally.jumps[0].astype(dtype)
    return (
        positions,
        values.T.astype(dtype),
        walk_rate,
        jump_rate,
        tally.invalid.sum(),
        verdict,
        visits,
    )


@kernel("count", "thin")
def _collect_in_jax(outcome: PyTree, count: int, thin: int) -> PyTree:
    return by_platform(lambda _: _collect(outcome, count, thin))


def _to_host(array: AnyArray) -> PyTree:
    return read_only(np.array(array, FLOAT64 if array.dtype.kind == "f" else None))[()]
