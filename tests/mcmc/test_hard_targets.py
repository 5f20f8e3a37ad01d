"""Targets on which a run must be right, or say that it is not."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import reference_moments, shared

import jaxboot as jb
from benchmarks.posteriors import targets

both = pytest.mark.parametrize("jumps", [True, False])


def run(*args, key=0, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jb.ReliabilityWarning)
        chains = jb.metropolis(key, *args, **options)
    assert bool(caught) != chains.converged
    assert chains.converged or re.search(r"metropolis\(|reparam\(", chains.verdict())
    return chains


@both
@pytest.mark.slow
def test_two_far_modes_of_equal_mass(jumps):
    def log_density(x, width):
        wide = -0.5 * jnp.sum(((x - 30) / width) ** 2) - x.size * jnp.log(width)
        return jnp.logaddexp(-0.5 * jnp.sum((x + 30) ** 2), wide)

    starts = np.tile([[-30.0], [30.0]], (128, 10))
    for width in 1.0, 10.0:
        chains = run(log_density, args=(width,), initial_per_chain=starts, jumps=jumps)
        share = (chains.samples.mean(-1) > 0).mean()
        assert 0 < share < 1
        assert chains.converged == jumps  # a random walk never crosses
        assert not jumps or abs(share - 0.5) < 0.01


@pytest.mark.slow
def test_neals_funnel():
    def log_density(x):
        v, rest = x[0], x[1:]
        return -(v**2) / 18 - len(rest) * v / 2 - jnp.sum(rest**2) * jnp.exp(-v) / 2

    runs = [run(log_density, np.zeros(size), key=key) for size in (2, 10) for key in range(4)]
    assert sum(chains.converged for chains in runs) > len(runs) / 2
    for chains in [*runs, run(log_density, np.zeros(2), jumps=False)]:
        v = chains.samples[..., 0]
        assert not chains.converged or (abs(v.mean()) < 0.3 and abs(v.std() - 3) < 0.3)


@both
@pytest.mark.slow
def test_fifty_correlated_dimensions(jumps):
    precision = np.linalg.inv(0.9 ** np.abs(np.subtract.outer(range(50), range(50))))
    chains = run(lambda x, p: -0.5 * x @ p @ x, np.zeros(50), (precision,), jumps=jumps)
    assert chains.converged
    assert np.abs(chains.samples.mean((0, 1))).max() < 0.1
    assert np.abs(chains.samples.std((0, 1)) - 1).max() < 0.1


def test_ten_frozen_chains_among_a_thousand():
    def log_density(x):
        return jnp.where(x == 50, 0, -x * x / 2)

    starts = np.where(np.arange(1000) < 10, 50, np.random.default_rng(0).normal(size=1000))
    chains = run(log_density, initial_per_chain=starts, covariance=4.0, num_warmup=0)
    assert chains.num_stuck == 10
    assert not chains.converged


def test_constant_chains():
    chains = run(lambda x: jnp.where(x == 0, 0, -jnp.inf), 0.0, covariance=1.0)
    assert chains.num_stuck == 256
    assert "Not converged" in str(chains.summary())


@pytest.mark.slow
def test_many_short_chains_pass_but_not_if_they_never_arrived():
    def log_density(x):
        return -0.5 * x @ x

    options = {"num_chains": 1024, "num_samples": 50, "jumps": False}
    settled = run(log_density, np.zeros(8), **options)
    assert settled.converged
    assert jb.mcmc.r_hat(settled.samples).min() > 1.2
    assert not run(log_density, np.full(8, 3.0), covariance=1e-3, **options).converged


@pytest.mark.slow
@both
@pytest.mark.parametrize("index", range(13))
def test_reference_posteriors(index, jumps):
    name, (size, log_density, constrain) = list(targets(shared("data/posteriors")).items())[index]
    chains = jb.metropolis(0, log_density, jnp.zeros(size), jumps=jumps)
    assert chains.samples.dtype == jnp.float32
    draws = jax.jit(jax.vmap(constrain))(chains.samples.reshape(-1, size))
    for parameter, reference in reference_moments(name).items():
        values = np.asarray(draws[parameter], float)
        assert abs(values.mean() - reference["mean"]) < 0.1 * reference["sd"], (name, parameter)
        assert abs(values.std() / reference["sd"] - 1) < 0.1, (name, parameter)
