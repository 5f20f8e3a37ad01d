"""What each stage of warm-up does in one of its turns.

The stages are ``climb``, ``survey``, ``scan``, ``group``, ``link`` and ``settle``. Each takes the
density, the ``Warmup``, the number of its turn and its count of turns, and returns a new
``Warmup``. In that order they find the modes, fit a mixture with a component for each, and tune the
step size.

- A *window* is ten steps of every chain. Positions have axes (coordinate, chain).
- A *jump* is a proposal from the mixture. Modes are *linked* once chains may jump between them.
- A *scout* is a chain that restarts at a point where the search suspects a new mode.
- A target is *rugged* if it has far more peaks than the mixture has room for. A chain is *housed*
  if its mode has a component.
- A run's *shortfall* is the search that its target calls for, over the search that was made.

A ``Run`` holds the chains' state and their ``moves``, in which ``scale`` is each chain's step size,
``labels`` is its component, and ``jumps_a_cycle`` is how many of every 16 steps are jumps. The
mixture uses ``count`` components of the ``room`` that it has. Between compiled steps, an eager call
on a CPU works in NumPy, which compiles nothing. So ``xp`` is NumPy there, and otherwise
``jax.numpy``.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.execution.loops import repeat_times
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
from jaxboot.mcmc.warmup.groups import ChainGroups
from jaxboot.mcmc.warmup.mixture import Components, Mixture
from jaxboot.mcmc.warmup.tuning import WINDOW
from jaxboot.random import substream

WINDOWS_AN_EPOCH = 4  # in a turn of climbing or of grouping
WINDOWS_A_FIT = 2  # in a turn of settling
MORE_PROBES = 4  # times as many, after a mode was found only once
_FEWEST_TO_SEARCH = 16  # chains; fewer have none to spare
_GENTLE = 0.1  # of the usual step, with which a scout keeps to its slope
_STEPS_A_SCAN = 2048  # at most, in one turn
_STEPS_A_SCAN_ON_THE_HOST = 40
_TOO_CLOSE_TO_DIFFER = 1e-4  # of a step
_BACKGROUND_RATE = 0.999  # the share of the broad component that its one fit replaces
# Each part of the search draws from its own branch of the run's random numbers.
_PEAKS_BRANCH, _PROBES_BRANCH, _SCAN_BRANCH, _IMAGES_BRANCH = range(2, 6)


class Warmup(NamedTuple):
    """A run, with all that warm-up carries from one turn to the next."""

    run: Run
    groups: ChainGroups
    scan: lines.Scan
    background: Components  # one broad fit to the chains as they first climbed
    origin: (
        OptionalArray  # the starts around which the chains scattered; None if there is no search
    )
    acceptance: AnyArray  # the rate to aim at, were there no noise
    ceiling: AnyArray  # the rate at which a noisy density accepts the shortest steps
    jump_rate: AnyArray  # a running average of the jumps' acceptance
    most_points: Numbers  # that the scans may evaluate
    thoroughness: Numbers  # the number of probes, over that of the first warm-up

    @classmethod
    def of(
        cls, run: Run, origin: OptionalArray, acceptance: AnyArray, most_points: float
    ) -> "Warmup":
        """Return the start of warm-up. It searches only with tuned steps and enough chains."""
        dtype = run.state.position.dtype
        num_chains = len(run.state.log_density)
        searches = run.moves.tunes and num_chains >= _FEWEST_TO_SEARCH
        return cls(
            run=run,
            groups=ChainGroups.new(num_chains, run.state.log_density.dtype),
            scan=lines.Scan.none(run.state),
            background=jax.tree.map(lambda array: array[:1], run.moves.mixture.components),
            origin=origin if searches else None,
            acceptance=namespace(acceptance).asarray(acceptance, dtype),
            ceiling=np.ones((), dtype),
            jump_rate=np.zeros((), dtype),
            most_points=np.float32(most_points),
            thoroughness=np.float32(1),
        )

    def stream_for(self, branch: int) -> AnyArray:
        """Return a key for random numbers that no other branch, and no other step, uses.

        Each part of the search takes one, so that it is independent of the chains' own steps.
        """
        step = int(self.run.step) if namespace(self.run) is np else self.run.step
        return substream(self.run.stream, step, branch)


def superchain_size(num_chains: int) -> int:
    """Return how many chains share a start in each superchain of the nested R-hat.

    Small groups keep the variety that the search has found. Under 64 chains there is none to spare.
    Linking makes the superchains, and the convergence checks and the summary must group the chains
    alike.
    """
    return 4 if num_chains >= 64 else 1


def climb(density: Density, warmup: Warmup, turn: Count, turns: Count) -> Warmup:
    """Let each chain walk alone, with no jumps, and tune a step size of its own.

    This brings the scattered chains up to the modes nearest them, before anything is fitted. Half
    of them hold their discrete values *pinned*, if there are real parameters too.
    """
    xp = namespace(warmup.run)
    moves = warmup.run.moves
    discrete = density.space.discrete
    run = warmup.run.with_moves(jumps_a_cycle=xp.zeros((), np.int32))
    if discrete.any() and not discrete.all():
        # A discrete value may prove good only once the real numbers have had time to suit it.
        run = run.with_moves(pinned=xp.asarray(discrete))
    if xp is not np and moves.walks:  # a trace is spared the moves and components that go unused
        run = run.with_moves(jumps=(), mixture=moves.mixture.first())
    # ``walk`` takes the windows of steps, and tunes their sizes towards the acceptance rate.
    run, _ = tuning.walk(density, run, _in_search(warmup), _aim(warmup), WINDOWS_AN_EPOCH)
    run = run._replace(moves=moves._replace(scale=run.moves.scale))
    return _with_noise_measured(density, warmup._replace(run=run))


def survey(density: Density, warmup: Warmup, turn: Count, turns: Count) -> Warmup:
    """Probe a smooth target for more modes, or plan the scans of a rugged one.

    A *probe* is a random point, which is new if the known modes do not explain its height. A *scan*
    searches the whole range of one coordinate for its best peaks. The clusters are the modes that
    the chains have climbed so far.
    """
    if warmup.origin is None:
        return warmup
    xp = namespace(warmup.run)
    run = warmup.run
    noise = warmup.groups.noise
    clusters = find_clusters(density, run, noise)
    stream = warmup.stream_for(_PEAKS_BRANCH)
    # These are estimated for each coordinate. One with ``FEW_PEAKS`` or more is scanned.
    peaks = lines.count_peaks(density, stream, run.state, warmup.origin, noise)
    # If the chains found many peaks but no one line has, every line with a peak is scanned.
    scans_all = clusters.is_rugged(density) & (peaks < lines.FEW_PEAKS).all()
    peaks = xp.where(scans_all & ~density.space.discrete & (peaks > 0), lines.FEW_PEAKS, peaks)
    scan, shortfall = lines.plan(run.state, peaks, warmup.most_points)
    rugged = scan.goes_on | clusters.is_rugged(density)

    thoroughness = xp.where(rugged, 0, warmup.thoroughness)
    probes, are_new = probe(
        density, warmup.stream_for(_PROBES_BRANCH), run.state, clusters, warmup.origin, thoroughness
    )
    # The largest cluster can best spare chains as scouts.
    # A chain that fits no cluster has the label after the last, and counts as of size 0.
    cluster_size = xp.append(clusters.members().sum(1), 0)[clusters.labels]
    run = _with_scouts(run, probes, are_new, worth=-cluster_size)
    run = run._replace(shortfall=shortfall.astype(np.float32))
    groups = ChainGroups.new(len(cluster_size), noise.dtype)._replace(noise=noise, rugged=rugged)
    return warmup._replace(run=run, groups=groups, scan=scan, background=_background(warmup))


def scan(density: Density, warmup: Warmup, turn: Count, turns: Count) -> Warmup:
    """Go on with the scans. At their end, the lowest chains restart from the best peaks.

    Each scan searches one coordinate of a rugged target, where no slope leads to the best peak. A
    turn takes a bounded number of steps, and is repeated while the scans go on.
    """
    xp = namespace(warmup.run)
    run = warmup.run
    inputs = density, warmup.stream_for(_SCAN_BRANCH), warmup.origin, warmup.scan
    # A density that runs in plain Python is slow, so its turns are short.
    if density.on_host and xp is np:
        progress = lines.scan_on(*inputs, _STEPS_A_SCAN_ON_THE_HOST)
    else:
        progress = jax.tree.map(xp.asarray, _scan_on(*inputs))
    are_new = ~progress.goes_on & xp.isfinite(progress.found.log_density)
    run = _with_scouts(run, progress.found, are_new, run.state.log_density)
    return warmup._replace(run=run, scan=progress)


@kernel()
def _scan_on(density: Density, stream: AnyArray, origin: AnyArray, scan: lines.Scan) -> lines.Scan:
    """Take one turn's steps of the scans as a compiled loop, for a density that JAX traces."""
    return lines.scan_on(density, stream, origin, scan, _STEPS_A_SCAN)


