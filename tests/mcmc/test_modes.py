"""Separate modes, curved ones, and the evidence."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import stats
from support import Z, assert_mean

import jaxboot as jb


def mixture(x, weights, centres, widths):
    return jax.nn.logsumexp(jnp.log(weights) + norm.logpdf(x, centres, widths).sum(1))


AXIS = np.eye(5)[0]
NEEDLE_AND_DISC = (
    np.array([0.6, 0.4]),
    np.array([AXIS, -AXIS]),
    np.array([[0.01] * 5, [0.01, 1, 1, 1, 1]]),
)


def assert_weights(modes, expected):
    assert (abs(modes.weight - expected) < Z * modes.standard_error).all()
    assert (modes.standard_error < 0.01).all()


@pytest.fixture(scope="module")
def chains():
    starts = np.tile(NEEDLE_AND_DISC[1], (128, 1))
    return jb.metropolis(0, mixture, args=NEEDLE_AND_DISC, initial_per_chain=starts)


@pytest.mark.slow
def test_modes_of_very_different_shapes_keep_their_weights(chains):
    assert_mean((chains.samples[..., 0] > 0).mean(1), 0.6)
    assert_weights(chains.modes, [0.6, 0.4])
    np.testing.assert_allclose(chains.modes.centre, NEEDLE_AND_DISC[1], atol=0.03)
    assert_mean((chains.samples[..., 1:] ** 2).mean(1), 0.4 + 0.6e-4)
    assert [mode.weight for mode in chains.modes] == list(chains.modes.weight)
    assert "Mode 2: weight 0.4" in str(chains.summary()).replace("0.39", "0.4")


def test_the_evidence_of_a_mixture(chains):
    evidence = chains.log_evidence()
    assert abs(evidence.value) < Z * evidence.standard_error < 0.02


def test_a_run_with_modes_resumes_exactly(chains):
    whole = jb.metropolis(0, mixture, resume=chains, num_samples=2000)
    half = jb.metropolis(0, mixture, resume=jb.metropolis(0, mixture, resume=chains))
    np.testing.assert_array_equal(half.samples, whole.samples[:, 1000:])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_mixtures(seed):
    rng = np.random.default_rng(seed)
    weights, centres = rng.dirichlet([4] * 4), rng.uniform(-2, 2, (4, 5))
    widths = rng.uniform(0.1, 0.25, (4, 5))
    found = jb.metropolis(seed, mixture, np.zeros(5), (weights, centres, widths))
    assert_mean(found.samples.mean(1), weights @ centres)
    assert_mean((found.samples**2).mean(1), weights @ (centres**2 + widths**2))


@pytest.mark.slow
def test_scouts_find_a_basin_that_holds_one_start_in_a_thousand():
    centres, widths = np.outer([1, -1], np.full(10, 0.8)), np.outer([0.3, 0.1], np.ones(10))
    starts = np.random.default_rng(0).uniform(-2, 2, (100_000, 1, 10))
    assert stats.norm.logpdf(starts, centres, widths).sum(2).argmax(1).mean() < 0.002
    for seed in range(5):
        found = jb.metropolis(seed, mixture, np.zeros(10), (np.array([0.7, 0.3]), centres, widths))
        assert_weights(found.modes, [0.7, 0.3])


@pytest.mark.slow
def test_under_jit_and_vmap():
    def run(weight):
        args = jnp.array([weight, 1 - weight]), jnp.array([[-1.5], [1]]), jnp.array([[0.05], [0.2]])
        found = jb.metropolis(0, mixture, jnp.zeros(1), args)
        return found, found.modes, found.log_evidence()

    batch, modes, evidence = jax.jit(jax.vmap(run))(jnp.array([0.8, 0.35]))
    assert batch.converged.all()
    assert_weights(jax.tree.map(lambda x: x[:, :2], modes), np.array([[0.8, 0.2], [0.65, 0.35]]))
    assert not modes.weight[:, 2:].any()
    assert (abs(evidence.value) < Z * evidence.standard_error).all()
    assert len(jax.tree.map(lambda leaf: leaf[0], batch).modes) == 2


@pytest.mark.slow
def test_chains_that_cannot_cross_fail_the_verdict():
    with pytest.warns(jb.ReliabilityWarning, match="seldom cross between the modes"):
        apart = jb.metropolis(0, mixture, np.zeros(5), NEEDLE_AND_DISC, jumps=False)
    with pytest.warns(jb.ReliabilityWarning, match="evidence is no better"):
        apart.log_evidence()


@pytest.mark.slow
def test_more_modes_than_the_mixture_holds_keep_their_weights():
    found = jb.metropolis(0, lambda x: 20 * jnp.cos(x), 0.0, bounds=(-11 * np.pi, 11 * np.pi))
    assert_mean(
        (np.round(found.samples / (2 * np.pi))[..., None] == np.arange(-5, 6)).mean(1), 1 / 11
    )


@pytest.mark.slow
def test_the_search_covers_a_box_and_ignores_modes_of_no_weight():
    times = np.sort(np.random.default_rng(0).uniform(0, 30, 60))
    y = np.sin(7.3 * times) + np.random.default_rng(1).normal(0, 0.5, 60)
    found = jb.metropolis(
        0, lambda f: norm.logpdf(y, jnp.sin(f * times), 0.5).sum(), 1.0, bounds=(0, 12)
    )
    grid = np.linspace(0, 12, 200_001)
    exact = stats.norm.pdf(y, np.sin(grid[:, None] * times), 0.5).prod(1)
    assert_mean(found.samples.mean(1), exact @ grid / exact.sum())
    assert len(found.modes) == 1


@pytest.mark.slow
@pytest.mark.parametrize("bend", [0.03, 0.1])
def test_a_banana_is_one_mode_and_converges(bend):
    def banana(x, bend):
        return -(x[0] ** 2) / 200 - (x[1] - bend * (x[0] ** 2 - 100)) ** 2 / 2

    found = jb.metropolis(0, banana, np.zeros(2), (bend,))
    assert len(found.modes) == 1
    assert_mean((found.samples[..., 0] ** 2).mean(1), 100)


@pytest.mark.slow
def test_cauchy_tails_are_not_called_converged():
    for seed in range(5):
        with pytest.warns(jb.ReliabilityWarning, match="tails of x.* are too heavy"):
            jb.metropolis(seed, cauchy, np.zeros(5))


def cauchy(x):
    return -jnp.log1p(x * x).sum()


X = np.random.default_rng(0).normal(size=(30, 3))
Y = X @ [1.0, -2.0, 0.0] + np.random.default_rng(1).normal(size=30)


def regression(x, y):
    variance = numpyro.sample("variance", dist.InverseGamma(3.0, 2.0))
    beta = numpyro.sample("beta", dist.Normal(0, jnp.sqrt(variance)).expand([3]))
    numpyro.sample("y", dist.Normal(x @ beta, jnp.sqrt(variance)), obs=y)


@pytest.mark.slow
def test_the_evidence_of_a_conjugate_regression_and_its_error():
    exact = stats.multivariate_t(shape=2 / 3 * (np.eye(30) + X @ X.T), df=6).logpdf(Y)
    value, error = np.transpose(
        [jb.metropolis(seed, regression, args=(X, Y)).log_evidence() for seed in range(16)]
    )
    assert abs(value - exact).max() < 0.02
    assert 1e-5 < stats.chi2(16).cdf((((value - exact) / error) ** 2).sum()) < 1 - 1e-5


def test_checks_refuse_a_density_whose_data_has_changed():
    y = np.zeros(4)
    found = jb.metropolis(0, lambda mu: -((y - mu) ** 2).sum(), 0.0)
    y += 1
    for check in found.log_evidence, lambda: jb.mcmc.check_against_nuts(0, found):
        with pytest.raises(ValueError, match="has changed since"):
            check()


def sinusoid(span):
    """Its log density, and by quadrature the posterior of its frequency on a grid."""
    rng = np.random.default_rng(1)
    times = np.round(np.sort(rng.uniform(0, span, 40))) + rng.normal(0, 0.03, 40)
    y = 1.5 * np.sin(2 * np.pi * 0.73 * times + 1) + rng.normal(size=40)

    def log_density(p):
        angles = 2 * np.pi * p[0] * times
        residuals = y - p[1] * jnp.sin(angles) - p[2] * jnp.cos(angles)
        return -(residuals @ residuals + p[1:] @ p[1:]) / 2

    grid = np.linspace(0, 2, 40_000)
    angles = 2 * np.pi * grid[:, None] * times
    basis = np.stack([np.sin(angles), np.cos(angles)], 1)
    precision, fit = basis @ basis.mT + np.eye(2), (basis @ y)[..., None]
    logs = (fit.mT @ np.linalg.solve(precision, fit)).ravel() / 2 - np.linalg.slogdet(precision)[
        1
    ] / 2
    return log_density, grid, np.exp(logs) / np.exp(logs).sum()


FREQUENCIES = {"bounds": (np.array([0, -np.inf, -np.inf]), np.array([2, np.inf, np.inf]))}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
def test_the_aliases_of_a_frequency_get_their_weights_or_the_run_fails():
    log_density, grid, posterior = sinusoid(300)
    edges, outcomes = np.linspace(0, 2, 5), []
    for seed in range(8):
        chains = jb.metropolis(seed, log_density, np.array([1.0, 0, 0]), **FREQUENCIES)
        weights = np.histogram(chains.samples[..., 0], edges)[0] / chains.log_density.size
        error = abs(weights - np.histogram(grid, edges, weights=posterior)[0]).max()
        assert error < 0.03 or not chains.converged
        outcomes.append(chains.converged)
    assert sum(outcomes) >= 6


@pytest.mark.slow
def test_a_peak_that_is_too_narrow_to_find_fails_the_run():
    with pytest.warns(jb.ReliabilityWarning, match="may be missing"):
        jb.metropolis(0, sinusoid(300_000)[0], np.array([1.0, 0, 0]), effort=2, **FREQUENCIES)
