import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import assert_law, assert_mean, assert_same_law, assert_standard_error

import jaxboot as jb
from jaxboot._resampling.infer.survey import influence_and_traits

both = pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])
RNG = np.random.default_rng(0)
X, GROUPS, WEIGHTS = RNG.lognormal(size=60), RNG.integers(12, size=60), RNG.random(60)


def weighted_mean(x, weights):
    return jnp.average(x, weights=weights)


@both
def test_strata_leave_only_the_variance_within_them(resample):
    x = X + 1e9 * (GROUPS % 3)
    parts = [x[s == GROUPS % 3] for s in range(3)]
    variance = sum(len(part) * part.var(ddof=1) for part in parts) / 60**2
    assert_standard_error(resample(0, x, num_resamples=1e5, strata=GROUPS % 3), np.sqrt(variance))


@pytest.mark.slow
@both
@pytest.mark.parametrize("frequencies", [None, [1, 1] * 25, [2, 1] * 25, [3, 0, 1, 1, 2] * 10])
def test_the_variance_is_unbiased_in_the_smallest_strata(resample, frequencies):
    x, strata = np.tile([0, 2], 25), np.arange(50) // 2
    strata = np.arange(50) // 5 if frequencies and 0 in frequencies else strata
    rows = pd.Series(x.repeat(frequencies or 1)).groupby(strata.repeat(frequencies or 1))
    expected = np.sqrt((rows.var() * rows.size()).sum()) / rows.size().sum()
    assert frequencies or expected == pytest.approx(0.2)
    result = resample(0, x, num_resamples=1e5, strata=strata, frequencies=frequencies)
    assert_standard_error(result, expected)
    assert_mean(result.replicates, result.estimate)


