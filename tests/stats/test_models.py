"""Regressions, AUC and the trimmed mean against other libraries, and their influence values."""

import subprocess
import sys
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn.metrics import roc_auc_score
from support import ROOT, Z

import jaxboot as jb
from jaxboot.stats import _regression

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(150), RNG.normal(1000, 1, 150), RNG.lognormal(size=150)])
Y = X[:, 1] - 1000 + RNG.logistic(size=150)
CASES = {
    "ols": (jb.stats.ols, (X, Y), lambda x, y: np.linalg.lstsq(x, y)[0]),
    "logistic": (jb.stats.logistic, (X, Y > 0), lambda x, y: sm.Logit(y, x).fit(disp=0).params),
    "auc": (
        jb.stats.auc,
        (Y > 0, X[:, 1:].round(1)),
        lambda y, s: [roc_auc_score(y, c) for c in s.T],
    ),
    "trimmed": (jb.stats.trimmed_mean(0.1), (X[:, 1:],), lambda x: stats.trim_mean(x, 0.1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_replicates_equal_the_plain_statistic_of_the_repeated_data(name):
    statistic, data, plain = CASES[name]
    counts = np.asarray(jb.weights.multinomial(0, 150, 25))
    expected = np.array([plain(*(a.repeat(row, 0) for a in data)) for row in counts])
    replicates = jb.bootstrap(0, data, statistic, 25).replicates
    np.testing.assert_allclose(replicates / expected.std(0), expected / expected.std(0), 0, 1e-4)
    np.testing.assert_allclose(statistic(*data, weights=counts[0]), expected[0], 1e-6)
    traced = jax.jit(lambda data: jb.bootstrap(0, data, statistic, 25).replicates)(data)
    np.testing.assert_allclose(traced / expected.std(0), expected / expected.std(0), 0, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_influence_values_are_the_derivatives_in_the_weights(name):
    statistic, data, _ = CASES[name]
    weights = np.random.default_rng(1).exponential(size=150)
    frame = statistic.frame(*data)
    constants = statistic._constants_for(frame)
    prepared = statistic.prepare(frame, *(array.astype(float) for array in data))
    with jax.enable_x64(True):
        slopes = jax.jit(jax.jacfwd(lambda w: statistic.evaluate(constants, prepared, w)))(weights)
        influence = jax.jit(statistic.influence)(constants, prepared, weights)
        np.testing.assert_allclose(influence, slopes.T, atol=1e-9)


def test_ols_too_wide_for_a_table_of_terms(monkeypatch):
    fused = jb.bootstrap(0, (X, Y), jb.stats.ols, 50, dtype=np.float64)
    monkeypatch.setattr(_regression, "_MAX_TERMS", 0)
    unfused = jb.bootstrap(0, (X, Y), jb.stats.ols, 50, dtype=np.float64)
    np.testing.assert_allclose(unfused.replicates, fused.replicates, 1e-9)


@pytest.mark.slow
def test_singular_and_separated_resamples_are_counted():
    counts = np.asarray(jb.weights.multinomial(0, 40, 2000))
    rare, y = np.arange(40) < 3, np.arange(40) % 2
    data = np.column_stack([np.ones(40), rare]), y
    with pytest.warns(jb.ReliabilityWarning, match="undefined"):
        ols, logistic = (jb.bootstrap(0, data, f, 2000) for f in (jb.stats.ols, jb.stats.logistic))
    np.testing.assert_array_equal(np.isnan(ols.replicates[:, 1]), counts[:, rare].sum(1) == 0)
    separated = (counts[:, 1] == 0) | (counts[:, 0] + counts[:, 2] == 0)
    np.testing.assert_array_equal(np.isnan(logistic.replicates[:, 1]), separated)
    assert np.isnan(jb.stats.logistic(data[0][:, :1] * (2 * y[:, None] - 1), y))


def test_auc_with_one_positive_in_ten():
    with pytest.warns(jb.ReliabilityWarning, match="undefined"):
        result = jb.bootstrap(0, (np.arange(10) == 6, np.arange(10)), jb.stats.auc, 1e5)
    assert result.num_undefined / 1e5 == pytest.approx(0.9**10, abs=Z * 0.48 / np.sqrt(1e5))
    assert np.isfinite(result.interval()).all()
    low, high = result.simultaneous_interval(0.5)
    defined = result.replicates[np.isfinite(result.replicates)]
    assert ((low - 1e-9 <= defined) & (defined <= high + 1e-9)).mean() >= 0.5


@pytest.mark.filterwarnings("ignore:The distribution is degenerate")
def test_auc_of_five_positives_covers():
    """Each column is a data set, whose positives lie one standard deviation above the rest."""
    labels, truth = np.arange(60) < 5, stats.norm.cdf(0.5**0.5)
    scores = np.random.default_rng(0).normal(size=(60, 1000)) + labels[:, None]
    low, high = jb.bayesian_bootstrap(0, (labels, scores), jb.stats.auc, 999).interval()
    assert 0.93 < ((low <= truth) & (truth <= high)).mean() < 0.985


def test_logistic_coefficients_are_differentiable_in_the_data():
    def slope(scale):
        return jb.stats.logistic(jnp.column_stack([X[:, 0], scale * (X[:, 1] - 1000)]), Y > 0)[1]

    value, derivative = jax.jit(jax.value_and_grad(slope))(2.0)
    assert derivative == pytest.approx(-float(value) / 2, rel=1e-3)


@pytest.mark.parametrize(
    ("statistic", "data", "cause"),
    [
        (jb.stats.ols, (X[:, [0, 1, 1]], Y), "Column 2"),
        (jb.stats.ols, (Y, Y), "needs X of shape"),
        (jb.stats.logistic, (X, Y), r"lie in \[0, 1\]"),
        (jb.stats.auc, (Y, Y > 0), "only 0 and 1"),
    ],
)
def test_bad_data(statistic, data, cause):
    with pytest.raises(ValueError, match=cause):
        jb.bootstrap(0, data, statistic)


@pytest.mark.slow
def test_a_wide_regression_in_several_parts_does_not_deadlock():
    script = (
        "import numpy as np, jaxboot as jb\n"
        "table = np.random.default_rng(0).normal(size=(100, 31))\n"
        "data = table[:, 1:], table[:, 0]\n"
        "print(jb.bayesian_bootstrap(0, data, jb.stats.ols, 50_000).num_undefined.sum())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, timeout=240)
    assert int(output) == 0


def with_a_rare_category(rng, size):
    """Its dummy is last. Column 2 has an offset, so that no basis leaves the dummy on its own."""
    dummy = np.arange(50) < size
    return np.column_stack([np.ones(50), rng.normal(size=50), rng.normal(100, 1, 50), dummy])


@pytest.mark.slow
@pytest.mark.parametrize("jit", [False, True])
def test_ols_loses_only_the_coefficient_that_a_resample_cannot_estimate(jit):
    rng = np.random.default_rng(2)
    x, y = with_a_rare_category(rng, 1), rng.normal(size=50)
    counts = np.asarray(jb.weights.multinomial(0, 50, 300))
    expected = np.array([np.linalg.lstsq(x.repeat(n, 0), y.repeat(n))[0] for n in counts])
    expected[counts[:, 0] == 0, 3] = np.nan

    def run(x, y):
        return jb.bootstrap(0, (x, y), jb.stats.ols, 300)

    with nullcontext() if jit else pytest.warns(jb.ReliabilityWarning, match=r"for ols\[3\]\."):
        result = (jax.jit(run) if jit else run)(x, y)
    errors = np.nanstd(expected, 0)
    np.testing.assert_allclose(
        result.replicates / errors, expected / errors, 0, 2e-3 if jit else 1e-7
    )
    assert np.isfinite(result.interval()).all()
    assert np.isfinite(result.interval(method="studentized")).all()


def test_a_missing_reference_category_takes_the_intercept_and_its_dummies():
    group, z = np.minimum(np.arange(40), 1 + np.arange(40) % 2), RNG.normal(size=40)
    x = np.column_stack([np.ones(40), group == 1, group == 2, z])
    fit = jb.stats.ols(x, 2 * z + group, weights=group > 0)
    np.testing.assert_allclose(fit, [np.nan, np.nan, np.nan, 2])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_logistic_loses_only_the_coefficient_of_an_absent_or_separated_category(dtype):
    rng = np.random.default_rng(3)
    x, y = with_a_rare_category(rng, 3), np.arange(50) % 2
    with pytest.warns(jb.ReliabilityWarning, match=r"for logistic\[3\]\."):
        result = jb.bootstrap(0, (x, y), jb.stats.logistic, 60, dtype=dtype)
    for counts, fit in zip(
        np.asarray(jb.weights.multinomial(0, 50, 60)), result.replicates, strict=True
    ):
        rows = np.repeat(np.arange(50), counts)
        both_classes = len(set(y[rows[rows < 3]])) == 2
        rows, columns = (rows, 4) if both_classes else (rows[rows >= 3], 3)
        expected = np.full(4, np.nan)
        expected[:columns] = sm.Logit(y[rows], x[rows, :columns]).fit(disp=0).params
        scale = result.standard_error
        np.testing.assert_allclose(
            fit / scale, expected / scale, 0, 1e-6 if dtype == np.float64 else 3e-3
        )


def test_complete_separation_leaves_no_coefficient():
    x = np.column_stack([np.ones(40), np.linspace(-1, 1, 40)])
    assert np.isnan(jb.stats.logistic(x, x[:, 1] > 0)).all()


@pytest.mark.parametrize("levels", [[0, 0.5, 1], [0.1, 0.35, 0.5, 0.9]])
def test_logistic_takes_shares_as_statsmodels_does(levels):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(200), rng.normal(size=200)])
    y = np.sort(rng.choice(levels, 200))[(x[:, 1] + 2 * rng.normal(size=200)).argsort().argsort()]
    result = jb.bootstrap(0, (x, y), jb.stats.logistic, 3)
    rows = np.vstack([np.ones(200), jb.weights.multinomial(0, 200, 3)])
    expected = [sm.GLM(y, x, sm.families.Binomial(), freq_weights=w).fit().params for w in rows]
    np.testing.assert_allclose([result.estimate, *result.replicates], expected, 1e-6)
    influence = (y - 1 / (1 + np.exp(-x @ expected[0])))[:, None] * x
    influence = influence @ sm.GLM(y, x, sm.families.Binomial()).fit().cov_params()
    skew = (influence**3).sum(0) / (influence**2).sum(0) ** 1.5
    np.testing.assert_allclose(result.acceleration, skew / 6, atol=1e-5)
    with pytest.raises(ValueError, match=r"y must lie in \[0, 1\]"):
        jb.stats.logistic(x, 2 * y)
