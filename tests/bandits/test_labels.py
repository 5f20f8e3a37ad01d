"""Ids and labelled inputs reach the arms that they name."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxboot as jb
from jaxboot.bandits import Bernoulli, Gaussian, Labelled, Linear, Thompson, simulate

NAMED = Thompson(["red", "green", "blue"])


@pytest.mark.parametrize(("first", "dtype"), [(20_000_000, np.float32), (2**53, np.float64)])
def test_ids_that_a_float_may_have_rounded_are_refused(first, dtype):
    policy = Thompson(range(first, first + 4))
    state, ids = policy.init(), np.array([first + 1, first + 3]).astype(dtype)
    for form in ids, list(ids), pd.Series(ids), pl.Series(ids), pa.array(ids):
        with pytest.raises(ValueError, match="rounding may have merged"):
            policy.update(state, form, [1, 1])
    for call in (
        lambda: policy.update(state, ids[0], 1),
        lambda: policy.reset(state, ids),
        lambda: policy.choose(0, state, candidates=ids),
        lambda: policy.choose(0, state, candidates=[ids, ids[:1]]),
        lambda: policy.choose(0, state, candidates=pa.array([ids, ids[:1]])),
        lambda: policy.choose(0, state, candidates=pl.Series([ids, ids[:1]])),
    ):
        with pytest.raises(ValueError, match="rounding may have merged"):
            call()


def test_ids_that_a_float_holds_exactly_are_taken():
    policy = Thompson([16_000_000, 16_000_001])
    state = policy.update(policy.init(), np.float32([16_000_001]), [1])
    np.testing.assert_array_equal(state.counts, [0, 1])


def test_a_policy_from_another_process_has_the_same_hash():
    script = (
        "import pickle, sys, jaxboot as jb\n"
        "sys.stdout.buffer.write(pickle.dumps(jb.bandits.Thompson(['red', 'green', 'blue'])))"
    )
    other = pickle.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert other == NAMED
    assert hash(other) == hash(NAMED)


def test_a_changed_or_copied_decision_keeps_its_names():
    decision = NAMED.choose(0, NAMED.init(), mask=[False, True, False])
    assert decision._replace(propensity=None).name == "green"
    assert decision._replace(arm=np.int32(2)).name == "blue"
    assert copy.copy(decision).name == pickle.loads(pickle.dumps(decision)).name == "green"


@pytest.mark.parametrize("convert", [pl.DataFrame, pa.table])
def test_a_mask_of_any_table_is_matched_by_name(convert):
    mask = convert({"blue": [True, False], "red": [False, True], "green": [False, False]})
    assert list(NAMED.choose(0, NAMED.init(), mask=mask).name) == ["blue", "red"]


def test_factors_are_matched_to_groups_by_their_index():
    policy = Thompson(["red", "green"], num_groups=2)
    state = policy.update(policy.init(), ["red", "green"] * 2, [1] * 4, groups=[0, 0, 1, 1])
    factors = pd.DataFrame({"green": [0.5, 0.25], "red": [1, 0]}, index=[1, 0])
    np.testing.assert_array_equal(policy.decay(state, factors).counts, [[0, 0.25], [1, 0.5]])


def test_slates_whose_columns_are_in_different_orders_are_refused():
    arms = pd.DataFrame({"top": ["red"], "side": ["blue"]})
    rewards = pd.DataFrame({"side": [0.5], "top": [1.0]})
    with pytest.raises(ValueError, match="same names in different orders"):
        NAMED.update(NAMED.init(), arms, rewards)
    with pytest.raises(ValueError, match="same names in different orders"):
        jb.bandits.evaluate(0, rewards, rewards[["top", "side"]], 0.5)


def test_an_environment_is_matched_to_named_arms():
    def pulls(environment):
        return simulate(0, NAMED, environment, 50, 4, record=1).pulls

    rates = pd.Series({"blue": 0.9, "red": 0.1, "green": 0.3})
    for labelled in rates, dict(rates):
        np.testing.assert_array_equal(pulls(Bernoulli(labelled)), pulls(Bernoulli([0.1, 0.3, 0.9])))
    with pytest.raises(ValueError, match=r"differs in '(blue|teal)'"):
        pulls(Bernoulli(rates.rename({"blue": "teal"})))
    world = Gaussian(rates, sd=rates[::-1] * 10).for_policy(NAMED)
    np.testing.assert_allclose([world.means, world.sd], [[0.1, 0.3, 0.9], [1, 3, 9]], 1e-6)
    payoffs = pd.DataFrame({"skip": [0, 0], "eat": [-35, 5]}, index=[1, 0])
    world = Labelled(np.eye(2), [0, 1], payoffs).for_policy(Linear(["eat", "skip"], 2))
    np.testing.assert_array_equal(world.payoffs[..., 0], [[5, 0], [-35, 0]])
