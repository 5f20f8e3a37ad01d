"""A snapshot serves what the policy's own draws say, with the propensities that it really uses."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from support import assert_frequencies, compilations

import jaxboot as jb
from jaxboot.bandits import Histogram, Linear, Thompson

RNG = np.random.default_rng(0)


def learnt(policy, size=400):
    arms, rewards = RNG.integers(policy.num_arms, size=size), RNG.random(size) < 0.3
    groups = policy.num_groups and RNG.integers(policy.num_groups, size=size)
    return policy.update(policy.init(), [policy.arms[arm] for arm in arms], rewards, groups=groups)


POLICY = Thompson(6, floor=0.1, num_groups=2)
STATE = learnt(POLICY)
OFFERS = {
    "all": {},
    "candidates": {"candidates": [4, 0, 3, 0]},
    "a mask": {"mask": [True, False, True, True, False, True]},
    "both": {"candidates": np.array([5, 1, 2, 3]), "mask": np.arange(6) != 2},
}


@pytest.mark.parametrize("slate_size", [None, 3])
@pytest.mark.parametrize("name", OFFERS)
def test_propensities_are_the_policys_and_the_real_frequencies(name, slate_size):
    snapshot, options = (
        POLICY.snapshot(7, STATE),
        {"groups": 1, "slate_size": slate_size, **OFFERS[name]},
    )
    expected = np.zeros((6, slate_size or 1))
    table = POLICY.probabilities(7, STATE, **options)
    np.add.at(expected, options.get("candidates", np.arange(6)), table.reshape(len(table), -1))
    singles = [snapshot.choose(key, **options) for key in range(3000)]
    for arms, chances in (
        snapshot.choose(0, 30_000, **options),
        map(np.array, zip(*singles, strict=True)),
    ):
        slates = arms.reshape(len(arms), -1)
        assert (np.diff(np.sort(slates)) > 0).all()
        np.testing.assert_allclose(
            np.take_along_axis(expected, slates, 0), chances.reshape(slates.shape), 1e-5
        )
        for column, own in zip(slates.T, expected.T, strict=True):
            assert_frequencies(np.bincount(column, minlength=6), own)


def test_arms_that_tie_share_their_wins():
    policy = Histogram(4, statistic=jb.stats.median, grid=2)
    state = policy.update(policy.init(), range(4), 0, frequencies=1000)
    arms, chances = policy.snapshot(0, state).choose(0, 40_000, candidates=[3, 1, 2])
    np.testing.assert_allclose(chances, 1 / 3, atol=0.07)
    assert_frequencies(np.bincount(arms)[1:], [chances[arms == arm][0] for arm in (1, 2, 3)])


def test_names_rows_of_their_own_and_short_slates():
    policy = Thompson(list("abcde"))
    policy, state = policy.with_arms(learnt(policy), list("abcdf"))
    snapshot = policy.snapshot(0, state)
    page = snapshot.choose(1, candidates=[["a", "e"], ["f", "b", "c"]], slate_size=2)
    assert page.name[0].tolist() == ["a", None]
    np.testing.assert_array_equal(page.propensity[0], [1, 0])
    assert set(page.name[1]) < set("fbc")
    assert snapshot.choose(2, candidates=["e", "d"]).name == "d"
    assert snapshot.choose(jax.random.key(3), propensities=False).propensity is None
    assert snapshot.choose(4, 0).arm.shape == (0,)


def test_threads_get_the_same_answers_and_nothing_compiles():
    policy = Thompson(300)
    state = learnt(policy, 5000)
    snapshot = policy.snapshot(0, state)
    offers = [RNG.choice(300, RNG.integers(1, 90), replace=False) for _ in range(400)]

    def serve(number):
        if number % 100 == 0:
            policy.snapshot(number, policy.update(state, offers[number], 0))
        return tuple(snapshot.choose(number, candidates=offers[number]))

    with compilations() as compiled, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(serve, range(400))) == list(map(serve, range(400)))
    assert not compiled


@pytest.mark.slow
def test_a_table_of_many_blocks_holds_each_arms_own_draws():
    policy = Thompson(5000)
    state = policy.update(policy.init(), range(5000), 0, frequencies=200)
    snapshot = policy.snapshot(0, policy.update(state, [17, 4999], 1, frequencies=[100, 300]))
    assert snapshot.choose(0, slate_size=2).arm.tolist() == [4999, 17]


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (lambda s: s.choose(0, groups=0, candidates=[0, 6]), "candidates must lie in"),
        (lambda s: s.choose(0, groups=0, candidates=[0.5]), "whole numbers"),
        (lambda s: s.choose(0, groups=0, candidates=[]), "must list some arms"),
        (lambda s: s.choose(0, groups=2), "groups must lie"),
        (lambda s: s.choose(0), "say which"),
        (lambda s: s.choose("key", groups=0), "must be a JAX key"),
        (lambda s: jax.jit(lambda key: s.choose(key, groups=0))(0), "outside jit"),
        (lambda _: jax.jit(POLICY.snapshot)(0, STATE), "outside jit"),
        (lambda _: Linear(2, 2).snapshot(0, Linear(2, 2).init()), "has contexts"),
    ],
)
def test_a_bad_request_is_refused_with_the_cause(ask, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        ask(POLICY.snapshot(0, STATE))