@both
@pytest.mark.parametrize("traced", [False, True])
def test_two_clusters_a_stratum_give_the_surveys_linearised_variance(resample, traced):
    rng, clusters = np.random.default_rng(1), np.arange(600) % 120
    x, weights = rng.normal(clusters // 2 / 20 + clusters % 2), rng.uniform(1, 1.5, 600)
    scores = weights * (x - np.average(x, weights=weights)) / weights.sum()
    expected = np.linalg.norm(np.diff(np.bincount(clusters, scores).reshape(60, 2)))

    def run(clusters):
        design = {"clusters": clusters, "strata": clusters // 2, "sample_weights": weights}
        return resample(0, x, num_resamples=40_000, **design)

    assert_standard_error((jax.jit(run) if traced else run)(clusters), expected)


def test_a_plain_function_finds_each_stratum_in_its_own_rows():
    replicates = jb.bootstrap(
        0, GROUPS % 3 + X / 100, lambda x: x, 50, strata=GROUPS % 3
    ).replicates
    np.testing.assert_array_equal(np.floor(replicates), np.tile(GROUPS % 3, (50, 1)))


@pytest.mark.parametrize("statistic", [np.mean, weighted_mean, lambda x: x.mean()])
def test_a_cluster_drawn_twice_counts_twice(statistic):
    result = jb.bootstrap(0, [0, 1, 5, 0, 1, 5], statistic, 1e5, clusters=[0, 1, 2, 0, 1, 2])
    assert_standard_error(result, 1.24722)


@pytest.mark.slow
@both
@pytest.mark.parametrize("statistic", [np.mean, weighted_mean])
def test_unequal_clusters_in_strata_with_sample_weights_equal_a_ratio_of_totals(
    resample, statistic
):
    table = pd.DataFrame({"x": X * WEIGHTS, "w": WEIGHTS}).groupby(GROUPS, sort=False).sum()
    expected = resample(0, (table.x, table.w), jb.stats.ratio, 500, strata=table.index % 2)
    design = {"clusters": GROUPS, "strata": GROUPS % 2, "sample_weights": 1e6 * WEIGHTS}
    result = resample(0, X, statistic, 500, **design)
    np.testing.assert_allclose(result.replicates, expected.replicates)
    for method in ["percentile"] if result.bayesian else ["bca", "studentized"]:
        np.testing.assert_allclose(result.interval(method=method), expected.interval(method=method))


@pytest.mark.parametrize(
    "labels",
    [
        [f"user {g}" for g in GROUPS],
        2**32 * GROUPS + 5,
        [2**70 + int(g) for g in GROUPS],
        pd.Categorical(-GROUPS),
    ],
)
def test_labels_of_any_kind_are_as_if_numbered(labels):
    expected = jb.bootstrap(0, X, clusters=GROUPS).replicates
    np.testing.assert_array_equal(jb.bootstrap(0, X, clusters=labels).replicates, expected)


def test_frequencies_of_zeros_and_ones():
    for frequencies in [90, 10], [7 * 10**9, 3 * 10**9]:
        total, share = sum(frequencies), frequencies[1] / sum(frequencies)
        classical = jb.bootstrap(0, [0, 1], num_resamples=1e5, frequencies=frequencies)
        assert_standard_error(classical, np.sqrt(share * (1 - share) / total))
        bayesian = jb.bayesian_bootstrap(0, [0, 1], num_resamples=1e5, frequencies=frequencies)
        assert_law(bayesian.replicates, stats.beta(*frequencies[::-1]))


@pytest.mark.slow
@both
@pytest.mark.parametrize(("size", "statistic"), [(12, np.median), (12, np.var), (1500, np.var)])
def test_a_frequency_table_agrees_with_its_expanded_rows(resample, size, statistic):
    rng = np.random.default_rng(size)
    x, counts, strata = rng.lognormal(size=size), rng.poisson(3, size), np.arange(size) % 2
    counts[3] = 0
    table = resample(0, x, statistic, 10_000, frequencies=counts, strata=strata)
    rows = resample(1, x.repeat(counts), statistic, 10_000, strata=strata.repeat(counts))
    assert table.estimate == pytest.approx(rows.estimate)
    assert_same_law(table.replicates, rows.replicates)
    if not table.bayesian:
        assert table.acceleration == pytest.approx(rows.acceleration, abs=1e-9)


def test_frequencies_within_clusters_are_their_expanded_rows():
    counts = np.where(GROUPS == 3, 0, np.arange(60) % 3 + 1)
    table = jb.bootstrap(0, X, np.median, 300, clusters=GROUPS, frequencies=counts)
    rows = jb.bootstrap(0, X.repeat(counts), np.median, 300, clusters=GROUPS.repeat(counts))
    np.testing.assert_allclose(table.replicates, rows.replicates)


@pytest.mark.slow
def test_traced_frequencies_and_weights():
    @jax.jit
    def run(counts, weights):
        design = {"frequencies": counts, "sample_weights": weights, "strata": GROUPS % 2}
        result = jb.bootstrap(0, X, num_resamples=500, **design)
        return result.replicates, result.interval()

    counts = np.arange(60) % 4
    design = {"frequencies": counts, "sample_weights": WEIGHTS, "strata": GROUPS % 2}
    expected = jb.bootstrap(0, X, num_resamples=500, **design)
    np.testing.assert_allclose(run(counts, WEIGHTS)[1], expected.interval(), 1e-3)
    assert np.isnan(run(counts - 1, WEIGHTS)[0]).all()
    assert np.isnan(run(counts, WEIGHTS - 0.5)[0]).all()


@pytest.mark.parametrize("kind", ["circular", "moving", "stationary"])
def test_blocks_match_their_closed_forms_and_keep_row_order(kind):
    x, blocks, lags = X.cumsum() % 7, jb.weights.Blocks(5, kind), np.arange(1, 60)
    windows = np.lib.stride_tricks.sliding_window_view(np.tile(x, 2), 5).mean(1)
    variance = windows[: 56 if kind == "moving" else 60].var() / 12
    if kind == "stationary":
        covariances = np.array([np.cov(x, np.roll(x, lag), ddof=0)[0, 1] for lag in lags])
        variance = (x.var() + 2 * ((1 - lags / 60) * 0.8**lags * covariances).sum()) / 60
    result = jb.bootstrap(0, x, num_resamples=1e5, blocks=blocks)
    assert_standard_error(result, np.sqrt(variance))
    means = x.reshape(12, 5).mean(1)
    assert result.acceleration == pytest.approx(stats.skew(means) / (6 * np.sqrt(12)))

    rows = jb.bootstrap(0, np.arange(60), lambda x: x, 2000, blocks=blocks).replicates
    follows = np.diff(rows) % 60 == 1
    if kind == "stationary":
        assert_mean(follows.mean(1), 0.8 + 0.2 / 60)
    else:
        assert follows[:, lags % 5 > 0].all()


def test_a_stratum_of_one_row_is_flagged():
    with pytest.warns(jb.ReliabilityWarning, match="add no variance"):
        result = jb.bootstrap(0, X, strata=np.arange(60) == 0)
    assert "add no variance" in repr(result)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"clusters": np.zeros(60)}, "one cluster"),
        ({"clusters": GROUPS, "strata": np.arange(60) % 2}, "nested"),
        ({"clusters": [None, *"a" * 30, *"b" * 29]}, "missing label"),
        ({"strata": GROUPS[1:]}, "each of the 60 rows"),
        ({"frequencies": WEIGHTS}, "whole numbers"),
        ({"frequencies": np.full(60, 2**30), "dtype": np.float32}, "need float64"),
        ({"sample_weights": -WEIGHTS}, "not negative"),
        ({"blocks": 31}, "too long"),
        ({"blocks": 5, "strata": GROUPS}, "cannot be combined"),
        ({"clusters": GROUPS, "statistic": jnp.max}, "unequal clusters"),
        ({"frequencies": GROUPS, "statistic": jnp.max}, "weighted"),
    ],
)
def test_bad_designs_are_refused_with_the_cause(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        jb.bootstrap(0, X, **options)


@pytest.mark.parametrize("bayesian", [False, True])
def test_compare_resamples_the_groups_independently(bayesian):
    control, treatment = np.column_stack([X, -X]), np.column_stack([X, X])[:25] + 1e7
    result = jb.compare(0, control, treatment, bayesian=bayesian, num_resamples=1e5)
    np.testing.assert_allclose(result.estimate, treatment.mean(0) - control.mean(0))
    variance = control.var(0) / (60 + bayesian) + treatment.var(0) / (25 + bayesian)
    assert_standard_error(result, np.sqrt(variance))
    same = jb.compare(0, X, X, bayesian=bayesian, num_resamples=1e5)
    assert_standard_error(same, np.sqrt(2 * X.var() / (60 + bayesian)))


def test_compare_as_a_ratio_with_each_groups_own_design():
    options = {"frequencies": ([80, 20], None), "clusters": (None, np.arange(80) // 2)}
    treatment = np.repeat([0, 1], [50, 30])
    result = jb.compare(0, [0, 1], treatment, bayesian=True, effect="ratio", **options)
    rng = np.random.default_rng(1)
    assert_same_law(result.replicates, rng.beta(15, 25, 100_000) / rng.beta(20, 80, 100_000))


@pytest.mark.slow
@pytest.mark.parametrize("effect", ["difference", "ratio"])
def test_compare_matches_scipy_also_under_jit(effect):
    def interval(a, b):
        return jb.compare(0, a, b, effect=effect, num_resamples=50_000).interval(0.9, "bca")

    def statistic(a, b, axis):
        return (
            b.mean(axis) - a.mean(axis) if effect == "difference" else b.mean(axis) / a.mean(axis)
        )

    a, b = X[:40], 1 + X[40:]
    expected = stats.bootstrap((a, b), statistic, n_resamples=50_000, confidence_level=0.9, rng=0)
    for found in interval(a, b), interval(jnp.asarray(a), jnp.asarray(b)), jax.jit(interval)(a, b):
        np.testing.assert_allclose(
            found, expected.confidence_interval, atol=0.1 * expected.standard_error
        )


def test_compare_refuses_columns_in_another_order():
    table = pd.DataFrame({"a": X, "b": X})
    with pytest.raises(ValueError, match="same columns"):
        jb.compare(0, table, table[["b", "a"]])


def test_compare_flags_clusters_that_are_in_both_groups():
    with pytest.warns(jb.ReliabilityWarning, match="in both groups"):
        jb.compare(0, X, X, clusters=(100 + GROUPS, 100 + GROUPS))


def test_an_interval_from_few_clusters_is_flagged():
    result = jb.bootstrap(0, X, clusters=np.arange(60) % 4)
    with pytest.warns(jb.ReliabilityWarning, match="4 clusters"):
        result.interval(method="percentile")
    assert "4 clusters" in repr(result.summary(method="percentile"))


@pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])
def test_a_survey_total_has_the_linearised_variance(resample):
    rng = np.random.default_rng(0)
    cluster = np.repeat(np.arange(40), rng.integers(2, 20, 40))
    y, weights = rng.gamma(2, size=len(cluster)), rng.uniform(50, 500, len(cluster))
    design = {"strata": cluster // 4, "clusters": cluster, "sample_weights": weights}
    result = resample(0, y, jb.stats.total, **design)
    totals = np.bincount(cluster, weights * y).reshape(10, 4)
    assert result.estimate == pytest.approx(weights @ y)
    assert_standard_error(result, np.sqrt(4 * totals.var(1, ddof=1).sum()))
    halves = resample(0, y, jb.stats.total, 9, by=cluster < 20, sample_weights=weights)
    np.testing.assert_allclose(halves.estimate, [totals[5:].sum(), totals[:5].sum()])


@pytest.mark.parametrize("statistic", [jb.stats.auc, jb.stats.correlation])
def test_rows_with_no_weight_leave_the_influence_of_the_rest_as_it_is(statistic):
    labels, scores = np.arange(100) % 2, np.random.default_rng(0).normal(size=100)
    weights = 1.0 * (np.arange(100) < 12)
    with_zeros = jb.bootstrap(0, (labels, scores), statistic, 200, sample_weights=weights)
    alone = jb.bootstrap(0, (labels[:12], scores[:12]), statistic, 200)
    sizes = [
        influence_and_traits(result._samples, result._layout, np)[0].size
        for result in (with_zeros, alone)
    ]
    # The jackknife's values are centred on their mean, in which the weightless rows have a part.
    np.testing.assert_allclose(*sizes, 1e-3)
