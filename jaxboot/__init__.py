"""The bootstrap, Metropolis and Thompson sampling for JAX."""

from jaxboot import bandits, mcmc, plot, random, scipy, stats, weights
from jaxboot._resampling.api import bayesian_bootstrap, bootstrap, compare
from jaxboot._resampling.result import Result
from jaxboot._resampling.streaming import Accumulator
from jaxboot._summary import ReliabilityWarning, Summary
from jaxboot.mcmc._api import metropolis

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
    "plot",
    "random",
    "scipy",
    "stats",
    "weights",
]
