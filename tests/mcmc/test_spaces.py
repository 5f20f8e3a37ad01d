"""Bounds, discrete parameters, and positions that hold more than parameters."""

import itertools
import warnings

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm, poisson
from scipy import special, stats
from support import Z, assert_mean

import jaxboot as jb


def assert_evidence(chains, exact):
    evidence = chains.log_evidence()
    assert abs(evidence.value - exact) < Z * evidence.standard_error < 0.1


def test_bounds_truncate_the_density_and_add_no_prior():
    def log_density(p):
        return sum(norm.logpdf(x).sum() for x in p.values())

    start = {"box": 0.0, "above": np.array([1.0, 3.0]), "below": -1, "free": 0.0}
    bounds = {"box": 0, "above": [1, None]}, {"box": 3, "below": -0.5, "free": None}
    chains = jb.metropolis(0, log_density, start, bounds=bounds)
    low, high = np.array([1, -np.inf, -np.inf, 0, -np.inf]), np.array([9, 9, -0.5, 3, 9])
    draws, law = chains.table()[1], stats.truncnorm(low, high)
    assert ((draws >= low) & (draws <= high)).all()
    assert_mean(draws.mean(1), law.mean())
    assert_mean((draws**2).mean(1), law.moment(2))
    np.testing.assert_allclose(chains.log_density, stats.norm.logpdf(draws).sum(2), atol=1e-4)
    assert_evidence(chains, np.log(stats.norm.cdf(high) - stats.norm.cdf(low)).sum())


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [(-1e9, 1e9), (-1e9, None), (-1, 1e9), (-30, 1e3)])
def test_far_bounds_cost_no_accuracy(bounds):
    chains = jb.metropolis(0, lambda x: -(((x - 1) / 0.01) ** 2) / 2, 0.0, bounds=bounds)
    assert_mean(chains.samples.mean(1), 1)
    assert_mean(((chains.samples - 1) ** 2).mean(1), 1e-4)


def bernoulli(x):
    return jnp.where(x, np.log(0.2), np.log(0.8)).sum()


@pytest.mark.slow
def test_booleans_stay_booleans():
    chains = jb.metropolis(0, bernoulli, np.zeros(3, bool))
    assert chains.samples.dtype == bool
    assert_mean(chains.samples.mean(1), 0.2)
    assert_evidence(chains, 0)
    assert str(chains.summary()).endswith("Converged.")


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [None, (0, None), (0, 30)])
def test_a_count(bounds):
    def run(key):
        return jb.metropolis(key, lambda k: poisson.logpmf(k, 2.5), 0, discrete=True, bounds=bounds)

    chains = run(0) if bounds != (0, None) else jax.jit(run)(0)
    assert chains.converged
    assert chains.samples.dtype == np.int32
    shares = (np.asarray(chains.samples)[..., None] == np.arange(7)).mean(1)
    assert_mean(shares, stats.poisson(2.5).pmf(np.arange(7)))


@pytest.mark.slow
def test_a_change_point_matches_exact_enumeration():
    y = np.random.default_rng(0).poisson(np.repeat([3.0, 1.5], [25, 35]))

    def log_density(p, y):
        rates = jnp.where(jnp.arange(len(y)) < p["k"], *p["rates"])
        return poisson.logpmf(y, rates).sum() - p["rates"].sum()

    start, bounds = {"k": 1, "rates": np.ones(2)}, ({"k": 1, "rates": 0}, {"k": 59})
    chains = jb.metropolis(0, log_density, start, (y,), discrete=("k",), bounds=bounds)
    k, before = np.arange(1, 60), y.cumsum()[:-1]
    sums, lengths = np.array([before, y.sum() - before]), np.array([k, 60 - k])
    terms = (special.gammaln(sums + 1) - (sums + 1) * np.log(lengths + 1)).sum(0)
    exact = special.softmax(terms)
    assert_mean((chains.samples["k"][..., None] <= k[5:50:4]).mean(1), exact.cumsum()[5:50:4])
    assert_mean(chains.samples["rates"].mean(1), (sums + 1) / (lengths + 1) @ exact)
    assert_evidence(chains, special.logsumexp(terms) - special.gammaln(y + 1).sum())


