"""Checks, where the chains have settled, that float32 and the trace compute the user's density.

``typed`` is the density in the precision of the run, and ``wide`` is the same in float64, or None
if it has no such form. A trace is *faithful* if it agrees with plain Python calls of the function.

``jb.metropolis`` makes these checks after its first warm-up. If they fail, it starts again in
float64, or with the density in plain Python, *on the host*. A ``Run`` holds the chains' positions,
with axes (coordinate, chain), and the mixture that warm-up fitted to them.
"""

import jax
import numpy as np

from jaxboot._core.types import FLOAT64
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc.output.outcome import is_blurred
from jaxboot.mcmc.output.verdict import has_run_off
from jaxboot.mcmc.target.density import Density, is_faithful
from jaxboot.mcmc.target.host import HostDensity

_CHAINS_COMPARED = 256  # at most, which bounds the cost of a check
_HARMLESS_ERROR = 0.03  # in log density
_POINTS_COMPARED = 4  # with plain calls of the user's function


@np.errstate(all="ignore")
def float32_suffices(typed: Density, wide: Density | None, run: Run) -> bool:
    """Tell whether a warmed-up run in float32 can go on in it.

    It cannot if rounding is coarse beside the target's width, if the chains are near overflow, or
    if the log density at the chains differs from that in float64. A coordinate that
    ``is_stretched`` is a logarithm or a logit, and so overflows sooner.
    """
    ran_off = has_run_off(run.state.position[None], typed.is_stretched).any()
    if is_blurred(typed.space, run) or ran_off:
        return False
    if wide is None:
        return True
    positions, values = run.state.of_chains(slice(_CHAINS_COMPARED))
    with jax.enable_x64(True):
        errors = values - wide.evaluate(positions.astype(FLOAT64))
    # A constant error is harmless, but a lone chain cannot show that it is constant.
    return bool((errors.std() if len(errors) > 3 else np.abs(errors).max()) < _HARMLESS_ERROR)


@np.errstate(all="ignore")
def is_faithful_near_the_chains(
    typed: Density, wide: Density | None, run: Run, may_use_host: bool
) -> bool:
    """Tell whether the trace is faithful a tenth of a standard deviation from a few chains.

    There the log density varies by about 1, so any fault that matters shows. A fault raises an
    error, unless ``may_use_host`` allows a fall back to plain Python. A density that is on the host
    already has no trace, and is only checked to give the same value twice.
    """
    positions = run.state.position[:, :_CHAINS_COMPARED]
    chains = np.arange(_POINTS_COMPARED) * positions.shape[1] // _POINTS_COMPARED
    noise = np.random.default_rng(0).normal(0, 0.1, (len(positions), _POINTS_COMPARED))
    # The factor is the Cholesky factor of the covariance that warm-up fitted to the first mode.
    nearby = positions[:, chains] + run.moves.mixture.components.factor[0] @ noise
    if isinstance(typed, HostDensity):
        typed.check_repeats(nearby)
        return True
    # Float64 is preferred, so that rounding is not taken for a fault of the trace.
    dtype = positions.dtype if wide is None else FLOAT64
    with jax.enable_x64(dtype == FLOAT64):
        return is_faithful(wide or typed, nearby.astype(dtype), positions.shape[1], may_use_host)
