from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import jaxboot as jb

METRICS = {
    jb.stats.precision: metrics.precision_score,
    jb.stats.recall: metrics.recall_score,
    jb.stats.f1: metrics.f1_score,
    jb.stats.average_precision: metrics.average_precision_score,
}
each = pytest.mark.parametrize("statistic", METRICS, ids=lambda statistic: statistic.name)


def example(statistic, seed, size=50):
    rng = np.random.default_rng(seed)
    labels = rng.random(size) < 0.4
    scores = np.round(labels[:, None] + rng.normal(size=(size, 2)), seed % 2)
    return labels, scores if statistic is jb.stats.average_precision else scores > 0.4


@each
@pytest.mark.parametrize("seed", range(4))
def test_equal_to_scikit_learns_on_weights_and_ties(statistic, seed):
    labels, table = example(statistic, seed)
    rng = np.random.default_rng(seed)
    for weights in None, rng.integers(3, size=50), rng.exponential(size=50):
        expected = [METRICS[statistic](labels, column, sample_weight=weights) for column in table.T]
        np.testing.assert_allclose(statistic(labels, table, weights=weights), expected, 1e-12)


@each
@pytest.mark.slow
def test_replicates_and_influence_are_those_of_scikit_learns_function(statistic):
    labels, table = example(statistic, 1, 200)
    ours, theirs = (
        jb.bootstrap(0, (labels, table[:, 0]), f, 100) for f in (statistic, METRICS[statistic])
    )
    np.testing.assert_allclose(ours.replicates, theirs.replicates, 1e-6)
    assert ours.acceleration == pytest.approx(theirs.acceleration, abs=0.003)


def test_a_perfect_precision_is_no_point():
    with pytest.warns(jb.ReliabilityWarning, match="degenerate"):
        result = jb.bootstrap(0, ([1] * 40 + [0] * 60, [1] * 30 + [0] * 70), jb.stats.precision)
    np.testing.assert_allclose(result.interval(), [0.05 ** (1 / 30), 1], 0.01)


def test_scores_are_no_predictions():
    with pytest.raises(ValueError, match=r"scores > 0\.5"):
        jb.stats.f1([0, 1], [0.2, 0.9])
    assert np.isnan(jax.jit(jb.stats.f1)(np.array([0, 1]), np.array([0.2, 0.9])))


def many_classes(count, size=120):
    """The last class is never predicted, and the one before it is never true."""
    rng = np.random.default_rng(count)
    labels = rng.choice([*range(count - 2), count - 1], size)
    guesses = np.where(
        rng.random((size, 2)) < 0.6, labels[:, None], rng.integers(count, size=(size, 2))
    )
    return labels, guesses.clip(0, count - 2)


@pytest.mark.parametrize("statistic", [*METRICS][:3], ids=lambda statistic: statistic.name)
@pytest.mark.parametrize("average", [None, "macro", "weighted", "micro"])
@pytest.mark.parametrize("classes", [None, ["c3", "c0"]])
def test_many_named_classes_equal_scikit_learns(statistic, average, classes):
    labels, guesses = (np.char.add("c", x.astype(str)) for x in many_classes(5))
    weights = np.random.default_rng(0).exponential(size=120)
    options = {
        "labels": classes,
        "sample_weight": weights,
        "zero_division": 0 if average else np.nan,
    }
    expected = [METRICS[statistic](labels, own, average=average, **options) for own in guesses.T]
    data = pd.Series(labels, dtype="category"), pd.DataFrame(guesses)
    ours = statistic(*data, average=average, classes=classes, weights=weights)
    np.testing.assert_allclose(ours.T, expected, 1e-12)


@pytest.mark.parametrize("count", [5, pytest.param(60, marks=pytest.mark.slow)])
def test_a_macro_average_is_resampled_as_scikit_learns_is_eagerly_or_traced(count):
    labels, guesses = many_classes(count)
    macro = partial(jb.stats.f1, average="macro", classes=count)
    ours = jb.bootstrap(0, (labels, guesses), macro, 50)
    theirs = jb.bootstrap(
        0, (labels, guesses[:, 1]), partial(metrics.f1_score, average="macro"), 50
    )
    np.testing.assert_allclose(ours.replicates[:, 1], theirs.replicates, 1e-6)
    traced = jax.jit(lambda *data: jb.bootstrap(0, data, macro, 50).replicates)
    np.testing.assert_allclose(traced(labels, guesses), ours.replicates, 1e-5)
    assert np.isnan(traced(labels + 1, guesses)).all()
    low, high = ours.interval()
    assert (low < ours.estimate).all() & (ours.estimate < high).all()


