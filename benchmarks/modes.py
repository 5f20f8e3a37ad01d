"""Metropolis beside emcee and NUTS: mixtures, evidence, and a density that JAX cannot trace."""

import time
import warnings

import emcee
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from numpyro.infer.hmc import hmc
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import jaxboot as jb

NUM_MIXTURES, MOST_COMPONENTS = 100, 4


def random_mixture(seed):
    """Centres lie within the starting scatter. Each component has its own width, from 0.1 to 0.4,
    which each axis varies by up to half as much again. Absent components weigh nothing.
    """
    rng = np.random.default_rng(seed)
    count, size = rng.integers(2, MOST_COMPONENTS + 1), rng.integers(2, 11)
    log_weights = np.full(MOST_COMPONENTS, -np.inf)
    log_weights[:count] = np.log(rng.dirichlet(np.full(count, 3.0)))
    centres = rng.uniform(-2, 2, (MOST_COMPONENTS, size))
    widths = 0.1 * 4 ** rng.random((MOST_COMPONENTS, 1)) * 1.5 ** rng.uniform(-1, 1, centres.shape)
    return log_weights, centres, widths


def log_terms(xp, x, log_weights, centres, widths):
    z = (x[..., None, :] - centres) / widths
    return log_weights - (z * z / 2 + xp.log(widths * np.sqrt(2 * np.pi))).sum(-1)


def log_mixture(x, *mixture):
    return jax.nn.logsumexp(log_terms(jnp, x, *mixture))


def worst_error(draws, mixture):
    """Of the weights, each of which is the mean chance that a draw came from its component."""
    terms = log_terms(np, np.asarray(draws, float), *mixture)
    weights = np.exp(terms - logsumexp(terms, -1, keepdims=True)).mean((0, 1))
    return abs(weights - np.exp(mixture[0])).max()


def by_jaxboot(seed, mixture):
    chains = jb.metropolis(seed, log_mixture, np.zeros(mixture[1].shape[1]), mixture)
    return chains.samples[:, ::5], chains.converged


def run_emcee(seed, log_density, size, walkers, steps):
    """Its draws as (walker, step, size), from the same scatter."""
    sampler = emcee.EnsembleSampler(walkers, size, log_density, vectorize=True)
    sampler.random_state = np.random.RandomState(seed).get_state()
    sampler.run_mcmc(np.random.default_rng(seed).uniform(-2, 2, (walkers, size)), steps)
    return sampler.get_chain().swapaxes(0, 1)


def by_emcee(seed, mixture):
    """As many evaluations as ours, and its manual's rule: a run of 50 autocorrelation times."""

    def log_density(x):
        return np.logaddexp.reduce(log_terms(np, x, *mixture), -1)

    draws = run_emcee(seed, log_density, mixture[1].shape[1], 128, 4000)[:, 1000:]
    times = emcee.autocorr.integrated_time(draws[::4].swapaxes(0, 1), tol=0)
    return draws[:, ::10], 50 * times.max() < draws.shape[1]


@jax.jit
def _nuts_draws(key, mixture):
    init, step = hmc(lambda x: -log_mixture(x, *mixture))

    def chain(key):
        start = jax.random.uniform(key, mixture[1].shape[1:], minval=-2, maxval=2)
        state = init(start, 1000, rng_key=jax.random.fold_in(key, 1))
        return jax.lax.scan(lambda s, _: (step(s), s.z), state, length=2000)[1][1000:]

    return jax.lax.map(chain, jax.random.split(key, 4))


def by_nuts(seed, mixture):
    """Four chains, and the usual rule: every R-hat under 1.01."""
    draws = np.asarray(_nuts_draws(jax.random.key(seed), mixture))
    return draws, jb.mcmc.r_hat(draws).max() < 1.01


def mixtures():
    print("| Sampler | Converged, within 0.03 | Converged, off by over 0.05 | Not converged |")
    print("|---|--:|--:|--:|")
    for name, sample in {"jaxboot": by_jaxboot, "emcee": by_emcee, "NUTS": by_nuts}.items():
        outcomes = []
        for seed in range(NUM_MIXTURES):
            draws, converged = sample(seed, mixture := random_mixture(seed))
            error = worst_error(draws, mixture)
            outcomes.append([converged and error < 0.03, converged and error > 0.05, not converged])
        print(f"| {name} | {' | '.join(map(str, np.sum(outcomes, 0)))} |", flush=True)


def log_regression(beta, x, y):
    return norm.logpdf(beta).sum() + norm.logpdf(y, x @ beta).sum()


def evidence(runs=100):
    """The mixture is a normalised density, and the regression's marginal is a Gaussian."""
    rng, mixture = np.random.default_rng(0), random_mixture(0)
    x = rng.normal(size=(50, 5))
    y = x @ rng.normal(size=5) + rng.normal(size=50)
    marginal = multivariate_normal.logpdf(y, cov=np.eye(50) + x @ x.T)
    count, size = np.isfinite(mixture[0]).sum(), mixture[1].shape[1]
    problems = {
        "Conjugate regression, 5 coefficients": (log_regression, 5, (x, y), marginal),
        f"Mixture of {count} in {size} dimensions": (log_mixture, size, mixture, 0),
    }
    print("\n| Log evidence | Largest error | Within two standard errors |\n|---|--:|--:|")
    for name, (log_density, size, args, truth) in problems.items():
        fits = (jb.metropolis(seed, log_density, np.zeros(size), args) for seed in range(runs))
        values, errors = np.array([chains.log_evidence() for chains in fits]).T
        misses = abs(values - truth)
        print(f"| {name} | {misses.max():.4f} | {(misses < 2 * errors).sum()} of {runs} |")


def black_box(size):
    """Effective draws for each evaluation, warm-up included, on a logistic regression in NumPy."""
    rng = np.random.default_rng(size)
    x = rng.normal(size=(100, size)) + rng.normal(size=(100, 1))
    signs, calls = np.where(x.mean(1) + rng.logistic(size=100) > 0, 1, -1), []

    def log_density(beta):
        return -np.logaddexp(0, -signs * (beta @ x.T)).sum(-1) - (beta * beta).sum(-1) / 50

    def costly(beta):
        calls.append(time.sleep(0.001))
        return float(log_density(np.asarray(beta)))

    chains = jb.metropolis(0, costly, np.zeros(size))
    ours = jb.mcmc.ess(chains.samples).min() / len(calls)
    # A long run, of which it discards only a tenth, is at its best.
    draws = run_emcee(0, log_density, size, 32, 10_000)
    theirs = jb.mcmc.ess(draws[:, 1000:]).min() / draws[..., 0].size
    print(f"| {size} | {len(calls):,} | {ours:.3f} | {theirs:.4f} | {ours / theirs:.1f}x |")


def main():
    with warnings.catch_warnings(action="ignore", category=jb.ReliabilityWarning):
        mixtures()
    evidence()
    print("\n| Dimensions | Evaluations | Effective draws for each | emcee's | Ratio |")
    print("|--:" * 5 + "|")
    for size in 2, 5, 10:
        black_box(size)
