"""The learnt prior: against the law that made the arms, and by what it earns."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy import stats
from support import Z

import jaxboot as jb
from jaxboot.bandits import Bernoulli, Histogram, Linear, Logged, Thompson, simulate
from jaxboot.bandits.policies.thompson import _Posterior


@pytest.mark.parametrize("make", [Thompson, partial(Histogram, grid=2)])
@pytest.mark.slow
def test_a_new_arm_gets_the_true_prior_though_good_arms_were_pulled_most(make):
    rng, size = np.random.default_rng(0), 2000
    rates, views, clicks = rng.beta(2, 130, size), np.zeros(size), np.zeros(size)
    for _ in range(20):
        more = 100 * (rng.beta(2 + clicks, 130 + views - clicks) > 0.02)
        views, clicks = views + more, clicks + rng.binomial(more, rates)
    assert clicks.sum() / views.sum() > 1.4 * rates.mean()
    policy = make(size + 1)
    arms, counts = np.tile(np.arange(size), 2), np.append(clicks, views - clicks)
    state = policy.update(policy.init(), arms, np.repeat([1, 0], size), frequencies=counts)
    summary = policy.summary(0, state, 0.8)
    ends = stats.beta(2, 130).cdf([summary["low"][-1], summary["high"][-1]])
    np.testing.assert_allclose(ends, [0.1, 0.9], atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [(0, 1e5), (0, np.inf), (-1e4, 1e4)])
def test_loose_bounds_leave_the_standard_error(bounds):
    rewards = np.random.default_rng(0).exponential([5, 6], (2000, 2))
    policy = Thompson(2, bounds)
    summary = policy.summary(0, policy.update(policy.init(), [0, 1] * 2000, rewards.ravel()))
    exact = stats.norm(rewards.mean(0), stats.sem(rewards))
    np.testing.assert_allclose(exact.cdf(summary["low"]), 0.025, atol=0.01)
    np.testing.assert_allclose(exact.sf(summary["high"]), 0.025, atol=0.01)


def test_the_users_prior_is_a_beta_for_each_arm():
    policy = Thompson(2, prior=([0.02, 0.3], [100, 10]))
    summary = policy.summary(0, policy.update(policy.init(), [0, 0, 1], [1, 0, 0]), 0.8)
    law = stats.beta([3, 3], [99, 8])
    np.testing.assert_allclose(law.cdf(summary["low"]), 0.1, atol=Z * 0.3 / 128)


@pytest.mark.parametrize(("a", "b"), [(0.5, 40), (2, 130), (30, 30), (4e4, 1e6), (3, 1e16)])
def test_the_saddlepoint_tail_is_the_betas(a, b):
    chances = np.array([0.7, 0.5, 0.1, 1e-3, 1e-6])
    values = stats.beta(a, b).isf(chances) if b < 1e9 else stats.gamma(a).isf(chances) / b
    posterior = _Posterior(jax.numpy.array([[[a]], [[b]]], float))
    np.testing.assert_allclose(Thompson(1).chance_above(posterior, values[None])[0], chances, 0.1)


@pytest.mark.slow
def test_a_catalogue_of_rare_clicks_is_learnt():
    world = Bernoulli(np.random.default_rng(0).beta(2, 130, 1000))
    run = simulate(0, Thompson(1000), world, 100_000, 2, batch_size=100, record=1)
    assert run.reward.mean() > 3200


@pytest.mark.slow
@pytest.mark.parametrize("high", [1, np.inf])
def test_an_unseen_large_reward_is_found(high):
    world = Logged([0] + [1] * 50, [0.05, 1] + [0.04] * 49)
    run = simulate(0, Thompson(2, (0, high)), world, 30_000, 200, batch_size=5, record=2)
    assert (run.pulls[:, 1, 1] - run.pulls[:, 0, 1]).min() > 750


@pytest.mark.slow
def test_linear_does_not_stick_on_rare_clicks():
    rates = np.append(np.full(9, 0.004), 0.012)

    def world(key, step):
        return jb.bandits.Outcome(jax.random.uniform(key) < rates, rates, np.ones(1))

    run = simulate(0, Linear(10, 1), world, 100_000, 100, batch_size=100, record=2)
    assert (run.pulls[:, 1, 9] - run.pulls[:, 0, 9]).min() > 2500


def test_a_grid_that_cannot_tell_arms_apart_is_refused():
    policy = Histogram(2, (0, 1000), jb.stats.median)
    with pytest.raises(ValueError, match=r"grid points 0 and 31\.25"):
        policy.update(policy.init(), [0, 1] * 100, [4, 6] * 100)
    ratings = Histogram(2, (1, 5), jb.stats.median, grid=5)
    assert ratings.choose(0, ratings.update(ratings.init(), [0, 1] * 100, [4, 5] * 100)).arm == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prior": (1, 1)}, r"inside the bounds.*Beta\(a, b\)"),
        ({"prior": (0.5, 0)}, "strength"),
        ({"prior": ([0.5] * 3, 1)}, "one an arm"),
        ({"prior": "vague"}, "'flat'"),
        ({"prior": "flat", "bounds": (0, np.inf)}, "finite"),
    ],
)
def test_a_bad_prior_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        Thompson(2, **options)
