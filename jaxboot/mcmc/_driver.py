"""Warm-up and sampling from end to end, with the precision and work that the target needs.

A traced call makes one *attempt*: it scatters the chains, warms up, samples, and judges the draws.
An eager call makes further attempts until their *verdict*, the result of the convergence checks, is
good, or until it has spent the user's *effort*, a budget of steps. It starts again in float64 if
float32 proves too coarse, and asks for the *host*, which is plain Python calls, if the density's
trace proves not to be *faithful* to those.

In warm-up the chains first *climb* alone towards the modes. Further points, the *probes*, are then
tried for modes that no chain reached. A *rugged* target has a great many peaks, and gets *scans*
along its coordinates instead. A mixture with a component for each mode is then fitted. *Jumps* are
proposals from it, and *walks* are all other moves. Warm-up is taken in *turns*, between which a
checkpoint can be saved.

A ``Run`` holds the chains' state and their tuned moves, with positions on axes (coordinate, chain).
``mode`` says whether the call is eager, and in what dtype and on what device it runs. Its ``fetch``
turns an eager call's arrays into NumPy's. ``typed`` is the density traced in that dtype, by
``density.inspected(dtype)``, and ``wide`` is the same in float64.
"""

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
from jaxboot.mcmc._attempts import Attempt, SamplingPlan, with_more_search, with_more_steps
from jaxboot.mcmc._checkpoint import Checkpoint, Progress
from jaxboot.mcmc._ensemble import BLOCK, Moves, Run
from jaxboot.mcmc._moves import State, check_start
from jaxboot.mcmc._precision import float32_suffices, is_faithful_near_the_chains
from jaxboot.mcmc._sampling import Drawn, Sampler, sample_in_a_trace
from jaxboot.mcmc.output.chains import Chains
from jaxboot.mcmc.output.outcome import Judged, judge_draws
from jaxboot.mcmc.search.scatter import disperse
from jaxboot.mcmc.target.density import Density, is_faithful
from jaxboot.mcmc.target.host import HostDensity
from jaxboot.mcmc.warmup import schedule, stages
from jaxboot.mcmc.warmup.mixture import Mixture
from jaxboot.mcmc.warmup.stages import Warmup
from jaxboot.mcmc.warmup.tuning import JUMPS_A_CYCLE


class NeedsTheHost(Exception):
    """The density's trace has proved not to compute what the density does.

    ``jb.metropolis`` catches this, and makes the whole call again with the density on the host.
    """


def run(density: Density, plan: SamplingPlan, mode: Mode, path: archive.PathLike | None) -> Chains:
    """Make a new run, or go on with the one that is saved at ``path``.

    Unless the user chose, an eager call takes float32 if the log density is the same in float64.
    This is the work of ``jb.metropolis`` once its options are read. It raises ``NeedsTheHost`` if
    the trace is not faithful, or if no precision will do.
    """
    usual, closes_over_tracers = density.inspected(default_float())
    # A density that reads a value which an outer ``jit`` or ``vmap`` traces cannot run eagerly.
    if closes_over_tracers or not mode.eager:
        if path is not None:
            raise TypeError("checkpoint= writes a file, so it works only outside jit and vmap.")
        mode = mode.traced().with_dtype(mode.dtype or default_float())
        typed = usual if mode.dtype == default_float() else density.inspected(mode.dtype)[0]
        return Chains._of(_in_a_trace(typed, plan, mode), typed, density, mode)

    wide = _in_float64(density)
    already_typed = {} if density.on_host else {FLOAT64: wide, default_float(): usual}
    checkpoint = Checkpoint(path, density, plan)
    # The precision is ours to choose if the user did not, JAX defaults to float32, and the density
    # is traced.
    is_free = mode.dtype is None and default_float() == FLOAT32 and not density.on_host
    tries_float32 = is_free and (checkpoint.dtype is None or checkpoint.dtype == FLOAT32)
    dtypes = (FLOAT32, FLOAT64) if tries_float32 else (mode.dtype or FLOAT64,)
    if checkpoint.dtype is not None and checkpoint.dtype not in dtypes:
        raise ValueError(f"{path} was made with dtype {checkpoint.dtype}, not {dtypes[0]}.")
    for dtype in dtypes:
        mode = mode.with_dtype(dtype)
        with mode.scope():
            typed = _placed(already_typed.get(dtype) or density.inspected(dtype)[0], mode)
            try:
                outcome = _Eager(typed, wide, plan, mode, checkpoint, is_free).run()
            finally:
                checkpoint.save()
        if outcome is not None:
            return Chains._of(outcome, typed, density, mode)
    raise NeedsTheHost


