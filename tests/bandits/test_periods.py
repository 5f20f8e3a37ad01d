"""Arms compared within periods, against a Poisson regression and in a world whose rate shifts."""

import datetime
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

from jaxboot.bandits import Histogram, Linear, Thompson
from jaxboot.bandits.policies import periods

# Simpson's paradox: the first arm is a fifth better each day, but was shown most on the poor day.
ARMS, DAYS = np.array([0, 1, 0, 1]), np.array([0, 0, 1, 1])
VIEWS, CLICKS = np.array([90_000, 10_000, 10_000, 90_000]), np.array([2160, 200, 720, 5400])
POLICY = Thompson(2, prior="flat")


def counted(policy, state, arms, days, views, clicks, **options):
    state = policy.update(state, arms, 1, frequencies=clicks, period=days, **options)
    return policy.update(state, arms, 0, frequencies=views - clicks, period=days, **options)


def table(policy, state, **options):
    return policy.summary(0, state, **options).to_pandas()[["mean", "low", "high"]].to_numpy()


def log_ratio_and_error(policy, state):
    mean, low, high = table(policy, state).T
    return np.log(mean[0] / mean[1]), np.hypot(*((high - low) / 3.92 / mean)[:2])


def poisson_fit(arms, days, views, clicks):
    design = np.column_stack([arms == 0, np.eye(days.max() + 1)[days]])
    fit = sm.GLM(clicks, design, sm.families.Poisson(), exposure=views).fit()
    return fit.params[0], fit.bse[0]


STATE = counted(POLICY, POLICY.init(), ARMS, DAYS, VIEWS, CLICKS)


@pytest.mark.filterwarnings("ignore:Perfect separation")  # the clicks fit exactly
def test_the_comparison_and_its_error_are_those_of_a_poisson_regression():
    (ours, error), (expected, theirs) = (
        log_ratio_and_error(POLICY, STATE),
        poisson_fit(ARMS, DAYS, VIEWS, CLICKS),
    )
    assert abs(ours - expected) < 0.1 * theirs
    assert error == pytest.approx(theirs, rel=0.06)
    assert STATE.counts.tolist() == [100_000, 100_000]
    assert POLICY.probabilities(0, STATE)[0] > 0.99
    assert POLICY.snapshot(0, STATE).choose(0).arm == 0


@pytest.mark.parametrize("num_open", [4, 64])
def test_closed_periods_keep_what_they_showed(num_open, monkeypatch):
    monkeypatch.setattr(periods, "_MOST_OPEN", num_open)
    rng, days, arms = np.random.default_rng(1), np.repeat(np.arange(60), 2), np.tile([0, 1], 60)
    shares = np.repeat(np.linspace(0.02, 0.98, 60), 2)
    views = (5000 * np.where(arms == 0, shares, 1 - shares)).astype(int)
    clicks = rng.binomial(views, np.linspace(0.06, 0.01, 60)[days] * np.where(arms == 0, 1.2, 1))
    state = POLICY.init()
    for day in range(60):
        rows = days == day
        state = counted(POLICY, state, arms[rows], day, views[rows], clicks[rows])
    (ours, error), (expected, theirs) = (
        log_ratio_and_error(POLICY, state),
        poisson_fit(arms, days, views, clicks),
    )
    assert abs(ours - expected) < 0.3 * theirs
    assert error == pytest.approx(theirs, rel=0.1)
    if num_open == 4:
        with pytest.raises(ValueError, match="The period 3 is closed"):
            POLICY.update(state, 0, 1, period=3)
        for update in POLICY.update, jax.jit(POLICY.update):
            late = update(state, np.array([0, 1]), 1, period=3, replaces=0)
            assert late.num_rejected == 2
            np.testing.assert_allclose(table(POLICY, late), table(POLICY, state), 1e-5)
        traced, eager = (f(state, 0, 1, period=60) for f in (jax.jit(POLICY.update), POLICY.update))
        np.testing.assert_allclose(table(POLICY, traced), table(POLICY, eager), 1e-5)


