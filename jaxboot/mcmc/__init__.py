"""The parts of ``jb.metropolis``: its moves, its diagnostics, and the check against NUTS."""

from jaxboot.mcmc._api import metropolis
from jaxboot.mcmc._moves import Info, Jump, Move, Proposal, RandomWalk, State
from jaxboot.mcmc.output.chains import Chains
from jaxboot.mcmc.output.diagnostics import ess, mcse, nested_r_hat, r_hat
from jaxboot.mcmc.output.evidence import Evidence
from jaxboot.mcmc.output.modes import Modes
from jaxboot.mcmc.output.nuts import NutsCheck, check_against_nuts
from jaxboot.mcmc.output.prediction import Prediction
from jaxboot.mcmc.warmup.mixture import Fit

__all__ = [
    "Chains",
    "Evidence",
    "Fit",
    "Info",
    "Jump",
    "Modes",
    "Move",
    "NutsCheck",
    "Prediction",
    "Proposal",
    "RandomWalk",
    "State",
    "check_against_nuts",
    "ess",
    "mcse",
    "metropolis",
    "nested_r_hat",
    "r_hat",
]
