"""The bootstrap, Metropolis and Thompson sampling for JAX."""

from jaxboot import bandits, mcmc, plot, random, scipy, stats, weights
from jaxboot._core.report import ReliabilityWarning, Summary
from jaxboot._resampling import Accumulator, Result, bayesian_bootstrap, bootstrap, compare
from jaxboot.mcmc import metropolis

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
