"""Named arms, which come and go."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import ROOT, compilations

import jaxboot as jb
from jaxboot.bandits import Linear, Thompson

NAMES = ["red", "green", "blue"]


def trained(**options):
    policy = Thompson(NAMES, **options)
    return policy, policy.update(policy.init(), NAMES * 99 + ["blue"], [0, 1, 0] * 99 + [0])


@pytest.mark.slow
def test_a_decision_has_names_and_unpacks_as_two_values():
    policy, state = trained()
    arm, propensity = decision = policy.choose(0, state, 4)
    assert (arm.tolist(), decision.name.tolist()) == ([1] * 4, ["green"] * 4)
    assert policy.probabilities(0, state).shape == (3,)
    np.testing.assert_allclose(propensity, policy.probabilities(0, state)[1])
    assert policy.summary(0, state).labels == NAMES
    assert (
        policy.choose(0, state, candidates=[["red"], ["blue", "green"]]).name.tolist() == NAMES[:2]
    )
    assert policy.choose(0, state, mask={"blue": True, "green": False, "red": False}).name == "blue"
    np.testing.assert_array_equal(policy.reset(state, "green").counts, [99, 0, 100])
    assert pickle.loads(pickle.dumps(decision)).name[0] == "green"


def test_under_jit_arms_are_numbers():
    policy, state = trained()

    @jax.jit
    def step(state):
        decision = policy.choose(0, state, 4)
        return decision, policy.update(state, decision.arm, jnp.ones(4))

    decision, after = step(state)
    assert decision.name.tolist() == ["green"] * 4
    np.testing.assert_array_equal(after.counts, [99, 103, 100])


def test_arms_keep_their_data_and_a_late_reward_of_a_retired_one_is_counted():
    policy, state = trained()
    new, state = policy.with_arms(state, ["blue", "pink", "green"])
    state = new.update(state, ["red", "pink", "red"], [1, 1, 0])
    assert (*state.counts, state.num_rejected) == (100, 1, 99, 2)
    assert new.choose(0, state, candidates=["red", "blue"]).name == "blue"
    with pytest.raises(ValueError, match="other arms than the policy"):
        policy.choose(0, state)
    with pytest.raises(ValueError, match="'pnik', which names no arm"):
        new.update(state, ["pnik"], [1])


def test_item_ids_are_not_mistaken_for_positions():
    policy = Thompson(np.array([2, 0, 2**62 + 1]))
    ids = [2**62 + 1, 2, 2]
    for column in ids, np.array(ids), pd.Series(ids, dtype="Int64"), pl.Series(ids):
        np.testing.assert_array_equal(
            policy.update(policy.init(), column, [1, 1, 1]).counts, [2, 0, 1]
        )
    with pytest.raises(TypeError, match=r"decision\.name"):
        policy.update(policy.init(), policy.choose(0, policy.init()).arm, 1)
    with pytest.raises(ValueError, match="not positions"):
        policy.update(policy.init(), 1, 1)


@pytest.mark.slow
def test_adding_an_arm_compiles_nothing():
    def day(policy, state, names):
        policy, state = policy.with_arms(state, names, prior=(np.full(len(names), 0.1), 5))
        decision = policy.choose(len(names), policy.decay(state, 0.9), 10)
        policy.probabilities(0, state)
        return policy, policy.merge(state, policy.update(state, decision.name, np.ones(10)))

    policy, state = day(*trained(), NAMES)
    with compilations() as compiled:
        for count in range(1, 12):
            policy, state = day(policy, state, NAMES + [f"new {i}" for i in range(count)])
    assert not compiled


def test_a_restarted_server_reads_the_names_from_the_file(tmp_path):
    policy, state = trained(bounds=(0, np.inf))
    policy, state = policy.with_arms(state, ["blue", "green"])
    policy.save(path := tmp_path / "state.npz", state)
    assert jb.bandits.saved_arms(path) == ("blue", "green")
    swapped = Thompson(["green", "blue"], (0, np.inf))
    state = swapped.update(swapped.load(path), "red", 1)
    assert (*state.counts, state.num_rejected) == (99, 100, 1)
    for other in Thompson(NAMES, (0, np.inf)), Thompson(2, (0, np.inf)):
        with pytest.raises(ValueError, match="saved_arms"):
            other.load(path)


def test_a_file_with_no_names_gives_its_arms_to_a_named_policy():
    path = ROOT / "tests/fixtures/format_1_linear.npz"
    assert jb.bandits.saved_arms(path) == 3
    np.testing.assert_array_equal(Linear(NAMES, 2).load(path).counts, [1, 2, 0])


def test_groups_and_priors_follow_their_arms():
    policy = Thompson(NAMES, num_groups=2, prior=({"blue": 0.9, "red": 0.1, "green": 0.5}, 1e6))
    state = policy.update(policy.init(), ["red", "blue", "blue"], [1, 1, 1], groups=[0, 1, 1])
    with pytest.raises(ValueError, match=r"not 'pink'\. Pass prior="):
        policy.with_arms(state, ["pink"])
    policy, state = policy.with_arms(state, ["blue", "red"])
    np.testing.assert_array_equal(state.counts, [[0, 1], [2, 0]])
    np.testing.assert_allclose(policy.summary(0, state, group=1)["mean"], [0.9, 0.1], atol=1e-4)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a", "a"], "twice"),
        (["a", 1], "all strings or all"),
        ({"a", "b"}, "sorted"),
        ([], "list of names"),
    ],
)
def test_bad_names_are_refused(names, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Thompson(names)


@pytest.mark.parametrize(
    ("policy", "prior", "cause"),
    [
        (Thompson(["a", "b"], (0, np.inf)), "flat", "must be finite"),
        (Linear(["a", "b"], 2), (0.5, 2), "takes no"),
        (jb.bandits.Hybrid(["a", "b"], 2), "flat", "takes no prior"),
    ],
)
def test_new_arms_take_only_a_prior_that_a_new_policy_would(policy, prior, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        policy.with_arms(policy.init(), ["b", "c"], prior=prior)
