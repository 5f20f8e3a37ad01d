import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, special
from support import assert_standard_error

import jaxboot as jb
from jaxboot.stats import m_estimator

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(300), RNG.normal(size=300), RNG.normal(1000, 100, 300)])
COUNTS = RNG.negative_binomial(2, 1 / (1 + np.exp(X[:, 1] / 2)))


def poisson(beta, x, y):
    return jnp.exp(x @ beta) - y * (x @ beta)


def logistic(beta, x, y):
    return jnp.logaddexp(0, x @ beta) - y * (x @ beta)


def squares(beta, x, y):
    return (y - x @ beta) ** 2


@pytest.mark.slow
def test_each_replicate_is_statsmodels_weighted_fit():
    result = jb.bayesian_bootstrap(0, (X, COUNTS), m_estimator(poisson, np.zeros(3)), 5)
    for found, weights in zip(result.replicates, jb.weights.dirichlet(0, 300, 5), strict=True):
        fit = sm.GLM(COUNTS, X, sm.families.Poisson(), var_weights=np.asarray(weights, float)).fit()
        np.testing.assert_allclose(found, fit.params, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "design", [{}, {"clusters": np.arange(300) % 40}, {"frequencies": 1 + 9 * (X[:, 1] > 0)}]
)
def test_it_gives_the_built_in_logistics_replicates_and_intervals(design):
    ours, built_in = (
        jb.bootstrap(0, (X, COUNTS > 1), statistic, 300, **design)
        for statistic in (m_estimator(logistic, np.zeros(3)), jb.stats.logistic)
    )
    np.testing.assert_allclose(ours.replicates, built_in.replicates, 1e-5, 1e-9)
    np.testing.assert_allclose(ours.interval(), built_in.interval(), 1e-4)


@pytest.mark.slow
def test_standard_errors_of_the_rand_visits_match_the_sandwich():
    data = sm.datasets.randhie.load_pandas()
    x = sm.add_constant(data.exog)
    result = jb.bootstrap(0, (x, data.endog), m_estimator(poisson, np.zeros(10)), 1500)
    fit = sm.GLM(data.endog, x, sm.families.Poisson()).fit(cov_type="HC0")
    np.testing.assert_allclose(result.estimate, fit.params, 1e-6)
    assert_standard_error(result, fit.bse.to_numpy())


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_hubers_loss_from_a_start_where_it_is_flat(unit):
    y = 500 + 3 * X[:, 1] + np.random.default_rng(1).standard_t(2, 300)

    def huber(p, data):
        size = abs(data["y"] - p["level"] - p["slope"] * data["x"])
        return unit * jnp.where(size < 1, size**2 / 2, size - 0.5)

    result = jb.bootstrap(
        0, {"x": X[:, 1], "y": y}, m_estimator(huber, {"level": 0, "slope": 0}), 200
    )
    expected = optimize.least_squares(
        lambda b: y - X[:, :2] @ b, [500, 3], loss="huber", ftol=1e-14
    ).x
    np.testing.assert_allclose([*result.estimate.values()], expected, 1e-6)


@pytest.mark.slow
def test_a_fit_that_does_not_converge_is_undefined_and_counted():
    x, y = np.column_stack([np.ones(12), np.arange(12) < 3]), np.arange(12) % 2
    counts = np.asarray(jb.weights.multinomial(0, 12, 300))
    cells = np.stack([counts[:, (x[:, 1] == a) & (y == b)].sum(1) for a in (0, 1) for b in (0, 1)])
    for loss, lost in (logistic, (cells == 0).any(0)), (squares, cells[2:].sum(0) == 0):
        with pytest.warns(jb.ReliabilityWarning, match="undefined"):
            result = jb.bootstrap(0, (x, y), m_estimator(loss, np.zeros(2)), 300)
        np.testing.assert_array_equal(np.isnan(result.replicates[:, 1]), lost)
    assert special.expit(m_estimator(logistic, np.zeros(2))(x, y).sum()) == pytest.approx(1 / 3)


@pytest.mark.slow
def test_under_jit_and_grad():
    def slope(statistic, y):
        return jb.bootstrap(0, (X[:, :2], y), statistic, 20).replicates[:, 1].std()

    ours, built_in = (
        jax.jit(jax.grad(slope, 1), static_argnums=0)(statistic, 1.0 * COUNTS)
        for statistic in (m_estimator(squares, np.zeros(2)), jb.stats.ols)
    )
    np.testing.assert_allclose(ours, built_in, atol=1e-5)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda b, x, y: squares(b, x, y).sum(), r"each of the 300 rows, not shape \(\)"),
        (lambda b, x, y: squares(b, x, y[:, None]), r"not shape \(300, 300\)"),
        (lambda b, x, y: np.exp(x @ b), "jax.numpy"),
        pytest.param(lambda b, x, y: abs(y - x @ b), "did not converge", marks=pytest.mark.slow),
    ],
)
def test_a_bad_loss_is_refused(loss, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        jb.bootstrap(0, (X, COUNTS), m_estimator(loss, np.zeros(3)))
