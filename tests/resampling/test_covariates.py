"""Regression adjustment, against least squares and against simulation."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from support import Z, assert_standard_error

import jaxboot as jb

RNG = np.random.default_rng(0)
ARMS = np.arange(600) % 3
X = RNG.normal(size=(600, 2)) * [1, 1e4] + [0, 1e8]
Y = (X - [0, 1e8]) @ [[2, 0], [1e-4, -1e-4]] + RNG.normal(size=(600, 2)) + 10 + 0.3 * ARMS[:, None]
both = pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])


def least_squares(y, x, arms, weights=1.0):
    """The analysis of covariance, whose first coefficients are the arms' adjusted means."""
    weights = weights + np.zeros(len(y))
    centred = x - np.average(x, 0, weights)
    return sm.WLS(y, np.column_stack([pd.get_dummies(arms, dtype=float), centred]), weights).fit(
        cov_type="HC0"
    )


@both
def test_the_effects_and_their_errors_are_those_of_least_squares(resample):
    result = resample(0, Y, by=ARMS, covariates=X)
    fits = [least_squares(y, X, ARMS) for y in Y.T]
    np.testing.assert_allclose(result.estimate.T, [fit.params[:3] for fit in fits], 1e-6)
    tests = [fit.t_test([[-1, 1, 0, 0, 0], [-1, 0, 1, 0, 0]]) for fit in fits]
    gaps = result.against(0)
    assert_standard_error(gaps, np.transpose([test.sd for test in tests]))
    np.testing.assert_allclose(
        np.transpose(gaps.interval()), [t.conf_int() for t in tests], atol=0.02
    )
    assert "adjusted for 2 covariates" in gaps.summary().title
    # An arm's own value is as uncertain as the covariates' mean makes it.
    explained = np.array([np.var(X @ fit.params[3:]) for fit in fits]) / 600
    assert_standard_error(result, np.sqrt(np.transpose([f.bse[:3] ** 2 for f in fits]) + explained))


@pytest.mark.filterwarnings("ignore:The distribution is degenerate")
def test_each_resample_fits_the_slope_again():
    rows, options = np.arange(40), {"num_resamples": 20, "by": ARMS[:40] % 2}
    result = jb.bootstrap(0, Y[:40, 0], covariates=X[:40], **options)
    # The mean of a row's indicator is its weight over the size of its group.
    shares = jb.bootstrap(0, np.eye(40), **options).replicates
    weights = np.einsum("rgi,g->ri", shares, np.bincount(options["by"])).clip(0)
    expected = [least_squares(Y[rows, 0], X[rows], options["by"], w).params[:2] for w in weights]
    np.testing.assert_allclose(result.replicates, expected, 1e-5)


@pytest.mark.parametrize("rho", [0.5, 0.99])
def test_the_variance_falls_by_one_less_rho_squared(rho):
    rng = np.random.default_rng(1)
    x, noise = rng.normal(size=(2, 2, 2000))
    y = rho * x + (1 - rho**2) ** 0.5 * noise
    plain, adjusted = jb.compare(0, *y), jb.compare(0, *y, covariates=tuple(x))
    left = 1 - np.corrcoef(x.ravel(), y.ravel())[0, 1] ** 2
    assert_standard_error(adjusted, (left * y.var(1).sum() / 2000) ** 0.5)
    widths = [np.ptp(result.interval()) for result in (plain, adjusted)]
    assert (widths[1] / widths[0]) ** 2 == pytest.approx(left, rel=0.1)


def test_segments_have_slopes_and_centres_of_their_own():
    segment = np.arange(600) < 250
    y = np.where(segment, Y[:, 0], -Y[:, 0])
    result = jb.bootstrap(0, y, num_resamples=20, by=(ARMS, segment), covariates=X)
    expected = [least_squares(y[own], X[own], ARMS[own]).params[:3] for own in (~segment, segment)]
    np.testing.assert_allclose(result.estimate.reshape(3, 2).T, expected, 1e-5)


