from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import optimize, stats

import jaxboot as jb
from jaxboot._resampling.infer.distributions import student_tail, t_over_z

RNG = np.random.default_rng(0)
X, Y, GROUPS = RNG.lognormal(size=60), RNG.lognormal(size=60), RNG.integers(12, size=60)
NO_CLICKS = {"frequencies": ([9800, 200], [100, 0])}
ignoring_doubts = pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")


def test_students_quantiles():
    z, freedom = np.array([[0.01], [1], [1.96], [3.3]]), np.array([1, 3, 4.5, 20, 1e9])
    expected = stats.t.ppf(stats.norm.cdf(z), freedom)
    np.testing.assert_allclose(z * t_over_z(z, freedom), expected, 2e-3)
    tails = student_tail(expected[:, 1:], freedom[1:])
    np.testing.assert_allclose(tails / stats.norm.sf(z), 1, 6e-3)


@pytest.mark.parametrize("sizes", [(12,), (12, 30)])
def test_on_light_tails_bca_is_stretched_as_welchs_interval_stretches_the_normal(sizes):
    samples = [np.linspace(0.5, n, n) for n in sizes]
    resample = jb.compare if len(sizes) == 2 else jb.bootstrap
    result = resample(0, *samples, num_resamples=1e5)
    test = (
        stats.ttest_ind(*samples, equal_var=False) if sizes[1:] else stats.ttest_1samp(*samples, 0)
    )
    plug_in = np.sqrt(sum(x.var() / len(x) for x in samples))
    stretch = np.ptp(test.confidence_interval()) / (2 * stats.norm.ppf(0.975) * plug_in)
    reaches = [np.subtract(result.interval(method=m), result.estimate) for m in (None, "bca")]
    np.testing.assert_allclose(reaches[0], stretch * reaches[1], 1e-3)
    assert "95% expanded interval" in repr(result.summary())


@pytest.mark.parametrize("statistic", [np.mean, np.median, np.std])
def test_easy_data_is_hardly_widened(statistic):
    result = jb.bootstrap(0, np.random.default_rng(1).normal(size=(200, 100)), statistic, 2000)
    widths = [np.ptp(result.interval(method=method), axis=0) for method in (None, "bca")]
    assert 1 < widths[0].mean() / widths[1].mean() < 1.03


