"""What each stage of warm-up does in one of its turns.

Between compiled steps, an eager call on a CPU works in NumPy, which compiles nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.execution.loops import fori_loop
from jaxboot._core.execution.programs import Lowering, kernel
from jaxboot._core.types import AnyArray, Count, Flag, Numbers, OptionalArray, namespace
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc._moves import State
from jaxboot.mcmc.output.modes import as_columns
from jaxboot.mcmc.search import lines
from jaxboot.mcmc.search.clusters import find_clusters
from jaxboot.mcmc.search.images import visit_images
from jaxboot.mcmc.search.probes import probe
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.warmup import groups as _groups
from jaxboot.mcmc.warmup import mixture as _mixture
from jaxboot.mcmc.warmup import tuning
from jaxboot.mcmc.warmup.groups import Groups
from jaxboot.mcmc.warmup.mixture import Components, Mixture
from jaxboot.mcmc.warmup.tuning import WINDOW
from jaxboot.random import substream

WINDOWS_AN_EPOCH = 4  # in a turn of climbing or of grouping
WINDOWS_A_FIT = 2  # in a turn of settling
MORE_PROBES = 4  # times as many, after a mode was found only once
_FEWEST_TO_SEARCH = 16  # chains; fewer have none to spare
_GENTLE = 0.1  # of the usual step, with which a scout keeps to its slope
_STEPS_A_SCAN, _STEPS_A_SCAN_ON_THE_HOST = 2048, 40
_TOO_CLOSE_TO_DIFFER = 1e-4  # of a step


class Warmup(NamedTuple):
    """A run, with all that warm-up carries from one turn to the next."""

    run: Run
    groups: Groups
    scan: lines.Scan
    background: Components  # one broad fit to the chains as they first climbed
    origin: OptionalArray  # of the scatter, or None if there is no search
    acceptance: AnyArray  # the rate to aim at, were there no noise
    ceiling: AnyArray  # the rate at which a noisy density accepts the shortest steps
    jump_rate: AnyArray
    most_points: Numbers  # that the scans may take
    thoroughness: Numbers  # the probes, in first attempts

    @classmethod
    def of(
        cls, run: Run, origin: OptionalArray, acceptance: AnyArray, most_points: float
    ) -> "Warmup":
        values, dtype = run.state.log_density, run.state.position.dtype
        rates = (namespace(rate).asarray(rate, dtype) for rate in (acceptance, 1, 0))
        groups, scan = Groups.new(len(values), values.dtype), lines.Scan.none(run.state)
        background = jax.tree.map(lambda array: array[:1], run.moves.mixture.components)
        origin = origin if run.moves.tunes and len(values) >= _FEWEST_TO_SEARCH else None
        return cls(
            run, groups, scan, background, origin, *rates, np.float32(most_points), np.float32(1)
        )  # type: ignore[call-arg]

    def stream_for(self, branch: int) -> AnyArray:
        """Return random words that no other stage, and no other turn, uses."""
        step = self.run.step
        return substream(
            self.run.stream, int(step) if namespace(self.run) is np else step, branch + 2
        )


def superchain_size(num_chains: int) -> int:
    """Small groups keep the search's variety. Under 64 chains there is none to spare."""
    return 4 if num_chains >= 64 else 1


def climb(density: Density, warmup: Warmup, turn: Count, turns: Count) -> Warmup:
    """Each chain walks alone, and tunes a step size of its own."""
    xp, moves, discrete = namespace(warmup.run), warmup.run.moves, density.space.discrete
    run = warmup.run.with_moves(jumps_a_cycle=xp.zeros((), np.int32))
    if discrete.any() and not discrete.all():
        # A discrete value may prove good only once the real numbers have had time to suit it.
        run = run.with_moves(pinned=xp.asarray(discrete))
    if xp is not np and moves.walks:  # a trace is spared the moves and components that go unused
        run = run.with_moves(jumps=(), mixture=moves.mixture.first())
    run, _ = tuning.walk(density, run, _in_search(warmup), _aim(warmup), WINDOWS_AN_EPOCH)
    run = run._replace(moves=moves._replace(scale=run.moves.scale))
    return _with_noise_measured(density, warmup._replace(run=run))


def survey(density: Density, warmup: Warmup, turn: Count, turns: Count) -> Warmup:
    """Probe a smooth target for more modes, or plan the scans of a rugged one."""
    if warmup.origin is None:
        return warmup
    xp, run, noise = namespace(warmup.run), warmup.run, warmup.groups.noise
    clusters = find_clusters(density, run, noise)
    peaks = lines.count_peaks(density, warmup.stream_for(0), run.state, warmup.origin, noise)
    is_crowded = clusters.is_rugged(density) & (peaks < lines.FEW_PEAKS).all()
    peaks = xp.where(is_crowded & ~density.space.discrete & (peaks > 0), lines.FEW_PEAKS, peaks)
    scan, shortfall = lines.plan(run.state, peaks, warmup.most_points)
    rugged = scan.goes_on | clusters.is_rugged(density)

    thoroughness = xp.where(rugged, 0, warmup.thoroughness)
    probes, are_new = probe(
        density, warmup.stream_for(1), run.state, clusters, warmup.origin, thoroughness
    )
    company = xp.append(clusters.members().sum(1), 0)[clusters.labels]
    run = _with_scouts(run, probes, are_new, -company)._replace(
        shortfall=shortfall.astype(np.float32)
    )
    groups = Groups.new(len(company), noise.dtype)._replace(noise=noise, rugged=rugged)
    return warmup._replace(run=run, groups=groups, scan=scan, background=_background(warmup))


