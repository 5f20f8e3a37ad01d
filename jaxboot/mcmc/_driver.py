"""Warm-up and sampling from end to end, with the precision and work that the target needs."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core import archive
from jaxboot._core.execution.hardware import CPU
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.runner import Runner
from jaxboot._core.inputs.options import require
from jaxboot._core.types import FLOAT32, FLOAT64, AnyArray, default_float
from jaxboot.mcmc._attempts import Attempt, Plan, with_more_search, with_more_steps
from jaxboot.mcmc._checkpoint import Checkpoint, Progress
from jaxboot.mcmc._ensemble import BLOCK, Moves, Run
from jaxboot.mcmc._moves import State, check_start
from jaxboot.mcmc._precision import float32_suffices, is_faithful_near_the_chains
from jaxboot.mcmc._sampling import Drawn, Sampler, sample_in_a_trace
from jaxboot.mcmc.output.chains import Chains
from jaxboot.mcmc.output.outcome import Judged, fields_of, judged
from jaxboot.mcmc.output.verdict import Sizes
from jaxboot.mcmc.search.scatter import disperse
from jaxboot.mcmc.target.density import Density, is_faithful
from jaxboot.mcmc.target.host import HostDensity
from jaxboot.mcmc.warmup import schedule, stages
from jaxboot.mcmc.warmup.mixture import Mixture
from jaxboot.mcmc.warmup.stages import Warmup
from jaxboot.mcmc.warmup.tuning import JUMPS_A_CYCLE


class NeedsTheHost(Exception):
    """The density's trace has proved not to compute what the density does."""


def run(density: Density, plan: Plan, mode: Mode, path: archive.PathLike | None) -> Chains:
    """Make a new run.

    Unless the user chose, an eager call takes float32 if the log density is the same in float64.
    """
    usual, closes_over_tracers = density.inspected(default_float())
    if closes_over_tracers or not mode.eager:
        if path is not None:
            raise TypeError("checkpoint= writes a file, so it works only outside jit and vmap.")
        mode = mode.traced().in_type(mode.dtype or default_float())
        typed = usual if mode.dtype == default_float() else density.inspected(mode.dtype)[0]
        return Chains(*fields_of(typed, _in_a_trace(typed, plan, mode), mode), density)  # type: ignore[call-arg]
    wide = None
    if not density.on_host:
        with jax.enable_x64(True):
            # One that is written for float32 alone leaves nothing to compare with.
            adapted = density.adapted(FLOAT64, may_use_host=True)
            wide = None if adapted.on_host else density.as_adapted(adapted, FLOAT64)
    checkpoint, known = Checkpoint(path, density, plan), {FLOAT64: wide, default_float(): usual}
    is_free = mode.dtype is None and default_float() == FLOAT32 and not density.on_host
    may_narrow = is_free and (checkpoint.dtype is None or checkpoint.dtype == FLOAT32)
    for dtype in (FLOAT32, FLOAT64) if may_narrow else (mode.dtype or FLOAT64,):
        mode = mode.in_type(dtype)
        with mode.scope():
            typed = _placed(
                (not density.on_host and known.get(dtype)) or density.inspected(dtype)[0], mode
            )
            try:
                outcome = _Eager(typed, wide, plan, mode, checkpoint, is_free).run()
            finally:
                checkpoint.save()
        if outcome is not None:
            return Chains(*fields_of(typed, outcome, mode), density)  # type: ignore[call-arg]
    raise NeedsTheHost


def _placed(density: Density, mode: Mode) -> Density:
    """Large host data goes to an accelerator once, and not with every call of a kernel."""

    def one(array: AnyArray) -> AnyArray:
        large = isinstance(array, np.ndarray) and array.size > mode.hardware.largest_copy
        return jax.device_put(array) if large else array

    function = density.function if density.on_host else jax.tree.map(one, density.function)
    return density._replace(function=function)