CALLS = {
    "a mean": lambda x, y: jb.bootstrap(0, x),
    "five rows": lambda x, y: jb.bootstrap(0, x[:5] - 1),
    "clusters in strata": lambda x, y: jb.bootstrap(0, x, clusters=GROUPS, strata=GROUPS % 3),
    "a difference": lambda x, y: jb.compare(0, x * (y > 2), y[:15] * (x[:15] > 3)),
    "a ratio": lambda x, y: jb.compare(0, x, y, effect="ratio"),
    "a lift": lambda x, y: jb.compare(0, -x, y - 3, effect="lift"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_the_p_value_agrees_with_the_interval_also_under_jit(name):
    def answers(x, y):
        result = CALLS[name](x, y)
        (low, high), (least, _) = result.interval(0.9), result.interval(0.99, None, "greater")
        tests = (low, "two-sided"), (high, "two-sided"), (high, "less"), (least, "greater")
        return (low, high), [result.p_value(*test) for test in tests]

    ends, p_values = answers(X, Y)
    np.testing.assert_allclose(p_values, [0.1, 0.1, 0.05, 0.01], 0.01)
    if name in ("clusters in strata", "a lift"):
        traced_ends, traced_p_values = jax.jit(answers)(X, Y)
        np.testing.assert_allclose(traced_ends, ends, 1e-3)
        np.testing.assert_allclose(traced_p_values, p_values, 0.01)


@pytest.mark.slow
def test_many_metrics_and_a_batch_get_the_p_values_of_their_own_runs():
    table = np.random.default_rng(2).normal(0.3, 1, size=(30, 70))
    alone = [jb.bootstrap(0, column, num_resamples=999).p_value() for column in table.T[:3]]
    np.testing.assert_allclose(jb.bootstrap(0, table, num_resamples=999).p_value()[:3], alone, 0.01)
    batch = jax.vmap(lambda x: jb.bootstrap(0, x, num_resamples=999))(table.T[:3])
    np.testing.assert_allclose(batch.p_value(), alone, 0.01)


def test_traced_clusters_count_as_many_as_they_are():
    def interval(clusters):
        return jb.bootstrap(0, X, clusters=clusters, num_resamples=20_000).interval()

    np.testing.assert_allclose(jax.jit(interval)(GROUPS % 6), interval(GROUPS % 6), 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("effect", ["difference", "ratio"])
def test_the_ends_have_derivatives(effect):
    def ends(scale):
        return jnp.stack(jb.compare(0, X, scale * Y, effect=effect, num_resamples=500).interval())

    value, slope = jax.jit(lambda scale: (ends(scale), jax.jacrev(ends)(scale)))(1.0)
    assert np.isfinite(slope).all()
    if effect == "ratio":
        np.testing.assert_allclose(slope, value, 1e-3)


@pytest.mark.parametrize("price", [1, 19.99, -5])
def test_an_arm_with_no_events_is_no_evidence(price):
    table = jb.compare(0, [0, price], [0, price], **NO_CLICKS)
    rows = jb.compare(0, price * (np.arange(10_000) < 200), np.zeros(100))
    exact = 2 * stats.fisher_exact([[200, 9800], [0, 100]], "greater").pvalue
    np.testing.assert_allclose([table.p_value(), rows.p_value()], exact, 0.1)
    with pytest.warns(jb.ReliabilityWarning, match="treatment shows no variation"):
        assert rows.p_value(method="bca") < 0.001


@ignoring_doubts
def test_no_events_at_all_get_about_the_exact_binomial_bound():
    bound = stats.binomtest(0, 100).proportion_ci().high
    assert jb.bootstrap(0, np.zeros(100)).interval() == pytest.approx((0, bound), rel=0.02)
    assert jb.bootstrap(0, [True] * 100).interval() == pytest.approx((1 - bound, 1), rel=1e-3)
    assert jb.compare(0, [0] * 100, [0] * 100).interval() == pytest.approx(
        (-bound, bound), rel=0.02
    )
    low, high = jb.compare(0, [0, 1], [0, 1], effect="lift", **NO_CLICKS).interval()
    assert (low, high) == pytest.approx((-1, bound / 0.02 - 1), rel=0.1)


def test_a_constant_arm_is_flagged():
    with pytest.warns(jb.ReliabilityWarning, match="control shows no variation"):
        jb.compare(0, [4, 4, 4], X).interval()
    posterior = jb.compare(0, [0, 1], [0, 1], bayesian=True, **NO_CLICKS)
    with pytest.warns(jb.ReliabilityWarning, match="treatment shows no variation"):
        posterior.probability(above=0)
    with pytest.warns(jb.ReliabilityWarning):
        posterior = jb.bayesian_bootstrap(0, np.zeros(100))
    with pytest.warns(jb.ReliabilityWarning, match="degenerate"):
        posterior.probability(above=0.01)


@ignoring_doubts
@pytest.mark.parametrize(
    ("data", "statistic", "limits"),
    [
        ([0] * 4 + [1], np.mean, (0, 1)),
        ([0, 0, 0, 1, 90], np.mean, (0, np.inf)),
        ([1, 2, 3, 90], np.std, (0, np.inf)),
        (([1, 2, 3, 4], [1, 3, 2, 5]), jb.stats.correlation, (-1, 1)),
        (([0, 0, 1, 1, 1], [1, 3, 2, 4, 5]), jb.stats.auc, (0, 1)),
        (([0, 0, 1, 9], [5, 6, 7, 9]), jb.stats.ratio, (0, np.inf)),
    ],
)
def test_ends_stay_in_the_statistics_range(data, statistic, limits):
    result = jb.bootstrap(0, data, statistic)
    for low, high in result.interval(0.999), result.simultaneous_interval(0.999):
        assert low == limits[0] < high <= limits[1]
    assert result.interval(alternative="greater").high == limits[1]
    assert result.p_value(limits[0] - 0.01) < 0.001


def test_a_users_statistic_may_declare_a_range():
    class Share(jb.stats.Statistic):
        def evaluate(self, constants, prepared, weights):
            return jnp.average(prepared[0] > 2, weights=weights)

        def range_of(self, x):
            return 0, 1

    assert jb.bootstrap(0, [1, 1, 2, 3], Share()).interval(0.99) == (0, 1)


def test_each_metric_with_gaps_keeps_its_own_range():
    table = np.column_stack([np.where(X > 1, np.nan, Y > 5), -X])
    low, _ = jb.bootstrap(0, table, nan_policy="omit").interval(0.999)
    assert low[0] == 0 > low[1]


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_a_ratio_is_fiellers(signs):
    noise = stats.norm.ppf(np.linspace(0.01, 0.99, 400))
    control, treatment = signs[0] * (noise + 0.25), signs[1] * (noise + 1)

    def excess(ratio):
        return stats.ttest_ind(treatment, ratio * control, equal_var=False).pvalue - 0.05

    result = jb.compare(0, control, treatment, effect="ratio", num_resamples=1e5)
    roots = [optimize.brentq(excess, result.estimate, result.estimate * k) for k in (0.1, 10)]
    np.testing.assert_allclose(result.interval(), sorted(roots), 0.01)
    lift = jb.compare(0, control, treatment, effect="lift", num_resamples=1e5)
    expected = sorted(signs[0] * (np.array(roots) - 1))
    np.testing.assert_allclose(lift.interval(), expected, 0.015)


@ignoring_doubts
def test_a_denominator_that_may_be_zero_gives_an_unbounded_interval():
    control = X - X.mean() + 1.9 * stats.sem(X)
    unbounded = -np.inf, np.inf
    assert jb.compare(0, control, Y + 5, effect="ratio").interval() == unbounded
    assert jb.bootstrap(0, (Y, control), jb.stats.ratio).interval() == unbounded
    assert (
        jax.jit(lambda y: jb.bootstrap(0, (Y, y), jb.stats.ratio).interval())(control) == unbounded
    )
    assert np.isfinite(jb.bootstrap(0, (Y, control + 1), jb.stats.ratio).interval()).all()
    # A lift has the sign of the difference, and a rate cannot be negative, so one end is finite.
    lift = jb.compare(0, control, Y + 5, effect="lift")
    rates = jb.compare(0, [0, 1], [0, 1], effect="ratio", frequencies=([997, 3], [900, 100]))
    for result in lift, rates:
        assert 2 < result.interval().low < result.interval().high == np.inf
        assert result.p_value() < 0.001


@pytest.mark.parametrize("bayesian", [False, True])
def test_a_rise_is_a_positive_lift(bayesian):
    noise = np.linspace(-1, 1, 50)
    result = jb.compare(0, noise - 10, noise - 8, bayesian=bayesian, effect="lift")
    assert result.estimate == pytest.approx(0.2)
    assert 0.17 < result.interval().low < 0.2 < result.interval().high < 0.23
    assert "|control|" in repr(result)


def entropy(x, weights):
    shares = jnp.zeros(100).at[x].add(weights) / weights.sum()
    return -jax.scipy.special.xlogy(shares, shares).sum()


def num_distinct(x):
    return jnp.zeros(100).at[x].set(1).sum()


@pytest.mark.parametrize("statistic", [entropy, num_distinct, jnp.max])
def test_what_the_bootstrap_cannot_serve_is_flagged_and_wide(statistic):
    x = np.random.default_rng(3).random(150)
    result = jb.bootstrap(0, x if statistic is jnp.max else (100 * x).astype(int), statistic, 2000)
    for ask in result.p_value, partial(result.interval, method="percentile"), result.interval:
        with pytest.warns(jb.ReliabilityWarning, match="edge of its own replicates"):
            answer = ask()
    assert answer.high - result.estimate > 2 * result.standard_error
    assert np.ptp(answer) > 4 * result.standard_error
    assert "unreliable" in repr(result.summary())


def test_a_band_is_each_entrys_interval_at_sidaks_level_when_the_units_are_few():
    result = jb.bootstrap(0, RNG.normal(size=(60, 8)), clusters=GROUPS % 5)
    np.testing.assert_allclose(result.simultaneous_interval(), result.interval(0.95 ** (1 / 8)))
    with pytest.warns(jb.ReliabilityWarning, match="5 clusters"):
        result.simultaneous_interval(method="normal")


@pytest.mark.slow
@ignoring_doubts
@pytest.mark.parametrize("method", ["expanded", "permutation"])
@pytest.mark.parametrize("way", ["gaps", "sample weights", "no views", "a value never seen"])
def test_rows_that_weigh_nothing_are_no_observations(way, method):
    a, b, seen = 1.0 * (np.arange(5000) < 100), np.zeros(5000), np.arange(5000) < 100
    tables = (
        np.column_stack([a, np.resize(X, 5000)]),
        np.column_stack([np.where(seen, 0, np.nan), np.resize(Y, 5000)]),
    )
    groups, options = {
        "gaps": (tables, {"nan_policy": "omit"}),
        "sample weights": ((a, b), {"sample_weights": (None, seen)}),
        "no views": (((a, b + 1), (b, seen), jb.stats.ratio), {}),
        "a value never seen": (([0, 1, 7],) * 2, {"frequencies": ([4900, 100, 0], [100, 0, 0])}),
    }[way]
    result = jb.compare(0, *groups, num_resamples=2000, **options)
    assert np.ravel(result.p_value(method=method))[0] == pytest.approx(0.27, abs=0.06)


@ignoring_doubts
def test_one_sample_has_the_safeguard_however_it_is_held():
    expected = jb.bootstrap(0, np.zeros(100)).interval()
    assert jb.bootstrap(0, [0, 1, 2], frequencies=[100, 0, 0]).interval() == expected
    assert jb.bootstrap(0, ([0] * 20, [5] * 20), jb.stats.ratio).interval() == expected


def test_extreme_levels_and_nulls():
    result = jb.bootstrap(0, X)
    assert result.p_value(np.inf) == result.p_value(-np.inf) == pytest.approx(2 / 10_001, 0.01)
    assert result.p_value(np.inf, method="percentile") == 2 / 10_001
    assert not np.isnan(jax.jit(lambda x: jb.bootstrap(0, x).interval(1 - 1e-9))(X[:3])).any()


@ignoring_doubts
@pytest.mark.parametrize("plot", [jb.plot.forest, jb.plot.distribution])
def test_an_unbounded_end_is_drawn_as_an_arrow(plot):
    result = jb.compare(0, [0] * 30, [0, 1] * 15, effect="lift")
    axes = plot(result, axes=Figure().add_subplot())
    line, arrow = axes.lines[-2:]
    assert list(line.get_xdata()) == [result.interval().low, axes.get_xlim()[1]]
    assert arrow.get_marker() == ">"
