"""Feedback as it really arrives: late, from places seldom seen, and in changing periods."""

import datetime

import jax
import numpy as np
import pytest

from jaxboot.bandits import Histogram, Hybrid, Linear, Thompson

RNG = np.random.default_rng(0)
ARMS, CLICKS, ROWS = RNG.integers(3, size=1000), np.arange(1000) < 300, RNG.normal(size=(1000, 2))
POLICIES = {
    Thompson(3): None,
    Histogram(3): None,
    Linear(3, 2): "contexts",
    Hybrid(3, 2): "features",
}


def sums(state):
    return np.concatenate(
        [
            np.asarray(x, float).sum(0).ravel()
            for x in jax.tree.leaves((state._totals, state._shared))
        ]
    )


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: type(policy).__name__)
def test_a_late_click_gives_the_state_of_one_that_came_at_once(policy, wrap):
    def rows(count):
        return {POLICIES[policy]: ROWS[:count].astype(np.float32)} if POLICIES[policy] else {}

    views = policy.update(policy.init(), ARMS, 0, **rows(1000))
    late = wrap(policy.update)(views, ARMS[:300], 1, replaces=0, **rows(300))
    assert late.counts.sum() == 1000
    expected = policy.update(policy.init(), ARMS, CLICKS, **rows(1000))
    np.testing.assert_allclose(sums(late), sums(expected), atol=1e-9)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_place_counts_by_its_chance_of_being_seen(wrap):
    policy, weights, slates = Thompson(3), np.array([1, 0.5, 0.25]), np.tile([0, 1, 2], (4000, 1))
    clicks = np.arange(4000)[:, None] < 4000 * 0.4 * weights
    state = wrap(policy.update)(policy.init(), slates, clicks, position_weights=weights)
    np.testing.assert_array_equal(state.counts, 4000 * weights)
    np.testing.assert_allclose(policy.summary(0, state)["mean"], 0.4, atol=1e-3)
    views = policy.update(policy.init(), slates, 0, position_weights=weights)
    late = policy.update(views, slates, clicks, position_weights=weights, replaces=0)
    np.testing.assert_array_equal(sums(late), sums(state))
    early = policy.update(policy.init(), [0, 1, 2], [0, 0, 1], position_weights=weights)
    assert 0.5 < policy.summary(0, early)["mean"][2] < 0.9


@pytest.mark.parametrize("num_updates", [1, 40])
@pytest.mark.parametrize(
    "days", [(3, 4), ("Mon", "Tue"), (datetime.date(2027, 1, 1), datetime.date(2027, 1, 2))]
)
def test_an_arm_gains_nothing_by_being_shown_on_a_good_day(days, num_updates):
    """The better arm has most of the poor day's views, so in all it has the lower rate."""
    policy = Thompson(["worse", "better"])
    plain = state = policy.init()
    for day, base, views in zip(days, (0.02, 0.06), ([2e4, 18e4], [18e4, 2e4]), strict=True):
        clicks = np.array(views) * base * [1, 1.2] / num_updates
        counts = np.concatenate([clicks, np.array(views) / num_updates - clicks])
        for _ in range(num_updates):
            rows = ["worse", "better"] * 2, [1, 1, 0, 0]
            state = policy.update(state, *rows, frequencies=counts, period=day)
            plain = policy.update(plain, *rows, frequencies=counts)
    assert policy.summary(0, plain)["probability_best"][0] == 1
    np.testing.assert_allclose(policy.summary(0, state)["mean"], [0.02, 0.024], 0.01)


def test_periods_may_come_by_row_or_under_jit_and_are_saved(tmp_path):
    policy, days = Thompson(3), np.arange(1000) // 500
    clicks = RNG.random(1000) < np.array([0.1, 0.3])[days]
    first = policy.update(policy.init(), ARMS[:500], clicks[:500], period=0)
    policy.save(tmp_path / "state", first)
    expected = policy.update(first, ARMS[500:], clicks[500:], period=1)
    traced = jax.jit(policy.update)(
        policy.load(tmp_path / "state"), ARMS[500:], clicks[500:], period=1
    )
    np.testing.assert_allclose(sums(traced), sums(expected), 1e-5)
    np.testing.assert_allclose(
        sums(policy.update(policy.init(), ARMS, clicks, period=days)), sums(expected)
    )
    assert expected.counts.sum() == pytest.approx(
        500 + 500 * clicks[500:].sum() / clicks[:500].sum(), rel=0.05
    )


def test_one_number_serves_all_entries_and_a_frequency_each_place():
    policy = Thompson(3)
    assert policy.update(policy.init(), [0, 1, 1], 1, frequencies=2).counts.tolist() == [2, 4, 0]
    slates = [[0, 1], [0, 2], [1, 2]]
    assert policy.update(policy.init(), slates, 0, frequencies=[1, 10]).counts.tolist() == [
        2,
        11,
        20,
    ]


def test_a_few_rows_of_a_large_catalogue_add_what_all_at_once_would():
    policy, cells = Thompson(5000, num_groups=2), RNG.integers(10_000, size=20_000)
    rewards, state = RNG.random(20_000), policy.init()
    for rows in np.split(np.arange(20_000), 10):
        state = policy.update(state, cells[rows] % 5000, rewards[rows], groups=cells[rows] // 5000)
    whole = policy.update(policy.init(), cells % 5000, rewards, groups=cells // 5000)
    np.testing.assert_allclose(sums(state), sums(whole), 1e-12)


def test_a_short_row_ends_its_own_slate_early():
    page = Thompson(4).choose(0, Thompson(4).init(), candidates=[[0, 1, 3], [2]], slate_size=2)
    assert page.arm[1].tolist() == [2, -1]
    assert page.arm[0].min() >= 0


def test_only_the_latest_retired_arms_are_kept(tmp_path):
    policy = Thompson(list(range(1000)))
    state = policy.init()
    for first in range(1000, 30_000, 1000):
        policy, state = policy.with_arms(state, list(range(first, first + 1000)))
    policy.save(tmp_path / "state", state)
    assert (tmp_path / "state").stat().st_size < 70_000
    policy, state = policy.with_arms(policy.load(tmp_path / "state"), list(range(30_000, 31_000)))
    assert policy.update(state, [29_999, 25_000], 1).num_rejected == 2
    with pytest.raises(ValueError, match="names no arm"):
        policy.update(state, 0, 1)


@pytest.mark.parametrize(
    ("policy", "options", "cause"),
    [
        (Thompson(3), {"frequencies": -1}, "not negative"),
        (Thompson(3), {"frequencies": [1, 2]}, "as many slates as places"),
        (Thompson(3), {"replaces": 0}, "one of these arms has none"),
        (Thompson(3), {"replaces": 2}, "replaces must lie in"),
        (Thompson(3), {"position_weights": [1, 0.5, 0.2]}, "one for each place"),
        (Thompson(3), {"position_weights": [2, 1]}, "position_weights must lie in"),
        (Thompson(3, (1, 5)), {"position_weights": [1, 0.5]}, "must allow that reward"),
        (Thompson(3), {"period": [1, 2, 3]}, "period needs an entry for each"),
        (Thompson(3, (1, 5)), {"period": 1}, "lower bound is 0"),
        (Histogram(3), {"period": 1}, "needs a Thompson policy"),
    ],
)
def test_bad_feedback_is_refused_with_the_cause(policy, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        policy.update(policy.init(), [[0, 1], [1, 2]], 1, **options)
