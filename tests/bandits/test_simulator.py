import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import Z, assert_mean, reference

import jaxboot as jb
from jaxboot.bandits import Bernoulli, Linear, Outcome, Thompson, simulate


def test_regret_matches_beta_thompson_sampling_in_numpy():
    means, rng = np.array([0.3, 0.5, 0.45]), np.random.default_rng(0)
    alpha, beta = np.ones((2, 4000, 3))
    for _ in range(300):
        pulled = np.eye(3)[rng.beta(alpha, beta).argmax(1)]
        clicks = rng.random((4000, 3)) < means
        alpha, beta = alpha + pulled * clicks, beta + pulled * ~clicks
    run = simulate(0, Thompson(3, prior="flat"), Bernoulli(means), 300, 4000, record=[7, 300])
    assert_mean(run.regret[:, -1] - (alpha + beta - 2) @ (0.5 - means), 0)
    np.testing.assert_allclose(run.regret, run.pulls @ (0.5 - means), atol=1e-4)
    np.testing.assert_array_equal(run.pulls.sum(2)[0], [7, 300])
    assert_mean(run.reward[:, -1] - run.pulls[:, -1] @ means, 0)


@pytest.mark.slow
def test_batches_and_delay_hold_feedback_back_also_under_jit():
    def run(means):
        return simulate(
            0, Thompson(2), Bernoulli(means), 95, 500, batch_size=10, delay=25, record=[33, 50, 95]
        )

    eager = run(np.array([0.0, 1.0]))
    np.testing.assert_array_equal(eager.steps, [40, 50, 95])
    assert_mean(eager.regret[:, 0], 20)
    assert (eager.regret[:, 1] - eager.regret[:, 0]).mean() < 0.5
    assert (eager.state.counts.sum(1) == 70).all()
    assert (eager.pulls[:, -1].sum(1) == 95).all()
    np.testing.assert_array_equal(jax.jit(run)(np.array([0.0, 1.0])).pulls, eager.pulls)


def sloped(key, step):
    x = jax.random.normal(key)
    return Outcome(jnp.array([x + 1, 2 - x]), jnp.array([x + 1, 2 - x]), jnp.array([1, x]))


@pytest.mark.parametrize(
    ("environment", "means"),
    [
        (jb.bandits.Gaussian([1, 2], [0.5, 1]), [1, 2]),
        (jb.bandits.Logged([1, 0, 1, 0, 1], [0, 1, 0, 2, 9]), [1.5, 3]),
        (jb.bandits.Labelled(np.eye(2), [0, 1], [[[0, 4], [1, 1]], [[2, 2], [0, 0]]]), [2, 0.5]),
        (sloped, [1, 2]),
    ],
)
@pytest.mark.slow
def test_environments_pay_their_means(environment, means):
    run = simulate(0, Thompson(2, (-9, 9)), environment, 30, 2000, record=1)
    assert_mean(run.reward[:, 0] - run.pulls[:, 0] @ means, 0)


@pytest.mark.slow
def test_a_linear_policy_learns_a_users_environment():
    regret = simulate(0, Linear(2, 2), sloped, 2000, 20, batch_size=10, record=2).regret.mean(0)
    assert regret[1] - regret[0] < 30  # ignoring the context costs 400


@pytest.mark.slow
def test_rewards_that_the_policy_cannot_take_are_reported():
    with pytest.warns(jb.ReliabilityWarning, match="clipped"):
        simulate(0, Thompson(2, (-9, 9)), jb.bandits.Gaussian([1, 2], [9, 9]), 30, 2000, record=1)
    with pytest.raises(ValueError, match="NaN"):
        simulate(0, Thompson(1), lambda key, step: Outcome(jnp.full(1, jnp.nan), jnp.ones(1)), 5)
    with pytest.raises(ValueError, match="3 arms"):
        simulate(0, Thompson(3), Bernoulli([0.1, 0.2]), 5)


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "count", "regret"), [(100, 12, 11_550), (1000, 32, 59_256)])
def test_chapelle_and_li(batch_size, count, regret):
    world = jb.bandits.Churn(10, rate=0.001)
    totals = simulate(
        0, Thompson(10, prior="flat"), world, 1e6, count, batch_size=batch_size, record=1
    ).regret
    assert abs(totals.mean() - regret) < 0.1 * regret + 2 * totals.std() / np.sqrt(count)


@pytest.mark.slow
def test_mushroom():
    table = reference("mushroom", "bandits")
    contexts = pd.get_dummies(table.drop(columns="class"))
    payoffs = [[[0, 0], [5, 5]], [[0, 0], [5, -35]]]
    world = jb.bandits.Labelled(contexts, table["class"] == "p", payoffs)
    run = simulate(0, Linear(2, 117), world, 50_000, 2, batch_size=50, record=1)
    assert run.reward.min() / 50_000 > 2.0
    np.testing.assert_allclose(
        (run.reward + run.regret) / 50_000, 2.590, atol=Z * 3.5 / np.sqrt(5e4)
    )


@pytest.mark.slow
def test_replications_are_independent_and_more_of_them_extend_the_first():
    world = Bernoulli([0.3, 0.5, 0.45])
    few, many = (simulate(0, Thompson(3), world, 20, n, batch_size=4).pulls for n in (5, 3001))
    np.testing.assert_array_equal(few, many[:5])
    best = many[:3000, -1, 1] - many[:3000, -1, 1].mean()
    for lag in 1, 1501:
        assert_mean(best * np.roll(best, lag), 0)
