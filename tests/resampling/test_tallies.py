"""A stream's default interval, against that of the same rows in memory and against the truth."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy import stats
from support import ROOT, Z

import jaxboot as jb

pytestmark = pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")

ROWS = np.arange(600)
RARE = 1 * (ROWS % 50 == 7)  # twelve positives
RIGHT = 1.0 * (ROWS % 10 < 7)
VIEWS = ROWS % 4


def streamed(data, statistic=jb.stats.mean, update=None, nan_policy="raise", **columns):
    accumulator = jb.Accumulator(statistic, 4000, nan_policy=nan_policy)
    add = accumulator.update if update is None else update(accumulator.update)
    state = accumulator.init(0)
    for half in np.split(np.arange(len(jax.tree.leaves(data)[0])), 2):
        chunk, own = jax.tree.map(lambda x, half=half: x[half], (data, columns))
        state = add(state, chunk, **own)
    return accumulator.result(state)


def assert_alike(result, expected, share=0.05):
    low, high = expected.interval()
    assert np.all(high > low)
    assert np.all(np.abs(np.subtract(result.interval(), (low, high))) <= share * (high - low))


@pytest.mark.parametrize(
    ("statistic", "data"),
    [
        (jb.stats.mean, 1.0 * (ROWS[:12] > 0)),
        (jb.stats.mean, np.column_stack([0 * ROWS, RIGHT, ROWS])),
        (jb.stats.recall, (RARE, RARE)),
        (jb.stats.ratio, (0 * VIEWS, VIEWS)),
        (partial(jb.stats.f1, average=None, classes=2), (RARE, RARE)),
        (partial(jb.stats.f1, average="micro", classes=4), (VIEWS, VIEWS)),
    ],
)
def test_a_proportion_allows_for_an_outcome_that_it_has_not_seen(statistic, data):
    assert_alike(streamed(data, statistic), jb.bayesian_bootstrap(0, data, statistic, 4000))


def test_a_recall_rests_on_its_positives_alone_under_jit_too():
    low, high = streamed((RARE, RARE), jb.stats.recall, jax.jit).interval()
    assert stats.beta.ppf(0.025, 12, 1) < low < stats.beta.ppf(0.025, 12.5, 0.5) + 0.01
    assert high == 1


@pytest.mark.parametrize(
    "contrast",
    [lambda r: r.against(0), lambda r: r.map(lambda m: m[1] - m[0]).map(lambda d: 100 * d)],
)
def test_two_models_that_never_disagree_may_still_differ(contrast):
    data = np.column_stack([RIGHT, RIGHT])
    assert_alike(contrast(streamed(data)), contrast(jb.bayesian_bootstrap(0, data, np.mean, 4000)))


@pytest.mark.parametrize("sign", [1, -1])
def test_an_arm_with_no_sale_borrows_the_size_of_one(sign):
    revenue, arms = sign * (50.0 + ROWS % 3) * RARE * (ROWS < 540), ROWS >= 540
    effect = streamed(revenue, by=arms).against(False)
    assert 0.1 < effect.probability(above=0) < 0.9  # no sale in 60 has a chance of 0.3
    expected = jb.bayesian_bootstrap(0, revenue, num_resamples=4000, by=arms).against(False)
    assert_alike(effect, expected, 0.15)


def test_each_group_and_metric_has_tallies_of_its_own():
    passed = np.where(ROWS % 20, np.nan, ROWS > 0)
    table = np.column_stack([np.where(ROWS < 300, passed, 0.5 + ROWS), ROWS])
    by = np.where(ROWS < 300, "pass rate", "late")  # the second chunk's group sorts first
    low, high = streamed(table, by=by, nan_policy="omit").interval()
    alone = jb.bayesian_bootstrap(0, passed[:300], nan_policy="omit").interval()
    np.testing.assert_allclose([low[1, 0], high[1, 0]], alone, atol=0.02)
    assert high[1, 0] <= 1 < low[0, 0]


def test_the_unseen_unit_of_a_stream_with_ids_is_a_cluster():
    low, _ = streamed(np.ones(600), ids=ROWS // 30).interval()
    assert 0.8 < low < 0.89


@pytest.mark.parametrize("rows_a_user", [(30, 1), (1, 30)])
def test_only_the_clusters_with_a_positive_count_for_a_recall(rows_a_user):
    labels, users = 1 * (ROWS < 90), ROWS // np.where(ROWS < 90, *rows_a_user) + 600 * (ROWS < 90)
    data = labels, labels
    expected = jb.bayesian_bootstrap(0, data, jb.stats.recall, 4000, clusters=users)
    result = streamed(data, jb.stats.recall, ids=users)
    assert_alike(result, expected, 0.15)


def test_ids_of_one_row_each_change_no_interval_of_a_ratio():
    rng = np.random.default_rng(0)
    y = np.column_stack([RARE, 1 + VIEWS, RIGHT])
    x = y[:, :, None] * rng.gamma(9, size=(600, 3, 1)).repeat(2, 2)
    by_id = streamed((x, y), jb.stats.ratio, ids=ROWS).interval()
    by_row = streamed((x, y), jb.stats.ratio).interval()
    np.testing.assert_allclose(by_id.low[:, 0], by_id.low[:, 1], 1e-6)
    np.testing.assert_allclose(by_id.high - by_id.low, by_row.high - by_row.low, 0.15)


def test_a_ratio_keeps_the_floor_that_its_empty_rows_show():
    revenue = np.append(np.zeros(97), [1, 2, 90])
    assert streamed((revenue, 1 * (revenue > 0)), jb.stats.ratio).interval().low == 0


def test_a_statistic_may_mix_its_columns_as_it_finishes():
    class Gap(jb.stats.Moment):
        powers = ((1,),)

        def finish(self, constants, means, total):
            return means[0][1] - means[0][0]

    data = np.column_stack([RIGHT, ROWS / 600])
    assert_alike(streamed(data, Gap()), jb.bayesian_bootstrap(0, data, Gap(), 4000))


@pytest.mark.slow
def test_a_rare_recall_keeps_its_coverage():
    rng, accumulator, runs = np.random.default_rng(0), jb.Accumulator(jb.stats.recall), 600
    covers = []
    for key in range(runs):
        recall = rng.uniform(0.6, 0.98)
        state = accumulator.update(accumulator.init(key), (RARE, RARE * (rng.random(600) < recall)))
        low, high = accumulator.result(state).interval()
        covers.append(low <= recall <= high)
    assert 0.95 - Z * (0.95 * 0.05 / runs) ** 0.5 < np.mean(covers) < 0.995


def test_a_format_5_file_keeps_its_tallies():
    accumulator = jb.Accumulator(jb.stats.recall, 50)
    saved = accumulator.load(ROOT / "tests/fixtures/format_5_accumulator.npz")
    state = accumulator.update(saved, (RARE[300:], RARE[300:]))
    whole = accumulator.update(accumulator.init(0), (RARE, RARE))
    np.testing.assert_allclose(*(accumulator.result(x).interval() for x in (state, whole)), 1e-6)
    assert accumulator.result(state).interval().low < 0.9
