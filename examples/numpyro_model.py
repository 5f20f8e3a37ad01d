"""A NumPyro model, sampled by Metropolis and then checked against NUTS."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import jaxboot as jb


def model(x, y):
    slope = numpyro.sample("slope", dist.Normal(0, 10))
    sd = numpyro.sample("sd", dist.HalfNormal(5))
    numpyro.sample("y", dist.Normal(slope * x, sd), obs=y)


x = np.linspace(-1, 1, 100)
y = np.random.default_rng(0).normal(2 * x, 0.5)
chains = jb.metropolis(0, model, args=(x, y))
print(chains.summary(), end="\n\n")

check = jb.mcmc.check_against_nuts(1, chains)
print(check)
if not (chains.converged and check.passed):
    raise SystemExit("The two samplers should have agreed.")
