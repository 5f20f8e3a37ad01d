"""Densities that JAX cannot trace."""

import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import integrate, stats
from support import Z, assert_mean

import jaxboot as jb


def gamma(x, shape):
    return float((shape - 1) * np.log(x) - x)


def test_an_eager_call_goes_to_the_host_by_itself():
    chains = jb.metropolis(0, gamma, 1.0, (3,), bounds=(0, None))
    assert chains.samples.shape == (32, 500)
    assert "on the host" in repr(chains)
    assert_mean(chains.samples.mean(1), 3)
    evidence = chains.log_evidence()
    assert abs(evidence.value - np.log(2)) < Z * evidence.standard_error < 0.05
    assert_mean(jb.metropolis(0, gamma, resume=chains).samples.mean(1), 3)
    with pytest.raises(ValueError, match="on the host, so it has no gradient"):
        jb.mcmc.check_against_nuts(0, chains)


@pytest.mark.slow
def test_a_solver_inside_jax_code():
    times = np.linspace(0, 2, 5)
    y = np.exp(-times) + np.random.default_rng(0).normal(0, 0.05, 5)

    @jb.on_host
    def solve(rate):
        return integrate.odeint(lambda y, t: -rate * y, 1, times)[:, 0]

    def log_density(rate):
        return -jnp.sum((y - solve(rate)) ** 2) / 0.005

    grid = np.linspace(0, 3, 3001)
    exact = stats.norm.pdf(y, np.exp(-grid[:, None] * times), 0.05).prod(1)
    chains = jb.metropolis(0, log_density, 1.0, bounds=(0, 3))
    assert "on the host" in repr(chains)
    assert_mean(chains.samples.mean(1), exact @ grid / exact.sum())


@pytest.mark.slow
def test_under_jit_it_needs_the_wrapper():
    def run(density):
        return jax.jit(lambda shape: jb.metropolis(0, density, 1.0, (shape,), bounds=(0, None)))(
            3.0
        )

    chains = run(jb.on_host(gamma))
    assert chains.converged
    assert_mean(chains.samples.mean(1), 3)
    with pytest.raises(TypeError, match=r"jb\.on_host"):
        run(gamma)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.3, 1.0])
def test_an_unbiased_estimate_is_sampled_exactly_and_never_made_twice(noise):
    rng, seen = np.random.default_rng(0), []

    def estimate(x):
        seen.append(tuple(x))
        return -x @ x / 2 + rng.normal(-(noise**2) / 2, noise)

    with pytest.raises(TypeError, match=r"another answer.*jb\.on_host"):
        jb.metropolis(0, estimate, np.zeros(2))
    seen.clear()
    chains = jb.metropolis(0, jb.on_host(estimate), np.zeros(2), num_samples=1500)
    chains = jb.metropolis(0, jb.on_host(estimate), resume=chains, num_samples=1500)
    assert len(set(seen)) == len(seen)
    assert_mean((chains.samples**2).mean(1), 1)


def test_the_functions_own_exception_arrives_unchanged():
    fault = ArithmeticError("the solver gave up")

    def fragile(x):
        if float(x) > 2.5:
            raise fault
        return -x * x / 2

    for density in fragile, jb.on_host(fragile):
        with pytest.raises(ArithmeticError) as caught:
            jb.metropolis(0, density, 0.0)
        assert caught.value is fault
        assert not hasattr(fault, "__notes__")


@pytest.mark.slow
def test_the_wrapper_hands_over_its_arguments_as_they_are():
    frame = pd.DataFrame({"y": [1.0, 3.0], "who": ["a", "b"]})

    @jb.on_host
    def log_density(mu, table):
        assert table is frame
        return -((mu - 3) ** 2)

    assert_mean(jb.metropolis(0, log_density, 0.0, (frame,)).samples.mean(1), 3)


@pytest.mark.slow
def test_numpy_on_the_data_alone_stays_compiled():
    chains = jb.metropolis(0, lambda mu, y: -((mu - np.median(y)) ** 2), 0.0, ([1, 2, 9],))
    assert chains.samples.shape == (256, 1000)
    assert_mean(chains.samples.mean(1), 2)


@pytest.mark.slow
def test_a_callback_of_the_users_own_keeps_float64():
    @jax.jit
    def log_density(x):
        def on_cpu(x):
            assert x.dtype == np.float64
            return -(((np.asarray(x) - 1e6) / 1e-3) ** 2) / 2

        like = jax.ShapeDtypeStruct((), x.dtype)
        return jax.pure_callback(on_cpu, like, x, vmap_method="expand_dims")

    chains = jb.metropolis(0, log_density, 1e6, dtype="float64")
    assert_mean(((chains.samples - 1e6) ** 2).mean(1), 1e-6)


def test_a_prediction_that_jax_cannot_trace_runs_in_python():
    chains = jb.metropolis(0, lambda x: -x * x / 2, 0.0)
    expected = chains.predict(jax.scipy.special.erf, num_draws=50).draws
    np.testing.assert_allclose(chains.predict(math.erf, num_draws=50).draws, expected, atol=1e-6)


def test_a_frame_that_became_an_array_is_named_as_the_cause():
    with pytest.raises(IndexError, match="dict\\(frame\\)"):
        jb.metropolis(0, lambda x, frame: frame["y"].sum() * x, 0.0, (pd.DataFrame({"y": [1.0]}),))


def test_a_resumed_run_sees_data_that_was_changed_in_place():
    density, y = jb.on_host(lambda mean, y: -np.sum((y - mean) ** 2) / 2), np.zeros(4)
    before = jb.metropolis(0, density, 0.0, (y,))
    assert jax.device_put(before).extend(10).samples.shape == (32, 510)
    y += 3
    with pytest.raises(ValueError, match="has changed since"):
        before.extend(10)
    with warnings.catch_warnings(action="ignore", category=jb.ReliabilityWarning):
        after = jb.metropolis(0, density, args=(y,), resume=before)
    assert_mean(after.samples[:, -1], 3)


def test_a_lazy_frame_reaches_a_density_on_the_host_as_it_is():
    def density(means, frame):
        return -((means - frame.collect()["y"].mean()) ** 2) / 2

    frame = pl.LazyFrame({"y": [1.0, 3.0]})
    chains = jb.metropolis(0, jb.on_host(density, vectorized=True), 0.0, (frame,))
    assert_mean(chains.samples.mean(1), 2)