def resume(
    density: Density, earlier: Chains, mode: Mode, is_same: bool, count: int, thin: int
) -> Chains:
    """Go on from the end of a run, and judge the new draws alone.

    The density may have changed since. If it has not, its values are kept to the last bit. A noisy
    one cannot show that, so it counts as unchanged if its function and data are the same.
    """
    run, sizes = earlier._run, earlier._sizes._replace(thin=thin)
    mode, (positions, old) = mode.in_type(run.state.position.dtype), run.state
    with mode.scope():
        typed, closes_over_tracers = density.inspected(mode.dtype)
        mode = replace(mode, eager=mode.eager and not closes_over_tracers)
        if mode.eager:
            typed = _placed(typed, mode)
            is_faithful_near_the_chains(typed, None, mode.fetch(run), False)
        new = old if density.noisy and is_same else mode.fetch(typed.evaluate(positions))
        check_start(new)
        same = abs(new - old) <= 1e-5 + 16 * jnp.finfo(new.dtype).eps * abs(new)
        run = run._replace(state=State(positions, mode.xp.where(same, old, new)))
        if mode.eager:
            drawn = Sampler(typed, Drawn.none(mode.fetch(run)), mode, count)(thin)
        else:
            drawn = sample_in_a_trace(typed, run, count, thin)
        outcome = judged(typed, drawn, sizes, mode)
    return Chains(*fields_of(typed, outcome, mode), density)  # type: ignore[call-arg]


def _warmup_at(state: State, density: Density, plan: Plan, mode: Mode) -> Warmup:
    dtype, (size, count) = mode.dtype, plan.positions.shape
    positions = mode.xp.array(plan.positions, dtype)
    scale = np.full(count, size**-0.5 if plan.factor is None else 1, dtype)
    factor = np.eye(size, dtype=dtype) if plan.factor is None else plan.factor.astype(dtype)
    centre = positions[:, :1] if plan.scatter else positions.mean(1, keepdims=True)
    mixture = Mixture.of_one(centre, factor, count, density.space.angles_in_a_column)
    walks, jumps = (tuple(m for m in plan.moves if m.is_jump == kind) for kind in (False, True))
    moves = Moves(walks, jumps, mixture, scale, np.zeros(count, np.int32), np.int32(JUMPS_A_CYCLE))
    run = Run(plan.stream, np.uint32(0), state, moves, np.float32(0))
    return Warmup.of(
        run, positions if plan.scatter else None, plan.acceptance, plan.most_steps * count
    )


def _scattered(density: Density, plan: Plan, mode: Mode) -> tuple[State, AnyArray]:
    """Return the chains' first state, and the log densities that must be finite."""
    positions = mode.xp.array(plan.positions, mode.dtype).copy()
    state, at_start = disperse(density, mode.fetch(plan.stream), positions, plan.scatter)
    checked = at_start if density.starts_where_asked else state.log_density
    return state, checked[: 1 if plan.scatter else None]


def _in_a_trace(density: Density, plan: Plan, mode: Mode) -> Judged:
    state, checked = _scattered(density, plan, mode)
    state = jax.tree.map(lambda x: jnp.where(jnp.isfinite(checked).all(), x, jnp.nan), state)
    warmup = _warmup_at(state, density, plan, mode)
    run = schedule.warm_up_in_a_trace(density, warmup, schedule.schedule_of(plan.num_warmup))
    sizes: Sizes = Attempt(plan.num_warmup, plan.thin).sizes(plan)
    with mode.scope():
        return judged(
            density, sample_in_a_trace(density, run, plan.num_samples, plan.thin), sizes, mode
        )


