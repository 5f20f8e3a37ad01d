"""Pooling ties changes the time that a bootstrap takes, and not its law."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import matthews_corrcoef
from support import Z, assert_mean, assert_same_law, assert_standard_error, compilations

import jaxboot as jb
from jaxboot._core.execution.hardware import GPU, formulated_for
from jaxboot._resampling.sample import ties

N = 10_000
RNG = np.random.default_rng(0)
CLICKS = RNG.random(N) < 0.03
REVENUE = CLICKS * RNG.lognormal(3, 1, N)
COUNTS = RNG.poisson(2, N)
BOTH = pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])


def is_pooled(result):
    return "ties pooled" in result.summary().title


def weighted_mean(x, weights):
    return jnp.average(x, weights=weights)


@BOTH
@pytest.mark.parametrize("x", [CLICKS, REVENUE, COUNTS], ids=["clicks", "revenue", "counts"])
def test_three_moments_of_a_million_pooled_means_are_exact(resample, x):
    result = resample(0, x, num_resamples=10**6)
    assert is_pooled(result)
    second, third = (np.mean((x - x.mean()) ** k) for k in (2, 3))
    exact = 0, second / N, third / N**2
    if resample is jb.bayesian_bootstrap:
        exact = 0, second / (N + 1), 2 * third / ((N + 1) * (N + 2))
    assert_mean((result.replicates - x.mean())[:, None] ** [1, 2, 3], exact)


def test_the_default_interval_of_pooled_ties_is_that_of_the_rows():
    pooled, rows = (jb.bootstrap(0, REVENUE, rowwise=flag) for flag in (False, True))
    assert not is_pooled(rows)
    assert pooled.estimate == pytest.approx(rows.estimate, rel=1e-12)
    assert pooled.acceleration == pytest.approx(rows.acceleration, rel=1e-6)
    margin = Z * np.hypot(pooled.interval_error(), rows.interval_error())
    assert (abs(np.subtract(pooled.interval(), rows.interval())) < margin).all()


def test_only_a_long_eager_call_with_enough_ties_is_pooled():
    assert not is_pooled(jb.bootstrap(0, CLICKS[1:], num_resamples=100))
    assert not is_pooled(jb.bootstrap(0, np.arange(N) // 8, num_resamples=100))
    assert is_pooled(jb.bootstrap(0, np.arange(N) // 100, num_resamples=100))
    assert is_pooled(jb.compare(0, CLICKS[:5000], CLICKS[5000:], num_resamples=100))
    with pytest.raises(TypeError, match="rowwise must be True or False"):
        jb.bootstrap(0, CLICKS, rowwise="yes")


@BOTH
def test_rowwise_calls_use_the_rows_of_jb_weights(resample):
    draw = jb.weights.multinomial if resample is jb.bootstrap else jb.weights.dirichlet
    weights = np.asarray(draw(0, N, 50), float)
    result = resample(0, COUNTS, num_resamples=50, rowwise=True)
    np.testing.assert_allclose(result.replicates, weights @ COUNTS / weights.sum(1), rtol=1e-5)


@BOTH
def test_separate_calls_are_independent_and_columns_share_a_resample(resample):
    shuffled = np.random.default_rng(1).permutation(CLICKS)
    a, b = (resample(0, x).replicates for x in (CLICKS, shuffled))
    assert abs(np.corrcoef(a, b)[0, 1]) < Z / 100
    nearly = CLICKS ^ (np.arange(N) < 100)
    both = resample(0, np.column_stack([CLICKS, nearly]))
    assert is_pooled(both)
    assert_standard_error(both.map(lambda m: m[1] - m[0]), np.std(1.0 * nearly - CLICKS) / 100)


@BOTH
def test_more_resamples_extend_the_pooled_ones(resample):
    few, many = (resample(0, REVENUE, num_resamples=n).replicates for n in (300, 5000))
    np.testing.assert_allclose(few, many[:300], rtol=1e-12)


def test_the_type_of_the_values_does_not_change_the_draws():
    expected = jb.bootstrap(0, COUNTS, num_resamples=100).replicates
    for x in COUNTS.astype(np.uint8), COUNTS.astype(np.float32), COUNTS.tolist():
        np.testing.assert_allclose(jb.bootstrap(0, x, num_resamples=100).replicates, expected)
    scaled = jb.bootstrap(0, COUNTS * 0.1 + 1e6, num_resamples=100).replicates
    np.testing.assert_allclose((scaled - 1e6) * 10, expected, rtol=1e-7)


@pytest.mark.parametrize("seed", range(20))
def test_both_ways_to_find_ties_agree_with_numpys_unique(seed):
    rng = np.random.default_rng(seed)
    table = rng.geometric(rng.uniform(0.2, 0.9), (3000, 2)) * rng.choice([1, 0.25, -1e12], 2)
    _, inverse, counts = np.unique(table, axis=0, return_inverse=True, return_counts=True)
    expected = ((counts >= 32) * (counts >= 32).cumsum())[inverse]
    for found in ties._classes_in_turn([table], 3000), ties._classes_by_sorting([table]):
        assert np.array_equal(found[0], expected)
        assert found[1:] == (expected.max(), (expected == 0).sum())


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize(
    "options",
    [
        {"strata": COUNTS > 2},
        {"frequencies": 1 + COUNTS % 3},
        {"sample_weights": COUNTS % 3},
        {"clusters": np.arange(N) // 2},
        {"clusters": np.arange(N) // 2, "strata": np.arange(N) < 4000},
        {"by": COUNTS > 2},
    ],
    ids=lambda options: "+".join(options),
)
def test_each_design_keeps_its_law(resample, options):
    data = COUNTS % 2 * CLICKS, 1 + CLICKS
    pooled = resample(0, data, jb.stats.ratio, **options)
    rows = resample(1, data, jb.stats.ratio, rowwise=True, **options)
    assert is_pooled(pooled)
    np.testing.assert_allclose(pooled.estimate, rows.estimate, rtol=1e-6)
    for a, b in zip(*(r.replicates.reshape(N, -1).T for r in (pooled, rows)), strict=True):
        assert_same_law(a.round(6), b.round(6))
    if resample is jb.bootstrap:
        np.testing.assert_allclose(pooled.acceleration, rows.acceleration, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "statistic"),
    [
        ((CLICKS, COUNTS + CLICKS), jb.stats.auc),
        (COUNTS, jb.stats.trimmed_mean(0.1)),
        ((np.column_stack([np.ones(N), COUNTS]), CLICKS), jb.stats.logistic),
        ((CLICKS,), jb.stats.m_estimator(lambda m, x: (x - m) ** 2, 0.0)),
        (COUNTS, weighted_mean),
        ((CLICKS, COUNTS > 2), matthews_corrcoef),
    ],
    ids=["auc", "trimmed", "logistic", "m_estimator", "function", "host"],
)
def test_any_weighted_statistic_is_pooled(data, statistic):
    count = 300 if statistic is matthews_corrcoef else 2000
    pooled = jb.bootstrap(0, data, statistic, count)
    rows = jb.bootstrap(1, data, statistic, count, rowwise=True)
    assert is_pooled(pooled)
    np.testing.assert_allclose(pooled.estimate, rows.estimate, rtol=1e-6)
    assert_same_law(*(r.replicates.reshape(count, -1)[:, -1].round(6) for r in (pooled, rows)))


BESIDE = np.linspace(0, 1, N)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda x, weights: jnp.mean(weights * x),
        lambda x, weights: jnp.average(x * BESIDE, weights=weights),
        lambda x, weights: jnp.average((x - x.mean()) ** 2, weights=weights),
        lambda x, weights: jnp.average(x[1:] * x[:-1], weights=weights[1:]),
        lambda x, weights: (weights**2 * x).sum() / (weights**2).sum(),
    ],
    ids=["length", "closure", "unweighted", "order", "squares"],
)
def test_a_function_that_needs_its_rows_gets_them(statistic):
    default, rows = (jb.bootstrap(0, COUNTS, statistic, 20, rowwise=x) for x in (False, True))
    assert np.array_equal(default.replicates, rows.replicates)


@pytest.mark.slow
@pytest.mark.parametrize("x", [CLICKS, REVENUE], ids=["as a table", "as rows"])
def test_pooled_arms_have_a_permutation_test_and_a_studentized_interval(x):
    result = jb.compare(0, x[:5000], x[5000:])
    welch = stats.ttest_ind(1.0 * x[5000:], 1.0 * x[:5000], equal_var=False)
    assert result.p_value(method="permutation") == pytest.approx(welch.pvalue, abs=0.07)
    ends = result.interval(method="studentized")
    np.testing.assert_allclose(ends, welch.confidence_interval(), atol=0.2 * result.standard_error)


@pytest.mark.slow
def test_an_accelerator_pools_where_the_data_lies_and_draws_the_same():
    x = np.tile(REVENUE.astype(np.float32), 8)
    expected = jb.bootstrap(0, x, num_resamples=200)
    with formulated_for(GPU):
        found = jb.bootstrap(0, jnp.asarray(x), num_resamples=200)
        assert is_pooled(found)
    np.testing.assert_allclose(found.replicates, expected.replicates, rtol=1e-5)


def test_one_program_serves_any_sizes_of_ties_and_strata():
    rng = np.random.default_rng(0)

    def run(size, num_strata):
        x = (rng.random(size) < 0.05) * rng.lognormal(size=size)
        jb.bootstrap(0, x, num_resamples=600, strata=rng.integers(num_strata, size=size)).interval()

    run(12_000, 2)
    with compilations() as seen:
        run(31_000, 9)
        run(200_000, 40)
    assert not seen


def test_a_pooled_result_passes_through_jit():
    result = jb.bootstrap(0, REVENUE, num_resamples=1000)
    np.testing.assert_allclose(jax.jit(lambda r: r.interval())(result), result.interval(), 1e-4)


def test_a_step_that_no_trial_moves_keeps_its_rows():
    def median(x, weights):
        return 1.0 * ((weights * (x == 0)).sum() < len(x) / 2)

    result = jb.bootstrap(0, np.repeat([0, 1], [5010, 4990]), median, 1000)
    share = stats.binom.cdf(4999, N, 0.501)
    assert_standard_error(result, (share * (1 - share)) ** 0.5 * (1000 / 999) ** 0.5)


def test_whole_numbers_do_not_overflow_under_the_counts_of_a_table():
    def mean(x, weights):
        return (x * weights).sum() / weights.sum()

    cents = np.random.default_rng(0).choice([0, 19_900, 29_900], 200_000)
    pooled = jb.bootstrap(0, jnp.asarray(cents), mean, 100)
    assert is_pooled(pooled)
    table = jb.bootstrap(0, jnp.array([0, 29_900]), mean, 100, frequencies=[10**6, 10**6])
    np.testing.assert_allclose([pooled.estimate, table.estimate], [cents.mean(), 14_950], 1e-6)
