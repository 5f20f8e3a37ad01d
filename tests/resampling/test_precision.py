"""Data that plain float32 gets wrong, and data on which a statistic breaks down."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Z

import jaxboot as jb

both = pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])
NOISE = np.random.default_rng(0).normal(size=(2, 200))


def weighted_mean(x, weights):
    return (weights * x).sum() / weights.sum()


@both
@pytest.mark.parametrize("statistic", [np.mean, np.std, np.median, weighted_mean])
def test_an_offset_costs_no_digits(resample, statistic):
    small = resample(0, NOISE[0] / 10, statistic, 500)
    large = resample(0, 1e7 + NOISE[0] / 10, statistic, 500)
    np.testing.assert_allclose(large.standard_error, small.standard_error, 1e-5)
    assert not jax.config.jax_enable_x64


@both
@pytest.mark.parametrize("statistic", [np.mean, weighted_mean])
def test_integer_timestamps(resample, statistic):
    seconds = (NOISE[0] * 1e9).astype(np.int64)
    result = resample(0, 1_700_000_000_000_000_000 + seconds, statistic, 500)
    expected = resample(0, seconds, statistic, 500)
    np.testing.assert_allclose(result.estimate, 1.7e18 + seconds.mean(), 1e-15)
    np.testing.assert_allclose(result.standard_error, expected.standard_error, 1e-5)


@pytest.mark.parametrize("statistic", [np.mean, np.std])
def test_resamples_without_an_outlier_keep_their_precision(statistic):
    x = np.append(1e9, 1 + NOISE[0] / 100)
    counts = np.asarray(jb.weights.multinomial(0, len(x), 300))
    expected = [statistic(np.repeat(x, row)) for row in counts]
    np.testing.assert_allclose(jb.bootstrap(0, x, statistic, 300).replicates, expected, 1e-5)


@pytest.mark.parametrize("name", ["ratio", "correlation"])
def test_a_statistic_that_barely_varies_is_resolved(name):
    x = 1e7 + NOISE[0] * (1 if name == "ratio" else 1e4)
    data, statistic = (x, x + NOISE[1]), getattr(jb.stats, name)
    counts = np.asarray(jb.weights.multinomial(0, 200, 300))
    repeated = [np.repeat(data, row, axis=1) for row in counts]
    plain = {
        "ratio": lambda d: d[0].sum() / d[1].sum(),
        "correlation": lambda d: np.corrcoef(d)[0, 1],
    }
    expected = np.std([plain[name](rows) for rows in repeated], ddof=1)
    np.testing.assert_allclose(jb.bootstrap(0, data, statistic, 300).standard_error, expected, 1e-4)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_extreme_scales_under_jit(scale):
    error = jax.jit(lambda x: jb.bootstrap(0, x, np.std, 300).standard_error)
    np.testing.assert_allclose(error(NOISE[0] * scale), scale * error(NOISE[0]), 1e-4)


def test_the_standard_error_survives_replicates_that_float32_cannot_tell_apart():
    x = jnp.asarray(1e7 + np.tile([0, 1], 500), jnp.float32)
    result = jax.jit(lambda x: jb.bootstrap(0, x))(x)
    for error in result.standard_error, jb.bootstrap(0, x).standard_error:
        np.testing.assert_allclose(error, 0.5 / np.sqrt(1000), Z / np.sqrt(2e4))


@both
@pytest.mark.slow
def test_sums_past_two_to_the_24(resample):
    x = np.resize(np.array([0, 1, 1, 3], np.int8), 24_000_000)
    result = resample(0, x, np.var, 4)
    assert abs(result.replicates.mean() - x.var()) < Z * np.std((x[:4] - 1.25) ** 2) / np.sqrt(
        4 * len(x)
    )


@both
def test_x64_mode_computes_in_float64(resample):
    with jax.enable_x64(True):
        matrix = jb.weights.multinomial if resample is jb.bootstrap else jb.weights.dirichlet
        weights = np.asarray(matrix(0, 200, 50))
        for run in resample, jax.jit(resample, static_argnames="num_resamples"):
            replicates = run(0, jnp.asarray(NOISE[0]), num_resamples=50).replicates
            np.testing.assert_allclose(replicates, weights @ NOISE[0] / weights.sum(1), atol=1e-14)


@both
@pytest.mark.parametrize("statistic", [np.mean, np.median, weighted_mean])
def test_constant_data_is_degenerate_and_not_nan(resample, statistic):
    with pytest.warns(jb.ReliabilityWarning, match="degenerate"):
        result = resample(0, [1e4] * 35, statistic)
    assert result.degenerate
    assert result.standard_error == 0
    np.testing.assert_allclose(result.interval(), (1e4, 1e4), 1e-15)


def test_a_degenerate_column_leaves_the_others_alone():
    with pytest.warns(jb.ReliabilityWarning, match=r"degenerate for mean\[1\]"):
        result = jb.bootstrap(0, np.column_stack([NOISE[0], np.ones(200)]))
    np.testing.assert_array_equal(result.degenerate, [False, True])
    alone = jb.bootstrap(0, NOISE[0]).interval()
    np.testing.assert_allclose(np.array(result.interval())[:, 0], alone, atol=1e-6)


@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_undefined_resamples_are_counted_and_reported(convert):
    data = convert([0.1, 0.7, 2.3]), convert([1.1, 0.3, 0.9])
    with pytest.warns(jb.ReliabilityWarning, match="undefined"):
        result = jb.bootstrap(0, data, jb.stats.correlation)
    one_row_only = np.asarray(jb.weights.multinomial(0, 3, 10_000)).max(1) == 3
    np.testing.assert_array_equal(np.isnan(result.replicates), one_row_only)
    assert result.num_undefined == one_row_only.sum()
    assert "undefined" in repr(result)
    defined = np.asarray(result.replicates)[~one_row_only]
    np.testing.assert_allclose(result.standard_error, defined.std(ddof=1), 1e-5)
    np.testing.assert_allclose(
        result.interval(0.3, "percentile"), np.quantile(defined, [0.35, 0.65]), 1e-5
    )


def test_an_outlier_blurs_neither_p_values_nor_regressions():
    y = np.append(1e9, 1 + NOISE[0, :49] / 10)
    assert jb.bootstrap(0, y).p_value(0, method="percentile") < 1e-3
    x, counts = np.vander(NOISE[1, :50], 2), np.asarray(jb.weights.multinomial(0, 50, 20))
    expected = [np.linalg.lstsq(x.repeat(row, 0), y.repeat(row))[0] for row in counts]
    np.testing.assert_allclose(
        jb.bootstrap(0, (x, y), jb.stats.ols, 20).replicates, expected, 1e-6, 1e-5
    )


def test_host_data_keeps_its_spread_when_only_the_key_is_traced():
    def error(key):
        return jb.bootstrap(key, 1e7 + NOISE[0] / 10, np.median).standard_error

    np.testing.assert_allclose(jax.jit(error)(0), error(0), 1e-4)
    large = np.arange(50_000, 50_040)
    squares = jax.jit(lambda key: jb.bootstrap(key, large, lambda x: jnp.mean(x**2), 9).estimate)
    np.testing.assert_allclose(squares(0), np.mean(large**2), 1e-5)


def test_a_rare_event_in_a_traced_frequency_table():
    def run(frequencies):
        result = jb.bootstrap(0, [0.0, 1.0], frequencies=frequencies)
        return result.estimate, result.standard_error, result.acceleration

    frequencies = np.array([10**8, 10])
    np.testing.assert_allclose(jax.jit(run)(frequencies), run(frequencies), 0.01)


def test_an_outlier_blurs_neither_p_values_nor_regressions_in_float32_under_jit():
    x, y = np.vander(NOISE[1, :50], 2), np.append(1e9, 1 + NOISE[0, :49] / 10)

    @jax.jit
    def run(x, y):
        slopes = jb.bootstrap(0, (x, y), jb.stats.ols, 20).replicates
        return jb.bootstrap(0, y).p_value(0, method="percentile"), slopes

    p_value, slopes = run(x, y)
    assert p_value < 1e-3
    counts = np.asarray(jb.weights.multinomial(0, 50, 20))
    expected = [np.linalg.lstsq(x.repeat(row, 0), y.repeat(row))[0] for row in counts]
    np.testing.assert_allclose(slopes, expected, 1e-4, 1e-3)
