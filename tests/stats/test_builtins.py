from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboot as jb

LEVELS = [0, 0.1, 0.75, 1]
PLAIN_FORMS = {
    "mean": (jb.stats.mean, np.mean),
    "var": (jb.stats.var, np.var),
    "std": (partial(jb.stats.std, ddof=1), partial(np.std, ddof=1)),
    "median": (jb.stats.median, np.median),
    "quantile": (jb.stats.quantile(LEVELS), partial(np.quantile, q=LEVELS)),
    "covariance": (jb.stats.covariance, lambda x, y: np.cov(x, y, ddof=0)[0, 1]),
    "correlation": (jb.stats.correlation, lambda x, y: np.corrcoef(x, y)[0, 1]),
    "ratio": (jb.stats.ratio, lambda x, y: x.sum() / y.sum()),
}


@pytest.mark.parametrize("name", PLAIN_FORMS)
def test_on_counts_each_equals_the_plain_statistic_of_the_repeated_data(name):
    statistic, plain = PLAIN_FORMS[name]
    arity = len(getattr(statistic, "func", statistic).arguments)
    rng = np.random.default_rng(0)
    for _ in range(25):
        data = rng.normal(rng.normal() * 100, size=(arity, 17, 3)).round(1)
        counts = rng.multinomial(rng.integers(8, 40), np.ones(17) / 17)
        repeated = np.repeat(data, counts, axis=1)
        expected = np.stack([plain(*repeated[..., k]) for k in range(3)], axis=-1)
        np.testing.assert_allclose(statistic(*data, weights=counts), expected, 1e-10, 1e-12)


def test_known_values():
    x, counts = [1, 2, 4, 8], [2, 0, 1, 1]
    assert jb.stats.median(x, weights=counts) == 2.5
    assert jb.stats.var(x, weights=counts) == 8.25
    assert jb.stats.var(x, weights=counts, ddof=1) == 11


def test_a_row_of_weight_zero_is_never_a_quantile():
    quantiles, counts = jb.stats.quantile([0, 0.75, 1]), np.array([0, 1, 2, 1, 0])
    np.testing.assert_array_equal(quantiles([1, 2, 3, 4, 5], weights=counts), [2, 3.25, 4])
    np.testing.assert_array_equal(quantiles([1, 2, 3, 4, 5], weights=counts / 4), [2, 3, 4])


def test_under_float_weights_a_quantile_is_the_inverted_cdf():
    rng = np.random.default_rng(1)
    for _ in range(25):
        x, weights = rng.normal(size=20), rng.exponential(size=20)
        expected = np.quantile(x, LEVELS, weights=weights, method="inverted_cdf")
        np.testing.assert_array_equal(jb.stats.quantile(LEVELS)(x, weights=weights), expected)


def test_arrays_come_back_in_kind():
    assert jb.stats.mean(np.arange(4)).dtype == np.float64
    assert isinstance(jb.stats.mean(jnp.arange(4)), jax.Array)
    assert jax.jit(jb.stats.std)(jnp.array([1, 5])) == 2


def test_nan_is_never_hidden():
    assert np.isnan(jb.stats.median([1, 2, 3, 4, np.nan]))


def test_bad_calls():
    with pytest.raises(ValueError, match=r"q must lie in \[0, 1\]"):
        jb.stats.quantile(95)
    with pytest.raises(ValueError, match="one entry a row"):
        jb.stats.mean([1, 2], weights=[1, 1, 1])
    with pytest.raises(ValueError, match="not negative"):
        jb.stats.mean([1, 2], weights=[1, -1])
    with pytest.raises(TypeError, match=r"takes the data \(x, y\)"):
        jb.stats.ratio([1, 2])
