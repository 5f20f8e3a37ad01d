"""Warm-up and sampling from end to end, in the precision that the target needs."""

import threading
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._backend import CPU, hardware_of, is_eager, is_traced
from jaxboot._inputs import FLOAT32, FLOAT64, AnyArray, default_float, namespace
from jaxboot._progress import paced_spans
from jaxboot._summary import read_only
from jaxboot._tiling import ceil_div
from jaxboot.mcmc._chains import Chains
from jaxboot.mcmc._ensemble import BLOCK, CYCLE, Proposal, Run, Tally, sample
from jaxboot.mcmc._kernel import State, check_start
from jaxboot.mcmc._model import Model
from jaxboot.mcmc._target import Density, check_density, evaluate_columns
from jaxboot.mcmc._verdict import judge
from jaxboot.mcmc._warmup import WINDOW, Warmup, disperse, warm_up

_MOST_PARTS = 50
_LEAST_DRAWS_A_PART = 2**14


@dataclass(frozen=True)
class Start:
    stream: Array
    positions: AnyArray  # (size, chains)
    scatter: bool
    factor: AnyArray  # of a fixed covariance, or None to tune one
    jumps: bool
    acceptance: Any
    num_warmup: int
    num_samples: int


def _empty_part(run: Run, count: int) -> State:
    """Room for some of an eager run's draws. Each call copies it, so it is kept small."""
    parts = min(_MOST_PARTS, ceil_div(count * len(run.state.log_density), _LEAST_DRAWS_A_PART))
    length = min(BLOCK * ceil_div(count, BLOCK * parts), count)
    return jax.tree.map(lambda array: np.zeros((length, *array.shape), array.dtype), run.state)


def _compile_sampling_meanwhile(density: Density, run: Run, count: int) -> None:
    """On another core, while warm-up compiles. The later call finds it in JAX's cache."""
    tally, step = Tally.empty(len(run.state.log_density)), np.uint32(0)
    inputs = density, jax.tree.map(np.asarray, run), tally, _empty_part(run, count)
    threading.Thread(target=sample.lower(*inputs, step, step, step).compile).start()


def start_run(density: Density, start: Start, dtype: np.dtype, strict: bool) -> Run | None:
    """A warmed-up run. Unless ``strict``, a start with no finite density gives None."""
    positions = start.positions.astype(dtype).copy()
    size, count = positions.shape
    state, at_start = disperse(density, start.stream, positions, 12 if start.scatter else 0)
    # A model's start is our guess and not the user's, so any finite one will do.
    checked = state.log_density[:1] if isinstance(density, Model) else at_start
    eager = is_eager(checked)
    if eager and not strict and not np.isfinite(checked).all():
        return None
    if eager and not np.isfinite(checked).all():
        check_density(density, np.asarray(positions[:, :1]))  # the trace may be to blame
    check_start(np.asarray(checked)[: 1 if start.scatter else None] if eager else checked)
    if not eager:
        state = jax.tree.map(lambda x: jnp.where(jnp.isfinite(checked).all(), x, jnp.nan), state)

    tunes, identity = start.factor is None, np.eye(size, dtype=dtype)
    proposal = Proposal(
        centre=positions.mean(1, keepdims=True),
        factor=identity if tunes else start.factor.astype(dtype),
        whitener=identity,
        scale=np.full(count, size**-0.5 if tunes else 1, dtype),
        jumps_a_cycle=np.int32(CYCLE // 4) if start.jumps and tunes else None,
    )
    warmup = Warmup(Run(start.stream, np.uint32(0), state, proposal), np.zeros((), dtype))
    windows = ceil_div(start.num_warmup, WINDOW)
    if eager and density.mesh is None:
        _compile_sampling_meanwhile(density, warmup.run, start.num_samples)
    for first, last in paced_spans([windows], "warm-up") if eager else [(0, windows)]:
        warmup = warm_up(density, warmup, first, last, windows, start.acceptance, tunes)
        jax.block_until_ready(warmup)
    return warmup.run


def sample_in_parts(
    density: Density, run: Run, count: int, thin: int
) -> tuple[Run, Tally, list[State]]:
    """The last part may run past ``count``."""
    tally, steps = Tally.empty(len(run.state.log_density)), count * thin
    if not is_eager(run, density):
        room = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), run.state)
        bounds = run.step, run.step + np.uint32(steps), np.uint32(thin)
        run, tally, draws = sample(density, run, tally, room, *bounds, ceil_div(steps, BLOCK))
        return run, tally, [draws]
    empty, origin = _empty_part(run, count), int(run.step)
    blocks, blocks_a_part = ceil_div(steps, BLOCK), ceil_div(len(empty.log_density) * thin, BLOCK)
    parts: list[State] = []
    stops = [*range(blocks_a_part, blocks, blocks_a_part), blocks]
    for first, last in paced_spans(stops, "sampling"):
        room = parts.pop() if first % blocks_a_part else empty
        start, stop = BLOCK * (first - first % blocks_a_part), min(BLOCK * last, steps)
        bounds = np.uint32(origin + start), np.uint32(origin + stop), np.uint32(thin)
        run, tally, draws = jax.block_until_ready(sample(density, run, tally, room, *bounds))
        parts.append(draws)
    return run, tally, parts


