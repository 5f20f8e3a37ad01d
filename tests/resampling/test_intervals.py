from functools import partial

import jax
import jax.numpy as jnp
import matplotlib.pyplot
import numpy as np
import pytest
from scipy import optimize, stats
from support import Z

import jaxboot as jb

matplotlib.use("Agg")
X = np.random.default_rng(0).lognormal(size=40)
CLASSICAL = ["expanded", "bca", "percentile", "basic", "normal", "studentized"]


def weighted_mean(x, weights):
    return jnp.average(x, weights=weights)


def plain_mean(x):
    return x.mean()


def acceleration(influence):
    centred = influence - influence.mean(0)
    return (centred**3).sum(0) / (6 * (centred**2).sum(0) ** 1.5)


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
@pytest.mark.parametrize("method", ["bca", "percentile", "basic"])
def test_on_the_same_replicates_scipy_gives_the_same_interval(method, alternative):
    result = jb.bootstrap(0, X, np.std, 5000)
    given = jb.scipy.BootstrapResult(None, result.replicates, None)
    options = {"method": method, "alternative": alternative, "confidence_level": 0.9}
    expected = stats.bootstrap((X,), np.std, n_resamples=0, bootstrap_result=given, **options)
    np.testing.assert_allclose(
        result.interval(0.9, method, alternative), expected.confidence_interval, 1e-3
    )


@pytest.mark.parametrize("statistic", [np.mean, weighted_mean, plain_mean])
def test_the_studentized_interval_is_the_bootstrap_t(statistic):
    rows = [np.repeat(X, counts) for counts in np.asarray(jb.weights.multinomial(0, 40, 999))]
    t = (np.mean(rows, 1) - X.mean()) / stats.sem(rows, 1)
    expected = X.mean() - np.quantile(t, [0.975, 0.025]) * stats.sem(X)
    np.testing.assert_allclose(
        jb.bootstrap(0, X, statistic, 999).interval(method="studentized"), expected
    )


def test_resamples_with_no_spread_make_a_studentized_end_infinite():
    assert jb.bootstrap(0, [0] * 9 + [1]).interval(method="studentized").high == np.inf


def test_a_zero_gradient_is_not_taken_for_a_standard_error():
    result = jb.bootstrap(0, X, lambda x, weights: jb.stats.median(x, weights=weights), 200)
    with pytest.raises(ValueError, match="influence values are all 0"):
        result.interval(method="studentized")


@pytest.mark.slow
@pytest.mark.parametrize("method", [*CLASSICAL, "hdi"])
def test_intervals_shift_and_scale_with_the_data_also_under_jit(method):
    resample = jb.bayesian_bootstrap if method == "hdi" else jb.bootstrap

    def interval(x):
        return resample(0, x, num_resamples=2000).interval(0.9, method)

    expected, rng = np.array(interval(X)), np.random.default_rng(1)
    for shift, scale in zip(
        rng.normal(0, 1e4, 4), rng.lognormal(0, 3, 4) * [1, -1, 1, -1], strict=True
    ):
        np.testing.assert_allclose(
            np.sort((interval(shift + scale * X) - shift) / scale), expected, 1e-4
        )
    np.testing.assert_allclose(jax.jit(interval)(X), expected, 1e-4)


def test_normal_interval_bias_and_covariance():
    table = np.column_stack([X, X**0.5])
    result = jb.bootstrap(0, table, np.var, 200_000)
    error = Z * result.standard_error / np.sqrt(2e5)
    assert (np.abs(result.bias + table.var(0) / 40) < error).all()
    np.testing.assert_allclose(result.covariance, np.cov(result.replicates.T))
    expected = stats.norm.interval(0.8, result.estimate, result.standard_error)
    np.testing.assert_allclose(result.interval(0.8, "normal"), expected)


def test_posterior_summaries_match_the_beta():
    posterior, law = (
        jb.bayesian_bootstrap(0, [1] * 3 + [0] * 27, num_resamples=1e6),
        stats.beta(3, 27),
    )
    tail = optimize.minimize_scalar(lambda p: law.ppf(p + 0.9) - law.ppf(p), bounds=(0, 0.1)).x
    errors = np.subtract(posterior.interval(0.9, "hdi"), law.ppf([tail, tail + 0.9]))
    assert (np.abs(errors) < Z * np.array(posterior.interval_error(0.9, "hdi"))).all()
    expected = law.cdf(0.2) - law.cdf(0.1)
    assert posterior.probability(above=0.1, below=0.2, method="percentile") == pytest.approx(
        expected, abs=Z * 5e-4
    )
    with pytest.raises(ValueError, match="skew twice"):
        posterior.interval(method="bca")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["expanded", "bca", "normal"])
def test_the_monte_carlo_error_is_the_spread_over_seeds(method):
    results = [jb.bootstrap(seed, X, num_resamples=2000) for seed in range(300)]
    spread = np.std([result.interval(method=method) for result in results], axis=0)
    reported = np.mean([result.interval_error(method=method) for result in results[:40]], axis=0)
    np.testing.assert_allclose(reported, spread, rtol=0.25)