def _in_float64(density: Density) -> Density | None:
    """Return the density traced in float64, to check float32 against, if it has such a trace."""
    if density.on_host:
        return None
    with jax.enable_x64(True):
        # One that is written for float32 alone leaves nothing to compare with.
        # ``adapted`` tries the trace, and is ``on_host`` if that fails.
        adapted = density.adapted(FLOAT64, may_use_host=True)
        return None if adapted.on_host else density.as_adapted(adapted, FLOAT64)


def _placed(density: Density, mode: Mode) -> Density:
    """Put the density's large NumPy data on the accelerator once, and not at every kernel.

    A kernel is a compiled function, and each call of one copies its NumPy arguments to the device.
    ``largest_copy`` is the size up to which that is cheap.
    """

    def one(array: AnyArray) -> AnyArray:
        large = isinstance(array, np.ndarray) and array.size > mode.hardware.largest_copy
        return jax.device_put(array) if large else array

    function = density.function if density.on_host else jax.tree.map(one, density.function)
    return density._replace(function=function)


def resume(
    density: Density, earlier: Chains, mode: Mode, is_same: bool, count: int, thin: int
) -> Chains:
    """Go on from the end of a run, and judge the new draws alone.

    The density may have changed since. If it has not, its values are kept to the last bit. A
    *noisy* density may give a random estimate, which cannot show a change. It then keeps its values
    if ``is_same`` says that its function and data are as before. This serves ``resume=``, and takes
    ``count`` draws of each chain, ``thin`` steps apart.
    """
    run = earlier._run
    sizes = earlier._sizes._replace(thin=thin)
    positions, old = run.state
    mode = mode.with_dtype(positions.dtype)
    with mode.scope():
        typed, closes_over_tracers = density.inspected(mode.dtype)
        mode = replace(mode, eager=mode.eager and not closes_over_tracers)
        if mode.eager:
            typed = _placed(typed, mode)
            # With no way back to the host, this raises an error if the trace is not faithful.
            is_faithful_near_the_chains(typed, None, mode.fetch(run), may_use_host=False)
        new = old if density.noisy and is_same else mode.fetch(typed.evaluate(positions))
        check_start(new)
        same = abs(new - old) <= 1e-5 + 16 * jnp.finfo(new.dtype).eps * abs(new)
        run = run._replace(state=State(positions, mode.xp.where(same, old, new)))
        if mode.eager:
            drawn = Sampler(typed, Drawn.none(mode.fetch(run)), mode, count)(thin)
        else:
            drawn = sample_in_a_trace(typed, run, count, thin)
        outcome = judge_draws(typed, drawn, sizes, mode)
    return Chains._of(outcome, typed, density, mode)


def _warmup_at(state: State, density: Density, plan: SamplingPlan, mode: Mode) -> Warmup:
    """Return the start of warm-up, whose mixture is one component around the plan's starts.

    The chains are at ``state``. ``plan.factor`` is the Cholesky factor of the user's covariance,
    and without one the component's is the identity. ``plan.scatter`` says that the chains were
    spread out from one start, and not each given its own. Eager and traced calls both begin here.
    """
    dtype = mode.dtype
    size, num_chains = plan.positions.shape
    positions = mode.xp.array(plan.positions, dtype)
    if plan.factor is None:
        factor: AnyArray = np.eye(size, dtype=dtype)
        scale = np.full(num_chains, size**-0.5, dtype)  # so that a step is about 1 long
    else:
        factor = plan.factor.astype(dtype)
        scale = np.ones(num_chains, dtype)
    centre = positions[:, :1] if plan.scatter else positions.mean(1, keepdims=True)
    # ``scale`` is each chain's step size, and ``labels`` is its component of the mixture.
    moves = Moves(
        walks=tuple(move for move in plan.moves if not move.is_jump),
        jumps=tuple(move for move in plan.moves if move.is_jump),
        mixture=Mixture.of_one(centre, factor, num_chains, density.space.angles_in_a_column),
        scale=scale,
        labels=np.zeros(num_chains, np.int32),
        jumps_a_cycle=np.int32(JUMPS_A_CYCLE),
    )
    run = Run(plan.stream, step=np.uint32(0), state=state, moves=moves, shortfall=np.float32(0))
    # The search for modes centres on the start from which the chains scattered. There is none if
    # each chain had its own start, if the chains are few, or if their steps are not tuned.
    origin = positions if plan.scatter else None
    # The scans of a rugged target may take as many evaluations as the effort allows all chains.
    return Warmup.of(run, origin, plan.acceptance, most_points=plan.most_steps * num_chains)


