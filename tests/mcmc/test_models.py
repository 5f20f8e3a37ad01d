"""NumPyro models as people write them."""

import arviz
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats
from support import assert_mean

import jaxboot as jb
from jaxboot.mcmc.output import inference_data

pytestmark = pytest.mark.slow
Y = np.random.default_rng(0).normal(np.repeat([0.0, 1.5], 6))


@pytest.mark.parametrize("count", [lambda g: len(np.unique(g)), lambda g: g.max() + 1])
def test_a_plate_sized_by_the_data_and_a_param(count):
    def model(frame):
        groups = frame["group"].cat.codes.to_numpy()
        sd = numpyro.param("sd", 2.0, constraint=dist.constraints.positive)
        with numpyro.plate("groups", int(count(groups))):
            mu = numpyro.sample("layer/mu", dist.Normal(0, sd))
        numpyro.sample("y", dist.Normal(mu[groups]), obs=frame["y"].to_numpy())

    frame = pd.DataFrame({"y": Y, "group": pd.Categorical(np.repeat(["a", "b"], 6))})
    chains = jb.metropolis(0, model, args=(frame,))
    assert_mean(chains.samples["layer/mu"].mean(1), Y.reshape(2, 6).sum(1) / 6.25)
    assert chains.predict(model, frame, key=0).draws["y"].shape == (4000, 12)
    assert chains.to_arviz().posterior["layer.mu"].shape == (256, 1000, 2)


