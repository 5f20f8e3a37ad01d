import jax
import numpy as np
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
