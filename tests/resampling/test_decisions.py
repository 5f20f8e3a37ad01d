"""Which is best, all pairs, ranks and adjusted p-values, for groups and for columns."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import integrate, stats
from statsmodels.stats.multitest import multipletests
from support import Z

import jaxboot as jb

RNG = np.random.default_rng(0)
NAMES = ["control", "B", "C"]
FRAME = pd.DataFrame(RNG.normal([0, 0.1, 0.15], size=(300, 3)), columns=NAMES)
FRAME += RNG.normal(size=(300, 1))
VALUES, ARM = FRAME.to_numpy().T.ravel(), pd.Categorical(np.repeat(NAMES, 300), NAMES, True)
COUNTRY = np.tile(["DE", "US"], 450)
RESAMPLERS = jb.bootstrap, jb.bayesian_bootstrap


@pytest.mark.parametrize("resample", RESAMPLERS)
def test_the_best_group_has_the_chance_and_the_loss_of_normal_theory(resample):
    result = resample(0, VALUES, by=ARM, num_resamples=40_000)
    laws = stats.norm(FRAME.mean().to_numpy(), FRAME.sem().to_numpy())
    grid = np.linspace(-1, 1, 2001)[:, None]
    density = laws.pdf(grid) / laws.cdf(grid) * laws.cdf(grid).prod(1, keepdims=True)
    best = result.best()
    np.testing.assert_allclose(
        best.probability, integrate.simpson(density, grid, axis=0), atol=Z / 400
    )
    highest = integrate.simpson((grid * density).sum(1), grid[:, 0])
    np.testing.assert_allclose(best.expected_loss, highest - FRAME.mean(), atol=0.003)
    worst = resample(0, -VALUES, by=ARM, num_resamples=40_000).best(lower_is_better=True)
    np.testing.assert_allclose(worst.probability, best.probability, atol=1e-3)
    assert best.summary().to_pandas().index.tolist() == NAMES
    assert "expected_loss" in repr(best)


@pytest.mark.parametrize("as_groups", [False, True])
def test_the_better_of_two_is_what_against_says(as_groups):
    few = FRAME.iloc[:4, :2]
    data = (VALUES[298:304], np.repeat(NAMES[:2], [2, 4])) if as_groups else (few, None)
    result = jb.bayesian_bootstrap(0, data[0], by=data[1])
    place = result.groups.index("B") if as_groups else 1
    gain, best = result.against("control"), result.best()
    assert best.probability[place] == pytest.approx(gain.probability(above=0)[0], abs=2e-4)
    assert best.expected_loss[place] == pytest.approx(np.maximum(-gain.draws, 0).mean(), rel=1e-3)


def test_rivals_meet_within_each_segment_and_metric():
    table = np.column_stack(
        [VALUES + 9 * (ARM == "B") * (COUNTRY == "US"), 9.0 * (ARM == "C") - VALUES]
    )
    result = jb.bootstrap(0, table, by=(ARM, COUNTRY), num_resamples=2000)
    chances = result.best().probability.reshape(3, 2, 2)
    np.testing.assert_allclose(chances.sum(0), 1)
    assert chances[1, 1, 0] == chances[2, 0, 1] == chances[2, 1, 1] == 1
    assert chances[:, 0, 0].max() < 0.95
    low, high = (end.reshape(3, 2, 2) for end in result.ranks().interval())
    np.testing.assert_array_equal([low[:, 1, 0], high[:, 1, 0]], [[2, 1, 2], [3, 1, 3]])
    assert result.pairwise().groups[:4] == [
        ("B - control", "DE"),
        ("C - control", "DE"),
        ("C - B", "DE"),
        ("B - control", "US"),
    ]


@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
def test_an_absent_group_does_not_compete_and_copies_share_a_win():
    result = jb.bootstrap(0, [*VALUES, 99], by=[*np.repeat([0, 1, 2], 300), 3])
    whole = jb.bootstrap(0, VALUES, by=ARM)
    np.testing.assert_allclose(result.best().probability, [*whole.best().probability, np.nan])
    np.testing.assert_array_equal(
        result.ranks().interval().high, [*whole.ranks().interval().high, np.nan]
    )
    copies = jb.bootstrap(0, np.column_stack([FRAME.B, FRAME.B, FRAME.B - 1 + FRAME.C / 9]))
    np.testing.assert_array_equal(copies.best().probability, [0.5, 0.5, 0])
    np.testing.assert_array_equal(copies.ranks().estimate, [1, 1, 3])


@pytest.mark.parametrize("effect", ["difference", "ratio", "lift"])
def test_pairs_of_groups_are_the_effects_of_against(effect):
    result = jb.bootstrap(0, VALUES + 5, by=ARM, num_resamples=2000)
    pairs, against = result.pairwise(effect), result.against("control", effect)
    for method in None, "bca":
        found = np.array(pairs.interval(method=method))[:, :2]
        np.testing.assert_allclose(found, against.interval(method=method))
    sign = {"difference": "-", "ratio": "/", "lift": "vs"}[effect]
    assert pairs.groups == [f"B {sign} control", f"C {sign} control", f"C {sign} B"]


def test_columns_are_paired():
    result = jb.bootstrap(0, FRAME, num_resamples=1e5)
    effects, tests = (
        result.against("control"),
        stats.ttest_rel(FRAME[["B", "C"]], FRAME[["control"]]),
    )
    np.testing.assert_allclose(effects.interval(), tests.confidence_interval(), atol=0.005)
    assert effects.summary().labels == ["B - control", "C - control"]
    assert effects.p_value({"C - control": 9, "B - control": 0})[1] < 1e-9
    assert result.pairwise().summary().labels == ["B - control", "C - control", "C - B"]
    axes = jb.plot.forest(result.against(-1), axes=Figure().add_subplot())
    assert axes.get_yticklabels()[0].get_text() == "control - C"


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, "bca", "studentized"])
def test_a_ratio_of_columns_is_the_ratio_statistic(method):
    table = FRAME.to_numpy()[:, :2] + 5
    ours = jb.bootstrap(0, table, num_resamples=2000).against(0, "ratio")
    theirs = jb.bootstrap(0, (table[:, 1], table[:, 0]), jb.stats.ratio, 2000)
    np.testing.assert_allclose(
        np.ravel(ours.interval(method=method)), theirs.interval(method=method), 2e-3
    )
    assert ours.p_value() == ours.p_value(1)


def test_two_models_that_never_disagree_may_still_differ():
    passed = RNG.random(100) < 0.5
    with pytest.warns(jb.ReliabilityWarning, match="degenerate"):
        gain = jb.bootstrap(0, np.column_stack([passed, passed])).against(0)
    np.testing.assert_allclose(np.ravel(gain.interval()), [-0.022, 0.022], rtol=0.2)


@pytest.mark.parametrize(("adjust", "name"), [("holm", "holm"), ("fdr", "fdr_bh")])
@pytest.mark.parametrize("method", [None, "percentile", "permutation"])
def test_adjusted_p_values_are_those_of_statsmodels(method, adjust, name):
    a, b = np.random.default_rng(1).normal(size=(2, 50, 12))
    result = jb.compare(0, a, b + np.linspace(0, 0.8, 12), num_resamples=2000)
    expected = multipletests(result.p_value(method=method), method=name)[1]
    np.testing.assert_allclose(result.p_value(method=method, adjust=adjust), expected)


def test_the_maximum_is_dunnetts_test_and_agrees_with_the_band():
    samples = [
        stats.norm.ppf((np.arange(2000) + 0.5) / 2000) + d for d in (0, 0.03, 0.06, 0.07, 0.08)
    ]
    result = jb.bootstrap(0, np.ravel(samples), by=np.arange(10_000) // 2000, num_resamples=50_000)
    effects = result.against(0)
    for alternative in "two-sided", "greater":
        exact = stats.dunnett(*samples[1:], control=samples[0], alternative=alternative, rng=0)
        np.testing.assert_allclose(
            effects.p_value(0, alternative, adjust="max"), exact.pvalue, 0.12
        )
    table = effects.summary(simultaneous=True)
    np.testing.assert_array_equal(table["low"], effects.simultaneous_interval().low)
    np.testing.assert_allclose(effects.p_value(table["low"], adjust="max"), 0.05, atol=0.002)
    assert "95% simultaneous" in table.title


def test_a_large_effect_survives_a_thousand_metrics():
    table = np.random.default_rng(2).normal(size=(100, 1000))
    table[:, 0] += 3.6
    result = jb.bootstrap(0, table, num_resamples=2000)
    for adjust in "holm", "max", "fdr":
        assert result.p_value(adjust=adjust)[0] < 1e-6


def decisions(result):
    gains = result.pairwise()
    adjusted = [gains.p_value(adjust=adjust) for adjust in ("holm", "max", "fdr")]
    return (
        result.best().probability,
        result.best().expected_loss,
        *result.ranks().interval(),
        *adjusted,
    )


CALLS = {
    "columns": lambda x: jb.bootstrap(0, x.reshape(3, -1).T, num_resamples=2000),
    "groups": lambda x: jb.bootstrap(0, x, by=(ARM, COUNTRY), num_resamples=2000),
    "shared clusters": lambda x: jb.bootstrap(
        0, x, np.mean, 2000, by=ARM, clusters=np.arange(900) % 300
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_decisions_are_the_same_under_jit(name):
    expected = decisions(CALLS[name](VALUES))
    found = jax.jit(lambda x: decisions(CALLS[name](x)))(VALUES)
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=5e-3)


@pytest.mark.slow
def test_a_batch_a_pickle_and_a_stream_give_decisions_too():
    batch = jax.jit(jax.vmap(CALLS["columns"]))(jnp.stack([VALUES, -VALUES]))
    result = CALLS["columns"](VALUES)
    chances = result.best().probability
    np.testing.assert_allclose(batch.best().probability[0], chances, atol=5e-3)
    np.testing.assert_array_equal(batch.ranks().estimate[1], 4 - result.ranks().estimate)
    assert repr(pickle.loads(pickle.dumps(result.ranks()))) == repr(result.ranks())
    stream = jb.Accumulator(num_resamples=2000)
    streamed = stream.result(stream.update(stream.init(0), FRAME))
    np.testing.assert_allclose(streamed.best().probability, chances, atol=Z / 63)


def test_medians_of_paired_groups_are_compared_as_columns_are():
    columns = jb.bootstrap(0, FRAME, np.median).against("control")
    groups = jb.bootstrap(0, VALUES, np.median, by=ARM, clusters=np.arange(900) % 300)
    np.testing.assert_allclose(groups.against("control").interval(), columns.interval(), atol=0.04)


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (lambda: jb.bootstrap(0, VALUES).best(), "several groups, or several columns"),
        (lambda: jb.bootstrap(0, VALUES, by=ARM).pairwise().ranks(), "not yet compared"),
        (lambda: jb.bootstrap(0, FRAME).against("D"), "The columns are 'control', 'B', 'C'"),
        (lambda: jb.bootstrap(0, VALUES.reshape(-1, 3, 3)).pairwise(), "one row of columns"),
        (lambda: jb.bootstrap(0, FRAME).p_value(adjust="bonferroni"), "adjust must be one of"),
        (lambda: jb.bootstrap(0, FRAME).against(0).p_value(method="permutation"), "are paired"),
        (lambda: jb.bootstrap(0, VALUES.reshape(3, -1)).pairwise(), "too large to hold"),
    ],
)
def test_what_has_no_answer_is_refused_with_the_cause(ask, cause):
    with pytest.raises(ValueError, match=cause):
        ask()


def events(count, size):
    return 1.0 * (np.arange(size) < count)


@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
@pytest.mark.parametrize("as_groups", [False, True])
@pytest.mark.parametrize("counts", [(80, 83), (0, 1), (5, 1)])
def test_paired_ratios_keep_their_range_and_agree_with_the_difference(counts, as_groups):
    table = np.column_stack([events(count, 164) for count in counts])
    design = {"by": np.tile([0, 1], 164), "clusters": np.arange(328) // 2} if as_groups else {}
    result = jb.bootstrap(0, table.ravel() if as_groups else table, **design)
    difference, ratio, lift = (
        result.against(0, effect) for effect in ("difference", "ratio", "lift")
    )
    np.testing.assert_allclose(np.array(lift.interval()) + 1, ratio.interval(), atol=1e-9)
    assert 0 <= ratio.interval().low[0] <= 1
    assert difference.p_value() / 1.5 < ratio.p_value() < 2 * difference.p_value()


@pytest.mark.parametrize("ask", [lambda r: r.against(0), lambda r: r.map(jnp.diff)])
def test_a_column_with_gaps_leaves_the_contrast_of_two_others_alone(ask):
    table = FRAME.to_numpy().copy()
    table[3:, 2] = np.nan
    with pytest.warns(jb.ReliabilityWarning, match="undefined"):
        found = np.array(ask(jb.bootstrap(0, table, nan_policy="omit")).interval())[:, :1]
    np.testing.assert_allclose(found, ask(jb.bootstrap(0, table[:, :2])).interval(), atol=0.005)


def test_quantiles_with_no_bound_leave_their_contrast_without_one():
    x = np.exp(VALUES[:71])
    result = jb.bootstrap(0, np.column_stack([x, 2 * x]), jb.stats.quantile(0.99))
    for contrast in result.against(0), result.map(jnp.diff):
        assert np.ravel(contrast.interval()).tolist() == [-np.inf, np.inf]
    first = result.map(lambda both: both @ jnp.array([1.0, 0]))
    np.testing.assert_allclose(first.interval(), np.array(result.interval())[:, 0])
    greatest = jb.bootstrap(0, x, jb.stats.quantile(1))
    assert greatest.interval() == (x.max(), np.inf)
    assert greatest.p_value() < 0.001


@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
@pytest.mark.parametrize("function", [jnp.log, jax.scipy.special.logit, lambda p: 100 * p])
def test_a_rising_function_of_each_group_keeps_the_evidence(function):
    result = jb.bootstrap(0, np.append(events(1, 50), events(9, 50)), by=np.arange(100) // 50)
    expected = result.against(0).p_value()
    assert expected / 2 < result.map(function).against(0).p_value() < 2.5 * expected


@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
def test_copies_of_an_outcome_are_alike_by_every_route():
    copies = jb.bootstrap(0, np.tile(events(20, 50)[:, None], 4))
    np.testing.assert_allclose(copies.best().probability, 0.25)
    mapped = copies.map(lambda m: m[1:] - m[0]).interval()
    np.testing.assert_allclose(mapped, copies.against(0).interval())
