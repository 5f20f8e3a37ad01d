"""The default answers, against the exact ones where a classical method has them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import optimize, stats
from support import Z

import jaxboot as jb
from jaxboot._resampling.infer.distributions import student_tail, t_over_z

RNG = np.random.default_rng(0)
X, Y, GROUPS = RNG.lognormal(size=60), RNG.lognormal(size=60), RNG.integers(12, size=60)
RESAMPLERS = jb.bootstrap, jb.bayesian_bootstrap
NO_CLICKS = {"frequencies": ([9800, 200], [100, 0])}
# Lancaster's two-sided mid-p for that table, which counts the observed one by half.
MID_P = stats.fisher_exact([[200, 9800], [0, 100]], "greater").pvalue
ignoring_doubts = pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")


def test_students_quantiles_and_tails():
    z, df = (
        np.array([[0.01], [1], [1.96], [3.3]]),
        np.array([1, 1.24, 1.26, 2, 2.9, 3, 4.5, 20, 1e9]),
    )
    expected = stats.t.ppf(stats.norm.cdf(z), df)
    for xp in np, jnp:
        np.testing.assert_allclose(z * t_over_z(xp.asarray(z), df), expected, 3e-3)
        np.testing.assert_allclose(
            student_tail(xp.asarray(expected), df) / stats.norm.sf(z), 1, 6e-3
        )
    far = np.geomspace(5, 1e6, 50)[:, None]
    assert (np.diff(student_tail(far, df), axis=0) <= 0).all()


@pytest.mark.parametrize("resample", RESAMPLERS)
@pytest.mark.parametrize("sizes", [(3,), (12,), (6, 6), (12, 30), (4, 40)])
def test_on_symmetric_data_the_interval_is_welchs(sizes, resample):
    samples = [stats.norm.ppf((np.arange(n) + 0.5) / n) * 20 / n + 100 for n in sizes]
    if len(sizes) == 1:
        result, test = resample(0, *samples, num_resamples=1e5), stats.ttest_1samp(*samples, 0)
    else:
        result = jb.compare(0, *samples, bayesian=resample is not jb.bootstrap, num_resamples=1e5)
        test = stats.ttest_ind(*samples[::-1], equal_var=False)
    reaches = np.subtract([result.interval(), test.confidence_interval()], result.estimate)
    np.testing.assert_allclose(*reaches, 0.06)
    assert "95% expanded interval" in repr(result.summary())


# A standard deviation is a mean of squares, which are skewed, and there BCa covers too little.
@pytest.mark.parametrize(
    ("statistic", "most"), [(np.mean, 1.02), (np.median, 1.02), (np.std, 1.07)]
)
def test_easy_data_is_hardly_widened(statistic, most):
    result = jb.bootstrap(0, np.random.default_rng(1).normal(size=(200, 100)), statistic, 2000)
    widths = [np.ptp(result.interval(method=method), axis=0) for method in (None, "bca")]
    assert 1 < widths[0].mean() / widths[1].mean() < most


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
    np.testing.assert_allclose([table.p_value(), rows.p_value()], MID_P, atol=0.03)
    with pytest.warns(jb.ReliabilityWarning, match="treatment shows no variation"):
        assert rows.p_value(method="bca") < 0.001


@ignoring_doubts
def test_no_events_at_all_get_about_the_rule_of_three():
    bound = 1 - 0.05 ** (1 / 100)
    assert jb.bootstrap(0, np.zeros(100)).interval() == pytest.approx((0, bound), rel=0.1)
    assert jb.bayesian_bootstrap(0, [True] * 100).interval() == pytest.approx((1 - bound, 1), 3e-3)
    both = jb.compare(0, [0] * 100, [0] * 100)
    assert both.interval() == pytest.approx((-bound, bound), rel=0.15)
    assert both.p_value() == 1
    low, high = jb.compare(0, [0, 1], [0, 1], effect="lift", **NO_CLICKS).interval()
    assert (low, high + 1) == pytest.approx((-1, bound / 0.02), rel=0.1)


def test_a_constant_arm_is_flagged():
    with pytest.warns(jb.ReliabilityWarning, match="control shows no variation"):
        jb.compare(0, [4, 4, 4], X).interval()
    posterior = jb.compare(0, [0, 1], [0, 1], bayesian=True, **NO_CLICKS)
    with pytest.warns(jb.ReliabilityWarning, match="treatment shows no variation"):
        posterior.probability(above=0, method="percentile")
    assert posterior.probability(above=0) == pytest.approx(MID_P / 2, abs=0.015)
    with pytest.warns(jb.ReliabilityWarning):
        posterior = jb.bayesian_bootstrap(0, np.full(100, 4))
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
    control = np.log(X) - np.log(X).mean() + 1.8 * stats.sem(np.log(X))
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
    assert np.ptp(answer) > 3 * result.standard_error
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
    expected = 2 * MID_P if method == "permutation" else MID_P
    assert np.ravel(result.p_value(method=method))[0] == pytest.approx(expected, rel=0.25)


@ignoring_doubts
def test_one_sample_has_the_safeguard_however_it_is_held():
    expected = jb.bootstrap(0, np.zeros(100)).interval()
    assert jb.bootstrap(0, [0, 1, 2], frequencies=[100, 0, 0]).interval() == expected
    assert jb.bootstrap(0, ([0] * 100, [5] * 100), jb.stats.ratio).interval() == pytest.approx(
        expected, rel=0.02
    )


def test_extreme_levels_and_nulls():
    result = jb.bootstrap(0, X)
    assert result.p_value(np.inf) == result.p_value(-np.inf) < 1e-20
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


CLICKS = np.concatenate([np.arange(400) < clicks for clicks in (3, 12, 4)])
THREE_ARMS = np.arange(1200) // 400
RESULTS = {
    "a mean": lambda resample: resample(0, np.column_stack([X, Y > 3])),
    "quantiles": lambda resample: resample(0, X, jb.stats.quantile([0.3, 0.5])),
    "lifts": lambda resample: resample(0, CLICKS + 1.0, by=THREE_ARMS).against(0, "lift"),
    "a map": lambda resample: resample(0, np.column_stack([X, Y])).map(jnp.cumsum),
}


@pytest.mark.parametrize("resample", RESAMPLERS)
@pytest.mark.parametrize("name", RESULTS)
def test_every_answer_is_a_quantile_or_a_share_of_the_draws(name, resample):
    result = RESULTS[name](resample)
    draws, (low, high) = result.draws, result.interval(0.9)
    assert draws.shape == result.replicates.shape
    assert not draws.flags.writeable
    np.testing.assert_allclose((low, high), np.quantile(draws, [0.05, 0.95], axis=0), 1e-12)
    if resample is jb.bootstrap:
        np.testing.assert_allclose(result.p_value(low, "greater"), 0.05, atol=3e-4)
    else:
        np.testing.assert_array_equal(result.probability(above=low), (draws > low).mean(0))
        np.testing.assert_allclose(result.summary()["mean"], draws.mean(0))
    low, high = result.simultaneous_interval(0.9)
    assert ((low <= draws) & (draws <= high)).all(1).mean() == pytest.approx(0.905, abs=0.01)


def test_a_plot_shows_the_draws_unless_a_textbook_method_is_named():
    result = jb.bootstrap(0, X[:5])
    for method, values in (None, result.draws), ("percentile", result.replicates):
        axes = jb.plot.distribution(result, method=method, axes=Figure().add_subplot())
        edge = axes.patches[0].get_xy()[:, 0].max()
        assert edge == pytest.approx(np.quantile(values, 0.9995), rel=0.02)


def test_columns_share_their_unseen_units_and_groups_do_not():
    x = X[:6]
    copies = jb.bootstrap(0, np.column_stack([x, 3 * x + 1])).draws
    np.testing.assert_allclose(3 * copies[:, 0] + 1, copies[:, 1], atol=1e-4, rtol=1e-4)
    groups = jb.bootstrap(0, np.tile(x, 2), by=np.arange(12) // 6, num_resamples=50_000).draws
    distances = abs(groups - x.mean())
    assert abs(stats.spearmanr(distances).statistic) < Z / np.sqrt(50_000)


def test_a_chance_to_win_allows_for_a_small_sample():
    posterior = jb.compare(0, [4.1, 5.2, 3.8], [5.3, 6.9, 5.5], bayesian=True)
    welch = stats.ttest_ind([4.1, 5.2, 3.8], [5.3, 6.9, 5.5], equal_var=False).pvalue / 2
    assert posterior.probability(above=0) == pytest.approx(1 - welch, abs=0.015)
    assert posterior.probability(above=0, method="percentile") == 1
    rare = jb.compare(0, np.zeros(50), np.arange(5000) < 1, bayesian=True)
    assert 0.1 < rare.probability(above=0) < 0.5


@pytest.mark.parametrize("resample", RESAMPLERS)
def test_groups_that_are_not_compared_never_affect_each_other(resample):
    conversions = np.concatenate([np.arange(5000) < 500, np.arange(5000) < 700])
    by = np.tile(np.repeat(["a", "b"], 5000), 2), np.repeat(["converted", "revenue"], 10_000)
    found = []
    for price in 1, 1e4:
        revenue = price * np.resize(X * (Y > 4), 10_000)
        result = resample(0, np.concatenate([conversions, revenue]), by=by)
        found.append(np.array(result.against("a").interval())[:, 0])
    np.testing.assert_allclose(*found, 1e-6)
    np.testing.assert_allclose(found[0], (0.0273, 0.0527), atol=1e-3)


def test_a_tight_sample_borrows_nothing_from_a_skewed_one():
    rng = np.random.default_rng(4)
    skewed, tight = rng.lognormal(3, 2, 100_000), rng.normal(10, 1, 200)
    low, high = jb.bootstrap(0, skewed, num_resamples=2000).interval()
    effect = jb.compare(0, skewed, tight, num_resamples=2000)
    np.testing.assert_allclose(effect.interval(), (10 - high, 10 - low), 0.03)


@ignoring_doubts
@pytest.mark.parametrize("resample", RESAMPLERS)
def test_the_unseen_unit_is_what_the_design_draws(resample):
    tasks = np.arange(1000) // 50
    lows = [resample(0, np.arange(1000) >= k, clusters=tasks).interval().low for k in (0, 1)]
    assert 0.8 < lows[0] < 0.89 < lows[1] < 0.99
    recall = resample(0, (np.arange(100) < 12, np.arange(100) < 11), jb.stats.recall, 1e5)
    assert 0.58 < recall.interval().low < 0.7
    for positives, least, most in (10, 0.6, 0.85), (3, 0.2, 0.6):
        separated = resample(0, (np.arange(20) >= 20 - positives, np.arange(20)), jb.stats.auc)
        assert least < separated.interval().low < most


@pytest.mark.parametrize("by", [None, np.arange(200) % 2])
@pytest.mark.parametrize("num_events", [2, 198])
def test_two_outcomes_give_one_answer_in_any_units(num_events, by):
    events = np.arange(200) < num_events
    expected = jb.bootstrap(0, events, by=by).interval()
    np.testing.assert_allclose(
        jb.bootstrap(0, 100 * events, by=by).interval(), 100 * np.array(expected), 1e-5
    )
    np.testing.assert_allclose(
        jb.bootstrap(0, -1 * events, by=by).interval(), -np.flip(expected, 0), 1e-5
    )


def test_a_few_disagreements_all_one_way_are_what_mcnemar_says():
    first = np.arange(164) % 2
    for wins in 3, 5, 7:
        second = first | (np.arange(164) < 2 * wins)
        table = jb.bootstrap(0, np.column_stack([first, second]), num_resamples=1e5)
        results = (
            jb.bootstrap(0, second - first, num_resamples=1e5),
            table.map(jnp.diff),
            table.against(0),
        )
        for result in results:
            assert 0.5**wins / 4 < result.p_value() < 2 * 0.5**wins


@pytest.mark.parametrize("resample", RESAMPLERS)
@pytest.mark.parametrize(
    ("level", "size"), [(0.5, 20), (0.99, 71), (0.95, 30), (0.1, 200), (0.5, 4)]
)
def test_a_quantile_follows_the_binomial_law_of_the_order_statistics(level, size, resample):
    draws = resample(0, np.arange(1, size + 1), jb.stats.quantile(level)).draws
    found = (draws[:, None] < np.arange(1, size + 1)).mean(0)
    np.testing.assert_allclose(found, stats.binom(size, level).cdf(np.arange(size)), atol=0.02)
    assert np.isposinf(draws).mean() == pytest.approx(level**size, abs=1e-4)


def test_a_quantile_counts_clusters_and_frequencies_as_the_rows_that_they_stand_for():
    expected = jb.bootstrap(0, X, np.median).interval()
    clustered = jb.bootstrap(0, X.repeat(5), np.median, clusters=np.arange(300) // 5)
    np.testing.assert_allclose(clustered.interval(), expected, 0.03)
    table = jb.bootstrap(0, X, np.median, frequencies=GROUPS).interval()
    np.testing.assert_allclose(table, jb.bootstrap(0, X.repeat(GROUPS), np.median).interval())
    ratings = jb.bootstrap(0, [1, 2, 3, 4], np.median, frequencies=[30, 22, 28, 20])
    assert ratings.interval() == (2, 3)


def test_quantiles_of_columns_keep_their_correlation():
    result = jb.bootstrap(0, np.column_stack([X, X + 0.1 * Y]), np.median)
    found, expected = (stats.spearmanr(x).statistic for x in (result.draws, result.replicates))
    assert found == pytest.approx(expected, abs=0.02)


@ignoring_doubts
def test_infinity_is_an_ordered_value():
    def median_survival(times):
        return jnp.sort(jnp.where(times < 30, times, jnp.inf))[len(times) // 2]

    def ends(times):
        result = jb.bootstrap(0, times, median_survival)
        return result.replicates, result.interval(), result.interval(method="percentile")

    for run in ends, jax.jit(ends):
        replicates, default, percentile = run(np.arange(11.0, 46))
        assert 0.2 < np.isinf(replicates).mean() < 0.45
        assert percentile == (np.sort(replicates)[250], np.inf)
        np.testing.assert_allclose(default, percentile, atol=1.5)


def test_a_band_of_posterior_lifts_holds_the_pointwise_intervals_within_the_range():
    lifts = jb.bayesian_bootstrap(0, CLICKS, by=THREE_ARMS).against(0, "lift")
    (low, high), pointwise = lifts.simultaneous_interval(), lifts.interval()
    assert ((low >= -1) & (low < pointwise.low) & (high >= pointwise.high)).all()


def test_p_values_go_on_beyond_the_draws_as_students_do():
    x = stats.norm.ppf((np.arange(100) + 0.5) / 100)
    result = jb.bootstrap(0, x)
    for errors in 4, 6:
        exact = stats.ttest_1samp(x, errors * stats.sem(x)).pvalue
        assert np.log(result.p_value(errors * stats.sem(x))) == pytest.approx(
            np.log(exact), rel=0.15
        )
    assert result.p_value(36 * stats.sem(x)) < 1e-20
    assert result.p_value(result.interval(1 - 1e-7).high) == pytest.approx(1e-7, rel=0.05)


@pytest.mark.parametrize("bayesian", [False, True])
def test_a_stream_is_calibrated_as_far_as_its_sums_allow(bayesian):
    accumulator = jb.Accumulator(num_resamples=20_000, bayesian=bayesian)

    def streamed(rows, **ids):
        return accumulator.result(accumulator.update(accumulator.init(0), rows, **ids))

    x = stats.norm.ppf((np.arange(12) + 0.5) / 12)
    student = stats.ttest_1samp(x, 0).confidence_interval()
    np.testing.assert_allclose(streamed(x).interval(), student, 0.1)
    np.testing.assert_allclose(
        streamed(x.repeat(9), ids=np.arange(108) // 9).interval(), student, 0.1
    )
    exact = stats.binomtest(3, 400).proportion_ci().high
    assert streamed(CLICKS[:400]).interval().high == pytest.approx(exact, rel=0.1)
    with pytest.warns(jb.ReliabilityWarning, match="degenerate"):
        assert streamed(np.zeros(100)).interval() == pytest.approx((0, 0.03), rel=0.1)


@ignoring_doubts
def test_a_few_resamples_give_no_tiny_p_values_by_chance():
    rows = np.random.default_rng(5).normal(size=(2000, 30))
    result = jb.bootstrap(0, rows.ravel(), by=np.arange(60_000) // 30, num_resamples=10)
    assert (result.p_value() < 0.001).mean() < 0.01


def test_students_quantile_is_traced_in_both_precisions_in_one_process():
    programs = [jax.jit(partial(t_over_z, 2.0)) for _ in range(2)]
    for program, x64 in zip(programs, (True, False), strict=True):
        with jax.enable_x64(x64):
            found = 2 * program(np.array([1.5]))
        np.testing.assert_allclose(found, stats.t.isf(stats.norm.sf(2), 1.5), 2e-3)
