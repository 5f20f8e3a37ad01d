"""``by=`` and ``against``."""

import jax
import matplotlib.pyplot
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from support import Z, assert_same_law, assert_standard_error

import jaxboot as jb

RNG = np.random.default_rng(0)
LABELS = RNG.permutation(np.repeat(["b", "c", "a"], [40, 50, 60]))
X = RNG.exponential(1 + (LABELS == "b"))
COUNTRY = np.tile(["US", "DE"], 75)
DESIGNS = {
    "rows": {},
    "clusters": {"clusters": np.char.add(LABELS, (np.arange(150) % 17).astype(str))},
    "strata": {"strata": COUNTRY},
    "frequencies": {"frequencies": RNG.integers(4, size=150)},
}


def midrange(x, weights):
    return jb.stats.quantile([0.25, 0.75])(x, weights=weights).mean()


@pytest.mark.parametrize(
    ("resample", "statistic", "design"),
    [
        (jb.bootstrap, np.mean, "rows"),
        (jb.bayesian_bootstrap, np.mean, "clusters"),
        pytest.param(jb.bootstrap, np.median, "strata", marks=pytest.mark.slow),
        pytest.param(jb.bootstrap, midrange, "frequencies", marks=pytest.mark.slow),
    ],
)
def test_each_group_has_the_law_of_its_own_call(resample, statistic, design):
    result = resample(0, X, statistic, by=LABELS, **DESIGNS[design])
    assert result.groups == ["a", "b", "c"]
    for i, label in enumerate(result.groups):
        own = label == LABELS
        alone = resample(1, X[own], statistic, **{n: x[own] for n, x in DESIGNS[design].items()})
        assert result.estimate[i] == pytest.approx(alone.estimate)
        assert_same_law(*(np.round(x, 5) for x in (result.replicates[:, i], alone.replicates)))
        ends = np.array(result.interval())[:, i]
        np.testing.assert_allclose(ends, alone.interval(), atol=0.4 * alone.standard_error)


def test_groups_are_independent_even_with_equal_data():
    replicates = jb.bootstrap(0, np.tile(X, 2), by=np.repeat([0, 1], 150)).replicates
    assert abs(np.corrcoef(replicates.T)[0, 1]) < Z / 100


@pytest.mark.parametrize("effect", ["difference", "lift"])
def test_against_is_compare_within_each_segment(effect):
    result = jb.bootstrap(0, X, by=(LABELS, COUNTRY)).against("a", effect)
    assert result.groups == [("b", "DE"), ("b", "US"), ("c", "DE"), ("c", "US")]
    for i, (label, country) in enumerate(result.groups):
        alone = jb.compare(
            1, *(X[(x == LABELS) & (country == COUNTRY)] for x in ("a", label)), effect=effect
        )
        assert result.estimate[i] == pytest.approx(alone.estimate)
        ends = np.array(result.interval())[:, i]
        np.testing.assert_allclose(ends, alone.interval(), atol=0.5 * alone.standard_error)
        assert result.p_value()[i] == pytest.approx(alone.p_value(), abs=0.04)


@pytest.mark.slow
def test_against_has_the_permutation_test_and_the_studentized_interval():
    result = jb.bootstrap(0, X, by=LABELS, strata=COUNTRY).against("a")
    a, c = LABELS == "a", LABELS == "c"
    alone = jb.compare(1, X[a], X[c], strata=(COUNTRY[a], COUNTRY[c]))
    found, expected = (x.p_value(method="permutation") for x in (result, alone))
    assert found[1] == pytest.approx(expected, abs=Z * np.sqrt(2 / 10_000))
    found, expected = (np.array(x.interval(method="studentized")) for x in (result, alone))
    np.testing.assert_allclose(found[:, 1], expected, atol=0.3 * alone.standard_error)


def test_the_band_is_dunnetts():
    x = np.random.default_rng(1).normal(size=(5, 2000))
    result = jb.bootstrap(0, x.ravel(), num_resamples=40_000, by=np.repeat(range(5), 2000)).against(
        0
    )
    expected = stats.dunnett(*x[1:], control=x[0], rng=0).confidence_interval()
    np.testing.assert_allclose(result.simultaneous_interval(), expected, atol=0.003)


def test_labels_reach_the_summary_pandas_and_the_plot():
    matplotlib.use("Agg")
    frame = pd.DataFrame({"variant": pd.Categorical(LABELS), "country": COUNTRY, "x": X, "y": X**2})
    result = jb.bootstrap(0, frame[["x", "y"]], by=frame[["variant", "country"]])
    table, means = (
        result.summary().to_pandas(),
        frame.groupby(["variant", "country"], observed=True).mean(),
    )
    assert table.index.names == ["variant", "country", None]
    np.testing.assert_allclose(table.estimate.unstack(), means)
    assert jb.plot.forest(result.against("a")).get_yticklabels()[1].get_text() == "b, DE: y"
    matplotlib.pyplot.close("all")
    for by in (list(LABELS), pl.Series(COUNTRY)), pl.DataFrame({"v": LABELS, "c": COUNTRY}):
        np.testing.assert_array_equal(
            jb.bootstrap(0, frame[["x", "y"]], by=by).replicates, result.replicates
        )


