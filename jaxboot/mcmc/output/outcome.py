"""From the sampler's own draws to the fields of ``Chains``."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.hardware import CPU, by_platform
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import kernel
from jaxboot._core.printing import read_only
from jaxboot._core.types import FLOAT64, AnyArray, Numbers, PyTree, namespace
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc._sampling import Drawn
from jaxboot.mcmc.output.modes import Visits
from jaxboot.mcmc.output.verdict import Sizes, Verdict, has_run_off, judge
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.space import Space, wrapped

_COARSE = 0.1  # of a standard deviation, or in log density


class Judged(NamedTuple):
    """Draws with their verdict."""

    drawn: Drawn
    sizes: Sizes
    verdict: Verdict
    modes: AnyArray  # those of the ``Visits``
    log_density: AnyArray  # (chain, draw), as the user's function gave it
    walk_rate: AnyArray
    jump_rate: AnyArray


def judged(density: Density, drawn: Drawn, sizes: Sizes, mode: Mode) -> Judged:
    """Judge the draws. Call it in the mode's scope."""
    inputs = density.space, density.is_stretched, drawn, sizes.settling_steps
    if mode.eager and (mode.hardware is CPU or density.on_host):
        # NumPy is about as fast at this, and saves a second of compilation.
        with np.errstate(all="ignore"):
            return Judged(drawn, sizes, *_judge(mode.fetch(inputs), int(sizes.thin)))
    verdict, *others = _judge_in_jax(inputs, int(sizes.thin))
    return Judged(drawn, sizes, mode.fetch(verdict), *others)


def fields_of(density: Density, outcome: Judged, mode: Mode) -> tuple[PyTree, ...]:
    """Return all fields of ``Chains`` but the last, as the kind of array that came in."""
    (run, tally, draws), sizes, verdict, modes, *rates = outcome
    with mode.scope():
        public = [density.samples(draws.position.transpose(2, 0, 1)), *rates, tally.invalid.sum()]
    # Outside x64 mode, a float64 JAX array would drop to float32 at its next operation.
    on_host = mode.home is None or (mode.dtype == FLOAT64 and not jax.enable_x64.value)
    public = jax.tree.map(_to_host, public) if mode.eager and on_host else mode.deliver(public)
    draws, modes = mode.fetch((draws, modes)) if on_host else (draws, modes)
    return *public, verdict, Drawn(mode.fetch(run), mode.fetch(tally), draws), modes, sizes


def _judge(inputs: tuple[Space, AnyArray, Drawn, Numbers], thin: int) -> tuple[PyTree, ...]:
    space, is_stretched, drawn, settling_steps = inputs
    run, tally, (columns, values) = drawn
    xp, steps, dtype = namespace(columns), len(values) * thin, columns.dtype
    visits = Visits.of(columns, values, run.moves.mixture)
    if not space.is_plain:
        rows = columns.transpose(2, 0, 1)
        values = values - space.log_jacobian(rows).T
        columns = xp.where(space.discrete, space.values(rows), rows).transpose(1, 2, 0)
    if space.periodic:
        sines, cosines = (f(visits.positions).mean((0, 2))[:, None] for f in (xp.sin, xp.cos))
        centres = xp.where(space.angles_in_a_column, xp.arctan2(sines, cosines), 0)
        columns = wrapped(columns - centres[None], space.angles_in_a_column)
    table = xp.concatenate([columns, values[:, None].astype(dtype)], 1)
    faults = is_blurred(space, run), has_run_off(visits.positions, is_stretched)
    verdict = judge(table, space.discrete, visits, run, tally, steps, settling_steps, *faults)
    walk_rate = tally.walks_accepted.astype(dtype).mean() / (steps - tally.jumps[0]).astype(dtype)
    jump_rate = tally.jumps_accepted.astype(dtype).mean() / tally.jumps[0].astype(dtype)
    return verdict, visits.modes, values.T.astype(dtype), walk_rate, jump_rate


@kernel("thin")
def _judge_in_jax(inputs: PyTree, thin: int) -> PyTree:
    return by_platform(lambda _: _judge(inputs, thin))


def is_blurred(space: Space, run: Run) -> Array:
    """Whether rounding is coarse beside the log density's variation or the narrowest step."""
    (positions, value), mixture = run.state, run.moves.mixture
    epsilon = max(jnp.finfo(value.dtype).eps, jnp.finfo(positions.dtype).eps)
    centres, _, whiteners, _ = mixture.components
    xp = namespace(run, space)
    in_steps = ((whiteners * epsilon * xp.abs(centres).mT) ** 2).sum(1).max(1)
    blurred = (epsilon * xp.abs(value).mean() > _COARSE) | (
        (in_steps > _COARSE**2) & (mixture.weight > 0)
    ).any()
    if space.is_plain:
        return blurred
    values = space.values(positions.T)
    # How far a value moves in one standard deviation of its coordinate, or a whole number's cell.
    spread = xp.exp(space.log_slopes(positions.T)).mean(0) / abs(whiteners[0]).max(0)
    return (
        blurred
        | (epsilon * xp.abs(values).mean(0) > _COARSE * xp.where(space.discrete, 1, spread)).any()
    )


def _to_host(array: AnyArray) -> PyTree:
    return read_only(np.array(array, FLOAT64 if array.dtype.kind == "f" else None))[()]
