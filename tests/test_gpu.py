"""The GPU against the CPU. With JAXBOOT_TEST_DEVICE=cpu these tests check themselves."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import reference_moments, shared

import jaxboot as jb
from benchmarks.posteriors import targets

PLATFORM = os.environ.get("JAXBOOT_TEST_DEVICE", "gpu")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(jax.default_backend() != PLATFORM, reason="needs a GPU"),
]
both = pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])
RNG = np.random.default_rng(0)


def on_both(compute):
    results = []
    for platform in PLATFORM, "cpu":
        with jax.default_device(jax.devices(platform)[0]):
            results.append(np.asarray(compute()))
    return results


def test_the_weights_are_the_same():
    np.testing.assert_array_equal(*on_both(lambda: jb.weights.multinomial(0, 5001, 300)))
    np.testing.assert_allclose(*on_both(lambda: jb.weights.dirichlet(0, 5001, 300)), 1e-5, 1e-10)


@both
@pytest.mark.parametrize("shape", [(5,), (1000,), (100_003,), (1000, 64)])
@pytest.mark.parametrize("statistic", [np.mean, np.std])
def test_replicates_are_the_same_beside_a_large_offset(resample, shape, statistic):
    x = 1e7 + RNG.normal(size=shape)
    gpu, cpu = on_both(lambda: resample(0, x, statistic, 2000).replicates)
    np.testing.assert_allclose(gpu, cpu, 0, 1e-3 * cpu.std(0).min())


@pytest.mark.parametrize("statistic", [np.mean, np.median])
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_intervals_of_data_and_replicates_that_stay_on_the_device(statistic, place):
    x = RNG.lognormal(size=70_000)
    gpu, cpu = on_both(lambda: jb.bootstrap(0, place(x), statistic, 2000).interval())
    np.testing.assert_allclose(gpu, cpu, 1e-5)
    gpu, cpu = on_both(lambda: jb.bootstrap(0, place(x[:99]), statistic, 70_000).interval())
    np.testing.assert_allclose(gpu, cpu, 1e-4)


def test_gammas_strata_and_permutations_are_the_same():
    np.testing.assert_allclose(*on_both(lambda: jb.random.gamma(0, 2.0, 1000)), 1e-4)
    a, b, strata = *RNG.normal(size=(2, 96)), (np.arange(96) % 8,) * 2
    result = partial(jb.compare, 0, a, b, strata=strata)
    np.testing.assert_allclose(*on_both(lambda: result().replicates), atol=1e-9)
    np.testing.assert_allclose(*on_both(lambda: result().p_value(method="permutation")), atol=1e-3)


def test_a_users_product_is_not_rounded_to_tf32():
    x, beta = RNG.normal(size=(512, 64)), RNG.normal(size=(64, 64))
    result = jb.bootstrap(0, jnp.asarray(x), lambda x: (x @ beta.astype(np.float32)).mean(0), 50)
    expected = np.asarray(jb.weights.multinomial(0, 512, 50)) @ x @ beta / 512
    np.testing.assert_allclose(result.replicates, expected, atol=1e-5)


def test_an_outlier_and_a_badly_conditioned_regression():
    x = np.append(1e9, 1 + RNG.normal(size=200) / 100)
    np.testing.assert_allclose(*on_both(lambda: jb.bootstrap(0, x, np.std, 300).replicates), 1e-5)
    data = np.vander(1950 + np.arange(100.0), 3), RNG.normal(size=100)
    gpu, cpu = on_both(lambda: jb.bootstrap(0, data, jb.stats.ols, 300).replicates)
    assert (np.abs(gpu - cpu) < 1e-3 * cpu.std(0)).all()


@pytest.mark.parametrize(
    "name", ["kilpisjarvi", "sblrc", "earn_height", "arma11", "low_dim_gauss_mix"]
)
def test_hard_posteriors(name):
    size, log_density, constrain = targets(shared("data/posteriors"))[name]
    draws = jax.vmap(constrain)(
        jb.metropolis(0, log_density, jnp.zeros(size)).samples.reshape(-1, size)
    )
    for parameter, reference in reference_moments(name).items():
        values = np.asarray(draws[parameter], float)
        assert abs(values.mean() - reference["mean"]) < 0.1 * reference["sd"]
        assert abs(values.std() / reference["sd"] - 1) < 0.1


@pytest.mark.parametrize(
    "policy", [jb.bandits.Thompson(5), jb.bandits.Histogram(5), jb.bandits.Linear(5, 3)]
)
def test_bandit_updates_keep_their_digits(policy):
    rows = RNG.integers(5, size=100_000), RNG.random(100_000, np.float32)
    linear = isinstance(policy, jb.bandits.Linear)
    contexts = RNG.standard_normal((100_000, 3), np.float32) if linear else None
    updates = jax.jit(policy.update), policy.update
    states = (update(policy.init(), *rows, contexts=contexts) for update in updates)
    np.testing.assert_allclose(*(np.asarray(s._totals, float).sum(0) for s in states), 1e-11, 1e-9)


def test_simulated_bandits_pull_the_same_arms():
    setting = 0, jb.bandits.Thompson(3), jb.bandits.Bernoulli([0.3, 0.5, 0.4]), 50, 2000
    gpu, cpu = on_both(lambda: jb.bandits.simulate(*setting, record=1).pulls)
    # A rounding can turn a close decision, and then the rest of that replication.
    assert (gpu == cpu).all((1, 2)).mean() > 0.98
