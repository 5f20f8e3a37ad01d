"""Replicates against NumPy on the rows of the weight matrices, and against closed forms."""

import dataclasses
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import Z, assert_law, assert_same_law, assert_standard_error

import jaxboot as jb
from jaxboot._core.execution import hardware

both = pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])


def shares(resample, key, n, count):
    matrix = jb.weights.multinomial if resample is jb.bootstrap else jb.weights.dirichlet
    weights = np.asarray(matrix(key, n, count), float)
    return weights / weights.sum(1, keepdims=True)


def covariance(w, x, y):
    return w @ (x * y) - (w @ x) * (w @ y)


MOMENTS = {
    "mean": lambda w, x: w @ x,
    "var": lambda w, x: covariance(w, x, x),
    "std": lambda w, x: covariance(w, x, x) ** 0.5,
    "covariance": covariance,
    "correlation": lambda w, x, y: (
        covariance(w, x, y) / (covariance(w, x, x) * covariance(w, y, y)) ** 0.5
    ),
    "ratio": lambda w, x, y: (w @ x) / (w @ y),
}


@both
@pytest.mark.parametrize("name", MOMENTS)
def test_moments_equal_the_statistic_of_the_weight_rows(resample, name):
    statistic = getattr(jb.stats, name)
    data = tuple(np.random.default_rng(0).lognormal(size=(len(statistic.arguments), 1003)))
    result = resample(1, data, statistic, 1500)
    expected = MOMENTS[name](shares(resample, 1, 1003, 1500), *data)
    np.testing.assert_allclose(result.replicates, expected, atol=1e-4 * expected.std())
    np.testing.assert_allclose(
        result.estimate, MOMENTS[name](np.full(1003, 1 / 1003), *data), 1e-10
    )


@pytest.mark.slow
@both
@pytest.mark.parametrize("shape", [(2,), (33,), (400_003,), (50, 2, 3), (20_001, 5), (40, 300)])
def test_any_shape(resample, shape):
    x = np.random.default_rng(1).normal(size=shape)
    expected = np.tensordot(shares(resample, 2, len(x), 37), x, 1)
    replicates = resample(2, x, num_resamples=37, rowwise=True).replicates
    assert replicates.shape == (37, *shape[1:])
    np.testing.assert_allclose(replicates, expected, atol=1e-4 * expected.std())


@both
@pytest.mark.filterwarnings("ignore:.*degenerate for pair.0")
def test_a_weighted_function_gets_weights_that_average_one_and_may_return_a_pytree(resample):
    def statistic(table, weights):
        return {"sum": weights @ table["x"], "pair": (weights.mean(), weights[:2] * table["y"][:2])}

    x, y = np.random.default_rng(2).normal(size=(2, 61))
    result = resample(3, {"x": x, "y": y}, statistic, 9000)
    weights = 61 * shares(resample, 3, 61, 9000)
    np.testing.assert_allclose(result.replicates["sum"], weights @ x, atol=1e-5)
    np.testing.assert_allclose(result.replicates["pair"][0], 1)
    np.testing.assert_allclose(result.replicates["pair"][1], weights[:, :2] * y[:2], atol=1e-5)
    assert result.interval(method="percentile").low["pair"][1].shape == (2,)
    assert result.summary(method="percentile").labels == ["pair.0", "pair.1[0]", "pair.1[1]", "sum"]


def test_a_plain_function_gets_the_resampled_rows_and_axis_zero():
    x = np.random.default_rng(3).normal(size=(5000, 2))
    counts = np.asarray(jb.weights.multinomial(4, 5000, 20))
    expected = [np.quantile(np.repeat(x, row, axis=0), 0.3, axis=0) for row in counts]
    for statistic in partial(jnp.quantile, q=0.3), jb.stats.quantile(0.3):
        np.testing.assert_allclose(jb.bootstrap(4, x, statistic, 20).replicates, expected)


def test_each_component_of_a_vector_statistic_equals_its_scalar_run():
    x = np.random.default_rng(4).normal(size=40)
    vector = jb.bootstrap(0, x, lambda x: jnp.array([x.mean(), x.std()]), 500).replicates
    scalars = [jb.bootstrap(0, x, statistic, 500).replicates for statistic in (np.mean, jnp.std)]
    np.testing.assert_allclose(vector, np.transpose(scalars), atol=1e-6)


