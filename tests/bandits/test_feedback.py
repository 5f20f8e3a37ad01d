"""Feedback as it really arrives: late, and from places seldom seen."""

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


@pytest.mark.slow
def test_the_best_item_reaches_the_top_though_lower_places_are_seldom_seen():
    rates, seen = np.array([0.1, 0.1, 0.1, 0.1, 0.15]), np.array([1, 0.5, 0.25])
    policy, rng = Thompson(5), np.random.default_rng(1)

    def share_of_the_top(**weights):
        state = policy.init()
        for key in rng.integers(2**31, size=60):
            slates = np.asarray(policy.choose(key, state, 200, slate_size=3).arm)
            clicks = rng.random(slates.shape) < rates[slates] * seen
            state = policy.update(state, slates, clicks, **weights)
        return np.mean(slates[:, 0] == 4)

    assert min(share_of_the_top(position_weights=seen) for _ in range(12)) > 0.9
    assert min(share_of_the_top() for _ in range(12)) < 0.5


def test_a_refund_leaves_no_trace():
    policy = Thompson(2, (0, np.inf))
    views = policy.update(policy.init(), [0, 1, 1], [0, 0, 20], frequencies=[1000, 940, 60])
    for price in 19.99, 0.07, 512.3, 1e4 / 3:
        sold = policy.update(views, 0, price, replaces=0)
        refunded = policy.update(sold, 0, 0, replaces=price)
        means = [policy.summary(0, state)["mean"] for state in (refunded, views)]
        np.testing.assert_allclose(*means, 1e-3)


def test_a_positive_lower_bound_is_replaced_after_a_decay_under_jit_too():
    policy = Thompson(2, (1.1, 5))
    state = policy.decay(policy.update(policy.init(), [0, 0], 1.1), 0.9)
    late = ARMS[:1] * 0, np.array([4.0])
    traced = jax.jit(policy.update)(state, *late, replaces=np.array([1.1]))
    assert traced.num_rejected == 0
    np.testing.assert_allclose(sums(traced), sums(policy.update(state, *late, replaces=1.1)), 1e-6)


def test_a_reward_of_unknown_weight_is_not_replaced():
    policy = Thompson(2, (0, np.inf))
    state = policy.decay(policy.update(policy.init(), [0, 0, 1], [500, 0, 20]), 0.9)
    with pytest.raises(ValueError, match="After a decay or a reset"):
        policy.update(state, 0, 0, replaces=500)
    traced = jax.jit(policy.update)(
        state, ARMS[:2] * 0, np.array([0, 7]), replaces=np.array([500, 0])
    )
    assert traced.num_rejected == 1
    np.testing.assert_allclose(sums(traced), sums(policy.update(state, 0, 7, replaces=0)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_late_click_of_an_arm_that_was_reset_is_left_out(wrap):
    policy = Thompson(2)
    state = policy.reset(policy.update(policy.init(), [0, 1, 1, 1], 0), 0)
    state = wrap(policy.update)(state, np.array([0, 1, 1]), 1, replaces=0)
    assert state.num_rejected == 1
    np.testing.assert_array_equal(sums(state), [0, 0, 0, 3, 2, 2])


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
    assert page.propensity[1].tolist() == [1, 0]
    choose = jax.jit(lambda rows: Thompson(4).choose(0, Thompson(4).init(), **rows, slate_size=2))
    np.testing.assert_allclose(choose({"candidates": np.array([[0, 1, 3], [2, -1, -1]])}), page)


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
    ],
)
def test_bad_feedback_is_refused_with_the_cause(policy, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        policy.update(policy.init(), [[0, 1], [1, 2]], 1, **options)


def test_a_rejected_decay_leaves_any_reward_replaceable():
    policy = Thompson(3)
    state = policy.update(policy.init(), ARMS, CLICKS)
    rejected = jax.jit(policy.decay)(state, -1.0)
    assert rejected.num_rejected == 1
    corrected = [policy.update(own, 0, 0, replaces=1) for own in (rejected, state)]
    np.testing.assert_array_equal(*map(sums, corrected))


def test_a_merged_state_remembers_that_any_shard_was_decayed():
    policy = Thompson(2)
    fresh = policy.update(policy.init(), [0, 1], 0.5)
    decayed = policy.decay(fresh, 0.5)
    for shards in (fresh, decayed), (decayed, fresh):
        with pytest.raises(ValueError, match="decay"):
            policy.update(policy.merge(*shards), 0, 1, replaces=0.5)


def test_a_late_reward_of_an_arm_that_left_and_returned_is_counted_as_rejected():
    policy = Thompson(["a", "b"])
    state = policy.update(policy.init(), ["a", "b"], 0)
    for names in ["b"], ["a", "b"]:
        policy, state = policy.with_arms(state, names)
    state = policy.update(state, ["a", "b"], 1, replaces=0)
    assert (state.num_rejected, state.counts.tolist()) == (1, [0, 1])
