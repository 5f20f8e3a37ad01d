"""nan_policy="omit" with several metrics."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from support import ROOT

import jaxboot as jb

RNG = np.random.default_rng(0)
FULL, OTHER = RNG.lognormal(size=(60, 3)) + np.array([0, 1e7, 0]), RNG.lognormal(size=60)
X = np.where(RNG.random((60, 3)) < [0, 0.5, 0.2], np.nan, FULL)
PRESENT = ~np.isnan(X)
CASES = {
    "mean": (jb.stats.mean, ()),
    "std": (partial(jb.stats.std, ddof=1), ()),
    "quantiles": (jb.stats.quantile([0.3, 0.5]), ()),
    "trimmed mean": (jb.stats.trimmed_mean(0.1), ()),
    "correlation": (jb.stats.correlation, (OTHER,)),
    "ratio": (jb.stats.ratio, (OTHER,)),
    "auc": (jb.stats.auc, (OTHER > 1,)),
}
omit = {"num_resamples": 40, "nan_policy": "omit"}


@pytest.mark.slow
@pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])
@pytest.mark.parametrize("name", CASES)
def test_metrics_share_a_resample_in_which_a_gap_weighs_nothing(resample, name):
    statistic, first = CASES[name]
    result = resample(0, (*first, X), statistic, **omit)
    np.testing.assert_array_equal(result.num_omitted, (~PRESENT).sum(0))
    counts, shares = jb.weights.multinomial(0, 60, 40), jb.weights.dirichlet(0, 60, 40)
    rows = np.asarray(counts if resample is jb.bootstrap else 60 * shares)[:3]
    for column, present in enumerate(PRESENT.T):
        own = *first, FULL[:, column]
        alone = statistic(*(array[present] for array in own))
        np.testing.assert_allclose(result.estimate[..., column], alone, 1e-9)
        expected = [statistic(*own, weights=row * present) for row in rows]
        margin = 1e-4 * result.standard_error[..., column].min()
        np.testing.assert_allclose(result.replicates[:3, ..., column], expected, 0, margin)


@pytest.mark.slow
@pytest.mark.parametrize(
    "design",
    [
        {"sample_weights": np.where(PRESENT[:, 1], 5, 1) * OTHER},
        {"frequencies": np.arange(60) % 4, "strata": np.arange(60) % 2},
        {"clusters": np.arange(60) // 3, "frequencies": np.arange(60) % 4, "sample_weights": OTHER},
    ],
    ids=",".join,
)
def test_each_estimate_equals_its_one_column_run_under_a_design(design):
    statistic = partial(jb.stats.var, ddof=1)
    alone = [jb.bootstrap(0, x, statistic, **omit, **design).estimate for x in X.T]
    np.testing.assert_allclose(
        jb.bootstrap(0, X, statistic, **omit, **design).estimate, alone, 1e-9
    )


@pytest.mark.slow
@pytest.mark.parametrize("statistic", [jb.stats.mean, jb.stats.trimmed_mean(0.1)])
def test_bca_sees_only_each_metrics_own_rows(statistic):
    result = jb.bootstrap(0, X, statistic, **omit)
    alone = [jb.bootstrap(0, x, statistic, **omit).acceleration for x in X.T]
    np.testing.assert_allclose(result.acceleration, alone, 1e-4)
    np.testing.assert_allclose(jax.jit(lambda r: r.acceleration)(result)[::2], alone[::2], 1e-2)
    assert np.isfinite(result.interval(method="studentized")).all()


@pytest.mark.parametrize(
    ("statistic", "rest"), [(jb.stats.ols, (OTHER,)), (lambda x: (x[:, 0] * x[:, 2]).mean(), ())]
)
def test_rows_go_together_where_the_statistic_joins_columns(statistic, rest):
    whole = PRESENT.all(1)
    result = jb.bootstrap(0, (X, *rest), statistic, **omit)
    clean = jb.bootstrap(0, tuple(array[whole] for array in (X, *rest)), statistic, 40)
    np.testing.assert_array_equal(result.replicates, clean.replicates)
    assert result.num_omitted == (~whole).sum()


def test_a_comparison_counts_the_gaps_of_each_metric():
    frame = pd.DataFrame(X, columns=["clicks", "spend", "time"])
    result = jb.compare(0, frame[:30], frame[30:], **omit)
    np.testing.assert_allclose(result.estimate, frame[30:].mean() - frame[:30].mean(), atol=1e-8)
    gaps = frame.isna().sum()
    assert f"omitted: {gaps.spend} for spend, {gaps.time} for time." in str(result.summary())
    with pytest.raises(ValueError, match="column 'spend'"):
        jb.bootstrap(0, frame.assign(spend=np.nan), **omit)


@pytest.mark.parametrize("name", ["std", "correlation"])
def test_a_stream_omits_by_metric_through_any_cut_merge_and_save(name, tmp_path):
    statistic, first = CASES[name]
    x = np.vstack([FULL[:20], np.where([1, 0, 1], FULL[20:45], np.nan), X[45:]])
    accumulator = jb.Accumulator(statistic, **omit)
    shards = []
    for start, stop in (20, 45), (0, 10), (45, 60), (10, 20):
        chunk = tuple(array[start:stop] for array in (*first, x))
        accumulator.save(tmp_path / "state", accumulator.update(accumulator.init(0, start), chunk))
        shards.append(accumulator.load(tmp_path / "state"))
    accumulator.save(tmp_path / "state", accumulator.merge(*shards))
    result = accumulator.result(accumulator.load(tmp_path / "state"))
    expected = jb.bayesian_bootstrap(0, (*first, x), statistic, **omit)
    np.testing.assert_allclose(result.replicates, expected.replicates, atol=1e-5)
    np.testing.assert_array_equal(result.num_omitted, np.isnan(x).sum(0))


def test_a_format_2_file_opens_whole():
    rows = np.column_stack([np.arange(150), np.where(np.arange(150) % 3, np.arange(150), np.nan)])
    accumulator = jb.Accumulator(jb.stats.var, **omit)
    state = accumulator.load(ROOT / "tests" / "fixtures" / "format_2_accumulator.npz")
    result = accumulator.result(accumulator.update(state, rows[100:]))
    expected = jb.bayesian_bootstrap(0, rows, jb.stats.var, **omit)
    np.testing.assert_allclose(result.replicates, expected.replicates, 1e-6)
    np.testing.assert_array_equal(result.num_omitted, [0, 50])


@pytest.mark.slow
@pytest.mark.parametrize("option", ["frequencies", "sample_weights"])
@pytest.mark.parametrize("padding", [np.nan, -np.inf])
def test_padding_may_hold_anything(option, padding):
    is_real = np.arange(60) % 4 > 0

    def replicates(x, is_real):
        return jb.bootstrap(0, x, num_resamples=100, **{option: is_real}).replicates

    padded, expected = (
        np.where(is_real[:, None], FULL[:, ::2], padding),
        replicates(FULL[:, ::2], is_real),
    )
    np.testing.assert_allclose(replicates(padded, is_real), expected, rtol=1e-4)
    traced = jax.jit(replicates)
    np.testing.assert_allclose(traced(padded, is_real), traced(FULL[:, ::2], is_real), rtol=1e-4)
    assert np.isnan(traced(padded, np.roll(is_real, 1))).all()


@pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])
@pytest.mark.parametrize(
    "statistic", [jb.stats.mean, jb.stats.quantile([0.25, 0.5])], ids=["mean", "quantiles"]
)
@pytest.mark.parametrize("num_left", [0, 1])
def test_a_group_that_lacks_one_metric_keeps_the_others(resample, statistic, num_left):
    whole = np.random.default_rng(0).normal(5, size=(90, 2))
    by, table = np.repeat(["x", "y", "z"], 30), whole.copy()
    table[30 + num_left : 60, 1] = np.nan
    with pytest.warns(jb.ReliabilityWarning, match="are NaN: column 1 in 'y'"):
        result = resample(0, table, statistic, 500, dtype=float, by=by, nan_policy="omit")
        effects = result.against("x")
    expected = resample(0, whole, statistic, 500, dtype=float, by=by)
    np.testing.assert_array_equal(result.num_omitted, [0, 30 - num_left])
    for ours, theirs, group in (result, expected, 1), (effects, expected.against("x"), 0):
        found, wanted = (np.array([r.estimate, *r.interval()]) for r in (ours, theirs))
        wanted[:, group, ..., 1] = np.nan
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_the_gaps_of_a_group_that_cannot_be_resampled_are_counted():
    table = np.array([[1, 2], [2, 5], [4, 3], [7, np.nan]])
    with pytest.warns(jb.ReliabilityWarning, match="cannot be resampled"):
        result = jb.bootstrap(0, table, by=[0, 0, 0, 1], nan_policy="omit")
    np.testing.assert_array_equal(result.num_omitted, [0, 1])


def test_a_format_3_file_opens_whole():
    rows = np.column_stack([np.arange(150), np.where(np.arange(150) % 3, np.arange(150), np.nan)])
    accumulator, ids = jb.Accumulator(jb.stats.var, 50, nan_policy="omit"), np.arange(150) // 2
    state = accumulator.load(ROOT / "tests" / "fixtures" / "format_3_accumulator.npz")
    result = accumulator.result(accumulator.update(state, rows[100:], ids=ids[100:]))
    expected = accumulator.result(accumulator.update(accumulator.init(0), rows, ids=ids))
    np.testing.assert_allclose(result.estimate, np.nanvar(rows, 0))
    np.testing.assert_allclose(result.replicates, expected.replicates, 1e-5)
    with pytest.raises(ValueError, match="written as text"):
        accumulator.update(state, rows[:1], ids=["7"])


@pytest.mark.parametrize("by", [None, np.arange(60) % 2])
def test_the_counts_of_omitted_rows_follow_their_columns_through_map(by):
    frame = pd.DataFrame(X, columns=[*"abc"])
    _, of_b, of_c = frame.isna().sum()
    result = jb.bootstrap(0, frame, num_resamples=200, nan_policy="omit", by=by)
    backwards = result.map(lambda means: means[::-1])
    np.testing.assert_array_equal(backwards.num_omitted, [of_c, of_b, 0])
    assert f"omitted: {of_c} for c, {of_b} for b." in str(backwards.summary())
    assert result.map(lambda means: means[0]).num_omitted == 0
    assert result.map(lambda means: means - means[1]).num_omitted == of_b