def test_classes_and_models_label_the_rows_and_gaps_are_omitted():
    labels = pd.Series(["cat", "dog", None, "dog"] * 20)
    guesses = pd.DataFrame({"old": ["cat", "dog", "cat", "cat", "dog"] * 16, "new": labels.ffill()})
    guesses.loc[:9, "new"] = guesses.old[:10]
    run = partial(jb.bootstrap, 0, (labels, guesses), nan_policy="omit")
    by_class = run(partial(jb.stats.recall, average=None)).summary()
    assert by_class.labels == ["cat: old", "cat: new", "dog: old", "dog: new"]
    macro = run(partial(jb.stats.recall, average="macro"))
    np.testing.assert_allclose(macro.estimate, by_class["estimate"].reshape(2, 2).mean(0))
    assert macro.num_omitted.tolist() == [20, 20]
    assert macro.against("old").summary().labels == ["new - old"]


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (([0, 1, 2], [0, 1, 1]), {}, "average='macro'"),
        (([0, 1, 2], [0.2, 0.5, 0.9]), {"average": "macro"}, "argmax"),
        (([0, 1, 2], ["0", "1", "2"]), {"average": "macro"}, "mix numbers and text"),
        (([0, 1, 2], [0, 1, 1]), {"average": "macro", "classes": 2}, "from 0 to 1"),
        (([0, 1, None], [0, 1, 1]), {"average": "macro"}, "missing"),
        (([0, 1, 2], [0, 1, 1]), {"average": "samples"}, "average must be one of"),
    ],
)
def test_classes_that_cannot_be_scored_are_refused(data, options, cause):
    with pytest.raises(ValueError, match=cause):
        jb.bootstrap(0, data, partial(jb.stats.f1, **options))


@pytest.mark.parametrize("count", [5, pytest.param(60, marks=pytest.mark.slow)])
def test_one_model_s_gaps_cost_no_other_its_rows(count):
    labels, guesses = many_classes(count)
    guesses = np.where(np.arange(120)[:, None] < [80, 120], guesses, np.nan)
    macro = partial(jb.stats.f1, average="macro", classes=count)
    expected = [
        metrics.f1_score(labels[:stop], own[:stop], average="macro")
        for own, stop in zip(guesses.T, (80, 120), strict=True)
    ]
    result = jb.bootstrap(0, (labels, guesses), macro, 50, nan_policy="omit")
    np.testing.assert_allclose(result.estimate, expected)
    assert np.isfinite(result.interval()).all()
    accumulator = jb.Accumulator(macro, 50, nan_policy="omit")
    state = accumulator.update(accumulator.init(0), (labels[:60], guesses[:60]))
    state = accumulator.update(state, (labels[60:], guesses[60:]))
    np.testing.assert_allclose(accumulator.result(state).estimate, expected)
    np.testing.assert_allclose(macro(labels, guesses), [np.nan, expected[1]])


def test_text_with_no_average_is_told_of_it():
    with pytest.raises(TypeError, match="average="):
        jb.bootstrap(0, (["a", "b"], ["a", "a"]), jb.stats.f1)


def test_a_chunk_whose_labels_became_numbers_is_refused():
    accumulator = jb.Accumulator(partial(jb.stats.f1, average="micro", classes=["1", "2", "other"]))
    with pytest.raises(ValueError, match="write numbers in two ways"):
        accumulator.update(accumulator.init(0), ([1, 2], [2, 1]))


def test_models_of_very_many_classes_each_omit_their_own_gaps():
    rng = np.random.default_rng(0)
    labels = rng.integers(60, size=3000)
    models = np.where(rng.random((3000, 2)) < 0.8, labels[:, None], 7.0)
    models[:1000, 0] = np.nan
    macro = partial(jb.stats.f1, average="macro")
    result = jb.bootstrap(0, (labels, models), macro, 2000, nan_policy="omit")
    assert not result._samples[0].statistic._runs_as_sums(*result._samples[0].data)
    for i, first in enumerate([1000, 0]):
        own = labels[first:], models[first:, i]
        assert result.estimate[i] == pytest.approx(metrics.f1_score(*own, average="macro"))
        alone = jb.bootstrap(0, own, macro, 2000)
        np.testing.assert_allclose(
            np.array(result.interval())[:, i], alone.interval(), atol=0.4 * alone.standard_error
        )
