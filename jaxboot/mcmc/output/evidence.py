"""The integral of the density, by bridge sampling between the draws and the fitted mixture.

Warm-up fits a mixture of Student-t laws to the target. That is normalised and overlaps the target,
so it serves as the proposal of Meng and Wong's (1996) method. Points are columns of the sampler's
unbounded coordinates, and *visits* are an evenly thinned set of the chains' draws.

This serves ``Chains.log_evidence``. A ``Run`` holds the mixture, and the key or *stream* of the
random numbers. ``mixture.log_terms`` gives each component's log weight plus log density, so their
``log_sum`` is the mixture's. The visits' positions have axes (draw, coordinate, chain).
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import by_platform
from jaxboot._core.execution.loops import repeat_while
from jaxboot._core.execution.programs import kernel
from jaxboot._core.types import AnyArray, Count, namespace
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc._moves import Jump
from jaxboot.mcmc.output.modes import Visits, as_columns, batch_means
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.warmup.mixture import Components, log_sum
from jaxboot.random import Noise, substream

# The fixed-point iteration ends after so many rounds, or at so small a change in the log evidence.
_ITERATIONS = 100
_TOLERANCE = 1e-6


class Evidence(NamedTuple):
    """The logarithm of a marginal likelihood, with its Monte Carlo error."""

    value: AnyArray
    standard_error: AnyArray


@kernel("count")
def draw_from_mixture(run: Run, count: int) -> Array:
    """Return ``count`` independent draws from the run's mixture, with axes (coordinate, draw).

    These are the ``fresh`` draws of ``estimate_evidence``. Their random numbers are not those of
    any step.
    """
    mixture = run.moves.mixture
    one_position = run.state.position[:, :1]
    stream = substream(run.stream, run.step, branch=1)
    # A ``Noise`` gives independent random numbers to each of its lanes, here one for each draw.
    lanes = lax.iota(jnp.uint32, count)
    lot = Noise(substream(stream, 0), lanes).uniform((count,))
    labels = jnp.minimum(jnp.searchsorted(mixture.weight.cumsum(), lot), mixture.count - 1)

    def draw(component: Components) -> Array:
        """Draw every column from this component. ``select`` keeps those that have its label."""
        # A jump is a draw from the component, whatever start and density it is given.
        jump = Jump(fit=component.fit(None))
        start = jnp.broadcast_to(one_position, (len(one_position), count))
        drawn = jump.propose(Noise(stream, lanes), start, jnp.sum).position
        if component.is_angle is None:
            return drawn
        # On a circle, a component is cut off half a turn from its centre. Such a draw counts as 0.
        return jnp.where(
            component.is_angle & (abs(drawn - component.centre) > np.pi), np.nan, drawn
        )

    # ``by_platform`` lets the code inside know which kind of device it is compiled for.
    return by_platform(lambda _: mixture.select(labels, draw))


def estimate_evidence(density: Density, run: Run, visits: Visits, fresh: AnyArray) -> Evidence:
    """Estimate the log evidence from the chains' visits, and ``fresh`` draws of the mixture.

    This is Meng and Wong's (1996) optimal bridge, with Frühwirth-Schnatter's (2004) error. The
    mixture was fixed before any draw was kept, so using both brings no bias.
    """
    xp = namespace(visits, fresh)
    mixture = run.moves.mixture
    dtype = np.float64 if xp is np else fresh.dtype
    # About four of the chains' draws are used for each fresh one, and at least one of each chain.
    step = math.ceil(visits.log_density.size / max(4 * fresh.shape[1], visits.modes.shape[1]))
    positions = visits.positions[::step]
    values = visits.log_density[::step].astype(dtype)

    # These are log ratios of the target to the mixture, less a first guess at the log evidence.
    at_draws = values - log_sum(mixture.log_terms(as_columns(positions))).reshape(values.shape)
    at_fresh = density.evaluate(fresh).astype(dtype) - log_sum(mixture.log_terms(fresh))
    guess = at_draws.mean()
    at_draws = at_draws - guess
    # A fresh draw whose ratio is NaN or +inf counts as having no density under the target.
    at_fresh = xp.where(at_fresh < np.inf, at_fresh - guess, -np.inf)

    def bridge_terms(log_z: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the chance that each point came from the other side, were both equally many."""
        of_draws = xp.exp(-xp.logaddexp(0, at_draws - log_z))
        of_fresh = xp.exp(-xp.logaddexp(0, log_z - at_fresh))
        return of_draws, of_fresh

    def goes_on(carry: tuple[Count, AnyArray, AnyArray]) -> AnyArray:
        iteration, _, last_change = carry
        return (iteration < _ITERATIONS) & (last_change > _TOLERANCE)

    def improve(carry: tuple[Count, AnyArray, AnyArray]) -> tuple[Count, AnyArray, AnyArray]:
        """Move the log evidence towards the value at which both sides' terms have one mean."""
        iteration, log_z, _ = carry
        of_draws, of_fresh = bridge_terms(log_z)
        change = xp.log(of_fresh.mean() / of_draws.mean())
        return iteration + 1, log_z + change, abs(change)

    start = 0, xp.zeros_like(guess), xp.ones_like(guess)
    _, log_z, _ = repeat_while(goes_on, improve, start, xp is jnp)
    of_draws, of_fresh = bridge_terms(log_z)
    # The chains' draws are correlated, so their error comes from the means of batches.
    variance = _relative_variance(batch_means(of_draws)) + _relative_variance(of_fresh)
    # The rounding of a density's constants is the same at every draw, so it does not average out.
    rounding = jnp.finfo(run.state.log_density.dtype).eps * abs(values.mean())
    return Evidence(guess + log_z, xp.sqrt(variance + rounding**2))


def _relative_variance(terms: AnyArray) -> AnyArray:
    """Return the variance of the mean of independent terms, over the square of that mean.

    By the delta method that is the variance of the mean's logarithm. The log evidence is a
    difference of two such logarithms.
    """
    return terms.var() / terms.mean() ** 2 / max(terms.size - 1, 1)
