"""From the sampler's own draws to a verdict on them, and to the fields of ``Chains``.

The sampler holds unbounded coordinates with axes (draw, coordinate, chain), and log densities that
include the Jacobian of their map. The user gets parameters with leading axes (chain, draw). A
*verdict* records which convergence checks failed. A *jump* is a proposal from the fitted mixture,
and a *walk* is any other.

A ``Drawn`` holds the run's last state, its *tally* of each chain's acceptances, and the draws. The
``Space`` is the map to parameters, which is *plain* if there are no bounds. ``mode`` says whether
the call is eager and where it runs, and its ``home`` is the device of the user's JAX arrays, if
any.
"""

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
from jaxboot.mcmc.target.space import Space, wrap_angles

_COARSE = 0.1  # rounding blurs a target beyond this, in standard deviations or in log density


class Judged(NamedTuple):
    """Draws with their verdict."""

    drawn: Drawn
    sizes: Sizes  # the lengths of warm-up and thinning behind the draws
    verdict: Verdict
    modes: AnyArray  # (draw, chain): the mode of each of an evenly thinned set of the draws
    log_density: AnyArray  # (chain, draw), as the user's function gave it
    walk_rate: AnyArray  # the share of the walks that were accepted
    jump_rate: AnyArray


def judge_draws(density: Density, drawn: Drawn, sizes: Sizes, mode: Mode) -> Judged:
    """Run the convergence checks. Call it in ``mode.scope()``, which sets precision and device.

    All sampling ends with this, and ``jb.metropolis`` decides from the verdict whether to go on for
    longer. The checks run in NumPy for an eager call on a CPU, or with a density in plain Python,
    and otherwise as one compiled program.
    """
    inputs = density.space, density.is_stretched, drawn, sizes.settling_steps
    if mode.eager and (mode.hardware is CPU or density.on_host):
        # NumPy is about as fast at this, and saves a second of compilation.
        with np.errstate(all="ignore"):
            return Judged(drawn, sizes, *_judge(mode.fetch(inputs), int(sizes.thin)))
    verdict, *others = _judge_in_jax(inputs, int(sizes.thin))
    return Judged(drawn, sizes, mode.fetch(verdict), *others)


def fields_of(density: Density, outcome: Judged, mode: Mode) -> tuple[PyTree, ...]:
    """Return all fields of ``Chains`` but the last, as the kind of array that came in.

    The last is the density, which the caller adds. ``mode.fetch`` makes NumPy arrays in an eager
    call, and ``mode.deliver`` moves arrays to the home.
    """
    run, tally, draws = outcome.drawn
    with mode.scope():
        public = [
            density.samples(draws.position.transpose(2, 0, 1)),
            outcome.log_density,
            outcome.walk_rate,
            outcome.jump_rate,
            tally.invalid.sum(),
        ]
    # Outside x64 mode, a float64 JAX array would drop to float32 at its next operation.
    on_host = mode.home is None or (mode.dtype == FLOAT64 and not jax.enable_x64.value)
    public = jax.tree.map(_to_host, public) if mode.eager and on_host else mode.deliver(public)
    modes = outcome.modes
    if on_host:
        draws, modes = mode.fetch((draws, modes))
    drawn = Drawn(mode.fetch(run), mode.fetch(tally), draws)
    return *public, outcome.verdict, drawn, modes, outcome.sizes


def _judge(inputs: tuple[Space, AnyArray, Drawn, Numbers], thin: int) -> tuple[PyTree, ...]:
    """Return the fields of ``Judged`` from its verdict on, in NumPy or in JAX."""
    space, is_stretched, drawn, settling_steps = inputs
    run, tally, (columns, values) = drawn
    xp = namespace(columns)
    dtype = columns.dtype
    steps = len(values) * thin
    # These are an evenly thinned set of the draws, with the mode of each.
    visits = Visits.of(columns, values, run.moves.mixture)
    if not space.is_plain:
        # The checks see the user's own log density, and discrete parameters as whole numbers.
        rows = columns.transpose(2, 0, 1)
        values = values - space.log_jacobian(rows).T
        columns = xp.where(space.discrete, space.values(rows), rows).transpose(1, 2, 0)
    if space.periodic:
        # Angles are measured from their circular mean, so that a mode on a bound is not cut in two.
        mean_sine = xp.sin(visits.positions).mean((0, 2))[:, None]
        mean_cosine = xp.cos(visits.positions).mean((0, 2))[:, None]
        centres = xp.where(space.angles_in_a_column, xp.arctan2(mean_sine, mean_cosine), 0)
        columns = wrap_angles(columns - centres[None], space.angles_in_a_column)
    table = xp.concatenate([columns, values[:, None].astype(dtype)], 1)
    blurred = is_blurred(space, run)
    # This looks for draws near overflow. A stretched coordinate is a logarithm or a logit, and so
    # has less range.
    ran_off = has_run_off(visits.positions, is_stretched)
    verdict = judge(
        table, space.discrete, visits, run, tally, steps, settling_steps, blurred, ran_off
    )
    num_jumps = tally.jumps[0]  # all chains jump at the same steps
    walk_rate = tally.walks_accepted.astype(dtype).mean() / (steps - num_jumps).astype(dtype)
    jump_rate = tally.jumps_accepted.astype(dtype).mean() / num_jumps.astype(dtype)
    return verdict, visits.modes, values.T.astype(dtype), walk_rate, jump_rate


@kernel("thin")
def _judge_in_jax(inputs: PyTree, thin: int) -> PyTree:
    """Run ``_judge`` as one program, for draws that are traced or lie on an accelerator.

    ``by_platform`` lets the code inside know which kind of device it is compiled for.
    """
    return by_platform(lambda _: _judge(inputs, thin))


def is_blurred(space: Space, run: Run) -> Array:
    """Tell whether rounding is coarse in the log density, the coordinates or the bounded values.

    The last two are measured against the widths of the mixture that warm-up has fitted. A blurred
    run starts again in float64 if it may, and otherwise fails its verdict. A component's *whitener*
    is the inverse Cholesky factor of its covariance.
    """
    xp = namespace(run, space)
    positions, log_density = run.state
    mixture = run.moves.mixture
    centres, _, whiteners, _ = mixture.components
    epsilon = max(jnp.finfo(log_density.dtype).eps, jnp.finfo(positions.dtype).eps)

    blurs_density = epsilon * xp.abs(log_density).mean() > _COARSE
    # For each component, the largest squared whitened length of one coordinate's rounding error.
    squared_errors = ((whiteners * epsilon * xp.abs(centres).mT) ** 2).sum(1).max(1)
    blurs_coordinates = ((squared_errors > _COARSE**2) & (mixture.weight > 0)).any()
    if space.is_plain:
        return blurs_density | blurs_coordinates

    values = space.values(positions.T)
    # How far a value moves in one standard deviation of its coordinate, or a whole number's cell.
    # A slope is a value's derivative in its coordinate.
    width = xp.exp(space.log_slopes(positions.T)).mean(0) / abs(whiteners[0]).max(0)
    width = xp.where(space.discrete, 1, width)
    blurs_values = (epsilon * xp.abs(values).mean(0) > _COARSE * width).any()
    return blurs_density | blurs_coordinates | blurs_values


def _to_host(array: AnyArray) -> PyTree:
    """Return a read-only NumPy copy, in float64 if it is real, and a scalar if it has no axes.

    An eager call gives its public fields so, unless the user passed JAX arrays that can hold them.
    """
    return read_only(np.array(array, FLOAT64 if array.dtype.kind == "f" else None))[()]