def scan(density: Density, warmup: Warmup, turn: Count, turns: Count) -> Warmup:
    """Go on with the scans. At their end, the lowest chains restart from the best peaks."""
    xp, run = namespace(warmup.run), warmup.run
    inputs = density, warmup.stream_for(2), warmup.origin, warmup.scan
    if density.on_host and xp is np:
        progress = lines.scan_on(*inputs, _STEPS_A_SCAN_ON_THE_HOST)
    else:
        progress = jax.tree.map(xp.asarray, _scan_on(*inputs))
    are_new = ~progress.goes_on & xp.isfinite(progress.found.log_density)
    run = _with_scouts(run, progress.found, are_new, run.state.log_density)
    return warmup._replace(run=run, scan=progress)


@kernel()
def _scan_on(density: Density, stream: AnyArray, origin: AnyArray, scan: lines.Scan) -> lines.Scan:
    return lines.scan_on(density, stream, origin, scan, _STEPS_A_SCAN)


def group(density: Density, warmup: Warmup, turn: Count, turns: Count) -> Warmup:
    """Sort the chains into modes, restart the stragglers, and fit each mode to its own chains."""
    xp, run, in_search = namespace(warmup.run), warmup.run, _in_search(warmup)
    if warmup.origin is not None:
        run = run._replace(state=visit_images(density, warmup.stream_for(3), run.state))
    run, groups = _groups.regroup(density, run, warmup.groups, turns - 1 - turn)
    # Two parts of a cluster that has split must not go on with one fit.
    counted = groups.housed & (run.moves.mixture.count > 1)
    if xp is not np or counted.any():
        run = tuning.refit(run, xp.tile(run.state.position, 2), counted, in_search)

    def window(_: Count, warmup: Warmup) -> Warmup:
        # Until the modes are linked, a jump into another would blur the fits of both.
        return _fitted(density, warmup, in_search, 1, may_jump=warmup.run.moves.mixture.count == 1)

    warmup = in_turns(window, warmup._replace(run=run, groups=groups), WINDOWS_AN_EPOCH)
    return _with_noise_measured(density, warmup)


