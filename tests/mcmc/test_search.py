"""Fits whose modes are hard to find, or whose priors let the chains run off."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import special, stats
from support import Z, assert_mean

import jaxboot as jb
from benchmarks import periods
from jaxboot.mcmc.output.verdict import _advice_on_a_funnel

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("periodic", [False, "phase"])
@pytest.mark.parametrize("period", [2.3, 37])
def test_a_sinusoid_whose_phase_lies_at_the_wrap(period, periodic):
    for seed in range(3):
        data = periods.observations(seed, period, phase=0.05)
        chains = periods.by_jaxboot(seed, data, periodic=periodic)
        assert chains.converged
        assert periods.distance(chains.samples, periods.weighted_truth(*data)) < 0.04


def test_an_unfinished_search_names_the_effort_that_finishes_it():
    times, y = periods.observations(4)
    chains = periods.by_jaxboot(0, (times, y), effort=1, num_samples=200)
    assert "may be missing" in chains.verdict()
    effort = int(chains.verdict().split("effort=")[1].split(")")[0])
    assert periods.by_jaxboot(0, (times, y), effort=effort, num_samples=200).converged


def test_the_six_orders_of_a_mixture_all_count_in_its_evidence():
    centres, sizes = np.array([-8, 0, 8]), np.array([20, 30, 50])
    y = np.random.default_rng(0).normal(centres.repeat(sizes))

    def model(y):
        shares = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
        means = numpyro.sample("means", dist.Normal(0, 10).expand([3]))
        parts = dist.Categorical(shares), dist.Normal(means, 1)
        numpyro.sample("y", dist.MixtureSameFamily(*parts), obs=y)

    # The groups lie so far apart that only the six labellings of one partition count.
    groups = np.split(y, sizes.cumsum()[:2])
    exact = sum(stats.multivariate_normal.logpdf(x, cov=np.eye(len(x)) + 100) for x in groups)
    exact += np.log(6 * 2) + special.gammaln(sizes + 1).sum() - special.gammaln(103)
    for seed in range(3):
        chains = jb.metropolis(seed, model, args=(y,))
        assert len(chains.modes) == 6
        assert chains.log_evidence().value == pytest.approx(exact, abs=0.05)


WAVELENGTHS = np.linspace(6400, 6700, 300)
NOISE = np.random.default_rng(0).normal(size=300)


def line(centre, xp=np):
    return xp.exp(-(((WAVELENGTHS - centre) / 2) ** 2) / 2)


def test_a_start_at_the_weaker_line_does_not_hide_the_stronger():
    def model(flux):
        centre = numpyro.sample("m", dist.Normal(6550, 50))
        height = numpyro.sample("height", dist.HalfNormal(10))
        numpyro.sample("flux", dist.Normal(height * line(centre, jnp), 1), obs=flux)

    flux = 8 * line(6620) + 6 * line(6548) + NOISE
    for initial in {"m": 6550}, None:
        assert abs(jb.metropolis(0, model, initial, (flux,)).samples["m"] - 6620).max() < 3


@pytest.mark.parametrize("height", [0, 1.5, 2.5])
def test_a_weak_line_among_dozens_of_small_peaks(height):
    def log_density(p, flux):
        return norm.logpdf(flux, p[1] * line(p[0], jnp)).sum()

    flux, bounds = height * line(6600) + NOISE, ([6400, 0], [6700, 5])
    chains = jb.metropolis(0, log_density, np.array([6500.0, 1]), (flux,), bounds=bounds)
    centres, heights = np.linspace(6400, 6700, 6001), np.linspace(0.005, 4.995, 500)[:, None]
    shapes = line(centres[:, None])
    exact = np.exp(heights * (shapes @ flux) - heights**2 * (shapes**2).sum(1) / 2).sum(0)
    ours = np.sort(chains.samples[..., 0], None).searchsorted(centres) / chains.log_density.size
    assert abs(ours - exact.cumsum() / exact.sum()).max() < 0.02


def test_cells_that_a_sparse_prior_leaves_empty_are_right_or_flagged():
    def model(counts):
        shares = numpyro.sample("shares", dist.Dirichlet(np.full(5, 0.01)))
        numpyro.sample("counts", dist.Multinomial(10, shares), obs=counts)

    with pytest.warns(jb.ReliabilityWarning, match="shares.* ran off"):
        jb.metropolis(0, model, args=(np.array([6, 3, 1, 0, 0]),))


def scale_with_a_prior_of_one_over_it(tau):
    return norm.logpdf(NOISE[:8], 0, jnp.sqrt(1 + tau**2)).sum() - jnp.log(tau**2) / 2


def decay_time_with_a_flat_prior(tau):
    return norm.logpdf(1 + 0.1 * NOISE[:8], jnp.exp(-np.arange(8) / tau), 0.1).sum()


@pytest.mark.parametrize(
    "density", [scale_with_a_prior_of_one_over_it, decay_time_with_a_flat_prior]
)
def test_an_improper_posterior_is_named_as_the_cause(density):
    with pytest.warns(jb.ReliabilityWarning, match="x ran off to the limit.*proper prior"):
        jb.metropolis(0, density, 1.0, bounds=(0, None))


def test_a_tiny_scale_that_is_real_has_not_run_off():
    chains = jb.metropolis(0, lambda x: 2 * jnp.log(x) - x / 1e-20, 1e-20, bounds=(0, None))
    assert_mean(chains.samples.mean(1) * 1e20, 3)


def test_a_start_is_found_far_out_in_the_prior():
    def model(x):
        top = numpyro.sample("top", dist.HalfCauchy(1))
        numpyro.sample("x", dist.Uniform(0, top), obs=x)

    chains = jb.metropolis(0, model, args=(np.linspace(1, 500, 20),))
    assert_mean(chains.samples["top"].mean(1), 500 * 21 / 20)


def test_a_latent_count_with_a_plain_number_as_its_observation():
    def model():
        n = numpyro.sample("n", dist.Poisson(100))
        numpyro.sample("seen", dist.Binomial(n, 0.3), obs=40)

    draws = jb.metropolis(0, model).samples["n"]
    assert_mean(draws.mean(1), 110)
    assert_mean(((draws - 110.0) ** 2).mean(1), 70)


@pytest.mark.parametrize("spread", [2, 0.8])
def test_a_centred_model_of_thirty_groups_converges_or_gets_advice_that_works(spread):
    y = spread * NOISE[:30] + NOISE[30:60]

    def model(y):
        tau = numpyro.sample("tau", dist.HalfNormal(5))
        theta = numpyro.sample("theta", dist.Normal(0, tau).expand([30]))
        numpyro.sample("y", dist.Normal(theta, 1), obs=y)

    if spread < 1:
        with pytest.warns(jb.ReliabilityWarning, match="suggests a funnel"):
            verdict = jb.metropolis(0, model, args=(y,)).verdict()
        call = verdict.partition("Wrap the model: ")[2].removesuffix(".")
        model = eval(call, {"numpyro": numpyro, "model": model})
    grid = np.linspace(0.001, 6, 6000)
    exact = stats.norm.pdf(y[:, None], 0, np.hypot(1, grid)).prod(0) * stats.norm.pdf(grid, 0, 5)
    draws = jb.metropolis(0, model, args=(y,)).samples["tau"]
    assert abs(draws.mean() - exact @ grid / exact.sum()) < Z * jb.mcmc.mcse(draws)


@pytest.mark.slow
def test_the_advice_on_a_funnel_names_the_effects_of_unknown_scale_and_keeps_their_priors():
    def model(y):
        tau = numpyro.sample("tau", dist.HalfNormal(1 + y[0]))
        numpyro.sample("fixed", dist.Normal(tau, 2).expand([2]))
        numpyro.sample("positive", dist.LogNormal(0, tau))
        numpyro.sample("masked", dist.Normal(0, tau).mask(jnp.array([True, True])))
        numpyro.sample("slopes", dist.StudentT(4, 0, tau).expand([2]).to_event(1))
        with numpyro.plate("groups", 2):
            numpyro.sample("levels", dist.AsymmetricLaplace(0, tau, 3))

    with pytest.warns(jb.ReliabilityWarning):
        chains = jb.metropolis(
            0, model, args=(np.zeros(2),), covariance=0.01, num_warmup=0, num_samples=10
        )
    advice = _advice_on_a_funnel(chains._density.centred_effects(chains.samples), "")
    call = advice.partition("Wrap the model: ")[2].removesuffix(".")
    wrapped = numpyro.handlers.seed(eval(call, {"numpyro": numpyro, "model": model}), 0)
    sites = numpyro.handlers.trace(wrapped).get_trace(jnp.zeros(2))
    standard = {name: site["fn"] for name, site in sites.items() if name.endswith("_decentered")}
    assert set(standard) == {"slopes_decentered", "levels_decentered"}
    for name, law in ("slopes", dist.StudentT(4)), ("levels", dist.AsymmetricLaplace(0, 1, 3)):
        found = standard[f"{name}_decentered"].log_prob(jnp.ones(2)).sum()
        assert found == pytest.approx(2 * float(law.log_prob(1.0)))