def normal_mean(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # ArviZ's own, with many draws
@pytest.mark.parametrize("values", [2**24, 2**15])
def test_loo_matches_the_closed_form_within_bounded_memory(values, monkeypatch):
    monkeypatch.setattr(inference_data, "_USUAL_VALUES", values)
    data = jb.metropolis(0, normal_mean, args=(Y,)).to_arviz()
    assert data.log_likelihood["y"].size <= 1.1 * values
    np.testing.assert_allclose(data.observed_data["y"], Y, 1e-6)
    exact = stats.norm.logpdf(Y, (Y.sum() - Y) / 12, np.sqrt(1 + 1 / 12)).sum()
    loo = arviz.loo(data)
    found = loo.elpd_loo if arviz.__version__.startswith("0.") else loo.elpd
    assert found == pytest.approx(exact, abs=0.15)


def test_starting_values():
    def model(y):
        top = numpyro.sample("top", dist.Pareto(1.0, 1.0))
        numpyro.sample("unused", dist.Normal())
        numpyro.factor("y", jnp.where(y <= top, -jnp.log(top), -jnp.inf).sum())

    y = np.array([300.0, 800.0, 1000.0])
    with pytest.raises(ValueError, match="Start where it is finite"):
        jb.metropolis(0, model, args=(y * np.nan,))
    for start in {}, {"initial": {"top": 1200}}, {"initial_per_chain": {"top": np.full(256, 2e3)}}:
        chains = jb.metropolis(0, model, args=(y,), **start)
        assert_mean(np.log(chains.samples["top"] / 1000).mean(1), 1 / 4)
    for start, cause in ({"tip": 1.0}, "parameters are top, unused"), ({"top": 0.5}, "support"):
        with pytest.raises(ValueError, match=cause):
            jb.metropolis(0, model, start, (y,))


def test_predict_can_keep_an_observed_covariate():
    def model(x, y):
        x = numpyro.sample("x", dist.Normal(0, 9).expand([len(x)]), obs=x)
        numpyro.sample("y", dist.Normal(numpyro.sample("slope", dist.Normal()) * x), obs=y)

    chains = jb.metropolis(0, model, args=(np.ones(12), Y))
    new = np.array([0.0, 10.0])
    draws = chains.predict(model, new, None, key=0, keep=("x",), num_draws=256).draws
    assert set(draws) == {"y"}
    assert_mean(draws["y"], new * Y.sum() / 13)
    with pytest.raises(ValueError, match="keep names 'y'"):
        chains.predict(model, new, None, key=0, keep="y")


def test_a_discrete_site_is_sampled_and_summed_out_for_nuts():
    def model(y):
        k = numpyro.sample("k", dist.DiscreteUniform(1, len(y) - 1))
        step = numpyro.sample("step", dist.Normal())
        numpyro.sample("y", dist.Normal(step * (jnp.arange(len(y)) >= k)), obs=y)

    chains = jb.metropolis(0, model, args=(Y,))
    after = np.arange(12) >= np.arange(1, 12)[:, None]
    terms = [stats.multivariate_normal(cov=np.eye(12) + np.outer(a, a)).logpdf(Y) for a in after]
    assert_mean(chains.samples["k"].mean(1), special.softmax(terms) @ np.arange(1, 12))
    assert chains.log_evidence().value == pytest.approx(
        special.logsumexp(terms, b=1 / 11), abs=0.02
    )
    check = jb.mcmc.check_against_nuts(1, chains)
    assert check
    assert check.summary.labels == ["step"]
    shifted = chains.samples | {"step": chains.samples["step"] + 0.1}
    assert not jb.mcmc.check_against_nuts(1, chains, shifted)


def test_numpyro_sums_out_a_plate_of_assignments():
    def model(y):
        shift = numpyro.sample("shift", dist.HalfNormal(2.0))
        with numpyro.plate("rows", len(y)):
            z = numpyro.sample("z", dist.Bernoulli(0.5))
            numpyro.sample("y", dist.Normal(shift * z), obs=y)

    assert jb.mcmc.check_against_nuts(1, jb.metropolis(0, model, args=(Y,)))


def test_a_count_that_bounds_another():
    def model():
        n = numpyro.sample("n", dist.Poisson(40.0))
        numpyro.sample("k", dist.Binomial(n, 0.9))
        numpyro.sample("x", dist.Normal())

    chains = jb.metropolis(0, model)
    assert (chains.samples["k"] <= chains.samples["n"]).all()
    assert_mean(chains.samples["k"].mean(1), 36)
    with pytest.raises(ValueError, match="has no fixed bounds"):
        jb.mcmc.check_against_nuts(1, chains)


def test_what_no_move_can_sample_is_refused_by_name():
    def subsampled():
        with numpyro.plate("rows", 10, subsample_size=2):
            numpyro.sample("x", dist.Normal())

    with pytest.raises(ValueError, match="'rows' subsamples"):
        jb.metropolis(0, subsampled)
    with pytest.raises(ValueError, match="'k' is a vector of counts"):
        jb.metropolis(0, lambda: numpyro.sample("k", dist.Multinomial(5, np.ones(2) / 2)))
    with pytest.raises(ValueError, match="priors give its bounds"):
        jb.metropolis(0, normal_mean, args=(Y,), bounds=(0, 1))


def test_an_angle_beside_a_simplex_and_an_indicator():
    def model():
        numpyro.sample("angle", dist.VonMises(3.0, 4.0))
        shares = numpyro.sample("shares", dist.Dirichlet(np.array([2.0, 3, 5])))
        numpyro.deterministic("is_large", 1.0 * (shares[2] > 0.5))

    chains = jb.metropolis(0, model)
    summary = chains.summary()
    np.testing.assert_allclose(summary["mean"], [3, 0.5, 0.2, 0.3, 0.5], atol=0.015)
    assert (summary["ess_tail"] > 10_000).all()
    assert jb.mcmc.check_against_nuts(1, chains).passed


def test_a_resumed_model_cannot_change_the_bounds_of_a_discrete_site():
    def model(logits):
        numpyro.sample("kind", dist.Categorical(logits=logits))

    chains = jb.metropolis(0, model, args=(np.zeros(3),))
    assert_mean(jb.metropolis(0, model, resume=chains).samples["kind"].mean(1), 1)
    with pytest.raises(ValueError, match="same bounds"):
        jb.metropolis(0, model, args=(np.zeros(5),), resume=chains)