def group(density: Density, warmup: Warmup, turn: Count, turns: Count) -> Warmup:
    """Sort the chains into modes, restart the stragglers, and fit each mode to its own chains.

    ``regroup`` does the first two, and gives each mode a component and a share of the chains. The
    mixture then has a fit for each mode by the time that they are linked.
    """
    xp = namespace(warmup.run)
    run = warmup.run
    in_search = _in_search(warmup)
    # An image is a chain's mirror between two bounds, or a swap of its exchangeable entries.
    if warmup.origin is not None:
        run = run._replace(
            state=visit_images(density, warmup.stream_for(_IMAGES_BRANCH), run.state)
        )
    run, groups = _groups.regroup(density, run, warmup.groups, later=turns - 1 - turn)
    # Two parts of a cluster that has split must not go on with one fit.
    counted = groups.housed & (run.moves.mixture.count > 1)
    if xp is not np or counted.any():
        # ``refit`` expects two snapshots of the chains, so it is given this one twice.
        run = tuning.refit(run, xp.tile(run.state.position, 2), counted, in_search)

    def window(_: Count, warmup: Warmup) -> Warmup:
        # Until the modes are linked, a jump into another would blur the fits of both.
        return _fitted(density, warmup, in_search, 1, may_jump=warmup.run.moves.mixture.count == 1)

    warmup = in_turns(window, warmup._replace(run=run, groups=groups), WINDOWS_AN_EPOCH)
    return _with_noise_measured(density, warmup)


