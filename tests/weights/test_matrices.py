import jax
import numpy as np
import pytest
from scipy import stats
from support import ALPHA, Z, assert_frequencies, assert_law

import jaxboot as jb

MATRICES = [jb.weights.dirichlet, jb.weights.multinomial]


@pytest.mark.parametrize("alpha", [None, 0.4, np.array([0.5, 1, 2, 3, 40])])
def test_dirichlet_margins_are_beta(alpha):
    weights = np.asarray(jb.weights.dirichlet(0, 5, 100_000, alpha))
    np.testing.assert_allclose(weights.sum(1), 1, rtol=1e-6)
    shapes = np.broadcast_to(1 if alpha is None else alpha, 5)
    for column, a in zip(weights.T, shapes, strict=True):
        assert_law(column, stats.beta(a, shapes.sum() - a))


def test_a_tiny_concentration_still_sums_to_one():
    np.testing.assert_allclose(jb.weights.dirichlet(0, 5, 1000, 1e-5).sum(1), 1, rtol=1e-6)


def test_multinomial_has_the_exact_joint_law():
    rows, counts = np.unique(jb.weights.multinomial(1, 5, 1e6), axis=0, return_counts=True)
    assert len(rows) == 126
    assert_frequencies(counts, stats.multinomial(5, [0.2] * 5).pmf(rows))


@pytest.mark.parametrize("n", [1, 33, 400_003])
def test_multinomial_rows_sum_to_n(n):
    counts = jb.weights.multinomial(2, n, 3)
    assert counts.dtype == np.int32
    np.testing.assert_array_equal(counts.sum(1), n)


@pytest.mark.parametrize("matrix", MATRICES)
def test_neighbouring_resamples_observations_and_seeds_are_independent(matrix):
    n = 2000
    a, b = (stats.zscore(np.asarray(matrix(seed, n, 2000), float), axis=None) for seed in (0, 1))
    for lag in 1, 2, 3, 4, 8:
        assert abs((a[lag:] * a[:-lag]).mean()) < Z / n
        # A fixed total makes any two weights of a row correlate by -1 / (n - 1).
        assert abs((a[:, lag:] * a[:, :-lag]).mean() + 1 / (n - 1)) < Z / n
    assert abs((a * b).mean()) < Z / n
    assert abs((a * a.T)[np.triu_indices(n, 1)].mean()) < Z * np.sqrt(2) / n
    table = stats.contingency.crosstab(
        np.digitize(a[::2], [-0.5, 0.5]), np.digitize(a[1::2], [-0.5, 0.5])
    )
    assert stats.chi2_contingency(table.count).pvalue > ALPHA


@pytest.mark.parametrize("matrix", MATRICES)
def test_jit_vmap_and_extension(matrix):
    keys = jax.random.split(jax.random.key(3))
    batch = jax.jit(jax.vmap(lambda key: matrix(key, 700, 900)))(keys)
    np.testing.assert_allclose(batch[1, :5], matrix(keys[1], 700, 5), rtol=1e-5)


def test_bad_requests():
    with pytest.raises(ValueError, match="too large"):
        jb.weights.dirichlet(0, 10**6, 10**6)
    with pytest.raises(ValueError, match="concentration"):
        jb.weights.dirichlet(0, 3, 5, [1, 0, 1])
    with pytest.raises(ValueError, match="n must be at least 1"):
        jb.weights.multinomial(0, 0, 5)


def test_indices_whose_packed_bits_spell_nan_are_gathered_unchanged():
    x = np.random.default_rng(0).normal(size=65_535)
    expected = np.asarray(jb.weights.multinomial(0, len(x), 8)) @ x / len(x)
    np.testing.assert_allclose(jb.bootstrap(0, x, num_resamples=8).replicates, expected, atol=1e-7)
