"""The integral of the density, by bridge sampling between the draws and the fitted mixture."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import by_platform
from jaxboot._core.execution.loops import repeat
from jaxboot._core.execution.programs import kernel
from jaxboot._core.types import AnyArray, Count, namespace
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc._moves import Jump
from jaxboot.mcmc.output.modes import Visits, as_columns, batch_means
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.warmup.mixture import Components, log_sum
from jaxboot.random import Noise, substream

_ITERATIONS = 100


class Evidence(NamedTuple):
    """The logarithm of a marginal likelihood, with its Monte Carlo error."""

    value: AnyArray
    standard_error: AnyArray


@kernel("count")
def proposals(run: Run, count: int) -> Array:
    """Independent draws from the mixture."""
    mixture, like = run.moves.mixture, run.state.position[:, :1]
    stream, lanes = substream(run.stream, run.step, branch=1), lax.iota(jnp.uint32, count)
    lot = Noise(substream(stream, 0), lanes).uniform((count,))
    labels = jnp.minimum(jnp.searchsorted(mixture.weight.cumsum(), lot), mixture.count - 1)

    def draw(component: Components) -> Array:
        jump, start = Jump(fit=component.fit(None)), jnp.broadcast_to(like, (len(like), count))
        drawn = jump.propose(Noise(stream, lanes), start, jnp.sum).position
        if component.is_angle is None:
            return drawn
        # On a circle, a component is cut off half a turn from its centre. Such a draw counts as 0.
        return jnp.where(
            component.is_angle & (abs(drawn - component.centre) > np.pi), np.nan, drawn
        )

    return by_platform(lambda _: mixture.select(labels, draw))


def estimate(density: Density, run: Run, visits: Visits, fresh: AnyArray) -> Evidence:
    """Meng and Wong's (1996) optimal bridge, with Frühwirth-Schnatter's (2004) error.

    The mixture was fixed before any draw was kept, so using both brings no bias.
    """
    xp, mixture = namespace(visits, fresh), run.moves.mixture
    wide = np.float64 if xp is np else fresh.dtype
    step = math.ceil(visits.log_density.size / max(4 * fresh.shape[1], visits.modes.shape[1]))
    positions, values = visits.positions[::step], visits.log_density[::step].astype(wide)
    at_draws = values - log_sum(mixture.log_terms(as_columns(positions))).reshape(values.shape)
    at_fresh = density.evaluate(fresh).astype(wide) - log_sum(mixture.log_terms(fresh))
    guess = at_draws.mean()
    at_draws, at_fresh = at_draws - guess, xp.where(at_fresh < np.inf, at_fresh - guess, -np.inf)

    def terms(log_z: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The chance that each point came from the other side, were the sides equally many."""
        return xp.exp(-xp.logaddexp(0, at_draws - log_z)), xp.exp(
            -xp.logaddexp(0, log_z - at_fresh)
        )

    def improve(carry: tuple[Count, AnyArray, AnyArray]) -> tuple[Count, AnyArray, AnyArray]:
        of_draws, of_fresh = terms(carry[1])
        change = xp.log(of_fresh.mean() / of_draws.mean())
        return carry[0] + 1, carry[1] + change, abs(change)

    start = 0, xp.zeros_like(guess), xp.ones_like(guess)
    log_z = repeat(lambda c: (c[0] < _ITERATIONS) & (c[2] > 1e-6), improve, start, xp is jnp)[1]
    of_draws, of_fresh = terms(log_z)
    sides = batch_means(of_draws), of_fresh
    variance = sum(x.var() / x.mean() ** 2 / max(x.size - 1, 1) for x in sides)
    # The rounding of a density's constants is the same at every draw, so it does not average out.
    rounding = jnp.finfo(run.state.log_density.dtype).eps * abs(values.mean())
    return Evidence(guess + log_z, xp.sqrt(variance + rounding**2))
