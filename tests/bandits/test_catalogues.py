"""Slates, candidates, groups, and more arms than a batch has draws."""

import itertools
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import Z, assert_frequencies

import jaxboot as jb
from jaxboot.bandits import Histogram, Linear, Thompson

N = 2**14


def with_clicks(policy, clicks, views, **options):
    arms = np.broadcast_to(np.arange(policy.num_arms), (2, *np.shape(clicks))).ravel()
    counts = np.stack([clicks, views - np.asarray(clicks)]).ravel()
    rewards = np.repeat([1, 0], counts.size // 2)
    if isinstance(policy, Linear):
        options["contexts"] = np.ones(1)
    return policy.update(policy.init(), arms, rewards, frequencies=counts, **options)


def assert_logged_truly(decision, table):
    """Against (arm, position) probabilities."""
    arms, logged = (np.asarray(x).reshape(len(x), -1) for x in decision)
    table = np.asarray(table).reshape(len(table), -1)
    assert (np.diff(np.sort(arms, 1)) > 0).all()
    np.testing.assert_allclose(table.sum(0), 1, atol=2e-4)
    for position, column in enumerate(table.T):
        np.testing.assert_allclose(logged[:, position], column[arms[:, position]], 1e-5)
        assert_frequencies(np.bincount(arms[:, position], minlength=len(table)), column)


def position_chances(clicks, views, length, count=20_000):
    """Under a flat prior, by NumPy's independent draws."""
    draws = np.random.default_rng(0).beta(clicks + 1, views - clicks + 1, (count, len(clicks)))
    best = np.argsort(-draws, 1)[:, :length]
    return np.transpose([np.bincount(x, minlength=len(clicks)) / count for x in best.T])


@pytest.mark.slow
def test_slates_have_the_law_of_sorted_draws():
    policy, clicks, views = (
        Thompson(5, prior="flat"),
        np.array([1, 3, 5, 0, 30]),
        np.full(5, 60) // [6, 6, 6, 60, 1],
    )
    state, exact = with_clicks(policy, clicks, views), position_chances(clicks, views, 3, 400_000)
    table = policy.probabilities(0, state, slate_size=3)
    np.testing.assert_allclose(table, exact, atol=Z * 0.5 / 32)
    assert_logged_truly(policy.choose(0, state, N, slate_size=3), table)
    fresh = np.asarray(policy.choose(0, state, N, slate_size=3, propensities=False).arm)
    assert_frequencies(np.bincount(fresh[:, 2], minlength=5), exact[:, 2] + 1 / 1024 / 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "length"),
    [(Thompson, 4), (Thompson, 1), (partial(Histogram, grid=2), 3)],
)
def test_many_arms_follow_thompson_sampling_and_log_truly(make, length):
    rng, policy = np.random.default_rng(1), make(600, prior="flat", floor=0.01)
    views = rng.choice([30, 300, 3000], 600)
    clicks = rng.binomial(views, rng.beta(2, 50, 600))
    views[:3], clicks[:3] = 10_000, [2500, 2300, 2200]
    state = with_clicks(policy, clicks, views)
    tables = [policy.probabilities(key, state, slate_size=length) for key in range(8)]
    errors = np.mean(tables, 0) - position_chances(clicks, views, length)
    distance, by_kind = abs(errors), [errors[views == n].sum(0) for n in (30, 300)]
    assert distance[:3].max() < 0.03
    assert np.abs(by_kind).max() < 0.03
    assert distance.sum(0).max() / 2 < 0.12
    decision = policy.choose(0, state, 4 * N, slate_size=length)
    assert_logged_truly(decision, tables[0])
    for ours, theirs in zip(policy.choose(0, state, 50, slate_size=length), decision, strict=True):
        np.testing.assert_allclose(ours, theirs[:50], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("policy", [Thompson(5000), Histogram(5000, grid=3)])
def test_a_batch_shows_every_one_of_5000_new_arms(policy):
    decision = policy.choose(0, policy.init(), 100_000)
    assert_frequencies(np.bincount(decision.arm), np.ones(5000))
    assert len(np.unique(decision.arm)) == 5000


@pytest.mark.slow
@pytest.mark.parametrize("allowed", [3, 66, 68, 150])
def test_a_mask_over_many_arms(allowed):
    policy, mask = Thompson(200, floor=0.2), np.arange(200) >= 200 - allowed
    state = with_clicks(policy, np.arange(200) % 9, 100)
    table = policy.probabilities(0, state, slate_size=3, mask=mask)
    assert not table[~mask].any()
    assert_logged_truly(policy.choose(0, state, N, slate_size=3, mask=mask), table)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "length"),
    [(Thompson, 2), *itertools.product([Histogram, lambda n, **o: Linear(n, 1, **o)], [1, 2])],
)
def test_candidates_are_chosen_among_as_a_mask_would(make, length):
    policy, lists = make(9, floor=0.2), [[7, 2, 4], [1, 8, 1, 0, 5]]
    state = with_clicks(policy, np.arange(9), 20)
    options = {"slate_size": length} | ({"contexts": [1.0]} if isinstance(policy, Linear) else {})
    decision = policy.choose(0, state, candidates=lists * 2048, **options)
    fresh = policy.choose(0, state, candidates=lists * 2048, propensities=False, **options).arm
    tables = policy.probabilities(0, state, candidates=lists, **options)
    for row, own in enumerate(lists):
        table = policy.probabilities(0, state, mask=np.isin(range(9), own), **options)
        firsts = np.unique(own, return_index=True)
        np.testing.assert_allclose(tables[row][firsts[1]], table[firsts[0]], atol=1e-5)
        assert_logged_truly([x[row::2] for x in decision], table)
        shares = np.bincount(fresh[row::2, -1], minlength=9) / 2048
        np.testing.assert_allclose(
            shares, table[:, -1], atol=Z * 0.5 * (1 / 1024 + 1 / 2048) ** 0.5
        )
        assert_logged_truly(policy.choose(0, state, 4096, candidates=own, **options), table)