def test_a_group_too_small_is_flagged_and_spoils_nothing():
    with pytest.warns(jb.ReliabilityWarning, match="cannot be resampled, and are NaN: 'd', 'e'"):
        result = jb.bootstrap(0, [*X, 1, np.nan], by=[*LABELS, "d", "e"], nan_policy="omit")
        effects = result.against("a")
    whole = jb.bootstrap(0, X, by=LABELS)
    for ours, theirs in (result, whole), (effects, whole.against("a")):
        band = np.array(ours.simultaneous_interval())
        np.testing.assert_allclose(band[:, :-2], theirs.simultaneous_interval())
        np.testing.assert_allclose(ours.covariance[:-2, :-2], theirs.covariance)
        assert np.isnan([band[:, -2:], [ours.p_value()[-2:]] * 2]).all()
    assert result.num_omitted == 1


def test_a_segment_with_no_reference_is_flagged():
    own = (LABELS != "a") | (COUNTRY == "US")
    with pytest.warns(jb.ReliabilityWarning, match="have no 'a' to be set against"):
        result = jb.bootstrap(0, X[own], by=(LABELS[own], COUNTRY[own])).against("a")
    np.testing.assert_array_equal(np.isnan(result.interval().low), [True, False] * 2)


@pytest.mark.slow
def test_a_pytree_under_jit_and_vmap():
    def run(x):
        result = jb.bootstrap(
            0,
            x,
            lambda x: {"mean": x.mean(), "ends": jax.numpy.stack([x.mean(), x.var()])},
            by=LABELS,
        )
        return result.against("a"), result.against("a").map(lambda d: 2 * d["mean"]).interval()

    result, ends = run(X)
    assert result.replicates["ends"].shape == (10_000, 2, 2)
    np.testing.assert_array_equal(result.replicates["mean"], result.replicates["ends"][..., 0])
    variances = np.array([X[x == LABELS].var() / (x == LABELS).sum() for x in "abc"])
    assert_standard_error(result.map(lambda d: d["mean"]), np.sqrt(variances[0] + variances[1:]))
    batch = jax.jit(jax.vmap(lambda x: run(x)[1]))(np.stack([X, 2 * X]))
    np.testing.assert_allclose(np.array(batch)[:, 1], 2 * np.array(ends), atol=0.01)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"by": LABELS[1:]}, "by needs an entry for each of the 150 rows"),
        ({"by": (LABELS, [None, *COUNTRY[1:]])}, r"by\[1\] has a missing label"),
        ({"by": "variant"}, r"frame\['variant'\]"),
        ({"by": [1, *LABELS[1:]]}, "cannot be sorted"),
        ({"by": np.arange(150)}, "No group of by= can be resampled"),
        ({"by": LABELS}, "no group 'z'. It has 'a', 'b', 'c'"),
        ({}, "needs a result from by="),
    ],
)
def test_bad_input_is_refused_with_the_cause(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        jb.bootstrap(0, X, **options).against("z")


def test_many_groups_keep_their_order():
    by = np.arange(6000) % 200
    x = by + np.random.default_rng(0).normal(size=6000) * (1 + by % 3)
    result, table = jb.bootstrap(0, x, by=by), x.reshape(30, 200)
    np.testing.assert_allclose(result.estimate, table.mean(0))
    assert_standard_error(result, table.std(0) / 30**0.5)


@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
@pytest.mark.parametrize("effect", ["difference", "lift"])
def test_a_group_that_cannot_be_resampled_borrows_no_interval(effect):
    result = jb.bootstrap(0, [*X, 3], by=[*LABELS, "d"]).against("a", effect)
    table = result.summary().to_pandas()
    assert table.loc["d", "treatment":].isna().all() and table.loc["b"].notna().all()


@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
@pytest.mark.parametrize("price", [80, 8000])
def test_a_group_with_no_revenue_may_have_missed_the_sales_of_its_rival(price):
    revenue = np.append(price * (np.arange(5000) % 50 == 0), np.zeros(20))
    result = jb.bootstrap(0, revenue, by=np.repeat(["large", "small"], [5000, 20]))
    high = result.against("large").interval().high[0] + result.estimate[0]
    assert high == pytest.approx((1 - 0.05 ** (1 / 20)) * price, rel=0.1)