def _scattered(density: Density, plan: SamplingPlan, mode: Mode) -> tuple[State, AnyArray]:
    """Return the chains' first state, and the log densities that must be finite.

    Those are the values at the starts that the user chose, or only at the first if the others are
    scattered around it. Where a model's starts were chosen for the user, a bad one is not the
    user's fault, so the values are those of the places where the chains landed.
    """
    positions = mode.xp.array(plan.positions, mode.dtype).copy()
    state, at_start = disperse(density, mode.fetch(plan.stream), positions, plan.scatter)
    checked = at_start if density.starts_where_asked else state.log_density
    return state, checked[: 1 if plan.scatter else None]


def _in_a_trace(density: Density, plan: SamplingPlan, mode: Mode) -> Judged:
    """Make the single attempt of a traced call. A bad start cannot raise, so it gives NaN."""
    state, checked = _scattered(density, plan, mode)
    state = jax.tree.map(lambda x: jnp.where(jnp.isfinite(checked).all(), x, jnp.nan), state)
    warmup = _warmup_at(state, density, plan, mode)
    run = schedule.warm_up_in_a_trace(density, warmup, schedule.schedule_of(plan.num_warmup))
    sizes = Attempt(plan.num_warmup, plan.thin).sizes(plan)
    with mode.scope():
        drawn = sample_in_a_trace(density, run, plan.num_samples, plan.thin)
        return judge_draws(density, drawn, sizes, mode)