@pytest.mark.slow
def test_groups_are_separate_bandits():
    policy, clicks = Thompson(3, num_groups=4, prior="flat"), np.arange(12).reshape(4, 3) * 5 % 11
    state = with_clicks(policy, clicks, 20, groups=np.tile(np.repeat(range(4), 3), 2))
    assert state.counts.shape == (4, 3)
    groups = np.arange(N) % 4
    decision = policy.choose(0, state, groups=groups)
    fresh = np.asarray(policy.choose(0, state, groups=groups, propensities=False).arm)
    for group in range(4):
        exact = position_chances(clicks[group], 20, 1, 400_000)[:, 0]
        assert_frequencies(np.bincount(fresh[group::4], minlength=3), exact + 1 / 3072)
        assert_logged_truly(
            [x[group::4] for x in decision], policy.probabilities(0, state, groups=group)
        )
    means = policy.summary(0, state, group=2)["mean"]
    np.testing.assert_allclose(means, (clicks[2] + 1) / 22, atol=Z * 0.11 / 128)


@pytest.mark.slow
def test_groups_share_the_learnt_prior():
    policy, rng = Thompson(2, num_groups=2001), np.random.default_rng(0)
    clicks = rng.binomial(500, rng.beta(4, 196, (2000, 2)))
    state = with_clicks(policy, clicks, 500, groups=np.tile(np.repeat(range(2000), 2), 2))
    new = policy.summary(0, state, 0.9, group=2000)
    np.testing.assert_allclose(
        stats.beta(4, 196).cdf([new["low"][0], new["high"][0]]), [0.05, 0.95], atol=0.015
    )


@pytest.mark.slow
def test_under_jit_all_of_it_agrees_and_bad_rows_get_minus_one():
    policy = Thompson(70, num_groups=3)
    candidates, groups = (
        np.array([[5, 69, 3], [1, 1, -1], [70, 2, 4], [1, 2, 3]]),
        np.array([0, 2, 1, 3]),
    )

    def serve(state, candidates, groups):
        decision = policy.choose(0, state, slate_size=2, candidates=candidates, groups=groups)
        return decision, policy.update(state, decision.arm, 0 * decision.propensity, groups=groups)

    decision, state = jax.jit(serve)(policy.init(), candidates, groups)
    np.testing.assert_array_equal(np.sort(decision.arm[1:]), [[-1, 1], [2, 4], [-1, -1]])
    np.testing.assert_allclose(decision.propensity[np.array([1, 3])], [[1, 0], [0, 0]], atol=1e-6)
    assert (state.num_rejected, *state.counts.sum(1)) == (3, 2, 2, 1)
    np.testing.assert_array_equal(
        serve(policy.init(), candidates[:1], groups[:1])[0].arm, decision.arm[:1]
    )