def link(density: Density, warmup: Warmup, turn: Count, turns: Count) -> Warmup:
    """Link the modes by jumps, and start superchains, whose memory the nested R-hat tests.

    A *superchain* is a few chains that restart from one point. The chains lie in order of mode, so
    each mode keeps its share of them. If some modes have no component, a broad one is added to
    cover them.
    """
    xp = namespace(warmup.run)
    run = warmup.run
    groups = warmup.groups
    # A mode that was found only once suggests others that were not found at all (Good, 1953).
    # ``finders`` counts the chains that reached each chain's mode by themselves. A shortfall above
    # 1 asks for another search.
    is_lone = (groups.finders == 1).any() & (run.moves.mixture.count > 1) & ~groups.rugged
    is_lone &= warmup.origin is not None and not density.space.discrete.any()
    shortfall = xp.where(is_lone, np.float32(MORE_PROBES), run.shortfall)

    # Between discrete values the density may dip anywhere, and their own move crosses those dips.
    is_crowded = (groups.rugged | ~groups.housed.all()) & (not density.space.discrete.any())
    mixture = run.moves.mixture
    if mixture.room > 1:
        with_more = _with_background(mixture, warmup.background, groups.housed)
        mixture = jax.tree.map(partial(xp.where, is_crowded), with_more, mixture)

    # Each run of consecutive chains becomes a superchain, by restarting from its middle one.
    chain = np.arange(len(groups.housed))
    size = superchain_size(len(chain))
    leaders = np.minimum(chain - chain % size + size // 2, len(chain) - 1)
    run = run._replace(state=run.state.of_chains(leaders), shortfall=shortfall)
    # A trace does not know the number of modes, so it links them if there is room for several.
    run = run.with_moves(
        mixture=mixture,
        scale=xp.full_like(run.moves.scale, _usual_step(run)),
        labels=run.moves.labels[leaders],
        linked=bool(mixture.count > 1) if xp is np else mixture.room > 1,
    )
    return warmup._replace(run=run, groups=groups._replace(housed=xp.ones_like(groups.housed)))


def settle(density: Density, warmup: Warmup, turn: Count, turns: Count) -> Warmup:
    """Step with one step size for all, while the fit is averaged.

    This ends warm-up. It refines the proposal that sampling keeps, and gives the superchains time
    to forget their shared starts.
    """
    settled = namespace(warmup.run).asarray(WINDOWS_A_FIT * turn, warmup.jump_rate.dtype)
    return _fitted(density, warmup, settled, WINDOWS_A_FIT, may_jump=True)


def unlinked(warmup: Warmup) -> Warmup:
    """Make ready for more warm-up, with each chain in the component that suits it best.

    A call that warms up again, since it has not converged or may have missed a mode, does this
    first. Grouping needs each chain to keep to one component. The old masses are forgotten, and no
    mode counts any longer as found only once.
    """
    run = warmup.run
    # The terms are each component's log weight plus its log density.
    labels = run.moves.mixture.log_terms(run.state.position).argmax(0).astype(np.int32)
    groups = warmup.groups._replace(mass=np.full_like(warmup.groups.mass, -np.inf))
    groups = groups._replace(finders=np.full_like(groups.finders, len(labels)))
    return warmup._replace(run=run.with_moves(labels=labels, linked=False), groups=groups)


def lowered_steps(density: Density, warmup: Warmup) -> Lowering:
    """Trace, but do not compile, the window of steps with which an eager warm-up begins.

    The caller compiles it in another thread, and meanwhile traces the program that samples.
    """
    return tuning.tune.lower(density, warmup.run, _in_search(warmup), _aim(warmup))


def in_turns(turn: Callable[[Count, Warmup], Warmup], warmup: Warmup, count: int) -> Warmup:
    """Apply ``turn(number, warmup)`` so many times, in a Python loop for NumPy, else in JAX's.

    So one stage serves an eager call, and a trace that must not unroll its turns.
    """
    return repeat_times(count, turn, warmup, traced=namespace(warmup.run) is not np)


def _in_search(warmup: Warmup) -> AnyArray:
    """Return -1, which as the count of settled windows tells the tuning that the search goes on.

    Each chain then tunes a step size of its own, since the modes may differ in width.
    """
    return -namespace(warmup.run).ones_like(warmup.ceiling)


def _aim(warmup: Warmup) -> AnyArray:
    """Return the acceptance rate to tune for, lowered by as much as a density's noise rejects."""
    return warmup.acceptance * warmup.ceiling


def _usual_step(run: Run) -> AnyArray:
    """Return the geometric mean of the chains' step sizes.

    All chains share it once the modes are linked, and scouts start with a fraction of it.
    """
    xp = namespace(run.moves.scale)
    return xp.exp(xp.log(run.moves.scale).mean())


def _fitted(
    density: Density, warmup: Warmup, settled: AnyArray, length: int, may_jump: Flag
) -> Warmup:
    """Take ``length`` windows, and then fit the mixture and the jumps to them.

    ``settled`` counts the windows since the modes were linked, and is -1 before that. Grouping and
    settling both step by this. ``tuning.walk`` takes the steps and tunes their sizes, and
    ``tuning.refit`` moves the mixture towards the positions. From the jumps' acceptance,
    ``tuning.with_jumps_tuned`` then sets ``jumps_a_cycle`` and ``refresh``, the share of a position
    that a *partial* jump redraws. Jumps are partial only in many dimensions, and otherwise
    ``refresh`` is None.
    """
    run = warmup.run
    xp = namespace(run)
    # Partial jumps keep their tuned share of the steps, since in many dimensions they supply the
    # draws that mend the fit. Whole jumps keep a fixed share until warm-up is over, so that their
    # acceptance is still measured while a poor fit would tune them out.
    tuned_share = run.moves.jumps_a_cycle * (run.moves.refresh is not None)
    jumps_a_cycle = xp.maximum(tuned_share, tuning.JUMPS_A_CYCLE) * may_jump
    run = run.with_moves(jumps_a_cycle=xp.asarray(jumps_a_cycle, np.int32))
    run, (positions, is_jump, accepted) = tuning.walk(density, run, settled, _aim(warmup), length)

    snapshots = as_columns(positions[WINDOW // 2 - 1 :: WINDOW // 2])  # two in each window
    run = tuning.refit(run, snapshots, warmup.groups.housed, settled)

    num_jumps = xp.maximum(is_jump.sum(), 1).astype(warmup.jump_rate.dtype)
    latest = xp.where(is_jump, accepted, 0).sum() / num_jumps
    # ``newest_share`` is the weight of these windows in a running average.
    usual = warmup.jump_rate + (latest - warmup.jump_rate) * tuning.newest_share(settled, length)
    return warmup._replace(run=tuning.with_jumps_tuned(run, latest, usual), jump_rate=usual)


def _with_noise_measured(density: Density, warmup: Warmup) -> Warmup:
    """Measure a density's noise, by proposals that are too close to differ for any other reason.

    A density is *noisy* if its value may be a random estimate. Noise rejects even the shortest
    steps, so a fixed acceptance rate would shrink them to nothing. The new ``ceiling`` lowers the
    rate to aim at, and the noise's standard deviation widens the tolerances by which chains are
    sorted into modes.
    """
    if not density.noisy:
        return warmup
    xp = namespace(warmup.run)
    moves = warmup.run.moves
    positions, values = warmup.run.state
    widths = xp.diagonal(moves.mixture.components.factor, axis1=1, axis2=2)[moves.labels].T
    nearby = positions + _TOO_CLOSE_TO_DIFFER * moves.scale[None] * widths
    differences = density.evaluate(nearby) - values
    differences = xp.where(xp.isfinite(differences), differences, 0)
    chance_to_accept = xp.exp(differences.clip(max=0)).mean()
    # The mean with the last ceiling steadies the estimate.
    ceiling = (warmup.ceiling + chance_to_accept) / 2
    # A difference of two evaluations has twice the variance of one.
    groups = warmup.groups._replace(noise=xp.sqrt((differences * differences).mean() / 2))
    return warmup._replace(groups=groups, ceiling=ceiling.astype(warmup.ceiling.dtype))


def _with_scouts(run: Run, points: State, are_new: AnyArray, worth: AnyArray) -> Run:
    """Restart up to a quarter of the chains, those of least ``worth``, at the first new points.

    This is how a point that the search has found gets a chain to climb its mode. ``points`` come
    best first, ``are_new`` has an entry for each, and ``worth`` has one for each chain.
    """
    xp = namespace(run)
    rank = xp.argsort(xp.argsort(worth, stable=True))
    point = xp.minimum(rank, len(are_new) - 1)
    restarts = (rank < len(worth) // 4) & are_new[point]
    state = jax.tree.map(partial(xp.where, restarts), points.of_chains(point), run.state)
    scale = xp.where(restarts, _GENTLE * _usual_step(run), run.moves.scale)
    return run._replace(state=state).with_moves(scale=scale)


def _background(warmup: Warmup) -> Components:
    """Fit one component to all the chains that have kept up, whatever peaks they are on.

    It is kept until linking, where it may join the mixture to cover the modes that have no room. A
    chain has kept up if its log density is within a margin of the median.
    """
    xp = namespace(warmup.run)
    positions, values = warmup.run.state
    keeps_up = values >= xp.median(values) - _groups.margin_of(len(positions), warmup.groups.noise)
    shares = keeps_up.astype(positions.dtype)[None]
    rate = xp.full(1, _BACKGROUND_RATE, positions.dtype)
    # ``refit`` replaces the share ``rate`` of the old fit by one to the weighted positions.
    return _mixture.refit(positions, warmup.background, shares, rate)


def _with_background(mixture: Mixture, background: Components, housed: AnyArray) -> Mixture:
    """Add the broad component, through which jumps reach the small modes that have none.

    If the mixture is full, it takes the place of the lowest mode's. Its weight is the share of the
    chains that are not housed, and at least one over the room.
    """
    xp = namespace(mixture)
    is_background = xp.arange(mixture.room) == xp.minimum(mixture.count, mixture.room - 1)
    components = jax.tree.map(
        partial(xp.where, is_background[:, None, None]), background, mixture.components
    )
    share = xp.maximum(1 - housed.mean(), 1 / mixture.room).astype(mixture.weight.dtype)
    others = xp.where(is_background, 0, mixture.weight)
    weight = xp.where(is_background, share, (1 - share) * others / others.sum())
    return Mixture(components, weight, xp.minimum(mixture.count + 1, mixture.room))