@dataclass(frozen=True)
class _Eager:
    """The attempts of an eager call, in one precision."""

    density: Density
    wide: Density | None  # the same in float64
    plan: Plan
    mode: Mode
    checkpoint: Checkpoint
    is_free: bool  # whether the precision is ours to choose

    @property
    def may_widen(self) -> bool:
        return self.is_free and self.mode.dtype == FLOAT32

    def run(self) -> Judged | None:
        """Return the last attempt, or None if the target needs another precision."""
        if (progress := self._restored() or self._started()) is None:
            return None
        while True:
            progress = self._warmed_up(progress)
            attempt, warmup, plan = progress.attempt, progress.warmup, self.plan
            if not attempt.spent and not self._is_sound(progress.drawn.run):
                return None
            spent = attempt.spent + attempt.warms_up * attempt.num_warmup
            spent += attempt.climbs * int(warmup.scan.step)
            is_lone = warmup.run.shortfall > 1 and not warmup.groups.rugged
            if is_lone and (following := with_more_search(plan, attempt, spent)):
                warmup = warmup._replace(thoroughness=stages.MORE_PROBES * warmup.thoroughness)
            else:
                progress = self._sampled(progress)
                outcome = judged(self.density, progress.drawn, attempt.sizes(plan), self.mode)
                if self.may_widen and outcome.verdict.cause in ("ran_off", "blurred"):
                    return None
                spent += plan.num_samples * attempt.thin
                following = with_more_steps(plan, attempt, spent, outcome.verdict.cause)
                if following is None:
                    return outcome
                warmup = progress.warmup
            warmup = stages.unlinked(warmup) if following.warms_up else warmup
            progress = Progress.at_the_start(following, warmup)

    def _first_progress(self, state: State) -> Progress:
        warmup = self.mode.fetch(_warmup_at(state, self.density, self.plan, self.mode))
        return Progress.at_the_start(Attempt(self.plan.num_warmup, self.plan.thin), warmup)

    def _restored(self) -> Progress | None:
        if self.checkpoint.dtype is None:
            return None
        zeros = np.zeros(self.plan.positions.shape, self.mode.dtype)
        progress = self.checkpoint.restored(self._first_progress(State(zeros, zeros[0])))
        if progress is not None:
            self.checkpoint.check_density(self.density, progress.warmup.run.state)
        return progress

    def _started(self) -> Progress | None:
        density = self.density
        state, checked = _scattered(density, self.plan, self.mode)
        if not np.isfinite(checked).all() and self.may_widen:
            return None
        if isinstance(density, HostDensity):
            density.check_repeats(state.position[:, :2])
        elif not np.isfinite(checked).all():
            start = np.array(self.plan.positions[:, :1], self.mode.dtype)
            if not is_faithful(density, start, 1, density.has_host_form):
                raise NeedsTheHost
        check_start(checked)
        return self._first_progress(state)

    def _is_sound(self, run: Run) -> bool:
        """Tell whether this precision will do, or refuse a density that neither will."""
        density = self.density
        if not is_faithful_near_the_chains(density, self.wide, run, density.has_host_form):
            raise NeedsTheHost
        if self.may_widen:
            return float32_suffices(density, self.wide, run)
        require(
            not self.is_free or run.state.log_density.dtype == self.mode.dtype,
            "float32 is too coarse for this log density, and it returns float32 even when given "
            "float64. Use float64 for the arrays and casts inside it.",
        )
        return True

    def _warmed_up(self, progress: Progress) -> Progress:
        attempt, density, mode = progress.attempt, self.density, self.mode
        turns = schedule.turns_of(schedule.schedule_of(attempt.num_warmup, attempt.climbs))
        if not attempt.warms_up or progress.turn >= len(turns):
            return progress
        done = progress.turn

        def advance(progress: Progress, _: int, last: int) -> Progress:
            while progress.turn < done + last:
                warmup, is_over = schedule.take_turn(
                    density, mode, progress.warmup, *turns[progress.turn]
                )
                progress = progress._replace(turn=progress.turn + is_over, warmup=warmup)
                self.checkpoint.note(progress)
            return progress

        with ThreadPoolExecutor(2) as pool:
            if (
                not attempt.spent
                and mode.hardware is CPU
                and not density.on_host
                and mode.mesh is None
            ):
                # Each kernel compiles on another core, while this one traces the next or warms up.
                tuning = pool.submit(stages.lowered_steps(density, progress.warmup).compile)
                pool.submit(
                    Sampler(density, progress.drawn, mode, self._draws_at_once).compilation()
                )
                tuning.result()
            title = "more warm-up" if attempt.spent else "warm-up"
            [[progress]] = Runner(mode, title).run(advance, [progress], [len(turns) - done])
        return progress._replace(warmup=mode.fetch(progress.warmup))

    @property
    def _draws_at_once(self) -> int:
        if self.checkpoint.path is None:
            return self.plan.num_samples
        return min(BLOCK if self.density.on_host else 10 * BLOCK, self.plan.num_samples)

    def _sampled(self, progress: Progress) -> Progress:
        while left := self.plan.num_samples - len(progress.draws.log_density):
            sampler = Sampler(
                self.density, progress.drawn, self.mode, min(left, self._draws_at_once)
            )
            run, tally, draws = sampler(progress.attempt.thin)
            run = progress.warmup.run._replace(step=run.step, state=self.mode.fetch(run.state))
            progress = progress._replace(
                warmup=progress.warmup._replace(run=run), tally=tally, draws=draws
            )
            self.checkpoint.note(progress)
        return progress
