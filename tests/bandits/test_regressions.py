"""A large ``Linear`` fits only the arms on offer, and must agree with a fit of them all."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from support import compilations

from jaxboot.bandits import Linear
from jaxboot.bandits.serving import eager

NUM_ARMS, SIZE = 150, 63  # which makes three blocks
RNG = np.random.default_rng(0)
CONTEXTS = RNG.normal(size=(3000, SIZE)) * np.geomspace(0.01, 1000, SIZE) + 5
ARMS = RNG.integers(NUM_ARMS - 10, size=3000)
REWARDS = 100 + ARMS % 3 + CONTEXTS[:, 30] + RNG.normal(size=3000)


def learnt(policy, names):
    """Return a state whose last rows still wait, among them one that replaces a reward."""
    arms = names[ARMS]
    state = policy.update(policy.init(), arms[:2900], REWARDS[:2900], contexts=CONTEXTS[:2900])
    assert state.counts.sum() == 2900
    state = policy.update(state, arms[2900:], REWARDS[2900:], contexts=CONTEXTS[2900:])
    return policy.update(state, arms[0], 90, contexts=CONTEXTS[0], replaces=REWARDS[0])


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
    assert not compiled

    policy, state = pickle.loads(pickle.dumps((policy, state)))
    again = policy.choose(1, state, candidates=[5, 80, 149], contexts=CONTEXTS[2])
    np.testing.assert_allclose(again, decision, 1e-4)


def test_threads_share_a_fit_that_is_still_being_made():
    policy = Linear(NUM_ARMS, SIZE)
    offers = np.random.default_rng(1).permutation(NUM_ARMS).reshape(-1, 3)

    def decisions(apply):
        state = learnt(policy, np.arange(NUM_ARMS))
        return [
            *apply(lambda x: policy.choose(0, state, candidates=x, contexts=CONTEXTS[0]), offers)
        ]

    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_allclose(decisions(threads.map), decisions(map), 1e-4)
