"""Warm-up: disperse the chains, bring them to the target, and fit a proposal to it.

In the search, the first 60%, each chain tunes its own step and stragglers are restarted. Then the
chains are grouped into superchains that share a start, and settle with one step size while the
fit is averaged. Whether they forget that start is what the nested R-hat tests.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.hardware import kernel, matmul
from jaxboot._core.loops import fori_loop
from jaxboot._core.mode import Mode
from jaxboot._core.types import AnyArray, Count, PyTree
from jaxboot.mcmc._ensemble import BLOCK, CYCLE, Run, Step, advance, scan_block
from jaxboot.mcmc._moves import Fit, State
from jaxboot.mcmc._target import Density
from jaxboot.random import Address, Purpose, to_uniform

WINDOW = BLOCK  # steps between two fits
SEARCH_SHARE = 0.6
_WINDOWS_A_RESTART = 3
_MAX_JUMPS_A_CYCLE = 13


def superchain_size(num_chains: int) -> int:
    """Small groups keep the search's variety. Under 64 chains there is none to spare."""
    return 4 if num_chains >= 64 else 1


def steps_to_fit(size: int, num_chains: int) -> float:
    """Steps that give some ten independent draws a dimension; a walk needs ``3 * size`` for one."""
    return 30 * size**2 / num_chains


def default_steps(size: int, num_chains: int) -> int:
    wanted = max(1000, 100 * size, 40 * steps_to_fit(size + 2, num_chains))
    return WINDOW * math.ceil(min(wanted, max(20_000, 200_000 / num_chains)) / WINDOW)


def default_acceptance(size: int) -> float:
    """Close to the best rates for a Gaussian: 0.44 in one dimension, and 0.234 in many."""
    return 0.234 + 0.206 / size


class Warmup(NamedTuple):
    run: Run
    jump_rate: AnyArray


@kernel()
def _scattered(density: Density, stream: AnyArray, positions: AnyArray, attempt: Count) -> State:
    """Attempt 0 moves nothing, and each after the first a quarter as far as the one before."""
    size, count = positions.shape
    address = Address(stream, lax.iota(jnp.uint32, count), lax.iota(jnp.uint32, size)[:, None])
    width = jnp.where(attempt > 0, 8 * 0.25 ** attempt.astype(positions.dtype), 0)
    noise = to_uniform(address.words(Purpose.SIMPLE, attempt)[0], positions.dtype)
    moved = positions + width * (2 * noise - 1)
    return State(moved, density(moved))


def disperse(
    density: Density, stream: AnyArray, positions: AnyArray, tries: int, mode: Mode
) -> tuple[State, AnyArray]:
    """Scatter all chains but the first, ever less widely until each lands on a finite density.

    Also returns the log density before scattering. An eager call compiles only ``_scattered``.
    """
    xp, chain = mode.xp, np.arange(positions.shape[1])

    def land(attempt: Count, carry: tuple[State, AnyArray]) -> tuple[State, AnyArray]:
        new = mode.fetch(_scattered(density, stream, positions, xp.uint32(attempt)))
        lands = carry[1] & xp.isfinite(new.log_density)
        return jax.tree.map(partial(xp.where, lands), new, carry[0]), carry[1] & ~lands

    start = mode.fetch(_scattered(density, stream, positions, np.uint32(0)))
    carry = start, chain > 0
    if mode.eager:
        for attempt in range(1, tries + 1):
            carry = land(attempt, carry) if carry[1].any() else carry
    else:
        carry = fori_loop(1, tries + 1, land, carry)
    finite = xp.isfinite(carry[0].log_density)
    return _copy_chains(carry[0], xp.where(finite, chain, finite.argmax())), start.log_density


def _copy_chains(tree: PyTree, sources: Array) -> PyTree:
    return jax.tree.map(lambda array: array[..., sources], tree)


@kernel()
def warm_up(
    density: Density, warmup: Warmup, first: Count, last: Count, total: Count, acceptance: AnyArray
) -> Warmup:
    """Windows ``first`` to ``last`` of ``total``."""
    search_windows = jnp.floor(SEARCH_SHARE * total).astype(jnp.int32)

    def window(number: Array, warmup: Warmup) -> Warmup:
        settled = number - search_windows  # negative during the search
        run = _regroup(warmup.run, number, settled)
        run, positions, jump_rate = _walk(density, run, settled, acceptance)
        if run.moves.adapts:
            run = run.with_fit(_refit(run.moves.fit, positions, settled))
        memory = jnp.maximum(settled, 1).astype(jump_rate.dtype)
        jump_rate = warmup.jump_rate + (jump_rate - warmup.jump_rate) * 2 / (memory + 1)
        if run.moves.jumps:
            share = jnp.where(
                number == total - 1, _jumps_for(jump_rate, len(positions)), CYCLE // 4
            )
            run = run._replace(moves=run.moves._replace(jumps_a_cycle=share))
        return Warmup(run, jump_rate)

    return fori_loop(first, last, window, warmup)


