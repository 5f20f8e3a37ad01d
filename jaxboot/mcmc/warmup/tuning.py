"""Windows of steps, over which the step sizes are tuned and the mixture is fitted."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.programs import kernel
from jaxboot._core.types import AnyArray, PyTree, namespace
from jaxboot.mcmc._ensemble import BLOCK, CYCLE, Run, Step, Told, advance, scan_block
from jaxboot.mcmc._moves import State
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.space import TURN

WINDOW = BLOCK  # steps
JUMPS_A_CYCLE = 4  # until their success is known, and at least so many between several modes
_MOST_JUMPS_A_CYCLE = 13  # without some steps, a chain in a tail that the fit misses would stick
_OWN_GAIN = 0.6  # of a lone chain's log step size, which may have to change by many powers of ten
_MOST_SHARED_GAIN, _STEPS_TO_HALVE_THE_GAIN = 0.5, 10
_FASTEST_REFIT = 0.7  # the share of a covariance that one fit may replace, so it cannot collapse
_EVEN_SHARE = 0.15  # of the jumps go to all modes alike, so that a light one's weight is known too
_DRAWS_A_DIMENSION, _DRAWS_FOR_A_ROUGH_FIT, _FEWEST_DRAWS = 10, 4, 80
_RATE_OF_PARTIAL_JUMPS, _LEAST_REFRESH = 0.25, 0.01


def steps_to_fit(size: int, num_chains: int, has_partial_jumps: bool) -> float:
    """Return the steps, of all chains together, that a covariance should be fitted to.

    A walk needs ``3 * size`` steps for an independent draw. Partial jumps gain so much from a rough
    fit that they soon mend it, so they make do with fewer draws, and count each chain as one.
    """
    draws = _DRAWS_A_DIMENSION * size
    if has_partial_jumps:
        draws = max(_DRAWS_FOR_A_ROUGH_FIT * size - num_chains, _FEWEST_DRAWS)
    return 3 * size * draws


def newest_share(settled: AnyArray, length: int) -> AnyArray:
    """Return the weight of the last windows in an average in which later ones count for more."""
    return (2 * length / (settled.clip(0) + length + 1)).clip(max=1)


def walk(
    density: Density, run: Run, settled: AnyArray, acceptance: AnyArray, length: int
) -> tuple[Run, PyTree]:
    """Take ``length`` windows. ``settled`` counts those since the modes were linked, or is -1.

    This also returns, for each step, the positions, whether it was a jump, and the share accepted.
    """

    def block(run: Run, _: None) -> tuple[Run, PyTree]:
        told = Told.of(density, run) if by_step else density
        step, state, scale, seen = tune(told, run, settled, acceptance)
        return run._replace(step=step, state=state).with_moves(scale=scale), seen

    xp, parts = namespace(run.moves.scale), []
    by_step = density.on_host and xp is np
    if xp is jnp:
        run, seen = scan(block, run, length=length)
        return run, [array.reshape(-1, *array.shape[2:]) for array in seen]
    for _ in range(length * WINDOW if by_step else length):
        run, seen = block(run, None)
        parts.append(seen)
    step, state, scale = jax.tree.map(np.asarray, (run.step, run.state, run.moves.scale))
    seen = [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
    return run._replace(step=step, state=state).with_moves(scale=scale), seen


@kernel()
def tune(density: Density | Told, run: Run, settled: AnyArray, acceptance: AnyArray) -> PyTree:
    """Take a block of steps, each of which nudges the step sizes towards the ``acceptance``."""
    dtype, count = run.state.position.dtype, len(run.state.log_density)
    gain = (count**0.5 + 1) / (_STEPS_TO_HALVE_THE_GAIN * (jnp.maximum(settled, 0) + 1))
    gain = jnp.minimum(gain, _MOST_SHARED_GAIN)

    def one_step(
        carry: tuple[State, AnyArray], step: Step
    ) -> tuple[tuple[State, AnyArray], PyTree]:
        state, scale = carry
        state, info = advance(density, run._replace(state=state).with_moves(scale=scale), step)
        accepted = info.accepted.astype(dtype)
        own, shared = _OWN_GAIN * (accepted - acceptance), gain * (accepted.mean() - acceptance)
        for move, due in zip(run.moves.all, step.due, strict=True):
            if move._adapts and not move.is_jump:
                scale *= jnp.exp(jnp.where(due, jnp.where(settled < 0, own, shared), 0))
        if (is_angle := run.moves.mixture.components.is_angle) is not None:
            # On a circle even the longest step may be accepted too often, and would overflow.
            scale = jnp.where(is_angle.all(), jnp.minimum(scale, TURN), scale)
        return (state, scale), (state.position, step.is_jump, accepted.mean())

    carry, seen = scan_block(density, run, one_step, (run.state, run.moves.scale))
    return run.step + len(seen[0]), *carry, seen


def with_jumps_tuned(run: Run, latest_rate: AnyArray, usual_rate: AnyArray) -> Run:
    """Choose how much of a position a jump draws afresh, and what share of the steps are jumps."""
    xp, moves, size = namespace(usual_rate), run.moves, len(run.state.position)
    is_single, refresh = moves.mixture.count == 1, 1.0
    if moves.refresh is not None:
        # Only a whole draw can cross to another mode.
        refresh = moves.refresh * xp.exp(latest_rate - _RATE_OF_PARTIAL_JUMPS)
        refresh = xp.where(is_single, xp.clip(refresh, _LEAST_REFRESH, 1), 1).astype(np.float32)
        moves = moves.with_refresh(refresh)
    # Steps go by what they yield: a jump what it forgets, and a walk 1 / (1.5 size).
    forgotten = usual_rate * (1 - xp.sqrt(1 - refresh**2))
    share = xp.round(CYCLE * forgotten / (forgotten + 1 / (1.5 * size))).astype(np.int32)
    least = xp.where(is_single & (moves.refresh is None), 0, JUMPS_A_CYCLE).astype(np.int32)
    share = xp.clip(share, least, _MOST_JUMPS_A_CYCLE)
    return run._replace(moves=moves._replace(jumps_a_cycle=share))


def refit(run: Run, positions: AnyArray, counted: AnyArray, settled: AnyArray) -> Run:
    """Fit two snapshots a window. Once the modes are linked, this is a step of the EM algorithm."""
    moves, xp, size = run.moves, namespace(positions), len(positions)
    old = moves.mixture
    index = xp.arange(moves.mixture.room)
    copies = positions.shape[1] // len(counted)
    if moves.linked:
        shares = xp.exp(old.log_shares(positions)) * xp.tile(counted, copies)[None]
    else:
        members = (moves.labels[None] == index[:, None]) & counted[None]
        shares = xp.tile(members.astype(positions.dtype), copies)
    chains, length = shares.sum(1) / copies, copies // 2
    needed = steps_to_fit(size, len(counted), moves.refresh is not None)
    first_rates = (chains * (WINDOW / needed)).clip(max=_FASTEST_REFIT)
    rates = first_rates / (1 + first_rates * (settled.clip(0) + (length - 1) / 2) / 2)
    new = old.refitted(positions, shares, (1 - (1 - rates) ** length).clip(max=_FASTEST_REFIT))
    if moves.linked:
        even = (index < old.count).astype(chains.dtype)
        weight = (1 - _EVEN_SHARE) * chains / chains.sum() + _EVEN_SHARE * even / even.sum()
        new = new._replace(
            weight=old.weight + (weight - old.weight) * newest_share(settled, length)
        )
    # During the search, a wider fit must not undo the step sizes that the chains have found.
    growth = (new.components.log_volume - old.components.log_volume)[moves.labels] / size
    scale = moves.scale * xp.exp(-growth * ((settled < 0) & moves.tunes))
    return run.with_moves(mixture=new, scale=scale)