@dataclass(frozen=True)
class _Eager:
    """The attempts of an eager call, in one precision."""

    density: Density
    wide: Density | None  # the same in float64
    plan: SamplingPlan
    mode: Mode
    checkpoint: Checkpoint
    is_free: bool  # whether the precision is ours to choose

    @property
    def may_widen(self) -> bool:
        """Whether the call may still give up float32 and start again in float64."""
        return self.is_free and self.mode.dtype == FLOAT32

    def run(self) -> Judged | None:
        """Return the last attempt, or None if the target needs another precision.

        Each round of the loop warms up. It then searches again if modes seem to be missing, or else
        samples and judges. ``spent`` counts each chain's steps so far, against the user's effort.
        """
        plan = self.plan
        progress = self._restored() or self._started()
        if progress is None:
            return None
        while True:
            progress = self._warmed_up(progress)
            attempt = progress.attempt
            warmup = progress.warmup
            is_first = not attempt.spent
            if is_first and not self._is_sound(progress.drawn.run):
                return None
            # A later attempt may skip its warm-up, or only the climb and the scans in that.
            spent = attempt.spent
            if attempt.warms_up:
                spent += attempt.num_warmup
            if attempt.climbs:
                spent += int(warmup.scan.step)
            # The shortfall is the search that the target calls for, over the search that was made.
            # Unless the target is rugged, one above 1 means that only one chain found some mode.
            needs_search = warmup.run.shortfall > 1 and not warmup.groups.rugged
            if needs_search and (following := with_more_search(plan, attempt, spent)):
                # The thoroughness multiplies the number of probes.
                warmup = warmup._replace(thoroughness=stages.MORE_PROBES * warmup.thoroughness)
            else:
                progress = self._sampled(progress)
                outcome = judge_draws(self.density, progress.drawn, attempt.sizes(plan), self.mode)
                # Draws that are close to overflow, or blurred by rounding, may do in float64.
                if self.may_widen and outcome.verdict.cause in ("ran_off", "blurred"):
                    return None
                spent += plan.num_samples * attempt.thin
                # This is None if no check failed, or if no affordable attempt could mend it.
                following = with_more_steps(plan, attempt, spent, outcome.verdict.cause)
                if following is None:
                    return outcome
                warmup = progress.warmup
            # More warm-up sorts the chains into modes again, so each must first keep to one.
            warmup = stages.unlinked(warmup) if following.warms_up else warmup
            progress = Progress.at_the_start(following, warmup)

    def _first_progress(self, state: State) -> Progress:
        """Return the start of the first attempt, with the chains at ``state``.

        A new run begins from this, and a checkpoint's arrays are filled into it.
        """
        warmup = self.mode.fetch(_warmup_at(state, self.density, self.plan, self.mode))
        return Progress.at_the_start(Attempt(self.plan.num_warmup, self.plan.thin), warmup)

    def _restored(self) -> Progress | None:
        """Return the checkpoint's progress, if it has one in this precision.

        An interrupted call goes on from this. The blank progress gives only the structure.
        """
        if self.checkpoint.dtype is None:
            return None
        zeros = np.zeros(self.plan.positions.shape, self.mode.dtype)
        progress = self.checkpoint.restored(self._first_progress(State(zeros, zeros[0])))
        if progress is not None:
            self.checkpoint.check_density(self.density, progress.warmup.run.state)
        return progress

    def _started(self) -> Progress | None:
        """Scatter and check the chains, or return None if they should start in float64.

        A log density that is not finite at the start may be the fault of float32, or of the trace.
        Both are ruled out before the user's start is refused.
        """
        density = self.density
        state, checked = _scattered(density, self.plan, self.mode)
        if not np.isfinite(checked).all() and self.may_widen:
            return None
        if isinstance(density, HostDensity):
            # This refuses a density that is random, but was not declared to be.
            density.check_repeats(state.position[:, :2])
        elif not np.isfinite(checked).all():
            start = np.array(self.plan.positions[:, :1], self.mode.dtype)
            if not is_faithful(density, start, 1, density.has_host_form):
                raise NeedsTheHost
        check_start(checked)
        return self._first_progress(state)

    def _is_sound(self, run: Run) -> bool:
        """Tell whether this precision will do, or refuse a density that neither will.

        It is asked after the first warm-up, when the chains have reached the places that matter,
        and before any time is spent on sampling. A density ``has_host_form`` unless it is a NumPyro
        model, whose unfaithful trace is an error.
        """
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
        """Take the turns of the attempt's warm-up that remain, noting each in the checkpoint."""
        attempt = progress.attempt
        density = self.density
        mode = self.mode
        turns = schedule.turns_of(schedule.schedule_of(attempt.num_warmup, attempt.climbs))
        if not attempt.warms_up or progress.turn >= len(turns):
            return progress
        done = progress.turn

        def advance(progress: Progress, _: int, last: int) -> Progress:
            """Go on until ``last`` of the remaining turns are over."""
            while progress.turn < done + last:
                stage, turn = turns[progress.turn]
                warmup, is_over = schedule.take_turn(density, mode, progress.warmup, stage, turn)
                progress = progress._replace(turn=progress.turn + is_over, warmup=warmup)
                self.checkpoint.note(progress)
            return progress

        is_on_one_cpu = mode.hardware is CPU and not density.on_host and mode.mesh is None
        with ThreadPoolExecutor(2) as pool:
            if is_on_one_cpu and not attempt.spent:
                # Each kernel compiles on another core, while this one traces the next or warms up.
                tuning = pool.submit(stages.lowered_steps(density, progress.warmup).compile)
                sampler = Sampler(density, progress.drawn, mode, self._draws_at_once)
                pool.submit(sampler.compilation())
                tuning.result()
            title = "more warm-up" if attempt.spent else "warm-up"
            # The runner calls ``advance`` a few turns at a time, to show progress and heed Ctrl-C.
            [[progress]] = Runner(mode, title).run(advance, [progress], [len(turns) - done])
        return progress._replace(warmup=mode.fetch(progress.warmup))

    @property
    def _draws_at_once(self) -> int:
        """The draws of each chain between two chances to write the checkpoint.

        ``BLOCK`` is ten. A density on the host is slow, so its draws are saved sooner.
        """
        if self.checkpoint.path is None:
            return self.plan.num_samples
        return min(BLOCK if self.density.on_host else 10 * BLOCK, self.plan.num_samples)

    def _sampled(self, progress: Progress) -> Progress:
        """Take the draws that the attempt still lacks, noting each batch in the checkpoint."""
        while left := self.plan.num_samples - len(progress.draws.log_density):
            count = min(left, self._draws_at_once)
            sampler = Sampler(self.density, progress.drawn, self.mode, count)
            # The draws include the earlier ones, and the tally counts each chain's acceptances.
            sampled, tally, draws = sampler(progress.attempt.thin)
            # Warm-up's run keeps its own mixture, whose spare room a later attempt may need.
            run = progress.warmup.run._replace(
                step=sampled.step, state=self.mode.fetch(sampled.state)
            )
            warmup = progress.warmup._replace(run=run)
            progress = progress._replace(warmup=warmup, tally=tally, draws=draws)
            self.checkpoint.note(progress)
        return progress