def test_a_simultaneous_band_widens_as_sidak_says_and_not_for_copies():
    table = np.random.default_rng(2).normal(size=(2000, 10))
    for data, level in (table, 0.95**0.1), (table[:, [0] * 10], 0.95):
        result = jb.bootstrap(0, data, num_resamples=20_000)
        for method in "normal", None:
            reach = np.ptp(result.simultaneous_interval(method=method), 0) / result.standard_error
            assert reach.mean() / 2 == pytest.approx(stats.norm.ppf((1 + level) / 2), abs=0.06)


@pytest.mark.parametrize("method", ["expanded", "bca", "percentile"])
def test_p_values_invert_the_intervals_and_count_ties_in_both_tails(method):
    result = jb.bootstrap(0, X, num_resamples=100_000)
    low, high = result.interval(0.9, method)
    p_value = partial(result.p_value, method=method)
    found = p_value(low), p_value(high), p_value(low, "greater"), p_value(high, "less")
    np.testing.assert_allclose(found, [0.1, 0.1, 0.05, 0.05], atol=3e-4)
    assert 0 < p_value(-5) < 1e-4
    assert jb.bootstrap(0, [-1] * 3 + [0] * 14 + [1] * 3).p_value(0, method=method) >= (
        0.96 if method == "expanded" else 1
    )


@pytest.mark.parametrize("statistic", [np.median, lambda x: jnp.median(x)])
def test_bca_of_a_tied_median(statistic):
    result = jb.bootstrap(0, [1, 2, 2, 2, 3], statistic)
    assert result.acceleration == pytest.approx(0, abs=1e-12)
    assert result.interval(method="bca") == (1, 3)


@pytest.mark.parametrize("size", [10, 200])
def test_mirrored_data_gets_the_mirrored_interval(size):
    x = (np.arange(size) % 10 == 0) * 1.0
    np.testing.assert_allclose(
        jb.bootstrap(0, 1 - x).interval(), 1 - np.flip(jb.bootstrap(0, x).interval()), atol=1e-6
    )


@pytest.mark.parametrize("copies", [2, 20])
def test_ties_survive_rounding(copies):
    result = jb.bootstrap(0, [0.1, 0.2, 0.3] * copies, num_resamples=1e6)
    np.testing.assert_allclose(
        result.interval(0.9, "bca"), result.interval(0.9, "percentile"), 1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e14, 1e-16])
def test_bca_at_extreme_scales_in_float32(scale):
    x = jnp.array([1.0, 2, 4, 8])
    for interval in (
        lambda x: jb.bootstrap(0, x).interval(),
        jax.jit(lambda x: jb.bootstrap(0, x).interval()),
    ):
        np.testing.assert_allclose(np.array(interval(x * scale)) / scale, interval(x), 1e-5)


@pytest.mark.slow
def test_bca_on_two_million_rows_and_few_resamples():
    x = np.random.default_rng(3).lognormal(size=(2_100_000, 2))
    np.testing.assert_allclose(
        jb.bootstrap(0, x, num_resamples=20).acceleration, acceleration(x), 1e-6
    )
    traced = jax.jit(lambda x: jb.bootstrap(0, x, num_resamples=20).acceleration)(x[:, 0])
    np.testing.assert_allclose(traced, acceleration(x[:, 0]), 1e-3)
    quantile = jb.bootstrap(0, x[:, 0], jb.stats.quantile(0.9), 20)
    assert quantile.acceleration == pytest.approx(0.8 / (6 * np.sqrt(0.09 * len(x))), rel=1e-3)


@pytest.mark.parametrize("statistic", [weighted_mean, plain_mean])
def test_a_users_function_is_jackknifed_exactly_or_in_groups(statistic):
    assert jb.bootstrap(0, X, statistic, 10).acceleration == pytest.approx(acceleration(X))
    x = np.random.default_rng(4).lognormal(0, 1.5, 9001)
    # Groups add the noise of a skewness that is estimated from 1,800 of them.
    grouped = jb.bootstrap(0, x, statistic, 10).acceleration
    assert grouped == pytest.approx(acceleration(x), abs=Z * 0.7 / 1800)


def test_a_level_past_the_pole_is_clamped_and_flagged():
    result = jb.bootstrap(0, np.append(np.arange(30), 1e4))
    with pytest.warns(jb.ReliabilityWarning, match="pole"):
        low, high = result.interval(1 - 1e-12, "bca")
    assert low < result.estimate < high == result.replicates.max()
    assert "pole" in str(result.summary(1 - 1e-12, "bca"))


def test_changing_the_data_afterwards_never_changes_the_interval():
    x = X.copy()
    result = jb.bootstrap(0, x)
    x[:] = 0
    assert result.interval() == jb.bootstrap(0, X).interval()
    large = np.arange(5_000_000.0)
    result = jb.bootstrap(0, large, num_resamples=2)
    large[0] = 1e6
    with pytest.raises(ValueError, match="has changed"):
        result.interval()


def test_plots_draw_the_intervals():
    result = jb.bootstrap(0, np.column_stack([X, -X]))
    low, high = result.interval(0.9)
    axes = jb.plot.distribution({"a": result, "b": result}, 0.9, entry="mean[1]")
    np.testing.assert_allclose(axes.lines[0].get_xdata(), [low[1], high[1]])
    segments = jb.plot.forest(result, 0.9).collections[0].get_segments()
    np.testing.assert_allclose(np.array(segments)[..., 0].T, [low, high])
    matplotlib.pyplot.close("all")