@pytest.mark.parametrize("bounds", [(0, np.inf), (0, 30), (-np.inf, np.inf)])
def test_real_rewards_are_compared_as_least_squares_compares_them(bounds):
    arms, days = (np.repeat(x, VIEWS // 100) for x in (ARMS, DAYS))
    rewards = np.random.default_rng(0).normal(10 + 3 * days + 0.3 * (arms == 0))
    policy = Thompson(2, bounds)
    mean, low, high = table(policy, policy.update(policy.init(), arms, rewards, period=days)).T
    fit = sm.OLS(rewards, np.column_stack([arms == 0, days == 0, days == 1]).astype(float)).fit()
    assert abs(mean[0] - mean[1] - fit.params[0]) < 0.5 * fit.bse[0]
    assert np.hypot(*(high - low)) / 3.92 == pytest.approx(fit.bse[0], rel=0.2)


def test_one_period_is_no_different_from_none():
    with_one = counted(POLICY, POLICY.init(), ARMS, "always", VIEWS, CLICKS)
    without = counted(POLICY, POLICY.init(), ARMS, None, VIEWS, CLICKS)
    np.testing.assert_allclose(table(POLICY, with_one), table(POLICY, without), 1e-5)


def test_arms_that_never_met_cannot_be_told_apart():
    state = counted(POLICY, POLICY.init(), ARMS[[0, 3]], [0, 1], VIEWS[[0, 3]], CLICKS[[0, 3]])
    assert 0.3 < POLICY.probabilities(0, state)[0] < 0.7


def test_late_clicks_jit_shards_and_files_all_give_one_state(tmp_path):
    views = POLICY.update(POLICY.init(), ARMS, 0, frequencies=VIEWS, period=DAYS)
    POLICY.save(tmp_path / "views", views)
    late = POLICY.load(tmp_path / "views")
    for rows in slice(2, 4), slice(2):
        arms, clicks = np.append(ARMS[rows], 9), np.append(CLICKS[rows], 1)
        late = jax.jit(POLICY.update)(
            late, arms, 1, frequencies=clicks, replaces=0, period=DAYS[rows][0]
        )
    assert late.num_rejected == 2
    base = POLICY.update(POLICY.init(), ARMS[:2], 1, frequencies=CLICKS[:2], period=0)
    shards = (
        POLICY.update(base, ARMS[2:], 1, frequencies=CLICKS[2:], period=1),
        POLICY.update(base, ARMS, 0, frequencies=VIEWS - CLICKS, period=DAYS),
    )
    saved = POLICY.load(Path(__file__).parents[1] / "fixtures/format_4_periods.npz")
    empty = POLICY.update(STATE, [], [], period=[])
    for state in late, POLICY.merge(*shards, base=base), saved, empty:
        np.testing.assert_allclose(table(POLICY, state), table(POLICY, STATE), 1e-5)
    losses = jax.jit(POLICY.expected_loss)(0, STATE), POLICY.expected_loss(0, STATE)
    np.testing.assert_allclose(*losses, 1e-3, 1e-9)


def test_a_day_is_one_period_however_it_is_held():
    days = np.array(["2026-03-01", "2026-03-02"], "datetime64[D]")[DAYS]
    state = POLICY.update(POLICY.init(), ARMS, 0, frequencies=VIEWS, period=pd.Series(days))
    for row, day in enumerate(
        [datetime.date(2026, 3, 1), pd.Timestamp("2026-03-01"), days[2], days[3].astype("M8[ns]")]
    ):
        state = POLICY.update(state, ARMS[row], 1, frequencies=CLICKS[row], replaces=0, period=day)
    np.testing.assert_allclose(table(POLICY, state), table(POLICY, STATE), 1e-6)


def test_periods_follow_decay_named_arms_and_groups():
    halved = counted(POLICY, POLICY.init(), ARMS, DAYS, VIEWS / 2, CLICKS / 2)
    np.testing.assert_allclose(table(POLICY, POLICY.decay(STATE, 0.5)), table(POLICY, halved), 1e-5)
    assert table(POLICY, POLICY.reset(STATE, 0))[0, 0] == pytest.approx(0.5, abs=0.01)

    policy = Thompson(["a", "b"], prior="flat", num_groups=2)
    names = np.array(["a", "b"])[ARMS]
    state = counted(policy, policy.init(), names, DAYS, VIEWS, CLICKS, groups=1)
    state = counted(policy, state, names, 1 - DAYS, VIEWS, CLICKS[::-1], groups=0)
    policy, state = policy.with_arms(state, ["new", "b", "a"])
    np.testing.assert_allclose(table(policy, state, group=1)[:0:-1], table(POLICY, STATE), 5e-3)


@pytest.mark.parametrize(("policy", "rows"), [(Histogram(2), None), (Linear(2, 1), [[1]])])
def test_other_policies_refuse_a_period_by_name(policy, rows):
    with pytest.raises(TypeError, match=f"{type(policy).__name__} takes no period="):
        policy.update(policy.init(), [0], [1], contexts=rows, period=0)


@pytest.mark.slow
def test_a_rising_base_rate_never_makes_it_sure_of_the_worse_arm():
    policy, rng, chances = Thompson(2), np.random.default_rng(0), []
    for run in range(40):
        state = policy.init()
        for day in range(10):
            arms = np.asarray(policy.choose(10 * run + day, state, 2000).arm)
            clicks = rng.random(2000) < (0.06 if day else 0.02) * np.where(arms == 0, 1.2, 1)
            state = policy.update(state, arms, clicks, period=day)
        chances.append(policy.summary(0, state)["probability_best"][0])
    assert min(chances) > 0.05
    assert np.median(chances) > stats.norm.cdf(1.5)


def test_a_late_click_in_a_period_with_no_views_is_refused():
    policy = Thompson(2)
    state = policy.update(policy.init(), [0, 1], 0, period=np.datetime64("2026-01-01"))
    with pytest.raises(ValueError, match="the period '2026-01-01' has none"):
        policy.update(state, [0], 1, replaces=0, period="2026-01-01")


def test_shards_of_a_base_merge_in_every_period_after_the_ring_is_full(monkeypatch):
    monkeypatch.setattr(periods, "_MOST_OPEN", 4)
    alone = merged = POLICY.init()
    for day in range(12):
        views, clicks = np.array([100 + 50 * day, 900 - 50 * day]), np.array([30, 20 + day])
        shards = [counted(POLICY, merged, ARMS[:2], day, views, clicks)] * 2
        merged = POLICY.merge(*shards, merged, base=merged)  # the third shard is idle
        alone = counted(POLICY, alone, ARMS[:2], day, 2 * views, 2 * clicks)
    np.testing.assert_allclose(table(POLICY, merged), table(POLICY, alone), 1e-5)


def test_the_period_of_an_ignored_row_may_be_anything():
    expected = POLICY.update(STATE, 1, 1, replaces=0, period=0)
    for padding in 99, np.nan:
        options = {"replaces": 0, "where": [True, False], "period": [0, padding]}
        found = POLICY.update(STATE, [1, 0], 1, **options)
        np.testing.assert_array_equal(table(POLICY, found), table(POLICY, expected))


def test_a_growing_catalogue_closes_its_oldest_periods():
    policy = Thompson(["a", "b"], prior="flat")
    state = policy.init()
    for day in range(10):
        state = counted(policy, state, ["a", "b"], day, VIEWS[:2] + 9000 * day, CLICKS[:2])
    larger, grown = policy.with_arms(state, ["a", "b", *map(str, range(40_000))])
    assert grown._periods.parts.nbytes < 5e6
    with pytest.raises(ValueError, match="The period 5 is closed"):
        larger.update(grown, "a", 0, period=5)
    _, back = larger.with_arms(larger.update(grown, "a", 0, period=6), ["a", "b"])
    (ours, _), (expected, error) = (log_ratio_and_error(policy, x) for x in (back, state))
    assert abs(ours - expected) < 0.3 * error