def test_unequal_clusters_gain_as_much_as_least_squares_with_clustered_errors():
    rng = np.random.default_rng(2)
    user = np.repeat(np.arange(2000), rng.geometric(1 / 4, 2000))
    before, arm = rng.gamma(4, 3, 2000)[user], user % 2
    y = rng.normal(before)
    design = np.column_stack([np.ones(len(y)), arm, before])
    fit = sm.OLS(y, design).fit(cov_type="cluster", cov_kwds={"groups": user})
    result = jb.bootstrap(0, y, by=arm, clusters=user, covariates=before).against(0)
    pairs = ([x[arm == 0], x[arm == 1]] for x in (y, user, before))
    compared = jb.compare(0, *next(pairs), clusters=next(pairs), covariates=next(pairs))
    for effect in result, compared:
        np.testing.assert_allclose(effect.estimate, fit.params[1], atol=0.1 * fit.bse[1])
        assert_standard_error(effect, fit.bse[1])
    assert result.summary()["n_control"] == 1000


def test_a_ratio_is_adjusted_by_the_delta_method():
    rng = np.random.default_rng(2)
    before, arm = rng.gamma(4, size=2000), np.arange(2000) % 2
    sizes = 1 + rng.poisson(2 + arm * before)
    totals = rng.normal(sizes * before, sizes**0.5)
    means = np.bincount(arm, totals) / np.bincount(arm, sizes)
    linear = means[arm] + (totals - means[arm] * sizes) / (np.bincount(arm, sizes) / 1000)[arm]
    test = least_squares(linear, before, arm).t_test([-1, 1, 0])
    result = jb.bootstrap(0, (totals, sizes), jb.stats.ratio, by=arm, covariates=before).against(0)
    np.testing.assert_allclose(result.estimate, test.effect, 1e-5)
    assert_standard_error(result, test.sd[0])


@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
def test_too_few_units_or_an_impossible_value_are_left_unadjusted():
    run = partial(jb.bootstrap, 0, [1.0, 5, 0, 1], by=list("AABB"))
    np.testing.assert_allclose(
        run(covariates=[1, 2, 4, 4.1]).replicates, run().replicates, atol=1e-9
    )
    x = np.append(np.arange(40.0), [200, 210])
    y = np.append(x[:40] + np.arange(40) % 3, [0, 1])
    result = jb.bootstrap(0, y, by=np.arange(42) >= 40, covariates=x)
    assert result.estimate[1] == pytest.approx(0.5)
    assert result.estimate[0] > y[:40].mean() + 5


def test_untidy_covariates_and_metrics():
    run = partial(jb.bootstrap, 0, num_resamples=50, by=ARMS)
    expected = run(Y, covariates=X)
    useless = pd.DataFrame(X).assign(again=3 * X[:, 0], constant=0.1, arm=0.1 * ARMS)
    np.testing.assert_allclose(run(Y, covariates=useless).replicates, expected.replicates, 1e-5)
    gaps = np.where(np.arange(600)[:, None] % 7, X, np.nan)
    filled = run(Y, covariates=np.where(np.isnan(gaps), np.nanmean(gaps, 0), gaps))
    np.testing.assert_allclose(run(Y, covariates=gaps, nan_policy="omit").estimate, filled.estimate)
    partly = run(Y + np.where(np.isnan(gaps), [0, np.nan], 0), covariates=X, nan_policy="omit")
    np.testing.assert_allclose(partly.estimate[:, 0], expected.estimate[:, 0])
    np.testing.assert_allclose(partly.estimate[:, 1], expected.estimate[:, 1], atol=0.15)
    np.testing.assert_array_equal(partly.num_omitted, [0, 86])
    with pytest.warns(jb.ReliabilityWarning, match="cannot be resampled"):
        lone = run(Y, by=np.append(ARMS[1:], 3), covariates=X)
    np.testing.assert_array_equal(np.isnan(lone.interval().low[:, 0]), [0, 0, 0, 1])