def link(density: Density, warmup: Warmup, turn: Count, turns: Count) -> Warmup:
    """Link the modes by jumps, and start superchains, whose memory the nested R-hat tests.

    The chains lie in order of mode, so each mode keeps its share of them.
    """
    xp, run, groups = namespace(warmup.run), warmup.run, warmup.groups
    # A mode that was found only once suggests others that were not found at all (Good, 1953).
    is_lone = (groups.finders == 1).any() & (run.moves.mixture.count > 1) & ~groups.rugged
    is_lone &= warmup.origin is not None and not density.space.discrete.any()
    shortfall = xp.where(is_lone, np.float32(MORE_PROBES), run.shortfall)

    # Between discrete values the density may dip anywhere, and hops cross such valleys.
    is_crowded = (groups.rugged | ~groups.housed.all()) & (not density.space.discrete.any())
    mixture = run.moves.mixture
    if mixture.room > 1:
        with_more = _with_background(mixture, warmup.background, groups.housed)
        mixture = jax.tree.map(partial(xp.where, is_crowded), with_more, mixture)

    chain, size = np.arange(len(groups.housed)), superchain_size(len(groups.housed))
    leaders = np.minimum(chain - chain % size + size // 2, len(chain) - 1)
    run = run._replace(state=run.state.of_chains(leaders), shortfall=shortfall).with_moves(
        mixture=mixture,
        scale=xp.full_like(run.moves.scale, _usual_step(run)),
        labels=run.moves.labels[leaders],
        linked=bool(mixture.count > 1) if xp is np else mixture.room > 1,
    )
    return warmup._replace(run=run, groups=groups._replace(housed=xp.ones_like(groups.housed)))


def settle(density: Density, warmup: Warmup, turn: Count, turns: Count) -> Warmup:
    """Step with one step size for all, while the fit is averaged."""
    settled = namespace(warmup.run).asarray(WINDOWS_A_FIT * turn, warmup.jump_rate.dtype)
    return _fitted(density, warmup, settled, WINDOWS_A_FIT, may_jump=True)


def unlinked(warmup: Warmup) -> Warmup:
    """Make ready for more warm-up, with each chain in the component that suits it best."""
    run = warmup.run
    labels = run.moves.mixture.log_terms(run.state.position).argmax(0).astype(np.int32)
    groups = warmup.groups._replace(mass=np.full_like(warmup.groups.mass, -np.inf))
    groups = groups._replace(finders=np.full_like(groups.finders, len(labels)))
    return warmup._replace(run=run.with_moves(labels=labels, linked=False), groups=groups)


def lowered_steps(density: Density, warmup: Warmup) -> Lowering:
    """Trace the kernel with which an eager warm-up begins, so that any thread may compile it."""
    return tuning.tune.lower(density, warmup.run, _in_search(warmup), _aim(warmup))


def in_turns(turn: Callable[[Count, Warmup], Warmup], warmup: Warmup, count: int) -> Warmup:
    if namespace(warmup.run) is not np:
        return fori_loop(0, count, turn, warmup)
    for number in range(count):
        warmup = turn(number, warmup)
    return warmup


def _in_search(warmup: Warmup) -> AnyArray:
    return -namespace(warmup.run).ones_like(warmup.ceiling)


def _aim(warmup: Warmup) -> AnyArray:
    return warmup.acceptance * warmup.ceiling


def _usual_step(run: Run) -> AnyArray:
    xp = namespace(run.moves.scale)
    return xp.exp(xp.log(run.moves.scale).mean())


def _fitted(
    density: Density, warmup: Warmup, settled: AnyArray, length: int, may_jump: Flag
) -> Warmup:
    """Take ``length`` windows, and then fit the mixture and the jumps to them."""
    run, xp, dtype = warmup.run, namespace(warmup.run), warmup.jump_rate.dtype
    jumps_a_cycle = xp.maximum(
        run.moves.jumps_a_cycle * (run.moves.refresh is not None), tuning.JUMPS_A_CYCLE
    )
    run = run.with_moves(jumps_a_cycle=xp.asarray(jumps_a_cycle * may_jump, np.int32))
    run, (positions, jumps, rates) = tuning.walk(density, run, settled, _aim(warmup), length)
    snapshots = as_columns(positions[WINDOW // 2 - 1 :: WINDOW // 2])
    run = tuning.refit(run, snapshots, warmup.groups.housed, settled)
    latest = xp.where(jumps, rates, 0).sum() / xp.maximum(jumps.sum(), 1).astype(dtype)
    usual = warmup.jump_rate + (latest - warmup.jump_rate) * tuning.newest_share(settled, length)
    return warmup._replace(run=tuning.with_jumps_tuned(run, latest, usual), jump_rate=usual)


def _with_noise_measured(density: Density, warmup: Warmup) -> Warmup:
    """Measure a density's noise, by proposals that are too close to differ for any other reason.

    Noise rejects even the shortest steps, so a fixed acceptance rate would shrink them to nothing.
    """
    if not density.noisy:
        return warmup
    xp, moves, (positions, values) = namespace(warmup.run), warmup.run.moves, warmup.run.state
    widths = xp.diagonal(moves.mixture.components.factor, axis1=1, axis2=2)[moves.labels].T
    errors = (
        density.evaluate(positions + _TOO_CLOSE_TO_DIFFER * moves.scale[None] * widths) - values
    )
    errors = xp.where(xp.isfinite(errors), errors, 0)
    ceiling = (warmup.ceiling + xp.exp(errors.clip(max=0)).mean()) / 2
    groups = warmup.groups._replace(noise=xp.sqrt((errors * errors).mean() / 2))
    return warmup._replace(groups=groups, ceiling=ceiling.astype(warmup.ceiling.dtype))


def _with_scouts(run: Run, points: State, are_new: AnyArray, worth: AnyArray) -> Run:
    """Restart up to a quarter of the chains, those of least ``worth``, at the first new points."""
    xp = namespace(run)
    place = xp.argsort(xp.argsort(worth, stable=True))
    chosen = xp.minimum(place, len(are_new) - 1)
    goes = (place < len(worth) // 4) & are_new[chosen]
    state = jax.tree.map(partial(xp.where, goes), points.of_chains(chosen), run.state)
    scale = xp.where(goes, _GENTLE * _usual_step(run), run.moves.scale)
    return run._replace(state=state).with_moves(scale=scale)


def _background(warmup: Warmup) -> Components:
    """Fit one component to all the chains that have kept up, whatever peaks they are on."""
    xp, (positions, values) = namespace(warmup.run), warmup.run.state
    keeps_up = values >= xp.median(values) - _groups.margin_of(len(positions), warmup.groups.noise)
    shares, rate = keeps_up.astype(positions.dtype)[None], xp.full(1, 0.999, positions.dtype)
    return _mixture.refit(positions, warmup.background, shares, rate)


def _with_background(mixture: Mixture, background: Components, housed: AnyArray) -> Mixture:
    """Add the broad component, through which jumps reach the small modes that have none.

    If the mixture is full, it takes the place of the lowest mode's.
    """
    xp = namespace(mixture)
    is_own = xp.arange(mixture.room) == xp.minimum(mixture.count, mixture.room - 1)
    components = jax.tree.map(
        partial(xp.where, is_own[:, None, None]), background, mixture.components
    )
    share = xp.maximum(1 - housed.mean(), 1 / mixture.room).astype(mixture.weight.dtype)
    others = xp.where(is_own, 0, mixture.weight)
    weight = xp.where(is_own, share, (1 - share) * others / others.sum())
    return Mixture(components, weight, xp.minimum(mixture.count + 1, mixture.room))
