"""Each policy's draws against the law that they should have."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from support import (
    Z,
    assert_law,
    assert_mean,
    assert_no_tf32,
    assert_same_law,
    cuda_text,
    reference,
)

from jaxboot.bandits import Histogram, Linear, Thompson
from jaxboot.bandits.serving.decisions import draw_values


def draws(policy, state, context=None):
    origin, scale = policy.origin_and_scale()
    request = policy._request(state, None, context, None, None, None)[0]
    inputs = policy._for_a_kernel(jax.random.key(0), state, request)
    return origin + scale * np.asarray(draw_values(*inputs, 100_000)[0], float)


@pytest.mark.parametrize(
    "policy",
    [make(4, prior=prior) for make in (Thompson, Histogram) for prior in ("flat", (0.5, 2))],
)
def test_on_clicks_the_draw_is_beta(policy):
    arms, rewards = [1] * 3 + [2] * 4 + [3] * 50, [0] * 3 + [1] * 4 + [1] * 10 + [0] * 40
    values = draws(policy, policy.update(policy.init(), arms, rewards))
    for row, shapes in zip(values, [(1, 1), (1, 4), (5, 1), (11, 41)], strict=True):
        assert_law(row, stats.beta(*shapes))


@pytest.mark.parametrize("rewards", [[0.3], [0.05] * 20, [0.1, 0.2, 0.9, 0.4], [0] * 99 + [0.6]])
def test_on_other_rewards_two_moments_match_the_bayesian_bootstrap(rewards):
    policy, points = Thompson(1, prior="flat"), np.array([0, 1, *rewards])
    (values,) = draws(policy, policy.update(policy.init(), [0] * len(rewards), rewards))
    assert_mean(values, points.mean())
    assert_mean((values - points.mean()) ** 2, points.var() / (len(points) + 1))


@pytest.mark.parametrize("bayesian", [True, False])
def test_the_histogram_draws_the_exact_bootstrap_of_a_users_statistic(bayesian):
    def downside(values, weights):
        return -(weights * (values < 3) * (3 - values)).sum()

    policy, rewards = (
        Histogram(1, (0, 8), downside, [0, 1, 2, 4, 8], bayesian, prior="flat"),
        [1, 1, 2, 4, 8, 4],
    )
    (values,) = draws(policy, policy.update(policy.init(), [0] * 6, rewards))
    rng, points = np.random.default_rng(0), np.array([0, 8, *rewards])
    if bayesian:
        rows = 8 * rng.dirichlet(np.ones(8), 100_000)
    else:
        rows = rng.multinomial(8, np.ones(8) / 8, 100_000)
    assert_same_law(values, rows @ np.minimum(points - 3, 0))


def test_binning_keeps_the_mean():
    policy = Histogram(1, (0, 500), grid=16, prior="flat")
    summary = policy.summary(0, policy.update(policy.init(), [0] * 100_000, [5.2] * 100_000))
    assert summary["mean"][0] == pytest.approx((5.2e5 + 500) / 100_002, abs=2e-3)


@pytest.mark.parametrize("make", [Thompson, Histogram])
@pytest.mark.slow
def test_scaling_rewards_and_bounds_together_changes_no_decision(make):
    rng = np.random.default_rng(1)
    arms, rewards = rng.integers(3, size=30), rng.random(30)

    def decisions(low, width):
        policy = make(3, (low, low + width))
        state = policy.update(policy.init(), arms, low + width * rewards)
        return policy.choose(0, state, 1000, propensities=False).arm

    np.testing.assert_array_equal(decisions(1e6, 250), decisions(0, 1))


def test_small_updates_count_beside_huge_totals_under_jit():
    policy = Thompson(1)
    state = policy.update(policy.init(), [0, 0], [0, 1])
    for _ in range(23):
        state = policy.merge(state, state)
    assert jax.jit(policy.update)(state, 0, 1.0).counts[0] == 2**24 + 1
    for _ in range(6):
        state = policy.merge(state, state)
    state = jax.lax.fori_loop(0, 1000, lambda _, s: policy.update(s, 0, jnp.float32(0.03)), state)
    count, total, _ = np.asarray(state._totals, float).sum(0)[0]
    assert (count, total) == (2**30 + 1000, pytest.approx(2**29 + 30, abs=1e-3))


def test_the_summary_matches_the_beta_posteriors():
    policy = Thompson(2, (0, 10), prior="flat")
    state = policy.update(policy.init(), [0] * 10 + [1] * 10, [10] * 3 + [0] * 7 + [10, 0] * 5)
    summary, (a, b) = policy.summary(0, state, 0.9), (stats.beta(4, 8), stats.beta(6, 6))
    best = integrate.quad(lambda x: a.pdf(x) * b.cdf(x), 0, 1)[0]
    np.testing.assert_allclose(summary["probability_best"], [best, 1 - best], atol=Z * 0.4 / 128)
    loss = integrate.quad(lambda x: a.cdf(x) * b.sf(x), 0, 1)[0]
    assert summary["expected_loss"][0] == pytest.approx(10 * loss, abs=Z * 1.6 / 128)
    assert b.cdf(summary["low"][1] / 10) == pytest.approx(0.05, abs=Z * 0.22 / 128)


def test_a_cold_linear_arm_has_the_priors_sd():
    policy = Linear(1, 2, prior_precision=100)
    assert_law(draws(policy, policy.init(), np.array([0.0, 1.0])), stats.norm(0, 0.1))


def linear_problem(num_arms):
    rng = np.random.default_rng(2)
    contexts, rewards = rng.normal(size=(3000, 3)), rng.normal(size=3000)
    arms = rng.choice(num_arms, 3000, p=rng.dirichlet(np.full(num_arms, 0.2)))
    policy = Linear(num_arms, 3, prior_precision=2.0, noise_scale=0.7)
    state = policy.update(policy.init(), arms, rewards, contexts=contexts)
    tables = [(contexts[arms == arm], rewards[arms == arm]) for arm in range(num_arms)]
    inverses = np.array([np.linalg.inv(x.T @ x + 2 * np.eye(3)) for x, _ in tables])
    means = np.einsum("aij,aj->ai", inverses, [x.T @ y for x, y in tables])
    return policy, state, lambda x: stats.norm(means @ x, 0.7 * np.sqrt(x @ inverses @ x))


@pytest.mark.slow
@pytest.mark.parametrize("num_arms", [2, 5, 60])
def test_linear_draws_and_propensities_match_ridge_regression(num_arms):
    policy, state, laws = linear_problem(num_arms)
    contexts = np.random.default_rng(3).normal(size=(5, 3))
    assert_law(laws(contexts[0]).cdf(draws(policy, state, contexts[0]).T), stats.uniform)
    for x, logged in zip(contexts, policy.probabilities(0, state, contexts=contexts), strict=True):
        grid = np.sort(laws(x).ppf(stats.norm.cdf(np.linspace(-6, 6, 601))[:, None]).ravel())[
            :, None
        ]
        below = laws(x).logcdf(grid)
        heights = np.exp(laws(x).logpdf(grid) + below.sum(1, keepdims=True) - below)
        exact = integrate.trapezoid(heights, grid, axis=0)
        np.testing.assert_allclose(logged, exact * (1 - 1 / 3000) + 1 / 3000 / num_arms, atol=1e-4)
    assert_no_tf32(cuda_text(lambda s, x: policy.choose(0, s, contexts=x), state, contexts))


def test_a_learnt_noise_scale_follows_the_rewards():
    rng = np.random.default_rng(4)
    contexts, arms, rewards = (
        rng.normal(size=(60, 2)),
        rng.integers(3, size=60),
        rng.normal(size=60),
    )
    policy = Linear(3, 2)
    states = (
        policy.update(policy.init(), arms, s * rewards, contexts=contexts) for s in (1e-6, 1e6)
    )
    np.testing.assert_array_equal(
        *(policy.choose(0, state, contexts=contexts).arm for state in states)
    )


def test_one_hot_features_after_ten_million_updates():
    x = pd.get_dummies(reference("mushroom", "bandits").drop(columns="class")).to_numpy(float)
    policy, rewards = Linear(1, 117, noise_scale=1.0), np.random.default_rng(5).normal(size=len(x))
    batch = jax.jit(policy.update)(policy.init(), np.zeros(len(x), int), rewards, contexts=x)
    state = jax.lax.fori_loop(0, 1250, lambda _, state: policy.merge(state, batch), policy.init())
    assert state.counts[0] > 1e7
    inverse = np.linalg.inv(1250 * x.T @ x + np.eye(117))
    for context in x[0], np.eye(117)[0]:
        law = stats.norm(
            context @ inverse @ (1250 * x.T @ rewards), np.sqrt(context @ inverse @ context)
        )
        assert_law(draws(policy, state, context), law)


def test_a_shared_offset_in_the_rewards_does_not_hide_the_best_linear_arm():
    rng, policy = np.random.default_rng(6), Linear(3, 2)
    state = policy.init()
    for batch in range(20):
        contexts = np.column_stack([np.ones(60), rng.normal(size=60)])
        arms = np.asarray(policy.choose(batch, state, contexts=contexts).arm)
        state = policy.update(state, arms, 1000 + arms + rng.normal(size=60), contexts=contexts)
    assert (arms == 2).mean() > 0.9


def test_a_histogram_resolves_rewards_beside_a_large_offset():
    policy = Histogram(2, (1e8, 1e8 + 1), grid=3)
    state = policy.update(policy.init(), [0, 1] * 50, 1e8 + np.array([0.2, 0.8] * 50))
    np.testing.assert_array_equal(policy.summary(0, state)["probability_best"], [0, 1])


def test_an_arm_of_clicks_keeps_its_beta_beside_one_of_other_rewards():
    policy = Thompson(2, prior="flat")
    clicks, _ = draws(policy, policy.update(policy.init(), [0, 0, 0, 1], [0, 0, 1, 0.3]))
    assert_law(clicks, stats.beta(2, 3))


def test_a_context_unlike_any_seen_has_a_doubt_of_the_size_of_the_rewards():
    """The contexts are an intercept and a flag for weekdays, and this is the first Saturday."""
    policy, arms = Linear(2, 2), np.arange(2000) % 2
    clicks = np.random.default_rng(0).random(2000) < 0.05 + 0.1 * arms
    state = policy.update(policy.init(), arms, clicks, contexts=np.ones((2000, 2)))
    summary = policy.summary(0, state, context=[1, 0])
    np.testing.assert_allclose(summary["mean"], [0.025, 0.075], atol=0.02)
    widths = summary["high"] - summary["low"]
    assert (widths > 0.3).all()
    assert (widths < 1.5).all()
