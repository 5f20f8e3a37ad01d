"""The bootstrap, Metropolis and Thompson sampling for JAX."""

import importlib
from typing import TYPE_CHECKING

from jaxboot import random, stats, weights
from jaxboot._core.functions.host import on_host
from jaxboot._core.printing import ReliabilityWarning, Summary
from jaxboot._resampling import Accumulator, Result, bayesian_bootstrap, bootstrap, compare

if TYPE_CHECKING:
    from jaxboot import bandits, mcmc, plot, scipy
    from jaxboot.mcmc import metropolis

__version__ = "0.2.0"
__all__ = [
    "Accumulator",
    "ReliabilityWarning",
    "Result",
    "Summary",
    "bandits",
    "bayesian_bootstrap",
    "bootstrap",
    "compare",
    "mcmc",
    "metropolis",
    "on_host",
    "plot",
    "random",
    "scipy",
    "stats",
    "weights",
]


def __getattr__(name: str) -> object:
    """Import a subpackage, or ``metropolis``, when it is first asked for.

    A script thus pays for importing only the parts that it uses.
    """
    if name not in __all__:
        raise AttributeError(f"module 'jaxboot' has no attribute {name!r}")
    if name == "metropolis":
        return importlib.import_module("jaxboot.mcmc").metropolis
    return importlib.import_module(f"jaxboot.{name}")


def __dir__() -> list[str]:
    """List the public names, so that completion also offers those not yet imported."""
    return __all__