@pytest.mark.slow
@pytest.mark.parametrize("option", ["frequencies", "sample_weights", "strata", "clusters"])
def test_designs_eagerly_and_under_jit(option):
    column = np.arange(600) // 6 if option == "clusters" else 1 + np.arange(600) % 4
    x = X - [0, 1e8]

    def run(y, x):
        result = jb.bootstrap(0, y, num_resamples=500, by=ARMS, covariates=x, **{option: column})
        return result.estimate, result.against(0, "lift").interval()

    eager, traced = run(Y, x), jax.jit(run)(Y, x)
    np.testing.assert_allclose(traced[0], eager[0], 1e-5)
    np.testing.assert_allclose(traced[1], eager[1], atol=1e-3)
    if option != "clusters":
        fit = least_squares(Y[:, 0], x, ARMS, 1 if option == "strata" else column)
        np.testing.assert_allclose(eager[0][:, 0], fit.params[:3], 1e-6)


@pytest.mark.slow
def test_a_large_lift_and_the_arms_keep_their_coverage():
    def covers(key):
        x, noise = jax.random.normal(key, (2, 200))
        arm = jax.numpy.arange(200) % 2 + 0 * x.astype(int)
        y = 2 + 2 * arm + 0.95 * x + 0.3 * noise
        result = jb.bootstrap(key, y, num_resamples=1000, by=arm, num_groups=2, covariates=x)
        parts = result, result.against(0), result.against(0, "lift")
        low, high = map(
            jax.numpy.concatenate, zip(*(part.interval() for part in parts), strict=True)
        )
        return (low < np.array([2, 4, 2, 1])) & (np.array([2, 4, 2, 1]) < high)

    covered = jax.lax.map(covers, jax.random.split(jax.random.key(0), 3000)).mean(0)
    np.testing.assert_allclose(covered, 0.95, atol=Z * (0.95 * 0.05 / 3000) ** 0.5)


def test_what_cannot_be_adjusted_is_refused():
    run, frame = partial(jb.bootstrap, 0, Y, by=ARMS), pd.DataFrame(X, columns=["a", "b"])
    omitting = partial(jb.compare, 0, covariates=(X, X), nan_policy="omit")
    refusals = {
        "needs by=": lambda: jb.bootstrap(0, Y, covariates=X),
        "only one": lambda: run(by=0 * ARMS, covariates=X),
        "not median": lambda: run(np.median, covariates=X),
        "missing values in 200 of 600": lambda: run(covariates=np.where(ARMS, 1, np.nan)),
        "infinite": lambda: run(covariates=np.where(ARMS, 1, np.inf)),
        "each of the 600 rows": lambda: run(covariates=X[1:]),
        "not a name": lambda: run(covariates="before"),
        "must be a pair": lambda: jb.compare(0, Y, Y, covariates=X),
        "differ in shape": lambda: jb.compare(0, Y, Y, covariates=(X, X[:, 0])),
        "covariates": lambda: jb.compare(0, Y, Y, covariates=(frame, frame[["b", "a"]])),
        "more than one stratum": lambda: run(
            covariates=X, clusters=np.arange(600) % 30, strata=X[:, 0] > 0
        ),
        "no studentized": lambda: run(covariates=X).interval(method="studentized"),
        "no permutation": lambda: run(covariates=X).against(0).p_value(method="permutation"),
        "column 0 of treatment": lambda: omitting(Y, Y + np.nan),
        "column 1 of control": lambda: omitting(np.add(Y, [0, np.nan]), Y),
    }
    for cause, attempt in refusals.items():
        with pytest.raises((TypeError, ValueError), match=cause):
            attempt()