def is_blurred(run: Run) -> Array:
    """Whether rounding is coarse beside the log density's variation or the narrowest step."""
    value, positions = run.state.log_density, run.state.position
    epsilon = max(jnp.finfo(value.dtype).eps, jnp.finfo(positions.dtype).eps)
    proposal = run.proposal
    rounding = epsilon * abs(positions).mean(1)
    in_steps = (proposal.whitener * rounding[None]) ** 2
    return (epsilon * abs(value).mean() > 0.1) | (in_steps.sum(0).max() > 0.1**2)


def _widened(density: Density) -> Density | None:
    """The density in float64, unless it was written for float32 alone. This needs x64 to be on."""
    try:
        return density.inspected(FLOAT64)[0]
    except TypeError:
        return None


def float32_suffices(wide: Density | None, run: Run) -> bool:
    """Compares the log density where the chains stand with its value in float64."""
    if wide is None or is_blurred(run):
        return not is_blurred(run)
    positions, values = run.state.position[:, :256], run.state.log_density[:256]
    with jax.enable_x64(True):
        errors = values - np.asarray(evaluate_columns(wide, positions.astype(FLOAT64)))
    # A constant error is harmless, but a lone chain cannot show that it is constant.
    return bool((errors.std() if len(errors) > 3 else np.abs(errors).max()) < 0.03)


