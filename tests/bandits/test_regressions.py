"""A large ``Linear`` fits only the arms on offer, and must agree with a fit of them all."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from support import compilations, finish, start

from jaxboot.bandits import Linear
from jaxboot.bandits.serving import eager

NUM_ARMS, SIZE = 150, 63  # which makes three blocks
RNG = np.random.default_rng(0)
CONTEXTS = RNG.normal(size=(3000, SIZE)) * np.geomspace(0.01, 1000, SIZE) + 5
ARMS = RNG.integers(NUM_ARMS - 10, size=3000)
REWARDS = 100 + ARMS % 3 + CONTEXTS[:, 30] + RNG.normal(size=3000)


def learnt(policy, names):
    """Return a state whose last rows still wait to be added."""
    arms = names[ARMS]
    state = policy.update(policy.init(), arms[:2900], REWARDS[:2900], contexts=CONTEXTS[:2900])
    assert state.counts.sum() == 2900
    return policy.update(state, arms[2900:], REWARDS[2900:], contexts=CONTEXTS[2900:])


def test_a_corrected_outlier_leaves_the_other_arms_their_noise():
    policy = Linear(NUM_ARMS, SIZE)
    state = policy.update(learnt(policy, np.arange(NUM_ARMS)), 7, 1e12, contexts=CONTEXTS[0])
    state = policy.update(state, 7, 100, contexts=CONTEXTS[0], replaces=1e12)
    request = {"candidates": [1, 2, 149], "contexts": CONTEXTS[1]}
    chances = policy.probabilities(0, state, **request)
    settled = jax.tree.map(np.array, state)
    np.testing.assert_allclose(chances, policy.probabilities(0, settled, **request), atol=1e-4)
    assert chances.min() > 0.02


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (np.arange(NUM_ARMS), {}),
        pytest.param(np.arange(NUM_ARMS) + 500, {"noise_scale": 2.0}, marks=pytest.mark.slow),
    ],
)
def test_arms_that_are_fitted_on_demand_have_the_chances_of_a_whole_fit(names, options):
    policy = Linear(names if options else NUM_ARMS, SIZE, **options)
    state, context = learnt(policy, names), CONTEXTS[7]
    offers = np.array([[149, ARMS[0], ARMS[-1], 3, 77], [3, 141, 9, 64, 130]])
    chances = [
        policy.probabilities(0, state, candidates=names[x], contexts=context) for x in offers
    ]
    of_all = policy.probabilities(0, state, contexts=context)

    whole = jax.jit(lambda state, x: policy.probabilities(0, state, candidates=x, contexts=context))
    np.testing.assert_allclose(chances, [whole(state, offer) for offer in offers], atol=1e-4)
    np.testing.assert_allclose(of_all, whole(state, np.arange(NUM_ARMS)), atol=1e-4)


def test_a_request_after_an_update_fits_one_block_and_compiles_nothing(monkeypatch):
    policy = Linear(NUM_ARMS, SIZE)
    state = learnt(policy, np.arange(NUM_ARMS))
    policy.choose(0, state, candidates=[1, 2, 3], contexts=CONTEXTS[0])
    sizes, fit = [], eager.fit
    monkeypatch.setattr(eager, "fit", lambda *x: sizes.append(x[2].shape[1]) or fit(*x))
    with compilations() as compiled:
        state = policy.update(state, 5, 100, contexts=CONTEXTS[1])
        for key in 0, 1:
            decision = policy.choose(key, state, candidates=[5, 80, 149], contexts=CONTEXTS[2])
        assert sizes == [65]
        for first in range(0, NUM_ARMS, 3):
            policy.choose(0, state, candidates=first + np.arange(3), contexts=CONTEXTS[2])
    assert sizes == [65] * 3
    assert not compiled

    policy, state = pickle.loads(pickle.dumps((policy, state)))
    again = policy.choose(1, state, candidates=[5, 80, 149], contexts=CONTEXTS[2])
    np.testing.assert_allclose(again, decision, 1e-4)


def serve_from_threads():
    policy = Linear(NUM_ARMS, SIZE)
    offers = np.random.default_rng(1).permutation(NUM_ARMS).reshape(-1, 3)

    def decisions(apply):
        shared = learnt(policy, np.arange(NUM_ARMS))

        def decide(offer):
            own = policy.update(shared, offer[0], 100, contexts=CONTEXTS[0])
            loss = policy.expected_loss(0, own, context=CONTEXTS[0])[0] if offer[0] < 30 else 0
            request = {"candidates": offer, "contexts": CONTEXTS[0]}
            return *policy.choose(0, shared, **request), *policy.choose(0, own, **request), loss

        return [*apply(decide, offers)]

    expected = decisions(map)
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_allclose(decisions(threads.map), expected, 1e-4)


@pytest.mark.slow
def test_threads_may_fit_one_state_or_several_at_once():
    # A process of its own turns a deadlock into a failure.
    finish(start("bandits.test_regressions", "serve_from_threads()"))