@pytest.mark.slow
@pytest.mark.parametrize("collapsed", [True, False])
def test_variable_selection_matches_exact_enumeration(collapsed):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 8))
    x[:, 1] = x[:, 0] + 0.3 * x[:, 1]
    y = x @ [1, 0, 0.4, 0.3, 0, 0, 0, 0] + rng.normal(size=40)

    def marginal(included):
        precision = jnp.eye(8) + (x * included).T @ (x * included)
        b = y @ x * included
        return (b @ jnp.linalg.solve(precision, b) - jnp.linalg.slogdet(precision)[1]) / 2

    def log_density(p):
        if collapsed:
            return marginal(p["in"])
        return norm.logpdf(p["beta"]).sum() + norm.logpdf(y, x @ (p["beta"] * p["in"])).sum()

    start = {"in": np.zeros(8, bool)} | ({} if collapsed else {"beta": np.zeros(8)})
    chains = jb.metropolis(0, log_density, start)
    subsets = np.array(list(itertools.product([False, True], repeat=8)))
    exact = special.softmax(np.asarray(jax.vmap(marginal)(subsets), float)) @ subsets
    assert_mean(chains.samples["in"].mean(1), exact)


@pytest.mark.slow
def test_a_discrete_parameter_that_moves_a_continuous_one_far():
    def log_density(p):
        return jnp.log(jnp.array([0.2, 0.5, 0.3])[p["k"]]) + norm.logpdf(p["x"], 5 * p["k"], 0.2)

    chains = jb.metropolis(
        0, log_density, {"k": 0, "x": 0}, discrete="k", bounds=({"k": 0}, {"k": 2})
    )
    assert_mean((chains.samples["k"][..., None] == np.arange(3)).mean(1), [0.2, 0.5, 0.3])


@pytest.mark.slow
def test_scales_that_differ_by_seventeen_powers_of_ten():
    sd = np.array([1e-17, 1])
    chains = jb.metropolis(0, lambda x: -((x / sd) ** 2).sum() / 2, np.zeros(2))
    assert_mean(((chains.samples / sd) ** 2).mean(1), 1)


@pytest.mark.slow
def test_an_equinox_modules_arrays_are_sampled():
    layers = [
        equinox.nn.Linear(2, 1, key=jax.random.key(0)),
        equinox.nn.Dropout(0.5, inference=True),
    ]
    network = equinox.nn.Sequential([*layers, equinox.nn.Lambda(jax.nn.relu)])

    def log_density(network):
        assert network.layers[1].p == 0.5
        linear = network.layers[0]
        return norm.logpdf(linear.weight, 3).sum() + norm.logpdf(linear.bias).sum()

    chains = jb.metropolis(0, log_density, network)
    assert_mean(chains.samples.layers[0].weight.mean(1), 3)
    assert len(chains.summary().labels) == 3
    assert_mean(chains.predict(lambda f: f(jnp.array([3.0, 4.0])), num_draws=256).draws, 21)


@pytest.mark.parametrize(
    ("start", "options", "cause"),
    [
        (np.zeros(2, int), {}, r"holds integers.*discrete=.*astype\(float\)"),
        ({"a": jnp.array(0)}, {}, "a holds integers"),
        (0.5, {"discrete": True}, "whole numbers"),
        ({"a": 0}, {"discrete": ("b",)}, "names 'b'.* It has a"),
        ({"a": 0.0}, {"bounds": ({"b": 0}, None)}, "names 'b'"),
        ({"a": 0.0}, {"bounds": {"a": (0, 1)}}, r"must be \(low, high\)"),
        (0.0, {"bounds": (1, 0)}, "low below high"),
        (0.0, {"bounds": (np.nan, 1)}, "low below high"),
        (2.0, {"bounds": (0, 1)}, "out of bounds"),
        (np.zeros(2), {"bounds": (np.zeros((2, 2)), 1)}, "shape"),
    ],
)
def test_bad_input_is_refused_with_the_cause(start, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        jb.metropolis(0, jnp.sum, start, **options)


@pytest.mark.parametrize(
    "start", [pd.Series({"b": 0.5, "a": 10.5}), {"b": 0.5, "a": 10.5}], ids=["Series", "dict"]
)
def test_labelled_bounds_and_covariances_are_matched_by_name(start):
    def draws(**options):
        with warnings.catch_warnings(action="ignore", category=jb.ReliabilityWarning):
            samples = jb.metropolis(0, lambda _: 0.0, start, (), 64, 10, 0, **options).samples
        return samples if isinstance(start, dict) else {"b": samples[..., 0], "a": samples[..., 1]}

    bounds = pd.Series({"a": 10, "b": 0}), {"a": 11, "b": 1}
    inside = draws(bounds=bounds, covariance=1.0)
    assert 10 < inside["a"].min() < inside["a"].max() < 11
    assert 0 < inside["b"].min() < inside["b"].max() < 1
    for order in ["a", "b"], ["b", "a"]:
        variances = pd.Series({"a": 1e-6, "b": 1.0})[order]
        matrix = pd.DataFrame(np.diag(variances), order, order)
        for covariance in variances, matrix:
            steps = draws(covariance=covariance)
            assert steps["a"].std() < 0.01 < 1 < steps["b"].std()
    with pytest.raises(ValueError, match="covariance is labelled"):
        draws(covariance=variances.rename({"a": "c"}))
