"""Checks, where the chains have settled, that float32 and the trace compute the user's density."""

import jax
import numpy as np

from jaxboot._core.types import FLOAT64
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc.output.outcome import is_blurred
from jaxboot.mcmc.output.verdict import has_run_off
from jaxboot.mcmc.target.density import Density, is_faithful
from jaxboot.mcmc.target.host import HostDensity

_CHAINS_COMPARED = 256
_HARMLESS_ERROR = 0.03  # in log density


@np.errstate(all="ignore")
def float32_suffices(typed: Density, wide: Density | None, run: Run) -> bool:
    ran_off = has_run_off(run.state.position[None], typed.is_stretched).any()
    if (blurred := is_blurred(typed.space, run) or ran_off) or wide is None:
        return not blurred
    positions, values = (array[..., :_CHAINS_COMPARED] for array in run.state)
    with jax.enable_x64(True):
        errors = values - wide.evaluate(positions.astype(FLOAT64))
    # A constant error is harmless, but a lone chain cannot show that it is constant.
    return bool((errors.std() if len(errors) > 3 else np.abs(errors).max()) < _HARMLESS_ERROR)


@np.errstate(all="ignore")
def is_faithful_near_the_chains(
    typed: Density, wide: Density | None, run: Run, may_use_host: bool
) -> bool:
    """There the log density varies by about 1, so any fault of its trace that matters shows."""
    positions = run.state.position[:, :_CHAINS_COMPARED]
    factors = run.moves.mixture.components.factor
    noise = np.random.default_rng(0).normal(0, 0.1, (len(positions), 4))
    nearby = positions[:, np.arange(4) * positions.shape[1] // 4] + factors[0] @ noise
    if isinstance(typed, HostDensity):
        typed.check_repeats(nearby)
        return True
    dtype = positions.dtype if wide is None else FLOAT64
    with jax.enable_x64(dtype == FLOAT64):
        return is_faithful(wide or typed, nearby.astype(dtype), positions.shape[1], may_use_host)
