"""The expected loss allows for what an arm has not yet shown, and so do the decisions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from benchmarks.stopping import real_loss
from jaxboot.bandits import Gaussian, Histogram, Linear, Logged, Outcome, Thompson, simulate


def stopped_tests(policy, pay, means, threshold, num_batches, batch_size=100):
    """Run a test for each row of ``means``. Return each one's real loss, and whether it stopped."""

    def one(inputs):
        key, own = inputs

        def goes_on(carry):
            return (carry[0] < num_batches) & (carry[2].min() >= threshold)

        def batch(carry):
            number, state, _ = carry
            keys = jax.random.split(jax.random.fold_in(key, number), 3)
            arms = policy.choose(keys[0], state, batch_size, propensities=False).arm
            state = policy.update(state, arms, pay(keys[1], own[arms], arms))
            return number + 1, state, policy.expected_loss(keys[2], state)

        start = 0, policy.init(), jnp.full(policy.num_arms, jnp.inf)
        losses = jax.lax.while_loop(goes_on, batch, start)[2]
        has_stopped = losses.min() < threshold
        return has_stopped * (own.max() - own[losses.argmin()]), has_stopped

    keys = jax.random.split(jax.random.key(0), len(means))
    return jax.lax.map(one, (keys, jnp.asarray(means)))


@pytest.mark.slow
@pytest.mark.parametrize("top", [500, np.inf])
def test_a_rare_large_sale_is_waited_for(top):
    def pay(key, means, arms):
        prices = jnp.array([10, 500])[arms]
        return prices * jax.random.bernoulli(key, means / prices)

    losses, stopped = stopped_tests(Thompson(2, (0, top)), pay, [[0.5, 1.0]] * 30, 0.005, 40, 500)
    assert (losses > 0).sum() <= 1
    assert stopped.mean() > 0.5


@pytest.mark.slow
def test_a_rare_large_sale_costs_little_more_regret_than_under_the_flat_prior():
    rewards = np.concatenate([10 * (np.arange(1000) < 50), 500 * (np.arange(1000) < 2)])
    world = Logged(np.repeat([0, 1], 1000), rewards)
    learnt, flat = (
        simulate(0, Thompson(2, (0, 500), prior=prior), world, 20_000, 400, batch_size=100).regret
        for prior in ("learnt", "flat")
    )
    assert learnt[:, -1].mean() < 1.25 * flat[:, -1].mean()


@pytest.mark.parametrize("policy", [Thompson(3), Histogram(3, grid=2)], ids=["beta", "histogram"])
def test_arms_that_were_never_shown_keep_a_test_going(policy):
    state = policy.update(policy.init(), 0, 0, frequencies=10_000)
    losses = policy.summary(0, state)["expected_loss"]
    np.testing.assert_array_equal(losses, policy.expected_loss(0, state))
    assert losses.min() > 0.3


@pytest.mark.slow
def test_a_summary_works_under_jit_and_vmap():
    policy = Thompson(["a", "b"], (0, np.inf))
    states = [policy.update(policy.init(), ["a", "b"] * 20, np.arange(40.0) % k) for k in (1, 3)]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    tables = jax.jit(jax.vmap(lambda state: policy.summary(0, state)))(batch)
    for number, state in enumerate(states):
        table, expected = jax.tree.map(lambda x, i=number: x[i], tables), policy.summary(0, state)
        assert table.labels == ["a", "b"]
        for name, column in expected.columns.items():
            np.testing.assert_allclose(table[name], column, 1e-3, err_msg=name)
    assert "batched" in repr(tables)
    assert "expected_loss" in repr(table)


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy", [Histogram(2), Thompson(2), Linear(2, 1)], ids=["histogram", "beta", "linear"]
)
def test_the_expected_loss_works_under_jit_and_vmap(policy):
    context = [1.0] if policy.context_size else None
    states = [
        policy.update(policy.init(), [0, 1] * 20, np.arange(40) % k == 0, contexts=context)
        for k in (3, 5)
    ]

    def loss(state):
        return policy.expected_loss(0, state, context=context)

    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    np.testing.assert_allclose(jax.jit(jax.vmap(loss))(batch), list(map(loss, states)), 1e-3)


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (-1e9, np.inf), (-np.inf, 50)])
def test_rewards_with_no_near_lower_bound_have_about_students_posterior(bounds):
    rewards = np.random.default_rng(0).normal([-3, 0.5], [2, 4], size=(500, 2))
    policy = Thompson(2, bounds)
    table = policy.summary(0, policy.update(policy.init(), [0, 1] * 500, rewards.ravel()))
    expected = stats.ttest_1samp(rewards, 0).confidence_interval()
    assert (
        abs(np.subtract([table["low"], table["high"]], expected)) < 0.3 * stats.sem(rewards)
    ).all()


def wrong_pulls_given_the_noise(means, sd, horizon, num_runs=2000):
    """Play exact Thompson sampling for normal rewards of known sd, under a flat prior."""
    rng, runs = np.random.default_rng(0), np.arange(num_runs)
    pulls, totals = np.ones((num_runs, len(means))), rng.normal(means, sd, (num_runs, len(means)))
    for _ in range(horizon - len(means)):
        arms = rng.normal(totals / pulls, sd / np.sqrt(pulls)).argmax(1)
        pulls[runs, arms] += 1
        totals[runs, arms] += rng.normal(means[arms], sd)
    return horizon - pulls[:, means.argmax()]


@pytest.mark.slow
@pytest.mark.parametrize("low", [-1000, -1e9, -np.inf])
def test_profit_is_learnt_wherever_its_lower_bound_lies(low):
    run = simulate(0, Thompson(3, (low, np.inf)), Gaussian([-0.5, 0, 0.5], 2), 2000, 300, record=1)
    wrong = run.pulls[:, -1, :2].sum(1)
    assert np.median(wrong) < 130
    exact = wrong_pulls_given_the_noise(np.array([-0.5, 0, 0.5]), 2, 2000)
    assert abs(wrong.mean() - exact.mean()) < 3 * np.hypot(stats.sem(wrong), stats.sem(exact))


@pytest.mark.slow
def test_linear_does_not_depend_on_the_units_or_offsets_of_its_features():
    def world(offsets, scales):
        def step(key, _):
            x = jax.random.normal(key, (3,))
            means = jnp.array([x[0] - x[2], x[1], 0.5 * x[2]])
            noise = jax.random.normal(jax.random.fold_in(key, 1), (3,))
            return Outcome(means + noise, means, jnp.append(1, offsets + scales * x))

        return step

    units = (0, 1), ([40, 6e4, 0.02], [12, 2e4, 0.005]), ([1.8e9, 0, 0], [1e5, 1, 1e-6])
    regrets = [
        simulate(0, Linear(3, 4), world(*map(np.array, own)), 2000, 40, batch_size=20).regret[:, -1]
        for own in units
    ]
    for other in regrets[1:]:
        assert abs(other.mean() - regrets[0].mean()) < 0.1 * regrets[0].mean()
    assert regrets[0].mean() < 0.1 * 2000  # choosing at random loses about 1 a step


@pytest.mark.slow
def test_random_tests_lose_less_than_their_threshold_on_average():
    assert np.mean([real_loss(seed)[0] for seed in range(200, 260)]) < 1
