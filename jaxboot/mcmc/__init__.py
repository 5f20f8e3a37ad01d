"""The parts of ``jb.metropolis``: its kernel, its diagnostics, and the check against NUTS."""

from jaxboot.mcmc._chains import Chains, Prediction
from jaxboot.mcmc._diagnostics import ess, mcse, nested_r_hat, r_hat
from jaxboot.mcmc._kernel import Info, RandomWalk, State
from jaxboot.mcmc._nuts import NutsCheck, check_against_nuts

__all__ = [
    "Chains",
    "Info",
    "NutsCheck",
    "Prediction",
    "RandomWalk",
    "State",
    "check_against_nuts",
    "ess",
    "mcse",
    "nested_r_hat",
    "r_hat",
]
