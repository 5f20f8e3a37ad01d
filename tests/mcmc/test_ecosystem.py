import functools

import arviz
import jax
import jax.numpy as jnp
import matplotlib.pyplot
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from support import Z, assert_mean

import jaxboot as jb

matplotlib.use("Agg")
COUNTS, WAITS = np.array([7, 2, 0]), np.array([0.3, 1.2, 0.5, 2.0])


def model(counts, waits, size):
    shares = numpyro.sample("shares", dist.Dirichlet(np.ones(size)))
    rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
    numpyro.deterministic("mean_wait", 1 / rate)
    numpyro.sample("counts", dist.Multinomial(9, shares), obs=counts)
    numpyro.sample("waits", dist.Exponential(rate), obs=waits)


@pytest.fixture(
    scope="module",
    params=[True, pytest.param(False, marks=pytest.mark.slow)],
    ids=["jumps", "walk"],
)
def chains(request):
    return jb.metropolis(0, model, args=(COUNTS, WAITS, 3), jumps=request.param)


def test_a_model_gives_constrained_draws_from_its_conjugate_posterior(chains):
    samples = chains.samples
    assert set(samples) == {"shares", "rate", "mean_wait"}
    assert_mean(samples["shares"].mean(1), (COUNTS + 1) / 12)
    assert_mean(samples["rate"].mean(1), 6 / 5)
    np.testing.assert_allclose(samples["mean_wait"] * samples["rate"], 1, rtol=1e-6)
    ends = stats.gamma(6, scale=1 / 5).cdf([end["rate"] for end in chains.interval(0.8)])
    size = jb.mcmc.ess(samples["rate"], "tail")
    np.testing.assert_allclose(ends, [0.1, 0.9], atol=Z * np.sqrt(0.1 * 0.9 / size))


@pytest.mark.slow
def test_the_nuts_check_passes_a_right_sampler_and_fails_wrong_ones(chains):
    check = jb.mcmc.check_against_nuts(1, chains)
    assert check
    assert check.summary.labels == ["mean_wait", "rate", "shares[0]", "shares[1]", "shares[2]"]

    # Leaving out the Jacobian of the logarithm lowers the gamma's shape by 1.
    rate = np.random.default_rng(0).gamma(5, 1 / 5, chains.samples["rate"].shape)
    check = jb.mcmc.check_against_nuts(
        1, chains, chains.samples | {"rate": rate, "mean_wait": 1 / rate}
    )
    assert not check
    assert "Failed" in repr(check)


@pytest.mark.slow
def test_the_nuts_check_fails_a_sampler_that_keeps_only_accepted_points():
    chains = jb.metropolis(0, lambda x: -x * x / 2, 0.0, covariance=25.0)
    accepted = [chain[1:][np.diff(chain) != 0][:150] for chain in chains.samples]
    assert not jb.mcmc.check_against_nuts(1, chains, np.array(accepted), num_samples=20_000)


def test_to_arviz(chains):
    data = chains.to_arviz()
    assert data.posterior["shares"].dims[:2] == ("chain", "draw")
    np.testing.assert_array_equal(data.posterior["shares"], chains.samples["shares"])
    expected = arviz.ess(data, var_names=["rate"])["rate"]
    assert chains.summary()["ess_bulk"][1] == pytest.approx(float(expected), abs=0.51)


def test_posterior_predictive(chains):
    def next_wait(key, position, unit):
        return unit * jax.random.exponential(key) / position["rate"]

    prediction = chains.predict(next_wait, np.array([1, 60]), key=0, num_draws=20_000)
    law = stats.lomax(6, scale=5)
    low, high = prediction.band(0.8)
    error = Z * np.sqrt(0.1 * 0.9 / 15_000)
    np.testing.assert_allclose(law.cdf([low[0], high[1] / 60]), [0.1, 0.9], atol=error)
    np.testing.assert_allclose(prediction.mean, [1, 60], rtol=Z * law.std() / np.sqrt(15_000))


def test_plots_show_the_draws(chains):
    (axes,) = jb.plot.trace(chains, "rate")
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), chains.samples["rate"][0])
    assert [axes.get_xlabel() for axes in jb.plot.density(chains, ["shares"])][-1] == "shares[2]"
    matplotlib.pyplot.close("all")


def test_the_model_itself_draws_its_posterior_predictive(chains):
    draws = chains.predict(model, None, None, 3, key=0, num_draws=20_000).draws
    assert set(draws) == {"counts", "waits", "mean_wait"}
    assert_mean(draws["counts"], 9 * (COUNTS + 1) / 12)
    assert_mean(stats.lomax(6, scale=5).cdf(draws["waits"]), 0.5)
    with pytest.raises(TypeError, match="needs key"):
        chains.predict(model, None, None, 3)


@pytest.mark.slow
def test_data_that_does_not_reach_the_model_is_pointed_out():
    def waiting(waits=None):
        numpyro.sample(
            "waits", dist.Exponential(numpyro.sample("rate", dist.Gamma(9.0))), obs=waits
        )

    with pytest.raises(Exception, match="A NumPyro model takes its data"):
        jb.metropolis(0, waiting, (WAITS,))
    assert "observes no data" in jb.metropolis(0, waiting).verdict()


@pytest.mark.slow
def test_prediction_keeps_the_keywords_of_the_fit_and_draws_its_observations_afresh():
    def line(x, y=None, offset=0.0):
        slope = numpyro.sample("slope", dist.Normal(0.0, 1.0))
        numpyro.factor("nothing", 0.0)
        numpyro.sample("y", dist.Normal(offset + slope * x, 1.0), obs=y)

    bound = functools.partial(line, x=np.ones(3), y=np.full(3, 104.0), offset=100.0)
    fitted = jb.metropolis(0, bound)
    for function in line, functools.partial(line, y=np.zeros(2)):
        draws = fitted.predict(function, np.array([0.0, 2.0]), key=0).draws
        assert set(draws) == {"y"}
        assert_mean(draws["y"], [100, 106])
        assert_mean((draws["y"] - [100, 106]) ** 2, [1, 2])


def test_the_log_likelihood_for_arviz_is_traced_at_full_precision():
    precisions = []

    class Watched(dist.Normal):
        def log_prob(self, value):
            precisions.append(jax.config.jax_default_matmul_precision)
            return super().log_prob(value)

    def model():
        numpyro.sample("y", Watched(numpyro.sample("mu", dist.Normal()), 1), obs=jnp.ones(3))

    chains = jb.metropolis(0, model)
    precisions.clear()
    chains.to_arviz()
    assert set(precisions) == {"highest"}
