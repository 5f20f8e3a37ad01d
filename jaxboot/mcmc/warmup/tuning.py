"""Windows of Metropolis steps, over which the step sizes are tuned and the mixture is fitted.

A *window* is ten steps of every chain. A *walk* is a random-walk move, and a *jump* is a proposal
from the fitted mixture; a *partial* jump redraws only the share ``refresh`` of a position. Step
sizes follow a Robbins-Monro recursion towards a target acceptance rate. The mixture follows a
running average of the chains' means and covariances.

While warm-up searches for modes, ``settled`` is -1 and each chain tunes a step size of its own.
Once the modes are *linked*, so that chains jump between them, ``settled`` counts the windows since.
All chains then share a step size, and the adaptation slows down.

Warm-up's stages call ``walk`` and then ``refit``. A ``Run`` holds the chains' state, with axes
(coordinate, chain), and their ``moves``, in which ``scale`` is each chain's step size and
``labels`` is its component. The moves take turns in a *cycle* of 16 steps. ``size`` is the number
of coordinates.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.programs import kernel
from jaxboot._core.types import AnyArray, PyTree, namespace
from jaxboot.mcmc._ensemble import BLOCK, CYCLE, KnownDensities, Run, Step, advance, scan_block
from jaxboot.mcmc._moves import State
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.space import TURN

WINDOW = BLOCK  # steps
JUMPS_A_CYCLE = 4  # until their success is known, and at least so many between several modes
_MOST_JUMPS_A_CYCLE = 13  # without some steps, a chain in a tail that the fit misses would stick
_OWN_GAIN = 0.6  # of a lone chain's log step size, which may have to change by many powers of ten
# The gain of the shared log step size has this ceiling. Below it, the gain falls as 1 / windows.
_MOST_SHARED_GAIN = 0.5
_STEPS_TO_HALVE_THE_GAIN = 10
_FASTEST_REFIT = 0.7  # the share of a covariance that one fit may replace, so it cannot collapse
_EVEN_SHARE = 0.15  # of the jumps go to all modes alike, so that a light one's weight is known too
_DRAWS_A_DIMENSION = 10  # the independent draws that a covariance should be fitted to
_DRAWS_FOR_A_ROUGH_FIT = 4  # the same, where partial jumps will mend the fit
_FEWEST_DRAWS = 80  # in all, for such a rough fit
_RATE_OF_PARTIAL_JUMPS = 0.25  # the acceptance rate to which their refresh is tuned
_LEAST_REFRESH = 0.01


def steps_to_fit(size: int, num_chains: int, has_partial_jumps: bool) -> float:
    """Return the steps, of all chains together, that a covariance should be fitted to.

    A walk needs ``3 * size`` steps for an independent draw. Partial jumps gain so much from a rough
    fit that they soon mend it, so they make do with fewer draws, and count each chain as one. This
    sets both the rate of each refit and the default length of warm-up.
    """
    draws = _DRAWS_A_DIMENSION * size
    if has_partial_jumps:
        draws = max(_DRAWS_FOR_A_ROUGH_FIT * size - num_chains, _FEWEST_DRAWS)
    return 3 * size * draws


def newest_share(settled: AnyArray, length: int) -> AnyArray:
    """Return the weight of the last ``length`` windows in a running average over the settled ones.

    Each window counts about in proportion to its number, so the average forgets its start. The
    mixture's weights and the jumps' acceptance rate are averaged so.
    """
    return (2 * length / (settled.clip(0) + length + 1)).clip(max=1)


def walk(
    density: Density, run: Run, settled: AnyArray, acceptance: AnyArray, length: int
) -> tuple[Run, PyTree]:
    """Take ``length`` windows of steps, tuning the step sizes towards the rate ``acceptance``.

    Return the run and a history of three arrays, each with a row for each step: the positions,
    whether the step was a jump, and the share of the chains that accepted.
    """
    xp = namespace(run.moves.scale)
    # An eager call evaluates a density in plain Python between calls of ``tune``, which then takes
    # one step with the values that it is given as ``KnownDensities``.
    by_step = density.on_host and xp is np

    def block(run: Run, _: None) -> tuple[Run, PyTree]:
        target = KnownDensities.of(density, run) if by_step else density
        step, state, scale, history = tune(target, run, settled, acceptance)
        return run._replace(step=step, state=state).with_moves(scale=scale), history

    if xp is jnp:
        run, by_window = scan(block, run, length=length)
        return run, [array.reshape(-1, *array.shape[2:]) for array in by_window]
    parts = []
    for _ in range(length * WINDOW if by_step else length):
        run, part = block(run, None)
        parts.append(part)
    step, state, scale = jax.tree.map(np.asarray, (run.step, run.state, run.moves.scale))
    history = [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
    return run._replace(step=step, state=state).with_moves(scale=scale), history


@kernel()
def tune(
    density: Density | KnownDensities, run: Run, settled: AnyArray, acceptance: AnyArray
) -> PyTree:
    """Take a block of steps, each of which nudges the step sizes towards the ``acceptance``.

    A block is a window, or one step if the densities are known beforehand. ``scan_block`` scans
    over its steps, and ``advance`` takes one. Return the next step's number, the state, the step
    sizes, and the history that ``walk`` gives.
    """
    dtype = run.state.position.dtype
    num_chains = len(run.state.log_density)
    # The acceptance rate of many chains is less noisy, so it bears a larger gain.
    gain = (num_chains**0.5 + 1) / (_STEPS_TO_HALVE_THE_GAIN * (jnp.maximum(settled, 0) + 1))
    gain = jnp.minimum(gain, _MOST_SHARED_GAIN)

    def one_step(
        carry: tuple[State, AnyArray], step: Step
    ) -> tuple[tuple[State, AnyArray], PyTree]:
        state, scale = carry
        state, info = advance(density, run._replace(state=state).with_moves(scale=scale), step)
        accepted = info.accepted.astype(dtype)
        own_change = _OWN_GAIN * (accepted - acceptance)
        shared_change = gain * (accepted.mean() - acceptance)
        # Only a step of a walk that uses the step size says anything about that size.
        for move, due in zip(run.moves.all, step.due, strict=True):
            if move._adapts and not move.is_jump:
                log_change = jnp.where(settled < 0, own_change, shared_change)
                scale *= jnp.exp(jnp.where(due, log_change, 0))
        if (is_angle := run.moves.mixture.components.is_angle) is not None:
            # On a circle even the longest step may be accepted too often, and would overflow.
            # So if all coordinates are angles, the step size is at most a full circle.
            scale = jnp.where(is_angle.all(), jnp.minimum(scale, TURN), scale)
        return (state, scale), (state.position, step.is_jump, accepted.mean())

    (state, scale), history = scan_block(density, run, one_step, (run.state, run.moves.scale))
    num_steps = len(history[0])
    return run.step + num_steps, state, scale, history


def with_jumps_tuned(run: Run, latest_rate: AnyArray, usual_rate: AnyArray) -> Run:
    """Choose how much of a position a jump draws afresh, and how many steps of a cycle are jumps.

    The rates are the jumps' acceptance in the latest windows, and its running average. Warm-up
    calls this after each fit, so that jumps get many steps only where they pay.
    """
    xp = namespace(usual_rate)
    moves = run.moves
    size = len(run.state.position)
    has_one_mode = moves.mixture.count == 1
    refresh = 1.0
    if moves.refresh is not None:
        tuned = xp.clip(
            moves.refresh * xp.exp(latest_rate - _RATE_OF_PARTIAL_JUMPS), _LEAST_REFRESH, 1
        )
        # Only a whole draw can cross to another mode.
        refresh = xp.where(has_one_mode, tuned, 1).astype(np.float32)
        moves = moves.with_refresh(refresh)
    # Each kind of move gets steps in proportion to how much of the position one of them forgets.
    # An accepted jump keeps sqrt(1 - refresh**2) of it. A walk's autocorrelation time is about
    # 3 * size steps, and the share that one step forgets is about 2 over that.
    jump_yield = usual_rate * (1 - xp.sqrt(1 - refresh**2))
    walk_yield = 1 / (1.5 * size)
    jumps = xp.round(CYCLE * jump_yield / (jump_yield + walk_yield)).astype(np.int32)
    fewest = xp.where(has_one_mode & (moves.refresh is None), 0, JUMPS_A_CYCLE).astype(np.int32)
    jumps = xp.clip(jumps, fewest, _MOST_JUMPS_A_CYCLE)
    return run._replace(moves=moves._replace(jumps_a_cycle=jumps))


def refit(run: Run, positions: AnyArray, counted: AnyArray, settled: AnyArray) -> Run:
    """Move the mixture part of the way towards a fit to the chains' latest positions.

    ``positions`` holds two snapshots of all chains for each window, side by side as columns. Only
    the chains that ``counted`` marks are fitted. Until the modes are linked, each chain belongs to
    its own component. After that this is a step of the EM algorithm, which fits the weights too.
    """
    xp = namespace(positions)
    moves = run.moves
    old = moves.mixture
    size = len(positions)
    component = xp.arange(old.room)
    num_snapshots = positions.shape[1] // len(counted)
    num_windows = num_snapshots // 2

    if moves.linked:
        # These are the chances that each position came from each component.
        responsibilities = xp.exp(old.log_shares(positions)) * xp.tile(counted, num_snapshots)[None]
    else:
        members = (moves.labels[None] == component[:, None]) & counted[None]
        responsibilities = xp.tile(members.astype(positions.dtype), num_snapshots)
    chains_in_each = responsibilities.sum(1) / num_snapshots

    # At first a window replaces as much of a fit as it supplies of the steps that a fit needs.
    # That rate falls as the chains settle, and is compounded over the windows.
    steps_needed = steps_to_fit(size, len(counted), moves.refresh is not None)
    first_rates = (chains_in_each * (WINDOW / steps_needed)).clip(max=_FASTEST_REFIT)
    middle_window = settled.clip(0) + (num_windows - 1) / 2
    rates_a_window = first_rates / (1 + first_rates * middle_window / 2)
    rates = (1 - (1 - rates_a_window) ** num_windows).clip(max=_FASTEST_REFIT)
    new = old.refitted(positions, responsibilities, rates)

    if moves.linked:
        in_use = (component < old.count).astype(chains_in_each.dtype)
        by_chains = (1 - _EVEN_SHARE) * chains_in_each / chains_in_each.sum()
        latest = by_chains + _EVEN_SHARE * in_use / in_use.sum()
        weight = old.weight + (latest - old.weight) * newest_share(settled, num_windows)
        new = new._replace(weight=weight)

    # During the search, a wider fit must not undo the step sizes that the chains have found.
    # ``log_volume`` is the log determinant of a Cholesky factor, so this is a width's mean growth.
    log_growth = (new.components.log_volume - old.components.log_volume)[moves.labels] / size
    # ``tunes`` is false if no move uses the step size.
    compensates = (settled < 0) & moves.tunes
    return run.with_moves(mixture=new, scale=moves.scale * xp.exp(-log_growth * compensates))