@pytest.mark.parametrize("policy", [Thompson(2), Histogram(2), Linear(2, 1)])
def test_frequencies_equal_repeated_rows(policy):
    arms, rewards, counts = np.array([0, 1, 1]), np.array([0.5, 1, 0.25]), np.array([3, 0, 2])
    options = {"contexts": [2.0]} if isinstance(policy, Linear) else {}
    expected = policy.update(policy.init(), arms.repeat(counts), rewards.repeat(counts), **options)
    for update in policy.update, jax.jit(policy.update):
        state = update(policy.init(), arms, rewards, frequencies=counts, **options)
        np.testing.assert_allclose(
            *(np.asarray(s._totals, float).sum(0) for s in (state, expected)), 1e-12
        )


def test_candidates_as_data_frames_hold_them():
    policy, lists = Thompson(4), [[0, 3], [2]]
    expected = policy.choose(0, policy.init(), candidates=np.array([[0, 3], [2, -1]]))
    for column in lists, pd.Series(lists):
        np.testing.assert_array_equal(policy.choose(0, policy.init(), candidates=column), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"slate_size": 5}, "slate_size"),
        ({"slate_size": 2, "mask": [0, 0, 0, 0]}, "mask allows no arm"),
        ({"candidates": [0, 4]}, "candidates must lie in"),
        ({"candidates": [[0], [1]], "mask": [1, 0, 0, 0]}, "no arm in row 1"),
        ({"candidates": [[0]] * 2, "num_decisions": 3}, "differ"),
        ({"groups": 0}, "no groups"),
    ],
)
def test_bad_requests_are_refused_with_the_cause(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Thompson(4).choose(0, Thompson(4).init(), **options)


def test_what_groups_cannot_do_is_refused_by_name():
    policy = Thompson(2, num_groups=3)
    for attempt, cause in [
        (lambda: policy.choose(0, policy.init()), "say which"),
        (lambda: policy.update(policy.init(), 0, 1, groups=3), "groups must lie"),
        (lambda: policy.update(policy.init(), 0, 1, groups=0, frequencies=-1), "frequencies"),
        (lambda: Linear(2, 2, num_groups=3), "num_groups"),
        (lambda: jb.bandits.simulate(0, policy, jb.bandits.Bernoulli([0, 1]), 5), "num_groups"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            attempt()


def test_a_revenue_test_cannot_stop_before_the_first_sale():
    policy = jb.bandits.Thompson(2, bounds=(0, np.inf))
    state = policy.update(policy.init(), [0, 1], 0, frequencies=[50, 50])
    assert np.isposinf(policy.summary(0, state)["expected_loss"]).all()
    assert np.isfinite(policy.summary(0, policy.update(state, 0, 40.0))["expected_loss"]).all()


def test_a_shard_that_decayed_is_refused_however_much_it_has_learnt_since(tmp_path):
    policy = jb.bandits.Thompson(2)
    base = policy.decay(policy.update(policy.init(), [0, 1], 1, frequencies=[20, 20]), 0.5)
    grown = policy.update(base, [0, 1], 0, frequencies=[5, 5])
    np.testing.assert_allclose(policy.merge(grown, grown, base=base).counts, 20)
    policy.save(
        tmp_path / "a.npz", policy.update(policy.decay(base, 0.5), [0, 1], 0, frequencies=[99, 99])
    )
    with pytest.raises(ValueError, match="after merging"):
        policy.merge(grown, policy.load(tmp_path / "a.npz"), base=base)


def test_one_prediction_for_a_slate_is_refused_as_ambiguous():
    with pytest.raises(ValueError, match="whole slate or of each position"):
        jb.bandits.evaluate(0, np.eye(3), 0.5, 0.5, predictions=(0.02, 0.06))
