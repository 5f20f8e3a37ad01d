"""One model for all arms, against generalised least squares and against an oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.regression.mixed_linear_model import MixedLM
from support import assert_frequencies, assert_no_tf32, cuda_text

from jaxboot.bandits import Hybrid, Outcome, Thompson, simulate

RNG = np.random.default_rng(0)
ARMS, FEATURES = RNG.integers(40, size=4000), RNG.normal(size=(4000, 3))
REWARDS = 5 + FEATURES @ [1, -0.5, 0] + RNG.normal(0, 0.3, 41)[ARMS] + RNG.normal(size=4000)
POLICY = Hybrid(41, 3, floor=0.05)
STATE = POLICY.update(POLICY.init(), ARMS, REWARDS, features=FEATURES)
CONTEXT = 0.1 * RNG.normal(size=(41, 3))


def test_the_posterior_is_that_of_a_mixed_model():
    fit = MixedLM(REWARDS, np.column_stack([np.ones(4000), FEATURES]), ARMS).fit()
    offsets = [*(fit.random_effects[arm].iloc[0] for arm in range(40)), 0]
    table = POLICY.summary(0, STATE, context=CONTEXT)
    np.testing.assert_allclose(
        table["mean"], fit.fe_params[0] + CONTEXT @ fit.fe_params[1:] + offsets, atol=0.02
    )
    # The last arm is new, so it is as uncertain as the arms differ.
    deviations = (table["high"] - table["low"]) / (2 * 1.96)
    known = (np.bincount(ARMS) / fit.scale + 1 / fit.cov_re[0, 0]) ** -0.5
    np.testing.assert_allclose(deviations, [*known, fit.cov_re[0, 0] ** 0.5], 0.12)


def test_units_and_offsets_change_nothing():
    def convert(features):
        return features * [1e5, 1e-4, 1] + [1.8e9, 0, 40]

    state = POLICY.update(POLICY.init(), ARMS, 1e3 * REWARDS, features=convert(FEATURES))
    found = POLICY.summary(0, state, context=convert(CONTEXT))["mean"] / 1e3
    np.testing.assert_allclose(found, POLICY.summary(0, STATE, context=CONTEXT)["mean"], atol=2e-3)


@pytest.mark.parametrize("slate_size", [None, 2])
def test_propensities_are_the_real_frequencies(slate_size):
    candidates = np.array([40, 3, 7, 11, 12])
    offer = {"candidates": candidates, "features": CONTEXT[:5], "slate_size": slate_size}
    table = np.array(POLICY.probabilities(0, STATE, **offer)).reshape(5, -1)
    arms, logged = (
        np.array(x).reshape(20_000, -1) for x in POLICY.choose(0, STATE, 20_000, **offer)
    )
    places = (arms[..., None] == candidates).argmax(-1)
    np.testing.assert_allclose(logged, np.take_along_axis(table, places, 0), 1e-6)
    for column, chances in zip(places.T, table.T, strict=True):
        assert_frequencies(np.bincount(column, minlength=5), chances)
    fresh = np.array(POLICY.choose(1, STATE, 20_000, propensities=False, **offer).arm).reshape(
        arms.shape
    )
    np.testing.assert_allclose((fresh[..., None] == candidates).mean(0).T, table, atol=0.12)


@pytest.mark.slow
def test_rows_may_differ_in_length_and_work_under_jit():
    lists, tables = [[1, 2, 3], [40]], [CONTEXT[:3], CONTEXT[:1]]
    eager = POLICY.choose(0, STATE, candidates=lists, features=tables)
    candidates, features = np.array([[1, 2, 3], [40, -1, -1]]), np.stack([CONTEXT[:3]] * 2)
    features[1, 1:] = np.nan

    def choose(state, candidates, features):
        return POLICY.choose(0, state, candidates=candidates, features=features)

    np.testing.assert_array_equal(choose(STATE, candidates, features), eager)
    np.testing.assert_allclose(jax.jit(choose)(STATE, candidates, features), eager, 1e-6)
    assert jax.jit(choose)(STATE, np.array([[1, 2, 3]] * 2), features).arm[1] == -1
    assert_no_tf32(cuda_text(choose, STATE, candidates, features))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_shards_merge_decay_and_save(wrap, tmp_path):
    halves = [
        POLICY.update(POLICY.init(), ARMS[i::2], REWARDS[i::2], features=FEATURES[i::2])
        for i in (0, 1)
    ]
    POLICY.save(tmp_path / "state", wrap(POLICY.decay)(wrap(POLICY.merge)(*halves, STATE), 0.5))
    found = POLICY.load(tmp_path / "state")
    for name in "_totals", "_shared":
        np.testing.assert_allclose(
            *(getattr(x, name).sum(0, dtype=float) for x in (found, STATE)), 1e-9
        )


def test_the_model_outlives_its_arms():
    policy = Hybrid(["a", "b"], 1)
    state = policy.update(
        policy.init(),
        [["a", "b"], ["b", "a"]] * 99,
        [[0, 1]] * 198,
        features=np.tile([[0], [1]], (198, 1, 1)),
    )
    policy, state = policy.with_arms(state, ["c", "d"])
    assert (policy.choose(0, state, 1000, features=[[1], [0]]).name == "c").mean() > 0.85


def catalogue(signal, num_arms=100):
    """Clicks are near 1%. With a signal, an item suits the users whose tastes match its own."""
    rng = np.random.default_rng(1)
    items, quality = rng.normal(size=(num_arms, 4)), rng.lognormal(0, 0.5, num_arms)

    def step(key, _):
        features = items * jax.random.normal(key, (4,))
        means = jnp.clip(0.009 * quality + signal * features.sum(1), 0, 1)
        return Outcome(jax.random.uniform(jax.random.fold_in(key, 1)) < means, means, features)

    return step


@pytest.mark.slow
def test_a_simulated_reward_belongs_to_the_features_that_were_shown():
    items = np.random.default_rng(2).normal(size=(100, 4))

    def step(key, _):
        features = items * jax.random.normal(key, (4,))
        means = 1 + 2 * features.sum(1)
        return Outcome(means, means, features)

    sums = simulate(0, Hybrid(100, 4), step, 500, 1, batch_size=500).state._totals[0].sum(0)
    np.testing.assert_allclose(sums[:, 0] + 2 * sums[:, 1:5].sum(1), sums[:, 5], atol=1e-3)


@pytest.mark.slow
def test_features_gain_most_of_what_an_oracle_does_and_noise_costs_little():
    def earned(policy, signal):
        run = simulate(0, policy, catalogue(signal), 100_000, 12, batch_size=500, record=1)
        return run.reward.mean(), run.regret.mean(), stats.sem(run.reward)[0]

    clicks, regret, _ = earned(Hybrid(100, 4), 0.005)
    assert (clicks - 1100) / (clicks + regret - 1100) > 0.75
    (ours, _, error), (plain, _, _) = earned(Hybrid(100, 4), 0), earned(Thompson(100), 0)
    assert ours > 0.9 * plain - 2 * error


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"features": CONTEXT[:5]}, "a row for each of 41 candidates"),
        ({"features": CONTEXT[:, :2]}, "features must have shape"),
        ({"features": CONTEXT[:2] * np.nan, "candidates": [0, 1]}, "features must lie in"),
        ({"features": np.zeros((3, 2, 3)), "candidates": [[0, 1]] * 2}, "differ"),
    ],
)
def test_bad_features_are_refused_with_the_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        POLICY.choose(0, STATE, **options)


def test_tables_are_matched_by_their_columns_and_their_arms():
    policy, rows = Hybrid(["a", "b"], 2), np.random.default_rng(0).normal(size=(400, 2))
    log = pd.DataFrame(rows, columns=["good", "junk"])
    state = policy.update(policy.init(), ["a", "b"] * 200, log["good"], features=log)
    offer = pd.DataFrame({"good": [1.0, 0], "junk": [0, 1.0]}, index=["a", "b"])
    shuffled = offer.loc[["b", "a"], ["junk", "good"]]
    for features in offer, shuffled, [shuffled]:
        assert policy.probabilities(0, state, features=features).ravel()[0] > 0.9
    assert policy.choose(0, state, candidates=["b", "a"], features=offer).name == "a"
    np.testing.assert_allclose(
        policy.summary(0, state, context=shuffled)["mean"], [1, 0], atol=0.05
    )
    with pytest.raises(ValueError, match="labelled by arm"):
        policy.choose(0, state, features=offer.loc[["a", "a"]])
    with pytest.raises(ValueError, match="labelled by these arms, but in another order"):
        policy.update(state, ["a", "b"], [1, 0], features=shuffled)
    slates = [["a", "b"]] * 2
    listed, plain = (
        policy.update(policy.init(), slates, 1, features=tables)
        for tables in ([offer, offer[["junk", "good"]]], [offer.to_numpy()] * 2)
    )
    assert listed.feature_names == ("good", "junk")
    np.testing.assert_array_equal(listed._shared, plain._shared)


def test_a_range_of_ids_labels_the_features_even_beside_a_retired_candidate():
    policy, rows = Hybrid([7, 8, 9], 1), np.random.default_rng(0).normal(size=(300, 1))
    state = policy.update(policy.init(), [7, 8, 9] * 100, rows[:, 0], features=rows)
    offer = pd.DataFrame({"quality": [1.0, 0, -1]}, index=pd.RangeIndex(7, 10))
    assert policy.choose(0, state, candidates=[9, 8, 7], features=offer).name == 7
    policy, state = policy.with_arms(state, [7, 9])
    assert policy.choose(0, state, candidates=[9, 8, 7], features=offer).name == 7


def test_a_new_arm_does_not_inherit_the_offset_of_a_retired_one():
    policy, rows = Hybrid(["hit", "b", "c"], 1), np.zeros((6, 1))
    counts = [5000, 5000, 500, 9500, 500, 9500]
    arms = np.repeat(["hit", "b", "c"], 2)
    state = policy.update(policy.init(), arms, [1, 0] * 3, frequencies=counts, features=rows)
    policy, state = policy.with_arms(state, ["new", "b", "c"])
    means = policy.summary(0, state, context=rows[:3])["mean"]
    np.testing.assert_allclose(means, [np.mean([0.5, 0.05, 0.05]), 0.05, 0.05], atol=0.01)


def test_clicks_may_outnumber_the_weighted_views():
    policy, rows = Hybrid(2, 1), np.random.default_rng(0).normal(size=(8, 2, 1))
    slates = np.tile([0, 1], (8, 1))
    state = policy.update(policy.init(), slates, slates, features=rows, position_weights=[1, 0.25])
    never, always = policy.summary(0, state, context=np.zeros((2, 1)))["mean"]
    assert never < 0.5 < 1 < always


def test_gains_and_losses_that_cancel_still_show_the_size_of_rewards():
    policy, features = Hybrid(2, 3), FEATURES[:400]
    arms, rewards = np.arange(400) // 200, np.resize([1, -1], 400)
    state = policy.update(policy.init(), arms, rewards, features=features)
    table = policy.summary(0, state, context=np.zeros((2, 3)))
    np.testing.assert_allclose(table["mean"], 0, atol=0.02)
    blank = policy.update(policy.init(), arms, 0, features=features)
    assert np.isinf(policy.summary(0, blank, context=np.zeros((2, 3)))["expected_loss"]).all()
