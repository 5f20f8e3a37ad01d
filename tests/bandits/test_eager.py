"""Eager calls compile for no new size, and cost what they touch."""

import pickle
import tracemalloc

import jax
import numpy as np
import pytest
from support import compilations

from jaxboot.bandits import Histogram, Hybrid, Linear, Thompson
from jaxboot.bandits.serving.eager import Habit
from jaxboot.bandits.serving.requests import Request

RNG = np.random.default_rng(0)


def trained(policy, **options):
    arms = RNG.integers(policy.num_arms, size=5000)
    return policy.update(policy.init(), arms, RNG.random(5000) < 0.1, **options)


def test_a_policy_compiles_twice_for_all_sizes_of_batches_and_lists():
    policy = Thompson(777)
    state = trained(policy)
    with compilations() as compiled:
        for size, width in (None, 3), (2, 50), (70, 9), (300, 200), (5, 700), (40_000, 1):
            candidates = RNG.integers(777, size=width if size in (None, 40_000) else (size, width))
            for logs in True, False:
                policy.choose(0, state, size, candidates=candidates, propensities=logs)
            policy.choose(0, state, size)
    assert len(compiled) <= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"propensities": False}, {"num_decisions": 3, "candidates": ["c", "a"], "slate_size": 2}],
    ids=["one", "unlogged", "slates"],
)
def test_a_long_loop_of_like_requests_compiles_once_and_decides_as_before(options):
    policy = Thompson(["a", "b", "c"], floor=0.1)

    def play(length):
        state, made = policy.init(), []
        for key in range(length):
            decision = policy.choose(key, state, **options)
            state = policy.update(state, decision.name, key % 3 == 0)
            made.append(jax.tree.leaves(decision))
        return made

    play(1)
    with compilations() as compiled:
        in_numpy = play(999)
    assert not compiled
    with compilations() as compiled:
        in_a_kernel = play(300)
        for _ in range(1001):
            policy.choose(0, policy.init(), 2, propensities=False)
    assert len(compiled) == 1
    # Rounding may tip one of the 1,024 draws behind a propensity.
    np.testing.assert_allclose(in_a_kernel, in_numpy[:300], atol=1.1 / 1024)


def test_requests_from_one_state_keep_to_its_fit():
    policy = Thompson(4)
    state = trained(policy)
    policy.choose(0, state, propensities=False)
    with compilations() as compiled:
        for key in range(1010):
            policy.choose(key, state, propensities=False)
    assert not compiled


def test_requests_of_mixed_forms_never_become_a_habit():
    habit, request = Habit(3), Request(None, None, None, None)
    assert not any(habit.includes(request, 1 + turn // 999, None, True) for turn in range(5000))


def test_a_policy_with_features_compiles_for_no_new_size_of_batch():
    linear, hybrid, rows = Linear(3, 2), Hybrid(3, 2), RNG.normal(size=(5000, 3, 2))
    states = trained(linear, contexts=rows[:, 0]), trained(hybrid, features=rows[:, 0])

    def choose(size):
        linear.choose(0, states[0], contexts=rows[:size, 0])
        hybrid.choose(0, states[1], features=rows[:size])

    choose(2)
    with compilations() as compiled:
        for size in 70, 600, 5000:
            choose(size)
    assert not compiled


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        (Thompson(9), {"num_decisions": 140_000}),
        (Thompson(300, floor=0.2), {"num_decisions": 500, "slate_size": 2}),
        (Thompson(300), {"candidates": RNG.integers(-1, 300, (200, 7)), "slate_size": 3}),
        (Thompson(300), {"candidates": np.arange(100, 200), "num_decisions": 500}),
        (Thompson(4, num_groups=3), {"groups": RNG.integers(3, size=99), "propensities": False}),
        (Histogram(5, grid=3, bayesian=False), {"mask": RNG.random((50, 5)) < [1, *[0.5] * 4]}),
        (Linear(3, 1), {"contexts": RNG.normal(size=(600, 1))}),
    ],
    ids=["blocks", "crowd", "rows", "list", "groups", "ties", "contexts"],
)
@pytest.mark.slow
def test_an_eager_call_decides_as_jit_does(policy, options):
    rows = {"groups": 1} if policy.num_groups else {}
    state = trained(policy, **rows, contexts=[1] if policy.context_size else None)
    eager = policy.choose(3, state, **options)
    traced = jax.jit(lambda state: policy.choose(3, state, **options))(state)
    same = np.asarray(eager.arm == traced.arm)
    assert same.mean() > 0.995  # rounding may tip a draw between two arms that nearly tie
    if eager.propensity is not None:
        np.testing.assert_allclose(eager.propensity[same], traced.propensity[same], atol=2 / 1024)


def test_a_request_and_an_update_touch_little_of_a_large_catalogue():
    policy, offer = Thompson(10**6), np.arange(50)
    state = trained(policy)
    policy.choose(0, state, candidates=offer)
    tracemalloc.start()
    try:
        policy.choose(1, state, candidates=offer + 50)
        later = policy.update(policy.update(state, offer, 0), offer, 1, frequencies=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < state._totals.nbytes / 4
    assert (later.counts - state.counts)[:51].tolist() == [3] * 50 + [0]


def test_updates_that_wait_belong_to_their_own_state():
    policy, arms, rewards = Thompson(3), np.array([0, 1]), np.array([1.0, 0.0])
    first = policy.update(policy.init(), arms, rewards)
    arms[:], rewards[:] = 2, 1
    branches = policy.update(first, 0, 1), policy.update(first, arms, rewards)
    long = first
    for _ in range(600):
        long = policy.update(long, np.int32(1), True)
    states = first, *branches, pickle.loads(pickle.dumps(long))
    totals = [jax.jit(lambda state: state._totals.sum(0)[:, :2])(x).tolist() for x in states]
    assert totals == [
        [[1, 1], [1, 0], [0, 0]],
        [[2, 2], [1, 0], [0, 0]],
        [[1, 1], [1, 0], [2, 2]],
        [[1, 1], [601, 600], [0, 0]],
    ]