@both
def test_more_resamples_extend_the_sequence_and_other_seeds_share_none(resample):
    x = np.random.default_rng(5).normal(size=1000)
    many = resample(0, x, num_resamples=1e5).replicates
    np.testing.assert_allclose(
        resample(0, x, num_resamples=70).replicates, many[:70], atol=1e-4 * many.std()
    )
    assert len(np.unique(many)) > 0.9 * len(
        many
    )  # some collide in float32; a repeat would halve them
    other = resample(1, x, num_resamples=1e5).replicates
    for shift in -1, 0, 1:
        assert abs(np.corrcoef(many, np.roll(other, shift))[0, 1]) < Z / np.sqrt(len(many))


@pytest.mark.slow
@both
@pytest.mark.parametrize("shape", [(5,), (1001,), (30_001,), (1001, 2), (1001, 9)])
def test_the_gpu_formulation_matches_the_cpu_one(resample, shape, monkeypatch):
    x = np.random.default_rng(6).normal(size=shape)
    expected = resample(0, x, num_resamples=700).replicates
    small_tiles = dataclasses.replace(hardware.GPU, fused_tile=2**16, stored_tile=2**15)
    for sizes in hardware.GPU, small_tiles:
        monkeypatch.setattr(hardware, "CPU", sizes)
        replicates = resample(0, x, num_resamples=700).replicates
        np.testing.assert_allclose(replicates, expected, atol=1e-4 * expected.std())


def test_five_values():
    x = np.array([1.865, 3.053, 1.401, 0.569, 4.132])
    classical, bayesian = (
        jb.bootstrap(0, x, np.mean, 1e6),
        jb.bayesian_bootstrap(0, x, np.mean, 1e6),
    )
    assert len(np.unique(classical.replicates)) == 126
    assert len(np.unique(bayesian.replicates)) > 900_000  # some collide in float32
    assert_standard_error(classical, np.sqrt(x.var() / 5))
    assert_standard_error(bayesian, np.sqrt(x.var() / 6))


def test_the_bayesian_mean_of_zeros_and_ones_is_beta():
    assert_law(
        jb.bayesian_bootstrap(0, [1] * 3 + [0] * 47, np.mean, 2e5).replicates, stats.beta(3, 47)
    )


@both
@pytest.mark.parametrize("n", [2, 10, 101])
@pytest.mark.slow
def test_the_quantile_shortcut_has_the_joint_law_of_real_weights(resample, n):
    x, rng, count = np.random.default_rng(7).normal(size=n), np.random.default_rng(8), 30_000
    levels = [0.9, 0.25, 0.5, 0.55, 0.02]
    if resample is jb.bootstrap:
        expected = np.quantile(rng.choice(x, (count, n)), levels, axis=1).T
    else:
        running = rng.dirichlet(np.ones(n), count).cumsum(1)
        expected = np.sort(x)[(running[:, :, None] < levels).sum(1)]
    result = resample(0, x, jb.stats.quantile(levels), count)
    np.testing.assert_allclose(result.estimate, np.quantile(x, levels))
    for contrast in *np.eye(5), [1, -1, 0, 0, 0], [0, 0, 1, -1, 0]:
        assert_same_law(result.replicates @ contrast, expected @ contrast)


@pytest.mark.slow
def test_the_extremes_of_a_long_column():
    n = 17_000_000
    replicates = jb.bootstrap(0, np.arange(n), jb.stats.quantile([0, 1]), 20_000).replicates
    for hit in replicates[:, 0] == 0, replicates[:, 1] == n - 1:
        assert abs(hit.mean() - (1 - np.exp(-1))) < Z * 0.49 / np.sqrt(len(hit))


def test_medians_of_two_columns_are_correlated_as_under_real_resampling():
    rng = np.random.default_rng(9)
    x = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 60)
    expected = np.median(x[rng.integers(60, size=(20_000, 60))], axis=1)
    replicates = jb.bootstrap(0, x, np.median, 20_000).replicates
    assert_same_law(replicates @ [1, -1], expected @ [1, -1])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(70_001,), (70_001, 5)])
def test_long_data_gives_its_sums_and_a_weighted_function_the_same_counts(shape):
    x = np.random.default_rng(1).normal(size=shape)
    fused = jb.bootstrap(0, x, num_resamples=37).replicates
    weighted = jb.bootstrap(0, x, lambda x, weights: weights @ x / len(x), 37).replicates
    np.testing.assert_allclose(fused, weighted, atol=1e-4 * weighted.std())