def _walk(
    density: Density, run: Run, settled: Array, acceptance: Array
) -> tuple[Run, Array, Array]:
    """One window of steps: the run, two snapshots of the positions, and the jumps' success."""
    dtype, count = run.state.position.dtype, len(run.state.log_density)
    gain = jnp.minimum(0.5, (count**0.5 + 1) / (10 * jnp.maximum(settled, 0) + 10))

    def one_step(run: Run, step: Step) -> tuple[Run, tuple[Array, ...]]:
        state, info = advance(density, run, step)
        fit, accepted = run.moves.fit, info.accepted.astype(dtype)
        own, shared = 0.6 * (accepted - acceptance), gain * (accepted.mean() - acceptance)
        for move, due in zip(run.moves.all, step.due, strict=True):
            if move.adapts and not move.is_jump:
                change = jnp.where(due, jnp.where(settled < 0, own, shared), 0).astype(dtype)
                fit = fit._replace(scale=fit.scale * jnp.exp(change))
        seen = state.position, step.is_jump, accepted.mean()
        return run._replace(state=state).with_fit(fit), seen

    run, (positions, jumps, rates) = scan_block(density, run, one_step, run)
    run = run._replace(step=run.step + WINDOW)
    jump_rate = jnp.where(jumps, rates, 0).sum() / jnp.maximum(jumps.sum(), 1).astype(dtype)
    return run, jnp.concatenate([positions[WINDOW // 2 - 1], positions[-1]], axis=1), jump_rate


def _regroup(run: Run, number: Array, settled: Array) -> Run:
    """Restart stragglers during the search, and form the superchains when it ends."""
    (size, count), value = run.state.position.shape, run.state.log_density
    chain = lax.iota(jnp.int32, count)
    pick = to_uniform(Address(run.stream, chain).words(Purpose.CHOICE, number)[0])

    # Density alone would empty a wide mode. A chain's own step measures the volume around it.
    log_scale = jnp.log(run.moves.fit.scale)
    mass = value + size * log_scale.astype(value.dtype)
    order = jnp.argsort(value)
    middle, margin = order[count // 2], 10 + size
    typical_mass = value[middle] + size * log_scale[order[count // 2 :]].mean().astype(value.dtype)
    lagging = (value < value[middle] - margin) & (mass < typical_mass - margin)
    due = (settled <= 0) & (number > _WINDOWS_A_RESTART) & (settled % _WINDOWS_A_RESTART == 0)
    donor = order[count - 1 - (pick * (count / 2)).astype(jnp.int32)]
    sources = jnp.where(due & lagging, donor, chain)

    group = superchain_size(count)
    first = chain - chain % group
    leader = jnp.minimum(first + (pick[first] * group).astype(jnp.int32), count - 1)
    sources = jnp.where(settled == 0, sources[leader], sources)
    state, scale = _copy_chains((run.state, run.moves.fit.scale), sources)
    scale = jnp.where(settled == 0, jnp.exp(jnp.log(scale).mean()), scale)
    return run._replace(state=state).with_fit(run.moves.fit._replace(scale=scale))


def _refit(fit: Fit, positions: Array, settled: Array) -> Fit:
    """Move the fit part of the way to the chains' mean and covariance.

    It works in the coordinates that the last fit whitens, where the matrix to factor is near the
    identity. So float32 copes with any scales and correlations, and needs no jitter.
    """
    size, count = len(positions), len(fit.scale)
    first_rate = min(WINDOW / steps_to_fit(size, count), 0.7)
    rate = (1 / (1 / first_rate + jnp.maximum(settled, 0) / 2)).astype(positions.dtype)
    white = fit.whiten(positions)
    shift = white.mean(1, keepdims=True)
    white -= shift
    # The shift counts as spread, since few chains show the covariance only over time.
    spread = matmul(white, white.T) / white.shape[1] + (1 - rate) * shift * shift.T
    identity = jnp.eye(size, dtype=positions.dtype)
    blend = (1 - rate) * identity + rate * spread
    root = jnp.linalg.cholesky(blend + 1e-5 * identity * blend)
    factor = matmul(fit.factor, root)
    whitener = lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)
    # During the search, a wider fit must not undo the step sizes that the chains have found.
    growth = jnp.where(
        settled < 0, jnp.exp(jnp.log(jnp.where(identity > 0, root, 1)).sum() / size), 1
    )
    centre = fit.centre + rate * matmul(fit.factor, shift)
    fitted = Fit(centre, factor, whitener, fit.scale / growth)
    finite = (jnp.isfinite(factor) & jnp.isfinite(whitener)).all()
    return jax.tree.map(lambda new, old: jnp.where(finite, new, old), fitted, fit)


def _jumps_for(rate: Array, size: int) -> Array:
    """Share the steps by what they yield: a jump's success rate, or a walk's ``1 / (1.5 size)``."""
    share = rate / (rate + 1 / (1.5 * size))
    return jnp.minimum(jnp.round(CYCLE * share), _MAX_JUMPS_A_CYCLE).astype(jnp.int32)