@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
@pytest.mark.parametrize("usual", [0, 1])
def test_an_arm_with_no_events_is_no_surer_than_without_covariates(usual):
    rng = np.random.default_rng(3)
    x = rng.exponential(size=2100)
    clicks = usual ^ (rng.random(2000) < 0.02 * x[:2000]), np.full(100, usual)
    plain, adjusted = (
        jb.compare(0, *clicks),
        jb.compare(0, *clicks, covariates=(x[:2000], x[2000:])),
    )
    np.testing.assert_allclose(adjusted.interval(), plain.interval(), atol=0.002)


def test_an_adjusted_rate_of_clusters_stays_a_rate():
    x = np.append(np.linspace(-1, 1, 100), np.linspace(-1, 0, 100))
    y, arms = np.concatenate([x[:100] > 0, [0], np.ones(99)]), np.arange(200) // 100
    result = jb.bootstrap(0, y, by=arms, covariates=x, clusters=np.arange(200))
    assert result.estimate[1] == pytest.approx(0.99)
    assert result.interval().high[1] <= 1


@pytest.mark.parametrize(("clusters", "expected"), [(None, 40), (np.arange(200) // 4, 10)])
def test_the_report_counts_only_the_units_with_an_outcome(clusters, expected):
    x, y, arms = X[:200, 0], Y[:200, 0].copy(), np.arange(200) // 100
    y[:60] = np.nan
    result = jb.bootstrap(0, y, by=arms, covariates=x, clusters=clusters, nan_policy="omit")
    for each in result, result.map(lambda mean: 2 * mean):
        assert each.against(0).summary()["n_control"] == expected
    pair = jb.compare(0, y[:100], y[100:], covariates=(x[:100], x[100:]), nan_policy="omit")
    assert (pair.summary()["n_control"], pair.summary()["n_treatment"]) == (40, 100)


@pytest.mark.parametrize("clusters", [None, np.arange(600) // 9 * 3 + ARMS])
def test_rows_with_no_metric_are_dropped(clusters):
    kept = np.random.default_rng(0).random(600) < np.take([0.9, 0.2, 0.5], ARMS)
    columns = {"by": ARMS, "covariates": X, "clusters": clusters}
    result = jb.bootstrap(0, np.where(kept, Y[:, 0], np.nan), nan_policy="omit", **columns)
    expected = jb.bootstrap(0, Y[kept, 0], **jax.tree.map(lambda column: column[kept], columns))
    np.testing.assert_allclose(result.replicates, expected.replicates, 1e-6)
    assert result.num_omitted == np.sum(~kept)


def test_an_arm_with_one_value_of_a_metric_is_nan_and_cannot_win():
    y = Y.copy()
    y[ARMS == 2, 1] = np.nan
    y[2, 1] = 99
    with pytest.warns(jb.ReliabilityWarning, match="under 2 rows"):
        result = jb.bootstrap(0, y, by=ARMS, covariates=X, nan_policy="omit")
    np.testing.assert_array_equal(np.isnan(result.interval().low), [[0, 0], [0, 0], [0, 1]])
    assert result.best().probability[:2, 1].sum() == pytest.approx(1)


@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
@pytest.mark.parametrize("size", [48, 49])
def test_rounding_is_no_event(size):
    users = np.arange(220).repeat(size)
    arms = users >= 200
    x = np.append(np.linspace(-2, 2, 200), np.linspace(0.2, 0.6, 20))[users]
    passed = arms | (np.random.default_rng(0).random(len(users)) < 0.9 + 0.04 * x)
    result = jb.bootstrap(0, passed, by=arms, clusters=users, covariates=x)
    assert result.estimate[1] == pytest.approx(1)
    assert 0.8 < result.interval().low[1] < 0.9


@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
def test_a_large_constant_arm_is_not_adjusted():
    arms = np.arange(20_000) % 2
    x, noise = np.random.default_rng(0).normal(size=(2, 20_000))
    y = np.where(arms, 0.1, 5 + x + noise)
    result = jb.bootstrap(0, y, num_resamples=100, by=arms, covariates=x - arms / 2)
    assert result.estimate[1] == pytest.approx(0.1)
