"""A function of a result, against the bootstrap of the composed statistic."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special
from support import compilations

import jaxboot as jb

X = np.random.default_rng(0).lognormal(size=(60, 2))


def gap(means):
    return means[1] - 2 * means[0]


@pytest.mark.parametrize(
    "method", ["expanded", "bca", pytest.param("studentized", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("function", [gap, jb.on_host(gap)], ids=["traced", "host"])
def test_a_linear_function_of_means_is_a_mean(method, function):
    mapped, direct = jb.bootstrap(0, X).map(function), jb.bootstrap(0, X @ [-2, 1])
    np.testing.assert_allclose(mapped.replicates, direct.replicates, atol=1e-5)
    assert mapped.acceleration == pytest.approx(direct.acceleration)
    if method == "studentized" and function is not gap:
        with pytest.raises(ValueError, match="on the host has no studentized"):
            mapped.interval(method=method)
    else:
        np.testing.assert_allclose(
            mapped.interval(method=method), direct.interval(method=method), 1e-4
        )


def test_bca_commutes_with_a_monotone_function_and_maps_compose():
    result = jb.bootstrap(0, X[:, 0])
    expected = result.interval(method="bca")
    np.testing.assert_allclose(result.map(np.log).interval(method="bca"), np.log(expected), 1e-4)
    np.testing.assert_allclose(
        result.map(jnp.log).map(lambda x: -x).acceleration, -result.acceleration
    )


def test_the_default_interval_keeps_to_the_functions_range():
    result = jb.bootstrap(0, [-3.0, 0.5, 1.0, 4.0])
    assert result.map(special.expit).interval(0.99) >= (0, 0)
    assert result.map(special.expit).interval(0.99).high <= 1


@pytest.mark.slow
def test_a_function_of_a_comparison():
    a, b = X[:25], X[25:]
    mapped, direct = jb.compare(0, a, b).map(gap), jb.compare(0, a @ [-2, 1], b @ [-2, 1])
    assert mapped.acceleration == pytest.approx(direct.acceleration)
    for method in "expanded", "studentized":
        ends = (result.interval(method=method) for result in (mapped, direct))
        np.testing.assert_allclose(*ends, atol=0.1 * direct.standard_error)
    with pytest.raises(ValueError, match="and no map"):
        mapped.p_value(method="permutation")


def test_each_group_is_mapped_apart_and_then_compared():
    by = np.arange(60) % 3
    mapped, direct = jb.bootstrap(0, X, by=by).map(gap), jb.bootstrap(0, X @ [-2, 1], by=by)
    np.testing.assert_allclose(
        mapped.against(0).interval(), direct.against(0).interval(), atol=0.01
    )


def test_a_posterior_and_a_stream():
    posterior = jb.bayesian_bootstrap(0, X)
    share = (gap(posterior.replicates.T) > -1).mean()
    named = posterior.map(lambda m: {"gap": gap(m)})
    assert named.probability(above=-1, method="percentile")["gap"] == pytest.approx(share)
    stream = jb.Accumulator(num_resamples=10_000)
    streamed = stream.result(stream.update(stream.init(0), X)).map(gap)
    mapped = posterior.map(gap)
    np.testing.assert_allclose(streamed.replicates, mapped.replicates, atol=1e-4)
    np.testing.assert_allclose(
        streamed.interval(), mapped.interval(), atol=0.3 * mapped.standard_error
    )


@pytest.mark.slow
def test_under_jit_and_on_a_batch():
    expected = jb.bootstrap(0, X).map(gap).interval()
    np.testing.assert_allclose(
        jax.jit(lambda x: jb.bootstrap(0, x).map(gap).interval())(X), expected, 1e-3
    )
    batch = jax.vmap(lambda x: jb.bootstrap(0, x))(np.stack([X, 2 * X]))
    np.testing.assert_allclose(batch.map(gap).interval(), np.outer(expected, [1, 2]), 1e-3)


CLICKS = np.concatenate([np.arange(200) < 3, np.arange(200) < 9, np.zeros(200)])


@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
@pytest.mark.parametrize("effect", ["lift", "difference"])
def test_a_change_of_unit_keeps_the_safeguards(effect):
    effects = jb.bootstrap(0, CLICKS[:400], by=np.repeat(["a", "b"], 200)).against("a", effect)
    low, high = effects.interval()
    negated = effects.map(lambda value: -100 * value)
    np.testing.assert_allclose(negated.interval(), (-100 * high, -100 * low), rtol=0.01)
    np.testing.assert_allclose(negated.p_value(), effects.p_value(), rtol=0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
def test_the_odds_of_no_clicks_reach_those_of_the_rule_of_three():
    def odds(clicks):
        return jb.bootstrap(0, clicks).map(lambda p: p / (1 - p)).interval().high

    rate = 3 / 200
    for run in odds, jax.jit(odds):
        assert run(CLICKS[400:]) == pytest.approx(rate / (1 - rate), rel=0.08)


def test_a_maximum_of_two_is_not_taken_for_a_function_of_one():
    table = np.random.default_rng(0).normal(size=(100, 2))
    table += [0, 0.01] - table.mean(0)
    composed = jb.bootstrap(0, table, lambda x, weights: (weights @ x).max() / weights.sum())
    mapped = jb.bootstrap(0, table).map(jnp.max)
    np.testing.assert_allclose(mapped.interval(), composed.interval(), atol=0.01)


@pytest.mark.parametrize("function", [jnp.log, np.log], ids=["traced", "host"])
def test_an_entry_that_rests_on_one_takes_the_function_of_its_draws(function):
    result = jb.bootstrap(0, X + 1, num_resamples=500)
    np.testing.assert_allclose(result.map(function).draws, np.log(result.draws))
    # A draw outside the function's domain is not dropped, which would raise the low end.
    few = jb.bootstrap(0, [0.1, 0.2, 3.0], num_resamples=500)
    assert (few.draws < 0).mean() > 0.025
    assert few.map(function).interval().low <= few.map(function).replicates.min()


FRAME = pd.DataFrame(np.random.default_rng(1).normal([1, 2, 3], size=(50, 3)), columns=list("abc"))


@pytest.mark.parametrize("wrap", [lambda f: f, jb.on_host], ids=["traced", "host"])
@pytest.mark.parametrize(
    ("function", "labels"),
    [
        (
            lambda m: m[np.array([0, 0, 1])] - m[np.array([1, 2, 2])],
            [f"f(mean)[{i}]" for i in range(3)],
        ),
        (lambda m: 100 * m[::-1], ["c", "b", "a"]),
        (lambda m: m.cumsum(), ["a", "f(mean)[1]", "f(mean)[2]"]),
        (lambda m: (-m).clip(0), ["a", "b", "c"]),
        (lambda m: m[1], ["b"]),
    ],
)
def test_a_name_is_kept_only_by_an_entry_that_rests_on_that_column_alone(function, labels, wrap):
    assert jb.bootstrap(0, FRAME, num_resamples=200).map(wrap(function)).summary().labels == labels


@pytest.mark.slow
@pytest.mark.parametrize("function", [lambda v: 100 * v, jnp.diff], ids=["one each", "two each"])
def test_many_columns_take_memory_in_proportion_and_compile_once(function):
    table = np.random.default_rng(2).normal(size=(20, 10_000))
    result = jb.bootstrap(0, table, num_resamples=100)
    ends = result.map(function).interval(method="bca")
    np.testing.assert_allclose(
        np.array(ends)[:, :5],
        np.array(
            jb.bootstrap(0, table[:, :6], num_resamples=100).map(function).interval(method="bca")
        )[:, :5],
        atol=1e-3,
    )
    tracemalloc.start()
    with compilations() as compiled:
        result.map(function).interval()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not compiled
    assert peak < 8 * 10_000**2 / 4  # a quarter of the Jacobian


def test_an_expected_loss_raises_no_warning_and_stands_in_the_table():
    for gain in 0.3, 5:
        effect = jb.compare(0, X[:, 0], X[:, 1] + gain, bayesian=True)
        table = effect.map(lambda d: jnp.maximum(-d, 0)).summary()
        assert not table.notes
        assert table["mean"][0] == pytest.approx(np.maximum(-effect.draws, 0).mean())


@pytest.mark.slow
def test_a_mapped_comparison_of_aucs_does_not_depend_on_which_arm_is_first():
    rng = np.random.default_rng(0)
    arms = []
    for size, num_positive in (40, 4), (400, 200):
        labels = np.arange(size) < num_positive
        arms.append((labels, 0.5 * labels[:, None] + rng.normal(size=(size, 2))))
    widths = [
        np.ptp(
            jb.compare(0, *pair, jb.stats.auc, True, num_resamples=50_000).map(np.diff).interval()
        )
        for pair in (arms, arms[::-1])
    ]
    assert widths[0] == pytest.approx(widths[1], rel=0.04)
