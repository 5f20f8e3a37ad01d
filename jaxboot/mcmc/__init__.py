"""The parts of ``jb.metropolis``: its moves, its diagnostics, and the check against NUTS."""

from jaxboot.mcmc._api import metropolis
from jaxboot.mcmc._chains import Chains
from jaxboot.mcmc._diagnostics import ess, mcse, nested_r_hat, r_hat
from jaxboot.mcmc._evidence import Evidence
from jaxboot.mcmc._mixture import Fit
from jaxboot.mcmc._modes import Modes
from jaxboot.mcmc._moves import Info, Jump, Move, Proposal, RandomWalk, State
from jaxboot.mcmc._nuts import NutsCheck, check_against_nuts
from jaxboot.mcmc._prediction import Prediction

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