def _check_warmed_up(typed: Density, wide: Density | None, run: Run) -> None:
    """Near the chains the log density varies by about 1, so any fault that matters shows."""
    positions = run.state.position[:, :256]
    noise = np.random.default_rng(0).normal(0, 0.1, (len(positions), 4))
    nearby = positions[:, np.arange(4) * positions.shape[1] // 4] + run.proposal.factor @ noise
    dtype = positions.dtype if wide is None else FLOAT64
    with jax.enable_x64(dtype == FLOAT64):
        check_density(wide or typed, nearby.astype(dtype), positions.shape[1])


def start_eagerly(
    density: Density, usual: Density, start: Start, dtype: Any
) -> tuple[Density, Run]:
    """In ``dtype``; or if that is None, in float32 unless it blurs the target.

    ``usual`` is the density as inspected in JAX's default type.
    """
    with jax.enable_x64(True):
        wide = _widened(density)
    for attempt in (FLOAT32, FLOAT64) if dtype is None else (np.dtype(dtype),):
        last, is_usual = attempt == FLOAT64 or dtype is not None, attempt == default_float()
        with jax.enable_x64(attempt == FLOAT64):
            typed = usual if is_usual else density.inspected(attempt)[0]
            run = jax.tree.map(np.asarray, start_run(typed, start, attempt, strict=last))
        if run is not None:
            _check_warmed_up(typed, wide, run)
            if last or float32_suffices(wide, run):
                break
    assert run is not None
    if dtype is None and run.state.log_density.dtype != attempt:
        raise ValueError(
            "float32 is too coarse for this log density, and it returns float32 even when given "
            "float64. Use float64 for the arrays and casts inside it."
        )
    return typed, run


def finish_run(
    density: Density,
    typed: Density | None,
    run: Run,
    count: int,
    thin: int,
    settling_steps: Any,
    home: Any,
) -> Chains:
    """Sample from a warmed-up run, judge the draws, and return the kind of array that came in.

    ``typed`` is the density as warm-up ran it, or None if the run is resumed.
    """
    dtype = run.state.position.dtype
    with jax.enable_x64(dtype == FLOAT64 or jax.enable_x64.value):
        if typed is None:
            typed, closes_over_tracers = density.inspected(dtype)
            if is_eager(run) and not closes_over_tracers:
                _check_warmed_up(typed, None, jax.tree.map(np.asarray, run))
            run = _revalued(typed, run)
        run, tally, parts = sample_in_parts(typed, run, count, thin)
        outcome = run, tally, parts, settling_steps
        eager = is_eager(outcome)
        if eager and hardware_of(next(iter(run.step.devices()))) is CPU:
            # NumPy is about as fast at this, and saves a second of compilation.
            with np.errstate(divide="ignore", invalid="ignore"):
                positions, *fields, verdict = _collect(
                    jax.tree.map(np.asarray, outcome), count, thin
                )
        else:
            positions, *fields, verdict = _collect_in_jax(outcome, count=count, thin=thin)
        fields = [typed.samples(positions), *fields]
    if eager:
        # Outside x64 mode, a float64 JAX array would drop to float32 at its next operation.
        on_host = home is None or (dtype == FLOAT64 and not jax.enable_x64.value)
        fields = jax.tree.map(_to_host, fields) if on_host else jax.device_put(fields, home)
        run, verdict = jax.tree.map(np.asarray, (run, verdict))
    return Chains(
        *fields, _verdict=verdict, _run=run, _settling_steps=settling_steps, _density=density
    )  # type: ignore[misc]


def _revalued(density: Density, run: Run) -> Run:
    """The density may have changed since. If it has not, keep its values to the last bit."""
    old = run.state.log_density
    new: AnyArray = evaluate_columns(density, run.state.position)
    check_start(new)
    new = new if is_traced(new) else np.asarray(new)
    same = abs(new - old) <= 1e-5 + 16 * jnp.finfo(new.dtype).eps * abs(new)
    return run._replace(state=State(run.state.position, namespace(new, old).where(same, old, new)))


def _collect(outcome: tuple[Run, Tally, list[State], Any], count: int, thin: int) -> Any:
    """The positions, as (chain, draw, size), and the other public fields of ``Chains``."""
    run, tally, parts, settling_steps = outcome
    xp, steps, dtype = namespace(parts), count * thin, run.state.position.dtype
    with_values = [xp.concatenate([x, value[:, None].astype(dtype)], 1) for x, value in parts]
    draws = xp.concatenate(with_values)[:count]
    verdict = judge(draws, tally, steps, settling_steps, is_blurred(run))
    walk_rate = tally.walks_accepted.astype(dtype).mean() / (steps - tally.jumps[0]).astype(dtype)
    jump_rate = tally.jumps_accepted.astype(dtype).mean() / tally.jumps[0].astype(dtype)
    draws = draws.transpose(2, 0, 1)
    return draws[..., :-1], draws[..., -1], walk_rate, jump_rate, tally.invalid.sum(), verdict


_collect_in_jax = jax.jit(_collect, static_argnames=("count", "thin"))


def _to_host(array: AnyArray) -> Any:
    return read_only(np.array(array, FLOAT64 if array.dtype.kind == "f" else None))[()]
