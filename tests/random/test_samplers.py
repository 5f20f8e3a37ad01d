import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from support import ALPHA, assert_frequencies, assert_law, assert_mean

import jaxboot as jb

N = 400_000
TAIL_EDGES = np.array([1e-5, 1e-4, 1e-3, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999, 0.99999])


def assert_tails(draws, law):
    cells = np.bincount(np.searchsorted(law.ppf(TAIL_EDGES), draws), minlength=12)
    assert_frequencies(cells, np.diff(TAIL_EDGES, prepend=0, append=1))


@pytest.mark.parametrize(
    ("sampler", "law"),
    [("uniform", stats.uniform), ("exponential", stats.expon), ("normal", stats.norm)],
)
def test_simple_laws(sampler, law):
    draws = np.asarray(getattr(jb.random, sampler)(0, 4_000_000))
    assert_law(draws, law)
    assert_tails(draws, law)


@pytest.mark.parametrize("a", [0.2, 0.5, 0.999, 1, 1.5, 7, 300, 1e6, 1e8])
def test_gamma(a):
    draws = jb.random.gamma(1, a, N)
    assert_law(draws, stats.gamma(a))
    assert_tails(draws, stats.gamma(a))


def test_gamma_with_a_shape_so_small_that_most_draws_underflow():
    edges = np.array([1e-30, 1e-10, 1e-3, 0.1, 1])
    cells = np.bincount(np.searchsorted(edges, jb.random.gamma(2, 1e-3, N)))
    assert_frequencies(cells, np.diff(stats.gamma(1e-3).cdf(edges), prepend=0, append=1))


@pytest.mark.parametrize(("a", "b"), [(1, 1), (0.5, 0.5), (2, 30), (0.3, 1e6), (1e6, 3e6)])
def test_beta(a, b):
    assert_law(jb.random.beta(3, a, b, N), stats.beta(a, b))


def test_beta_with_tiny_shapes_is_a_coin():
    draws = np.asarray(jb.random.beta(4, 1e-6, 3e-6, N))
    assert np.isfinite(draws).all()
    assert stats.binomtest(int((draws > 0.5).sum()), N, 0.25).pvalue > ALPHA


@pytest.mark.parametrize(
    ("n", "p"),
    [(1, 0.3), (9, 0.5), (20, 0.5), (40, 0.3), (1000, 0.97), (10**8, 0.5), (2 * 10**9, 2e-9)],
)
def test_binomial(n, p):
    draws, law = np.asarray(jb.random.binomial(5, n, p, N)), stats.binom(n, p)
    edges = np.unique(law.ppf(np.r_[TAIL_EDGES, np.linspace(0.02, 0.98, 49)]))
    cells = np.bincount(np.searchsorted(edges, draws), minlength=len(edges) + 1)
    assert_frequencies(cells, np.diff(law.cdf(edges), prepend=0, append=1))


def test_a_binomial_of_many_trials_and_few_successes_has_no_wild_draws():
    draws, law = np.asarray(jb.random.binomial(0, 10**7, 2e-6, 10**7)), stats.binom(10**7, 2e-6)
    assert draws.max() <= law.isf(1e-12)
    assert_mean((draws - law.mean()) ** 2, law.var())


def test_binomial_reaches_every_integer_past_float32():
    assert_frequencies(np.bincount(np.asarray(jb.random.binomial(6, 10**9, 0.4, N)) % 64), [1] * 64)


def test_binomial_edges():
    draws = jb.random.binomial(0, np.array([0, 50, 50]), np.array([0.5, 0, 1]))
    np.testing.assert_array_equal(draws, [0, 0, 50])


def test_parameters_broadcast_and_a_longer_draw_extends_a_shorter():
    a = np.array([0.5, 4, 50])
    draws = jb.random.gamma(7, a, (N, 3))
    assert_mean(draws, a)
    np.testing.assert_allclose(jb.random.gamma(7, a, (10, 3)), draws[:10], rtol=1e-5)
    assert jb.random.beta(0, a[:, None], a).shape == (3, 3)
    assert jb.random.gamma(0, 1.0).shape == ()
    assert jb.random.normal(0, (0, 2)).shape == (0, 2)


@pytest.mark.parametrize("a", [0.7, 3.0])
def test_gamma_derivative(a):
    slopes = jax.grad(lambda a: jnp.log(jb.random.gamma(8, a)).sum())(jnp.full(50_000, a))
    assert_mean(slopes, special.polygamma(1, a))


def test_bad_parameters_raise_or_under_jit_are_marked():
    for bad in -1.0, np.nan, np.inf:
        with pytest.raises(ValueError, match="a must be finite and positive"):
            jb.random.gamma(0, bad)
        assert jnp.isnan(jax.jit(jb.random.gamma)(0, bad))
    with pytest.raises(ValueError, match="p must lie"):
        jb.random.binomial(0, 5, 1.5)
    with pytest.raises(ValueError, match="fit in int32"):
        jb.random.binomial(0, 2**32 + 5, 0.5)
    assert jax.jit(jb.random.binomial)(0, 100, np.nan) == -1
